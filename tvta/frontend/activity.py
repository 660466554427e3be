"""The activity map: how persistently each cell of a region moves."""

import math
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from tvta.events import Bounds, Events, Roi
from tvta.frontend.native import Ops

SLICE_US = 80_000
MAX_SLICES = 40
PAUSED_SLICES = 20  # an utterance with this many slices contains a pause
PAUSE_PARTS = 5  # the pause fills one of this many equal parts of the utterance
STEADY_FRACTION = 0.8  # of the steady activity that is subtracted; below 1, because speech may fill the utterance
ENERGY_FLOOR, ENERGY_POWER = 0.1, 0.2  # a slice's weight is (its energy + floor * the mean energy) ** -power
BACKGROUND_ONE_IN, BRIGHT_ONE_IN = 4, 100  # the map is 0 at its 25th percentile, and 1 at its 99th
MIN_CONTRAST = 0.01  # between those percentiles, as a fraction of the maximum


def get_visible_region(box: Roi, region: Roi, ops: Ops) -> Roi:
    """The part of `region` that the sensor covers, estimated from the bounding `box` of the events inside it.

    `region` may extend past the sensor's edge. But a `box` of less than half its area indicates an absence of noise.
    """
    dx, dy = box.x - region.x, box.y - region.y
    is_inside = (dx >= 0) & (dx + box.width <= region.width) & (dy >= 0) & (dy + box.height <= region.height)
    return ops.where(is_inside & (2 * box.width * box.height < region.width * region.height), region, box)


def compute_activity_map(events: Events, bounds: Bounds, region: Roi, cell_px: int, ops: Ops) -> NDArray[np.float32]:
    """[rows, columns] of cells of `cell_px`: a weighted sum over time slices of the root of the blurred counts.

    The root favours a patch that moves in many slices over a blink. The weights attenuate the slices in which the whole
    head moves.
    """
    span_us = bounds.last_us + 1 - bounds.first_us
    slice_count = ops.min(ops.max(round(span_us / SLICE_US), 1), MAX_SLICES)
    slices = bounds.first_us, math.ceil(span_us / slice_count), slice_count
    counts, energies = ops.blur_maps(ops.count_cells(events, region, cell_px, slices))  # [slices, rows, columns]
    weights = (energies + ENERGY_FLOOR * ops.sum_values(energies) / slice_count) ** -ENERGY_POWER
    roots = np.sqrt(counts, out=counts)
    total = ops.einsum("s,src->rc", weights, roots)
    activity = ops.cond(
        slice_count >= PAUSED_SLICES,
        lambda: total - STEADY_FRACTION * ops.sum_values(weights) * _compute_steady_activity(roots, ops),
        lambda: total,
    )

    ranked = ops.sort(activity.reshape(-1))
    background = ranked.item(ranked.size // BACKGROUND_ONE_IN)
    bright = ranked.item(-1 - ranked.size // BRIGHT_ONE_IN)
    return np.maximum(activity - background, 0) / ops.max(bright - background, MIN_CONTRAST * ranked.item(-1))


def _compute_steady_activity(roots: NDArray, ops: Ops) -> NDArray:
    """[rows, columns]: each cell's mean over its quietest part. A mouth pauses; a fan or a screen does not."""
    part_length, remainder = roots.shape[0] // PAUSE_PARTS, roots.shape[0] % PAUSE_PARTS
    edges = [part * part_length + ops.min(part, remainder) for part in range(PAUSE_PARTS + 1)]
    return reduce(np.minimum, (roots[edges[part] : edges[part + 1]].mean(0) for part in range(PAUSE_PARTS)))
