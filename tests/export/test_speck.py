"""A distilled Speck run and its bundle: in sinabs, in the event-driven simulator, and with `predict_spikes`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.lib.recfunctions import unstructured_to_structured

from benchmarks.clips import build_spoken_stream
from calibration.budget import estimate_drop
from calibration.evaluation.chip import Chip, extract_word_events, find_peak_window_load
from calibration.evaluation.comparison import compare
from calibration.evaluation.scoring import evaluate_directory
from calibration.operations import measure_operations
from edge import Recognizer
from edge.bundle import NIR
from export.exporter import export_run
from export.speck import to_sinabs
from tests.edge.test_listener import assert_words_equal_run
from tests.support import make_event_array
from tvta.config import PRESETS, load_config
from tvta.data.dataset import list_clips
from tvta.errors import TvtaError
from tvta.events import Events
from tvta.run import Run
from tvta.training.distillation import normalize_voxels
from tvta.training.loop import train
from tvta_cli import app

# The preset's own layers, but for the width of the last, which is that of the shared run's decoder.
*HIDDEN, (_, *LAST) = PRESETS["speck"].model.speck_layers
SETTINGS = ["voxels.normalize=false", f"model.speck_layers={[*map(list, HIDDEN), [64, *LAST]]}"]


@pytest.fixture(scope="module")
def speck_run(build_once, run, data):
    config = load_config("tiny", settings=[*SETTINGS, "train.epochs=3", "train.learning_rate=0.01"])
    return Run.open(build_once("speck_run", lambda path: train(data, path, config, init=run.directory)))


@pytest.fixture(scope="module")
def speck_bundle(build_once, speck_run):
    return build_once("speck", lambda path: export_run(speck_run.directory, path))


@pytest.fixture(scope="module")
def chip(speck_run, speck_bundle):
    return Chip.from_nir(speck_bundle / NIR, speck_run.record.config.voxels)


def make_spike(t, x, y, channel, time_type="u8"):
    return make_event_array(t, x, y, channel, (time_type, "i2", "i2", "u2"), ("t", "x", "y", "channel"))


def simulate_output_spikes(chip, clip):
    return unstructured_to_structured(
        chip.run(extract_word_events(clip, chip.config))[-1], names=["t", "y", "x", "channel"]
    )


def test_sinabs_maps_all_layers_and_matches_spikes(speck_run, speck_bundle, data):
    command = [sys.executable, "-m", "benchmarks.speck_sinabs", speck_bundle, data, "--every", "12"]
    result = json.loads(subprocess.check_output(command))
    geometries = speck_run.load_model().encoder.geometries
    assert len(set(result["cores"])) == len(geometries)
    assert result["memory"] == [list(geometry.memory) for geometry in geometries]
    assert result["same_weights"]
    assert result["spikes"] > 10_000 and result["differing_spikes"] == 0


def test_distilled_run_and_bundle_spikes_match(speck_run, speck_bundle, data):
    assert set(speck_run.read_metrics()[-1].losses) == {"word", "ctc", "kl", "states", "load"}
    model, backend = speck_run.load_model(), Recognizer(speck_bundle).backend
    for clip in list_clips(data, "test")[::16]:
        voxels = clip.compute_voxels(model.voxel_config)
        np.testing.assert_array_equal(backend.encode_clip(voxels), model.encoder(torch.tensor(voxels)[None]).detach())


def test_int8_bundle_quantizes_only_decoder(speck_run, speck_bundle, chip, data, tmp_path):
    quantized = Recognizer(export_run(speck_run.directory, tmp_path / "int8", data=data, max_drop=2, clips=16))
    exact, manifest = Recognizer(speck_bundle), quantized.backend.manifest
    assert manifest.precision == "int8" and len(manifest.float_layers) < len(manifest.sensitivity) / 2
    assert quantized.backend.manifest.files["encoder.onnx"] == exact.backend.manifest.files["encoder.onnx"]
    spikes = [simulate_output_spikes(chip, clip) for clip in list_clips(data, "test")[::4]]
    actual, expected = (np.array([each.predict_spikes(word).logits for word in spikes]) for each in (quantized, exact))
    assert 0 < estimate_drop(actual, expected) < 2 * 2  # the budget was met on other clips, and in steps


def test_teacher_input_is_centered_without_time_shift(run, data):
    config, unnormalized_config = run.record.config.voxels, load_config("tiny", settings=SETTINGS).voxels
    clip = list_clips(data, "test")[0]
    unnormalized = np.roll(
        clip.compute_voxels(unnormalized_config), (2, 4), (0, 2)
    )  # two frames later, and four cells lower
    unnormalized[:2] = 0
    normalized, empty = normalize_voxels(torch.tensor(np.stack([unnormalized, 0 * unnormalized])), config).numpy()

    def compute_mean_row(voxels):
        return np.average(np.arange(config.side), weights=voxels.sum((0, 1, 3)))

    assert compute_mean_row(normalized) == pytest.approx(compute_mean_row(clip.compute_voxels(config)), abs=1)
    assert compute_mean_row(unnormalized) != pytest.approx(compute_mean_row(normalized), abs=2)
    assert not empty.any() and not normalized[:2].any()
    assert np.corrcoef(normalized.sum((1, 2, 3)), unnormalized.sum((1, 2, 3)))[0, 1] > 0.99


def test_eval_and_compare_score_event_by_event(speck_run, speck_bundle, data):
    comparison = compare(speck_run.directory, [speck_bundle], data, event_by_event=True)
    stepped, simulated = comparison.rows
    assert simulated.backend == "event-by-event + cpu" and simulated.max_logit_error > 0.01
    assert min(stepped.accuracy, simulated.accuracy) > 0.5  # of eight words
    from_run = evaluate_directory(speck_run.directory, data, event_by_event=True)
    np.testing.assert_allclose(from_run.evaluation.logits, comparison.outputs[1].evaluation.logits, atol=1e-4)


def test_chip_input_spikes_match_voxels(chip, data):
    clip = list_clips(data, "test")[0]
    word = extract_word_events(clip, chip.config)
    inputs = chip.run(word[::-1])[0]
    counts = np.zeros(chip.config.shape, np.uint8)
    np.add.at(counts, (inputs[:, 0] // chip.config.bin_us, inputs[:, 3], inputs[:, 1], inputs[:, 2]), 1)
    np.testing.assert_array_equal(counts, clip.compute_voxels(chip.config))
    assert (np.diff(inputs[:, 0]) >= 0).all() and not chip.encode(Events.allocate(0)).any()


def test_predict_spikes_matches_decoder_on_chip_features(speck_bundle, chip, data):
    recognizer, clip = Recognizer(speck_bundle, threshold=0), list_clips(data, "test")[0]
    (expected,), _ = recognizer.backend.decode(chip.encode(extract_word_events(clip, chip.config)))
    spikes = simulate_output_spikes(chip, clip)
    spikes["t"] += 5_000_000
    prediction = recognizer.predict_spikes(spikes[::-1], start_us=5_000_000)
    np.testing.assert_array_equal(prediction.logits, expected)
    assert prediction.word == recognizer.words[expected.argmax()] and prediction.lost == 0
    assert recognizer.predict_spikes(spikes).start_us == spikes["t"].min()
    assert recognizer.predict_spikes(spikes, start_us=5_000_000 - 1_000_000).lost > 0
    assert recognizer.predict_spikes(spikes[:0]).reason == "no movement of the mouth"


@pytest.mark.parametrize("start_us", [None, 2**32 - 200_000])
def test_predict_spikes_unwraps_32_bit_timestamps(speck_bundle, chip, data, start_us):
    recognizer, spikes = Recognizer(speck_bundle), simulate_output_spikes(chip, list_clips(data, "test")[0])
    wrapped = spikes.astype([(name, np.uint32) for name in spikes.dtype.names])
    wrapped["t"] -= 200_000
    assert 0.1 < (wrapped["t"] > 2**31).mean() < 0.9
    expected = recognizer.predict_spikes(spikes, start_us and 0)
    np.testing.assert_array_equal(recognizer.predict_spikes(wrapped, start_us).logits, expected.logits)


@pytest.mark.parametrize(
    ("spikes", "message"),
    [
        (make_spike(0, 2, 0, 0), "x runs from 2 to 2, but the last core's is from 0 to 1"),
        (make_spike(0, 0, 0, 64), "channel runs from 64"),
        (make_spike(0, 0, -1, 0), "y runs from -1"),
        (make_spike(0.5, 0, 0, 0, "f8"), "integer fields"),
        (np.zeros((3, 4), int), "structured array"),
        (np.concatenate([make_spike(0, 0, 0, index % 64) for index in range(500)]), "every timestamp is 0, .* clock"),
    ],
)
def test_invalid_spikes_raise(speck_bundle, spikes, message):
    with pytest.raises(TvtaError, match=message):
        Recognizer(speck_bundle).predict_spikes(spikes)


def test_chip_functions_raise_for_conventional_model(run, fp32_bundle, data):
    for attempt in (
        lambda: Recognizer(fp32_bundle).predict_spikes(make_spike(0, 0, 0, 0)),
        lambda: evaluate_directory(run.directory, data, event_by_event=True),
        lambda: evaluate_directory(fp32_bundle, data, event_by_event=True),
        lambda: to_sinabs(fp32_bundle),
    ):
        with pytest.raises(TvtaError, match="not for a chip"):
            attempt()


def test_oversized_model_warns_in_training_and_fails_export(data, tmp_path, capsys):
    settings = ["voxels.normalize=false", "model.speck_layers=[[64,5,4],[128,3,8]]", "train.epochs=0"]
    run = train(data, tmp_path / "run", "tiny", settings=settings)
    assert "layer 1 does not fit" in capsys.readouterr().err
    with pytest.raises(TvtaError, match=r"layer 1 does not fit Speck: .* kernel memory .* limit is 65,536"):
        export_run(run.directory, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_stream_resets_states_per_word(speck_bundle, data, tmp_path):
    clips = list_clips(data, "test")[::40]
    packets = np.array_split(build_spoken_stream(clips, 0.1, 0)[0], 200)
    assert_words_equal_run(Recognizer(speck_bundle, threshold=0), packets, tmp_path, len(clips))


def test_peak_load_uses_sliding_window():
    times_us, costs = np.array([0, 39_000, 41_000, 78_999, 79_000]), np.array([1, 10, 100, 1000, 5])
    assert find_peak_window_load(times_us, costs) == 1110 and find_peak_window_load(times_us[:0], costs[:0]) == 0


def test_ops_reports_core_memory_and_load(speck_run, data, capsys):
    model, clip = speck_run.load_model(), list_clips(data, "test")[0]
    operations = measure_operations(model, [clip])
    counts = torch.tensor(clip.compute_voxels(model.voxel_config)).float()
    ones = torch.ones(model.encoder.cores[0].conv.weight.shape)
    updates = torch.conv2d(counts, ones, stride=4, padding=4).sum((1, 2, 3)).numpy()  # in each bin
    first = operations.cores[0]
    assert operations.layers[0].accumulates == updates.sum() and operations.encoder.multiply_accumulates == 0
    assert first.mean_load == pytest.approx(
        updates.sum() / (np.ptp(extract_word_events(clip, model.voxel_config).t_us) / 1e6), 0.01
    )
    # A bin of 50 ms is covered by two windows of 40, and a window by two bins.
    assert updates.max() / 2 <= first.peak_load * 0.04 <= 2 * updates.max()
    app(["ops", str(speck_run.directory), "--data", str(data)], standalone_mode=False)
    assert capsys.readouterr().out.splitlines()[-len(operations.cores)].split()[:8] == [
        *("encoder.layers.0", "0"),
        *("16", "of", "16"),
        *("12", "of", "64"),
    ]
