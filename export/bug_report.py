"""The file for a bug report. It contains no recording, word, weight, or name of a user, host or directory."""

import os
import platform
import re
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from edge.child_process import call_in_child
from edge.doctor import examine
from export.engines.build import BuildLog, read_build_log
from tvta.util.storage import get_cache_directory, require_replaceable_file, write_atomically

TITLE = "TVTA bug report"
PACKAGES = re.compile(r"tvta|numpy|onnx.*|llvmlite|tensorrt.*|cuda-.*|nvidia-cuda-.*", re.IGNORECASE)
PROFILE_RUNS, PROFILE_TIMEOUT_S = 21, 600


def write_bug_report(file: Path | str) -> Path:
    """Write the versions, the log of the last `tvta build` with its self-check, and that engine's times by layer.

    Raises `TvtaError` if `file` exists and is not an earlier report.
    """
    file = Path(file)
    require_replaceable_file(file, TITLE.encode())
    log = read_build_log()
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    system = f"{platform.platform()}, {os.cpu_count()} cores online, {memory_gb:.1f} GB of memory"
    packages = {f"{each.name} {each.version}" for each in distributions() if PACKAGES.fullmatch(each.name or "")}
    sections = {"Machine": [*map(str, examine()), system], "Packages": sorted(packages)}
    if log:
        sections |= {"Last build": log.lines, "Times by layer, in ms": _profile_layers(Path(log.bundle))}
    else:
        sections["Last build"] = ["No engine has been built by this user."]
    text = "\n\n".join([TITLE, *("\n".join([f"== {name}", *lines]) for name, lines in sections.items())])
    with write_atomically(file) as temporary_file:
        temporary_file.write_text(_redact_directories(text, log) + "\n", "utf-8")
    return file


def _profile_layers(bundle: Path) -> list[str]:
    timed = call_in_child("edge.gpu.layer_times:measure_layer_times", bundle, PROFILE_RUNS, timeout_s=PROFILE_TIMEOUT_S)
    lines = timed.output.splitlines()
    if timed.error:
        return [*lines, f"Timing {timed.error}"]
    for engine, times_ms in timed.value.items():
        lines.append(f"{sum(times_ms.values()):9.3f}  the whole {engine}")
        lines += [f"{ms:9.3f}    {layer}" for layer, ms in times_ms.items()]
    return lines


def _redact_directories(text: str, log: BuildLog | None) -> str:
    """Directory names identify users and projects. Known ones get a label; other paths keep only the file name."""
    labels = dict.fromkeys((*sys.path, sys.prefix), "PYTHON")
    labels |= {str(Path.home()): "HOME", str(get_cache_directory()): "CACHE", tempfile.gettempdir(): "TEMP"}
    if log:
        labels[log.bundle] = "BUNDLE"
    for directory in sorted(labels, key=len, reverse=True):
        if Path(directory).is_absolute() and directory != "/":
            text = re.sub(rf"(?<![\w/]){re.escape(directory)}(?![\w-])", labels[directory], text)
    # The remaining directories under HOME or TEMP, and those of any absolute path outside /etc and /usr.
    return re.sub(r"(?<![\w/.])(?:HOME|TEMP|(?!/etc/|/usr/))(?:/[^/\s\"']+)+/", ".../", text)
