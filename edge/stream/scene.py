"""The recent state of a stream: its events, the mouth's position and the motion there. Times are bin indices."""

from dataclasses import replace

import numpy as np

from edge.stream.head_motion import HEAD_MOVED, is_head_moving
from edge.stream.history import History
from edge.stream.motion import MotionEstimator
from edge.stream.tracker import SAME_MOUTH, SAME_VIEW, MouthTracker, is_near
from tvta.events import MAX_SIDE_PX, Events, Roi
from tvta.frontend import mouth
from tvta.frontend.endpoints import TIME_BIN_US
from tvta.frontend.localization import NO_MOUTH, Localization, RoiOption, localize_word
from tvta.frontend.utterance import MAX_EVENTS, Utterance
from tvta.settings.voxels import VoxelConfig
from tvta.util.log import WarningAggregator

DETECTION_PERIOD_BINS, DETECTION_WINDOW_BINS = 25, 75
SENSOR_SAMPLE_EVENTS = 1 << 14
OUTLIER_FRACTION, OUTLIER_PIXELS, OUTLIER_BINS = 0.01, 30, 5  # out-of-range events below any of these are outliers
MAX_UNCROPPED_EVENTS = 1 << 15  # per step
EMPTY_VIEW_TIMEOUT_BINS = 500
HIGH_NOISE_HZ = 4.0


class Scene:
    def __init__(self, config: VoxelConfig, roi: RoiOption, capacity_bins: int, warn: WarningAggregator) -> None:
        self._config, self._roi, self._capacity_bins, self._warn = config, roi, capacity_bins, warn
        self.requires_mouth = True  # if False, the view is the whole sensor until a mouth is detected
        self.tracker = MouthTracker()
        self._model_sensor = self._sensor = Roi(0, 0, config.sensor_px, config.sensor_px)
        self.reset_clock(0)

    def reset_clock(self, now: int) -> None:
        """Discard all events. The tracker keeps the speaker's position."""
        self.first_bin = self.now = self._detection_bin = self._last_active_bin = self._outliers_counted_until = now
        self.history = History(self._capacity_bins)
        self.motion: MotionEstimator | None = None  # None while there is no view

    @property
    def view(self) -> Roi | None:
        """The ROI in which motion is measured."""
        if isinstance(self._roi, Roi):
            return self._roi
        if self._is_tracking and (self.tracker.view or self.requires_mouth):
            return self.tracker.view
        return self._sensor

    @property
    def _is_tracking(self) -> bool:
        return self._roi == "auto" or (self._roi is None and self._sensor != self._model_sensor)

    def add_events(self, events: Events, now: int, search_start: int, is_final: bool) -> None:
        """Add the sorted `events` that precede `now`. Mouth detection uses only events from `search_start`."""
        self.now = now
        if isinstance(self._roi, Roi) and len(events) > MAX_UNCROPPED_EVENTS:  # else the ROI would be subsampled too
            events = events[events.is_inside(self._roi)]
        self.history.add_events(events, now)
        if not isinstance(self._roi, Roi) and (is_final or now - self._detection_bin >= DETECTION_PERIOD_BINS):
            self._update_view(search_start, is_final)
        if self._update_motion(events):
            self._last_active_bin = now
        was_always_empty = self._last_active_bin == self.first_bin or not self.view
        self._update_warnings(now - self._last_active_bin >= EMPTY_VIEW_TIMEOUT_BINS or (is_final and was_always_empty))

    def get_utterance(self, start: int, stop: int, max_events: int = MAX_EVENTS) -> Utterance:
        """The events in a range of bins, without those outside the sensor."""
        utterance = self.history.get_utterance(start, stop, max_events)
        if isinstance(self._roi, Roi) or (is_valid := utterance.events.is_inside(self._sensor)).all():
            return utterance
        return Utterance(utterance.events[is_valid], utterance.stride, utterance.stride * int(is_valid.sum()))

    def sample_history(self) -> Events:
        return self.get_utterance(self.now - self._capacity_bins, self.now, 2 * mouth.MAX_EVENTS).events

    def localize_utterance(self, utterance: Utterance, is_partial: bool = False) -> Localization | None:
        """Returns None if no event is inside the view. `is_partial` skips mouth detection."""
        view, events = self.view, utterance.events
        if not view or not events.is_inside(view).any():
            return None
        if is_partial or not (self._is_tracking and self.tracker.view):
            return localize_word(events, self._config, view, utterance.stride)
        result = self._localize_tracked_mouth(events, utterance.stride, view)
        word = events[(events.t_us >= result.start_us) & (events.t_us < result.end_us)]
        return replace(result, reason=HEAD_MOVED) if not result.reason and is_head_moving(word, result.roi) else result

    def _localize_tracked_mouth(self, events: Events, stride: int, view: Roi) -> Localization:
        """The localization of `tvta run`, unless that detects something other than the tracked mouth."""
        detected = localize_word(events, self._config, "auto", stride)
        is_tracked = detected.reason != NO_MOUTH and is_near(detected.roi, view, SAME_MOUTH)
        # Without `normalize`, using the view keeps the incrementally encoded frames valid.
        if is_tracked and (self._config.normalize or not is_near(detected.roi, view, SAME_VIEW)):
            return detected
        in_view = localize_word(events, self._config, view, stride)
        if is_tracked or self.tracker.is_mouth_in_view(events):
            return in_view
        if detected.reason != NO_MOUTH and self.tracker.matches_speaker(detected.roi):
            return detected
        return replace(in_view, reason=in_view.reason or NO_MOUTH)

    def _update_view(self, search_start: int, is_final: bool) -> None:
        now = self._detection_bin = self.now
        sample = self.history.get_utterance(now - self._capacity_bins, now, SENSOR_SAMPLE_EVENTS).events
        if len(sample):
            self._sensor = _estimate_sensor_bounds(sample, self._config.sensor_px)
        if is_final or now - self.first_bin >= DETECTION_WINDOW_BINS:  # the sensor bounds are reliable by then
            new_chunks = [chunk for chunk in self.history.chunks if chunk.last_bin >= self._outliers_counted_until]
            self._outliers_counted_until = now
            if outlier_count := sum(
                int(np.count_nonzero(~chunk.events.is_inside(self._sensor))) for chunk in new_chunks
            ):
                self._warn("skipped events outside the sensor", count=outlier_count)
        if self._is_tracking:
            start = max(search_start, now - DETECTION_WINDOW_BINS)
            self.tracker.update_view(self.get_utterance(start, now, mouth.MAX_EVENTS).events)

    def _update_motion(self, events: Events) -> int:
        """Returns the number of events added inside the view. A new view is recounted from the history."""
        if not (view := self.view):
            self.motion = None
            return 0
        if self.motion and self.motion.view == view:
            self.motion.advance_to(self.now)
            return self.motion.add_events(events)
        self.motion = MotionEstimator(view, self._capacity_bins, self.first_bin)
        self.motion.advance_to(self.now)
        return sum(self.motion.add_events(chunk.events, chunk.stride) for chunk in self.history.chunks)

    def _update_warnings(self, is_view_empty: bool) -> None:
        if isinstance(self._roi, Roi):
            region = ",".join(map(str, self._roi))
            self._warn.update_condition(f"no events inside the region {region}; `tvta show` draws it", is_view_empty)
        lacks_mouth = is_view_empty and self._is_tracking and not self.tracker.view
        self._warn.update_condition("no mouth found yet; speak facing the camera, or pass --roi", lacks_mouth)
        noise_hz = self.motion.noise_hz if self.motion else 0
        if not HIGH_NOISE_HZ / 2 < noise_hz < HIGH_NOISE_HZ:  # hysteresis
            message = "the noise may hide words; add steady light, or raise the camera's thresholds"
            self._warn.update_condition(message, noise_hz >= HIGH_NOISE_HZ, f"{noise_hz:.0f} Hz per pixel")


def _estimate_sensor_bounds(sample: Events, side_px: int) -> Roi:
    """The model's sensor if only outliers lie outside it, else loose bounds of the larger sensor."""
    outside = sample[np.maximum(sample.x, sample.y) >= side_px]
    if (
        len(outside) <= OUTLIER_FRACTION * len(sample)
        or len(np.unique(outside.y[:1000] * MAX_SIDE_PX + outside.x[:1000])) < OUTLIER_PIXELS
        or np.ptp(outside.t_us) < min(OUTLIER_BINS * TIME_BIN_US, np.ptp(sample.t_us) / 2)
    ):
        return Roi(0, 0, side_px, side_px)
    rank = int((1 - OUTLIER_FRACTION) * len(sample))
    width, height = (2 * max(side_px, int(np.partition(axis, rank)[rank])) for axis in (sample.x, sample.y))
    return Roi(0, 0, width, height)
