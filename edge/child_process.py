"""Calls a function in a child process, for code that may crash or hang."""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from tvta.errors import TvtaError
from tvta.util.interrupts import defer_interrupts

REQUEST_FILE, RESPONSE_FILE, OUTPUT_FILE = "request.pickle", "response.pickle", "output.txt"
POLL_INTERVAL_S = 0.01


class ChildResult(NamedTuple):
    value: Any = None
    error: str = ""  # such as "crashed (Aborted)", or "failed: " and the message of a `TvtaError`
    output: str = ""  # the child's stdout and stderr


def call_in_child(function: str, *arguments: object, timeout_s: float, normal_exit: bool = True) -> ChildResult:
    """Call `function`, given as "module:function". Paths among `arguments` must be absolute.

    The child runs in a temporary directory, where no user file shadows a module. With `normal_exit` it runs the
    interpreter's shutdown, and a crash there is an error too. A timeout or an interrupt kills the child.
    """
    command = [sys.executable, "-X", "faulthandler", "-u", "-c", f"import {__name__}; {__name__}._serve_request()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)}
    with defer_interrupts() as run_pending_handlers, tempfile.TemporaryDirectory() as directory:
        Path(directory, REQUEST_FILE).write_bytes(pickle.dumps((function, arguments, normal_exit)))
        with Path(directory, OUTPUT_FILE).open("wb") as log:
            child = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + timeout_s
        try:
            while (status := child.poll()) is None and time.monotonic() < deadline:
                run_pending_handlers()
                time.sleep(POLL_INTERVAL_S)
        finally:
            child.kill()
            child.wait()
        output = Path(directory, OUTPUT_FILE).read_text("utf-8", "replace").rstrip()
        has_response = Path(directory, RESPONSE_FILE).exists()
        value, error = pickle.loads(Path(directory, RESPONSE_FILE).read_bytes()) if has_response else (None, "")

    if error:
        return ChildResult(None, f"failed: {error}", output)
    if has_response and status == 0:
        return ChildResult(value, "", output)
    return ChildResult(None, _describe_exit(status, timeout_s) + (" at exit" if has_response else ""), output)


def _describe_exit(status: int | None, timeout_s: float) -> str:
    if status is None:
        return f"hung for {timeout_s:g} s"
    if status == -signal.SIGKILL:
        return "was killed, probably because the system ran out of memory"
    return f"crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"


def _serve_request() -> None:
    function, arguments, normal_exit = pickle.loads(Path(REQUEST_FILE).read_bytes())
    try:
        response = pkgutil.resolve_name(function)(*arguments), ""
    except (TvtaError, OSError, ImportError) as error:
        response = None, str(error)
    Path(RESPONSE_FILE).write_bytes(pickle.dumps(response))
    if not normal_exit:
        os._exit(0)
