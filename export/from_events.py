"""One graph from an utterance's events to its word: the front end, the network and the postprocessing."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from edge import ops
from edge.bundle import Manifest
from edge.prediction import LOW_CONFIDENCE, NOT_A_WORD
from export.frontend.graph import trace_front_end
from export.frontend.reasons import FIRST_ERROR_CODE, REASONS, get_reason_code
from export.frontend.tensor import Tensor, emit, select, trace_graph
from export.frontend.traced.arrays import pad
from tvta.errors import TvtaError
from tvta.metrics.confidence import Confidence
from tvta.settings.voxels import VoxelConfig


def _declare_int64(name: str, *shape: int | str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, shape)


def _declare_float(name: str, *shape: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


INPUTS = (_declare_int64("events", "count", 4), _declare_int64("roi", 4))
LOCALIZATION_OUTPUTS = (_declare_int64("mouth", 4), _declare_int64("span_us", 2), _declare_float("lost"))
FRONT_END_REASON = _declare_int64("front_end_reason")


def build_front_end(config: VoxelConfig) -> ModelProto:
    """From `events` and `roi` to `voxels`, and the localization."""
    graph = trace_graph("front_end", partial(trace_front_end, config=config), INPUTS)
    return _concatenate_graphs(
        [graph], INPUTS, [_declare_float("voxels", *config.shape), FRONT_END_REASON, *LOCALIZATION_OUTPUTS]
    )


def append_postprocessing(network: ModelProto, manifest: Manifest) -> ModelProto:
    """Add the outputs `word`, `reason` and `probabilities` to `network`, which maps `voxels` to `logits`."""
    graph = trace_graph(
        "postprocessing",
        partial(postprocess_logits, confidence=manifest.confidence),
        [network.graph.output[0], FRONT_END_REASON],
    )
    outputs = [
        _declare_int64("word"),
        _declare_int64("reason"),
        _declare_float("probabilities", len(manifest.vocabulary)),
    ]
    inputs = [*network.graph.input, FRONT_END_REASON]
    return _concatenate_graphs([network.graph, graph], inputs, [*outputs, *network.graph.output], network)


def build_end_to_end_graph(network: ModelProto, manifest: Manifest) -> ModelProto:
    """`network` between the front end and the postprocessing."""
    first, second = build_front_end(manifest.voxels), append_postprocessing(network, manifest)
    return _concatenate_graphs(
        [first.graph, second.graph], INPUTS, [*second.graph.output, *LOCALIZATION_OUTPUTS], network
    )


def postprocess_logits(logits: Tensor, front_end_reason: Tensor, confidence: Confidence) -> dict[str, Tensor]:
    """The prediction that `Recognizer` derives from `logits` [1, words]."""
    scaled = logits / confidence.temperature  # TensorRT's softmax and argmax need both axes
    if confidence.knows_non_words:  # the negative class has a logit of 0
        probabilities = emit("Softmax", pad(scaled, (0, 0), (0, 1)))[0, :-1]
    else:
        probabilities = emit("Softmax", scaled)[0]
    best = emit("ReduceMax", probabilities, keepdims=0)
    rejection = select(1 - probabilities.sum() > best, get_reason_code(NOT_A_WORD), get_reason_code(LOW_CONFIDENCE))
    reason = select(front_end_reason > 0, front_end_reason, select(best < confidence.threshold, rejection, 0))
    return {
        "word": select(reason > 0, -1, logits.argmax(1)[0]),
        "reason": reason,
        "probabilities": select(reason >= FIRST_ERROR_CODE, np.float32(0), probabilities),
    }


def build_metadata(manifest: Manifest) -> dict[str, str]:
    """The metadata that a program needs to interpret the outputs, readable without a JSON parser.

    Raises `TvtaError` if a word contains a line break.
    """
    if multiline_words := [word for word in manifest.vocabulary if "\n" in word]:
        raise TvtaError(f"the word {multiline_words[0]!r} contains a line break; rename its directory, and train again")
    return {
        "words": "\n".join(manifest.vocabulary),
        "reasons": "\n".join(REASONS),
        "threshold": str(manifest.confidence.threshold),
        "temperature": str(manifest.confidence.temperature),
        "knows_non_words": str(int(manifest.confidence.knows_non_words)),
    }


def _concatenate_graphs(
    graphs: Sequence[GraphProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    versions_from: ModelProto | None = None,
) -> ModelProto:
    """Each of `graphs` reads the outputs of the earlier ones by name."""
    nodes = [node for graph in graphs for node in graph.node]
    weights = [tensor for graph in graphs for tensor in graph.initializer]
    return helper.make_model(
        helper.make_graph(nodes, "tvta", inputs, outputs, weights),
        producer_name="tvta",
        ir_version=versions_from.ir_version if versions_from else ops.IR_VERSION,
        opset_imports=versions_from.opset_import if versions_from else [helper.make_opsetid("", ops.OPSET)],
    )
