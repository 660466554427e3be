"""Recordings in any supported format, read in chunks so that a file may be larger than memory."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from numpy.typing import NDArray

from tvta.errors import TruncatedFileError, TvtaError, error_context
from tvta.events import EventReader, Events, ReadOptions
from tvta.io.arrays import read_npy_file, read_npz
from tvta.io.bags import is_bag_directory, read_bag
from tvta.io.faery_files import read_aedat, read_dat, read_event_stream, reject_old_aedat
from tvta.io.hdf5 import read_hdf5
from tvta.io.raw import read_raw
from tvta.io.tables import read_table
from tvta.io.video import VIDEO_SUFFIXES, read_video
from tvta.parsing.orientation import SensorSize
from tvta.util.log import log_warning_once

# If the file declares the sensor's size, a reader yields it before any events.
Reader = Callable[[Path, ReadOptions], Iterator[Events | SensorSize]]

READERS: dict[str, Reader] = {
    **dict.fromkeys((".aedat4", ".aedat"), read_aedat),
    ".raw": read_raw,
    ".dat": read_dat,
    ".es": read_event_stream,
    **dict.fromkeys((".h5", ".hdf5"), read_hdf5),
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_table),
    **dict.fromkeys((".bag", ".db3", ".mcap"), read_bag),
    **dict.fromkeys(VIDEO_SUFFIXES, read_video),
    ".npy": read_npy_file,
    ".npz": read_npz,
}
_TABLE_READERS = (read_hdf5, read_npz, read_npy_file, read_table)
READERS_BY_OPTION: dict[str, tuple[Reader, ...]] = {
    "columns": _TABLE_READERS,
    "time_unit": _TABLE_READERS,
    "stream": (read_hdf5, read_npz, read_aedat, read_bag),
}


def read_events(
    path: Path | str,
    columns: str | None = None,
    time_unit: str | None = None,
    stream: str | None = None,
    *,
    rotate: int = 0,
    flip: str | None = None,
    invert_polarity: bool = False,
) -> NDArray:
    """All the events of a recording, as one structured array of t (in microseconds), x, y and p.

    The options are the fields of `ReadOptions`. Raises `TvtaError` for a file that is damaged or ambiguous.
    """
    options = ReadOptions(columns, time_unit, stream, rotate, flip, invert_polarity)
    with error_context(path):
        return Events.concatenate(list(read_recording(path, options))).to_array()


def read_recording(path: Path | str, options: ReadOptions = ReadOptions(), salvage: bool = False) -> Iterator[Events]:
    """The events of a recording, in non-empty chunks. Its errors do not name the file; `error_context` adds that.

    With `salvage`, a truncated camera file or video yields its intact packets and logs a warning.
    """
    event_count = first_us = last_us = 0
    try:
        for events in _read_oriented_chunks(Path(path), options):
            if not event_count:
                first_us = int(events.t_us[0])
            last_us = int(events.t_us[-1])
            event_count += len(events)
            yield events
    except TruncatedFileError as error:
        if not event_count:
            raise TvtaError(f"{error}, before any complete packet of events") from error
        if not salvage:
            fix = "copy it again, or use its intact part with `tvta show`, `tvta listen` or `tvta data import`"
            raise TvtaError(f"{error}; {fix}") from error
        intact = f"its first {event_count:,} events, which last {(last_us - first_us) / 1e6:.3f} s"
        log_warning_once(f"{path}: {error}; using {intact}; any later events are lost")
    if not event_count:
        raise TvtaError("no events")


def _read_oriented_chunks(path: Path, options: ReadOptions) -> Iterator[Events]:
    read = _select_reader(path)
    for name, readers in READERS_BY_OPTION.items():
        if getattr(options, name) and read not in readers:
            log_warning_once(f"--{name.replace('_', '-')} does not apply to {path.suffix or 'ROS bag'} files")
    format_options = ReadOptions(options.columns, options.time_unit, options.stream)
    reader = EventReader(options)
    if options.moves_pixels:
        with suppress(TruncatedFileError):  # the second pass reports it
            reader.fit_sensor(read(path, format_options))
    return reader.read_all(item for item in read(path, format_options) if isinstance(item, Events))


def _select_reader(path: Path) -> Reader:
    try:
        if is_bag_directory(path):
            return read_bag
        with path.open("rb") as file:
            reject_old_aedat(file.read(12))
    except OSError as error:
        raise TvtaError(f"cannot be read ({error.strerror})") from error
    if path.suffix.lower() not in READERS:
        raise TvtaError(f"not a known type of recording; the suffix must be one of {', '.join(READERS)}")
    return READERS[path.suffix.lower()]
