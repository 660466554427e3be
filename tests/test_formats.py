"""What users stored with each released format must open in every later release. Never write these files again."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from calibration.evaluation.comparison import compare
from calibration.evaluation.results import read_outputs
from calibration.evaluation.scoring import evaluate_directory
from edge import Recognizer
from edge.backend import pad_frames
from edge.bundle import Bundle
from edge.cpu.fp16_emulation import convert_to_fp32
from edge.cpu.provider_choice import get_choice_directory, read_kernel_choice
from export.exporter import export_run
from tests.support import run_as_stored
from tvta.config import load_config
from tvta.data.dataset import list_clips, sample_clips
from tvta.errors import TvtaError
from tvta.metrics.confidence import Confidence
from tvta.run import Run
from tvta.training import loop, plan
from tvta.training.loop import train

V1, V2, V3, V4, V5 = (Path(__file__).parent / "formats" / f"v{version}" for version in range(1, 6))  # by run version


@pytest.mark.parametrize("model", [V1 / "run", V3 / "run", V3 / "fp32"], ids=["v1 run", "v3 run", "v3 bundle"])
def test_stored_model_matches_saved_outputs(model):
    saved, now = read_outputs(model.parent / "outputs.json"), evaluate_directory(model, V1 / "data")
    np.testing.assert_allclose(now.evaluation.logits, saved.evaluation.logits, atol=1e-4)
    assert now.model.confidence == saved.model.confidence


def test_int4_bundle_matches_saved_outputs():
    assert Bundle.open(V3 / "int8").manifest.four_bit_layers
    assert compare(V3 / "int8_outputs.json", [V3 / "int8"], V1 / "data", "cpu").rows[1].max_logit_error < 1e-3


def test_v3_run_resumes_and_keeps_threshold(tmp_path):
    run = Run.open(shutil.copytree(V3 / "run", tmp_path / "run"))
    assert run.record.config.augment.margin_ms == run.record.config.augment.faded == 0
    assert not run.record.has_flat_data
    assert run.get_confidence() == Confidence(temperature=4, threshold=0.1, knows_non_words=True)
    (first,) = run.read_metrics()
    assert train(V1 / "data", run.directory).read_metrics()[::2] == [first] and run.is_finished()


def test_v4_speck_run_matches_bundle_and_extends(tmp_path):
    run, golden = Run.open(shutil.copytree(V4 / "speck_run", tmp_path / "run")), Bundle.open(V4 / "speck").golden
    for scorer in (run.load_model(), Recognizer(V4 / "speck").backend):
        np.testing.assert_allclose(scorer.score(golden.voxels)[0], golden.logits, atol=1e-5)
    extended = train(V1 / "data", run.directory, settings=["train.epochs=2"])
    assert len(extended.read_metrics()) == 2 and extended.record.config.augment.margin_ms == 80


def test_stored_cpu_kernel_choice_is_read(tmp_path):
    bundle = Bundle.open(shutil.copytree(V3 / "fp32", tmp_path / "bundle"))
    assert read_kernel_choice(bundle) is None
    get_choice_directory(bundle).mkdir(parents=True)
    shutil.copy(V4 / "cpu_engine.json", get_choice_directory(bundle) / "engine.json")
    assert read_kernel_choice(bundle) is True


def test_v1_run_resumes_and_exports_with_stored_calibration(tmp_path, capsys):
    run = Run.open(shutil.copytree(V1 / "run", tmp_path / "run"))
    (first,) = run.read_metrics()
    assert train(V1 / "data", run.directory, run.record.config).read_metrics()[::2] == [first]
    assert len(run.read_metrics()) == 2
    export_run(run.directory, tmp_path / "bundle", data=V1 / "data", max_drop=100)
    assert "by percentile" in capsys.readouterr().err


@pytest.mark.parametrize("holdout", [0.0, 0.3])
def test_v1_run_resumes_with_original_clips_and_settings(holdout, tmp_path, monkeypatch, capsys):
    run, data = (shutil.copytree(V1 / name, tmp_path / name) for name in ("run", "data"))
    record = json.loads((run / "run.json").read_text())
    record["config"]["train"]["holdout"] = holdout
    (run / "run.json").write_text(text := json.dumps(record))
    clips = list_clips(data, "train")
    shutil.copytree(data / "test", data / "val")
    shutil.copytree(data / "test" / "yes", data / "train" / "yes" / "ann")
    loaded_clips, batches = [], loop.create_loader
    monkeypatch.setattr(loop, "create_loader", lambda clips, *rest: loaded_clips.append(clips) or batches(clips, *rest))
    assert len(train(data, run, "tiny").read_metrics()) == 2
    assert loaded_clips == [sample_clips(clips, 1, seed=0)[1] if holdout else clips]
    assert (run / "run.json").read_text() == text
    assert "ann/0.npy: this run began without it" in capsys.readouterr().err
    assert len(train(data, run, settings=["train.epochs=3"]).read_metrics()) == 3
    assert len(train(data, run).read_metrics()) == 3 and loaded_clips[1:] == loaded_clips[:1]


def test_v1_preset_is_inferred_from_sizes(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["config"]["voxels"]["frames"], record["config"]["model"]["widths"] = 30, [32, 48, 64, 128]
    (run / "run.json").write_text(json.dumps(record))
    assert Run.open(run).record.config.preset == "small"
    with pytest.raises(TvtaError, match=r"was trained with voxels\.frames = 30"):
        train(V1 / "data", run, "tiny")


@pytest.mark.parametrize("version", [V1, V2], ids=lambda directory: directory.name)
def test_spiking_run_matches_golden_outputs(version):
    golden = Bundle.open(version / "spiking").golden
    np.testing.assert_allclose(
        Run.open(version / "spiking_run").load_model().score(golden.voxels)[0], golden.logits, atol=1e-5
    )


def test_v1_conventional_run_gets_current_spiking_defaults():
    model = Run.open(V1 / "run").record.config.model
    assert (model.embedding_frames, model.neurons_per_channel, model.pruned) == (3, 2, 0.25)


def test_v1_int8_bundle_matches_saved_predictions():
    """Its layers are not declared, so it runs exactly as it is stored. The saved logits came from integer kernels."""
    assert compare(V1 / "int8_outputs.json", [V1 / "int8"], V1 / "data", "cpu").rows[1].agreement == 1
    bundle, backend = Bundle.open(V1 / "int8"), Recognizer(V1 / "int8", "cpu").backend
    encoder, decoder = (convert_to_fp32(graph, keep_rounding=False) for graph in bundle.graphs)
    for voxels in bundle.golden.voxels:
        features = run_as_stored(encoder, pad_frames(voxels, bundle.manifest.context_frames).astype(np.float32))
        np.testing.assert_allclose(backend.infer(voxels)[0], run_as_stored(decoder, *features)[0], atol=1e-3)


@pytest.mark.parametrize("version", [V1, V2], ids=lambda directory: directory.name)
def test_spiking_bundle_matches_golden_outputs(version):
    golden = Bundle.open(version / "spiking").golden
    np.testing.assert_allclose(
        Recognizer(version / "spiking").backend.score(golden.voxels)[0], golden.logits, atol=1e-5
    )


def test_v4_paper_run_keeps_its_preprocessing_and_zoom(tmp_path):
    record = json.loads((V4 / "speck_run" / "run.json").read_text())
    record["config"] = msgspec.to_builtins(load_config("paper"))
    del record["config"]["voxels"]["precut"], record["config"]["augment"]["zoom_pads_each_side"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    stored = Run.open(tmp_path).record
    assert stored.config.voxels.precut and not (stored.config.augment.zoom_pads_each_side or stored.holds_out_speakers)
    assert plan.resolve_resumed_config(stored, "paper", {}) == stored.config
    record["config"]["voxels"]["bin_us"] = 10_000  # which disabled the DVS-Lip preprocessing in version 4
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert not Run.open(tmp_path).record.config.voxels.precut


def test_saved_outputs_without_negatives_compare_on_data_with_negatives(tmp_path):
    data = shutil.copytree(V1 / "data", tmp_path / "data")
    shutil.copytree(data / "train" / "yes", data / "test" / "_none")
    rows = compare(V3 / "outputs.json", [V3 / "fp32"], data).rows
    assert [(row.clips, row.false_accept_rate) for row in rows] == [(2, None)] * 2


def test_v5_run_selects_teacher_matches_saved_negatives_and_resumes(tmp_path):
    run = Run.open(shutil.copytree(V5 / "run", tmp_path / "run"))
    data = shutil.copytree(V1 / "data", tmp_path / "data")
    (data / "test").rename(data / "val")
    shutil.copytree(data / "train" / "yes", data / "val" / "_none")
    saved, actual = read_outputs(V5 / "outputs.json"), evaluate_directory(run, data)
    assert run.read_metrics()[-1].selected_model == "teacher" and saved.labels == actual.labels == [0, 1, -1, -1]
    np.testing.assert_allclose(actual.evaluation.logits, saved.evaluation.logits, atol=1e-4)
    assert actual.model.confidence == saved.model.confidence
    assert len(train(data, run, settings=["train.epochs=10"]).read_metrics()) == 10
