"""Quantizes a graph's layers to INT8 or INT4 weights. Each op declares which of its inputs can be quantized."""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from edge.graph import GraphEditor, list_layers
from edge.ops import Layer
from edge.ops.bodies import INT4_MAX, pack_nibbles
from edge.ops.layer import INT8_MAX, LayerPrecision
from edge.ops.quantization import DEQUANTIZE, QUANTIZE
from edge.weights import StoredArrays, create_external_tensor, detach_weights

MIN_SCALE = 2.0**-20  # an all-zero channel or layer still needs a positive scale
CLIPPING_RATIOS = np.linspace(0.4, 1, 13)  # candidate INT4 ranges, as fractions of a column's maximum
CLIPPING_ROWS = 256  # the rows of a matrix on which the ratios are compared

Ranges = dict[str, float]  # for each activation, the magnitude that INT8_MAX represents
Precisions = Mapping[str, LayerPrecision]  # of the layers to quantize, by name


def list_quantizable_layers(model: ModelProto) -> list[Layer]:
    return [layer for layer in list_layers(model) if layer.min_precision in ("int8", "int4")]


def list_activations(model: ModelProto) -> list[str]:
    """The tensors that a `Quantizer` needs ranges for."""
    layers = list_quantizable_layers(model)
    inputs = [tensor for layer in layers if not layer.op.x_range for tensor in layer.variable_inputs.values()]
    return list(dict.fromkeys([*inputs, *(layer.output for layer in layers if layer.op.can_output_quantized)]))


class Quantizer:
    """Builds any mix of precisions from one graph. Large weights are external tensors, with values in `arrays`."""

    def __init__(self, model: ModelProto, ranges: Ranges) -> None:
        self._quantized_weights: dict[str, NDArray] = {}  # a cache of each weight's values and scales
        self._model = detach_weights(model)
        self.arrays = ChainMap(self._quantized_weights, StoredArrays(model))  # type: ignore[arg-type]
        self.layers = {layer.name: layer for layer in list_quantizable_layers(model)}
        counts = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
        self.sizes = {name: sum(counts[each.inputs[w]] for w in each.op.weights) for name, each in self.layers.items()}
        # A block's shortcut and its output share one scale, so the identity path is rounded only once.
        groups: dict[str, set[str]] = {}
        for layer in self.layers.values():
            if shortcut := layer.inputs.get("shortcut"):
                groups[layer.output] = groups.setdefault(shortcut, {shortcut})
                groups[shortcut].add(layer.output)
        self._ranges = ranges | {name: max(ranges[each] for each in group) for name, group in groups.items()}

    def quantize(self, precisions: Precisions) -> ModelProto:
        """The graph with each named layer at its precision, and all others unchanged."""
        editor, layers = GraphEditor(self._model), list_layers(self._model)
        float_inputs = {tensor for layer in layers if layer.name not in precisions for tensor in layer.inputs.values()}
        is_rectified = {layer.output: layer.settings.get("relu", 0) for layer in layers}
        quantized: dict[str, str] = {}  # from a float tensor's name to its INT8 tensor's

        def add_scale(tensor: str, magnitude: float | None = None) -> str:
            return editor.add_constant(f"{tensor}:scale", _compute_scale(magnitude or self._ranges[tensor], INT8_MAX))

        def get_quantized_tensor(tensor: str) -> str:
            if tensor not in quantized:
                inputs, settings = {"x": tensor, "y_scale": add_scale(tensor)}, {"relu": is_rectified.get(tensor, 0)}
                quantized[tensor] = editor.add_layer(
                    Layer(QUANTIZE, tensor, inputs, f"{tensor}:codes", settings, "int8")
                )
            return quantized[tensor]

        for node in self._model.graph.node:
            layer = Layer.from_node(node)
            if not layer or layer.name not in precisions:
                editor.copy_node(node)
                continue
            if layer.op.x_range:
                inputs = {"x_scale": add_scale(layer.name, layer.op.x_range)}
            else:
                inputs = {f"{name}_scale": add_scale(tensor) for name, tensor in layer.variable_inputs.items()}
            if layer.op.accepts_quantized:
                inputs |= {name: get_quantized_tensor(tensor) for name, tensor in layer.variable_inputs.items()}
            layer = replace(layer.with_inputs(inputs), precision=precisions[layer.name])
            for name in layer.op.weights:
                layer = layer.with_inputs(self._quantize_weights(editor, layer, name))
            if layer.op.can_output_quantized and layer.output not in float_inputs:
                output, y_scale = layer.output, add_scale(layer.output)
                quantized[output] = editor.add_layer(
                    replace(layer.with_inputs({"y_scale": y_scale}), output=f"{output}:codes")
                )
                layer = Layer(
                    DEQUANTIZE, output, {"x": quantized[output], "x_scale": y_scale}, output, precision="int8"
                )
            editor.add_layer(layer)
        return editor.build_model()

    def _quantize_weights(self, editor: GraphEditor, layer: Layer, name: str) -> dict[str, str]:
        """The inputs, quantized values and scales, that replace the weight `name` of `layer`."""
        inputs = {role: f"{layer.name}.{role}:{layer.precision}" for role in (name, f"{name}_scales")}
        quantized, scales = inputs.values()
        if quantized not in self._quantized_weights:
            weights = self.arrays[layer.inputs[name]]
            if layer.precision == "int4":
                self._quantized_weights[quantized], self._quantized_weights[scales] = _quantize_int4(weights)
            else:
                min_scales = 0.0
                if layer.op.can_output_quantized:  # the bias must fit an int32, in units of both scales
                    bias, x_scale = self.arrays[layer.inputs["bias"]], editor.get_array(layer.inputs["x_scale"])
                    min_scales = np.abs(bias) / (x_scale * 2.0**30)
                self._quantized_weights[quantized], self._quantized_weights[scales] = _quantize_int8(
                    weights, layer.op.weights[name], min_scales
                )
        editor.constants[quantized] = create_external_tensor(
            quantized, self._quantized_weights[quantized].shape, np.dtype(np.int8)
        )
        return inputs | {f"{name}_scales": editor.add_constant(scales, self._quantized_weights[scales])}


def _compute_scale(magnitude: NDArray | float, max_value: int) -> NDArray[np.float32]:
    """The scale is exact in FP16, so converting the graph to FP16 does not change it."""
    return np.maximum(np.divide(magnitude, max_value), MIN_SCALE).astype(np.float16).astype(np.float32)


def _quantize_int8(weights: NDArray, axis: int, min_scales: NDArray | float) -> tuple[NDArray[np.int8], NDArray]:
    """The quantized values, and a scale for each output channel along `axis`."""
    reduced_axes = tuple(each for each in range(weights.ndim) if each != axis)
    scales = _compute_scale(np.maximum(np.abs(weights).max(reduced_axes), min_scales * INT8_MAX), INT8_MAX)
    return _quantize_values(weights, np.expand_dims(scales, reduced_axes), INT8_MAX).astype(np.int8), scales


def _quantize_int4(matrix: NDArray) -> tuple[NDArray[np.int8], NDArray]:
    """The packed values, and for each column the scale with the minimum rounding and clipping error."""
    candidates = _compute_scale(CLIPPING_RATIOS[:, None] * np.abs(matrix).max(0), INT4_MAX)  # [ratios, columns]
    sample = matrix[:: max(1, len(matrix) // CLIPPING_ROWS)]
    errors = [np.square(_quantize_values(sample, scales, INT4_MAX) * scales - sample).sum(0) for scales in candidates]
    scales = np.choose(np.argmin(errors, 0), candidates)
    return pack_nibbles(_quantize_values(matrix, scales, INT4_MAX).astype(np.int8)), scales


def _quantize_values(weights: NDArray, scales: NDArray, max_value: int) -> NDArray:
    return np.rint(weights / scales).clip(-max_value, max_value)
