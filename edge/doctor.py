"""Checks the board and the runtime's dependencies, and gives the fix for each problem."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from edge.child_process import call_in_child
from edge.gpu import get_tensorrt_version, has_tensorrt
from tvta.errors import TvtaError

BOARD_FILE = Path("/proc/device-tree/model")
RELEASE_FILE = Path("/etc/nv_tegra_release")
JETPACK_OF = {(38, 0): "7", (36, 4): "6.1 or a later 6", (36, 0): "6.0", (0, 0): "5 or older"}  # by Jetson Linux
IMPORT_TIMEOUT_S = 120
UPGRADE = "flash JetPack 6.1 or later"
# JetPack 6's TensorRT links this library, but some images lack it even with nvidia-jetpack installed.
DLA_LIBRARY, DLA_FIX = "libnvdla_compiler.so", "sudo apt install nvidia-l4t-dla-compiler, outside any container"
TENSORRT_REQUIREMENTS = ("JetPack", "TensorRT", "cuda-bindings", "GPU", "NVRTC", "CUDA")


class Finding(NamedTuple):
    topic: str
    state: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.topic:14} {self.state}" + (f"\n{'':14} fix: {self.fix}" if self.fix else "")


def examine() -> list[Finding]:
    """The board and each library that the runtime uses, with a fix for each problem. The last one is the verdict."""
    is_jetson = RELEASE_FILE.exists()
    if is_jetson:
        tensorrt_fix = "sudo apt install nvidia-jetpack, and create the venv with --system-site-packages"
        driver_fix = "add this user to the groups video and render; in a container, use --runtime nvidia"
        nvrtc_fix = "sudo apt install nvidia-jetpack"
    else:
        tensorrt_fix = "for engines on an NVIDIA GPU, pip install tensorrt; the CPU backend needs none of this"
        driver_fix = "install NVIDIA's driver"
        nvrtc_fix = "pip install nvidia-cuda-nvrtc for CUDA 13, or nvidia-cuda-nvrtc-cu12"
    findings = _check_jetson() if is_jetson else [Finding("Board", f"not a Jetson ({platform.machine()})")]
    findings += [
        Finding("Python", platform.python_version()),
        _check_onnx_runtime(),
        _check_component("TensorRT", get_tensorrt_version, tensorrt_fix),
        bindings := _check_component("cuda-bindings", lambda: version("cuda-bindings"), "pip install '.[jetson]'"),
    ]
    if not bindings.fix:
        findings.append(device := _check_component("GPU", _describe_gpu, driver_fix))
        findings.append(_check_component("NVRTC", _get_nvrtc_version, nvrtc_fix))
        if not device.fix:
            findings.append(_check_cuda(bindings.state))
    return [*findings, _compute_verdict(findings, needs_tensorrt=is_jetson or has_tensorrt())]


def _compute_verdict(findings: list[Finding], needs_tensorrt: bool) -> Finding:
    """Ready, or the fix for the first problem that blocks the backend which `tvta run` should use on this machine."""
    required = TENSORRT_REQUIREMENTS if needs_tensorrt else ("ONNX Runtime",)
    for finding in findings:
        if finding.fix and finding.topic in required:
            return Finding("Verdict", f"not ready ({finding.topic}); next step: {finding.fix}")
    if needs_tensorrt:
        return Finding("Verdict", "ready for TensorRT; run `tvta build BUNDLE`")
    return Finding("Verdict", "ready for the CPU backend; run `tvta run BUNDLE FILE`")


def _check_component(topic: str, describe: Callable[[], str], fix: str) -> Finding:
    try:
        return Finding(topic, describe())
    except (ImportError, RuntimeError, OSError, TvtaError) as error:
        cause = str(error).partition("\n")[0].partition("; see ")[0]
        return Finding(topic, f"missing: {cause}", DLA_FIX if DLA_LIBRARY in str(error) else fix)


def _check_onnx_runtime() -> Finding:
    """Imported in a child, since it can abort the process in a power mode that disables cores."""
    loaded = call_in_child("onnxruntime:get_version_string", timeout_s=IMPORT_TIMEOUT_S)
    if not loaded.error:
        return Finding("ONNX Runtime", loaded.value)
    fix = "for the CPU backend, select a power mode with all cores on, or another onnxruntime; TensorRT's needs neither"
    return Finding("ONNX Runtime", f"{loaded.error} on import, with {os.cpu_count()} cores online", fix)


def _check_jetson() -> list[Finding]:
    board = BOARD_FILE.read_text().rstrip("\0") if BOARD_FILE.exists() else "a Jetson, seen from a container"
    major, minor = map(int, re.findall(r"\d+", RELEASE_FILE.read_text())[:2])  # "# R36 (release), REVISION: 4.3"
    jetpack = next(name for first, name in JETPACK_OF.items() if (major, minor) >= first)
    return [
        Finding("Board", board),
        Finding("JetPack", f"{jetpack} (Jetson Linux {major}.{minor})", UPGRADE if (major, minor) < (36, 4) else ""),
        _check_power_mode(),
    ]


def get_power_mode() -> str | None:
    """None without a Jetson's `nvpmodel`."""
    if not shutil.which("nvpmodel"):
        return None
    report = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, check=False).stdout
    return next(iter(re.findall(r"NV Power Mode: *(.+)", report)), "unknown")


def _check_power_mode() -> Finding:
    if not (mode := get_power_mode()):
        return Finding("Power mode", "unknown", "run `nvpmodel -q` outside any container")
    fix = "for full speed, select the fastest mode of /etc/nvpmodel.conf with `sudo nvpmodel -m ID`, then build"
    return Finding("Power mode", mode, "" if "MAXN" in mode else fix)


def _describe_gpu() -> str:
    from edge.gpu.cuda import get_gpu

    return f"{get_gpu().name}, {get_gpu().architecture}, {get_gpu().multiprocessors} multiprocessors"


def _get_nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    return "{}.{}".format(*nvrtc.nvrtcVersion()[1:])


def _check_cuda(bindings_version: str) -> Finding:
    from cuda.bindings import driver

    major, minor = divmod(driver.cuDriverGetVersion()[1] // 10, 100)
    too_new = int(bindings_version.partition(".")[0]) > major
    return Finding("CUDA", f"{major}.{minor}", f"pip install 'cuda-bindings=={major}.*'" if too_new else "")
