"""The front end's stages equal the reference implementation, and its kernels stay within their arrays."""

import ctypes
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tvta import reference_frontend as reference
from tests.tvta.scenes import (
    NORMALIZED,
    make_blob,
    make_face,
    make_lips,
    make_noise,
)
from tvta.errors import TvtaError
from tvta.events import Bounds, Events, ReadOptions, Roi, as_events, as_records
from tvta.frontend import native
from tvta.frontend.activity import compute_activity_map
from tvta.frontend.endpoints import detect_endpoints, find_first_time_us
from tvta.frontend.histograms import count_cells, count_inside
from tvta.frontend.hot_pixels import find_hot_pixels
from tvta.frontend.localization import Localization, localize_word
from tvta.frontend.mouth import detect_mouth, list_candidates
from tvta.frontend.resampling import resample
from tvta.frontend.selection import crop_events, exclude_pixels
from tvta.frontend.template import WEIGHTS, WIDTHS
from tvta.jit import compiler
from tvta.settings.voxels import PAPER_VOXELS
from tvta.voxels import voxelize, voxelize_word

SEEDS = st.integers(0, 2**16)
REGIONS = st.builds(Roi, st.integers(-9, 20), st.integers(-9, 20), st.integers(1, 50), st.integers(1, 50))


def make_random_events(seed, count, times=1000, side=30):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, side, (2, count), np.int32)
    return Events(rng.integers(0, times, count), x, y, rng.random(count) < 0.5)


def to_rows(events):
    return events.to_array().tolist()


@given(SEEDS, st.integers(0, 600), REGIONS, st.integers(1, 64), st.sampled_from([0, 0.3, 1, 1.5, 2, 5.2]))
def test_resample_matches_reference(seed, count, region, side_px, gain):
    events = make_random_events(seed, count)
    assert to_rows(resample(events, region, side_px, gain, seed)) == reference.resample(
        events, region, side_px, gain, seed
    )


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("times", [1, 3, 8, 300])
def test_resample_thins_duplicates_like_reference(times, is_sorted):
    events, region = make_random_events(0, 6000, times, side=12), Roi(1, 0, 12, 10)
    if is_sorted:
        events = events[events.t_us.argsort(kind="stable")]
    assert to_rows(resample(events, region, 16, 0.6)) == reference.resample(events, region, 16, 0.6, 0)


@pytest.mark.parametrize("region", [Roi(0, 0, 32, 32), Roi(-1, -2, 32, 32), Roi(3, 2, 32, 32)])
def test_resample_at_unit_scale_only_translates(region):
    events = make_random_events(0, 100)
    assert to_rows(resample(events, region, 32, 1)) == reference.resample(events, region, 32, 1, 0)


@given(SEEDS, REGIONS, REGIONS, st.integers(0, 999), st.integers(0, 999), st.sampled_from([0.5, 1, 2.5]))
def test_localization_apply_selects_its_times_and_pixels(seed, roi, view, start_us, end_us, gain):
    events = make_random_events(seed, 500)
    hot = tuple(zip(events.x[:5].tolist(), events.y[:5].tolist(), strict=True))
    is_hot = np.array([pixel in hot for pixel in zip(events.x, events.y, strict=True)])
    selected = events[events.is_inside(roi) & (events.t_us >= start_us) & (events.t_us < end_us) & ~is_hot]
    word = Localization(roi, view, start_us, end_us, gain, hot_pixels=hot).apply(events, NORMALIZED)
    assert to_rows(word) == reference.resample(selected, view, 128, gain, start_us)


@given(SEEDS, st.integers(1, 300), REGIONS)
def test_bounds_and_selection_match_numpy(seed, count, region):
    events = make_random_events(seed, count)
    box = Roi(events.x.min(), events.y.min(), np.ptp(events.x) + 1, np.ptp(events.y) + 1)
    assert events.compute_bounds() == Bounds(events.t_us.min(), events.t_us.max(), box)
    assert to_rows(crop_events(events, events.compute_bounds(), region)[0]) == to_rows(events[events.is_inside(region)])
    assert count_inside(events, region) == events.is_inside(region).sum()
    assert region.contains(box) == events.is_inside(region).all()


@given(SEEDS, st.integers(1, 40))
def test_hot_pixels_match_reference(seed, side):
    events = make_random_events(seed, 40, side=side)
    events = events[np.repeat(np.arange(40), np.random.default_rng(seed).choice([1, 1, 39, 40, 41, 200], 40))]
    assert set(find_hot_pixels(events)) == reference.find_hot_pixels(events)


@given(SEEDS, st.integers(1, 3000), st.sampled_from([1, 500_000, 1_750_000, 9_000_000]), st.integers(1, 5))
def test_activity_map_matches_reference(seed, count, times, cell_px):
    events = make_random_events(seed, count, times, side=17 + seed % 33)
    column, row = (events.x + 2) // cell_px, (events.y + 5) // cell_px
    shape = int(row.max()) + 1, int(column.max()) + 1
    actual = compute_activity_map(
        events, events.compute_bounds(), Roi(-2, -5, shape[1] * cell_px, shape[0] * cell_px), cell_px, native
    )
    # FP32 errs by 1e-6 of the brightest cell in a sum of 40 slices, and the contrast may be as little as 1% of that.
    np.testing.assert_allclose(
        actual, reference.compute_activity_map(events.t_us, column, row, shape), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (40, 2), (43, 43)])
def test_template_features_match_reference(shape):
    rng = np.random.default_rng(0)
    activity, widths = rng.random(shape, np.float32) ** 4, slice(None)
    cells = np.append(np.sort(rng.integers(0, activity.size, 12)), [activity.size - 1, 0])
    row, column = np.divmod(cells, shape[1])
    expected = [
        [reference.compute_template_features(activity, *index, w) for index in zip(row, column, strict=True)]
        for w in WIDTHS
    ]
    _, slopes = native.compute_crests_and_slopes(activity)
    features = [
        native.score_positions(activity, slopes, row, column, widths, one_hot) for one_hot in np.eye(len(WEIGHTS))
    ]
    np.testing.assert_allclose(np.stack(features, -1), expected, atol=1e-4)


def test_mouth_is_weighted_mean_of_best_candidates():
    events = make_face(170, 190, 30, (346, 260))[::2]  # fewer than `mouth.MAX_EVENTS`
    candidates = list_candidates(events, events.compute_bounds())
    smooth = reference.blur_maps(
        reference.blur_maps(reference.compute_activity_map(events.t_us, events.x // 4, events.y // 4, (65, 87)))
    )
    padded = np.pad(smooth, ((1, 1), (0, 0)))
    brightest = np.argsort(-smooth * (smooth >= np.maximum(padded[:-2], padded[2:])), axis=None)[:160]
    assert set(candidates.row * 87 + candidates.column) == set(brightest)

    maps = reference.compute_activity_map(events.t_us, events.x // 4, events.y // 4, (65, 87))
    scores, widths = native.score_positions(*candidates[2:]), WIDTHS[candidates.width_range]
    width_index, position = best = np.unravel_index(scores.argmax(), scores.shape)
    row, column = candidates.row[position], candidates.column[position]
    features = reference.compute_template_features(maps, row, column, widths[width_index])
    assert scores[best] == pytest.approx(features @ WEIGHTS, abs=1e-3)

    is_near = np.hypot(candidates.row - row, candidates.column - column) < 0.3 * widths[width_index]
    odds = np.exp(scores - scores[best]) * is_near
    x, y = 4 * np.average([candidates.column, candidates.row], 1, odds.sum(0)) + 2
    log_width = np.average(np.log(4 * widths), weights=odds.sum(1))
    mouth = detect_mouth(events)
    assert (mouth.x, mouth.y, mouth.width, mouth.score) == pytest.approx((x, y, np.exp(log_width), scores[best]), 1e-5)


@settings(max_examples=25)
@given(SEEDS, st.sampled_from([1700, 3000]), st.sampled_from([(128, 128), (131, 101)]))
def test_endpoints_match_exhaustive_search(seed, last_ms, sensor):
    parts = [
        make_blob(3000, (700, 900 + seed % 200), (64, 64), (60, 20), seed),
        make_noise(0.5, (0, last_ms), sensor, seed),
    ]
    events = Events.concatenate([*parts, make_blob(300, (550, 1200), (64, 64), (60, 20), seed)])
    events, mouth = replace(events, t_us=events.t_us - events.t_us.min()), Roi(20, 30, 88, 60)
    start, stop, rate_hz = reference.detect_endpoints(events, Roi(0, 0, *sensor), mouth)
    word = detect_endpoints(events, events.compute_bounds(), Roi(0, 0, *sensor), mouth, 2_000_000, False)
    assert (word.start_us, word.end_us, word.rate_hz) == (10_000 * start, 10_000 * stop, pytest.approx(rate_hz, 1e-12))


@pytest.mark.parametrize(
    ("outlier_count", "gap_us", "first_us"), [(3, 50_000, 0), (3, 49_999, -49_999), (4, 10**6, -(10**6))]
)
def test_first_time_skips_few_outliers_before_gap(outlier_count, gap_us, first_us):
    t_us = np.concatenate([np.full(outlier_count, -gap_us), np.arange(300)])
    events = replace(make_random_events(0, len(t_us)), t_us=t_us)
    assert (
        find_first_time_us(events, events.compute_bounds())
        == find_first_time_us(events[::-1], events.compute_bounds())
        == first_us
    )


def test_voxels_are_independent_of_column_dtype_and_stride():
    events = make_lips()
    other = Events(events.t_us.astype(">u4"), events.x.astype(np.uint8), np.repeat(events.y, 2)[::2], events.on * 1)
    for config in (PAPER_VOXELS, NORMALIZED):
        np.testing.assert_array_equal(voxelize_word(other, config), voxelize_word(events, config))


def test_invalid_events_raise():
    events = make_lips()
    with pytest.raises(TvtaError, match="one number per event"):
        voxelize(replace(events, y=events.y[:-1]), NORMALIZED)
    with pytest.raises(TvtaError, match="x and y must be 0 to 4095"):
        localize_word(replace(events, x=events.x * 1000), NORMALIZED)


def test_model_sensor_is_centred_like_equal_roi():
    events = make_lips(x=70, y=58)
    view = localize_word(replace(events, x=events.x + 5), NORMALIZED, (5, 0, 128, 128)).view
    assert localize_word(events, NORMALIZED).view == view._replace(x=view.x - 5) != Roi(0, 0, 128, 128)


def test_concurrent_calls_match_serial_calls():
    clips = [
        make_lips(x=60 + step, count=step * compiler.GIL_RELEASE_COUNT // 4) for step in range(1, 9)
    ]  # short passes and long
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(lambda clip: voxelize_word(clip, NORMALIZED), 5 * clips))
    np.testing.assert_array_equal(concurrent, 5 * [voxelize_word(clip, NORMALIZED) for clip in clips])


@contextmanager
def guard_pages(at_end):
    """Give kernels copies of their arrays that start, or end, at a protected page. An access kills the process."""
    prepared, copies = compiler._prepare_call, []

    def copy_between_guards(array):
        owner = array.base if isinstance(array.base, np.ndarray) else array  # with its margins, if it has any
        capacity = -(-owner.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, capacity + 2 * mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
        for guard in (start - mmap.PAGESIZE, start + capacity):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
        start += capacity - owner.nbytes if at_end else 0
        ctypes.memmove(start, owner.ctypes.data, owner.nbytes)
        copies.append((owner, start, pages))
        return start + array.ctypes.data - owner.ctypes.data

    def prepare_with_copy_back(*key):
        function, *rest = prepared(*key)

        def call_kernel(*arguments):
            function(*arguments)
            while copies:
                owner, start, _pages = copies.pop()
                ctypes.memmove(owner.ctypes.data, start, owner.nbytes)

        return call_kernel, *rest

    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(compiler, "_get_data_address", copy_between_guards)
        patcher.setattr(compiler, "_prepare_call", prepare_with_copy_back)
        yield


needs_mprotect = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


@needs_mprotect
def test_guard_page_detects_overrun():
    code = f"""
from {__name__} import guard_pages, make_lips, compiler, np
from tvta.frontend.histograms import _count_inside
with guard_pages(at_end=True):
    arguments = make_lips().to_kernel_arguments() | dict(count=7001)
    compiler.run_pass(_count_inside, **arguments, region=np.ones(4, int), total=np.ones(1, int))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode < 0


@needs_mprotect
@given(
    st.lists(st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", ">i2", "f4"]), min_size=3, max_size=3),
    st.integers(1, 50),
    st.sampled_from([1, 2, -1]),
    st.sampled_from([0, -1]),
    st.none() | st.tuples(st.integers(0, 2), st.sampled_from([-1, 0, 2, 4095, 4096, 2**32 + 1])),
)
@settings(max_examples=30)
def test_interleaved_columns_unpack_like_contiguous_columns(dtypes, count, step, off, change):
    events = make_random_events(count, count)
    columns = [events.x.astype(np.int64), events.y.astype(np.int64), np.where(events.on, 1, off)]
    if change:
        columns[change[0]][count // 2] = change[1]
    table = as_records([events.t_us, *map(np.ndarray.astype, columns, dtypes)])[::step]

    def read_or_format_error(array):
        try:
            return to_rows(as_events(array, ReadOptions(time_unit="us")))
        except TvtaError as error:
            return str(error)

    with guard_pages(at_end=step > 0):
        assert read_or_format_error(table) == read_or_format_error({name: table[name].copy() for name in "txyp"})


@pytest.mark.parametrize(
    ("dtype", "polarities"),
    [("i1", [0, -1]), ("u1", [255, 1]), ("u2", [65535, 1]), ("u4", [2**32 - 1, 1]), ("i8", [2**32, 1])],
)
def test_polarity_that_wraps_to_valid_value_raises(dtype, polarities):
    events = make_random_events(0, 40)
    with pytest.raises(TvtaError, match="polarity takes the values"):
        as_events(as_records([events.t_us, events.x, events.y, np.array(20 * polarities, dtype)]))


@needs_mprotect
@pytest.mark.parametrize("at_end", [False, True])
def test_kernels_stay_in_bounds_on_face(at_end):
    events = Events.concatenate([make_face(170, 190, 30, (346, 260)), make_blob(800, (0, 3000), (160, 200), (0, 0))])
    for roi in (None, (140, 160, 60, 60)):
        expected = voxelize_word(events, NORMALIZED, roi)
        with guard_pages(at_end):
            np.testing.assert_array_equal(voxelize_word(events, NORMALIZED, roi), expected)


EXTREME_PIXELS = st.integers(0, 40) | st.integers(-300, 1500) | st.sampled_from([-(2**31), 2**31 - 1, 70_000])
EXTREME_TIMES = st.integers(0, 3_000_000) | st.sampled_from([-(2**63), 2**63 - 1, 2**40])


@needs_mprotect
@settings(max_examples=100)
@given(
    st.lists(st.tuples(EXTREME_TIMES, EXTREME_PIXELS, EXTREME_PIXELS), max_size=8),
    st.sampled_from([0, 1, 15, 16, 17, 257]),
    st.sampled_from([1, 45]),
    REGIONS | st.builds(Roi, EXTREME_PIXELS, EXTREME_PIXELS, EXTREME_PIXELS, EXTREME_PIXELS),
    st.booleans(),
)
def test_kernels_stay_in_bounds_on_extreme_input(extreme_rows, regular_count, copies, region, at_end):
    t_us, x, y = np.repeat(np.array(extreme_rows, np.int64).reshape(-1, 3), copies, 0).T
    events = Events.concatenate([make_random_events(0, regular_count), Events(t_us, x, y, t_us % 2 == 0)])
    steps = [
        lambda: voxelize_word(events, NORMALIZED, region),
        lambda: voxelize_word(events, NORMALIZED, "auto"),
        lambda: detect_mouth(events, (20, 90), region),
        lambda: detect_endpoints(events, events.compute_bounds(), region, region, 1_000_000, False),
        lambda: exclude_pixels(events, ((region.x, region.y), (3, 4))),
        lambda: resample(events, region, 128, 0.5),
    ]
    with guard_pages(at_end):
        for step in steps:
            with suppress(TvtaError):
                step()
        assert voxelize(events, NORMALIZED, region[:2]).sum() <= len(events)
        assert len(resample(events, region, 128, 3)) == 3 * count_inside(events, region)


@given(SEEDS, REGIONS, st.integers(1, 5), st.integers(-50, 900), st.integers(1, 200), st.integers(1, 4))
def test_count_cells_matches_numpy(seed, region, cell_px, start_us, bin_us, bin_count):
    events = make_random_events(seed, 500)
    actual = count_cells(events, region, cell_px, (start_us, bin_us, bin_count))
    events = events[
        events.is_inside(region) & (events.t_us >= start_us) & (events.t_us < start_us + bin_us * bin_count)
    ]
    expected = np.zeros_like(actual)
    cells = (events.y - region.y) // cell_px, (events.x - region.x) // cell_px
    np.add.at(expected, ((events.t_us - start_us) // bin_us, *cells), 1)
    np.testing.assert_array_equal(actual, expected)
