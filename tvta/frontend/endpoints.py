"""Endpoint detection: when the word starts and ends, from the event rate on the mouth.

A word is a few strong bursts with near silence between them, and the face is seldom still around it. So the word's core
is the interval that most exceeds a fraction of the peak rate, and its edges extend for as long as there is motion.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tvta.events import Bounds, Events, Roi
from tvta.frontend import native
from tvta.frontend.activity import get_visible_region
from tvta.frontend.histograms import BLOCKS
from tvta.frontend.native import Ops
from tvta.frontend.utterance import MAX_UTTERANCE_US

TIME_BIN_US = 10_000
SMOOTHING_BINS = 5  # nearly a whole number of periods of mains flicker
CORE_FRACTION, EDGE_FRACTION = 0.15, 0.015  # of the peak rate
EDGE_SIGMAS = 0.7  # of the noise, which an edge must also exceed
EDGE_BINS = 25  # the maximum that an edge adds to the core
CUT_BINS = 15  # a clip that ends within this many bins of the word keeps its own end
PAUSED_BINS = 180  # an utterance of this length contains pauses, whose rate is its noise
PAUSED_ONE_IN = 4  # at least this fraction of such an utterance is pause
MIN_EVENTS, MIN_SIGMAS = 100, 8  # of motion above the noise
MIN_BINS = 8  # rejects a flash
MIN_ACTIVE_CELLS = 32  # that must share the required motion; rejects a few flickering pixels
MAX_GRID_SIDE = 96  # in those cells
MIN_RATE = 1e-3  # in events per bin; avoids a division by zero without motion
OUTLIER_EVENTS, OUTLIER_ONE_IN = 20, 100  # the maximum of outliers before a word: in all, and as a fraction
OUTLIER_GAP_US = 50_000  # the silence that separates them from the other events


@dataclass(frozen=True)
class Endpoints:
    start_us: int
    end_us: int  # exclusive
    rate_hz: float  # of the mouth's events while it moves, minus the noise
    lost: float  # the fraction of the word's events after `end_us`
    has_motion: bool  # if False, the interval is only the most active one in the noise


def detect_endpoints(
    events: Events, bounds: Bounds, region: Roi, mouth: Roi, max_duration_us: int, is_precut: bool, ops: Ops = native
) -> Endpoints:
    """Find the word in `events`, which cover a `region` around `mouth`, and truncate it to `max_duration_us`.

    If `is_precut`, the word is the whole clip except for leading outliers.
    """
    first_us = ops.max(find_first_time_us(events, bounds, ops), bounds.last_us - MAX_UTTERANCE_US)
    bin_count = (bounds.last_us - first_us) // TIME_BIN_US + 1
    region = get_visible_region(bounds.box, region, ops)
    visible_mouth = _intersect_regions(region, mouth, ops)
    counts, noise, variance_ratio = _measure_rates(events, region, visible_mouth, first_us, bin_count, ops)
    excess, smooth = _subtract_noise(counts, noise, ops)

    peak = ops.max(smooth.item(smooth.argmax()), MIN_RATE)
    core_start, core_stop = _find_max_sum_interval(smooth - CORE_FRACTION * peak, ops)
    noise_sigma = (ops.sum_values(noise) * variance_ratio / bin_count) ** 0.5
    gains = excess - (EDGE_FRACTION * peak + EDGE_SIGMAS * noise_sigma)
    start = core_start - _find_edge_length(gains[:core_start][::-1], ops)
    stop = core_stop + _find_edge_length(gains[core_stop:], ops)
    start = ops.where(is_precut | (start <= CUT_BINS), 0, start)
    stop = ops.where(is_precut | (bin_count - stop <= CUT_BINS), bin_count, stop)
    capacity = math.ceil(max_duration_us / TIME_BIN_US)
    drops_leading_edge = ops.logical_not(is_precut) & (core_stop - start > capacity)
    start = ops.where(drops_leading_edge, ops.min(core_start, core_stop - capacity), start)

    core = slice(core_start, core_stop)
    rates = np.maximum(smooth[core], MIN_RATE)
    total = ops.sum_values(rates)
    rate_hz = (rates @ rates).item() / total * 1e6 / TIME_BIN_US  # weighted by events, so pauses do not lower it
    lost = ops.sum_values(rates[ops.max(0, start + capacity - core_start) :]) / total

    noise_count = ops.sum_values(noise[core])
    min_count = ops.max(MIN_EVENTS, MIN_SIGMAS * (noise_count * variance_ratio) ** 0.5)
    core_bin = first_us + core_start * TIME_BIN_US, rates.size * TIME_BIN_US, 1
    has_motion = ops.cond(
        (ops.sum_values(excess[core]) >= min_count) & (rates.size >= MIN_BINS),
        lambda: _is_distributed(events, visible_mouth, core_bin, noise_count, min_count, ops),
        lambda: False,
    )
    start_us = first_us + start * TIME_BIN_US
    end_us = ops.min(first_us + stop * TIME_BIN_US, bounds.last_us + 1, start_us + max_duration_us)
    return Endpoints(start_us, end_us, rate_hz, lost, has_motion)


def find_first_time_us(events: Events, bounds: Bounds, ops: Ops = native) -> int:
    """The time of the first event, ignoring a few outliers that a silence separates from the rest."""
    max_outliers = ops.min(OUTLIER_EVENTS, events.t_us.size // OUTLIER_ONE_IN)

    def skip_outliers() -> int:
        earliest = ops.select_smallest(events.t_us, max_outliers + 1)
        follows_gap = earliest[1:] - earliest[:-1] >= OUTLIER_GAP_US
        return ops.concatenate([earliest[:1], earliest[1:][follows_gap]]).item(-1)

    leading = events.t_us[: max_outliers + 1]
    may_have_gap = leading.item(leading.argmax()) - bounds.first_us >= OUTLIER_GAP_US
    return ops.cond(may_have_gap, skip_outliers, lambda: bounds.first_us)


def _intersect_regions(first: Roi, second: Roi, ops: Ops) -> Roi:
    left, top = ops.max(first.x, second.x), ops.max(first.y, second.y)
    right = ops.min(first.x + first.width, second.x + second.width)
    bottom = ops.min(first.y + first.height, second.y + second.height)
    return Roi(left, top, ops.max(right - left, 0), ops.max(bottom - top, 0))


def _measure_rates(
    events: Events, region: Roi, mouth: Roi, first_us: int, bin_count: int, ops: Ops
) -> tuple[NDArray, NDArray, float]:
    """[bins] of events in `mouth`, [bins] of expected noise there, and their difference's variance per noise event.

    Noise, flicker and changes of light cover all of `region`, so the quieter half of its blocks measures them.
    """
    counts, areas = ops.count_blocks(events, region, mouth, (first_us, TIME_BIN_US, bin_count))
    densities = ops.einsum("tmb->b", counts) / np.maximum(areas, 1)
    is_quiet = (densities <= ops.sort(densities).item(BLOCKS**2 // 2)).astype(np.float64)
    area_ratio = mouth.width * mouth.height / ops.max((areas @ is_quiet).item(), 1)
    noise = area_ratio * ops.einsum("tmb,b->t", counts[1:], is_quiet)
    return ops.einsum("tb->t", counts[1:, 1]), noise, 1 + area_ratio


def _subtract_noise(counts: NDArray, noise: NDArray, ops: Ops) -> tuple[NDArray, NDArray]:
    """[bins] of events above the noise, and their moving average."""
    excess = counts - noise
    smooth = ops.compute_moving_sums(excess, SMOOTHING_BINS) / SMOOTHING_BINS

    def subtract_floor() -> tuple[NDArray, NDArray]:
        """The rate in the pauses is noise that is denser on the mouth than elsewhere."""
        floor = ops.max(ops.sort(smooth).item(smooth.size // PAUSED_ONE_IN), 0)
        return excess - floor, smooth - floor

    return ops.cond(smooth.size >= PAUSED_BINS, subtract_floor, lambda: (excess, smooth))


def _find_max_sum_interval(gains: NDArray, ops: Ops) -> tuple[int, int]:
    """The start and the stop of the non-empty interval of `gains` with the maximum sum."""
    totals = ops.compute_prefix_sums(gains)
    stop = (totals[1:] - ops.compute_running_minimum(totals[:-1])).argmax().item() + 1
    return totals[:stop].argmin().item(), stop


def _find_edge_length(gains: NDArray, ops: Ops) -> int:
    """The length of the prefix of `gains` with the maximum sum, up to `EDGE_BINS`."""
    return ops.compute_prefix_sums(gains[:EDGE_BINS]).argmax().item()


def _is_distributed(
    events: Events, mouth: Roi, time_bin: tuple[int, int, int], noise_count: float, min_count: float, ops: Ops
) -> bool:
    """Whether `mouth` still has `min_count` events above the noise when each cell's contribution is capped."""
    cell_px = math.ceil(ops.max(mouth.width, mouth.height) / MAX_GRID_SIDE)
    counts = ops.count_cells(events, mouth, cell_px, time_bin)
    cap = math.ceil(noise_count / counts.size + min_count / MIN_ACTIVE_CELLS)
    return np.minimum(counts, cap).sum().item() - noise_count >= min_count
