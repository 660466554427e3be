"""A video as a recording: its events are simulated with the default parameters."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import chain
from pathlib import Path

from tvta.events import Events, ReadOptions
from tvta.io.dvs import DvsConfig, simulate_frames
from tvta.io.frames import read_frames
from tvta.parsing.orientation import SensorSize

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg")
MAX_CACHED_EVENTS = 1 << 20  # 18 MB
MAX_CACHED_CHUNKS = 1 << 12

# `data import` and `show` make several passes over a recording. This contains the chunks of the most recent video.
_cache: dict[tuple[Path, int, int], list[Events | SensorSize]] = {}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def simulate_video(path: Path, sensor: SensorSize | None, config: DvsConfig) -> Iterator[Events | SensorSize]:
    """The size of the frames after scaling to fit `sensor`, then their events in chunks."""
    frames = read_frames(path, sensor)
    first_frame = next(frames)
    yield SensorSize(*first_frame.grey.shape[::-1])
    yield from simulate_frames(chain([first_frame], frames), config)


def read_video(path: Path, options: ReadOptions) -> Iterator[Events | SensorSize]:
    """Time 0 is the first frame."""
    status = path.stat()
    key = path.resolve(), status.st_size, status.st_ctime_ns
    if (cached := _cache.get(key)) is not None:
        yield from map(deepcopy, cached)  # a caller may modify its arrays
        return
    chunks: list[Events | SensorSize] | None = []
    event_count = 0
    for events in simulate_video(path, None, DvsConfig()):
        event_count += len(events)
        if chunks is not None and event_count <= MAX_CACHED_EVENTS and len(chunks) < MAX_CACHED_CHUNKS:
            chunks.append(deepcopy(events))
        else:
            chunks = None
        yield events
    _cache.clear()
    if chunks is not None:
        _cache[key] = chunks
