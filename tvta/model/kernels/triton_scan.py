"""The selective scan of `tvta.model.scan` as Triton kernels, for training on a GPU.

Each program scans `CHANNEL_BLOCK` channels of one sequence, with their FP32 state [state, channels] in registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CHANNEL_BLOCK = 32
STATE_VALUES_PER_WARP = 512
MAX_WARPS = 8


class TritonScan(torch.autograd.Function):
    """Takes u, delta, A, B, C, D and z in any floating-point dtype. The output has the dtype of z."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        inputs = tuple(x.contiguous() for x in inputs)
        ctx.save_for_backward(*inputs)
        return launch_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        return launch_backward(grad_y.contiguous(), *ctx.saved_tensors)


def launch_forward(*inputs: Tensor) -> Tensor:
    u, _, A, _, _, _, z = inputs
    y = torch.empty_like(z)
    _launch_kernel(scan_forward, u, A, *inputs, y)
    return y


def launch_backward(grad_y: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradient of each input. Programs write partial sums, because atomic additions would not be deterministic."""
    u, delta, A, B, _, _, z = inputs
    step_count, sequence_count, channel_count = u.shape
    block_count = triton.cdiv(channel_count, CHANNEL_BLOCK)
    states = A.new_empty(step_count, sequence_count, *A.shape, dtype=torch.float32)
    grad_u, grad_delta, grad_z = map(torch.empty_like, (u, delta, z))
    grad_A = states.new_empty(sequence_count, *A.shape)
    grad_B = states.new_empty(block_count, *B.shape)
    grad_C = states.new_empty(block_count, *B.shape)
    grad_D = states.new_empty(sequence_count, channel_count)
    gradients = (grad_u, grad_delta, grad_A, grad_B, grad_C, grad_D, grad_z)
    _launch_kernel(scan_backward, u, A, *inputs, grad_y, states, *gradients)
    return grad_u, grad_delta, grad_A.sum(0), grad_B.sum(0), grad_C.sum(0), grad_D.sum(0), grad_z


def _launch_kernel(kernel: Any, u: Tensor, A: Tensor, *tensors: Tensor) -> None:
    step_count, sequence_count, channel_count = u.shape
    state_block = triton.next_power_of_2(len(A))
    warp_count = min(MAX_WARPS, max(1, state_block * CHANNEL_BLOCK // STATE_VALUES_PER_WARP))
    grid = (sequence_count, triton.cdiv(channel_count, CHANNEL_BLOCK))
    sizes = (step_count, channel_count, len(A), state_block, CHANNEL_BLOCK)
    kernel[grid](*tensors, *sizes, num_warps=warp_count, enable_fp_fusion=True)


@triton.jit
def _load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def _compute_softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log1p(e), with e = exp(-|x|). The quotient cancels the rounding of 1 + e, which a small Δ needs."""
    e = tl.exp(-tl.abs(x))
    rounded_e = (1 + e) - 1
    log1p = tl.where(rounded_e == 0, e, tl.log(1 + e) * e / tl.maximum(rounded_e, 1e-30))
    return tl.maximum(x, 0) + log1p


@triton.jit
def scan_forward(
    u_pointer: tl.tensor,
    delta_pointer: tl.tensor,
    A_pointer: tl.tensor,
    B_pointer: tl.tensor,
    C_pointer: tl.tensor,
    D_pointer: tl.tensor,
    z_pointer: tl.tensor,
    y_pointer: tl.tensor,
    STEP_COUNT: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    states = tl.arange(0, STATE_BLOCK)
    channel_mask = channels < CHANNEL_COUNT
    state_mask = states < STATE_SIZE
    tile = states[:, None] * CHANNEL_COUNT + channels[None, :]
    A = _load_float(A_pointer + tile, state_mask[:, None] & channel_mask[None, :])
    D = _load_float(D_pointer + channels, channel_mask)

    h = tl.zeros((STATE_BLOCK, CHANNEL_BLOCK), tl.float32)
    for t in range(STEP_COUNT):
        row = t * tl.num_programs(0) + sequence
        offsets = row * CHANNEL_COUNT + channels
        u = _load_float(u_pointer + offsets, channel_mask)
        z = _load_float(z_pointer + offsets, channel_mask)
        step = _compute_softplus(_load_float(delta_pointer + offsets, channel_mask))
        B = _load_float(B_pointer + row * STATE_SIZE + states, state_mask)
        C = _load_float(C_pointer + row * STATE_SIZE + states, state_mask)
        h = tl.exp(step[None, :] * A) * h + B[:, None] * (step * u)[None, :]
        ungated = tl.sum(C[:, None] * h, 0) + D * u
        tl.store(y_pointer + offsets, ungated * z * tl.sigmoid(z), channel_mask)


@triton.jit
def scan_backward(
    u_pointer: tl.tensor,
    delta_pointer: tl.tensor,
    A_pointer: tl.tensor,
    B_pointer: tl.tensor,
    C_pointer: tl.tensor,
    D_pointer: tl.tensor,
    z_pointer: tl.tensor,
    grad_y_pointer: tl.tensor,
    h_pointer: tl.tensor,
    grad_u_pointer: tl.tensor,
    grad_delta_pointer: tl.tensor,
    grad_A_pointer: tl.tensor,
    grad_B_pointer: tl.tensor,
    grad_C_pointer: tl.tensor,
    grad_D_pointer: tl.tensor,
    grad_z_pointer: tl.tensor,
    STEP_COUNT: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    sequence_count = tl.num_programs(0)
    block = tl.program_id(1).to(tl.int64)
    channels = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    states = tl.arange(0, STATE_BLOCK)
    channel_mask = channels < CHANNEL_COUNT
    state_mask = states < STATE_SIZE
    tile = states[:, None] * CHANNEL_COUNT + channels[None, :]
    tile_mask = state_mask[:, None] & channel_mask[None, :]
    A = _load_float(A_pointer + tile, tile_mask)
    D = _load_float(D_pointer + channels, channel_mask)

    # The forward pass saves no states, so recompute them. Row t of h_pointer receives h_{t-1}.
    h = tl.zeros((STATE_BLOCK, CHANNEL_BLOCK), tl.float32)
    for t in range(STEP_COUNT):
        row = t * sequence_count + sequence
        offsets = row * CHANNEL_COUNT + channels
        tl.store(h_pointer + row * STATE_SIZE * CHANNEL_COUNT + tile, h, tile_mask)
        u = _load_float(u_pointer + offsets, channel_mask)
        step = _compute_softplus(_load_float(delta_pointer + offsets, channel_mask))
        B = _load_float(B_pointer + row * STATE_SIZE + states, state_mask)
        h = tl.exp(step[None, :] * A) * h + B[:, None] * (step * u)[None, :]
    tl.debug_barrier()  # a thread may load states that another thread stored

    grad_h = tl.zeros((STATE_BLOCK, CHANNEL_BLOCK), tl.float32)
    grad_A = tl.zeros((STATE_BLOCK, CHANNEL_BLOCK), tl.float32)
    grad_D = tl.zeros((CHANNEL_BLOCK,), tl.float32)
    for steps_from_end in range(STEP_COUNT):
        row = (STEP_COUNT - 1 - steps_from_end) * sequence_count + sequence
        offsets = row * CHANNEL_COUNT + channels
        u = _load_float(u_pointer + offsets, channel_mask)
        z = _load_float(z_pointer + offsets, channel_mask)
        delta = _load_float(delta_pointer + offsets, channel_mask)
        grad_y = _load_float(grad_y_pointer + offsets, channel_mask)
        B = _load_float(B_pointer + row * STATE_SIZE + states, state_mask)
        C = _load_float(C_pointer + row * STATE_SIZE + states, state_mask)
        previous_h = _load_float(h_pointer + row * STATE_SIZE * CHANNEL_COUNT + tile, tile_mask)
        step = _compute_softplus(delta)

        sigmoid_z = tl.sigmoid(z)
        ungated = tl.sum(C[:, None] * h, 0) + D * u
        grad_ungated = grad_y * z * sigmoid_z
        tl.store(grad_z_pointer + offsets, grad_y * ungated * sigmoid_z * (1 + z * (1 - sigmoid_z)), channel_mask)
        grad_D += grad_ungated * u

        grad_h += C[:, None] * grad_ungated[None, :]
        partial_offsets = (block * STEP_COUNT * sequence_count + row) * STATE_SIZE + states
        tl.store(grad_C_pointer + partial_offsets, tl.sum(h * grad_ungated[None, :], 1), state_mask)
        tl.store(grad_B_pointer + partial_offsets, tl.sum(grad_h * (step * u)[None, :], 1), state_mask)
        grad_drive = tl.sum(grad_h * B[:, None], 0)  # of Δ u
        tl.store(grad_u_pointer + offsets, grad_drive * step + grad_ungated * D, channel_mask)

        grad_h *= tl.exp(step[None, :] * A)
        grad_exponent = grad_h * previous_h  # of Δ A
        grad_A += grad_exponent * step[None, :]
        grad_step = grad_drive * u + tl.sum(grad_exponent * A, 0)
        tl.store(grad_delta_pointer + offsets, grad_step * tl.sigmoid(delta), channel_mask)
        h = previous_h

    tl.store(grad_A_pointer + sequence * STATE_SIZE * CHANNEL_COUNT + tile, grad_A, tile_mask)
    tl.store(grad_D_pointer + sequence * CHANNEL_COUNT + channels, grad_D, channel_mask)
