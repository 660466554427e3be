"""The stored format of an engine directory, and the variants that it can contain. This does not import TensorRT."""

from pathlib import Path
from typing import NamedTuple

from tvta.settings.schema import Record

FORMAT_VERSION = 1
RECORD = "engine.json"
PLANS = ("encoder.engine", "decoder.engine")


class Variant(NamedTuple):
    plugins: bool  # otherwise the loops are standard ONNX
    fp32_qdq: bool = False  # an INT8 graph's scales and floating-point tensors are FP32 instead of FP16

    def __str__(self) -> str:
        return f"{'plugin' if self.plugins else 'portable'} engine" + (" with FP32 Q/DQ" if self.fp32_qdq else "")


class EngineKey(Record, frozen=True):
    """Everything that an engine depends on."""

    gpu: str
    architecture: str
    multiprocessors: int  # Orin modules share a name and an architecture, and a power mode may disable some
    tensorrt: str
    plugin_version: str
    graphs: str


class EngineRecord(Record, frozen=True):
    format_version: int
    key: EngineKey
    plugins: bool
    hashes: tuple[str, str]  # of PLANS
    fp32_qdq: bool = False
    layers: dict[str, str] = {}  # each layer's precision, from the engine inspector; earlier releases stored none
    int8_confirmed: bool = False  # the inspector reported an INT8 kernel for every quantized convolution

    @property
    def variant(self) -> Variant:
        return Variant(self.plugins, self.fp32_qdq)


def list_engine_files(directory: Path) -> list[Path]:
    """The files that `tvta build` wrote. Without a RECORD, files of these names belong to the user."""
    return [directory / name for name in (RECORD, *PLANS)] if (directory / RECORD).is_file() else []
