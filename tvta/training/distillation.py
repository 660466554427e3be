"""Distillation from a trained conventional model into a spiking one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tvta.events import Events
from tvta.frontend.localization import localize_word
from tvta.model.network import TVTA
from tvta.voxels import VoxelConfig, Voxels, voxelize

STATE_WEIGHTS = (1.0, 2.0)  # of the word encoder's input and of its output


def normalize_voxels(voxels: Tensor, config: VoxelConfig) -> Tensor:
    """Apply the front end's normalization to unnormalized `voxels` [batch, T, 2, H, W], without shifting frames.

    A chip's encoder reads unnormalized events, but its teacher was trained on centred mouths only.
    """
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    clips = np.stack([_normalize_clip(clip, config, rng) for clip in voxels.cpu().numpy()])
    return torch.from_numpy(clips).to(voxels.device)


def _normalize_clip(voxels: Voxels, config: VoxelConfig, rng: np.random.Generator) -> Voxels:
    occupied = np.flatnonzero(voxels > 0)
    if not len(occupied):
        return voxels
    frame, polarity, *cell = np.unravel_index(occupied.repeat(voxels.ravel()[occupied]), voxels.shape)
    # Each event gets a random time and position within its voxel.
    t_us = frame * config.bin_us + rng.integers(config.bin_us, size=len(frame))
    y, x = config.margin_px + np.array(cell) * config.cell_px + rng.integers(config.cell_px, size=(2, len(frame)))
    events = Events(t_us, x.astype(np.int32), y.astype(np.int32), polarity > 0)
    whole_clip = replace(localize_word(events, config), start_us=0, end_us=config.frames * config.bin_us)
    word = whole_clip.apply(events, config)
    # Frame 0 starts at the first event, so an event outside the crop fixes that start at 0.
    marker = Events(np.zeros(1, np.int64), np.full(1, -1, np.int32), np.full(1, -1, np.int32), np.zeros(1, np.bool_))
    return voxelize(Events.concatenate([marker, word]), config)


@contextmanager
def record_states(model: TVTA) -> Iterator[list[Tensor]]:
    """The word encoder's input and output in the latest forward pass, each [T, batch, width]."""
    states: list[Tensor] = []

    def store_states(_: object, inputs: tuple[Tensor], output: Tensor) -> None:
        states[:] = inputs[0].float(), output.float()

    with model.decoder.word_encoder.register_forward_hook(store_states):
        yield states


def compute_state_loss(states: list[Tensor], targets: list[Tensor]) -> Tensor:
    """The weighted sum of the squared errors, each divided by its target's variance."""
    errors = [
        weight * F.mse_loss(state, target) / target.var((0, 1), correction=0).mean().clamp(min=1e-6)
        for weight, state, target in zip(STATE_WEIGHTS, states, targets, strict=True)
    ]
    return torch.stack(errors).sum()
