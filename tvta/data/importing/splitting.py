"""Assigning imported clips to splits, so that no speaker, or with few speakers no recording, is in two of them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tvta.data.dataset import Split
from tvta.data.splits import MIN_SPEAKERS, select_holdout_by_hash

BY_SPEAKER = "by speaker"


class SplitMember(NamedTuple):
    """The properties of one clip that determine its split."""

    word: str
    speaker: str | None
    recording: str
    split: Split | None  # from the source or the existing data set


def choose_splits(
    members: Sequence[SplitMember], test_speakers: Sequence[str], test_fraction: float, by_speaker: bool = False
) -> tuple[list[Split], str]:
    """Each member's split, and a description of the method. The order of `members` does not matter.

    With `by_speaker`, no speaker is divided even if there are fewer than `MIN_SPEAKERS`.
    """
    if any(member.split for member in members):
        return _complete_splits(members), "as the source gives"
    if test_speakers:
        return ["test" if member.speaker in test_speakers else "train" for member in members], BY_SPEAKER
    has_enough_speakers = len({member.speaker for member in members} - {None}) >= MIN_SPEAKERS
    if by_speaker and not has_enough_speakers:
        return ["train"] * len(members), BY_SPEAKER
    groups = _group_by_speaker(members) if has_enough_speakers else [member.recording for member in members]
    samples = [(member.word, group) for member, group in zip(members, groups, strict=True) if group]
    test_groups = set(select_holdout_by_hash(samples, test_fraction))
    splits: list[Split] = ["test" if group in test_groups else "train" for group in groups]
    return splits, BY_SPEAKER if has_enough_speakers else "by recording"


def _complete_splits(members: Sequence[SplitMember]) -> list[Split]:
    """A member without a split gets that of its recording, else that of its speaker, else "train"."""
    by_recording = {member.recording: member.split for member in members if member.split}
    by_speaker = group_splits_by_speaker(members)
    return [
        member.split or by_recording.get(member.recording) or get_default_split(by_speaker[member.speaker])
        for member in members
    ]


def group_splits_by_speaker(members: Sequence[SplitMember]) -> defaultdict[str | None, set[Split]]:
    """Members without a speaker or without a split are omitted."""
    splits: defaultdict[str | None, set[Split]] = defaultdict(set)
    for member in members:
        if member.speaker and member.split:
            splits[member.speaker].add(member.split)
    return splits


def get_default_split(splits: set[Split]) -> Split:
    """The split for a new clip of a speaker who is in `splits`: "train", unless the speaker is held out."""
    return "train" if "train" in splits or not splits else min(splits)


def _group_by_speaker(members: Sequence[SplitMember]) -> list[str | None]:
    """Each member's group of speakers that share recordings, or None if its recording has no named speaker."""
    speakers_by_recording = defaultdict(set)
    for member in members:
        if member.speaker:
            speakers_by_recording[member.recording].add(member.speaker)
    groups: dict[str, set[str]] = {}
    for speakers in speakers_by_recording.values():
        merged = speakers.union(*(groups.get(speaker, ()) for speaker in speakers))
        groups |= dict.fromkeys(merged, merged)
    names = {recording: min(groups[min(speakers)]) for recording, speakers in speakers_by_recording.items()}
    return [names.get(member.recording) for member in members]
