"""Lowers a stored graph for TensorRT: each layer becomes a plugin node or its inlined body."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from edge.gpu.engine_files import Variant
from edge.gpu.recurrence import pack_weights
from edge.gpu.signatures import INPUTS_OF, NAMESPACE, PLUGIN_VERSION, RECURRENCE_OF_BITS, SCAN
from edge.graph import GraphEditor, portable
from edge.ops import DOMAIN, Layer, Op
from edge.ops.bodies import walk_nodes
from edge.ops.recurrence import DIRECTIONS, GRU, LSTM
from edge.ops.scan import SELECTIVE_SCAN

PLUGIN = {"domain": DOMAIN, "plugin_namespace": NAMESPACE, "plugin_version": PLUGIN_VERSION}

# A plugin's op type and the tensor of each of its inputs, or None if the plugin does not support the layer.
PluginNode = tuple[str, dict[str, str]] | None


def _lower_scan(editor: GraphEditor, layer: Layer) -> PluginNode:
    return SCAN, dict(layer.inputs)


def _lower_recurrence(editor: GraphEditor, layer: Layer) -> PluginNode:
    batch, _ = editor.get_array(layer.inputs["zeros"]).shape
    if batch > 1:  # as in TDA's ablations
        return None
    tensors = editor.unpack_weights(layer).inputs

    def get_directions(pattern: str) -> list[NDArray]:
        return [editor.get_array(tensors[pattern.format(direction)]) for direction in DIRECTIONS]

    forwards, backwards = get_directions("weights_{}")
    bits = 4 if layer.precision == "int4" else 8 * forwards.itemsize
    arrays = {
        "weights": pack_weights(forwards, backwards, bits),
        "bias": np.array(get_directions("bias_{}"), np.float32),
    }
    if layer.is_quantized:
        arrays["scales"] = np.array(get_directions("weights_{}_scales"), np.float32)
        arrays["state_scale"] = np.array([editor.get_array(tensors["x_scale"])], np.float32)
    constants = {name: editor.add_constant(f"{layer.name}:{name}", array) for name, array in arrays.items()}
    return RECURRENCE_OF_BITS[bits], {"gates": tensors["gates"], **constants}


PLUGINS: dict[Op, Callable[[GraphEditor, Layer], PluginNode]] = {
    SELECTIVE_SCAN: _lower_scan,
    GRU: _lower_recurrence,
    LSTM: _lower_recurrence,
}


def lower_graph(model: ModelProto, variant: Variant) -> ModelProto:
    lowered = lower_to_plugins(model) if variant.plugins else portable(model)
    return _convert_to_fp32(lowered) if variant.fp32_qdq else lowered


def lower_to_plugins(model: ModelProto) -> ModelProto:
    """The result contains no functions, since TensorRT 10.3 would prefer it to the plugin of the same name."""
    editor, op_types = GraphEditor(model), {}
    for node in model.graph.node:
        layer = Layer.from_node(node)
        if layer and layer.op in PLUGINS and (plugin := PLUGINS[layer.op](editor, layer)):
            op_type, tensors = plugin
            placeholder = editor.create_unique_name("Plugin")  # differs from every function name until they are inlined
            op_types[placeholder] = op_type
            editor.add_node(placeholder, [tensors[name] for name in INPUTS_OF[op_type]], layer.output, **PLUGIN)
        else:
            editor.copy_node(node)
    lowered = portable(editor.build_model())
    for node in lowered.graph.node:
        node.op_type = op_types.get(node.op_type, node.op_type)
    return lowered


def _convert_to_fp32(lowered: ModelProto) -> ModelProto:
    """Convert each FP16 tensor of an inlined graph to FP32. Only its constants and casts determine the types."""
    editor = GraphEditor(lowered)
    for name, tensor in editor.constants.items():
        if tensor.data_type == TensorProto.FLOAT16:
            editor.constants[name] = numpy_helper.from_array(editor.get_array(name).astype(np.float32), name)
    for node in lowered.graph.node:
        for inner in walk_nodes(editor.copy_node(node)):
            for attribute in inner.attribute:
                if (inner.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
                    attribute.i = TensorProto.FLOAT
    return editor.build_model()
