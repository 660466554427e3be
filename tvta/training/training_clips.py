"""Listing, validating and hashing the clips of a run."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from tvta.config import Config
from tvta.data.dataset import Clip, list_non_split_entries, read_contents, sample_clips
from tvta.data.files import SYSTEM_FILE_REASON, IgnoredFile, contains_recordings
from tvta.data.splits import Data, TrainingSplit, is_directory, split_training_data
from tvta.errors import TvtaError
from tvta.run import Run, RunRecord
from tvta.util.log import log_info, suppress_output, track_progress


def load_training_clips(data: Data, config: Config, stored: RunRecord | None = None) -> tuple[TrainingSplit, str]:
    """The clips for a new run, or for the `stored` one, and their digest. The test split is never opened."""
    if stored and stored.has_flat_data and is_directory(data):
        return _load_flat_clips(Path(data), config)
    clips = split_training_data(data, config.train, by_speaker=not stored or stored.holds_out_speakers)
    if is_directory(data):
        ignored = [file for split in ("train", "val") for file in read_contents(Path(data), split).ignored_files]
        outside = list_non_split_entries(Path(data))
        _log_ignored_files(ignored + [entry for entry in outside if contains_recordings(entry.path)])
    _validate_clips([*clips.words, *clips.validation, *clips.negatives, *clips.validation_negatives], config)
    digest = hashlib.sha256()
    # Stored digests depend on these keys. Validation negatives do not affect the weights, so they are not hashed.
    for key, group in ((b"words", clips.words), (b"validation", clips.validation), (b"non_words", clips.negatives)):
        digest.update(key + "".join(clip.compute_digest() for clip in group).encode())
    return clips, digest.hexdigest()


def load_validation_clips(run: Run, data: Data) -> list[Clip]:
    """The words and negatives that `run` held out. A holdout of different `data` could contain training clips."""
    with suppress_output():
        clips, digest = load_training_clips(data, run.record.config, run.record)
    if clips.validation and digest != run.record.data_digest:
        raise TvtaError(
            f"{run.directory}: was trained on a different data set, so it held none of these clips out; "
            "put the clips to score in test/, or score all of train/ with `tvta eval --split train`"
        )
    return [*clips.validation, *clips.validation_negatives]


def _load_flat_clips(data: Path, config: Config) -> tuple[TrainingSplit, str]:
    """`load_training_clips` for format versions 1 and 2, which have no speakers, recordings, val/ or negatives."""
    contents = read_contents(data, "train")
    all_clips = sorted(contents.clips + contents.negatives, key=lambda clip: clip.path)
    clips = [clip for clip in all_clips if not clip.speaker]
    unused = [clip for clip in all_clips if clip.speaker] + read_contents(data, "val").clips
    _log_ignored_files([IgnoredFile(clip.path, "this run began without it; a new run would use it") for clip in unused])
    _log_ignored_files(contents.ignored_files)
    _validate_clips(clips, config)
    digest = hashlib.sha256()
    for clip in clips:
        digest.update(clip.word.encode() + clip.path.read_bytes())
    validation: list[Clip] = []
    if config.train.holdout:
        validation, clips = sample_clips(clips, max(1, int(config.train.holdout * len(clips))), seed=0)
    return TrainingSplit(clips, validation, [], []), digest.hexdigest()


def _validate_clips(clips: Sequence[Clip], config: Config) -> None:
    for clip in track_progress(clips, "Checking clips"):
        clip.get_localization(config.voxels)


def _log_ignored_files(files: Sequence[IgnoredFile]) -> None:
    if user_files := [file for file in files if file.reason != SYSTEM_FILE_REASON]:
        suffix = f" (and {len(user_files) - 1:,} more; see `tvta data check`)" if len(user_files) > 1 else ""
        log_info(f"Not used: {user_files[0]}{suffix}")
