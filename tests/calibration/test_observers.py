import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.observers import ActivationObserver


def compute_range(method, clips):
    observer = ActivationObserver()
    for clip in clips:
        observer.observe_activation(np.asarray(clip, np.float32))
    return observer.compute_range(method)


def test_min_max_and_percentile_use_clip_peaks():
    clips = [[0, -peak, 0.5] for peak in range(1, 101)]
    assert compute_range("min-max", clips) == pytest.approx(100, rel=0.01)
    assert compute_range("percentile", clips) == pytest.approx(90, rel=0.01)


@given(st.sampled_from(["normal", "laplace", "exponential"]), st.floats(1e-3, 1e3))
def test_least_error_matches_exhaustive_search(distribution, scale):
    values = getattr(np.random.default_rng(0), distribution)(scale=scale, size=20_000)

    def compute_error(magnitude):
        return np.square(np.rint(values * 127 / magnitude).clip(-127, 127) * magnitude / 127 - values).mean()

    assert compute_error(compute_range("least-error", [values])) < 1.03 * min(
        map(compute_error, np.linspace(2, 15, 40) * scale)
    )


def test_entropy_clips_outlier_but_not_uniform_distribution():
    flat = np.random.default_rng(0).uniform(0, 1, 200_000)
    assert compute_range("entropy", [flat]) == pytest.approx(1, rel=0.02)
    assert compute_range("entropy", [np.r_[np.abs(np.random.default_rng(0).normal(size=200_000)), 1000]]) < 20


@pytest.mark.parametrize("method", ["least-error", "percentile"])
def test_hot_pixel_leaves_small_counts_distinct(method):
    clips = np.zeros((32, 10_000))
    clips[:, :100] = np.random.default_rng(0).integers(1, 5, (32, 100))
    clips[0, -1] = 100_000
    assert len(set(np.rint(np.arange(5) * 127 / compute_range(method, clips)).clip(max=127))) == 5


@pytest.mark.parametrize("method", ["least-error", "percentile", "entropy", "min-max"])
def test_zero_and_constant_activations_have_exact_ranges(method):
    assert compute_range(method, [np.zeros(9)]) == 0
    assert compute_range(method, [np.full(9, 3.0)]) == pytest.approx(3, rel=0.01)
