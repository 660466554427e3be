"""Writes FP16 into a graph's types, which is the only way to ask a strongly typed TensorRT for it.

As in PyTorch's autocast, only the op types that are known to be safe in FP16 are converted. Any other node of a user's
block keeps its own types, and so do its consumers, up to the next matrix product or declared layer.
"""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from edge.graph import GraphEditor, list_node_inputs
from edge.ops import Layer
from edge.ops.bodies import walk_nodes

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
HALF_LIMITS = np.finfo(np.float16)

# The outputs of all these have the type of their data. A product's inputs all have that type too.
PRODUCTS = {"Conv", "Gemm", "MatMul"}
ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Log", "Relu", "Sigmoid", "Tanh", "Softmax", "ReduceMean", "ReduceSum"}
DATA_MOVEMENT = {"Identity", "Concat", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


def convert_to_fp16(model: ModelProto) -> ModelProto:
    """`model` in FP16. Its inputs and outputs stay FP32, and so do Mamba's Δ, A and scan, and the norms."""
    return _Fp16Editor(model).convert()


class _Fp16Editor(GraphEditor):
    def __init__(self, source: ModelProto) -> None:
        super().__init__(source)
        floats = [name for name, tensor in self.constants.items() if tensor.data_type == FLOAT]
        # For each tensor that is known to be floating-point, its name in each dtype that it has been cast to.
        self._typed_names: dict[str, dict[int, str]] = {
            name: {FLOAT: name} for name in (*floats, *(entry.name for entry in self.inputs))
        }
        self._unconverted: set[str] = set()  # the outputs of the nodes that keep their own types

    def convert(self) -> ModelProto:
        for node in self.source.graph.node:
            if layer := Layer.from_node(node):
                self._write_layer(node, layer)
            elif (data_type := self._choose_dtype(node)) is None:
                self._copy_with_dtype(node, FLOAT)
                self._unconverted.update(filter(None, node.output))
            else:
                self._record_output_dtypes(self._copy_with_dtype(node, data_type), data_type)
        return self.build_model()

    def _write_layer(self, node: NodeProto, layer: Layer) -> None:
        data_type = FLOAT if layer.min_precision == "fp32" else HALF
        self._mark_float_inputs(node)
        written = self._copy_with_dtype(node, data_type)
        if data_type == HALF and not layer.is_quantized:  # its body serves either type
            next(attribute for attribute in written.attribute if attribute.name == "precision").s = b"fp16"
        if not layer.outputs_quantized:
            self._record_output_dtypes(written, data_type)

    def _choose_dtype(self, node: NodeProto) -> int | None:
        """The type in which a standard node is to compute, or None if it keeps its own."""
        if node.domain or self._typed_names.keys().isdisjoint(node.input):
            return None
        if node.op_type == "LayerNormalization":
            return FLOAT
        if not all(map(self._fits_fp16, node.input)):
            return None
        if node.op_type in PRODUCTS:
            self._mark_float_inputs(node)
            return HALF
        return HALF if node.op_type in ARITHMETIC | DATA_MOVEMENT and self._unconverted.isdisjoint(node.input) else None

    def _fits_fp16(self, name: str) -> bool:
        """False for a constant such as an epsilon of 1e-10 or a mask of -1e9, which would become 0 or infinite."""
        if name not in self.constants or name not in self._typed_names:
            return True
        peak = float(np.abs(self.get_array(name)).max(initial=0))
        return peak == 0 or float(HALF_LIMITS.smallest_normal) <= peak <= float(HALF_LIMITS.max)

    def _mark_float_inputs(self, node: NodeProto) -> None:
        """An input of a layer or of a float product that comes from an unconverted node must be FP32."""
        for name in self._unconverted.intersection(node.input):
            self._typed_names.setdefault(name, {FLOAT: name})

    def _copy_with_dtype(self, node: NodeProto, data_type: int) -> NodeProto:
        """Write `node` with each float input, also those of its subgraphs, in `data_type`."""
        renamed = {
            name: self._get_typed_name(name, data_type) for name in list_node_inputs(node) if name in self._typed_names
        }
        written = self.copy_node(node)
        for inner in walk_nodes(written):
            inner.input[:] = [renamed.get(name, name) for name in inner.input]
        return written

    def _record_output_dtypes(self, written: NodeProto, data_type: int) -> None:
        """Record the type of a written node's outputs. Those that leave the graph are cast back to FP32."""
        graph_outputs = {entry.name for entry in self.outputs}
        for index, name in enumerate(written.output):
            if name in graph_outputs and data_type == HALF:
                written.output[index] = f"{name}:half"
                self.add_node("Cast", [written.output[index]], name, to=FLOAT)
            if name:
                self._typed_names[name] = {data_type: written.output[index]}

    def _get_typed_name(self, name: str, data_type: int) -> str:
        """The name of tensor `name` in `data_type`. The first call for a dtype writes the cast."""
        names = self._typed_names[name]
        if data_type not in names:
            if name in self.constants:
                names[data_type] = self.add_constant(f"{name}:half", self.get_array(name).astype(np.float16))
            else:
                names[data_type] = self.add_node("Cast", [*names.values()], to=data_type)
        return names[data_type]
