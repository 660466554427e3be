"""Greyscale frames of GRID's videos, affine views of them, and their simulated events."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from tvta.events import Events
from tvta.io import frames as video_frames
from tvta.io.dvs import DvsConfig, Frame, simulate_frames

FRAME_US = 40_000
SENTENCE_FRAMES = 75


def read_frames(path: Path) -> Iterator[NDArray]:
    return (frame.grey for frame in video_frames.read_frames(path))


def warp_frame(frame: NDArray, size: tuple[int, int], source: complex, target: complex, transform: complex) -> NDArray:
    """A view of `size` that maps `source` to `target`. Points are x + iy; `transform` scales and rotates."""
    pad = max(frame.shape) // 2
    padded = Image.fromarray(np.pad(frame, pad, "edge").astype(np.float32))
    inverse = 1 / transform
    origin = source + complex(pad, pad) - target * inverse
    matrix = (inverse.real, -inverse.imag, origin.real, inverse.imag, inverse.real, origin.imag)
    view = padded.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC, fillcolor=int(frame[0, 0]))
    return np.asarray(view).clip(0)


def simulate_camera(frames: NDArray, rng: Generator) -> Events:
    """The events of [frames, height, width], with the simulator's default parameters and a seed from `rng`."""
    timed_frames = (Frame(index * FRAME_US, grey) for index, grey in enumerate(frames))
    return Events.concatenate(list(simulate_frames(timed_frames, DvsConfig(seed=int(rng.integers(2**32))))))
