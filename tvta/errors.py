"""Errors caused by the user's input."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class TvtaError(ValueError):
    """Invalid input. The message is one line that names the cause and, where there is one, the fix."""


class TruncatedFileError(TvtaError):
    """A recording ends early or is damaged, but the events that were read before this error are intact."""


@contextmanager
def error_context(subject: Path | str) -> Iterator[None]:
    """Prefix the message of any `TvtaError` raised in the block with `subject`."""
    try:
        yield
    except TvtaError as error:
        raise TvtaError(f"{subject}: {error}") from error
