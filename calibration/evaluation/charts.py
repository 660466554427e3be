"""The report's charts, as inline SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from calibration.evaluation.comparison import ComparisonRow
from calibration.evaluation.markup import create_element
from calibration.evaluation.results import Outputs

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 290, 56, 16, 10, 44
THRESHOLDS = np.linspace(0, 0.99, 100)
MIN_ACCEPTED_PERCENT = 50  # the curves end here, because the accuracy of fewer clips is imprecise
COLOURS = ("#2f7de1", "#e1782f", "#1a8a45", "#a04fc8")


@dataclass(frozen=True)
class Axes:
    x_ticks: list[float]
    y_ticks: list[float]  # in percent

    def map_x(self, value: float) -> float:
        return round(float(np.interp(value, (self.x_ticks[0], self.x_ticks[-1]), (LEFT, WIDTH - RIGHT))), 1)

    def map_y(self, value: float) -> float:
        return round(float(np.interp(value, (self.y_ticks[0], self.y_ticks[-1]), (HEIGHT - BOTTOM, TOP))), 1)

    def draw_chart(self, title: str, x_label: str, marks: Sequence[Element]) -> Element:
        frame = [create_element("text", x_label, x=(WIDTH + LEFT) / 2, y=HEIGHT - 6, text_anchor="middle")]
        for tick, x in zip(self.x_ticks, map(self.map_x, self.x_ticks), strict=True):
            frame.append(create_element("text", f"{tick:g}", x=x, y=HEIGHT - BOTTOM + 18, text_anchor="middle"))
        for tick, y in zip(self.y_ticks, map(self.map_y, self.y_ticks), strict=True):
            frame.append(create_element("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y, y2=y, class_="grid"))
            frame.append(create_element("text", f"{tick:g}%", x=LEFT - 8, y=y + 4, text_anchor="end"))
        return create_element("svg", *frame, *marks, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)


def draw_latency_chart(rows: Sequence[ComparisonRow]) -> Element:
    reference_percent, rows = 100 * rows[0].accuracy, sorted(rows, key=lambda row: row.latency_ms)
    intervals = reference_percent - np.array([row.drop_interval for row in rows])
    y_ticks = _choose_gridlines(intervals.min() - 0.2, intervals.max() + 0.2)
    axes, marks = Axes(_choose_gridlines(0, 1.3 * rows[-1].latency_ms), y_ticks), []
    label_y: float = -HEIGHT
    for row, (top, bottom) in zip(rows, intervals, strict=True):
        x, y = axes.map_x(row.latency_ms), axes.map_y(100 * row.accuracy)
        label_y = y - 9 if abs(y - 9 - label_y) >= 14 else label_y + 27  # below the previous label, if they overlap
        marks.append(create_element("line", x1=x, x2=x, y1=axes.map_y(top), y2=axes.map_y(bottom), class_="interval"))
        marks.append(create_element("circle", cx=x, cy=y, r=5))
        marks.append(create_element("text", Path(row.path).name, x=x + 7, y=label_y, class_="name"))
    return axes.draw_chart("Accuracy against latency", "milliseconds per clip", marks)


def draw_rejection_chart(outputs: Sequence[Outputs]) -> Element:
    curves = [_compute_rejection_curve(each, THRESHOLDS) for each in outputs]
    min_accuracy = min((accuracy for curve in curves for _, accuracy in curve), default=0)
    axes, marks = (
        Axes(_choose_gridlines(MIN_ACCEPTED_PERCENT, 100), _choose_gridlines(max(0, min_accuracy - 0.5), 100)),
        [],
    )
    for index, (each, curve, colour) in enumerate(zip(outputs, curves, cycle(COLOURS))):
        points = " ".join(f"{axes.map_x(x)},{axes.map_y(y)}" for x, y in curve)
        marks.append(create_element("polyline", points=points, fill="none", stroke=colour, stroke_width=2))
        for x, y in _compute_rejection_curve(each, [each.model.confidence.threshold]):
            marks.append(create_element("circle", cx=axes.map_x(x), cy=axes.map_y(y), r=5, style=f"fill:{colour}"))
        label_y = HEIGHT - BOTTOM - 10 - 16 * (len(outputs) - 1 - index)
        marks.append(create_element("text", Path(each.model.path).name, x=LEFT + 8, y=label_y, style=f"fill:{colour}"))
    return axes.draw_chart("Accuracy against acceptance", "accepted clips, %", marks)


def _compute_rejection_curve(outputs: Outputs, thresholds: Iterable[float]) -> list[tuple[float, float]]:
    """At each of `thresholds`, the percentage of word clips that are accepted, and their accuracy in percent."""
    words = outputs.evaluation.select_clips(outputs.evaluation.is_word)
    acceptance, is_correct = words.compute_acceptance(outputs.model.confidence), words.is_correct
    masks = (acceptance >= threshold for threshold in thresholds)
    return [(100 * x.mean(), 100 * is_correct[x].mean()) for x in masks if 100 * x.mean() >= MIN_ACCEPTED_PERCENT]


def _choose_gridlines(low: float, high: float) -> list[float]:
    """About five round numbers that enclose `low` and `high`."""
    min_step = (high - low) / 5
    step = min(size for digit in (1, 2, 5, 10) if (size := digit * 10 ** math.floor(math.log10(min_step))) >= min_step)
    return [round(step * index, 6) for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
