"""The package as a Jetson on JetPack 6 has it: from a wheel, under Python 3.10 and NumPy 1.26, without torch."""

import json
import os
import subprocess

import pytest

from calibration.evaluation.scoring import evaluate_directory
from edge import Recognizer
from tests.oracles import ORACLES

BIN = ORACLES / "python3.10" / "bin"

pytestmark = pytest.mark.skipif(not BIN.exists(), reason="needs the environment that `make base-install` makes")


def run_program(program, *arguments, cwd):
    environment = os.environ | {"PYTHONPATH": ""}  # or the checkout could shadow the installed package
    return subprocess.check_output([BIN / program, *arguments], cwd=cwd, env=environment, text=True)


def test_environment_matches_jetpack_and_includes_kernels(tmp_path):
    code = """
import importlib.resources, importlib.util, numpy, sys
kernels = importlib.resources.files("edge.gpu") / "kernels"
print(sys.version_info[1], numpy.__version__[:4], importlib.util.find_spec("torch"), len(list(kernels.iterdir())))
assert "site-packages" in str(kernels)
"""
    assert run_program("python", "-c", code, cwd=tmp_path).split() == ["10", "1.26", "None", "4"]


def test_base_install_runs_bundle(any_bundle, clip_path, tmp_path):
    line = json.loads(run_program("tvta", "run", any_bundle, clip_path, "--json", cwd=tmp_path))
    expected = Recognizer(any_bundle, "cpu").predict_file(clip_path)
    assert (line["word"], line["probability"]) == ("open", pytest.approx(expected.probability, abs=0.01))


def test_base_install_writes_and_runs_onnx_from_events(fp32_bundle, clip_path, tmp_path):
    run_program("tvta", "onnx", fp32_bundle, "--out", "model.onnx", "--from", "events", cwd=tmp_path)
    code = """
import sys, tvta, numpy as np, onnxruntime
clip, session = np.load(sys.argv[1]), onnxruntime.InferenceSession("model.onnx")
events = np.stack([clip[name] for name in "txyp"], 1).astype(np.int64)
(word,) = session.run(["word"], {"events": events, "roi": np.zeros(4, np.int64)})
print(session.get_modelmeta().custom_metadata_map["words"].splitlines()[word])
"""
    assert run_program("python", "-c", code, clip_path, cwd=tmp_path) == "open\n"


def test_base_install_compares_with_saved_outputs(run, fp32_bundle, data, tmp_path):
    evaluate_directory(run.directory, data, save=tmp_path / "saved")
    arguments = ("saved", fp32_bundle, "--data", data, "--json", "--report", "report.html")
    assert json.loads(run_program("tvta", "compare", *arguments, cwd=tmp_path))["rows"][1]["max_logit_error"] < 1e-4
