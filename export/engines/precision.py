"""The precision in which an engine runs each layer, parsed from the one-line format of TensorRT's engine inspector.

A line describes one kernel: `Name: ..., LayerType: ..., Inputs: [ { ... } ], ..., Metadata: [ONNX Layer: NODE]...`.
TensorRT 10 gives a tensor's type as `Format/Datatype`, either alone or within a description of its layout. TensorRT 11
gives it as `Datatype`. This module does not import TensorRT.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from onnx import ModelProto, TensorProto

from edge.graph import list_layers
from edge.ops.bodies import walk_nodes

UNKNOWN = "unknown"
FALLBACK_MESSAGE = "fell back to floating point"
PRECISIONS = ("int4", "int8", "fp16", "fp32")  # from narrowest to widest
PRECISION_OF_TYPE = {"int8": "int8", "half": "fp16", "fp16": "fp16", "float": "fp32", "fp32": "fp32"}
KERNEL_LINE = re.compile(r"Name: (?P<name>.*?), LayerType: (?P<type>\w+), (?P<details>.*)")
# Other kernels, such as a separate bias and activation, list the same ONNX node but do not compute its product.
PRODUCT_KERNEL_TYPE = re.compile(r"conv|correlation|gemm|fusion|matrix|fullyconnected", re.IGNORECASE)
# With unresolved dynamic shapes, an input's type is "N/A", and only the weights have one.
OPERAND_TYPES = (re.compile(r"Inputs: \[ \{[^}]*?Datatype: ([^,}]*)"), re.compile(r'\bWeights: \{"Type": "(\w+)"'))


class Product(NamedTuple):
    """A convolution or a matrix multiplication with constant weights."""

    node: str
    layer: str
    is_convolution: bool
    precision: str  # that the graph specifies


class PrecisionReport(NamedTuple):
    layers: dict[str, str]  # each layer's precision in the engine, or UNKNOWN
    int8_convolutions: list[str]  # the layers whose convolution the graph specifies as INT8

    def list_fallbacks(self) -> list[str]:
        return [layer for layer in self.int8_convolutions if self.layers[layer] not in ("int8", UNKNOWN)]

    def is_int8_confirmed(self) -> bool:
        return all(self.layers[layer] == "int8" for layer in self.int8_convolutions)


def list_products(stored: ModelProto, lowered: ModelProto) -> list[Product]:
    """The products of `lowered`, with the layer names of `stored`, the graph that it was lowered from."""
    # A conversion of weights appends a suffix to their name, as in "classifier.weights:int8".
    layer_of_weights = {
        layer.inputs[name].partition(":")[0]: layer.name for layer in list_layers(stored) for name in layer.op.weights
    }
    dtypes = {tensor.name: tensor.data_type for tensor in lowered.graph.initializer}
    nodes = [node for outer in lowered.graph.node for node in walk_nodes(outer)]
    dequantized = {node.output[0]: node.input[0] for node in nodes if node.op_type == "DequantizeLinear"}
    precision_of_dtype = {TensorProto.INT8: "int8", TensorProto.FLOAT16: "fp16", TensorProto.FLOAT: "fp32"}
    products = []
    for node in nodes:
        if node.op_type in ("Conv", "MatMul", "Gemm") and node.name:
            weights = dequantized.get(node.input[1], node.input[1])
            if weights in dtypes:
                # A bundle of format 1 declares no layers, and names its nodes "LAYER/OP".
                layer = layer_of_weights.get(weights.partition(":")[0], node.name.partition("/")[0])
                products.append(Product(node.name, layer, node.op_type == "Conv", precision_of_dtype[dtypes[weights]]))
    return products


def parse_node_precisions(inspector_text: str) -> dict[str, set[str]]:
    """For each ONNX node, the precisions of the kernels that compute its product, over all optimization profiles."""
    precisions = defaultdict(set)
    for kernel in KERNEL_LINE.finditer(inspector_text):
        if PRODUCT_KERNEL_TYPE.search(kernel["type"]) and (precision := _parse_operand_precision(kernel["details"])):
            for node in (*kernel["name"].split(), *re.findall(r"ONNX Layer: ([^\s\]]+)", kernel["details"])):
                precisions[node].add(precision)
    return dict(precisions)


def _parse_operand_precision(details: str) -> str | None:
    descriptions = [match[1] for pattern in OPERAND_TYPES if (match := pattern.search(details))]
    words = " ".join(descriptions).lower().split()
    return next((PRECISION_OF_TYPE[word] for word in words if word in PRECISION_OF_TYPE), None)


def compute_precision_report(stored: ModelProto, lowered: ModelProto, inspector_text: str) -> PrecisionReport:
    """A layer with several kernels has the precision of the widest. A plugin has that of our kernel."""
    node_precisions, products = parse_node_precisions(inspector_text), list_products(stored, lowered)
    precisions: dict[str, set[str]] = defaultdict(set)
    for product in products:
        precisions[product.layer] |= node_precisions.get(product.node, set())
    plugin_outputs = {node.output[0] for node in lowered.graph.node if node.domain}
    for layer in list_layers(stored):
        if layer.output in plugin_outputs:
            precisions[layer.name] = {layer.precision}
    layers = {name: max(each, key=PRECISIONS.index, default=UNKNOWN) for name, each in precisions.items()}
    convolutions = [product.layer for product in products if product.is_convolution and product.precision == "int8"]
    return PrecisionReport(layers, convolutions)


def format_precisions(layers: dict[str, str]) -> list[str]:
    """One line for each precision, with the count and the names of its layers."""
    groups = {precision: [name for name in layers if layers[name] == precision] for precision in (*PRECISIONS, UNKNOWN)}
    return [f"{precision} ({len(names)}): {', '.join(names)}" for precision, names in groups.items() if names]
