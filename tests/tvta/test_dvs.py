import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvta.errors import TvtaError
from tvta.events import NO_EVENTS, Events
from tvta.io.dvs import DvsConfig, DvsSimulator, Frame, simulate_frames

IDEAL = DvsConfig(contrast=0.2, mismatch=0, refractory_us=0, leak_rate_hz=0, shot_noise_rate_hz=0)


def make_frame(time_us, level, shape=(1, 1)):
    return Frame(time_us, np.full(shape, level, np.float32))


def simulate_all(frames, config):
    return Events.concatenate([NO_EVENTS, *simulate_frames(frames, config)])


def make_random_frames(seed):
    rng = np.random.default_rng(seed)
    return [Frame(int(time_us), rng.uniform(0, 255, (3, 4))) for time_us in rng.integers(5000, 90_000, 8).cumsum()]


def simulate_pixel(samples, threshold, residual, leak_rate_hz, refractory_us):
    """The scalar reference, in float64 and with an explicit reference level. `samples` are (time_us, grey)."""
    signal = [(t, math.log(grey + 20) + threshold * leak_rate_hz * t / 1e6) for t, grey in samples]
    reference = signal[0][1] - residual * threshold
    events = []
    for (start_us, start), (end_us, end) in pairwise(signal):
        while abs(end - reference) >= threshold:
            on = end > reference
            reference += threshold if on else -threshold
            t = start_us + (end_us - start_us) * (reference - start) / (end - start)
            if not events or t - events[-1][0] >= refractory_us:
                events.append((t, on))
    return events


@pytest.mark.parametrize(("refractory_us", "expected_us"), [(0, [11_542, 23_083, 34_625]), (12_000, [11_542, 34_625])])
def test_doubled_intensity_event_times(refractory_us, expected_us):
    """80 + 20 doubles to 180 + 20, so crossing k is at 40 ms * 0.2 k / ln 2."""
    simulator = DvsSimulator(make_frame(0, 80), replace(IDEAL, refractory_us=refractory_us))
    simulator.residuals[:] = 0
    events = simulator.process_frame(make_frame(40_000, 180))
    assert events.t_us.tolist() == expected_us and events.on.all()
    # The reference level is now ln 100 + 0.6, and ln 110 is 0.505 lower.
    assert simulator.process_frame(make_frame(80_000, 90)).on.tolist() == [False, False]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 10**6), st.floats(0.05, 0.6), st.sampled_from([0, 500, 9000]), st.sampled_from([0, 20]))
def test_events_match_scalar_reference(seed, contrast, refractory_us, leak_rate_hz):
    frames = make_random_frames(seed)
    config = DvsConfig(contrast, 0.2, refractory_us, leak_rate_hz, 0, seed)
    sensor = DvsSimulator(frames[0], config)
    events = simulate_all(frames, config)
    assert (np.diff(events.t_us) >= 0).all()
    for index, (y, x) in enumerate(np.ndindex(3, 4)):
        samples = [(frame.time_us, frame.grey[y, x]) for frame in frames]
        state = (float(each[index]) for each in (sensor.thresholds, sensor.residuals, sensor.leak_rates_hz))
        expected = simulate_pixel(samples, *state, refractory_us)
        actual = events[(events.x == x) & (events.y == y)]
        assert actual.on.tolist() == [on for _, on in expected]
        np.testing.assert_allclose(actual.t_us, [t for t, _ in expected], atol=20)  # float32 on a shallow slope


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 10**6))
def test_interpolated_frames_change_no_event(seed):
    frames = [Frame(2 * frame.time_us, frame.grey) for frame in make_random_frames(seed)]
    midpoints = [
        Frame((a.time_us + b.time_us) // 2, np.sqrt((a.grey + 20) * (b.grey + 20)) - 20) for a, b in pairwise(frames)
    ]
    config = DvsConfig(shot_noise_rate_hz=0, seed=seed)
    results = (simulate_all(each, config) for each in (frames, sorted(frames + midpoints, key=lambda f: f.time_us)))
    coarse, fine = (events[np.lexsort((events.x, events.y))] for events in results)
    assert coarse.on.tolist() == fine.on.tolist()
    np.testing.assert_allclose(coarse.t_us, fine.t_us, atol=40)


def test_threshold_distribution():
    thresholds = DvsSimulator(make_frame(0, 0, (200, 200)), DvsConfig()).thresholds
    assert (thresholds.mean(), thresholds.std()) == pytest.approx((0.135, 0.0135), rel=0.02)


@pytest.mark.parametrize(("parameter", "on_fraction"), [("leak_rate_hz", 1), ("shot_noise_rate_hz", 0.5)])
def test_static_scene_noise_rate(parameter, on_fraction):
    frames = [make_frame(index * 100_000, 100, (30, 30)) for index in range(101)]
    events = simulate_all(frames, replace(IDEAL, **{parameter: 4}))
    assert len(events) == pytest.approx(4 * 10 * 900, rel=0.04)
    assert events.on.mean() == pytest.approx(on_fraction, abs=0.02)
    assert len(simulate_all(frames, IDEAL)) == 0


def test_seed_determines_events():
    first, repeat, other = (simulate_all(make_random_frames(0), DvsConfig(seed=seed)).t_us for seed in (1, 1, 2))
    assert np.array_equal(first, repeat) and not np.array_equal(first, other)


def test_shot_noise_differs_between_videos():
    videos = ([make_frame(time_us, level, (30, 30)) for time_us in (0, 10**6)] for level in (50, 51))
    first, second = (simulate_all(frames, DvsConfig()).t_us for frames in videos)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("parameters", [{"contrast": 0}, {"contrast": math.nan}, {"seed": -1}, {"mismatch": "1"}])
def test_invalid_parameter_raises(parameters):
    with pytest.raises(TvtaError, match=next(iter(parameters))):
        DvsConfig(**parameters)
