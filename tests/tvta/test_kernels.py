"""The CPU's training kernels against PyTorch's own layers in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tests.support import make_random_model, make_random_voxels, make_scan_inputs, make_stiff_scan_inputs
from tvta.model.encoder import ConvNorm
from tvta.model.kernels import cpu_kernels
from tvta.model.kernels.convolution import apply_causal_convolution, apply_convolution
from tvta.model.kernels.embedding import embed_windows
from tvta.model.kernels.scan import CpuScan
from tvta.model.scan import scan_reference

WIDTHS, SIDES, SEEDS = st.sampled_from([16, 32, 48]), st.integers(1, 13), st.integers(0, 1000)
# FP32 rounds by 6e-8. Winograd's transforms have terms 8 x 8 and 5 x 5 times their results' size, and sums are long.
TOLERANCE = 1e-4


@pytest.fixture(params=[1, 3], ids="{} threads".format, scope="module", autouse=True)
def thread_count(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(original_count)


def assert_close(actual, expected, min_scale=0):
    scale = max(expected.abs().max().item(), min_scale)
    torch.testing.assert_close(actual.double(), expected.double(), atol=TOLERANCE * scale, rtol=0)


def assert_outputs_and_gradients_match(output, inputs, exact_output, exact_inputs):
    """The outputs agree, and so do the gradients of a random projection of them."""
    assert_close(output, exact_output)
    grad = torch.randn_like(output)
    pairs = torch.autograd.grad(output, inputs, grad), torch.autograd.grad(exact_output, exact_inputs, grad.double())
    for actual, expected in zip(*pairs, strict=True):
        assert_close(actual, expected, min_scale=1)  # batch norm can cancel terms of size 1


def convert_to_float64(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


@given(WIDTHS, WIDTHS, st.sampled_from([(3, 1), (3, 2), (1, 2)]), st.integers(1, 9), SIDES, SIDES, SEEDS)
def test_convolution_matches_conv2d(inputs, outputs, size_and_stride, frames, height, width, seed):
    torch.manual_seed(seed)
    conv = ConvNorm(inputs, outputs, *size_and_stride).conv
    x = torch.randn(frames, inputs, height, width, requires_grad=True)
    exact = convert_to_float64([x, conv.weight])
    expected = F.conv2d(*exact, None, conv.stride, conv.padding)
    with cpu_kernels():
        actual = apply_convolution(x, conv)
    assert "Permute" in actual.grad_fn.name()  # not PyTorch's convolution
    assert_outputs_and_gradients_match(actual, [x, conv.weight], expected, exact)


@given(WIDTHS, st.sampled_from([1, 3, 5, 7]), st.integers(3, 13), SIDES, st.floats(0, 2), st.booleans(), SEEDS)
def test_embedding_matches_pytorch_layers(channels, size, height, width, density, training, seed):
    torch.manual_seed(seed)
    layer = ConvNorm(6, channels, size, stride=2).train(training)
    for tensor in (layer.norm.weight, layer.norm.bias, layer.norm.running_mean):
        nn.init.normal_(tensor)
    exact = copy.deepcopy(layer).double()
    windows = torch.poisson(torch.full((4, 6, height, width), density)).byte()
    windows[0], windows[1, :, -1, -1] = 0, 127
    expected = F.max_pool2d(exact(windows.double()).relu(), 3, stride=2, padding=1)
    with cpu_kernels():
        actual = embed_windows(windows, layer)
    assert "Permute" in actual.grad_fn.name()  # not PyTorch's max pool
    assert_outputs_and_gradients_match(actual, list(layer.parameters()), expected, list(exact.parameters()))
    for statistic, exact_statistic in zip(layer.buffers(), exact.buffers(), strict=True):
        assert_close(statistic, exact_statistic)


@given(st.integers(1, 8), st.integers(1, 5), WIDTHS, st.integers(1, 6), st.booleans(), SEEDS)
def test_causal_convolution_matches_conv1d(steps, batch, inner, width, use_kernels, seed):
    torch.manual_seed(seed)
    conv, u = nn.Conv1d(inner, inner, width, groups=inner), torch.randn(steps, batch, inner, requires_grad=True)
    inputs = [u, conv.weight, conv.bias]
    exact = convert_to_float64(inputs)
    expected = F.conv1d(exact[0].permute(1, 2, 0), *exact[1:], padding=width - 1, groups=inner)[..., :steps]
    with cpu_kernels(use_kernels):
        actual = apply_causal_convolution(u, conv)
    assert_outputs_and_gradients_match(actual, inputs, expected.permute(2, 0, 1), exact)


def assert_scan_matches_reference(arrays):
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    exact = convert_to_float64(inputs)
    assert_outputs_and_gradients_match(CpuScan.apply(*inputs), inputs, scan_reference(*exact), exact)


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(1, 5), WIDTHS, st.integers(1, 9), st.sampled_from([1, 100]), SEEDS)
def test_scan_matches_reference(steps, batch, inner, state, scale, seed):
    u, delta, A, B, C, D, z = make_scan_inputs(steps, batch, inner, state, seed)
    assert_scan_matches_reference([u, scale * delta, A, B, C, D, scale * z])


def test_scan_matches_reference_when_decay_underflows():
    stiff = make_stiff_scan_inputs()
    assert_scan_matches_reference([x if k in (3, 4) else x.repeat(2, -1) for k, x in enumerate(stiff)])


@pytest.mark.parametrize("nan_input_index", range(7))
def test_scan_propagates_nan(nan_input_index):
    inputs = [torch.tensor(array) for array in make_scan_inputs(inner=16)]
    inputs[nan_input_index].view(-1)[0] = torch.nan
    assert CpuScan.apply(*inputs).isnan().any()


@pytest.mark.parametrize("changes", [(), ("model.vga=mamba", "model.segment_hidden=10")])
def test_model_with_kernels_matches_pytorch(changes):
    reference = make_random_model("voxels.frames=6", *changes)
    fast, voxels = copy.deepcopy(reference), torch.tensor(make_random_voxels(reference.voxel_config, clips=2))
    with cpu_kernels():
        actual = fast(voxels)[0]
    expected = reference(voxels)[0]
    assert not torch.equal(actual, expected)
    assert_close(actual, expected)
    for model, logits in ((fast, actual), (reference, expected)):
        logits.square().sum().backward(inputs=list(model.encoder.parameters()))
    for parameter, reference_parameter in zip(fast.encoder.parameters(), reference.encoder.parameters(), strict=True):
        assert_close(parameter.grad, reference_parameter.grad)


def test_kernels_run_under_bf16_autocast():
    model = make_random_model("voxels.frames=2")
    voxels = torch.tensor(make_random_voxels(model.voxel_config, clips=2))
    expected = model(voxels)[0]
    with cpu_kernels(), torch.autocast("cpu", torch.bfloat16):
        actual = model(voxels)[0].float()
    actual.sum().backward()
    # bf16 has 8 significant bits, and the result passes through fewer than 32 roundings in sequence.
    assert (actual - expected).abs().max() < 32 * 2**-9 * expected.abs().max()
    assert model.encoder.embedding.conv.weight.grad.any()


def test_gradients_are_deterministic():
    model = make_random_model("voxels.frames=6")
    voxels = torch.tensor(make_random_voxels(model.voxel_config, clips=5))

    def compute_gradients():
        with cpu_kernels():
            logits, viseme_logits = model(voxels)
        return torch.autograd.grad(logits.square().sum() + viseme_logits.sum(), list(model.parameters()))

    torch.testing.assert_close(compute_gradients(), compute_gradients(), atol=0, rtol=0)
