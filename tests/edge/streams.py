"""Synthetic streams of blobs with known positions and times. Times are in milliseconds."""

import numpy as np

from benchmarks import clips
from benchmarks.clips import merge_events
from edge.stream.segmenter import Segmenter
from tests.support import make_event_array
from tvta.voxels import VoxelConfig

SMALL, DAVIS, VGA = (128, 128), (346, 260), (640, 480)
WORDS = [(1500 + 1300 * index, 2000 + 1300 * index) for index in range(8)]
CONFIG = VoxelConfig(frames=30, bin_us=40_000, cell_px=2)
END = WORDS[-1][1] + 800


def make_blob(ms, count, center, size):
    """Events distributed uniformly over an ellipse."""
    rng = np.random.default_rng([*ms, count])
    point = np.sqrt(rng.random(count)) * np.exp(2j * np.pi * rng.random(count))
    x, y = center[0] + point.real * size[0] / 2, center[1] + point.imag * size[1] / 2
    return make_event_array(np.sort(rng.integers(1000 * ms[0], 1000 * ms[1], count)), x, y, rng.random(count) < 0.5)


def make_lips(ms, center=(64, 64), width=64, per_ms=13):
    count, (x, y) = round(per_ms * (ms[1] - ms[0])), center
    chin = make_blob(ms, count // 7, (x, y + 0.38 * width), (0.45 * width, 0.2 * width))
    return merge_events(make_blob(ms, count - len(chin), center, (1.05 * width, 0.3 * width)), chin)


def make_noise(ms, pixel_hz, size=SMALL):
    return clips.generate_noise(1000 * ms[0], 1000 * ms[1], pixel_hz, np.random.default_rng(ms), size)


def make_speech(*others, pixel_hz=0.05):
    """The `WORDS` on the model's sensor."""
    return merge_events(*map(make_lips, WORDS), make_noise((0, END), pixel_hz), *others)


def select_between(events, start_ms, end_ms):
    return events[(events["t"] >= 1000 * start_ms) & (events["t"] < 1000 * end_ms)]


def collect_results(listener, *packets):
    return [word for packet in packets for word in listener.feed(packet)] + listener.flush()


def assert_spans(results, expected=WORDS, within_ms=100):
    """`within_ms` allows for the 50 ms of smoothing, here and in the front end."""
    spans = [(result.start_us / 1000, result.end_us / 1000) for result in results]
    assert len(spans) == len(expected), spans
    np.testing.assert_allclose(spans, expected, atol=within_ms)


def make_head_outline(ms, count=40_000):
    """The two sides of a moving head whose mouth is at (170, 190)."""
    return merge_events(*(make_blob(ms, count, (170 + side * 85, 150), (12, 160)) for side in (-1, 1)))


def make_face_stream(nod_index=1):
    """The first three `WORDS` on a whole face, with head motion during one of them."""
    words = [make_lips(ms, (170, 190), 40, 6) for ms in WORDS[:3]]
    return merge_events(make_noise((0, 5000), 0.1, DAVIS), *words, make_head_outline(WORDS[nod_index]))


class SegmentCollector:
    """Runs a segmenter, and accepts every segment that the front end does not reject."""

    def __init__(self, *packets, roi=None, flush=True, **options):
        self.segments, self.words = [], []
        self.segmenter = Segmenter(CONFIG, roi, self._handle_segment, **options)
        self.warnings = self.segmenter.warn.counts
        for packet in packets:
            self.segmenter.feed_packet(packet)
        if flush:
            self.segmenter.flush()

    def _handle_segment(self, segment):
        if not segment.localization.reason:
            self.segments.append(segment)
            self.words.append(segment.localization)
        return not segment.localization.reason

    def list_events(self):
        return [np.sort(segment.utterance.events.to_array()).tolist() for segment in self.segments]
