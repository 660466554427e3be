import importlib.metadata
import json
import os
import re
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest

from edge.bundle import Bundle
from tests.support import run_cli


def test_export_uses_stored_calibration(run, data, tmp_path):
    copy = shutil.copytree(run.directory, tmp_path / "run")
    assert (
        "encoder.embedding" in run_cli("calibrate", copy, "--data", data, "--method", "entropy", "--clips", 16).stdout
    )
    exported = run_cli("export", copy, "--out", tmp_path / "bundle", "--data", data, "--max-drop", 50)
    assert exported.returncode == 0 and "Using the entropy calibration" in exported.stderr


def test_compare_matches_eval_and_fails_above_max_drop(fp32_bundle, int8_bundle, data, tmp_path):
    saved = tmp_path / "saved.json"
    scores = json.loads(run_cli("eval", fp32_bundle, "--data", data, "--json", "--save", saved).stdout)
    first, second = json.loads(run_cli("compare", saved, int8_bundle, "--data", data, "--json").stdout)["rows"]
    assert (scores["accuracy"], scores["clips"], second["precision"]) == (first["accuracy"], 96, "int8")
    failed = run_cli("compare", saved, int8_bundle, "--data", data, "--max-drop", -99, "--report", tmp_path / "r.html")
    assert failed.returncode == 1 and "cpu int8" in failed.stdout and (tmp_path / "r.html").exists()


def test_data_check_fails_on_invalid_clip(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / "test" / "yes" / "999.npy").touch()
    result = run_cli("data", "check", copy)
    assert result.returncode == 1 and "train: 288 clips of 8 words" in result.stdout and "999.npy" in result.stdout


def test_run_continues_after_invalid_file(int8_bundle, clip_path, tmp_path):
    result = run_cli("run", int8_bundle, tmp_path / "absent.npy", clip_path, "--json")
    line = json.loads(result.stdout)
    assert line.keys() == {
        "file",
        "word",
        "probability",
        "visemes",
        "events",
        "candidates",
        "reason",
        "roi",
        "start_us",
        "end_us",
        "lost",
    }
    assert (line["file"], line["word"], line["events"]) == (str(clip_path), "open", len(np.load(clip_path)))
    assert result.returncode == 1 and "absent.npy: cannot be read" in result.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run {run} {clip}", "this is a run, not a bundle"),
        ("run nowhere {clip}", "nowhere: no such directory"),
        ("run {bundle} {clip} --roi 1,2,3", "X,Y,W,H"),
        ("run {bundle} {clip} --backend npu", "no backend is named 'npu'"),
        ("eval {bundle} --data {clip}", "not a directory"),
        ("eval {bundle} --data {data} --teacher", "only the exported model"),
        ("export {bundle} --out new", "this is a bundle, not a run"),
        ("export {run} --out new --precision int8", "--data"),
        ("train {data} --out new --config absent.toml", "absent.toml: No such file"),
    ],
)
def test_user_error_prints_one_line(command, message, run, int8_bundle, data, clip_path, tmp_path):
    paths = {"run": run.directory, "bundle": int8_bundle, "data": data, "clip": clip_path}
    result = run_cli(*(word.format(**paths) for word in command.split()), cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "data synth {out}",
        "train {data} --out {out} --preset tiny",
        "export {run} --out {older}",
        "eval {older} --data {data} --save {out}",
        "onnx {older} --out {out}.onnx",
        "show {clip} --out {out}.png",
    ],
)
def test_full_disk_fails_without_data_loss(command, run, int8_bundle, data, clip_path, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    older = shutil.copytree(int8_bundle, tmp_path / "older")
    paths = {"run": run.directory, "older": older, "data": data, "clip": clip_path, "out": tmp_path / "out"}
    result = run_cli(*(word.format(**paths) for word in command.split()), preexec_fn=limit_file_size)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"error: {tmp_path}")
    assert list(tmp_path.iterdir()) == [older] and Bundle.open(older).manifest.precision == "int8"


def test_bench_reports_each_stage(int8_bundle):
    result = json.loads(run_cli("bench", int8_bundle, "--runs", 3, "--rate", 1000, "--json").stdout)
    assert list(result["stages"]) == ["voxelize", "encode", "decode", "predict"]
    assert all(0 < stage["median_ms"] <= stage["p99_ms"] for stage in result["stages"].values())
    assert (result["events"], result["runs"], result["power_mode"]) == (1200, 3, None)
    assert 30 < result["peak_memory_mb"] < 30_000


def test_version_matches_package():
    assert run_cli("--version").stdout == f"tvta {importlib.metadata.version('tvta')}\n"


def test_missing_extra_is_named(data):
    code = "import sys, tvta_cli; sys.modules['torch'] = None; tvta_cli.main()"
    result = subprocess.run([sys.executable, "-c", code, "train", data, "--out", "x"], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.endswith("pip install '.[train]'\n")


def test_info_describes_run_and_bundle(run, int8_bundle):
    of_run, of_bundle = (json.loads(run_cli("info", path, "--json").stdout) for path in (run.directory, int8_bundle))
    assert (of_run["type"], of_bundle["type"], of_bundle["precision"]) == ("run", "bundle", "int8")
    assert of_run["words"] == of_bundle["words"] == list(run.record.vocabulary)
    assert "encoder.embedding" in run_cli("info", int8_bundle).stdout


def test_orientation_options_restore_the_prediction(int8_bundle, clip_path, tmp_path):
    events = np.load(clip_path)
    events["x"], events["y"], events["p"] = events["y"].copy(), events["x"].copy(), 1 - events["p"]
    np.save(transposed := tmp_path / "transposed.npy", events)
    expected = json.loads(run_cli("run", int8_bundle, clip_path, "--json").stdout)
    result = run_cli("run", int8_bundle, transposed, "--json", "--rotate", 90, "--flip", "x", "--invert-polarity")
    assert json.loads(result.stdout) == expected | {"file": str(transposed)}


def test_ascii_locale_escapes_non_ascii_output(int8_bundle, clip_path, tmp_path):
    path = shutil.copy(clip_path, tmp_path / "\u00e9.npy")
    result = run_cli("run", int8_bundle, path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and "\\xe9.npy  open" in result.stdout


def test_help_shows_no_value_for_flags():
    assert re.search(r"--json +Print JSON", run_cli("eval", "--help").stdout)
