"""Clips from any indexable set of (events, word), such as a list or a tonic data set."""

import hashlib
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from unicodedata import normalize

from tvta.data.dataset import Clip
from tvta.errors import TvtaError, error_context
from tvta.events import Events, as_events
from tvta.util.log import track_progress


class Indexable(Protocol):
    """Each item is an event array with its word, or with the word's index in an attribute `classes`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class IndexedClip(Clip):
    """A clip that is fetched from `items` on each access. `path` only identifies it in messages."""

    items: Indexable = field(repr=False)
    index: int

    # Items of two data sets have equal paths, so clips compare by identity.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def read_events(self) -> Events:
        events, _ = self.items[self.index]
        with error_context(self.path):
            return as_events(events)

    def compute_digest(self) -> str:
        return hashlib.sha256(self.word.encode() + self.read_events().to_array().tobytes()).hexdigest()


def list_indexed_clips(items: Indexable) -> list[Clip]:
    """Fetches each item once, for its word."""
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TvtaError(f"data must be a directory or an indexable set of (events, word), not {type(items).__name__}")
    classes = _get_classes(items)
    clips: list[Clip] = []
    for index in track_progress(range(len(items)), "Listing clips"):
        name = Path(f"item {index}")
        with error_context(name):
            clips.append(IndexedClip(name, _parse_word(items[index], classes), items=items, index=index))
    return clips


def _get_classes(items: object) -> dict[int, object] | None:
    """Each target's word. A wrapper, such as torch's `Subset` or tonic's caches, stores its data set as `dataset`."""
    classes = getattr(items, "classes", None)
    if classes is None:
        return _get_classes(items.dataset) if hasattr(items, "dataset") else None
    if isinstance(classes, Mapping):  # from word to target
        return {target: word for word, target in classes.items()}
    return dict(enumerate(classes))


def _parse_word(item: object, classes: dict[int, object] | None) -> str:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TvtaError("not a pair of (events, word)")
    word = item[1]
    if not isinstance(word, str):
        try:
            target = operator.index(word)
        except TypeError as error:
            raise TvtaError(f"its word must be a string or an integer, not {type(word).__name__}") from error
        if classes is not None and target not in classes:
            raise TvtaError(f"the target {target} is not among the data set's {len(classes)} classes")
        word = target if classes is None else classes[target]
    return normalize("NFC", str(word))
