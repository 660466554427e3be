"""Synthetic recordings of whole faces, with head sway, blinks, sensor noise and one word at a random time."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tvta.data.dataset import NEGATIVE_DIRECTORY
from tvta.data.synthetic.lips import (
    MOUTH_PX,
    STEP_US,
    WORDS,
    Curves,
    Speaker,
    clip_to_sensor,
    generate_edge_events,
    sample_noise,
)
from tvta.data.synthetic.writer import SpeakerFiles, write_data_set
from tvta.events import Roi
from tvta.frontend.mouth import REGION_WIDTHS

RECORDING_DTYPE = np.dtype([("t", "<i8"), ("x", "<u2"), ("y", "<u2"), ("p", "u1")])
SENSOR_PX = 346, 260  # a DAVIS346
UTTERANCE_US, MIN_PAUSE_US = 2_000_000, 300_000
NOISE_HZ = 0.05  # per pixel
SWAY = 0.006  # in mouth widths
MOUTH_GAIN, FEATURE_GAIN = 1.2, 2.5  # multiply the curves' contrasts
POINT_COUNT = 25  # per curve
BLINK = np.array([0, 0.3, 0.7, 1, 1, 0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0])  # eyelid closure per step


class Arc(NamedTuple):
    """A part of an ellipse, and its mirror image. Lengths are in mouth widths, from the centre of the mouth."""

    centre: complex
    half_width: float
    half_height: float
    turns: tuple[float, float]  # the start and end angles: 0 is its outer side, and 0.25 its bottom
    contrast: float


EYE = Arc(0.62 - 1.55j, 0.26, 0.09, (0, 1), 2.5)
FEATURES = {
    "hair": Arc(-1.9j, 1.45, 1.75, (-0.25, 0.03), 2.5),
    "hairline": Arc(-1.9j, 1.15, 1.1, (-0.25, 0), -1.5),
    "cheek": Arc(-1.2j, 1.3, 2.1, (-0.02, 0.15), 1.2),
    "ear": Arc(1.42 - 1.25j, 0.13, 0.35, (-0.25, 0.25), 1.2),
    "brow": Arc(0.65 - 1.85j, 0.36, 0.14, (-0.45, -0.05), -1.5),
    "eye": EYE,
    "iris": Arc(EYE.centre, 0.08, 0.08, (0, 1), -2.5),
    "nostril": Arc(0.17 - 0.62j, 0.08, 0.05, (0, 1), -3.0),
    "neck": Arc(1.35 + 1.0j, 0.4, 0.75, (0.3, 0.6), 0.8),
    "shoulder": Arc(0.6 + 2.9j, 2.6, 1.3, (-0.22, 0), 0.8),
}


class SyntheticUtterance(NamedTuple):
    """A recording with its ground truth."""

    events: NDArray
    x: float  # the centre of the mouth
    y: float
    width: float  # of the mouth
    start_us: int  # of the word; equal to `end_us` if there is none
    end_us: int

    @property
    def roi(self) -> Roi:
        side = round(REGION_WIDTHS * self.width)
        return Roi(round(self.x - side / 2), round(self.y - side / 2), side, side)


@dataclass(frozen=True)
class Face:
    speaker: Speaker
    centre: complex  # of the mouth, as x + iy
    width: float  # of the mouth, in pixels

    @classmethod
    def sample_parameters(cls, rng: Generator) -> "Face":
        speaker, width = Speaker.sample_parameters(rng), rng.uniform(34, 48)
        return cls(speaker, complex(rng.uniform(110, 236), rng.uniform(3.6 * width, 200)), width)

    def render_word(self, word: str | None, rng: Generator, span_us: int = UTTERANCE_US) -> SyntheticUtterance:
        """A recording of one of `WORDS`, or of a static mouth for None. It lasts at least `span_us`."""
        mouth, contrasts = self.speaker.animate_mouth(word or "yes", rng)
        mouth = mouth[: len(mouth) if word else 1] / MOUTH_PX
        pause_steps = MIN_PAUSE_US // STEP_US
        steps = max(span_us // STEP_US, len(mouth) + 2 * pause_steps)
        first = int(rng.integers(pause_steps, steps - len(mouth) - pause_steps, endpoint=True))
        last = first + len(mouth) - 1
        mouth = np.pad(mouth, ((first, steps - last), (0, 0), (0, 0)), "edge")

        centre = self.centre + complex(*rng.normal(0, 2, 2))
        transform = self.width * self.speaker.transform / abs(self.speaker.transform)
        sway = _sample_sway(steps, rng)
        span_us = steps * STEP_US
        parts = [sample_noise(round(NOISE_HZ * math.prod(SENSOR_PX) * span_us / 1e6), span_us, SENSOR_PX, rng)]
        for curves, gains in ((mouth, MOUTH_GAIN * contrasts), _trace_features(), _animate_eyelids(steps, rng)):
            on_sensor = centre + transform * (curves + sway)
            parts.append(generate_edge_events(on_sensor, self.speaker.events_per_px * gains, self.width / 50, rng))
        events = clip_to_sensor(parts, SENSOR_PX, RECORDING_DTYPE)
        return SyntheticUtterance(events, centre.real, centre.imag, self.width, first * STEP_US, last * STEP_US)


def _sample_sway(steps: int, rng: Generator) -> Curves:
    """[steps + 1, 1, 1]: two slow waves along each axis."""
    seconds = np.arange(steps + 1)[:, None, None] * STEP_US / 1e6
    waves = np.sin(2 * np.pi * (rng.uniform(0.2, 0.7, (2, 2)) * seconds + rng.random((2, 2))))
    dx, dy = SWAY * waves.sum(2).T
    return (dx + 0.6j * dy)[:, None, None]


def _trace_arc(arc: Arc) -> NDArray[np.complex128]:
    """[(right, left), points]"""
    angles = 2 * np.pi * np.linspace(*arc.turns, POINT_COUNT)
    right = arc.centre + arc.half_width * np.cos(angles) + 1j * arc.half_height * np.sin(angles)
    return np.stack([right, -right[::-1].conj()])


def _trace_features() -> tuple[Curves, NDArray[np.float64]]:
    curves = np.concatenate([_trace_arc(arc) for arc in FEATURES.values()])
    return curves[None], np.repeat([FEATURE_GAIN * arc.contrast for arc in FEATURES.values()], 2)


def _animate_eyelids(steps: int, rng: Generator) -> tuple[Curves, NDArray[np.float64]]:
    """About one blink every 3 s."""
    is_start = rng.random(steps + 1) < STEP_US / 3e6
    closure = np.convolve(is_start, BLINK)[: steps + 1].clip(max=1)[:, None, None]
    eyelids = _trace_arc(EYE._replace(turns=(0.5, 1)))
    return eyelids + 2j * closure * (EYE.centre.imag - eyelids.imag), np.array([1.5, 1.5])


def synthesize_utterance(
    word: str | None, speaker: int = 0, seed: int = 0, span_us: int = UTTERANCE_US
) -> SyntheticUtterance:
    """One recording of a whole face. `speaker` determines the face, and `seed` the utterance."""
    face = Face.sample_parameters(np.random.default_rng([0, speaker]))
    return face.render_word(word, np.random.default_rng([seed, speaker, *(word or "").encode()]), span_us)


def synthesize_faces(out: Path | str, takes: int = 4, seed: int = 0) -> int:
    """Write `takes` recordings by each speaker of each word and of no word, for `import_data`. Returns their count."""

    def generate_files(speaker_index: int, rng: Generator) -> SpeakerFiles:
        face = Face.sample_parameters(rng)
        for word in (*WORDS, None):
            for index in range(takes):
                name = f"{word or NEGATIVE_DIRECTORY}/speaker{speaker_index}/{index}.npy"
                yield name, face.render_word(word, rng).events

    return write_data_set(Path(out), takes, seed, generate_files)
