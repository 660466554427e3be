"""Builds a bundle's TensorRT engines. Each step runs in a child process, since a plugin or engine can crash or hang."""

from pathlib import Path
from typing import Any

from edge.bundle import Bundle, Precision
from edge.child_process import call_in_child
from edge.gpu import has_tensorrt, require_tensorrt
from edge.gpu.engine_files import PLANS, RECORD, Variant
from export.engines.precision import FALLBACK_MESSAGE
from export.golden_errors import GoldenErrors
from tvta.errors import TvtaError
from tvta.settings.schema import Record
from tvta.util.log import log_info
from tvta.util.storage import get_cache_directory, read_record, write_atomically, write_record

STEP_FUNCTIONS = {
    "reference": "export.golden_errors:measure_cpu_errors",
    "compile": "export.engines.compiler:compile_engines",
    "check": "export.engines.check:check_engines",
}
TIMEOUT_S = {"reference": 600, "compile": 7200, "check": 600}
LOG_FILE, LOG_FORMAT_VERSION = "last-build.json", 1


class BuildLog(Record, frozen=True):
    """The messages of the last `tvta build`, stored in the cache directory for `tvta doctor --report`."""

    format_version: int
    bundle: str  # its absolute path
    lines: list[str] = []

    def add_message(self, text: str) -> None:
        """Print `text` and store it immediately, so that the log survives a build that hangs the board."""
        log_info(text)
        self.lines.extend(text.splitlines())
        with write_atomically(get_cache_directory() / LOG_FILE) as temporary_file:
            write_record(temporary_file, self)


def read_build_log() -> BuildLog | None:
    path = get_cache_directory() / LOG_FILE
    return read_record(path, BuildLog, LOG_FORMAT_VERSION) if path.is_file() else None


def get_fallback_order(precision: Precision, plugins: bool) -> list[Variant]:
    """The variants to try, fastest first. FP16 scales have been reported not to build on an Orin."""
    return [
        Variant(uses_plugins, fp32_qdq)
        for uses_plugins in ((True, False) if plugins else (False,))
        for fp32_qdq in ((False, True) if precision == "int8" else (False,))
    ]


def build_engines(bundle: Path | str, plugins: bool = True) -> Path:
    """Try each engine variant in order, store the first that passes its self-check, and return its directory.

    Without `plugins`, only portable engines are tried. Raises `TvtaError` if none passes; existing engines then remain.
    Without TensorRT, this selects the faster of the CPU backend's two execution providers.
    """
    opened = Bundle.open(bundle)
    if not has_tensorrt():
        from export.engines.cpu import choose_cpu_provider

        log_info("TensorRT is not installed for this Python, so this is a CPU build; on a Jetson, see `tvta doctor`")
        return choose_cpu_provider(opened)
    opened.require_conventional("TensorRT")
    require_tensorrt()
    from edge.gpu.engines import get_engine_directory

    source, directory = opened.directory.resolve(), get_engine_directory(opened)
    log = BuildLog(LOG_FORMAT_VERSION, str(source))
    cpu_errors = opened.manifest.cpu_errors or _measure_cpu_errors(opened, log)
    variants = get_fallback_order(opened.manifest.precision, plugins)
    for number, variant in enumerate(variants, 1):
        attempt = f"attempt {number} of {len(variants)}"
        log.add_message(f"Building the {variant} ({attempt}), which can take minutes")
        try:
            with write_atomically(directory, replaces=[directory / name for name in (RECORD, *PLANS)]) as staging:
                _run_step(log, "compile", source, staging, variant)
                _run_step(log, "check", source, staging, cpu_errors)
        except TvtaError as error:
            log.add_message(f"The {variant} is rejected: {error}")
        else:
            log.add_message(f"Stored the {variant} ({attempt})")
            return directory
    has_fallback = any(FALLBACK_MESSAGE in line for line in log.lines)
    fix = "export with --precision fp16" if has_fallback else "use --backend cpu"
    raise TvtaError(
        f"{bundle}: no engine passed its check, so none was stored; "
        f"{fix}, and attach the file from `tvta doctor --report report.txt` to a bug report"
    )


def _measure_cpu_errors(bundle: Bundle, log: BuildLog) -> GoldenErrors:
    """For a bundle that does not store `cpu_errors`. This is the only step that needs ONNX Runtime."""
    try:
        return _run_step(log, "reference", bundle.directory.resolve())
    except TvtaError as error:
        log.add_message(f"No engine is built, since the CPU backend's error is unknown: {error}")
        fix = "export it again, or select a power mode with all cores on"
        raise TvtaError(f"{bundle.directory}: this older bundle needs the CPU backend, but {error}; {fix}") from error


def _run_step(log: BuildLog, step: str, *arguments: object) -> Any:
    # Only the check step represents a user's program, so only its interpreter exit must succeed.
    outcome = call_in_child(STEP_FUNCTIONS[step], *arguments, timeout_s=TIMEOUT_S[step], normal_exit=step == "check")
    if outcome.output:
        log.add_message(outcome.output)
    if outcome.error:
        raise TvtaError(f"its {step} step {outcome.error}")
    return outcome.value
