"""The motion level of each time bin: the events in the center of a view that noise does not explain.

The view is a grid of blocks. The count common to all blocks in a bin is noise, flicker or a lighting change. The count
that one block has in nearly every bin, its floor, is a hot pixel or an uneven background. Motion is the remainder.
"""

import numpy as np
from numpy.typing import NDArray

from tvta.events import Events, Roi
from tvta.frontend.endpoints import BLOCKS, SMOOTHING_BINS, TIME_BIN_US

COMMON_RANKS = slice(16, 40)  # of the 64 blocks in ascending order; their mean is a bin's common count
CENTER = np.s_[..., 1:-1, 1:-1]  # the blocks that approximate the model's crop
FLOOR_QUANTILE = 0.15  # pauses must fill at least this fraction of the bins
QUANTILE_SIGMAS = 1.0  # distance of that quantile below the mean, for stationary noise
WARM_UP_BINS = 120  # until then the floor is provisional: it drops at the first pause, and levels are recomputed
MIN_QUANTILE_BINS = 160  # a shorter stream may have almost no pause, so its floor is the minimum instead
FLOOR_DECAY = 0.998  # per estimate, while lost packets hide the floor
BLOCK_SIGMAS = 2.5
COMMON_MARGIN, FLOOR_MARGIN = 0.05, 0.25  # relative variation allowed in addition to shot noise
MIN_EVENTS, MIN_SIGMAS = 5.0, 2.0  # of motion per `SMOOTHING_BINS`


class MotionEstimator:
    def __init__(self, view: Roi, capacity_bins: int, first_bin: int) -> None:
        self.view, self._capacity_bins = view, capacity_bins
        self._now = first_bin
        self._counts = np.zeros((0, BLOCKS**2), np.float32)  # [bins, blocks]
        self._floor = self._floor_quantile = np.zeros(BLOCKS**2, np.float32)
        heights, widths = (np.bincount(np.arange(side) * BLOCKS // side, None, BLOCKS) for side in view[:1:-1])
        areas = np.outer(heights, widths).ravel()  # blocks differ by a row of pixels
        self._area_weights = (areas.mean() / np.maximum(areas, 1)).astype(np.float32)
        self.noise_hz = 0.0  # per pixel

    @property
    def excess_noise(self) -> float:
        """Stationary noise in the center above that of the whole view, in the unit of `compute_levels`."""
        return float(self._floor_quantile.reshape(BLOCKS, BLOCKS)[CENTER].sum())

    def advance_to(self, now: int) -> None:
        """Append empty bins up to the bin `now`, exclusive."""
        new_bins = np.zeros((min(now - self._now, self._capacity_bins), BLOCKS**2), np.float32)
        self._counts, self._now = np.concatenate([self._counts, new_bins])[-self._capacity_bins :], now

    def add_events(self, events: Events, stride: int = 1) -> int:
        """Count each event `stride` times. Returns the number of events inside the view."""
        view, first_bin = self.view, self._now - len(self._counts)
        is_counted = events.is_inside(view) & (events.t_us >= first_bin * TIME_BIN_US)
        events = events if is_counted.all() else events[is_counted]
        if not len(events):
            return 0
        block = (events.y - view.y) * BLOCKS // view.height * BLOCKS + (events.x - view.x) * BLOCKS // view.width
        row = events.t_us // TIME_BIN_US - first_bin
        start, stop = int(row.min()), int(row.max()) + 1
        counts = np.bincount((row - start) * BLOCKS**2 + block, minlength=(stop - start) * BLOCKS**2)
        self._counts[start:stop] += stride * counts.reshape(-1, BLOCKS**2) * self._area_weights
        return len(events)

    def compute_levels(self, start: int) -> NDArray[np.float32]:
        """For each bin from `start`, the motion events in the `SMOOTHING_BINS` that end with it; 0 in silence."""
        smoothed = self._counts.copy()
        for lag in range(1, SMOOTHING_BINS):
            smoothed[lag:] += self._counts[:-lag]
        common = np.sort(smoothed, axis=1)[:, COMMON_RANKS].mean(1, keepdims=True)
        if len(smoothed) > SMOOTHING_BINS:
            self._estimate_noise(smoothed[::SMOOTHING_BINS], common[::SMOOTHING_BINS])

        rows = slice(max(0, len(smoothed) - (self._now - start)), None)
        counts, common = smoothed[rows].reshape(-1, BLOCKS, BLOCKS)[CENTER], common[rows, :, None]
        floor = self._floor.reshape(BLOCKS, BLOCKS)[CENTER]
        sigma = np.sqrt(common + floor + 0.5)
        threshold = (1 + COMMON_MARGIN) * common + (1 + FLOOR_MARGIN) * floor + BLOCK_SIGMAS * sigma
        levels = np.maximum(counts - threshold, 0).sum((1, 2))
        return levels * _remove_glitches(levels > MIN_EVENTS + MIN_SIGMAS * np.sqrt(common[:, 0, 0] + floor.mean()))

    def _estimate_noise(self, smoothed: NDArray[np.float32], common: NDArray[np.float32]) -> None:
        # Row 0 sums only one bin at the start of a stream, so rank 1 is the minimum of the complete rows.
        rank = 1 if len(self._counts) < MIN_QUANTILE_BINS else int(FLOOR_QUANTILE * len(smoothed))
        quantile = np.sort(smoothed - common, axis=0)[rank]
        floor = np.maximum(quantile + QUANTILE_SIGMAS * np.sqrt(np.maximum(quantile + common.mean(), 0)), 0)
        is_provisional = len(self._counts) < WARM_UP_BINS + SMOOTHING_BINS
        decay = 0 if is_provisional or smoothed.any(1).all() else FLOOR_DECAY
        self._floor = np.maximum(floor, decay * self._floor)
        self._floor_quantile = np.maximum(quantile, decay * self._floor_quantile)
        block_area = self.view.width * self.view.height / BLOCKS**2
        median = float(np.sort(common, axis=None)[len(common) // 2])
        self.noise_hz = 0 if is_provisional else median / block_area * 1e6 / (SMOOTHING_BINS * TIME_BIN_US)


def _remove_glitches(is_moving: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Clear runs of one or two bins, which noise produces, except a run at the end, which may continue."""
    padded = np.concatenate([[False, False], is_moving, [True, True]])
    starts_triple = padded[:-2] & padded[1:-1] & padded[2:]
    return starts_triple[:-2] | starts_triple[1:-1] | starts_triple[2:]
