import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.budget import TIE_DENSITY, compute_significant_drop, estimate_drop, find_max_layers, find_min_layers
from calibration.evaluation.comparison import compare
from calibration.sensitivity import compute_margin_error
from edge.bundle import Bundle
from export.exporter import export_run
from tvta.errors import TvtaError
from tvta.metrics.evaluation import Evaluation
from tvta.run import Run


def sample_bayes_logits(rng, distance=3.5):
    """The Bayes classifier of 51 Gaussian classes, about as accurate as `small`. Class 0 is correct."""
    evidence = rng.normal(size=(100_000, 51))
    evidence[:, 0] += distance
    return distance * evidence


def test_margin_error_is_shift_invariant():
    reference = np.float32([[5, 1, 3]])
    assert compute_margin_error(reference + 7, reference) == 0
    assert compute_margin_error(reference + np.float32([1, 4, -3]), reference) == 3.5


def test_estimated_drop_matches_simulation_at_tie_density():
    """Margins are uniform at TIE_DENSITY, and margin m is correct with probability sigmoid(m)."""
    rng = np.random.default_rng(0)
    margin, noise = rng.uniform(0, 4, 400_000), rng.normal(0, 0.1, 400_000)
    expected = 100 * ((margin + noise < 0) / (1 + np.exp(-margin))).mean()
    logits, reference = (np.column_stack([lead, 0 * lead]) for lead in (margin + noise, margin))
    assert estimate_drop(logits, reference) == pytest.approx(expected, rel=0.1)


def test_tie_density_bounds_that_of_a_bayes_classifier():
    """The margins come from the classifier, which has no parameter for their density."""
    second, first = np.sort(sample_bayes_logits(np.random.default_rng(0)))[:, -2:].T
    density = np.mean(first - second < 0.2) / 0.2
    assert density < TIE_DENSITY < 5 * density


@pytest.mark.parametrize("noise", [0.05, 0.3])
def test_estimated_drop_bounds_bayes_classifier_loss(noise):
    rng = np.random.default_rng(0)
    reference = sample_bayes_logits(rng)
    logits = reference + rng.normal(0, noise, reference.shape)
    was_correct, is_correct = reference.argmax(1) == 0, logits.argmax(1) == 0
    assert 0.85 < was_correct.mean() < 0.9
    flipped_points = 100 * (was_correct & ~is_correct).mean()
    assert flipped_points < estimate_drop(logits, reference) < 5 * flipped_points  # conservative, by a bounded factor


@pytest.mark.parametrize(("lost", "gained", "points"), [(0, 0, 0), (1, 0, 0), (9, 0, 6), (20, 5, 10)])
def test_significant_drop_subtracts_standard_error(lost, gained, points):
    def make_evaluation(wrong):
        return Evaluation(np.zeros(100, int), np.eye(2)[np.isin(np.arange(100), wrong).astype(int)], None)

    assert compute_significant_drop(make_evaluation(range(lost)), make_evaluation(range(50, 50 + gained))) == points


@given(st.lists(st.integers(1, 50), max_size=12), st.integers(0, 200))
def test_find_max_layers_returns_longest_prefix(costs, budget):
    chosen = find_max_layers(range(len(costs)), lambda layers: sum(costs[layer] for layer in layers), budget)
    assert len(chosen) == np.count_nonzero(np.cumsum(costs) <= budget)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=12), st.integers(0, 200))
def test_find_min_layers_returns_shortest_prefix_or_raises(costs, budget):
    cost = {f"layer{index}": each for index, each in enumerate(sorted(costs, reverse=True))}

    def measure_drop(selected):
        return sum(cost[layer] for layer in cost if layer not in selected)

    if min(costs) > budget:
        with pytest.raises(TvtaError, match=f"it reached {min(costs)};"):
            find_min_layers(list(cost), measure_drop, budget)
    else:
        selected = find_min_layers(list(cost), measure_drop, budget)
        assert measure_drop(selected) <= budget and (
            not selected or measure_drop(list(cost)[: len(selected) - 1]) > budget
        )


def test_find_min_layers_removes_unnecessary_layer():
    assert find_min_layers(list("abcde"), lambda selected: 0 if "c" in selected else 9, 1) == ["c"]


def test_outlier_layer_stays_in_floating_point(run, data, tmp_path):
    """One channel is made 500 times larger, and the weights that read it smaller, which changes nothing in FP32."""
    planted, student = Run.open(shutil.copytree(run.directory, tmp_path / "run")), run.read_state("student")
    for name in ("weight", "bias"):
        student[f"encoder.blocks.1.first.norm.{name}"][0] *= 500
    student["encoder.blocks.1.second.conv.weight"][:, 0] /= 500
    planted.save({"student": student}, run.read_metrics())
    manifest = Bundle.open(export_run(planted.directory, tmp_path / "bundle", data=data, max_drop=1, clips=32)).manifest
    assert manifest.float_layers == (next(iter(manifest.sensitivity)),) == ("encoder.blocks.1.second",)
    assert compare(run.directory, [tmp_path / "bundle"], data).rows[1].drop_points <= 0.5
