"""From `tvta build` to a word. Without `--gpu`, TensorRT is a test double and the kernels run on the CPU."""

import json
import shutil

import numpy as np
import pytest

from edge import Recognizer
from edge.bundle import Bundle
from edge.gpu import cuda
from edge.gpu.engine_files import Variant
from export.engines.build import build_engines
from export.exporter import export_run
from tests.gpu.support import GpuArray
from tests.support import make_event_array
from tvta.errors import TvtaError
from tvta.metrics.evaluation import compute_relative_error

_BUILT = {}


@pytest.fixture
def built_bundle(int8_bundle, tensorrt, tmp_path):
    """A copy of the INT8 bundle with its plugin engines, which are built once."""
    if not _BUILT:
        build_engines(bundle := shutil.copytree(int8_bundle, tmp_path / "once"))
        _BUILT["int8"] = bundle
    return shutil.copytree(_BUILT["int8"], tmp_path / "bundle")


def test_engine_matches_cpu_on_host_and_device_events(built_bundle, stream, clip_path):
    recognizer, events = Recognizer(built_bundle), np.load(clip_path)
    assert str(recognizer.backend).startswith("tensorrt") and "plugin engine" in str(recognizer.backend)
    first = recognizer.predict(events)
    assert (first.word, first.events) == ("open", len(events))
    assert compute_relative_error(first.logits, Recognizer(built_bundle, "cpu").predict(events).logits) < 0.03
    expected = first.logits.copy()
    recognizer.predict(events[:500])
    seconds = make_event_array(events["t"] / 1e6, events["x"], events["y"], events["p"], ("f8", "i2", "i2", "?"))
    for same in (GpuArray(stream, events), seconds, GpuArray(stream, seconds)):
        np.testing.assert_array_equal(recognizer.predict(same).logits, expected)
    np.testing.assert_array_equal(first.logits, expected)
    assert recognizer.predict(GpuArray(stream, make_event_array([0, 1], [64, 300], 64, 1))).reason == "no mouth found"
    with pytest.raises(TvtaError, match="events are on a GPU"):
        Recognizer(built_bundle, "cpu").predict(GpuArray(stream, events))


def test_prediction_replays_one_graph_without_allocating(built_bundle, clip_path, monkeypatch):
    recognizer, calls, call = Recognizer(built_bundle), [], cuda.call_driver

    def record_call(function, *arguments):
        if calls[-1:] != ["cuStreamSynchronize"]:  # the double's own calls come during the wait
            calls.append(function.__name__)
        return call(function, *arguments)

    monkeypatch.setattr(cuda, "call_driver", record_call)
    recognizer.predict(np.load(clip_path))
    assert calls == ["cuCtxPushCurrent", "cuMemcpyHtoDAsync", "cuGraphLaunch", "cuStreamSynchronize"]


@pytest.mark.parametrize("field", ["gpu", "tensorrt", "graphs", "plugin_version"])
def test_engine_key_mismatch_raises(built_bundle, field):
    (path,) = built_bundle.glob("engines/*/engine.json")
    record = json.loads(path.read_text())
    record["key"][field] = "another"
    path.write_text(json.dumps(record))
    with pytest.raises(TvtaError, match=r"no engine for .*`tvta build"):
        Recognizer(built_bundle)


def test_power_mode_mismatch_raises_and_preserves_engine(built_bundle, monkeypatch):
    count = cuda.get_gpu().multiprocessors
    with monkeypatch.context() as patch:
        patch.setattr(cuda.get_gpu(), "multiprocessors", 4)
        with pytest.raises(TvtaError, match=rf"power mode, which has 4 multiprocessors and not {count}; .*`tvta build"):
            Recognizer(built_bundle)
    assert "plugin engine" in str(Recognizer(built_bundle).backend)


def test_modified_or_missing_engine_raises(built_bundle):
    (path,) = built_bundle.glob("engines/*/decoder.engine")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(TvtaError, match=r"decoder\.engine: changed.*`tvta build"):
        Recognizer(built_bundle)
    shutil.rmtree(built_bundle / "engines")
    with pytest.raises(TvtaError, match="no engine for"):
        Recognizer(built_bundle)


def test_int4_plugins_match_cpu_logits(deep_bundle, tensorrt, tmp_path):
    from edge.gpu.backend import TensorRtBackend
    from export.engines.compiler import compile_engines

    compile_engines(deep_bundle, tmp_path / "engines", Variant(plugins=True))
    bundle = Bundle.open(deep_bundle)
    on_cpu = Recognizer(deep_bundle, "cpu").backend
    features = on_cpu.encode_clip(bundle.golden.voxels[-1])
    (actual, _), (expected, _) = TensorRtBackend(bundle, tmp_path / "engines").decode(features), on_cpu.decode(features)
    assert bundle.manifest.four_bit_layers and compute_relative_error(actual, expected) < 0.03  # as in INT8


def test_export_builds_engine(run, tensorrt, tmp_path):
    bundle = export_run(run.directory, tmp_path / "bundle", "fp16")
    assert "plugin engine" in str(Recognizer(bundle).backend)
    assert list(tmp_path.glob("tvta/*.timings"))
