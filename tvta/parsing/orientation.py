"""Rotation and reflection of pixel coordinates within the sensor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.parsing.columns import MAX_SIDE_PX

ROTATIONS = (0, 90, 180, 270)
FLIPS = (None, "x", "y")


class SensorSize(NamedTuple):
    width: int
    height: int


_LANDSCAPE_SIZES = [(128, 128), (240, 180), (320, 240), (346, 260), (320, 320), (640, 480), (1280, 720), (1280, 960)]
# In ascending order of area, each in landscape and then in portrait.
STANDARD_SIZES = [
    *(size for width, height in _LANDSCAPE_SIZES for size in ((width, height), (height, width))),
    (2048, 2048),
    (MAX_SIDE_PX, MAX_SIDE_PX),
]


class PixelTransform:
    """Rotates the successive packets of one stream clockwise by `rotate` degrees, then reverses the axis `flip`.

    The sensor's size is `sensor` if that contains every event so far, and otherwise the first of `STANDARD_SIZES` that
    does. It is evaluated for each event, so the result does not depend on the packet boundaries.
    """

    def __init__(self, rotate: int, flip: str | None, sensor: tuple[int, int] | None = None) -> None:
        self._transposes = rotate in (90, 270)
        self._reverses_x = (rotate in (90, 180)) != (flip == "x")
        self._reverses_y = (rotate in (180, 270)) != (flip == "y")
        self._sizes = np.array([sensor, *STANDARD_SIZES] if sensor else STANDARD_SIZES, np.int32)  # [candidates, 2]

    def fit_sensor(self, x: NDArray, y: NDArray) -> None:
        """Discard the candidate sizes that do not contain these pixels."""
        self._sizes = self._sizes[(self._sizes > (x.max(initial=0), y.max(initial=0))).all(1)]

    def transform_pixels(self, x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
        previous_sizes = self._sizes
        self.fit_sensor(x, y)
        width, height = self._sizes[0]
        if (previous_sizes[0] != self._sizes[0]).any():
            width, height = _compute_running_sizes(previous_sizes, x, y)
        if self._transposes:
            x, y, width, height = y, x, height, width
        return (width - 1 - x if self._reverses_x else x), (height - 1 - y if self._reverses_y else y)


def _compute_running_sizes(candidates: NDArray, x: NDArray, y: NDArray) -> NDArray:
    """[2, events]: for each event, the first of `candidates` that contains it and all earlier events."""
    max_x, max_y = np.maximum.accumulate(x), np.maximum.accumulate(y)
    fitting_counts = np.minimum(max_x.searchsorted(candidates[:, 0]), max_y.searchsorted(candidates[:, 1]))
    run_lengths = np.diff(np.maximum.accumulate(fitting_counts), prepend=0)
    return candidates.repeat(run_lengths, axis=0).T
