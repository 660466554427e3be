import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edge.gpu.arrays import copy_to_host
from edge.gpu.cuda import CudaGraph, MirroredArray
from edge.gpu.voxelizer import GpuVoxelizer
from tests.gpu.support import GpuArray
from tests.support import make_event_array
from tvta.events import NO_EVENTS, ReadOptions, Roi, as_events
from tvta.frontend.localization import localize_word
from tvta.voxels import VoxelConfig, voxelize, voxelize_word

CONFIG = VoxelConfig(frames=30, bin_us=40_000, cell_px=2)


@pytest.fixture
def voxelize_on_gpu(stream):
    voxels = MirroredArray(CONFIG.shape, np.float32)
    voxelizer = GpuVoxelizer(CONFIG, voxels.address, stream.handle)
    graph = CudaGraph(stream, voxelizer.enqueue)

    def voxelize_on_device(word):
        voxelizer.submit(word)
        graph.launch()
        voxels.copy_to_host(stream.handle)
        stream.synchronize()
        return voxels.host.copy()

    return voxelize_on_device


def generate_columns(count=3000, side=128, start=0, seed=0):
    rng = np.random.default_rng(seed)
    return start + rng.integers(0, 1_400_000, count), *rng.integers(0, side, (2, count)), rng.integers(0, 2, count)


@pytest.mark.parametrize(
    "array",
    [
        make_event_array(*generate_columns()),
        make_event_array(*generate_columns(start=1_798_000_000_000_000), ("u8", "u2", "u2", "?")),
        make_event_array(*generate_columns(start=2**32 - 700_000)),
        make_event_array(*generate_columns(start=-(2**20)), ("i4", "u1", "i8", "u4")),
        make_event_array([0, 39_999, 40_000, 1_199_999, 1_200_000, 2**32], [20, 107, 64, 64, 64, 64], 20, 0),
        make_event_array(5, 64, 30, 1),
        make_event_array(np.arange(100_000) % 7, 64, 64, 1),
        make_event_array(*generate_columns(400_000)),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_kernel_matches_reference_counts(voxelize_on_gpu, array):
    word = as_events(array, ReadOptions(time_unit="us"))
    np.testing.assert_array_equal(voxelize_on_gpu(word), voxelize(word, CONFIG))
    assert not voxelize_on_gpu(NO_EVENTS).any()


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-3]])
@pytest.mark.parametrize(
    "array", [np.column_stack(generate_columns()), make_event_array(*generate_columns())], ids=["table", "records"]
)
def test_strided_device_array_copies_to_host(stream, array, view):
    events = GpuArray(stream, array, lambda whole: whole[view])
    np.testing.assert_array_equal(copy_to_host(events), array[view])


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.builds(Roi, *[st.integers(0, 150)] * 2, *[st.integers(30, 400)] * 2), st.integers(0, 99))
def test_kernel_matches_reference_for_random_roi(voxelize_on_gpu, roi, seed):
    events = as_events(make_event_array(*generate_columns(side=346, seed=seed)))
    word = localize_word(events, CONFIG, roi).apply(events, CONFIG)
    np.testing.assert_array_equal(voxelize_on_gpu(word), voxelize_word(events, CONFIG, roi))
