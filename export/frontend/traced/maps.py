"""The ONNX form of `tvta.frontend.map_kernels`, in float64."""

from types import SimpleNamespace

import numpy as np

from export.frontend.tensor import Tensor, as_tensor, select
from export.frontend.traced.arrays import concatenate, pad
from tvta.frontend.template import (
    BOX_CORNERS,
    BOX_INVERSE_AREAS,
    WEIGHTS,
    WIDTHS,
    compute_crest,
    compute_features,
    compute_slope,
)

ELEMENTWISE = SimpleNamespace(log=np.log, minimum=np.minimum, maximum=np.maximum, where=select)


def blur_maps(maps: Tensor) -> tuple[Tensor, Tensor]:
    blurred = _apply_blur(maps.astype(np.float64))
    return blurred, (blurred * blurred).sum(2).sum(1)


def compute_crests_and_slopes(activity: Tensor) -> tuple[Tensor, Tensor]:
    smooth = _apply_blur(_apply_blur(activity[None]))[0]
    padded, left = pad(smooth, (1, 1), (0, 0)), concatenate([smooth[:, :1], smooth[:, :-1]], 1)
    return compute_crest(padded[:-2], smooth, padded[2:], ELEMENTWISE), compute_slope(left, smooth, ELEMENTWISE)


def _apply_blur(maps: Tensor) -> Tensor:
    padded = pad(maps, (0, 0), (1, 1), (1, 1))
    vertical = 2 * padded[:, 1:-1] + padded[:, :-2] + padded[:, 2:]
    return 2 * vertical[:, :, 1:-1] + vertical[:, :, :-2] + vertical[:, :, 2:]


def score_positions(activity: Tensor, slopes: Tensor, row: Tensor, column: Tensor, width_range: slice) -> Tensor:
    def compute_box_means(image: Tensor, boxes: slice) -> Tensor:
        """[boxes, widths, positions], from a summed-area table. Beyond its edges, the image counts as its own mean."""
        left, top, right, bottom = (as_tensor(corner[boxes])[:, width_range, None] for corner in BOX_CORNERS.T)
        mean, rows, columns = image.mean(), image.shape[0], image.shape[1]
        table = pad((image - mean).cumsum(0).cumsum(1), (1, 0), (1, 0)).reshape(-1)
        upper, lower = (np.minimum(np.maximum(row + dy, 0), rows) * (columns + 1) for dy in (top, bottom))
        first, last = (np.minimum(np.maximum(column + dx, 0), columns) for dx in (left, right))
        sums = (table[lower + last] - table[lower + first]) - (table[upper + last] - table[upper + first])
        return sums * as_tensor(BOX_INVERSE_AREAS.T[boxes])[:, width_range, None] + mean

    mean_activities = compute_box_means(activity, slice(None))
    features = compute_features(
        lambda box: mean_activities[box],
        lambda box: compute_box_means(slopes, slice(box, box + 1))[0],
        as_tensor(WIDTHS)[width_range, None],
        ELEMENTWISE,
    )
    return sum((feature * weight for feature, weight in zip(features, WEIGHTS, strict=True)), as_tensor(0.0))
