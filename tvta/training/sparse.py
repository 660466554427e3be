"""Voxels in a run-length code, for the transfer from loader workers to a GPU. Most voxels are 0."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvta.voxels import Voxels

MAX_GAP = 255  # of a uint8


class SparseVoxels(NamedTuple):
    """Two bytes for each stored voxel: its flat index minus that of the previous stored voxel, and its count."""

    gaps: Tensor
    counts: Tensor
    shape: tuple[int, ...]  # [clips, frames, 2, H, W]

    def to(self, device: torch.device, non_blocking: bool = False) -> Tensor:
        """The dense uint8 voxels on `device`, with the signature of `Tensor.to`. The host does not wait."""
        gaps = self.gaps.to(device, non_blocking=non_blocking)
        counts = self.counts.to(device, non_blocking=non_blocking)
        indexes = gaps.cumsum(0) - 1
        return counts.new_zeros(math.prod(self.shape)).scatter_(0, indexes, counts).view(self.shape)


def encode_clips(clips: Iterable[Voxels]) -> SparseVoxels:
    """Encode at least one clip [frames, 2, H, W]."""
    gaps, counts = [], []
    for clip in clips:
        flat = clip.reshape(-1)
        is_stored = flat != 0
        is_stored[::MAX_GAP] = True  # so that no gap overflows
        is_stored[-1] = True  # so that the next clip's gaps start from its own first voxel
        indexes = np.flatnonzero(is_stored)
        gaps.append(np.diff(indexes, prepend=-1).astype(np.uint8))
        counts.append(flat[indexes])
    shape = (len(gaps), *clip.shape)
    return SparseVoxels(torch.from_numpy(np.concatenate(gaps)), torch.from_numpy(np.concatenate(counts)), shape)
