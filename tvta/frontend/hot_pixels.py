"""Detection and removal of hot pixels: those that fire more than all their neighbours together, as no edge does."""

import numpy as np
from numpy.typing import NDArray

from tvta.events import Bounds, Events, Roi
from tvta.frontend import native
from tvta.frontend.native import Ops

MIN_EVENTS = 40  # of a hot pixel
RADIUS_PX = 2  # of its neighbourhood

Pixels = tuple[tuple[int, int], ...]  # the x and y of each


def find_hot_pixels(events: Events, bounds: Bounds | None = None, ops: Ops = native) -> Pixels:
    """Return no pixels if all of them are hot, so that some events always remain. `bounds` are those of `events`."""
    left, top, width, height = (bounds or ops.compute_bounds(events)).box
    padded = Roi(left - RADIUS_PX, top - RADIUS_PX, width + 2 * RADIUS_PX, height + 2 * RADIUS_PX)
    counts = ops.count_cells(events, padded).reshape(-1)  # [rows * columns]
    candidates = ops.find_nonzero(counts >= MIN_EVENTS)

    def select_hot_pixels() -> Pixels:
        steps = np.arange(-RADIUS_PX, RADIUS_PX + 1)
        offsets = (steps[:, None] * padded.width + steps).reshape(-1)
        hot: NDArray = candidates[2 * counts[candidates] > counts[candidates[:, None] + offsets].sum(1)]
        hot = hot[: ops.where(counts[hot].sum() == events.t_us.size, 0, hot.size)]
        return ops.pack_pixels(padded.x + hot % padded.width, padded.y + hot // padded.width)

    return ops.cond(candidates.size > 0, select_hot_pixels, lambda: ())


def remove_hot_pixels(events: Events, bounds: Bounds, ops: Ops) -> tuple[Events, Bounds, Pixels]:
    """Return the remaining events, their bounds, and the pixels that were removed."""
    pixels = find_hot_pixels(events, bounds, ops)
    remaining = ops.exclude_pixels(events, pixels)
    has_changed = remaining.t_us.size < events.t_us.size
    return remaining, ops.cond(has_changed, lambda: ops.compute_bounds(remaining), lambda: bounds), pixels
