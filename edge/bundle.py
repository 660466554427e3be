"""Reads and writes a bundle, the directory that contains everything needed for inference."""

import hashlib
import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto

from edge.weights import WEIGHTS, StoredArrays, attach_weights, detach_weights
from tvta.errors import TvtaError
from tvta.metrics.confidence import Confidence
from tvta.settings.schema import Record
from tvta.settings.voxels import migrate_voxel_config
from tvta.util.storage import (
    BUNDLE_RECORD,
    read_record,
    read_verified,
    require_directory_type,
    verify_checksum,
    write_record,
)
from tvta.voxels import VoxelConfig, Voxels

FORMAT_VERSION = 2
FILES = ("encoder.onnx", "decoder.onnx", "golden.npz", WEIGHTS)
NIR = "encoder.nir"  # only in a spiking bundle
ENGINES = "engines"  # the output directory of `tvta build`
WEIGHT_ALIGNMENT = 64
ADVICE = "copy or export the bundle again"

Precision = Literal["fp32", "fp16", "int8"]


class Graphs(NamedTuple):
    encoder: ModelProto
    decoder: ModelProto


class Golden(NamedTuple):
    """Synthetic clips, and PyTorch's outputs for them."""

    voxels: Voxels
    logits: NDArray[np.float32]
    viseme_logits: NDArray[np.float32]


class Manifest(Record, frozen=True):
    format_version: int
    precision: Precision
    vocabulary: dict[str, tuple[str, ...]]  # each word's visemes, in the order of the logits
    visemes: tuple[str, ...]  # the CTC labels, the blank first
    voxels: VoxelConfig
    context_frames: int  # frames that the encoder reads on each side of a frame
    spiking: bool = False  # the encoder then has a NIR file, and keeps potentials from frame to frame
    chip_output: tuple[int, int, int] | None = None  # the channels, rows and columns of a Speck encoder's last core
    confidence: Confidence = Confidence()
    sensitivity: dict[str, float] = {}  # of each quantizable layer
    float_layers: tuple[str, ...] = ()  # quantizable layers that the accuracy budget left in FP16
    four_bit_layers: tuple[str, ...] = ()  # layers with int4 weights
    cpu_errors: tuple[tuple[float, float], ...] = ()  # on each golden clip's word and viseme logits, for `build`
    files: dict[str, str] = {}  # name to SHA-256
    checksum: str = ""  # of the fields above


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    graphs_without_weights: Graphs  # large weights are external tensors
    golden_archive: bytes

    @classmethod
    def open(cls, directory: Path | str) -> "Bundle":
        """Read a bundle. Raises `TvtaError` if a file is missing or does not match its checksum."""
        directory = Path(directory)
        require_directory_type(directory, "bundle")
        path = directory / BUNDLE_RECORD
        manifest = read_record(path, Manifest, FORMAT_VERSION)
        names = (*FILES, NIR) if manifest.spiking else FILES
        if mismatched := sorted(set(manifest.files) ^ set(names)):
            raise TvtaError(f"{path}: 'files' differs from {', '.join(names)} in '{mismatched[0]}'; export it again")
        if manifest.checksum != _compute_manifest_checksum(content := path.read_bytes()):
            raise TvtaError(f"{path}: changed since it was written; {ADVICE}")
        manifest = msgspec.structs.replace(manifest, voxels=migrate_voxel_config(json.loads(content)["voxels"]))
        checksums = manifest.files
        encoder, decoder, golden = (read_verified(directory / name, checksums[name], ADVICE) for name in names[:3])
        for name in names[3:]:  # the weights are memory-mapped later, and only a simulator reads the NIR file
            verify_checksum(directory / name, checksums[name], ADVICE)
        graphs = Graphs(onnx.load_from_string(encoder), onnx.load_from_string(decoder))
        return cls(directory, manifest, graphs, golden)

    @cached_property
    def golden(self) -> Golden:
        return Golden(**np.load(io.BytesIO(self.golden_archive)))

    @cached_property
    def graphs(self) -> Graphs:
        # onnx.load rejects external data behind a symbolic link, as DVC and git-annex create.
        graphs = self.graphs_without_weights
        return Graphs(*(attach_weights(graph, StoredArrays(graph, self.directory)) for graph in graphs))

    def require_conventional(self, use: str) -> None:
        if self.manifest.spiking:
            raise TvtaError(f"{self.directory}: a spiking bundle is not for {use}; use the cpu backend, or its {NIR}")

    @property
    def size_bytes(self) -> int:
        return sum((self.directory / name).stat().st_size for name in self.manifest.files)


def write_bundle(directory: Path, manifest: Manifest, graphs: Graphs, golden: Golden, nir: bytes = b"") -> None:
    archive, weights = io.BytesIO(), io.BytesIO()
    np.savez_compressed(archive, **golden._asdict())

    def store_weights(array: NDArray) -> int:
        weights.write(bytes(-weights.tell() % WEIGHT_ALIGNMENT))
        offset = weights.tell()
        weights.write(array.tobytes())
        return offset

    serialized = [detach_weights(graph, store_weights).SerializeToString() for graph in graphs]
    contents = dict(zip(FILES, (*serialized, archive.getvalue(), weights.getvalue()), strict=True))
    if manifest.spiking:
        contents[NIR] = nir
    directory.mkdir()
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    checksums = {name: compute_sha256(content) for name, content in contents.items()}
    manifest = msgspec.structs.replace(manifest, files=checksums)
    checksum = _compute_manifest_checksum(msgspec.json.encode(manifest))
    write_record(directory / BUNDLE_RECORD, msgspec.structs.replace(manifest, checksum=checksum))


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _compute_manifest_checksum(manifest_json: bytes) -> str:
    """Hash the stored JSON values, so that neither whitespace nor fields added by later releases change the result."""
    return compute_sha256(json.dumps(json.loads(manifest_json) | {"checksum": ""}).encode())
