"""The epilogue of a convolution: scaling, bias, shortcut, ReLU and quantization of its sums."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels.matmul import PackedMatrix, Tile, scale_sums
from edge.ops import Layer
from edge.ops.layer import INT8_MAX
from tvta.jit.language import FLOAT, INT32, Arguments, Value, Variable, maximum, minimum, when


class Epilogue:
    def __init__(
        self,
        layer: Layer,
        matrix: PackedMatrix,
        bias: NDArray,
        x_scale: NDArray | float = 1.0,
        weights_scales: NDArray | float = 1.0,
        shortcut_scale: NDArray | float = 1.0,
        y_scale: NDArray | float = 1.0,
    ) -> None:
        self.dtype = np.int8 if layer.outputs_quantized else np.float32
        minimum_value = -INT8_MAX - 1.0 if layer.outputs_quantized else -np.inf
        self._constants = matrix.build_arguments(x_scale * weights_scales / y_scale, bias / y_scale) | {
            "has_shortcut": int("shortcut" in layer.inputs),
            "shortcut_gain": float(shortcut_scale / y_scale),
            "minimum_value": 0.0 if layer.settings["relu"] else minimum_value,
            "columns": matrix.columns,
        }

    def build_arguments(self, y: NDArray, shortcut: NDArray) -> dict[str, Any]:
        """`y` and `shortcut` are [frames, side, side, channels]. A layer without a shortcut input never reads it."""
        return self._constants | {"y": y, "shortcut": shortcut, "out_side": y.shape[1]}


def store_sums(a: Arguments, tile: Tile, pixel: Value, column: Value, sums: Value) -> None:
    offset = pixel * a.columns + column
    result = Variable(scale_sums(a, tile, sums, column))
    with when(a.has_shortcut > 0):
        result.value += a.shortcut.load(offset, sums.lanes).to(FLOAT) * a.shortcut_gain
    y = maximum(result.value, a.minimum_value)
    a.y.store(offset, y if a.y.dtype == FLOAT else minimum(y, INT8_MAX).to(INT32).to(a.y.dtype))
