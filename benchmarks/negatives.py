"""Negative samples for testing rejection, made by moving or shading a still video frame.

They share no code with the negative samples of training, which are made from events.
"""

from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from benchmarks.video import read_frames, simulate_camera, warp_frame
from tvta.events import Events

KINDS = ("nod", "turn", "tilt", "lean", "light", "hand", "noise")
STILL_STRIDE = 23  # frames, so that the stills cover every pose of the mouth
MOUTH_PX = {"crop": 64, "face": 40}


def generate_mouth_negatives(video: Path, count: int, seed: int) -> Iterator[Events]:
    """From the 128 x 128 video of the mouth. The samples cycle through `KINDS`."""
    return _generate_negatives(video, count, seed, MOUTH_PX["crop"])


def generate_face_negatives(video: Path, count: int, seed: int) -> Iterator[Events]:
    """From the video of whole faces."""
    return _generate_negatives(video, count, seed, MOUTH_PX["face"])


def _generate_negatives(video: Path, count: int, seed: int, mouth_px: int) -> Iterator[Events]:
    rng = np.random.default_rng(seed)
    stills = cycle(islice(read_frames(video), seed % STILL_STRIDE, 200 * STILL_STRIDE, STILL_STRIDE))
    for negative_type, still in islice(zip(cycle(KINDS), stills), count):
        yield simulate_camera(_render_video(negative_type, still, mouth_px, rng), rng)


def _render_video(negative_type: str, still: NDArray, mouth_px: int, rng: Generator) -> NDArray:
    """[frames, height, width], lasting 0.3 to 1 s."""
    (height, width), progress = still.shape, np.linspace(0, 1, rng.integers(8, 27))
    phases = np.sin(np.pi * rng.choice([0.5, 1, 2, 3]) * progress) * rng.choice([-1, 1])
    center, amplitude = complex(width / 2, 0.6 * height), 0.25 / 12 ** rng.random() * mouth_px

    def render_motion(pivot: complex, shift: Callable[[float], complex], turn: Callable[[float], complex]) -> NDArray:
        return np.stack(
            [warp_frame(still, (width, height), pivot, pivot + shift(phase), turn(phase)) for phase in phases]
        )

    if negative_type in ("nod", "turn"):
        direction = (1j if negative_type == "nod" else 1) * np.exp(1j * rng.normal(0, 0.15))
        return render_motion(center, lambda phase: phase * amplitude * direction, lambda _: 1)
    if negative_type == "tilt":
        angle = rng.uniform(0.03, 0.15)
        return render_motion(
            center + 1j * mouth_px * rng.uniform(-1, 1.5), lambda _: 0, lambda phase: np.exp(1j * phase * angle)
        )
    if negative_type == "lean":
        growth = rng.uniform(0.04, 0.15)
        return render_motion(center, lambda _: 0, lambda phase: 1 + phase * growth)
    if negative_type == "light":
        slope = 1 + rng.uniform(-0.6, 0.6) * np.linspace(-1, 1, width)
        return still * np.exp(rng.uniform(0.15, 0.6) * phases[:, None, None] * slope)
    if negative_type == "hand":
        heading = np.exp(2j * np.pi * rng.random())
        centers = center + heading * (2 * progress - 1) * 2 * mouth_px
        offsets = (np.arange(width) + 1j * np.arange(height)[:, None] - centers[:, None, None]) / heading
        radius = np.hypot(offsets.real / rng.uniform(0.3, 0.8), offsets.imag / rng.uniform(0.6, 1.5)) / mouth_px
        cover = np.clip((1 - radius) * rng.uniform(4, 20), 0, 1)
        return still + cover * (rng.uniform(40, 220) - still)
    noise = rng.normal(0, rng.uniform(0.03, 0.07), (len(progress), height, width))
    return still * np.exp(noise * np.abs(phases)[:, None, None])
