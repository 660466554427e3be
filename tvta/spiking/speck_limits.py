"""The hardware limits of SynSense's Speck, and the assignment of layers to its cores. This module needs no torch.

The limits are those of sinabs 3.1, the vendor's library, in `docs/speck` and `sinabs/backend/dynapcnn`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.voxels import VoxelConfig

KI = 1024
SENSOR_PX = 128
POOLING = (1, 2, 4)
STRIDES = (1, 2, 4, 8)
MAX_KERNEL_SIZE = 16
MAX_MAP_SIDE = 64
MAX_CHANNELS = 1024
WEIGHT_RANGE = (-128, 127)
MAX_STATE = 2**15 - 1
CORE_RATE_HZ = 30_000_000  # synaptic operations per second; a higher load on any core stalls the chip
LOAD_WINDOW_US = 40_000  # the sliding window of a core's peak load


class Memory(NamedTuple):
    """In entries: a weight has 8 bits, and a neuron's state 16."""

    kernel: int
    neuron: int


CORES = tuple(
    Memory(kernel * KI, neuron * KI)
    for kernel, neuron in ((16, 64), (16, 64), (16, 64), (32, 32), (32, 32), (64, 16), (64, 16), (16, 16), (16, 16))
)


class Geometry(NamedTuple):
    """A square convolution on a square map."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    input_side: int

    @property
    def padding(self) -> int:
        return (self.kernel - 1) // 2

    @property
    def side(self) -> int:
        """Of the output map."""
        return (self.input_side + 2 * self.padding - self.kernel) // self.stride + 1

    @property
    def memory(self) -> Memory:
        """The chip's addresses round some sizes up to a power of two."""
        kernel = self.inputs * _round_up_to_power_of_two(self.kernel**2) * _round_up_to_power_of_two(self.outputs)
        return Memory(kernel, neuron=self.outputs * _round_up_to_power_of_two(self.side) ** 2)

    def compute_fan_out(self) -> NDArray[np.int64]:
        """[input_side, input_side]: the synaptic operations that one spike causes, by its input position."""
        taps = np.arange(self.input_side)[:, None] + self.padding - self.stride * np.arange(self.side)
        neuron_counts = ((taps >= 0) & (taps < self.kernel)).sum(1)  # along one axis
        return self.outputs * np.outer(neuron_counts, neuron_counts)


@dataclass(frozen=True)
class CoreWeights:
    """One core's parameters. Its neurons fire at `threshold`, reset by subtraction, and are clamped at `-threshold`."""

    geometry: Geometry
    weight: NDArray[np.float32]  # integers up to `threshold`: [outputs, inputs, kernel, kernel]
    threshold: int


def build_layer_chain(sizes: Sequence[tuple[int, int, int]], side: int) -> list[Geometry]:
    """Sequential layers with the (channels, kernel, stride) of `sizes`, on an input of `side` x `side` cells."""
    layers, inputs = [], 2
    for outputs, kernel, stride in sizes:
        layers.append(Geometry(inputs, outputs, kernel, stride, side))
        inputs, side = outputs, layers[-1].side
    return layers


def assign_cores(layers: Sequence[Geometry], voxels: VoxelConfig) -> list[int]:
    """The core of each layer. Raises `TvtaError`, naming the layer and the limit, if `layers` do not fit."""
    _check_sensor(voxels)
    if len(layers) > len(CORES):
        raise TvtaError(f"Speck has {len(CORES)} cores, too few for {len(layers)} layers; shorten model.speck_layers")
    candidate_cores = []
    for index, layer in enumerate(layers):
        _check_layer(index, layer)
        fits = np.less_equal(layer.memory, CORES).all(1)
        candidate_cores.append(np.flatnonzero(fits).tolist())

    layer_of_core: dict[int, int] = {}

    def assign_core(index: int, visited: set[int]) -> bool:
        """Search for an augmenting path of the bipartite matching, which may reassign earlier layers."""
        for core in sorted(candidate_cores[index], key=layer_of_core.__contains__):
            if core not in visited:
                visited.add(core)
                if core not in layer_of_core or assign_core(layer_of_core[core], visited):
                    layer_of_core[core] = index
                    return True
        return False

    for index, layer in enumerate(layers):
        if not assign_core(index, set()):
            kernel, neuron = (f"{entries / KI:g} Ki" for entries in layer.memory)
            requirement, count = f"{kernel} of kernel memory and {neuron} of neuron memory", len(candidate_cores[index])
            cause = f"other layers need all {count} cores that have" if count else "no core has"
            raise _create_limit_error(index, f"needs {requirement}, and {cause} both")
    return sorted(layer_of_core, key=layer_of_core.__getitem__)


def _check_sensor(voxels: VoxelConfig) -> None:
    if voxels.normalize:
        raise TvtaError(
            "Speck cannot centre the mouth or normalize the event density; train with voxels.normalize=false"
        )
    if voxels.sensor_px != SENSOR_PX:
        raise TvtaError(f"Speck's sensor has {SENSOR_PX} pixels per side; train with voxels.sensor_px={SENSOR_PX}")
    if voxels.cell_px not in POOLING:
        raise TvtaError("Speck pools its sensor's pixels by 1, 2 or 4; set voxels.cell_px to one of these")


def _check_layer(index: int, layer: Geometry) -> None:
    if layer.stride not in STRIDES:
        raise _create_limit_error(index, f"has a stride of {layer.stride}, and a core supports 1, 2, 4 or 8")
    for quantity, size, limit in (
        ("a kernel size", layer.kernel, MAX_KERNEL_SIZE),
        ("an output map size", layer.side, MAX_MAP_SIDE),
        ("a channel count", layer.outputs, MAX_CHANNELS),
        ("a kernel memory", layer.memory.kernel, max(core.kernel for core in CORES)),
        ("a neuron memory", layer.memory.neuron, max(core.neuron for core in CORES)),
    ):
        if size > limit:
            raise _create_limit_error(index, f"needs {quantity} of {size:,}, and a core's limit is {limit:,}")


def _create_limit_error(index: int, cause: str) -> TvtaError:
    return TvtaError(f"layer {index} does not fit Speck: it {cause}; change model.speck_layers and train again")


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
