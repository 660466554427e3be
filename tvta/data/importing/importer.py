"""The steps of an import: index the source, extract the clips, assign their splits, and write the record."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tvta.data.dataset import IMPORT_RECORD, NEGATIVE_DIRECTORY, Split
from tvta.data.files import UNCONFIRMED_REASON, format_path
from tvta.data.importing.appending import ALREADY_IMPORTED, ExistingData
from tvta.data.importing.clip_writer import ClipWriter
from tvta.data.importing.contact_sheet import list_last_page
from tvta.data.importing.sources import LAYOUT, FileIndex, build_file_index
from tvta.data.importing.splitting import BY_SPEAKER, SplitMember
from tvta.data.importing.summary import ImportedClip, ImportSummary
from tvta.errors import TvtaError
from tvta.events import ReadOptions, parse_roi
from tvta.frontend.localization import RoiOption
from tvta.settings.voxels import VoxelConfig
from tvta.text.names import unify_names
from tvta.util.storage import write_atomically, write_record

PRESET_US = VoxelConfig().frames * VoxelConfig().bin_us  # the total duration of every preset's frames


def import_data(
    source: Path | str,
    out: Path | str,
    labels: Path | str | None = None,
    roi: RoiOption = None,
    *,
    append: bool = False,
    test_speakers: Sequence[str] = (),
    test_share: float = 0.15,
    columns: str | None = None,
    time_unit: str | None = None,
    stream: str | None = None,
    rotate: int = 0,
    flip: str | None = None,
    invert_polarity: bool = False,
) -> ImportSummary:
    """Create a data set in the new or empty directory `out`, and return the outcome for each file of `source`.

    `source` contains recordings or videos at `<word>/[<speaker>/]<recording>`, or labelled by a table, Audacity's
    labels or GRID's .align files. `roi` is the mouth's region, which is detected by default. The test split is the
    clips of `test_speakers`, else about `test_share` of the speakers or recordings. The rest are `ReadOptions`.

    With `append`, `out` may contain a data set. Its clips are unchanged, and new clips of a known recording or speaker
    join that one's split. The result lists only the new clips.

    An unusable recording or label is skipped, and listed in the result. Raises `TvtaError`, and writes nothing, if the
    labels cannot be parsed or if no word is left to train on.
    """
    options, roi = ReadOptions(columns, time_unit, stream, rotate, flip, invert_polarity), parse_roi(roi)
    if not 0 <= test_share < 1:
        raise TvtaError("--test-share must be 0 or more, and less than 1")
    source_name, existing = format_path(Path(source)), ExistingData(Path(out), append)
    index = build_file_index(Path(source), Path(labels) if labels else None, list(existing.clips))
    existing.remove_imported_labels(index, source_name)
    new_labels = [label for recording in index.recordings for label in recording.labels]
    requested = [test_speakers] if isinstance(test_speakers, str) else test_speakers
    known_speakers = [clip.speaker for clip in existing.clips] + [label.speaker for label in new_labels]
    speakers = unify_names([*filter(None, known_speakers), *requested])
    test_speakers = [speakers[name] for name in requested]
    existing.validate_test_speakers(new_labels, test_speakers)

    with write_atomically(existing.root, [existing.root / IMPORT_RECORD, *list_last_page(existing.root)]) as staging:
        writer = ClipWriter(staging, index, existing, source_name, roi, options)
        staged = writer.write_clips()
        splits, split_by = existing.assign_splits(list(staged.values()), test_speakers, test_share)
        clips = list(_move_into_splits(dict(zip(staged, splits, strict=True)), staging, index, existing))
        if not existing.clips and all(clip.word == NEGATIVE_DIRECTORY for clip in clips):
            raise TvtaError(f"{source_name}: gave no word to train on; {_explain_failure(index, writer)}")
        if not clips and not any(item.reason == ALREADY_IMPORTED for item in index.skipped):
            raise TvtaError(f"{source_name}: gave no clip to append; {_explain_failure(index, writer)}")
        notes = [
            *writer.describe_orientation(),
            *writer.describe_clocks(),
            *_describe_long_clips(clips),
            *_describe_splits(clips, existing, split_by),
            *_describe_append(existing, list(staged.values()), splits),
        ]
        root_name = format_path(existing.root)
        summary = ImportSummary(source_name, root_name, split_by, clips, index.skipped, index.unused, notes)
        write_record(staging / IMPORT_RECORD, existing.merge_record(summary))
    return summary


def _move_into_splits(
    splits: dict[ImportedClip, Split], staging: Path, index: FileIndex, existing: ExistingData
) -> Iterator[ImportedClip]:
    trained_words = {clip.word for clip, split in (splits | existing.clips).items() if split == "train"}
    for clip, split in splits.items():
        if clip.word not in trained_words and clip.word != NEGATIVE_DIRECTORY:
            index.skip(clip.file, "the training split lacks this word", clip)
            (staging / clip.clip).unlink()
            continue
        path = Path(split, clip.word, clip.speaker or "", clip.clip)
        (staging / path).parent.mkdir(parents=True, exist_ok=True)
        (staging / clip.clip).rename(staging / path)
        yield replace(clip, clip=path.as_posix(), split=split)


def _explain_failure(index: FileIndex, writer: ClipWriter) -> str:
    if not index.skipped:
        unconfirmed = (f"{path}: {reason}" for path, reason in index.unused.items() if reason == UNCONFIRMED_REASON)
        return next(unconfirmed, f"put recordings at {LAYOUT}, or pass --labels")
    first, *others = index.skipped
    cause = f"{first.subject}: {first.reason}" + (f" (and {len(others):,} more were skipped)" if others else "")
    return "; ".join([cause, *writer.describe_orientation()])


def _describe_long_clips(clips: list[ImportedClip]) -> Iterator[str]:
    if long_clips := [clip for clip in clips if clip.word != NEGATIVE_DIRECTORY and clip.duration_us > PRESET_US]:
        longest = max(long_clips, key=lambda clip: clip.duration_us)
        yield (
            f"Longer than the presets' {PRESET_US / 1e6:g} s: {len(long_clips):,} clips, up to "
            f"{longest.duration_us / 1e6:.2f} s (tile {longest.tile}). They are stored whole; "
            "to train on all of their events, increase voxels.frames or voxels.bin_us"
        )


def _describe_splits(clips: list[ImportedClip], existing: ExistingData, split_by: str) -> Iterator[str]:
    items: list[SplitMember | ImportedClip] = [*existing.members, *clips]
    if not any(item.split == "test" and item.word != NEGATIVE_DIRECTORY for item in items):
        fix = "name its speakers with --test-speakers" if split_by == BY_SPEAKER else "record each word a second time"
        yield f"No test split, which `tvta eval` needs; {fix}"
    anonymous_count = sum(not clip.speaker and clip.split == "train" for clip in clips)
    if anonymous_count and split_by == BY_SPEAKER:
        yield f"Trained on without a speaker: {anonymous_count:,} clips; put a test speaker's in <word>/<speaker>/"
    for name, attribute, group in (("recordings", "file", clips), ("speakers", "speaker", items)):
        trained = {getattr(item, attribute) for item in group if item.split == "train"}
        tested = {getattr(item, attribute) for item in group if item.split == "test"}
        if shared := trained & tested - {None}:
            yield f"In both train and test, so the test does not measure new {name}: {len(shared):,} ({min(shared)})"


def _describe_append(existing: ExistingData, members: list[SplitMember], splits: list[Split]) -> Iterator[str]:
    if existing.clips:
        yield f"Appended to {len(existing.clips):,} existing clips"
    override_count = sum(member.split not in (None, split) for member, split in zip(members, splits, strict=True))
    if override_count:
        yield f"In their recording's or speaker's existing split, not in the source's: {override_count:,} clips"
