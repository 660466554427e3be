import json
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from edge.picture import show
from tests.support import make_event_array
from tests.tvta.scenes import make_lips, make_noise
from tvta.data.synthetic.faces import synthesize_utterance
from tvta.errors import TvtaError
from tvta.events import Events, ReadOptions, as_events
from tvta.visualization.drawing import DETECTED_COLOR


def show_events(events, directory, roi=None, **options):
    np.save(directory / "word.npy", events)
    summary = show(directory / "word.npy", directory / "word.png", roi, **options)
    return summary, np.array(Image.open(directory / "word.png")).astype(int)


def find_green_pixels(picture):
    return (picture == DETECTED_COLOR).all(2)


def test_events_are_counted_and_drawn_at_their_pixels(tmp_path):
    summary, picture = show_events(make_event_array([5, 905], [239, 60], [119, 30], [1, 0]), tmp_path)
    assert list(asdict(summary).values())[:6] == [2, 1, 5, 900, 240, 120]
    (red, _, blue), (off_red, _, off_blue) = (picture[48 + 2 * y, 48 + 2 * x] for x, y in ((239, 119), (60, 30)))
    assert (red > blue + 100) and (off_blue > off_red + 100)


def test_only_own_picture_is_replaced(tmp_path):
    for _ in range(2):
        show_events(synthesize_utterance("yes").events, tmp_path)
    Image.open(tmp_path / "word.png").save(tmp_path / "mine.png")
    with pytest.raises(TvtaError, match="not written by this command"):
        show(tmp_path / "word.npy", tmp_path / "mine.png")


def test_mouth_and_word_are_drawn(tmp_path):
    utterance = synthesize_utterance("backward", 3)
    summary, picture = show_events(utterance.events, tmp_path)
    assert summary.reason is None and summary.roi == pytest.approx(utterance.roi, abs=8)
    assert (summary.start_us, summary.end_us) == pytest.approx((utterance.start_us, utterance.end_us), abs=270_000)
    assert json.loads(json.dumps(asdict(summary)))["roi"] == list(summary.roi)

    rows, columns = np.nonzero(find_green_pixels(picture[:, :540]))
    corner = np.array([columns.min() - 48, rows.min() - 48]) * 346 / 480
    assert corner == pytest.approx(summary.roi[:2], abs=1)
    columns = np.flatnonzero(find_green_pixels(picture[:, 576:]).any(0))
    assert columns[[0, -1]] / 476 * 2e6 == pytest.approx([summary.start_us, summary.end_us], abs=30_000)


def test_noise_has_no_mouth(tmp_path):
    rng = np.random.default_rng(0)
    t, x, y, p = (rng.integers(0, top, 9000) for top in (2_000_000, 346, 260, 2))
    summary, picture = show_events(make_event_array(np.sort(t), x, y, p), tmp_path)
    assert (summary.roi, summary.start_us, summary.format_lines()[-1]) == (None, None, "No word: no mouth found")
    assert not find_green_pixels(picture).any()


def test_empty_roi_is_drawn(tmp_path):
    summary, picture = show_events(synthesize_utterance("yes").events, tmp_path, (400, 10, 50, 50))
    assert (summary.roi, summary.reason) == ((400, 10, 50, 50), "no events inside the region")
    assert find_green_pixels(picture).any()


def test_word_is_found_in_long_recording(tmp_path):
    utterance, offset_us = synthesize_utterance("open", 1), 1_700_000_000_000_000
    events = np.concatenate([synthesize_utterance(None, 1).events, utterance.events])
    events["t"] += offset_us
    events["t"][-len(utterance.events) :] += 3_600_000_000
    summary, _ = show_events(events, tmp_path)
    assert summary.events == len(events) and summary.roi == pytest.approx(utterance.roi, abs=8)
    assert summary.start_us - offset_us - 3_600_000_000 == pytest.approx(utterance.start_us, abs=270_000)


def test_late_word_in_model_sized_clip_is_drawn(tmp_path):
    clip = Events.concatenate([make_lips((1300, 1800)), make_noise(0.1, (0, 1990))])
    summary, _ = show_events(clip[clip.t_us.argsort()].to_array(), tmp_path)
    assert (summary.start_us, summary.end_us) == pytest.approx((1_300_000, 1_800_000), abs=40_000)


def test_suggested_rotation_restores_upright_result(tmp_path):
    upright = synthesize_utterance("backward", 3).events
    inverted = as_events(upright, ReadOptions(rotate=180)).to_array()
    assert "add --rotate 180" in show_events(inverted, tmp_path)[0].format_lines()[-1]
    expected = show_events(upright, tmp_path)[0]
    assert show_events(inverted, tmp_path, rotate=180)[0] == expected and expected.suggestion is None
