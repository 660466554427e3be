"""Leaky integrate-and-fire (LIF) neurons. One step is one voxel bin.

v ← v + (current - v) / TAU_STEPS        a spike where v > THRESHOLD, after which v = 0
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tvta.spiking.packing import split_by_step

TAU_STEPS = 8 / 7  # a longer time constant blurs the lip motion from layer to layer, and lowers accuracy
LEAK_RATE = (1 / torch.tensor(TAU_STEPS)).item()  # rounded to FP32, as in other simulators
THRESHOLD = 0.6  # one spike on a shortcut exceeds it
SURROGATE_SHARPNESS = 3.0


class Neurons(nn.Module):
    """Currents to spikes, both in the row layout of `PackedClips`."""

    def forward(self, current: Tensor, clips_per_step: Sequence[int]) -> Tensor:
        return _LeakyIntegrateAndFire.apply(current, clips_per_step)


@contextmanager
def record_outputs(model: nn.Module, layer_type: type[nn.Module]) -> Iterator[dict[str, Tensor]]:
    """The output of each layer of `layer_type` in the latest forward pass, by module name."""
    outputs: dict[str, Tensor] = {}
    names = {module: name for name, module in model.named_modules() if isinstance(module, layer_type)}
    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(lambda layer, _, out: outputs.update({names[layer]: out})))
        yield outputs


class _LeakyIntegrateAndFire(torch.autograd.Function):
    """The surrogate gradient is that of a fast sigmoid with a range of 1. The reset has no gradient."""

    @staticmethod
    def forward(ctx: Any, current: Tensor, clips_per_step: Sequence[int]) -> Tensor:
        potential, spikes = torch.zeros_like(current), torch.zeros_like(current)
        v = torch.zeros_like(current[: clips_per_step[0]])
        for x, charged, fired in split_by_step(clips_per_step, current, potential, spikes):
            torch.sub(x, v[: len(x)], out=charged).mul_(LEAK_RATE).add_(v[: len(x)])  # rounds as simulators do
            v = torch.addcmul(charged, charged, torch.gt(charged, THRESHOLD, out=fired), value=-1)
        ctx.clips_per_step = clips_per_step
        ctx.save_for_backward(potential, spikes)
        return spikes

    @staticmethod
    def backward(ctx: Any, grad_spikes: Tensor) -> tuple[Tensor, None]:
        potential, spikes = ctx.saved_tensors
        grad_current = torch.zeros_like(potential)
        grad_next = grad_current[:0]
        steps = split_by_step(ctx.clips_per_step, potential, spikes, grad_spikes, grad_current)
        for charged, fired, grad_fired, grad in reversed(steps):
            denominator = (charged - THRESHOLD).abs_().mul_(SURROGATE_SHARPNESS).add_(1).square_()
            torch.div(grad_fired, denominator, out=grad)
            grad_retained = torch.addcmul(grad_next, grad_next, fired[: len(grad_next)], value=-1)
            grad[: len(grad_next)].add_(grad_retained, alpha=1 - LEAK_RATE)
            grad_next = grad
        return grad_current.mul_(SURROGATE_SHARPNESS / 2 * LEAK_RATE), None
