"""A Speck encoder simulated event by event, as the chip runs it, and the resulting load on each core."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tvta.data.dataset import Clip
from tvta.events import Events
from tvta.spiking.simulator import Core, Spikes, add_counts
from tvta.spiking.speck_limits import CORE_RATE_HZ, LOAD_WINDOW_US, CoreWeights, Geometry
from tvta.voxels import VoxelConfig


class Chip:
    """The sensor's crop and pooling, then the cores.

    Each core processes its spikes in arrival order, so simulating the cores sequentially gives the same result as
    running them concurrently. Spikes have no latency, and none is dropped.
    """

    def __init__(self, layers: Sequence[CoreWeights], config: VoxelConfig) -> None:
        self.layers, self.config = layers, config
        self.cores = [Core(layer) for layer in layers]

    @classmethod
    def from_nir(cls, path: Path, config: VoxelConfig) -> "Chip":
        """The chip that a Speck bundle's NIR file describes."""
        import nir

        graph, layers = nir.read(path), []
        successor, name = dict(graph.edges), "input"
        while successor[name] != "output":
            convolution, name = graph.nodes[successor[name]], successor[successor[name]]
            outputs, inputs, kernel, _ = convolution.weight.shape
            stride, side = int(convolution.stride[0]), int(convolution.input_shape[0])
            geometry, threshold = Geometry(inputs, outputs, kernel, stride, side), graph.nodes[name].v_threshold.flat[0]
            layers.append(CoreWeights(geometry, convolution.weight, int(threshold)))
        return cls(layers, config)

    def run(self, word: Events, reset_states: bool = True) -> list[Spikes]:
        """The first core's input spikes, then each core's output spikes, for events on the model's sensor.

        Times are in microseconds since the word's first event. Unless `reset_states`, the neurons keep their states.
        """
        spikes = [self._crop_and_pool_events(word)]
        for core in self.cores:
            if reset_states:
                core.reset()
            spikes.append(core.run(spikes[-1]))
        return spikes

    def encode(self, word: Events, reset_states: bool = True) -> NDArray[np.float32]:
        """The last core's spikes for `word`, counted into the decoder's input [T, 1, locations, channels]."""
        last = self.cores[-1].geometry
        counts = np.zeros((self.config.frames, last.side, last.side, last.outputs), np.float32)
        by_frame = self.run(word, reset_states)[-1]
        by_frame[:, 0] //= self.config.bin_us
        add_counts(by_frame, counts)
        return counts.reshape(len(counts), 1, -1, last.outputs)

    def _crop_and_pool_events(self, word: Events) -> Spikes:
        """The events that `voxelize` would count, in their order."""
        config = self.config
        if not len(word):
            return np.zeros((0, 4), np.int32)
        elapsed_us = word.t_us - word.t_us.min()
        cells = (np.stack([word.y, word.x], 1) - config.margin_px) // config.cell_px
        is_inside = (elapsed_us < config.frames * config.bin_us) & ((cells >= 0) & (cells < config.side)).all(1)
        spikes = np.column_stack([elapsed_us, cells, word.on])[is_inside].astype(np.int32)
        return spikes[np.argsort(spikes[:, 0], kind="stable")]


def extract_word_events(clip: Clip, config: VoxelConfig) -> Events:
    return clip.get_localization(config).apply(clip.read_events(), config)


@dataclass(frozen=True)
class ChipActivity:
    """The load and the output of each core for each word. All but `seconds` are [words, cores]."""

    operations: NDArray[np.int64]  # synaptic operations, those of zero weights included
    peak_hz: NDArray[np.float64]  # their maximum rate over a sliding window
    spikes: NDArray[np.int64]  # output spike counts
    seconds: NDArray[np.float64]  # [words]: from the first event to the last

    @classmethod
    def measure(cls, chip: Chip, words: Iterable[Events]) -> "ChipActivity":
        fan_outs = [core.geometry.compute_fan_out() for core in chip.cores]
        operations, peaks, spike_counts, seconds = [], [], [], []
        for word in words:
            spikes = chip.run(word)
            times_us, rows, columns, _ = zip(*(inputs.T for inputs in spikes[:-1]), strict=True)  # by core
            costs = [fan_out[y, x] for fan_out, y, x in zip(fan_outs, rows, columns, strict=True)]
            operations.append([core_costs.sum() for core_costs in costs])
            peaks.append(list(map(find_peak_window_load, times_us, costs)))
            spike_counts.append([len(outputs) for outputs in spikes[1:]])
            seconds.append(spikes[0][:, 0].max(initial=0) / 1e6)
        peak_hz = np.array(peaks) * 1e6 / LOAD_WINDOW_US
        return cls(np.array(operations), peak_hz, np.array(spike_counts), np.array(seconds))

    @property
    def is_within_limit(self) -> NDArray[np.bool_]:
        return self.peak_hz <= CORE_RATE_HZ


def find_peak_window_load(times_us: NDArray[np.int32], costs: NDArray[np.int64]) -> int:
    """The greatest sum of `costs` within any `LOAD_WINDOW_US`. The times are sorted."""
    totals = np.concatenate([[0], costs.cumsum()])
    ends = np.searchsorted(times_us, times_us + LOAD_WINDOW_US)  # of the window that starts at each spike
    return int((totals[ends] - totals[:-1]).max(initial=0))
