"""Synaptic operations, spike rate and footprint by layer, measured on data and counted as NeuroBench counts them.

An effective operation is the product of a weight and an input that are both non-zero. It is an accumulate where
the layer's inputs are spikes, and a multiply-accumulate elsewhere. Biases and a convolution's padding are not counted.

A Speck encoder's are counted as the chip incurs them: event by event, one for each neuron that a spike reaches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calibration.evaluation.chip import Chip, ChipActivity, extract_word_events
from calibration.evaluation.selection import select_clips
from tvta.data.dataset import Clip, Split
from tvta.errors import TvtaError
from tvta.model.encoder import ConvNorm, Encoder, build_frame_windows
from tvta.model.mamba import Mamba
from tvta.model.network import TVTA
from tvta.model.spiking_encoder import Synapses
from tvta.run import Run
from tvta.spiking import speck_limits
from tvta.spiking.lif import Neurons, record_outputs
from tvta.spiking.speck import SpeckEncoder
from tvta.util.log import track_progress
from tvta.voxels import VoxelConfig

COUNTED_TYPES = (ConvNorm, nn.Linear, nn.Conv1d, nn.RNNBase, Mamba)


@dataclass
class LayerOperations:
    """Means for one clip."""

    name: str
    dense: float = 0.0
    multiply_accumulates: float = 0.0
    accumulates: float = 0.0
    spike_rate: float | None = None  # spikes per neuron per step
    footprint_bytes: int = 0  # of the weights and buffers, and of the neurons' potentials, as they are deployed
    neurons: int = 0  # spiking neurons only


@dataclass(frozen=True)
class CoreLoad:
    """One layer on its core of Speck. Memories are in entries, and loads in synaptic operations per second."""

    name: str
    core: int
    kernel_memory: int
    kernel_limit: int
    neuron_memory: int
    neuron_limit: int
    mean_load: float  # from the first event of a word to its last
    peak_load: float  # the maximum over all 40 ms windows of all clips
    load_limit: int
    within_limit: float  # the fraction of clips in which no 40 ms window exceeds the limit


@dataclass(frozen=True)
class Operations:
    layers: list[LayerOperations]
    encoder: LayerOperations
    decoder: LayerOperations
    cores: list[CoreLoad] = field(default_factory=list)  # of a Speck encoder

    def format_table(self) -> list[list[str]]:
        lines = [["layer", "dense M", "effective MACs M", "ACs M", "spike rate", "kB"]]
        for entry in (*self.layers, self.encoder, self.decoder):
            counts = (entry.dense, entry.multiply_accumulates, entry.accumulates)
            millions = (f"{count / 1e6:.2f}" if count else "" for count in counts)
            rate = "" if entry.spike_rate is None else f"{entry.spike_rate:.1%}"
            lines.append([entry.name, *millions, rate, f"{entry.footprint_bytes / 1e3:.0f}"])
        return lines

    def format_core_table(self) -> list[list[str]]:
        lines = [["layer", "core", "kernel Ki", "neuron Ki", "mean M/s", "peak M/s", "clips within limit"]]
        for entry in self.cores:
            kernel = f"{entry.kernel_memory / speck_limits.KI:g} of {entry.kernel_limit // speck_limits.KI}"
            neuron = f"{entry.neuron_memory / speck_limits.KI:g} of {entry.neuron_limit // speck_limits.KI}"
            mean, peak = f"{entry.mean_load / 1e6:.1f}", f"{entry.peak_load / 1e6:.1f} of {entry.load_limit / 1e6:g}"
            lines.append([entry.name, str(entry.core), kernel, neuron, mean, peak, f"{entry.within_limit:.1%}"])
        return lines


def count_operations(run: Path | str, data: Path | str, split: Split | None = None) -> Operations:
    """For a run's student, spiking or not, on a `split` of `data`: by default test, or val where there is no test.

    Raises `TvtaError` if a Speck encoder does not fit the chip.
    """
    model = Run.open(run).load_model()
    _, clips = select_clips(Path(run), data, split)
    if not (word_clips := [clip for clip in clips if clip.is_word]):
        raise TvtaError(f"{data}: the split contains only negative samples; pass a --split that contains words")
    return measure_operations(model, word_clips)


@torch.inference_mode()
def measure_operations(model: TVTA, clips: Sequence[Clip]) -> Operations:
    layers: dict[str, LayerOperations] = {}
    cores: list[CoreLoad] = []
    frames = model.voxel_config.frames
    if isinstance(model.encoder, SpeckEncoder):
        layers, cores = _measure_cores(model.encoder, model.voxel_config, clips)

    def count_layer(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer = layers.setdefault(name, LayerOperations(name, footprint_bytes=_count_bytes(module)))
        dense, effective = _count_products(module, inputs[0])
        if isinstance(module, ConvNorm):  # a spiking encoder skips frames that cost nothing, but they are part of dense
            dense *= frames / len(inputs[0])
        layer.dense += dense / len(clips)
        if isinstance(module, Synapses) and module is not model.encoder.embedding:
            layer.accumulates += effective / len(clips)
        else:
            layer.multiply_accumulates += effective / len(clips)

    counted = {name: module for name, module in model.named_modules() if isinstance(module, COUNTED_TYPES)}
    hooks = [module.register_forward_pre_hook(partial(count_layer, name)) for name, module in counted.items()]
    for clip in track_progress(clips, "Counting"):
        voxels = torch.from_numpy(clip.compute_voxels(model.voxel_config))
        with record_outputs(model, Neurons) as spikes:
            model.decoder(_encode_every_frame(model.encoder, voxels))
        for name, fired in spikes.items():
            neurons = fired[0].numel()
            layer = layers.setdefault(name, LayerOperations(name, footprint_bytes=fired[0].nbytes, neurons=neurons))
            layer.spike_rate = (layer.spike_rate or 0) + float(fired.sum()) / (frames * neurons * len(clips))
    for hook in hooks:
        hook.remove()
    ordered = [layers[name] for name, _ in model.named_modules() if name in layers]
    return Operations(ordered, _sum_layers("encoder", model, ordered), _sum_layers("decoder", model, ordered), cores)


def _measure_cores(
    encoder: SpeckEncoder, config: VoxelConfig, clips: Sequence[Clip]
) -> tuple[dict[str, LayerOperations], list[CoreLoad]]:
    core_indexes = speck_limits.assign_cores(encoder.geometries, config)
    words = (extract_word_events(clip, config) for clip in track_progress(clips, "Simulating"))
    activity = ChipActivity.measure(Chip(encoder.export_weights(), config), words)
    layers, cores = {}, []
    for index, (geometry, core_index) in enumerate(zip(encoder.geometries, core_indexes, strict=True)):
        name, operations = f"encoder.layers.{index}", activity.operations[:, index]
        neurons = geometry.outputs * geometry.side**2
        layers[name] = LayerOperations(
            name,
            dense=float(config.frames * geometry.inputs * geometry.compute_fan_out().sum()),
            accumulates=float(operations.mean()),
            spike_rate=float(activity.spikes[:, index].mean()) / (config.frames * neurons),
            footprint_bytes=geometry.inputs * geometry.outputs * geometry.kernel**2 + 2 * neurons,  # 8 and 16 bits
            neurons=neurons,
        )
        load = CoreLoad(
            name,
            core_index,
            kernel_memory=geometry.memory.kernel,
            kernel_limit=speck_limits.CORES[core_index].kernel,
            neuron_memory=geometry.memory.neuron,
            neuron_limit=speck_limits.CORES[core_index].neuron,
            mean_load=float(operations.sum() / max(activity.seconds.sum(), 1e-6)),
            peak_load=float(activity.peak_hz[:, index].max()),
            load_limit=speck_limits.CORE_RATE_HZ,
            within_limit=float(activity.is_within_limit[:, index].mean()),
        )
        cores.append(load)
    return layers, cores


def _encode_every_frame(encoder: nn.Module, voxels: Tensor) -> Tensor:
    """Includes empty frames, in which a conventional encoder's biases still cause operations."""
    if not isinstance(encoder, Encoder):
        return encoder(voxels[None])
    frames, indexes = build_frame_windows(voxels[None].float(), encoder.window)
    return encoder.encode(frames[indexes[:, 0]].flatten(1, 2))[:, None]


def _count_products(module: nn.Module, x: Tensor) -> tuple[float, float]:
    """The dense and the effective count of one call."""
    if isinstance(module, nn.RNNBase):  # gated states and their inputs are never exactly zero
        weights = sum(weight.numel() for name, weight in module.named_parameters() if name.startswith("weight"))
        return (len(x) * x.shape[1] * weights,) * 2
    if isinstance(module, Mamba):  # outside its projections: the causal convolution, and three products for each state
        return (len(x) * x.shape[1] * (module.conv1d.weight.numel() + 3 * module.A_log.numel()),) * 2
    layer = module.conv if isinstance(module, ConvNorm) else module
    weight = module.get_deployed_weights()[0] if isinstance(module, Synapses) else layer.get_parameter("weight")

    def count_pairs(inputs: Tensor, weights: Tensor) -> float:
        fan_out = weights.sum(0, keepdim=True, dtype=torch.float32)  # all output channels at once
        if isinstance(layer, nn.Conv1d | nn.Conv2d):
            return float(layer._conv_forward(inputs.float(), fan_out, None).sum(dtype=torch.float64))
        return float(F.linear(inputs.float(), fan_out).sum(dtype=torch.float64))

    return count_pairs(torch.ones_like(x), torch.ones_like(weight)), count_pairs(x != 0, weight != 0)


def _count_bytes(module: nn.Module) -> int:
    if isinstance(module, Synapses):  # each of a channel's neurons has a copy of the shared weights
        return sum(tensor.nbytes for tensor in module.get_deployed_weights())
    state = module.state_dict()
    if isinstance(module, Mamba):  # its projections are counted separately
        state = {key: tensor for key, tensor in state.items() if "_proj." not in key}
    return sum(tensor.nbytes for tensor in state.values())


def _sum_layers(name: str, model: TVTA, layers: Sequence[LayerOperations]) -> LayerOperations:
    members = [layer for layer in layers if layer.name.startswith(f"{name}.")]
    neurons = sum(layer.neurons for layer in members)
    # A spiking encoder is deployed as its layers alone. Any other part also has weights outside of those counted.
    layer_bytes = sum(layer.footprint_bytes for layer in members)
    return LayerOperations(
        name,
        sum(layer.dense for layer in members),
        sum(layer.multiply_accumulates for layer in members),
        sum(layer.accumulates for layer in members),
        sum((layer.spike_rate or 0) * layer.neurons for layer in members) / neurons if neurons else None,
        layer_bytes if neurons else _count_bytes(model.get_submodule(name)),
        neurons,
    )
