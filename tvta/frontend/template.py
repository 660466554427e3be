"""The template of a face around a mouth, and the features that score a position and a width on an activity map.

The functions here take a kernel's vectors or ONNX tensors. `elementwise` has `log`, `minimum`, `maximum` and `where`.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ACTIVITY_FLOOR = 0.15  # added before each logarithm, so that differences between dim cells are ignored
SMOOTHING_GAIN = 256  # of two passes of a 1-2-1 filter along each axis
WIDTHS = 5.0 * 1.13 ** np.arange(24)  # of the mouth, in cells of the map


class Patch(NamedTuple):
    """A box on each side of the face's midline. Lengths are in mouth widths, from the centre of the mouth."""

    dx: float
    dy: float
    width: float
    height: float
    dimmer_weight: float  # of the logarithm of the dimmer box's mean activity
    brighter_weight: float


# The weights are from `python -m benchmarks.fit_mouth`.
TEMPLATE = {
    "middle of the lips": Patch(0.07, 0.00, 0.14, 0.22, 0.6, 1.1),
    "sides of the lips": Patch(0.22, 0.00, 0.16, 0.22, 2.2, 1.5),
    "corners of the lips": Patch(0.39, 0.00, 0.18, 0.22, 1.5, 0.7),
    "beside the lips": Patch(0.66, 0.00, 0.20, 0.35, -0.6, -3.2),
    "above the lips": Patch(0.22, -0.32, 0.44, 0.16, -0.7, -1.3),
    "below the lips": Patch(0.13, 0.38, 0.26, 0.25, 2.3, 0.5),
    "beside the chin": Patch(0.55, 0.35, 0.30, 0.25, 0.1, -3.7),
    "nostrils": Patch(0.15, -0.60, 0.30, 0.30, 0.0, 2.0),
    "cheeks": Patch(0.70, -0.60, 0.45, 0.55, 0.5, -1.4),
    "eyes": Patch(0.62, -1.55, 0.60, 0.45, 3.1, 1.4),
    "chin": Patch(0.25, 0.80, 0.50, 0.35, 0.0, -0.7),
    "jaw line": Patch(1.10, 0.00, 0.50, 0.35, 1.8, 0.6),
    "the other eye": Patch(2.00, 0.00, 1.20, 0.30, -1.3, -2.1),
}
LIP_PATCH_COUNT = 3  # the first of `TEMPLATE`
LIPS = (0.0, 0.0, 0.85, 0.15)  # the dx, dy, width and height of one box across the midline
GLOBAL_WEIGHTS = {"roughness": -0.9, "unevenness": -3.7, "size": 4.4}
# [features], in the order of `compute_features`
WEIGHTS = np.array([*np.ravel([patch[4:] for patch in TEMPLATE.values()]), *GLOBAL_WEIGHTS.values()], np.float32)


def _compute_boxes() -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """[widths, boxes, (left, top, right, bottom)] in cells from the mouth's centre, and [widths, boxes] of 1 / area.

    The boxes are each patch on the left, each patch on the right, and `LIPS`.
    """
    right_side = np.array([patch[:4] for patch in TEMPLATE.values()])
    boxes = np.concatenate([right_side * (-1, 1, 1, 1), right_side, [LIPS]])
    dx, dy, width, height = boxes.T[:, None, :] * WIDTHS[:, None]  # each [widths, boxes]
    width, height = np.maximum(np.rint(width), 1), np.maximum(np.rint(height), 1)
    left, top = np.rint(dx + 0.5 - width / 2), np.rint(dy + 0.5 - height / 2)
    corners = np.stack([left, top, left + width, top + height], -1)
    return np.ascontiguousarray(corners, np.int64), np.ascontiguousarray(1 / (width * height), np.float32)


BOX_CORNERS, BOX_INVERSE_AREAS = _compute_boxes()


def compute_crest(above: Any, centre: Any, below: Any, elementwise: Any) -> Any:
    """The smoothed activity `centre` where it is a maximum along its column, and otherwise 0."""
    return elementwise.where(centre >= elementwise.maximum(above, below), centre, 0)


def compute_slope(left: Any, centre: Any, elementwise: Any) -> Any:
    """The absolute change in the logarithm of the smoothed activity between two adjacent cells."""
    first, second = (elementwise.log(smooth / SMOOTHING_GAIN + ACTIVITY_FLOOR) for smooth in (left, centre))
    return elementwise.maximum(second - first, first - second)


def compute_features(
    get_mean_activity: Callable[[int], Any], get_mean_slope: Callable[[int], Any], width: Any, elementwise: Any
) -> Iterator[Any]:
    """Yield each feature of a mouth of `width` cells. The two functions give a map's mean over a box index."""
    log, minimum, maximum = elementwise.log, elementwise.minimum, elementwise.maximum
    dimmer, brighter = [], []
    for patch in range(len(TEMPLATE)):
        means = get_mean_activity(patch), get_mean_activity(len(TEMPLATE) + patch)
        left, right = (log(maximum(mean, 0) + ACTIVITY_FLOOR) for mean in means)
        dimmer.append(minimum(left, right))
        brighter.append(maximum(left, right))
        yield from (dimmer[-1], brighter[-1])
    # Lips are one uniform band. The row of the eyes and ears has a similar outline, but varies along its length.
    yield get_mean_slope(2 * len(TEMPLATE)) * width
    yield reduce(maximum, brighter[:LIP_PATCH_COUNT]) - reduce(minimum, dimmer[:LIP_PATCH_COUNT])
    yield log(width)
