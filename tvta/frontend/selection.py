"""Kernels that select events by position. The selected events keep their order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvta.errors import TvtaError
from tvta.events import Bounds, Events, Roi
from tvta.jit.compiler import Kernel, run_pass
from tvta.jit.language import (
    INDEX,
    INT32,
    Arguments,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    vector_loop,
    when,
    where,
)
from tvta.jit.loops import LANES, allocate_histogram, iterate_bins
from tvta.parsing.columns import MAX_SIDE_PX


def check_sensor_size(side_px: int) -> None:
    """Raise `TvtaError` if `side_px` is too large for a table of pixels. Only directly constructed `Events` can be."""
    if side_px > 2 * MAX_SIDE_PX:
        raise TvtaError(f"the events span {side_px} pixels; x and y must be 0 to {MAX_SIDE_PX - 1}")


def subsample_events(events: Events, stride: int) -> Events:
    """Every `stride`-th event, in contiguous columns."""
    return events if stride <= 1 else events[np.arange(0, len(events), stride)]


def crop_events(events: Events, bounds: Bounds, region: Roi) -> tuple[Events, Bounds]:
    """The events inside `region`, and their bounds. If there are none, `bounds` is returned unchanged."""
    if region.contains(bounds.box):
        return events, bounds
    selected = _run_selection(_select_inside, events, region=np.array(region, np.int64))
    return selected, selected.compute_bounds() if len(selected) else bounds


def exclude_pixels(events: Events, pixels: tuple[tuple[int, int], ...]) -> Events:
    """The events whose (x, y) is not in `pixels`."""
    if not pixels:
        return events
    xs, ys = zip(*pixels, strict=True)
    left, top = min(xs), min(ys)
    box = Roi(left, top, max(xs) + 1 - left, max(ys) + 1 - top)
    check_sensor_size(max(box.width, box.height))
    is_excluded = allocate_histogram(box.width * box.height, np.bool_)  # [rows * columns] of `box`
    is_excluded[[(y - top) * box.width + x - left for x, y in pixels]] = True
    return _run_selection(_select_not_excluded, events, box=np.array(box, np.int64), is_excluded=is_excluded)


def build_inside_predicate(region: Pointer) -> Callable[[Value, Value], Value]:
    """For a kernel: (x, y) -> whether each pixel is inside `region`, which is a `Roi` as an array."""
    left, top = (region.load(index).to(INT32) for index in (0, 1))
    width, height = (maximum(region.load(index), 0).to(INT32) for index in (2, 3))
    return lambda x, y: (x - left).is_index(width) & (y - top).is_index(height)


def _run_selection(kernel: Kernel, events: Events, **arguments: Any) -> Events:
    selected, total = Events.allocate(len(events)), np.empty(1, np.int64)
    run_pass(kernel, **events.to_kernel_arguments(), **arguments, **selected.to_kernel_outputs(), total=total)
    return selected[: total.item()]


def _select_inside(a: Arguments) -> None:
    is_inside, total = build_inside_predicate(a.region), Variable(constant(0, INDEX))
    for first, lanes in vector_loop(a.count, LANES):
        with when(is_inside(a.x.load(first, lanes), a.y.load(first, lanes)).reduce("or")):
            for index in loop(first, first + lanes):
                _append_event(a, index, is_inside(a.x.load(index), a.y.load(index)), total)
    a.total.store(0, total.value)


def _select_not_excluded(a: Arguments) -> None:
    left, top, width = (a.box.load(index).to(INT32) for index in range(3))
    is_in_box, total = build_inside_predicate(a.box), Variable(constant(0, INDEX))

    def compute_pixel(index: Value, lanes: int) -> Value:
        x, y = a.x.load(index, lanes), a.y.load(index, lanes)
        return where(is_in_box(x, y), (y - top) * width + x - left, -1)

    for index, pixel in iterate_bins(a.count, a.box.load(2) * a.box.load(3), compute_pixel):
        _append_event(a, index, a.is_excluded.load(pixel) == 0, total)
    a.total.store(0, total.value)


def _append_event(a: Arguments, index: Value, is_selected: Value, total: Variable) -> None:
    """Write the event unconditionally and advance `total` only if `is_selected`, to avoid a mispredicted branch."""
    for source, target in ((a.t_us, a.new_t_us), (a.x, a.new_x), (a.y, a.new_y), (a.on, a.new_on)):
        target.store(total.value, source.load(index))
    total.value += is_selected.to(INDEX)
