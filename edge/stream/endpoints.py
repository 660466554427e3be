"""Online endpoint detection from the motion level of each time bin.

A word is a few strong bursts with little motion between them. Its endpoint is `min_trailing_silence` without motion.
A real face is seldom still, so three times that without a strong burst is an endpoint too, and a refractory period
keeps weak motion after a word from starting another.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.frontend.endpoints import CORE_FRACTION, MIN_BINS, SMOOTHING_BINS

SILENCE_FRACTION = 0.01  # of the running peak; a strong burst reaches CORE_FRACTION of it
REFRACTORY_FRACTION, REFRACTORY_BINS = 0.35, 150  # onset threshold relative to the last word's peak, and its duration
REFRACTORY_RESET_BINS = 15  # silence that ends the refractory period early
MIN_MOTION_EVENTS = 25  # per interval
SMOOTHING_LAG_BINS = SMOOTHING_BINS // 2


class MotionInterval(NamedTuple):
    """Positions are time bin indices."""

    onset: int  # first motion
    start: int  # first strong burst
    stop: int  # first bin of the trailing silence
    peak: float
    is_endpoint: bool  # the trailing silence is complete

    @property
    def utterance_length(self) -> int:
        return self.stop - self.start


def find_first_interval(
    levels: NDArray[np.float32], first_bin: int, min_trailing_silence: int, last_word: MotionInterval | None
) -> MotionInterval | None:
    """The first interval with enough motion for a word. `levels[0]` is the level of `first_bin`."""
    onsets = np.flatnonzero(levels > (_get_refractory_thresholds(levels, first_bin, last_word) if last_word else 0))
    while len(onsets):
        onset = int(onsets[0])
        remaining = levels[onset:]
        index, running_peak = np.arange(len(remaining)), np.maximum.accumulate(remaining)
        last_strong = np.maximum.accumulate(index * (remaining >= CORE_FRACTION * running_peak))
        last_moving = np.maximum.accumulate(index * (remaining > SILENCE_FRACTION * running_peak))
        silence_start = np.minimum(last_moving, last_strong + 2 * min_trailing_silence) + 1
        endpoints = np.flatnonzero(index + 1 - silence_start >= get_endpoint_delay(min_trailing_silence))
        stop = int(silence_start[endpoints[0] if len(endpoints) else -1])

        motion, peak = remaining[:stop], float(running_peak[stop - 1])
        if np.count_nonzero(motion) >= MIN_BINS and motion.sum() >= MIN_MOTION_EVENTS * SMOOTHING_BINS:
            start = int(np.argmax(motion >= CORE_FRACTION * peak))
            onset_bin = first_bin + onset
            return MotionInterval(onset_bin, onset_bin + start, onset_bin + stop, peak, bool(len(endpoints)))
        onsets = onsets[onsets >= onset + stop]
    return None


def get_endpoint_delay(min_trailing_silence: int) -> int:
    """Bins from an interval's `stop` to its endpoint. Smoothing has already delayed `stop`."""
    return max(1, min_trailing_silence - SMOOTHING_LAG_BINS)


def _get_refractory_thresholds(levels: NDArray[np.float32], first_bin: int, last_word: MotionInterval) -> NDArray:
    moving = np.flatnonzero(levels)
    after_silence = moving[np.diff(moving, prepend=-1) > REFRACTORY_RESET_BINS]
    bin_count = min([last_word.stop + REFRACTORY_BINS - first_bin, *after_silence[:1]])
    return np.float32(REFRACTORY_FRACTION * last_word.peak) * (np.arange(len(levels)) < bin_count)
