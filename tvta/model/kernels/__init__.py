"""The fast paths of training: CPU kernels written in `tvta.jit`, and the Triton scan.

The model is standard PyTorch outside `cpu_kernels()`, so tracing, hooks and profilers see every layer.
Each kernel matches the layers that it replaces to within rounding error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from tvta.jit.loops import LANES

_enabled = ContextVar("cpu_kernels", default=False)


@contextmanager
def cpu_kernels(enabled: bool = True) -> Iterator[None]:
    """Forward passes in this context use the CPU kernels where they apply, and so do their backward passes."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def can_use_cpu_kernel(weight: Tensor) -> bool:
    """Whether the kernels are enabled and support a layer with this `weight` [output channels, ...]."""
    if torch.compiler.is_compiling() or not _enabled.get():
        return False
    return weight.is_cpu and weight.dtype == torch.float32 and len(weight) % LANES == 0
