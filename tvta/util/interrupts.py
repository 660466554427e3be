"""Deferral of Ctrl-C during a critical section.

Python can raise `KeyboardInterrupt` in the main thread between any two statements, including between the acquisition
of a lock and the start of its `with` block. The lock, thread or temporary file is then never released.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# The signals whose Python handlers commonly raise: Ctrl-C, a termination request and a timeout.
DEFERRED_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGALRM")]


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], None]]:
    """Run the handlers of `DEFERRED_SIGNALS` after the block instead of inside it.

    Yields a function that runs the handlers of the pending signals. A long block must call it periodically.
    """
    handlers: dict[int, Any] = {}
    pending: dict[int, Any] = {}  # signal number to stack frame

    def run_pending_handlers() -> None:
        while pending:
            number, frame = pending.popitem()
            handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():  # no other thread runs signal handlers
            for number in DEFERRED_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, pending.__setitem__)
        yield run_pending_handlers
    finally:
        for restored_number, handler in reversed(handlers.items()):
            signal.signal(restored_number, handler)
        run_pending_handlers()
