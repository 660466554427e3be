import io
import logging
import os
import subprocess
import sys

import pytest

from tvta.util.log import WarningAggregator, log_info, log_warning, suppress_output

PROGRAM = """
from tvta.util.log import log_info, track_progress
for _ in track_progress(range(2), "Working"):
    log_info("message")
print("result")
"""


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", ""], ids=["closed", "full", "broken_pipe"])
def test_unwritable_stderr_ignored(redirection):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = ["sh", "-c", f'"$0" -c "$1" {redirection}', sys.executable, PROGRAM]
    with os.fdopen(write_end, "wb") as pipe:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=pipe, text=True)
    assert (result.returncode, result.stdout) == (0, "result\n")


def test_ascii_stderr_escapes_accents(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(content := io.BytesIO(), "ascii"))
    log_info("café 100% [bold]")
    assert content.getvalue() == b"caf\\xe9 100% [bold]\n"


def test_logger_level_and_suppression_filter_messages(capsys, caplog):
    with suppress_output(), suppress_output(False):
        log_warning("suppressed")
    with caplog.at_level(logging.WARNING, "tvta"):
        log_info("filtered")
        log_warning("shown")
    assert capsys.readouterr() == ("", "warning: shown\n")


def test_repeated_warning_aggregated(capsys, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0)
    warn = WarningAggregator()
    for _ in range(3):
        warn("dropped", count=500)
    warn.log_summary()
    assert capsys.readouterr().err == "warning: dropped (500 so far)\nwarning: dropped (1,500 so far)\n"
