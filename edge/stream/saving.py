"""Writes utterances in the layout that `tvta data import` reads."""

import io
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from tvta.events import Events, as_records
from tvta.util.interrupts import defer_interrupts


@defer_interrupts()
def save_utterance(directory: Path, stems: Iterable[object], events: Events) -> Path:
    """Write `directory/<stem>.npy` for the first unused of `stems`, and return its path.

    The write is atomic, replaces no file even with concurrent writers, and does not list the directory.
    """
    events = events[np.argsort(events.t_us, kind="stable")]
    content = io.BytesIO()  # NumPy's own file writes report no errno
    np.save(content, as_records([events.t_us, events.x.astype(np.int16), events.y.astype(np.int16), events.on]))
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f".{secrets.token_hex(8)}.tmp"
    try:
        with temporary_path.open("wb") as file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        for stem in stems:
            with suppress(FileExistsError):
                (path := directory / f"{stem}.npy").touch(exist_ok=False)  # unlike a hard link, this works on FAT
                return temporary_path.replace(path)
        raise FileExistsError(None, "every file name is in use")
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(directory)) from error
