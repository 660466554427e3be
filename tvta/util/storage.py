"""Atomic writes, and versioned JSON records."""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from tvta.errors import TvtaError
from tvta.util.interrupts import defer_interrupts
from tvta.util.staging import NEW, OLD, RECORD, open_staging_directory, remove_stale_staging_directories

Stored = TypeVar("Stored")
DirectoryType = Literal["run", "bundle"]
RUN_RECORD, BUNDLE_RECORD = "run.json", "manifest.json"
RECORD_BY_TYPE: dict[DirectoryType, str] = {"run": RUN_RECORD, "bundle": BUNDLE_RECORD}
SIGNATURE_SEARCH_BYTES = 200
SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")
NUMPY_SHORT_WRITE = " requested and "  # `np.save` reports a full disk as "9 requested and 3 written", with no errno


class _Versioned(msgspec.Struct):
    format_version: int


@contextmanager
def write_atomically(target: Path, replaces: Collection[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, which replaces `target` if the block raises no exception.

    If `target` is a directory, only its files that `replaces` lists are deleted, and the others stay in it.
    Errors name `target`, never the temporary path.
    """
    resolved = target.resolve()
    replaceable = [path.relative_to(target) for path in replaces]
    staging = None
    try:
        resolved.parent.mkdir(parents=True, exist_ok=True)
        with open_staging_directory(resolved, replaceable) as staging:
            yield staging / NEW
            _sync_files(staging)
            if resolved.is_dir() and (staging / NEW).is_dir():  # a rename cannot replace a non-empty directory
                _require_no_collision(staging / NEW, target, replaceable)
                shutil.copymode(resolved, staging / NEW)
                resolved.rename(staging / OLD)
            (staging / NEW).replace(resolved)
    except OSError as error:  # a failed write names no file, or a temporary one
        if staging and error.filename and not str(error.filename).startswith(str(staging)):
            raise
        cause = error.strerror or f"cannot be written ({error})"
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or NUMPY_SHORT_WRITE in str(error):
            cause = "the disk is full; free some space, or write to another disk"
        raise OSError(error.errno, cause, str(target)) from error
    except TvtaError as error:
        if staging:
            error.args = (str(error).replace(str(staging / NEW), str(target)),)
        raise


def _list_regular_files(path: Path) -> list[Path]:
    return [each for each in (path, *path.rglob("*")) if each.is_file() and not each.is_symlink()]


def _sync_files(staging: Path) -> None:
    """Flush each new file to the disk, and apply the umask's mode, since some libraries create private files."""
    mode = stat.S_IMODE((staging / RECORD).stat().st_mode)  # `os.umask` would change the umask for other threads
    for file in _list_regular_files(staging / NEW):
        if stat.S_IMODE(file.stat().st_mode) != mode:
            file.chmod(mode)
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())


def _require_no_collision(new: Path, target: Path, replaceable: Collection[Path]) -> None:
    for file in _list_regular_files(new):
        name = file.relative_to(new)
        if name not in replaceable and os.path.lexists(target / name):
            raise TvtaError(f"{target / name}: already exists, so nothing was written; move it, or pass a new --out")


def get_cache_directory() -> Path:
    """For files that are slow to create and safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tvta"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Raise `TvtaError` if another process of this user has locked `directory`, which need not exist."""
    from filelock import FileLock, Timeout

    path = get_cache_directory() / "locks" / hashlib.sha256(bytes(directory.resolve())).hexdigest()
    with ExitStack() as cleanup:
        try:
            with defer_interrupts():
                cleanup.enter_context(FileLock(path, blocking=False))
        except Timeout as error:
            raise TvtaError(f"{directory}: another process is writing to it; wait, or choose a new --out") from error
        except OSError:  # the cache directory is not writable
            pass
        yield


def list_visible_entries(directory: Path) -> list[Path]:
    """The sorted entries of `directory`, without hidden files and `SYSTEM_FILES`."""
    return sorted(path for path in directory.iterdir() if path.name[0] != "." and path.name not in SYSTEM_FILES)


def require_empty_directory(directory: Path, replaceable: Collection[str] = ()) -> None:
    """Raise `TvtaError` if `directory` has entries other than `replaceable`, or cannot be replaced atomically."""
    remove_stale_staging_directories(directory.resolve().parent)
    if not directory.exists():
        return
    remove_stale_staging_directories(directory)
    if not directory.is_dir() or {path.name for path in directory.iterdir()} - {".DS_Store", *replaceable}:
        raise TvtaError(f"{directory}: already contains other files; choose a new or empty directory")
    if directory.resolve() == Path.cwd() or os.path.ismount(directory):
        raise TvtaError(f"{directory}: the working directory or a mount point cannot be replaced; pass a subdirectory")


def require_replaceable_file(path: Path, signature: bytes | None = None) -> None:
    """Raise `TvtaError` if `path` exists, unless it is an earlier output: a file with `signature` in its header."""
    if not path.exists():
        return
    if signature and path.is_file():
        with path.open("rb") as file:
            if signature in file.read(SIGNATURE_SEARCH_BYTES):
                return
    cause = "already exists" + (", and was not written by this command" if signature else "")
    raise TvtaError(f"{path}: {cause}; remove it, or choose another name")


def read_verified(path: Path, sha256: str, fix: str) -> bytes:
    """The file's bytes. Raises `TvtaError`, whose message ends in `fix`, if it is missing or its hash differs."""
    return b"".join(_read_verified_chunks(path, sha256, fix, chunk_bytes=-1))  # joining one chunk copies nothing


def verify_checksum(path: Path, sha256: str, fix: str) -> None:
    """Check a file as `read_verified` does, in constant memory."""
    for _ in _read_verified_chunks(path, sha256, fix, chunk_bytes=1 << 18):
        pass


def _read_verified_chunks(path: Path, sha256: str, fix: str, chunk_bytes: int) -> Iterator[bytes]:
    """The hash is compared after the last chunk. If `chunk_bytes` is -1, the whole file is one chunk."""
    if not path.is_file():
        raise TvtaError(f"{path}: missing; {fix}")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(chunk_bytes):
            digest.update(chunk)
            yield chunk
    if digest.hexdigest() != sha256:
        raise TvtaError(f"{path}: changed since it was written; {fix}")


def write_record(path: Path, record: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def read_record(path: Path, schema: type[Stored], newest_version: int, cause: str = "damaged") -> Stored:
    """The JSON file as a `schema`. Raises `TvtaError` if its format is too new, or with `cause` if it is invalid."""
    text = path.read_bytes()
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version <= newest_version:
            return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TvtaError(f"{path}: {cause} ({error})") from error
    raise TvtaError(f"{path}: format version {version} is newer than this release's {newest_version}; upgrade tvta")


def get_directory_type(directory: Path) -> DirectoryType | None:
    return next((name for name, record in RECORD_BY_TYPE.items() if (directory / record).is_file()), None)


def require_directory_type(directory: Path, expected: DirectoryType) -> None:
    if not directory.exists():
        raise TvtaError(f"{directory}: no such directory")
    actual = get_directory_type(directory)
    if actual != expected:
        cause = f"this is a {actual}, not a {expected}"
        if actual is None:
            cause = f"not a {expected}, as it has no {RECORD_BY_TYPE[expected]}"
        raise TvtaError(f"{directory}: {cause}; `tvta train` creates a run, and `tvta export` converts it to a bundle")
