"""Indexing a source: its recordings and their labels. No recording is decoded here."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from tvta.data.dataset import IMPORT_RECORD, NEGATIVE_DIRECTORY, Clip, Split
from tvta.data.files import UNCONFIRMED_DIRECTORY, UNCONFIRMED_REASON, contains_recordings, format_path, walk_directory
from tvta.data.importing.alignments import ALIGNMENT_SUFFIX, find_speaker, match_alignments, read_alignment
from tvta.data.importing.labels import SPLIT_NAMES, Label, is_audacity, read_labels
from tvta.data.importing.summary import ImportedClip, SkippedItem
from tvta.errors import TvtaError
from tvta.io import READERS
from tvta.io.bags import is_bag_directory
from tvta.io.video import is_video
from tvta.text.names import get_name_key, unify_names
from tvta.util.names import normalize_name, validate_name
from tvta.util.storage import list_visible_entries

DEFAULT_TABLE = "labels.csv"
LAYOUT = "<word>/[<speaker>/]<recording>"
SEGMENT_STEM = re.compile(r"(.+)@(\d+)")  # <recording>@<n>


@dataclass(frozen=True)
class SourceRecording:
    path: Path
    file: str  # `path`, relative to the source
    labels: list[Label]
    name: str = ""  # the prefix of its clips' names; shared only by segments of one recording

    @cached_property
    def sha256(self) -> str:
        """Of its contents, which identify it under any path. Empty if it is unreadable, which its reader reports."""
        digest = hashlib.sha256()
        try:
            for path in filter(Path.is_file, list_visible_entries(self.path) if self.path.is_dir() else [self.path]):
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
        except OSError:
            return ""
        return digest.hexdigest()


@dataclass
class FileIndex:
    """Each file of a source is in `recordings`, `skipped` or `unused`, or is a label file."""

    root: Path
    recordings: list[SourceRecording] = field(default_factory=list)
    skipped: list[SkippedItem] = field(default_factory=list)  # unusable labels and recordings
    unused: dict[str, str] = field(default_factory=dict)  # other files, with the reason

    @cached_property
    def has_splits(self) -> bool:
        """Whether the top-level directories are splits. Beside other words' directories, "test" is a word."""
        directories = [path for path in list_visible_entries(self.root) if path.is_dir()]
        names = {get_name_key(path.name) for path in directories if contains_recordings(path, include_videos=True)}
        return names <= {*SPLIT_NAMES, UNCONFIRMED_DIRECTORY}

    def parse_path(self, file: Path) -> tuple[Split | None, list[str]]:
        """The split that the first directory of `file` names, and the names of its other directories."""
        names = [normalize_name(name) for name in file.relative_to(self.root).parts[:-1]]
        if names and names[0].lower() in SPLIT_NAMES and self.has_splits:
            return SPLIT_NAMES[names[0].lower()], names[1:]
        return None, names

    def format_relative(self, path: Path) -> str:
        return format_path(path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else path)

    def add_recording(self, path: Path, labels: list[Label]) -> None:
        file, valid_labels = self.format_relative(path), []
        for label in labels:
            if error := _find_label_error(label):
                self.skip(file, error, label)
            else:
                valid_labels.append(label)
        if valid_labels:
            self.recordings.append(SourceRecording(path, file, valid_labels))

    def skip(self, file: str, reason: str, label: Label | ImportedClip | None = None) -> None:
        word, line = (format_path(label.word), label.line) if label else (None, None)
        self.skipped.append(SkippedItem(file, word, line, reason))

    def mark_unused(self, files: list[Path], used: set[Path], reason: str) -> None:
        for file in files:
            if file not in used:
                self.unused[self.format_relative(file)] = reason if _is_recording(file) else "not a recording format"


def build_file_index(source: Path, labels: Path | None, existing_clips: Sequence[Clip]) -> FileIndex:
    """Words and speakers are spelt as in `existing_clips`. Raises `TvtaError` if the labels cannot be parsed."""
    for path in filter(None, (source, labels)):
        if not path.exists():
            raise TvtaError(f"{format_path(path)}: no such file or directory")
    if labels and labels.is_dir():
        raise TvtaError(f"{format_path(labels)}: is a directory; pass one file, or put labels beside each recording")
    is_directory = source.is_dir() and not _is_recording(source)
    index = FileIndex(source if is_directory else source.parent)
    files = _list_files(index) if is_directory else [source]
    previews = _find_previews(files)
    files = [file for file in files if file not in previews]
    if labels is None and source / DEFAULT_TABLE in files:
        labels = source / DEFAULT_TABLE
    candidates = files if is_directory else [source.with_suffix(ALIGNMENT_SUFFIX)]
    alignments = [file for file in candidates if file.suffix.lower() == ALIGNMENT_SUFFIX and file.is_file()]

    if labels:
        _add_from_label_file(index, [file for file in files if file.resolve() != labels.resolve()], labels)
    elif alignments:
        _add_from_alignments(index, files, alignments)
    elif tracks := {file: track for file in files if _is_recording(file) and (track := _find_audacity_track(file))}:
        for file, track in tracks.items():
            index.add_recording(file, _apply_directories(read_labels(track), file, index))
        index.mark_unused(files, {*tracks, *tracks.values()}, "has no label file beside it")
    elif is_directory:
        _add_from_directories(index, files)
    else:
        raise TvtaError(f"{format_path(source)}: pass its words with --labels, or pass a directory of {LAYOUT}")
    used = {recording.path for recording in index.recordings}
    index.mark_unused(sorted(previews), used, "a video with the name of an event recording, which is preferred")
    index.recordings = _name_recordings(_unify_labels(index.recordings, existing_clips))
    return index


def _is_recording(path: Path) -> bool:
    return is_bag_directory(path) if path.is_dir() else path.suffix.lower() in READERS


def _list_files(index: FileIndex) -> list[Path]:
    """The source's files and ROS 2 bags. Other entries go to `index.skipped` or `index.unused`."""
    files = []
    for entry in walk_directory(index.root, lambda path: _is_recording(path) or os.path.lexists(path / IMPORT_RECORD)):
        if isinstance(entry, Path) and os.path.lexists(entry / IMPORT_RECORD):
            index.unused[index.format_relative(entry)] = "the output of another import"
        elif isinstance(entry, Path):
            files.append(entry)
        elif entry.is_error:
            index.skip(index.format_relative(entry.path), entry.reason)
        else:
            index.unused[index.format_relative(entry.path)] = entry.reason
    return files


def _find_previews(files: list[Path]) -> set[Path]:
    """The videos beside an event recording of the same stem. Importing both would duplicate each utterance."""
    recordings = [file for file in files if _is_recording(file) and file.suffix.lower() not in (".txt", ".csv", ".tsv")]
    stems = {file.with_suffix("") for file in recordings if not is_video(file)}
    return {file for file in recordings if is_video(file) and file.with_suffix("") in stems}


def _add_from_directories(index: FileIndex, files: list[Path]) -> None:
    used = set()
    for file in filter(_is_recording, files):
        split, names = index.parse_path(file)
        if 1 <= len(names) <= 2:
            used.add(file)
            index.add_recording(file, [Label(names[0], speaker=names[1] if names[1:] else None, split=split)])
    index.mark_unused(files, used, f"not at {LAYOUT}; pass its words with --labels")


def _apply_directories(labels: list[Label], file: Path, index: FileIndex) -> list[Label]:
    """For labels without a split or speaker, which the path then gives: [<split>/][<speaker>/]<file>."""
    split, names = index.parse_path(file)
    return [replace(label, split=split, speaker=names[0] if names else None) for label in labels]


def _add_from_alignments(index: FileIndex, files: list[Path], alignments: list[Path]) -> None:
    matches = match_alignments(list(filter(_is_recording, files)), alignments, index.root)
    for file, alignment in matches.items():
        try:
            labels = _apply_directories(read_alignment(alignment), file, index)
        except TvtaError as error:
            index.skip(index.format_relative(file), str(error))
            continue
        speaker = find_speaker(file, index.root)
        index.add_recording(file, [replace(label, speaker=speaker or label.speaker) for label in labels])
    for alignment in sorted(set(alignments) - set(matches.values())):
        index.unused[index.format_relative(alignment)] = "matches no recording"
    index.mark_unused(files, {*matches, *alignments}, "no .align file matches it unambiguously")


def _find_audacity_track(file: Path) -> Path | None:
    for name in (f"{file.stem}.txt", f"{file.stem}.labels.txt", f"{file.name}.txt"):
        track = file.with_name(name)
        if track != file and os.access(track, os.R_OK) and track.is_file() and is_audacity(track):
            return track
    return None


def _add_from_label_file(index: FileIndex, files: list[Path], table: Path) -> None:
    recordings = list(filter(_is_recording, files))
    by_name = defaultdict(list)
    for file in recordings:
        relative = file.relative_to(index.root)
        names = (relative.as_posix(), relative.with_suffix("").as_posix(), file.name, file.stem)
        for name in set(map(get_name_key, names)):
            by_name[name].append(file)

    labels = read_labels(table)
    labels_by_file = defaultdict(list)
    if any(label.file for label in labels):
        canonical_paths = {file.resolve(): file for file in files}  # a table may spell one path in several ways

        @cache
        def find_recordings(name: str) -> list[Path]:
            exact = [path for path in (index.root / name, table.parent / name) if name and os.path.lexists(path)]
            matches = list(filter(_is_recording, exact))[:1] or by_name[get_name_key(name)]
            return [canonical_paths.setdefault(path.resolve(), path) for path in matches]

        for label in labels:
            if len(matches := find_recordings(label.file.replace("\\", "/"))) == 1:
                labels_by_file[matches[0]].append(label)
            else:
                reason = "several recordings have this name; give its directory and suffix"
                index.skip(label.file, reason if matches else "no such recording", label)
    else:
        matches = by_name[get_name_key(table.stem).removesuffix(".labels")] or recordings
        if len(matches) != 1:
            raise TvtaError(f"{format_path(table)}: does not say which recording it labels; pass that as the source")
        labels_by_file[matches[0]] = _apply_directories(labels, matches[0], index) if is_audacity(table) else labels
    for file, file_labels in labels_by_file.items():
        index.add_recording(file, file_labels)
    index.mark_unused(files, set(labels_by_file), f"{format_path(table.name)} does not name it")


def _find_label_error(label: Label) -> str | None:
    if not label.word:
        return "the label has no word"
    if UNCONFIRMED_DIRECTORY in (get_name_key(label.word), get_name_key(label.speaker or "")):
        return UNCONFIRMED_REASON
    return _find_name_error(label.word, "word") or (label.speaker and _find_name_error(label.speaker, "speaker"))


def _find_name_error(name: str, role: str) -> str | None:
    try:
        validate_name(name, role)
    except TvtaError as error:
        return str(error)
    return None


def _unify_labels(recordings: list[SourceRecording], existing_clips: Sequence[Clip]) -> list[SourceRecording]:
    """Equivalent names, such as "Yes" and "yes", get their form in `existing_clips`, else their most frequent form."""
    labels = [label for recording in recordings for label in recording.labels]
    words = [word for word, _ in Counter(label.word for label in labels).most_common()]
    speakers = [speaker for speaker, _ in Counter(label.speaker for label in labels).most_common()]
    word_names = unify_names([NEGATIVE_DIRECTORY, *(clip.word for clip in existing_clips), *words])
    speaker_names = unify_names(filter(None, [*(clip.speaker for clip in existing_clips), *speakers]))

    def rename_label(label: Label) -> Label:
        return replace(label, word=word_names[label.word], speaker=speaker_names.get(label.speaker or ""))

    return [replace(recording, labels=list(map(rename_label, recording.labels))) for recording in recordings]


def _name_recordings(recordings: list[SourceRecording]) -> list[SourceRecording]:
    """Give each recording its shortest unique name. A speaker's segments `<recording>@<n>` share one."""
    candidates = [_list_name_candidates(recording) for recording in recordings]
    use_counts = Counter(name for names in set(candidates) for name in {name.lower() for name in names})
    names = [next((name for name in names if use_counts[name.lower()] == 1), names[-1]) for names in candidates]
    return [replace(recording, name=name) for recording, name in zip(recordings, names, strict=True)]


def _list_name_candidates(recording: SourceRecording) -> tuple[str, ...]:
    path = Path(recording.file.replace("\\", ""))
    if segment := SEGMENT_STEM.fullmatch(path.stem):
        path = Path(recording.labels[0].speaker or "", segment[1] + path.suffix)
    digest = hashlib.sha256(path.as_posix().encode()).hexdigest()[:8]
    names = path.stem, "-".join(path.with_suffix("").parts), f"{path.stem[:40]}-{digest}"
    return tuple(name for name in names if not _find_name_error(name, "recording")) or (digest,)
