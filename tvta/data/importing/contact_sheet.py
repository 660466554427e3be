"""The contact sheet: pages of tiles. A tile shows a clip, its ROI on the sensor, and its interval on the rate curve."""

import html
from pathlib import Path

from PIL import Image

from tvta.data.dataset import SHEETS_DIRECTORY
from tvta.data.importing.extraction import CONFIG, ExtractedClip
from tvta.events import NO_EVENTS, Roi
from tvta.frontend.localization import NO_MOUTH
from tvta.visualization.drawing import (
    BACKGROUND_COLOR,
    REJECTED_COLOR,
    TEXT_COLOR,
    EventMap,
    RateCurve,
    draw_region,
    draw_text,
)

COLUMNS, ROWS = 5, 6
VIEW, CLIP_SIDE, CURVE_HEIGHT, LINE_HEIGHT, GAP = (160, 120), 120, 30, 16, 12  # in pixels of the page
TILE_WIDTH = VIEW[0] + 4 + CLIP_SIDE
IMAGE_HEIGHT = VIEW[1] + 4 + CURVE_HEIGHT
TILE_HEIGHT = IMAGE_HEIGHT + 2 * LINE_HEIGHT
MAX_LINE_LENGTH = 44
MAX_DRAWN_EVENTS = 100_000

# The image's font covers only ASCII, so the HTML page overlays each caption as text.
STYLE = f"""
body {{ font: 13px/{LINE_HEIGHT}px sans-serif; color: rgb{TEXT_COLOR}; background: rgb{BACKGROUND_COLOR} }}
main {{ position: relative }}
main, p {{ background: inherit }}
p {{ position: absolute; width: {TILE_WIDTH + GAP}px; margin: 0; white-space: pre; overflow: hidden }}
.skipped {{ color: rgb{REJECTED_COLOR} }}
"""
PAGE = """<!doctype html>
<meta charset="utf-8">
<title>Contact sheet {number}</title>
<style>{style}</style>
<nav>Page {number} {previous}</nav>
<main><img src="{number:03}.png" alt="">
{captions}
</main>
"""


def list_last_page(root: Path) -> list[Path]:
    """The data set's last HTML page, if it has one. `ContactSheet` replaces it, to add a link to the next page."""
    pages = [path for path in (root / SHEETS_DIRECTORY).glob("*.html") if path.stem.isdecimal()]
    return sorted(pages, key=lambda path: int(path.stem))[-1:]


class ContactSheet:
    """Writes `001.png`, `001.html` and so on below `staging`, continuing the pages of the data set `existing_root`."""

    def __init__(self, staging: Path, existing_root: Path) -> None:
        self._directory = staging / SHEETS_DIRECTORY
        self._directory.mkdir(parents=True)
        for path in list_last_page(existing_root):
            (self._directory / path.name).write_bytes(path.read_bytes())
        stems = [path.stem for path in (existing_root / SHEETS_DIRECTORY).glob("*")]
        self._page_count = max(map(int, filter(str.isdecimal, stems)), default=0)
        self._image = Image.new("RGB", _get_corner(COLUMNS, ROWS), BACKGROUND_COLOR)
        self._captions: list[str] = []
        self._context = NO_EVENTS

    def add_tile(self, extracted: ExtractedClip, file: str) -> int:
        """Returns the tile's number."""
        if len(self._captions) == COLUMNS * ROWS:
            self._write_page()
        number = self._page_count * COLUMNS * ROWS + len(self._captions) + 1
        row, column = divmod(len(self._captions), COLUMNS)
        left, top = _get_corner(column, row)
        if len(extracted.context):
            self._draw_images(extracted, left, top)

        top += IMAGE_HEIGHT
        lines = f"{number}  {extracted.label.word}  {file}", _describe_result(extracted)
        color, css_class = (REJECTED_COLOR, "skipped") if extracted.reason else (TEXT_COLOR, "kept")
        for index, line in enumerate(lines):
            ascii_line = "".join(character if " " <= character <= "~" else "?" for character in line[:MAX_LINE_LENGTH])
            draw_text(self._image, left, top + index * LINE_HEIGHT, ascii_line, color)
        text = html.escape("\n".join(lines))
        self._captions.append(f'<p class="{css_class}" style="left: {left}px; top: {top}px" title="{text}">{text}</p>')
        return number

    def close(self) -> None:
        if self._captions:
            self._write_page()

    def _draw_images(self, extracted: ExtractedClip, left: int, top: int) -> None:
        if extracted.context is not self._context:  # consecutive tiles often share it
            self._context = extracted.context
            self._view, self._curve = _draw_context(extracted)
        localization = None if extracted.reason else extracted.localization
        word_us = (localization.start_us, localization.end_us) if localization else None
        self._image.paste(self._view, (left, top))
        self._image.paste(self._curve.render_image(CURVE_HEIGHT, word_us), (left, top + VIEW[1] + 4))
        if len(extracted.clip):
            clip = EventMap((CONFIG.sensor_px, CONFIG.sensor_px), (CLIP_SIDE, CLIP_SIDE)).add(extracted.clip)
            self._image.paste(clip.render_image(), (left + VIEW[0] + 4, top))

    def _write_page(self) -> None:
        number = self._page_count = self._page_count + 1
        row_count = (len(self._captions) - 1) // COLUMNS + 1
        image = self._image.crop((0, 0, *_get_corner(COLUMNS, row_count)))
        image.save(self._directory / f"{number:03}.png", compress_level=1)
        previous, link = self._directory / f"{number - 1:03}.html", ""
        if previous.exists():
            link = f'<a href="{previous.name}">previous</a>'
            next_link = f' <a href="{number:03}.html">next</a></nav>'.encode()
            previous.write_bytes(previous.read_bytes().replace(b"</nav>", next_link))
        text = PAGE.format(number=number, style=STYLE, previous=link, captions="\n".join(self._captions))
        (self._directory / f"{number:03}.html").write_text(text, encoding="utf-8")
        self._image.paste(BACKGROUND_COLOR, (0, 0, *self._image.size))
        self._captions.clear()


def _get_corner(column: int, row: int) -> tuple[int, int]:
    return GAP + column * (TILE_WIDTH + GAP), GAP + row * (TILE_HEIGHT + GAP)


def _describe_result(extracted: ExtractedClip) -> str:
    if extracted.reason or not (word := extracted.localization):
        return str(extracted.reason).partition(";")[0]
    return f"{(word.end_us - word.start_us) / 1e6:.2f} s from {word.start_us / 1e6:.2f} s"


def _draw_context(extracted: ExtractedClip) -> tuple[Image.Image, RateCurve]:
    """The whole sensor with the ROI, and the event rate inside the ROI."""
    events = extracted.context[:: len(extracted.context) // MAX_DRAWN_EVENTS + 1]
    sensor = EventMap((int(events.x.max()) + 1, int(events.y.max()) + 1), VIEW).add(events)
    view, region = sensor.render_image(), Roi(0, 0, sensor.width, sensor.height)
    if extracted.localization and (extracted.localization.reason != NO_MOUTH or not extracted.reason):
        region = extracted.localization.roi
        draw_region(view, region, sensor.zoom)
    curve = RateCurve(int(events.t_us.min()), int(events.t_us.max()) + 1, TILE_WIDTH)
    return view, curve.add(events.t_us[events.is_inside(region)])
