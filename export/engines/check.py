"""The self-check of a new engine. It does not import ONNX Runtime, which aborts in some power modes."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge.backend import Backend, pad_frames
from edge.bundle import Bundle
from edge.gpu.backend import TensorRtBackend
from edge.gpu.engine_files import RECORD
from edge.gpu.lowering import lower_graph
from export.engines.precision import FALLBACK_MESSAGE, compute_precision_report, format_precisions
from export.golden_errors import ERROR_MARGIN, GoldenErrors, compute_error_tolerance, measure_golden_errors
from tvta.errors import TvtaError
from tvta.events import as_events
from tvta.metrics.evaluation import compute_relative_error
from tvta.util.log import log_info
from tvta.util.storage import write_record
from tvta.voxels import MAX_COUNT, VoxelConfig, Voxels, voxelize


def check_engines(bundle_directory: Path, engine_directory: Path, cpu_errors: GoldenErrors) -> None:
    """Run the engines as `run` and `listen` do, and add their layers' precision to their record.

    Raises `TvtaError` for an incorrect output, or for an INT8 convolution that runs in floating point.
    """
    bundle = Bundle.open(bundle_directory)
    golden, manifest = bundle.golden, bundle.manifest
    engine = TensorRtBackend(bundle, engine_directory)

    def require_within_tolerance(output_name: str, error: float, cpu_error: float) -> None:
        tolerance = compute_error_tolerance(cpu_error, manifest.precision)
        if not error <= tolerance:
            raise TvtaError(f"its {output_name} differ from PyTorch's by {error:.2%}; the tolerance is {tolerance:.2%}")

    errors = measure_golden_errors(engine, golden)
    for on_gpu, on_cpu in zip(errors, cpu_errors, strict=True):
        for output_name, error, cpu_error in zip(("word logits", "viseme logits"), on_gpu, on_cpu, strict=True):
            require_within_tolerance(output_name, error, cpu_error)
    worst, worst_on_cpu = (max(word for word, _ in each) for each in (errors, cpu_errors))
    log_info(f"Self-check: whole clips have a maximum logit error of {worst:.2%} ({worst_on_cpu:.2%} on the CPU)")

    streamed_error = compute_relative_error(_infer_in_chunks(engine, golden.voxels[-1]), golden.logits[-1])
    require_within_tolerance("logits from a few frames at a time", streamed_error, cpu_errors[-1][0])
    log_info(f"Self-check: a clip encoded a few frames at a time has an error of {streamed_error:.2%}")

    for seed in range(2):  # the second run detects stale state from the first
        events = as_events(_generate_random_events(manifest.voxels, seed))
        replayed, *_ = engine.recognize(events)
        expected, *_ = engine.infer(voxelize(events, manifest.voxels))
        if not compute_relative_error(replayed, expected) <= ERROR_MARGIN["fp32"]:
            raise TvtaError("its logits from raw events differ from its logits from their voxels")
    log_info("Self-check: raw events and their voxels give the same logits")
    _check_precision(engine, bundle, engine_directory)


def _check_precision(engine: TensorRtBackend, bundle: Bundle, engine_directory: Path) -> None:
    encoder, decoder = (
        compute_precision_report(graph, lower_graph(graph, engine.record.variant), inspector_text)
        for graph, inspector_text in zip(bundle.graphs, engine.inspect_engines(), strict=True)
    )
    layers = encoder.layers | decoder.layers
    for line in format_precisions(layers):
        log_info(f"Layers in {line}")
    if fallbacks := encoder.list_fallbacks():
        counts = f"{len(fallbacks)} of its {len(encoder.int8_convolutions)}"
        raise TvtaError(f"{counts} INT8 convolutions {FALLBACK_MESSAGE}, including {fallbacks[0]}")
    record = replace(engine.record, layers=layers, int8_confirmed=encoder.is_int8_confirmed())
    write_record(engine_directory / RECORD, record)


def _infer_in_chunks(engine: Backend, voxels: Voxels) -> NDArray[np.float32]:
    """Encode one frame, then two, then three and so on, to cover the chunk sizes of a stream."""
    context = engine.manifest.context_frames
    padded, start = pad_frames(voxels, context), 0
    features: list[NDArray[np.float32]] = []
    while start < len(voxels):
        count = len(features) + 1
        features.append(engine.encode(padded[start : start + count + 2 * context]))
        start += count
    (logits,), *_ = engine.decode(np.concatenate(features))
    return logits


def _generate_random_events(config: VoxelConfig, seed: int) -> NDArray:
    """Unsorted, with a hot pixel, and with events outside the crop and past the last frame."""
    rng = np.random.default_rng(seed)
    events = np.zeros(20_000, [("t", "i8"), ("x", "i2"), ("y", "i2"), ("p", "?")])
    limits = {"t": (config.frames + 1) * config.bin_us, "x": config.sensor_px, "y": config.sensor_px, "p": 2}
    for name, limit in limits.items():
        events[name] = rng.integers(0, limit, len(events))
    events[: 8 * MAX_COUNT] = (0, config.sensor_px // 2, config.sensor_px // 2, True)
    return events
