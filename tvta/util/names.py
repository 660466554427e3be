"""Names of words and speakers, which are also used as directory names."""

import unicodedata

from tvta.errors import TvtaError

MAX_NAME_BYTES = 200
JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # part of the spelling in Persian and in Indic scripts


def normalize_name(name: str) -> str:
    """`name` in Unicode NFC, with single spaces and without invisible format characters such as U+200B."""
    ignored = {character for character in name if unicodedata.category(character) == "Cf"}
    if any(character.isalpha() and ord(character) >= 0x590 for character in name):  # Hebrew and later blocks
        ignored -= set(JOINERS)
    visible = "".join(character for character in name if character not in ignored)
    return unicodedata.normalize("NFC", " ".join(word.strip(JOINERS) for word in visible.split()))


def validate_name(name: str, role: str) -> None:
    """Raise `TvtaError` unless `name` can be one visible directory name. `role` is "word" or "speaker"."""
    is_printable = all(character.isprintable() or character in JOINERS for character in name)
    is_one_component = not name.startswith(".") and not set(name) & set("/\\")
    if not (is_printable and is_one_component and normalize_name(name) and len(name.encode()) <= MAX_NAME_BYTES):
        raise TvtaError(
            f"the {role} {name!r} is not a valid directory name; "
            f"use at most {MAX_NAME_BYTES} bytes of printable text with no slash or leading dot"
        )
