"""Word recognition on streams, with a model."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.clips import build_spoken_stream, merge_events, split_into_packets
from edge import Listener, Recognizer, listen
from edge.stream.encoding import MIN_BATCH_FRAMES, FrameCache
from tests.edge.streams import (
    DAVIS,
    WORDS,
    assert_spans,
    collect_results,
    make_face_stream,
    make_lips,
    make_noise,
    make_speech,
    select_between,
)
from tests.support import make_event_array
from tvta import import_data
from tvta.data.dataset import list_clips
from tvta.errors import TvtaError

FORMATS = Path(__file__).parents[1] / "formats"
WHOLE_SENSOR = (0, 0, 128, 128)


@pytest.fixture(scope="module")
def recognizer(int8_bundle):
    recognizer = Recognizer(int8_bundle, "cpu")
    assert recognizer.threshold > 0
    return recognizer


@pytest.fixture(scope="module")
def accept_all(int8_bundle):
    """For streams of blobs, which are not words."""
    return Recognizer(int8_bundle, "cpu", threshold=0)


@pytest.fixture(scope="module", params=["v1/int8", "v2/spiking"])
def stored(request):
    """Models without `normalize`, whose frames are encoded incrementally."""
    return Recognizer(FORMATS / request.param, "cpu")


@pytest.fixture(scope="module")
def clips(data, recognizer):
    """One clip each of eight words, which `run` classifies correctly with a margin over the default threshold."""
    predictions = [(clip, recognizer.predict_file(clip.path)) for clip in list_clips(data, "test")]
    ranked = sorted(predictions, key=lambda pair: pair[1].probability)
    clips = list({clip.word: clip for clip, prediction in ranked if prediction.word == clip.word}.values())
    assert len(clips) >= 8
    return clips[:8]


def assert_words_equal_run(recognizer, packets, directory, count, roi=WHOLE_SENSOR):
    """Each prediction equals that of `run` on the saved utterance."""
    words = collect_results(Listener(recognizer, save=directory), *packets)
    expected_words = sorted(
        (recognizer.predict_file(path, roi) for path in directory.glob("*/*")), key=lambda word: word.start_us
    )
    assert len(words) == count
    for word, expected in zip(words, expected_words, strict=True):
        assert word.as_json() == expected.as_json()
        np.testing.assert_array_equal(word.logits, expected.logits)


@pytest.mark.parametrize(("noise_hz", "hot_pixels"), [(0, 0), (0.05, 12), (0.5, 0)])
def test_default_threshold_accepts_words_in_noise(recognizer, clips, noise_hz, hot_pixels):
    stream, _ = build_spoken_stream(clips, noise_hz, hot_pixels)
    words = [word.word for word in collect_results(Listener(recognizer), stream)]
    assert words == [clip.word for clip in clips]


def test_predictions_equal_run(recognizer, clips, tmp_path):
    assert_words_equal_run(recognizer, np.array_split(build_spoken_stream(clips, 0.1, 2)[0], 333), tmp_path, len(clips))


def test_predictions_equal_run_on_large_sensor(accept_all, tmp_path):
    words = [make_lips(ms, (120 + 30 * index, 190), 40) for index, ms in enumerate(WORDS[:3])]
    assert_words_equal_run(
        accept_all, [merge_events(make_noise((0, 5000), 0.05, DAVIS), *words)], tmp_path, 3, roi=None
    )


def override_probability(probability, recognizer, monkeypatch):
    """Make `recognizer` report `probability` for its best word."""
    postprocess = recognizer.postprocess
    monkeypatch.setattr(
        recognizer, "postprocess", lambda *arguments: replace(postprocess(*arguments), probability=probability)
    )
    return recognizer


@pytest.mark.parametrize(("probability", "expected"), [(0.91, WORDS[:3]), (0.89, WORDS[:3:2])])
def test_word_with_head_motion_needs_high_probability(accept_all, probability, expected, monkeypatch):
    assert_spans(
        collect_results(Listener(override_probability(probability, accept_all, monkeypatch)), make_face_stream()),
        expected,
    )


def test_model_without_negatives_cannot_override_head_motion(stored, monkeypatch):
    assert_spans(
        collect_results(Listener(override_probability(1.0, stored, monkeypatch)), make_face_stream()), WORDS[:3:2]
    )


def test_incremental_encoding_equals_run_after_late_packets(stored, tmp_path):
    packets = split_into_packets(
        merge_events(make_noise((0, 6000), 0.1), make_lips((1500, 2600)), make_lips((3500, 4400), per_ms=30)), 10_000
    )
    packets.insert(245, packets.pop(170))
    assert_words_equal_run(stored, packets, tmp_path, 2)


@pytest.mark.parametrize("packets", [1, 40])
def test_single_clip_stream_equals_run(recognizer, stored, clips, packets):
    for model in (recognizer, stored):
        for clip in clips:
            (word,) = collect_results(Listener(model), *np.array_split(np.load(clip.path), packets))
            assert word.as_json() == model.predict_file(clip.path).as_json()
    assert [word.word for word in listen(Listener(stored), clip.path)] == [word.word]


def test_frame_cache_invalidates_only_changed_frames(stored, monkeypatch):
    backend, cache = stored.backend, FrameCache(stored.backend)
    voxels = np.random.default_rng(0).poisson(0.3, backend.voxel_config.shape).astype(np.uint8)
    changed = voxels.copy()
    changed[4] += 1
    expected = backend.infer(changed)[0]
    batches, encode = [], backend.encode_with_state
    monkeypatch.setattr(backend, "encode_with_state", lambda state, x: batches.append(len(x) - 2) or encode(state, x))
    cache.encode_prefix(voxels, 4)
    cache.encode_prefix(voxels, 7)
    np.testing.assert_array_equal(cache.infer(changed)[0], expected)
    assert batches == [3, 3, 5]  # frame 3 depends on frame 4, so only frames 0 to 2 stay valid


def test_frames_are_encoded_once_and_before_endpoint(stored, monkeypatch):
    backend, batches, encode = stored.backend, [], stored.backend.encode_with_state
    monkeypatch.setattr(backend, "encode_with_state", lambda state, x: batches.append(len(x) - 2) or encode(state, x))
    listener, stream = Listener(stored), merge_events(make_noise((0, 3000), 0.05), make_lips((1500, 2600)))
    assert not listener.feed(select_between(stream, 0, 2600))
    assert sum(batches) == 2 * MIN_BATCH_FRAMES
    assert len(listener.feed(select_between(stream, 2600, 3000))) == 1 and sum(batches) == backend.voxel_config.frames


def test_weak_word_in_noise_keeps_its_start(stored, monkeypatch):
    starts, encode_partial = [], Listener._encode_partial
    monkeypatch.setattr(
        Listener,
        "_encode_partial",
        lambda self, segment: starts.append(segment.localization.start_us) or encode_partial(self, segment),
    )
    (word,) = collect_results(
        Listener(stored), merge_events(make_noise((0, 3000), 0.5), make_lips((1500, 2600), per_ms=3))
    )
    assert len(starts) > 15 and set(starts[1:]) == {word.start_us}


def test_candidate_is_scored_in_trailing_silence_and_rescored_after_more_speech(accept_all, monkeypatch):
    backend, calls, infer = accept_all.backend, [], accept_all.backend.infer
    monkeypatch.setattr(backend, "infer", lambda voxels: calls.append(1) or infer(voxels))
    listener, stream = (
        Listener(accept_all),
        merge_events(make_noise((0, 3000), 0.05), make_lips((1500, 1800)), make_lips((1960, 2200))),
    )
    assert not listener.feed(select_between(stream, 0, 2340)) and len(calls) == 2
    assert_spans(listener.feed(select_between(stream, 2340, 3000)), [(1500, 2200)])
    assert len(calls) == 2


def test_truncated_word_reports_lost_fraction(stored, capsys):
    (word,) = collect_results(Listener(stored), merge_events(make_noise((0, 5000), 0.05), make_lips((1500, 3100))))
    assert word.lost == pytest.approx(0.4 / 1.6, abs=0.03)
    assert f"{word.lost:.0%} of it came after the last frame" in capsys.readouterr().err


def test_rejected_utterances_are_saved_as_unconfirmed(int8_bundle, tmp_path):
    strict = Recognizer(int8_bundle, "cpu", threshold=1)
    for _ in range(2):
        assert not collect_results(Listener(strict, save=tmp_path), select_between(make_speech(), 0, 4000))
    assert [path.parent.name for path in tmp_path.rglob("*.npy")] == ["_unconfirmed"] * 4


def test_saved_utterances_contain_camera_events_and_import(recognizer, clips, tmp_path):
    stream, _ = build_spoken_stream(clips * 2, 0.05, 0)
    stream["x"] += 200
    words = collect_results(Listener(recognizer, (200, 0, 128, 128), save=tmp_path / "heard"), stream)
    for path in (paths := list(tmp_path.glob("heard/*/*.npy"))):
        saved = np.load(path)
        assert saved.tolist() == stream[(stream["t"] >= saved["t"][0]) & (stream["t"] <= saved["t"][-1])].tolist()
    assert sorted(path.parent.name for path in paths) == sorted(word.word for word in words)
    import_data(tmp_path / "heard", tmp_path / "data", roi=(200, 0, 128, 128))
    assert len(list(tmp_path.glob("data/*/*/**/*.npy"))) == len(words) == 16


def test_save_failure_warns_and_preserves_words(stored, tmp_path, capsys):
    for word in stored.words:
        (tmp_path / word).touch()
    assert len(collect_results(Listener(stored, save=tmp_path), select_between(make_speech(), 0, 4000))) == 2
    assert f"cannot save utterances in {tmp_path}" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"gap_ms": 0}, {"every_ms": float("nan")}, {"roi": (0, 0, 0, 5)}, {"roi": "lips"}])
def test_invalid_settings_raise(recognizer, options):
    with pytest.raises(TvtaError):
        Listener(recognizer, **options)


def test_default_threshold_rejects_reversed_words_and_import_skips_them(recognizer, clips, tmp_path):
    stream, spans = build_spoken_stream(clips * 2, 0.05, 0)
    reversed_words = stream[::-1].copy()
    reversed_words["t"] = 2 * stream["t"][-1] - reversed_words["t"]
    words = collect_results(Listener(recognizer, save=tmp_path / "heard"), stream, reversed_words)
    assert [word.word for word in words[:16]] == [clip.word for clip in clips * 2]
    rejected = [recognizer.predict_file(path) for path in tmp_path.glob("heard/_unconfirmed/*.npy")]
    assert rejected and len(words) + len(rejected) == 2 * len(spans)
    assert all(not result.word and result.probability < recognizer.threshold for result in rejected)
    import_data(tmp_path / "heard", tmp_path / "data")
    assert {path.name for path in tmp_path.glob("data/*/*/")} == {word.word for word in words}


def test_halves_of_joined_word_are_saved_as_unconfirmed(int8_bundle, tmp_path, monkeypatch):
    def accept_long_words(*arguments):
        result = postprocess(*arguments)
        return result if result.end_us - result.start_us > 600_000 else replace(result, word=None)

    postprocess = (recognizer := Recognizer(int8_bundle, "cpu", threshold=0)).postprocess
    monkeypatch.setattr(recognizer, "postprocess", accept_long_words)
    stream = merge_events(make_noise((0, 4000), 0.05), make_lips((1500, 1800)), make_lips((2100, 2400)))
    (word,) = collect_results(Listener(recognizer, save=tmp_path), stream)
    assert sorted(path.parent.name for path in tmp_path.glob("*/*")) == ["_unconfirmed", "_unconfirmed", word.word]


def test_saving_does_not_list_directories(stored, tmp_path, monkeypatch):
    listener, stream = Listener(stored, save=tmp_path), select_between(make_speech(), 0, 4000)
    collect_results(Listener(stored), stream)  # loads the kernels
    with monkeypatch.context() as patch:
        for name in ("scandir", "listdir"):
            patch.setattr(os, name, lambda *_: pytest.fail("the cost of a listing grows with the file count"))
        collect_results(listener, stream)
    assert len(list(tmp_path.glob("*/*"))) == 2


@pytest.mark.parametrize(
    ("options", "transform"),
    [
        ({"rotate": 180}, lambda x, y, p: (127 - x, 127 - y, p)),
        ({"rotate": 90, "flip": "x"}, lambda x, y, p: (y, x, p)),
        ({"flip": "x", "invert_polarity": True}, lambda x, y, p: (127 - x, y, 1 - p)),
    ],
)
def test_orientation_options_restore_predictions(recognizer, clips, tmp_path, options, transform):
    stream, _ = build_spoken_stream(clips[:3], 0.05, 0)
    expected = [word.as_json() for word in collect_results(Listener(recognizer), stream)]
    events = make_event_array(stream["t"], *transform(stream["x"], stream["y"], stream["p"]))
    np.save(path := tmp_path / "stream.npy", events)
    assert len(expected) == 3
    for words in (
        collect_results(Listener(recognizer, **options), *np.array_split(events, 50)),
        listen(Listener(recognizer), path, **options),
        listen(Listener(recognizer, **options), path),
        listen(Listener(recognizer, **options), path, **options),
    ):
        assert [word.as_json() for word in words] == expected


def test_conflicting_orientation_options_raise(recognizer):
    with pytest.raises(TvtaError, match="rotate=180 conflicts with the listener's rotate=90"):
        next(listen(Listener(recognizer, rotate=90), "unread.npy", rotate=180))


@pytest.mark.parametrize("is_sideways", [False, True])
def test_rotated_stream_suggests_option_once(int8_bundle, clips, is_sideways):
    stream, _ = build_spoken_stream(clips, 0.05, 0)
    if is_sideways:  # rotated counterclockwise
        stream = make_event_array(stream["t"], stream["y"], 127 - stream["x"], stream["p"])
    collect_results(listener := Listener(Recognizer(int8_bundle, "cpu")), stream)
    suggestions = {message: count for message, count in listener.warn.counts.items() if "--rotate" in message}
    assert [("add --rotate 90" in message, count) for message, count in suggestions.items()] == [
        (True, 1)
    ] * is_sideways


def test_float_timestamps_keep_one_unit_across_packets(stored):
    stream = make_lips((0, 600))
    stream["t"] += 5_000_000 - stream["t"][0]
    seconds = make_event_array(stream["t"] / 1e6, stream["x"], stream["y"], stream["p"], ("f8", "i2", "i2", "i1"))
    listener = Listener(stored)
    words = collect_results(listener, seconds[:1], *np.array_split(seconds[1:], 40))
    assert [word.as_json() for word in words] == [word.as_json() for word in collect_results(Listener(stored), stream)]
    assert [word.events for word in words] == [len(stream)] and not listener.warn.counts
