"""Mamba's selective scan.

    h_t = exp(Δ_t A) h_{t-1} + Δ_t B_t u_t        Δ = softplus(delta)
    y_t = (C_t h_t + D u_t) silu(z_t)

u, delta, z: [T, batch, inner]    A: [state, inner]    B, C: [T, batch, state]    D: [inner]
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.model.kernels import can_use_cpu_kernel
from tvta.model.kernels.scan import CpuScan


class SelectiveScan(nn.Module):
    """A separate module, so that an export can replace it with one ONNX op."""

    def forward(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
        return run_scan(u, delta, A, B, C, D, z)


def run_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    """Dispatch to the CPU kernel, the Triton kernel or `scan_reference`."""
    if can_use_cpu_kernel(D):
        return CpuScan.apply(u, delta, A, B, C, D, z)
    if u.is_cpu or find_triton_error(u.device):
        return scan_reference(u, delta, A, B, C, D, z)
    from tvta.model.kernels.triton_scan import TritonScan  # Triton is optional

    return TritonScan.apply(u, delta, A, B, C, D, z)


def describe_scan(device: torch.device) -> str:
    """The scan implementation that training uses on `device`, for the log."""
    if device.type == "cpu":
        return "the compiled CPU scan"
    if error := find_triton_error(device):
        return f"the slower PyTorch scan, because the Triton scan cannot start ({error})"
    return "the Triton scan"


@cache
def find_triton_error(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on `device`, or None if they can."""
    sequence = torch.zeros(1, 1, 1, device=device)
    inputs = (sequence, sequence, sequence[0], sequence, sequence, sequence[0, 0], sequence)
    try:
        from tvta.model.kernels.triton_scan import launch_backward, launch_forward

        launch_backward(launch_forward(*inputs), *inputs)
    except Exception as error:  # a missing package, C compiler or architecture each raises its own type
        return " ".join(f"{type(error).__name__}: {error}".split())
    return None


def scan_reference(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    with torch.autocast(u.device.type, enabled=False):  # the state keeps A's precision
        u, delta, B, C, z = (x.to(A.dtype).contiguous() for x in (u, delta, B, C, z))
        step = F.softplus(delta)
        y: Tensor = _Recurrence.apply(step * u, step, A.contiguous(), B, C)
        return torch.addcmul(y, D, u) * F.silu(z)


def _compute_decay(step: Tensor, A: Tensor) -> Tensor:
    return (step / math.log(2) * A).exp2_()  # exp(Δ A); on AMD CPUs torch's exp is five times slower


def _iterate_states(drive: Tensor, step: Tensor, A: Tensor, B: Tensor) -> Iterator[Tensor]:
    """h_t, [batch, state, inner], for each t in order."""
    h = drive.new_zeros(())
    for drive_t, step_t, B_t in zip(drive[:, :, None], step[:, :, None], B[..., None], strict=True):
        h = _compute_decay(step_t, A).mul_(h).addcmul_(B_t, drive_t)
        yield h


class _Recurrence(torch.autograd.Function):
    """C_t h_t for every t. The backward pass recomputes the states instead of saving them."""

    @staticmethod
    def forward(ctx: Any, drive: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        ctx.save_for_backward(drive, step, A, B, C)
        return torch.stack([(C[t, :, None] @ h)[:, 0] for t, h in enumerate(_iterate_states(drive, step, A, B))])

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        drive, step, A, B, C = ctx.saved_tensors
        states = list(_iterate_states(drive, step, A, B))
        grad_drive, grad_step, grad_B, grad_C = map(torch.zeros_like, (drive, step, B, C))
        grad_h, grad_A = torch.zeros_like(states[0]), torch.zeros_like(states[0])
        grad_y = grad_y.contiguous()
        for t in reversed(range(len(drive))):
            grad_h.addcmul_(C[t, :, :, None], grad_y[t, :, None])
            grad_C[t] = (grad_y[t, :, None] @ states.pop().mT)[:, 0]
            grad_B[t] = (drive[t, :, None] @ grad_h.mT)[:, 0]
            grad_drive[t] = (B[t, :, None] @ grad_h)[:, 0]
            if states:
                grad_h.mul_(_compute_decay(step[t, :, None], A))
                grad_exponent = grad_h * states[-1]
                grad_A.addcmul_(grad_exponent, step[t, :, None])
                grad_step[t] = grad_exponent.mul_(A).sum(1)
        return grad_drive, grad_step, grad_A.sum(0), grad_B, grad_C
