"""A calibration: INT8 ranges and each layer's sensitivity, stored with the run that they belong to."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from calibration.observers import Method
from calibration.quantizer import Precisions, Quantizer
from calibration.ranges import measure_ranges
from calibration.sensitivity import measure_sensitivity
from edge.bundle import Graphs, Manifest
from edge.cpu import CpuBackend
from tvta.data.dataset import Clip, sample_clips
from tvta.errors import TvtaError
from tvta.settings.schema import NonNegativeInt, Record
from tvta.util.log import log_info
from tvta.util.storage import read_record, write_atomically, write_record

FORMAT_VERSION = 1
RECORD = "calibration.json"
MAX_CHECK_CLIPS = 256
SENSITIVITY_CLIPS, SENSITIVITY_CLIPS_IF_LARGE = 64, 8  # each is run once for every layer
LARGE_BYTES = 50_000_000


class CalibrationSettings(Record, frozen=True):
    method: Method = "least-error"
    clips: Annotated[int, msgspec.Meta(ge=1)] = 256
    seed: NonNegativeInt = 0


class CalibrationSample(NamedTuple):
    """Two disjoint samples of training clips, each stratified by word."""

    range_clips: list[Clip]  # on which activation ranges are measured
    check_clips: list[Clip]  # on which sensitivity and the accuracy drop are measured


def sample_calibration_clips(clips: Sequence[Clip], settings: CalibrationSettings) -> CalibrationSample:
    if len(clips) < 2:
        raise TvtaError("INT8 needs at least two training clips: one to calibrate on, and one to check the result")
    reserved_count = min(MAX_CHECK_CLIPS, max(1, len(clips) // 3))
    range_clips, remaining = sample_clips(clips, min(settings.clips, len(clips) - reserved_count), settings.seed)
    return CalibrationSample(range_clips, remaining[:MAX_CHECK_CLIPS])


class Calibration(Record, frozen=True):
    format_version: int
    settings: CalibrationSettings
    source: str  # a hash of the graphs, the clips and the settings
    ranges: tuple[dict[str, float], dict[str, float]]  # for the encoder and the decoder
    sensitivity: dict[str, float]  # the margin error with each layer alone in INT8, in descending order


def resolve_settings(run: Path, **overrides: object) -> CalibrationSettings:
    """The run's stored settings, or else the defaults, updated with the `overrides` that are not None."""
    stored = _read_calibration(run)
    values = msgspec.structs.asdict(stored.settings if stored else CalibrationSettings())
    values |= {key: value for key, value in overrides.items() if value is not None}
    try:
        return msgspec.convert(values, CalibrationSettings)
    except msgspec.ValidationError as error:
        raise TvtaError(f"bad calibration setting: {error}".replace("$.", "")) from error


def calibrate(
    run: Path, graphs: Graphs, manifest: Manifest, sample: CalibrationSample, settings: CalibrationSettings
) -> Calibration:
    """Calibrate and store the result in `run`, unless the stored result has the same inputs."""
    is_large = sum(graph.ByteSize() for graph in graphs) > LARGE_BYTES
    sensitivity_clips = sample.check_clips[: SENSITIVITY_CLIPS_IF_LARGE if is_large else SENSITIVITY_CLIPS]
    digest = hashlib.sha256(msgspec.json.encode([settings, manifest.voxels]))
    for graph in graphs:
        digest.update(graph.SerializeToString(deterministic=True))
    for clip in (*sample.range_clips, *sensitivity_clips):
        digest.update(clip.compute_digest().encode())
    stored = _read_calibration(run)
    if stored and stored.source == digest.hexdigest():
        log_info(f"Using the {settings.method} calibration stored in {run / RECORD}")
        return stored

    log_info(f"Calibrating on {len(sample.range_clips)} training clips, by {settings.method}")
    ranges = measure_ranges(graphs, manifest, sample.range_clips, settings.method)
    quantizers = list(map(Quantizer, graphs, ranges))
    int8_layers: Precisions = {name: "int8" for quantizer in quantizers for name in quantizer.layers}
    sensitivity = measure_sensitivity(CpuBackend(manifest, graphs), quantizers, sensitivity_clips, {}, int8_layers)
    calibration = Calibration(FORMAT_VERSION, settings, digest.hexdigest(), ranges, sensitivity)
    try:
        with write_atomically(run / RECORD) as temporary_file:
            write_record(temporary_file, calibration)
    except OSError as error:  # a run on a read-only disk can still be exported
        log_info(f"{run}: cannot store the calibration ({error.strerror})")
    return calibration


def _read_calibration(run: Path) -> Calibration | None:
    return read_record(run / RECORD, Calibration, FORMAT_VERSION) if (run / RECORD).is_file() else None
