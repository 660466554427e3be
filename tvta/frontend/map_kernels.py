"""Kernels on dense maps: blurs and box means, which supply the operands of the functions in `template`."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from tvta.frontend.template import (
    BOX_CORNERS,
    BOX_INVERSE_AREAS,
    WEIGHTS,
    WIDTHS,
    compute_crest,
    compute_features,
    compute_slope,
)
from tvta.jit.compiler import get_host_processor, run_pass
from tvta.jit.functions import log
from tvta.jit.language import (
    DOUBLE,
    FLOAT,
    INDEX,
    INT32,
    Arguments,
    Pointer,
    Value,
    Variable,
    constant,
    get_lane_indexes,
    loop,
    maximum,
    minimum,
    vector_loop,
    when,
    where,
)
from tvta.jit.loops import LANES, sum_range

ELEMENTWISE = SimpleNamespace(log=log, minimum=minimum, maximum=maximum, where=where)
# Cells that are scored as one vector. Wider than a register, the template's features would spill.
STRIP_LANES = LANES if "+avx512f" in get_host_processor().features else LANES // 2


def blur_maps(maps: NDArray) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Blur each of [maps, rows, columns] with zeros beyond its edges. Also return each result's sum of squares."""
    map_count, rows, columns = maps.shape
    blurred, energies = np.empty(maps.size + LANES, np.float32), np.empty(map_count, np.float32)
    run_pass(
        _blur_maps,
        maps=np.ascontiguousarray(maps),
        map_count=map_count,
        rows=rows,
        columns=columns,
        padded=_allocate_padded_maps(1, rows, columns),
        blurred=blurred,
        energies=energies,
    )
    return blurred[: maps.size].reshape(maps.shape), energies


def _blur_maps(a: Arguments) -> None:
    size = a.rows * a.columns
    for map_index in loop(0, a.map_count):
        image, energy = _copy_to_padded_map(a, a.maps + map_index * size), Variable(constant(0, FLOAT, LANES))
        for index, column in _iterate_vectors(a):
            blurred = _blur_vector(a, image + index, column)
            a.blurred.store(map_index * size + index, blurred)
            energy.value += blurred * blurred
        a.energies.store(map_index, energy.value.sum())


def compute_crests_and_slopes(activity: NDArray) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """`template.compute_crest` and `template.compute_slope` for each cell of `activity`, after two blurs."""
    rows, columns = activity.shape
    crests, slopes = np.empty(activity.size + LANES, np.float32), np.empty(activity.size + LANES, np.float32)
    run_pass(
        _compute_crests_and_slopes,
        activity=np.ascontiguousarray(activity),
        rows=rows,
        columns=columns,
        padded=_allocate_padded_maps(2, rows, columns),
        crests=crests,
        slopes=slopes,
    )
    return crests[:-LANES].reshape(rows, columns), slopes[:-LANES].reshape(rows, columns)


def _compute_crests_and_slopes(a: Arguments) -> None:
    smooth = _copy_to_padded_map(a, a.activity)
    intermediate = smooth + (a.rows + 2) * a.columns + 2 * LANES
    for source, target in ((smooth, intermediate), (intermediate, smooth)):
        for index, column in _iterate_vectors(a):
            target.store(index, _blur_vector(a, source + index, column))
    for index, column in _iterate_vectors(a):
        above, left, centre, below = (smooth.load(index + step, LANES) for step in (-a.columns, -1, 0, a.columns))
        a.crests.store(index, compute_crest(above, centre, below, ELEMENTWISE))
        a.slopes.store(index, compute_slope(where(column > 0, left, centre), centre, ELEMENTWISE))


def _allocate_padded_maps(count: int, rows: int, columns: int) -> NDArray[np.float32]:
    """Scratch memory, in which each map has a row and a vector of zeros before it and after it."""
    return np.zeros((count, (rows + 2) * columns + 2 * LANES), np.float32)


def _copy_to_padded_map(a: Arguments, source: Pointer) -> Pointer:
    image = a.padded + a.columns + LANES
    for index, lanes in vector_loop(a.rows * a.columns, LANES):
        image.store(index, source.load(index, lanes).to(FLOAT))
    return image


def _iterate_vectors(a: Arguments) -> Iterator[tuple[Value, Value]]:
    """The index of each vector of a map, and its lanes' columns. A row's last vector extends into the next row."""
    for row in loop(0, a.rows):
        for start in loop(0, a.columns, LANES):
            yield row * a.columns + start, start.to(INT32) + get_lane_indexes(LANES)


def _blur_vector(a: Arguments, cells: Pointer, column: Value) -> Value:
    """[LANES]: a 1-2-1 filter along each axis, from `cells` on. A lane past the end of its row is 0."""
    left, centre, right = (
        2 * cells.load(dx, LANES) + cells.load(dx - a.columns, LANES) + cells.load(dx + a.columns, LANES)
        for dx in (-1, 0, 1)
    )
    last = a.columns.to(INT32) - 1
    return where(column <= last, 2 * centre + where(column > 0, left, 0) + where(column < last, right, 0), 0)


def score_positions(
    activity: NDArray, slopes: NDArray, row: NDArray, column: NDArray, width_range: slice, weights: NDArray = WEIGHTS
) -> NDArray[np.float32]:
    """[widths, positions]: the template's features times `weights`, for each of `WIDTHS[width_range]`.

    Adjacent positions in a row are scored as one vector, so row-major order is fastest.
    """
    rows, columns = activity.shape
    assert activity.size and slopes.shape == activity.shape
    assert row.shape == column.shape == (len(row),) and weights.shape == WEIGHTS.shape
    widths = WIDTHS[width_range]
    scores = np.empty((len(widths), len(row)), np.float32)
    run_pass(
        _score_positions,
        activity=np.ascontiguousarray(activity, np.float32),
        slopes=np.ascontiguousarray(slopes, np.float32),
        rows=rows,
        columns=columns,
        row=np.ascontiguousarray(row, np.int64),
        column=np.ascontiguousarray(column, np.int64),
        position_count=len(row),
        widths=widths,
        width_count=len(widths),
        corners=BOX_CORNERS[width_range],
        inverse_areas=BOX_INVERSE_AREAS[width_range],
        weights=np.ascontiguousarray(weights, np.float32),
        tables=np.zeros((2, rows + 1, columns + 2 * STRIP_LANES), np.float32),
        strip=np.empty((len(widths), STRIP_LANES), np.float32),
        scores=scores,
    )
    return scores


def _score_positions(a: Arguments) -> None:
    """`strip` caches the scores of `STRIP_LANES` consecutive cells of a row, for every position that falls in it."""
    box_means = _build_box_means(a, a.activity, 0), _build_box_means(a, a.slopes, 1)
    strip_row, strip_column = Variable(constant(0, INDEX)), Variable(constant(0, INDEX))
    for position in loop(0, a.position_count):
        row, column = a.row.load(position), a.column.load(position)
        is_in_strip = (position > 0) & (row == strip_row.value) & (column - strip_column.value).is_index(STRIP_LANES)
        with when(is_in_strip == 0):
            strip_row.value, strip_column.value = row, column
            for width_index in loop(0, a.width_count):
                get_activity, get_slope = (partial(means, width_index, row, column) for means in box_means)
                features = compute_features(get_activity, get_slope, a.widths.load(width_index).to(FLOAT), ELEMENTWISE)
                score = constant(0, FLOAT, STRIP_LANES)
                for index, feature in enumerate(features):
                    score += feature * a.weights.load(index)
                a.strip.store(width_index * STRIP_LANES, score)
        for width_index in loop(0, a.width_count):
            score = a.strip.load(width_index * STRIP_LANES + column - strip_column.value)
            a.scores.store(width_index * a.position_count + position, score)


def _build_box_means(a: Arguments, image: Pointer, table_index: int) -> Callable[[Value, Value, Value, int], Value]:
    """Fill a summed-area table of `image`, and return the function that reads box means from it.

    The table is [rows + 1, columns + 2 * STRIP_LANES]. Its margins repeat its edges, so that a vector may cross them.
    Beyond its edges, the image counts as its own mean.
    """
    pitch, cell_count = a.columns + 2 * STRIP_LANES, a.rows * a.columns
    table = a.tables + table_index * (a.rows + 1) * pitch + STRIP_LANES
    mean = (sum_range(image, 0, cell_count) / cell_count.to(DOUBLE)).to(FLOAT)
    for row in loop(0, a.rows):
        above, line = table + row * pitch, table + (row + 1) * pitch
        row_sum = Variable(constant(0, FLOAT))
        for column in loop(0, a.columns):
            row_sum.value += image.load(row * a.columns + column) - mean
            line.store(column + 1, above.load(column + 1) + row_sum.value)
        line.store(a.columns, line.load(a.columns).repeat(STRIP_LANES))

    def compute_means(width_index: Value, row: Value, column: Value, box_index: int) -> Value:
        """[STRIP_LANES], for a box around each cell from `column` on."""
        box = width_index * BOX_CORNERS.shape[1] + box_index
        left, right = (minimum(maximum(column + a.corners.load(4 * box + k), -STRIP_LANES), a.columns) for k in (0, 2))
        top, bottom = (minimum(maximum(row + a.corners.load(4 * box + k), 0), a.rows) for k in (1, 3))
        upper, lower = table + top * pitch, table + bottom * pitch
        sum_to_bottom = lower.load(right, STRIP_LANES) - lower.load(left, STRIP_LANES)
        sum_to_top = upper.load(right, STRIP_LANES) - upper.load(left, STRIP_LANES)
        return (sum_to_bottom - sum_to_top) * a.inverse_areas.load(box) + mean

    return compute_means
