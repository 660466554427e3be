"""Localization: where and when an utterance contains its word, and how its events are resampled for the model."""

from dataclasses import dataclass
from typing import Literal

from tvta.errors import TvtaError
from tvta.events import Bounds, Events, Roi, parse_roi
from tvta.frontend import native
from tvta.frontend.endpoints import detect_endpoints, find_first_time_us
from tvta.frontend.hot_pixels import Pixels, remove_hot_pixels
from tvta.frontend.mouth import REGION_WIDTHS, detect_mouth, fit_mouth
from tvta.frontend.native import Ops
from tvta.frontend.utterance import MAX_EVENTS, MAX_UTTERANCE_US, check_duration
from tvta.settings.voxels import VoxelConfig

# The mouth's (x, y, width, height); "auto" to detect it; None to detect it only on a sensor larger than the model's.
RoiOption = Roi | tuple[int, int, int, int] | Literal["auto"] | None

DVSLIP_MAX_DURATION_US = 2_000_000
MIN_UTTERANCE_US = 180_000  # needed to distinguish a mouth from other moving objects
NORMAL_RATE_HZ = 30_000  # of the mouth's events while it moves, after normalization
MAX_NORMALIZING_GAIN = 20  # so that a few outliers are not amplified into a word
MAX_GAIN = 1000
CENTRING_EVENTS = 30_000
SIZE_RANGE = (0.62, 1.55)  # of a mouth inside a provided region, relative to the size that the region implies

EMPTY_REGION = "no events inside the region"
NO_MOUTH = "no mouth found"
NO_MOTION = "no movement of the mouth"
TOO_LONG = f"the take lasts over {MAX_UTTERANCE_US // 10**6} s; give one word, with its times in microseconds"


@dataclass(frozen=True)
class Localization:
    """Positions are in the camera's pixels, and times are on its clock."""

    roi: Roi  # as provided or detected; events outside it are never used
    view: Roi  # what is scaled onto the model's sensor: `roi`, or a square centred on the mouth inside it
    start_us: int
    end_us: int  # exclusive
    gain: float  # the model's events per camera event
    lost: float = 0.0  # the fraction of the word's events after the model's last frame
    reason: str | None = None  # why the utterance is rejected; the other fields are then only estimates
    hot_pixels: Pixels = ()

    def apply(self, events: Events, config: VoxelConfig, ops: Ops = native) -> Events:
        """The word's events on the model's sensor. There may be none."""
        events, word = ops.exclude_pixels(events, self.hot_pixels), Bounds(self.start_us, self.end_us - 1, self.roi)
        return ops.resample(events, self.view, config.sensor_px, self.gain, self.start_us, word)


def localize_word(events: Events, config: VoxelConfig, roi: RoiOption = None, stride: int = 1) -> Localization:
    """Find the mouth, the word and the gain. `stride` is k if `events` contains only every k-th of the camera's.

    Raises `TvtaError` if the region contains no events, or if they last longer than one utterance may.
    """
    roi = roi if isinstance(roi, Roi) else parse_roi(roi)
    region = roi if isinstance(roi, Roi) else Roi(0, 0, 0, 0)
    result = compute_localization(events, config, region, isinstance(roi, Roi), roi == "auto", stride, native)
    if result.reason == EMPTY_REGION:
        raise TvtaError(f"{EMPTY_REGION} {','.join(map(str, result.roi))}; `tvta show` draws it")
    if result.reason == TOO_LONG:
        check_duration(result.end_us - 1 - result.start_us)
    return result


def compute_localization(
    events: Events, config: VoxelConfig, roi: Roi, has_roi: bool, is_auto: bool, stride: int, ops: Ops
) -> Localization:
    """`localize_word`, with its errors as values of `reason`. `roi` is used only if `has_roi`."""
    bounds = ops.compute_bounds(events)
    left, top, width, height = bounds.box
    is_model_sensor = ops.logical_not(has_roi | is_auto) & (ops.max(left + width, top + height) <= config.sensor_px)
    is_provided = has_roi | is_model_sensor
    provided = ops.where(has_roi, roi, Roi(0, 0, config.sensor_px, config.sensor_px))
    region, has_mouth = ops.cond(is_provided, lambda: (provided, True), lambda: _detect_region(events, bounds, ops))
    inside, bounds_inside = ops.crop_events(events, bounds, region)

    def reject_utterance(reason: str, first_us: int) -> Localization:
        return Localization(region, region, first_us, bounds_inside.last_us + 1, 1.0, reason=reason)

    def localize_inside() -> Localization:
        first_us = find_first_time_us(inside, bounds_inside, ops)
        span_us = bounds_inside.last_us - first_us
        is_precut = config.precut & is_model_sensor & (span_us <= DVSLIP_MAX_DURATION_US)
        return ops.cond(
            span_us > MAX_UTTERANCE_US, lambda: reject_utterance(TOO_LONG, first_us), lambda: detect_word(is_precut)
        )

    def detect_word(is_precut: bool) -> Localization:
        clean, clean_bounds, hot_pixels = ops.cond(
            is_precut, lambda: (inside, bounds_inside, ()), lambda: remove_hot_pixels(inside, bounds_inside, ops)
        )
        view = region
        if config.normalize:
            has_hot_pixels = clean.t_us.size < inside.t_us.size
            view = ops.cond(
                is_provided,
                lambda: _centre_view(clean, clean_bounds, region, config, has_hot_pixels, ops),
                lambda: region,
            )
        duration_us = config.frames * config.bin_us
        word = detect_endpoints(clean, clean_bounds, region, get_crop(view, config), duration_us, is_precut, ops)
        if config.normalize:
            gain = ops.min(NORMAL_RATE_HZ / word.rate_hz, MAX_NORMALIZING_GAIN)
        else:  # a sensor's event count is proportional to its pixel count
            gain = stride * config.sensor_px**2 / (view.width * view.height)
        gain = ops.min(gain, ops.max(1, MAX_EVENTS / clean.t_us.size), MAX_GAIN)
        reason = ops.where(has_mouth, ops.where(word.has_motion, None, NO_MOTION), NO_MOUTH)
        return Localization(region, view, word.start_us, word.end_us, gain, word.lost, reason, hot_pixels)

    empty_reason = ops.where(is_provided, EMPTY_REGION, NO_MOUTH)
    return ops.cond(inside.t_us.size > 0, localize_inside, lambda: reject_utterance(empty_reason, bounds.first_us))


def get_crop(view: Roi, config: VoxelConfig) -> Roi:
    """The part of `view` that the model counts."""
    left, top = (side * config.margin_px // config.sensor_px for side in (view.width, view.height))
    return Roi(view.x + left, view.y + top, view.width - 2 * left, view.height - 2 * top)


def _detect_region(events: Events, bounds: Bounds, ops: Ops) -> tuple[Roi, bool]:
    """The region around the best mouth candidate, and whether that is a mouth."""
    mouth = detect_mouth(events, ops=ops)
    return mouth.region, mouth.is_detected & (bounds.last_us - bounds.first_us >= MIN_UTTERANCE_US)


def _centre_view(
    events: Events, bounds: Bounds, region: Roi, config: VoxelConfig, had_hot_pixels: bool, ops: Ops
) -> Roi:
    """`region`, shifted and scaled to fit the mouth inside it; or unchanged, if no mouth is detected there."""
    side_px, event_count = config.sensor_px, events.t_us.size
    min_width, max_width = (size * side_px / REGION_WIDTHS for size in SIZE_RANGE)

    def sample_events() -> tuple[Events, Bounds]:
        sample = ops.resample(events, region, side_px, ops.min(1, CENTRING_EVENTS / event_count), bounds.first_us)
        return remove_hot_pixels(sample, ops.compute_bounds(sample), ops)[:2]

    is_sensor = (region.x == 0) & (region.y == 0) & (region.width == side_px) & (region.height == side_px)
    needs_sample = ops.logical_not(is_sensor) | (event_count > CENTRING_EVENTS) | had_hot_pixels
    sample, sample_bounds = ops.cond(needs_sample, sample_events, lambda: (events, bounds))
    mouth = fit_mouth(sample, sample_bounds, (min_width, max_width), Roi(0, 0, side_px, side_px), ops)

    left, top, width, height = mouth.region
    scale_x, scale_y = region.width / side_px, region.height / side_px
    width, height = ops.max(1, round(width * scale_x)), ops.max(1, round(height * scale_y))
    view = Roi(region.x + round(left * scale_x), region.y + round(top * scale_y), width, height)
    return ops.where(mouth.is_detected, view, region)
