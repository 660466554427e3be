"""Parsing of in-memory tables of events: structured arrays, N x 4 arrays, data frames and dicts of columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.parsing.columns import EVENT_TYPE, FIELDS, Columns, choose_columns, infer_columns_from_values
from tvta.parsing.time_unit_check import TimeUnitCheck
from tvta.parsing.timestamps import STOPPED_STREAM_EVENTS, UNIT_US, ClockCheck, TimestampConverter, is_integral
from tvta.parsing.unpacking import unpack_columns

MAX_CLIP_EVENTS = 50_000_000
MAX_COLUMN_COUNT = 16
TRIGGER_TYPES = (2, 3, 4, 5)  # in the EVENT_TYPE column
MIN_DISTINCT_INTEGERS = 4  # float timestamps with fewer distinct values may be seconds that happen to be integers
SEVERAL_CLIPS = (
    "these are several clips, not one; pass a list of clips to `predict_many`, or join packets with np.concatenate"
)


class TableParser:
    """Parses the successive tables of one recording, with one column order and one time unit for all of them."""

    def __init__(self, column_list: str | None, time_unit: str | None, time_offset: float = 0) -> None:
        """`time_offset` is added to every timestamp, and has their unit."""
        self._column_list, self._time_unit, self._time_offset = column_list, time_unit, time_offset
        self._unnamed_columns: Columns | None = None
        self._converter = TimestampConverter()
        self._deferred: list[tuple[NDArray, ...]] = []  # the columns of packets whose unit is not yet known
        self.unit_check, self.clock_check = TimeUnitCheck(), ClockCheck()

    def parse_table(self, table: Any, can_defer: bool) -> tuple[NDArray, NDArray, NDArray, NDArray] | None:
        """New arrays of t in microseconds, x, y and whether each event is ON; None if there are no events to return.

        With `can_defer`, events whose unit is ambiguous (such as t = 5.0) are returned with those of a later table.
        """
        columns, arrays = self._select_columns(_normalize_table(table))
        unit = self._time_unit or columns.time_unit
        if len(arrays) > len(FIELDS):
            arrays, unit = _merge_time_components(arrays, columns.labels), columns.time_unit
            if not len(arrays[0]):
                return None
        t, x, y, on = unpack_columns(*arrays)
        if self._time_offset:
            t = t.astype(np.float64 if t.dtype.kind == "f" else np.int64) + self._time_offset
        self.clock_check.add_events(t, x, y)
        if self._deferred:
            t, x, y, on = map(np.concatenate, zip(self._deferred.pop(), (t, x, y, on), strict=True))
        if can_defer and not (unit or self._converter.inferred_unit) and _is_unit_ambiguous(t):
            self._deferred.append((t.copy(), x, y, on))
            return None
        t_us = self._converter.convert_to_us(t, unit)
        if unit is None:
            self.unit_check.add_events(t_us, x, y, is_in_seconds=self._converter.inferred_unit == "s")
        return t_us, x, y, on

    def _select_columns(self, table: dict[str, NDArray] | NDArray) -> tuple[Columns, list[NDArray]]:
        if isinstance(table, dict):
            columns = choose_columns(tuple(table), self._column_list)
            arrays = list(table.values())
        else:
            if self._column_list:
                self._unnamed_columns = choose_columns(("",) * table.shape[1], self._column_list)
            columns = self._unnamed_columns = self._unnamed_columns or infer_columns_from_values(table)
            arrays = list(table.T)
        if max(columns.positions) >= len(arrays):
            raise TvtaError(f"the number of columns changed to {len(arrays)}")
        selected = [arrays[index] for index in columns.positions]
        for name, column in zip(columns.labels, selected, strict=True):
            if column.dtype.kind not in "biuf" or column.size != selected[0].size:
                raise TvtaError(f"{name} is {column.dtype} of shape {column.shape}; expected one number per event")
        return columns, [column.reshape(-1) for column in selected]


def _is_unit_ambiguous(t: NDArray) -> bool:
    is_small_float_array = t.dtype.kind == "f" and len(t) < STOPPED_STREAM_EVENTS
    return is_small_float_array and is_integral(t) and len(np.unique(t)) < MIN_DISTINCT_INTEGERS


def _merge_time_components(arrays: list[NDArray], labels: tuple[str, ...]) -> list[NDArray]:
    """t, x, y and p, without triggers. t is the sum of its components, in the unit of the last."""
    t, x, y, p, *components = arrays
    unit, _, _, polarity_label, *finer_units = labels
    for component, finer_unit in zip(components, finer_units, strict=True):
        ratio = round(UNIT_US[unit] / UNIT_US[finer_unit])
        if not (is_integral(t) and is_integral(component) and 0 <= component.min() <= component.max() < ratio):
            fix = "select one time column and its unit, as in --columns _,t_us,x,y,p"
            raise TvtaError(f"the columns {unit} and {finer_unit} are not components of one timestamp; {fix}")
        t, unit = t.astype(np.int64) * ratio + component.astype(np.int64), finer_unit
    is_trigger = np.isin(p, TRIGGER_TYPES if polarity_label == EVENT_TYPE else ())
    return [column[~is_trigger] for column in (t, x, y, p)]


def _normalize_table(table: Any) -> dict[str, NDArray] | NDArray:
    """The columns by name, or [events, columns] if they have no names."""
    names = list(table if isinstance(table, Mapping) else getattr(table, "columns", ()))  # a dict or a data frame
    if names and all(isinstance(name, str) for name in names):
        columns = {name: np.asarray(table[name]) for name in names}
        _validate_event_count(max(column.size for column in columns.values()))
        return columns
    array = _convert_to_array(table)
    if array.dtype.names:
        _validate_event_count(array.size)
        return {name: array[name] for name in array.dtype.names}
    _validate_event_count(len(array) if array.ndim and array.size else array.size)
    is_matrix = array.ndim == 2 and array.dtype.kind in "iuf"
    if not is_matrix or not len(FIELDS) <= array.shape[1] <= max(len(array), MAX_COLUMN_COUNT):
        raise TvtaError(f"an array of {array.dtype} and shape {array.shape} is not a list of events, one per row")
    return array


def _convert_to_array(table: Any) -> NDArray:
    is_list = isinstance(table, list | tuple) or (getattr(table, "dtype", None) == np.dtype(object) and table.ndim == 1)
    if is_list and len(table) > 1 and _is_clip(table[0]):
        raise TvtaError(SEVERAL_CLIPS)
    try:
        array = np.asarray(table)
    except ValueError as error:
        raise TvtaError("not a list of events, as its rows differ in length") from error
    is_batch = np.squeeze(array).ndim > 1 if array.dtype.names else array.ndim == 3 and array.shape[2] == len(FIELDS)
    if is_batch:
        raise TvtaError(SEVERAL_CLIPS)
    return array


def _is_clip(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.ndim >= (1 if item.dtype.names else 2)
    return isinstance(item, Mapping | Path | str) or hasattr(item, "columns") or hasattr(item, "t_us")


def _validate_event_count(count: int) -> None:
    if not count:
        raise TvtaError("no events")
    if count > MAX_CLIP_EVENTS:
        raise TvtaError(f"contains more than {MAX_CLIP_EVENTS:,} events, the maximum for one clip or packet")
