"""Writing the clips of a source into a staging directory, without duplicates and before their splits are known."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import rename_fields
from numpy.typing import NDArray

from tvta.data.files import format_path
from tvta.data.importing.appending import ALREADY_IMPORTED, ExistingData
from tvta.data.importing.contact_sheet import ContactSheet
from tvta.data.importing.extraction import ClipExtractor, ExtractedClip
from tvta.data.importing.sources import FileIndex, SourceRecording
from tvta.data.importing.splitting import SplitMember
from tvta.data.importing.summary import ImportedClip
from tvta.errors import TvtaError, error_context
from tvta.events import Events, ReadOptions, as_events, as_records, load_npy
from tvta.frontend.localization import RoiOption
from tvta.frontend.orientation import suggest_orientation
from tvta.io.simulation import is_simulated
from tvta.util.log import track_progress

# An inverted face often yields a false mouth, so this many recordings are checked even if they are not rejected.
ORIENTATION_SAMPLE_COUNT = 3


class ClipWriter:
    """Adds each label that gives no clip to `index.skipped`."""

    def __init__(
        self, staging: Path, index: FileIndex, existing: ExistingData, source: str, roi: RoiOption, options: ReadOptions
    ) -> None:
        self._staging, self._index, self._source, self._roi, self._options = staging, index, source, roi, options
        self._sheet = ContactSheet(staging, existing.root)
        self._clip_numbers = existing.last_clip_numbers.copy()
        self._members: dict[ImportedClip, SplitMember] = {}
        self._files_by_clock: dict[str, list[str]] = defaultdict(list)
        self._advice_by_file: dict[str, str | None] = {}
        self._staged_by_digest: dict[bytes, ImportedClip] = {}
        self._existing_by_digest = {}
        for clip in existing.clips:
            with error_context(format_path(clip.path)):
                self._existing_by_digest[_hash_array(load_npy(clip.path))] = clip

    def write_clips(self) -> dict[ImportedClip, SplitMember]:
        """In the result, each `clip` is a file name in the staging directory, and each `split` is empty."""
        for recording in track_progress(self._index.recordings, "Importing"):
            simulated = is_simulated(recording.path)
            for extracted in self._extract_clips(recording):
                self._check_orientation(recording.file, extracted)
                self._write_clip(recording, extracted, simulated)
        self._sheet.close()
        return self._members

    def describe_orientation(self) -> list[str]:
        return [f"Check the camera: in {file}, {advice}" for file, advice in self._advice_by_file.items() if advice][:1]

    def describe_clocks(self) -> Iterator[str]:
        for clock, (first, *others) in self._files_by_clock.items():
            yield f"Labels count time {clock} in {first}" + (f", and in {len(others):,} more" if others else "")

    def _extract_clips(self, recording: SourceRecording) -> Iterator[ExtractedClip]:
        try:
            extractor = ClipExtractor(recording, self._roi, self._options)
            if (timeline := extractor.timeline) and (clock := timeline.describe_clock()):
                self._files_by_clock[clock].append(f"{recording.file}, which starts at {timeline.first_us / 1e6:.3f} s")
            yield from extractor.extract_clips()
        except TvtaError as error:
            self._index.skip(recording.file, str(error))

    def _check_orientation(self, file: str, extracted: ExtractedClip) -> None:
        is_sampled = extracted.reason or len(self._advice_by_file) < ORIENTATION_SAMPLE_COUNT
        if is_sampled and len(extracted.context) and file not in self._advice_by_file:
            self._advice_by_file[file] = suggest_orientation(extracted.context, self._options)

    def _write_clip(self, recording: SourceRecording, extracted: ExtractedClip, simulated: bool) -> None:
        self._clip_numbers[recording.name] += 1
        label, localization, array = extracted.label, extracted.localization, _encode_clip(extracted.clip)
        digest = _hash_array(array)
        reason = extracted.reason or self._resolve_duplicate(digest, label.word, recording.file)
        tile = (
            0 if reason == ALREADY_IMPORTED else self._sheet.add_tile(replace(extracted, reason=reason), recording.file)
        )
        if reason or not localization:
            self._index.skip(recording.file, str(reason), label)
            return
        name = f"{recording.name}@{self._clip_numbers[recording.name]}.npy"
        origin = recording.file, label.line, localization.roi, localization.start_us, localization.end_us
        provenance = simulated, self._source, recording.sha256, label.times_us
        orientation = self._options.rotate, self._options.flip, self._options.invert_polarity
        clip = ImportedClip(name, "", label.word, label.speaker, *origin, tile, *provenance, *orientation)
        np.save(self._staging / name, array)
        self._staged_by_digest[digest] = clip
        self._members[clip] = SplitMember(label.word, label.speaker, recording.name, label.split)

    def _resolve_duplicate(self, digest: bytes, word: str, file: str) -> str | None:
        """The reason to skip a clip with the events of an earlier one, since the two could reach different splits.

        If their words differ, either may be wrong, so an earlier clip of this import is removed too.
        """
        if clip := self._existing_by_digest.get(digest):
            return ALREADY_IMPORTED if clip.word == word else _describe_conflict(clip.word, format_path(clip.path))
        if not (earlier := self._staged_by_digest.get(digest)):
            return None
        if earlier.word == word:
            return f"a copy of another clip (from {earlier.file})"
        if self._members.pop(earlier, None):
            (self._staging / earlier.clip).unlink()
            self._index.skip(earlier.file, _describe_conflict(word, file), earlier)
        return _describe_conflict(earlier.word, earlier.file)


def _describe_conflict(word: str, file: str) -> str:
    return f"conflicting labels (the same events are '{word}' in {file}); remove the wrong one"


def _hash_array(array: NDArray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def _encode_clip(clip: Events) -> NDArray:
    """In DVS-Lip's format: sorted by time, starting at time 0, with 7 bytes per event."""
    clip = clip[clip.t_us.argsort(kind="stable")]
    t_us = clip.t_us - clip.t_us[:1]
    array = as_records([t_us.astype("<i4"), *(column.astype(np.int8) for column in (clip.x, clip.y, clip.on))])
    try:
        as_events(array)
    except TvtaError:  # the clip is so short or dense that its time unit is ambiguous, so the field name states it
        return rename_fields(array, {"t": "t_us"})
    return array
