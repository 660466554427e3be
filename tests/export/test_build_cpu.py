"""`tvta build` without TensorRT. The timer is mocked, so that each test decides which provider is faster."""

import shutil

import pytest

from edge import Recognizer
from edge.cpu import CpuBackend, provider_choice
from edge.cpu.kernels.targets import get_host_target
from edge.gpu import has_tensorrt
from export.engines import cpu
from export.engines.build import build_engines
from export.exporter import export_run
from tvta.jit.compiler import get_host_processor

pytestmark = pytest.mark.skipif(has_tensorrt() or not get_host_target(), reason="needs our kernels, and no TensorRT")
OURS, PEER = f"{get_host_target()} kernels", "ONNX Runtime"


@pytest.fixture
def bundle(int8_bundle, tmp_path):
    return shutil.copytree(int8_bundle, tmp_path / "bundle")


def build_with_fastest(fastest, bundle, monkeypatch):
    monkeypatch.setattr(cpu, "_time_inference", lambda backend, _: 1.0 if backend.detail == fastest else 2.0)
    build_engines(bundle)
    return Recognizer(bundle).backend.detail


def test_disabled_target_uses_onnx_runtime_until_build(bundle, monkeypatch):
    monkeypatch.setattr(get_host_target(), "is_enabled_by_default", False)
    assert Recognizer(bundle).backend.detail == PEER
    assert build_with_fastest(OURS, bundle, monkeypatch) == OURS
    assert build_with_fastest(PEER, bundle, monkeypatch) == PEER


def test_provider_choice_is_scoped_to_processor_and_bundle(bundle, run, monkeypatch):
    monkeypatch.setattr(get_host_target(), "is_enabled_by_default", True)
    assert build_with_fastest(PEER, bundle, monkeypatch) == PEER
    with monkeypatch.context() as patch:
        patch.setattr(provider_choice, "get_host_processor", lambda: get_host_processor()._replace(name="another"))
        assert Recognizer(bundle).backend.detail == OURS
    export_run(run.directory, bundle)
    assert not list(bundle.glob("engines/*/*"))


def test_inaccurate_kernels_are_not_selected(bundle, monkeypatch, capsys):
    infer = CpuBackend.infer

    def infer_incorrectly(backend, voxels):
        return [-x if backend.detail == OURS else x for x in infer(backend, voxels)]

    monkeypatch.setattr(CpuBackend, "infer", infer_incorrectly)
    assert build_with_fastest(OURS, bundle, monkeypatch) == PEER
    assert "too far from PyTorch's" in capsys.readouterr().err
