"""Holding out whole speakers or recordings: for the test split of an import, and for validation in training."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from tvta.data.dataset import Clip, SplitContents, label_clips, list_clips, read_split, sample_clips
from tvta.data.indexed import Indexable, list_indexed_clips
from tvta.errors import TvtaError
from tvta.settings.train import TrainConfig

Data = Path | str | Indexable
MIN_SPEAKERS = 3  # with fewer, holding out one speaker would cost half of the data


class TrainingSplit(NamedTuple):
    words: list[Clip]
    validation: list[Clip]
    negatives: list[Clip]
    validation_negatives: list[Clip]


def is_directory(data: Data) -> TypeGuard[Path | str]:
    return isinstance(data, str | os.PathLike)


def split_training_data(data: Data, settings: TrainConfig, by_speaker: bool) -> TrainingSplit:
    """Validation is val/, else `settings.validation_speakers`, else the fraction `settings.holdout`. It may be empty.

    That fraction consists of whole speakers if `by_speaker` is set and the data permits, else of whole recordings.
    """
    clips, negatives, _ = read_training_contents(data)
    validation, validation_negatives, _ = read_split(Path(data), "val") if is_directory(data) else ([], [], [])
    if validation:
        label_clips(validation, sorted({clip.word for clip in clips}))
        return TrainingSplit(clips, validation, negatives, validation_negatives)
    speakers: Sequence[str] = settings.validation_speakers
    if by_speaker and not speakers and len({clip.speaker for clip in clips} - {None}) >= MIN_SPEAKERS:
        speakers = select_holdout_by_hash(
            [(clip.word, clip.speaker) for clip in clips if clip.speaker], settings.holdout
        )
    validation = _select_speakers(clips, speakers) if speakers else select_holdout_recordings(clips, settings.holdout)
    recordings = {clip.recording for clip in validation}
    withheld = {clip for clip in clips + negatives if clip.recording in recordings or clip.speaker in speakers}
    return TrainingSplit(
        [clip for clip in clips if clip not in withheld],
        validation,
        [clip for clip in negatives if clip not in withheld],
        [clip for clip in negatives if clip in withheld] + validation_negatives,
    )


def read_training_contents(data: Data) -> SplitContents:
    """A directory's training split, or all of an indexable data set."""
    if isinstance(data, str | os.PathLike):
        contents = read_split(Path(data), "train")
        return contents._replace(clips=contents.clips or list_clips(Path(data), "train"))  # the latter raises
    items = list_indexed_clips(data)
    clips = [item for item in items if item.is_word]
    if not clips:
        raise TvtaError("the data set contains no clips of words")
    return SplitContents(clips, [item for item in items if not item.is_word], [])


def require_known_speakers(speakers: Iterable[str], known_speakers: Iterable[str | None], option: str) -> None:
    known = sorted(set(filter(None, known_speakers)))
    if unknown := [speaker for speaker in speakers if speaker not in known]:
        hint = f"use {', '.join(known)}" if known else "a speaker's files belong in <word>/<speaker>/"
        raise TvtaError(f"{option}: no recording is by '{unknown[0]}'; {hint}")


def _select_speakers(clips: Sequence[Clip], speakers: Sequence[str]) -> list[Clip]:
    require_known_speakers(speakers, (clip.speaker for clip in clips), "train.validation_speakers")
    selected = [clip for clip in clips if clip.speaker in speakers]
    trained_words = {clip.word for clip in clips if clip.speaker not in speakers}
    if untrained := {clip.word for clip in selected} - trained_words:
        raise TvtaError(f"train.validation_speakers: no one else says '{min(untrained)}', so it could not be learnt")
    return selected


def select_holdout(
    samples: Sequence[tuple[str, Hashable]], is_needed: Callable[[int, Counter[str], Counter[str]], bool]
) -> list[Any]:
    """Select whole groups from (word, group) `samples`, visited in order, so that every word keeps a training sample.

    `is_needed(index, group_counts, held_counts)` gets the word counts of that sample's group, and of the selection.
    """
    remaining: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for word, group in samples:
        remaining[group][word] += 1
    totals = Counter(word for word, _ in samples)
    held_counts: Counter[str] = Counter()
    held_groups = []
    for index, (_, group) in enumerate(samples):
        if group in remaining and is_needed(index, remaining[group], held_counts):
            group_counts = remaining.pop(group)
            if all(held_counts[word] + count < totals[word] for word, count in group_counts.items()):
                held_counts.update(group_counts)
                held_groups.append(group)
    return held_groups


def select_holdout_by_hash(samples: Sequence[tuple[str, str]], fraction: float) -> list[str]:
    """Groups with about `fraction` of each word. They are visited in hash order, which new groups do not disturb."""
    totals = Counter(word for word, _ in samples)
    quotas = Counter({word: max(1, round(fraction * count)) for word, count in totals.items()})

    def is_needed(_: int, group_counts: Counter[str], held_counts: Counter[str]) -> bool:
        needed_count = sum(min(count, max(0, quotas[word] - held_counts[word])) for word, count in group_counts.items())
        return fraction > 0 and (not held_counts or 2 * needed_count >= group_counts.total())

    return select_holdout(sorted(samples, key=lambda sample: hashlib.sha256(sample[1].encode()).digest()), is_needed)


def select_holdout_recordings(clips: Sequence[Clip], fraction: float) -> list[Clip]:
    """Whole recordings with about `fraction` of each word. Resuming a stored run requires exactly this selection."""
    target_count = max(1, int(fraction * len(clips))) if fraction else 0
    order, _ = sample_clips(clips, len(clips), seed=0)
    visit_counts: Counter[str] = Counter()
    quotas = []  # for each clip in `order`, the number of clips of its word up to and including it
    for clip in order:
        visit_counts[clip.word] += 1
        quotas.append(visit_counts[clip.word])

    def is_needed(index: int, _: Counter[str], held_counts: Counter[str]) -> bool:
        return held_counts[order[index].word] < quotas[index] and held_counts.total() < target_count

    recordings = select_holdout([(clip.word, clip.recording) for clip in order], is_needed)
    ranks = {recording: rank for rank, recording in enumerate(recordings)}
    return sorted((clip for clip in clips if clip.recording in ranks), key=lambda clip: ranks[clip.recording])
