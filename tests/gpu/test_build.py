"""`tvta build` under the failures of a real board. Each is injected into the TensorRT double."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from msgspec.structs import replace

import export.bug_report
import export.engines.build
from edge import Recognizer
from edge.backend import pad_frames
from edge.bundle import Bundle, write_bundle
from edge.gpu.engine_files import PLANS, RECORD, Variant
from export.bug_report import write_bug_report
from export.engines.build import build_engines
from export.golden_errors import measure_cpu_errors
from tests.support import run_cli
from tvta.errors import TvtaError
from tvta.metrics.evaluation import compute_relative_error

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def inject_fault(real, tensorrt, monkeypatch):
    if real:
        pytest.skip("faults are injected into the double")
    return lambda fault: monkeypatch.setenv("TVTA_TEST_FAULT", fault)


@pytest.fixture
def fp32_copy(tensorrt, tmp_path):
    return shutil.copytree(FORMATS / "v3" / "fp32", tmp_path / "bundle")


@pytest.fixture
def int8_copy(tensorrt, tmp_path):
    return shutil.copytree(FORMATS / "v1" / "int8", tmp_path / "ann's secret project" / "bundle")


@pytest.fixture
def portable_engines(fp32_copy):
    """The directory of `fp32_copy`'s portable engines, compiled in this process."""
    from edge.gpu.engines import get_engine_directory
    from export.engines.compiler import compile_engines

    directory = get_engine_directory(Bundle.open(fp32_copy))
    directory.parent.mkdir()
    compile_engines(fp32_copy, directory, Variant(plugins=False))
    return directory


def read_rejections(capfd):
    return re.findall(r"The (.*) is rejected: (.*)", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong-plugin", "differ from PyTorch's"),
        ("crash", "check step crashed"),
        ("crash-at-exit", "(Aborted) at exit"),
    ],
)
def test_faulty_plugin_falls_back_to_portable_engine(fp32_copy, inject_fault, capfd, fault, message):
    inject_fault(fault)
    build_engines(fp32_copy)
    ((variant, cause),) = read_rejections(capfd)
    assert variant == "plugin engine" and message in cause
    assert "portable engine" in str(Recognizer(fp32_copy).backend)


def test_fp16_scale_failure_falls_back_and_appears_in_report(int8_copy, inject_fault, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(export.bug_report, "PROFILE_RUNS", 2)
    inject_fault("fp16-scales")
    build_engines(int8_copy)
    assert read_rejections(capfd) == [("plugin engine", "its compile step failed: TensorRT cannot build the encoder")]
    recognizer = Recognizer(int8_copy)
    assert "plugin engine with FP32 Q/DQ" in str(recognizer.backend)

    report = write_bug_report(tmp_path / "report.txt").read_text()
    expected_texts = ["Emulated Orin", f"numpy {np.__version__}", "cannot build the encoder", "Self-check: whole clips"]
    expected_texts += [
        "Stored the plugin engine with FP32 Q/DQ (attempt 2 of 4)",
        "the whole decoder",
        "\n    0.250    ",
    ]
    assert [text for text in expected_texts if text not in report] == []

    (int8_copy / "golden.npz").unlink()  # so that an error names the bundle
    report += write_bug_report(tmp_path / "report.txt").read_text()
    assert "BUNDLE/golden.npz: missing" in report
    private = ["secret", str(tmp_path), str(Path.cwd()), *(f" {word} " for word in recognizer.words)]
    assert [text for text in private if text in report] == []


def test_check_timeout_rejects_engine(fp32_copy, inject_fault, capfd, monkeypatch):
    inject_fault("hang")
    monkeypatch.setitem(export.engines.build.TIMEOUT_S, "check", 2)
    with pytest.raises(TvtaError, match=r"none was stored.*doctor --report"):
        build_engines(fp32_copy, plugins=False)
    assert read_rejections(capfd) == [("portable engine", "its check step hung for 2 s")]


def test_failed_build_preserves_existing_engine(fp32_copy, portable_engines, inject_fault):
    before = {path: path.read_bytes() for path in fp32_copy.rglob("*") if path.is_file()}
    inject_fault("wrong-engine")
    with pytest.raises(TvtaError, match="none was stored"):
        build_engines(fp32_copy, plugins=False)
    assert {path: path.read_bytes() for path in fp32_copy.rglob("*") if path.is_file()} == before


def test_rebuild_preserves_user_files(fp32_copy, portable_engines):
    (portable_engines / "profile.txt").write_text("mine")
    assert build_engines(fp32_copy, plugins=False) == portable_engines
    assert {path.name for path in portable_engines.iterdir()} == {*PLANS, RECORD, "profile.txt"}
    assert list(portable_engines.parent.iterdir()) == [portable_engines]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("wrong-few-frames", "a few frames at a time differ"), ("rejected-shape", "rejects voxels of")],
)
def test_self_check_covers_short_chunks(fp32_copy, portable_engines, inject_fault, fault, message):
    from export.engines.check import check_engines

    inject_fault(fault)
    with pytest.raises(TvtaError, match=message):
        check_engines(fp32_copy, portable_engines, measure_cpu_errors(fp32_copy))


def test_capture_failure_falls_back_to_direct_launches(fp32_copy, portable_engines, inject_fault, capfd):
    inject_fault("loops-wait")
    on_gpu, on_cpu = Recognizer(fp32_copy), Recognizer(fp32_copy, "cpu")
    assert "no CUDA graph" in str(on_gpu.backend) and "launched one by one" in capfd.readouterr().err
    for clip in sorted((FORMATS / "v1" / "data" / "test").glob("*/0.npy")):
        assert compute_relative_error(on_gpu.predict_file(clip).logits, on_cpu.predict_file(clip).logits) < 1e-4


def test_export_stores_cpu_errors(deep_bundle, tensorrt):
    np.testing.assert_allclose(Bundle.open(deep_bundle).manifest.cpu_errors, measure_cpu_errors(deep_bundle), rtol=1e-3)


def test_stored_cpu_errors_avoid_onnx_runtime_import(fp32_copy, inject_fault, tmp_path, monkeypatch):
    older, bundle = Bundle.open(fp32_copy), tmp_path / "newer"
    write_bundle(bundle, replace(older.manifest, cpu_errors=measure_cpu_errors(fp32_copy)), older.graphs, older.golden)
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    inject_fault("no-onnxruntime")  # the double does without it too
    clip = FORMATS / "v1" / "data" / "test" / "yes" / "0.npy"
    for command, *arguments in (["build"], ["run", clip], ["listen", clip]):
        result = run_cli(command, bundle, *arguments)
        assert result.returncode == 0 and "plugin engine" in result.stderr, result.stderr


def test_older_bundle_reports_onnx_runtime_abort(int8_copy, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TvtaError, match=r"reference step crashed \(Abort.*export it again"):
        build_engines(int8_copy)


def test_first_release_record_loads_only_without_plugins(fp32_copy, portable_engines):
    record = json.loads((portable_engines / RECORD).read_text())
    first = {"format_version": 1, "key": record["key"] | {"plugin_version": "1"}, "hashes": record["hashes"]}
    (portable_engines / RECORD).write_text(json.dumps(first | {"plugins": False}))
    assert "portable engine" in str(Recognizer(fp32_copy).backend)
    (portable_engines / RECORD).write_text(json.dumps(first | {"plugins": True}))
    with pytest.raises(TvtaError, match=r"another release of tvta built this one; run `tvta build"):
        Recognizer(fp32_copy)


def test_plugin_engine_uses_no_auxiliary_streams(fp32_copy, inject_fault, tmp_path):
    from edge.gpu.backend import TensorRtBackend
    from export.engines.compiler import compile_engines

    inject_fault("auxiliary-streams")
    compile_engines(fp32_copy, tmp_path / "engines", Variant(plugins=True))
    bundle = Bundle.open(fp32_copy)
    logits, _ = TensorRtBackend(bundle, tmp_path / "engines").infer(bundle.golden.voxels[-1])
    assert compute_relative_error(logits[0], bundle.golden.logits[-1]) < 1e-3


@pytest.mark.parametrize(("fault", "expected_profiles"), [("", [1, 1, 0, 0]), ("one-profile", [0] * 4)])
def test_backend_selects_profile_by_frame_count(fp32_copy, inject_fault, tensorrt, fault, expected_profiles, request):
    """An engine of an earlier release has one profile."""
    inject_fault(fault)
    request.getfixturevalue("portable_engines")
    backend, cpu_backend = Recognizer(fp32_copy).backend, Recognizer(fp32_copy, "cpu").backend
    context_frames, frames = backend.manifest.context_frames, backend.voxel_config.frames
    padded = pad_frames(Bundle.open(fp32_copy).golden.voxels[-1], context_frames)
    context_type = tensorrt.IExecutionContext
    with patch.object(
        context_type, "execute_async_v3", autospec=True, side_effect=context_type.execute_async_v3
    ) as spy:
        for count in (1, 3, frames - 1, frames):
            chunk = padded[: count + 2 * context_frames]
            np.testing.assert_allclose(backend.encode(chunk), cpu_backend.encode(chunk), atol=1e-3)
    contexts = [call.args[0] for call in spy.call_args_list]
    assert [context.active_optimization_profile for context in contexts] == expected_profiles
    _, optimal_shape, _ = contexts[1].engine.get_tensor_profile_shape("voxels", expected_profiles[1])
    assert optimal_shape[0] == (frames if fault else 3) + 2 * context_frames


def test_interrupt_during_prediction_releases_lock(fp32_copy, inject_fault, portable_engines, tensorrt):
    backend, voxels = Recognizer(fp32_copy).backend, Bundle.open(fp32_copy).golden.voxels[-1]
    expected, _ = backend.infer(voxels)
    execute, completed = tensorrt.IExecutionContext.execute_async_v3, []

    def interrupt_and_execute(context, stream):
        signal.raise_signal(signal.SIGINT)
        completed.append(execute(context, stream))
        return True

    interrupt = patch.object(tensorrt.IExecutionContext, "execute_async_v3", interrupt_and_execute)
    with interrupt, pytest.raises(KeyboardInterrupt):
        backend.infer(voxels)
    assert completed == [True]
    np.testing.assert_array_equal(backend.infer(voxels)[0], expected)


def test_int8_fallback_moves_to_next_attempt(int8_copy, inject_fault, capfd):
    inject_fault("fallback-FP16")
    record = json.loads((build_engines(int8_copy, plugins=False) / RECORD).read_text())
    ((variant, cause),) = read_rejections(capfd)
    assert variant == "portable engine" and "12 of its 12 INT8 convolutions fell back to floating point" in cause
    assert record["layers"]["encoder.embedding"] == "int8" and record["layers"]["tda.importance.0"] == "fp32"
    assert str(Recognizer(int8_copy).backend).endswith("portable engine with FP32 Q/DQ), int8")


def test_int8_fallback_in_stream_profile_stores_no_engine(int8_copy, inject_fault):
    inject_fault("fallback-1")
    with pytest.raises(TvtaError, match="none was stored; export with --precision fp16"):
        build_engines(int8_copy, plugins=False)
    assert not list(int8_copy.glob("engines/*/*"))


def test_uninspected_engine_is_reported_as_unconfirmed(int8_copy, inject_fault):
    inject_fault("no-layer-details")
    record = json.loads((build_engines(int8_copy, plugins=False) / RECORD).read_text())
    assert set(record["layers"].values()) == {"unknown"}
    assert "precision not confirmed" in str(Recognizer(int8_copy).backend)
