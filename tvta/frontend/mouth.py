"""Mouth detection: the mouth's position and width, from events alone.

A template of the face is scored on the activity map at each candidate position and width. Eyes, nostrils, hair and
collars often fire more than the lips, so the template scores a patch's shape and surroundings as well as its strength.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.events import Bounds, Events, Roi
from tvta.frontend import native
from tvta.frontend.activity import compute_activity_map, get_visible_region
from tvta.frontend.hot_pixels import remove_hot_pixels
from tvta.frontend.native import Ops
from tvta.frontend.template import WIDTHS

MAP_CELLS = 7000
MAX_EVENTS = 60_000  # more would not change the map
OUTLIER_ONE_IN = 1000  # this fraction of the events, at each end of x and of y, does not count towards their extent
CELLS_ACROSS_MOUTH = 12  # sufficient resolution for the narrowest mouth of a given range of widths
POSITION_COUNT, POSITIONS_PER_COLUMN = 160, 4  # the maximum of candidates: in all, and per column of a narrow map
REGION_WIDTHS = 2.0  # the side of the model's sensor, in mouth widths
NEIGHBOUR_WIDTHS = 0.3  # the radius around the best candidate, in its widths, over which candidates are averaged
MIN_SCORE = 12.0
WIDTH_TO_HEIGHT = 3  # of the lips
MIN_EVENTS, MIN_SIGMAS = 30, 7  # on the lips, and above the count of a uniform distribution

WidthRange = tuple[float, float]  # the minimum and the maximum width of the mouth, in pixels


@dataclass(frozen=True)
class Mouth:
    """In the sensor's pixels."""

    x: float
    y: float
    width: float
    score: float  # of the template
    is_detected: bool  # if False, the other fields describe the best candidate

    @property
    def region(self) -> Roi:
        """The square that the model's sensor should cover. It may extend past the camera's edges."""
        side = round(REGION_WIDTHS * self.width)
        return Roi(round(self.x - side / 2), round(self.y - side / 2), side, side)


class Candidates(NamedTuple):
    """The maps of a region, and the positions and widths at which to score the template on them."""

    region: Roi  # that the maps cover
    cell_px: int
    activity: NDArray[np.float32]  # [rows, columns]
    slopes: NDArray[np.float32]  # the absolute change in the smoothed activity's logarithm from the cell to the left
    row: NDArray[np.intp]  # [positions]
    column: NDArray[np.intp]
    width_range: slice  # of `WIDTHS`

    def to_pixels(self, column: Any, row: Any) -> tuple[Any, Any]:
        """The x and y of a cell's centre, or of each of an array of cells."""
        return self.region.x + (column + 0.5) * self.cell_px, self.region.y + (row + 0.5) * self.cell_px


def detect_mouth(
    events: Events, widths_px: WidthRange | None = None, region: Roi | None = None, ops: Ops = native
) -> Mouth:
    """Return the best candidate, whether or not it `is_detected`. `region`, if known, contains all of `events`."""
    events = ops.subsample_events(events, math.ceil(events.t_us.size / MAX_EVENTS))
    bounds = ops.compute_bounds(events)
    if not widths_px:  # a few distant events would make the map's cells too coarse
        left, width = _find_inlier_range(events.x, bounds.box.x, bounds.box.width, ops)
        top, height = _find_inlier_range(events.y, bounds.box.y, bounds.box.height, ops)
        events, bounds = ops.crop_events(events, bounds, Roi(left - width, top - height, 3 * width, 3 * height))
    events, bounds, _ = remove_hot_pixels(events, bounds, ops)
    return fit_mouth(events, bounds, widths_px, region, ops)


def fit_mouth(events: Events, bounds: Bounds, widths_px: WidthRange | None, region: Roi | None, ops: Ops) -> Mouth:
    """`detect_mouth`, for at most `MAX_EVENTS` events without hot pixels or outliers."""
    candidates = list_candidates(events, bounds, widths_px, region, ops)
    x, y, width, score = _refine_best_candidate(candidates, ops)
    is_detected = (score >= MIN_SCORE) & _exceeds_noise(events, x, y, width, candidates.region, ops)
    return Mouth(x, y, width, score, is_detected)


def list_candidates(
    events: Events, bounds: Bounds, widths_px: WidthRange | None = None, region: Roi | None = None, ops: Ops = native
) -> Candidates:
    """The candidate positions are the brightest cells on the crests of horizontal ridges."""
    region = get_visible_region(bounds.box, region, ops) if region else bounds.box
    cell_px = math.ceil((region.width * region.height / MAP_CELLS) ** 0.5)
    if widths_px:
        cell_px = ops.max(cell_px, int(widths_px[0] / CELLS_ACROSS_MOUTH))
    activity = compute_activity_map(events, bounds, region, cell_px, ops)
    crests, slopes = ops.compute_crests_and_slopes(activity)
    column_count = activity.shape[1]
    position_count = ops.min(POSITION_COUNT, POSITIONS_PER_COLUMN * column_count, crests.size)
    cells = ops.find_largest(crests.reshape(-1), position_count)

    min_width, max_width = (width_px / cell_px for width_px in widths_px) if widths_px else (0, column_count)
    first = ops.min(ops.bisect_left(WIDTHS, min_width), len(WIDTHS) - 1)
    width_range = slice(first, ops.max(ops.bisect_left(WIDTHS, max_width), first + 1))
    return Candidates(region, cell_px, activity, slopes, cells // column_count, cells % column_count, width_range)


def _find_inlier_range(coordinates: NDArray, first: int, size: int, ops: Ops) -> tuple[int, int]:
    """The start and the length of the range that contains all but the outliers at each end."""
    totals, rank = ops.count_values(coordinates, first, size).cumsum(), coordinates.size // OUTLIER_ONE_IN
    low, high = ops.bisect_left(totals, rank + 1), ops.bisect_left(totals, coordinates.size - rank)
    return first + low, high + 1 - low


def _refine_best_candidate(candidates: Candidates, ops: Ops) -> tuple[float, float, float, float]:
    """The x, y and width in pixels, as a softmax-weighted mean over the best candidate's neighbours; and its score.

    The mean is of offsets from the best position, so neighbours in a single row give exactly that row. Its centre is
    often halfway between two pixels, where the last bit of a sum would otherwise decide how the region is rounded.
    """
    _, cell_px, activity, slopes, rows, columns, width_range = candidates
    scores = ops.score_positions(activity, slopes, rows, columns, width_range)  # [widths, positions]
    widths = ops.asarray(WIDTHS)[width_range]
    best = scores.reshape(-1).argmax().item()
    score, position = scores.item(best), best % rows.size
    radius = NEIGHBOUR_WIDTHS * widths.item(best // rows.size)
    column, row = columns.item(position), rows.item(position)
    dx, dy = columns - column, rows - row
    neighbours = ops.find_nonzero(dx * dx + dy * dy < radius * radius)

    odds = np.exp((scores[:, neighbours] - score).astype(np.float64))  # [widths, neighbours]
    position_odds, log_widths = odds.sum(0), np.log(widths) @ odds
    total = ops.sum_values(position_odds)
    mean_dx, mean_dy = ((position_odds @ offsets[neighbours]).item() / total for offsets in (dx, dy))
    mean_log_width = ops.sum_values(log_widths) / total
    x, y = candidates.to_pixels(column + mean_dx, row + mean_dy)
    return x, y, math.e**mean_log_width * cell_px, score


def _exceeds_noise(events: Events, x: float, y: float, width: float, region: Roi, ops: Ops) -> bool:
    """Whether the lips contain significantly more events than the rows around them, which noise does not."""
    left, right = math.floor(x - width / 2) + 1, math.ceil(x + width / 2)

    def count_rows(start: int, stop: int) -> int:
        return ops.count_inside(events, Roi(left, start, right - left, stop - start))

    top, bottom = ops.max(y - width, region.y), ops.min(y + width, region.y + region.height)
    height = width / WIDTH_TO_HEIGHT
    lip_count = count_rows(math.floor(y - height / 2) + 1, math.ceil(y + height / 2))
    expected_count = count_rows(math.ceil(top), math.ceil(bottom)) * height / (bottom - top)
    return lip_count >= ops.max(MIN_EVENTS, expected_count + MIN_SIGMAS * expected_count**0.5)
