import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from calibration.evaluation.comparison import compare
from calibration.evaluation.scoring import EvaluationTarget, evaluate_directory
from calibration.operations import count_operations
from tests.support import run_cli
from tvta.data.splits import split_training_data
from tvta.errors import TvtaError
from tvta.model.network import TVTA
from tvta.run import Run
from tvta.training.loop import train

STORED = Path(__file__).parents[1] / "formats" / "v1"
RUN, BUNDLE = STORED / "run", STORED / "int8"


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(STORED / "data", tmp_path / "data")


def test_val_is_scored_on_request_or_without_test(data, capsys):
    shutil.copytree(data / "train" / "yes", data / "val" / "yes" / "ann")
    scored = [evaluate_directory(RUN, data, split=split) for split in (None, "val", "train")]
    assert [(each.split, len(each.clips)) for each in scored] == [("test", 2), ("val", 2), ("train", 4)]
    assert "no test split" not in capsys.readouterr().err
    shutil.rmtree(data / "test")
    for outputs in (evaluate_directory(BUNDLE, data), *compare(RUN, [BUNDLE], data).outputs):
        assert (outputs.split, list(outputs.clips)) == ("val", ["yes/ann/0.npy", "yes/ann/1.npy"])
    assert count_operations(RUN, data) == count_operations(RUN, data, "val") != count_operations(RUN, data, "train")
    assert capsys.readouterr().err.count("no test split") == 3


def test_run_is_scored_on_holdout_without_val_or_test(data, tmp_path):
    shutil.rmtree(data / "test")
    run = train(data, tmp_path / "run", Run.open(RUN).record.config, settings=["train.epochs=0", "train.holdout=0.5"])
    held_out = {clip.name for clip in split_training_data(data, run.record.config.train, True).validation}
    assert len(held_out) == 2 and set(evaluate_directory(run, data, save=tmp_path / "saved").clips) == held_out
    assert set(compare(tmp_path / "saved", [BUNDLE], data).outputs[1].clips) == held_out
    for model, cause in ((BUNDLE, "is not a run"), (RUN, "held none out")):
        with pytest.raises(TvtaError, match=f"no clips in test/ or val/, and .* {cause}"):
            evaluate_directory(model, data)
    shutil.copy(data / "train/yes/0.npy", data / "train/yes/2.npy")
    with pytest.raises(TvtaError, match="trained on a different data set"):
        evaluate_directory(run, data)


def test_same_file_name_across_speakers_is_saved_separately(data, tmp_path):
    for speaker, clip in ((b"ann", "0.npy"), (b"j\xf6rg", "1.npy")):
        (directory := data / "test" / "yes" / os.fsdecode(speaker)).mkdir()
        shutil.copy(data / "train" / "yes" / clip, directory / "0.npy")
    bundle = shutil.copytree(BUNDLE, tmp_path / os.fsdecode(b"caf\xe9"))
    result = run_cli("eval", bundle, "--data", data, "--json", "--save", tmp_path / "saved", "--split", "test")
    summary = json.loads(result.stdout)
    assert (summary["clips"], summary["split"], set(summary["by_speaker"])) == (4, "test", {"ann", "j\\xf6rg"})
    assert compare(tmp_path / "saved", [BUNDLE], data).rows[1].clips == 4


def test_indexable_set_scores_equal_directory_scores(data):
    pairs = [(np.load(data / "test" / word / "0.npy"), word) for word in ("stop", "yes")]
    assert evaluate_directory(RUN, pairs).logits == evaluate_directory(RUN, data).logits


@pytest.mark.parametrize(("backend", "device"), [("auto", "cuda"), ("cpu", "cpu")])
def test_run_device_follows_backend(backend, device, monkeypatch):
    devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(TVTA, "to", lambda model, device: devices.append(device) or model)
    EvaluationTarget(RUN, backend)
    assert devices == [device]


def test_run_with_unsupported_backend_raises(data):
    with pytest.raises(TvtaError, match="backend cannot be 'tensorrt'"):
        evaluate_directory(RUN, data, backend="tensorrt")


@pytest.mark.parametrize("directory_name", ["_none", "at"])
def test_negatives_and_unknown_words_are_scored_as_negatives(data, tmp_path, capsys, directory_name):
    baseline = evaluate_directory(RUN, data).summary()
    shutil.copytree(data / "train" / "yes", data / "test" / directory_name / "ann")
    summary = evaluate_directory(RUN, data, save=tmp_path / "saved").summary()
    assert (summary["negatives"], summary["false_accept_rate"]) == (2, 1)  # the stored threshold is 0
    assert summary["by_speaker"]["ann"]["false_accept_rate"] == 1
    for key in ("clips", "accuracy", "by_word", "confusions", "kept", "false_reject_rate", "viseme_error_rate"):
        assert summary[key] == baseline[key]
    assert ("2 clips count as negatives" in capsys.readouterr().err) == (directory_name == "at")
    for reference in (RUN, tmp_path / "saved"):
        assert [(row.clips, row.negatives) for row in compare(reference, [BUNDLE], data).rows] == [(2, 2)] * 2


def test_split_of_only_negatives_has_no_accuracy(data):
    shutil.rmtree(data / "test")
    shutil.copytree(data / "train" / "yes", data / "test" / "_none")
    outputs = evaluate_directory(BUNDLE, data)
    summary = json.loads(json.dumps(outputs.summary(), allow_nan=False))
    assert (summary["accuracy"], summary["false_reject_rate"], summary["false_accept_rate"]) == (None, None, 1)
    assert "false accept rate 100.00% of 2 negatives" in outputs.format_lines()[1]
    with pytest.raises(TvtaError, match="no test clip is of a word"):
        compare(RUN, [BUNDLE], data)


def test_held_out_and_val_negatives_with_same_name_are_both_scored(data, tmp_path):
    for word in ("stop", "yes"):
        (data / "test" / word).rename(data / "train" / word / "ann")
    for split, word in (("train", "stop"), ("val", "yes")):
        shutil.copytree(data / "train" / word / "ann", data / split / "_none" / "ann")
    settings = ["train.epochs=0", "train.validation_speakers=ann"]
    run = train(data, tmp_path / "run", Run.open(RUN).record.config, settings=settings)
    assert evaluate_directory(run, data, save=tmp_path / "saved").labels == [0, 1, -1, -1]
    assert compare(tmp_path / "saved", [BUNDLE], data).outputs[1].labels == [0, 1, -1, -1]
