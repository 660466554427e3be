"""A table's layout, from its first lines: the first row, the separator and the columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tvta.errors import TvtaError
from tvta.parsing.columns import (
    BRACKETS,
    COLUMNS_HINT,
    FIELDS,
    Columns,
    choose_columns,
    infer_columns_from_names,
    parse_column_list,
    parse_column_name,
    parse_time_unit,
)

SEPARATORS = (";", "\t", "|", ",", None)  # None is any run of spaces. A comma may be a decimal mark.
NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?|[-+]?(nan|inf)|true|false|on|off", re.IGNORECASE)
COMMENT = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A|#)|##+ |%|//)")  # not #N/A or #REF!, a spreadsheet's errors
PHRASE = re.compile(rf"[^\s,;|()\[\]]+(?:\s?(?:{BRACKETS}))?")  # a word, with any remark in brackets after it
AMBIGUOUS_WORDS = ("on", "columns", "rows", "times")  # not field names when in a sentence
SENTENCE_WORDS = ("the", "of", "by", "from", "in", "with", "for", "and", "is", "this", "index", "to")


@dataclass(frozen=True)
class TableLayout:
    first_line: int  # counted from 0
    separator: str | None
    width: int
    columns: Columns | None  # None if they are to be inferred from the values


def detect_layout(lines: Sequence[str], column_list: str | None) -> TableLayout:
    """`column_list` is the value of --columns. Raises `TvtaError` for a header that is not recognized."""
    first, separator = _find_first_row(lines)
    row = split_cells(lines[first], separator)
    width = len(row)
    if _is_numbering(row):  # pandas names unnamed columns 0, 1, 2, 3
        first += 1
    preamble_indexes = [index for index in range(first) if lines[index].strip(' \n\t;,|"')]
    for index in reversed(preamble_indexes):
        if names := _parse_header_names(lines[index], width):
            columns = choose_columns(tuple(names), column_list)
            return _apply_unit_row(TableLayout(index + 1, separator, width, columns), lines)
    if column_list:
        return TableLayout(first, separator, width, parse_column_list(column_list, [""] * width))
    preamble = [lines[index] for index in preamble_indexes]
    if described := HeaderComments(preamble).infer_columns(width):
        return TableLayout(first, separator, width, described)
    _reject_unknown_header(preamble, separator, width)
    return TableLayout(first, separator, width, None)


def split_cells(line: str, separator: str | None) -> list[str]:
    """Without trailing empty cells. A separator inside quotes or brackets is ignored."""
    if separator is None:
        cells = re.findall(rf'(?:"[^"]*"|\s?(?:{BRACKETS})|\S)+', line)
    else:
        escaped = re.escape(separator)
        cells = re.findall(rf'((?:"[^"]*"|{BRACKETS}|[^{escaped}])*){escaped}', line.rstrip("\n") + separator)
    cells = [cell.strip().strip('"').strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_first_row(lines: Sequence[str]) -> tuple[int, str | None]:
    has_header = False
    for index, line in enumerate(lines):
        for separator in () if COMMENT.match(line) else SEPARATORS:
            if _is_row(split_cells(line, separator), separator, has_header):
                return index, separator
        has_header |= any(infer_columns_from_names(_split_names(line, separator)) for separator in SEPARATORS)
    raise TvtaError("no events: it starts with no row that has a number each for t, x, y and p")


def _is_row(row: Sequence[str], separator: str | None, has_header: bool) -> bool:
    """A row with one invalid cell is still a row, so that it is reported and not skipped as a title."""
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in row)
    if len(row) < len(FIELDS) or numbers < len(FIELDS) - 1:
        return False
    words = sum(map(bool, row)) - numbers
    is_sentence = separator is None and row[0].rstrip(":").isalpha() and not NUMBER.fullmatch(row[0])
    return has_header or (words < 3 and not is_sentence)


def _is_numbering(row: Sequence[str]) -> bool:
    numbers = [cell for cell in row if cell]
    return numbers == [str(index) for index in range(len(numbers))]


def _split_names(line: str, separator: str | None) -> list[str]:
    return split_cells(line.lstrip(" ").lstrip("#%/"), separator)


def _parse_header_names(line: str, width: int) -> list[str] | None:
    """The header's separator may differ from the rows'. A comment is a header only if it has `width` cells."""
    for separator in SEPARATORS:
        names = _split_names(line, separator)
        columns = infer_columns_from_names(names)
        if columns and (len(names) == width or not (COMMENT.match(line) or names[0].endswith(":"))):
            return names
    return None


def _apply_unit_row(layout: TableLayout, lines: Sequence[str]) -> TableLayout:
    """Some programs write the units on a separate line below the names."""
    assert layout.columns
    row, t = split_cells(lines[layout.first_line], layout.separator), layout.columns.positions[0]
    unit = parse_time_unit(row[t]) if t < len(row) else None
    if not unit and set(row) != {"-"}:
        return layout
    columns = layout.columns._replace(time_unit=unit or layout.columns.time_unit)
    return TableLayout(layout.first_line + 1, layout.separator, layout.width, columns)


class HeaderComments:
    """Comments and titles, which may list the columns: "# Format is time (float s), x, y, polarity (0=off, 1=on)"."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.lines = lines
        words = set(re.findall(r"[a-z]+", " ".join(lines).lower()))
        rows_are_pixels = "row" in words and words & {"col", "column"} and "y" not in words
        self._ambiguous_words = AMBIGUOUS_WORDS if rows_are_pixels else (*AMBIGUOUS_WORDS, "row", "column")

    def infer_columns(self, width: int) -> Columns | None:
        """From the last line that lists them. Raises `TvtaError` if none does, and yet y comes before x."""
        for line in reversed(self.lines):
            if columns := self._parse_line(line, width):
                return columns
        fields = [
            meaning.field for meaning in map(parse_column_name, self._find_field_names(" ".join(self.lines))) if meaning
        ]
        if "x" in fields and "y" in fields[: fields.index("x")]:
            raise TvtaError(f"the lines above the rows may put y before x; {COLUMNS_HINT}")
        return None

    def _parse_line(self, line: str, width: int) -> Columns | None:
        if width == len(FIELDS):
            names = self._find_field_names(line)
            return infer_columns_from_names(names) if len(names) == width else None
        # With additional columns, only commas determine the positions.
        clauses = [self._find_field_names(clause) for clause in split_cells(line, ",")]
        is_list = len(clauses) == width and all(len(clause) <= 1 for clause in clauses)
        return infer_columns_from_names(["".join(clause) for clause in clauses]) if is_list else None

    def _find_field_names(self, text: str) -> list[str]:
        phrases = PHRASE.findall(re.sub(r"\d x \d", " ", text))  # the x in "346 x 260" is not a column
        names = filter(parse_column_name, phrases)
        return [name for name in names if name.strip("#%:.").lower() not in self._ambiguous_words]


def _reject_unknown_header(preamble: Sequence[str], separator: str | None, width: int) -> None:
    """Values cannot distinguish x from y, so a line with a word for each column is never skipped as a title."""
    for line in preamble[-2:]:  # a row of units may follow the names
        for candidate in SEPARATORS:
            names = _split_names(line, candidate)
            is_sentence = candidate is None and any(NUMBER.fullmatch(n) or n.lower() in SENTENCE_WORDS for n in names)
            has_field_name = any(parse_column_name(name) for name in names if name.lower() not in AMBIGUOUS_WORDS)
            may_be_names = len(names) == width and not (is_sentence or _is_numbering(names))
            if may_be_names and (candidate == separator or has_field_name):
                choose_columns(tuple(names), None)
