"""Synthetic lips: curves that emit events as they move through the poses of a word's visemes."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tvta.events import Events, Roi
from tvta.text.visemes import to_visemes

CLIP_DTYPE = np.dtype([("t", "<i4"), ("x", "i1"), ("y", "i1"), ("p", "i1")])  # as DVS-Lip stores it
SIDE_PX = 128
STEP_US = 10_000
WORDS = {
    "backward": "B AE K W ER D",
    "down": "D AW N",
    "follow": "F AA L OW",
    "left": "L EH F T",
    "open": "OW P AH N",
    "right": "R AY T",
    "stop": "S T AA P",
    "yes": "Y EH S",
}
REST_POSE = (26.0, 1.0, 3.0)
POSES = {  # half the mouth's width, the lift of the upper lip, and the drop of the lower lip, in pixels
    "OV": (31, 3, 6),
    "BV": (26, 5, 18),
    "FV": (31, 5, 14),
    "RV": (15, 5, 8),
    "L": (25, 3, 10),
    "R": (19, 3, 4),
    "Y": (32, 2, 4),
    "LB": (26, -2, -2),
    "LCl": (27, -1, -1),
    "AlCl": (30, 3, 2),
    "Pal": (21, 7, 5),
    "SB": (27, 2, 7),
    "LFr": (28, 4, -4),
    "VlCl": (26, 1, 9),
}
OPENING_SCALE = 0.6  # scales the lifts and drops of `POSES`, to a real mouth's aspect ratio of about 3:1
MOUTH_PX = 64  # the mouth's width before `Speaker.transform`
ANGLES = np.linspace(0, 2 * np.pi, 49)  # around the mouth
LIP_LAYERS = np.array([0, 0.5, 1])  # the inner edge, the highlight and the outer edge of each lip

Curves = NDArray[np.complex128]  # [steps, curves, points]; a point is x + iy


@dataclass(frozen=True)
class Speaker:
    centre: complex
    transform: complex  # the scale and rotation of the face
    lip_px: float
    viseme_us: float
    events_per_px: float

    @classmethod
    def sample_parameters(cls, rng: Generator) -> "Speaker":
        return cls(
            centre=complex(*rng.normal((64, 64), 2.5)),
            transform=rng.uniform(0.88, 1.12) * np.exp(1j * rng.normal(0, 0.05)),
            lip_px=rng.uniform(5, 7),
            viseme_us=rng.uniform(90_000, 130_000),
            events_per_px=rng.uniform(1.0, 2.0),
        )

    def synthesize_clip(self, word: str, rng: Generator) -> NDArray:
        """A clip of `word`, trimmed to its endpoints and centred on the mouth."""
        mouth, contrasts = self.animate_mouth(word, rng)
        mouth = self.centre + complex(*rng.normal(0, 1, 2)) + self.transform * mouth
        events = generate_edge_events(mouth, self.events_per_px * contrasts, 1.3, rng)
        noise = sample_noise(len(events) // 20, (len(mouth) - 1) * STEP_US, (SIDE_PX, SIDE_PX), rng)
        return clip_to_sensor([events, noise], (SIDE_PX, SIDE_PX), CLIP_DTYPE)

    def animate_mouth(self, word: str, rng: Generator) -> tuple[Curves, NDArray[np.float64]]:
        """The curves of the lips, the crease below them and the chin, centred on 0; and each curve's contrast."""
        poses = np.array([REST_POSE, *(POSES[viseme] for viseme in to_visemes(WORDS[word])), REST_POSE])
        poses += rng.normal(0, 0.8, poses.shape)
        poses_us = np.r_[0, np.cumsum(self.viseme_us * rng.uniform(0.8, 1.2, len(poses) - 1))]
        steps_us = np.arange(0, poses_us[-1], STEP_US)
        width, lift, drop = (np.interp(steps_us, poses_us, track)[:, None, None] for track in poses.T)  # [steps, 1, 1]
        lift, drop, lip = OPENING_SCALE * lift, OPENING_SCALE * drop, self.lip_px * LIP_LAYERS[:, None]

        cos, sin = np.cos(ANGLES), np.sin(ANGLES)
        height = np.where(sin > 0, drop, lift) + lip
        lips = (20 + 0.4 * width + lip / 2) * cos + 1j * (height * sin - 3.5)
        arc = np.linspace(-1, 1, len(ANGLES))
        crease = 15 * arc + 1j * (18 + 0.7 * drop + 2 * arc**2)
        chin = 28 * arc + 1j * (52 + 0.7 * drop - 10 * arc**2)
        return np.concatenate([lips, crease, chin], 1), np.array([1.3, -0.6, 1.0, 0.9, -0.35])


def generate_edge_events(curves: Curves, contrasts: NDArray[np.float64], blur_px: float, rng: Generator) -> Events:
    """The events of moving edges. A curve's contrast is its signed event count per pixel of swept area."""
    centres = (curves[..., 1:] + curves[..., :-1]) / 2  # [steps, curves, segments]
    motion, segments = np.diff(centres, axis=0), np.diff(curves[:-1])
    changes = contrasts[:, None] * (motion * segments.conj()).imag  # the contrast times the swept area
    indexes = np.repeat(np.arange(changes.size), rng.poisson(np.abs(changes)).ravel())
    phase, offset = rng.random((2, len(indexes)))  # within the step, and within the segment
    points = centres[:-1].ravel()[indexes] + phase * motion.ravel()[indexes]
    points += (offset - 0.5) * segments.ravel()[indexes]
    x, y = np.floor(rng.normal([points.real, points.imag], blur_px)).astype(np.int32)
    t_us = ((indexes // changes[0].size + phase) * STEP_US).astype(np.int64)
    return Events(t_us, x, y, changes.ravel()[indexes] > 0)


def sample_noise(count: int, span_us: int, sensor_px: tuple[int, int], rng: Generator) -> Events:
    x, y = (rng.integers(0, side, count, np.int32) for side in sensor_px)
    return Events(rng.integers(0, span_us, count), x, y, rng.random(count) < 0.5)


def clip_to_sensor(parts: list[Events], sensor_px: tuple[int, int], dtype: np.dtype) -> NDArray:
    """The events inside the sensor, sorted by time."""
    events = Events.concatenate(parts)
    events = events[events.is_inside(Roi(0, 0, *sensor_px))]
    return events[events.t_us.argsort(kind="stable")].to_array().astype(dtype)
