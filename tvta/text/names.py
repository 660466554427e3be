"""Equivalence of word and speaker names that differ only by case, Unicode normalization or invisible characters."""

import re
from collections.abc import Iterable
from unicodedata import normalize

from tvta.util.names import normalize_name

# The invisible characters that `normalize_name` keeps: joiners, variation selectors and Hangul fillers.
INVISIBLE = re.compile("[\u034f\u115f\u1160\u200c\u200d\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def get_name_key(name: str) -> str:
    """Equal for equivalent names. `casefold` would merge distinct words, such as German "Maße" and "Masse"."""
    return normalize("NFKC", normalize_name(INVISIBLE.sub("", name))).lower()


def unify_names(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to the first one that is equivalent to it."""
    first_by_key: dict[str, str] = {}
    return {name: first_by_key.setdefault(get_name_key(name), name) for name in dict.fromkeys(names)}
