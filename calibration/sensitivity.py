"""The error that quantization causes in the logits, overall and by layer."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from calibration.quantizer import Precisions, Quantizer
from edge.backend import DecoderOutputs
from edge.cpu import CpuBackend
from edge.threads import map_in_parallel
from tvta.data.dataset import Clip
from tvta.util.log import track_progress

COMPETITOR_COUNT = 5


def compute_margin_error(logits: NDArray[np.float32], reference: NDArray[np.float32]) -> float:
    """The mean absolute change, in logits, of the margins between the top word of `reference` and the next words.

    Unlike accuracy or KL divergence, this does not shrink on clips that the model has memorised.
    """
    ranked = np.argsort(-reference, axis=1)[:, : COMPETITOR_COUNT + 1]
    change = np.take_along_axis(logits - reference, ranked, axis=1)
    return float(np.abs(change[:, 1:] - change[:, :1]).sum() / max(change[:, 1:].size, 1))


def measure_sensitivity(
    backend: CpuBackend, quantizers: Sequence[Quantizer], clips: Sequence[Clip], base: Precisions, changes: Precisions
) -> dict[str, float]:
    """The margin error that each of `changes` alone adds to `backend`, whose layers have the `base` precisions.

    The result is in descending order.
    """
    voxels = [clip.compute_voxels(backend.voxel_config) for clip in clips]
    features = list(map(backend.encode_clip, voxels))

    def compute_logits(run: Callable[[NDArray], DecoderOutputs], inputs: Sequence[NDArray]) -> NDArray[np.float32]:
        return np.concatenate([word_logits for word_logits, *_ in map_in_parallel(run, inputs, None)])

    def compute_layer_logits(name: str) -> NDArray[np.float32]:
        quantizer = next(each for each in quantizers if name in each.layers)
        graph = quantizer.quantize({**base, name: changes[name]})
        changed = backend.with_graph(graph, quantizer.arrays)
        if graph.graph.name == "encoder":
            return compute_logits(changed.infer, voxels)
        return compute_logits(changed.decode, features)

    reference = compute_logits(backend.decode, features)
    errors = {
        name: compute_margin_error(compute_layer_logits(name), reference)
        for name in track_progress(changes, "Measuring sensitivity")
    }
    return dict(sorted(errors.items(), key=lambda item: -item[1]))
