"""The registry of user-defined temporal blocks for TDA.

A run stores only a block's name, so opening a run never imports code. The caller registers the block first.
"""

from collections.abc import Callable

from torch import nn

from tvta.errors import TvtaError

BlockFactory = Callable[[int], nn.Module]

_factories: dict[str, BlockFactory] = {}


def register_block(name: str, factory: BlockFactory) -> None:
    """Make the setting `tda_block=name` use `factory(channels)` in TDA, in this process.

    The block maps [frames, trajectories, channels] to the same shape, and `torch.onnx.export` must be able to trace it.
    """
    _factories[name] = factory


def create_block(name: str, channels: int) -> nn.Module:
    if name not in _factories:
        raise TvtaError(f"TDA's block '{name}' is not registered; in Python, call tvta.blocks.register_block first")
    return _factories[name](channels)
