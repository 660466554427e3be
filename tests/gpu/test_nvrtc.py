"""The real NVRTC, as CUDA 13 and JetPack 6 have it. Each runs in a child, since one process loads only one."""

import os
import re
import subprocess
import sys

import pytest

from tests.oracles import ORACLES

JETPACK_6 = ORACLES / "nvrtc-12.6" / "nvidia" / "cuda_nvrtc" / "lib"


def collect_ptxas_reports(architecture, multiprocessors, shared_kib, library=None):
    """Of the scan, eight recurrences and the voxelizer, at `paper` size."""
    command = [sys.executable, "-m", "tests.gpu.with_nvrtc", architecture, str(multiprocessors), str(shared_kib)]
    environment = os.environ | ({"LD_LIBRARY_PATH": str(library)} if library else {})
    output = subprocess.check_output([*command, *(["libnvrtc.so.12"] if library else [])], env=environment, text=True)
    compiled = re.findall(rf"Compiling entry function '(\w+)' for '{architecture}'", output)
    assert compiled == ["scan", *["recurrence"] * 8, "voxelize"]
    return output


@pytest.mark.parametrize("multiprocessors", [8, 4])
@pytest.mark.parametrize("library", [None, JETPACK_6], ids=["CUDA 13", "CUDA 12.6"])
def test_kernels_spill_no_registers_on_orin_nano(multiprocessors, library):
    if library and not library.exists():
        pytest.skip("needs JetPack 6's NVRTC, which `make test` installs on Linux x86-64")
    reports = collect_ptxas_reports("sm_87", multiprocessors, 163, library)
    assert reports.count(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads") == 10


@pytest.mark.parametrize("board", [("sm_90", 132, 227), ("sm_110", 20, 227)], ids=["H100", "Thor"])
def test_kernels_compile_for_larger_gpus(board):
    assert "error" not in collect_ptxas_reports(*board)
