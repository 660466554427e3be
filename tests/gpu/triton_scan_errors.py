"""Prints the Triton scan's errors against float64 autograd as JSON. Triton reads TRITON_INTERPRET at its import."""

import json
import sys

import torch
from torch.nn import functional as F

from tests.support import make_scan_inputs, make_stiff_scan_inputs
from tvta.model.kernels.triton_scan import TritonScan


def scan_with_autograd(u, delta, A, B, C, D, z):
    step, h, outputs = F.softplus(delta), 0, []
    for t in range(len(u)):
        h = (step[t, :, None] * A).exp() * h + B[t, :, :, None] * (step[t] * u[t])[:, None]
        outputs.append((C[t, :, :, None] * h).sum(1))
    return (torch.stack(outputs) + D * u) * F.silu(z)


def compute_errors(arrays, device):
    """For the output and each of the seven gradients, the largest error over the largest reference magnitude."""
    grad_y = torch.randn(arrays[0].shape, generator=torch.Generator().manual_seed(0))
    results = []
    for scan, dtype in ((TritonScan.apply, torch.float32), (scan_with_autograd, torch.float64)):
        inputs = [torch.tensor(array, dtype=dtype, device=device, requires_grad=True) for array in arrays]
        y = scan(*inputs)
        results.append([y.detach(), *torch.autograd.grad(y, inputs, grad_y.to(y))])
    smallest_scale = torch.finfo(torch.float32).tiny  # a gradient below this underflows in FP32
    return [
        ((actual - expected).abs().max() / (expected.abs().max() + smallest_scale / 1e-6)).item()
        for actual, expected in zip(*results, strict=True)
    ]


def list_cases():
    small_steps = make_scan_inputs(9, 1, 5, 3)
    small_steps[1] -= 8  # Δ near 3e-4, below the initial range
    stiff = [x[:12] if x.ndim == 3 else x for x in make_stiff_scan_inputs()]
    return {
        "paper_state": make_scan_inputs(60, 1, 32, 16),
        "odd_sizes": make_scan_inputs(7, 3, 45, 7),
        "large_state": make_scan_inputs(5, 1, 3, 80),
        "single_element": make_scan_inputs(1, 1, 1, 1),
        "small_steps": small_steps,
        "stiff": stiff,
    }


if __name__ == "__main__":
    print(json.dumps({name: compute_errors(arrays, sys.argv[1]) for name, arrays in list_cases().items()}))
