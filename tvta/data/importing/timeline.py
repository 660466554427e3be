"""A recording's time range, and the time origin of its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvta.data.importing.intervals import Interval, read_sorted_chunks
from tvta.events import ReadOptions
from tvta.io.simulation import is_simulated

NEAR_ZERO_US = 50_000  # with a first event this early, the two origins are equivalent
FAR_FROM_ZERO_US = 1_000_000  # with a first event this late, the summary states the origin
MIN_EVENT_RATIO = 1.5  # of the events inside the labels, to prefer the first event when both origins fit


@dataclass(frozen=True)
class RecordingTimeline:
    first_us: int
    last_us: int
    origin_us: int  # the labels' time 0, on the recording's clock
    chunk_starts_us: list[int]  # the earliest time in each chunk

    def describe_clock(self) -> str | None:
        """How the labels' times were interpreted, or None if that is unambiguous."""
        if self.origin_us:
            return "from the recording's first event"
        return "on the recording's own clock" if abs(self.first_us) >= FAR_FROM_ZERO_US else None


def scan_timeline(path: Path, options: ReadOptions, intervals: Sequence[Interval]) -> RecordingTimeline:
    """`intervals` are on the recording's clock, unless they fit its events better as offsets from the first."""
    bounds_us = np.array(intervals, np.int64)  # [labels, (start, end)]
    starts_us: list[int] = []
    ends_us: list[int] = []
    absolute_count = relative_count = 0  # events inside the labels
    for chunk in read_sorted_chunks(path, options):
        starts_us.append(int(chunk.t_us[0]))
        ends_us.append(int(chunk.t_us[-1]))
        absolute_count += int(np.diff(chunk.t_us.searchsorted(bounds_us)).sum())
        relative_count += int(np.diff(chunk.t_us.searchsorted(bounds_us + starts_us[0])).sum())
    first_us, last_us = min(starts_us), max(ends_us)

    midpoints_us = bounds_us.sum(1) // 2
    absolute_fit_count = np.count_nonzero((midpoints_us >= first_us) & (midpoints_us <= last_us))
    relative_fit_count = np.count_nonzero((midpoints_us >= 0) & (midpoints_us <= last_us - first_us))
    min_ratio = 1 if relative_fit_count > absolute_fit_count else MIN_EVENT_RATIO
    is_relative = abs(first_us) > NEAR_ZERO_US and relative_count > min_ratio * absolute_count
    is_relative &= not is_simulated(path)  # a video's time 0 is its first frame, however late the first event is
    return RecordingTimeline(first_us, last_us, first_us if is_relative else 0, starts_us)
