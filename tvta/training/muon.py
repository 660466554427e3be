"""Muon: momentum, made orthogonal before it is applied.

`torch.optim.Muon` takes only 2D weights, one at a time, and works in bf16, which most CPUs have to emulate.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_TERMS = (3.4445, -4.7750, 2.0315)  # each step takes a singular value s to a s + b s³ + c s⁵
ADAMW_RMS = 0.2  # of a typical AdamW update. Muon's are scaled to it, so that one learning rate serves both.


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Mapping[Tensor, int], weight_decay: float) -> None:
        """`matrices` maps each weight to the number of matrices stacked in its rows. The decay is decoupled."""
        super().__init__(list(matrices), {"lr": 0.0, "weight_decay": weight_decay})
        self._matrices = matrices

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        decay = 1 - group["lr"] * group["weight_decay"]  # a tensor in a CUDA graph, as the learning rate is
        by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight, count in self._matrices.items():
            if weight.grad is not None:
                direction = self._apply_nesterov_momentum(weight, weight.grad).reshape(count, len(weight) // count, -1)
                by_shape[direction.shape[1:]][weight] = direction  # [count, rows, columns]
        for shape, directions in by_shape.items():
            updates = orthogonalize_matrices(torch.cat(list(directions.values())))
            updates = updates * (group["lr"] * ADAMW_RMS * math.sqrt(max(shape)))
            counts = [len(direction) for direction in directions.values()]
            for weight, update in zip(directions, updates.split(counts), strict=True):
                weight.mul_(decay)
                weight.sub_(update.reshape(weight.shape))

    def _apply_nesterov_momentum(self, weight: Tensor, grad: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return grad.lerp(state["momentum_buffer"].lerp_(grad, 1 - MOMENTUM), MOMENTUM)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [count, rows, columns] near to 1, and keep its singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_TERMS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT  # [count, rows, rows]
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
