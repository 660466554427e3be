"""AEDAT4, Prophesee DAT and Event Stream files, decoded by faery."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tvta.errors import TruncatedFileError, TvtaError
from tvta.events import EventReader, Events, ReadOptions
from tvta.io.raw import MAX_SENSOR
from tvta.io.streams import choose_stream
from tvta.parsing.orientation import SensorSize

MICROSECONDS = ReadOptions(time_unit="us")
DAT_EVENT_BYTES = 8
AEDAT, AEDAT4 = b"#!AER-DAT", b"#!AER-DAT4.0\r\n"
INDEX_POSITION_SLOT = 6  # of the second field in the FlatBuffer of an AEDAT4 file's header


@contextmanager
def _convert_errors(error_type: type[TvtaError], cause: str) -> Iterator[None]:
    try:
        yield
    except (TvtaError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # faery raises `Exception`, and its Rust panics are `BaseException`
        raise error_type(f"{cause} ({error})") from error


def read_event_stream(path: Path, options: ReadOptions) -> Iterator[Events | SensorSize]:
    import faery

    with _convert_errors(TvtaError, "not a readable Event Stream recording"):
        packets = faery.events_stream_from_file(path, file_type="es")
        yield SensorSize(*packets.dimensions())
        yield from EventReader(MICROSECONDS).read_all(packets)


def read_dat(path: Path, options: ReadOptions) -> Iterator[Events | SensorSize]:
    """Uses faery's decoder, because its streams accept only the type "cd", which older files call "2d"."""
    import faery

    header_bytes = _count_dat_header_bytes(path)
    if not header_bytes:
        raise TvtaError("not a Prophesee DAT file, as it has no header; a table needs the suffix .csv or .txt")
    with _convert_errors(TvtaError, "not a readable DAT recording"):
        decoder: Any = faery.extension.dat.Decoder(path, tuple(MAX_SENSOR), "dat2")
    with decoder, _convert_errors(TruncatedFileError, "damaged"):
        if decoder.event_type == "trigger":
            raise TvtaError("contains external triggers, not a sensor's events; use the file that ends in _cd.dat")
        if decoder.dimensions != MAX_SENSOR:
            yield SensorSize(*decoder.dimensions)
        packets = ({"t": each["t"], "x": each["x"], "y": each["y"], "p": each["payload"] > 0} for each in decoder)
        yield from EventReader(MICROSECONDS).read_all(packets)
    if (path.stat().st_size - header_bytes - 2) % DAT_EVENT_BYTES:  # 2 bytes contain the events' type and size
        raise TruncatedFileError("truncated in the middle of an event")


def _count_dat_header_bytes(path: Path) -> int:
    byte_count = 0
    with path.open("rb") as file:
        while (line := file.readline(4096)).startswith(b"%") and line.decode(errors="replace").strip().isprintable():
            byte_count += len(line)
    return byte_count


def reject_old_aedat(magic: bytes) -> None:
    """`magic` is a file's first 12 bytes. No maintained library decodes AEDAT 2 and 3 for every sensor."""
    if magic.startswith(AEDAT) and not AEDAT4.startswith(magic):
        version = magic[len(AEDAT) :].decode("ascii", "replace")
        fix = "convert it to AEDAT4 with iniVation's DV, or use v2e's --dvs_text"
        raise TvtaError(f"AEDAT {version} is not supported; {fix}")


def read_aedat(path: Path, options: ReadOptions) -> Iterator[Events | SensorSize]:
    import faery

    with _convert_errors(TvtaError, "not a readable AEDAT4 recording"):
        try:
            decoder = faery.extension.aedat.Decoder(path)
        except Exception:
            index_offset = _read_index_offset(path)
            if not 0 < index_offset < path.stat().st_size:
                raise
        else:
            yield from _read_track(decoder, options.stream)
            return
        # faery rejects a file that is truncated inside the index after its packets, but opens one without an index.
        with tempfile.TemporaryDirectory() as directory:
            copy = shutil.copyfile(path, Path(directory) / path.name)
            os.truncate(copy, index_offset)
            yield from _read_track(faery.extension.aedat.Decoder(copy), options.stream)
    raise TruncatedFileError("truncated or damaged in the index that follows its last packet")


def _read_index_offset(path: Path) -> int:
    """From the header, which follows the version line and its own length. -1 if there is no index."""
    from flatbuffers import number_types, table

    with path.open("rb") as file:
        if file.read(len(AEDAT4)) != AEDAT4:
            return -1
        length = int.from_bytes(file.read(4), "little")
        if not 0 < length < path.stat().st_size - file.tell():
            return -1
        header = file.read(length)
    root = table.Table(header, int.from_bytes(header[:4], "little"))
    return int(root.GetSlot(INDEX_POSITION_SLOT, -1, number_types.Int64Flags))


def _read_track(decoder: Any, stream: str | None) -> Iterator[Events | SensorSize]:
    with decoder:
        tracks = _list_event_tracks(decoder)
        if not tracks:
            raise TvtaError("no events: it contains only frames, IMU samples or triggers")
        selected = tracks[choose_stream(tracks, stream)]
        yield SensorSize(*selected.dimensions)
        with _convert_errors(TruncatedFileError, "truncated or damaged"):
            packets = (packet for track, packet in decoder if track.id == selected.id)
            yield from EventReader(MICROSECONDS).read_all(packets)


def _list_event_tracks(decoder: Any) -> dict[str, Any]:
    """Each track, keyed by its id and, if the file declares it, its camera's name: `0/DAVIS346_00000002`."""
    cameras = {
        track.name: f"/{info.attributes['source'].value}"
        for root in decoder.description()
        for track in root.nodes
        for info in track.nodes
        if "source" in info.attributes
    }
    tracks = sorted((track for track in decoder.tracks() if track.data_type == "events"), key=lambda track: track.id)
    return {f"{track.id}{cameras.get(str(track.id), '')}": track for track in tracks}
