"""The GRID corpus's word alignments: one `.align` file for each video, with a line `start end word` for each word."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tvta.data.files import format_path
from tvta.data.importing.labels import Label, read_label_text
from tvta.errors import TvtaError, error_context
from tvta.util.names import normalize_name

ALIGNMENT_SUFFIX = ".align"
SAMPLE_US = 40  # times count audio samples at 25 kHz
SILENCE_TOKENS = ("sil", "sp")
ALIGNMENT_LINE = re.compile(r"(\d{1,12})\s+(\d{1,12})\s+(\S+)")
SPEAKER_DIRECTORY = re.compile(r"s\d{1,2}")


def read_alignment(path: Path) -> list[Label]:
    """The words of `path`, without silences. Raises `TvtaError`, naming the line, if it is malformed."""
    labels = []
    with error_context(format_path(path)):
        for line_number, line in enumerate(read_label_text(path).splitlines(), 1):
            if not line.strip():
                continue
            match = ALIGNMENT_LINE.fullmatch(line.strip())
            if not match or int(match[2]) < int(match[1]):
                raise TvtaError(f"line {line_number}: expected `start end word`, with start <= end in 25 kHz samples")
            if match[3] not in SILENCE_TOKENS:
                times_us = int(match[1]) * SAMPLE_US, int(match[2]) * SAMPLE_US
                location = f"{format_path(path.name)}, line {line_number}"
                labels.append(Label(normalize_name(match[3]), times_us, line=location))
        if not labels:
            raise TvtaError("contains no words; download it again")
    return labels


def find_speaker(path: Path, root: Path) -> str | None:
    """The innermost directory named like `s1` that contains `path`, from `root` down."""
    names = root.resolve().name, *path.relative_to(root).parts[:-1]
    return next(filter(SPEAKER_DIRECTORY.fullmatch, reversed(names)), None)


def match_alignments(recordings: Sequence[Path], alignments: Sequence[Path], root: Path) -> dict[Path, Path]:
    """The alignment of each recording that has an unambiguous one.

    A stem names a sentence, which several speakers may say, and an alignment directory need not name its speaker.
    So directories are paired: by their number of common stems, and then by the speaker in their paths.
    """
    alignment_groups = _group_by_directory(alignments)
    matches: dict[Path, Path] = {}
    for directory, group in _group_by_directory(recordings).items():
        speaker = find_speaker(next(iter(group.values())), root)
        scores = {}
        for candidate_directory, candidates in alignment_groups.items():
            common_count = len(group.keys() & candidates.keys())
            is_adjacent = candidate_directory == directory
            # Two speakers share a few sentences by chance, so most stems must match.
            if common_count and (is_adjacent or 2 * common_count > min(len(group), len(candidates))):
                is_same_speaker = find_speaker(next(iter(candidates.values())), root) == speaker
                scores[candidate_directory] = is_adjacent, common_count, is_same_speaker
        best = [alignment_groups[key] for key, score in scores.items() if score == max(scores.values())]
        if len(best) == 1:
            matches |= {path: best[0][stem] for stem, path in group.items() if stem in best[0]}
    return matches


def _group_by_directory(paths: Sequence[Path]) -> dict[Path, dict[str, Path]]:
    groups: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        groups[path.parent].setdefault(path.stem, path)
    return groups
