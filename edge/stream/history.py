"""A buffer of a stream's most recent events, with bounded memory at any event rate."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from tvta.events import NO_EVENTS, Events
from tvta.frontend.endpoints import TIME_BIN_US
from tvta.frontend.utterance import MAX_EVENTS, Utterance


@dataclass
class HistoryChunk:
    events: Events  # every `stride`-th camera event
    first_bin: int
    last_bin: int
    stride: int = 1


class History:
    """Positions are time bin indices, and `stop` is exclusive."""

    def __init__(self, capacity_bins: int) -> None:
        self._capacity_bins = capacity_bins
        self.chunks: deque[HistoryChunk] = deque()
        self._event_count = 0

    def add_events(self, events: Events, now: int) -> None:
        """`events` must be sorted. Above `MAX_EVENTS` in total, the largest chunks are subsampled."""
        while self.chunks and self.chunks[0].last_bin < now - self._capacity_bins:
            self._event_count -= len(self.chunks.popleft().events)
        if len(events):
            first_bin, last_bin = int(events.t_us[0]) // TIME_BIN_US, int(events.t_us[-1]) // TIME_BIN_US
            self.chunks.append(HistoryChunk(events, first_bin, last_bin))
            self._event_count += len(events)
        while self._event_count > MAX_EVENTS:
            largest = max(self.chunks, key=lambda chunk: len(chunk.events))
            self._event_count -= len(largest.events) // 2
            # A view would keep the original arrays alive.
            largest.events = Events(*(column[::2].copy() for column in vars(largest.events).values()))
            largest.stride *= 2

    def count_events(self, start: int, stop: int) -> int:
        """An upper bound on the number of camera events in the range."""
        return sum(len(chunk.events.t_us) * chunk.stride for chunk in self._select_chunks(start, stop))

    def get_utterance(self, start: int, stop: int, max_events: int = MAX_EVENTS) -> Utterance:
        """The events in the range, uniformly subsampled to at most `max_events`."""
        chunks = self._select_chunks(start, stop)
        excess = max(1, self.count_events(start, stop) / max_events)
        stride = max([2 ** math.ceil(math.log2(excess)), *(chunk.stride for chunk in chunks)])
        parts = []
        for chunk in chunks:
            begin = end = None
            if chunk.first_bin < start or chunk.last_bin >= stop:
                begin, end = np.searchsorted(chunk.events.t_us, [start * TIME_BIN_US, stop * TIME_BIN_US])
            parts.append(chunk.events[begin : end : stride // chunk.stride])
        events = Events.concatenate(parts or [NO_EVENTS])
        return Utterance(events, stride, stride * len(events))

    def _select_chunks(self, start: int, stop: int) -> list[HistoryChunk]:
        return [chunk for chunk in self.chunks if chunk.last_bin >= start and chunk.first_bin < stop]
