import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from edge import Recognizer
from edge.prediction import NOT_A_WORD
from tests.support import make_event_array
from tvta.data.dataset import Clip, list_clips
from tvta.data.synthetic.faces import synthesize_utterance
from tvta.errors import TvtaError
from tvta.events import ReadOptions, as_events
from tvta.frontend import utterance
from tvta.training.negatives import synthesize_negative


def test_prediction_matches_pytorch(run, fp32_bundle, clip_path):
    events, student = np.load(clip_path), run.load_model()
    prediction = Recognizer(fp32_bundle).predict(events)
    (logits,), _ = student.score(Clip(clip_path, "open").compute_voxels(student.voxel_config)[None])
    np.testing.assert_allclose(prediction.logits, logits, atol=1e-4)
    assert (prediction.word, prediction.events) == ("open", len(events))
    with_rejection_logit = torch.tensor([*logits, 0]) / run.get_confidence().temperature
    assert prediction.probability == pytest.approx(with_rejection_logit.softmax(0).max().item(), abs=1e-5)


def test_rejection_has_reason_and_candidates(int8_bundle, clip_path):
    events = np.load(clip_path)
    rejected = Recognizer(int8_bundle, threshold=1, top=2).predict(events)
    assert (rejected.word, rejected.reason) == (None, "no word is likely enough")
    assert [word for word, _ in rejected.candidates] == ["open", rejected.candidates[1].word]
    assert rejected.candidates[0].probability == rejected.probability > rejected.candidates[1].probability
    for bundle in (int8_bundle, Path(__file__).parents[1] / "formats/v1/int8"):
        word, still = Recognizer(bundle, threshold=0).predict_many([events, events[:1]])
        assert word.word and (still.word, still.reason) == (None, "no movement of the mouth")


def test_bundle_stores_validation_threshold(run, fp32_bundle, int8_bundle):
    assert Recognizer(fp32_bundle).threshold == Recognizer(int8_bundle).threshold == run.get_confidence().threshold > 0


def test_trained_model_rejects_synthetic_negatives(int8_bundle, data):
    """A model trained without negatives never reports NOT_A_WORD. A benchmark measures the rejection rate."""
    recognizer, rng = Recognizer(int8_bundle), np.random.default_rng(0)
    words = [clip.read_events() for clip in list_clips(data, "test")[::2]]
    negatives = [synthesize_negative(word, recognizer.backend.voxel_config, rng) for word in words]
    word_reasons, negative_reasons = (
        [prediction.reason for prediction in recognizer.predict_many(utterances)] for utterances in (words, negatives)
    )
    assert NOT_A_WORD in negative_reasons and NOT_A_WORD not in word_reasons
    assert negative_reasons.count(None) < len(words) / 2 < word_reasons.count(None)


def test_peak_memory_is_independent_of_event_count(int8_bundle, clip_path, tmp_path, monkeypatch):
    monkeypatch.setattr(utterance, "MAX_EVENTS", 1 << 17)
    recognizer, events, peaks = Recognizer(int8_bundle), np.load(clip_path), []
    for total in (1_000_000, 4_000_000):
        np.save(tmp_path / "recording.npy", events[np.sort(np.random.default_rng(0).integers(len(events), size=total))])
        tracemalloc.start()
        prediction = recognizer.predict_file(tmp_path / "recording.npy")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (prediction.candidates[0].word, prediction.events) == ("open", total)
    assert peaks[1] < 1.2 * peaks[0]


def test_roi_on_larger_sensor_gives_same_logits(int8_bundle, clip_path):
    recognizer, events = Recognizer(int8_bundle), np.load(clip_path)
    shifted = make_event_array(events["t"], events["x"].astype(int) + 300, events["y"].astype(int) + 200, events["p"])
    scene = np.concatenate([make_event_array(-90_000, 5, 5, 1), shifted])
    np.testing.assert_array_equal(
        recognizer.predict(scene, (300, 200, 128, 128)).logits, recognizer.predict(events).logits
    )
    with pytest.raises(TvtaError, match="no events"):
        recognizer.predict(scene, (500, 0, 128, 128))


def test_runtime_does_not_import_torch(int8_bundle, clip_path):
    code = (
        f"import edge, sys; edge.Recognizer({str(int8_bundle)!r}).predict_file({str(clip_path)!r}); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "edge.cpu.program" in modules and "torch" not in modules


@pytest.mark.parametrize("module", ["edge.cpu.session", "export.tracing"])
def test_telemetry_is_off_before_onnx_runtime_loads(module):
    code = f"""
import os, sys
class ImportHook:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, ImportHook())
import {module}
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=environment) == "1\n"


def test_predict_many_copies_reused_buffer(int8_bundle, data):
    clips = [np.load(path) for path in sorted(data.glob("test/*/*.npy"))[::3]]
    buffer = np.empty(max(map(len, clips)), clips[0].dtype)

    def fill_buffer():
        for clip in clips:
            buffer[: len(clip)] = clip
            yield buffer[: len(clip)]

    recognizer = Recognizer(int8_bundle, "cpu", threads=3)
    for prediction, clip in zip(recognizer.predict_many(fill_buffer()), clips, strict=True):
        np.testing.assert_array_equal(prediction.logits, recognizer.predict(clip).logits)


@pytest.mark.parametrize(
    ("options", "transform"),
    [
        ({"rotate": 180}, lambda x, y, p: (127 - x, 127 - y, p)),
        ({"rotate": 90, "flip": "x"}, lambda x, y, p: (y, x, p)),
        ({"flip": "y"}, lambda x, y, p: (x, 127 - y, p)),
        ({"invert_polarity": True}, lambda x, y, p: (x, y, 1 - p)),
    ],
)
def test_orientation_options_undo_camera_transform(int8_bundle, clip_path, tmp_path, options, transform):
    recognizer, events = Recognizer(int8_bundle), np.load(clip_path)
    transformed = make_event_array(events["t"], *transform(events["x"], events["y"], events["p"]))
    np.save(path := tmp_path / "recording.npy", transformed)
    expected = recognizer.predict(events).logits
    assert not np.array_equal(recognizer.predict(transformed).logits, expected)
    np.testing.assert_array_equal(recognizer.predict(transformed, **options).logits, expected)
    np.testing.assert_array_equal(recognizer.predict_many([transformed], **options)[0].logits, expected)
    np.testing.assert_array_equal(recognizer.predict_file(path, **options).logits, expected)


def test_rejection_of_inverted_face_suggests_rotation(int8_bundle):
    recognizer = Recognizer(int8_bundle, threshold=1)
    upright = synthesize_utterance("yes").events
    inverted = as_events(upright, ReadOptions(rotate=180)).to_array()
    for prediction in (recognizer.predict(inverted), *recognizer.predict_many([inverted])):
        assert "add --rotate 180" in prediction.suggestion == prediction.as_json()["suggestion"]
    assert "remove --rotate" in recognizer.predict(upright, rotate=180).suggestion
    assert "suggestion" not in recognizer.predict(inverted, rotate=180).as_json()


def test_negative_thread_count_raises(int8_bundle):
    with pytest.raises(TvtaError, match="--threads"):
        Recognizer(int8_bundle, threads=-1)
