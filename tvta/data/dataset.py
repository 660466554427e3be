"""Data sets: `{train,val,test}/<word>/[<speaker>/]<clip>.npy`, which includes the layout of DVS-Lip."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, get_args
from unicodedata import normalize

import numpy as np

from tvta.data.files import IgnoredFile, contains_recordings, format_path, walk_directory
from tvta.errors import TvtaError, error_context
from tvta.events import Events, read_npy
from tvta.frontend.localization import Localization, localize_word
from tvta.text.names import unify_names
from tvta.util.storage import list_visible_entries
from tvta.voxels import VoxelConfig, Voxels, voxelize

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
NEGATIVE_DIRECTORY = "_none"
IMPORT_RECORD, SHEETS_DIRECTORY = "import.json", "sheets"
LAYOUT = "<word>/[<speaker>/]<clip>.npy"


@dataclass(frozen=True)
class Clip:
    path: Path
    word: str
    speaker: str | None = None
    _localizations: dict[VoxelConfig, Localization] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def is_word(self) -> bool:
        return self.word != NEGATIVE_DIRECTORY

    @property
    def name(self) -> str:
        """The path relative to the split's directory."""
        return "/".join(filter(None, (self.word, self.speaker, format_path(self.path.name))))

    @property
    def recording(self) -> tuple[str | None, str | Path]:
        """Equal for a speaker's clips that are named `<recording>@<n>`, and unique for any other clip."""
        return self.speaker, self.path.stem.rpartition("@")[0] or self.path

    def read_events(self) -> Events:
        try:
            return read_npy(self.path)
        except TvtaError as error:  # the message may name an option, which commands that read data sets lack
            command = " (an option of `tvta data import`)" if " --" in str(error) else ""
            raise TvtaError(f"{format_path(self.path)}: {error}{command}") from error

    def get_localization(self, config: VoxelConfig) -> Localization:
        """The front end's result, cached. Raises `TvtaError` if the clip is unusable."""
        if config not in self._localizations:
            events = self.read_events()
            max_x, max_y, side_px = events.x.max(), events.y.max(), config.sensor_px
            with error_context(format_path(self.path)):
                if max(max_x, max_y) >= side_px:
                    raise TvtaError(
                        f"events reach x = {max_x}, y = {max_y}, beyond a clip's {side_px} x {side_px} pixels; "
                        "`tvta data import` crops such recordings to the mouth"
                    )
                self._localizations[config] = localize_word(events, config)
        return self._localizations[config]

    def compute_voxels(self, config: VoxelConfig) -> Voxels:
        return voxelize(self.get_localization(config).apply(self.read_events(), config), config)

    def compute_digest(self) -> str:
        return hashlib.sha256(self.word.encode() + self.path.read_bytes()).hexdigest()


class SplitContents(NamedTuple):
    clips: list[Clip]  # of words
    negatives: list[Clip]
    ignored_files: list[IgnoredFile]


def list_clips(data: Path, split: Split) -> list[Clip]:
    """The split's clips of words. Raises `TvtaError` if there are none, or as `read_split` does."""
    clips = read_split(data, split).clips
    if not clips:
        raise TvtaError(f"{format_path(find_root(data) / split)}: no clips; they belong at {split}/{LAYOUT}")
    return clips


def read_split(data: Path, split: Split) -> SplitContents:
    """`read_contents`, but raises `TvtaError` if a recording in the split is misplaced or is not a clip."""
    contents = read_contents(data, split)
    if errors := [entry for entry in contents.ignored_files if entry.is_error]:
        others = f" (and {len(errors) - 1:,} more, which `tvta data check` lists)" if len(errors) > 1 else ""
        raise TvtaError(f"{errors[0]}{others}")
    return contents


def read_contents(data: Path, split: Split) -> SplitContents:
    """Classify the split's files by their paths. Equivalent words, and equivalent speakers, get one name."""
    root = find_root(data)
    directory = root / split
    depth = len(directory.parts)
    entries = walk_directory(directory, lambda path: _find_directory_error(path.parts[depth:]) is not None)
    classified = [_classify_entry(entry, depth) for entry in entries] if directory.is_dir() else []
    clips = [entry for entry in classified if isinstance(entry, Clip)]
    # Of equivalent names, the shortest has no invisible characters. The training split's names take precedence.
    training_words = sorted((_decode_name(path.name) for path in sorted(root.glob("train/*"))), key=len)
    words = unify_names([NEGATIVE_DIRECTORY, *training_words, *(clip.word for clip in clips)])
    speakers = unify_names(sorted((clip.speaker for clip in clips if clip.speaker), key=len))
    clips = [Clip(clip.path, words[clip.word], speakers.get(clip.speaker or "")) for clip in clips]
    return SplitContents(
        [clip for clip in clips if clip.is_word],
        [clip for clip in clips if not clip.is_word],
        [entry for entry in classified if isinstance(entry, IgnoredFile)],
    )


def list_non_split_entries(data: Path) -> list[IgnoredFile]:
    """The entries of `data` other than its splits, and the record and contact sheet of an import."""
    root = find_root(data)
    used = {root, *(root / split for split in SPLITS if (root / split).is_dir())}
    if (root / IMPORT_RECORD).is_file():
        used |= {root / IMPORT_RECORD, root / SHEETS_DIRECTORY}
    return [
        entry if isinstance(entry, IgnoredFile) else IgnoredFile(entry, "outside train/, val/ and test/")
        for directory in dict.fromkeys((data, root))
        for entry in walk_directory(directory, lambda _: True)
        if entry not in used
    ]


def find_root(data: Path) -> Path:
    """The directory that contains the splits: `data`, or a child of it, as extracting an archive often creates."""
    if not data.is_dir():
        raise TvtaError(f"{data}: " + ("not a directory; extract it first" if data.exists() else "no such directory"))
    for candidates in ([data], list_visible_entries(data)):
        roots = [path for path in candidates if any((path / split).is_dir() for split in SPLITS)]
        if len(roots) == 1:
            return roots[0]
        if roots:
            raise TvtaError(f"{data}: contains several data sets ({', '.join(root.name for root in roots)}); pass one")
    raise TvtaError(f"{data}: not a data set, as it has no train/{LAYOUT}; `tvta data import` creates one")


def _decode_name(name: str) -> str:
    return normalize("NFC", format_path(name))  # macOS stores file names in NFD


def _find_directory_error(names: tuple[str, ...]) -> str | None:
    """`names` is a directory's path relative to the split."""
    if len(names) > 2:
        return f"nested too deeply; clips belong at {LAYOUT}"
    return None if format_path(names[0]) == names[0] else "this word's name is not UTF-8; rename the directory"


def _classify_entry(entry: Path | IgnoredFile, split_depth: int) -> Clip | IgnoredFile:
    if isinstance(entry, IgnoredFile):
        return entry
    names, is_npy = entry.parts[split_depth:], entry.suffix.lower() == ".npy"
    if _find_directory_error(names) and entry.is_dir():
        return IgnoredFile(entry, str(_find_directory_error(names)), contains_recordings(entry))
    if len(names) == 1:
        return IgnoredFile(entry, f"not in a word's directory; clips belong at {LAYOUT}", is_npy)
    if is_npy:
        return Clip(entry, *map(_decode_name, names[:-1]))
    return IgnoredFile(entry, "not a .npy clip; `tvta data import` converts recordings", contains_recordings(entry))


def label_clips(clips: Sequence[Clip], words: Sequence[str]) -> list[int]:
    """The index of each clip's word in `words`."""
    indexes = {word: index for index, word in enumerate(words)}
    for clip in clips:
        if clip.word not in indexes:
            raise TvtaError(f"{clip.path}: the word '{clip.word}' is not among the words of the training split")
    return [indexes[clip.word] for clip in clips]


def sample_clips(clips: Sequence[Clip], count: int, seed: int) -> tuple[list[Clip], list[Clip]]:
    """A random sample of `count` clips, stratified by word, and the remaining clips."""
    rng = np.random.default_rng(seed)
    by_word = defaultdict(list)
    for clip in clips:
        by_word[clip.word].append(clip)
    # Each word's clips are spread evenly over (0, 1), so every prefix of the order is stratified.
    ranks = {
        clip: (index + offset) / len(group)
        for group, offset in zip(by_word.values(), rng.random(len(by_word)), strict=True)
        for clip, index in zip(group, rng.permutation(len(group)), strict=True)
    }
    order = sorted(clips, key=ranks.__getitem__)
    return order[:count], order[count:]
