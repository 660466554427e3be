"""Synthetic negative samples of a silent mouth, made from the training clips alone.

The accumulated events of a word approximate an image of the mouth. Warping, relighting or occluding that image
simulates head motion, a lighting change or a passing hand.
"""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from tvta.events import Events
from tvta.voxels import VoxelConfig

SIDE = 64  # of the image, in cells
STEP_US = 40_000
SCENE_PROBABILITIES = {"motion": 0.87, "lighting": 0.04, "occlusion": 0.09}


def synthesize_negative(word: Events, config: VoxelConfig, rng: Generator) -> Events:
    """`word` and the result are both on the model's sensor."""
    if not len(word):  # a clip may have no events inside the model's view
        word = Events(np.zeros(1, np.int64), np.zeros(1, np.int32), np.zeros(1, np.int32), np.zeros(1, np.bool_))
    # 65% have the word's duration, so that the model cannot classify by duration.
    max_duration_us = config.frames * config.bin_us
    duration_us = np.ptp(word.t_us) if rng.random() < 0.65 else rng.uniform(0.2, 1) * max_duration_us
    step_count = max(3, round(duration_us / STEP_US))
    scene_type = str(rng.choice(list(SCENE_PROBABILITIES), p=list(SCENE_PROBABILITIES.values())))
    render = {"motion": _render_motion, "lighting": _render_lighting, "occlusion": _render_occlusion}[scene_type]
    return _sample_events(render(_estimate_image(word, config, rng), step_count, rng), config, rng)


def _estimate_image(word: Events, config: VoxelConfig, rng: Generator) -> Tensor:
    """Log intensity [SIDE, SIDE]: dark where `word` has events, with the edges of one random step and a texture."""
    cell = word.y * SIDE // config.sensor_px * SIDE + word.x * SIDE // config.sensor_px
    in_step = np.abs(word.t_us - rng.choice(word.t_us)) < STEP_US // 2
    maps = np.stack([np.bincount(cell, weights, SIDE**2) for weights in (None, in_step, in_step * (word.on - 0.5))])
    layers = torch.from_numpy(maps).float().view(3, 1, SIDE, SIDE)
    for _ in range(rng.integers(1, 3)):
        layers = F.avg_pool2d(layers, (2, 5), 1, (1, 2))[..., :SIDE, :]  # the lips' edges are horizontal
    total, step, signed = layers[:, 0] / layers.abs().amax((2, 3))[..., None].clamp(min=1e-6)
    dark = rng.uniform(0, 0.7) * total ** rng.uniform(0.7, 3) + rng.uniform(0, 0.7) * step ** rng.uniform(1, 2)
    return rng.normal(0, 0.3) * signed + rng.uniform(0, 0.05) * _sample_texture(rng) - dark - _draw_features(rng)


def _draw_features(rng: Generator) -> Tensor:
    """The darkness of features that move with the head but not with speech: nostrils, lip line and face outline."""
    x = torch.linspace(-1, 1, SIDE)  # in mouth widths
    y = x[:, None]
    dx, dy = rng.uniform(0.13, 0.24), rng.uniform(0.45, 0.75)
    nostrils = ((x.abs() - dx) / rng.uniform(0.05, 0.11)) ** 2 + ((y + dy) / rng.uniform(0.03, 0.07)) ** 2
    opening = max(0, rng.uniform(-0.1, 0.12)) * (1 - (2 * x) ** 2).clamp(min=0)
    line_distance = (y - rng.normal(0, 0.12) * x**2).abs() - opening
    line = (line_distance / rng.uniform(0.015, 0.04)) ** 2 + (x / rng.uniform(0.35, 0.5)) ** 6
    edge = ((x * int(rng.choice([-1, 1])) + 0.4 * y - rng.uniform(1, 1.7)) / 0.03).sigmoid()
    return rng.uniform(0.1, 1.5) * (-nostrils).exp() + rng.uniform(0, 1) * (-line).exp() + rng.normal(0, 0.4) * edge


def _sample_texture(rng: Generator) -> Tensor:
    coarse = torch.from_numpy(rng.normal(size=(1, 1, *rng.integers(3, 12, 2)))).float()
    return F.interpolate(coarse, (SIDE, SIDE), mode="bicubic")[0, 0]


def _sample_sinusoid(step_count: int, rng: Generator) -> Tensor:
    """[step_count + 1], with a random phase and 0.15 to 2 cycles."""
    return (2 * np.pi * (0.15 * 13 ** rng.random() * torch.linspace(0, 1, step_count + 1) + rng.random())).sin()


def _render_motion(image: Tensor, step_count: int, rng: Generator) -> Tensor:
    """[step_count + 1, SIDE, SIDE]. Vertical motion is the most probable, because it is the most similar to speech."""
    amplitude = 0.015 * 16 ** rng.random()  # in half widths of the image
    is_active = rng.random(4) < 0.2
    is_active[rng.choice(4, p=[0.2, 0.42, 0.18, 0.2])] = True
    dx, dy, angle, zoom = (amplitude * active * _sample_sinusoid(step_count, rng) for active in is_active)
    cos, sin = angle.cos() * (1 + zoom), angle.sin() * (1 + zoom)
    pivot = rng.uniform(-1, 2)  # the head rotates about the neck or the nose, not the mouth
    affine = torch.stack([cos, -sin, dx + pivot * sin, sin, cos, dy + pivot * (1 - cos)], 1).view(-1, 2, 3)
    video = image.expand(step_count + 1, 1, SIDE, SIDE)
    grid = F.affine_grid(affine, list(video.shape), align_corners=False)
    return F.grid_sample(video, grid, padding_mode="border", align_corners=False)[:, 0]


def _render_lighting(image: Tensor, step_count: int, rng: Generator) -> Tensor:
    response = 1 + rng.uniform(-0.5, 0.7) * image + rng.uniform(0, 0.5) * _sample_texture(rng)
    return _sample_sinusoid(step_count, rng)[:, None, None] * response


def _render_occlusion(image: Tensor, step_count: int, rng: Generator) -> Tensor:
    """A band with soft edges crosses `image`, as a hand or a shadow does."""
    angle, axis = rng.uniform(0, 2 * np.pi), torch.linspace(-1, 1, SIDE)
    position = np.cos(angle) * axis + np.sin(angle) * axis[:, None] + rng.uniform(0, 0.3) * _sample_texture(rng)
    offset = position - torch.linspace(-1.6, rng.uniform(0, 1.6), step_count + 1)[:, None, None]
    alpha = ((rng.uniform(0.15, 0.9) - offset.abs()) / rng.uniform(0.01, 0.15)).sigmoid()
    band = rng.normal(0, 0.7) + rng.uniform(0, 0.2) * (offset * rng.uniform(5, 20)).sin() + image * (rng.random() < 0.3)
    return torch.lerp(image.expand_as(alpha), band, alpha)


def _sample_events(video: Tensor, config: VoxelConfig, rng: Generator) -> Events:
    """Events with a density proportional to a power of the change in `video`, plus a noise floor."""
    change = video.diff(dim=0).flatten().numpy()
    weights = np.abs(change) ** np.float32(rng.uniform(1, 2))
    weights += 0.02 * 25 ** rng.random() * weights.mean() + 1e-9
    count = round((len(video) - 1) * 50 * 25 ** rng.random())
    cumulative_weights = weights.cumsum(dtype=np.float64)
    indexes = np.searchsorted(cumulative_weights, np.sort(rng.random(count)) * cumulative_weights[-1])
    step, row, column = np.unravel_index(indexes, (len(video) - 1, SIDE, SIDE))
    x, y = ((np.stack([column, row]) + rng.random((2, count))) * config.sensor_px / SIDE).astype(np.int32)
    on = change[indexes] + rng.normal(0, 0.1 * np.abs(change).mean() + 1e-9, count) > 0
    return Events(step * STEP_US + rng.integers(0, STEP_US, count), x, y, on)
