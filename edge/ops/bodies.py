"""Builds a layer's ONNX function at its precision, by adding Q/DQ nodes to the op's floating-point body.

The nodes are in the subset that TensorRT 10.3 and 11 share: symmetric int8, activation scales per tensor, weight scales
per output channel, and floating-point biases.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from onnx import FunctionProto, NodeProto, helper
from onnx.parser import parse_function

from edge.ops.layer import DOMAIN, OPSET, Layer

INT4_MAX = 7

# Returns the nodes that replace a Conv or a MatMul on (x, weights, ...) in a quantized layer.
ProductWriter = Callable[[Layer, NodeProto], list[NodeProto]]

# The upper nibbles store the first half of the matrix's rows, and the lower nibbles the second half. ONNX cannot shift
# an int8, so this divides by 16: the floor is the upper value, and the fraction encodes the lower.
# @ is a placeholder for the name of the weights.
_UNPACK = """
    @_sixteenth = Constant <value = float {0.0625}> ()
    @_shifted = DequantizeLinear (@, @_sixteenth)
    @_upper = Floor (@_shifted)
    @_fraction = Sub (@_shifted, @_upper)
    @_doubled = Add (@_fraction, @_fraction)
    @_sign = Floor (@_doubled)
    @_signed = Sub (@_fraction, @_sign)
    @_lower = Div (@_signed, @_sixteenth)
    @_both = Concat <axis = 0> (@_upper, @_lower)
    @_int8 = Cast <to = 3> (@_both)
"""


def pack_nibbles(quantized: NDArray[np.int8]) -> NDArray[np.int8]:
    """Pack int4 values [rows, columns] into int8 [rows / 2, columns]."""
    upper, lower = np.split(quantized, 2)
    return (upper << 4) | (lower & 0x0F)


def unpack_nibbles(packed: NDArray[np.int8]) -> NDArray[np.int8]:
    """[rows / 2, columns] back to [rows, columns]. A right shift of an int8 keeps its sign."""
    return np.concatenate([packed >> 4, (packed << 4) >> 4])


def parse_nodes(text: str) -> list[NodeProto]:
    return list(parse_function(f'<domain: "{DOMAIN}"> nodes () => () {{ {text} }}').node)


def get_quantized_name(layer: Layer, weights: str) -> str:
    """Return the name, inside the function body, of the int8 values of the input `weights`."""
    return f"{weights}_int8" if layer.precision == "int4" else weights


def write_qdq_product(layer: Layer, product: NodeProto) -> list[NodeProto]:
    """The stored form of a quantized product: Q/DQ on its input, and a DequantizeLinear on its weights."""
    x, weights, *_ = product.input
    axis, quantized = layer.op.weights[weights], get_quantized_name(layer, weights)
    text = f"{weights}_real = DequantizeLinear <axis = {axis}> ({quantized}, {weights}_scales)"
    product.input[1] = f"{weights}_real"
    if not layer.op.accepts_quantized:
        text += f"""
            {x}_zero = Constant <value = int8 {{0}}> ()
            {x}_int8 = QuantizeLinear ({x}, x_scale, {x}_zero)
            {x}_rounded = DequantizeLinear ({x}_int8, x_scale, {x}_zero)
        """
        product.input[0] = f"{x}_rounded"
    return [*parse_nodes(text), product]


def build_function(layer: Layer, op_type: str, write_product: ProductWriter = write_qdq_product) -> FunctionProto:
    """Build the ONNX function named `op_type` that computes `layer`."""
    nodes = parse_nodes(layer.op.body(layer))
    if layer.is_quantized and layer.op.weights:
        nodes = [new_node for node in nodes for new_node in _replace_products(layer, write_product, node)]
        nodes = _add_boundary_qdq(layer, nodes)
    for node in (inner for outer in nodes for inner in walk_nodes(outer)):
        node.name = f"{op_type}/{node.output[0]}"  # TensorRT's parser rejects duplicate node names across functions
    domains = {inner.domain for node in nodes for inner in walk_nodes(node)} - {""}
    opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_function(DOMAIN, op_type, list(layer.inputs), ["y"], nodes, opsets, list(layer.attributes))


def walk_nodes(node: NodeProto) -> list[NodeProto]:
    """`node`, and all the nodes of its loop bodies and branches."""
    children = (child for attribute in node.attribute for child in attribute.g.node)
    return [node, *(descendant for child in children for descendant in walk_nodes(child))]


def rewrite_subgraphs(node: NodeProto, rewrite: Callable[[NodeProto], list[NodeProto]]) -> None:
    """In place, replace each node of the subgraphs of `node` by the nodes that `rewrite` returns for it."""
    for subgraph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        nodes = [new_node for child in subgraph.node for new_node in rewrite(child)]
        del subgraph.node[:]
        subgraph.node.extend(nodes)


def _replace_products(layer: Layer, write_product: ProductWriter, node: NodeProto) -> list[NodeProto]:
    rewrite_subgraphs(node, partial(_replace_products, layer, write_product))
    return write_product(layer, node) if any(name in layer.op.weights for name in node.input) else [node]


def _add_boundary_qdq(layer: Layer, nodes: list[NodeProto]) -> list[NodeProto]:
    """Unpack the weights and dequantize the inputs before `nodes`, and quantize the output after them."""
    before = [_UNPACK.replace("@", weights) for weights in layer.op.weights if layer.precision == "int4"]
    after = ""
    if layer.op.accepts_quantized:
        before += [f"{name}_real = DequantizeLinear ({name}, {name}_scale, zero)" for name in layer.variable_inputs]
        for node in nodes:
            node.input[:] = [f"{name}_real" if name in layer.variable_inputs else name for name in node.input]
    if layer.outputs_quantized:
        nodes[-1].output[0] = "y_real"
        after = "y = QuantizeLinear (y_real, y_scale, zero)"
    zero = ["zero = Constant <value = int8 {0}> ()"] if layer.op.accepts_quantized or layer.outputs_quantized else []
    return [*parse_nodes("\n".join([*zero, *before])), *nodes, *parse_nodes(after)]
