"""Whole graphs on the CPU backend: in ONNX Runtime, and on each target that this processor can run."""

import gc
import json
import math
import platform
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import ModelProto

from calibration.quantizer import Quantizer
from calibration.ranges import measure_ranges
from edge import Recognizer
from edge.backend import pad_frames
from edge.bundle import Bundle
from edge.cpu import CpuBackend
from edge.cpu.fp16_emulation import convert_to_fp32
from edge.cpu.kernels.targets import get_host_target, list_host_targets
from edge.cpu.program import Program
from edge.graph import GraphEditor, list_layers
from edge.ops import Layer
from edge.ops.convolution import CONVOLUTION
from edge.ops.quantization import DEQUANTIZE, QUANTIZE
from edge.weights import StoredArrays, attach_weights
from export.tracing import trace_model
from tests.support import make_random_model, make_random_voxels, make_value_info, run_as_stored, run_on_target
from tvta.data.dataset import list_clips
from tvta.metrics.evaluation import compute_relative_error

for_each_provider = pytest.mark.parametrize("target", [None, *list_host_targets()], ids=str)
needs_kernels = pytest.mark.skipif(not get_host_target(), reason="no kernels for this processor")


@pytest.fixture(params=[1, 8, 127], ids=["usual", "saturating", "saturated"])
def voxels(int8_bundle, request):
    counts = Bundle.open(int8_bundle).golden.voxels[0].astype(int) * request.param
    return pad_frames(counts.clip(max=127).astype(np.uint8), 1)


@pytest.fixture
def stored_graphs(int8_bundle):
    return [convert_to_fp32(graph, keep_rounding=False) for graph in Bundle.open(int8_bundle).graphs]


def isolate_layer(encoder, layer):
    """Return a graph of one INT8 encoder `layer` with float inputs and output, which excludes upstream errors."""
    editor = GraphEditor(encoder)
    relu = {entry.output: entry.settings.get("relu") for entry in list_layers(encoder)}
    if layer.op.accepts_quantized:
        editor.inputs = [make_value_info(name, shape=[None] * 4) for name in layer.variable_inputs]
        for name, tensor in layer.variable_inputs.items():
            inputs = {"x": name, "y_scale": layer.inputs[f"{name}_scale"]}
            editor.add_layer(Layer(QUANTIZE, name, inputs, tensor, {"relu": relu[tensor]}, "int8"))
    editor.add_layer(layer)
    editor.add_layer(Layer(DEQUANTIZE, "y", {"x": layer.output, "x_scale": layer.inputs["y_scale"]}, "y", {}, "int8"))
    editor.outputs = [make_value_info("y")]
    return editor.build_model()


@for_each_provider
def test_encoder_layers_match_stored_graph_within_one_step(stored_graphs, voxels, target):
    """A quantized value may differ by 1, and only if it lies within the provider's error of a rounding tie.

    The FP32 error is 2^-14 of a step. ONNX Runtime also rounds each bias, by up to half the scale of a product.
    """
    editor, real = GraphEditor(stored_graphs[0]), {}
    for layer in (entry for entry in list_layers(stored_graphs[0]) if entry.op.weights):
        graph = isolate_layer(stored_graphs[0], layer)
        inputs = {name: real[tensor] for name, tensor in layer.variable_inputs.items() if tensor in real} or {
            "voxels": voxels
        }
        (real[layer.output],) = run_as_stored(graph, *(x.astype(np.float32) for x in inputs.values()))
        x_scale, weights_scales, y_scale = (
            editor.get_array(layer.inputs[k]) for k in ("x_scale", "weights_scales", "y_scale")
        )
        differences = np.rint(np.abs(run_on_target(target, graph, **inputs)[0] - real[layer.output]) / y_scale)
        error = 2.0**-14 + (0 if target else 0.5 * x_scale * weights_scales.max() / y_scale)
        assert differences.max() <= 1
        # Identical frames, such as the empty ones, have identical errors, so each is counted once.
        unique_differences = np.unique(np.concatenate([differences, real[layer.output]], 1), axis=0)[
            :, : differences.shape[1]
        ]
        expected = error * unique_differences.size
        assert unique_differences.sum() <= expected + 4 * math.sqrt(expected) + 1, layer.name


@for_each_provider
@pytest.mark.parametrize("bias", [-390, -130, 0, 1, 120])
@pytest.mark.parametrize("is_shortcut_signed", [False, True])
def test_residual_sum_is_exact_for_every_branch_and_shortcut_value(target, bias, is_shortcut_signed):
    """The branch is 1, 2 or 3 times x plus `bias`, which exceeds the int8 range on both sides. All scales are 1."""
    editor, gains = GraphEditor(ModelProto()), np.arange(16) % 3 + 1
    editor.source.graph.name = "residual"
    editor.inputs, editor.outputs = (
        [make_value_info(name, shape=[None] * 4) for name in ("x", "shortcut")],
        [make_value_info("y")],
    )
    scale = editor.add_constant("scale", np.float32(1))
    inputs = dict.fromkeys(["x_scale", "shortcut_scale", "y_scale"], scale)
    for name, relu in {"x": 1, "shortcut": int(not is_shortcut_signed)}.items():
        quantize = Layer(QUANTIZE, name, {"x": name, "y_scale": scale}, f"{name}:int8", {"relu": relu}, "int8")
        inputs[name] = editor.add_layer(quantize)
    parameters = {
        "weights": np.diag(gains).astype(np.int8)[..., None, None],
        "weights_scales": np.ones(16, np.float32),
        "bias": np.full(16, bias, np.float32),
    }
    inputs |= {name: editor.add_constant(name, value) for name, value in parameters.items()}
    editor.add_layer(Layer(CONVOLUTION, "conv", inputs, "sum", {"kernel": 1, "stride": 1, "relu": 1}, "int8"))
    editor.add_layer(Layer(DEQUANTIZE, "y", {"x": "sum", "x_scale": scale}, "y", {}, "int8"))
    sign, _, x, magnitude = np.indices((2, 16, 128, 128), np.float32)
    shortcut = magnitude - 128 * sign * is_shortcut_signed
    (y,) = run_on_target(target, editor.build_model(), x=x, shortcut=shortcut)
    np.testing.assert_array_equal(y, (gains[:, None, None] * x + bias + shortcut).clip(0, 127))


@for_each_provider
def test_encoder_matches_stored_graph_within_rounding_error(stored_graphs, fp32_bundle, voxels, target):
    """After one value differs, later rounding errors are independent, so their difference is sqrt(2) times either."""
    exact, rounded = (
        run_as_stored(graph, voxels.astype(np.float32))[0]
        for graph in (Bundle.open(fp32_bundle).graphs.encoder, stored_graphs[0])
    )
    (features,) = run_on_target(target, stored_graphs[0], voxels=voxels)
    assert np.linalg.norm(features - rounded) <= math.sqrt(2) * np.linalg.norm(rounded - exact)
    assert compute_relative_error(features, rounded) < 0.1  # even if the stored graph saturates
    for actual, expected in zip(
        run_on_target(target, stored_graphs[1], features=rounded), run_as_stored(stored_graphs[1], rounded), strict=True
    ):
        assert compute_relative_error(actual, expected) < 0.003


@needs_kernels
@pytest.mark.parametrize("bundle", ["fp32_bundle", "int8_bundle"])
def test_kernels_cover_preset_graphs(bundle, request):
    opened = Bundle.open(request.getfixturevalue(bundle))
    assert CpuBackend(opened.manifest, opened.graphs, kernels=True).detail == f"{get_host_target()} kernels"
    assert CpuBackend(opened.manifest, opened.graphs, kernels=False).detail == "ONNX Runtime"


@pytest.mark.parametrize(
    "settings",
    [
        [
            "model.widths=[16,48,64,128]",
            "model.gru_hidden=128",
            "model.segment_hidden=128",
        ],  # wide enough for int4
        ["model.embedding_kernel=1", "model.embedding_frames=1", "model.mamba.conv=1", "model.vga=mamba"],
        ["model.embedding_kernel=7", "voxels.crop_px=68", "voxels.cell_px=1", "model.gru_hidden=70"],
    ],
)
def test_mixed_precisions_match_stored_graphs(settings, int8_bundle, data):
    model, rng = make_random_model(*settings), np.random.default_rng(0)
    context, graphs, clips = model.encoder.window // 2, trace_model(model), list_clips(data, "train")[:2]
    manifest = replace(Bundle.open(int8_bundle).manifest, voxels=model.voxel_config, context_frames=context)
    quantizers = list(map(Quantizer, graphs, measure_ranges(graphs, manifest, clips, "min-max")))
    voxels = pad_frames(clips[0].compute_voxels(model.voxel_config), context)
    for fraction in (0.3, 0.6, 0.9, 1):
        layers = [layer for entry in quantizers for layer in entry.layers.values() if rng.random() < fraction]
        precisions = {layer.name: layer.min_precision if rng.random() < fraction else "int8" for layer in layers}
        encoder, decoder = (attach_weights(entry.quantize(precisions), entry.arrays) for entry in quantizers)
        (features,) = run_as_stored(encoder, voxels.astype(np.float32))
        rounding_error = compute_relative_error(features, run_as_stored(graphs.encoder, voxels.astype(np.float32))[0])
        for target in (None, get_host_target()):
            bound = 0.02 if target else math.sqrt(2) * rounding_error  # ONNX Runtime rounds biases
            assert compute_relative_error(run_on_target(target, encoder, voxels=voxels)[0], features) < bound
            outputs = run_on_target(target, decoder, features=features), run_as_stored(decoder, features)
            assert all(
                compute_relative_error(actual, expected) < 0.003 for actual, expected in zip(*outputs, strict=True)
            )


@for_each_provider
def test_program_releases_weight_arrays(int8_bundle, target):
    graph = Bundle.open(int8_bundle).graphs.decoder
    arrays = StoredArrays(graph)
    reference = weakref.ref(arrays)
    gc.disable()
    try:
        program = Program(graph, arrays, target)
        del arrays
        assert program.providers and reference() is None
    finally:
        gc.enable()


def test_recognizer_survives_overwritten_bundle_files(int8_bundle, clip_path, tmp_path):
    bundle = shutil.copytree(int8_bundle, tmp_path / "bundle")
    recognizer = Recognizer(bundle, "cpu")
    for path in bundle.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    expected = Recognizer(int8_bundle, "cpu").predict_file(clip_path).logits
    np.testing.assert_array_equal(recognizer.predict_file(clip_path).logits, expected)


def test_shared_recognizer_works_after_main_thread_exits(int8_bundle, clip_path):
    code = """
import edge, sys, threading
recognizer = edge.Recognizer(sys.argv[1], "cpu", 4)
expected = recognizer.predict_file(sys.argv[2]).logits
def predict_repeatedly():
    threading.main_thread().join()
    sys.stdout.write(str(sum((recognizer.predict_file(sys.argv[2]).logits == expected).all() for _ in range(20))))
for _ in range(3):
    threading.Thread(target=predict_repeatedly).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code, int8_bundle, clip_path], text=True) == "202020"


@pytest.mark.parametrize("kernels", [True, False])
def test_features_are_independent_of_frame_skipping_and_thread_count(int8_bundle, kernels):
    bundle = Bundle.open(int8_bundle)
    one, three = (CpuBackend(bundle.manifest, bundle.graphs, threads, kernels=kernels) for threads in (1, 3))
    (voxels,) = make_random_voxels(one.voxel_config)
    for active_frames in (24, 23, 22, 10, 1, 0):
        voxels[active_frames:] = 0
        np.testing.assert_array_equal(one.encode_clip(voxels), three.encode(pad_frames(voxels, 1)))


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86")
@pytest.mark.parametrize(
    ("processor", "kernels", "detail"),
    [("Haswell", True, "AVX2 kernels"), ("Haswell", False, "ONNX Runtime"), ("IvyBridge", True, "ONNX Runtime")],
)
def test_emulated_older_cpu_gives_same_logits(int8_bundle, processor, kernels, detail):
    """Haswell has AVX2 but no VNNI; IvyBridge has neither. Each provider is compared with itself on the host."""
    code = f"""
import json, sys, edge.bundle, edge.cpu
bundle = edge.bundle.Bundle.open(sys.argv[1])
backend = edge.cpu.CpuBackend(bundle.manifest, bundle.graphs, 1, kernels={kernels})
print(json.dumps([backend.detail, backend.infer(bundle.golden.voxels[0])[0].tolist()]))
"""
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", code, int8_bundle]
    provider, emulated = json.loads(subprocess.check_output(command))
    bundle = Bundle.open(int8_bundle)
    native = CpuBackend(bundle.manifest, bundle.graphs, kernels=detail != "ONNX Runtime")
    assert provider == detail and compute_relative_error(emulated, native.infer(bundle.golden.voxels[0])[0]) < 0.003
