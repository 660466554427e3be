"""Partitions a graph into stages: a kernel per supported node, and an ONNX Runtime session per run of other nodes."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto
from onnx.shape_inference import infer_shapes

from edge.cpu.kernels.plan import Plan
from edge.cpu.kernels.targets import Target
from edge.cpu.lowering import NodeKernel, create_layer_kernel, create_standard_kernel
from edge.graph import Arrays, GraphEditor, list_node_inputs
from edge.ops import Layer
from edge.ops.bodies import walk_nodes
from tvta.util.interrupts import defer_interrupts

if TYPE_CHECKING:
    from edge.cpu.session import OnnxRuntimeSession

ONNX_RUNTIME = "ONNX Runtime"
DATA_DEPENDENT_SHAPE_OPS = {"Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique"}


class Stage(NamedTuple):
    kernel: NodeKernel
    inputs: Sequence[str]
    outputs: Sequence[str]
    provider: str
    layer: Layer | None = None

    def record_steps(self, plan: Plan, tensors: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """Add this stage's steps to `plan`, and return its output arrays by tensor name."""
        inputs = list(map(tensors.get, self.inputs))  # None for an omitted optional input
        if self.layer:
            results = self.kernel(plan, **dict(zip(self.layer.variable_inputs, inputs, strict=True)))
        else:
            results = self.kernel(plan, *inputs)
        return dict(zip(self.outputs, results if isinstance(results, list) else [results], strict=True))


def build_stages(
    graph: GraphEditor, target: Target, threads: int | None, reusable: Sequence[Stage] = ()
) -> list[Stage]:
    """Return the stages in order, or [] if a shape can depend on tensor values, because a plan has static shapes.

    A layer that equals the layer of a `reusable` stage reuses its kernel, which avoids packing the weights again.
    """
    if any(inner.op_type in DATA_DEPENDENT_SHAPE_OPS for node in graph.source.graph.node for inner in walk_nodes(node)):
        return []
    float_tensors = {name for name, tensor in graph.constants.items() if tensor.data_type == TensorProto.FLOAT}
    float_tensors.update(entry.name for entry in graph.inputs)
    lowered: list[tuple[NodeProto, Stage | None]] = []
    for node in graph.source.graph.node:
        if layer := Layer.from_node(node):
            kernel = next((stage.kernel for stage in reusable if stage.layer == layer), None)
            kernel = kernel or create_layer_kernel(layer, target, graph.get_array)
        else:
            kernel = create_standard_kernel(node, float_tensors, graph.constants.keys())
        if kernel or layer:
            float_tensors.update(node.output)
        inputs = list(layer.variable_inputs.values() if layer else node.input)
        lowered.append((node, Stage(kernel, inputs, list(node.output), f"{target} kernels", layer) if kernel else None))

    stages, value_infos = [], cache(partial(_infer_value_infos, graph.source))
    for has_kernels, group in groupby(lowered, lambda pair: pair[1] is not None):
        nodes, kernel_stages = zip(*group, strict=True)
        if has_kernels:
            stages += kernel_stages
        else:
            session = create_session(_extract_subgraph(graph, nodes, value_infos()), graph.arrays, threads)
            stages.append(Stage(partial(_record_session, session), session.inputs, session.outputs, ONNX_RUNTIME))
    return stages


@defer_interrupts()  # an interrupted import leaves an extension module unusable
def create_session(model: ModelProto, arrays: Arrays, threads: int | None) -> "OnnxRuntimeSession":
    from edge.cpu.session import OnnxRuntimeSession  # lazy, because ONNX Runtime is slow and large to load

    return OnnxRuntimeSession(model, arrays, threads)


def _infer_value_infos(model: ModelProto) -> dict[str, ValueInfoProto]:
    """Return the type and shape of each tensor, by name."""
    graph = infer_shapes(model).graph
    return {entry.name: entry for entry in (*graph.input, *graph.value_info, *graph.output)}


def _extract_subgraph(
    source: GraphEditor, nodes: Sequence[NodeProto], value_infos: dict[str, ValueInfoProto]
) -> ModelProto:
    """Return a graph of `nodes`, whose inputs and outputs are the tensors that they exchange with other nodes."""
    editor = GraphEditor(source.source)
    # "" is an omitted optional output.
    written = {name for node in map(editor.copy_node, nodes) for name in node.output} - {""}
    others = (node for node in source.source.graph.node if written.isdisjoint(node.output))
    used_outside = {name for node in others for name in list_node_inputs(node)}
    used_outside.update(entry.name for entry in source.outputs)
    read = {name for node in nodes for name in list_node_inputs(node)} & value_infos.keys()  # not subgraph locals
    editor.inputs = [value_infos[name] for name in sorted(read - written - editor.constants.keys())]
    editor.outputs = [ValueInfoProto(name=name) for name in sorted(written & used_outside)]
    return editor.build_model()


def _record_session(session: "OnnxRuntimeSession", plan: Plan, *inputs: NDArray) -> list[NDArray]:
    examples = session.run(*map(np.zeros_like, inputs))  # only for their shapes and types
    outputs = [plan.allocate_array(example.shape, example.dtype) for example in examples]

    def run_session() -> None:
        for output, result in zip(outputs, session.run(*inputs), strict=True):
            output[...] = result

    plan.add_callback(run_session)
    return outputs
