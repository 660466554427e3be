import sys
from importlib.metadata import version
from unittest.mock import patch

import pytest

from edge import Recognizer, doctor
from export.bug_report import write_bug_report
from tests.support import run_cli
from tvta.errors import TvtaError


@pytest.fixture
def no_tensorrt(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)


@pytest.fixture
def examine_jetson(tmp_path, monkeypatch):
    """Returns a function that examines a mock Jetson in a 15 W mode, whose `tensorrt` module has the given source."""

    def examine_mock(tensorrt_source='__version__ = "10.3.0"', release="R36 (release), REVISION: 4.3"):
        (tmp_path / "tensorrt.py").write_text(tensorrt_source)
        for name, text in {"BOARD_FILE": "Jetson Orin Nano\0", "RELEASE_FILE": f"# {release}, GCID: 1\n"}.items():
            (tmp_path / name).write_text(text)
            monkeypatch.setattr(doctor, name, tmp_path / name)
        monkeypatch.syspath_prepend(tmp_path)
        with patch.dict(sys.modules):
            sys.modules.pop("tensorrt", None)
            return {finding.topic: finding for finding in doctor.examine()}

    (tmp_path / "nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: 15W'; echo 0")
    (tmp_path / "nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(doctor, "_check_onnx_runtime", lambda: doctor.Finding("ONNX Runtime", "crashed", "a fix"))
    monkeypatch.setattr(doctor, "version", lambda _: "12.9")
    monkeypatch.setattr(doctor, "_describe_gpu", lambda: "Orin")
    monkeypatch.setattr(doctor, "_get_nvrtc_version", lambda: "12.6")
    monkeypatch.setattr(doctor, "_check_cuda", lambda _: doctor.Finding("CUDA", "12.6"))
    return examine_mock


@pytest.mark.parametrize(
    ("release", "jetpack", "verdict"),
    [
        ("R36 (release), REVISION: 4.3", "6.1", "ready for TensorRT"),
        ("R38 (release), REVISION: 2.1", "7", "ready for TensorRT"),
        ("R35 (release), REVISION: 4.1", "5", "not ready (JetPack); next step: flash JetPack 6.1"),
    ],
)
def test_examine_describes_jetson(examine_jetson, release, jetpack, verdict):
    """Neither the power mode nor ONNX Runtime blocks TensorRT."""
    findings = examine_jetson(release=release)
    assert findings["Board"].state == "Jetson Orin Nano" and findings["JetPack"].state.startswith(jetpack)
    assert findings["Power mode"].state == "15W" and "nvpmodel -m" in findings["Power mode"].fix
    assert list(findings)[-1] == "Verdict" and findings["Verdict"].state.startswith(verdict)


@pytest.mark.parametrize(
    ("message", "package"),
    [
        ("No module named 'tensorrt'", "nvidia-jetpack"),
        ("libnvdla_compiler.so: cannot open shared object file: No such file or directory", "nvidia-l4t-dla-compiler"),
        ("/usr/lib/aarch64-linux-gnu/nvidia/libnvdla_compiler.so: file too short", "nvidia-l4t-dla-compiler"),
    ],
)
def test_tensorrt_import_error_names_missing_package(examine_jetson, message, package):
    findings = examine_jetson(f"raise ImportError({message!r})")
    assert message in findings["TensorRT"].state
    assert findings["Verdict"].state.startswith(f"not ready (TensorRT); next step: sudo apt install {package},")


def test_doctor_without_tensorrt_ends_with_cpu_verdict(no_tensorrt):
    assert str(doctor.examine()[-1]).startswith("Verdict        ready for the CPU backend")


def test_examine_reports_onnx_runtime_abort(no_tensorrt, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    findings = {finding.topic: finding for finding in doctor.examine()}
    finding = findings["ONNX Runtime"]
    assert findings["Verdict"].state == f"not ready (ONNX Runtime); next step: {finding.fix}"
    assert "crashed (Abort" in finding.state and "power mode with all cores" in finding.fix


def test_report_overwrites_only_earlier_report(no_tensorrt, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (report := tmp_path / "report.txt").write_text("TVTA bug report\n\nAn older one")
    assert run_cli("doctor", "--report", report).stdout == f"Report in {report}\n"
    text = report.read_text()
    assert f"ONNX Runtime   {version('onnxruntime')}" in text and "No engine has been built" in text
    report.write_text("my notes")
    with pytest.raises(TvtaError, match="already exists"):
        write_bug_report(report)
    assert report.read_text() == "my notes"


def test_missing_tensorrt_backend_raises(fp32_bundle, no_tensorrt):
    with pytest.raises(TvtaError, match=r"TensorRT is not installed.*tvta doctor"):
        Recognizer(fp32_bundle, "tensorrt")
