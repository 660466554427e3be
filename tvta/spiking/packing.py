"""A batch of clips packed into rows for a spiking encoder, without each clip's trailing empty frames."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

FRAME_BUCKET = 32  # the convolution library builds a plan per batch size, so batch sizes are multiples of this


class PackedClips:
    """The rows are step 0 of `clips_per_step[0]` clips, then step 1 of the first `clips_per_step[1]`, and so on.

    Clips are in descending length. No neuron fires after a clip's last event leaves the window, so it ends there.
    """

    def __init__(self, voxels: Tensor, window: int) -> None:
        """From counts [batch, T, 2, H, W]. At least one empty row is appended."""
        self.batch, self.frames = voxels.shape[:2]
        steps = torch.arange(1, self.frames + 1, device=voxels.device)
        has_events = voxels.flatten(2).amax(2) > 0  # [batch, T]
        end_steps = (has_events * steps).amax(1) + window // 2
        lengths, order = end_steps.clamp(min=1).sort(descending=True)
        is_active = steps[:, None] <= lengths  # [T, batch]
        self.step, rank = is_active.nonzero(as_tuple=True)  # of each row
        self.clip = order[rank]
        self.clips_per_step = [count for count in is_active.sum(1).tolist() if count]

        padded = F.pad(voxels, (0, 0, 0, 0, 0, 0, window // 2, window // 2))
        frame_indexes = self.step[:, None] + torch.arange(window, device=voxels.device)  # [rows, window]
        windows = padded[self.clip[:, None], frame_indexes].flatten(1, 2)  # [rows, window * 2, H, W]
        padding_rows = FRAME_BUCKET - len(windows) % FRAME_BUCKET
        windows = F.pad(windows, (0, 0, 0, 0, 0, 0, 0, padding_rows))
        self.rows = windows.contiguous(memory_format=torch.channels_last).float()

    def unpack(self, rows: Tensor) -> Tensor:
        """[rows, ...] to [T, batch, ...], with zeros after each clip's end."""
        unpacked = rows.new_zeros(self.frames, self.batch, *rows.shape[1:])
        return unpacked.index_put((self.step, self.clip), rows[: len(self.step)])

    def unpack_features(self, spikes: Tensor) -> Tensor:
        """The last layer's [rows, channels, H, W] to the decoder's [T, batch, locations, channels]."""
        return self.unpack(spikes.flatten(2).transpose(1, 2))


def split_by_step(clips_per_step: Sequence[int], *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """For each step, its rows of each of the packed `tensors`."""
    return list(zip(*(rows[: sum(clips_per_step)].split(list(clips_per_step)) for rows in tensors), strict=True))
