"""Splits a stream into utterances of one word, without a model.

Decisions are made at fixed steps of the stream's own clock, so they do not depend on packet sizes. Times and lengths
are in time bins unless their names give a unit. The states and their transitions:

    Idle             -> Speech           on enough motion for a word
    Speech           -> TrailingSilence  halfway through `min_trailing_silence`; a candidate segment is scored
    TrailingSilence  -> Speech           on late events, which the candidate lacks
    Speech           -> Overrun          above `max_utterance_length`, or when a sliding window is accepted
    Overrun          -> Speech           on motion that is not the tail of the truncated utterance
    any              -> Idle             at an endpoint, which emits the segment unless it is such a tail
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edge.stream.endpoints import MotionInterval, find_first_interval, get_endpoint_delay
from edge.stream.motion import WARM_UP_BINS
from edge.stream.orientation import CHECK_PERIOD_BINS, OrientationAdvisor
from edge.stream.reordering import OrderedRuns, ReorderBuffer
from edge.stream.scene import Scene
from tvta.errors import TvtaError
from tvta.events import NO_EVENTS, EventReader, Events, ReadOptions, Roi, parse_roi
from tvta.frontend.endpoints import CUT_BINS, EDGE_BINS, EDGE_FRACTION, SMOOTHING_BINS, TIME_BIN_US
from tvta.frontend.localization import NO_MOUTH, Localization, RoiOption, localize_word
from tvta.frontend.utterance import MAX_UTTERANCE_US, Utterance
from tvta.settings.voxels import VoxelConfig
from tvta.util.log import WarningAggregator

DEFAULT_GAP_MS = 200
STEP_BINS = 5
PRE_ROLL_BINS = EDGE_BINS + CUT_BINS + 5  # enough for the front end to detect the word's start itself
MAX_UTTERANCE_BINS, MAX_CLIP_BINS = 300, 200
MAX_JOIN_GAPS = 2  # the longest silence between two joined utterances, in units of `min_trailing_silence`
TOLERANCE_BINS = 3  # an interval may shift this much as the noise estimate changes
MAX_CANDIDATE_EVENTS = 1 << 18  # a larger utterance is localized only once, at its endpoint
MAX_PENDING_EVENTS = 1 << 21  # per step; only a stopped clock reaches it
SLICE_EVENTS = 1 << 17


@dataclass(frozen=True, eq=False)
class Segment:
    utterance: Utterance  # includes a margin around the word
    localization: Localization
    end_us: int  # of `utterance`


class Idle:
    """No utterance is in progress."""


@dataclass
class Speech:
    # The onset, and the word's start in the last partial segment. In noise the front end's start would vary as the
    # utterance grows, and each change would invalidate every encoded frame.
    anchor: tuple[int, int] | None


@dataclass
class TrailingSilence(Speech):
    interval: MotionInterval
    candidate: Segment | None  # emitted at the endpoint if `interval` still matches

    def matches_interval(self, other: MotionInterval) -> bool:
        return max(abs(other.start - self.interval.start), abs(other.stop - self.interval.stop)) <= TOLERANCE_BINS


@dataclass
class Overrun:
    truncation_bin: int


class PreviousUtterance(NamedTuple):
    interval: MotionInterval
    segment_start: int
    is_accepted: bool


class Segmenter:
    def __init__(
        self,
        config: VoxelConfig,
        roi: RoiOption,
        on_segment: Callable[[Segment], bool],
        score_segment: Callable[[Segment], float] = lambda _: 0,
        on_partial: Callable[[Segment], object] | None = None,
        every_ms: float | None = None,
        gap_ms: float = DEFAULT_GAP_MS,
        options: ReadOptions = ReadOptions(),
    ) -> None:
        """`on_segment` receives each segment at its endpoint, and returns whether it is accepted.

        `score_segment` receives candidates earlier, and returns the word's probability, or 0 for a rejection.
        `on_partial` receives prefixes of the utterance in progress.
        """
        if not 10 <= gap_ms <= 2000 or not (every_ms is None or 1 <= every_ms <= 60_000):
            raise TvtaError("--gap must be from 10 to 2000 ms, and --every from 1 to 60000 ms")
        self.warn = WarningAggregator()
        self._config, self._roi = config, parse_roi(roi)
        self._on_segment, self._score_segment, self._on_partial = on_segment, score_segment, on_partial
        self._min_trailing_silence = int(1000 * gap_ms) // TIME_BIN_US
        self._hop_length = math.ceil(1000 * (every_ms or 0) / TIME_BIN_US)  # 0 disables sliding windows
        self._window_length = math.ceil(min(config.frames * config.bin_us, MAX_UTTERANCE_US / 3) / TIME_BIN_US)
        self._max_utterance_length = max(MAX_UTTERANCE_BINS, 2 * self._window_length)
        self._capacity = PRE_ROLL_BINS + self._max_utterance_length + 2 * self._min_trailing_silence + 3 * STEP_BINS
        self._reader, self.reorder_buffer = EventReader(options), ReorderBuffer(self.warn)
        self.scene = Scene(config, self._roi, self._capacity, self.warn)
        self.advisor = OrientationAdvisor(options, self.scene.sample_history, self.warn)
        self.min_stream_length = 0  # endpoints are deferred until the stream is this long
        self._pending: list[Events] = []  # for the next step
        self._pending_count = 0
        self.now_us: int | None = None  # None before a stream's first event and after its end
        self._reset_state(0)

    def feed_packet(self, packet: Any) -> None:
        if len(packet):
            self.feed_events(self._reader.read(packet))

    def feed_events(self, events: Events) -> None:
        """`events` must already be oriented."""
        for start in range(0, len(events), SLICE_EVENTS):
            self._process_runs(self.reorder_buffer.push_events(events[start : start + SLICE_EVENTS]))

    def flush(self) -> None:
        self._reader.finish()
        self._process_runs(self.reorder_buffer.flush())
        self._end_stream()

    def get_padded_events(self, segment: Segment) -> Events:
        """The events of `segment` with the silence on both sides. Valid only inside `on_segment`."""
        start = max(self._search_start, segment.localization.start_us // TIME_BIN_US - PRE_ROLL_BINS)
        return self.scene.get_utterance(start, self.scene.now).events

    def _reset_state(self, now: int) -> None:
        self.scene.reset_clock(now)
        self._state: Idle | Speech | Overrun = Idle()
        self._previous: PreviousUtterance | None = None
        self._search_start = self._next_window_bin = now  # bins before `_search_start` are consumed
        self._next_step_bin = now + STEP_BINS

    def _process_runs(self, runs: OrderedRuns) -> None:
        for events in runs:
            if events is None or events.t_us[0] > (self.now_us or 0) + self._capacity * TIME_BIN_US:
                self._end_stream()
            if events is not None:
                self._advance_clock(events)

    def _advance_clock(self, events: Events) -> None:
        if self.now_us is None:
            self.now_us = int(events.t_us[0])
            self._reset_state(self.now_us // TIME_BIN_US)
        if isinstance(self._state, TrailingSilence) and events.t_us[0] < self.scene.now * TIME_BIN_US:
            self._state = Speech(self._state.anchor)
        last_us = int(events.t_us[-1])
        while last_us >= self._next_step_bin * TIME_BIN_US:
            self.now_us = self._next_step_bin * TIME_BIN_US
            stop = int(np.searchsorted(events.t_us, self.now_us))
            self._pending.append(events[:stop])
            events = events[stop:]
            self._update_scene(self._next_step_bin)
            self._update_state()
        self.now_us = max(self.now_us, last_us)
        if self._pending_count > MAX_PENDING_EVENTS:
            self.warn("the clock has stopped, so events were skipped", count=len(events))
        else:
            self._pending.append(events)
            self._pending_count += len(events)

    def _update_scene(self, now: int, is_final: bool = False) -> None:
        events = Events.concatenate([NO_EVENTS, *self._pending])  # always a copy, so that no packet stays alive
        if (events.t_us[1:] < events.t_us[:-1]).any():
            events = events[np.argsort(events.t_us, kind="stable")]
        self._pending, self._pending_count, self._next_step_bin = [], 0, now + STEP_BINS
        self.scene.add_events(events, now, self._search_start, is_final)
        if not self.scene.view and (is_final or now - self.scene.first_bin >= CHECK_PERIOD_BINS):
            self.advisor.check_orientation(now)  # without a view there are no segments to reject

    def _find_interval(self, after: MotionInterval | None = None) -> MotionInterval | None:
        """The first unconsumed interval, or the one that would follow if `after` were accepted."""
        if not self.scene.motion:
            return None
        levels = self.scene.motion.compute_levels(after.stop if after else self._search_start)
        last_word = after or (self._previous.interval if self._previous and self._previous.is_accepted else None)
        return find_first_interval(levels, self.scene.now - len(levels), self._min_trailing_silence, last_word)

    def _update_state(self) -> None:
        while (interval := self._find_interval()) and interval.is_endpoint:
            if self.scene.now - self.scene.first_bin < self.min_stream_length:
                return
            self._end_utterance(interval)
        if not interval:
            return
        if self._hop_length and interval.utterance_length > self._window_length:
            self._slide_window(interval)
        elif interval.utterance_length > self._max_utterance_length:
            seconds = self._max_utterance_length * TIME_BIN_US / 1e6
            self.warn(f"skipped motion that lasted over {seconds:g} s; pause between words, or use --every")
            self._state, self._search_start = Overrun(interval.stop), interval.stop
        elif not self._is_overrun_tail(interval):
            self._state = self._continue_speech(interval)

    def _continue_speech(self, interval: MotionInterval) -> Speech:
        """Do the work that need not wait for the endpoint, and return the next state."""
        state = self._state if isinstance(self._state, Speech) else Speech(anchor=None)
        now, delay = self.scene.now, get_endpoint_delay(self._min_trailing_silence)
        candidate_bin = interval.stop + max(1, delay // 2 - 1)
        self._next_step_bin = min(self._next_step_bin, candidate_bin if now < candidate_bin else interval.stop + delay)
        start = self._get_segment_start(interval)
        is_current = isinstance(state, TrailingSilence) and state.matches_interval(interval)
        if is_current or self.scene.history.count_events(start, interval.stop) > MAX_CANDIDATE_EVENTS:
            return state
        if now >= candidate_bin:
            if candidate := self._build_segment(start, interval.stop):
                self._score_segment(candidate)
            return TrailingSilence(state.anchor, interval, candidate)
        if self._on_partial and interval.stop == now:
            partial = self._build_segment(start, now, is_partial=True)
            if partial and not partial.localization.reason:
                state.anchor = interval.onset, partial.localization.start_us // TIME_BIN_US
                self._on_partial(partial)
        return state

    def _end_utterance(self, interval: MotionInterval) -> None:
        if not self._is_overrun_tail(interval):
            start = self._get_segment_start(interval)
            if isinstance(self._state, TrailingSilence) and self._state.matches_interval(interval):
                segment = self._state.candidate
            else:
                segment = self._build_segment(start, interval.stop)
            joined = self._join_previous(interval)
            if segment and joined and 0 < self._score_segment(segment) < self._score_segment(joined):
                segment = None  # it passes for a word, but the joined word is more probable
            accepted = self._emit_segment(segment) or self._emit_segment(joined)
            is_speech = accepted and (not accepted.localization.reason or self._score_segment(accepted))
            self.scene.tracker.end_utterance(accepted.localization.roi if accepted and is_speech else None)
            self._previous = PreviousUtterance(interval, start, bool(accepted))
        self._state, self._search_start = Idle(), interval.stop

    def _join_previous(self, interval: MotionInterval) -> Segment | None:
        """One segment of a rejected utterance and `interval`, which may be the halves of a word with a long hold."""
        if not self._previous or self._previous.is_accepted:
            return None
        first, start, _ = self._previous
        is_adjacent = interval.onset - first.stop <= MAX_JOIN_GAPS * self._min_trailing_silence
        if not is_adjacent or interval.stop - first.start > self._window_length:
            return None
        segment = self._build_segment(start, interval.stop)
        return segment if segment and not segment.localization.reason else None

    def _slide_window(self, interval: MotionInterval) -> None:
        """Motion has filled the model's frames without an endpoint: emit its latest window once per hop."""
        if self.scene.now < self._next_window_bin:
            return
        self._next_window_bin = self.scene.now + self._hop_length
        start = interval.stop - self._window_length
        if self._emit_segment(self._build_segment(start, interval.stop)):
            self._state, self._search_start = Overrun(interval.stop), interval.stop
            self._previous = PreviousUtterance(interval, start, is_accepted=True)
        else:
            self._search_start = start

    def _end_stream(self) -> None:
        if self.now_us is None:
            return
        now = self.now_us // TIME_BIN_US + 1
        self._update_scene(now, is_final=True)
        if self._is_single_clip():  # localized exactly as by `tvta run`
            utterance = self.scene.get_utterance(now - self._capacity, now)
            if len(utterance.events) and (
                not isinstance(self._roi, Roi) or utterance.events.is_inside(self._roi).any()
            ):
                localization = localize_word(utterance.events, self._config, self._roi, utterance.stride)
                self._emit_segment(Segment(utterance, localization, now * TIME_BIN_US))
        else:
            while interval := self._find_interval():
                self._end_utterance(interval)
        self.advisor.report_advice()
        self.now_us = None

    def _is_single_clip(self) -> bool:
        """Whether the whole stream is short, unconsumed and has at most one utterance."""
        stream_length = self.scene.now - self.scene.first_bin
        if self._search_start > self.scene.first_bin or stream_length > MAX_CLIP_BINS:
            return False
        first = self._find_interval()
        return stream_length <= WARM_UP_BINS or not (first and self._find_interval(after=first))

    def _is_overrun_tail(self, interval: MotionInterval) -> bool:
        state = self._state
        if not isinstance(state, Overrun) or interval.start > state.truncation_bin + self._min_trailing_silence:
            return False
        return not self._hop_length or interval.utterance_length < self._window_length // 2

    def _get_segment_start(self, interval: MotionInterval) -> int:
        # Weak motion before the first strong burst may belong to the word, but only for a limited time.
        start = max(self._search_start, interval.onset - PRE_ROLL_BINS, interval.start - 2 * PRE_ROLL_BINS)
        # The front end cannot estimate uneven noise from a short utterance, and would include it in the word.
        if self.scene.motion and self.scene.motion.excess_noise > EDGE_FRACTION * interval.peak:
            start = max(start, interval.onset - SMOOTHING_BINS)
        anchor = self._state.anchor if isinstance(self._state, Speech) else None
        return max(start, anchor[1]) if anchor and abs(anchor[0] - interval.onset) <= TOLERANCE_BINS else start

    def _build_segment(self, start: int, stop: int, is_partial: bool = False) -> Segment | None:
        utterance = self.scene.get_utterance(start, stop)
        localization = self.scene.localize_utterance(utterance, is_partial)
        return Segment(utterance, localization, stop * TIME_BIN_US) if localization else None

    def _emit_segment(self, segment: Segment | None) -> Segment | None:
        """Returns `segment` if `on_segment` accepts it."""
        if not segment:
            return None
        if self._on_segment(segment):
            self.advisor.net_accept_count += 1
            return segment
        if segment.localization.reason == NO_MOUTH:
            self.warn("skipped motion in which no mouth was found")
        self.advisor.net_accept_count -= 1
        self.advisor.check_orientation(self.scene.now)
        return None
