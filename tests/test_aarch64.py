"""`run` and `listen` on an emulated Jetson's processor, compared with the host's results."""

import json

import numpy as np
import pytest

from benchmarks.clips import build_spoken_stream
from edge import Listener, Recognizer, listen
from tests.aarch64 import needs_aarch64, run_aarch64_python
from tvta.data.dataset import Clip

pytestmark = needs_aarch64


def test_emulator_reports_orin_cpu_and_has_no_torch():
    code = """
import importlib.util, platform
from llvmlite import binding
print(platform.machine(), importlib.util.find_spec("torch"), binding.get_host_cpu_name())
"""
    assert run_aarch64_python("-c", code).split() == ["aarch64", "None", "cortex-a78ae"]


def test_run_matches_host(int8_bundle, clip_path):
    line = json.loads(run_aarch64_python("-m", "tvta_cli", "run", int8_bundle, clip_path, "--json"))
    expected = Recognizer(int8_bundle, "cpu").predict_file(clip_path)
    assert (line["word"], line["probability"]) == ("open", pytest.approx(expected.probability, abs=0.01))


def test_listen_matches_host(int8_bundle, clip_path, tmp_path):
    stream, _ = build_spoken_stream([Clip(clip_path, "open")] * 2, 0.1, 0)
    np.save(recording := tmp_path / "stream.npy", stream)
    output = run_aarch64_python("-m", "tvta_cli", "listen", int8_bundle, recording, "--json")
    actual = [(line["word"], line["start_us"], line["end_us"]) for line in map(json.loads, output.splitlines())]
    expected = list(listen(Listener(Recognizer(int8_bundle, "cpu")), str(recording)))
    assert len(actual) == 2 and actual == [("open", word.start_us, word.end_us) for word in expected]
