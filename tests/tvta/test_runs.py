"""Complete runs: interrupted, resumed, distributed, and initialized from another run."""

import shutil
import subprocess
import sys
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tvta.config import load_config
from tvta.data.dataset import list_clips
from tvta.errors import TvtaError
from tvta.metrics.evaluation import evaluate
from tvta.run import Run
from tvta.training.initialization import load_run_config
from tvta.training.loop import train
from tvta.training.monitor import draw_curves
from tvta.training.trainer import Trainer
from tvta.util.storage import lock_directory

SETTINGS = ["train.epochs=3", "train.batch_clips=4"]
KILLED_SAVE = """
import os, pathlib, sys
from tvta.util.storage import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as path:
    path.touch()
    os._exit(1)
"""


@pytest.fixture
def small_data(data, tmp_path):
    """Two words with four clips each."""
    for split in ("train", "test"):
        for word in ("yes", "stop"):
            (tmp_path / "small_data" / split / word).mkdir(parents=True)
            for path in sorted((data / split / word).iterdir())[:4]:
                shutil.copy(path, tmp_path / "small_data" / split / word)
    return tmp_path / "small_data"


def load_tiny_config(*settings):
    return load_config("tiny", settings=[*SETTINGS, *settings])


def build_train_arguments(data, out, *settings):
    return ["-m", "tvta_cli", "train", data, "--out", out, "--preset", "tiny", *(f"--set={each}" for each in settings)]


def test_run_resumes_to_identical_weights_after_sigkill(small_data, tmp_path):
    settings, out = [*SETTINGS, "train.epochs=8"], tmp_path / "killed"
    with subprocess.Popen(
        [sys.executable, *build_train_arguments(small_data, out, *settings)], stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if line.startswith(b"epoch 2/"))
        time.sleep(0.05)
        process.kill()
    assert 2 <= len(Run.open(out).read_metrics()) < 8
    subprocess.run([sys.executable, "-c", KILLED_SAVE, out / "checkpoint.safetensors"])
    assert list(out.glob(".checkpoint*"))
    resumed, uninterrupted = (
        train(small_data, directory, load_tiny_config(*settings)) for directory in (out, tmp_path / "uninterrupted")
    )
    for part in ("student", "teacher", "optimizer"):
        torch.testing.assert_close(resumed.read_state(part), uninterrupted.read_state(part), atol=0, rtol=0)
    assert not list(out.glob(".checkpoint*"))


def test_two_processes_validate_each_clip_once(small_data, run, tmp_path):
    (small_data / "test").rename(small_data / "val")
    for split in ("train", "val"):  # odd numbers, which two processes cannot divide evenly
        next((small_data / split / "yes").iterdir()).unlink()
    next((small_data / "val" / "stop").iterdir()).rename(small_data / "val" / "yes" / "mislabelled.npy")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    arguments = build_train_arguments(small_data, tmp_path / "run", *SETTINGS, "train.learning_rate=1e-4")
    result = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", *arguments, "--init", run.directory], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "2 x cpu" in result.stderr and result.stderr.count("epoch 3/3") == 1
    trained = Run.open(tmp_path / "run")
    for name, accuracy in trained.read_metrics()[-1].accuracy.items():
        assert (
            0 < accuracy == evaluate(trained.load_model(name == "teacher"), list_clips(small_data, "val")).accuracy < 1
        )


@pytest.mark.parametrize(("bad_step", "subject"), [(3, "the word loss"), (4, "a weight")])
def test_non_finite_value_preserves_last_checkpoint(small_data, tmp_path, monkeypatch, bad_step, subject):
    steps, step = [], Trainer.step

    def inject_nan(self, *arguments):
        steps.append(step(self, *arguments))
        if len(steps) == bad_step:
            self.student.decoder.classifier.bias.data[0] = torch.nan
        return steps[-1]

    monkeypatch.setattr(Trainer, "step", inject_nan)
    with pytest.raises(TvtaError, match=f"{subject} is not finite in epoch 2; the checkpoint remains at epoch 1"):
        train(small_data, tmp_path / "run", load_tiny_config())
    stored = Run.open(tmp_path / "run")
    assert len(stored.read_metrics()) == 1 and all(
        each.isfinite().all() for each in stored.read_state("student").values()
    )


def test_init_copies_weights_and_rows_of_shared_words(small_data, run, tmp_path):
    for split in ("train", "test"):
        (small_data / split / "stop").rename(small_data / split / "halt")
    config = load_config(load_run_config(run.directory, small_data), settings=["train.epochs=0"])
    new, old = train(small_data, tmp_path / "run", config, init=run.directory).load_model(), run.load_model()
    assert new.words == ("halt", "yes")
    torch.testing.assert_close(new.encoder.state_dict(), old.encoder.state_dict(), atol=0, rtol=0)
    assert torch.equal(new.decoder.classifier.weight[1], old.decoder.classifier.weight[old.words.index("yes")])
    with pytest.raises(TvtaError, match="a different --init"):
        train(small_data, tmp_path / "run", config)
    with pytest.raises(TvtaError, match=r"--init: .*word_encoder.* \(192, 64\) in that run and \(96, 64\) in this one"):
        train(small_data, tmp_path / "other", load_tiny_config("model.gru_hidden=32"), init=run.directory)


def test_tensorboard_and_plot_match_metrics(run):
    board, history = EventAccumulator(str(run.directory / "tensorboard"), {"tensors": 0}).Reload(), run.read_metrics()
    assert [event.step for event in board.Tensors("accuracy/teacher")] == [4, 8, 12, 14]
    logged = [event.tensor_proto.float_val[0] for event in board.Tensors("loss/ctc")]
    assert logged == pytest.approx([metrics.losses["ctc"] for metrics in history])
    accuracy, loss, gate = draw_curves(history).axes
    assert [line.get_label() for line in (*accuracy.lines, *loss.lines)] == ["student", "teacher", "word", "ctc", "kl"]
    assert list(gate.lines[0].get_ydata()) == [metrics.gate for metrics in history]
    assert (run.directory / "training.png").read_bytes().startswith(b"\x89PNG")


def test_spike_rate_penalty_lowers_rate(small_data, tmp_path):
    """An epoch is two steps. After three epochs the rates have barely separated with some seeds."""
    settings = ("model.spiking=true", "train.learning_rate=0.02", "train.epochs=6")
    unpenalized, penalized = (
        train(
            small_data, tmp_path / str(weight), load_tiny_config(*settings, f"train.spike_rate_weight={weight}")
        ).read_metrics()[-1]
        for weight in (0, 100)
    )
    assert 0 < penalized.losses["spike_rate"] < 0.8 * unpenalized.losses["spike_rate"]


def test_conflicting_run_is_not_overwritten(small_data, tmp_path):
    train(small_data, tmp_path / "run", load_tiny_config("train.epochs=0"))
    with pytest.raises(TvtaError, match=r"was trained with train\.seed = 0; pass a new --out"):
        train(small_data, tmp_path / "run", load_tiny_config("train.epochs=0", "train.seed=1"))
    next((small_data / "train" / "yes").iterdir()).unlink()
    with pytest.raises(TvtaError, match="a different data set"):
        train(small_data, tmp_path / "run", load_tiny_config("train.epochs=0"))


def test_invalid_clip_raises_before_training(small_data, tmp_path):
    (small_data / "train" / "yes" / "99.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(TvtaError, match=r"99\.npy: .*truncated"):
        train(small_data, tmp_path / "run", load_tiny_config())
    assert not (tmp_path / "run").exists()


def test_word_without_pronunciation_trains_and_is_logged(small_data, tmp_path, capsys):
    for split in ("train", "test"):
        (small_data / split / "yes").rename(small_data / split / "[jä]")
    trained = train(small_data, tmp_path / "run", load_tiny_config("train.epochs=1"))
    assert trained.record.vocabulary == {"[jä]": (), "stop": ("AlCl", "SB", "BV", "LB")}
    assert "without the viseme loss: [jä]" in capsys.readouterr().err


def test_concurrent_training_into_one_run_raises(data, tmp_path):
    (link := tmp_path / "link").symlink_to(out := tmp_path / "run")
    with lock_directory(link), pytest.raises(TvtaError, match="run: another process is writing"):
        train(data, out, "tiny", settings=["train.epochs=0"])
    assert not out.exists()
    assert train(data, out, "tiny", settings=["train.epochs=0"]).is_finished()
