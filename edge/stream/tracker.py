"""Tracks the speaker's mouth on a sensor larger than the model's."""

import math
from dataclasses import replace

from tvta.events import Events, Roi
from tvta.frontend.hot_pixels import find_hot_pixels
from tvta.frontend.mouth import MIN_EVENTS, MIN_SCORE, REGION_WIDTHS, Mouth, detect_mouth
from tvta.frontend.selection import exclude_pixels

# Tolerances of `is_near`. A mouth within MAX_JUMP may have moved before the tracker could detect it.
SAME_VIEW, SAME_MOUTH, MAX_JUMP = 0.12, 0.4, 1.0
SPEAKER_BONUS = 3.0  # added to the score of a detection at the last word's position
SCORE_DECAY = 1.5  # subtracted from the best score at each update
# For SPEAKER_UPDATES after a word, a detection of a different size is probably a hand and needs a higher score.
SAME_SIZE, SIZE_PENALTY, MAX_PENALTY, SPEAKER_UPDATES = 0.15, 20.0, 7.0, 40
MIN_SCORE_IN_VIEW = 8.0


def is_near(roi: Roi, other: Roi, tolerance: float) -> bool:
    """Whether both the distance in mouth widths and the absolute log ratio of sizes are within `tolerance`."""
    dx = roi.x - other.x + (roi.width - other.width) / 2
    dy = roi.y - other.y + (roi.height - other.height) / 2
    distance = math.hypot(dx, dy) * REGION_WIDTHS / other.width
    return max(distance, abs(math.log(roi.width / other.width))) <= tolerance


class MouthTracker:
    """Tracks the recent detection with the highest score, and reverts to the last word's position when it decays.

    A hand or a blink can therefore move the view only temporarily.
    """

    def __init__(self) -> None:
        self.view: Roi | None = None  # the mouth's ROI, with a hysteresis of SAME_VIEW
        self._mouth: Mouth | None = None
        self._speaker: Mouth | None = None  # at the last word
        self._best_score = 0.0
        self._updates_since_word = 0

    def update_view(self, recent_events: Events) -> None:
        self._best_score -= SCORE_DECAY
        self._updates_since_word += 1
        detection = _detect_mouth(recent_events)
        if not (detection and detection.is_detected and self._is_plausible(detection)):
            if self._best_score < MIN_SCORE / 2:
                self._set_mouth(self._speaker or self._mouth)
            return
        is_speaker = self._speaker and is_near(detection.region, self._speaker.region, SAME_MOUTH)
        score = detection.score + (SPEAKER_BONUS if is_speaker else 0)
        if (previous := self._mouth) and is_near(detection.region, previous.region, SAME_MOUTH):
            x, y = (previous.x + detection.x) / 2, (previous.y + detection.y) / 2
            self._set_mouth(replace(detection, x=x, y=y, width=(previous.width + detection.width) / 2))
        elif score > self._best_score:
            self._set_mouth(detection)
        self._best_score = max(self._best_score, score)

    def matches_speaker(self, roi: Roi) -> bool:
        """Whether `roi` has the speaker's size and is near the view or the last word's position."""
        assert self.view
        if not self._speaker:
            return is_near(roi, self.view, MAX_JUMP)
        is_same_size = abs(math.log(roi.width / self._speaker.region.width)) <= SAME_MOUTH
        return is_same_size and (is_near(roi, self.view, MAX_JUMP) or is_near(roi, self._speaker.region, MAX_JUMP))

    def end_utterance(self, word_roi: Roi | None) -> None:
        """`word_roi` is the ROI of an accepted utterance, or None for a rejected one."""
        self._best_score = 0.0
        if word_roi and self._mouth:
            x, y, side, _ = word_roi
            word_mouth = replace(self._mouth, x=x + side / 2, y=y + side / 2, width=side / REGION_WIDTHS)
            self._speaker = self._mouth if is_near(word_roi, self._mouth.region, SAME_MOUTH) else word_mouth
            self._updates_since_word = 0
        self._set_mouth(self._speaker or self._mouth)

    def is_mouth_in_view(self, events: Events) -> bool:
        """Whether `events` show a mouth at the view's position, regardless of motion elsewhere."""
        assert self.view and self._mouth
        x, y, width, height = self.view
        nearby = events[events.is_inside(Roi(x - width // 2, y - height // 2, 2 * width, 2 * height))]
        mouth = _detect_mouth(nearby, (0.75 * self._mouth.width, 1.35 * self._mouth.width))
        return bool(mouth and mouth.score >= MIN_SCORE_IN_VIEW and is_near(mouth.region, self.view, SAME_MOUTH))

    def _is_plausible(self, detection: Mouth) -> bool:
        if not self._speaker or self._updates_since_word > SPEAKER_UPDATES:
            return True
        size_change = max(0, abs(math.log(detection.width / self._speaker.width)) - SAME_SIZE)
        return detection.score >= MIN_SCORE + min(SIZE_PENALTY * size_change, MAX_PENALTY)

    def _set_mouth(self, mouth: Mouth | None) -> None:
        self._mouth = mouth
        if mouth and not (self.view and is_near(mouth.region, self.view, SAME_VIEW)):
            self.view = mouth.region


def _detect_mouth(events: Events, width_range_px: tuple[float, float] | None = None) -> Mouth | None:
    if len(events) >= MIN_EVENTS:
        events = exclude_pixels(events, find_hot_pixels(events))
    return detect_mouth(events, width_range_px) if len(events) >= MIN_EVENTS else None
