"""The kernels for ARM: their inner loops, and their results under emulation."""

import pickle

import numpy as np
import pytest

from benchmarks.arm_loops import CORES, LOOPS, compile_inner_loop, count_products
from calibration.quantizer import Quantizer
from calibration.ranges import measure_ranges
from edge.backend import pad_frames
from edge.bundle import Manifest
from edge.cpu.kernels.targets import get_host_target
from edge.weights import attach_weights
from export.tracing import trace_model
from tests.aarch64 import needs_aarch64, run_aarch64_python
from tests.support import make_random_model, run_on_target
from tvta.data.dataset import list_clips
from tvta.metrics.evaluation import compute_relative_error

ARM_SCRIPT = """
import pickle, sys
from edge.cpu.kernels.targets import get_host_target
from edge.cpu.program import Program
from edge.weights import StoredArrays
jobs = pickle.load(open(sys.argv[1], "rb"))
programs = [Program(graph, StoredArrays(graph), get_host_target(), 2) for graph, _ in jobs]
results = [(program.providers, program.run(**inputs)[0].tolist()) for program, (_, inputs) in zip(programs, jobs)]
pickle.dump(results, open(sys.argv[1], "wb"))
"""


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize(("tile", "rows"), LOOPS.values(), ids=LOOPS)
def test_inner_loop_has_one_instruction_per_product_and_no_spills(tile, rows, core):
    loop = compile_inner_loop(tile, rows, core)
    halves = 2 if tile.is_int4 and rows == 1 else 1
    assert count_products(loop) == rows * tile.vectors * tile.unroll * halves
    assert not any("[sp" in line or line.split()[0].startswith("st") for line in loop)


@needs_aarch64
@pytest.mark.skipif(not get_host_target(), reason="the reference is the host's kernels")
def test_neon_matches_host_kernels(data, tmp_path):
    """Other tests compare the host's kernels with PyTorch. The model is wide enough for int4, and has few frames."""
    wide = ["widths=[16,48,64,128]", "gru_hidden=128", "segment_hidden=128"]
    model = make_random_model(*(f"model.{setting}" for setting in wide), "voxels.frames=6")
    graphs, clips = trace_model(model), list_clips(data, "train")[:2]
    manifest = Manifest(1, "fp32", {}, (), model.voxel_config, 1)
    quantizers = map(Quantizer, graphs, measure_ranges(graphs, manifest, clips, "min-max"))
    encoder, decoder = (
        attach_weights(
            quantizer.quantize({name: layer.min_precision for name, layer in quantizer.layers.items()}),
            quantizer.arrays,
        )
        for quantizer in quantizers
    )
    voxels = {"voxels": pad_frames(clips[0].compute_voxels(model.voxel_config), 1)}
    features = {"features": run_on_target(get_host_target(), encoder, **voxels)[0]}
    jobs = [(encoder, voxels), (graphs.encoder, voxels), (decoder, features)]
    (file := tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    run_aarch64_python("-c", ARM_SCRIPT, file)
    providers, (int8_features, fp32_features, logits) = zip(*pickle.loads(file.read_bytes()), strict=True)
    expected = [run_on_target(get_host_target(), graph, **inputs)[0] for graph, inputs in jobs]
    assert providers == ({"NEON kernels"},) * 3
    np.testing.assert_array_equal(int8_features, expected[0])
    assert (
        compute_relative_error(fp32_features, expected[1]) < 1e-5
        and compute_relative_error(logits, expected[2]) < 0.003
    )


@needs_aarch64
def test_arm_defaults_to_onnx_runtime_and_kernels_require_sdot(int8_bundle):
    code = "import edge, sys; print(edge.Recognizer(sys.argv[1]).backend.detail)"
    assert run_aarch64_python("-c", code, int8_bundle) == "ONNX Runtime\n"
    code = "from edge.cpu.kernels.targets import get_host_target; print(get_host_target())"
    assert run_aarch64_python("-c", code, cpu="cortex-a72") == "None\n"
