"""A 3 x 3 convolution by Winograd's algorithm: one matrix product per transform point, with one row per pixel tile.

Quantized values are widened to int16, so that the transforms cannot overflow. Four channels then fill two cells, in the
order (0, 2) and (1, 3), which is how shifts separate a cell of int8 weights.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels.epilogue import store_sums
from edge.cpu.kernels.matmul import Accumulators, PackedMatrix, Tile, add_products, compute_tile
from edge.cpu.kernels.plan import CACHE_LINE, Plan
from edge.cpu.kernels.targets import Target
from edge.ops.layer import INT8_MAX
from tvta.jit.language import FLOAT, INT16, INT32, Arguments, Pointer, Value, loop, minimum, when
from tvta.jit.tilings import TILINGS, WinogradTiling

BLOCK_ROWS = 60  # amortizes the weight transform, and still fits in the cache
# The cost of transforming one point, in multiplications: per input channel, per output channel, and per pair.
INPUT_COST, OUTPUT_COST, WEIGHT_COST = 12, 25, 6
CACHE_PADDING = CACHE_LINE // 4  # cells between rows and between points, which prevents cache set conflicts


def list_tilings(target: Target, weights: NDArray, stride: int) -> list[WinogradTiling]:
    """List the tilings that apply to `weights` [outputs, inputs, rows, columns] and, in int8, cannot overflow."""
    tilings = [tiling for tiling in TILINGS if (weights.shape[-1], stride) == (3, tiling.stride)]
    if weights.dtype == np.float32 or not tilings:
        return tilings
    if not target.int16_cost or weights.shape[1] % (2 * target.lanes):
        return []
    magnitudes = np.abs(weights).view(np.uint8).sum((1, 2, 3), np.uint32)  # [outputs]
    max_sum = INT8_MAX * int(magnitudes.max())
    return [tiling for tiling in tilings if max_sum <= tiling.max_sum]


def estimate_cost(
    plan: Plan, matrix: PackedMatrix, frames: int, side: int, inputs: int, tiling: WinogradTiling
) -> float:
    """The unit is one multiplication of a direct convolution."""
    rows, outputs = frames * math.ceil(side / tiling.side) ** 2, matrix.columns
    blocks, partitions = _partition_work(plan, rows)
    products = rows * (inputs * outputs + INPUT_COST * inputs * partitions + OUTPUT_COST * outputs)
    products += blocks * WEIGHT_COST * inputs * outputs
    return (
        tiling.span**2 * products * (1 if matrix.tile.operand_type == "float32" else plan.target.int16_cost or math.inf)
    )


def launch_winograd(
    plan: Plan, tiling: WinogradTiling, matrix: PackedMatrix, x: NDArray, arguments: dict[str, Any]
) -> None:
    """`x` is [frames, side, side, channels]. `arguments` come from `Epilogue`."""
    is_float, points, dtype = matrix.tile.operand_type == "float32", tiling.span**2, matrix.packed.dtype
    tile = Tile("float32" if is_float else "int16", 2 if matrix.tile.vectors % 2 == 0 else matrix.tile.vectors, 4)
    width, cells = tile.vectors * plan.target.lanes, x.shape[-1] if is_float else x.shape[-1] // 2
    tiles_per_side = math.ceil(arguments["out_side"] / tiling.side)
    rows, height = len(x) * tiles_per_side**2, plan.target.get_tile_rows(tile.operand_type)
    blocks, partitions = _partition_work(plan, rows)
    block_rows = math.ceil(rows / blocks / height) * height
    plan.launch(
        _convolve_block,
        tile,
        tiling,
        task_count=math.ceil(rows / block_rows) * partitions,
        x=x,
        padding=np.zeros(x.shape[-1], x.dtype),
        side=x.shape[1],
        channels=x.shape[-1],
        cells=cells,
        tiles_per_side=tiles_per_side,
        rows=rows,
        block_rows=block_rows,
        partitions=partitions,
        partition_columns=math.ceil(matrix.columns / width / partitions) * width,
        stored_width=matrix.width,
        left=plan.allocate_scratch(block_rows * (points * cells + CACHE_PADDING), dtype),
        right=plan.allocate_scratch(points * (cells * width + CACHE_PADDING), dtype),
        sums=plan.allocate_scratch(block_rows * points * width, dtype),
        **arguments,
    )


def _partition_work(plan: Plan, rows: int) -> tuple[int, int]:
    """Return the number of row blocks, and of column partitions per block. Each partition transforms the inputs."""
    blocks = math.ceil(rows / BLOCK_ROWS)
    if blocks < plan.threads:
        return blocks, math.ceil(plan.threads / blocks)
    return math.ceil(blocks / plan.threads) * plan.threads, 1


def _convolve_block(a: Arguments, target: Target, tile: Tile, tiling: WinogradTiling) -> None:
    points, width, height = tiling.span**2, tile.vectors * target.lanes, target.get_tile_rows(tile.operand_type)
    row_pitch, point_pitch = points * a.cells + CACHE_PADDING, a.cells * width + CACHE_PADDING
    first, start = a.task_index // a.partitions * a.block_rows, a.task_index % a.partitions * a.partition_columns
    rows = minimum(a.rows - first, a.block_rows)

    def accumulate(point: Value, top: Value, accumulators: Accumulators, row_indexes: list[Value]) -> None:
        lefts = [a.left + ((top + row) * row_pitch + point * a.cells) for row in row_indexes]
        add_products(target, tile, accumulators, lefts, a.right + point * point_pitch, a.cells)

    for row in loop(0, rows):
        _transform_inputs(a, target, tiling, first + row, a.left + row * row_pitch)
    for column in loop(start, minimum(start + a.partition_columns, a.columns), width):
        _transform_weights(a, target, tiling, column, width, point_pitch)
        for point in loop(0, points):
            for top in loop(0, rows, height):
                sums = a.sums + (top * points + point) * width
                tile_rows = minimum(rows - top, height)
                compute_tile(target, tile, tile_rows, sums, points * width, partial(accumulate, point, top))
        for row in loop(0, rows):
            for offset in loop(0, width, target.lanes):
                sums = a.sums + (row * points * width + offset)
                _transform_outputs(a, target, tile, tiling, first + row, column + offset, sums)


def _transform_inputs(a: Arguments, target: Target, tiling: WinogradTiling, row: Value, out: Pointer) -> None:
    """Write the transformed inputs [points, channels] of tile `row` to `out`."""
    span, is_float = tiling.span, a.x.dtype == FLOAT
    lanes, out = (target.lanes, out) if is_float else (2 * target.lanes, out.view(INT16))
    order = [first + channel for first in range(0, lanes, 4) for channel in (0, 2, 1, 3)]  # as the weights unpack
    frame, top, left = _locate_tile(a, row, tiling.side * tiling.stride)
    for j in loop(0, span):
        pixels = [_get_pixel_pointer(a, frame, top + (i - 1), left + j - 1) for i in range(span)]
        for offset in loop(0, a.channels, lanes):
            line = [pixel.load(offset, lanes) for pixel in pixels]
            line = line if is_float else [values.shuffle(order).to(INT16) for values in line]
            for k, point in enumerate(tiling.inputs(*line)):
                out.store((k * span + j) * a.channels + offset, point)
    for i in loop(0, span):
        pointers = [out + (i * span + j) * a.channels for j in range(span)]
        for offset in loop(0, a.channels, lanes):
            points = tiling.inputs(*(source.load(offset, lanes) for source in pointers))
            for pointer, point in zip(pointers, points, strict=True):
                pointer.store(offset, point)


def _transform_weights(
    a: Arguments, target: Target, tiling: WinogradTiling, column: Value, width: int, pitch: Value
) -> None:
    """Runs for each block, because storing the transformed weights would take up to eight times the memory."""
    is_float, lanes = a.x.dtype == FLOAT, target.lanes
    stored_cells, panel_column = a.cells if is_float else a.cells // 2, column % a.stored_width
    panel = a.weights + ((column - panel_column) * 9 * stored_cells + panel_column)
    for cell in loop(0, a.cells):
        for offset in loop(0, width, lanes):
            source = panel + ((cell if is_float else cell // 2) * a.stored_width + offset)
            taps = [source.load(tap * stored_cells * a.stored_width, lanes) for tap in range(9)]
            if not is_float:  # the even bytes, and then the odd ones
                to_high_byte = (8 - cell % 2 * 8).to(INT16)
                taps = [(tap.view(INT16) << to_high_byte) >> 8 for tap in taps]  # sign extension
            out = a.right + (cell * width + offset)
            for line in zip(*(tiling.taps(*taps[j::3]) for j in range(3)), strict=True):
                for point in tiling.taps(*line):
                    out.store(0, point if is_float else point.view(INT32))
                    out += pitch


def _transform_outputs(
    a: Arguments, target: Target, tile: Tile, tiling: WinogradTiling, row: Value, column: Value, sums: Pointer
) -> None:
    span, lanes, pitch = tiling.span, target.lanes, tile.vectors * target.lanes
    frame, top, left = _locate_tile(a, row, tiling.side)
    for j in loop(0, span):
        pointers = [sums + (i * span + j) * pitch for i in range(span)]
        outputs = tiling.outputs(*(source.load(0, lanes) for source in pointers))
        for pointer, total in zip(pointers, outputs, strict=False):
            pointer.store(0, total)
    for i in loop(0, minimum(a.out_side - top, tiling.side)):
        for x, total in enumerate(tiling.outputs(*(sums.load((i * span + k) * pitch, lanes) for k in range(span)))):
            with when(left + x < a.out_side):
                pixel = (frame * a.out_side + top + i) * a.out_side + left + x
                store_sums(a, tile, pixel, column, tiling.remove_gain(total))


def _locate_tile(a: Arguments, row: Value, step: int) -> tuple[Value, Value, Value]:
    """Return the frame, top and left of tile `row`, for tiles that are `step` pixels apart."""
    line = row // a.tiles_per_side
    return line // a.tiles_per_side, line % a.tiles_per_side * step, row % a.tiles_per_side * step


def _get_pixel_pointer(a: Arguments, frame: Value, y: Value, x: Value) -> Pointer:
    is_inside = (y >= 0) & (y < a.side) & (x >= 0) & (x < a.side)
    return (a.x + ((frame * a.side + y) * a.side + x) * a.channels).select_if(is_inside, a.padding)
