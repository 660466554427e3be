"""Prophesee RAW decoding, against encoders written from the formats' specifications."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvta.errors import TvtaError
from tvta.events import Events
from tvta.io import read_events
from tvta.io.raw import RawDecoder

# A group is (t_us, x, y, polarity, mask): one event at x + i for each set bit i of the 32-bit mask.


def encode_evt3(groups):
    """Writes only the words that change the decoder's state, as a sensor does."""
    words, previous = [], {}
    for t_us, x, y, polarity, mask in groups:
        for word_type, value in ((0x8000, t_us >> 12), (0x6000, t_us), (0x0000, y)):
            if previous.get(word_type) != value:
                words.append(word_type | value & 0xFFF)
            previous[word_type] = value
        if mask == 1:
            words.append(0x2000 | polarity << 11 | x)
        else:
            words += [
                0x3000 | polarity << 11 | x,
                0x4000 | mask & 0xFFF,
                0x4000 | mask >> 12 & 0xFFF,
                0x5000 | mask >> 24,
            ]
        words += [0xA001, 0xE014, 0xF123, 0xF456, 0x7001]  # a trigger and a monitoring event
    return np.array(words, "<u2").tobytes()


def pack_evt2_words(t_us, x, y, polarity):
    """TIME_HIGH, a trigger and an event."""
    return [8 << 28 | t_us >> 6 & 0xFFF_FFFF, 0xA000_0001, polarity << 28 | (t_us & 63) << 22 | x << 11 | y]


def encode_evt2(groups):
    return np.array([pack_evt2_words(*row) for row in expand_groups(groups)], "<u4").tobytes()


def encode_evt21(groups, order=1):
    return np.array([(mask, word)[::order] for *row, mask in groups for word in pack_evt2_words(*row)], "<u4").tobytes()


def expand_groups(groups):
    return [
        (t_us, x + bit, y, polarity) for t_us, x, y, polarity, mask in groups for bit in range(32) if mask >> bit & 1
    ]


# Each has a header, an encoder and the clock's period in microseconds.
FORMATS = {
    "evt3": (b"% evt 3.0\n% geometry 1280x720\n% end\n", encode_evt3, 2**24),
    "evt3_without_end": (b"% Date 2020-09-25\n% evt 3.0\n% system_ID 48\n", encode_evt3, 2**24),
    "evt2": (b"% format EVT2;height=720;width=1280\r\n% end\r\n", encode_evt2, 2**34),
    "evt21": (b"% format EVT21;height=720;width=1280\n% end\n", encode_evt21, 2**34),
    "evt21_legacy": (b"% format EVT21;endianness=legacy\n% end\n", lambda groups: encode_evt21(groups, -1), 2**34),
    "evt21_old_system": (b"% evt 2.1\n% system_ID 49\n", lambda groups: encode_evt21(groups, -1), 2**34),
}
GAPS_US = st.one_of(st.integers(0, 5000), st.integers(0, 8_000_000))
MASKS = st.one_of(st.just(1), st.integers(1, 2**32 - 1))
GROUPS = st.tuples(GAPS_US, st.integers(0, 1248), st.integers(0, 719), st.integers(0, 1), MASKS)


def decode_rows(data, chunk_bytes=1 << 20):
    decoder = RawDecoder()
    chunks = [decoder.decode_bytes(data[start : start + chunk_bytes]) for start in range(0, len(data), chunk_bytes)]
    return Events.concatenate(chunks).to_array().tolist()


def make_groups(times_us):
    return [(t_us, index, 7, index % 2, 1) for index, t_us in enumerate(times_us)]


@pytest.mark.parametrize("name", FORMATS)
@given(st.lists(GROUPS, min_size=1, max_size=12), st.integers(1, 10_000_000), st.integers(1, 99))
def test_random_stream_with_gaps_round_trips(name, groups, until_wrap_us, chunk_bytes):
    header, encode, period_us = FORMATS[name]
    times_us = period_us - until_wrap_us + np.cumsum([0] + [gap_us for gap_us, *_ in groups[1:]])
    groups = [(t_us, *group[1:]) for t_us, group in zip(times_us.tolist(), groups, strict=True)]
    assert decode_rows(header + encode(groups), chunk_bytes) == expand_groups(groups)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("offsets_us", [[-900_000, -905_000, -800_000], [-100, 100, -100, 5000], [-5001, 5001]])
def test_time_high_decrement_and_gap_near_wraparound(name, offsets_us):
    header, encode, period_us = FORMATS[name]
    groups = make_groups([period_us + offset_us for offset_us in offsets_us])
    assert decode_rows(header + encode(groups)) == expand_groups(groups)


@pytest.mark.parametrize(
    ("name", "times_us"), [("evt2", [3 * 2**32, 50]), ("evt3", [8_000_000, 50]), ("evt3", [0, 2**24 - 1])]
)
def test_clock_reset_and_long_gap_not_unwrapped(name, times_us):
    header, encode, _ = FORMATS[name]
    assert [row[0] for row in decode_rows(header + encode(make_groups(times_us)))] == times_us


@pytest.mark.parametrize(("name", "word_bytes"), [("evt3", 2), ("evt2", 4), ("evt21", 8)])
def test_events_before_first_time_high_dropped(name, word_bytes, tmp_path):
    header, encode, _ = FORMATS[name]
    groups = make_groups([7_000_000, 7_000_500])
    (tmp_path / "a.raw").write_bytes(header + encode([(6_999_000, 5, 5, 1, 1)])[word_bytes:] + encode(groups))
    assert read_events(tmp_path / "a.raw").tolist() == expand_groups(groups)


def test_evt3_events_before_row_or_vector_base_dropped():
    words = [0x0009, 0x3010, 0x8001, 0x2005, 0x0007, 0x4FFF, 0x2806, 0x3820, 0x5081, 0x4001, 0x1007, 0x2001]
    data = FORMATS["evt3"][0] + np.array(words, "<u2").tobytes()
    assert decode_rows(data) == [(4096, x, 7, True) for x in (6, 32, 39, 40)]


def test_time_high_resembling_header_decoded():
    groups = [(0x41_2025 << 6, 0, 10, 0, 1)]  # encoded as "% A\x80\n", like a header line
    data = b"% evt 2.0\n" + np.delete(np.frombuffer(encode_evt2(groups), "<u4"), 1).tobytes()  # without the trigger
    assert decode_rows(data) == decode_rows(data, chunk_bytes=1) == expand_groups(groups)


def test_events_outside_sensor_dropped_with_warning(tmp_path, capsys):
    groups = [(0, 1279, 719, 1, 0b11), (9, 5, 720, 1, 1)]
    (tmp_path / "a.raw").write_bytes(FORMATS["evt3"][0] + encode_evt3(groups))
    assert read_events(tmp_path / "a.raw").tolist() == [(0, 1279, 719, True)]
    assert "dropped 2 events" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["evt3", "evt2", "evt21"])
def test_random_bytes_independent_of_chunk_size(name):
    data = FORMATS[name][0] + np.random.default_rng(0).bytes(20_000)
    rows = decode_rows(data)
    assert len(rows) > 100
    assert decode_rows(data, chunk_bytes=37) == rows


def test_unsupported_encoding_names_converter():
    with pytest.raises(TvtaError, match=r"EVT4 .*metavision_file_to_dat"):
        decode_rows(b"% format EVT4;height=8;width=8\n% end\n")
