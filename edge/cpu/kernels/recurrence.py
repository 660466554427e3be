"""A bidirectional GRU or LSTM layer, with one task for each direction of each sequence."""

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels.elementwise import make_contiguous, quantize
from edge.cpu.kernels.matmul import PackedMatrix, Tile, add_products, create_accumulators, scale_sums
from edge.cpu.kernels.plan import Plan
from edge.cpu.kernels.targets import Target
from edge.ops import Layer
from edge.ops.recurrence import DIRECTIONS
from tvta.jit.functions import sigmoid, tanh
from tvta.jit.language import FLOAT, INT8, Arguments, Value, constant, loop, where

HIDDEN_MULTIPLE = 16  # a multiple of every target's lane count
GRU_GATES = 3


class RecurrenceKernel:
    def __init__(self, target: Target, layer: Layer, x_scale: NDArray | float = 1.0, **parameters: NDArray) -> None:
        self._hidden = hidden = layer.settings["hidden"]
        self._gates = len(parameters["bias_fwd"]) // hidden
        # A panel contains all gates of `units` hidden units, enough to hide the latency of the accumulation.
        units = target.lanes * (2 if target.tile_vectors > 2 and hidden % (2 * target.lanes) == 0 else 1)

        def interleave_gates(pattern: str) -> NDArray:
            """Join both directions of the parameter `pattern` [..., gates * hidden], with columns in panel order."""
            arrays = [parameters[pattern.format(direction)] for direction in DIRECTIONS]
            split = [array.reshape(*array.shape[:-1], self._gates, -1, units).swapaxes(-3, -2) for array in arrays]
            stacked = np.stack(split, -4)  # [..., direction, panel, gate, unit]
            return stacked.reshape(*arrays[0].shape[:-1], -1)

        vectors = self._gates * units // target.lanes
        self._matrix = PackedMatrix(target, interleave_gates("weights_{}"), layer.precision == "int4", vectors)
        gains = x_scale * interleave_gates("weights_{}_scales") if layer.is_quantized else 1.0
        self._constants = self._matrix.build_arguments(gains, interleave_gates("bias_{}"))
        self._constants["state_scale"] = float(x_scale)

    def __call__(self, plan: Plan, gates: NDArray[np.float32]) -> NDArray[np.float32]:
        """[T, batch, 2 * gates * hidden] to [T, batch, 2 * hidden]."""
        steps, batch, columns = gates.shape
        assert columns == 2 * self._gates * self._hidden
        x, y = make_contiguous(plan, gates), plan.allocate_array((steps, batch, 2 * self._hidden), np.float32)
        states = {name: plan.allocate_scratch(self._hidden, np.float32) for name in ("h", "c", "left")}
        sizes = {"steps": steps, "sequences": 2 * batch, "hidden": self._hidden, "cells": self._matrix.segment_cells}
        arguments = states | sizes | self._constants
        plan.launch(_run_sequence, self._matrix.tile, self._gates, task_count=2 * batch, x=x, y=y, **arguments)
        return y


def _run_sequence(a: Arguments, target: Target, tile: Tile, gates: int) -> None:
    lanes, direction = target.lanes, a.task_index % 2
    gate_vectors = tile.vectors // gates
    units = gate_vectors * lanes
    update_cell = _update_gru_cell if gates == GRU_GATES else _update_lstm_cell
    for unit in loop(0, a.hidden, lanes):
        for state in (a.h, a.c):
            state.store(unit, constant(0, FLOAT, lanes))
    for step in loop(0, a.steps):
        row = where(direction > 0, a.steps - 1 - step, step) * a.sequences + a.task_index
        for unit in loop(0, a.hidden, lanes):
            h = a.h.load(unit, lanes)
            left = h if tile.operand_type == "float32" else quantize(h, a.state_scale, target.zero_point).to(INT8)
            a.left.view(left.dtype).store(unit, left)
        for offset in loop(0, a.hidden, units):
            # Alternate the order, so that each step starts with the weights that are still in the L1 cache.
            first = where(step % 2 > 0, a.hidden - units - offset, offset)
            column, accumulators = (direction * a.hidden + first) * gates, create_accumulators(target, tile, 1)
            add_products(target, tile, accumulators, [a.left], a.weights + column * a.cells, a.cells)
            products = [scale_sums(a, tile, total.value, column + k * lanes) for k, total in enumerate(accumulators[0])]
            for vector in range(gate_vectors):
                unit = first + vector * lanes
                input_gates = [a.x.load((row * gates + gate) * a.hidden + unit, lanes) for gate in range(gates)]
                h = update_cell(a, unit, input_gates, products[vector::gate_vectors])
                a.h.store(unit, h)
                a.y.store(row * a.hidden + unit, h)


def _update_gru_cell(a: Arguments, unit: Value, input_gates: list[Value], recurrent: list[Value]) -> Value:
    r, z = (sigmoid(input_gates[gate] + recurrent[gate]) for gate in (0, 1))
    n = tanh(input_gates[2] + r * recurrent[2])
    return n + z * (a.h.load(unit, n.lanes) - n)


def _update_lstm_cell(a: Arguments, unit: Value, input_gates: list[Value], recurrent: list[Value]) -> Value:
    i, f, g, o = (x + h for x, h in zip(input_gates, recurrent, strict=True))
    c = sigmoid(f) * a.c.load(unit, f.lanes) + sigmoid(i) * tanh(g)
    a.c.store(unit, c)
    return sigmoid(o) * tanh(c)
