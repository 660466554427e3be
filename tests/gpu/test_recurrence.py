from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.recurrence_loads import count_layer_bytes
from edge.gpu.cuda import ORIN_NANO, ORIN_NANO_LOW_POWER, Limits, get_gpu
from edge.gpu.recurrence import CudaRecurrence, RecurrenceTiling, pack_weights
from tests.gpu import emulator
from tests.gpu.support import launch_kernel

GRU, LSTM = torch.nn.GRU, torch.nn.LSTM
H100, AGX_ORIN_32GB, ONE_MULTIPROCESSOR = Limits(132, 227 << 10), Limits(14, 163 << 10), Limits(1, 48 << 10)
STATE_SCALE = np.float32(1 / 127)


class Layer:
    """A random PyTorch layer whose recurrent weights fit in `bits`, and the kernel's inputs for it."""

    @torch.no_grad()
    def __init__(self, cell, steps, hidden, bits, dtype):
        torch.manual_seed(0)
        self.rnn, self.x = cell(6, hidden, bidirectional=True), 4 * torch.randn(steps, 1, 6)
        self.bits, self.dtype, self.shape = bits, dtype, (steps, 1, 2 * hidden)
        weights, self.constants = 3 * self.stack_directions("weight_hh"), {"bias": self.stack_directions("bias_hh")}
        if bits <= 8:
            scales = np.abs(weights).max(2, keepdims=True) / (2 ** (bits - 1) - 1)
            self.constants |= {"scales": scales, "state_scale": STATE_SCALE[None]}
            stored = np.rint(weights / scales).astype(np.int8)
            weights = stored * scales
        else:
            weights = stored = weights.astype(f"float{bits}")
        self.rnn.weight_hh_l0[:], self.rnn.weight_hh_l0_reverse[:] = torch.tensor(weights)
        self.gates = (
            np.einsum("ti,dgi->tdg", self.x[:, 0], self.stack_directions("weight_ih"))
            + self.stack_directions("bias_ih")
        ).astype(dtype)
        self.constants["weights"] = pack_weights(stored[0].T, stored[1].T, bits)

    def stack_directions(self, name):
        return np.stack([self.rnn.get_parameter(f"{name}_l0{end}").detach().numpy() for end in ("", "_reverse")])

    def run_on_gpu(self, stream, limits):
        hidden = self.rnn.hidden_size
        kernel = CudaRecurrence(
            len(self.x), hidden, self.gates.shape[2] // hidden, self.dtype is np.float16, self.bits, limits
        )
        return launch_kernel(stream, kernel, {"gates": self.gates, **self.constants}, self.shape, self.dtype)

    def compute_float64_reference(self, y):
        """Each step's product reads the kernel's own last output, so that no difference in rounding can grow."""
        steps, hidden = len(y), self.rnn.hidden_size
        read = y.reshape(steps, 2, hidden).astype(np.float32)
        if self.bits <= 8:
            read = np.rint(read / STATE_SCALE).clip(-128, 127) * STATE_SCALE
        expected = np.empty((steps, 2, hidden))
        for direction, times in enumerate((range(steps), range(steps)[::-1])):
            weights, bias = (self.stack_directions(name)[direction].astype(float) for name in ("weight_hh", "bias_hh"))
            state = h = c = np.zeros(hidden)
            for t in times:
                x, recurrent = (
                    self.gates[t, direction].reshape(-1, hidden),
                    (weights @ state + bias).reshape(-1, hidden),
                )
                activations = 1 / (1 + np.exp(-x - recurrent))
                if isinstance(self.rnn, GRU):
                    h = (1 - activations[1]) * np.tanh(x[2] + activations[0] * recurrent[2]) + activations[1] * h
                else:
                    c = activations[1] * c + activations[0] * np.tanh(x[2] + recurrent[2])
                    h = activations[3] * np.tanh(c)
                expected[t, direction], state = h, read[t, direction]
        return expected.reshape(self.shape)


@pytest.mark.parametrize(
    ("cell", "steps", "hidden", "bits", "dtype", "limits"),
    [
        *((GRU, 9, 70, bits, np.float16, ORIN_NANO) for bits in (4, 8, 16)),
        (GRU, 9, 70, 32, np.float32, ORIN_NANO),
        (LSTM, 5, 33, 32, np.float32, ORIN_NANO),
        (LSTM, 5, 33, 8, np.float32, ORIN_NANO),  # as in an engine with FP32 Q/DQ
        (GRU, 5, 33, 16, np.float32, ORIN_NANO),  # the same, for a layer that the budget kept in FP16
        (GRU, 1, 1, 4, np.float16, ORIN_NANO),
        # At `paper` size, the weights are in registers, in shared memory and in global memory.
        (GRU, 3, 1024, 4, np.float16, ORIN_NANO),
        (GRU, 3, 1024, 8, np.float16, ORIN_NANO),
        (LSTM, 3, 1024, 4, np.float16, ORIN_NANO_LOW_POWER),
        (LSTM, 3, 777, 16, np.float16, AGX_ORIN_32GB),
        (GRU, 2, 1024, 8, np.float16, H100),
        (GRU, 2, 2100, 4, np.float16, ORIN_NANO_LOW_POWER),  # a thread takes two units, and polls in two batches
        (LSTM, 3, 150, 32, np.float32, ONE_MULTIPROCESSOR),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(getattr(value, "multiprocessors", value)),
)
def test_recurrence_matches_pytorch(stream, real, cell, steps, hidden, bits, dtype, limits):
    if real and any(np.greater(limits, get_gpu().limits)):
        pytest.skip("this GPU is smaller than those limits")
    layer = Layer(cell, steps, hidden, bits, dtype)
    with nullcontext() if real else emulator.limit_device(limits):
        y = layer.run_on_gpu(stream, limits)
    # Outputs are below 1, so FP16 rounds them by at most 2^-12.
    np.testing.assert_allclose(
        y, layer.compute_float64_reference(y), atol=1e-5 + (2**-12 if dtype is np.float16 else 0), rtol=0
    )
    with torch.no_grad():  # it does not round the state
        np.testing.assert_allclose(y, layer.rnn(layer.x)[0], atol={32: 1e-5, 16: 2e-3, 8: 1e-2, 4: 1e-2}[bits])


def test_sentinel_input_does_not_deadlock(stream):
    """TensorRT may run a plugin on uninitialized memory during a build, and all bits set marks an unwritten output."""
    layer = Layer(GRU, 9, 70, 32, np.float32)
    layer.gates.view(np.uint8)[:] = 0xFF
    assert np.isnan(layer.run_on_gpu(stream, ORIN_NANO)).all()


@settings(max_examples=300)
@given(st.integers(1, 8192), st.sampled_from([3, 4]), st.sampled_from([4, 8, 16, 32]), st.integers(1, 200))
def test_tiling_respects_gpu_limits(hidden, gates, bits, multiprocessors):
    limits = Limits(multiprocessors, 64 << 10)
    tiling = RecurrenceTiling.select(hidden, gates, bits, limits)
    assert -(-hidden // tiling.units) * tiling.concurrent_directions <= multiprocessors
    assert tiling.shared_bytes <= limits.shared_bytes and tiling.threads * tiling.register_depth * gates * 4 < 1 << 16
    assert 0 <= tiling.register_depth <= tiling.register_depth + tiling.shared_depth <= tiling.depth
    assert tiling.depth * tiling.lanes * 128 >= hidden * bits


@pytest.mark.parametrize(("bits", "reloaded_depth"), [(4, 0), (8, 3)])
def test_loaded_bytes_match_tiling_on_orin_nano(stream, real, bits, reloaded_depth):
    if real:
        pytest.skip("the emulator counts the loads")
    steps, columns, threads = 3, 2 * 3 * 1024, 8 * 256
    weights = columns * 1024 * bits // 8 + (steps - 1) * 2 * threads * reloaded_depth * 3 * 16
    gates_biases_and_scales = steps * columns * (2 + 4 + 4)
    states = (steps - 1) * 2 * 8 * 1024 * 2  # by each block
    expected = weights + gates_biases_and_scales + states + 4 * threads // 32  # and the state's scale, by each warp
    assert count_layer_bytes(steps, 1024, 3, bits, ORIN_NANO) == expected
