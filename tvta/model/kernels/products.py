"""The matrix products of a convolution, on feature maps [n, pixels, channels].

Each output is a sum of products. A term table has a row per sum, with the pair of operand indexes of each of its terms.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tvta.jit.language import FLOAT, Operand, Value, Variable, constant, loop, minimum
from tvta.jit.loops import LANES
from tvta.model.kernels.launch import Array

OUTPUT_TILE_ROWS, GRADIENT_TILE_ROWS = 6, 4  # accumulators of LANES floats, which fit AVX2's 16 registers


def build_term_table(row_count: int, terms: Iterable[tuple[int, int, int]]) -> Tensor:
    """(row, first index, second index) triples to [row_count, 1 + max terms, 2]. `[row, 0, 0]` is the term count."""
    rows: list[list[tuple[int, int]]] = [[] for _ in range(row_count)]
    for row, first, second in terms:
        rows[row].append((first, second))
    max_count = max(map(len, rows))
    return torch.tensor([[(len(row), 0), *row] + [(0, 0)] * (max_count - len(row)) for row in rows])


def pack_weights(weights: Tensor) -> Tensor:
    """[taps, inputs, outputs] to [outputs / LANES, taps, inputs, LANES], the read order of `multiply_maps`."""
    return weights.unflatten(2, (-1, LANES)).permute(2, 0, 1, 3).contiguous()


def multiply_maps(x: Array, terms: Array, weights: Array, y: Array, start: Operand, stop: Operand) -> None:
    """y[n, pixel] = Σ x[n, source] @ weights[tap] over the (source, tap) of `terms[pixel]`, for start <= n < stop."""
    for block in loop(0, weights.shape[0]):
        for pixel in loop(0, terms.shape[0]):
            for first in loop(start, stop, OUTPUT_TILE_ROWS):
                # A partial tile repeats its last map.
                maps = [minimum(first + row, stop - 1) for row in range(OUTPUT_TILE_ROWS)]
                sums = _create_accumulators(OUTPUT_TILE_ROWS)
                for source, tap in _iterate_terms(terms, pixel):
                    rows, matrix = [x.get_pointer(n, source) for n in maps], weights.get_pointer(block, tap)
                    for channel in loop(0, x.shape[2]):
                        weight = matrix.load(channel * LANES, LANES)
                        for total, row in zip(sums, rows, strict=True):
                            total.value += row.load(channel) * weight
                for n, total in zip(maps, sums, strict=True):
                    y[n, pixel, block * LANES] = total.value


def add_outer_products(
    x: Array, grad_y: Array, terms: Array, grad_weights: Array, start: Operand, stop: Operand
) -> None:
    """grad_weights[tap] += Σ x[start:stop, source]ᵀ @ grad_y[start:stop, pixel] over those of `terms[tap]`."""
    for tap in loop(0, terms.shape[0]):
        for output in loop(0, grad_y.shape[2], LANES):
            for channel in loop(0, x.shape[2], GRADIENT_TILE_ROWS):
                sums = _create_accumulators(GRADIENT_TILE_ROWS)
                for source, pixel in _iterate_terms(terms, tap):
                    for n in loop(start, stop):
                        inputs, gradient = x.get_pointer(n, source, channel), grad_y[n, pixel, output]
                        for row, total in enumerate(sums):
                            total.value += inputs.load(row) * gradient
                for row, total in enumerate(sums):
                    grad_weights[tap, channel + row, output] += total.value


def _create_accumulators(count: int) -> list[Variable]:
    return [Variable(constant(0, FLOAT, LANES)) for _ in range(count)]


def _iterate_terms(terms: Array, row: Value) -> Iterator[tuple[Value, Value]]:
    for index in loop(1, 1 + terms.load_scalar(row)):
        yield terms.load_scalar(row, index, 0), terms.load_scalar(row, index, 1)
