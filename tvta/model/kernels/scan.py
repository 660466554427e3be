"""The selective scan of `tvta.model.scan` on a CPU, one sequence at a time, so that its states stay in the cache."""

from typing import Any

import torch
from torch import Tensor

from tvta.jit.functions import LOG2_E, exp2, sigmoid, softplus
from tvta.jit.language import FLOAT, Arguments, Value, Variable, constant, loop
from tvta.jit.loops import LANES
from tvta.model.kernels.launch import PerThread, iterate_thread_indexes, launch_kernel

INPUT_NAMES = ("u", "delta", "A", "B", "C", "D", "z")


class CpuScan(torch.autograd.Function):
    """Takes the tensors of `INPUT_NAMES`, and computes in FP32. The backward pass recomputes the states."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        tensors = tuple(x.float() if x.stride(-1) == 1 else x.float().contiguous() for x in tensors)
        ctx.save_for_backward(*tensors)
        inputs = dict(zip(INPUT_NAMES, tensors, strict=True))
        y = inputs["u"].new_empty(inputs["u"].shape)
        launch_kernel(_run_forward, **inputs, h=PerThread(*inputs["A"].shape), y=y)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(INPUT_NAMES, ctx.saved_tensors, strict=True))
        step_count, (state_size, inner) = len(grad_y), inputs["A"].shape
        gradients = {
            f"grad_{name}": PerThread(*x.shape) if name in ("A", "D") else x.new_empty(x.shape)
            for name, x in inputs.items()
        }
        workspace = {
            "steps": PerThread(step_count, inner),
            "decays": PerThread(step_count, state_size, inner),
            "states": PerThread(1 + step_count, state_size, inner),  # the first is the zero initial state
            "grad_h": PerThread(state_size, inner),
            "lane_sums": PerThread(2, state_size, LANES),  # of the gradients of B and C
        }
        launch_kernel(_run_backward, **inputs, **gradients, **workspace, grad_y=grad_y.contiguous())
        return tuple(grad.sum_threads() if isinstance(grad, PerThread) else grad for grad in gradients.values())


def _run_forward(a: Arguments) -> None:
    (step_count, batch_size, inner), state_size = a.y.shape, a.A.shape[0]
    for b in iterate_thread_indexes(a, batch_size):
        a.h.fill_zeros()
        for t in loop(0, step_count):
            for c in loop(0, inner, LANES):  # a separate loop lets the CPU overlap the softplus latencies
                a.y[t, b, c] = softplus(a.delta[t, b, c])
            for c in loop(0, inner, LANES):
                step, u, z = a.y[t, b, c], a.u[t, b, c], a.z[t, b, c]
                ungated = Variable(a.D[c,] * u)
                for n in loop(0, state_size):
                    state = exp2(step * LOG2_E * a.A[n, c]) * a.h[n, c] + a.B.load_scalar(t, b, n) * (step * u)
                    a.h[n, c] = state
                    ungated.value += a.C.load_scalar(t, b, n) * state
                a.y[t, b, c] = ungated.value * z * sigmoid(z)


def _run_backward(a: Arguments) -> None:
    step_count, batch_size, inner = a.u.shape
    for b in iterate_thread_indexes(a, batch_size):
        _recompute_states(a, b)
        a.grad_h.fill_zeros()
        for steps_from_end in loop(0, step_count):
            t = step_count - 1 - steps_from_end
            a.lane_sums.fill_zeros()
            for c in loop(0, inner, LANES):
                _backpropagate_step(a, t, b, c)
            for n in loop(0, a.A.shape[0]):
                a.grad_B.get_pointer(t, b).store(n, a.lane_sums[0, n].sum())
                a.grad_C.get_pointer(t, b).store(n, a.lane_sums[1, n].sum())


def _recompute_states(a: Arguments, b: Value) -> None:
    step_count, state_size, inner = a.decays.shape
    for t in loop(0, step_count):
        for c in loop(0, inner, LANES):
            a.steps[t, c] = softplus(a.delta[t, b, c])
        for c in loop(0, inner, LANES):
            step, u = a.steps[t, c], a.u[t, b, c]
            for n in loop(0, state_size):
                a.decays[t, n, c] = decay = exp2(step * LOG2_E * a.A[n, c])
                a.states[t + 1, n, c] = decay * a.states[t, n, c] + a.B.load_scalar(t, b, n) * (step * u)


def _backpropagate_step(a: Arguments, t: Value, b: Value, c: Value) -> None:
    """Move `grad_h` from step `t` to step `t - 1`, for the `LANES` channels from `c` of sequence `b`."""
    step, u, z, D, grad_y = a.steps[t, c], a.u[t, b, c], a.z[t, b, c], a.D[c,], a.grad_y[t, b, c]
    gate, ungated = sigmoid(z), Variable(D * u)
    grad_ungated = grad_y * z * gate
    grad_drive, grad_step = (Variable(constant(0, FLOAT, LANES)) for _ in range(2))  # drive = step * u
    for n in loop(0, a.A.shape[0]):
        state, C = a.states[t + 1, n, c], a.C.load_scalar(t, b, n)
        ungated.value += C * state
        grad_state = a.grad_h[n, c] + C * grad_ungated
        a.lane_sums[0, n] += grad_state * (step * u)
        a.lane_sums[1, n] += grad_ungated * state
        grad_drive.value += a.B.load_scalar(t, b, n) * grad_state
        a.grad_h[n, c] = grad_previous = grad_state * a.decays[t, n, c]
        grad_exponent = grad_previous * a.states[t, n, c]
        a.grad_A[n, c] += grad_exponent * step
        grad_step.value += grad_exponent * a.A[n, c]
    a.grad_D[c,] += grad_ungated * u
    a.grad_u[t, b, c] = grad_drive.value * step + grad_ungated * D
    a.grad_delta[t, b, c] = (grad_step.value + grad_drive.value * u) * sigmoid(a.delta[t, b, c])
    a.grad_z[t, b, c] = grad_y * ungated.value * gate * (1 + z * (1 - gate))
