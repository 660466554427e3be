"""`tvta data simulate`: the simulated events of videos, as an array or as files."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TruncatedFileError, TvtaError, error_context
from tvta.events import EventReader, Events, ReadOptions
from tvta.io.dvs import DvsConfig
from tvta.io.video import is_video, simulate_video
from tvta.parsing.columns import MAX_SIDE_PX
from tvta.parsing.orientation import SensorSize
from tvta.util.log import track_progress
from tvta.util.storage import require_empty_directory, write_atomically, write_record

SIMULATION_RECORD = "tvta-simulation.json"
EVENT_DTYPE = np.dtype([("t", "<i8"), ("x", "<u2"), ("y", "<u2"), ("p", "u1")])


def simulate_events(
    video: Path | str,
    sensor: tuple[int, int] | str | None = None,
    *,
    rotate: int = 0,
    flip: str | None = None,
    invert_polarity: bool = False,
    **parameters: Any,
) -> NDArray:
    """The events of `video`, as one structured array of t (in microseconds since the first frame), x, y and p.

    The frames are scaled to fit `sensor`, which is (width, height) or "WxH", and are then oriented as in `ReadOptions`.
    `parameters` are fields of `DvsConfig`, such as `contrast` and `seed`. Raises `TvtaError` for a damaged file or a
    parameter that is out of range.
    """
    options = ReadOptions(rotate=rotate, flip=flip, invert_polarity=invert_polarity)
    chunks = _simulate_chunks(Path(video), _parse_sensor(sensor), DvsConfig(**parameters), options)
    return Events.concatenate(list(chunks)).to_array()


def simulate_videos(
    videos: Sequence[Path | str],
    out: Path | str,
    sensor: tuple[int, int] | str | None = None,
    *,
    rotate: int = 0,
    flip: str | None = None,
    invert_polarity: bool = False,
    **parameters: Any,
) -> dict[Path, int]:
    """Write one .npy file for each of `videos` into the new or empty directory `out`. Returns their event counts.

    The files keep the videos' paths below their common directory. The other arguments are those of `simulate_events`.
    Raises `TvtaError`, and writes nothing, if any video fails.
    """
    out, size, config = Path(out), _parse_sensor(sensor), DvsConfig(**parameters)
    orientation: dict[str, Any] = {"rotate": rotate, "flip": flip, "invert_polarity": invert_polarity}
    options = ReadOptions(**orientation)
    video_by_output = _assign_output_paths([Path(video) for video in videos])
    require_empty_directory(out)
    event_counts = {}
    with write_atomically(out) as staging_directory:
        for relative_path, video in track_progress(video_by_output.items(), "Simulating"):
            chunks = _simulate_chunks(video, size, config, options)
            event_counts[out / relative_path] = _write_npy(staging_directory / relative_path, chunks)
        record = {"format_version": 1, "sensor": size, **orientation, **asdict(config)}
        write_record(staging_directory / SIMULATION_RECORD, record)
    return event_counts


def is_simulated(path: Path) -> bool:
    """Whether the recording at `path` is a video, or a .npy file in a directory that `simulate_videos` wrote."""
    if path.suffix == ".npy":
        return any((directory / SIMULATION_RECORD).is_file() for directory in path.resolve().parents)
    return is_video(path)


def _parse_sensor(sensor: tuple[int, int] | str | None) -> SensorSize | None:
    if sensor is None:
        return None
    sides: Any = sensor
    if isinstance(sensor, str) and (match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", sensor.lower())):
        sides = int(match[1]), int(match[2])
    is_pair = isinstance(sides, tuple | list) and len(sides) == 2
    if not is_pair or not all(isinstance(side, Integral) and 1 <= int(side) <= MAX_SIDE_PX for side in sides):
        raise TvtaError(f"sensor must be WxH, such as 346x260, with sides from 1 to {MAX_SIDE_PX}, not {sensor!r}")
    return SensorSize(int(sides[0]), int(sides[1]))


def _simulate_chunks(
    video: Path, sensor: SensorSize | None, config: DvsConfig, options: ReadOptions
) -> Iterator[Events]:
    event_count = 0
    with error_context(video):
        try:
            items = simulate_video(video, sensor, config)
            reader = EventReader(options)
            reader.fit_sensor(items)  # consumes only the first item, which is the size
            for events in reader.read_all(items):
                event_count += len(events)
                yield events
        except TruncatedFileError as error:
            raise TvtaError(f"{error}; copy it again, or use its intact frames with `tvta data import`") from error
        if not event_count:
            raise TvtaError(f"no events at contrast {config.contrast}; pass a lower contrast")


def _assign_output_paths(videos: list[Path]) -> dict[Path, Path]:
    """Each video, keyed by its output path relative to the output directory."""
    if not videos:
        raise TvtaError("no videos; pass at least one")
    absolute_paths = [Path(os.path.normpath(video.absolute())) for video in videos]
    common_directory = os.path.commonpath([path.parent for path in absolute_paths])
    video_by_output: dict[Path, Path] = {}
    video_by_key: dict[str, Path] = {}
    for video, absolute_path in zip(videos, absolute_paths, strict=True):
        if not video.is_file():
            raise TvtaError(f"{video}: " + ("not a file; pass video files" if video.exists() else "no such file"))
        output_path = absolute_path.relative_to(common_directory).with_suffix(".npy")
        key = str(output_path).casefold()  # some file systems ignore case
        if key in video_by_key:
            raise TvtaError(f"{video}: would be written to {output_path}, as would {video_by_key[key]}; rename one")
        video_by_key[key] = video_by_output[output_path] = video
    return video_by_output


def _write_npy(path: Path, chunks: Iterable[Events]) -> int:
    """Write one chunk at a time, and return the event count. NumPy pads the header, so its size is constant."""
    header = {"descr": EVENT_DTYPE.descr, "fortran_order": False}
    event_count = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header | {"shape": (0,)})
        for events in chunks:
            file.write(events.to_array().astype(EVENT_DTYPE).tobytes())
            event_count += len(events)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (event_count,)})
    return event_count
