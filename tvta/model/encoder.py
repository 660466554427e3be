"""The embedding and ResNet-18, applied to each frame with its neighbours."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.model.kernels.convolution import apply_convolution
from tvta.model.kernels.embedding import embed_windows, pool_embedding
from tvta.settings.model import ModelConfig
from tvta.spiking.packing import FRAME_BUCKET

STRIDE = 32  # input cells per output location, along each axis


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(apply_convolution(x, self.conv))


class DropPath(nn.Dropout):
    """Stochastic depth: drops a frame's entire residual branch."""

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.new_ones(len(x), 1, 1, 1)) if self.training and self.p else x


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, drop_path: float) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = ConvNorm(outputs, outputs, 3)
        self.drop_path = DropPath(drop_path)
        self.shortcut = nn.Identity() if (inputs, stride) == (outputs, 1) else ConvNorm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.second(self.first(x).relu_())
        return (self.drop_path(branch) + self.shortcut(x)).relu_()


def iterate_block_sizes(config: ModelConfig) -> Iterator[tuple[int, int, int, float]]:
    """Each residual block's input width, output width, stride and DropPath rate."""
    inputs = config.widths[0]
    for stage, (width, drop_path) in enumerate(zip(config.widths, config.drop_path, strict=True)):
        for block in range(config.blocks_per_stage):
            yield inputs, width, 2 if stage and not block else 1, drop_path
            inputs = width


def build_frame_windows(voxels: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Clips [batch, T, 2, H, W], each padded with `window // 2` empty frames at both ends, as frames [n, 2, H, W].

    Also returns the frame indexes of each window, [T, batch, window].
    """
    padded = F.pad(voxels, (0, 0, 0, 0, 0, 0, window // 2, window // 2)).flatten(0, 1)
    indexes = torch.arange(len(padded), device=voxels.device).view(len(voxels), -1)  # [batch, T + window - 1]
    return padded, indexes.unfold(1, window, 1).transpose(0, 1)


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.window = config.embedding_frames
        self.skip_empty_frames = config.skip_empty_frames
        # The paper's Conv3d, as a 2D convolution over a window of frames stacked along channels.
        self.embedding: nn.Module = ConvNorm(2 * self.window, config.widths[0], config.embedding_kernel, stride=2)
        self.blocks = nn.Sequential(*(ResidualBlock(*sizes) for sizes in iterate_block_sizes(config)))

    def forward(self, voxels: Tensor) -> Tensor:
        """Counts [batch, T, 2, H, W] to features [T, batch, locations, channels]."""
        batch, frames = voxels.shape[:2]
        padded, rows = build_frame_windows(voxels, self.window)
        rows = rows.flatten(0, 1)  # [T * batch, window]
        feature_indexes = torch.arange(len(rows), device=voxels.device)  # of each window's features
        if self.skip_empty_frames or not self.training:
            frame_has_events = padded.flatten(1).amax(1) > 0
            window_has_events = frame_has_events[rows].any(1)
            selected, feature_indexes = select_windows(window_has_events)
            rows = rows[selected]  # [n, window]
        windows = padded.index_select(0, rows.flatten())  # [n * window, 2, H, W]
        windows = windows.view(len(rows), -1, *voxels.shape[3:])  # [n, window * 2, H, W]
        features = self.encode(windows).index_select(0, feature_indexes)  # [T * batch, locations, channels]
        return features.unflatten(0, (frames, batch))

    def encode(self, windows: Tensor) -> Tensor:
        """Counts [n, window * 2, H, W] to features [n, locations, channels]."""
        if isinstance(self.embedding, ConvNorm):
            embedded = embed_windows(windows, self.embedding)
        else:  # an export substitutes its own layer, with its own input layout
            embedded = pool_embedding(self.embedding(windows))
        maps = self.blocks(embedded)  # [n, channels, H / STRIDE, W / STRIDE]
        return maps.flatten(2).transpose(1, 2)


def select_windows(has_events: Tensor) -> tuple[Tensor, Tensor]:
    """The indexes of the windows to encode, and each window's index among those. Empty windows share their features.

    On a GPU the number of indexes is static, because reading it would make the host wait. The selected windows are
    repeated evenly to fill it, so batch norm sees the same fraction of empty windows as it does on a CPU.
    """
    window_count = len(has_events)
    bucket_count = has_events.sum() // FRAME_BUCKET + 1  # with capacity for at least one empty window
    selected_count = (bucket_count * FRAME_BUCKET).clamp(max=window_count)
    order = has_events.view(torch.uint8).argsort(descending=True, stable=True)  # empty windows last
    ranks = order.argsort().minimum(selected_count - 1)
    if has_events.is_cpu:
        return order[:selected_count], ranks
    return repeat_evenly(order, ranks, selected_count)


def repeat_evenly(order: Tensor, ranks: Tensor, selected_count: Tensor) -> tuple[Tensor, Tensor]:
    """`order[:selected_count]` repeated to the length of `order`, and the index there of each of `ranks`."""
    length = len(order)
    repeated = order[torch.arange(length, device=order.device) * selected_count // length]
    return repeated, (ranks * length + selected_count - 1) // selected_count
