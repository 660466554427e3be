"""Hidden staging directories, in which a file or a directory is written before it replaces its target.

A staging directory contains NEW, which is being written; OLD, the directory that NEW has replaced; a record; and a
lock file. The lock is released when the writer exits, so a later process can detect a stale staging directory, and
complete or roll back its replacement.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec

from tvta.util.interrupts import defer_interrupts

NEW, OLD, RECORD, LOCK = "new", "old", "claim", "lock"
NAME_MARKER = ".tvta-draft-"


class StagingRecord(msgspec.Struct):
    """Names are bytes, because a file name need not be valid UTF-8."""

    target: bytes  # a name in the staging directory's parent
    replaceable: list[bytes] = msgspec.field(name="expendable")  # the files in OLD that may be deleted, relative to it


@contextmanager
def open_staging_directory(target: Path, replaceable: list[Path]) -> Iterator[Path]:
    """Yield a new staging directory beside `target`, and remove it afterwards."""
    from filelock import FileLock  # imported late, because inference writes no files

    remove_stale_staging_directories(target.parent)
    record = StagingRecord(os.fsencode(target.name), [os.fsencode(path) for path in replaceable])
    with ExitStack() as cleanup:
        with defer_interrupts():
            directory = Path(tempfile.mkdtemp(prefix=f".{target.name[:50]}{NAME_MARKER}", dir=target.parent))
            cleanup.callback(_remove_staging_directory, directory)
            cleanup.enter_context(FileLock(directory / LOCK, thread_local=False))
            cleanup.callback(_restore_old_files, directory, record)
        try:
            (directory / RECORD).write_bytes(msgspec.json.encode(record))
            yield directory
        finally:
            with defer_interrupts():
                cleanup.close()


def remove_stale_staging_directories(parent: Path) -> None:
    """Remove the staging directories that killed processes left in `parent`."""
    for directory in parent.glob(f".*{NAME_MARKER}*"):
        from filelock import FileLock

        # Skip one that is locked (`Timeout` is an `OSError`), belongs to another user, or has no record yet.
        with suppress(OSError, msgspec.DecodeError):
            record = msgspec.json.decode((directory / RECORD).read_bytes(), type=StagingRecord)
            with defer_interrupts(), FileLock(directory / LOCK, blocking=False):
                _restore_old_files(directory, record)
            _remove_staging_directory(directory)


def _restore_old_files(directory: Path, record: StagingRecord) -> None:
    """Move the contents of OLD back to the target, without the replaceable files if the replacement succeeded."""
    target, old = directory.parent / os.fsdecode(record.target), directory / OLD
    if not old.exists():
        return
    if target.exists() and not (directory / NEW).exists():
        for name in record.replaceable:
            _delete_file(old, Path(os.fsdecode(name)))
    _merge_into(old, target)


def _delete_file(root: Path, relative_path: Path) -> None:
    """Delete a file and any parents that become empty, unless one of its parents is a symbolic link."""
    parents = [root / parent for parent in relative_path.parents[:-1]]
    if any(parent.is_symlink() for parent in parents):
        return
    with suppress(OSError):
        (root / relative_path).unlink()
        for parent in parents:
            parent.rmdir()


def _merge_into(source: Path, target: Path) -> None:
    """Move `source` to `target`, merging directories. A file whose name is in use gets a numeric suffix."""
    if not os.path.lexists(target):
        source.rename(target)
    elif source.is_dir() and target.is_dir() and not source.is_symlink():
        for entry in list(source.iterdir()):
            _merge_into(entry, target / entry.name)
        source.rmdir()
    else:
        numbered = (target.with_name(f"{target.name}.{number}") for number in count(1))
        source.rename(next(path for path in numbered if not os.path.lexists(path)))


def _remove_staging_directory(directory: Path) -> None:
    if not (directory / OLD).exists():  # otherwise it contains the user's files, which the next write tries to restore
        shutil.rmtree(directory, ignore_errors=True)
