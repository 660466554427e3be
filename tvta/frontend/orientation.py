"""Suggests the options that correct a camera's orientation and polarity."""

import math

import numpy as np

from tvta.events import Events, ReadOptions, Roi, as_events
from tvta.frontend.localization import MIN_UTTERANCE_US
from tvta.frontend.mouth import MAX_EVENTS, detect_mouth
from tvta.parsing.orientation import ROTATIONS

MIN_SCORE = 15.0  # of the template, for a clear face
MIN_SCORE_MARGIN = 2.0  # above every other rotation; an inverted face often passes `mouth.MIN_SCORE` too
MAX_SKEWNESS = 0.12  # of the mouth's brightness; above this, the polarity is taken to be inverted
SKEWNESS_BINS, SKEWNESS_CELLS = 16, 80  # in time, and the maximum along each side of the mouth's region
MIN_SKEWNESS_US = 1_000_000  # a shorter recording is often cut in mid-speech, where the skewness has either sign


def suggest_orientation(events: Events, options: ReadOptions = ReadOptions()) -> str | None:
    """Return one sentence that names the options under which `events` show a clear, upright face, or None.

    `events` were read with `options`, and the suggested values replace those. The result is None if the options need
    no change, or if no rotation gives a clear face. A face is symmetric, so a mirrored one is not detected.
    """
    events = events[:: max(1, math.ceil(len(events) / MAX_EVENTS))]
    if not len(events) or (span_us := np.ptp(events.t_us)) < MIN_UTTERANCE_US:
        return None
    views = {degrees: as_events(events, ReadOptions(rotate=degrees)) for degrees in ROTATIONS}
    mouths = {degrees: detect_mouth(view) for degrees, view in views.items()}
    degrees, runner_up, *_ = sorted(mouths, key=lambda degrees: -mouths[degrees].score)
    mouth = mouths[degrees]
    if not mouth.is_detected or mouth.score < max(MIN_SCORE, mouths[runner_up].score + MIN_SCORE_MARGIN):
        return None

    advice = [_format_rotation(degrees, options)] if degrees else []
    if span_us >= MIN_SKEWNESS_US and _compute_skewness(views[degrees], mouth.region) > MAX_SKEWNESS:
        advice.append(f"ON and OFF look swapped: {'remove' if options.invert_polarity else 'add'} --invert-polarity")
    return "; ".join(advice) or None


def _format_rotation(degrees: int, options: ReadOptions) -> str:
    """The advice for a further clockwise rotation by `degrees`, after `options`."""
    rotate = (options.rotate + (-degrees if options.flip else degrees)) % 360  # a reflection reverses the direction
    advice = f"{'use' if options.rotate else 'add'} --rotate {rotate}" if rotate else "remove --rotate"
    if not options.flip:
        advice += ", with --flip x if the image is also mirrored"
    return f"the face looks {'upside down' if degrees == 180 else 'sideways'}: {advice}"


def _compute_skewness(events: Events, region: Roi) -> float:
    """The skewness over time of the log brightness in `region`, scaled to [-1, 1].

    A mouth is closed for most of a recording and darkens when it opens, so correct polarities give a negative value.
    """
    events = events[events.is_inside(region)]
    cell_count = min(region.width, SKEWNESS_CELLS)
    bins = SKEWNESS_BINS, cell_count, cell_count
    changes, _ = np.histogramdd((events.t_us, events.y, events.x), bins, weights=np.where(events.on, 1, -1))
    brightness = np.pad(changes.cumsum(0), ((1, 0), (0, 0), (0, 0)))  # [1 + bins, rows, columns]
    cubes = (brightness - brightness.mean(0)) ** 3
    return float(cubes.sum() / max(np.abs(cubes).sum(), 1))
