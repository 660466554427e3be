"""One briefly trained run and its bundles, built once and shared by all workers of the suite.

With TVTA_TEST_CACHE=DIRECTORY, they and the compiled kernels persist between invocations, which may be concurrent.
Nothing invalidates the runs and bundles there: use a new directory after a change to synthesis, training or export.
"""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from export.exporter import export_run
from tvta.config import load_config
from tvta.run import Run
from tvta.synth import synthesize
from tvta.training.loop import train

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on the real GPU, not the emulator")


def pytest_configure():
    """One torch thread per process: workers do not compete, and trained weights do not depend on the core count."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every subprocess compiles the project's modules again


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    """The directory that all workers share. Each xdist worker's base directory is a child of the invocation's."""
    base_directory = tmp_path_factory.getbasetemp()
    invocation_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    directory = Path(os.environ.get("TVTA_TEST_CACHE") or invocation_directory / "session-cache").resolve()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(cache_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache_directory / "kernels"))
        yield


@pytest.fixture(scope="session")
def build_once(cache_directory, tmp_path_factory):
    """`build_once(name, build)` returns this process's own copy of the directory that `build(path)` creates.

    Only the first process to request `name` calls `build`. An interrupted build leaves no cache entry.
    """
    local_directory = tmp_path_factory.mktemp("shared")

    def copy_or_build(name, build):
        cached_path = cache_directory / name
        with FileLock(cache_directory / f"{name}.lock"):
            if not cached_path.exists():
                with TemporaryDirectory(dir=cache_directory) as staging_directory:
                    build(staged_path := Path(staging_directory) / name)
                    staged_path.rename(cached_path)
        return shutil.copytree(cached_path, local_directory / name)

    return copy_or_build


@pytest.fixture(scope="session")
def data(build_once):
    return build_once("data", lambda path: synthesize(path, takes=3))


@pytest.fixture(scope="session")
def run(build_once, data):
    config = load_config("tiny", settings=["train.epochs=14"])
    return Run.open(build_once("run", lambda path: train(data, path, config)))


@pytest.fixture(scope="session")
def fp32_bundle(build_once, run):
    return build_once("fp32", lambda path: export_run(run.directory, path))


@pytest.fixture(scope="session")
def int8_bundle(build_once, run, data):
    return build_once("int8", lambda path: export_run(run.directory, path, data=data))


@pytest.fixture(scope="session")
def fp16_bundle(build_once, run):
    return build_once("fp16", lambda path: export_run(run.directory, path, "fp16"))


@pytest.fixture(scope="session")
def spiking_run(build_once, run, data):
    config = load_config("tiny", settings=["train.epochs=4", "model.spiking=true"])
    return Run.open(build_once("spiking_run", lambda path: train(data, path, config, init=run.directory)))


@pytest.fixture(scope="session")
def spiking_bundle(build_once, spiking_run):
    return build_once("spiking", lambda path: export_run(spiking_run.directory, path))


@pytest.fixture(params=["fp32", "fp16", "int8"])
def any_bundle(request):
    return request.getfixturevalue(f"{request.param}_bundle")


@pytest.fixture(scope="session")
def clip_path(data):
    return sorted((data / "test" / "open").iterdir())[0]
