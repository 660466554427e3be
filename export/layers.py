"""The model's layers as they are exported. Each is equivalent to the module that it replaces, and declares an op."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from edge.ops import DOMAIN, Layer, Op
from edge.ops.causal import CAUSAL_CONVOLUTION
from edge.ops.convolution import CONVOLUTION
from edge.ops.embedding import EMBEDDING, fold_weights
from edge.ops.layer import LayerPrecision
from edge.ops.linear import LINEAR
from edge.ops.recurrence import DIRECTIONS, GRU, LSTM
from edge.ops.scan import SELECTIVE_SCAN
from tvta.model.decoder import VGA, BiRecurrent
from tvta.model.encoder import ConvNorm, Encoder, ResidualBlock
from tvta.model.mamba import Mamba

MIN_INT8_SIDE, MIN_INT4_SIDE = 64, 128  # the shorter side of a matrix; a narrower one gains little from them
INT4_ROW_MULTIPLE = 32  # so that each half of the rows is whole registers


def build_deployed_module(module: nn.Module) -> nn.Module:
    """A traceable copy of a conventional encoder, or of a decoder."""
    module = copy.deepcopy(module).cpu().eval()
    if isinstance(module, Encoder):
        return _convert_module(FrameEncoder(module), "encoder").eval()
    return _convert_module(module, "").eval()


class DeclaredLayer(nn.Module):
    """A layer, with its parameters under the names of its op's inputs."""

    def __init__(
        self, op: Op, min_precision: LayerPrecision, settings: dict[str, int], **parameters: Tensor | None
    ) -> None:
        super().__init__()
        self.op, self.min_precision, self.settings, self.name = op, min_precision, settings, ""
        for name, tensor in parameters.items():
            if tensor is not None:
                self.register_buffer(name, tensor.detach().contiguous())

    def declare_node(self, shape: Sequence[int], settings: dict[str, int] | None = None, /, **inputs: Tensor) -> Tensor:
        """Write the layer's node into the trace. Its output has this `shape`."""
        inputs |= dict(self.named_buffers(recurse=False, remove_duplicate=False))
        unnamed = dict.fromkeys(inputs, "")  # the exporter names the tensors later
        layer = Layer(
            self.op, self.name, unnamed, "", self.settings | (settings or {}), min_precision=self.min_precision
        )
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::Layer", [*inputs.values()], layer.attributes, dtype=torch.float32, shape=shape, version=1
        )


class EmbeddingLayer(DeclaredLayer):
    def __init__(self, layer: ConvNorm) -> None:
        conv = fuse_conv_bn_eval(layer.conv, layer.norm)
        settings = {"window": conv.in_channels // 2, "kernel": conv.kernel_size[0], "relu": 1}
        weights = torch.from_numpy(fold_weights(conv.weight.detach().numpy()))
        super().__init__(EMBEDDING, "int8", settings, weights=weights, bias=conv.bias)
        self.channels = conv.out_channels

    def forward(self, voxels: Tensor) -> Tensor:
        frames, side = voxels.shape[0] - self.settings["window"] + 1, voxels.shape[-1]
        pooled = math.ceil(side / 4)
        return self.declare_node((frames, self.channels, pooled, pooled), {"side": side}, x=voxels)


class ConvLayer(DeclaredLayer):
    def __init__(self, layer: ConvNorm, relu: bool) -> None:
        conv = fuse_conv_bn_eval(layer.conv, layer.norm)
        settings = {"kernel": conv.kernel_size[0], "stride": conv.stride[0], "relu": int(relu)}
        super().__init__(CONVOLUTION, "int8", settings, weights=conv.weight, bias=conv.bias)
        self.channels = conv.out_channels

    def forward(self, x: Tensor, **shortcut: Tensor) -> Tensor:
        side = math.ceil(x.shape[-1] / self.settings["stride"])
        return self.declare_node((x.shape[0], self.channels, side, side), x=x, **shortcut)


class LinearLayer(DeclaredLayer):
    weights: Tensor  # [inputs, outputs]
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, min_precision: LayerPrecision | None = None) -> None:
        """`weight` is [outputs, inputs], as PyTorch has it."""
        super().__init__(LINEAR, min_precision or _choose_min_precision(weight), {}, weights=weight.T, bias=bias)
        self.out_features, self.in_features = weight.shape
        if bias is None:
            self.bias = None

    @property
    def weight(self) -> Tensor:
        """For a user's block that reads it."""
        return self.weights.T

    def forward(self, input: Tensor) -> Tensor:  # named as `nn.Linear` names it
        if torch.compiler.is_dynamo_compiling():  # in a branch of `torch.cond`, where no node can be declared
            return F.linear(input, self.weight, self.bias)
        return self.declare_node((*input.shape[:-1], self.out_features), x=input)


class RecurrenceLayer(DeclaredLayer):
    """One bidirectional layer. The input projections of all steps are one product, outside the loop."""

    def __init__(self, rnn: nn.RNNBase, layer: int) -> None:
        def get_both_directions(name: str) -> list[Tensor]:
            return [rnn.get_parameter(f"{name}_l{layer}{direction}") for direction in ("", "_reverse")]

        parameters: dict[str, Tensor] = {}
        for direction, weight, bias in zip(
            DIRECTIONS, get_both_directions("weight_hh"), get_both_directions("bias_hh"), strict=True
        ):
            parameters |= {f"weights_{direction}": weight.T, f"bias_{direction}": bias}
        min_precision: LayerPrecision = "int4" if _choose_min_precision(weight) == "int4" else "int8"
        super().__init__({"GRU": GRU, "LSTM": LSTM}[rnn.mode], min_precision, {"hidden": rnn.hidden_size}, **parameters)
        self.input = LinearLayer(torch.cat(get_both_directions("weight_ih")), torch.cat(get_both_directions("bias_ih")))

    def forward(self, x: Tensor) -> Tensor:
        (steps, batch, _), hidden = x.shape, self.settings["hidden"]
        zeros = x.new_zeros(batch, hidden)
        return self.declare_node((steps, batch, 2 * hidden), {"batch": batch}, gates=self.input(x), zeros=zeros)


class FrameEncoder(nn.Module):
    """Voxels [n + window - 1, 2, H, W] to the features [n, 1, locations, channels] of the n middle frames."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        assert isinstance(encoder.embedding, ConvNorm)
        self.embedding = EmbeddingLayer(encoder.embedding)
        # Only here are a block's maps known to be square and never negative, as the convolution's op needs.
        self.blocks = nn.Sequential(
            *(DeployedBlock(block) if type(block) is ResidualBlock else block for block in encoder.blocks)
        )

    def forward(self, voxels: Tensor) -> Tensor:
        maps = self.blocks(self.embedding(voxels))  # [n, channels, side, side]
        _, channels, rows, columns = maps.shape
        return maps.reshape(-1, 1, channels, rows * columns).transpose(2, 3)


class DeployedBlock(nn.Module):
    def __init__(self, block: ResidualBlock) -> None:
        super().__init__()
        self.first, self.second = ConvLayer(block.first, relu=True), ConvLayer(block.second, relu=True)
        self.shortcut = ConvLayer(block.shortcut, relu=False) if isinstance(block.shortcut, ConvNorm) else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), shortcut=self.shortcut(x))


class DeployedMamba(nn.Module):
    def __init__(self, mamba: Mamba) -> None:
        super().__init__()
        self.in_proj, self.out_proj, self.sizes = mamba.in_proj, mamba.out_proj, mamba.sizes
        # These two are cheap, and the scan exponentiates their error.
        self.x_proj = LinearLayer(mamba.x_proj.weight, None, min_precision="fp16")
        self.dt_proj = LinearLayer(mamba.dt_proj.weight, mamba.dt_proj.bias, min_precision="fp32")
        taps = mamba.conv1d.weight[:, 0].T  # [width, inner]
        self.conv1d = DeclaredLayer(CAUSAL_CONVOLUTION, "fp16", {"width": len(taps)}, taps=taps, bias=mamba.conv1d.bias)
        self.scan = DeclaredLayer(SELECTIVE_SCAN, "fp32", {}, A=-mamba.A_log.exp().T, D=mamba.D)

    def forward(self, x: Tensor) -> Tensor:
        u, z = self.in_proj(x).chunk(2, dim=-1)  # each [T, batch, inner]
        u = self.conv1d.declare_node(u.shape, {"steps": len(u)}, x=u)
        low_rank_delta, B, C = self.x_proj(u).split(self.sizes, dim=-1)
        delta = self.dt_proj(low_rank_delta)
        return self.out_proj(self.scan.declare_node(u.shape, u=u, delta=delta, B=B, C=C, z=z))


class SegmentProduct(LinearLayer):
    """VGA's strided `Conv1d`, as a linear layer on each segment's concatenated frames."""

    def __init__(self, conv: nn.Conv1d) -> None:
        weight = conv.weight.transpose(1, 2).flatten(1)  # [outputs, kernel * channels]
        super().__init__(weight, conv.bias)
        (self.kernel,), (self.stride,) = conv.kernel_size, conv.stride

    def forward(self, input: Tensor) -> Tensor:
        frames = input.permute(2, 0, 1)  # [T, batch, channels]
        stop = len(frames) - self.kernel + 1
        concatenated = torch.cat([frames[k : stop + k : self.stride] for k in range(self.kernel)], -1)
        return super().forward(concatenated).permute(1, 2, 0)  # [batch, outputs, segments]


def _convert_vga(vga: VGA) -> VGA:
    vga.set_submodule("segment_conv", SegmentProduct(vga.segment_conv))
    return vga


def _convert_recurrent(module: BiRecurrent) -> nn.Module:
    return nn.Sequential(*(RecurrenceLayer(module.rnn, layer) for layer in range(module.rnn.num_layers)))


CONVERTERS: dict[type, Callable[..., nn.Module]] = {
    Mamba: DeployedMamba,
    BiRecurrent: _convert_recurrent,
    VGA: _convert_vga,
    nn.Linear: lambda linear: LinearLayer(linear.weight, linear.bias),
}


def _convert_module(module: nn.Module, name: str) -> nn.Module:
    """A module of any other class, a subclass included, is traced as standard ONNX."""
    if type(module) in CONVERTERS and _is_unmodified(module):
        module = CONVERTERS[type(module)](module)
    if isinstance(module, DeclaredLayer):
        module.name = name
    for key, child in list(module.named_children()):
        module.add_module(key, _convert_module(child, f"{name}.{key}".lstrip(".")))
    return module


def _is_unmodified(module: nn.Module) -> bool:
    """Hooks, as `spectral_norm` adds, change what a module computes. Our ops take only FP32."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return not has_hooks and all(parameter.dtype == torch.float32 for parameter in module.parameters())


def _choose_min_precision(weight: Tensor) -> LayerPrecision:
    outputs, inputs = weight.shape
    if min(outputs, inputs) >= MIN_INT4_SIDE and inputs % INT4_ROW_MULTIPLE == 0:
        return "int4"
    return "int8" if min(outputs, inputs) >= MIN_INT8_SIDE else "fp16"
