"""Kernels that count events."""

from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from tvta.events import Events, Roi
from tvta.frontend.selection import build_inside_predicate, check_sensor_size
from tvta.jit.compiler import run_pass
from tvta.jit.language import INDEX, INT32, Arguments, Value, Variable, constant, vector_loop, when, where
from tvta.jit.loops import LANES, accumulate_histogram, allocate_histogram, build_divider

BLOCKS = 8  # along each side of a region, in `count_blocks`


def count_inside(events: Events, region: Roi) -> int:
    total = np.empty(1, np.int64)
    run_pass(_count_inside, **events.to_kernel_arguments(), region=np.array(region, np.int64), total=total)
    return total.item()


def _count_inside(a: Arguments) -> None:
    is_inside, total = build_inside_predicate(a.region), Variable(constant(0, INDEX))
    for index, lanes in vector_loop(a.count, LANES):
        total.value += is_inside(a.x.load(index, lanes), a.y.load(index, lanes)).to(INT32).reduce("add").to(INDEX)
    a.total.store(0, total.value)


def count_values(coordinates: NDArray, first: int, size: int) -> NDArray[np.int32]:
    """[size]: how many `coordinates` equal `first`, `first + 1` and so on."""
    check_sensor_size(size)
    values, counts = np.ascontiguousarray(coordinates, np.int32), allocate_histogram(size, np.int32)
    run_pass(_count_values, values=values, count=len(values), first=first, size=size, counts=counts)
    return counts[:size]


def _count_values(a: Arguments) -> None:
    first = a.first.to(INT32)
    accumulate_histogram(a.counts, a.size, a.count, lambda index, lanes: a.values.load(index, lanes) - first)


def count_cells(
    events: Events, region: Roi, cell_px: int = 1, time_bins: tuple[int, int, int] | None = None
) -> NDArray[np.int32]:
    """[time bins, rows, columns]: the events in each square of `cell_px`, from the top left corner of `region`.

    `time_bins` is (start_us, bin_us, bin_count). Without it, one bin contains all times.
    """
    start_us, bin_us, bin_count = time_bins or (0, 0, 1)
    rows, columns = -(-region.height // cell_px), -(-region.width // cell_px)
    check_sensor_size(max(rows, columns))
    size = bin_count * rows * columns
    counts = allocate_histogram(size, np.int32)
    run_pass(
        _count_cells,
        **events.to_kernel_arguments(),
        region=np.array(region, np.int64),
        cell_px=cell_px,
        start_us=start_us,
        bin_us=bin_us,
        bin_count=bin_count,
        rows=rows,
        columns=columns,
        counts=counts,
    )
    return counts[:size].reshape(bin_count, rows, columns)


def _count_cells(a: Arguments) -> None:
    left, top, rows, columns = (number.to(INT32) for number in (a.region.load(0), a.region.load(1), a.rows, a.columns))
    is_inside, divide_by_cell = build_inside_predicate(a.region), build_divider(a.cell_px)
    divide_by_bin, has_time_bins = build_divider(a.bin_us), a.bin_us > 0

    def compute_bin(needs_division: bool, index: Value, lanes: int) -> Value:
        elapsed_us, x, y = a.t_us.load(index, lanes) - a.start_us, a.x.load(index, lanes), a.y.load(index, lanes)
        is_counted = is_inside(x, y) & (elapsed_us.is_index(a.bin_count * a.bin_us) | (has_time_bins == 0))
        row, column = y - top, x - left
        if needs_division:
            row = where(has_time_bins, divide_by_bin(elapsed_us), 0) * rows + divide_by_cell(row)
            column = divide_by_cell(column)
        return where(is_counted, row * columns + column, -1)

    for needs_division in (False, True):  # one loop for each case
        with when((a.cell_px * a.bin_count > 1) == int(needs_division)):
            size = a.bin_count * a.rows * a.columns
            accumulate_histogram(a.counts, size, a.count, partial(compute_bin, needs_division))


def count_blocks(
    events: Events, region: Roi, mouth: Roi, time_bins: tuple[int, int, int]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Count events in a grid of `BLOCKS` x `BLOCKS` over `region`. Also return each block's area in pixels.

    The counts are [1 + time bins, (outside, inside `mouth`), blocks]. Row 0 has the events before the first time bin.
    """
    start_us, bin_us, bin_count = time_bins
    size = (1 + bin_count) * 2 * BLOCKS**2
    counts = allocate_histogram(size, np.float64)
    run_pass(
        _count_blocks,
        **events.to_kernel_arguments(),
        region=np.array(region, np.int64),
        mouth=np.array(mouth, np.int64),
        start_us=start_us,
        bin_us=bin_us,
        size=size,
        counts=counts,
    )
    return counts[:size].reshape(-1, 2, BLOCKS**2), _get_block_areas(region.width, region.height)


def _count_blocks(a: Arguments) -> None:
    left, top = a.region.load(0).to(INT32), a.region.load(1).to(INT32)
    divide_by_width, divide_by_height = build_divider(a.region.load(2)), build_divider(a.region.load(3))
    divide_by_bin, is_on_mouth = build_divider(a.bin_us), build_inside_predicate(a.mouth)

    def compute_bin(index: Value, lanes: int) -> Value:
        t_us, x, y = (column.load(index, lanes) for column in (a.t_us, a.x, a.y))
        row = where(t_us < a.start_us, 0, 1 + divide_by_bin((t_us - a.start_us).to(INT32)))
        block = divide_by_height((y - top) * BLOCKS) * BLOCKS + divide_by_width((x - left) * BLOCKS)
        return (2 * row + is_on_mouth(x, y).to(INT32)) * BLOCKS**2 + block

    accumulate_histogram(a.counts, a.size, a.count, compute_bin)


def compute_block_areas(width: int, height: int) -> NDArray[np.float64]:
    """[blocks]. Along a side of n pixels, pixel p is in block p * BLOCKS // n."""
    x_edges, y_edges = ((np.arange(BLOCKS + 1) * side + BLOCKS - 1) // BLOCKS for side in (width, height))
    areas = (y_edges[1:] - y_edges[:-1])[:, None] * (x_edges[1:] - x_edges[:-1])
    return areas.reshape(-1).astype(np.float64)


_get_block_areas = lru_cache(maxsize=64)(compute_block_areas)
