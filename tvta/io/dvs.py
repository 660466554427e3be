"""A simulator of a dynamic vision sensor (DVS), after the pixel models of ESIM and v2e."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.events import Events

DARK_LEVEL = 20  # added to the grey level, so that quantization noise near black does not cross a threshold
MIN_CONTRAST, MAX_CONTRAST = 0.01, 2.0
MIN_THRESHOLD_RATIO = 0.25  # of the contrast; truncates the normal distribution, so that thresholds are positive
LEAK_SIGMA_DECADES = 0.1  # of the log-normal distribution of the pixels' leak rates


class Frame(NamedTuple):
    time_us: int
    grey: NDArray  # [height, width], from 0 (black) to 255 (white)


@dataclass(frozen=True)
class DvsConfig:
    """Raises `TvtaError` for a parameter that is out of range."""

    contrast: float = 0.135  # the mean threshold, as a change of ln(grey + DARK_LEVEL)
    mismatch: float = 0.1  # the standard deviation of the thresholds, as a fraction of `contrast`
    refractory_us: int = 500
    leak_rate_hz: float = 0.01  # per pixel
    shot_noise_rate_hz: float = 0.05  # per pixel
    seed: int = 0

    def __post_init__(self) -> None:
        ranges = {
            "contrast": (MIN_CONTRAST, MAX_CONTRAST),
            "mismatch": (0, 1),
            "refractory_us": (0, 1_000_000),
            "leak_rate_hz": (0, 100),
            "shot_noise_rate_hz": (0, 100),
        }
        for name, (minimum, maximum) in ranges.items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
                raise TvtaError(f"{name} must be a number from {minimum} to {maximum}, not {value!r}")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise TvtaError(f"seed must be a non-negative integer, not {self.seed!r}")


class _PixelEvents(NamedTuple):
    t_us: NDArray
    pixel_index: NDArray  # row-major
    on: NDArray


class DvsSimulator:
    """The state of a sensor. Each pixel's log intensity is linear in time between successive frames."""

    def __init__(self, first_frame: Frame, config: DvsConfig) -> None:
        self._config = config
        self._shape = first_frame.grey.shape
        self._time_us = first_frame.time_us
        pixel_count = math.prod(self._shape)

        # The seed alone determines the sensor. Each of these arrays is [pixels].
        rng = np.random.default_rng(config.seed)
        threshold_ratios = rng.normal(1, config.mismatch, pixel_count).clip(MIN_THRESHOLD_RATIO)
        leak_ratios = 10 ** rng.normal(0, LEAK_SIGMA_DECADES, pixel_count)
        self.thresholds = (config.contrast * threshold_ratios).astype(np.float32)
        self.leak_rates_hz = (config.leak_rate_hz * leak_ratios).astype(np.float32)
        # The log intensity minus the pixel's reference level, in thresholds. An event fires at -1 or +1.
        self.residuals = rng.uniform(-0.5, 0.5, pixel_count).astype(np.float32)
        self._refractory_end_us = np.full(pixel_count, -np.inf)
        self._levels = self._compute_levels(first_frame.grey)

        # With one seed for all videos, every clip of a data set would contain the same noise events.
        checksum = zlib.crc32(first_frame.grey.astype(np.uint8).tobytes())
        self._noise_rng = np.random.default_rng([config.seed, checksum])

    def process_frame(self, frame: Frame) -> Events:
        """The events between the previous frame and `frame`, sorted by time."""
        if frame.grey.shape != self._shape or frame.time_us <= self._time_us:
            raise TvtaError(f"the next frame must have shape {self._shape} and a time after {self._time_us} us")
        interval_us = frame.time_us - self._time_us
        levels = self._compute_levels(frame.grey)
        changes = levels - self._levels
        changes += self.leak_rates_hz * np.float32(interval_us / 1e6)  # the leak acts as a steady brightening
        parts = [*self._find_crossings(changes, interval_us), self._sample_shot_noise(interval_us)]
        self._levels = levels
        self._time_us = frame.time_us

        t_us, pixel_index, on = map(np.concatenate, zip(*parts, strict=True))
        y, x = np.divmod(pixel_index.astype(np.int32), np.int32(self._shape[1]))
        events = Events(np.rint(t_us).astype(np.int64), x, y, on)
        return events[events.t_us.argsort(kind="stable")]

    def _compute_levels(self, grey: NDArray) -> NDArray:
        """[pixels] of log intensity, in thresholds."""
        levels = np.add(grey, DARK_LEVEL, dtype=np.float32, order="C").reshape(-1)
        np.log(levels, out=levels)
        levels /= self.thresholds
        return levels

    def _find_crossings(self, changes: NDArray, interval_us: int) -> Iterator[_PixelEvents]:
        """Iteration k yields the k-th crossing of each pixel that has one, and updates that pixel's state."""
        self.residuals += changes
        pixel_index = np.flatnonzero(np.abs(self.residuals) >= 1)
        while pixel_index.size:
            residuals = self.residuals[pixel_index]
            on = residuals > 0
            residuals -= np.sign(residuals)  # now the change that follows the crossing
            self.residuals[pixel_index] = residuals
            phase = 1 - (residuals / changes[pixel_index]).astype(np.float64)
            t_us = self._time_us + phase.clip(0, 1) * interval_us

            # A crossing within the refractory period moves the reference level, but emits no event.
            is_emitted = t_us >= self._refractory_end_us[pixel_index]
            emitted = _PixelEvents(t_us[is_emitted], pixel_index[is_emitted], on[is_emitted])
            self._refractory_end_us[emitted.pixel_index] = emitted.t_us + self._config.refractory_us
            yield emitted
            pixel_index = pixel_index[np.abs(residuals) >= 1]

    def _sample_shot_noise(self, interval_us: int) -> _PixelEvents:
        """A Poisson process, uniform over pixels and polarities."""
        rng, pixel_count = self._noise_rng, self.thresholds.size
        event_count = rng.poisson(self._config.shot_noise_rate_hz * pixel_count * interval_us / 1e6)
        t_us = self._time_us + rng.uniform(0, interval_us, event_count)
        return _PixelEvents(t_us, rng.integers(0, pixel_count, event_count), rng.random(event_count) < 0.5)


def simulate_frames(frames: Iterable[Frame], config: DvsConfig) -> Iterator[Events]:
    """One chunk for each interval between `frames` that contains events."""
    simulator = None
    for frame in frames:
        if simulator is None:
            simulator = DvsSimulator(frame, config)
        elif len(events := simulator.process_frame(frame)):
            yield events
