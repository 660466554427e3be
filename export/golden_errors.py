"""A backend's error against PyTorch on a bundle's golden clips."""

from pathlib import Path

from edge.bundle import Bundle, Golden, Precision
from edge.recognizer import open_backend
from tvta.metrics.evaluation import Scorer, compute_relative_error

GoldenErrors = tuple[tuple[float, float], ...]  # for each clip, the relative errors of its word and viseme logits

ERROR_MARGIN = {"fp32": 1e-3, "fp16": 1e-2, "int8": 2e-2}


def compute_error_tolerance(trusted_error: float, precision: Precision) -> float:
    """The maximum relative error of a new backend, given the `trusted_error` of another on the same graphs."""
    return 2 * trusted_error + ERROR_MARGIN[precision]


def measure_golden_errors(scorer: Scorer, golden: Golden) -> GoldenErrors:
    logits, viseme_logits = scorer.score(golden.voxels)
    word_errors = map(compute_relative_error, logits, golden.logits)
    viseme_errors = map(compute_relative_error, viseme_logits, golden.viseme_logits)
    return tuple(zip(word_errors, viseme_errors, strict=True))


def measure_cpu_errors(bundle_directory: Path) -> GoldenErrors:
    """For a bundle that does not store them. This imports ONNX Runtime."""
    bundle = Bundle.open(bundle_directory)
    return measure_golden_errors(open_backend(bundle, "cpu"), bundle.golden)
