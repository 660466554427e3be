"""Mouth tracking and head motion on a sensor larger than the model's."""

import numpy as np
import pytest

from benchmarks.clips import merge_events
from edge.stream.head_motion import is_head_moving
from edge.stream.segmenter import Segmenter
from edge.stream.tracker import MouthTracker
from tests.edge.streams import (
    CONFIG,
    DAVIS,
    END,
    VGA,
    WORDS,
    SegmentCollector,
    assert_spans,
    make_blob,
    make_face_stream,
    make_head_outline,
    make_lips,
    make_noise,
)
from tests.support import make_event_array
from tvta.events import Roi, as_events
from tvta.frontend.mouth import Mouth


def assert_positions(words, positions):
    for word, (x, y, width) in zip(words, positions, strict=True):
        left, top, side, _ = word.roi
        assert np.hypot(left + side / 2 - x, top + side / 2 - y) < 0.2 * width and abs(side / 2 / width - 1) < 0.25


def test_tracker_follows_moving_and_replaced_speaker():
    positions = [(170, 190, 40), (176, 186, 40), (184, 180, 40), (150, 200, 40), (70, 80, 60), (70, 84, 60)]
    positions += [(270, 120, 30), (170, 190, 40)]
    words = (make_lips(ms, (x, y), width, 8) for ms, (x, y, width) in zip(WORDS, positions, strict=True))
    result = SegmentCollector(
        merge_events(make_noise((0, END), 0.2, DAVIS), *words, make_event_array(3_000_000, 4000, 4000, 1))
    )
    assert_spans(result.words)
    assert_positions(result.words, positions)
    assert result.warnings == {"skipped events outside the sensor": 1}


def test_tracker_ignores_hands_blinks_and_background_motion():
    parts = [make_noise((0, END), 0.1, DAVIS), *(make_lips(ms, (170, 190), 40, 6) for ms in WORDS)]
    parts += [make_blob((start, start + 90), 900, (25, 60), (30, 70)) for start in range(0, END, 150)]
    for start, end in WORDS[1:]:
        parts += [make_blob((start - 200, start - 50), 2000, (170 + side * 25, 128), (20, 10)) for side in (-1, 1)]
        parts.append(make_blob((start + 100, end + 400), 15_000, (290, 170), (60, 110)))
    words = []

    def handle_segment(segment):  # stands in for the model, which rejects a hand that resembles a mouth
        is_word = not segment.localization.reason and segment.localization.roi.x < 200
        words.extend([segment.localization] * is_word)
        return is_word

    Segmenter(CONFIG, None, handle_segment).feed_packet(merge_events(*parts))
    assert_spans(words)
    assert_positions(words, [(170, 190, 40)] * len(WORDS))


def test_short_stream_from_large_sensor_has_no_outliers():
    assert not any("outside" in message for message in SegmentCollector(as_events(make_noise((0, 9), 5, VGA))).warnings)


def test_head_motion_rejects_word():
    assert_spans(SegmentCollector(make_face_stream()).words, WORDS[:3:2])


@pytest.mark.parametrize(("head_ms", "is_moving"), [((0, 400), True), ((300, 400), False)])
def test_head_motion_counts_only_during_lip_motion(head_ms, is_moving):
    # The lips have a tenth of all the events either way, but in the second case they mostly move alone.
    outline = make_head_outline(head_ms, 9000)
    events = merge_events(make_noise((0, 400), 0.5, DAVIS), make_blob((0, 400), 2000, (170, 190), (40, 12)), outline)
    assert is_head_moving(as_events(events), Roi(130, 150, 80, 80)) == is_moving


def test_hand_of_different_size_is_rejected():
    hand = make_blob((2800, 3300), 9000, (200, 150), (60, 110))
    parts = [make_noise((0, 5000), 0.1, DAVIS), *(make_lips(ms, (170, 190), 30, 6) for ms in WORDS[:3:2])]
    assert_spans(SegmentCollector(merge_events(*parts, hand)).words, WORDS[:3:2])


def test_speaker_matches_while_view_is_on_hand(monkeypatch):
    mouth, hand = Mouth(170, 190, 40, 20, True), Mouth(150, 180, 140, 40, True)
    detections, tracker = iter([mouth, hand]), MouthTracker()
    monkeypatch.setattr("edge.stream.tracker._detect_mouth", lambda _: next(detections))
    tracker.update_view(None)
    tracker.end_utterance(mouth.region)
    tracker.update_view(None)
    assert tracker.view == hand.region
    assert tracker.matches_speaker(Roi(140, 145, 76, 76))
    assert not tracker.matches_speaker(hand.region) and not tracker.matches_speaker(Roi(30, 150, 80, 80))


@pytest.mark.parametrize("end_ms", [3500, 8000])
def test_missing_mouth_warns_once(end_ms, capsys):
    assert not SegmentCollector(
        merge_events(make_noise((0, end_ms), 0.1, DAVIS), make_blob((2000, 3000), 9000, (90, 120), (6, 200)))
    ).words
    assert capsys.readouterr().err.count("no mouth found yet") == 1
