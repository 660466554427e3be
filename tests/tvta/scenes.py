"""Synthetic scenes made of blobs of events, whose positions and times are known."""

from dataclasses import replace

import numpy as np

from tvta.events import Events, Roi
from tvta.settings.voxels import VoxelConfig

UNNORMALIZED = VoxelConfig(frames=30, bin_us=40_000, cell_px=2)
NORMALIZED = VoxelConfig(frames=30, bin_us=40_000, cell_px=2, normalize=True)


def make_blob(count, ms, centre, size, seed=0):
    """Events distributed uniformly over an ellipse and over the interval `ms`."""
    rng = np.random.default_rng([seed, count])
    point = np.sqrt(rng.random(count)) * np.exp(2j * np.pi * rng.random(count))
    x, y = centre[0] + point.real * size[0] / 2, centre[1] + point.imag * size[1] / 2
    return Events(rng.integers(1000 * ms[0], 1000 * ms[1], count), *np.int32([x, y]), rng.random(count) < 0.5)


def make_noise(hz, ms, sensor=(128, 128), seed=0):
    rng, count = np.random.default_rng(seed), round(hz * sensor[0] * sensor[1] * (ms[1] - ms[0]) / 1000)
    x, y = (rng.integers(0, side, count, np.int32) for side in sensor)
    return Events(rng.integers(1000 * ms[0], 1000 * ms[1], count), x, y, rng.random(count) < 0.5)


def make_lips(ms=(0, 400), x=64, y=64, width=64, count=6000):
    chin = make_blob(count // 6, ms, (x, y + 0.38 * width), (0.45 * width, 0.2 * width))
    return Events.concatenate([make_blob(count, ms, (x, y), (1.05 * width, 0.3 * width)), chin])


def make_face(x, y, width, sensor):
    """A word from 1 to 1.6 s. A blink, the nostrils and a moving object each fire more densely than the lips."""
    parts = [make_lips((1000, 1600), x, y, width, 12_000), make_noise(0.2, (0, 3000), sensor)]
    for side in (-1, 1):
        parts.append(make_blob(5000, (300, 450), (x + side * 0.62 * width, y - 1.55 * width), (width / 2, width / 4)))
        parts.append(make_blob(900, (900, 1700), (x + side * 0.17 * width, y - 0.6 * width), (width / 6, width / 8)))
    parts.append(make_blob(15_000, (0, 3000), (20, 60), (30, 70)))
    scene = Events.concatenate(parts)
    return scene[scene.is_inside(Roi(0, 0, *sensor))]


def shift_time(events, us):
    return replace(events, t_us=events.t_us + us)


def make_flicker(*pixels, count=800, ms=(0, 400)):
    """`count` events on each of `pixels`."""
    return Events.concatenate([make_blob(count, ms, pixel, (0, 0), seed) for seed, pixel in enumerate(pixels)])
