"""The Mamba-1 mixer, with mamba-ssm's parameter names and initialisation, and its bidirectional block."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.model.kernels.convolution import apply_causal_convolution
from tvta.model.scan import SelectiveScan
from tvta.settings.model import MambaConfig

STEP_RANGE = (1e-3, 1e-1)  # of the initial Δ, drawn log-uniformly


class Mamba(nn.Module):
    def __init__(self, channels: int, config: MambaConfig) -> None:
        super().__init__()
        inner, rank = config.expand * channels, math.ceil(channels / 16)
        self.sizes = [rank, config.state, config.state]
        self.in_proj = nn.Linear(channels, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, config.conv, groups=inner)
        self.x_proj = nn.Linear(inner, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        with torch.no_grad():
            self.dt_proj.weight.uniform_(-(rank**-0.5), rank**-0.5)
            step = torch.empty(inner).uniform_(*map(math.log, STEP_RANGE)).exp()
            self.dt_proj.bias.copy_(step.expm1().log())  # the inverse of softplus
        self.A_log = nn.Parameter(torch.arange(1.0, config.state + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        self.scan = SelectiveScan()
        self.out_proj = nn.Linear(inner, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """[T, batch, channels] to the same shape."""
        u, z = self.in_proj(x).chunk(2, dim=-1)  # each [T, batch, inner]
        u = F.silu(apply_causal_convolution(u, self.conv1d))
        low_rank_delta, B, C = self.x_proj(u).split(self.sizes, dim=-1)
        delta = self.dt_proj(low_rank_delta)
        A = -self.A_log.exp().T  # [state, inner]
        return self.out_proj(self.scan(u, delta, A, B, C, self.D, z))


class BiMamba(nn.Module):
    def __init__(self, channels: int, config: MambaConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.forwards = Mamba(channels, config)
        self.backwards = Mamba(channels, config)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return x + self.forwards(normed) + self.backwards(normed.flip(0)).flip(0)
