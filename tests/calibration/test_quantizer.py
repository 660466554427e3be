import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from calibration.quantizer import Quantizer, list_activations
from edge.bundle import Bundle
from edge.graph import GraphEditor, list_layers, portable
from edge.ops.bodies import unpack_nibbles
from edge.ops.layer import get_attributes
from edge.ops.linear import LINEAR
from edge.weights import attach_weights
from tests.support import build_layer_graph


class InlinedGraph(GraphEditor):
    """A graph as TensorRT sees it."""

    def __init__(self, model):
        super().__init__(portable(model))
        self.producer = {name: node for node in self.source.graph.node for name in node.output}

    def find_nodes(self, *op_types):
        return [node for node in self.source.graph.node if node.op_type in op_types]

    def get_constant(self, name):
        return (
            self.get_array(name)
            if name in self.constants
            else numpy_helper.to_array(self.producer[name].attribute[0].t)
        )


def test_qdq_is_in_tensorrt_subset(int8_bundle):
    for graph in map(InlinedGraph, Bundle.open(int8_bundle).graphs):
        onnx.checker.check_model(graph.source, full_check=True)
        assert (graph.source.ir_version, graph.source.opset_import[0].version) == (9, 19)
        for node in graph.find_nodes("QuantizeLinear", "DequantizeLinear"):
            scale, *zeros = map(graph.get_constant, node.input[1:])
            assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros) and (scale > 0).all()
            assert zeros or graph.get_array(node.input[0]).dtype == np.int8
            assert scale.ndim == (node.input[0] in graph.constants)
        for layer in graph.find_nodes("Conv", "MatMul"):
            if weights := graph.producer.get(layer.input[1]):
                assert get_attributes(weights) == {"axis": 0 if layer.op_type == "Conv" else 1}
            assert all(graph.get_array(bias).dtype.kind == "f" for bias in layer.input[2:])


def test_int8_covers_encoder_large_layers_and_recurrences(int8_bundle):
    graphs = Bundle.open(int8_bundle).graphs
    encoder = InlinedGraph(graphs.encoder)
    inputs = [name for conv in encoder.find_nodes("Conv") for name in conv.input[:2]]
    inputs += [add.input[1] for add in encoder.find_nodes("Add")]
    assert len(inputs) == 28 and {encoder.producer[name].op_type for name in inputs} == {"DequantizeLinear"}
    assert encoder.get_array(encoder.find_nodes("QuantizeLinear")[0].input[1]) == 1  # counts stay exact
    assert len(encoder.find_nodes("QuantizeLinear")) == 13  # the counts, and each convolution's output once
    quantized = sorted(layer.name.split(".")[-1] for layer in list_layers(graphs.decoder) if layer.is_quantized)
    assert quantized == sorted(["in_proj", "out_proj", "input", "0"] * 2 + ["segment_conv"])


def test_zero_channels_get_positive_scales_and_int32_biases(fp32_bundle):
    encoder = Bundle.open(fp32_bundle).graphs.encoder
    tensor = next(tensor for tensor in encoder.graph.initializer if len(tensor.dims) == 4)
    tensor.CopyFrom(numpy_helper.from_array(np.zeros(tensor.dims, np.float32), tensor.name))
    quantizer = Quantizer(encoder, dict.fromkeys(list_activations(encoder), 0.0))
    graph = InlinedGraph(attach_weights(quantizer.quantize(dict.fromkeys(quantizer.layers, "int8")), quantizer.arrays))
    for conv in graph.find_nodes("Conv"):
        x_scale, w_scale = (graph.get_array(graph.producer[name].input[1]).astype(float) for name in conv.input[:2])
        assert x_scale > 0 and (w_scale > 0).all()
        assert (np.abs(graph.get_array(conv.input[2])) / (x_scale * w_scale) < 2**31).all()


def test_int4_error_is_near_optimal_for_normal_weights():
    """The best 15 evenly spaced levels leave 1.29% of a normal variable's variance (Max, 1960)."""
    weights = np.random.default_rng(0).normal(0, np.geomspace(0.01, 10, 64), (2048, 64)).astype(np.float32)
    model = build_layer_graph(LINEAR, {"x": np.ones((1, 2048), np.float32)}, {"weights": weights})
    next(each for each in model.graph.node[0].attribute if each.name == "lowest").s = b"int4"
    quantizer = Quantizer(model, {"x": 1.0})
    graph = GraphEditor(quantizer.quantize({"layer": "int4"}), quantizer.arrays)
    (layer,) = list_layers(graph.source)
    values, scales = (
        unpack_nibbles(graph.get_array(layer.inputs["weights"])),
        graph.get_array(layer.inputs["weights_scales"]),
    )
    assert np.abs(values).max() == 7
    assert np.mean(np.square(values * scales - weights).mean(0) / weights.var(0)) == pytest.approx(0.0129, rel=0.1)
