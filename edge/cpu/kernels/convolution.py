"""A convolution with optional shortcut and ReLU, in float32 or int8. The memory layout is channels-last."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels import winograd
from edge.cpu.kernels.elementwise import make_contiguous
from edge.cpu.kernels.epilogue import Epilogue, store_sums
from edge.cpu.kernels.matmul import Accumulators, PackedMatrix, Tile, add_products, compute_tile
from edge.cpu.kernels.plan import Plan
from edge.cpu.kernels.targets import Target
from edge.ops import Layer
from tvta.jit.language import Arguments, Value, loop, maximum, minimum


class ConvolutionKernel:
    def __init__(self, target: Target, layer: Layer, weights: NDArray, **parameters: NDArray) -> None:
        self._kernel, self._stride = layer.settings["kernel"], layer.settings["stride"]
        self._matrix = pack_filters(target, weights)
        self._epilogue = Epilogue(layer, self._matrix, **parameters)
        self._tilings = winograd.list_tilings(target, weights, self._stride)

    def __call__(self, plan: Plan, x: NDArray, shortcut: NDArray | None = None) -> NDArray:
        """Inputs and result are [n, channels, side, side], with any strides."""
        x = make_contiguous(plan, np.moveaxis(x, 1, -1))
        shortcut = x if shortcut is None else make_contiguous(plan, np.moveaxis(shortcut, 1, -1))
        frames, side, _, channels = x.shape
        out_side = math.ceil(side / self._stride)
        y = plan.allocate_array((frames, out_side, out_side, self._matrix.columns), self._epilogue.dtype)
        arguments = self._epilogue.build_arguments(y, shortcut)
        estimate_cost = partial(winograd.estimate_cost, plan, self._matrix, frames, out_side, channels)
        tiling = min(self._tilings, key=estimate_cost, default=None)
        if tiling and estimate_cost(tiling) < self._estimate_direct_cost(frames, side, channels):
            winograd.launch_winograd(plan, tiling, self._matrix, x, arguments)
        else:
            launch_direct(plan, self._matrix, x, self._kernel, self._stride, self._kernel // 2, arguments)
        return np.moveaxis(y, -1, 1)

    def _estimate_direct_cost(self, frames: int, side: int, channels: int) -> int:
        """Count the multiplications, excluding the taps on padding."""
        taps = sum(0 <= centre + offset < side for centre in range(0, side, self._stride) for offset in (-1, 0, 1))
        return frames * taps**2 * channels * self._matrix.columns


def pack_filters(target: Target, weights: NDArray) -> PackedMatrix:
    """Pack `weights` [outputs, inputs, rows, columns]."""
    return PackedMatrix(target, weights.transpose(2, 3, 1, 0), is_unsigned=True)


def launch_direct(
    plan: Plan, matrix: PackedMatrix, x: NDArray, kernel: int, stride: int, pad: int, arguments: dict[str, Any]
) -> None:
    """`x` is [frames, side, side, channels], with `pad` implicit leading zeros. `arguments` come from `Epilogue`."""
    frames, out_side = arguments["y"].shape[:2]
    plan.launch(
        _convolve_directly,
        matrix.tile,
        task_count=math.ceil(frames / plan.target.get_tile_rows(matrix.tile.operand_type)) * matrix.panels * out_side,
        x=x.view(matrix.packed.dtype),
        frames=frames,
        side=x.shape[1],
        cells=matrix.segment_cells,
        panels=matrix.panels,
        kernel=kernel,
        stride=stride,
        pad=pad,
        sums=plan.allocate_scratch(plan.target.tile_rows * matrix.width, matrix.packed.dtype),
        **arguments,
    )


def _convolve_directly(a: Arguments, target: Target, tile: Tile) -> None:
    """The rows of a tile are the same pixel of consecutive frames, so they can all skip the same taps on padding."""
    width, height = tile.vectors * target.lanes, target.get_tile_rows(tile.operand_type)
    # The task index enumerates [frame tile, output channel panel, output row].
    y, panel = a.task_index % a.out_side, a.task_index // a.out_side % a.panels
    first = a.task_index // (a.out_side * a.panels) * height
    frames, frame_cells = minimum(a.frames - first, height), a.side * a.side * a.cells
    weights, top = a.weights + panel * width * a.kernel * a.kernel * a.cells, y * a.stride - a.pad

    def accumulate(left: Value, accumulators: Accumulators, row_indexes: list[Value]) -> None:
        start, stop = maximum(-left, 0), minimum(a.side - left, a.kernel)  # a contiguous range of taps
        for row in loop(maximum(-top, 0), minimum(a.side - top, a.kernel)):
            pixel = a.x + (first * frame_cells + ((top + row) * a.side + left + start) * a.cells)
            taps = weights + (row * a.kernel + start) * a.cells * width
            lefts = [pixel + row_index * frame_cells for row_index in row_indexes]
            add_products(target, tile, accumulators, lefts, taps, (stop - start) * a.cells)

    for x in loop(0, a.out_side):
        compute_tile(target, tile, frames, a.sums, width, partial(accumulate, x * a.stride - a.pad))
        for frame in loop(0, frames):
            pixel = ((first + frame) * a.out_side + y) * a.out_side + x
            for offset in range(0, width, target.lanes):
                store_sums(a, tile, pixel, panel * width + offset, a.sums.load(frame * width + offset, target.lanes))
