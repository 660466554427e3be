"""The ONNX form of the passes over events. Each column of their `Events` is an int64 tensor."""

import math
from typing import Any

import numpy as np

from export.frontend.tensor import Operand, Tensor, emit, select
from export.frontend.traced.arrays import arange, bincount, concatenate, select_smallest, select_top_k
from export.frontend.traced.control_flow import cond
from tvta.events import Bounds, Roi
from tvta.frontend.histograms import BLOCKS, compute_block_areas
from tvta.frontend.resampling import GAIN_BITS, MIXERS, SEED_ROW_PITCH, SUBPIXEL_BITS, SUBPIXEL_MASK
from tvta.parsing.columns import MAX_SIDE_PX
from tvta.parsing.timestamps import MAX_TIMESTAMP_US
from tvta.settings.voxels import VoxelConfig
from tvta.voxels import MAX_COUNT

TracedEvents = Any  # an `Events` of tensors
TimeBins = tuple[Operand, Operand, Operand]  # start_us, bin_us, bin_count

# Few runtimes multiply uint32, so the hash is computed in int64. A signed mixer gives the same low 32 bits as the
# unsigned one, and its products cannot overflow.
SIGNED_MIXERS = MIXERS.view(np.int32).tolist()
LOW_BITS = 2**32 - 1


def compute_bounds(events: TracedEvents) -> Bounds:
    columns = events.t_us, events.x, events.y
    first_us, left, top = (select_top_k(column, 1, largest=False)[0][0] for column in columns)
    last_us, right, bottom = (select_top_k(column, 1, largest=True)[0][0] for column in columns)
    return Bounds(first_us, last_us, Roi(left, top, right + 1 - left, bottom + 1 - top))


def subsample_events(events: TracedEvents, stride: Tensor) -> TracedEvents:
    return events[::stride]


def crop_events(events: TracedEvents, bounds: Bounds, region: Roi) -> tuple[TracedEvents, Bounds]:
    selected = events[events.is_inside(region)]
    return selected, cond(selected.t_us.size > 0, lambda: compute_bounds(selected), lambda: bounds)


def pack_pixels(x: Tensor, y: Tensor) -> Tensor:
    return y * MAX_SIDE_PX + x


def exclude_pixels(events: TracedEvents, pixels: Tensor) -> TracedEvents:
    def select_remaining() -> TracedEvents:
        table_size = (select_top_k(events.y, 1, largest=True)[0][0] + 1) * MAX_SIDE_PX
        return events[bincount(pixels, table_size)[pack_pixels(events.x, events.y)] == 0]

    return cond(pixels.size > 0, select_remaining, lambda: events)


def count_inside(events: TracedEvents, region: Roi) -> Tensor:
    return events.is_inside(region).sum()


def count_values(coordinates: Tensor, first: Tensor, size: Tensor) -> Tensor:
    return bincount(coordinates - first, size)


def count_cells(events: TracedEvents, region: Roi, cell_px: Operand = 1, time_bins: TimeBins | None = None) -> Tensor:
    rows, columns = (math.ceil(side / cell_px) for side in (region.height, region.width))
    index = (events.y - region.y) // cell_px * columns + (events.x - region.x) // cell_px
    is_counted, bin_count = events.is_inside(region), 1
    if time_bins:
        start_us, bin_us, bin_count = time_bins
        time_bin = (events.t_us - start_us) // bin_us
        index += time_bin * (rows * columns)
        is_counted &= (events.t_us >= start_us) & (time_bin < bin_count)
    return bincount(index[is_counted], bin_count * rows * columns).reshape(bin_count, rows, columns)


def count_blocks(events: TracedEvents, region: Roi, mouth: Roi, time_bins: TimeBins) -> tuple[Tensor, Any]:
    start_us, bin_us, bin_count = time_bins
    row = select(events.t_us < start_us, 0, 1 + (events.t_us - start_us) // bin_us)
    block = (events.y - region.y) * BLOCKS // region.height * BLOCKS + (events.x - region.x) * BLOCKS // region.width
    counts = bincount((2 * row + events.is_inside(mouth)) * BLOCKS**2 + block, (1 + bin_count) * 2 * BLOCKS**2)
    return counts.astype(np.float64).reshape(-1, 2, BLOCKS**2), compute_block_areas(region.width, region.height)


def voxelize(events: TracedEvents, config: VoxelConfig) -> Operand:
    """As `tvta.voxels.voxelize`, but in float32."""
    first_us = select_smallest(concatenate([events.t_us, [MAX_TIMESTAMP_US]]), 1)  # there may be no events
    frame = (events.t_us - first_us) // config.bin_us
    crop = Roi(config.margin_px, config.margin_px, config.crop_px, config.crop_px)
    row, column = (events.y - crop.y) // config.cell_px, (events.x - crop.x) // config.cell_px
    index = ((frame * 2 + events.on) * config.side + row) * config.side + column
    counts = bincount(index[events.is_inside(crop) & (frame < config.frames)], math.prod(config.shape))
    return np.minimum(counts.astype(np.float32), MAX_COUNT).reshape(*config.shape)


def resample(
    events: TracedEvents, region: Roi, side_px: int, gain: Tensor, origin_us: Tensor, only: Bounds | None = None
) -> TracedEvents:
    is_selected = events.is_inside(region)
    if only:
        is_selected &= events.is_inside(only.box) & (events.t_us >= only.first_us) & (events.t_us <= only.last_us)
    events = events[is_selected]
    x, y = events.x - region.x, events.y - region.y
    pixel = y * SEED_ROW_PITCH + x
    shared_seed = (events.t_us - origin_us + pixel * SIGNED_MIXERS[0]) & LOW_BITS

    def reseed_duplicates() -> Tensor:
        key = shared_seed * 2**31 + 2 * pixel + events.on
        return (shared_seed + _rank_duplicates(key) * SIGNED_MIXERS[3]) & LOW_BITS

    seed = cond((gain < 1) & (pixel.size > 0), reseed_duplicates, lambda: shared_seed)
    copies = (_mix_bits(seed) // 2 ** (32 - GAIN_BITS) + (gain * 2**GAIN_BITS).astype(np.int64)) // 2**GAIN_BITS
    ends, total = copies.cumsum(), copies.sum()
    source = bincount(ends, total + 1).cumsum()[:total]  # each copy's event
    copy = arange(total) - (ends - copies)[source]
    bits = _mix_bits((seed[source] + (copy + 1) * SIGNED_MIXERS[3]) & LOW_BITS)
    subpixels = 2**SUBPIXEL_BITS
    new_x = (x[source] * subpixels + (bits & SUBPIXEL_MASK)) * side_px // (region.width * subpixels)
    new_y = (y[source] * subpixels + (bits // 2**16 & SUBPIXEL_MASK)) * side_px // (region.height * subpixels)
    return type(events)(events.t_us[source], new_x, new_y, events.on[source])


def _rank_duplicates(values: Tensor) -> Tensor:
    """0 for the first occurrence of each value, 1 for the second, and so on."""
    ranked, order = select_top_k(values, values.size, largest=False)
    indexes = arange(values.size)
    is_first = ranked > concatenate([[-1], ranked[:-1]])
    ranks = indexes - indexes[is_first][is_first.astype(np.int64).cumsum() - 1]
    return emit("ScatterElements", ranks, order, ranks)  # back into the order of `values`


def _mix_bits(seed: Tensor) -> Tensor:
    seed = (seed ^ seed // 2**16) * SIGNED_MIXERS[1] & LOW_BITS
    seed = (seed ^ seed // 2**13) * SIGNED_MIXERS[2] & LOW_BITS
    return seed ^ seed // 2**16
