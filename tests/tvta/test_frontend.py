"""The front end, on synthetic scenes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from tests.tvta.scenes import (
    NORMALIZED,
    UNNORMALIZED,
    make_blob,
    make_face,
    make_flicker,
    make_lips,
    make_noise,
    shift_time,
)
from tvta.errors import TvtaError
from tvta.events import Events, Roi
from tvta.frontend import utterance
from tvta.frontend.endpoints import EDGE_SIGMAS
from tvta.frontend.hot_pixels import find_hot_pixels
from tvta.frontend.localization import NO_MOTION, NO_MOUTH, localize_word
from tvta.frontend.mouth import detect_mouth
from tvta.frontend.resampling import resample
from tvta.settings.voxels import PAPER_VOXELS, migrate_voxel_config
from tvta.voxels import voxelize, voxelize_word


def compute_moments(voxels):
    """The number of events, their centre and their width, in pixels of the model's sensor."""
    _, _, row, column = position = np.nonzero(voxels)
    weights = voxels[position]
    return (
        weights.sum(),
        2 * np.average(column + 1j * row, weights=weights),
        2 * np.cov(column, fweights=weights) ** 0.5,
    )


def are_similar(voxels, reference):
    """The activity map has cells of 3 px, the template's widths differ by 13%, and the rate is estimated to 10%."""
    (count, centre, width), (expected_count, expected_centre, expected_width) = (
        compute_moments(voxels),
        compute_moments(reference),
    )
    return (
        abs(count / expected_count - 1) < 0.1
        and abs(centre - expected_centre) < 3
        and abs(np.log(width / expected_width)) < 0.13
    )


@pytest.mark.parametrize(
    ("x", "y", "width", "sensor"),
    [(170, 190, 30, (346, 260)), (220, 170, 60, (346, 260)), (350, 260, 250, (640, 480)), (700, 500, 120, (1280, 720))],
)
def test_localization_finds_mouth_and_word_among_distractors(x, y, width, sensor):
    localization = localize_word(make_face(x, y, width, sensor), NORMALIZED)
    left, top, side, _ = localization.roi
    assert localization.reason is None
    assert np.hypot(left + side / 2 - x, top + side / 2 - y) < 0.15 * width
    assert side == pytest.approx(2 * width, rel=0.2)
    assert (localization.start_us, localization.end_us) == pytest.approx((1_000_000, 1_600_000), abs=110_000)


@pytest.mark.parametrize("hz", [1e-5, 0.001, 0.05, 2])
def test_noise_is_rejected(hz):
    assert localize_word(make_noise(hz, (0, 2000), (640, 480)), NORMALIZED).reason == NO_MOUTH
    for config in (PAPER_VOXELS, UNNORMALIZED, NORMALIZED):
        assert localize_word(make_noise(max(hz, 1e-4), (0, 2000)), config).reason == NO_MOTION


@pytest.mark.parametrize(
    "extra",
    [make_noise(20, (500, 900), seed=1), make_blob(3000, (500, 900), (8, 8), (14, 14)), make_lips((500, 505))],
    ids=["a change of light", "movement outside the crop", "a flash"],
)
def test_motion_other_than_speech_is_rejected(extra):
    assert localize_word(Events.concatenate([make_noise(0.05, (0, 1500)), extra]), UNNORMALIZED).reason == NO_MOTION


@pytest.mark.parametrize("config", [PAPER_VOXELS, UNNORMALIZED], ids=["paper", "unnormalized"])
def test_cut_clip_is_counted_whole_after_outlier(config):
    clip = Events.concatenate([make_lips((100, 500)), make_noise(0.1, (0, 600))])
    outlier = Events(np.array([-100_000]), np.int32([64]), np.int32([64]), np.array([True]))
    for events in (clip, Events.concatenate([outlier, clip])):
        np.testing.assert_array_equal(voxelize_word(events, config), voxelize(clip, config))


def test_precut_clip_is_counted_from_first_event():
    clip = Events.concatenate([make_lips((900, 1500)), make_noise(0.1, (0, 1920))])
    np.testing.assert_array_equal(voxelize_word(clip, PAPER_VOXELS), voxelize(clip, PAPER_VOXELS))
    assert localize_word(clip, PAPER_VOXELS).lost == pytest.approx(0.5, abs=0.03)


def measure_endpoint_errors(config, start_ms, noise_hz, seed=0):
    """How far the start and the end lie outside a 400 ms word, in microseconds."""
    parts = [make_lips((start_ms, start_ms + 400)), make_noise(noise_hz, (0, 3000), seed=seed)]
    localization = localize_word(Events.concatenate(parts), config)
    assert (localization.reason, localization.lost) == (None, 0)
    return 1000 * start_ms - localization.start_us, localization.end_us - 1000 * (start_ms + 400)


@settings(max_examples=20)
@given(st.sampled_from([PAPER_VOXELS, UNNORMALIZED, NORMALIZED]), st.integers(300, 2200))
def test_word_is_found_at_any_offset(config, start_ms):
    assert measure_endpoint_errors(config, start_ms, 0.05) == pytest.approx((0, 0), abs=60_000)


@pytest.mark.parametrize("config", [PAPER_VOXELS, UNNORMALIZED, NORMALIZED])
def test_strong_noise_rarely_extends_endpoints(config):
    """In noise, an edge ends at the maximum of a random walk with a drift of at most -EDGE_SIGMAS per bin.

    By Ville's inequality, that maximum comes after k bins with a probability of at most exp(-k EDGE_SIGMAS^2 / 2).
    """
    errors_us = np.array([measure_endpoint_errors(config, 300 + 47 * seed, 1, seed) for seed in range(40)])
    assert errors_us.min() >= -60_000
    assert np.mean(errors_us > 60_000) < np.exp(-7 * EDGE_SIGMAS**2 / 2)


def test_endpoints_join_bursts_and_exclude_trailing_motion():
    bursts = [make_lips((start, start + 120), count=12_000 + start) for start in (700, 950, 1200)]
    restless = [make_lips((1320, 2400), count=9000), make_lips((2000, 2060), count=1500)]
    localization = localize_word(Events.concatenate([*bursts, *restless, make_noise(0.3, (0, 3000))]), NORMALIZED)
    assert localization.start_us == pytest.approx(700_000, abs=40_000)
    assert 1_320_000 <= localization.end_us <= 1_600_000 and localization.lost == 0


def test_long_word_reports_lost_fraction():
    localization = localize_word(
        Events.concatenate([make_lips((500, 2100), count=20_000), make_noise(0.05, (0, 3000))]), NORMALIZED
    )
    assert localization.lost == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("config", [UNNORMALIZED, NORMALIZED], ids=["unnormalized", "normalized"])
@pytest.mark.parametrize("scale", [0.625, 3])
def test_voxels_are_independent_of_sensor_size(config, scale):
    side = round(128 * scale)
    other = make_lips(x=64 * scale + 50, y=64 * scale + 30, width=64 * scale, count=round(12_000 * scale**2))
    assert are_similar(
        voxelize_word(other, config, (50, 30, side, side)), voxelize_word(make_lips(count=12_000), config)
    )


@pytest.mark.parametrize(
    "changes", [{"count": 2400}, {"count": 15_000}, {"x": 76, "y": 54}, {"width": 51}, {"width": 80}], ids=str
)
def test_normalization_removes_density_position_and_size(changes):
    assert are_similar(voxelize_word(make_lips(**changes), NORMALIZED), voxelize_word(make_lips(), NORMALIZED))
    assert not are_similar(voxelize_word(make_lips(**changes), UNNORMALIZED), voxelize_word(make_lips(), UNNORMALIZED))


def test_hot_pixels_are_excluded():
    hot = make_flicker((30, 30), (70, 64))
    corrupted = Events.concatenate([make_lips(), hot])
    assert set(find_hot_pixels(corrupted)) == {(30, 30), (70, 64)} and not find_hot_pixels(make_lips(count=100_000))
    others = make_lips()[(make_lips().x != 70) | (make_lips().y != 64)]
    np.testing.assert_array_equal(voxelize_word(corrupted, NORMALIZED), voxelize_word(others, NORMALIZED))


@settings(max_examples=10)
@given(st.integers(-(2**40), 2**60), st.integers(0, 99))
def test_voxels_are_independent_of_clock_origin_and_event_order(origin_us, seed):
    events = Events.concatenate([make_lips((500, 900), x=70), make_noise(0.1, (0, 2000))])
    moved = shift_time(events, origin_us)[np.random.default_rng(seed).permutation(len(events))]
    np.testing.assert_array_equal(voxelize_word(moved, NORMALIZED), voxelize_word(events, NORMALIZED))


@given(st.floats(0.1, 5), st.integers(40, 400))
def test_resample_preserves_uniform_distribution(gain, side):
    field = make_noise(20_000 / side**2, (0, 1000), (side, side))
    result = resample(field, Roi(0, 0, side, side), 128, gain)
    expected = gain * len(field)
    assert len(result) == pytest.approx(
        expected, abs=5 * np.sqrt(len(field) / 4)
    )  # one Bernoulli trial per event, at 5 sigma
    # A column's count varies as a Poisson count does, times the copies that an event can put there.
    columns = np.bincount(result.x, minlength=128)
    assert np.abs(columns - expected / 128).max() < 5 * np.sqrt(expected / 128 * np.ceil(gain))


def test_resample_thins_duplicates_independently():
    duplicates = make_noise(200 / 128**2, (0, 1000))[np.repeat(np.arange(200), 1000)]
    _, selected_counts = np.unique(resample(duplicates, Roi(0, 0, 128, 128), 128, 0.1).t_us, return_counts=True)
    assert len(selected_counts) == 200 and np.abs(selected_counts - 100).max() < 5 * np.sqrt(1000 * 0.1 * 0.9)


def test_resample_is_independent_of_polarity_order():
    events = make_lips()
    both = Events.concatenate([events, replace(events, on=~events.on)])
    forwards, backwards = (resample(each, Roi(0, 0, 128, 128), 128, 0.5) for each in (both, both[::-1]))
    np.testing.assert_array_equal(voxelize(forwards, NORMALIZED), voxelize(backwards, NORMALIZED))


@given(st.lists(st.integers(0, 999), max_size=6))
def test_collect_utterance_is_independent_of_chunk_size(boundaries):
    events = make_noise(1000 / 128**2, (0, 1000))
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(utterance, "MAX_EVENTS", 200)
        recording = utterance.collect_utterance(events[part] for part in np.split(np.arange(1000), sorted(boundaries)))
    assert (recording.stride, recording.total) == (8, 1000)
    np.testing.assert_array_equal(recording.events.t_us, events.t_us[::8])


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 3_000_000), st.integers(0, 700), st.integers(0, 700)), min_size=1, max_size=30),
    st.integers(1, 60),
    st.sampled_from([PAPER_VOXELS, NORMALIZED]),
    st.sampled_from([None, "auto", (0, 0, 701, 701)]),
)
def test_sparse_events_are_rejected_without_error(rows, copies, config, roi):
    t, x, y = np.repeat(np.array(rows), copies, 0).T
    events = Events(t, x.astype(np.int32), y.astype(np.int32), np.ones(len(t), bool))
    assert voxelize_word(events, config, roi).shape == config.shape
    assert copies * len(rows) >= 100 or localize_word(events, config, roi).reason


def test_empty_roi_and_long_utterance_raise():
    with pytest.raises(TvtaError, match="no events inside the region 500,0,128,128"):
        localize_word(make_lips(), NORMALIZED, (500, 0, 128, 128))
    with pytest.raises(TvtaError, match=r"lasts 70 s.*tvta listen"):
        localize_word(Events.concatenate([make_lips(), shift_time(make_lips(), 69_600_000)]), NORMALIZED)


def test_distant_outlier_does_not_hide_mouth():
    outlier = Events(np.array([5]), np.int32([4000]), np.int32([4000]), np.array([True]))
    mouth = detect_mouth(Events.concatenate([make_face(170, 190, 30, (346, 260)), outlier]))
    assert (mouth.x, mouth.y, mouth.width) == pytest.approx((170, 190, 30), abs=5)


def test_width_range_bounds_mouth():
    assert 20 <= detect_mouth(make_lips(), (20, 30)).width <= 30


@settings(max_examples=60)
@given(
    st.integers(1, 12),
    st.sampled_from([30, 200, 3000]),
    st.sampled_from([3, 60]),
    st.sampled_from([0, 0.05, 1]),
    st.sampled_from([PAPER_VOXELS, UNNORMALIZED, NORMALIZED]),
    st.sampled_from([None, "auto", (0, 0, 128, 128)]),
)
def test_flickering_pixels_are_rejected(pixel_count, event_count, spread_px, noise_hz, config, roi):
    pixels = 40 + np.random.default_rng(event_count).integers(0, spread_px, (pixel_count, 2))
    events = Events.concatenate(
        [make_flicker(*pixels, count=event_count, ms=(300, 800)), make_noise(noise_hz, (0, 1200))]
    )
    assert localize_word(events, config, roi).reason in (NO_MOTION, NO_MOUTH)


def test_precut_word_with_dominant_hot_pixel_is_accepted():
    events = Events.concatenate([make_lips(count=1000), make_flicker((64, 64), count=50_000)])
    assert localize_word(events, PAPER_VOXELS).reason is None


@pytest.mark.parametrize("changes", [{}, {"crop_px": 96}, {"frames": 50}, {"cell_px": 2}], ids=str)
def test_only_precut_setting_disables_endpoint_detection(changes):
    clip = Events.concatenate([make_lips((1300, 1800)), make_noise(0.1, (0, 1990))])
    config = structs.replace(PAPER_VOXELS, **changes)
    assert localize_word(clip, config).start_us == clip.t_us.min()
    assert localize_word(clip, structs.replace(config, precut=False)).start_us == pytest.approx(1_300_000, abs=40_000)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"frames": 60}, True),
        ({"crop_px": 96}, False),
        ({"precut": False}, False),
        ({"frames": 50, "precut": True}, True),
    ],
)
def test_migration_preserves_precut_behaviour(stored, expected):
    assert migrate_voxel_config(stored).precut == expected
