import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import integers
from onnx import helper
from onnx.reference import ReferenceEvaluator

from edge.graph import list_layers, portable
from edge.ops import DOMAIN, Layer
from edge.ops.bodies import pack_nibbles
from edge.ops.linear import LINEAR
from edge.ops.scan import SELECTIVE_SCAN
from tests.support import build_layer_graph, make_scan_inputs, make_stiff_scan_inputs, run_as_stored, scan_in_float64


def build_scan_graph(inputs):
    return build_layer_graph(
        SELECTIVE_SCAN, dict(zip(("u", "delta", "A", "B", "C", "D", "z"), inputs, strict=True)), {}
    )


@pytest.mark.parametrize("inputs", [make_scan_inputs(), make_scan_inputs(steps=1, batch=1), make_stiff_scan_inputs()])
def test_scan_body_matches_float64_loop(inputs):
    np.testing.assert_allclose(
        run_as_stored(build_scan_graph(inputs), *inputs)[0], scan_in_float64(*inputs), 1e-5, 1e-4
    )


def test_reference_evaluator_runs_scan_body():
    inputs = make_scan_inputs()
    evaluator = ReferenceEvaluator(portable(build_scan_graph(inputs)))
    (y,) = evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
    np.testing.assert_allclose(y, scan_in_float64(*inputs), atol=1e-5)


@given(arrays(np.int8, (6, 3), elements=integers(-7, 7)))
def test_int4_weights_are_packed_and_convert_to_standard_qdq(weights):
    parameters = {"weights": pack_nibbles(weights), "weights_scales": np.float32([1, 2, 4]), "x_scale": np.float32(1)}
    x = np.eye(6, dtype=np.float32)
    stored = build_layer_graph(LINEAR, {"x": x}, parameters, precision="int4")
    standard = portable(stored)
    assert parameters["weights"].nbytes == 9
    assert {node.op_type for node in standard.graph.node} == {
        "Constant",
        "QuantizeLinear",
        "DequantizeLinear",
        "MatMul",
    }
    for model in (stored, standard):
        np.testing.assert_array_equal(run_as_stored(model, x)[0], weights * [1, 2, 4])


def test_only_declared_nodes_parse_as_layers():
    parameters = {"bias": np.ones(2, np.float32), "weights": np.ones((3, 2), np.float32)}  # not in the usual order
    model = build_layer_graph(LINEAR, {"x": np.ones((1, 3), np.float32)}, parameters, {"any": 3})
    assert list_layers(model) == [
        Layer(LINEAR, "layer", {"x": "x", "bias": "bias", "weights": "weights"}, "y", {"any": 3})
    ]
    assert run_as_stored(model, np.ones((1, 3), np.float32))[0].tolist() == [[4, 4]]
    assert Layer.from_node(helper.make_node("Linear", ["x"], ["y"], domain=DOMAIN)) is None
    assert Layer.from_node(helper.make_node("Linear", ["x"], ["y"], domain="other", op="Linear")) is None
