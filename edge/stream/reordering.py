"""Restores the order of a stream's events after packets were swapped, delayed, duplicated or corrupted.

Events are processed in runs, each without a jump in time. A run that does not continue the stream is buffered until
later runs show whether it is early, mistimed, on another clock, or the stream's real continuation.
"""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.events import MAX_SIDE_PX, Events
from tvta.util.log import WarningAggregator

JUMP_US = 20_000  # a larger step in either direction starts a new run
MAX_LATENESS_US = 100_000  # later events are on another clock, unless they fill a gap
RECENT_US, RECENT_EVENTS = 2_000_000, 1 << 18  # the window in which duplicates are detected
CONFIRMATION_RUNS = 4  # this many consecutive buffered runs become the stream
LONG_RUN_US, SHORT_RUN_US = 1_000_000, 250_000
MIN_RUN_EVENTS = 16
MAX_BUFFERED_RUNS, MAX_BUFFERED_EVENTS = 64, 1 << 20
MAX_BACKWARD_JUMPS = 4000  # per packet
MISTIMED = "skipped mistimed events"

OrderedRuns = Iterator[Events | None]  # each sorted by time; None marks a clock reset


class EventRun:
    """Sorted events, at least one. An event's epoch is the number of backward steps in time before it arrived."""

    def __init__(self, events: Events, epochs: int | NDArray[np.int64]) -> None:
        self.events, self._epochs, self.size = events, epochs, len(events.t_us)
        self.first_us, self.last_us = int(events.t_us[0]), int(events.t_us[-1])

    @property
    def epochs(self) -> NDArray[np.int64]:
        return np.broadcast_to(self._epochs, self.size)

    def find_range(self, first_us: int, last_us: int) -> slice:
        return slice(*np.searchsorted(self.events.t_us, [first_us, last_us + 1]))


class ReorderBuffer:
    def __init__(self, warn: WarningAggregator) -> None:
        self._warn = warn
        self._recent: deque[EventRun] = deque()
        self._ahead: list[EventRun] = []  # buffered after a gap
        self._behind: list[EventRun] = []  # buffered on an earlier clock; each continues the previous one
        self._has_seen_disorder = False
        self._epoch, self._last_arrival_us = 0, -(2**62)
        self._reset_clock()

    def push_events(self, events: Events) -> OrderedRuns:
        """Yield the events now known to belong to the stream. Late ones may precede events yielded earlier."""
        steps_us = events.t_us[1:] - events.t_us[:-1]
        (jumps,) = (np.abs(steps_us) > JUMP_US).nonzero()
        if np.count_nonzero(steps_us[jumps] < 0) > min(MAX_BACKWARD_JUMPS, MIN_RUN_EVENTS**2 + len(events) // 4):
            raise TvtaError("the events are not in time order; sort them")
        for start, stop in pairwise([0, *(jumps + 1).tolist(), len(events)]):
            if run := self._build_run(events[start:stop], steps_us[start : stop - 1]):
                yield from self._route_run(run)

    def clear_duplicate_window(self) -> None:
        """After a pause at the source, events that were seen before are a replay and not duplicates."""
        self._recent.clear()
        self._recent_count = 0

    def flush(self) -> OrderedRuns:
        """Yield all buffered events. The next events may be on any clock."""
        yield from self._resolve_behind()
        while self._ahead:
            yield from self._skip_gap()
        self._reset_clock()

    def _reset_clock(self) -> None:
        self.clear_duplicate_window()
        self._now_us: int | None = None  # the latest time emitted
        self._runs_since_progress = 0

    def _build_run(self, events: Events, steps_us: NDArray[np.int64]) -> EventRun | None:
        first_epoch = self._epoch = self._epoch + int(events.t_us[0] < self._last_arrival_us)
        self._last_arrival_us = int(events.t_us[-1])
        if steps_us.min(initial=0) >= 0:
            return EventRun(events, first_epoch)
        epochs = np.concatenate([[first_epoch], steps_us < 0]).cumsum()
        self._epoch = int(epochs[-1])
        order = np.argsort(events.t_us, kind="stable")
        run = EventRun(events[order], epochs[order])
        return self._drop_events(run, _find_duplicates(run, [], run.last_us))

    def _route_run(self, run: EventRun) -> OrderedRuns:
        if self._now_us is None:
            yield self._emit_run(run)
            return
        if self._behind:
            step_us = run.first_us - self._behind[-1].last_us
            if step_us >= -JUMP_US and abs(step_us) < min(LONG_RUN_US, abs(run.first_us - self._now_us)):
                yield from self._buffer_behind(run)
                return
        if not (unique := self._remove_duplicates(run, self._now_us)):
            return
        if unique.first_us > self._now_us + JUMP_US:
            yield from self._buffer_ahead(unique, unique.first_us - self._now_us)
        elif unique.first_us >= self._now_us - MAX_LATENESS_US or self._is_filling_gap(unique):
            self._has_seen_disorder |= unique.first_us < self._now_us - JUMP_US or bool(self._ahead)
            yield from self._continue_stream(unique)
            self._runs_since_progress = 0
            if self._ahead:
                self._drop_distant_runs(self._now_us)
        elif self._behind:
            yield from self._resolve_behind()
            yield from self._route_run(unique)
        else:
            yield from self._buffer_behind(unique)

    def _is_filling_gap(self, run: EventRun) -> bool:
        """Whether the stream has almost no events in the time range of this late run."""
        if run.size < MIN_RUN_EVENTS or not self._recent or run.last_us < self._recent[0].first_us - JUMP_US:
            return False
        parts = [other.epochs[other.find_range(run.first_us, run.last_us)] for other in self._find_overlapping(run)]
        return run.first_us < run.last_us and sum(map(len, parts)) < MIN_RUN_EVENTS // 2

    def _buffer_ahead(self, run: EventRun, gap_us: int) -> OrderedRuns:
        self._ahead.append(run)
        self._runs_since_progress += 1
        # A packet that arrived before its predecessor is about as long as the gap before it.
        min_span_us = 2 * LONG_RUN_US if self._has_seen_disorder else min(LONG_RUN_US, 2 * gap_us)
        if run.size >= MIN_RUN_EVENTS and run.last_us - run.first_us >= min_span_us:
            while run in self._ahead:
                yield from self._skip_gap()
        elif self._runs_since_progress >= CONFIRMATION_RUNS:
            yield from self._skip_gap()

    def _skip_gap(self) -> OrderedRuns:
        """Nothing filled the gap before the earliest buffered run, so continue from that run."""
        self._ahead.sort(key=lambda run: run.first_us)
        yield from self._continue_stream(self._ahead.pop(0))
        self._runs_since_progress = len(self._ahead)

    def _continue_stream(self, run: EventRun) -> OrderedRuns:
        """Emit `run` and the buffered runs that follow it without a gap."""
        yield self._emit_run(run)
        self._ahead.sort(key=lambda run: run.first_us)
        while self._ahead and self._now_us is not None and self._ahead[0].first_us <= self._now_us + JUMP_US:
            if unique := self._remove_duplicates(self._ahead.pop(0), self._now_us):
                yield self._emit_run(unique)
        self._drop_behind()

    def _drop_distant_runs(self, now_us: int) -> None:
        """The stream has progressed, so runs buffered far ahead of it were mistimed."""
        near = [run for run in self._ahead[-MAX_BUFFERED_RUNS:] if run.first_us < now_us + 2 * RECENT_US]
        if _count_events(near) > MAX_BUFFERED_EVENTS:
            near = []
        if len(near) < len(self._ahead):
            self._warn(MISTIMED, count=_count_events(self._ahead) - _count_events(near))
        self._ahead = near

    def _buffer_behind(self, run: EventRun) -> OrderedRuns:
        self._behind.append(run)
        min_span_us = SHORT_RUN_US if len(self._behind) >= CONFIRMATION_RUNS else 2 * LONG_RUN_US
        is_full = _count_events(self._behind) > MAX_BUFFERED_EVENTS or len(self._behind) > MAX_BACKWARD_JUMPS
        if is_full or run.last_us - self._behind[0].first_us >= min_span_us:
            yield from self._resolve_behind()

    def _resolve_behind(self) -> OrderedRuns:
        """Treat the runs on the earlier clock as a clock reset if they could contain a word, else drop them."""
        runs = self._behind
        span_us = runs[-1].last_us - runs[0].first_us if runs else 0
        if span_us < MAX_LATENESS_US and _count_events(runs) <= MAX_BUFFERED_EVENTS:
            self._drop_behind()
            return
        self._behind = []
        while self._ahead:
            yield from self._skip_gap()
        self._warn("the clock jumped back, so the stream restarts", f"{self._now_us} to {runs[0].first_us} µs")
        self._reset_clock()
        yield None
        yield from map(self._emit_run, runs)

    def _drop_behind(self) -> None:
        if self._behind:
            self._warn(MISTIMED, count=_count_events(self._behind))
            self._behind = []

    def _emit_run(self, run: EventRun) -> Events:
        self._now_us = run.last_us if self._now_us is None else max(self._now_us, run.last_us)
        self._recent.append(run)
        self._recent_count += run.size
        while len(self._recent) > 1 and (
            self._recent_count - self._recent[0].size > RECENT_EVENTS
            or self._recent[0].last_us < self._now_us - RECENT_US
        ):
            self._recent_count -= self._recent.popleft().size
        return run.events

    def _remove_duplicates(self, run: EventRun, now_us: int) -> EventRun | None:
        if not self._epoch or not now_us - RECENT_US <= run.first_us <= now_us:
            return run
        is_duplicate = _find_duplicates(run, list(self._find_overlapping(run)), now_us)
        if run.first_us < now_us - MAX_LATENESS_US and is_duplicate.mean() < 0.5:  # chance matches on another clock
            return run
        return self._drop_events(run, is_duplicate)

    def _drop_events(self, run: EventRun, is_duplicate: NDArray[np.bool_]) -> EventRun | None:
        """`is_duplicate` covers a prefix of `run`. Returns None if no event remains."""
        if not is_duplicate.any():
            return run
        self._warn("skipped duplicate events", count=int(is_duplicate.sum()))
        is_unique = np.pad(~is_duplicate, (0, run.size - len(is_duplicate)), constant_values=True)
        return EventRun(run.events[is_unique], run.epochs[is_unique]) if is_unique.any() else None

    def _find_overlapping(self, run: EventRun) -> Iterator[EventRun]:
        for other in reversed(self._recent):
            if other.last_us < run.first_us - MAX_LATENESS_US:
                return
            if other.last_us >= run.first_us and other.first_us <= run.last_us:
                yield other


def _find_duplicates(run: EventRun, earlier_runs: list[EventRun], last_us: int) -> NDArray[np.bool_]:
    """For each event of `run` up to `last_us`, whether an identical event arrived in another epoch.

    A retransmission steps back in time, so it starts an epoch. Identical events within one epoch are the camera's own,
    and are kept. Epochs do not depend on packet boundaries, so neither does the result.
    """
    parts = [(each, each.find_range(run.first_us, min(last_us, run.last_us))) for each in [*earlier_runs, run]]
    events = Events.concatenate([each.events[rows] for each, rows in parts])
    epochs = np.concatenate([each.epochs[rows] for each, rows in parts])
    keys = (((events.t_us - run.first_us) * MAX_SIDE_PX + events.y) * MAX_SIDE_PX + events.x) * 2 + events.on
    _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
    return (epochs != epochs[first_indices[groups]])[-parts[-1][1].stop :]


def _count_events(runs: list[EventRun]) -> int:
    return sum(run.size for run in runs)
