"""The spiking encoder: a ResNet of only convolutions and LIF neurons.

Every bias is below the threshold, so a window without events causes no spike in any layer.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from tvta.model.encoder import ConvNorm, DropPath, iterate_block_sizes
from tvta.settings.model import ModelConfig
from tvta.spiking.lif import Neurons
from tvta.spiking.packing import PackedClips

MAX_BIAS = 0.375
WEIGHT_STEP = 2.0**-10  # sums of such weights are exact in FP32, in any order


class Synapses(ConvNorm):
    """A convolution between channels that have several neurons each.

    A channel's neurons share their weights, and the k-th gets 1 / k of the current, so their spike count encodes the
    magnitude of the current. The channel axis is laid out as [neurons_per_channel, channels].
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, config: ModelConfig, reads_spikes: bool = True
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride)
        self.copies, self.pruned_fraction = config.neurons_per_channel, config.pruned
        self.input_copies = self.copies if reads_spikes else 1
        self._folded_from: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        """In training, the last frame of `x` must be empty: its output is the bias that is equivalent to batch norm."""
        if not self.training:
            return F.conv2d(x, *self.get_deployed_weights(), self.conv.stride, self.conv.padding)
        current = super().forward(reduce(torch.add, x.chunk(self.input_copies, 1)))
        return self._expand_to_neurons(current - (current[-1:, :, :1, :1] - MAX_BIAS).relu(), 1)

    def get_deployed_weights(self) -> tuple[Tensor, Tensor]:
        """The deployed fixed-point weight and bias between individual neurons: pruned, with batch norm folded in."""
        sources = [self.conv.weight, *self.norm.parameters(), *self.norm.buffers()]
        if not _are_tensors_equal(sources, self._folded_from):  # comparing costs far less than pruning
            with torch.inference_mode(False), torch.no_grad():
                self._folded_from, self._folded = [source.clone() for source in sources], self._fold_weights()
        return self._folded

    def _fold_weights(self) -> tuple[Tensor, Tensor]:
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        weight: Tensor
        weight, bias = fuse_conv_bn_weights(
            self.conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        if pruned_count := int(self.pruned_fraction * weight[0].numel()):
            weight = weight * (weight.abs() > weight.abs().flatten(1).kthvalue(pruned_count).values.view(-1, 1, 1, 1))
        folded = (self._expand_to_neurons(x.detach(), 0) for x in (weight, bias.clamp(max=MAX_BIAS)))
        rounded_weight, rounded_bias = ((x / WEIGHT_STEP).round() * WEIGHT_STEP for x in folded)
        return rounded_weight.repeat(1, self.input_copies, 1, 1), rounded_bias

    def _expand_to_neurons(self, x: Tensor, dim: int) -> Tensor:
        return torch.cat([x, *(x / k for k in range(2, self.copies + 1))], dim)


def _are_tensors_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(
        (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b) for a, b in zip(first, second, strict=True)
    )


class SpikingBlock(nn.Module):
    """Where the shape changes, the shortcut starts after the first layer, so that it is always an identity.

    Norse traverses a graph depth first, and would run a shortcut's own convolution one step late.
    """

    def __init__(self, inputs: int, outputs: int, stride: int, drop_path: float, config: ModelConfig) -> None:
        super().__init__()
        self.first = Synapses(inputs, outputs, 3, stride, config)
        self.second = Synapses(outputs, outputs, 3, 1, config)
        self.drop_path = DropPath(drop_path)
        self.keeps_shape = (inputs, stride) == (outputs, 1)
        self.first_neurons, self.second_neurons = Neurons(), Neurons()

    def forward(self, x: Tensor, clips_per_step: Sequence[int]) -> Tensor:
        inner = self.first_neurons(self.first(x), clips_per_step)
        shortcut = x if self.keeps_shape else inner
        return self.second_neurons(self.drop_path(self.second(inner)) + shortcut, clips_per_step)


class SpikingEncoder(nn.Module):
    """A strided convolution replaces the embedding's max pool."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.window = config.widths[0], config.embedding_frames
        self.embedding = Synapses(2 * self.window, width, config.embedding_kernel, 2, config, reads_spikes=False)
        self.embedding_neurons = Neurons()
        self.pool, self.pool_neurons = Synapses(width, width, 3, 2, config), Neurons()
        with torch.no_grad():  # initialized close to an average pool
            self.pool.conv.weight.mul_(0.25).add_(torch.eye(width)[..., None, None] / 9)
        self.blocks = nn.ModuleList(SpikingBlock(*sizes, config) for sizes in iterate_block_sizes(config))

    def forward(self, voxels: Tensor) -> Tensor:
        """Counts [batch, T, 2, H, W] to spikes [T, batch, locations, neurons]."""
        clips = PackedClips(voxels, self.window)
        x = self.embedding_neurons(self.embedding(clips.rows), clips.clips_per_step)
        x = self.pool_neurons(self.pool(x), clips.clips_per_step)
        for block in self.blocks:
            x = block(x, clips.clips_per_step)
        return clips.unpack_features(x)
