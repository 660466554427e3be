"""The faster execution provider for a bundle on this processor, as measured by `tvta build`."""

import re
from pathlib import Path

from edge.bundle import ENGINES, Bundle
from edge.gpu.engine_files import RECORD
from tvta.jit.compiler import get_host_processor
from tvta.settings.schema import Record
from tvta.util.storage import read_record

FORMAT_VERSION = 1


class ProviderChoice(Record, frozen=True):
    format_version: int
    kernels: bool
    kernels_ms: float | None  # for a full clip; None if the kernels are unsupported or gave wrong outputs
    onnx_runtime_ms: float


def get_choice_directory(bundle: Bundle) -> Path:
    """The directory's name identifies the processor and the bundle's checksum."""
    processor = re.sub(r"[^\w.]+", "-", f"{get_host_processor().triple.partition('-')[0]} {get_host_processor().name}")
    return bundle.directory / ENGINES / f"cpu-{processor}-{bundle.manifest.checksum[:12]}"


def read_kernel_choice(bundle: Bundle) -> bool | None:
    """Return whether the compiled kernels are faster, or None if the bundle has not been timed on this processor."""
    path = get_choice_directory(bundle) / RECORD
    return read_record(path, ProviderChoice, FORMAT_VERSION).kernels if path.is_file() else None
