"""Writes a bundle as one file of standard ONNX, for runtimes without TVTA's kernels and plugins."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, compose, helper

from edge.bundle import Bundle
from edge.graph import GraphEditor, portable
from export.from_events import build_end_to_end_graph, build_front_end, build_metadata
from export.integer_layers import lower_to_integer_sums
from tvta.errors import TvtaError
from tvta.util.storage import BUNDLE_RECORD, require_replaceable_file, write_atomically


def write_onnx(
    bundle: Path | str,
    out: Path | str,
    start: Literal["voxels", "events"] = "voxels",
    stop: Literal["voxels"] | None = None,
) -> Path:
    """Write `bundle` as one new file of standard ONNX, and return its path.

    From "voxels" [frames, 2, H, W], the file outputs `logits`. From "events", it includes the front end, and
    outputs the word and its probability. With `stop="voxels"`, it contains only the front end.
    Raises `TvtaError` if `out` exists, or if the bundle is damaged or spiking.
    """
    out = Path(out)
    if (start, stop) not in (("voxels", None), ("events", None), ("events", "voxels")):
        raise TvtaError("use --from voxels, --from events, or --from events --to voxels")
    require_replaceable_file(out)
    opened = Bundle.open(bundle)
    opened.require_conventional("a single ONNX file")
    manifest = opened.manifest
    properties = {"manifest": (opened.directory / BUNDLE_RECORD).read_text("utf-8")}
    if start == "voxels":
        model = _merge_network(opened, portable)  # TensorRT needs the Q/DQ form
    elif stop == "voxels":
        model = build_front_end(manifest.voxels)
    else:
        model = build_end_to_end_graph(_merge_network(opened, lower_to_integer_sums), manifest)
    if start == "events":
        properties |= build_metadata(manifest)
    helper.set_model_props(model, properties)
    with write_atomically(out) as temporary_file:
        onnx.save(model, temporary_file)
    return out


def _merge_network(bundle: Bundle, lower: Callable[[ModelProto], ModelProto]) -> ModelProto:
    """The encoder and the decoder as one graph, from `voxels` to `logits`."""
    manifest = bundle.manifest
    encoder, decoder = compose.add_prefix(lower(bundle.graphs.encoder), "encoder/"), lower(bundle.graphs.decoder)
    editor = GraphEditor(compose.merge_models(encoder, decoder, [("encoder/features", "features")]))
    editor.source.graph.name = "tvta"
    editor.inputs = [helper.make_tensor_value_info("voxels", TensorProto.FLOAT, manifest.voxels.shape)]
    pads = editor.add_constant("context_frames", np.array([manifest.context_frames, 0, 0, 0] * 2, np.int64))
    editor.add_node("Pad", ["voxels", pads], "encoder/voxels")
    editor.copy_all_nodes()
    return editor.build_model()
