"""Detection of a wrong time unit, from an event rate that is 1,000 times too high or too low for a camera.

Speech fires each pixel 0.1 to 10 times a second, and an edge that crosses a pixel fires it again within tens of
milliseconds. Timestamps here are microseconds on the assumption that the inferred unit is correct.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.parsing.columns import MAX_SIDE_PX
from tvta.parsing.timestamps import TIME_UNIT_HINT

SAMPLE_EVENTS = 1 << 18
FIRST_CHECK_EVENTS = 1 << 10
MIN_EVENTS = 20  # also the minimum number of active pixels
INTERVAL_COUNT = 32
UNIX_SECONDS = (1.3e9, 2.5e9)  # the years 2011 to 2049
SHORT_US = 20_000  # no word is this short, but 20,000 ms is a plausible recording
LONG_US = 20_000_000  # as nanoseconds, this equals SHORT_US
REFIRE_MS = 100
MIN_PIXEL_RATE_HZ, MAX_PIXEL_RATE_HZ = 0.008, 40  # a real sensor's noise alone exceeds the minimum


class TimeUnitCheck:
    """Raises `TvtaError`, suggesting `--time-unit`, if the first `SAMPLE_EVENTS` events make the unit ambiguous."""

    def __init__(self) -> None:
        self._parts: list[tuple[NDArray, NDArray, NDArray]] = []
        self._event_count = self._checked_count = 0
        self._first_us, self._last_us = math.inf, -math.inf  # updated only while the recording is short
        self._is_in_seconds = False

    @property
    def is_complete(self) -> bool:
        """Whether the sample is full, or empty because the unit is known."""
        return self._event_count in (0, SAMPLE_EVENTS)

    def add_events(self, t_us: NDArray, x: NDArray, y: NDArray, is_in_seconds: bool) -> None:
        """The sample is checked each time that its size doubles, so that a live source fails early."""
        self._is_in_seconds = is_in_seconds
        if self._is_short:
            extremes = int(t_us[0]), int(t_us[-1])
            if abs(extremes[1] - extremes[0]) < SHORT_US:  # otherwise a pass over `t_us` is unnecessary
                extremes = int(t_us.min()), int(t_us.max())
            self._first_us, self._last_us = min(self._first_us, *extremes), max(self._last_us, *extremes)
        capacity = SAMPLE_EVENTS - self._event_count
        if not capacity:
            return
        if len(t_us) > capacity:
            t_us, x, y = t_us[:capacity].copy(), x[:capacity].copy(), y[:capacity].copy()
        self._parts.append((t_us, x, y))
        self._event_count += len(t_us)
        has_doubled = self._event_count >= max(FIRST_CHECK_EVENTS, 2 * self._checked_count)
        if self._event_count == SAMPLE_EVENTS or (has_doubled and not self._is_short):
            self._check_sample(is_short=False)

    def finish(self) -> None:
        """At the end of the recording, its duration is evidence too."""
        if self._is_short or self._event_count > self._checked_count:
            self._check_sample(self._is_short)

    @property
    def _is_short(self) -> bool:
        return self._last_us - self._first_us < SHORT_US

    def _check_sample(self, is_short: bool) -> None:
        if self._event_count < MIN_EVENTS:
            return
        self._checked_count = self._event_count
        if len(self._parts) > 1:
            t_us, x, y = map(np.concatenate, zip(*self._parts, strict=True))
            self._parts = [(t_us, x, y)]
        sample = _Sample(*self._parts[0])
        if sample.is_too_slow():
            inferred, likely = ("seconds", "milliseconds") if self._is_in_seconds else ("microseconds", "nanoseconds")
            raise TvtaError(f"its times are too far apart for {inferred}, and may be {likely}; {TIME_UNIT_HINT}")
        if not self._is_in_seconds and (sample.is_too_fast() or (is_short and sample.is_utterance_in_ms())):
            cause = "its times are too close together for microseconds, and may be milliseconds"
            raise TvtaError(f"{cause}; {TIME_UNIT_HINT}")


class _Sample:
    """Each predicate tests its cheap conditions first, so an ordinary clip costs a sort of `INTERVAL_COUNT` values."""

    def __init__(self, t_us: NDArray, x: NDArray, y: NDArray) -> None:
        self.t_us, self.x, self.y = t_us, x, y
        stride = max(1, len(t_us) // INTERVAL_COUNT)
        boundaries_us = np.sort(t_us[::stride])
        intervals_us = np.sort(boundaries_us[1:] - boundaries_us[:-1])
        # The time between events, from the median interval, which is robust to pauses and outliers.
        self.spacing_us = int(intervals_us[len(intervals_us) // 2]) / stride
        # Whether the median exceeds the minimum by more than a Poisson process and the clock's resolution explain.
        self.has_bursts = self.spacing_us * stride > (int(intervals_us[0]) + 1) * (1.03 + 5 / math.sqrt(stride))
        self.median_us = int(boundaries_us[len(boundaries_us) // 2])

    def is_too_slow(self) -> bool:
        if self._is_unix_time(clock_hz=1e9):
            return True
        if self.spacing_us * len(self.t_us) < LONG_US:
            return False
        if self._compute_pixel_rate_hz() < MIN_PIXEL_RATE_HZ:
            return True
        # Microseconds that were multiplied by 1,000. With a true 1 ms clock, pixels would fire again within REFIRE_MS.
        is_quantized = not (self.t_us % 1000).any()
        return is_quantized and self.spacing_us > 2000 and self._measure_refiring(REFIRE_MS * 1000)[0] < 0.01

    def is_too_fast(self) -> bool:
        if self.spacing_us <= 5 and self._is_unix_time(clock_hz=1e3):
            return True
        if not 0 < self.spacing_us <= 1 or self._compute_pixel_rate_hz() < MAX_PIXEL_RATE_HZ:
            return False
        # Dense noise has no bursts, and a flash does not fire a pixel again within REFIRE_MS ticks.
        return self.has_bursts and self._measure_refiring(REFIRE_MS)[0] > 0.02

    def is_utterance_in_ms(self) -> bool:
        count, distinct_times = len(self.t_us), np.unique(self.t_us)
        if not 1 < len(distinct_times) <= 0.95 * count or np.diff(distinct_times).min() >= REFIRE_MS:
            return False  # in milliseconds, a word has many equal timestamps and small steps
        fraction, pixel_count = self._measure_refiring(REFIRE_MS)
        return pixel_count >= MIN_EVENTS and round(fraction * count) >= count // 400

    def _is_unix_time(self, clock_hz: float) -> bool:
        return UNIX_SECONDS[0] <= self.median_us / clock_hz <= UNIX_SECONDS[1]

    def _compute_pixel_rate_hz(self) -> float:
        area = (int(np.ptp(self.x)) + 1) * (int(np.ptp(self.y)) + 1)
        return 1e6 / self.spacing_us / area

    def _measure_refiring(self, max_gap_us: int) -> tuple[float, int]:
        """The fraction of events within `max_gap_us` of their pixel's previous one, and the count of active pixels."""
        pixel = self.y * MAX_SIDE_PX + self.x
        order = np.lexsort((self.t_us, pixel))
        is_same_pixel = np.diff(pixel[order]) == 0
        gaps_us = np.diff(self.t_us[order])[is_same_pixel]
        refire_count = np.count_nonzero((gaps_us > 0) & (gaps_us <= max_gap_us))
        return int(refire_count) / len(pixel), len(pixel) - len(gaps_us)
