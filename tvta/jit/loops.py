"""Loops that several kernels share: histograms, sums, and division by a run-time divisor."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tvta.jit.language import (
    DOUBLE,
    INT32,
    UINT32,
    Operand,
    Pointer,
    Value,
    Variable,
    allocate_local_array,
    constant,
    get_lane_indexes,
    loop,
    minimum,
    vector_loop,
    where,
)

LANES = 16  # LLVM splits a vector of this size across as many registers as the processor needs
BATCH = 256

BinFunction = Callable[[Value, int], Value]  # maps an item index and a lane count to INT32 bin indexes


def allocate_histogram(size: int, dtype: DTypeLike) -> NDArray:
    """Allocate `size` zeroed bins, followed by `LANES` overflow bins for out-of-range items."""
    assert 0 <= size < 2**31 - LANES
    return np.zeros(size + LANES, dtype)


def iterate_bins(count: Value, size: Value, compute_bin: BinFunction) -> Iterator[tuple[Value, Value]]:
    """Yield the index and the bin of each of `count` items, for a table from `allocate_histogram`.

    A bin outside `range(size)` becomes an overflow bin. Bins are computed as vectors, `BATCH` items at a time.
    """
    batch, end = allocate_local_array(UINT32, BATCH), size.to(INT32)
    for first in loop(0, count, BATCH):
        item_count = minimum(count - first, BATCH)
        for index, lanes in vector_loop(item_count, LANES):
            bin_index = compute_bin(first + index, lanes)
            # One overflow bin per lane avoids a dependency between consecutive updates.
            batch.store(index, where(bin_index.is_index(end), bin_index, end + get_lane_indexes(lanes)).to(UINT32))
        for index in loop(0, item_count):
            yield first + index, batch.load(index)


def accumulate_histogram(counts: Pointer, size: Value, count: Value, compute_bin: BinFunction) -> None:
    """Add 1 to the bin of `counts` of each of `count` items, as `np.bincount` does."""
    for _, bin_index in iterate_bins(count, size, compute_bin):
        counts.store(bin_index, counts.load(bin_index) + 1)


def sum_range(values: Pointer, start: Operand, stop: Operand) -> Value:
    """The sum of `values[start:stop]`, as a DOUBLE."""
    total = Variable(constant(0, DOUBLE))
    for index in loop(start, stop):
        total.value += values.load(index).to(DOUBLE)
    return total.value


def build_divider(divisor: Value) -> Callable[[Value], Value]:
    """n -> n // `divisor` as INT32, exact for n from 0 to 2^50. Processors have no vector division of integers."""
    inverse = 1 / divisor.to(DOUBLE)
    half_step = inverse / 2  # keeps a multiple of the divisor from rounding down to the quotient below
    return lambda n: (n.to(DOUBLE) * inverse + half_step).truncate_to(INT32)
