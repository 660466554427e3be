"""The training scan: in Triton's interpreter, or with `--gpu` on the real GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import make_scan_inputs, scan_in_float64
from tvta.model import scan

triton = pytest.importorskip("triton", reason="needs Triton, which PyTorch installs on Linux")


def test_output_and_gradients_match_float64(real):
    command = [sys.executable, "-m", "tests.gpu.triton_scan_errors", "cuda" if real else "cpu"]
    environment = os.environ | {"TRITON_INTERPRET": "0" if real else "1"}
    errors = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))
    print(errors)
    assert np.shape(list(errors.values())) == (6, 8)
    assert {name: values for name, values in errors.items() if not all(error < 1e-5 for error in values)} == {}


@pytest.mark.parametrize("architecture", [80, 87, 90])
@pytest.mark.parametrize("kernel_name", ["scan_forward", "scan_backward"])
def test_kernel_compiles(kernel_name, architecture, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from tvta.model.kernels import triton_scan

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(triton_scan, kernel_name)
    sizes = {"STEP_COUNT": 60, "CHANNEL_COUNT": 1024, "STATE_SIZE": 16, "STATE_BLOCK": 16, "CHANNEL_BLOCK": 32}
    signature = {name: "constexpr" if name in sizes else "*fp32" for name in kernel.arg_names}
    signature |= {name: "*bf16" for name in signature if name.endswith(("delta_pointer", "z_pointer", "y_pointer"))}
    source = triton.compiler.ASTSource(kernel, signature, sizes)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": 1, "enable_fp_fusion": True})
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


def test_launch_failure_is_reported_and_falls_back(real, gpu_or_meta, monkeypatch):
    from tvta.model.kernels import triton_scan

    def fail_launch(*_):
        raise RuntimeError("no C compiler\nwas found")

    monkeypatch.setattr(triton_scan, "_launch_kernel", fail_launch)
    monkeypatch.setattr(scan, "find_triton_error", scan.find_triton_error.__wrapped__)  # without its cache
    device = gpu_or_meta
    assert scan.describe_scan(device).endswith("cannot start (RuntimeError: no C compiler was found)")
    inputs = make_scan_inputs()
    y = scan.SelectiveScan()(*(torch.tensor(x, device=device) for x in inputs))
    assert y.shape == inputs[0].shape
    if real:
        np.testing.assert_allclose(y.cpu(), scan_in_float64(*inputs), atol=1e-4, rtol=1e-5)
