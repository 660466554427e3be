import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_event_array
from tvta.events import ReadOptions, as_events
from tvta.voxels import VoxelConfig, voxelize

DEFAULT = VoxelConfig()  # the crop starts at pixel 20


def list_nonzero_voxels(array, config=DEFAULT):
    """{(frame, channel, row, column): count}"""
    voxels = voxelize(as_events(array), config)
    return {tuple(index): voxels[tuple(index)] for index in np.argwhere(voxels).tolist()}


def test_x_is_column_and_y_is_row():
    assert list_nonzero_voxels(make_event_array(7, 5, 2, 1), VoxelConfig(sensor_px=16, crop_px=16)) == {(0, 1, 2, 5): 1}


@pytest.mark.parametrize("off", [0, -1])
def test_off_events_fill_only_off_channel(off):
    assert list_nonzero_voxels(make_event_array([0, 1], 20, 20, off)) == {(0, 0, 0, 0): 2}


@pytest.mark.parametrize("dtype", ["i1", "u1", "u2"])
def test_narrow_coordinates_do_not_wrap(dtype):
    array = make_event_array(0, [3, 111, 127], [64, 111, 127], 1, ("i4", dtype, dtype, "i1"))
    assert list_nonzero_voxels(array, VoxelConfig(crop_px=96)) == {(0, 1, 95, 95): 1}


def test_unsorted_equal_and_boundary_times_are_counted_once():
    t = np.array([40_000, 40_000, 0, 19_999, 20_000]) + 123
    assert list_nonzero_voxels(make_event_array(t, 20, 20, 1)) == {(0, 1, 0, 0): 2, (1, 1, 0, 0): 1, (2, 1, 0, 0): 2}


def test_empty_bins_stay_empty_and_late_events_are_dropped():
    assert [key[0] for key in list_nonzero_voxels(make_event_array([0, 80_000, 1_199_999, 1_200_000], 20, 20, 1))] == [
        0,
        4,
        59,
    ]


@pytest.mark.parametrize("events", [127, 128, 256, 65_536, 100_000])
def test_hot_pixel_saturates(events):
    assert list_nonzero_voxels(make_event_array(np.zeros(events), 20, 20, 1)) == {(0, 1, 0, 0): 127}


@given(
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 15), st.integers(0, 15), st.booleans()), min_size=1),
    st.sampled_from([1, 2, 3]),
    st.tuples(st.integers(-3, 3), st.integers(-3, 3)),
)
def test_voxels_match_per_event_count(rows, cell_px, shift):
    config = VoxelConfig(frames=4, bin_us=200, sensor_px=16, crop_px=12, cell_px=cell_px)
    expected, first = np.zeros(config.shape), min(row[0] for row in rows)
    for t, x, y, on in rows:
        column, row = x - 2 - shift[0], y - 2 - shift[1]
        if t - first < 800 and 0 <= column < 12 and 0 <= row < 12:
            expected[(t - first) // 200, int(on), row // cell_px, column // cell_px] += 1
    events = as_events(make_event_array(*zip(*rows, strict=True)), ReadOptions(time_unit="us"))
    np.testing.assert_array_equal(voxelize(events, config, shift), expected)
