"""Assignment of columns to t, x, y and p: from `--columns`, from their names, or from their values."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.parsing.timestamps import STOPPED_CLOCK, UNIT_US, is_integral

MAX_SIDE_PX = 4096
FIELDS = ("t", "x", "y", "p")
PRIMARY_NAMES = {
    "t": ("t", "ts", "time", "timestamp", "timestamps"),
    "x": ("x", "xs"),
    "y": ("y", "ys"),
    "p": ("p", "ps", "on", "pol", "polarity"),
}
SECONDARY_NAMES = {
    "t": ("times", "stamp", "stamps"),
    "x": ("col", "cols", "column", "columns"),
    "y": ("row", "rows"),
    "p": ("pols", "polarities"),
}
UNIT_NAMES = {
    "ns": ("ns", "nsec", "nsecs", "nanosec", "nanos", "nanosecond", "nanoseconds"),
    "us": ("us", "usec", "usecs", "micros", "microsecond", "microseconds"),
    "ms": ("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"),
    "s": ("s", "sec", "secs", "second", "seconds"),
}
STOP_WORDS = {"event", "events", "ev", "px", "pixel", "pixels", "pos", "position", "coord", "coords", "coordinate"}
STOP_WORDS |= {"addr", "address", "in", "float", "int"}
FIELD_BY_NAME = {name: field for field in FIELDS for name in PRIMARY_NAMES[field] + SECONDARY_NAMES[field]}
UNIT_BY_NAME = {name: unit for unit, names in UNIT_NAMES.items() for name in names}
BRACKETS = r"\([^()]*\)|\[[^\[\]]*\]"
EVENT_TYPE = "type"  # OpenMV's column: 0 and 1 are polarities, and higher values are triggers
OPENMV_COLUMNS = "type,s,ms,us,x,y"
COLUMNS_HINT = "list the field of each column, as in --columns x,y,p,t, with _ for one to skip"


class ColumnMeaning(NamedTuple):
    field: str
    time_unit: str | None = None


class Columns(NamedTuple):
    positions: tuple[int, ...]  # of t, x, y and p, then of any further components of the time
    time_unit: str | None = None  # from the name of t
    labels: tuple[str, ...] = FIELDS  # the canonical name for each of `positions`


def parse_column_name(name: str) -> ColumnMeaning | None:
    """Parse a name such as `x`, `y_px`, `timeStampUs` or `t [ms]`. None unless each of its words is recognized."""
    if name in FIELD_BY_NAME:
        return ColumnMeaning(FIELD_BY_NAME[name])
    words = _split_words(re.sub(rf"{BRACKETS}|@\d+", " ", name))  # faery writes the sensor's size as x@640
    fields = {FIELD_BY_NAME.get(word) for word in words if word not in UNIT_BY_NAME}
    if len(fields) != 1 or (field := fields.pop()) is None:
        return None
    if field != "t":
        return ColumnMeaning(field)
    in_brackets = _split_words(" ".join(re.findall(BRACKETS, name)))
    units = {UNIT_BY_NAME[word] for word in (*words, *in_brackets) if word in UNIT_BY_NAME}
    if len(units) > 1 or (units and any(word.isdigit() for word in in_brackets)):  # such as t [10 us]
        return None
    return ColumnMeaning("t", units.pop() if units else None)


def parse_time_unit(text: str) -> str | None:
    """The time unit that `text` consists of, such as `[ms]`, or None."""
    return UNIT_BY_NAME.get(" ".join(_split_words(text)))


def _split_words(text: str) -> list[str]:
    # A micro sign in Latin-1 text has been read as the replacement character.
    text = re.sub("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}\N{REPLACEMENT CHARACTER}]", "u", text)
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[txy])(?=[A-Z][a-z])", " ", text)  # splits camelCase
    return [word for word in re.findall(r"[^\W_]+", text.lower()) if word not in STOP_WORDS]


def infer_columns_from_names(names: Sequence[str]) -> Columns | None:
    """None unless `names` assign exactly one column to each field."""
    t, x, y, p = (_find_field(names, field) for field in FIELDS)
    if len(t) == len(x) == len(y) == len(p) == 1:
        return Columns((*t, *x, *y, *p), _get_named_unit(names[t[0]]))
    # The time may be split into columns that are named after their units, as in OPENMV_COLUMNS or "sec,nsec".
    components = [(unit, index) for index, name in enumerate(names) if (unit := parse_time_unit(name))]
    polarity_label = "p" if p else EVENT_TYPE
    p = p or [index for index, name in enumerate(names) if name.strip().lower() == EVENT_TYPE]
    if t or not len(x) == len(y) == len(p) == 1 or not 2 <= len(components) == len(dict(components)):
        return None
    units, indexes = zip(*sorted(components, key=lambda component: -UNIT_US[component[0]]), strict=True)
    return Columns((indexes[0], *x, *y, *p, *indexes[1:]), units[-1], (units[0], "x", "y", polarity_label, *units[1:]))


def _find_field(names: Sequence[str], field: str) -> list[int]:
    """The indexes of the `names` for `field`. A primary name takes precedence, so `row` beside `y` is skipped."""
    indexes = [index for index, meaning in enumerate(map(parse_column_name, names)) if meaning and meaning[0] == field]
    return [index for index in indexes if names[index].strip().lower() in PRIMARY_NAMES[field]] or indexes


def parse_column_list(column_list: str, names: Sequence[str] = ()) -> Columns:
    """Parse the value of `--columns`, for a table whose column `names` may be known."""
    entries = column_list.split(",")
    columns = infer_columns_from_names(entries)
    if columns is None:
        raise TvtaError(f"--columns '{column_list}' must name t, x, y and p once each; {COLUMNS_HINT}")
    if not names:
        return columns
    if max(columns.positions) >= len(names):
        raise TvtaError(f"--columns '{column_list}' lists {len(entries)} columns, but there are only {len(names)}")
    if columns.time_unit:
        return columns
    t, x, y, p = columns.positions
    named = infer_columns_from_names(names)
    if named and named.labels != FIELDS and parse_time_unit(names[t]):  # t is only one component of the time
        return named._replace(positions=(named.positions[0], x, y, p, *named.positions[len(FIELDS) :]))
    return columns._replace(time_unit=_get_named_unit(names[t]))


def _get_named_unit(name: str) -> str | None:
    meaning = parse_column_name(name)
    return meaning.time_unit if meaning else None


@lru_cache(maxsize=16)  # called for every clip and every packet
def choose_columns(names: tuple[str, ...], column_list: str | None) -> Columns:
    """Raises `TvtaError` if neither `column_list` nor `names` determines the columns."""
    columns = parse_column_list(column_list, names) if column_list else infer_columns_from_names(names)
    if columns is None:
        listed = ", ".join(names)[:200]
        raise TvtaError(f"the names {listed} do not give one column each to t, x, y and p; {COLUMNS_HINT}")
    return columns


def infer_columns_from_values(array: NDArray) -> Columns:
    """For [events, 4] without names. Raises `TvtaError` unless the values allow exactly one t and one p."""
    if array.shape[1] != len(FIELDS):
        example = f" (OpenMV's are {OPENMV_COLUMNS})" if array.shape[1] == 6 else ""
        raise TvtaError(f"its {array.shape[1]} columns have no names; {COLUMNS_HINT}{example}")
    values = np.ascontiguousarray(array.T)
    can_be_xy = [is_coordinate(column) for column in values]
    can_be_p = [is_polarity(column) for column in values]
    can_be_t = [not can_be_xy[index] or _is_sorted(column) for index, column in enumerate(values)]
    orders = [
        (t, x, y, p)
        for t, x, y, p in permutations(range(4))
        if x < y and can_be_xy[x] and can_be_xy[y] and can_be_t[t] and can_be_p[p] and not can_be_p[t]
    ]
    if not orders and sum(can_be_p) == 2 and not values.any(axis=1).all():
        raise TvtaError(f"{STOPPED_CLOCK.format(0)}; if the column of zeros is not t, {COLUMNS_HINT}")
    if not orders or not all(np.array_equal(values[list(other)], values[list(orders[0])]) for other in orders[1:]):
        raise TvtaError(f"the 4 columns have no names, and their values do not determine their order; {COLUMNS_HINT}")
    return Columns(orders[0])


def is_coordinate(column: NDArray) -> bool:
    return is_integral(column) and float(column.min()) >= 0 and float(column.max()) < MAX_SIDE_PX


def is_polarity(column: NDArray) -> bool:
    off = -1 if column.min() < 0 else 0
    return bool(((column == 1) | (column == off)).all())


def _is_sorted(column: NDArray) -> bool:
    return bool((column[1:] >= column[:-1]).all())
