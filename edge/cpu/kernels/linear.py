"""A linear layer: float32 [..., inputs] times weights [inputs, outputs] in float32, int8 or int4."""

import math

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels.elementwise import launch_elementwise, view_as_rows
from edge.cpu.kernels.matmul import CELL_BYTES, Accumulators, PackedMatrix, Tile, add_products, compute_tile, scale_sums
from edge.cpu.kernels.plan import Plan
from edge.cpu.kernels.targets import Target
from edge.ops import Layer
from tvta.jit.language import Arguments, Value, loop, minimum

BLOCK_ROWS = 60  # per task; these rows stay in the cache across all panels


class LinearKernel:
    def __init__(
        self,
        target: Target,
        layer: Layer,
        weights: NDArray,
        bias: NDArray | float = 0.0,
        x_scale: NDArray | float = 1.0,
        weights_scales: NDArray | float = 1.0,
    ) -> None:
        self._matrix = PackedMatrix(target, weights, layer.precision == "int4")
        self._quantization = np.float32(x_scale), np.float32(target.zero_point)
        self._constants = self._matrix.build_arguments(x_scale * weights_scales, bias)

    def __call__(self, plan: Plan, x: NDArray[np.float32]) -> NDArray[np.float32]:
        matrix, rows = self._matrix, math.prod(x.shape[:-1])
        if matrix.tile.operand_type == "float32":
            left = view_as_rows(plan, x)
        else:
            left = plan.allocate_array((rows, math.ceil(x.shape[-1] / CELL_BYTES)), np.int32)
            quantized = left.view(np.int8).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]
            launch_elementwise(plan, "Quantize", x, *self._quantization, out=quantized)
        y = plan.allocate_array((*x.shape[:-1], matrix.padded_columns), np.float32)
        plan.launch(
            _multiply_rows,
            matrix.tile,
            task_count=math.ceil(rows / BLOCK_ROWS) * matrix.panels,
            x=left,
            x_pitch=left.strides[0] // left.itemsize,
            y=y,
            rows=rows,
            cells=matrix.segment_cells,
            panels=matrix.panels,
            sums=plan.allocate_scratch(plan.target.tile_rows * matrix.width, matrix.packed.dtype),
            **self._constants,
        )
        return y[..., : matrix.columns]


def _multiply_rows(a: Arguments, target: Target, tile: Tile) -> None:
    width, height = tile.vectors * target.lanes, target.get_tile_rows(tile.operand_type)
    first, column = a.task_index // a.panels * BLOCK_ROWS, a.task_index % a.panels * width
    stop = minimum(first + BLOCK_ROWS, a.rows)
    for top in loop(first, stop, height):
        rows = minimum(stop - top, height)

        def accumulate(accumulators: Accumulators, row_indexes: list[Value], top: Value = top) -> None:
            lefts = [a.x + (top + row) * a.x_pitch for row in row_indexes]
            add_products(target, tile, accumulators, lefts, a.weights + column * a.cells, a.cells)

        compute_tile(target, tile, rows, a.sums, width, accumulate)
        for row in loop(0, rows):
            y = a.y + (top + row) * a.panels * width + column
            for offset in range(0, width, target.lanes):
                sums = a.sums.load(row * width + offset, target.lanes)
                y.store(offset, scale_sums(a, tile, sums, column + offset))
