from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.tvta.scenes import NORMALIZED, make_lips
from tvta.config import Config, load_config
from tvta.data.dataset import list_clips
from tvta.events import NO_EVENTS, Events, read_npy
from tvta.frontend.localization import NORMAL_RATE_HZ, localize_word
from tvta.metrics.confidence import NEGATIVE_LABEL
from tvta.settings.augment import AugmentConfig
from tvta.training import loader, negatives, splicing
from tvta.training.augment import (
    SceneParameters,
    augment_events,
    create_views,
    jitter_endpoints,
    sample_zoom_field,
    trim_low_rate_ends,
    zoom_voxels,
)
from tvta.training.distributed import ProcessGroup
from tvta.training.loader import create_loader
from tvta.voxels import VoxelConfig, voxelize


def test_weak_view_is_random_crop_with_optional_flip(clip_path):
    events, config, rng = read_npy(clip_path), VoxelConfig(), np.random.default_rng(0)
    central = voxelize(events, VoxelConfig(crop_px=96)).sum((0, 1))
    crops = {central[y : y + 88, x : x + 88].tobytes() for x in range(9) for y in range(9)}
    localization, mirrored = localize_word(events, config), set()
    for _ in range(12):
        scene = SceneParameters.sample(AugmentConfig(), rng)
        weak, strong = create_views(events, localization, Config(config), scene, rng)
        image = weak.sum((0, 1))
        assert crops & {image.tobytes(), image[:, ::-1].tobytes()}
        mirrored.add(image.tobytes() in crops)
        assert not np.array_equal(strong, weak)
    assert mirrored == {True, False}


def test_zoom_matches_expected_values():
    image = np.arange(1, 17, dtype=np.uint8).reshape(4, 4)
    np.testing.assert_array_equal(zoom_voxels(image, 4), image)
    np.testing.assert_array_equal(zoom_voxels(image, 2), np.kron([[6, 7], [10, 11]], np.ones((2, 2))))
    np.testing.assert_array_equal(zoom_voxels(image, 8), np.pad([[6, 8], [14, 16]], 1))


def test_paper_zoom_matches_cited_recipe_and_stored_setting_stays_symmetric():
    """SpikGRU-DVSLip crops to 62..87 pixels or, equally often, pads each side by 0..25."""
    config, rng = load_config("paper").augment, np.random.default_rng(0)
    fields = Counter(sample_zoom_field(88, config.zoom_px, config.zoom_pads_each_side, rng) for _ in range(5200))
    assert set(fields) == {*range(62, 88), *range(88, 139, 2)}
    assert sum(fields[field] for field in range(62, 88)) == pytest.approx(2600, abs=108)  # three standard errors
    assert {sample_zoom_field(88, 26, False, rng) for _ in range(2000)} == set(range(62, 115))
    assert sample_zoom_field(88, 0, True, rng) == 88


@pytest.mark.parametrize(
    ("setting", "measure", "min_ratio", "max_ratio"),
    [
        ({"speed": 1.5}, lambda word: np.ptp(word.t_us), 1 / 1.5, 1.5),
        ({"size": 1.2}, lambda word: word.x.std(), 1 / 1.2, 1.2),
        ({"gain": 2.0}, len, 0.5, 2),
        ({"thinning": 3.0}, len, 1, 1),
        ({"thinning": 3.0}, lambda word: len(set(word.t_us)), 1 / 3, 1),
        ({"edge_ms": 40}, lambda word: np.ptp(word.t_us), 0.85, 1),
        ({"noise": 1.0}, len, 1, 2),
    ],
)
def test_augmentation_covers_configured_range(setting, measure, min_ratio, max_ratio):
    events, rng = make_lips(), np.random.default_rng(0)
    localization = localize_word(events, NORMALIZED)
    baseline = measure(localization.apply(events, NORMALIZED))
    config = AugmentConfig(**setting)
    words = [
        augment_events(
            events,
            jitter_endpoints(localization, config.edge_ms, rng),
            NORMALIZED,
            SceneParameters.sample(config, rng),
            rng,
        )
        for _ in range(150)
    ]
    ratios = [measure(word) / baseline for word in words]
    assert (min(ratios), max(ratios)) == pytest.approx((min_ratio, max_ratio), rel=0.08)
    assert len(localization.apply(events, NORMALIZED)) == pytest.approx(0.4 * NORMAL_RATE_HZ, rel=0.05)


def make_binned_events(*counts):
    """The central pixel has `counts` events in consecutive bins of 40 ms."""
    t_us = np.repeat(40_000 * np.arange(len(counts)), counts)
    middle = np.full(len(t_us), 64, np.int32)
    events = Events(t_us, middle, middle, np.ones(len(t_us), bool))
    return events, replace(localize_word(events, VoxelConfig()), start_us=0, end_us=40_000 * len(counts) - 1)


@pytest.mark.parametrize(
    ("min_ratio", "span_us"), [(0, (0, 239_999)), (0.1, (40_000, 239_999)), (0.3, (80_000, 200_000))]
)
def test_trimming_removes_low_rate_ends_and_keeps_inner_pause(min_ratio, span_us):
    localization = trim_low_rate_ends(*make_binned_events(5, 20, 100, 1, 60, 15), min_ratio)
    assert (localization.start_us, localization.end_us) == span_us


def test_trimming_applies_only_to_strong_view():
    (events, localization), rng = make_binned_events(1, 100, 100, 1), np.random.default_rng(0)
    config = AugmentConfig(holes=0, zoom_px=0, time_masks=0, faded=1)
    views = create_views(
        events, localization, Config(NORMALIZED, augment=config), SceneParameters.sample(config, rng), rng
    )
    assert [np.count_nonzero(view.any((1, 2, 3))) for view in views] == [4, 2]


def test_margins_add_noise_and_delay_word():
    events, rng = make_lips(), np.random.default_rng(0)
    localization, scene = localize_word(events, NORMALIZED), SceneParameters.sample(AugmentConfig(), rng)
    unpadded = voxelize(augment_events(events, localization, NORMALIZED, scene, rng), NORMALIZED).sum((1, 2, 3))
    padded = replace(scene, margins_us=(2 * NORMALIZED.bin_us, NORMALIZED.bin_us), noise_hz=0.1 * NORMAL_RATE_HZ)
    counts = voxelize(augment_events(events, localization, NORMALIZED, padded, rng), NORMALIZED).sum((1, 2, 3))
    length, noise = (
        np.count_nonzero(unpadded),
        padded.noise_hz * NORMALIZED.bin_us / 1e6,
    )  # the crop contains under half of it
    assert np.count_nonzero(counts) == length + 3
    assert np.abs(counts[2:] - unpadded[:-2].astype(int)).max() < noise and counts[:2].max() < noise

    scenes = [SceneParameters.sample(AugmentConfig(margin_ms=80), rng) for _ in range(400)]
    with_margins = [each for each in scenes if any(each.margins_us)]
    assert len(with_margins) == pytest.approx(200, abs=30)  # three standard errors
    assert all(each.noise_hz >= 0.01 * NORMAL_RATE_HZ for each in with_margins)
    assert 75_000 < max(max(each.margins_us) for each in scenes) <= 80_000


def test_spliced_clips_use_same_scene(data, monkeypatch):
    scenes = []
    monkeypatch.setattr(loader, "create_views", lambda *args: scenes.append(args[3]) or create_views(*args))
    config = load_config("tiny", settings=["train.non_word_share=0", "augment.spliced=1", "augment.swapped_ends=1"])
    list(create_loader(list_clips(data, "train")[:8], [0] * 8, config, [0], ProcessGroup(torch.device("cpu"))))
    assert list(Counter(scenes).values()) == [3] * 8  # the clip, its other half, and the donor of its ends


@pytest.mark.parametrize("scene_type", negatives.SCENE_PROBABILITIES)
def test_synthetic_negative_is_within_sensor_bounds(scene_type, monkeypatch):
    monkeypatch.setattr(negatives, "SCENE_PROBABILITIES", {scene_type: 1})
    for seed, word in enumerate([make_lips(), replace(make_lips(), t_us=make_lips().t_us + 10**15), NO_EVENTS] * 3):
        results = negatives.synthesize_negative(word, NORMALIZED, np.random.default_rng(seed))
        assert len(results) and 0 <= results.t_us.min() <= results.t_us.max() <= 1_240_000
        assert 0 <= min(results.x.min(), results.y.min()) <= max(results.x.max(), results.y.max()) < 128


def make_views(*counts):
    """Two views, with each frame's count in its OFF channel."""
    views = np.zeros((2, 8, 2, 1, 1), np.uint8)
    views[:, : len(counts), 0, 0, 0] = counts
    return views


def test_splicing_matches_expected_frames():
    first, second, halfway = make_views(1, 2, 3, 4), make_views(5, 6, 7, 8, 9, 10), Mock(uniform=lambda *_: 0.5)
    np.testing.assert_array_equal(splicing.splice_clips(first, second, halfway), make_views(1, 2, 8, 9, 10))
    np.testing.assert_array_equal(splicing.join_across_boundary(first, second, halfway), make_views(3, 4, 5, 6, 7))
    np.testing.assert_array_equal(splicing.reverse_time(first), make_views(4, 3, 2, 1)[:, :, ::-1])


def test_swap_ends_inserts_consecutive_donor_frames():
    word, donor, rng = make_views(1, 2, 3, 4, 5, 6), make_views(11, 12, 13, 14), np.random.default_rng(0)
    results = {tuple(splicing.swap_ends(word, donor, 0.5, rng)[0, :, 0, 0, 0]) for _ in range(2000)}
    ends = [(), (11,), (12,), (13,), (14,), (11, 12), (12, 13), (13, 14)]  # at most a third of the word
    assert results == {(*head, *range(1 + len(head), 7 - len(tail)), *tail, 0, 0) for head in ends for tail in ends}


def test_replace_context_inserts_opposite_donor_ends():
    word, donor, rng = make_views(1, 2, 3, 4, 5), make_views(*range(11, 19)), np.random.default_rng(0)
    results = {tuple(splicing.replace_context(word, donor, 0.5, rng)[0, :5, 0, 0, 0]) for _ in range(5000)}
    heads = [(), (18,), (17,), (16,), (15,), (17, 18), (16, 17), (15, 16), (14, 15)]  # at most 45% of the word
    tails = [(), (11,), (12,), (13,), (14,), (11, 12), (12, 13), (13, 14), (14, 15)]
    assert results == {(*head, *range(1 + len(head), 6 - len(tail)), *tail) for head in heads for tail in tails}


def test_swap_middle_inserts_one_donor_interval():
    word, donor, rng = make_views(1, 2, 3, 4, 5), make_views(11, 12, 13), np.random.default_rng(0)
    results = {tuple(splicing.swap_middle(word, donor, rng)[0, :6, 0, 0, 0]) for _ in range(1000)}
    runs = [(11,), (12,), (13,), (11, 12), (12, 13)]
    assert results == {
        (*range(1, 1 + start), *run, *range(1 + start + len(run), 6), 0)
        for run in runs
        for start in range(6 - len(run))
    }


@pytest.mark.parametrize("lengths", [(0, 8), (8, 0), (1, 8), (8, 1), (8, 8)])
def test_splicing_accepts_empty_short_and_full_clips(lengths):
    (word, donor), rng = (make_views(*[1] * length) for length in lengths), np.random.default_rng(0)
    for _ in range(50):
        for results in (splicing.replace_context(word, donor, 1, rng), splicing.swap_middle(word, donor, rng)):
            assert results.shape == word.shape and not results[:, max(2, lengths[0]) :].any()


@pytest.mark.parametrize("setting", ["new_neighbours", "swapped_middle"])
def test_loader_applies_interval_replacement(setting, data):
    def load_strong_views(probability):
        config = load_config("tiny", settings=["train.non_word_share=0", f"augment.{setting}={probability}"])
        (batch,) = create_loader(
            list_clips(data, "train")[:8], range(8), config, [0], ProcessGroup(torch.device("cpu"))
        )
        return batch.strong

    changed_frames = (load_strong_views(0) != load_strong_views(1)).flatten(2).any(2).sum(1)
    assert 1 <= changed_frames.min() <= changed_frames.max() <= 2 * splicing.MAX_INTERVAL_FRAMES


def test_loader_swaps_ends_and_preserves_middle(data):
    def load_strong_views(probability):
        config = load_config("tiny", settings=["train.non_word_share=0", f"augment.swapped_ends={probability}"])
        (batch,) = create_loader(
            list_clips(data, "train")[:8], range(8), config, [0], ProcessGroup(torch.device("cpu"))
        )
        return batch.strong

    is_same = (load_strong_views(0) == load_strong_views(1)).flatten(2).all(2)  # [clips, frames]
    assert not is_same[:, 0].any() and is_same[:, splicing.MAX_END_FRAMES].all()


def test_epoch_contains_each_clip_once_plus_negatives(data):
    clips, config = list_clips(data, "train")[:40], load_config("tiny", settings=["train.non_word_share=0.25"])
    batches = create_loader(clips, range(40), config, [0], ProcessGroup(torch.device("cpu")))
    labels = torch.cat([batch.labels for batch in batches]).tolist()
    assert sorted(labels) == [NEGATIVE_LABEL] * 10 + list(range(40))
