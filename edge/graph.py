"""An ONNX graph rewriter: iterate over the nodes of `source`, and append the nodes of the new graph."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.inliner import inline_local_functions

from edge.ops import DOMAIN, IR_VERSION, OPSET, Layer
from edge.ops.bodies import ProductWriter, build_function, unpack_nibbles, walk_nodes, write_qdq_product

Arrays = Mapping[str, NDArray]  # the values of a graph's external tensors, by name


class GraphEditor:
    def __init__(self, source: ModelProto, arrays: Arrays | None = None) -> None:
        self.source, self.arrays = source, {} if arrays is None else arrays
        self.inputs: list[ValueInfoProto] = list(source.graph.input)
        self.outputs: list[ValueInfoProto] = list(source.graph.output)
        self.constants = {tensor.name: tensor for tensor in source.graph.initializer}
        self._functions = {function.name: function for function in source.functions}
        self._nodes: list[NodeProto] = []
        node_names = (name for node in source.graph.node for name in (node.name, *node.output))
        self._used_names = {*node_names, *self.constants, *self._functions}

    def get_array(self, name: str) -> NDArray:
        """Return the value of the initializer `name`, whether it is inline or external."""
        tensor = self.constants[name]
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        return np.asarray(self.arrays[name], helper.tensor_dtype_to_np_dtype(tensor.data_type))

    def add_constant(self, prefix: str, value: NDArray | np.generic) -> str:
        """Add an initializer, and return its name, which starts with `prefix`."""
        name = self.create_unique_name(prefix)
        self.constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def add_node(self, op_type: str, inputs: Sequence[str], output: str | None = None, **attributes: Any) -> str:
        """Append a new node, and return the name of its output."""
        output = output or self.create_unique_name(f"{inputs[0].partition(':')[0]}:{op_type}")
        name = self.create_unique_name(f"{output}:node")
        self._nodes.append(helper.make_node(op_type, inputs, [output], name=name, **attributes))
        return output

    def add_layer(self, layer: Layer, write_product: ProductWriter = write_qdq_product) -> str:
        """Append `layer` with its own ONNX function, and return the name of its output."""
        op_type = self.create_unique_name(layer.op.name)
        self._functions[op_type] = build_function(layer, op_type, write_product)
        return self.add_node(op_type, list(layer.inputs.values()), layer.output, domain=DOMAIN, **layer.attributes)

    def unpack_weights(self, layer: Layer) -> Layer:
        """Return an int4 `layer` as an int8 layer with the same values, and any other layer unchanged."""
        if layer.precision != "int4":
            return layer
        unpacked = {}
        for name in layer.op.weights:
            packed = layer.inputs[name]
            unpacked[name] = self.add_constant(f"{packed}:int8", unpack_nibbles(self.get_array(packed)))
        return replace(layer.with_inputs(unpacked), precision="int8")

    def copy_node(self, node: NodeProto, inputs: Sequence[str] | None = None) -> NodeProto:
        """Append a copy of `node`, with its inputs replaced by `inputs` if provided."""
        duplicate = deepcopy(node)
        if inputs is not None:
            duplicate.input[:] = inputs
        self._nodes.append(duplicate)
        return duplicate

    def copy_all_nodes(self) -> None:
        for node in self.source.graph.node:
            self.copy_node(node)

    def build_model(self) -> ModelProto:
        """Build the new model, without the nodes, functions and initializers that its outputs do not depend on."""
        needed, nodes = {output.name for output in self.outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(list_node_inputs(node))
                nodes.append(node)
        called = {node.op_type for node in nodes if node.domain == DOMAIN}
        functions = [function for name, function in self._functions.items() if name in called]
        all_nodes = [*nodes, *(node for function in functions for node in function.node)]
        domains = sorted({inner.domain for node in all_nodes for inner in walk_nodes(node)} - {""})
        model = ModelProto(ir_version=IR_VERSION, producer_name="tvta", functions=functions)
        model.opset_import.extend([helper.make_opsetid("", OPSET), *(helper.make_opsetid(d, 1) for d in domains)])
        model.graph.MergeFrom(helper.make_graph(nodes[::-1], self.source.graph.name, self.inputs, self.outputs))
        model.graph.initializer.extend(tensor for name, tensor in self.constants.items() if name in needed)
        return model

    def create_unique_name(self, prefix: str) -> str:
        """Reserve and return an unused name that starts with `prefix`."""
        name, suffixes = prefix, count(1)
        while name in self._used_names:
            name = f"{prefix}_{next(suffixes)}"
        self._used_names.add(name)
        return name


def list_layers(model: ModelProto) -> list[Layer]:
    return [layer for layer in map(Layer.from_node, model.graph.node) if layer]


def get_dtype(entry: ValueInfoProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type)


def list_node_inputs(node: NodeProto) -> list[str]:
    """List the inputs of `node` and of all nodes in its subgraphs, which may read outer tensors."""
    return [name for inner in walk_nodes(node) for name in inner.input]


def inline_functions(model: ModelProto) -> ModelProto:
    """Return `model` with each function call replaced by the function's body."""
    editor = GraphEditor(inline_local_functions(model))
    editor.copy_all_nodes()
    return editor.build_model()


def portable(model: ModelProto) -> ModelProto:
    """Return `model` in standard ONNX only. int4 weights are unpacked to int8, which gives a standard Q/DQ graph."""
    editor = GraphEditor(model)
    for node in model.graph.node:
        if (layer := Layer.from_node(node)) and layer.precision == "int4":
            editor.add_layer(editor.unpack_weights(layer))
        else:
            editor.copy_node(node)
    return inline_functions(editor.build_model())
