"""Writing the files of a fixed set of synthetic speakers."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.util.log import track_progress
from tvta.util.storage import require_empty_directory, write_atomically

SPEAKERS = {"train": range(12), "test": range(12, 16)}
SpeakerFiles = Iterator[tuple[str, NDArray]]  # each path relative to the split, with its events


def write_data_set(out: Path, takes: int, seed: int, generate_files: Callable[[int, Generator], SpeakerFiles]) -> int:
    """Save `generate_files(speaker_index, rng)` for each of `SPEAKERS`, and return the file count."""
    if not 1 <= takes <= 1000 or seed < 0:
        raise TvtaError("takes must be from 1 to 1000, and the seed 0 or more")
    require_empty_directory(out)
    speakers = [(split, index) for split, indexes in SPEAKERS.items() for index in indexes]
    with write_atomically(out) as staging:
        for split, index in track_progress(speakers, "Synthesizing"):
            for name, events in generate_files(index, np.random.default_rng([seed, index])):
                (staging / split / name).parent.mkdir(parents=True, exist_ok=True)
                np.save(staging / split / name, events)
        return len(list(staging.rglob("*.npy")))
