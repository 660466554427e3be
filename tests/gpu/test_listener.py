"""Streams on the TensorRT backend. Without `--gpu`, TensorRT is a test double."""

import shutil

import pytest

from benchmarks.clips import merge_events, split_into_packets
from edge import Listener, Recognizer
from export.engines.build import build_engines
from tests.edge.streams import collect_results, make_lips, make_noise
from tests.edge.test_listener import FORMATS
from tvta.metrics.evaluation import compute_relative_error


@pytest.mark.parametrize("normalizes", [False, True], ids=["frames as they arrive", "whole words"])
def test_listener_matches_cpu_backend(normalizes, tensorrt, tmp_path, request):
    source = request.getfixturevalue("int8_bundle") if normalizes else FORMATS / "v1" / "int8"
    build_engines(bundle := shutil.copytree(source, tmp_path / "bundle"))
    packets = split_into_packets(
        merge_events(make_noise((0, 5000), 0.05), make_lips((1500, 2500)), make_lips((3200, 3700), per_ms=25)), 30_000
    )
    on_gpu, on_cpu = (Recognizer(bundle, name, threshold=0) for name in ("tensorrt", "cpu"))
    assert on_gpu.backend.voxel_config.normalize == normalizes
    words, expected = collect_results(Listener(on_gpu), *packets), collect_results(Listener(on_cpu), *packets)
    assert len(words) == 2
    for word, reference in zip(words, expected, strict=True):
        assert (word.start_us, word.end_us) == (reference.start_us, reference.end_us)
        assert compute_relative_error(word.logits, reference.logits) < 0.03  # as for a single clip in INT8
