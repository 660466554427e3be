import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edge.bundle import Bundle
from export.info import describe_model
from tvta.errors import TvtaError

FORMATS = Path(__file__).parents[1] / "formats"
STORED_MODELS = sorted(path.parent for name in ("run.json", "manifest.json") for path in FORMATS.glob(f"*/*/{name}"))


@pytest.mark.parametrize("directory", STORED_MODELS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_describe_reads_every_stored_format(directory):
    info = describe_model(directory)
    stored = json.loads((directory / {"run": "run.json", "bundle": "manifest.json"}[info.type]).read_text())
    assert info.words == list(stored["vocabulary"])
    assert info.layers and set(info.layers.values()) <= {"int4", "int8", "fp16", "fp32"}
    assert json.loads(json.dumps(info.as_json()))["layers"] == info.layers
    assert f"Words ({len(info.words)}): {', '.join(info.words)}" in info.format_lines()


def test_bundle_info_matches_manifest_and_run(int8_bundle, run):
    info, run_info, manifest = describe_model(int8_bundle), describe_model(run), Bundle.open(int8_bundle).manifest
    assert (info.type, info.precision, run_info.type, run_info.precision) == ("bundle", "int8", "run", "fp32")
    assert info.threshold == manifest.confidence.threshold == run_info.threshold
    assert [name for name in manifest.sensitivity if info.layers[name] == "fp16"] == list(manifest.float_layers)
    assert info.layers["tda.temporal.forwards.scan"] == "fp32"
    assert info.tensors["encoder.voxels"] == [None, 2, 44, 44] and run_info.tensors["voxels"] == [None, 24, 2, 44, 44]
    assert info.tensors["decoder.logits"] == [1, len(info.words)]
    assert run_info.origin["preset"] == "tiny" and run_info.origin["epochs_completed"] == len(run.read_metrics())
    assert info.format_lines()[-1].startswith("No engines")


def test_engines_are_listed_with_inspected_precision(tmp_path):
    bundle = shutil.copytree(FORMATS / "v3" / "int8", tmp_path / "bundle")
    key = dict.fromkeys(("architecture", "plugin_version", "graphs"), "")
    key |= {"gpu": "Orin", "multiprocessors": 8, "tensorrt": "10.3.0"}
    older = {"format_version": 1, "key": key, "plugins": True, "hashes": ["", ""]}
    records = {
        ".staging": "",
        "cpu-x": (FORMATS / "v4" / "cpu_engine.json").read_text(),
        "damaged": "{",
        "inspected": json.dumps(older | {"layers": {"a": "int8", "b": "fp16", "c": "int8"}, "int8_confirmed": True}),
        "older": json.dumps(older),
        "unconfirmed": json.dumps(older | {"layers": {"a": "unknown"}}),
    }
    for name, text in records.items():
        (bundle / "engines" / name).mkdir(parents=True)
        (bundle / "engines" / name / "engine.json").write_text(text)
    info = describe_model(bundle)
    cpu, damaged, inspected, uninspected, unconfirmed = (engine.summary for engine in info.engines)
    assert (cpu, inspected) == ("CPU backend with TVTA's kernels", "plugin engine for Orin with TensorRT 10.3.0")
    assert damaged.startswith("unreadable") and "not inspected" in uninspected and "not confirmed" in unconfirmed
    assert f"Engine inspected\n  {inspected}\n  int8 (2): a, c\n  fp16 (1): b\n" in "\n".join(info.format_lines())


def test_bundle_info_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; import export.info as m; print(m.describe_model(sys.argv[1]).type)"
    assert subprocess.check_output([sys.executable, "-c", code, FORMATS / "v3" / "int8"], text=True) == "bundle\n"


@pytest.mark.parametrize("name", ["missing", "."])
def test_other_directory_raises(name, tmp_path):
    with pytest.raises(TvtaError, match="not a run or a bundle"):
        describe_model(tmp_path / name)
