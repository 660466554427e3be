import shutil
from collections import Counter

import pytest
from onnx import numpy_helper

import calibration.calibrate
from calibration.calibrate import CalibrationSettings, calibrate, resolve_settings, sample_calibration_clips
from edge.bundle import Bundle
from tvta.data.dataset import list_clips
from tvta.errors import TvtaError


def test_samples_are_stratified_and_disjoint(data):
    sample = sample_calibration_clips(list_clips(data, "train"), CalibrationSettings(clips=16))
    assert set(Counter(clip.word for clip in sample.range_clips).values()) == {2}
    assert len(sample.check_clips) == 256 and not set(sample.range_clips) & set(sample.check_clips)
    sample = sample_calibration_clips(list_clips(data, "train"), CalibrationSettings(clips=10**6))
    assert tuple(map(len, sample)) == (192, 96)


def test_calibration_is_reused_until_inputs_change(fp32_bundle, data, tmp_path, monkeypatch):
    bundle, measured = Bundle.open(fp32_bundle), []
    clips = list_clips(shutil.copytree(data, tmp_path / "data"), "train")
    monkeypatch.setattr(calibration.calibrate, "measure_sensitivity", lambda *_: measured.append(1) or {})

    def is_measured(**overrides):
        settings = resolve_settings(tmp_path, **overrides)
        measured.clear()
        calibrate(tmp_path, bundle.graphs, bundle.manifest, sample_calibration_clips(clips, settings), settings)
        return bool(measured)

    assert is_measured(method="percentile", clips=8)
    assert not is_measured(method=None)
    assert is_measured(method="min-max")
    first, second, *_ = sample_calibration_clips(clips, CalibrationSettings(clips=8)).range_clips
    shutil.copy(first.path, second.path)
    assert is_measured()
    weights = next(tensor for tensor in bundle.graphs.encoder.graph.initializer if len(tensor.dims) == 4)
    weights.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(weights), weights.name))
    assert is_measured() and not is_measured()


def test_invalid_setting_raises_with_its_name(tmp_path):
    with pytest.raises(TvtaError, match="clips"):
        resolve_settings(tmp_path, clips=0)
