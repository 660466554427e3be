"""The matrix multiplication that all layers share, in float32 or integers.

Both matrices consist of 32-bit cells. Each step broadcasts one cell of a left row to a vector, and multiplies it by a
vector of cells from adjacent columns of the right matrix.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels.plan import allocate_aligned
from edge.cpu.kernels.targets import OperandType, Target
from tvta.jit.language import FLOAT, INT32, Arguments, Operand, Pointer, Value, Variable, constant, loop, minimum, when

CELL_BYTES = 4
MAX_UNROLL = 4
NIBBLE_GAIN = 16  # int4 weights are multiplied as the upper nibbles of int8 values

Accumulators = list[list[Variable]]  # [rows][vectors]
Half = tuple[Operand, Callable[[Value], Value]]  # the offset in a left row, and the function that unpacks the weights


class Tile(NamedTuple):
    """The register blocking of a matrix multiplication."""

    operand_type: OperandType
    vectors: int  # vectors of output columns
    unroll: int  # cells per iteration of the inner loop
    is_int4: bool = False

    @property
    def accumulator_type(self) -> str:
        return FLOAT if self.operand_type == "float32" else INT32


class PackedMatrix:
    """Weights packed as [panels, cells, columns, values per cell], so that each panel is read sequentially."""

    def __init__(
        self, target: Target, weights: NDArray, is_int4: bool = False, vectors: int = 0, is_unsigned: bool = False
    ) -> None:
        """`weights` is [..., depth, columns]. Leading axes extend the depth. Depth and columns are zero-padded.

        `is_unsigned` declares that a quantized left operand is never negative.
        """
        integer_type: OperandType = "uint7" if is_unsigned else "int8"
        operand_type: OperandType = "float32" if weights.dtype == np.float32 else integer_type
        *segments, depth, self.columns = weights.shape
        cell_size = 1 if operand_type == "float32" else CELL_BYTES
        self.segment_cells = math.ceil(depth / cell_size)
        vector_count = math.ceil(self.columns / target.lanes)
        vectors = vectors or max(count for count in range(1, target.tile_vectors + 1) if vector_count % count == 0)
        self.tile = Tile(operand_type, vectors, math.gcd(self.segment_cells, MAX_UNROLL), is_int4)
        self.width, self.panels = vectors * target.lanes, vector_count // vectors
        self.padded_columns = self.panels * self.width
        padding = [(0, self.segment_cells * cell_size - depth), (0, self.padded_columns - self.columns)]
        if any(after for _, after in padding):
            weights = np.pad(weights, [(0, 0)] * len(segments) + padding)
        cells = weights.reshape(*segments, self.segment_cells, cell_size, self.panels, self.width)
        packed = allocate_aligned((self.panels, *segments, self.segment_cells, self.width, cell_size), weights.dtype)
        for k in range(cell_size):
            packed[..., k] = np.moveaxis(cells[..., k, :, :], -2, 0)
        self.packed = packed if operand_type == "float32" else packed.view(np.int32)

        # Added to each column's sum, to cancel the `zero_point` that was added to the left operand.
        self.compensation = np.zeros(self.padded_columns, np.int32)
        if operand_type == "int8" and target.zero_point:
            parts = (weights & ~0x0F, weights << 4) if is_int4 else (weights,)
            self.compensation -= target.zero_point * sum(part.sum(0, np.int32) for part in parts)

    def build_arguments(self, gains: NDArray | float, offsets: NDArray | float) -> dict[str, Any]:
        """Return the packed weights, and the arguments with which `scale_sums` computes sum * gain + offset."""
        vectors = allocate_aligned((2, self.padded_columns), np.float32)
        vectors[0, : self.columns] = gains / NIBBLE_GAIN if self.tile.is_int4 else gains
        vectors[1, : self.columns] = offsets
        return {"weights": self.packed, "compensation": self.compensation, "gains": vectors[0], "offsets": vectors[1]}


def scale_sums(a: Arguments, tile: Tile, sums: Value, column: Value) -> Value:
    """Convert the `sums` that start at `column` to float32. `a` contains `PackedMatrix.build_arguments`."""
    if tile.operand_type == "int8":
        sums += a.compensation.load(column, sums.lanes)
    return sums.to(FLOAT) * a.gains.load(column, sums.lanes) + a.offsets.load(column, sums.lanes)


def create_accumulators(target: Target, tile: Tile, rows: int) -> Accumulators:
    zero = constant(0, tile.accumulator_type, target.lanes)
    return [[Variable(zero) for _ in range(tile.vectors)] for _ in range(rows)]


def compute_tile(target: Target, tile: Tile, rows: Value, sums: Pointer, pitch: Operand, accumulate: Callable) -> None:
    """Store the sums of at most one tile of `rows`, `pitch` apart. `accumulate` adds the products.

    It takes the accumulators and the row indexes. Three tile heights are compiled, and excess rows repeat the last one.
    """
    heights = [target.get_tile_rows(tile.operand_type), target.get_tile_rows(tile.operand_type) // 2, 1]
    for height, next_height in zip(heights, [*heights[1:], 0], strict=True):
        with when((rows > next_height) & (rows <= height)):
            accumulators = create_accumulators(target, tile, height)
            accumulate(accumulators, [minimum(rows - 1, row) for row in range(height)])
            for row, row_accumulators in enumerate(accumulators):
                for vector, accumulator in enumerate(row_accumulators):
                    sums.store(row * pitch + vector * target.lanes, accumulator.value)


def add_products(
    target: Target, tile: Tile, accumulators: Accumulators, rows: Sequence[Pointer], panel: Pointer, cells: Value
) -> None:
    """Add the products of `cells` cells of each of `rows` with `panel`. For int4, each row has 2 * `cells` cells."""
    halves: list[Half] = [(0, lambda weights: weights)]
    if tile.is_int4:
        halves = [(0, _mask_upper_nibbles), (cells, lambda weights: _mask_upper_nibbles(weights << 4))]
    # A single row has free registers and is limited by memory bandwidth, so both nibbles share one load.
    for group in [halves] if len(rows) == 1 else [[half] for half in halves]:
        for start in loop(0, cells, tile.unroll):
            lefts = [[row.view(tile.accumulator_type) + (start + offset) for row in rows] for offset, _ in group]
            cell_readers = [[_create_cell_reader(target, tile, row) for row in half] for half in lefts]
            for k in range(tile.unroll):
                stored = panel + (start + k) * (tile.vectors * target.lanes)
                loaded = [stored.load(vector * target.lanes, target.lanes) for vector in range(tile.vectors)]
                for readers, (_, unpack) in zip(cell_readers, group, strict=True):
                    rights = list(map(unpack, loaded))
                    for row_accumulators, read in zip(accumulators, readers, strict=True):
                        _accumulate_row(target, tile, row_accumulators, read(k), rights)


def _create_cell_reader(target: Target, tile: Tile, row: Pointer) -> Callable[[int], Value]:
    """Return a function that broadcasts cell k of `row` to a vector, for k below `tile.unroll`."""
    if target.multiplies_by_lane and tile.unroll > 1:
        cells = row.load(0, tile.unroll)
        return lambda k: cells.shuffle([k] * target.lanes)
    return lambda k: row.load(k).repeat(target.lanes)


def _accumulate_row(target: Target, tile: Tile, accumulators: list[Variable], left: Value, rights: list[Value]) -> None:
    for accumulator, right in zip(accumulators, rights, strict=True):
        if tile.operand_type == "float32":
            accumulator.value += left * right
        else:
            accumulator.value = target.accumulate_dot_product(tile.operand_type, accumulator.value, left, right)


def _mask_upper_nibbles(cells: Value) -> Value:
    return cells & ~0x0F0F0F0F
