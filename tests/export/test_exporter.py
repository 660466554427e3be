import shutil
from pathlib import Path

import pytest

import export.exporter
from calibration.evaluation.comparison import compare
from edge.bundle import Bundle, Graphs
from export.exporter import export_run
from tvta.errors import TvtaError


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def traced(fp32_bundle, monkeypatch):
    """Graphs that `export_run` gets at once, in place of tracing."""
    graphs = Bundle.open(fp32_bundle).graphs
    monkeypatch.setattr(export.exporter, "trace_model", lambda _: Graphs(*graphs))
    return graphs


def test_bundles_match_pytorch_accuracy(run, fp32_bundle, int8_bundle, data):
    _, fp32, int8 = compare(run.directory, [fp32_bundle, int8_bundle], data).rows
    assert fp32.agreement == 1 and fp32.max_logit_error < 1e-4
    assert int8.agreement >= 0.98 and 1e-3 < int8.max_logit_error < 1


def test_incorrect_graph_writes_nothing(run, int8_bundle, traced, tmp_path):
    next(node for node in traced.decoder.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    shutil.copytree(int8_bundle, tmp_path / "older")
    before = read_files(tmp_path)
    for out in ("older", "new"):
        with pytest.raises(TvtaError, match="differ from PyTorch's"):
            export_run(run.directory, tmp_path / out)
    assert read_files(tmp_path) == before and [path.name for path in tmp_path.iterdir()] == ["older"]


def test_unreachable_budget_writes_nothing(run, data, traced, tmp_path):
    with pytest.raises(TvtaError, match=r"no mix .* at most 0 points; .* it reached"):
        export_run(run.directory, tmp_path / "new", data=data, max_drop=0)
    assert not any(tmp_path.iterdir())


def test_incorrect_int8_graphs_write_nothing(run, data, traced, tmp_path, monkeypatch):
    def corrupt_graph(graph):
        for node in graph.graph.node:
            node.op_type = "Sub" if node.op_type == "Add" else node.op_type
        return graph

    monkeypatch.setattr(export.exporter, "convert_to_fp16", corrupt_graph)
    with pytest.raises(TvtaError, match="finished INT8 graphs would lose"):
        export_run(run.directory, tmp_path / "new", data=data)
    assert not any(tmp_path.iterdir())


def test_old_bundle_is_replaced_unless_other_files_exist(run, int8_bundle, traced, tmp_path):
    out = shutil.copytree(int8_bundle, tmp_path / "bundle")
    assert Bundle.open(export_run(run.directory, out)).manifest.precision == "fp32"
    (out / "notes.txt").write_text("mine")
    for occupied in (out, run.directory):
        with pytest.raises(TvtaError, match="already contains other files"):
            export_run(run.directory, occupied)
    assert (out / "notes.txt").read_text() == "mine"


def test_bundle_contains_no_local_paths(int8_bundle):
    for content in read_files(int8_bundle).values():
        assert b"site-packages" not in content and bytes(Path(__file__).parents[2] / "tvta") not in content


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_misspelt_keyword_raises_type_error(precision, tmp_path):
    with pytest.raises(TypeError, match="precison"):
        export_run(tmp_path, tmp_path / "out", precision, precison="fp16")
