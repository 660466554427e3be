"""An encoder that fits SynSense's Speck: a chain of convolutions and integrate-and-fire neurons, one core each.

    v ← v + current        ⌊v / threshold⌋ spikes, each of which subtracts the threshold        v ← max(v, -threshold)

That is one step, of one voxel bin, as sinabs simulates it. The chip has no steps: it applies the rule for each spike
that arrives, so excitation can fire a neuron before the bin's inhibition arrives. Training uses both modes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.settings.model import ModelConfig
from tvta.spiking import speck_limits
from tvta.spiking.packing import PackedClips, split_by_step
from tvta.spiking.simulator import Core, add_counts
from tvta.voxels import VoxelConfig

INITIAL_NORM = 2.2  # of a neuron's weights, in thresholds. A layer's output and input spike counts are then similar.
OFFSET_SCALE = 4.0  # so that the offsets learn as fast as the patterns
SURROGATE_WIDTH = 1.5  # in thresholds
PEAK_FRACTION = 0.8  # of a core's limit, above which a bin is penalised. A sliding window's load can be higher.


class CoreLayer(nn.Module):
    """A neuron's weights are a standardised pattern, plus an offset, times a gain. The chip has no bias to fold a
    batch norm into, and this conditions the training as well as one."""

    fan_out: Tensor

    def __init__(self, geometry: speck_limits.Geometry) -> None:
        super().__init__()
        self.geometry = geometry
        inputs, outputs, kernel, stride, _ = geometry
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, geometry.padding, bias=False)
        self.offset = nn.Parameter(torch.zeros(outputs, 1, 1, 1))
        self.log_gain = nn.Parameter(torch.zeros(outputs, 1, 1, 1))
        self.register_buffer("fan_out", torch.from_numpy(geometry.compute_fan_out()).float(), persistent=False)

    def quantize_weights(self) -> tuple[Tensor, Tensor]:
        """The chip's 8-bit weights and its threshold, as integers, with a straight-through gradient.

        No weight exceeds the threshold, because a neuron on the chip fires at most once per input spike.
        """
        pattern = F.layer_norm(self.conv.weight, self.conv.weight.shape[1:], eps=1e-12)
        length = math.sqrt(pattern[0].numel())  # of each neuron's pattern
        direction = (pattern + self.offset * OFFSET_SCALE / length) / length
        weight = (INITIAL_NORM * self.log_gain.exp() * direction).clamp(-1, 1)  # in thresholds
        # This is the scale that sinabs chooses, so its discretization leaves the weights unchanged.
        min_weight, max_weight = speck_limits.WEIGHT_RANGE
        step = torch.maximum(weight.max() / max_weight, weight.min() / min_weight).detach()
        scale = (1 / step).clamp(max=speck_limits.MAX_STATE)
        scaled = weight * scale
        return scaled.detach().round() + (scaled - scaled.detach()), scale.round()

    def export_weights(self) -> speck_limits.CoreWeights:
        weight, threshold = self.quantize_weights()
        return speck_limits.CoreWeights(self.geometry, weight.detach().cpu().numpy(), int(threshold))

    def forward(self, spikes: Tensor, clips_per_step: Sequence[int]) -> Tensor:
        weight, threshold = self.quantize_weights()
        current = F.conv2d(spikes, weight, None, self.conv.stride, self.conv.padding)
        return _IntegrateAndFire.apply(current, float(threshold), clips_per_step)


class _IntegrateAndFire(torch.autograd.Function):
    """The surrogate gradient splits a change in charge between the output spikes and the next step's state.

    The output's fraction rises linearly from 0 to 1 over `SURROGATE_WIDTH`, centred on half of the threshold.
    """

    @staticmethod
    def forward(ctx: Any, current: Tensor, threshold: float, clips_per_step: Sequence[int]) -> Tensor:
        charge = current.float().round()  # a GPU may use an inexact convolution algorithm
        spikes, v = torch.zeros_like(charge), torch.zeros_like(charge[: clips_per_step[0]])
        for charged, fired in split_by_step(clips_per_step, charge, spikes):
            charged += v[: len(charged)]
            torch.div(charged, threshold, out=fired).floor_().clamp_(min=0)
            v = torch.sub(charged, fired, alpha=threshold).clamp_(min=-threshold)
        ctx.threshold, ctx.clips_per_step = threshold, clips_per_step
        ctx.save_for_backward(charge)
        return spikes

    @staticmethod
    def backward(ctx: Any, grad_spikes: Tensor) -> tuple[Tensor, None, None]:
        (charge,) = ctx.saved_tensors
        grad_current = torch.zeros_like(charge)
        grad_next = grad_current[:0]
        for charged, grad_fired, grad in reversed(split_by_step(ctx.clips_per_step, charge, grad_spikes, grad_current)):
            level = charged / ctx.threshold
            torch.mul(grad_next, level[: len(grad_next)] > -1, out=grad[: len(grad_next)])  # zero where clamped
            output_fraction = level.sub_(0.5).div_(SURROGATE_WIDTH).add_(0.5).clamp_(0, 1)
            grad_next = grad.lerp_(grad_fired, output_fraction)
        return grad_current.div_(ctx.threshold), None, None


class Overload(nn.Module):
    """The load penalty: each clip's peak load above `PEAK_FRACTION`, plus the batch's operations above budget."""

    def __init__(self, operations_per_event: int, bin_us: int) -> None:
        super().__init__()
        self.operations_per_event = operations_per_event
        self.bin_limit = speck_limits.CORE_RATE_HZ * bin_us / 1e6  # operations on one core

    def forward(self, loads: Tensor, event_count: Tensor) -> Tensor:
        """`loads` [T, batch, cores] are the synaptic operations that `event_count` input events caused."""
        peaks = loads.amax(0) / self.bin_limit  # [batch, cores]
        total = loads.sum() / (self.operations_per_event * event_count.clamp(min=1))
        return F.relu(peaks - PEAK_FRACTION).sum(1).mean() + F.relu(total - 1)


class SpeckEncoder(nn.Module):
    window = 1  # the sensor feeds the first core directly, so frames cannot be stacked

    def __init__(self, config: ModelConfig, voxel_config: VoxelConfig) -> None:
        super().__init__()
        self.geometries = speck_limits.build_layer_chain(config.speck_layers, voxel_config.side)
        self.layers = nn.ModuleList(CoreLayer(geometry) for geometry in self.geometries)
        self.event_fraction = config.speck_event_share
        self.overload = Overload(config.speck_operations_per_event, voxel_config.bin_us)

    @property
    def output_shape(self) -> tuple[int, int, int]:
        """The last core's channels, rows and columns."""
        last = self.geometries[-1]
        return last.outputs, last.side, last.side

    @property
    def embedding(self) -> nn.Module:
        return self.layers[0]

    @property
    def cores(self) -> list[CoreLayer]:
        return [layer for layer in self.layers if isinstance(layer, CoreLayer)]

    def export_weights(self) -> list[speck_limits.CoreWeights]:
        """The integer weights and threshold of each core."""
        return [layer.export_weights() for layer in self.cores]

    def forward(self, voxels: Tensor) -> Tensor:
        """Counts [batch, T, 2, H, W] to the last layer's spike counts [T, batch, locations, channels]."""
        clips = PackedClips(voxels, self.window)
        simulated_count = round(self.event_fraction * len(voxels)) if self.training else 0  # the batch's first clips
        rows = (clips.clip < simulated_count).nonzero()[:, 0]
        simulated_spikes = self._simulate_events(clips.rows[rows], clips.clip[rows]) if simulated_count else []
        x, loads = clips.rows, []
        for index, layer in enumerate(self.cores):
            loads.append((x.sum(1) * layer.fan_out).sum((1, 2)))  # [rows]
            x = layer(x, clips.clips_per_step)
            if simulated_count:  # the simulated spikes, with the stepped rule's gradient
                x.detach()[rows] = simulated_spikes[index]
        if self.training:
            self.overload(clips.unpack(torch.stack(loads, 1)), clips.rows.sum())  # the trainer's hook records it
        return clips.unpack_features(x)

    def _simulate_events(self, counts: Tensor, clip_of_row: Tensor) -> list[Tensor]:
        """Each layer's spike counts for packed rows. Voxels have no order within a bin, so the order is random."""
        cores = [Core(layer) for layer in self.export_weights()]
        shapes = [(len(counts), core.geometry.side, core.geometry.side, core.geometry.outputs) for core in cores]
        fired = [np.zeros(shape, np.float32) for shape in shapes]
        cells = counts.permute(0, 2, 3, 1).cpu()  # [rows, H, W, 2]
        events = cells.nonzero().int().repeat_interleave(cells[cells > 0].long(), 0).numpy()  # the time is the row
        events = events[np.argsort(events[:, 0] + torch.rand(len(events), dtype=torch.float64).numpy())]
        event_clips = clip_of_row.cpu().numpy()[events[:, 0]]
        for clip in np.unique(event_clips):
            spikes = events[event_clips == clip]
            for core, layer_counts in zip(cores, fired, strict=True):
                if clip % 2:  # even clips inherit the previous clip's states, as on a chip that is never reset
                    core.reset()
                spikes = core.run(spikes)
                add_counts(spikes, layer_counts)
        return [torch.from_numpy(maps).permute(0, 3, 1, 2).to(counts.device) for maps in fired]
