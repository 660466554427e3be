"""The `tvta` logger and progress bars. Both write to stderr, so that stdout contains only results."""

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import TypeVar

Item = TypeVar("Item")


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a progress bar may have replaced, and tolerates a closed one."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is None:
            return
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        try:
            sys.stderr.write(self.format(record).encode(encoding, "backslashreplace").decode(encoding) + "\n")
            sys.stderr.flush()
        except (BlockingIOError, ValueError):  # a full non-blocking pipe, or a closed file object
            pass
        except OSError:  # Python would retry the buffered text at exit, and then exit with status 120
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


_logger = logging.getLogger("tvta")
_logger.addHandler(_StderrHandler())
_logger.setLevel(_logger.level or logging.INFO)  # an application may have set the level before this import
_logger.propagate = False


def log_info(message: str) -> None:
    _logger.info(message)


def log_warning(message: str) -> None:
    _logger.warning("warning: %s", message)


@lru_cache(maxsize=16)
def log_warning_once(message: str) -> None:
    """For a warning about a file, which a command may read several times."""
    log_warning(message)


def track_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, with a progress bar if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    is_visible = console.is_terminal and _logger.isEnabledFor(logging.INFO)
    yield from track(items, description, total, console=console, transient=True) if is_visible else items


@contextmanager
def suppress_output(quiet: bool = True) -> Iterator[None]:
    was_disabled = _logger.disabled
    _logger.disabled = was_disabled or quiet
    try:
        yield
    finally:
        _logger.disabled = was_disabled


class WarningAggregator:
    """Counts warnings that may repeat indefinitely, and logs each `message` at most once a second."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._last_logged: dict[str, tuple[float, int]] = {}  # the time and the count, by message
        self._active_conditions: set[str] = set()

    def __call__(self, message: str, detail: str = "", count: int = 1) -> None:
        self.counts[message] += count
        if message not in self._last_logged or time.monotonic() - self._last_logged[message][0] >= 1:
            self._log_count(message, detail)

    def update_condition(self, message: str, is_active: bool, detail: str = "") -> None:
        """For a persistent condition: log `message` each time that `is_active` becomes true."""
        if not is_active:
            self._active_conditions.discard(message)
        elif message not in self._active_conditions:
            self._active_conditions.add(message)
            self.counts[message] += 1
            log_warning(message + (f" ({detail})" if detail else ""))

    def log_summary(self) -> None:
        for message, (_, count) in self._last_logged.items():
            if count < self.counts[message]:
                self._log_count(message)

    def _log_count(self, message: str, detail: str = "") -> None:
        self._last_logged[message] = time.monotonic(), self.counts[message]
        log_warning(f"{message} ({detail + '; ' if detail else ''}{self.counts[message]:,} so far)")
