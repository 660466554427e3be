"""A spiking encoder as a NIR graph, and that graph as ONNX, so that the runtime needs no simulator."""

import io
import sys
from graphlib import TopologicalSorter

import nir
import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper
from onnx.parser import parse_graph
from torch import nn

from edge.graph import GraphEditor
from tvta.model.network import TVTA
from tvta.model.spiking_encoder import SpikingBlock, SpikingEncoder, Synapses
from tvta.spiking import speck_limits
from tvta.spiking.lif import TAU_STEPS, THRESHOLD, Neurons
from tvta.spiking.speck import SpeckEncoder

_LIF_STEP = """
    step (float[] v, float[] current) => (float[] v_next, float[] fired) {{
        gap = Sub (current, v)
        rise = Mul (gap, {rate})
        charged = Add (v, rise)
        over = Greater (charged, {threshold})
        fired = Cast <to = 1> (over)
        spent = Mul (charged, fired)
        v_next = Sub (charged, spent)
    }}
"""
_IF_STEP = """
    step (float[] v, float[] current) => (float[] v_next, float[] fired) {{
        charged = Add (v, current)
        level = Div (charged, {threshold})
        whole = Floor (level)
        fired = Relu (whole)
        spent = Mul (fired, {threshold})
        left = Sub (charged, spent)
        v_next = Max (left, {floor})
    }}
"""


class _GraphBuilder:
    """Builds a NIR graph. Each `add_` method returns the name of the new node."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        self.nodes: dict[str, nir.NIRNode] = {"input": nir.Input(np.array(input_shape))}
        self.edges: list[tuple[str, str]] = []

    def add_node(self, name: str, node: nir.NIRNode, *sources: str) -> str:
        self.nodes[name] = node
        self.edges.extend((source, name) for source in sources)
        return name

    def add_convolution(self, name: str, conv: nn.Conv2d, weight: NDArray, bias: NDArray, source: str) -> str:
        sides = tuple(_get_output_shape(self.nodes[source])[1:])
        return self.add_node(name, nir.Conv2d(sides, weight, conv.stride, conv.padding, 1, 1, bias), source)

    def create_ones_like(self, name: str) -> NDArray[np.float32]:
        return np.ones(_get_output_shape(self.nodes[name]), np.float32)


def serialize_nir(model: TVTA) -> bytes:
    """The file's content. Its nodes have the modules' names, and its unit of time is one voxel bin.

    Raises `TvtaError` if a Speck encoder does not fit the chip.
    """
    encoder, config = model.encoder, model.voxel_config
    graph = _GraphBuilder((2 * encoder.window, config.side, config.side))
    if isinstance(encoder, SpeckEncoder):
        speck_limits.assign_cores(encoder.geometries, config)
        last = _add_cores(graph, encoder)
    else:
        assert isinstance(encoder, SpikingEncoder)
        last = _add_resnet(graph, encoder)
    graph.add_node("output", nir.Output(np.array(_get_output_shape(graph.nodes[last]))), last)
    file = io.BytesIO()
    nir.write(file, nir.NIRGraph(graph.nodes, graph.edges, metadata={"step_us": config.bin_us}))
    return file.getvalue()


def _add_cores(graph: _GraphBuilder, encoder: SpeckEncoder) -> str:
    x = "input"
    for index, core in enumerate(encoder.cores):
        layer = core.export_weights()
        no_bias = np.zeros(layer.geometry.outputs, np.float32)
        x = graph.add_convolution(f"layers_{index}_conv", core.conv, layer.weight, no_bias, x)
        ones = graph.create_ones_like(x)
        x = graph.add_node(f"layers_{index}_neurons", nir.IF(ones, layer.threshold * ones), x)
    return x


def _add_resnet(graph: _GraphBuilder, encoder: SpikingEncoder) -> str:
    name_of = {module: name.replace(".", "_") for name, module in encoder.named_modules()}

    def add_synapses(layer: Synapses, source: str) -> str:
        weight, bias = layer.get_deployed_weights()
        return graph.add_convolution(name_of[layer], layer.conv, weight.numpy(), bias.numpy(), source)

    def add_neurons(neurons: Neurons, *currents: str) -> str:
        ones = graph.create_ones_like(currents[0])
        return graph.add_node(name_of[neurons], nir.LIF(TAU_STEPS * ones, ones, 0 * ones, THRESHOLD * ones), *currents)

    x = add_neurons(encoder.embedding_neurons, add_synapses(encoder.embedding, "input"))
    x = add_neurons(encoder.pool_neurons, add_synapses(encoder.pool, x))
    for block in encoder.blocks:
        assert isinstance(block, SpikingBlock)
        inner = add_neurons(block.first_neurons, add_synapses(block.first, x))
        x = add_neurons(block.second_neurons, add_synapses(block.second, inner), x if block.keeps_shape else inner)
    return x


def convert_nir_to_onnx(content: bytes) -> ModelProto:
    """`counts` [n + window - 1, 2, H, W] and `potentials` [neurons] to `features` and `next_potentials`.

    It is built from the file's `content`, so the export's check of this graph also verifies the NIR file.
    """
    graph = nir.read(io.BytesIO(content))
    sources = {name: [source for source, target in graph.edges if target == name] for name in graph.nodes}
    editor, tensor_of = GraphEditor(ModelProto()), {"input": "windows"}
    neuron_count, final_states = 0, []
    editor.source.graph.name = "encoder"

    def add_integers(*values: int) -> str:
        return editor.add_constant("integers", np.array(values, np.int64))

    depth, *sides = _get_output_shape(graph.nodes["input"])
    ends = [*range(1 - depth // 2, 0), sys.maxsize]  # one for each frame of the window
    frames = [
        editor.add_node("Slice", ["counts", add_integers(start), add_integers(end)]) for start, end in enumerate(ends)
    ]
    editor.add_node("Concat", frames, "windows", axis=1)
    for name in list(TopologicalSorter(sources).static_order())[1:]:
        node, inputs = graph.nodes[name], [tensor_of[source] for source in sources[name]]
        x = editor.add_node("Add", inputs) if len(inputs) > 1 else inputs[0]
        if isinstance(node, nir.Conv2d):
            weights = [
                editor.add_constant(f"{name}_weight", node.weight),
                editor.add_constant(f"{name}_bias", node.bias),
            ]
            geometry = {"strides": list(map(int, node.stride)), "pads": list(map(int, node.padding)) * 2}
            tensor_of[name] = editor.add_node("Conv", [x, *weights], name, **geometry)
        elif isinstance(node, nir.LIF | nir.IF):
            offset, neuron_count = neuron_count, neuron_count + node.v_threshold.size
            initial = editor.add_node("Slice", ["potentials", add_integers(offset), add_integers(neuron_count)])
            start = editor.add_node("Reshape", [initial, add_integers(*_get_output_shape(node))])
            body = _build_step_graph(editor, name, node)
            editor.copy_node(
                helper.make_node("Scan", [start, x], [f"{name}_end", name], name, num_scan_inputs=1, body=body)
            )
            final_states.append(editor.add_node("Reshape", [f"{name}_end", add_integers(-1)]))
            tensor_of[name] = name
        else:
            channels, rows, columns = _get_output_shape(node)
            by_location = editor.add_node("Reshape", [x, add_integers(-1, 1, channels, rows * columns)])
            editor.add_node("Transpose", [by_location], "features", perm=[0, 1, 3, 2])
    editor.add_node("Concat", final_states, "next_potentials", axis=0)
    shapes: dict[str, list[int | str]] = {
        "counts": ["padded_frames", 2, *sides],
        "potentials": [neuron_count],
        "features": ["n", 1, rows * columns, channels],
        "next_potentials": [neuron_count],
    }
    entries = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    editor.inputs, editor.outputs = entries[:2], entries[2:]
    return editor.build_model()


def wrap_with_zero_state(encoder: ModelProto) -> ModelProto:
    """`encoder` with a zero initial state, and a conventional encoder's input and output, `voxels` and `features`."""
    editor, inputs = GraphEditor(encoder), {entry.name: entry for entry in encoder.graph.input}
    (neurons,) = inputs["potentials"].type.tensor_type.shape.dim
    editor.inputs = [helper.make_value_info("voxels", inputs["counts"].type)]
    editor.outputs = [entry for entry in editor.outputs if entry.name == "features"]
    editor.add_node("Identity", ["voxels"], "counts")
    editor.add_node("Identity", [editor.add_constant("rest", np.zeros(neurons.dim_value, np.float32))], "potentials")
    editor.copy_all_nodes()
    return editor.build_model()


def _build_step_graph(editor: GraphEditor, name: str, neurons: nir.LIF | nir.IF) -> GraphProto:
    """The body of the `Scan` node. All neurons of a layer have the same constants."""

    def add_constant(values: NDArray[np.float32]) -> str:
        return editor.add_constant(f"{name}_constant", values.flat[0])

    threshold = neurons.v_threshold
    if isinstance(neurons, nir.LIF):
        return parse_graph(_LIF_STEP.format(rate=add_constant(1 / neurons.tau), threshold=add_constant(threshold)))
    return parse_graph(_IF_STEP.format(threshold=add_constant(threshold), floor=add_constant(-threshold)))


def _get_output_shape(node: nir.NIRNode) -> list[int]:
    return list(map(int, node.output_type["output"]))
