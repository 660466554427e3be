"""`tvta show`: draws a recording's events by position and by time, with the detected mouth and word."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from tvta.data.importing.intervals import Interval, read_intervals, read_sorted_chunks
from tvta.errors import TvtaError, error_context
from tvta.events import MAX_SIDE_PX, Events, ReadOptions, Roi, parse_roi
from tvta.frontend.localization import (
    EMPTY_REGION,
    NO_MOUTH,
    Localization,
    RoiOption,
    get_crop,
    localize_word,
)
from tvta.frontend.orientation import suggest_orientation
from tvta.frontend.utterance import MAX_UTTERANCE_US, Utterance
from tvta.util.storage import require_replaceable_file, write_atomically
from tvta.visualization.drawing import (
    BACKGROUND_COLOR,
    REJECTED_COLOR,
    TEXT_COLOR,
    EventMap,
    RateCurve,
    colorize_counts,
    draw_region,
    draw_text,
)
from tvta.voxels import VoxelConfig, voxelize

SOFTWARE = "tvta show"
CONFIG = VoxelConfig()  # the `paper` preset's crop and frames, but with endpoint detection on every clip
PANEL_PX, MARGIN_PX, TILE_PX, CURVE_HEIGHT_PX = 480, 48, 116, 80
TILE_COUNT, TILES_PER_ROW = 12, 4
CURVE_WIDTH_PX = TILES_PER_ROW * (TILE_PX + 4) - 4
SECOND_US = 1_000_000
MAX_SEARCH_INTERVALS = 8  # of 3 s each, in a recording longer than `MAX_UTTERANCE_US`


@dataclass(frozen=True)
class RecordingSummary:
    """Positions are in the camera's pixels, and times are on its clock."""

    events: int
    on: int
    first_us: int
    span_us: int
    width: int  # of the events' extent; a file's header may not declare the sensor's size
    height: int
    roi: Roi | None = None  # as provided or detected; None if there is no mouth
    start_us: int | None = None  # of the word; None if there is none
    end_us: int | None = None
    reason: str | None = None  # why there is no word
    lost: float = 0.0  # the fraction of the word's events after the presets' last frame
    suggestion: str | None = None  # the orientation options that the recording seems to need

    def format_lines(self) -> list[str]:
        lines = [
            f"{self.events:,} events, {self.on / self.events:.0%} ON, over {self.span_us / 1e6:.3f} s from "
            f"{self.first_us / 1e6:.3f} s, reaching {self.width} x {self.height} pixels"
        ]
        if self.roi:
            lines.append(f"Region: {','.join(map(str, self.roi))}")
        warnings = [f"Warning: {self.suggestion}"] if self.suggestion else []
        if self.start_us is None or self.end_us is None:
            return [*lines, f"No word: {self.reason}", *warnings]
        lines.append(f"Word: {self.start_us / 1e6:.3f} to {self.end_us / 1e6:.3f} s")
        if self.lost >= 0.005:
            lines.append(f"{self.lost:.0%} of the word comes after the presets' last frame")
        if self.span_us > MAX_UTTERANCE_US:
            lines.append("That is one active interval of a long recording; `tvta listen` finds every word")
        return [*lines, *warnings]


def show(
    file: Path | str,
    out: Path | str,
    roi: RoiOption = None,
    *,
    columns: str | None = None,
    time_unit: str | None = None,
    stream: str | None = None,
    rotate: int = 0,
    flip: str | None = None,
    invert_polarity: bool = False,
) -> RecordingSummary:
    """Draw a recording of any length into the PNG file `out`. The model's crop is that of the `paper` preset.

    The options are those of `Recognizer.predict_file`. Raises `TvtaError` if the file cannot be read, or if `out` is
    another program's file. A recording with no mouth or no word is still drawn, and the result gives the reason.
    """
    file, out, roi = Path(file), Path(out), parse_roi(roi)
    options = ReadOptions(columns, time_unit, stream, rotate, flip, invert_polarity)
    if out.suffix.lower() != ".png":
        raise TvtaError(f"{out}: the picture's name must end in .png")
    require_replaceable_file(out, SOFTWARE.encode())
    with error_context(file):
        summary, chunk_starts_us, intervals = _scan_recording(file, options)
        utterance, localization = _find_word(read_intervals(file, options, chunk_starts_us, intervals), roi)
        summary = _add_localization(summary, localization, roi)
        # Also without a rejection: an inverted face usually gives a false mouth, and no model is here to reject it.
        summary = replace(summary, suggestion=suggest_orientation(utterance.events, options))
        is_complete = utterance.total == summary.events
        sensor, curve = _accumulate_events(
            [utterance.events] if is_complete else read_sorted_chunks(file, options), summary
        )

    picture = Image.new("RGB", (PANEL_PX + CURVE_WIDTH_PX + 3 * MARGIN_PX, PANEL_PX + 2 * MARGIN_PX), BACKGROUND_COLOR)
    _draw_sensor(picture, sensor, summary.roi)
    left = PANEL_PX + 2 * MARGIN_PX
    if localization and not localization.reason:
        _draw_tiles(picture, left, localization.apply(utterance.events, CONFIG))
    else:
        draw_text(picture, left, 14, f"No word: {summary.reason}", REJECTED_COLOR)
    _draw_curve(picture, left, curve, summary)
    metadata = PngInfo()
    metadata.add_text("Software", SOFTWARE)
    with write_atomically(out) as temporary_file:
        picture.save(temporary_file, "PNG", pnginfo=metadata)
    return summary


def _scan_recording(file: Path, options: ReadOptions) -> tuple[RecordingSummary, list[int], list[Interval]]:
    """The totals, the first time of each chunk, and the intervals in which to search for a word."""
    chunks = []
    by_second: Counter[int] = Counter()
    for chunk in read_sorted_chunks(file, options):
        chunks.append((len(chunk), chunk.on.sum(), chunk.t_us[0], chunk.t_us[-1], chunk.x.max(), chunk.y.max()))
        seconds, counts = np.unique(chunk.t_us // SECOND_US, return_counts=True)
        by_second.update(dict(zip(seconds.tolist(), counts.tolist(), strict=True)))
        by_second = Counter(dict(by_second.most_common(1000)))
    events, on, starts_us, ends_us, rights, bottoms = np.array(chunks, np.int64).T.tolist()
    first_us, last_us = min(starts_us), max(ends_us)
    summary = RecordingSummary(sum(events), sum(on), first_us, last_us - first_us, max(rights) + 1, max(bottoms) + 1)
    if summary.span_us <= MAX_UTTERANCE_US:
        return summary, starts_us, [(first_us, last_us + 1)]
    active_seconds: list[int] = []
    for second, _ in by_second.most_common():
        if len(active_seconds) < MAX_SEARCH_INTERVALS and all(abs(second - other) >= 3 for other in active_seconds):
            active_seconds.append(second)
    return (
        summary,
        starts_us,
        [((second - 1) * SECOND_US, (second + 2) * SECOND_US) for second in sorted(active_seconds)],
    )


def _find_word(utterances: Iterable[Utterance], roi: RoiOption) -> tuple[Utterance, Localization | None]:
    """The utterance with the most events on a word, else on a mouth. The localization is None if `roi` is empty."""

    def localize_utterance(utterance: Utterance) -> tuple[Utterance, Localization | None]:
        is_empty = isinstance(roi, Roi) and not utterance.events.is_inside(roi).any()
        return utterance, None if is_empty else localize_word(utterance.events, CONFIG, roi, utterance.stride)

    def rank_result(result: tuple[Utterance, Localization | None]) -> tuple[bool, bool, int]:
        utterance, localization = result
        if not localization:
            return False, False, 0
        return (
            not localization.reason,
            localization.reason != NO_MOUTH,
            utterance.stride * int(utterance.events.is_inside(localization.roi).sum()),
        )

    return max(map(localize_utterance, utterances), key=rank_result)


def _add_localization(summary: RecordingSummary, localization: Localization | None, roi: RoiOption) -> RecordingSummary:
    if not localization:
        assert isinstance(roi, Roi)
        return replace(summary, roi=roi, reason=EMPTY_REGION)
    if localization.reason:
        return replace(
            summary, roi=None if localization.reason == NO_MOUTH else localization.roi, reason=localization.reason
        )
    return replace(
        summary,
        roi=localization.roi,
        start_us=localization.start_us,
        end_us=localization.end_us,
        lost=localization.lost,
    )


def _accumulate_events(chunks: Iterable[Events], summary: RecordingSummary) -> tuple[EventMap, RateCurve]:
    """The whole sensor, and the rate inside the region."""
    region = summary.roi or Roi(0, 0, summary.width, summary.height)
    width = min(max(summary.width, region.x + region.width), MAX_SIDE_PX)
    height = min(max(summary.height, region.y + region.height), MAX_SIDE_PX)
    sensor = EventMap((width, height), (PANEL_PX, PANEL_PX))
    curve = RateCurve(summary.first_us, summary.first_us + summary.span_us + 1, CURVE_WIDTH_PX)
    for chunk in chunks:
        sensor.add(chunk)
        curve.add(chunk.t_us[chunk.is_inside(region)])
    return sensor, curve


def _draw_sensor(picture: Image.Image, sensor: EventMap, region: Roi | None) -> None:
    legend = "; the region and the model's crop in green" if region else ""
    draw_text(picture, MARGIN_PX, 4, f"All events: ON orange, OFF blue{legend}")
    view = sensor.render_image()
    if region:
        draw_region(view, region, sensor.zoom)
        draw_region(view, get_crop(region, CONFIG), sensor.zoom, width=1)
    picture.paste(view, (MARGIN_PX, MARGIN_PX))

    draw = ImageDraw.Draw(picture)
    step = next(step for step in (20, 50, 100, 200, 500) if max(sensor.width, sensor.height) / step <= 9)
    for x in range(0, sensor.width, step):
        offset_px = MARGIN_PX + x * sensor.zoom
        draw_text(picture, offset_px, MARGIN_PX - 3, str(x), anchor="mb")
        draw.line((offset_px, MARGIN_PX, offset_px, MARGIN_PX + 5), TEXT_COLOR)
    for y in range(0, sensor.height, step):
        offset_px = MARGIN_PX + y * sensor.zoom
        draw_text(picture, MARGIN_PX - 5, offset_px, str(y), anchor="rm")
        draw.line((MARGIN_PX, offset_px, MARGIN_PX + 5, offset_px), TEXT_COLOR)


def _draw_tiles(picture: Image.Image, left: int, word: Events) -> None:
    draw_text(picture, left, 14, "What the model sees, 100 ms a tile")
    tiles = (
        voxelize(word, CONFIG).reshape(TILE_COUNT, -1, *CONFIG.shape[1:]).sum(1)
    )  # [tiles, (OFF, ON), rows, columns]
    for index, tile in enumerate(tiles):
        row, column = divmod(index, TILES_PER_ROW)
        image = colorize_counts(tile).resize((TILE_PX, TILE_PX), Image.Resampling.NEAREST)
        picture.paste(image, (left + column * (TILE_PX + 4), MARGIN_PX + row * (TILE_PX + 4)))


def _draw_curve(picture: Image.Image, left: int, curve: RateCurve, summary: RecordingSummary) -> None:
    top = MARGIN_PX + PANEL_PX - CURVE_HEIGHT_PX
    word_us = None if summary.start_us is None or summary.end_us is None else (summary.start_us, summary.end_us)
    title = "Events in the region" if summary.roi else "Events"
    draw_text(picture, left, top - 22, title + ("; the word in green" if word_us else ""))
    picture.paste(curve.render_image(CURVE_HEIGHT_PX, word_us), (left, top))
    draw_text(picture, left, top + CURVE_HEIGHT_PX + 4, f"{curve.start_us / 1e6:.3f} s")
    draw_text(picture, left + CURVE_WIDTH_PX, top + CURVE_HEIGHT_PX + 4, f"{curve.end_us / 1e6:.3f} s", anchor="ra")
