import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from calibration.ranges import measure_ranges
from edge.bundle import Bundle
from tests.support import make_event_array
from tvta.data.dataset import Clip, list_clips, sample_clips
from tvta.errors import TvtaError
from tvta.voxels import MAX_COUNT


@pytest.fixture
def measure(fp32_bundle):
    bundle = Bundle.open(fp32_bundle)
    return lambda clips, method="least-error": measure_ranges(bundle.graphs, bundle.manifest, clips, method)


@pytest.fixture
def clips(data):
    return sample_clips(list_clips(data, "train"), 64, seed=0)[0]


def test_ranges_are_independent_of_clip_order(measure, clips):
    assert measure(clips) == measure(clips[::-1])


def test_outlier_clips_barely_change_ranges(measure, clips):
    """The outliers scale the voxel counts: the front end normalizes the event count, which undoes repeated events."""

    def make_outlier_voxels(config):
        return (30 * clips[0].compute_voxels(config).astype(int)).clip(max=MAX_COUNT).astype(np.uint8)

    with_outliers = clips + [SimpleNamespace(compute_voxels=make_outlier_voxels)] * 2
    for expected, actual in zip(measure(clips), measure(with_outliers), strict=True):
        assert actual == pytest.approx(expected, rel=0.15)
    (peaks, _), (outlier_peaks, _) = measure(clips, "min-max"), measure(with_outliers, "min-max")
    assert all(outlier_peaks[name] > 2 * peak for name, peak in peaks.items())


def test_memory_is_independent_of_clip_count(measure, clips):
    peaks = []
    for repeats in (1, 32):
        tracemalloc.start()
        measure(clips[:16] * repeats)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_empty_clip_raises(measure, tmp_path):
    np.save(tmp_path / "0.npy", make_event_array([], [], [], []))
    with pytest.raises(TvtaError, match=r"0\.npy: no events"):
        measure([Clip(tmp_path / "0.npy", "yes")])
