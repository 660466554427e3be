"""Mamba's causal convolution and its selective scan, in FP32. Sequences are [T, batch, inner]."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels.elementwise import view_as_rows
from edge.cpu.kernels.plan import Plan, allocate_aligned
from edge.cpu.kernels.targets import Target
from edge.ops import Layer
from tvta.jit.functions import LOG2_E, exp2, sigmoid, softplus
from tvta.jit.language import FLOAT, Arguments, Variable, constant, loop, maximum, minimum, vector_loop

SCAN_CHANNELS = 256  # per task
MAX_UNROLLED_STATES = 16
Floats = NDArray[np.float32]


def launch_causal_convolution(plan: Plan, x: Floats, taps: Floats, bias: Floats) -> Floats:
    steps, batch, inner = x.shape
    y = plan.allocate_array(x.shape, np.float32)
    arguments = _describe_rows(plan, x=x) | {"taps": taps, "width": len(taps), "bias": bias}
    plan.launch(_convolve_step, task_count=steps, y=y, batch=batch, inner=inner, **arguments)
    return y


def _convolve_step(a: Arguments, target: Target) -> None:
    step = a.task_index
    for row in loop(step * a.batch, (step + 1) * a.batch):
        for index, lanes in vector_loop(a.inner, target.lanes):
            total = Variable(a.bias.load(index, lanes))
            for tap in loop(maximum(a.width - 1 - step, 0), a.width):
                source_row = row - (a.width - 1 - tap) * a.batch
                x = a.x.load(source_row * a.x_pitch + index, lanes)
                total.value += x * a.taps.load(tap * a.inner + index, lanes)
            a.y.store(row * a.inner + index, total.value * sigmoid(total.value))


class SelectiveScanKernel:
    def __init__(self, target: Target, layer: Layer, A: Floats, D: Floats) -> None:
        self._states, inner = A.shape
        vectorized_channels = inner - inner % target.lanes
        # In access order: [vectors, states, lanes], followed by [remaining channels, states].
        vectors = A[:, :vectorized_channels].reshape(self._states, -1, target.lanes).swapaxes(0, 1)
        rates = allocate_aligned(A.size, np.float32)
        rates[:] = LOG2_E * np.concatenate([vectors.ravel(), A[:, vectorized_channels:].T.ravel()])
        self._constants: dict[str, Any] = {"rates": rates, "D": np.array(D), "inner": inner}

    def __call__(self, plan: Plan, u: Floats, delta: Floats, B: Floats, C: Floats, z: Floats) -> Floats:
        steps, batch, inner = u.shape
        y, rows = plan.allocate_array(u.shape, np.float32), _describe_rows(plan, u=u, delta=delta, B=B, C=C, z=z)
        h = plan.allocate_scratch(SCAN_CHANNELS * self._states, np.float32)
        arguments = rows | self._constants | {"y": y, "h": h, "steps": steps, "batch": batch}
        plan.launch(_scan_channels, self._states, task_count=batch * math.ceil(inner / SCAN_CHANNELS), **arguments)
        return y


def _scan_channels(a: Arguments, target: Target, state_size: int) -> None:
    first = a.task_index // a.batch * SCAN_CHANNELS
    for index in loop(0, SCAN_CHANNELS * state_size, target.lanes):
        a.h.store(index, constant(0, FLOAT, target.lanes))
    for row in loop(a.task_index % a.batch, a.steps * a.batch, a.batch):
        B, C = a.B + row * a.B_pitch, a.C + row * a.C_pitch
        for channel, lanes in vector_loop(minimum(a.inner - first, SCAN_CHANNELS), target.lanes):
            index = first + channel
            u, z = a.u.load(row * a.u_pitch + index, lanes), a.z.load(row * a.z_pitch + index, lanes)
            step = softplus(a.delta.load(row * a.delta_pitch + index, lanes))
            scaled_input, readout = step * u, Variable(u * a.D.load(index, lanes))
            states, rates = a.h + channel * state_size, a.rates + index * state_size
            iterate = range if state_size <= MAX_UNROLLED_STATES else loop
            for n in iterate(0, state_size):
                decay = exp2(step * rates.load(n * lanes, lanes))
                h = decay * states.load(n * lanes, lanes) + B.load(n) * scaled_input
                states.store(n * lanes, h)
                readout.value += C.load(n) * h
            a.y.store(row * a.inner + index, readout.value * z * sigmoid(z))


def _describe_rows(plan: Plan, **sequences: Floats) -> dict[str, Any]:
    """Pass each of `sequences` with its row pitch, so that a slice of a wider array needs no copy."""
    arguments: dict[str, Any] = {}
    for name, sequence in sequences.items():
        rows = view_as_rows(plan, sequence)
        arguments |= {name: rows, f"{name}_pitch": rows.strides[0] // rows.itemsize}
    return arguments
