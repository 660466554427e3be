"""Our mixer and scan against mamba-ssm's PyTorch reference code, and against a float64 loop."""

import importlib
import importlib.util
import sys
from types import ModuleType
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from tests.support import make_scan_inputs, make_stiff_scan_inputs, scan_in_float64
from tvta.model.mamba import BiMamba, Mamba
from tvta.model.scan import scan_reference
from tvta.settings.model import MambaConfig


@pytest.fixture
def mamba_ssm(monkeypatch):
    """mamba-ssm's mixer module with its reference scan, loaded without its CUDA and Triton parts."""
    spec = importlib.util.find_spec("mamba_ssm") or pytest.skip("needs mamba-ssm, which `make test` installs")
    package = ModuleType("mamba_ssm")
    package.__path__ = spec.submodule_search_locations
    absent = ("selective_scan_cuda", "mamba_ssm.ops.triton.layer_norm", "mamba_ssm.ops.triton.selective_state_update")
    for name, module in ({"mamba_ssm": package} | dict.fromkeys(absent, MagicMock())).items():
        monkeypatch.setitem(sys.modules, name, module)
    interface = importlib.import_module("mamba_ssm.ops.selective_scan_interface")
    monkeypatch.setattr(interface, "selective_scan_fn", interface.selective_scan_ref)
    return importlib.import_module("mamba_ssm.modules.mamba_simple")


def test_initialization_matches_mamba_ssm(mamba_ssm):
    torch.manual_seed(1)
    reference = mamba_ssm.Mamba(40).state_dict()
    torch.manual_seed(1)
    torch.testing.assert_close(Mamba(40, MambaConfig()).state_dict(), reference)


def test_outputs_and_gradients_match_mamba_ssm(mamba_ssm):
    torch.manual_seed(2)
    reference, mixer = mamba_ssm.Mamba(24, use_fast_path=False), Mamba(24, MambaConfig())
    for parameter in reference.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    mixer.load_state_dict(reference.state_dict())
    x = torch.randn(3, 17, 24)
    expected, actual = reference(x), mixer(x.transpose(0, 1)).transpose(0, 1)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    (expected.square().sum() + actual.square().sum()).backward()
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (mixer, reference)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("inputs", [make_scan_inputs(), make_scan_inputs(steps=1), make_stiff_scan_inputs()])
def test_scan_matches_float64_loop(inputs):
    np.testing.assert_allclose(
        scan_reference(*map(torch.tensor, inputs)), scan_in_float64(*inputs), atol=1e-4, rtol=1e-5
    )


def test_scan_gradients_match_finite_differences():
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in make_scan_inputs(5, 2, 3, 2)]
    assert torch.autograd.gradcheck(scan_reference, inputs)


def test_bimamba_swapping_mixers_reverses_time():
    block, x = BiMamba(8, MambaConfig()), torch.randn(6, 2, 8)
    before = block(x)
    block.forwards, block.backwards = block.backwards, block.forwards
    torch.testing.assert_close(block(x.flip(0)).flip(0), before)
