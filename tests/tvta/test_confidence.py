import numpy as np
import pytest
import torch

from tvta.metrics.confidence import NEGATIVE_LABEL, Confidence, compute_calibration_error
from tvta.metrics.evaluation import Evaluation


def sample_calibrated_logits(clip_count, seed):
    """Labels drawn from the softmax of the logits themselves, so that a temperature of 1 is the true one."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 4, (clip_count, 10)).astype(np.float32)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_probabilities_equal_softmax_with_zero_negative_logit():
    logits = np.float32([[2, -1, 0.5], [900, -900, 0]])
    with_zero = torch.tensor(np.pad(logits, ((0, 0), (0, 1))) / 0.5, dtype=torch.float64).softmax(1)
    np.testing.assert_allclose(Confidence(0.5, 0, True).compute_probabilities(logits), with_zero[:, :3])
    np.testing.assert_allclose(Confidence().compute_probabilities(logits), torch.tensor(logits).double().softmax(1))


@pytest.mark.parametrize("scale", [0.6, 1, 2.5])
def test_fit_recovers_temperature_and_accepts_95_percent(scale):
    logits, labels = sample_calibrated_logits(4000, 0)
    confidence = Confidence.fit(scale * logits, labels, knows_non_words=False)
    assert confidence.temperature == pytest.approx(scale, rel=0.1)
    logits, labels = sample_calibrated_logits(20_000, 1)
    top, is_correct = confidence.compute_probabilities(scale * logits).max(1), logits.argmax(1) == labels
    assert 0.95 <= (top[is_correct] >= confidence.threshold).mean() < 0.965
    assert compute_calibration_error(top, is_correct) < 0.02


def test_threshold_from_400_clips_accepts_95_percent_in_every_sample():
    logits, labels = sample_calibrated_logits(20_000, 0)
    correct_logits = logits[logits.argmax(1) == labels]
    fits = [Confidence.fit(*sample_calibrated_logits(400, seed), knows_non_words=False) for seed in range(1, 21)]
    accept_rates = np.array(
        [(fit.compute_probabilities(correct_logits).max(1) >= fit.threshold).mean() for fit in fits]
    )
    # The margin is 1.5 standard errors of a count of 300 correct predictions, each of which is 1.26 points.
    assert accept_rates.min() >= 0.95 and accept_rates.mean() == pytest.approx(0.95 + 1.5 * 0.0126, abs=0.005)
    assert accept_rates.std() < 0.0126 / 2


def test_fit_handles_all_correct_and_all_incorrect_clips():
    logits = 10 * np.eye(4, dtype=np.float32)
    confidence = Confidence.fit(logits, np.arange(4), knows_non_words=True)
    assert confidence.compute_probabilities(logits).max() < 0.9 and confidence.threshold <= 0.9
    assert Confidence.fit(logits, np.arange(4)[::-1], knows_non_words=True).threshold == 0.1


def test_calibration_error_matches_expected_value():
    # Four clips at 0.95 of which three are correct, and one at 0.25 that is correct.
    error = compute_calibration_error(np.array([0.95] * 4 + [0.25]), np.array([1, 1, 1, 0, 1], bool))
    assert error == pytest.approx(0.8 * 0.2 + 0.2 * 0.75)


def fit_with_negatives(negative_probabilities):
    """Returns the fits without and with negatives that have these top-1 probabilities after calibration."""
    logits, labels = sample_calibrated_logits(1000, 0)
    baseline = Confidence.fit(logits, labels, knows_non_words=False)
    negatives = np.log([[p] + [(1 - p) / 9] * 9 for p in negative_probabilities]) * baseline.temperature
    all_labels = np.append(labels, [NEGATIVE_LABEL] * len(negatives))
    return baseline, Confidence.fit(np.float32([*logits, *negatives]), all_labels, knows_non_words=False)


def test_negatives_raise_threshold_just_above_their_probability():
    baseline, fitted = fit_with_negatives([0.6505] * 30)
    assert baseline.threshold < 0.5 and fitted == Confidence(baseline.temperature, 0.651)


@pytest.mark.parametrize("probabilities", [[0.2] * 30, [0.99] * 30, [0.85]], ids=["rejected", "inseparable", "outlier"])
def test_negatives_leave_threshold_unchanged_unless_errors_decrease(probabilities):
    baseline, fitted = fit_with_negatives(probabilities)
    assert fitted == baseline


def test_negatives_that_front_end_rejects_do_not_affect_threshold():
    logits = np.float32([[9, 0], [0.01, 0], [0.2, 0]]).repeat([10, 10, 30], axis=0)
    labels = np.repeat([0, NEGATIVE_LABEL], [20, 30])
    baseline = Confidence.fit(logits[:20], labels[:20], False)
    for is_still in (True, False):
        fitted = Evaluation(labels, logits, None, (labels == NEGATIVE_LABEL) & is_still).fit_confidence(False)
        assert (fitted == baseline) == is_still
