"""These tests run on an emulated GPU, or with `--gpu` on the real one."""

import importlib
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch

from edge.gpu import has_tensorrt
from export.exporter import export_run
from tests.gpu import emulator
from tvta.config import load_config
from tvta.training.loop import train

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings, which `make test` installs on Linux")


def pytest_collection_modifyitems(config, items):
    """Skip before a test's shared run is trained, since `make gpu` has only minutes."""
    for item in items if config.getoption("--gpu") else ():
        if "tensorrt" in item.fixturenames and not has_tensorrt():
            item.add_marker(pytest.mark.skip(reason="needs TensorRT"))
        elif item.path.name == "test_nvrtc.py":
            item.add_marker(pytest.mark.skip(reason="cross-compiles with pinned NVRTC releases, without the GPU"))


@pytest.fixture(scope="session")
def real(request):
    return request.config.getoption("--gpu")


@pytest.fixture(scope="session")
def _driver(real):
    with nullcontext() if real else emulator.use_emulator():
        yield


@pytest.fixture
def stream(_driver):
    from edge.gpu.cuda import Stream, get_gpu

    with get_gpu():
        yield Stream()


@cache
def import_tensorrt_double():
    return importlib.import_module("tensorrt")


@pytest.fixture
def tensorrt(real, _driver, monkeypatch, tmp_path):
    """TensorRT itself with `--gpu`, else its double."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if real:
        return importlib.import_module("tensorrt")
    monkeypatch.syspath_prepend(emulator.DOUBLES)
    module = import_tensorrt_double()
    sys.modules.pop("tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    return module


@pytest.fixture(scope="session")
def deep_bundle(tmp_path_factory):
    """Untrained, with several GRU layers, as `paper` has, and wide enough that their weights are quantized to INT4."""
    data, directory = Path(__file__).parents[1] / "formats" / "v1" / "data", tmp_path_factory.mktemp("deep")
    config = load_config("tiny", settings=["train.epochs=0", "model.gru_layers=2", "model.gru_hidden=128"])
    run = train(data, directory / "run", config)
    return export_run(run.directory, directory / "bundle", data=data, max_drop=100, engine=False)


@pytest.fixture
def meta_device(monkeypatch):
    """Takes the GPU's code path without computing values. Autocast does not support it, so autocast is removed."""
    monkeypatch.setattr("torch.autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr("torch.is_autocast_enabled", lambda *_: False)
    return torch.device("meta")


@pytest.fixture
def gpu_or_meta(real, request):
    return torch.device("cuda") if real else request.getfixturevalue("meta_device")
