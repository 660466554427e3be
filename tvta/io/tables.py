"""CSV and other delimited text files."""

import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.events import EventReader, Events, ReadOptions
from tvta.io.headers import COMMENT, TableLayout, detect_layout, split_cells

CHUNK_LINES = 1 << 16
PREAMBLE_LINES = 2000
INSPECTED_ROWS = 200
MAX_LINE_LENGTH = 10_000
POLARITY_WORDS = re.compile(r"\b(?:(true|on)|false|off)\b", re.IGNORECASE)
ROUNDED = re.compile(r"(?<!\d)\d[.,](\d{1,8})e\+(\d+)")  # 1.79800E+15, as a spreadsheet displays a long number
GROUPED = re.compile(r"0|[1-9]\d{0,2}(?:[.,]\d{3})*")  # 23.390, which may be seconds or thousands of microseconds


def read_table(path: Path, options: ReadOptions) -> Iterator[Events]:
    # Only a title can contain non-ASCII characters, so replacing them is harmless.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = iter(lambda: file.readline(MAX_LINE_LENGTH), "")
        preamble = list(islice(lines, PREAMBLE_LINES))
        if any("\0" in line for line in preamble):
            raise TvtaError("not UTF-8 text; save the table as CSV in UTF-8")
        layout = detect_layout(preamble, options.columns)
        time_unit = options.time_unit or (layout.columns and layout.columns.time_unit)
        _reject_rounded_times(preamble, layout, time_unit)
        _reject_grouped_times(preamble, layout, time_unit)
        reader = EventReader(ReadOptions(layout.columns and ",".join(layout.columns.labels), time_unit))
        yield from reader.read_all(_parse_chunks(chain(preamble[layout.first_line :], lines), layout))


def _parse_chunks(lines: Iterator[str], layout: TableLayout) -> Iterator[NDArray]:
    """Each is [rows, columns]: those at `layout.columns.positions`, or all if the columns are not known."""
    number = layout.first_line + 1
    while chunk := list(islice(lines, CHUNK_LINES)):
        try:
            values = _parse_lines(chunk, layout)
        except ValueError as error:
            raise _locate_error(chunk, layout, number) from error
        yield values
        number += len(chunk)


def _parse_lines(lines: list[str], layout: TableLayout) -> NDArray:
    try:
        return _load_rows(lines, layout)
    except ValueError:  # normalization is slow, so it runs only when needed
        rows = (line for line in lines if line.strip(' \n\t;,|"') and not COMMENT.match(line))
        return _load_rows([_normalize_line(row, layout.separator) for row in rows], layout)


def _normalize_line(line: str, separator: str | None) -> str:
    line = POLARITY_WORDS.sub(lambda word: "1" if word[1] else "0", line)
    if separator == ",":  # the quotes stay, as they may enclose a comma
        return re.sub(r", +", ",", line.strip(" \n")).rstrip(",")
    return line.replace('"', "").replace(",", ".").strip(" \n").rstrip(";|\t")


def _load_rows(lines: list[str], layout: TableLayout) -> NDArray:
    indexes = layout.columns.positions if layout.columns else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a chunk that contains only blank lines
        values = np.loadtxt(lines, comments=None, delimiter=layout.separator, usecols=indexes, ndmin=2, quotechar='"')
    if values.size and not indexes and values.shape[1] != layout.width:
        raise ValueError
    return values


def _locate_error(lines: list[str], layout: TableLayout, first_number: int) -> TvtaError:
    for number, line in enumerate(lines, first_number):
        try:
            _parse_lines([line], layout)
        except ValueError:
            return TvtaError(f"line {number} is not one number each for t, x, y and p: {line.strip()[:60]!r}")
    return TvtaError(f"the rows from line {first_number} differ in length")


def _list_time_cells(lines: list[str], layout: TableLayout) -> Iterator[list[tuple[int, str]]]:
    """The cells, with their line numbers, of each column that may contain the times."""
    numbered = list(enumerate(lines, 1))[layout.first_line :][:INSPECTED_ROWS]
    rows = [(number, split_cells(line, layout.separator)) for number, line in numbered if not COMMENT.match(line)]
    for index in layout.columns.positions[:1] if layout.columns else range(layout.width):
        yield [(number, row[index]) for number, row in rows if row[index:] and row[index]]


def _reject_rounded_times(lines: list[str], layout: TableLayout, time_unit: str | None) -> None:
    max_lost_digits = 5 if time_unit == "ns" else 2
    for number, cell in chain.from_iterable(_list_time_cells(lines, layout)):
        match = ROUNDED.fullmatch(cell.lower())
        if match and int(match[2]) - len(match[1]) > max_lost_digits:
            raise TvtaError(f"line {number}: {cell} has lost its last digits; save the times in full")


def _reject_grouped_times(lines: list[str], layout: TableLayout, time_unit: str | None) -> None:
    """With `time_unit`, three decimals are a fraction, unless integers in the column show a thousands separator."""
    for column in _list_time_cells(lines, layout):
        times = [cell for _, cell in column]
        separated = [time for time in times if not time.isdigit()]
        if not separated or not all(map(GROUPED.fullmatch, times)):
            continue
        has_integers = any(time.isdigit() and int(time) for time in times)
        if time_unit not in ("ms", "s") or has_integers:
            fix = "save it with six decimals, or with no separator" + ("" if time_unit else ", or give --time-unit")
            raise TvtaError(f"the time {separated[0]} may be a fraction, or thousands with a separator; {fix}")
