"""A GPU emulator: the real cuda-bindings call doubles/driver.cpp, which runs kernels that g++ compiled."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

DOUBLES = Path(__file__).parent / "doubles"
DIRECTORY_VARIABLE = "TVTA_TEST_EMULATOR"  # child processes share the libraries already built
COMPILER = ("g++", "-std=c++20", "-O1", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", f"-I{DOUBLES}")
# These make g++ call fibers.h's hooks. The sanitizer's own library is never linked.
HOOK_LOADS = ("-fsanitize=thread", "--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0")


def build_library(source, compile_flags=(), link_flags=()):
    digest = hashlib.sha256(repr((source, compile_flags)).encode()).hexdigest()
    path = Path(os.environ[DIRECTORY_VARIABLE]) / f"{digest}.so"
    if not path.exists():
        compiled = path.with_suffix(".o")
        command = [*COMPILER, *compile_flags, "-c", "-x", "c++", "-", "-o", compiled]
        subprocess.run(command, input=source.encode(), check=True)
        subprocess.run(["g++", "-shared", compiled, *link_flags, "-o", path], check=True)
    return path


def compile_for_cpu(source, _architecture, flags=()):
    kernels = re.findall(r"__global__ void\s+(?:__launch_bounds__\([\w, ]+\)\s+)?(\w+)\(", source)
    entries = "".join(f"\nENTRY({kernel})" for kernel in kernels)
    return bytes(build_library(f'#include "device.h"\n{source}{entries}', flags, [_build_driver()])) + b"\0"


def _build_driver():
    return build_library('#include "driver.cpp"', link_flags=["-Wl,-soname,libcuda.so.1"])


@cache
def start_emulator():
    """Call this before anything touches CUDA. Returns the driver double."""
    driver = ctypes.CDLL(_build_driver())
    driver.pop_loaded_bytes.restype = ctypes.c_longlong
    from edge.gpu import nvrtc

    nvrtc.compile_cubin = compile_for_cpu
    return driver


@contextmanager
def use_emulator():
    """The emulator, with a temporary directory for its libraries."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, {DIRECTORY_VARIABLE: directory}):
        start_emulator()
        yield


@contextmanager
def limit_device(limits):
    """Make the driver reject any launch beyond `limits`. Its default limits are an Orin Nano's."""
    from edge.gpu.cuda import ORIN_NANO

    start_emulator().set_limits(*limits)
    try:
        yield
    finally:
        start_emulator().set_limits(*ORIN_NANO)


@contextmanager
def count_loads():
    """Instrument new kernels' loads from device memory. Yields a function that reads and resets the byte count."""
    from edge.gpu import cuda, nvrtc

    pop_count = start_emulator().pop_loaded_bytes
    with (
        patch.object(nvrtc, "compile_cubin", lambda *arguments: compile_for_cpu(*arguments, HOOK_LOADS)),
        patch.object(cuda.get_gpu(), "_modules", {}),
    ):
        yield pop_count
