"""Runs a graph in ONNX Runtime, with each quantized layer lowered to integer nodes.

ONNX Runtime would run the stored Q/DQ nodes in floating point. Its integer kernels require uint8 activations, with zero
point 0 for counts and ReLU outputs, and 128 otherwise. Weights and scales are unchanged.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.external_data_helper import uses_external_data

from edge.graph import Arrays, GraphEditor, get_dtype, inline_functions
from edge.onnx_runtime import detect_int8_saturation, open_session
from edge.ops import Layer, Op
from edge.ops.bodies import get_quantized_name, parse_nodes
from edge.ops.convolution import CONVOLUTION
from edge.ops.embedding import EMBEDDING, compute_folded_pads
from edge.ops.layer import INT8_MAX
from edge.ops.linear import LINEAR
from edge.ops.quantization import DEQUANTIZE, QUANTIZE
from edge.ops.recurrence import GRU, LSTM
from tvta.voxels import Voxels

CONTRIB = "com.microsoft"
# A uint8 with this zero point stores a residual branch's quantized values from -127 to BRANCH_MAX. Lower values cannot
# pass the ReLU. Higher values saturate the sum, unless the shortcut is negative: see `_add_branch_overflow`.
BRANCH_ZERO_POINT = 127
BRANCH_MAX = 255 - BRANCH_ZERO_POINT
MIN_BIAS = -1.5 * 2**30  # below any calibrated bias; no sum of products can cancel it or overflow int32 with it
CHANNELS_LAST, CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


class OnnxRuntimeSession:
    def __init__(self, model: ModelProto, arrays: Arrays, threads: int | None) -> None:
        editor = _IntegerEditor(model, arrays)
        for node in model.graph.node:
            layer = Layer.from_node(node)
            if layer and layer.is_quantized and layer.op in LOWERINGS:
                LOWERINGS[layer.op](editor, layer)
            else:
                editor.copy_node(node)
        lowered = inline_functions(editor.build_model())
        external = filter(uses_external_data, lowered.graph.initializer)
        weights = {tensor.name: editor.get_array(tensor.name) for tensor in external}
        self._session = open_session(lowered, threads, weights)
        self._converters = editor.converters
        self.inputs = [entry.name for entry in model.graph.input]
        self.outputs = [entry.name for entry in model.graph.output]

    def run(self, *inputs: NDArray) -> Sequence[NDArray]:
        """Map one array per name in `self.inputs` to one array per name in `self.outputs`."""
        feed = {name: self._converters[name](x) for name, x in zip(self.inputs, inputs, strict=True)}
        return self._session.run(None, feed)


class _IntegerEditor(GraphEditor):
    def __init__(self, source: ModelProto, arrays: Arrays) -> None:
        super().__init__(source, arrays)
        self.zero_points: dict[str, int] = {}  # of each quantized tensor
        self.converters: dict[str, Callable[[NDArray], NDArray]] = {  # for each graph input
            entry.name: partial(np.asarray, dtype=get_dtype(entry), order="C") for entry in self.inputs
        }

    def add_qparams(self, scale: str, zero_point: int) -> list[str]:
        """Return the scale and zero point inputs of a quantized ONNX node."""
        return [scale, self.add_constant("zero", np.uint8(zero_point))]

    def get_operand(self, layer: Layer, name: str) -> list[str]:
        """Return the quantized input `name` of `layer`, with its scale and zero point."""
        tensor = layer.inputs[name]
        return [tensor, *self.add_qparams(layer.inputs[f"{name}_scale"], self.zero_points[tensor])]

    def add_output_qparams(self, layer: Layer) -> list[str]:
        """Return the scale and zero point of the output. Saturation at zero point 0 implements the ReLU."""
        self.zero_points[layer.output] = 0 if layer.settings["relu"] else 128
        return self.add_qparams(layer.inputs["y_scale"], self.zero_points[layer.output])

    def add_layer_output(self, layer: Layer, quantized: str) -> None:
        """Make `quantized` the output of `layer`. After a ReLU, clip it from 255 to the stored graph's limit of 127."""
        if layer.settings["relu"]:
            self.add_node("Clip", [quantized, "", self.add_constant("maximum", np.uint8(INT8_MAX))], layer.output)
        else:
            self.add_node("Identity", [quantized], layer.output)

    def add_convolution(self, layer: Layer, x: list[str], qparams: list[str], **geometry: Any) -> str:
        return self.add_node("QLinearConv", [*x, *self.add_conv_parameters(layer, qparams)], **geometry)

    def add_conv_parameters(self, layer: Layer, qparams: list[str], bias_offset: float = 0.0) -> list[str]:
        """The inputs of a QLinearConv that follow `x`, its scale and its zero point. `bias_offset` is a real value."""
        scales = self.get_array(layer.inputs["weights_scales"])
        real_bias = self.get_array(layer.inputs["bias"]).astype(np.float64) + bias_offset
        bias = np.rint(real_bias / (self.get_array(layer.inputs["x_scale"]) * scales)).clip(min=MIN_BIAS)
        zeros = self.add_constant("zeros", np.zeros(len(scales), np.int8))
        weights = [layer.inputs["weights"], layer.inputs["weights_scales"], zeros]
        return [*weights, *qparams, self.add_constant("bias", bias.astype(np.int32))]


def _lower_quantize(editor: _IntegerEditor, layer: Layer) -> None:
    editor.add_layer_output(
        layer, editor.add_node("QuantizeLinear", [layer.inputs["x"], *editor.add_output_qparams(layer)])
    )


def _lower_dequantize(editor: _IntegerEditor, layer: Layer) -> None:
    editor.add_node("DequantizeLinear", editor.get_operand(layer, "x"), layer.output)


def _lower_embedding(editor: _IntegerEditor, layer: Layer) -> None:
    if not layer.outputs_quantized:
        editor.add_layer(layer)
        return
    voxels, (front, back) = layer.inputs["x"], compute_folded_pads(layer.settings["kernel"])
    editor.inputs = [helper.make_tensor_value_info(voxels, TensorProto.UINT8, None)]
    editor.converters[voxels] = partial(stack_windows, window=layer.settings["window"])
    counts = editor.add_node("Transpose", [voxels], perm=CHANNELS_FIRST)  # ONNX Runtime's layout pass removes this
    x = [counts, *editor.add_qparams(layer.inputs["x_scale"], 0)]
    quantized = editor.add_convolution(layer, x, editor.add_output_qparams(layer), pads=[front, front, back, back])
    pooled = editor.add_node("MaxPool", [quantized], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    editor.add_layer_output(layer, pooled)


def _lower_convolution(editor: _IntegerEditor, layer: Layer) -> None:
    if not layer.outputs_quantized:  # no integer node outputs floats, so run the function body on int8 inputs
        signed = {}
        for name, tensor in layer.variable_inputs.items():
            real = editor.add_node("DequantizeLinear", editor.get_operand(layer, name))
            qparams = [layer.inputs[f"{name}_scale"], editor.add_constant(f"{tensor}:zero", np.int8(0))]
            signed[name] = editor.add_node("QuantizeLinear", [real, *qparams])
        editor.add_layer(layer.with_inputs(signed))
        return
    x, qparams = editor.get_operand(layer, "x"), editor.add_output_qparams(layer)
    geometry = {"strides": [layer.settings["stride"]] * 2, "pads": [layer.settings["kernel"] // 2] * 4}
    if "shortcut" not in layer.inputs:
        editor.add_layer_output(layer, editor.add_convolution(layer, x, qparams, **geometry))
        return
    # The body does not round the branch. Rounding it is equivalent, because the shortcut has the scale of the sum.
    branch_qparams = editor.add_qparams(layer.inputs["y_scale"], BRANCH_ZERO_POINT)
    branch = editor.add_convolution(layer, x, branch_qparams, **geometry)
    operands = [branch, *branch_qparams, *editor.get_operand(layer, "shortcut"), *qparams]
    total = editor.add_node("QLinearAdd", operands, domain=CONTRIB)
    if editor.zero_points[layer.inputs["shortcut"]]:
        total = _add_branch_overflow(editor, layer, branch, total, geometry)
    editor.add_layer_output(layer, total)


def _add_branch_overflow(editor: _IntegerEditor, layer: Layer, branch: str, total: str, geometry: dict) -> str:
    """Add to `total` the part of the convolution above BRANCH_MAX, which the uint8 `branch` clipped.

    With a signed shortcut, branch values from -127 to 255 affect the output, and one byte cannot store that range. A
    second convolution computes the excess, only if `branch` saturated. Tensors enter and leave the If with channels
    last, so that ONNX Runtime removes each Transpose in its layout pass.
    """
    (x, *x_qparams), qparams = editor.get_operand(layer, "x"), editor.add_output_qparams(layer)
    bias_offset = -BRANCH_MAX * float(editor.get_array(layer.inputs["y_scale"]))
    parameters = editor.add_conv_parameters(layer, qparams, bias_offset)
    x, branch, total = (editor.add_node("Transpose", [name], perm=CHANNELS_LAST) for name in (x, branch, total))
    peak = editor.add_node("Cast", [editor.add_node("ReduceMax", [branch], keepdims=0)], to=TensorProto.INT32)
    is_saturated = editor.add_node(
        "Equal", [peak, editor.add_constant("saturated", np.int32(BRANCH_ZERO_POINT + BRANCH_MAX))]
    )

    x_first, excess, excess_last, corrected, unchanged = (
        editor.create_unique_name(f"{layer.name}:overflow") for _ in range(5)
    )
    correction = [
        helper.make_node("Transpose", [x], [x_first], perm=CHANNELS_FIRST),
        helper.make_node("QLinearConv", [x_first, *x_qparams, *parameters], [excess], **geometry),
        helper.make_node("Transpose", [excess], [excess_last], perm=CHANNELS_LAST),
        helper.make_node("QLinearAdd", [total, *qparams, excess_last, *qparams, *qparams], [corrected], domain=CONTRIB),
    ]
    result = editor.add_node(
        "If",
        [is_saturated],
        then_branch=_make_subgraph(correction),
        else_branch=_make_subgraph([helper.make_node("Identity", [total], [unchanged])]),
    )
    return editor.add_node("Transpose", [result], perm=CHANNELS_FIRST)


def _make_subgraph(nodes: list[NodeProto]) -> GraphProto:
    """A branch of an If, whose result is the last node's uint8 output of rank 4."""
    (output,) = nodes[-1].output
    return helper.make_graph(nodes, output, [], [helper.make_tensor_value_info(output, TensorProto.UINT8, [None] * 4)])


def _lower_matmul(editor: _IntegerEditor, layer: Layer) -> None:
    editor.add_layer(layer, _write_integer_product)


def _write_integer_product(layer: Layer, product: NodeProto) -> list[NodeProto]:
    """Lower `product` to an integer MatMul. If uint8 x int8 products saturate, convert the weights to uint8.

    Convolutions do not need this: their inputs are at most 127, so the sum of two products always fits in int16.
    """
    (x, weights), (y,) = product.input, product.output
    matrix, zero_point = get_quantized_name(layer, weights), "int8 {0}"
    text = f"{y}_x_zero = Constant <value = uint8 {{128}}> ()"
    if detect_int8_saturation():  # constant-folded at load time
        text += f" {y}_bytes = Cast <to = 2> ({matrix}) {y}_unsigned = BitwiseXor ({y}_bytes, {y}_x_zero)"
        matrix, zero_point = f"{y}_unsigned", "uint8 {128}"
    return parse_nodes(f"""{text}
        {y}_zero = Constant <value = {zero_point}> ()
        {y}_x = QuantizeLinear ({x}, x_scale, {y}_x_zero)
        {y} = {CONTRIB}.MatMulIntegerToFloat ({y}_x, {matrix}, x_scale, {weights}_scales, {y}_x_zero, {y}_zero)
    """)


LOWERINGS: dict[Op, Callable[[_IntegerEditor, Layer], None]] = {
    QUANTIZE: _lower_quantize,
    DEQUANTIZE: _lower_dequantize,
    EMBEDDING: _lower_embedding,
    CONVOLUTION: _lower_convolution,
    LINEAR: _lower_matmul,
    GRU: _lower_matmul,
    LSTM: _lower_matmul,
}


def stack_windows(padded: Voxels, window: int) -> Voxels:
    """Return the embedding's folded input, channels-last: [n, H / 2, W / 2, window * 8].

    The function body transposes single bytes, which takes ONNX Runtime a quarter of the encoder's time. This copies the
    two columns of a block as one uint16, and then the eight counts of a block as one uint64.
    """
    frames, _, side, _ = padded.shape
    pairs = np.ascontiguousarray(padded, np.uint8).view(np.uint16)  # [frames, 2, H, W / 2]
    pairs = pairs.reshape(frames, 2, side // 2, 2, side // 2)  # [frames, polarity, H / 2, row in a block, W / 2]
    parts = [pairs[:, polarity, :, row] for polarity in (0, 1) for row in (0, 1)]
    blocks = np.stack(parts, -1).view(np.uint64)  # [frames, H / 2, W / 2, 1]
    return np.concatenate([blocks[k : k + frames - window + 1] for k in range(window)], -1).view(np.uint8)
