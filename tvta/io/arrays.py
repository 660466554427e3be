"""NumPy's files, and selection of the events among the named arrays of an archive."""

import math
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.events import EventReader, Events, ReadOptions, load_npy
from tvta.io.streams import choose_stream
from tvta.parsing.columns import (
    FIELDS,
    choose_columns,
    infer_columns_from_names,
    is_coordinate,
    is_polarity,
    parse_column_name,
)
from tvta.parsing.table import MAX_COLUMN_COUNT

CHUNK_EVENTS = 1 << 18
SAMPLE_ROWS = 1000
TIME_OFFSET = "t_offset"

LazyArray = Any  # an array that has a shape and a dtype, and is read only as far as it is sliced
Group = dict[str, LazyArray]


def read_npy_file(path: Path, options: ReadOptions) -> Iterator[Events]:
    def map_array() -> NDArray:
        array = np.atleast_1d(load_npy(path))
        return array[0] if array.dtype.names and array.ndim == 2 and len(array) == 1 else array

    # Each chunk has its own memory map, so that the pages of earlier chunks are released.
    return EventReader(options).read_all(map_array()[rows] for rows in _slice_rows(len(map_array())))


def read_npz(path: Path, options: ReadOptions) -> Iterator[Events]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            yield from read_archive({name[:-4]: _ZippedArray(archive, name) for name in members}, options)
    except TvtaError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise TvtaError(f"not a complete .npz file of numbers ({error})") from error


class _ZippedArray:
    """An array that is read sequentially. `np.load` would decompress all of it at once."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        # A compressed member can only seek forwards, so each column of a Fortran array has its own file object.
        self._files: dict[int, IO[bytes]] = defaultdict(lambda: archive.open(member))
        file, formats = self._files[0], np.lib.format
        is_first_version = formats.read_magic(file)[0] == 1
        read_header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)
        self._start = file.tell()

    def __getitem__(self, rows: slice | tuple[()]) -> NDArray:
        """Some rows, or all of the array for `[()]`."""
        if not isinstance(rows, slice):
            return self._read_elements(0, 0, math.prod(self.shape))
        first, stop, _ = rows.indices(self.shape[0])
        count, width = stop - first, math.prod(self.shape[1:])
        if self._is_fortran and width > 1:
            columns = [self._read_elements(index, index * self.shape[0] + first, count) for index in range(width)]
            return np.column_stack(columns)
        return self._read_elements(0, first * width, count * width).reshape(count, *self.shape[1:])

    def _read_elements(self, column: int, first: int, count: int) -> NDArray:
        file = self._files[column]
        file.seek(self._start + first * self.dtype.itemsize)
        return np.frombuffer(file.read(count * self.dtype.itemsize), self.dtype, count)


def read_archive(arrays: Mapping[str, LazyArray], options: ReadOptions) -> Iterator[Events]:
    """Events are one table, or a group with an array for each field. Slashes in a name separate groups."""
    tables = {name: array for name, array in arrays.items() if _is_table(array)} | _collect_groups(arrays)
    if not tables:
        listed = ", ".join(list(arrays)[:8]) or "nothing"
        raise TvtaError(f"must contain a table of events, or a group of t, x, y and p, but has only {listed}")
    candidates = [name for name, table in tables.items() if _is_event_table(table)]
    name = options.stream if options.stream in tables else choose_stream(candidates or tables, options.stream)
    table, offset = tables[name], _find_time_offset(arrays, name)
    if isinstance(table, dict):
        return _read_group(table, offset, options)
    return EventReader(options, time_offset=offset).read_all(table[rows] for rows in _slice_rows(table.shape[0]))


def _is_table(array: LazyArray) -> bool:
    shape: tuple[int, ...] = array.shape or ()
    if array.dtype.names:
        return len(shape) >= 1 and len(array.dtype.names) >= len(FIELDS)
    return len(shape) == 2 and len(FIELDS) <= shape[1] <= MAX_COLUMN_COUNT and array.dtype.kind in "iuf"


def _collect_groups(arrays: Mapping[str, LazyArray]) -> dict[str, Group]:
    groups: dict[str, Group] = defaultdict(dict)
    for path, array in arrays.items():
        group, _, name = path.rpartition("/")
        if array.shape and array.shape[1:] in ((), (1,)) and array.dtype.kind in "biuf" and name != TIME_OFFSET:
            groups[group or "/"][name] = array
    return {name: group for name, group in groups.items() if len(group) >= len(FIELDS)}


def _is_event_table(table: LazyArray | Group) -> bool:
    """False for the poses, bounding boxes and IMU samples that data sets store beside their events."""
    if isinstance(table, dict) or table.dtype.names:
        names = list(table if isinstance(table, dict) else table.dtype.names)
        fields = {meaning.field for meaning in map(parse_column_name, names) if meaning}
        return fields >= set(FIELDS) or infer_columns_from_names(names) is not None
    if not table.shape[0]:
        return False
    columns = table[:SAMPLE_ROWS].T
    has_polarity = any(map(is_polarity, columns))
    return has_polarity and sum(is_coordinate(column) and not is_polarity(column) for column in columns) >= 2


def _find_time_offset(arrays: Mapping[str, LazyArray], name: str) -> float:
    """DSEC and VECtor count t from a `t_offset`, in t's own unit. The one in the nearest ancestor applies."""
    parts = name.strip("/").split("/")
    for depth in range(len(parts), -1, -1):
        offset = arrays.get("/".join([*parts[:depth], TIME_OFFSET]))
        if offset is not None and offset.shape in ((), (1,), (1, 1)) and offset.dtype.kind in "iuf":
            return offset[()].item()
    return 0


def _read_group(group: Group, offset: float, options: ReadOptions) -> Iterator[Events]:
    """A group's arrays are unordered, so --columns applies only if their names are ambiguous."""
    names = tuple(group)
    columns = infer_columns_from_names(names) or choose_columns(names, options.columns)
    arrays = {label: group[names[index]] for label, index in zip(columns.labels, columns.positions, strict=True)}
    lengths = [array.shape[0] for array in arrays.values()]
    if len(set(lengths)) > 1:
        raise TvtaError(f"t, x, y and p differ in length: {lengths}")
    reader = EventReader(ReadOptions(time_unit=options.time_unit or columns.time_unit), time_offset=offset)
    return reader.read_all({label: arrays[label][rows] for label in arrays} for rows in _slice_rows(lengths[0]))


def _slice_rows(length: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK_EVENTS) for start in range(0, length, CHUNK_EVENTS))
