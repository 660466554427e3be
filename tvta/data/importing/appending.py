"""What `data import --append` must preserve of an existing data set: its clips, their names and their splits."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tvta.data.dataset import IMPORT_RECORD, SPLITS, Clip, Split, find_root, read_contents
from tvta.data.files import format_path
from tvta.data.importing.labels import Label
from tvta.data.importing.sources import SEGMENT_STEM, FileIndex, SourceRecording
from tvta.data.importing.splitting import SplitMember, choose_splits, get_default_split, group_splits_by_speaker
from tvta.data.importing.summary import ImportedClip, ImportSummary, read_import_record
from tvta.data.splits import MIN_SPEAKERS, require_known_speakers
from tvta.errors import TvtaError
from tvta.util.staging import remove_stale_staging_directories
from tvta.util.storage import list_visible_entries, require_empty_directory

ALREADY_IMPORTED = "already in the data set"


class ExistingData:
    """The contents of an import's output directory, which must be empty unless `append` is set."""

    def __init__(self, out: Path, append: bool) -> None:
        self.root = out
        self.clips: dict[Clip, Split] = {}
        remove_stale_staging_directories(out.resolve().parent)  # restores the files of an interrupted append
        if append and out.is_dir() and list_visible_entries(out):
            self.root = find_root(out)
            require_empty_directory(self.root, [path.name for path in self.root.iterdir()])
            for split in SPLITS:
                contents = read_contents(self.root, split)
                self.clips |= dict.fromkeys(contents.clips + contents.negatives, split)
        elif (out / IMPORT_RECORD).is_file():
            raise TvtaError(f"{out}: already contains a data set; pass --append, or choose a new or empty directory")
        else:
            require_empty_directory(out)

        self.record = read_import_record(self.root)
        self.members = [SplitMember(clip.word, clip.speaker, "", split) for clip, split in self.clips.items()]
        self.last_clip_numbers: Counter[str] = Counter()  # by recording name
        self._splits_by_speaker = dict(group_splits_by_speaker(self.members))
        self._splits_by_recording: dict[str, set[Split]] = defaultdict(set)
        for clip, split in self.clips.items():
            if match := SEGMENT_STEM.fullmatch(clip.path.stem):
                self._splits_by_recording[match[1]].add(split)
                self.last_clip_numbers[match[1]] = max(self.last_clip_numbers[match[1]], int(match[2]))

    def remove_imported_labels(self, index: FileIndex, source: str) -> None:
        """Skip the labels that are already imported, and give each recording a name consistent with the data set."""
        clips_by_origin: dict[object, list[ImportedClip]] = defaultdict(list)
        if self.record:
            for clip in self.record.clips:  # a record without hashes identifies a recording by its path
                clips_by_origin[clip.recording_sha256 or (self.record.source, clip.file)].append(clip)
        speakers_by_name = defaultdict(set)
        for existing_clip in self.clips:
            speakers_by_name[str(existing_clip.recording[1]).lower()].add(existing_clip.speaker)

        recordings = []
        for recording in index.recordings:
            known_clips = clips_by_origin[recording.sha256] or clips_by_origin[source, recording.file]
            labels = []
            for label in recording.labels:
                if any(_is_clip_of(clip, label) for clip in known_clips):
                    index.skip(recording.file, ALREADY_IMPORTED, label)
                else:
                    labels.append(label)
            if labels:
                name = _choose_name(recording, known_clips, speakers_by_name[recording.name.lower()])
                recordings.append(replace(recording, labels=labels, name=name))
        index.recordings = recordings

    def validate_test_speakers(self, labels: Sequence[Label], test_speakers: Sequence[str]) -> None:
        """Raises `TvtaError` if `test_speakers` conflicts with the source's `labels` or with the existing clips."""
        speakers = {label.speaker for label in labels} | {clip.speaker for clip in self.clips}
        require_known_speakers(test_speakers, speakers, "--test-speakers")
        for speaker in test_speakers:
            if other_splits := self._splits_by_speaker.get(speaker, set()) - {"test"}:
                raise TvtaError(
                    f"--test-speakers: '{speaker}' is already in the {min(other_splits)} split of "
                    f"{format_path(self.root)}; omit that speaker, or import into a new directory"
                )
        if test_speakers and any(label.split for label in labels):
            raise TvtaError("the source already gives each clip's split; omit --test-speakers")
        if test_speakers and speakers <= set(test_speakers):
            raise TvtaError("--test-speakers: no speaker would be left to train on; name fewer")

    def assign_splits(
        self, members: Sequence[SplitMember], test_speakers: Sequence[str], test_fraction: float
    ) -> tuple[list[Split], str]:
        """`choose_splits`, for the members whose split the existing clips do not determine."""
        known_splits = [self._find_split(member) for member in members]
        new_members = [member for member, split in zip(members, known_splits, strict=True) if not split]
        undivided = [splits for splits in self._splits_by_speaker.values() if not splits >= {"train", "test"}]
        by_speaker = {"test"} in undivided or len(undivided) >= MIN_SPEAKERS
        new_splits, split_by = choose_splits(new_members, test_speakers, test_fraction, by_speaker)
        if self.clips and not new_members:
            split_by = "as in the existing data set"
        remaining = iter(new_splits)
        return [split or next(remaining) for split in known_splits], split_by

    def _find_split(self, member: SplitMember) -> Split | None:
        """The split of the member's recording, else of its speaker. None if that is new, or in both train and test."""
        for splits in (self._splits_by_recording.get(member.recording), self._splits_by_speaker.get(member.speaker)):
            if splits and not splits >= {"train", "test"}:
                return member.split if member.split in splits else get_default_split(splits)
        return None

    def merge_record(self, imported: ImportSummary) -> ImportSummary:
        """The record of all imports into the data set, of which `imported` is the latest."""
        if not self.record:
            return imported
        new_skipped = [item for item in imported.skipped if item.reason != ALREADY_IMPORTED]
        return replace(
            self.record,
            clips=self.record.clips + imported.clips,
            skipped=list(dict.fromkeys(self.record.skipped + new_skipped)),
            unused=self.record.unused | imported.unused,
            notes=list(dict.fromkeys(self.record.notes + imported.notes)),
        )


def _is_clip_of(clip: ImportedClip, label: Label) -> bool:
    """Whether `label`, of the same recording, produced `clip`. A record without hashes stores no label times."""
    is_same_position = clip.label_us == label.times_us if clip.recording_sha256 else clip.line == label.line
    return clip.word == label.word and is_same_position


def _choose_name(recording: SourceRecording, known_clips: list[ImportedClip], name_users: set[str | None]) -> str:
    """`name_users` are the speakers who already have a recording of this name. Only a segment of one may share it."""
    if known_clips:
        return Path(known_clips[0].clip).stem.rpartition("@")[0]
    speaker, is_segment = recording.labels[0].speaker, SEGMENT_STEM.fullmatch(recording.path.stem)
    if not name_users or (is_segment and speaker in name_users):
        return recording.name
    suffix = hashlib.sha256(str(speaker).encode()).hexdigest() if is_segment else recording.sha256
    return f"{recording.name}-{suffix[:8]}"
