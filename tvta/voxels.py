"""Voxelization: counts events by frame, polarity and position."""

import math

import numpy as np
from numpy.typing import NDArray

from tvta.events import Events
from tvta.frontend.localization import RoiOption, localize_word
from tvta.jit.compiler import run_pass
from tvta.jit.language import INT32, UINT8, Arguments, Value, where
from tvta.jit.loops import allocate_histogram, build_divider, iterate_bins
from tvta.settings.voxels import VoxelConfig

MAX_COUNT = 127  # so that the input is exact in INT8

Voxels = NDArray[np.uint8]


def voxelize_word(events: Events, config: VoxelConfig, roi: RoiOption = None) -> Voxels:
    """The whole front end: from an utterance on any sensor to the model's input [frames, 2, rows, columns].

    `roi` is as in `Recognizer.predict`. Raises `TvtaError` if the region is empty, or `events` last over a minute.
    """
    return voxelize(localize_word(events, config, roi).apply(events, config), config)


def voxelize(events: Events, config: VoxelConfig, shift_px: tuple[int, int] = (0, 0)) -> Voxels:
    """Count events into [frames, (OFF, ON), rows, columns], with the crop shifted by `shift_px` (x, y)."""
    size = math.prod(config.shape)
    counts = allocate_histogram(size, np.uint8)
    if len(events):
        run_pass(
            _count_voxels,
            **events.to_kernel_arguments(),
            first_us=int(events.t_us.min()),
            left=config.margin_px + shift_px[0],
            top=config.margin_px + shift_px[1],
            crop_px=config.crop_px,
            cell_px=config.cell_px,
            side=config.side,
            frames=config.frames,
            bin_us=config.bin_us,
            counts=counts,
            size=size,
        )
    return counts[:size].reshape(config.shape)


def _count_voxels(a: Arguments) -> None:
    left, top, crop_px, side = (number.to(INT32) for number in (a.left, a.top, a.crop_px, a.side))
    divide_by_bin, divide_by_cell = build_divider(a.bin_us), build_divider(a.cell_px)

    def compute_voxel(index: Value, lanes: int) -> Value:
        elapsed_us = a.t_us.load(index, lanes) - a.first_us
        x, y = a.x.load(index, lanes) - left, a.y.load(index, lanes) - top
        is_counted = elapsed_us.is_index(a.frames * a.bin_us) & x.is_index(crop_px) & y.is_index(crop_px)
        plane = 2 * divide_by_bin(elapsed_us.to(INT32)) + (a.on.load(index, lanes) != 0).to(INT32)
        return where(is_counted, (plane * side + divide_by_cell(y)) * side + divide_by_cell(x), -1)

    for _, voxel in iterate_bins(a.count, a.size, compute_voxel):
        count = a.counts.load(voxel)
        a.counts.store(voxel, count + (count < MAX_COUNT).to(UINT8))
