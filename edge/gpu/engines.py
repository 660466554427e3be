"""Reads and writes a bundle's TensorRT engines for this GPU and TensorRT version."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import tensorrt as trt
from msgspec.structs import replace

from edge.bundle import ENGINES, Bundle, compute_sha256
from edge.gpu.cuda import get_gpu
from edge.gpu.engine_files import FORMAT_VERSION, PLANS, RECORD, EngineKey, EngineRecord, Variant
from edge.gpu.plugins import retain_reference
from edge.gpu.signatures import SIGNATURES_VERSION
from tvta.errors import TvtaError
from tvta.util.log import log_info
from tvta.util.storage import read_record, read_verified, write_record


def compute_engine_key(bundle: Bundle) -> EngineKey:
    gpu, graphs = get_gpu(), compute_sha256("".join(bundle.manifest.files.values()).encode())
    return EngineKey(gpu.name, gpu.architecture, gpu.multiprocessors, trt.__version__, SIGNATURES_VERSION, graphs)


def get_platform_tag() -> str:
    gpu = get_gpu()
    return re.sub(r"[^\w.]+", "-", f"{gpu.name} {gpu.architecture}x{gpu.multiprocessors} trt{trt.__version__}")


def get_engine_directory(bundle: Bundle) -> Path:
    return bundle.directory / ENGINES / f"{get_platform_tag()}-{compute_engine_key(bundle).graphs[:12]}"


def write_engines(directory: Path, bundle: Bundle, variant: Variant, encoder: bytes, decoder: bytes) -> None:
    directory.mkdir()
    for name, plan in zip(PLANS, (encoder, decoder), strict=True):
        (directory / name).write_bytes(plan)
    hashes = (compute_sha256(encoder), compute_sha256(decoder))
    record = EngineRecord(FORMAT_VERSION, compute_engine_key(bundle), variant.plugins, hashes, variant.fp32_qdq)
    write_record(directory / RECORD, record)


def read_engines(directory: Path, bundle: Bundle) -> tuple[EngineRecord, list[bytes]]:
    """The record and the plans in `directory`. Raises `TvtaError` unless their key matches `bundle` and this GPU."""
    key, fix = compute_engine_key(bundle), f"run `tvta build {bundle.directory}`"

    def create_error(cause: str = "") -> TvtaError:
        missing = f"no engine for {key.gpu} with TensorRT {key.tensorrt}"
        return TvtaError(f"{bundle.directory}: {missing}{cause}; {fix}, or use --backend cpu")

    if not (directory / RECORD).is_file():
        if count := _find_other_multiprocessor_count(directory.parent, key):
            raise create_error(f" in this power mode, which has {key.multiprocessors} multiprocessors and not {count}")
        raise create_error()
    record = read_record(directory / RECORD, EngineRecord, FORMAT_VERSION)
    if replace(record.key, plugin_version=key.plugin_version) != key:
        raise create_error()
    if record.plugins and record.key.plugin_version != key.plugin_version:
        raise create_error(", since another release of tvta built this one")
    hashes = zip(PLANS, record.hashes, strict=True)
    return record, [read_verified(directory / name, digest, fix) for name, digest in hashes]


def _find_other_multiprocessor_count(engines_directory: Path, key: EngineKey) -> int | None:
    """The multiprocessor count of a stored engine whose key differs from `key` only in that field."""
    for path in engines_directory.glob(f"*/{RECORD}"):
        with suppress(TvtaError):  # the record of another platform may have another schema
            other = read_record(path, EngineRecord, FORMAT_VERSION).key
            if other != key and replace(other, multiprocessors=key.multiprocessors) == key:
                return other.multiprocessors
    return None


class _Logger(trt.ILogger):
    """Replaces TensorRT's default logger, which writes to stdout."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)

    def log(self, severity: trt.ILogger.Severity, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.WARNING):
            log_info(f"TensorRT: {message}")


@cache
def get_logger() -> trt.ILogger:
    return retain_reference(_Logger())
