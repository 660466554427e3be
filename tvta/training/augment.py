"""The two views of a training clip: weak for the teacher, strong for the student."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from tvta.config import Config
from tvta.events import Events, Roi
from tvta.frontend.localization import NORMAL_RATE_HZ, Localization
from tvta.settings.augment import AugmentConfig
from tvta.voxels import VoxelConfig, Voxels, voxelize

CUT_OFF_PROBABILITY, MARGIN_PROBABILITY = 0.25, 0.5
TRIM_BIN_US, MAX_TRIM_RATIO = 40_000, 0.3  # an end is trimmed where its rate is below this ratio of the peak rate
MARGIN_NOISE_RANGE = (0.01, 0.3)  # as a multiple of NORMAL_RATE_HZ


@dataclass(frozen=True)
class SceneParameters:
    """One sample of the camera, the noise and the speaking rate.

    Spliced clips use the same parameters. Otherwise the model would detect the splice point instead of reading lips.
    """

    shift_px: tuple[int, int]
    is_mirrored: bool
    size: float
    tilt_radians: float
    speed: float
    gain: float
    keep_probability: float  # of each event
    noise_hz: float
    noise_on_fraction: float
    sensor_origin_px: tuple[int, int]  # of the camera's sensor, on the model's
    margins_us: tuple[int, int]  # before the word and after it

    @classmethod
    def sample(cls, config: AugmentConfig, rng: Generator) -> "SceneParameters":
        noise = config.noise * max(0, rng.uniform(-1, 1))
        margin_us = 1000 * config.margin_ms * (rng.random() < MARGIN_PROBABILITY)
        if margin_us:  # frame 0 starts at the first event, so a margin must contain events
            noise = max(noise, float(np.exp(rng.uniform(*np.log(MARGIN_NOISE_RANGE)))))
        cut_off_px = config.cut_off_px * (rng.random() < CUT_OFF_PROBABILITY)
        return cls(
            shift_px=_sample_pair(-config.shift_px, config.shift_px, rng),
            is_mirrored=rng.random() < config.flip,
            size=_sample_factor(config.size, rng),
            tilt_radians=math.radians(config.tilt_degrees * rng.uniform(-1, 1)),
            speed=_sample_factor(config.speed, rng),
            gain=_sample_factor(config.gain, rng),
            keep_probability=min(1, _sample_factor(config.thinning, rng)),
            noise_hz=NORMAL_RATE_HZ * noise,
            noise_on_fraction=rng.uniform(0.3, 0.7),
            sensor_origin_px=_sample_pair(-cut_off_px, cut_off_px, rng),
            margins_us=_sample_pair(0, margin_us, rng),
        )


def create_views(
    events: Events, localization: Localization, config: Config, scene: SceneParameters, rng: Generator
) -> Voxels:
    """[views, frames, 2, H, W]: the weak view if the KL loss needs it, then the strong one, with one crop and flip."""
    augment, has_weak_view = config.augment, config.train.kl_weight > 0

    def voxelize_view(word: Events) -> Voxels:
        return voxelize(word, config.voxels, scene.shift_px)[..., :: -1 if scene.is_mirrored else 1]

    if has_weak_view or not augment.transforms_events:
        weak = strong = voxelize_view(localization.apply(events, config.voxels))
    if augment.transforms_events:
        if rng.random() < augment.faded:
            localization = trim_low_rate_ends(events, localization, rng.uniform(0, MAX_TRIM_RATIO))
        localization = jitter_endpoints(localization, augment.edge_ms, rng)
        strong = voxelize_view(augment_events(events, localization, config.voxels, scene, rng))
    strong = augment_voxels(strong, config.voxels, augment, rng)
    return np.stack([weak, strong]) if has_weak_view else strong[None]


def trim_low_rate_ends(events: Events, localization: Localization, min_ratio: float) -> Localization:
    """From the first time bin whose event count reaches `min_ratio` of the peak count, to the last."""
    edges_us = np.append(np.arange(localization.start_us, localization.end_us, TRIM_BIN_US), localization.end_us)
    counts, _ = np.histogram(events.t_us, edges_us)
    active_bins = np.flatnonzero(counts >= min_ratio * counts.max())
    return replace(localization, start_us=int(edges_us[active_bins[0]]), end_us=int(edges_us[active_bins[-1] + 1]))


def jitter_endpoints(localization: Localization, max_jitter_ms: int, rng: Generator) -> Localization:
    """Each endpoint moves with a probability of 0.5, because the front end keeps those of a pre-segmented clip."""
    start_us, end_us = localization.start_us, localization.end_us
    limit_us = min(1000 * max_jitter_ms, (end_us - start_us) // 5)
    start_offset, end_offset = (rng.integers(-limit_us, limit_us + 1, 2) * (rng.random(2) < 0.5)).tolist()
    return replace(localization, start_us=start_us + start_offset, end_us=end_us + end_offset)


def augment_events(
    events: Events, localization: Localization, config: VoxelConfig, scene: SceneParameters, rng: Generator
) -> Events:
    """The word on the model's sensor, as the front end might output it for a recording made in `scene`."""
    if scene.keep_probability < 1:
        events = events[rng.random(len(events)) < scene.keep_probability]
    gain = localization.gain * scene.gain / scene.keep_probability
    word = replace(localization, view=_scale_roi(localization.view, scene.size), gain=gain).apply(events, config)
    if any(scene.sensor_origin_px):
        word = word[word.is_inside(Roi(*scene.sensor_origin_px, config.sensor_px, config.sensor_px))]
    word = _rotate_events(word, scene.tilt_radians, config.sensor_px)
    start_us, end_us = localization.start_us - scene.margins_us[0], localization.end_us + scene.margins_us[1]
    word = Events.concatenate([word, _generate_noise(start_us, end_us, gain, scene, config.sensor_px, rng)])
    return replace(word, t_us=((word.t_us - start_us) * scene.speed).astype(np.int64))


def augment_voxels(voxels: Voxels, voxel_config: VoxelConfig, config: AugmentConfig, rng: Generator) -> Voxels:
    """A copy with a random zoom, cutout and time masking."""
    frames, side, cell_px = voxel_config.frames, voxel_config.side, voxel_config.cell_px
    field = sample_zoom_field(side, config.zoom_px // cell_px, config.zoom_pads_each_side, rng)
    voxels = voxels.copy() if field == side else zoom_voxels(voxels, field)
    max_hole_side = config.hole_px // cell_px
    for _ in range(config.holes):
        voxels[..., _sample_slice(side, max_hole_side, rng), _sample_slice(side, max_hole_side, rng)] = 0
    for _ in range(config.time_masks):
        voxels[_sample_slice(frames, int(config.time_mask_fraction * frames), rng)] = 0
    return voxels


def sample_zoom_field(side: int, max_change: int, pads_each_side: bool, rng: Generator) -> int:
    """The side of the field of view, in cells. With `pads_each_side`, the distribution is SpikGRU-DVSLip's."""
    change = int(rng.integers(-max_change, max_change, endpoint=not (pads_each_side and max_change)))
    return max(1, side + (2 * change if pads_each_side and change > 0 else change))


def zoom_voxels(voxels: Voxels, field: int) -> Voxels:
    """Resample the central `field` cells to fill the frame, by nearest neighbour so that counts stay integers."""
    side = voxels.shape[-1]
    source = np.floor((np.arange(side) + 0.5 - side / 2) * field / side + side / 2).astype(np.intp)
    is_outside = (source < 0) | (source >= side)
    result = voxels.take(source, axis=-2, mode="clip").take(source, axis=-1, mode="clip")
    result[..., is_outside, :] = result[..., is_outside] = 0
    return result


def _sample_slice(size: int, max_length: int, rng: Generator) -> slice:
    length = rng.integers(min(max_length, size) + 1)
    start = rng.integers(size - length + 1)
    return slice(start, start + length)


def _sample_factor(max_factor: float, rng: Generator) -> float:
    return float(max_factor ** rng.uniform(-1, 1))


def _sample_pair(low: int, high: int, rng: Generator) -> tuple[int, int]:
    first, second = rng.integers(low, high + 1, 2).tolist()
    return first, second


def _scale_roi(roi: Roi, factor: float) -> Roi:
    dx, dy = (round(side * (factor - 1) / 2) for side in (roi.width, roi.height))
    return Roi(roi.x - dx, roi.y - dy, max(1, roi.width + 2 * dx), max(1, roi.height + 2 * dy))


def _rotate_events(events: Events, radians: float, side_px: int) -> Events:
    """Rotate about the sensor's centre. Events that leave the sensor are outside the crop too, so they can stay."""
    centre = np.float32((side_px - 1) / 2)
    x, y = events.x.astype(np.float32) - centre, events.y.astype(np.float32) - centre
    cos, sin = math.cos(radians), math.sin(radians)
    new_x, new_y = np.rint(centre + cos * x - sin * y), np.rint(centre + sin * x + cos * y)
    return replace(events, x=new_x.astype(np.int32), y=new_y.astype(np.int32))


def _generate_noise(
    start_us: int, end_us: int, gain: float, scene: SceneParameters, side_px: int, rng: Generator
) -> Events:
    """Uniform noise over the sensor. Each event is repeated `gain` times, as the front end would repeat it."""
    repeat_count = max(1, round(gain))
    count = rng.poisson(scene.noise_hz * (end_us - start_us) / 1e6 / repeat_count)
    t_us = rng.integers(start_us, end_us, count)
    x, y = rng.integers(0, side_px, (2, count), np.int32)
    return Events(t_us, x, y, rng.random(count) < scene.noise_on_fraction)[np.repeat(np.arange(count), repeat_count)]
