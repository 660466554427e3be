"""Synthetic streams for benchmarks and tests."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tvta.data.dataset import Clip
from tvta.data.synthetic.lips import SIDE_PX

STREAM_EVENT = np.dtype([("t", "i8"), ("x", "i2"), ("y", "i2"), ("p", "i1")])
PAUSE_US = (400_000, 1_500_000)
HOT_PIXEL_HZ = (100, 2000)


def generate_noise(
    start_us: int, end_us: int, pixel_hz: float, rng: Generator, size: tuple[int, int] = (SIDE_PX, SIDE_PX)
) -> NDArray:
    """Poisson noise of `pixel_hz` on a sensor whose (width, height) is `size`."""
    events = np.empty(rng.poisson(pixel_hz * size[0] * size[1] * (end_us - start_us) / 1e6), STREAM_EVENT)
    events["t"] = np.sort(rng.integers(start_us, end_us, len(events)))
    events["x"], events["y"] = (rng.integers(0, side, len(events), np.int16) for side in size)
    events["p"] = rng.integers(0, 2, len(events), np.int8)
    return events


def apply_flicker(events: NDArray, mains_hz: float) -> NDArray:
    """Move each event into the first fifth of its period of `mains_hz`, as a flickering light would."""
    period_us, pulsed = 1e6 / mains_hz, events.copy()
    pulsed["t"] -= (0.8 * (events["t"] % period_us)).astype(np.int64)
    return pulsed


def merge_events(*parts: NDArray) -> NDArray:
    events = np.concatenate([part.astype(STREAM_EVENT, copy=False) for part in parts])
    return events.take(np.argsort(events["t"], kind="stable"))


def split_into_packets(events: NDArray, packet_us: int) -> list[NDArray]:
    """Split sorted `events` at each multiple of `packet_us`."""
    return np.split(events, np.flatnonzero(np.diff(events["t"] // packet_us)) + 1)


def build_spoken_stream(
    clips: Sequence[Clip], noise_hz: float, hot_pixels: int
) -> tuple[NDArray, list[tuple[int, int]]]:
    """`clips` separated by pauses, with noise and hot pixels throughout, and each clip's (start_us, end_us)."""
    rng, parts, spans, now_us = np.random.default_rng(0), [], [], 0
    for clip in clips:
        events = np.load(clip.path).astype(STREAM_EVENT)
        events["t"] += now_us + rng.integers(*PAUSE_US) - events["t"][0]
        now_us = int(events["t"][-1]) + 1
        parts.append(events)
        spans.append((int(events["t"][0]), now_us))
    end_us = now_us + PAUSE_US[1]
    parts.append(generate_noise(0, end_us, noise_hz, rng))
    for _ in range(hot_pixels):
        parts.append(generate_noise(0, end_us, rng.uniform(*HOT_PIXEL_HZ), rng, size=(1, 1)))
        parts[-1]["x"], parts[-1]["y"] = rng.integers(0, SIDE_PX, 2)
    return merge_events(*parts), spans
