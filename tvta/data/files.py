"""The directory walk that data sets and import sources share. It accounts for every entry, and opens no file."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tvta.io import READERS
from tvta.io.video import VIDEO_SUFFIXES
from tvta.text.names import get_name_key
from tvta.util.storage import list_visible_entries

UNCONFIRMED_DIRECTORY = "_unconfirmed"
UNCONFIRMED_REASON = "unconfirmed clips of `listen --save`; move each one to its word's directory, or to _none"
SYSTEM_FILE_REASON = "a hidden or system file"


@dataclass(frozen=True)
class IgnoredFile:
    """A file, or a whole directory, that is not used."""

    path: Path
    reason: str
    is_error: bool = False  # it may contain clips, so continuing without it would lose data

    def __str__(self) -> str:
        return f"{format_path(self.path)}: {self.reason}"


def walk_directory(
    directory: Path, is_leaf: Callable[[Path], bool], ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path | IgnoredFile]:
    """Yield each file below `directory` in sorted order, and each directory that satisfies `is_leaf`, unopened."""
    try:
        paths = list_visible_entries(directory)
    except OSError as error:
        yield IgnoredFile(directory, f"cannot be read ({error.strerror})", is_error=True)
        return
    yield from (IgnoredFile(path, SYSTEM_FILE_REASON) for path in sorted(set(directory.iterdir()) - set(paths)))
    if not paths:
        yield IgnoredFile(directory, "an empty directory")
    ancestors |= {directory.resolve()}
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises `PermissionError` before Python 3.14)
            yield path
        elif get_name_key(path.name) == UNCONFIRMED_DIRECTORY:
            yield IgnoredFile(path, UNCONFIRMED_REASON)
        elif path.resolve() in ancestors:
            yield IgnoredFile(path, "a link to a parent directory")
        elif os.access(path, os.X_OK) and is_leaf(path):
            yield path
        else:
            yield from walk_directory(path, is_leaf, ancestors)


def contains_recordings(path: Path, include_videos: bool = False) -> bool:
    """Whether `path`, or a file below it, has a recording's suffix.

    A .txt file is usually a note, and a video inside a data set a preview, so neither counts by default.
    """
    suffixes = READERS.keys() - {".txt", *(() if include_videos else VIDEO_SUFFIXES)}
    files = path.rglob("[!.]*") if path.is_dir() else [path]
    return any(file.suffix.lower() in suffixes for file in files)


def format_path(path: Path | str) -> str:
    """`path` as text that is valid in JSON and on any terminal. Bytes that are not UTF-8 are escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")
