"""The one file from events to a word: against `Recognizer`, from C++, and in TensorRT."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx.parser import parse_model

from edge import Recognizer
from edge.bundle import Bundle
from edge.onnx_runtime import open_session
from edge.prediction import LOW_CONFIDENCE, NOT_A_WORD
from export.from_events import append_postprocessing, build_metadata, postprocess_logits
from export.frontend.reasons import REASONS
from export.portable import write_onnx
from tests.export.test_front_end_graph import NO_ROI, RECORDINGS, run_traced, to_table
from tests.oracles import ORACLES
from tests.support import run_cli
from tests.tvta.scenes import shift_time
from tvta.errors import TvtaError
from tvta.events import read_npy
from tvta.frontend.localization import EMPTY_REGION, NO_MOTION, NO_MOUTH
from tvta.metrics.confidence import Confidence

ROOT = Path(__file__).parents[2]
ONNXRUNTIME_CPP = Path(os.environ.get("ORT", ORACLES / "onnxruntime-cpp"))


@pytest.fixture(scope="module")
def model_path(fp32_bundle, tmp_path_factory):
    return write_onnx(fp32_bundle, tmp_path_factory.mktemp("events") / "model.onnx", "events")


@pytest.fixture(scope="module")
def recordings(clip_path):
    """By name: the events, and their region."""
    names = (
        "a finer sensor",
        "a face with no region",
        "longer than the frames",
        "no face",
        "noise",
        "one flickering pixel",
    )
    word = read_npy(clip_path)
    origins_us = {"a word": 0, "since 1970": 1_800_000_000 * 10**6, "across 31 bits": 2**31 - int(word.t_us.mean())}
    spoken = {name: (shift_time(word, origin_us), NO_ROI) for name, origin_us in origins_us.items()}
    return spoken | {name: RECORDINGS[name][:2] for name in names}


def load_predictor(path):
    session = open_session(onnx.load(path), threads=1)
    names = [entry.name for entry in session.get_outputs()]

    def predict_word(recording, roi=NO_ROI):
        return dict(zip(names, session.run(None, {"events": to_table(recording), "roi": np.array(roi)}), strict=True))

    return predict_word


def test_file_matches_recognizer(fp32_bundle, model_path, recordings):
    recognizer, predict_word, reasons = Recognizer(fp32_bundle, "cpu"), load_predictor(model_path), set()
    for recording, roi in recordings.values():
        actual, expected = predict_word(recording, roi), recognizer.predict(recording, None if roi == NO_ROI else roi)
        assert actual["word"] == (recognizer.words.index(expected.word) if expected.word else -1)
        assert REASONS[actual["reason"]] == (expected.reason or "")
        assert [*actual["mouth"], *actual["span_us"]] == [*expected.roi, expected.start_us, expected.end_us]
        assert actual["lost"] == pytest.approx(expected.lost)
        probabilities = recognizer.backend.manifest.confidence.compute_probabilities(expected.logits)
        np.testing.assert_allclose(actual["probabilities"], probabilities, atol=1e-4)
        reasons.add(expected.reason)
    assert reasons >= {None, NO_MOUTH, NO_MOTION}


def test_each_precision_is_standard_onnx_and_recognizes_word(any_bundle, recordings, tmp_path):
    path = write_onnx(any_bundle, tmp_path / "model.onnx", "events")
    model, manifest = onnx.load(path), Bundle.open(any_bundle).manifest
    onnx.checker.check_model(model, full_check=True)
    assert [entry.domain for entry in model.opset_import] == [""] and not model.functions
    stored = {entry.key: entry.value for entry in model.metadata_props}
    assert stored["words"].split("\n") == list(manifest.vocabulary)
    assert float(stored["threshold"]) == manifest.confidence.threshold
    assert stored["words"].split("\n")[load_predictor(path)(*recordings["a word"])["word"]] == "open"


def test_each_precision_matches_recognizer_logits(any_bundle, clip_path, tmp_path):
    recognizer = Recognizer(any_bundle, "cpu")
    if "ONNX Runtime" in recognizer.backend.detail and recognizer.backend.manifest.precision == "int8":
        pytest.skip("the file has the arithmetic of TVTA's kernels, which this processor does not use")
    predict_word, word = load_predictor(write_onnx(any_bundle, tmp_path / "model.onnx", "events")), read_npy(clip_path)
    variants = [word[np.random.default_rng(seed).random(len(word)) < 0.8] for seed in range(9)]
    errors = [np.abs(predict_word(each)["logits"] - recognizer.predict(each).logits).max() for each in variants]
    # The median, because a float32 rounding error occasionally changes a quantized value.
    assert np.median(errors) < 1e-4


def test_command_matches_function(fp32_bundle, model_path, tmp_path):
    run_cli("onnx", fp32_bundle, "--out", tmp_path / "model.onnx", "--from", "events", check=True)
    assert (tmp_path / "model.onnx").read_bytes() == model_path.read_bytes()
    run_cli("onnx", fp32_bundle, "--out", tmp_path / "front.onnx", "--from", "events", "--to", "voxels", check=True)
    assert onnx.load(tmp_path / "front.onnx").graph.output[0].name == "voxels"


def test_invalid_input_gives_zero_probabilities(model_path, recordings):
    actual = load_predictor(model_path)(recordings["a word"][0], (500, 0, 128, 128))
    assert (actual["word"], REASONS[actual["reason"]]) == (-1, EMPTY_REGION) and not actual["probabilities"].any()


@pytest.mark.parametrize(
    ("odds", "knows_non_words", "front_end_reason", "probabilities", "word", "reason"),
    [
        ([1, 7, 1], True, "", [0.1, 0.7, 0.1], 1, ""),
        ([1, 7, 1], True, NO_MOUTH, [0.1, 0.7, 0.1], -1, NO_MOUTH),
        ([5, 3, 1], True, "", [0.5, 0.3, 0.1], -1, LOW_CONFIDENCE),
        ([0.1, 0.1, 0.05], True, "", [0.08, 0.08, 0.04], -1, NOT_A_WORD),
        ([0.01, 0.01, 0.08], False, "", [0.1, 0.1, 0.8], 2, ""),
        ([0.1, 0.1, 0.05], False, "", [0.4, 0.4, 0.2], -1, LOW_CONFIDENCE),
    ],
)
def test_postprocessing_matches_worked_values(odds, knows_non_words, front_end_reason, probabilities, word, reason):
    postprocess = partial(
        postprocess_logits, confidence=Confidence(temperature=2, threshold=0.6, knows_non_words=knows_non_words)
    )
    logits = 2 * np.log(np.float32([odds]))
    actual = run_traced(lambda *inputs: postprocess(*inputs).values(), logits, REASONS.index(front_end_reason))
    assert (actual[0], REASONS[actual[1]], actual[2]) == (word, reason, pytest.approx(probabilities, abs=1e-6))


def test_split_files_match_single_file(fp32_bundle, model_path, recordings, tmp_path):
    voxels = load_predictor(write_onnx(fp32_bundle, tmp_path / "front.onnx", "events", "voxels"))(
        *recordings["a word"]
    )["voxels"]
    network = open_session(onnx.load(write_onnx(fp32_bundle, tmp_path / "network.onnx")), threads=1)
    expected = load_predictor(model_path)(*recordings["a word"])["logits"]
    np.testing.assert_allclose(network.run(["logits"], {"voxels": voxels})[0], expected, atol=1e-5)


def test_invalid_arguments_raise(fp32_bundle, tmp_path):
    with pytest.raises(TvtaError, match="--from events --to voxels"):
        write_onnx(fp32_bundle, tmp_path / "model.onnx", "voxels", "voxels")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TvtaError, match="line break"):
        build_metadata(replace(Bundle.open(fp32_bundle).manifest, vocabulary={"two\nlines": ()}))


def test_manual_lists_reason_codes():
    rows = re.findall(r"^\| (\d) \| (.*?) ?\|", (ROOT / "docs/cpp.md").read_text("utf-8"), re.MULTILINE)
    assert [int(code) for code, _ in rows] == list(range(len(REASONS)))
    assert all(REASONS[int(code)].startswith(text.strip("` …")) for code, text in rows[1:])


@pytest.fixture(scope="module")
def recognize(tmp_path_factory):
    """The C++ example, built by the manual's own command."""
    if not ONNXRUNTIME_CPP.exists():
        pytest.skip("needs ONNX Runtime's C++ library, which `make onnxruntime-cpp` installs")
    directory = tmp_path_factory.mktemp("cpp")
    (directory / "examples").symlink_to(ROOT / "examples")
    (command,) = re.findall(r"^g\+\+ .*", (ROOT / "docs/cpp.md").read_text("utf-8"), re.MULTILINE)
    environment = os.environ | {"ORT": str(ONNXRUNTIME_CPP)}
    subprocess.run(f"{command} -Wall -Wextra -Werror", shell=True, check=True, cwd=directory, env=environment)
    return lambda *words: subprocess.run([directory / "recognize", *map(str, words)], capture_output=True, text=True)


def write_csv(recording, path):
    np.savetxt(path, to_table(recording), "%d", ",", header="t,x,y,p", comments="")
    return path


@pytest.mark.parametrize(
    "names",
    [("a word", "since 1970", "across 31 bits", "a face with no region", "no face", "noise"), ("a finer sensor",)],
)
def test_cpp_example_matches_run(recognize, fp32_bundle, model_path, recordings, names, tmp_path):
    files = [write_csv(recordings[name][0], tmp_path / f"{name}.csv") for name in names]
    roi = () if recordings[names[0]][1] == NO_ROI else recordings[names[0]][1]
    options = ["--roi", ",".join(map(str, roi))] if roi else []
    lines = run_cli("run", fp32_bundle, *files, "--json", "--time-unit", "us", *options, check=True).stdout.splitlines()
    for file, expected in zip(files, map(json.loads, lines), strict=True):
        printed = recognize(model_path, file, *roi).stdout
        if expected["word"]:
            word, probability = printed.split()
            assert (word, float(probability)) == (expected["word"], pytest.approx(expected["probability"], abs=1e-4))
        else:
            assert printed == f"(none: {expected['reason']})\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "cannot be read"), ("x,y,p,t\n1,2,0,4\n", "must start with"), ("t,x,y,p\n0.5,1,2,1\n", "four integers")],
)
def test_cpp_example_reports_invalid_file(recognize, model_path, text, message, tmp_path):
    if text:
        (tmp_path / "word.csv").write_text(text)
    result = recognize(model_path, tmp_path / "word.csv")
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr


def test_cpp_example_handles_empty_input_and_wrong_model(recognize, fp32_bundle, model_path, tmp_path):
    (empty := tmp_path / "empty.csv").write_text("t,x,y,p\n")
    assert recognize(model_path, empty).stdout == f"(none: {EMPTY_REGION})\n"
    assert "--from events" in recognize(write_onnx(fp32_bundle, tmp_path / "voxels.onnx"), empty).stderr


# The ops of the front end that TensorRT rejects according to the manual, and last a control that it accepts.
PROBES = (
    'g (int64[9] x, int64[9] i) => (int64[9] y) { y = ScatterElements <reduction = "add"> (x, i, x) }',
    "g (int64[9] x, bool[9] keep) => (int64[n] y) { y = Compress <axis = 0> (x, keep) }",
    "g (bool[9] x) => (int64[1, n] y) { y = NonZero (x) }",
    "g (int64[9] x, int64[9] z) => (int64[9] y) { y = BitwiseAnd (x, z) }",
    "g (int64[9] x, int64[9] z) => (int64[9] y) { y = BitwiseXor (x, z) }",
    "g (int64[9999] x) => (int64[3841] y, int64[3841] i) <int64[1] k = {3841}> { y, i = TopK (x, k) }",
    "g (int64[9999] x) => (int64[3840] y, int64[3840] i) <int64[1] k = {3840}> { y, i = TopK (x, k) }",
)


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx, as `make test` installs")
def test_tensorrt_builds_all_but_front_end(fp32_bundle, model_path, tmp_path):
    network = onnx.load(write_onnx(fp32_bundle, tmp_path / "network.onnx"))
    models = [parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {probe}') for probe in PROBES]
    models.append(append_postprocessing(network, Bundle.open(fp32_bundle).manifest))
    paths = [tmp_path / f"{number}.onnx" for number in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, path)
    command = [sys.executable, "-m", "tests.gpu.rtx_builds", model_path, *paths]
    assert subprocess.check_output(command, text=True).split() == ["rejected"] * 7 + ["built"] * 2
