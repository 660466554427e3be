"""Chooses each layer's precision under an accuracy budget: few layers in floating point, and many in INT4."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from calibration.calibrate import SENSITIVITY_CLIPS, Calibration
from calibration.quantizer import Precisions, Quantizer
from calibration.sensitivity import compute_margin_error, measure_sensitivity
from edge.bundle import Graphs, Manifest
from edge.cpu import CpuBackend
from edge.weights import attach_weights
from tvta.data.dataset import Clip
from tvta.errors import TvtaError
from tvta.metrics.evaluation import Evaluation, evaluate
from tvta.util.log import log_info

# The fraction of unseen clips per logit of top-2 margin, near a margin of 0. docs/int8.md gives its source.
TIE_DENSITY = 0.25

DropFunction = Callable[[Collection[str]], float]  # from a set of layers to the accuracy drop in points


def estimate_drop(logits: NDArray[np.float32], reference: NDArray[np.float32]) -> float:
    """The accuracy drop in points that the margin error of `logits` would cause on unseen clips.

    Half of the errors reduce the margin and flip the clips within it, and half of those clips were correct.
    Clips that become correct are not credited, because one test set may contain none.
    """
    return 100 * TIE_DENSITY * compute_margin_error(logits, reference) / 4


def compute_significant_drop(candidate: Evaluation, reference: Evaluation) -> float:
    """The measured accuracy drop in points, minus its standard error."""
    is_correct = candidate.predictions == candidate.labels
    was_correct = reference.predictions == reference.labels
    net_loss_count = int(was_correct.sum() - is_correct.sum())
    flip_count = np.count_nonzero(is_correct != was_correct)
    return 100 * (net_loss_count - math.sqrt(flip_count)) / len(is_correct)


def meet_budget(
    graphs: Graphs, manifest: Manifest, calibration: Calibration, clips: Sequence[Clip], max_drop: float
) -> tuple[Graphs, Precisions]:
    """The quantized graphs that lose at most `max_drop` points on `clips`, and each quantized layer's precision."""
    backend = CpuBackend(manifest, graphs)
    quantizers = list(map(Quantizer, graphs, calibration.ranges))
    reference = evaluate(backend, clips)
    ranked = list(calibration.sensitivity)

    def assign_precisions(float_layers: Collection[str], int4_layers: Collection[str] = ()) -> Precisions:
        return {name: "int4" if name in int4_layers else "int8" for name in ranked if name not in float_layers}

    def build_backend(precisions: Precisions) -> CpuBackend:
        nonlocal backend  # each backend reuses the unchanged layers of the previous one
        for quantizer in quantizers:
            backend = backend.with_graph(quantizer.quantize(precisions), quantizer.arrays)
        return backend

    @cache
    def measure_drop(float_layers: frozenset[str], int4_layers: frozenset[str] = frozenset()) -> float:
        candidate = evaluate(build_backend(assign_precisions(float_layers, int4_layers)), clips)
        drop = max(estimate_drop(candidate.logits, reference.logits), compute_significant_drop(candidate, reference))
        log_info(f"With {len(float_layers)} layers in floating point and {len(int4_layers)} in INT4: {drop:.3f} points")
        return drop

    float_layers = frozenset(find_min_layers(ranked, lambda names: measure_drop(frozenset(names)), max_drop))
    int8 = assign_precisions(float_layers)
    layers = (layer for quantizer in quantizers for layer in quantizer.layers.values())
    changes: Precisions = {
        layer.name: "int4" for layer in layers if layer.min_precision == "int4" and layer.name in int8
    }
    errors = measure_sensitivity(build_backend(int8), quantizers, clips[:SENSITIVITY_CLIPS], int8, changes)
    sizes = {name: size for quantizer in quantizers for name, size in quantizer.sizes.items()}
    # Errors add in quadrature, so this orders the layers by their error per byte saved.
    candidates = sorted(errors, key=lambda name: errors[name] ** 2 / sizes[name])
    int4_layers = find_max_layers(candidates, lambda names: measure_drop(float_layers, frozenset(names)), max_drop)
    precisions = assign_precisions(float_layers, int4_layers)
    return Graphs(*(attach_weights(each.quantize(precisions), each.arrays) for each in quantizers)), precisions


def find_max_layers(ranked: Sequence[str], measure_drop: DropFunction, max_drop: float) -> Sequence[str]:
    """The longest prefix of `ranked` within `max_drop`. The empty prefix must be within it."""
    if not ranked or measure_drop(ranked) <= max_drop:
        return ranked
    counts = range(len(ranked))
    failing_count = bisect_left(counts, True, 1, key=lambda count: not measure_drop(ranked[:count]) <= max_drop)
    return ranked[: failing_count - 1]


def find_min_layers(ranked: Sequence[str], measure_drop: DropFunction, max_drop: float) -> list[str]:
    """The shortest prefix of `ranked` within `max_drop`, without each layer that then proves unnecessary."""
    max_count = len(ranked) - 1  # an INT8 model has at least one INT8 layer
    low, high = 0, 0
    while not measure_drop(ranked[:high]) <= max_drop:  # an exponential search, since the prefix is usually short
        if high == max_count:
            raise TvtaError(
                f"no mix of INT8 and floating point loses at most {max_drop:g} points; with only {ranked[-1]} in INT8 "
                f"it reached {measure_drop(ranked[:max_count]):.3g}; raise --max-drop, or use --precision fp16"
            )
        low, high = high + 1, min(2 * high + 1, max_count)
    length = bisect_left(range(high), True, low, key=lambda count: measure_drop(ranked[:count]) <= max_drop)
    selected = list(ranked[:length])
    for layer in selected[-2::-1]:  # the last layer is necessary, or the prefix would be shorter
        remaining = [other for other in selected if other != layer]
        if measure_drop(remaining) <= max_drop:
            selected = remaining
    return selected
