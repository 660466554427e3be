"""Events in one canonical form, and conversion to it from arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.jit.compiler import run_pass
from tvta.jit.language import INDEX, Arguments, Variable, maximum, minimum, vector_loop
from tvta.jit.loops import LANES
from tvta.parsing.columns import MAX_SIDE_PX, parse_column_list
from tvta.parsing.orientation import FLIPS, ROTATIONS, PixelTransform, SensorSize
from tvta.parsing.table import TableParser
from tvta.parsing.timestamps import UNIT_US

# Freeing one 4 MiB block raises glibc's mmap threshold. Below it, each clip's arrays would be unmapped when freed, and
# the next clip's page faults would take longer than the front end.
np.empty(4 << 20, np.uint8)


@dataclass(frozen=True)
class ReadOptions:
    """The user's description of a recording's format, and of the camera's orientation and polarity."""

    columns: str | None = None  # the field of each column, in order, such as "x,y,p,t"; "_" skips one
    time_unit: str | None = None  # "ns", "us", "ms" or "s"
    stream: str | None = None  # the table, group, topic or track, in a file that contains several
    rotate: int = 0  # degrees clockwise
    flip: str | None = None  # the coordinate that is reversed after the rotation: "x" or "y"
    invert_polarity: bool = False

    def __post_init__(self) -> None:
        for name in ("columns", "time_unit", "stream"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TvtaError(f"{name} must be one string, not {value!r}")
        choices = {"time_unit": (None, *UNIT_US), "rotate": ROTATIONS, "flip": FLIPS, "invert_polarity": (False, True)}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                listed = ", ".join(str(choice) for choice in allowed if choice is not None)
                raise TvtaError(f"{name} must be one of {listed}, not {value!r}")
        if self.columns is not None:
            parse_column_list(self.columns)

    @property
    def moves_pixels(self) -> bool:
        return bool(self.rotate or self.flip)


class Roi(NamedTuple):
    """A region of the sensor, in pixels from its top left corner."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def from_values(cls, *values: int | str) -> "Roi":
        """Raises `TvtaError` unless `values` are the x, y, width and height of a region that overlaps a sensor."""
        try:
            roi = cls(*map(int, values))
        except (TypeError, ValueError, OverflowError) as error:
            raise TvtaError("a region needs the form X,Y,W,H, in integer pixels") from error
        # x and y may be negative, as they are in the detected ROI of a mouth near the sensor's edge.
        if min(roi.x + roi.width, roi.y + roi.height, roi.width, roi.height) < 1 or max(roi) > MAX_SIDE_PX:
            raise TvtaError(f"the region {tuple(roi)} must lie on the sensor, with W and H from 1 to {MAX_SIDE_PX}")
        return roi

    def contains(self, other: "Roi") -> bool:
        """Whether all of `other` lies in this region."""
        dx, dy = other.x - self.x, other.y - self.y
        return 0 <= dx <= self.width - other.width and 0 <= dy <= self.height - other.height

    def intersect(self, other: "Roi") -> "Roi":
        """The result's width or height is 0 if the regions are disjoint."""
        left, top = max(self.x, other.x), max(self.y, other.y)
        right = min(self.x + self.width, other.x + other.width)
        bottom = min(self.y + self.height, other.y + other.height)
        return Roi(left, top, max(0, right - left), max(0, bottom - top))


def parse_roi(roi: Iterable[int] | str | None) -> Roi | Literal["auto"] | None:
    """Validate a caller's `roi`: None, "auto", "X,Y,W,H" or four integers. Raises `TvtaError` for any other value."""
    if roi is None:
        return None
    if isinstance(roi, str) and roi == "auto":
        return "auto"
    if not isinstance(roi, Iterable):
        raise TvtaError(f"roi must be 'auto' or have the form X,Y,W,H, not {roi!r}")
    return Roi.from_values(*(roi.split(",") if isinstance(roi, str) else roi))


class Bounds(NamedTuple):
    """The time range and the bounding box of some events."""

    first_us: int
    last_us: int  # inclusive
    box: Roi

    def contains(self, other: "Bounds") -> bool:
        return self.first_us <= other.first_us and other.last_us <= self.last_us and self.box.contains(other.box)


@dataclass(frozen=True)
class Events:
    """Columns with one element per event, in any order."""

    t_us: NDArray[np.int64]
    x: NDArray[np.int32]
    y: NDArray[np.int32]
    on: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.t_us)

    def __getitem__(self, index: slice | NDArray) -> "Events":
        return Events(self.t_us[index], self.x[index], self.y[index], self.on[index])

    @staticmethod
    def allocate(count: int) -> "Events":
        """`count` uninitialized events, for a kernel to fill."""
        t_us, on = np.empty(count, np.int64), np.empty(count, np.bool_)
        return Events(t_us, np.empty(count, np.int32), np.empty(count, np.int32), on)

    @staticmethod
    def concatenate(parts: Sequence["Events"]) -> "Events":
        if len(parts) == 1:
            return parts[0]
        return Events(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def is_inside(self, roi: Roi) -> NDArray[np.bool_]:
        return (self.x >= roi.x) & (self.x < roi.x + roi.width) & (self.y >= roi.y) & (self.y < roi.y + roi.height)

    def compute_bounds(self) -> Bounds:
        """Raises `TvtaError` if there are no events."""
        if not len(self):
            raise TvtaError("no events")
        limits = np.empty(6, np.int64)
        run_pass(_find_bounds, **self.to_kernel_arguments(), limits=limits)
        first_us, last_us, left, right, top, bottom = limits.tolist()
        return Bounds(first_us, last_us, Roi(left, top, right + 1 - left, bottom + 1 - top))

    def to_kernel_arguments(self) -> dict[str, Any]:
        """The columns by name, and their `count`. Each is contiguous and has its declared dtype.

        Raises `TvtaError` if they differ in length, since a kernel would then read past the end of one.
        """
        t_us, on = np.ascontiguousarray(self.t_us, np.int64), np.ascontiguousarray(self.on, np.bool_)
        x, y = np.ascontiguousarray(self.x, np.int32), np.ascontiguousarray(self.y, np.int32)
        if not t_us.shape == x.shape == y.shape == on.shape == (len(self.t_us),):
            raise TvtaError("t_us, x, y and on must each contain one number per event")
        return {"t_us": t_us, "x": x, "y": y, "on": on, "count": len(t_us)}

    def to_kernel_outputs(self) -> dict[str, NDArray]:
        """The columns of `empty` events, by the names under which kernels fill them."""
        return {"new_t_us": self.t_us, "new_x": self.x, "new_y": self.y, "new_on": self.on}

    def to_array(self) -> NDArray:
        """A structured array of t in microseconds, x, y and p."""
        return as_records(list(vars(self).values()))


NO_EVENTS = Events.allocate(0)


def _find_bounds(a: Arguments) -> None:
    """`limits` receives the minimum and the maximum of t, of x and of y."""
    for column_index, column in enumerate((a.t_us, a.x, a.y)):
        lowest, highest = (Variable(column.load().repeat(LANES)) for _ in range(2))
        for index, lanes in vector_loop(a.count, LANES):
            values = column.load(index, lanes).repeat(LANES)
            lowest.value = minimum(lowest.value, values)
            highest.value = maximum(highest.value, values)
        a.limits.store(2 * column_index, lowest.value.reduce("smin").to(INDEX))
        a.limits.store(2 * column_index + 1, highest.value.reduce("smax").to(INDEX))


def as_records(columns: Sequence[NDArray]) -> NDArray:
    """A structured array of the columns t, x, y and p."""
    fields = [(name, column.dtype) for name, column in zip("txyp", columns, strict=True)]
    return np.asarray(np.rec.fromarrays(columns, fields))


def read_npy(path: Path, options: ReadOptions = ReadOptions()) -> Events:
    """One whole clip. Raises `TvtaError` if the file is damaged, or as `as_events` does."""
    return as_events(load_npy(path), options)


def load_npy(path: Path) -> NDArray:
    try:  # mapped, so that a header that overstates the length allocates no memory
        return np.lib.format.open_memmap(str(path), mode="r")
    except OSError as error:
        raise TvtaError(f"cannot be read ({error.strerror})") from error
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise TvtaError("not a complete .npy file of numbers (truncated, pickled or another format)") from error


def as_events(array: Any, options: ReadOptions = ReadOptions()) -> Events:
    """One whole clip, from a structured array, an N x 4 array, a data frame or a dict of columns.

    Raises `TvtaError` if it is not events, or if its columns or its time unit are ambiguous.
    """
    if isinstance(array, Events) and options == ReadOptions():
        return array
    return EventReader(options).read_clip(array)


class EventReader:
    """Parses and orients the successive packets of one recording or stream."""

    def __init__(
        self, options: ReadOptions = ReadOptions(), sensor: tuple[int, int] | None = None, time_offset: float = 0
    ) -> None:
        """`sensor` is the declared (width, height), if any. `time_offset` is added to each timestamp, in its unit."""
        self._options = options
        self._parser = TableParser(options.columns, options.time_unit, time_offset)
        self._transform = PixelTransform(options.rotate, options.flip, sensor) if options.moves_pixels else None

    def read(self, packet: Any) -> Events:
        """The next packet of a stream, in any form that `as_events` accepts. The result may be empty.

        Float timestamps are deferred to a later call until their values determine their unit.
        """
        return self._orient_events(self._parse_packet(packet, can_defer=True))

    def read_clip(self, clip: Any) -> Events:
        """A whole recording in one array."""
        events = self._parse_packet(clip)
        self.finish()
        self.fit_sensor([events])
        return self._orient_events(events)

    def read_all(self, packets: Iterable[Any]) -> Iterator[Events]:
        """A whole recording, in non-empty chunks. The first are buffered until the time unit check is complete."""
        buffered = []
        for packet in filter(_has_events, packets):
            buffered.append(self._orient_events(self._parse_packet(packet)))
            if self._parser.unit_check.is_complete:
                yield from filter(len, buffered)
                buffered.clear()
        self.finish()
        yield from filter(len, buffered)

    def finish(self) -> None:
        """Mark the end of the recording. Raises `TvtaError` if its clock is stopped or its time unit is ambiguous."""
        self._parser.clock_check.require_running_clock()
        self._parser.unit_check.finish()

    def fit_sensor(self, items: Iterable[Events | SensorSize]) -> None:
        """Determine the sensor's size before reading: the first declared in `items`, or one that contains them all."""
        for item in items:
            if isinstance(item, SensorSize):
                self._transform = PixelTransform(self._options.rotate, self._options.flip, item)
                return
            if self._transform:
                self._transform.fit_sensor(item.x, item.y)

    def _parse_packet(self, packet: Any, can_defer: bool = False) -> Events:
        """The result shares no memory with `packet`, unless that is already `Events`."""
        if isinstance(packet, Events):
            self._parser.clock_check.add_events(packet.t_us, packet.x, packet.y)
            return packet
        columns = self._parser.parse_table(packet, can_defer)
        return Events(*columns) if columns else NO_EVENTS

    def _orient_events(self, events: Events) -> Events:
        if self._transform:
            events = Events(events.t_us, *self._transform.transform_pixels(events.x, events.y), events.on)
        return replace(events, on=~events.on) if self._options.invert_polarity else events


def _has_events(packet: Events | NDArray | Mapping[str, NDArray]) -> bool:
    return all(map(len, packet.values())) if isinstance(packet, Mapping) else len(packet) > 0
