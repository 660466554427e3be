"""An utterance: a recording of one word, subsampled so that its memory is bounded."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tvta.errors import TvtaError
from tvta.events import NO_EVENTS, EventReader, Events, ReadOptions, as_events
from tvta.io import read_recording

MAX_EVENTS = 1 << 21  # more would not change the model's input
CHUNK_EVENTS = 1 << 19
MAX_UTTERANCE_US = 60_000_000


class Utterance(NamedTuple):
    events: Events  # every `stride`-th of the recording's
    stride: int
    total: int


def read_utterance(path: Path | str, options: ReadOptions = ReadOptions(), salvage: bool = False) -> Utterance:
    """Raises `TvtaError` as soon as the recording exceeds `MAX_UTTERANCE_US`, without reading the rest."""
    return collect_utterance(read_recording(path, options, salvage))


def as_utterance(array: ArrayLike | Events, options: ReadOptions = ReadOptions()) -> Utterance:
    """From anything that `as_events` accepts. Raises `TvtaError` if `array` is not events, or lasts too long."""
    if not isinstance(array, np.ndarray) or array.ndim == 0 or len(array) <= MAX_EVENTS:
        return collect_utterance([as_events(array, options)])
    parts = (array[start : start + CHUNK_EVENTS] for start in range(0, len(array), CHUNK_EVENTS))
    return collect_utterance(EventReader(options).read_all(parts))


def collect_utterance(chunks: Iterable[Events]) -> Utterance:
    """Keep every k-th event, with k the smallest power of 2 that leaves at most `MAX_EVENTS`."""
    parts: list[Events] = []
    stride, total = 1, 0
    for chunk in chunks:
        first = -total % stride  # the chunk's first event whose overall index is a multiple of `stride`
        total += len(chunk)
        # An array of indexes makes a copy, where a slice would keep the whole chunk alive.
        part = chunk if stride == 1 else chunk[np.arange(first, len(chunk), stride)]
        if len(part):
            parts.append(part)
            early_us = parts[0].t_us[len(parts[0]) // 2]  # not the first event, which may be an outlier
            check_duration(int(part.t_us[-1]) - int(early_us))
        while total > stride * MAX_EVENTS:
            combined = Events.concatenate(parts)
            parts, stride = [combined[np.arange(0, len(combined), 2)]], 2 * stride
    return Utterance(Events.concatenate(parts or [NO_EVENTS]), stride, total)


def check_duration(span_us: int) -> None:
    if span_us > MAX_UTTERANCE_US:
        raise TvtaError(
            f"lasts {span_us / 1e6:.0f} s or more, but one word may last at most {MAX_UTTERANCE_US // 10**6} s; "
            "use `tvta listen`, or set the time unit with --time-unit"
        )
