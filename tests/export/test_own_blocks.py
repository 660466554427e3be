"""Blocks that a user might put into TDA, on each execution provider and at each precision, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from calibration.quantizer import Quantizer, list_activations
from edge.cpu.kernels.targets import get_host_target
from edge.graph import portable
from edge.weights import attach_weights
from export.fp16 import convert_to_fp16
from export.layers import build_deployed_module
from export.tracing import _trace_module
from tests.support import run_on_target
from tvta.metrics.evaluation import compute_relative_error
from tvta.model.encoder import ResidualBlock

WIDTH = 64
SHAPE = (12, 4, WIDTH)  # [T, batch * locations, channels]


class WrappedBlock(nn.Module):
    """`function(self, x)` between two of our layers, so that its tensors pass from one runtime to the other."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.before, self.inner, self.after = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.after(self.function(self, self.before(x)))


def apply_masks_and_indexes(block, x):
    """The masks and the indexes outlive one of our layers. No choice is near a tie, so rounding changes none."""
    ramp = 20 * torch.arange(WIDTH) + x
    is_late, (_, order) = ramp >= 630, ramp.topk(WIDTH)
    return block.inner(x * is_late.float()).gather(-1, order).masked_fill(~is_late, 0.5) + ramp.argmin(-1, True) + x


def apply_scalars(block, x):
    pair = torch.stack([x.mean().exp(), x.mean().cos()])
    return block.inner(x) * pair.repeat(WIDTH // 2) + (x[..., :2] * pair).sum(-1, True)


def exceed_fp16_range(block, x):
    """FP16 can represent neither the squares nor the epsilons."""
    normed = F.rms_norm(1000 * x, [WIDTH])
    return normed + F.normalize(F.relu(x - 50), dim=-1) + 0.1 * (F.relu(x - 50) + 1e-10).log()


def select_rows(block, x):
    """How many rows there are depends on the input. Zeros would choose none."""
    ramp = 20 * torch.arange(len(x)) + x[:, 0, 0]
    return x + block.inner(x[(ramp > 110) & (x[:, 0].abs().sum(-1) > 0)]).sum(0)


def apply_branch(block, x):
    return torch.cond(x.abs().sum() > 1, lambda x: block.inner(x), lambda x: x.cos(), (x,))


def make_hooked_block():
    block = WrappedBlock(lambda block, x: block.inner(x) + block.precise(x.double()).float())
    block.inner.register_forward_hook(lambda module, inputs, y: 2 * y)
    block.before.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(0))
    block.precise = nn.Linear(WIDTH, WIDTH).double()
    return block


BLOCKS = {
    "masks and indexes": lambda: WrappedBlock(apply_masks_and_indexes),
    "scalars": lambda: WrappedBlock(apply_scalars),
    "beyond FP16": lambda: WrappedBlock(exceed_fp16_range),
    "chosen rows": lambda: WrappedBlock(select_rows),
    "branches": lambda: WrappedBlock(apply_branch),
    "hooks and doubles": make_hooked_block,
    "transformer": lambda: WrappedBlock(
        lambda block, x: block.inner(x), inner=nn.TransformerEncoderLayer(WIDTH, 4, 64)
    ),
    "recurrent": lambda: WrappedBlock(
        lambda block, x: block.inner(block.gru(x)[0]) + block.lstm(x)[1][0].clamp(max=0.1),
        gru=nn.GRU(WIDTH, WIDTH),
        lstm=nn.LSTM(WIDTH, WIDTH),
    ),
    "convolutions and resizing": lambda: WrappedBlock(
        lambda block, x: block.inner(x.permute(1, 2, 0)).permute(2, 0, 1),
        inner=nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), nn.Upsample(scale_factor=2.0), nn.AvgPool1d(2)),
    ),
    "learned query": lambda: WrappedBlock(
        lambda block, x: x * block.inner(input=block.query), query=nn.Parameter(torch.randn(WIDTH))
    ),
    "the encoder's block, on signed maps that are not square": lambda: WrappedBlock(
        lambda block, x: block.inner(x.permute(2, 0, 1)[None])[0].permute(1, 2, 0),
        inner=ResidualBlock(WIDTH, WIDTH, 1, 0),
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_custom_block_equals_pytorch_at_each_precision(name):
    torch.manual_seed(0)
    block, x = BLOCKS[name]().eval(), torch.randn(SHAPE)
    expected = block(x).detach().numpy()
    exact = _trace_module("decoder", build_deployed_module(block), torch.zeros(SHAPE), ["x", "y"])
    assert __file__.encode() not in exact.SerializeToString()
    quantizer = Quantizer(exact, dict.fromkeys(list_activations(exact), 4.0))
    names = [name for name in quantizer.layers if name != "after"]  # whose input may lie beyond that range
    int8 = attach_weights(quantizer.quantize(dict.fromkeys(names, "int8")), quantizer.arrays)
    # Of values near 0.6, FP16 rounds each by 0.03%, and a grid of 4 / 127 by 1.5%. A block adds up a few roundings.
    for graph, bound in ((exact, 1e-5), (convert_to_fp16(exact), 3e-3), (convert_to_fp16(int8), 5e-2)):
        onnx.checker.check_model(portable(graph), full_check=True)
        for target in (None, get_host_target()):
            (y,) = run_on_target(target, graph, x=x.numpy())
            assert y.dtype == np.float32 and y.shape == SHAPE and compute_relative_error(y, expected) < bound
