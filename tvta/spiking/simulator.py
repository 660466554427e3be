"""An event-driven simulation of a Speck core: each input spike updates all the neurons in its fan-out.

A spike list is an int32 array [spikes, 4] in arrival order, with the columns time, row, column and channel. An output
spike has the time of the input spike that caused it, so the time may be in any unit.
"""

import numpy as np
from numpy.typing import NDArray

from tvta.jit.compiler import run_kernel
from tvta.jit.language import INDEX, INT32, Arguments, Variable, constant, loop, maximum, minimum, where
from tvta.jit.loops import LANES
from tvta.jit.masks import iterate_true_lanes
from tvta.spiking.speck_limits import CoreWeights

Spikes = NDArray[np.int32]


class Core:
    """One layer's neurons. Their states start at zero and persist between calls."""

    def __init__(self, layer: CoreWeights) -> None:
        self.geometry, self._threshold = layer.geometry, float(layer.threshold)
        assert self.geometry.outputs % LANES == 0
        self._taps = layer.weight.transpose(1, 2, 3, 0).astype(np.float32, "C")  # [inputs, kernel, kernel, outputs]
        self._states = np.zeros((self.geometry.side, self.geometry.side, self.geometry.outputs), np.float32)
        # Each output spike consumes one threshold of charge, which bounds the output count.
        self._max_outputs_per_input = float(self._taps.clip(min=0).sum((1, 2, 3)).max()) / layer.threshold

    def reset(self) -> None:
        self._states.fill(0)

    def run(self, inputs: Spikes) -> Spikes:
        """The output spikes, in order. The kernel does not check that `inputs` lie within the input map."""
        capacity = int(len(inputs) * self._max_outputs_per_input) + self._states.size
        outputs, output_count = np.empty((capacity, 4), np.int32), np.zeros(1, np.int64)
        geometry = self.geometry
        run_kernel(
            _simulate_core,
            geometry.kernel,
            geometry.stride,
            inputs=np.ascontiguousarray(inputs, np.int32),
            input_count=len(inputs),
            outputs=outputs,
            output_count=output_count,
            taps=self._taps,
            states=self._states,
            threshold=self._threshold,
            padding=geometry.padding,
            side=geometry.side,
            channels=geometry.outputs,
        )
        return outputs[: output_count[0]]


def _simulate_core(a: Arguments, kernel: int, stride: int) -> None:
    """FP32 represents the chip's integers exactly."""
    count = Variable(constant(0, INDEX))
    for index in loop(0, a.input_count):
        time, y, x, source = (a.inputs.load(4 * index + field).to(INDEX) for field in range(4))
        y, x = y + a.padding, x + a.padding
        top, left = (maximum(position - kernel + stride, 0) // stride for position in (y, x))
        bottom, right = (minimum(position // stride + 1, a.side) for position in (y, x))
        for row in loop(top, bottom):
            for column in loop(left, right):
                weights = a.taps + ((source * kernel + y - row * stride) * kernel + x - column * stride) * a.channels
                states = a.states + (row * a.side + column) * a.channels
                for channel in loop(0, a.channels, LANES):
                    potential = states.load(channel, LANES) + weights.load(channel, LANES)
                    fires = potential >= a.threshold
                    states.store(channel, where(fires, potential - a.threshold, maximum(potential, -a.threshold)))
                    for lane in iterate_true_lanes(fires):
                        for field, value in enumerate((time, row, column, channel + lane)):
                            a.outputs.store(4 * count.value + field, value.to(INT32))
                        count.value += 1
    a.output_count.store(0, count.value)


def add_counts(spikes: Spikes, counts: NDArray[np.float32]) -> None:
    """Add each spike to the contiguous `counts` [times, rows, columns, channels]."""
    np.add.at(counts.reshape(-1), np.ravel_multi_index(tuple(spikes.T), counts.shape), np.float32(1))
