"""Exports a run's model as a bundle."""

from pathlib import Path
from typing import NamedTuple, get_args

from msgspec.structs import replace

from calibration.budget import meet_budget
from calibration.calibrate import (
    Calibration,
    CalibrationSample,
    CalibrationSettings,
    calibrate,
    resolve_settings,
    sample_calibration_clips,
)
from calibration.evaluation.selection import has_clips, list_split_clips
from calibration.observers import Method
from edge.bundle import FORMAT_VERSION, Golden, Graphs, Manifest, Precision, write_bundle
from edge.cpu import CpuBackend
from edge.gpu import has_tensorrt
from export.checks import check_floating_point, check_int8, create_golden
from export.destination import list_bundle_files, require_bundle_or_empty
from export.engines.build import build_engines
from export.fp16 import convert_to_fp16
from export.golden_errors import measure_golden_errors
from export.tracing import trace_decoder, trace_model
from tvta.data.dataset import list_clips
from tvta.errors import TvtaError, error_context
from tvta.metrics.confidence import Confidence
from tvta.metrics.evaluation import evaluate
from tvta.model.encoder import Encoder
from tvta.model.network import TVTA
from tvta.run import Keep, Run
from tvta.spiking.speck import SpeckEncoder
from tvta.text.visemes import CTC_LABELS
from tvta.util.log import log_info
from tvta.util.storage import write_atomically

DEFAULT_MAX_DROP = 0.5


class TracedRun(NamedTuple):
    """The contents of a bundle."""

    manifest: Manifest
    graphs: Graphs
    golden: Golden


def calibrate_run(
    run: Path | str,
    data: Path | str,
    *,
    method: Method | None = None,
    clips: int | None = None,
    seed: int | None = None,
) -> Calibration:
    """Calibrate INT8 and store the result in `run`. A setting that is None keeps its stored or default value."""
    opened = Run.open(run)
    settings = resolve_settings(opened.directory, method=method, clips=clips, seed=seed)
    sample = _sample_training_clips(opened, data, settings)
    student = opened.load_model()
    manifest, graphs = _remove_state(trace_run(opened, student, _build_nir(opened, student)))
    return calibrate(opened.directory, graphs, manifest, sample, settings)


def export_run(
    run: Path | str,
    out: Path | str,
    precision: Precision | None = None,
    data: Path | str | None = None,
    max_drop: float = DEFAULT_MAX_DROP,
    engine: bool = True,
    keep: Keep | None = None,
    *,
    method: Method | None = None,
    clips: int | None = None,
    seed: int | None = None,
) -> Path:
    """Export, check against PyTorch, and only then write `out`. `precision` defaults to INT8 with `data`, else FP32.

    INT8 may lose `max_drop` points, and is calibrated with `method`, `clips` and `seed`, as in `calibrate_run`.
    With `engine`, engines are built where TensorRT is installed. `keep` selects the "best" or the "last" epoch.
    A spiking encoder is never rounded, so `precision` then applies to the decoder alone.
    """
    out, opened = Path(out), Run.open(run)
    precision = precision or ("int8" if data else "fp32")
    if precision not in get_args(Precision):
        raise TvtaError(f"no precision is named '{precision}'; use {', '.join(get_args(Precision))}")
    if not 0 <= max_drop <= 100:
        raise TvtaError(f"--max-drop is {max_drop:g}, but must be from 0 to 100 points")
    if precision != "int8" and (method, clips, seed, max_drop) != (None, None, None, DEFAULT_MAX_DROP):
        log_info(f"--max-drop, --method, --clips and --seed apply to int8 only, and this export is {precision}")
    require_bundle_or_empty(out)

    student = opened.load_model(keep=keep)
    nir = _build_nir(opened, student)
    if precision == "int8":
        if not data:
            raise TvtaError("INT8 needs training clips to calibrate on; give the data set with --data")
        settings = resolve_settings(opened.directory, method=method, clips=clips, seed=seed)
        sample = _sample_training_clips(opened, data, settings)
        manifest, graphs, golden = _quantize_run(opened, trace_run(opened, student, nir), sample, settings, max_drop)
        check_int8(CpuBackend(manifest, graphs), student, sample.check_clips, max_drop)
    else:
        manifest, graphs, golden = trace_run(opened, student, nir)
    if precision == "fp16":
        manifest, graphs = replace(manifest, precision="fp16"), _convert_graphs_to_fp16(manifest, graphs)
        check_floating_point(CpuBackend(manifest, graphs), golden, "fp16")
    confidence = _resolve_confidence(opened, student, data, keep)
    cpu_errors = measure_golden_errors(CpuBackend(manifest, graphs), golden)
    manifest = replace(manifest, confidence=confidence, cpu_errors=cpu_errors)
    with write_atomically(out, replaces=list_bundle_files(out)) as staging_directory:
        write_bundle(staging_directory, manifest, graphs, golden, nir)
    if engine and has_tensorrt() and not nir:
        with error_context(f"{out} is written, but has no engine"):
            build_engines(out)
    return out


def trace_run(run: Run, student: TVTA, nir: bytes = b"") -> TracedRun:
    """An FP32 bundle, checked against PyTorch. A spiking run's encoder is built from its `nir` file."""
    config = run.record.config
    if not run.is_finished():
        log_info(f"{run.directory} has finished only {len(run.read_metrics())} of its {run.record.epochs} epochs")
    log_info("Tracing the model")
    context_frames, vocabulary = student.encoder.window // 2, run.record.vocabulary
    manifest = Manifest(FORMAT_VERSION, "fp32", vocabulary, CTC_LABELS, config.voxels, context_frames, bool(nir))
    if nir:
        from export.nir_graph import convert_nir_to_onnx

        graphs = Graphs(convert_nir_to_onnx(nir), trace_decoder(student))
        if isinstance(student.encoder, SpeckEncoder):
            manifest = replace(manifest, chip_output=student.encoder.output_shape)
    else:
        graphs = trace_model(student)
    golden = create_golden(student)
    check_floating_point(CpuBackend(manifest, graphs), golden, "fp32")
    return TracedRun(manifest, graphs, golden)


def _resolve_confidence(run: Run, student: TVTA, data: Path | str | None, keep: Keep | None) -> Confidence:
    """The temperature and threshold that training fitted, or else those fitted to the val/ split of `data`."""
    confidence = run.get_confidence(keep)
    if not any(metrics.confidence for metrics in run.read_metrics()):
        if not (data and has_clips(Path(data), "val")):
            log_info("No validation clips, so the probabilities are not calibrated; give --data with a val/ directory")
            return confidence
        confidence = evaluate(student, list_split_clips(Path(data), "val")).fit_confidence(confidence.knows_non_words)
    log_info(f"Predictions with a probability below {confidence.threshold:.0%} are rejected")
    return confidence


def _build_nir(run: Run, student: TVTA) -> bytes:
    """The NIR file of a spiking encoder, or empty bytes for a conventional one."""
    if isinstance(student.encoder, Encoder):
        return b""
    from export.nir_graph import serialize_nir

    with error_context(run.directory):
        return serialize_nir(student)


def _convert_graphs_to_fp16(manifest: Manifest, graphs: Graphs) -> Graphs:
    """A spiking encoder stays FP32, because rounding would change its spikes."""
    encoder = graphs.encoder if manifest.spiking else convert_to_fp16(graphs.encoder)
    return Graphs(encoder, convert_to_fp16(graphs.decoder))


def _remove_state(traced: TracedRun) -> tuple[Manifest, Graphs]:
    """Calibration runs whole clips, so a spiking encoder's state input is fixed at zero."""
    manifest, graphs, _ = traced
    if not manifest.spiking:
        return manifest, graphs
    from export.nir_graph import wrap_with_zero_state

    return replace(manifest, spiking=False), Graphs(wrap_with_zero_state(graphs.encoder), graphs.decoder)


def _sample_training_clips(run: Run, data: Path | str, settings: CalibrationSettings) -> CalibrationSample:
    clips = list_clips(Path(data), "train")
    known_clips = [clip for clip in clips if clip.word in run.record.vocabulary]
    if not known_clips:
        raise TvtaError(f"{data}: its training split has none of the words of {run.directory}; pass the run's data set")
    if len(known_clips) < len(clips):
        log_info(f"Calibration skips {len(clips) - len(known_clips):,} clips of words that the model does not know")
    return sample_calibration_clips(known_clips, settings)


def _quantize_run(
    run: Run, traced: TracedRun, sample: CalibrationSample, settings: CalibrationSettings, max_drop: float
) -> TracedRun:
    manifest, graphs = _remove_state(traced)
    calibration = calibrate(run.directory, graphs, manifest, sample, settings)
    graphs, precisions = meet_budget(graphs, manifest, calibration, sample.check_clips, max_drop)
    if traced.manifest.spiking:
        graphs = Graphs(traced.graphs.encoder, graphs.decoder)
    float_layers = tuple(name for name in calibration.sensitivity if name not in precisions)
    int4_layers = tuple(name for name, precision in precisions.items() if precision == "int4")
    log_info(f"Kept in floating point: {', '.join(float_layers) or 'no layer'}")
    log_info(f"With INT4 weights: {', '.join(int4_layers) or 'no layer'}")
    manifest = replace(traced.manifest, precision="int8", sensitivity=calibration.sensitivity)
    manifest = replace(manifest, float_layers=float_layers, four_bit_layers=int4_layers)
    return TracedRun(manifest, _convert_graphs_to_fp16(manifest, graphs), traced.golden)
