import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_event_array
from tests.tvta.test_recordings import ROWS, WRITERS
from tvta.events import EventReader, Events, ReadOptions, as_events
from tvta.io import read_events

ROTATIONS, FLIPS = [0, 90, 180, 270], [None, "x", "y"]


def make_events(width, height, seed=0):
    rng = np.random.default_rng(seed)
    return make_event_array(np.arange(200) * 900, rng.integers(0, width, 200), rng.integers(0, height, 200), 1)


def draw_image(events, shape):
    image = np.zeros(shape, int)
    np.add.at(image, (events.y, events.x), events.t_us)
    return image


@pytest.mark.parametrize("rotate", ROTATIONS)
@pytest.mark.parametrize("flip", FLIPS)
@pytest.mark.parametrize(
    ("extent", "shape"), [((90, 70), (128, 128)), ((340, 250), (260, 346)), ((470, 600), (640, 480))]
)
def test_orientation_matches_image_transform(rotate, flip, extent, shape):
    array = make_events(*extent)
    expected = np.rot90(draw_image(as_events(array), shape), -rotate // 90)
    expected = np.flip(expected, {None: (), "x": 1, "y": 0}[flip])
    actual = as_events(array, ReadOptions(rotate=rotate, flip=flip))
    np.testing.assert_array_equal(draw_image(actual, expected.shape), expected)


def test_swapped_axes_and_polarity_restored():
    swapped = make_event_array(*zip(*[(t, y, x, not p) for t, x, y, p in ROWS], strict=True))
    assert as_events(swapped, ReadOptions(rotate=90, flip="x", invert_polarity=True)).to_array().tolist() == ROWS


@given(
    st.sampled_from(ROTATIONS), st.sampled_from(FLIPS), st.integers(1, 99), st.integers(100, 1300), st.integers(0, 99)
)
def test_orientation_independent_of_packet_size(rotate, flip, packet_size, side, seed):
    array, options = make_events(side, 1400 - side, seed), ReadOptions(rotate=rotate, flip=flip)
    reader = EventReader(options)
    packets = [reader.read(array[start : start + packet_size]) for start in range(0, len(array), packet_size)]
    actual = Events.concatenate(packets)
    np.testing.assert_array_equal(actual.to_array(), EventReader(options).read(array).to_array())
    assert min(actual.x.min(), actual.y.min()) >= 0


def test_declared_sensor_used_for_live_packets():
    events = EventReader(ReadOptions(rotate=180), sensor=(200, 100)).read(make_event_array(0, 1, 2, 1))
    assert events.to_array().tolist() == [(0, 198, 97, True)]


@pytest.mark.parametrize("name", WRITERS)
def test_file_orientation_uses_declared_size(name, tmp_path):
    WRITERS[name](tmp_path / name, make_event_array(*zip(*ROWS, strict=True)))
    is_declared = name.lower().endswith((".aedat4", ".es", ".dat", ".raw"))
    width, height = (640, 480) if is_declared else (128, 128)
    expected = [(t, width - 1 - x, height - 1 - y, not p) for t, x, y, p in ROWS]
    assert read_events(tmp_path / name, rotate=180, invert_polarity=True).tolist() == expected


def test_undeclared_size_inferred_from_all_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("tvta.io.arrays.CHUNK_EVENTS", 1)
    np.save(tmp_path / "a.npy", make_event_array([0, 50_000], [1, 340], [2, 250], 1))
    assert read_events(tmp_path / "a.npy", flip="x")["x"].tolist() == [344, 5]
