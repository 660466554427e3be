import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_event_array
from tvta.data.synthetic.lips import WORDS, Speaker
from tvta.errors import TvtaError
from tvta.events import EventReader, Events, ReadOptions, as_events
from tvta.io import read_events, read_recording

UNIX_US = 1_798_000_000_000_000


def make_noise(rng, count, span_us, start_us=0):
    return make_event_array(start_us + np.sort(rng.integers(0, span_us, count)), *rng.integers(0, 128, (2, count)), 1)


def merge_sorted(*parts):
    events = np.concatenate([make_event_array(*(part[name] for name in "txyp")) for part in parts])
    return events[np.argsort(events["t"], kind="stable")]


def replace_times(events, t):
    return make_event_array(t, events["x"], events["y"], events["p"], (t.dtype, "i2", "i2", "i1"))


@pytest.fixture(scope="module")
def word():
    rng = np.random.default_rng(0)
    return merge_sorted(Speaker.sample_parameters(rng).synthesize_clip(next(iter(WORDS)), rng))


@pytest.fixture(scope="module")
def stream(word):
    """A minute, with a word every two seconds."""
    words = (replace_times(word, word["t"] + start_us) for start_us in range(1_000_000, 59_000_000, 2_000_000))
    return merge_sorted(*words, make_noise(np.random.default_rng(0), 100_000, 60_000_000))


TIME_ENCODINGS = {
    "integer ms": ("ms", lambda t_us: t_us // 1000),
    "integer ms as floats": ("ms", lambda t_us: (t_us // 1000).astype(float)),
    "fractional ms": ("ms", lambda t_us: t_us / 1000),
    "ns": ("ns", lambda t_us: t_us * 1000 + t_us % 499),
    "fractional us": ("us", lambda t_us: t_us + 0.25),
}


@pytest.mark.parametrize("encoding", TIME_ENCODINGS)
@pytest.mark.parametrize("start_us", [0, UNIX_US])
@pytest.mark.parametrize("recording", ["word", "stream"])
def test_other_unit_raises_before_first_chunk(encoding, start_us, recording, request, tmp_path):
    events, (unit, encode) = request.getfixturevalue(recording), TIME_ENCODINGS[encoding]
    t_us = events["t"] + start_us
    np.save(path := tmp_path / "events.npy", replace_times(events, encode(t_us)))
    with pytest.raises(TvtaError, match="--time-unit"):
        next(read_recording(path))
    with pytest.raises(TvtaError, match="--time-unit"):
        as_events(np.load(path))
    expected = t_us // 1000 * 1000 if encoding.startswith("integer") else t_us
    np.testing.assert_array_equal(read_events(path, time_unit=unit)["t"], expected)


@pytest.mark.parametrize("encoding", TIME_ENCODINGS)
def test_other_unit_in_live_stream_raises(encoding, stream):
    reader = EventReader()
    with pytest.raises(TvtaError, match="--time-unit"):
        for packet in np.array_split(replace_times(stream, TIME_ENCODINGS[encoding][1](stream["t"])), 300):
            reader.read(packet)


@given(st.integers(0, 2000), st.integers(1, 2000), st.integers(1, 200), st.sampled_from([0, 2**40, UNIX_US]))
def test_short_or_sparse_microseconds_accepted(word, first, count, stride, start_us):
    excerpt = word[first % len(word) :: stride][:count]
    for t_us in (excerpt["t"] + start_us, excerpt["t"] // 1000 * 1000):
        np.testing.assert_array_equal(as_events(replace_times(excerpt, t_us)).t_us, t_us)
        np.testing.assert_array_equal(as_events(replace_times(excerpt, t_us / 1e6 + 0.5)).t_us, t_us + 500_000)


def generate_unusual_recordings(word):
    rng = np.random.default_rng(0)
    burst = make_noise(rng, 400_000, 40_000, start_us=int(word["t"].max()))
    yield "a quiet scene", make_noise(rng, 30_000, 180_000_000)
    yield "dense noise", burst
    yield "a word, then dense noise", merge_sorted(word, burst)
    yield "one outlier timestamp", merge_sorted(word, make_event_array(10**12, 5, 5, 1))
    yield "one hot pixel", make_event_array(np.arange(5000) // 2, 64, 64, 1)
    yield "each event many times", np.repeat(word, 300)
    yield "no order", rng.permutation(word)


def test_unusual_microseconds_accepted(word):
    for name, events in generate_unusual_recordings(word):
        assert len(as_events(events)) == len(events), name
        reader = EventReader()
        assert sum(len(reader.read(packet)) for packet in np.array_split(events, 100)) == len(events), name


def read_packets(packets):
    reader = EventReader()
    return Events.concatenate([reader.read(packet) for packet in packets])


@pytest.mark.parametrize(
    ("packets", "expected_us"),
    [
        ([[5.0], [5.001]], [5_000_000, 5_001_000]),
        ([[5.0, 5.0], [6.0], [6.5], [7.0], [8]], [5_000_000, 5_000_000, 6_000_000, 6_500_000, 7_000_000, 8_000_000]),
        ([[0.0], [500.0], [900.0, 1400.0], [2000.0]], [0, 500, 900, 1400, 2000]),
    ],
)
def test_float_packets_use_one_unit(packets, expected_us):
    events = read_packets({"t": t, "x": [3] * len(t), "y": [4] * len(t), "p": [1] * len(t)} for t in packets)
    assert events.t_us.tolist() == expected_us
    assert events.x.tolist() == [3] * len(expected_us)


@given(st.integers(1, 50), st.sampled_from([1, 1e6]))
def test_float_unit_independent_of_packet_size(word, packet_size, units_per_second):
    t_us = word["t"][:200] - word["t"][0] + 5_000_000
    events = replace_times(word[:200], t_us / (1e6 / units_per_second))
    actual = read_packets(events[start : start + packet_size] for start in range(0, 200, packet_size))
    np.testing.assert_array_equal(actual.t_us, t_us)


def test_fractions_after_microseconds_raise():
    reader = EventReader()
    reader.read(make_event_array([5, 6], 3, 4, 1))
    with pytest.raises(TvtaError, match="--time-unit"):
        reader.read(make_event_array(6.5, 3, 4, 1, ("f8", "i2", "i2", "i1")))


@pytest.mark.parametrize("timestamp", [0, 0.0, 77, UNIX_US])
@pytest.mark.parametrize("time_unit", [None, "us"])
def test_stopped_clock_raises(timestamp, time_unit, word, tmp_path):
    events = replace_times(word, np.full(len(word), timestamp))
    np.save(tmp_path / "events.npy", events)
    with pytest.raises(TvtaError, match=r"every timestamp is .* clock"):
        read_events(tmp_path / "events.npy", time_unit=time_unit)
    with pytest.raises(TvtaError, match="clock"):
        as_events(events, ReadOptions(time_unit=time_unit))
    with pytest.raises(TvtaError, match="clock"):
        read_packets(100 * [events])


def test_stopped_clock_in_unnamed_columns_raises(word):
    with pytest.raises(TvtaError, match="clock"):
        as_events(np.column_stack([0 * word["t"], word["x"], word["y"], word["p"]]))


def test_full_frame_at_time_zero_accepted(word):
    y, x = np.divmod(np.arange(320 * 240), 320)
    packets = [*np.array_split(make_event_array(0, x, y, 1), 10), word]
    reader = EventReader(ReadOptions(time_unit="us"))
    assert sum(map(len, reader.read_all(packets))) == 320 * 240 + len(word)
