"""Model selection, run length and resumption, on a minimal network."""

import multiprocessing
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.support import make_event_array
from tvta.config import PRESETS, Config, load_config
from tvta.errors import TvtaError
from tvta.metrics.confidence import Confidence
from tvta.metrics.evaluation import Evaluation
from tvta.run import Run, load_model
from tvta.settings.model import ModelConfig
from tvta.settings.train import TrainConfig
from tvta.training import loader, loop, monitor, plan
from tvta.training.loop import train
from tvta.training.trainer import Trainer
from tvta.training.training_clips import load_training_clips

STORED = Path(__file__).parents[1] / "formats" / "v1"


@pytest.fixture
def data(tmp_path):
    """Two words, each with two clips to train on and one for validation."""
    directory = shutil.copytree(STORED / "data", tmp_path / "data")
    (directory / "test").rename(directory / "val")
    return directory


@pytest.fixture(autouse=True)
def preset(monkeypatch):
    """Returns a function that redefines the `tiny` preset."""

    def set_preset(**train_settings):
        config = Run.open(STORED / "run").record.config
        train_settings = {"keep": "best", **train_settings}
        monkeypatch.setitem(PRESETS, "tiny", replace(config, train=replace(config.train, **train_settings)))

    set_preset()
    monkeypatch.setattr(monitor.Figure, "savefig", lambda _, path, **__: path.touch())
    return set_preset


@pytest.fixture
def mock_accuracies(monkeypatch):
    """Sets the student's accuracy at each validation, then raises KeyboardInterrupt. Records its states."""

    def set_accuracies(*accuracies, teacher_accuracy=0.0):
        remaining, students = list(accuracies), []

        def evaluate_model(model, *_):
            accuracy = teacher_accuracy
            if model.decoder.classifier.weight.requires_grad:
                if not remaining:
                    raise KeyboardInterrupt
                students.append({key: value.clone() for key, value in model.state_dict().items()})
                accuracy = remaining.pop(0)
            is_correct = np.arange(100) < round(100 * accuracy)
            return Evaluation(np.where(is_correct, 0, 1), np.float32([[1, 0]] * 100), None)

        monkeypatch.setattr(loop, "_evaluate_sharded", evaluate_model)
        return students

    return set_accuracies


def assert_state_equal(model, state):
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_best_epoch_is_latest_tie_and_survives_interrupt(data, tmp_path, mock_accuracies):
    students = mock_accuracies(0.5, 0.8, 0.8, 0.6)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "run", "tiny", settings=["train.epochs=5"])
    later = mock_accuracies(0.7)
    run = train(data, tmp_path / "run")
    assert (run.get_selected_epoch(), run.get_selected_epoch("last")) == (3, 5)
    assert_state_equal(load_model(run), students[2])
    assert_state_equal(load_model(run, keep="last"), later[0])
    teachers = [run.load_model(teacher=True, keep=keep).decoder.classifier.weight for keep in ("best", "last")]
    assert not torch.equal(*teachers)
    train(data, run, settings=["train.keep=last"])
    assert_state_equal(load_model(run), later[0])


def test_earlier_epoch_wins_only_beyond_standard_error():
    # At 80% of 100 clips, the standard error is 4 points.
    assert [loop._is_within_standard_error(accuracy, 0.8, 100) for accuracy in (0.9, 0.77, 0.75)] == [True, True, False]


def test_early_stopping_persists_until_epochs_increase(data, tmp_path, mock_accuracies):
    mock_accuracies(0.4, 0.8, 0.8, 0.7)
    run = train(data, tmp_path / "run", "tiny", settings=["train.epochs=9", "train.patience=2"])
    assert len(run.read_metrics()) == 4 and run.is_finished()
    assert len(train(data, run).read_metrics()) == 4
    mock_accuracies(0.1, 0.1)
    assert len(train(data, run, settings=["train.epochs=10"]).read_metrics()) == 6


def test_extended_run_follows_longer_schedule(data, tmp_path, monkeypatch):
    run = train(data, tmp_path / "run", "tiny", settings=["train.epochs=3"])
    rates, step = [], Trainer.step

    def record_call(self, batch, epoch, epochs_done):
        rates.append(self.config.get_learning_rate(epochs_done))
        return step(self, batch, epoch, epochs_done)

    monkeypatch.setattr(Trainer, "step", record_call)
    train(data, run, "tiny", settings=["train.epochs=5"])
    assert rates == pytest.approx([5e-6 + (3e-3 - 5e-6) * (1 - 0.5**0.5) / 2, 5e-6])
    assert len(train(data, run, "tiny").read_metrics()) == 5
    with pytest.raises(TvtaError, match="has completed 5 epochs"):
        train(data, run, settings=["train.epochs=4"])


def test_least_steps_scales_epochs_and_save_interval(data, tmp_path, preset, monkeypatch):
    preset(epochs=2, least_steps=12, batch_clips=2)
    saves, save = [], Run.save
    monkeypatch.setattr(Run, "save", lambda *args: saves.append(len(args[2])) or save(*args))
    history = train(data, tmp_path / "run", "tiny").read_metrics()
    assert len(history) == 6 and [each.epoch for each in history if each.accuracy] == [3, 6] and saves == [0, 3, 6]
    tiny = load_config("tiny")
    for name, config in {
        "by key": load_config("tiny", settings=["train.epochs=2"]),
        "in Python": replace(tiny, train=replace(tiny.train, epochs=1)),
    }.items():
        assert len(train(data, tmp_path / name, config).read_metrics()) == config.train.epochs


def test_few_shot_overrides_skip_explicit_settings_and_init(data, tmp_path, monkeypatch):
    monkeypatch.setitem(plan.FEW_SHOT_OVERRIDES, "tiny", {"train.learning_rate": 0.02, "train.weight_decay": 0.3})

    def train_and_get_rate_and_decay(name, **options):
        config = train(data, tmp_path / name, "tiny", **options).record.config.train
        return config.learning_rate, config.weight_decay

    defaults = PRESETS["tiny"].train.learning_rate, PRESETS["tiny"].train.weight_decay
    assert train_and_get_rate_and_decay("few") == (0.02, 0.3)
    assert train_and_get_rate_and_decay("few", settings=["train.epochs=3"]) == (0.02, 0.3)  # a resumed run keeps them
    assert train_and_get_rate_and_decay("explicit", settings=[f"train.learning_rate={defaults[0]}"]) == (
        defaults[0],
        0.3,
    )
    assert train_and_get_rate_and_decay("fine-tuned", init=tmp_path / "few") == defaults
    monkeypatch.setattr(plan, "FEW_SHOT_CLIPS", 2)  # as many as each word has
    assert train_and_get_rate_and_decay("enough") == defaults


def test_resumed_run_ignores_preset_changes(data, tmp_path, preset, mock_accuracies):
    mock_accuracies(0.5)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "run", "tiny", settings=["train.seed=3"])
    stored = Run.open(tmp_path / "run").record
    preset(learning_rate=0.5, epochs=50, holdout=0.5)
    mock_accuracies(0.5)
    for config in ("tiny", None, load_config("tiny", settings=["train.seed=3"]), stored.config):
        run = train(data, tmp_path / "run", config)
        assert run.record == stored and len(run.read_metrics()) == 2
    for config, settings, cause in (
        ("tiny", ["train.learning_rate=0.5"], "train.learning_rate = 0.003"),
        (load_config("tiny", settings=["train.seed=0"]), [], "train.seed = 3"),
        ("small", [], "voxels.frames = 8"),
    ):
        with pytest.raises(TvtaError, match=rf"run: was trained with {cause};"):
            train(data, run, config, settings=settings)


def test_training_never_opens_test_split(data, tmp_path, capsys):
    (data / "val").rename(data / "test")
    (data / "test" / "yes" / "0.npy").write_bytes(b"")
    run = train(data, tmp_path / "run", "tiny")
    assert [each.accuracy for each in run.read_metrics()] == [{}, {}] and run.get_selected_epoch() == 2
    log = capsys.readouterr().err
    assert "no clips for validation" in log and "%" not in log and "the compiled CPU scan" in log
    with pytest.raises(TvtaError, match="has no best epoch"):
        run.load_model(keep="best")


def test_negatives_are_trained_on_but_not_in_vocabulary(data, tmp_path, monkeypatch):
    (data / "train" / "_none").mkdir()
    np.save(data / "train" / "_none" / "still.npy", make_event_array(0, 1, 1, 1))
    labels_by_name, batches = {}, loop.create_loader

    def record_call(clips, labels, *rest):
        labels_by_name.update(zip((clip.name for clip in clips), labels, strict=True))
        return batches(clips, labels, *rest)

    monkeypatch.setattr(loop, "create_loader", record_call)
    run = train(data, tmp_path / "run", "tiny", settings=["train.non_word_share=0"])
    assert labels_by_name == {"stop/0.npy": 0, "stop/1.npy": 0, "yes/0.npy": 1, "yes/1.npy": 1, "_none/still.npy": -1}
    assert run.load_model().words == ("stop", "yes") and run.record.config.train.non_word_share > 0
    assert train(data, run, "tiny", settings=["train.non_word_share=0"]).record == run.record


def test_recordings_outside_splits_are_logged(data, tmp_path, capsys):
    (data / "val").rename(data / "valid")
    train(data, tmp_path / "run", "tiny", settings=["train.epochs=0"])
    assert f"Not used: {data / 'valid'}: outside" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config(model=ModelConfig(widths=(24, 24, 32, 64))), "multiple of 16.*model.widths"),
        (Config(model=ModelConfig(tda="GRU")), "model.tda cannot be 'GRU'"),
        (Config(train=TrainConfig(learning_rate=float("nan"))), "train.learning_rate"),
        (Config(train=TrainConfig(seed=object())), "train.seed"),
        ("huge", "no preset is named 'huge'"),
    ],
)
def test_invalid_config_raises_before_reading_data(config, message, tmp_path):
    with pytest.raises(TvtaError, match=message):
        train(tmp_path / "no data", tmp_path / "run", config)
    assert not any(tmp_path.iterdir())


def test_non_utf8_output_path_raises_before_training(data, tmp_path):
    with pytest.raises(TvtaError, match=r"caf\\xe9: .*UTF-8; rename"):
        train(data, tmp_path / os.fsdecode(b"caf\xe9"), "tiny")
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize("keep", ["best", "last"])
@pytest.mark.parametrize(
    ("kl_weight", "teacher_accuracy", "expected"), [(0, 0.9, "teacher"), (0, 0.6, "student"), (1, 0.9, "student")]
)
def test_run_without_kl_loss_selects_more_accurate_model(
    data, tmp_path, mock_accuracies, capsys, keep, kl_weight, teacher_accuracy, expected
):
    mock_accuracies(0.5, 0.6, teacher_accuracy=teacher_accuracy)
    run = train(data, tmp_path / "run", "tiny", settings=[f"train.kl_weight={kl_weight}", f"train.keep={keep}"])
    assert not torch.equal(*(run.read_state(name)["decoder.classifier.weight"] for name in ("student", "teacher")))
    assert_state_equal(load_model(run), run.read_state(expected))
    assert_state_equal(load_model(run, teacher=True), run.read_state("teacher"))
    assert f"Selected the {expected} of epoch 2" in capsys.readouterr().err


def test_init_logs_dropped_words_before_training(data, tmp_path, monkeypatch, capsys):
    train(data, tmp_path / "same", init=STORED / "run", settings=["train.epochs=0"])
    assert "dropped" not in capsys.readouterr().err
    for split in ("train", "val"):
        (data / split / "stop").rename(data / split / "halt")
    monkeypatch.setattr(Trainer, "step", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "run", init=STORED / "run")
    assert "1 of the 2 words of --init have no training clips and are dropped from the new model: stop;" in (
        capsys.readouterr().err
    )


@pytest.mark.parametrize("source", ["val", "held-out speaker"])
def test_validation_negatives_are_scored_and_fitted(data, tmp_path, monkeypatch, capsys, source):
    settings = ["train.epochs=1"]
    if source == "val":
        shutil.copytree(data / "train" / "yes", data / "val" / "_none")
    else:
        shutil.copytree(data / "train" / "yes", data / "train" / "_none" / "ann")
        for word in ("stop", "yes"):
            (data / "val" / word).rename(data / "train" / word / "ann")
        settings.append("train.validation_speakers=ann")
    monkeypatch.setattr(Confidence, "fit", fit := Mock(return_value=Confidence()))
    (metrics,) = train(data, tmp_path / "run", "tiny", settings=settings).read_metrics()
    assert fit.call_args.args[1].tolist() == [0, 1, -1, -1]
    assert metrics.false_accept_rate == 1  # the threshold is 0
    assert "2 clips and 2 negatives for validation" in capsys.readouterr().err


@pytest.mark.parametrize("is_new_run", [True, False], ids=["new run", "stored run"])
def test_holdout_selects_speakers_only_in_new_runs(data, is_new_run):
    shutil.rmtree(data / "val")
    for word in ("stop", "yes"):
        (data / "train" / word).rename(data / word)
        for speaker in ("ann", "bob", "cy"):
            shutil.copytree(data / word, data / "train" / word / speaker)
    config = load_config("tiny", settings=["train.holdout=0.1"])
    stored = None if is_new_run else replace(Run.open(STORED / "run").record, has_flat_data=False)
    clips, _ = load_training_clips(data, config, stored)
    trained, held_out = ({clip.speaker for clip in group} for group in (clips.words, clips.validation))
    assert held_out and trained.isdisjoint(held_out) == is_new_run


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")
@pytest.mark.parametrize(
    ("target", "error"), [((Trainer, "step"), KeyboardInterrupt), ((loader, "create_views"), ValueError)]
)
def test_loader_workers_exit_on_exception(data, tmp_path, monkeypatch, target, error):
    monkeypatch.setattr(loader, "_count_workers", lambda _: 2)
    monkeypatch.setattr(*target, Mock(side_effect=error))
    children = set(multiprocessing.active_children())
    with pytest.raises(error) as raised:  # its traceback keeps the loader's iterator alive
        train(data, tmp_path / "run", "tiny", settings=["train.epochs=50"])
    assert raised.tb and set(multiprocessing.active_children()) == children
