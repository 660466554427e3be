import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_event_array
from tvta.errors import TvtaError
from tvta.events import Events, ReadOptions, Roi, as_events, parse_roi, read_npy
from tvta.frontend.resampling import resample

T, X, Y, P = [0, 19_999, 20_000, 700_001], [20, 107, 64, 30], [107, 20, 65, 31], [0, 1, 1, 0]


def to_lists(array):
    events = array if isinstance(array, Events) else as_events(array)
    return (events.t_us - events.t_us[0]).tolist(), events.x.tolist(), events.y.tolist(), events.on.tolist()


@pytest.mark.parametrize(("p", "dtype"), [(P, "?"), (P, "u1"), ([-1, 1, 1, -1], "i1"), ([-1, 1, 1, -1], "f4")])
def test_polarity_encodings_equivalent(p, dtype):
    assert to_lists(make_event_array(T, X, Y, p, ("i8", "i2", "i2", dtype))) == (T, X, Y, P)


@pytest.mark.parametrize("p", [[0, 1, 2, 1], [-1, 0, 1, 1], [255, 1, 1, 255]])
def test_invalid_polarity_raises(p):
    with pytest.raises(TvtaError, match="polarity takes the values"):
        as_events(make_event_array(T, X, Y, p, ("i8", "i2", "i2", "i2")))


@pytest.mark.parametrize(
    ("start", "dtype"),
    [(0, "i4"), (2**32 - 9, "i8"), (2**32 - 9, "u4"), (2**31 - 9, "i4"), (1_798_000_000_123_456, "u8"), (5, ">i8")],
)
def test_clock_origin_and_wraparound(start, dtype):
    assert to_lists(make_event_array(np.add(T, start), X, Y, P, (dtype, "i1", "i1", "i1")))[0] == T


@given(st.integers(0, 2 * 10**15))
def test_float_seconds_exact(start_us):
    assert to_lists(make_event_array(np.add(T, start_us) / 1e6, X, Y, P, ("f8", "i2", "i2", "?")))[0] == T


def test_float32_seconds_exact_near_zero():
    assert to_lists(make_event_array(np.divide(T, 1e6), X, Y, P, ("f4", "f4", "f4", "f4"))) == (T, X, Y, P)


@pytest.mark.parametrize("start_s", [5000.5, 1.8e9])
def test_coarse_float32_time_raises(start_s):
    with pytest.raises(TvtaError, match="float32 is too coarse"):
        as_events(make_event_array(np.divide(T, 1e6) + start_s, X, Y, P, ("f4", "i2", "i2", "?")))


@pytest.mark.parametrize("time", ["t", "T", "ts", "Timestamp"])
@pytest.mark.parametrize("polarity", ["p", "on", "POL", "polarity"])
def test_field_order_case_and_aliases(time, polarity):
    assert to_lists(make_event_array(P, Y, X, T, ("i1", "u2", "u2", "u8"), (polarity, "Y", "x", time))) == (T, X, Y, P)


@pytest.mark.parametrize("names", [("t", "x", "y", "sign"), ("t", "x", "y", "ts")])
def test_missing_or_duplicate_field_raises(names):
    with pytest.raises(TvtaError, match=f"names t, x, y, {names[-1]} do not .*--columns"):
        as_events(make_event_array(T, X, Y, P, names=names))


@pytest.mark.parametrize("t", [T, np.array(T, float), np.divide(T, 1e6), [0, 5, 9, 70]])
@pytest.mark.parametrize("order", ["txyp", "xytp", "xypt", "tpxy", "ptxy", "xtpy"])
def test_unnamed_columns_inferred_from_values(t, order):
    columns = {"t": t, "x": X, "y": Y, "p": P}
    assert to_lists(np.column_stack([columns[name] for name in order])) == (T if max(t) != 70 else t, X, Y, P)


@pytest.mark.parametrize("columns", [(T, P, Y, [1, 1, 0, 0]), ([0, 5, 9, 70], sorted(X), Y, P), (T, X, Y, P, T)])
def test_ambiguous_unnamed_columns_require_option(columns):
    array = np.column_stack(columns)
    with pytest.raises(TvtaError, match="--columns"):
        as_events(array)
    assert to_lists(as_events(array, ReadOptions("t,x,y,p"))) == columns[:4]


def test_columns_option_overrides_names():
    assert to_lists(as_events(make_event_array(T, Y, X, P), ReadOptions("t,y,x,p"))) == (T, X, Y, P)
    assert to_lists(as_events(np.column_stack([X, P, Y, X, T]), ReadOptions("_, p, row, col, t"))) == (T, X, Y, P)
    with pytest.raises(TvtaError, match="lists 5 columns, but there are only 4"):
        as_events(make_event_array(T, X, Y, P), ReadOptions("_,t,x,y,p"))


@pytest.mark.parametrize(
    "options",
    [
        {"columns": "t,x,y"},
        {"columns": "t,x,x,y,p"},
        {"time_unit": "min"},
        {"stream": 1},
        {"rotate": 45},
        {"rotate": "90"},
        {"flip": "z"},
        {"invert_polarity": "no"},
    ],
)
def test_invalid_read_options_raise(options):
    with pytest.raises(TvtaError):
        ReadOptions(**options)


@pytest.mark.parametrize(
    ("name", "units_per_us"),
    [("t_us", 1), ("timeStampNs", 1000), ("Time (ms)", 1e-3), ("t [s]", 1e-6), ("time_in_seconds", 1e-6), ("t/µs", 1)],
)
def test_time_unit_from_column_name(name, units_per_us):
    assert to_lists({"row": Y, name: np.multiply(T, units_per_us), "x_px": X, "Polarity (0=off, 1=on)": P}) == (
        T,
        X,
        Y,
        P,
    )


@pytest.mark.parametrize("name", ["t [10 us]", "t_min", "exposure_time", "t_ms [s]"])
def test_partly_recognized_name_raises(name):
    with pytest.raises(TvtaError, match="--columns"):
        as_events({name: T, "x": X, "y": Y, "p": P})


@given(st.integers(0, 2 * 10**15), st.sampled_from([("ns", 1000), ("us", 1)]))
def test_integer_times_exact_in_explicit_unit(start_us, unit):
    t_us = np.add(T, start_us)
    events = as_events(make_event_array(t_us * unit[1], X, Y, P), ReadOptions(time_unit=unit[0]))
    assert events.t_us.tolist() == t_us.tolist()


def test_timestamp_overflow_raises():
    with pytest.raises(TvtaError, match="--time-unit"):
        as_events(make_event_array(np.add(T, 2 * 10**15), X, Y, P), ReadOptions(time_unit="s"))


def test_data_frame_read_by_names():
    class Frame:
        columns = ("t", "y", "x", "p")

        def __getitem__(self, name):
            return {"t": T, "x": X, "y": Y, "p": P}[name]

    assert to_lists(Frame()) == (T, X, Y, P)


CLIP, TABLE = make_event_array(T, X, Y, P), np.column_stack([T, X, Y, P])


@pytest.mark.parametrize(
    "clips", [[CLIP, CLIP], (CLIP, CLIP[:3]), np.stack([CLIP, CLIP]), [TABLE, TABLE[:3]], np.stack([TABLE, TABLE])]
)
def test_multiple_clips_raise(clips):
    with pytest.raises(TvtaError, match="predict_many"):
        as_events(clips)


@pytest.mark.parametrize("clip", [list(CLIP), list(TABLE), TABLE.tolist(), CLIP[None], CLIP[:, None]])
def test_event_list_read_as_one_clip(clip):
    assert to_lists(clip) == (T, X, Y, P)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (make_event_array([], [], [], []), "no events"),
        (np.zeros((4, 50)), "not a list of events"),
        (make_event_array(T, -3, Y, P), "x runs from -3"),
        (make_event_array(T, X, 0.5, P, ("i8", "f4", "f4", "i1")), "y runs from 0.5"),
        (make_event_array([0, np.nan], 1, 1, 1, ("f8", "i2", "i2", "i1")), "NaN"),
        (make_event_array(T, X, Y, P, ("U8", "i2", "i2", "i1")), "one number per event"),
    ],
)
def test_malformed_array_raises(array, message):
    with pytest.raises(TvtaError, match=message):
        as_events(array)


def test_truncated_npy_raises(tmp_path):
    path = tmp_path / "clip.npy"
    np.save(path, make_event_array(T, X, Y, P))
    content = path.read_bytes()
    assert to_lists(read_npy(path)) == (T, X, Y, P)
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(TvtaError, match="truncated"):
            read_npy(path)


def test_roi_resampled_to_sensor():
    events = as_events(make_event_array(T, [99, 100, 355, 356], [50, 50, 113, 60], P))
    t_us, x, y, on = to_lists(resample(events, Roi(100, 50, 256, 64), 128, 1))
    assert (t_us, x, on) == ([0, 1], [0, 127], [1, 1])
    assert [row // 2 for row in y] == [0, 63]  # each of the region's rows covers two of the sensor's


@pytest.mark.parametrize("roi", ["-2, 3,40,50", (-2, 3, 40, 50), np.array([-2, 3, 40, 50]), Roi(-2, 3, 40, 50)])
def test_roi_forms_equivalent(roi):
    assert parse_roi(roi) == Roi(-2, 3, 40, 50)


@pytest.mark.parametrize(
    "roi", ["mouth", "1,2,3", 5, (0, 0, 0, 9), Roi(0, 0, 9, 5000), (-9, 0, 9, 9), (0, 0, np.inf, 9)]
)
def test_invalid_roi_raises(roi):
    with pytest.raises(TvtaError):
        parse_roi(roi)
