"""The stock export: what `torch.onnx.export` and onnxsim make of the model as the paper has it.

That is a Conv3d, the scan as a loop, and ONNX's own GRU and LSTM.
"""

import copy
import warnings
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.model.encoder import Encoder
from tvta.model.mamba import Mamba
from tvta.model.network import TVTA

# isort: split
import onnx
import onnxsim  # after tvta, which turns off the telemetry of the ONNX Runtime that this loads

Model = TypeVar("Model", bound=nn.Module)


class LoopScan(nn.Module):
    def forward(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
        h, y = torch.zeros(()), []
        for u_t, step_t, B_t, C_t in zip(u, F.softplus(delta), B, C, strict=True):
            h = (step_t[:, None] * A).exp() * h + B_t[:, :, None] * (step_t * u_t)[:, None]
            y.append((C_t[:, None] @ h)[:, 0])
        return (torch.stack(y) + D * u) * F.silu(z)


def replace_scan_with_loop(model: Model) -> Model:
    model = copy.deepcopy(model)
    for mixer in [module for module in model.modules() if isinstance(module, Mamba)]:
        mixer.set_submodule("scan", LoopScan())
    return model


class StockModel(nn.Module):
    def __init__(self, model: TVTA) -> None:
        super().__init__()
        model = replace_scan_with_loop(model)
        assert isinstance(model.encoder, Encoder)
        weights = model.encoder.embedding.state_dict()
        weights["conv.weight"] = weights["conv.weight"].unflatten(1, (-1, 2)).transpose(1, 2)
        width, _, window, side, _ = weights["conv.weight"].shape
        conv = nn.Conv3d(2, width, (window, side, side), (1, 2, 2), (window // 2, side // 2, side // 2), bias=False)
        self.embedding = nn.ModuleDict({"conv": conv, "norm": nn.BatchNorm3d(width)})
        self.embedding.load_state_dict(weights)
        self.blocks, self.decoder = model.encoder.blocks, model.decoder

    def forward(self, voxels: Tensor) -> Tensor:
        embedded = self.embedding["norm"](self.embedding["conv"](voxels.transpose(0, 1)[None])).relu()
        features = self.blocks(F.max_pool2d(embedded[0].transpose(0, 1), 3, 2, 1))
        return self.decoder(features.flatten(2).transpose(1, 2)[:, None])[0]


def export_stock_model(model: TVTA, path: Path) -> Path:
    if not path.exists():
        example = (torch.zeros(model.voxel_config.shape),)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(StockModel(model).eval(), example, path, input_names=["voxels"], dynamo=False)
        onnx.save(onnxsim.simplify(onnx.load(path))[0], path)
    return path
