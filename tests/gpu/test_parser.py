"""NVIDIA's own parser and compiler, from TensorRT for RTX, which builds engines without a GPU."""

import importlib.util
import json
import subprocess
import sys

import pytest

from edge.bundle import Bundle
from edge.graph import list_layers
from export.portable import write_onnx

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx"),
    reason="needs tensorrt-rtx, which `make test` installs on Linux x86-64",
)


def run_with_rtx(*arguments):
    return subprocess.check_output([sys.executable, "-m", "tests.gpu.with_rtx", *arguments], text=True).split()


@pytest.mark.parametrize(("bundle", "graphs"), [("fp32_bundle", 3), ("fp16_bundle", 3), ("deep_bundle", 5)])
def test_rtx_builds_portable_variants_and_single_file(bundle, graphs, tmp_path, request):
    directory = request.getfixturevalue(bundle)
    sizes = run_with_rtx("build", directory, write_onnx(directory, tmp_path / "model.onnx"))
    assert len(sizes) == graphs and min(map(int, sizes)) > 50_000


@pytest.mark.parametrize("bundle", ["fp32_bundle", "fp16_bundle", "deep_bundle"])
def test_rtx_parses_unmodified_stored_graphs(bundle, request):
    assert run_with_rtx("parse", request.getfixturevalue(bundle)) == ["True", "True"]


@pytest.mark.parametrize(
    ("bundle", "recurrences"),
    [("fp32_bundle", ["Fp32"] * 2), ("fp16_bundle", ["Fp16"] * 2), ("deep_bundle", ["Int4", "Int4", "Int8"])],
)
def test_rtx_parser_requests_each_plugin(bundle, recurrences, request):
    requested = run_with_rtx("ask", request.getfixturevalue(bundle))
    assert requested == ["SelectiveScan", "SelectiveScan", *(f"Recurrence{weights}" for weights in recurrences)]


@pytest.mark.parametrize("bundle", ["fp32_bundle", "fp16_bundle", "deep_bundle"])
def test_rtx_kernel_precisions_match_declared_layers(bundle, tmp_path, request):
    directory = request.getfixturevalue(bundle)
    reports = list(map(json.loads, run_with_rtx("inspect", directory, tmp_path / "timings")))
    for graph, report in zip(Bundle.open(directory).graphs, reports, strict=True):
        declared = {layer.name: layer.precision for layer in list_layers(graph) if layer.op.weights}
        reported = {name: precision for name, precision in report["layers"].items() if precision != "unknown"}
        assert report["layers"].keys() == declared.keys() and not report["fallbacks"]
        assert reported == {name: declared[name].replace("int4", "int8") for name in reported}
    encoder, decoder = (list(report["layers"].values()) for report in reports)
    assert "unknown" not in encoder and decoder.count("unknown") < len(decoder) / 2


def test_rtx_floating_point_convolutions_are_detected(deep_bundle, tmp_path):
    (report,) = map(json.loads, run_with_rtx("inspect", deep_bundle, tmp_path / "timings", "--fp16-weights"))
    assert len(report["fallbacks"]) == 12 and set(report["layers"].values()) == {"fp16"}
