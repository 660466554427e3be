"""Extracting the labelled clips of one recording with the front end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tvta.data.dataset import NEGATIVE_DIRECTORY
from tvta.data.importing.intervals import Interval, read_intervals
from tvta.data.importing.labels import Label
from tvta.data.importing.sources import SourceRecording
from tvta.data.importing.timeline import RecordingTimeline, scan_timeline
from tvta.errors import TvtaError
from tvta.events import NO_EVENTS, Events, ReadOptions
from tvta.frontend.localization import NO_MOTION, NO_MOUTH, Localization, RoiOption, localize_word
from tvta.frontend.utterance import MAX_UTTERANCE_US, Utterance, read_utterance
from tvta.settings.voxels import VoxelConfig

# Without normalization, so that any preset can train on the clips, and with enough frames for any word.
CONFIG = VoxelConfig(frames=500)
MIN_LABEL_US, MAX_LABEL_US = 5_000, CONFIG.frames * CONFIG.bin_us
MARGIN_US = 80_000  # on each side of a labelled word
POINT_RADIUS_US = 1_200_000  # of the search for the word around a point label
MAX_GROUP_US, MAX_PAUSE_US = 2_500_000, 700_000  # the limits of a group of words that share one mouth detection
CONTEXT_US, MIN_PADDING_US = 3_000_000, 500_000  # of that detection's events: in total, and on each side of the group


@dataclass(frozen=True)
class ExtractedClip:
    """The result for one label: `clip`, or the `reason` why there is none."""

    label: Label
    reason: str | None = None
    context: Events = NO_EVENTS  # the input of mouth detection
    localization: Localization | None = None
    clip: Events = NO_EVENTS  # in the model's pixels, on the recording's clock


@dataclass(frozen=True)
class _Word:
    label: Label
    interval: Interval  # on the recording's clock: the clip or, for a point label, the search range
    is_point: bool


class ClipExtractor:
    """Raises `TvtaError` if the recording cannot be read."""

    def __init__(self, recording: SourceRecording, roi: RoiOption, options: ReadOptions) -> None:
        self._path, self._options = recording.path, options
        self._labels = [replace(label, roi=label.roi or roi) for label in recording.labels]
        intervals = [word.interval for word in _locate_words(self._labels, 0)]
        self.timeline = scan_timeline(self._path, options, intervals) if intervals else None

    @cached_property
    def _whole_recording(self) -> Utterance:
        return read_utterance(self._path, self._options, salvage=True)

    def extract_clips(self) -> Iterator[ExtractedClip]:
        """Yield one result per label."""
        yield from (_extract_whole(self._whole_recording, label) for label in self._labels if not label.times_us)
        if not (timeline := self.timeline):
            return
        groups: list[list[_Word]] = []
        for word in _locate_words(self._labels, timeline.origin_us):
            if error := _find_time_error(word, timeline):
                yield ExtractedClip(word.label, error)
            elif groups and _is_continuation(groups[-1], word):
                groups[-1].append(word)
            else:
                groups.append([word])
        groups.sort(key=_get_context)
        duration_us = timeline.last_us - timeline.first_us
        # `show` and `run` detect the mouth in the whole recording, so a short one gets the same result here.
        if duration_us <= CONTEXT_US + 2 * MIN_PADDING_US:
            contexts = iter([self._whole_recording] * len(groups))
        else:
            contexts = read_intervals(self._path, self._options, timeline.chunk_starts_us, [*map(_get_context, groups)])
        for group, context in zip(groups, contexts, strict=False):
            yield from self._extract_group(group, context, can_widen=duration_us <= MAX_UTTERANCE_US)

    def _extract_group(self, group: list[_Word], context: Utterance, can_widen: bool) -> Iterator[ExtractedClip]:
        """With `can_widen`, the whole recording is searched if no mouth is detected in `context`."""
        try:
            mouth = localize_word(context.events, CONFIG, group[0].label.roi, context.stride)
            if mouth.reason == NO_MOUTH and can_widen:
                whole = localize_word(self._whole_recording.events, CONFIG, "auto", self._whole_recording.stride)
                if whole.reason != NO_MOUTH:
                    mouth = localize_word(context.events, CONFIG, whole.roi, context.stride)
        except TvtaError as error:
            yield from (ExtractedClip(word.label, str(error), context.events) for word in group)
            return
        in_roi = context.events[context.events.is_inside(mouth.roi)]
        for word in group:
            start_us, end_us = word.interval
            padding_us = 0 if word.is_point else 2 * MARGIN_US  # unpadded, a word as short as "at" resembles a flash
            events = in_roi[(in_roi.t_us >= start_us - padding_us) & (in_roi.t_us < end_us + padding_us)]
            localization = replace(mouth, start_us=start_us, end_us=end_us)
            if mouth.reason != NO_MOUTH and len(events):
                detected = localize_word(events, CONFIG, mouth.roi, context.stride)
                localization = replace(localization, reason=detected.reason)
                if word.is_point and not detected.reason:
                    localization = replace(localization, start_us=detected.start_us, end_us=detected.end_us)
            yield _crop_clip(word.label, context.events, localization, events)


def _locate_words(labels: list[Label], origin_us: int) -> Iterator[_Word]:
    """The labels that have times, sorted. A point label's search range ends halfway to each neighbour."""
    timed = sorted(((label.times_us, label) for label in labels if label.times_us), key=lambda pair: pair[0])
    for index, ((start_us, end_us), label) in enumerate(timed):
        is_point = start_us == end_us
        before_us = after_us = POINT_RADIUS_US if is_point else MARGIN_US
        if is_point and index > 0:
            before_us = min(before_us, max(MARGIN_US, (start_us - timed[index - 1][0][1]) // 2))
        if is_point and index + 1 < len(timed):
            after_us = min(after_us, max(MARGIN_US, (timed[index + 1][0][0] - end_us) // 2))
        yield _Word(label, (origin_us + start_us - before_us, origin_us + end_us + after_us), is_point)


def _find_time_error(word: _Word, timeline: RecordingTimeline) -> str | None:
    assert word.label.times_us
    start_us, end_us = word.label.times_us
    first_us, last_us = timeline.first_us - timeline.origin_us, timeline.last_us - timeline.origin_us
    if not first_us <= (start_us + end_us) // 2 <= last_us:
        extent = f"the events run from {first_us / 1e6:.3f} to {last_us / 1e6:.3f} s"
        return f"the label is outside the recording (it is at {start_us / 1e6:.3f} s, and {extent})"
    if not word.is_point and not MIN_LABEL_US <= end_us - start_us <= MAX_LABEL_US:
        limits = f"{MIN_LABEL_US // 1000} ms to {MAX_LABEL_US // 10**6} s"
        return f"a label must last from {limits} (this lasts {(end_us - start_us) / 1e6:g} s); check its unit"
    return None


def _is_continuation(group: list[_Word], word: _Word) -> bool:
    first, (start_us, end_us) = group[0], word.interval
    is_near = end_us - first.interval[0] <= MAX_GROUP_US and start_us - group[-1].interval[1] <= MAX_PAUSE_US
    return is_near and (word.label.roi, word.label.speaker) == (first.label.roi, first.label.speaker)


def _get_context(group: list[_Word]) -> Interval:
    start_us, end_us = min(word.interval[0] for word in group), max(word.interval[1] for word in group)
    padding_us = max(MIN_PADDING_US, (CONTEXT_US - (end_us - start_us)) // 2)
    return start_us - padding_us, end_us + padding_us


def _extract_whole(utterance: Utterance, label: Label) -> ExtractedClip:
    events = utterance.events
    try:
        localization = localize_word(events, CONFIG, label.roi, utterance.stride)
    except TvtaError as error:
        return ExtractedClip(label, str(error), events)
    if label.word == NEGATIVE_DIRECTORY and localization.reason:  # no endpoints, so use the recording's start
        start_us = int(events.t_us.min())
        end_us = min(int(events.t_us.max()) + 1, start_us + CONTEXT_US)
        localization = replace(localization, start_us=start_us, end_us=end_us)
    return _crop_clip(label, events, localization, events)


def _crop_clip(label: Label, context: Events, localization: Localization, events: Events) -> ExtractedClip:
    """`events` is a subset of `context` that contains the whole clip."""
    if localization.reason and label.word != NEGATIVE_DIRECTORY:
        advice = "; if it is in view, pass its region with --roi" if localization.reason == NO_MOUTH else ""
        return ExtractedClip(label, localization.reason + advice, context, localization)
    clip = localization.apply(events, CONFIG)
    return ExtractedClip(label, None if len(clip) else NO_MOTION, context, localization, clip)
