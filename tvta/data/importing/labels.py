"""Label files: tables as spreadsheets save them, and Audacity's label tracks."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from tvta.data.dataset import SPLITS, Split
from tvta.data.files import format_path
from tvta.errors import TvtaError, error_context
from tvta.events import UNIT_US, parse_roi
from tvta.frontend.localization import RoiOption
from tvta.util.names import normalize_name

MAX_BYTES = 100_000_000
MAX_HEADER_LINE = 20  # a title may come before the header
DELIMITERS = ",;\t|"
COLUMN_NAMES = {
    "file": ("file", "filename", "file name", "path", "recording"),
    "word": ("word", "label", "phrase"),
    "start": ("start", "start time", "begin", "onset"),
    "end": ("end", "end time", "stop", "offset"),
    "split": ("split",),
    "speaker": ("speaker",),
    "roi": ("roi",),
}
UNIT_NAMES = {unit: unit for unit in UNIT_US}
UNIT_NAMES |= {"sec": "s", "seconds": "s", "milliseconds": "ms", "μs": "us", "microseconds": "us", "nanoseconds": "ns"}
SPLIT_NAMES: dict[str, Split] = {split: split for split in SPLITS}
SPLIT_NAMES |= {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}
NUMBER = re.compile(r"[+-]?(\d{1,20}(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
CLOCK_TIME = re.compile(r"(?:(\d{1,3}):)?(\d{1,3}):(\d\d(?:\.\d+)?)")
THOUSANDS = re.compile(r"[1-9]\d{0,2}([\s.,'])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,250 is 1250 or 1.25, depending on the locale
AUDACITY_LINE = re.compile(r"(-?\d[\d.,]*)\t(-?\d[\d.,]*)(?:\t([^\t]*))?")


@dataclass(frozen=True)
class Label:
    """One word in one recording. `times_us` is None for the whole recording; equal times are a point in the word."""

    word: str
    times_us: tuple[int, int] | None = None
    speaker: str | None = None
    split: Split | None = None
    roi: RoiOption = None
    file: str = ""  # as a table names it
    line: str | None = None  # its location, such as "labels.csv, line 7"


def read_labels(path: Path) -> list[Label]:
    """Parse a table or an Audacity file. Raises `TvtaError`, naming the line, if any value is ambiguous."""
    with error_context(format_path(path)):
        text = read_label_text(path)
        labels = list((_parse_audacity if is_audacity(path) else _parse_table)(text, format_path(path.name)))
        if not labels:
            raise TvtaError("contains no labels")
        return labels


def is_audacity(path: Path) -> bool:
    """Whether the file starts with an Audacity label. A table of events has a fourth column."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first_line = file.read(4096).lstrip().partition("\n")[0]
    return bool(AUDACITY_LINE.fullmatch(first_line.rstrip()))


def read_label_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TvtaError(f"is too large for a label file, which is at most {MAX_BYTES // 10**6} MB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TvtaError(f"cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise TvtaError('is not UTF-8 text; save it as "CSV UTF-8"') from error


def _parse_audacity(text: str, name: str) -> Iterator[Label]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.startswith("\\"):  # a backslash starts the frequencies of the label above
            continue
        with error_context(f"line {number}"):
            if not (match := AUDACITY_LINE.fullmatch(line.strip())):
                raise TvtaError("an Audacity label is a start, an end and a word, with tabs between them")
            *times, word = match.groups("")
            times_us = _validate_interval(*(_parse_time_us(time.replace(",", "."), "s", ".") for time in times))
        yield Label(normalize_name(word), times_us, line=f"{name}, line {number}")


def _parse_table(text: str, name: str) -> Iterator[Label]:
    rows, units = _read_rows(text)
    times = [row[column] for row in rows.values() for column in units]
    separator = _infer_decimal_separator(times, set(units.values()))
    for number, row in rows.items():
        with error_context(f"line {number}"):
            label = Label(
                word=normalize_name(row["word"]),
                times_us=_parse_row_times(row, units, separator),
                speaker=normalize_name(row["speaker"]) or None,
                split=_parse_split(row["split"]),
                roi=parse_roi(row["roi"].lower() or None),
                file=row["file"],
                line=f"{name}, line {number}",
            )
        yield label


def _read_rows(text: str) -> tuple[dict[int, dict[str, str]], dict[str, str]]:
    """The cells of each row by line number, and the unit of each time column."""
    lines = io.StringIO(text).readlines()
    header_line, delimiter, header = _find_header(lines)
    columns = [_parse_heading(cell) for cell in header]
    names = [name for name, _ in columns]
    units = _validate_units(columns)
    if not units and (timed := [cell for cell, (_, unit) in zip(header, columns, strict=True) if unit]):
        raise TvtaError(f"the column '{timed[0]}' seems to contain times; use names like start_ms and end_ms")
    rows = {}
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for raw_cells in reader:
            number, cells = header_line + reader.line_num, [cell.strip() for cell in raw_cells]
            if any(cells[len(names) :]):
                raise TvtaError(f"line {number}: has more cells than the header; put quotes around a cell like X,Y,W,H")
            if any(cells) and cells != [cell.strip() for cell in header]:
                rows[number] = dict.fromkeys(COLUMN_NAMES, "") | dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise TvtaError(f"line {header_line + reader.line_num}: not a row of a table ({error})") from error
    return rows, units


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its cells."""
    for number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in DELIMITERS:
            header = next(csv.reader([line[:10_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            names = {_parse_heading(cell)[0] for cell in header}
            if "word" in names and names & {"file", "start"}:
                return number, delimiter, header
    raise TvtaError("neither Audacity's labels nor a table with a header such as file,word,start_ms,end_ms")


def _parse_heading(heading: str) -> tuple[str, str | None]:
    """The key in `COLUMN_NAMES`, or "" if there is none, and the unit: "Start (ms)" is ("start", "ms")."""
    parts = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold())
    unit = UNIT_NAMES.get(parts[-1]) if parts else None
    title = " ".join(parts[:-1] if unit else parts)
    return next((name for name, titles in COLUMN_NAMES.items() if title in titles), ""), unit


def _validate_units(columns: list[tuple[str, str | None]]) -> dict[str, str]:
    names = [name for name, _ in columns if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise TvtaError(f"two columns give the {repeated[0]}; rename or remove one")
    units = {name: unit for name, unit in columns if name in ("start", "end") and unit}
    if {"start", "end"} & set(names) and len(units) < 2:
        raise TvtaError("needs a start and an end with their unit in their names, such as start_ms,end_ms or start_s")
    return units


def _infer_decimal_separator(times: list[str], units: set[str]) -> str | None:
    """The decimal separator of the unambiguous `times`, or None if they do not determine it."""
    numbers = map(_remove_thousands_separators, times)
    unambiguous = "".join(number for number in numbers if not AMBIGUOUS_NUMBER.fullmatch(number))
    if "," in unambiguous:
        return ","
    return "." if "." in unambiguous or units == {"s"} else None


def _parse_row_times(row: dict[str, str], units: dict[str, str], separator: str | None) -> tuple[int, int] | None:
    if not (row["start"] or row["end"]):
        return None
    return _validate_interval(*(_parse_time_us(row[name], units[name], separator) for name in ("start", "end")))


def _remove_thousands_separators(text: str) -> str:
    """Only where the separators are unambiguous: 1 250, 1,250.5 and 1.250.000."""
    match = THOUSANDS.fullmatch(text)
    return text.replace(match[1], "") if match and not AMBIGUOUS_NUMBER.fullmatch(text) else text


def _parse_time_us(text: str, unit: str, separator: str | None) -> int:
    if AMBIGUOUS_NUMBER.fullmatch(text) and (separator is None or separator not in text):
        raise TvtaError(f"the time '{text}' is ambiguous; write times without a thousands separator")
    number = _remove_thousands_separators(text).replace(",", ".")
    if unit == "s" and (clock := CLOCK_TIME.fullmatch(number)):
        hours, minutes, seconds = map(Decimal, clock.groups("0"))
        number = str(3600 * hours + 60 * minutes + seconds)
    if not NUMBER.fullmatch(number):
        raise TvtaError(f"'{text}' is not a time; write a decimal number of {unit}")
    time_us = round(Decimal(number) * Decimal(str(UNIT_US[unit])))
    if abs(time_us) >= 2**61:
        raise TvtaError(f"the time '{text}' is too large to be in {unit}; name the column for its unit")
    return time_us


def _validate_interval(start_us: int, end_us: int) -> tuple[int, int]:
    if end_us < start_us:
        raise TvtaError("the label ends before it starts")
    return start_us, end_us


def _parse_split(text: str) -> Split | None:
    if text and text.lower() not in SPLIT_NAMES:
        raise TvtaError(f"no split is named '{text}'; use {', '.join(SPLITS)}")
    return SPLIT_NAMES.get(text.lower())
