"""Functions on arrays."""

import numpy as np

from export.frontend.tensor import Operand, Tensor, as_tensor, emit, emit_many, promote_operands, stack_scalars
from tvta.frontend.endpoints import TIME_BIN_US
from tvta.frontend.utterance import MAX_UTTERANCE_US

MAX_TIME_BINS = MAX_UTTERANCE_US // TIME_BIN_US + 1

asarray = as_tensor
sum_values = Tensor.sum


def arange(stop: Operand) -> Tensor:
    return emit("Range", 0, stop, 1)


def concatenate(parts: list[Operand], axis: int = 0) -> Tensor:
    return emit("Concat", *promote_operands(*parts), axis=axis)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    return emit("Einsum", *promote_operands(*operands), equation=equation)


def pad(values: Tensor, *widths: tuple[int, int]) -> Tensor:
    """`widths` has the number of zeros before and after, for each axis."""
    return emit("Pad", values, np.transpose(widths).ravel())


def bincount(indexes: Tensor, size: Operand) -> Tensor:
    """All `indexes` must be in `range(size)`."""
    zeros, ones = emit("Expand", 0, stack_scalars(size)), emit("Expand", 1, indexes.shape)
    return emit("ScatterElements", zeros, indexes, ones, reduction="add")


def bisect_left(sorted_values: Operand, value: Operand) -> Tensor:
    return (as_tensor(sorted_values) < value).sum()


def select_top_k(values: Tensor, count: Operand, largest: bool) -> list[Operand]:
    """The `count` largest or smallest values, from the most extreme, and their indexes. The order is stable."""
    return emit_many("TopK", [values, stack_scalars(count)], [values.dtype, np.int64], largest=int(largest))


def select_smallest(values: Tensor, count: Operand) -> Tensor:
    return select_top_k(values, count, largest=False)[0]


def sort(values: Tensor) -> Tensor:
    return select_smallest(values, values.size)


def find_largest(values: Tensor, count: Operand) -> Tensor:
    return sort(select_top_k(values, count, largest=True)[1])


def find_nonzero(values: Tensor) -> Tensor:
    return emit("NonZero", values, dtype=np.int64)[0]


def compute_prefix_sums(values: Tensor) -> Tensor:
    return concatenate([[0], values]).cumsum()


def compute_moving_sums(values: Tensor, window: int) -> Tensor:
    padded = pad(values, (window // 2, window // 2))
    return sum((padded[offset : offset + values.size] for offset in range(1, window)), padded[: values.size])


def compute_running_minimum(values: Operand) -> Tensor:
    """Of at most `MAX_TIME_BINS` values. ONNX has no such op, so each step doubles the window."""
    indexes = arange(values.size)
    for step in range(MAX_TIME_BINS.bit_length()):
        values = np.minimum(values, values[np.maximum(indexes - 2**step, 0)])
    return values
