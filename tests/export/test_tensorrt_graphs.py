"""Every graph that TensorRT is given, against the known bugs of TensorRT 10.3."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from edge import Recognizer
from edge.bundle import Bundle
from edge.cpu.fp16_emulation import convert_to_fp32
from edge.graph import portable
from edge.ops import Layer
from edge.ops.layer import get_attributes
from export.fp16 import convert_to_fp16
from export.portable import write_onnx
from tests.support import run_as_stored
from tvta.errors import TvtaError
from tvta.metrics.evaluation import compute_relative_error


def walk_graph(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from walk_graph(attribute.g)


def infer_tensor_types(model):
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    values = {entry.name: entry.type.tensor_type.elem_type for entry in (*graph.input, *graph.value_info)}
    return values | {tensor.name: tensor.data_type for tensor in graph.initializer}


def test_graphs_avoid_known_parser_bugs(any_bundle, tmp_path):
    lower_to_plugins = pytest.importorskip("edge.gpu.lowering").lower_to_plugins
    graphs = Bundle.open(any_bundle).graphs
    standard = [*map(portable, graphs), onnx.load(write_onnx(any_bundle, tmp_path / "model.onnx"))]
    for model in standard:
        onnx.checker.check_model(model, full_check=True)  # no node mixes types
        assert {node.domain for node in walk_graph(model.graph)} == {""}
    for model in (*standard, *map(lower_to_plugins, graphs)):
        assert not model.functions  # a function would take precedence over the plugin of the same name
        assert (model.ir_version, {entry.domain: entry.version for entry in model.opset_import}[""]) == (9, 19)
        for node in walk_graph(model.graph):
            attributes = get_attributes(node)
            assert node.op_type not in ("GRU", "LSTM", "RNN")  # wrong in FP16, and their default states are FP32
            assert attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
            assert not node.domain or attributes == {"plugin_namespace": "tvta", "plugin_version": "1"}  # no fields


@pytest.mark.parametrize("bundle", ["fp16_bundle", "int8_bundle"])
def test_only_scan_step_and_norms_stay_fp32(bundle, request):
    for model in Bundle.open(request.getfixturevalue(bundle)).graphs:
        types = infer_tensor_types(model)
        for node in model.graph.node:
            dtypes = {types[name] for name in node.input} & {TensorProto.FLOAT, TensorProto.FLOAT16}
            layer = Layer.from_node(node)
            precise = layer.name.endswith(("scan", "dt_proj")) if layer else node.op_type == "LayerNormalization"
            assert not layer or (layer.precision == "fp32") == precise
            assert node.op_type == "Cast" or dtypes == {TensorProto.FLOAT if precise else TensorProto.FLOAT16}


@pytest.mark.parametrize("size", [1, 300])
def test_simulated_fp16_error_matches_real_fp16(fp32_bundle, size):
    exact = Bundle.open(fp32_bundle).graphs.decoder
    half = convert_to_fp16(exact)
    features = size * np.abs(np.random.default_rng(0).normal(size=(24, 1, 4, 64))).astype(np.float32)
    (expected, _), (simulated, _) = (run_as_stored(model, features) for model in (exact, convert_to_fp32(half, True)))
    with np.errstate(over="ignore"):  # a saturated sigmoid's exponential
        real, _ = ReferenceEvaluator(portable(half)).run(None, {"features": features})
    assert 1e-5 < compute_relative_error(real, expected) < 0.02
    assert 0.2 < compute_relative_error(simulated, expected) / compute_relative_error(real, expected) < 5


def test_cpu_backend_preserves_fp16_rounding(fp16_bundle):
    bundle, backend = Bundle.open(fp16_bundle), Recognizer(fp16_bundle, "cpu").backend
    features = backend.encode_clip(bundle.golden.voxels[0])
    np.testing.assert_array_equal(features, features.astype(np.float16))
    logits = backend.decode(features)[0]
    rounded, unrounded = (
        run_as_stored(convert_to_fp32(bundle.graphs.decoder, keep), features)[0] for keep in (True, False)
    )
    assert compute_relative_error(logits, rounded) < compute_relative_error(logits, unrounded) / 2


def test_single_file_matches_pytorch_logits(fp32_bundle, tmp_path):
    golden, path = Bundle.open(fp32_bundle).golden, write_onnx(fp32_bundle, tmp_path / "model.onnx")
    logits, _ = run_as_stored(onnx.load(path), golden.voxels[-1].astype(np.float32))
    np.testing.assert_allclose(logits[0], golden.logits[-1], atol=1e-4)
    with pytest.raises(TvtaError, match="already exists"):
        write_onnx(fp32_bundle, path)
