"""FP16 graphs on a CPU. ONNX Runtime would silently compute them in FP32, which hides their rounding errors."""

from copy import deepcopy

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edge.graph import GraphEditor, inline_functions
from edge.ops.bodies import rewrite_subgraphs
from edge.ops.layer import get_attributes


def convert_to_fp32(model: ModelProto, keep_rounding: bool) -> ModelProto:
    """Convert `model` to FP32. With `keep_rounding`, round each FP16 node's output to FP16, as a GPU does."""
    editor = GraphEditor(inline_functions(model) if keep_rounding else model)
    fp16_tensors = {name for name, tensor in editor.constants.items() if tensor.data_type == TensorProto.FLOAT16}
    for name in fp16_tensors:
        editor.constants[name] = _widen_tensor(editor.constants[name])
    output_names = {entry.name for entry in editor.outputs}
    aliases: dict[str, str] = {}  # the output of each removed Cast, mapped to its input
    for node in editor.source.graph.node:
        is_fp16 = not fp16_tensors.isdisjoint(node.input)
        if node.op_type == "Cast":
            to = get_attributes(node)["to"]
            if to == TensorProto.FLOAT16 or (is_fp16 and to == TensorProto.FLOAT):
                node = helper.make_node("Identity", node.input, node.output, node.name)
                if not keep_rounding and node.output[0] not in output_names:
                    aliases[node.output[0]] = aliases.get(node.input[0], node.input[0])
            is_fp16 = to == TensorProto.FLOAT16
        elif node.op_type in ("Shape", "Greater", "Less", "Equal", "ArgMax"):  # integer or boolean outputs
            is_fp16 = False
        if is_fp16:
            fp16_tensors.update(node.output)
        for new_node in _round_outputs(node) if is_fp16 and keep_rounding else [node]:
            editor.copy_node(new_node, [aliases.get(name, name) for name in new_node.input])
    return editor.build_model()


def _widen_tensor(tensor: TensorProto) -> TensorProto:
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
    external = deepcopy(tensor)  # `GraphEditor` converts its values on reading
    external.data_type = TensorProto.FLOAT
    return external


def _round_outputs(node: NodeProto) -> list[NodeProto]:
    """Return the nodes that compute `node` and round its outputs to FP16, recursively in its subgraphs."""
    exact = deepcopy(node)
    rewrite_subgraphs(exact, _round_outputs)
    exact.output[:] = [f"{name}:exact" for name in node.output]
    nodes = [exact]
    for name in node.output:
        nodes.append(helper.make_node("Cast", [f"{name}:exact"], [f"{name}:rounded"], to=TensorProto.FLOAT16))
        nodes.append(helper.make_node("Cast", [f"{name}:rounded"], [name], to=TensorProto.FLOAT))
    return nodes
