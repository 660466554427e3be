"""Our classes and calls against NVIDIA's real Python bindings, loaded over stub libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import emulator
from tests.oracles import ORACLES

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("version", "python", "make_target"),
    [("10.3", ORACLES / "python3.10/bin/python", "base-install"), ("11.4", sys.executable, "test")],
    ids=["10.3", "11.4"],
)
def test_plugins_and_double_match_real_bindings(version, python, make_target, tmp_path, _driver):
    bindings = ORACLES / f"tensorrt-{version}"
    if not bindings.exists():
        pytest.skip(f"needs TensorRT's bindings, which `make {make_target}` installs on Linux x86-64")
    (extension,) = bindings.glob("tensorrt_bindings/tensorrt*.so")
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", extension], text=True).split()
    required_symbols = [name for name in symbols if name.startswith(("create", "get", "init")) and "@" not in name]
    stub = "".join(f"void* {name}() {{ return 0; }}" for name in required_symbols)
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        path = tmp_path / f"lib{library}.so.{version.partition('.')[0]}"
        subprocess.run(["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=stub.encode(), check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": f"{bindings}:{ROOT}"}
    command = [python, "-m", "tests.gpu.with_bindings", emulator.DOUBLES / "tensorrt.py"]
    assert subprocess.check_output(command, env=environment, text=True).startswith(version)
