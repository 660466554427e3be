"""The embedding convolution, with its ReLU and max pooling.

On a fine grid most voxels are zero, so the sparse kernel adds each nonzero count's weights to the sums in its receptive
field. The sums are float32, which is exact for integers of this size. On a coarse grid a dense convolution is faster.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels.convolution import launch_direct, pack_filters
from edge.cpu.kernels.epilogue import Epilogue, store_sums
from edge.cpu.kernels.matmul import Tile
from edge.cpu.kernels.plan import Plan, allocate_aligned
from edge.cpu.kernels.targets import Target
from edge.ops import Layer
from edge.ops.embedding import compute_folded_pads
from tvta.jit.language import (
    BOOL,
    FLOAT,
    INDEX,
    INT32,
    UINT8,
    Arguments,
    Pointer,
    Value,
    Variable,
    call_intrinsic,
    constant,
    loop,
    maximum,
    minimum,
    vector_loop,
    when,
    while_loop,
)
from tvta.voxels import Voxels

COLUMN_BITS = 10  # a frame's side is at most 1024
POOL_SIDE = 3  # the stride is 2
MAX_DENSE_SIDE = 64  # up to this size, more than 10% of a word's voxels are nonzero
MAX_UNROLLED_VECTORS = 32


class EmbeddingKernel:
    def __init__(self, target: Target, layer: Layer, weights: NDArray, **parameters: NDArray) -> None:
        self._window, self._kernel = layer.settings["window"], layer.settings["kernel"]
        self._front_pad, _ = compute_folded_pads(self._kernel)
        self._is_dense = layer.is_quantized and layer.settings["side"] <= MAX_DENSE_SIDE
        self._matrix = pack_filters(target, weights)
        self._epilogue = Epilogue(layer, self._matrix, **parameters)
        channels, _, self._taps, _ = weights.shape
        blocks = weights.reshape(channels, self._window, 2, 2, 2, self._taps, self._taps)
        # [frame, row of the kernel in blocks, row in a block, polarity, column in a block, output column, channel]
        unfolded = blocks[..., ::-1].transpose(1, 5, 3, 2, 4, 6, 0)
        self._voxel_weights = allocate_aligned(unfolded.shape, np.float32)
        self._voxel_weights[...] = unfolded

    def __call__(self, plan: Plan, x: Voxels) -> NDArray:
        """Counts [n + window - 1, 2, side, side] to [n, channels, side / 4, side / 4]."""
        assert x.dtype == np.uint8 and len(x) >= self._window
        pooled = math.ceil(x.shape[-1] / 4)
        y = plan.allocate_array((len(x) - self._window + 1, pooled, pooled, self._matrix.columns), self._epilogue.dtype)
        (self._launch_dense if self._is_dense else self._launch_sparse)(plan, x, y)
        return np.moveaxis(y, -1, 1)

    def _launch_dense(self, plan: Plan, x: Voxels, y: NDArray) -> None:
        frames, half, channels = len(y), x.shape[-1] // 2, y.shape[-1]
        folded = plan.allocate_array((frames, half, half, 8 * self._window), np.int8)
        blocks = plan.allocate_scratch(self._window * half, np.int64)
        arrays = {"x": x.view(np.int16), "y": folded.view(np.int64), "blocks": blocks}
        plan.launch(_fold_blocks, self._window, task_count=frames, half=half, **arrays)
        active = plan.allocate_array((frames, half, half, channels), y.dtype)
        arguments = self._epilogue.build_arguments(active, folded)
        launch_direct(plan, self._matrix, folded, self._taps, 1, self._front_pad, arguments)
        lanes = math.gcd(channels, 4 * plan.target.lanes // y.itemsize)
        plan.launch(_compute_max_pool, lanes, task_count=frames, x=active, y=y, half=half, columns=channels)

    def _launch_sparse(self, plan: Plan, x: Voxels, y: NDArray) -> None:
        side, channels = x.shape[-1], y.shape[-1]
        lists = {
            "entries": plan.allocate_array((len(x), 2 * side * side), np.int32),
            "row_starts": plan.allocate_array((len(x), side + 1), np.int32),
        }
        plan.launch(_list_nonzero_counts, task_count=len(x), x=x, side=side, **lists)
        line_pitch = (side // 2 + self._taps - 1) * channels
        plan.launch(
            _scatter_counts,
            self._taps * channels,
            task_count=len(y),
            voxel_weights=self._voxel_weights,
            lines=plan.allocate_scratch(POOL_SIDE * line_pitch, np.float32),
            line_pitch=line_pitch,
            side=side,
            window=self._window,
            kernel=self._kernel,
            taps=self._taps,
            front_pad=self._front_pad,
            **lists,
            **self._epilogue.build_arguments(y, y),
        )


def _fold_blocks(a: Arguments, target: Target, window: int) -> None:
    """Move each 2 x 2 block of a window into channels. Two columns are copied as one int16, a block as one int64."""
    for y in loop(0, a.half):
        for k in range(window):
            planes = [a.x + ((2 * (a.task_index + k) + polarity) * a.half + y) * 2 * a.half for polarity in (0, 1)]
            for x, lanes in vector_loop(a.half, target.lanes // 2):
                pairs = [plane.load(row * a.half + x, lanes).to(INDEX) for plane in planes for row in (0, 1)]
                blocks = reduce(or_, (pair << 16 * index for index, pair in enumerate(pairs)))  # no pair is negative
                a.blocks.store(k * a.half + x, blocks)
        for x in loop(0, a.half):
            for k in range(window):
                a.y.store(((a.task_index * a.half + y) * a.half + x) * window + k, a.blocks.load(k * a.half + x))


def _compute_max_pool(a: Arguments, target: Target, lanes: int) -> None:
    pooled, frame = (a.half + 1) // 2, a.x + a.task_index * a.half * a.half * a.columns
    pitch = a.half * a.columns
    for y in loop(0, pooled):
        for x, offset, pool_maximum in _iterate_pool_maxima(a, a.half, y, lambda row: frame + row * pitch, lanes):
            a.y.store(((a.task_index * pooled + y) * pooled + x) * a.columns + offset, pool_maximum)


def _iterate_pool_maxima(
    a: Arguments, half: Value, y: Value, get_line: Callable[[Value], Pointer], lanes: int
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield the column, channel offset and maximum for each vector of pooled row `y`."""

    def clamp_index(index: Value) -> Value:  # repeating an edge element does not change the maximum
        return minimum(maximum(index, 0), half - 1)

    lines = [get_line(clamp_index(2 * y + k)) for k in (-1, 0, 1)]
    for x in loop(0, (half + 1) // 2):
        cells = [line + clamp_index(2 * x + k) * a.columns for line in lines for k in (-1, 0, 1)]
        for offset in loop(0, a.columns, lanes):
            yield x, offset, reduce(maximum, (cell.load(offset, lanes) for cell in cells))


def _list_nonzero_counts(a: Arguments, target: Target) -> None:
    """List a frame's nonzero voxels by row. Each entry packs the row, polarity, column and count."""
    entries, row_starts = a.entries + a.task_index * 2 * a.side * a.side, a.row_starts + a.task_index * (a.side + 1)
    count = Variable(constant(0, INDEX))
    row_starts.store(0, count.value.to(INT32))
    for y in loop(0, a.side):
        for polarity in loop(0, 2):
            row = a.x + ((2 * a.task_index + polarity) * a.side + y) * a.side
            for start, lanes in vector_loop(a.side, 8):
                occupied = row.load(start, lanes) != 0
                bits = Variable((occupied.view(UINT8) if lanes > 1 else occupied).to(INDEX))
                with while_loop(lambda: bits.value != 0):  # noqa: B023
                    x = start + call_intrinsic("llvm.cttz.i64", INDEX, 1, bits.value, constant(1, BOOL))
                    position = (2 * y + polarity) << COLUMN_BITS | x
                    entries.store(count.value, (position << 8 | row.load(x).to(INDEX)).to(INT32))
                    count.value += 1
                    bits.value &= bits.value - 1
        row_starts.store(y + 1, count.value.to(INT32))


def _scatter_counts(a: Arguments, target: Target, span: int) -> None:
    """Each count contributes to `span` consecutive sums in every output line whose receptive field contains it."""
    lanes, half = target.lanes, a.side // 2
    for y in loop(0, half):
        line, block_top, top = a.lines + y % POOL_SIDE * a.line_pitch, 2 * (y - a.front_pad), 2 * y - a.kernel // 2
        for offset in loop(0, a.line_pitch, lanes):
            line.store(offset, constant(0, FLOAT, lanes))
        for k in loop(0, a.window):
            entries = a.entries + (a.task_index + k) * 2 * a.side * a.side
            row_starts = a.row_starts + (a.task_index + k) * (a.side + 1)
            first, stop = (row_starts.load(row) for row in (maximum(top, 0), minimum(top + a.kernel, a.side)))
            frame_weights = a.voxel_weights + (2 * k * a.taps - block_top) * (4 * span)
            for entry in loop(first.to(INDEX), stop.to(INDEX)):
                bits = entries.load(entry).to(INDEX)
                row = bits >> (COLUMN_BITS + 8)  # 2 * y + polarity
                x = (bits >> 8) & (2**COLUMN_BITS - 1)
                count = (bits & 255).to(FLOAT)
                sums, weights = line + (x >> 1) * a.columns, frame_weights + (2 * row + (x & 1)) * span
                iterate = range if span <= MAX_UNROLLED_VECTORS * lanes else loop
                for tap in iterate(0, span, lanes):
                    sums.store(tap, sums.load(tap, lanes) + count * weights.load(tap, lanes))
        with when((y % 2 > 0) | (y + 1 >= half)):  # all lines of a pooled row are complete
            # The epilogue is monotonic, so it is applied after pooling.
            lines = a.lines + (a.taps - 1 - a.front_pad) * a.columns
            maxima = _iterate_pool_maxima(a, half, y // 2, lambda row: lines + row % POOL_SIDE * a.line_pitch, lanes)  # noqa: B023
            for x, offset, pool_maximum in maxima:
                pixel = (a.task_index * a.out_side + y // 2) * a.out_side + x
                store_sums(a, Tile("float32", 1, 1), pixel, offset, pool_maximum)
