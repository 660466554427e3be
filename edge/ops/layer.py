"""An `Op` is a layer type. A `Layer` is one instance of an op, which the exporter declares on a graph node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from onnx import NodeProto, helper

DOMAIN = "tvta"
OPSET = 19
IR_VERSION = 9  # the newest that every ONNX Runtime for Python 3.10 reads
INT8_MAX = 127

LayerPrecision = Literal["fp32", "fp16", "int8", "int4"]  # int4 is for the weights; the activations stay in INT8

OPS: dict[str, "Op"] = {}


@dataclass(frozen=True, eq=False)
class Op:
    """A layer type. The constructor registers it in `OPS`.

    A quantized layer has additional scale inputs: `x_scale` for the input of its products, and `<weights>_scales` with
    one scale per output channel. If it has a `y_scale`, its output is int8 with that scale.
    """

    name: str
    inputs: tuple[str, ...]  # the non-constant inputs
    body: Callable[["Layer"], str]  # floating-point ONNX text whose output is `y`
    weights: Mapping[str, int] = field(default_factory=dict)  # quantizable inputs, each with its output axis
    x_range: float | None = None  # a known bound on the absolute value of the products' input
    accepts_quantized: bool = False  # if quantized, its `inputs` are int8, each with an `<input>_scale`
    can_output_quantized: bool = False

    def __post_init__(self) -> None:
        OPS[self.name] = self


@dataclass(frozen=True)
class Layer:
    """An instance of an op in a graph, with its input and output tensors and its precision."""

    op: Op
    name: str  # of its PyTorch module
    inputs: Mapping[str, str]  # input name to tensor name
    output: str
    settings: Mapping[str, int] = field(default_factory=dict)
    precision: LayerPrecision = "fp32"
    min_precision: LayerPrecision = "fp16"  # the lowest precision that the quantizer may select

    @classmethod
    def from_node(cls, node: NodeProto) -> "Layer | None":
        """Return the layer that `node` declares, or None for a standard ONNX node."""
        attributes = get_attributes(node)
        if node.domain != DOMAIN or attributes.get("op") not in OPS:
            return None
        op, name, precision, min_precision = (attributes.pop(key) for key in ("op", "layer", "precision", "lowest"))
        inputs = dict(zip(attributes.pop("input_names").split(), node.input, strict=True))
        return cls(OPS[op], name, inputs, node.output[0], attributes, precision, min_precision)

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes of the ONNX node that declares this layer."""
        declaration = {"op": self.op.name, "layer": self.name, "input_names": " ".join(self.inputs)}
        return declaration | {"precision": self.precision, "lowest": self.min_precision} | dict(self.settings)

    @property
    def is_quantized(self) -> bool:
        return self.precision in ("int8", "int4")

    @property
    def outputs_quantized(self) -> bool:
        return "y_scale" in self.inputs

    @property
    def variable_inputs(self) -> dict[str, str]:
        """The non-constant entries of `inputs`."""
        return {name: tensor for name, tensor in self.inputs.items() if name in self.op.inputs}

    def with_inputs(self, tensors: Mapping[str, str]) -> "Layer":
        """The same layer, with these inputs added or replaced."""
        return replace(self, inputs={**self.inputs, **tensors})


def get_attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
