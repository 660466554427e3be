"""Quantized layers in standard ONNX, with the arithmetic of TVTA's CPU kernels.

A Q/DQ graph sums dequantized values, which rounds each term. A result near a rounding boundary then gets another
quantized value than in the kernels, and later layers amplify the difference. Here the quantized values themselves are
multiplied and summed, which float32 does exactly up to 2^24, and only the sum is scaled.
"""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from edge.cpu.fp16_emulation import convert_to_fp32
from edge.graph import GraphEditor, inline_functions
from edge.ops import Layer
from edge.ops.bodies import parse_nodes
from edge.ops.convolution import CONVOLUTION
from edge.ops.embedding import EMBEDDING

FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE


def lower_to_integer_sums(model: ModelProto) -> ModelProto:
    """`model` in standard ONNX, with exact sums in each quantized layer, and FP16 treated as the CPU backend does."""
    has_int8 = any(tensor.data_type == TensorProto.INT8 for tensor in model.graph.initializer)
    model = convert_to_fp32(model, keep_rounding=not has_int8)
    editor = GraphEditor(model)
    for node in model.graph.node:
        layer = Layer.from_node(node)
        if not (layer and layer.is_quantized and layer.op.weights):
            editor.copy_node(node)
        elif layer.op in (CONVOLUTION, EMBEDDING):
            editor.add_layer(_fold_scales(editor, editor.unpack_weights(layer)), _write_convolution)
        else:
            editor.add_layer(editor.unpack_weights(layer), _write_matmul)
    return inline_functions(editor.build_model())


def _fold_scales(editor: GraphEditor, layer: Layer) -> Layer:
    """Move the scales into the inputs `gains` and `offsets` [channels, 1, 1], as the kernels' `Epilogue` does."""
    x_scale, weights_scales, shortcut_scale, y_scale, bias = (
        editor.get_array(layer.inputs[name]) if name in layer.inputs else np.float32(1)
        for name in ("x_scale", "weights_scales", "shortcut_scale", "y_scale", "bias")
    )
    scales = {"x_scale": np.float32(1), "y_scale": np.float32(1), "shortcut_scale": shortcut_scale / y_scale}
    values = {name: scale for name, scale in scales.items() if name in layer.inputs}
    for name, vector in (("gains", x_scale * weights_scales / y_scale), ("offsets", bias / y_scale)):
        values[name] = vector.astype(np.float64).reshape(-1, 1, 1)
    return layer.with_inputs(
        {name: editor.add_constant(f"{layer.name}:{name}", value) for name, value in values.items()}
    )


def _write_convolution(layer: Layer, product: NodeProto) -> list[NodeProto]:
    """The multiplication and the addition are in float64, so they round once, as a fused multiply-add does."""
    (x, *_), (y,) = product.input, product.output
    product.input[:], product.output[:] = [x, "weights_float"], ["integer_sums"]
    rescaling = f"""
        wide_sums = Cast <to = {DOUBLE}> (integer_sums)
        scaled_sums = Mul (wide_sums, gains)
        biased_sums = Add (scaled_sums, offsets)
        {y} = Cast <to = {FLOAT}> (biased_sums)
    """
    return [*parse_nodes(f"weights_float = Cast <to = {FLOAT}> (weights)"), product, *parse_nodes(rescaling)]


def _write_matmul(layer: Layer, product: NodeProto) -> list[NodeProto]:
    (x, weights), (y,) = product.input, product.output
    return parse_nodes(f"""
        {y}_zero = Constant <value = int8 {{0}}> ()
        {y}_quantized = QuantizeLinear ({x}, x_scale, {y}_zero)
        {y}_left = Cast <to = {FLOAT}> ({y}_quantized)
        {y}_right = Cast <to = {FLOAT}> ({weights})
        {y}_sums = MatMul ({y}_left, {y}_right)
        {y}_gains = Mul (x_scale, {weights}_scales)
        {y} = Mul ({y}_sums, {y}_gains)
    """)
