"""Event maps, region outlines and rate curves, for `tvta show` and the import's contact sheet."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from tvta.events import Events, Roi

Color = tuple[int, int, int]

BACKGROUND_COLOR, TEXT_COLOR, CURVE_COLOR = (250, 250, 250), (60, 60, 60), (170, 170, 170)
DETECTED_COLOR, WORD_BACKGROUND_COLOR, REJECTED_COLOR = (20, 150, 70), (205, 236, 214), (200, 40, 40)
BLANK_LEVEL = 238
POLARITY_ABSORPTION = np.array(
    [[176, 100, 20], [16, 104, 184]], np.float32
)  # subtracted from `BLANK_LEVEL`: blue OFF, orange ON


class EventMap:
    """Event counts per pixel, downsampled to the resolution of a picture of `picture_px`."""

    def __init__(self, sensor_px: tuple[int, int], picture_px: tuple[int, int]) -> None:
        (self.width, self.height), (max_width, max_height) = sensor_px, picture_px
        self.zoom = min(max_width / self.width, max_height / self.height)
        self._cell_px = max(1, round(1 / self.zoom))
        rows, columns = (math.ceil(side / self._cell_px) for side in (self.height, self.width))
        self._counts = np.zeros((2, rows, columns), np.int64)

    def add(self, events: Events) -> "EventMap":
        _, rows, columns = self._counts.shape
        index = (events.on * rows + events.y // self._cell_px) * columns + events.x // self._cell_px
        self._counts += np.bincount(index, minlength=self._counts.size).reshape(self._counts.shape)
        return self

    def render_image(self) -> Image.Image:
        size = max(1, round(self.width * self.zoom)), max(1, round(self.height * self.zoom))
        covered = 0, 0, self.width / self._cell_px, self.height / self._cell_px
        method = Image.Resampling.NEAREST if self._cell_px * self.zoom >= 1 else Image.Resampling.BOX
        return colorize_counts(self._counts).resize(size, method, covered)


def colorize_counts(counts: NDArray) -> Image.Image:
    """From [(OFF, ON), rows, columns]."""
    nonzero = counts[counts > 0]
    rank = len(nonzero) * 97 // 100  # so that hot pixels do not set the scale
    full_scale = (
        max(np.partition(nonzero, rank)[rank], min(3, nonzero.max())) if len(nonzero) else 1
    )  # noise stays pale
    strength = np.minimum(counts.astype(np.float32) / np.float32(full_scale), 1)
    absorption = strength.reshape(2, -1).T @ POLARITY_ABSORPTION  # [pixels, RGB]
    return Image.fromarray((BLANK_LEVEL - absorption).astype(np.uint8).reshape(*counts.shape[1:], 3))


def draw_region(image: Image.Image, region: Roi, zoom: float, color: Color = DETECTED_COLOR, width: int = 2) -> None:
    """Outline `region` on the image of an `EventMap`."""
    corners = region.x, region.y, region.x + region.width, region.y + region.height
    ImageDraw.Draw(image).rectangle([round(zoom * each) for each in corners], outline=color, width=width)


class RateCurve:
    """Event counts from `start_us` to `end_us`, in one time bin per column of a picture."""

    def __init__(self, start_us: int, end_us: int, columns: int) -> None:
        self.start_us, self.end_us = start_us, max(end_us, start_us + 1)
        self.counts = np.zeros(columns, np.int64)

    def add(self, t_us: NDArray[np.int64]) -> "RateCurve":
        self.counts += np.bincount(self._get_columns(t_us), minlength=len(self.counts))
        return self

    def _get_columns(self, t_us: NDArray[np.int64]) -> NDArray[np.intp]:
        fraction = (t_us - self.start_us) / (self.end_us - self.start_us)
        return (fraction * len(self.counts)).astype(np.intp).clip(0, len(self.counts) - 1)

    def render_image(self, height: int, word_us: tuple[int, int] | None = None) -> Image.Image:
        """The interval `word_us` is highlighted."""
        bars = np.ceil(height * self.counts / self.counts.max(initial=1))
        shades = (np.arange(height, 0, -1)[:, None] <= bars).astype(np.uint8)  # [rows, columns]; 1 under the curve
        if word_us:
            first, last = self._get_columns(np.array(word_us))
            shades[:, first : last + 1] += 2
        image = Image.fromarray(shades)
        image.putpalette([*[BLANK_LEVEL] * 3, *CURVE_COLOR, *WORD_BACKGROUND_COLOR, *DETECTED_COLOR])
        return image.convert("RGB")


def draw_text(image: Image.Image, x: float, y: float, text: str, color: Color = TEXT_COLOR, anchor: str = "la") -> None:
    ImageDraw.Draw(image).text((x, y), text, color, _load_font(), anchor=anchor)


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(13)
