"""GRID-faces: whole faces, with a table of their words."""

import csv
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tvta.events import Events, Roi, read_npy

MARGIN_US = 80_000  # that GRID-events keeps on each side of a word
REGION_PX = 80  # the side of GRID-events' crops


@dataclass(frozen=True)
class SpokenWord:
    file: Path
    word: str
    start_us: int
    end_us: int

    def read_events(self) -> Events:
        """The whole face, cut to the same interval as the clip in GRID-events."""
        events = load_sentence(self.file)
        return events[(events.t_us >= self.start_us - MARGIN_US) & (events.t_us < self.end_us + MARGIN_US)]


@lru_cache(maxsize=1)
def load_sentence(file: Path) -> Events:
    return read_npy(file)


def list_spoken_words(faces: Path, split: str) -> list[SpokenWord]:
    return [
        SpokenWord(faces / row["file"], row["word"], 1000 * int(row["start_ms"]), 1000 * int(row["end_ms"]))
        for row in _read_table(faces / "labels.csv")
        if row["split"] == split
    ]


def read_mouth_centers(faces: Path) -> dict[Path, tuple[int, int]]:
    """For scoring only. Speaker 1's are the peak of motion, and the other speakers' are model-labelled."""
    return {
        faces / row["file"]: (int(row["mouth_x"]), int(row["mouth_y"])) for row in _read_table(faces / "mouths.csv")
    }


def get_reference_rois(faces: Path) -> dict[Path, Roi]:
    """The ROIs of GRID-events' crops."""
    half = REGION_PX // 2
    return {file: Roi(x - half, y - half, REGION_PX, REGION_PX) for file, (x, y) in read_mouth_centers(faces).items()}


def _read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as table:
        return list(csv.DictReader(table))
