"""The front end traced to ONNX, against the same code on the native namespace."""

from dataclasses import astuple, replace
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from edge import ops
from edge.onnx_runtime import open_session
from export.from_events import build_front_end
from export.frontend import traced
from export.frontend.reasons import INVALID_EVENTS, INVALID_ROI, REASONS
from export.frontend.tensor import trace_graph
from tests.tvta.scenes import (
    NORMALIZED,
    UNNORMALIZED,
    make_face,
    make_flicker,
    make_lips,
    make_noise,
    shift_time,
)
from tvta.errors import TvtaError
from tvta.events import Events, Roi
from tvta.frontend import native
from tvta.frontend.activity import compute_activity_map
from tvta.frontend.endpoints import detect_endpoints
from tvta.frontend.hot_pixels import remove_hot_pixels
from tvta.frontend.localization import EMPTY_REGION, NO_MOTION, NO_MOUTH, TOO_LONG, localize_word
from tvta.frontend.mouth import detect_mouth
from tvta.frontend.resampling import resample
from tvta.frontend.utterance import MAX_EVENTS, as_utterance
from tvta.settings.voxels import PAPER_VOXELS
from tvta.voxels import VoxelConfig, voxelize

SENSOR = Roi(0, 0, 128, 128)
ODD = VoxelConfig(frames=7, bin_us=33_333, sensor_px=101, crop_px=66, cell_px=3, normalize=True)
CONFIGS = {"paper": PAPER_VOXELS, "unnormalized": UNNORMALIZED, "normalized": NORMALIZED, "odd": ODD}
NO_ROI, AUTO = (0, 0, 0, 0), (-1, -1, -1, -1)


def to_table(recording):
    return np.stack([recording.t_us, recording.x, recording.y, recording.on], 1, dtype=np.int64)


def to_events(table):
    return Events(table[:, 0], table[:, 1], table[:, 2], table[:, 3])


def to_roi(roi):
    return Roi(*(roi[index] for index in range(4)))


def compile_traced(function, *examples):
    """Compile `function` of tensors into one of arrays. `examples` give its inputs' dtypes and ranks."""
    inputs = [
        helper.make_tensor_value_info(f"input{index}", helper.np_dtype_to_tensor_dtype(each.dtype), [None] * each.ndim)
        for index, each in enumerate(map(np.asarray, examples))
    ]
    graph = trace_graph(
        "stage", lambda *tensors: {f"output{index}": y for index, y in enumerate(function(*tensors))}, inputs
    )
    model = helper.make_model(graph, ir_version=ops.IR_VERSION, opset_imports=[helper.make_opsetid("", ops.OPSET)])
    session = open_session(model, threads=1)
    return lambda *values: session.run(None, {f"input{index}": np.asarray(x) for index, x in enumerate(values)})


def run_traced(function, *values):
    return compile_traced(function, *values)(*values)


def test_tensor_operations_match_numpy():
    def compute_outputs(x, n):
        return [x[1:, ::n], x[:, -1], x[None][0, x[:, 0] > 0], 7 - x * 0.5, x / n, x % 5 ^ n, x.sum(1), x[::-1]]

    x = np.arange(-6, 6).reshape(3, 4)
    for actual, expected in zip(run_traced(compute_outputs, x, 2), compute_outputs(x, 2), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_bounds_are_exact_across_31_bits():
    table = 2**31 + np.random.default_rng(0).integers(-99, 99, (40, 4))
    actual = run_traced(lambda table: traced.compute_bounds(to_events(table))[:2], table)
    assert actual == [table[:, 0].min(), table[:, 0].max()]


def test_tensor_in_python_condition_raises():
    with pytest.raises(TypeError, match="use `where` or `cond`"):
        compile_traced(lambda x: [x if x > 0 else 0 - x], 1)


def test_cond_runs_only_selected_branch():
    lookup = compile_traced(lambda x, index: traced.cond(index < x.size, lambda: (x[index],), lambda: (-1,)), [0], 0)
    assert [lookup([5, 6], 1)[0], lookup([5, 6], 9)[0]] == [6, -1]


def test_array_functions_match_native():
    def compute_outputs(ops, x):
        yield from (ops.sort(x), ops.find_nonzero(x > 3), ops.bisect_left(ops.sort(x), 4))
        yield from (ops.find_largest(x, x.size // 2 + 1), ops.select_smallest(x, x.size // 2 + 1))
        yield from (ops.compute_prefix_sums(x), ops.compute_moving_sums(x, 5), ops.compute_running_minimum(x))

    graph = compile_traced(lambda x: compute_outputs(traced, x), [0.0])

    @given(st.lists(st.integers(0, 8), min_size=1, max_size=64).map(np.float64))
    def check_example(x):
        for actual, expected in zip(graph(x), compute_outputs(native, x), strict=True):
            np.testing.assert_array_equal(actual, expected)

    check_example()


def test_resample_matches_native():
    def compute_outputs(table, roi, gain, origin_us):
        return vars(traced.resample(to_events(table), to_roi(roi), 128, gain, origin_us)).values()

    graph = compile_traced(compute_outputs, [[0]], SENSOR, 1.0, 0)
    regions = [SENSOR, Roi(-9, 20, 77, 300), Roi(0, 0, 4096, 4096), Roi(500, 0, 9, 9)]

    @given(st.sampled_from(regions), st.floats(0, 4) | st.just(1.0), st.integers(-(2**61), 2**61), st.integers(1, 4))
    def check_example(region, gain, origin_us, duplicate_count):
        recording = shift_time(make_lips(count=300), origin_us)[np.tile(np.arange(350), duplicate_count)]
        actual = np.stack(graph(to_table(recording), region, gain, origin_us), 1)
        expected = to_table(resample(recording, region, 128, gain, origin_us))
        assert sorted(actual.tolist()) == sorted(expected.tolist())  # duplicates may swap their seeds

    check_example()


@pytest.mark.parametrize(
    ("recording", "count"),
    [
        (Events.concatenate([make_lips(), make_flicker((30, 30), (70, 64), (0, 127))]), 3),
        (make_lips(), 0),
        (make_flicker((5, 5), (90, 9)), 0),
    ],
    ids=["some", "none", "nothing else"],
)
def test_hot_pixels_match_native(recording, count):
    def compute_outputs(table):
        events = to_events(table)
        remaining, _, pixels = remove_hot_pixels(events, traced.compute_bounds(events), traced)
        return remaining.t_us, pixels

    t_us, pixels = run_traced(compute_outputs, to_table(recording))
    assert t_us.tolist() == remove_hot_pixels(recording, recording.compute_bounds(), native)[0].t_us.tolist()
    assert len(pixels) == count


@pytest.mark.parametrize("last_ms", [30, 400, 1850, 9000])
def test_activity_map_matches_native(last_ms):
    recording = Events.concatenate([make_lips((0, min(last_ms, 400))), make_noise(0.5, (0, last_ms))])
    bounds = recording.compute_bounds()

    def compute_outputs(table):
        events = to_events(table)
        return [compute_activity_map(events, traced.compute_bounds(events), SENSOR, 3, traced)]

    (actual,) = run_traced(compute_outputs, to_table(recording))
    np.testing.assert_allclose(actual, compute_activity_map(recording, bounds, SENSOR, 3, native), atol=1e-5)  # float32


def test_template_scores_match_native():
    rng = np.random.default_rng(0)
    arguments = *rng.random((2, 30, 41)) ** 4, rng.integers(0, 30, 200), rng.integers(0, 41, 200)
    (actual,) = run_traced(lambda *inputs: [traced.score_positions(*inputs, slice(2, 22))], *arguments)
    np.testing.assert_allclose(actual, native.score_positions(*arguments, slice(2, 22)), atol=1e-3)


def make_distant_outlier(t_us):
    return Events(np.array([t_us]), np.int32([4000]), np.int32([4000]), np.array([True]))


@pytest.mark.parametrize(
    ("recording", "widths_px", "region"),
    [
        (Events.concatenate([make_face(170, 190, 30, (346, 260)), make_distant_outlier(5)]), None, None),
        (make_face(350, 260, 250, (640, 480)), None, None),
        (make_noise(0.05, (0, 2000), (640, 480)), None, None),
        (make_lips(x=70, y=50), (40, 99), SENSOR),
        (Events.concatenate([make_lips(), make_noise(1, (0, 400))]), (20, 30), SENSOR),
    ],
    ids=["a distant outlier", "too many events", "noise", "in a region", "too narrow"],
)
def test_mouth_matches_native(recording, widths_px, region):
    def compute_outputs(table):
        return vars(detect_mouth(to_events(table), widths_px, region, traced)).values()

    actual = [each.item() for each in run_traced(compute_outputs, to_table(recording))]
    assert actual == pytest.approx(astuple(detect_mouth(recording, widths_px, region)), abs=1e-3)


def test_endpoints_match_native():
    crop = Roi(20, 20, 88, 88)

    def compute_outputs(table, roi, is_cut):
        events = to_events(table)
        bounds = traced.compute_bounds(events)
        return vars(detect_endpoints(events, bounds, SENSOR, to_roi(roi), 1_200_000, is_cut, traced)).values()

    graph = compile_traced(compute_outputs, [[0]], crop, True)

    @given(st.integers(0, 2500), st.integers(1, 1800), st.sampled_from([0, 0.001, 0.05, 1]), st.booleans())
    def check_example(start_ms, length_ms, noise_hz, is_cut):
        recording = Events.concatenate(
            [make_lips((start_ms, start_ms + length_ms), count=3000), make_noise(noise_hz, (0, 3000))]
        )
        actual = [each.item() for each in graph(to_table(recording), crop, is_cut)]
        assert actual == pytest.approx(
            astuple(detect_endpoints(recording, recording.compute_bounds(), SENSOR, crop, 1_200_000, is_cut)), rel=1e-9
        )

    check_example()


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_voxelize_matches_native(config):
    graph = compile_traced(lambda table: [traced.voxelize(to_events(table), config)], [[0]])
    busy = Events.concatenate([make_noise(2, (30, 1500)), make_flicker((60, 60), count=20_000)])
    assert voxelize(busy, config).max() == 127
    for recording in (busy, busy[:0]):
        np.testing.assert_array_equal(graph(to_table(recording))[0], voxelize(recording, config))


@cache
def get_session(config):
    return open_session(build_front_end(config), threads=1)


def run_front_end(config, table, roi=NO_ROI):
    actual, reason, *findings = get_session(config).run(None, {"events": table, "roi": np.array(roi)})
    return actual, REASONS[reason], *(each.tolist() for each in findings)


def assert_same_front_end(config, recording, roi=NO_ROI):
    """Returns the reason on which both agree."""
    actual, reason, region, span_us, lost = run_front_end(config, to_table(recording), roi)
    sample, stride, _ = as_utterance(recording)
    localization = localize_word(sample, config, {NO_ROI: None, AUTO: "auto"}.get(roi, roi), stride)
    assert (reason or None, region, span_us) == (
        localization.reason,
        list(localization.roi),
        [localization.start_us, localization.end_us],
    )
    assert lost == pytest.approx(localization.lost)
    np.testing.assert_array_equal(actual, voxelize(localization.apply(sample, config), config))
    return localization.reason


def make_utterance(**changes):
    return Events.concatenate([make_lips((500, 900), **changes), make_noise(0.2, (0, 2000))])


def shuffle_events(recording):
    return recording[np.random.default_rng(0).permutation(len(recording))]


RECORDINGS = {
    "a cut clip": (Events.concatenate([make_lips(), make_noise(0.2, (0, 400))]), NO_ROI, None),
    "off centre, in a longer recording": (make_utterance(x=74, y=54, width=55), NO_ROI, None),
    "a mouth exactly between two rows": (make_utterance(x=74, y=55, width=55), NO_ROI, None),
    "unsorted": (shuffle_events(make_utterance()), NO_ROI, None),
    "since 1970": (shift_time(make_utterance(), 1_800_000_000 * 10**6), NO_ROI, None),
    "across 32 bits": (shift_time(make_utterance(), 2**32 - 700_000), NO_ROI, None),
    "across 31 bits": (shift_time(make_utterance(), 2**31 - 700_000), NO_ROI, None),
    "before zero": (shift_time(make_utterance(), -(2**61)), NO_ROI, None),
    "an outlier an hour before": (
        Events.concatenate([make_lips()[:1], shift_time(make_utterance(y=66), 3600 * 10**6)]),
        NO_ROI,
        None,
    ),
    "hot pixels": (Events.concatenate([make_utterance(), make_flicker((30, 30), (70, 64))]), NO_ROI, None),
    "dense, with duplicates": (make_utterance(count=30_000)[np.arange(80_000) // 2], NO_ROI, None),
    "longer than the frames": (Events.concatenate([make_lips((500, 2100)), make_noise(0.05, (0, 3000))]), NO_ROI, None),
    "a region past the edge": (make_utterance(), (-20, 10, 170, 110), None),
    "a finer sensor": (make_face(350, 260, 150, (640, 480)), (200, 110, 300, 300), None),
    "a face with no region": (make_face(170, 190, 30, (346, 260)), NO_ROI, None),
    "auto on the model's sensor": (make_utterance(width=40), AUTO, None),
    "no face": (make_noise(0.05, (0, 2000), (640, 480)), NO_ROI, NO_MOUTH),
    "too brief to find": (make_lips((0, 150), x=200), NO_ROI, NO_MOUTH),
    "noise": (make_noise(0.5, (0, 2000)), (0, 0, 128, 128), NO_MOTION),
    "one flickering pixel": (make_flicker((64, 64)), NO_ROI, NO_MOTION),
    "a flickering cluster": (make_flicker((64, 64), (65, 64), (64, 65), (65, 65), (40, 80)), NO_ROI, NO_MOTION),
    "one event": (make_lips()[:1], NO_ROI, NO_MOTION),
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize(("recording", "roi", "reason"), RECORDINGS.values(), ids=RECORDINGS)
def test_front_end_matches_native(config, recording, roi, reason):
    assert assert_same_front_end(config, recording, roi) == reason


def test_large_utterance_is_subsampled_like_native():
    recording = Events.concatenate(
        [make_lips(x=200, y=200, width=200, count=MAX_EVENTS), make_noise(0.1, (0, 400), (400, 400))]
    )
    assert as_utterance(recording).stride == 2
    assert assert_same_front_end(UNNORMALIZED, recording, (0, 0, 400, 400)) is None


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 3_000_000), st.integers(0, 700), st.integers(0, 700)), min_size=1, max_size=30),
    st.integers(1, 3),
    st.sampled_from([PAPER_VOXELS, NORMALIZED]),
    st.sampled_from([NO_ROI, AUTO, (0, 0, 701, 701)]),
)
def test_sparse_events_are_rejected(rows, copies, config, roi):
    table = np.array([(*row, 1) for row in rows]).repeat(copies, 0)
    assert run_front_end(config, table, roi)[1] in (NO_MOUTH, NO_MOTION)


@pytest.mark.parametrize(
    ("recording", "roi", "reason"),
    [
        (make_lips()[:0], NO_ROI, EMPTY_REGION),
        (make_lips(), (500, 0, 128, 128), EMPTY_REGION),
        (Events.concatenate([make_lips(), shift_time(make_lips(), 69_600_000)]), NO_ROI, TOO_LONG),
        (Events.concatenate([make_lips(), shift_time(make_lips(), 2**50)]), AUTO, TOO_LONG),
        (make_lips(), (0, 0, 128, 0), INVALID_ROI),
        (make_lips(), (5, 5, 0, 0), INVALID_ROI),
        (make_lips(), (-128, 0, 128, 128), INVALID_ROI),
        (make_lips(), (0, 0, 2**62, 2**62), INVALID_ROI),
    ],
)
@pytest.mark.parametrize("config", [PAPER_VOXELS, NORMALIZED], ids=["paper", "normalized"])
def test_native_errors_become_reasons(config, recording, roi, reason):
    with pytest.raises(TvtaError):
        localize_word(recording, config, {NO_ROI: None, AUTO: "auto"}.get(roi, roi))
    assert run_front_end(config, to_table(recording), roi)[1] == reason


@pytest.mark.parametrize(("column", "value"), [(0, -(2**63)), (0, 2**63 - 1), (1, -1), (1, 2**31), (2, 4096), (3, 2)])
def test_out_of_range_value_gives_reason(column, value):
    table = to_table(make_lips())
    table[100, column] = value
    assert run_front_end(NORMALIZED, table)[1] == INVALID_EVENTS


def test_signed_polarity_is_accepted():
    signed = to_table(replace(make_utterance(), on=np.where(make_utterance().on, 1, -1)))
    actual, reason, *_ = run_front_end(NORMALIZED, signed)
    assert not reason
    np.testing.assert_array_equal(actual, run_front_end(NORMALIZED, to_table(make_utterance()))[0])


@pytest.mark.parametrize("config", [PAPER_VOXELS, NORMALIZED], ids=["paper", "normalized"])
def test_graph_is_standard_onnx_and_loads_without_warnings(config, capfd):
    model = build_front_end(config)
    onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert "[W:" not in capfd.readouterr().err
    onnx.checker.check_model(model, full_check=True)
    assert [entry.domain for entry in model.opset_import] == [""]
