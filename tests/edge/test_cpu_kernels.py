"""Each layer's kernel against PyTorch or NumPy in 64 bits, on each target that this processor can run."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from edge.cpu.kernels import embedding, winograd
from edge.cpu.kernels.targets import list_host_targets
from edge.ops.bodies import pack_nibbles
from edge.ops.causal import CAUSAL_CONVOLUTION
from edge.ops.convolution import CONVOLUTION
from edge.ops.embedding import EMBEDDING, fold_weights
from edge.ops.linear import LINEAR
from edge.ops.recurrence import DIRECTIONS, GRU, LSTM
from edge.ops.scan import SELECTIVE_SCAN
from tests.support import build_layer_graph, make_scan_inputs, run_on_target, scan_in_float64
from tvta.jit.tilings import TILINGS

pytestmark = pytest.mark.parametrize("target", list_host_targets(), ids=str)
seeds, few_examples = st.integers(0, 2**32), settings(max_examples=25)
ONE = np.float32(1)


def run_layer(target, op, inputs, parameters, layer_settings=None, precision="fp32"):
    parameters = {name: x if x.dtype == np.int8 else np.float32(x) for name, x in parameters.items()}
    return run_on_target(target, build_layer_graph(op, inputs, parameters, layer_settings, precision), **inputs)[0]


def to_float64(x):
    return torch.tensor(np.asarray(x, np.float64))


def make_random_int8(rng, *shape, max_value=127):
    return rng.integers(-max_value, max_value + 1, shape, np.int8)


def convolve_reference(x, weights, stride):
    return F.conv2d(to_float64(x), to_float64(weights), None, stride, weights.shape[-1] // 2).numpy()


def force_algorithm(patch, tiling):
    """Make `tiling` the cheapest wherever it applies. None is the direct convolution."""
    patch.setattr(winograd, "estimate_cost", lambda *arguments: 0 if arguments[-1] == tiling else np.inf)


@pytest.mark.parametrize(
    ("kernel", "stride", "tiling"), [(3, 1, None), (3, 2, None), (1, 2, None), *((3, t.stride, t) for t in TILINGS)]
)
@few_examples
@given(seed=seeds, frames=st.integers(1, 20), side=st.integers(1, 13), has_shortcut=st.booleans(), relu=st.booleans())
def test_int8_convolution_is_exact(target, kernel, stride, tiling, seed, frames, side, has_shortcut, relu):
    """The scales are powers of two, so every intermediate FP32 value is exact."""
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.choice([32, 48, 64]), rng.choice([48, 128])
    weights, scales = make_random_int8(rng, outputs, inputs, kernel, kernel), 2.0 ** rng.integers(-12, -9, outputs)
    feeds = {"x": rng.integers(0, 128, (frames, inputs, side, side), np.int8)}
    parameters = {"weights": weights, "weights_scales": scales, "bias": rng.integers(-50, 50, outputs)}
    expected = (
        convolve_reference(feeds["x"], weights, stride) * scales[:, None, None] + parameters["bias"][:, None, None]
    )
    if has_shortcut:
        feeds["shortcut"], parameters["shortcut_scale"] = make_random_int8(rng, *expected.shape), ONE / 2
        expected += feeds["shortcut"] / 2
    parameters |= {"x_scale": ONE, "y_scale": ONE}
    with pytest.MonkeyPatch.context() as patch:
        force_algorithm(patch, tiling)
        actual = run_layer(
            target, CONVOLUTION, feeds, parameters, {"kernel": kernel, "stride": stride, "relu": int(relu)}, "int8"
        )
    np.testing.assert_array_equal(actual, np.rint(expected).clip(0 if relu else -128, 127))


@pytest.mark.parametrize("tiling", [None, *TILINGS])
def test_float_convolution_error_is_within_transform_bound(target, tiling, monkeypatch):
    """The transforms sum terms of up to `growth` times the result's magnitude, each with a relative error of 2^-24."""
    rng, stride = np.random.default_rng(0), tiling.stride if tiling else 1
    x, weights = np.float32(rng.random((7, 48, 11, 11))), np.float32(rng.normal(size=(32, 48, 3, 3)))
    force_algorithm(monkeypatch, tiling)
    parameters = {"weights": weights, "bias": np.zeros(32)}
    actual = run_layer(target, CONVOLUTION, {"x": x}, parameters, {"kernel": 3, "stride": stride, "relu": 0})
    growth = 1
    if tiling:
        taps, inputs = (np.abs(f(*np.eye(n))).sum(1) for f, n in ((tiling.taps, 3), (tiling.inputs, tiling.span)))
        growth = ((np.abs(tiling.outputs(*np.eye(tiling.span))) @ (taps * inputs)).max() / tiling.gain / 3) ** 2
    assert (
        np.abs(actual - convolve_reference(x, weights, stride)).max()
        < 2**-24 * growth * convolve_reference(x, np.abs(weights), stride).max() * 4
    )


@pytest.mark.parametrize(("inputs", "tiling"), [(224, 1), (256, 1), (3680, 0), (3712, 0)])  # around each overflow limit
def test_extreme_values_do_not_overflow_convolution(target, inputs, tiling, monkeypatch):
    rng = np.random.default_rng(0)
    weights = np.repeat(127 * rng.choice(np.int8([-1, 1]), (128, 1, 3, 3)), inputs, 1)
    x = np.repeat(127 * rng.integers(0, 2, (6, 1, 4, 4), np.int8), inputs, 1)
    x[0], weights[0], weights[1] = 127, 127, -127
    gain = 14 / (127 * 127 * inputs)
    parameters = {"weights": weights, "weights_scales": np.full(128, gain), "bias": np.zeros(128)}
    force_algorithm(monkeypatch, TILINGS[tiling])
    geometry = {"kernel": 3, "stride": 1, "relu": 0}
    actual = run_layer(target, CONVOLUTION, {"x": x}, parameters | {"x_scale": ONE, "y_scale": ONE}, geometry, "int8")
    np.testing.assert_array_equal(actual, np.rint(convolve_reference(x, weights, 1) * gain))


@pytest.mark.parametrize("tiling", TILINGS)
def test_winograd_operands_fit_int16(target, tiling):
    for transform, size, max_value in ((tiling.taps, 3, 128), (tiling.inputs, tiling.span, 127)):
        assert np.abs(transform(*np.eye(size))).sum(1).max() ** 2 * max_value < 2**15


@pytest.mark.parametrize("variant", ["dense", "sparse", "floats"])
@few_examples
@given(seed=seeds, window=st.sampled_from([1, 3]), kernel=st.sampled_from([1, 5, 7]), half=st.integers(1, 12))
def test_embedding_is_exact(target, variant, seed, window, kernel, half):
    rng, side = np.random.default_rng(seed), 2 * half
    weights, bias = make_random_int8(rng, 32, 2 * window, kernel, kernel), rng.integers(-5, 20, 32)
    shape = (window + 2, 2, side, side)
    voxels = rng.integers(1, 128, shape, np.uint8) * (rng.random(shape) < rng.choice([0, 0.05, 1]))
    sums = convolve_reference(np.stack([voxels[k : k + window].reshape(-1, side, side) for k in range(3)]), weights, 2)
    expected = F.max_pool2d(to_float64(sums / 512 + bias[:, None, None]).relu(), 3, 2, 1).numpy()
    parameters = {"weights": fold_weights(weights) / 512, "bias": bias}
    if variant != "floats":
        scales = {"weights_scales": np.full(32, 1 / 512), "x_scale": ONE, "y_scale": ONE}
        parameters, expected = parameters | scales | {"weights": fold_weights(weights)}, np.rint(expected).clip(max=127)
    geometry = {"window": window, "kernel": kernel, "side": side, "relu": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedding, "MAX_DENSE_SIDE", 0 if variant == "sparse" else side)
        actual = run_layer(
            target, EMBEDDING, {"x": voxels}, parameters, geometry, "fp32" if variant == "floats" else "int8"
        )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
@few_examples
@given(
    seed=seeds, rows=st.integers(1, 130), inputs=st.sampled_from([1, 70, 128]), outputs=st.sampled_from([1, 51, 192])
)
def test_linear_layer_matches_onnx_rounding(target, precision, seed, rows, inputs, outputs):
    rng = np.random.default_rng(seed)
    inputs = 32 * inputs if precision == "int4" else inputs
    weights = make_random_int8(rng, inputs, outputs, max_value=7 if precision == "int4" else 127)
    x = rng.integers(-600, 600, (rows, 1, inputs)).astype(np.float32) / 8  # includes ties and saturating values
    scales, bias = 2.0 ** rng.integers(-9, -6, outputs), rng.integers(-9, 9, outputs)
    parameters = {"weights": weights * scales, "bias": bias}
    rounded = x.astype(float)
    if precision != "fp32":
        stored = pack_nibbles(weights) if precision == "int4" else weights
        parameters |= {"weights": stored, "weights_scales": scales, "x_scale": ONE / 4}
        rounded = np.rint(x * 4).clip(-128, 127) / 4
    actual = run_layer(target, LINEAR, {"x": x}, parameters, precision=precision)
    np.testing.assert_array_equal(actual, rounded @ (weights * scales) + bias)


@pytest.mark.parametrize(("precision", "hidden"), [("fp32", 48), ("int8", 48), ("int8", 96), ("int4", 96)])
@pytest.mark.parametrize(("op", "cell", "gates"), [(GRU, torch.nn.GRUCell, 3), (LSTM, torch.nn.LSTMCell, 4)])
@torch.no_grad()
def test_recurrence_matches_pytorch_cell_on_quantized_state(target, op, cell, gates, precision, hidden):
    rng, max_value = np.random.default_rng(0), 7 if precision == "int4" else 127
    weights, biases = (
        make_random_int8(rng, 2, hidden, gates * hidden, max_value=max_value),
        rng.normal(size=(2, gates * hidden)),
    )
    scales = rng.uniform(0.06, 0.12, biases.shape) / max_value
    x = rng.normal(size=(7, 2, 2, gates * hidden)).astype(np.float32)
    parameters = {"zeros": np.zeros((2, hidden))} | ({} if precision == "fp32" else {"x_scale": ONE / 128})
    for name, quantized, scale, bias in zip(DIRECTIONS, weights, scales, biases, strict=True):
        stored = {"fp32": quantized * scale, "int8": quantized, "int4": pack_nibbles(quantized)}[precision]
        parameters |= {f"weights_{name}": stored, f"bias_{name}": bias}
        parameters |= {} if precision == "fp32" else {f"weights_{name}_scales": scale}
    actual = run_layer(
        target, op, {"gates": x.reshape(7, 2, -1)}, parameters, {"hidden": hidden, "batch": 2}, precision
    )
    for direction, steps in enumerate((range(7), range(6, -1, -1))):
        layer = cell(2 * gates * hidden, hidden).double()
        layer.weight_ih.copy_(torch.eye(gates * hidden, 2 * gates * hidden))
        layer.weight_hh.copy_(to_float64(weights[direction] * scales[direction]).T)
        layer.bias_ih.zero_(), layer.bias_hh.copy_(to_float64(biases[direction]))
        h = c = torch.zeros(2, hidden).double()
        for step in steps:
            feeds = F.pad(to_float64(x[step, :, direction]), (0, gates * hidden))
            rounded = h if precision == "fp32" else (h * 128).round().clip(max=127) / 128
            if gates == 3:  # the GRU's update gate multiplies the unquantized state
                update_gate = (feeds[:, : 3 * hidden] + F.linear(rounded, layer.weight_hh, layer.bias_hh)).chunk(3, 1)[
                    1
                ]
                expected = layer(feeds, rounded) + update_gate.sigmoid() * (h - rounded)
            else:
                expected, c = layer(feeds, (rounded, c))
            h = to_float64(actual.reshape(7, 2, 2, hidden)[step, :, direction])
            np.testing.assert_allclose(h, expected, atol=2e-6)


@few_examples
@given(seed=seeds, steps=st.integers(1, 30), inner=st.sampled_from([3, 70, 608]), state=st.integers(1, 17))
def test_scan_matches_float64_loop(target, seed, steps, inner, state):
    u, delta, A, B, C, D, z = inputs = make_scan_inputs(steps, 1 + seed % 4, inner, state, seed)
    delta *= 10 ** (seed % 3)
    expected = scan_in_float64(*inputs)
    actual = run_layer(target, SELECTIVE_SCAN, {"u": u, "delta": delta, "B": B, "C": C, "z": z}, {"A": A, "D": D})
    np.testing.assert_allclose(actual, expected, atol=2e-6 * np.abs(expected).max())


@few_examples
@given(seed=seeds, steps=st.integers(1, 8), batch=st.integers(1, 3), width=st.integers(1, 6))
def test_causal_convolution_matches_conv1d(target, seed, steps, batch, width):
    rng = np.random.default_rng(seed)
    x, taps, bias = np.float32(rng.normal(size=(steps, batch, 70))), rng.normal(size=(width, 70)), rng.normal(size=70)
    sums = F.conv1d(
        to_float64(x).permute(1, 2, 0), to_float64(taps).T[:, None], to_float64(bias), 1, width - 1, groups=70
    )
    actual = run_layer(
        target, CAUSAL_CONVOLUTION, {"x": x}, {"taps": taps, "bias": bias}, {"width": width, "steps": steps}
    )
    np.testing.assert_allclose(actual, F.silu(sums[..., :steps]).permute(2, 0, 1), atol=1e-5)
