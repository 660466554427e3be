"""Distinguishes head motion from speech."""

import math

import numpy as np
from numpy.typing import NDArray

from tvta.events import Events, Roi
from tvta.frontend.mouth import REGION_WIDTHS

FACE_CELLS, LIPS_ROW, LIPS_COLUMN = 20, 14, 10  # a grid over the face; a cell is a quarter of the mouth's width
WINDOW_US = 40_000
MIN_LIPS_FRACTION = 0.13  # of the face's motion; 99% of GRID-faces' training words exceed it
HEAD_MOVED = "the head moved far more than the lips"


def is_head_moving(events: Events, mouth_roi: Roi) -> bool:
    """Whether the lips have under `MIN_LIPS_FRACTION` of the face's motion.

    Windows are weighted by their lip motion, so a blink or a nod before or after the word has no effect.
    """
    motion = _count_face_motion(events, mouth_roi)
    on_lips = motion[:, LIPS_ROW - 2 : LIPS_ROW + 2, LIPS_COLUMN - 3 : LIPS_COLUMN + 3].sum((1, 2))
    on_face = motion.sum((1, 2))
    if not on_lips.any():
        return bool(on_face.any())
    return bool(np.average(on_lips / (on_face + 1), weights=on_lips) < MIN_LIPS_FRACTION)


def _count_face_motion(events: Events, roi: Roi) -> NDArray[np.float64]:
    """Event counts above the noise: [windows, rows, columns]."""
    cell_px = roi.width / REGION_WIDTHS / 4
    column = np.floor((events.x - (roi.x + roi.width / 2)) / cell_px).astype(int) + LIPS_COLUMN
    row = np.floor((events.y - (roi.y + roi.height / 2)) / cell_px).astype(int) + LIPS_ROW
    on_face = (np.minimum(row, column) >= 0) & (np.maximum(row, column) < FACE_CELLS)
    if not on_face.any():
        return np.zeros((0, FACE_CELLS, FACE_CELLS))
    elapsed_us = events.t_us - events.t_us.min()
    span_us = int(elapsed_us.max()) + 1
    window_count = max(1, round(span_us / WINDOW_US))
    index = (elapsed_us * window_count // span_us * FACE_CELLS + row) * FACE_CELLS + column
    counts = np.bincount(index[on_face], minlength=window_count * FACE_CELLS**2).reshape(-1, FACE_CELLS, FACE_CELLS)

    totals = counts.sum(0)
    noise = float(np.quantile(totals[totals > 0], 0.2))  # per cell, over the whole utterance
    is_moving = _subtract_noise(totals, noise) > 0
    return _subtract_noise(counts, noise / window_count) * is_moving


def _subtract_noise(counts: NDArray[np.int64], noise: float) -> NDArray[np.float64]:
    return np.maximum(counts - noise - 2 * math.sqrt(noise), 0)
