"""The outcome of an import for each file, which the data set stores as the provenance of its clips."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tvta.data.dataset import IMPORT_RECORD, NEGATIVE_DIRECTORY, SHEETS_DIRECTORY, SPLITS
from tvta.events import Roi
from tvta.util.storage import read_record

MAX_LINES = 10  # per reason


@dataclass(frozen=True)
class ImportedClip:
    clip: str  # its path within the data set
    split: str
    word: str
    speaker: str | None
    file: str  # its recording's path within the source
    line: str | None  # of its label
    roi: Roi  # in the camera's pixels
    start_us: int  # on the recording's clock
    end_us: int
    tile: int  # its number on the contact sheet
    simulated: bool = False  # its events were simulated from video
    source: str | None = None  # of the import that added it
    recording_sha256: str = ""
    label_us: tuple[int, int] | None = None  # its label's start and end
    rotate: int = 0  # the `ReadOptions` that oriented the recording, and with it `roi`
    flip: str | None = None
    invert_polarity: bool = False

    @property
    def duration_us(self) -> int:
        return self.end_us - self.start_us


@dataclass(frozen=True)
class SkippedItem:
    """A label or a recording that gave no clip."""

    file: str
    word: str | None
    line: str | None
    reason: str

    @property
    def subject(self) -> str:
        return f"{self.file} ('{self.word}', {self.line})" if self.line else self.file


@dataclass(frozen=True)
class ImportSummary:
    """Each file of the source gave `clips`, contained their labels, or is in `skipped` or `unused`."""

    source: str
    out: str
    split_by: str
    clips: list[ImportedClip]
    skipped: list[SkippedItem]
    unused: dict[str, str]  # the reason for each path; a directory stands for its contents
    notes: list[str]
    format_version: int = 1

    def format_lines(self) -> list[str]:
        return [
            f"{len(self.clips):,} clips in {self.out}, split {self.split_by}",
            *filter(None, map(self._describe_split, SPLITS)),
            *describe_simulation(sum(clip.simulated for clip in self.clips)),
            *self.notes,
            f"Skipped: {len(self.skipped) or 'none'}",
            *_format_by_reason((item.subject, item.reason) for item in self.skipped),
            f"Other files, not used: {len(self.unused) or 'none'}",
            *_format_by_reason(self.unused.items()),
            f"Check each clip's region and endpoints in {self.out}/{SHEETS_DIRECTORY}",
        ]

    def _describe_split(self, split: str) -> str | None:
        clips = [clip for clip in self.clips if clip.split == split]
        if not clips:
            return None
        words = Counter(clip.word for clip in clips)
        negative_count = words.pop(NEGATIVE_DIRECTORY, 0)
        line = f"  {split}: {words.total():,} clips of {len(words)} words"
        if negative_count:
            line += f", and {negative_count:,} negatives"
        if speakers := sorted({clip.speaker for clip in clips if clip.speaker}):
            line += f", by {', '.join(speakers) if len(speakers) <= 5 else f'{len(speakers)} speakers'}"
        return line


def read_import_record(root: Path) -> ImportSummary | None:
    return read_record(root / IMPORT_RECORD, ImportSummary, 1) if (root / IMPORT_RECORD).is_file() else None


def describe_simulation(clip_count: int) -> list[str]:
    return [f"Simulated from video: {clip_count:,} clips; a real camera's events may differ"] if clip_count else []


def _format_by_reason(entries: Iterable[tuple[str, str]]) -> list[str]:
    by_reason = defaultdict(list)
    for subject, reason in entries:
        by_reason[reason.partition(" (")[0]].append(f"  {subject}: {reason}")
    for lines in by_reason.values():
        if len(lines) > MAX_LINES + 1:
            lines[MAX_LINES:] = [f"  and {len(lines) - MAX_LINES:,} more like these, which {IMPORT_RECORD} lists"]
    return [line for lines in by_reason.values() for line in lines]
