"""Statistics of a data set, and the errors in it that would stop training or scoring."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvta.data import dvslip
from tvta.data.dataset import (
    IMPORT_RECORD,
    LAYOUT,
    SPLITS,
    Clip,
    SplitContents,
    find_root,
    list_non_split_entries,
    read_contents,
)
from tvta.data.files import SYSTEM_FILE_REASON, format_path
from tvta.data.importing.summary import describe_simulation, read_import_record
from tvta.errors import TvtaError
from tvta.settings.voxels import PAPER_VOXELS
from tvta.text.vocabulary import build_viseme_sequences
from tvta.util.log import track_progress

Range = tuple[float, float, float]  # minimum, median, maximum
MAX_SYSTEM_FILES_SHOWN = 5  # an archive from macOS has a hidden file for every clip


@dataclass(frozen=True)
class SplitStatistics:
    """The field names are keys of `data check --json`."""

    clips: int
    clips_by_word: dict[str, int]
    seconds: Range
    events: Range
    cut_short: int  # clips that extend past the `paper` preset's last frame
    clips_by_speaker: dict[str, int]
    non_words: int

    def format_lines(self, name: str) -> list[str]:
        negatives = f", and {self.non_words:,} negatives" if self.non_words else ""
        lines = [f"{name}: {self.clips:,} clips of {len(self.clips_by_word)} words{negatives}"]
        for key, counts in (("word", self.clips_by_word), ("speaker", self.clips_by_speaker)):
            if ranked := Counter(counts).most_common():
                (max_name, max_count), (min_name, min_count) = ranked[0], ranked[-1]
                lines.append(f"  clips per {key}: {min_count} ({min_name}) to {max_count} ({max_name})")
        if self.clips:
            durations = "{0:.2f} to {2:.2f}, median {1:.2f}".format(*self.seconds)
            lines.append(f"  seconds: {durations}; {self.cut_short:,} extend past the last frame")
            lines.append("  events: {0:,.0f} to {2:,.0f}, median {1:,.0f}".format(*self.events))
        return lines


@dataclass(frozen=True)
class DatasetStatistics:
    """Each clip is counted in `splits`, and each other file is listed in `faults` or `unused`."""

    splits: dict[str, SplitStatistics]
    faults: list[str]  # each would stop training or scoring
    without_pronunciation: list[str]
    in_both_splits: list[str]  # test and validation clips that are byte-identical to a training clip
    unlike_dvslip: str | None  # None if this is the whole of DVS-Lip
    unused: dict[str, str]  # the reason for each path; a directory stands for its contents
    conflicts: list[list[str]]  # groups of byte-identical clips with different words
    simulated_clips: int  # whose events were simulated from video

    def format_lines(self) -> list[str]:
        unused = [f"  {path}: {reason}" for path, reason in self.unused.items() if reason != SYSTEM_FILE_REASON]
        system = [f"  {path}: {reason}" for path, reason in self.unused.items() if reason == SYSTEM_FILE_REASON]
        if (omitted_count := len(system) - MAX_SYSTEM_FILES_SHOWN) > 0:
            system[MAX_SYSTEM_FILES_SHOWN:] = [f"  and {omitted_count:,} more like these, which --json lists"]
        return [
            *(line for name, split in self.splits.items() for line in split.format_lines(name)),
            *describe_simulation(self.simulated_clips),
            f"Words with no pronunciation: {', '.join(self.without_pronunciation) or 'none'}",
            f"Test or validation clips that are also in the training split: {len(self.in_both_splits) or 'none'}",
            f"Identical clips with conflicting words: {len(self.conflicts) or 'none'}",
            *(f"  {', '.join(paths)}" for paths in self.conflicts),
            f"The whole of DVS-Lip: {f'no, {self.unlike_dvslip}' if self.unlike_dvslip else 'yes'}",
            f"Not used: {len(self.unused) or 'none'}",
            *unused + system,
            f"Errors: {len(self.faults) or 'none'}",
            *(f"  {error}" for error in self.faults),
        ]


def check_data(data: Path | str) -> DatasetStatistics:
    """Read every clip of `data`, and account for every other file. Raises `TvtaError` if it is not a data set."""
    data, root = Path(data), find_root(Path(data))
    contents = {split: read_contents(data, split) for split in SPLITS}
    ignored = [entry for split in contents.values() for entry in split.ignored_files] + list_non_split_entries(data)
    errors = [str(entry) for entry in ignored if entry.is_error]
    unused = {format_path(entry.path): entry.reason for entry in ignored if not entry.is_error}
    digests: dict[Clip, bytes] = {}
    splits: dict[str, SplitStatistics] = {
        name: _measure_split(split, errors, digests)
        for name, split in contents.items()
        if split.clips or split.negatives
    }
    words = list(dict.fromkeys(clip.word for clip in contents["train"].clips))
    if not words:
        errors.append(f"train: no clips; they belong at train/{LAYOUT}")
    for name, split in splits.items():
        errors += [
            f"{name}/{word}: the training split lacks this word" for word in split.clips_by_word if word not in words
        ]
    trained = {digests.get(clip) for clip in contents["train"].clips} - {None}
    held_out = contents["val"].clips + contents["test"].clips
    duplicates = defaultdict(list)
    for clip, digest in digests.items():
        duplicates[digest].append(clip)
    conflicts = [clips for clips in duplicates.values() if len({clip.word for clip in clips}) > 1]
    try:
        record = read_import_record(root)
    except TvtaError as error:
        record, unused[format_path(root / IMPORT_RECORD)] = None, str(error).partition(f"{IMPORT_RECORD}: ")[2]
    return DatasetStatistics(
        splits,
        errors,
        [word for word, visemes in build_viseme_sequences(words, {}).items() if not visemes],
        [format_path(clip.path) for clip in held_out if digests.get(clip) in trained],
        _compare_with_dvslip(splits) or ("it has errors" if errors else None),
        unused,
        [[format_path(clip.path) for clip in clips] for clips in conflicts],
        sum(clip.simulated and (root / clip.clip).exists() for clip in record.clips) if record else 0,
    )


def _measure_split(contents: SplitContents, errors: list[str], digests: dict[Clip, bytes]) -> SplitStatistics:
    """Adds each unusable clip to `errors`, and each other clip to `digests`."""
    durations_us, event_counts = [], []
    for clip in track_progress(contents.clips + contents.negatives, "Checking clips"):
        try:
            clip.get_localization(PAPER_VOXELS)
        except TvtaError as error:
            errors.append(str(error))
            continue
        digests[clip] = hashlib.sha256(clip.path.read_bytes()).digest()
        if clip.is_word:
            events = clip.read_events()
            durations_us.append(int(np.ptp(events.t_us)))
            event_counts.append(len(events))
    return SplitStatistics(
        clips=len(contents.clips),
        clips_by_word=dict(Counter(clip.word for clip in contents.clips)),
        seconds=_compute_range([duration_us / 1e6 for duration_us in durations_us]),
        events=_compute_range(event_counts),
        cut_short=sum(duration_us >= PAPER_VOXELS.frames * PAPER_VOXELS.bin_us for duration_us in durations_us),
        clips_by_speaker=dict(Counter(clip.speaker for clip in contents.clips if clip.speaker)),
        non_words=len(contents.negatives),
    )


def _compute_range(values: Sequence[float]) -> Range:
    minimum, median, maximum = np.percentile(values or [0], (0, 50, 100)).tolist()
    return minimum, median, maximum


def _compare_with_dvslip(splits: dict[str, SplitStatistics]) -> str | None:
    for name, expected_count in dvslip.CLIPS.items():
        if not (split := splits.get(name)):
            return f"it has no {name} split"
        words = {word.lower() for word in split.clips_by_word}
        if words != dvslip.WORDS:
            return f"{name} has {len(words & dvslip.WORDS)} of its 100 words, and {len(words - dvslip.WORDS)} others"
        if split.clips != expected_count:
            return f"{name} has {split.clips:,} clips, not {expected_count:,}"
    return None
