"""The `ops` namespace that computes directly: scalars in Python, small arrays in NumPy, and the rest in kernels.

`export.frontend.traced` defines the same names for ONNX.
"""
# The imports are part of the namespace.
# ruff: noqa: F401

from bisect import bisect_left
from builtins import max, min  # noqa: UP029
from collections.abc import Callable
from operator import not_ as logical_not
from typing import Any, TypeVar

import numpy as np
from numpy import asarray, concatenate, einsum, sort
from numpy.typing import NDArray

from tvta.events import Bounds, Events
from tvta.frontend.histograms import count_blocks, count_cells, count_inside, count_values
from tvta.frontend.map_kernels import blur_maps, compute_crests_and_slopes, score_positions
from tvta.frontend.resampling import resample
from tvta.frontend.selection import crop_events, exclude_pixels, subsample_events

Ops = Any  # this module, or `export.frontend.traced`
Result = TypeVar("Result")

compute_running_minimum = np.minimum.accumulate


def cond(condition: bool, if_true: Callable[[], Result], if_false: Callable[[], Result]) -> Result:
    """Call only one of the two functions. Their results must have the same structure and types."""
    return if_true() if condition else if_false()


def where(condition: bool, if_true: Result, if_false: Result) -> Result:
    """Select between two scalars, or two tuples of scalars."""
    return if_true if condition else if_false


def compute_bounds(events: Events) -> Bounds:
    return events.compute_bounds()


def sum_values(values: NDArray) -> float:
    """The sum of a short vector. `ndarray.sum` takes longer to set up than Python takes to add."""
    return sum(values.tolist())


def find_nonzero(values: NDArray) -> NDArray[np.intp]:
    return values.nonzero()[0]


def find_largest(values: NDArray, count: int) -> NDArray[np.intp]:
    """The indexes of the `count` largest non-negative `values`, in ascending order. Ties go to the lower index."""
    positive = values[values > 0]  # `partition` is slow on many equal values
    threshold = np.partition(positive, -count)[-count] if len(positive) >= count else 0
    indexes = find_nonzero(values >= threshold)
    if len(indexes) > count:
        indexes = np.sort(indexes[np.argsort(-values[indexes], kind="stable")[:count]])
    return indexes


def select_smallest(values: NDArray, count: int) -> NDArray:
    """The `count` smallest `values`, in ascending order."""
    return np.sort(np.partition(values, count - 1)[:count])


def compute_prefix_sums(values: NDArray) -> NDArray[np.float64]:
    """[1 + len(values)]: element i is the sum of `values[:i]`."""
    sums = np.zeros(1 + len(values))
    np.add.accumulate(values, out=sums[1:])
    return sums


def compute_moving_sums(values: NDArray, window: int) -> NDArray[np.float64]:
    """The sum of the `window` elements centred on each element, with zeros beyond the ends. `window` is odd."""
    return np.correlate(values, (1.0,) * window, "full")[window // 2 :][: len(values)]


def pack_pixels(x: NDArray, y: NDArray) -> tuple[tuple[int, int], ...]:
    """The pixels in the form that `exclude_pixels` takes."""
    return tuple(zip(x.tolist(), y.tolist(), strict=True))
