"""Describes a run or a bundle, for `tvta info`. A bundle needs neither torch nor TensorRT."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from edge.bundle import ENGINES, Bundle
from edge.cpu import provider_choice
from edge.gpu import engine_files
from edge.graph import list_layers
from export.engines.precision import format_precisions, list_products
from tvta.errors import TvtaError
from tvta.util.storage import get_directory_type, read_record


@dataclass(frozen=True)
class EngineInfo:
    name: str  # of its directory
    summary: str
    layers: dict[str, str] = field(default_factory=dict)  # each layer's precision, from TensorRT's engine inspector


@dataclass(frozen=True)
class ModelDescription:
    type: str  # "run" or "bundle"
    words: list[str]  # in the order of the logits
    threshold: float
    precision: str
    layers: dict[str, str]  # each layer's stored precision
    tensors: dict[str, list[int | None]]  # the shape of each input and output; None marks a dynamic axis
    origin: dict[str, Any]
    engines: list[EngineInfo] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def format_lines(self) -> list[str]:
        lines = [
            f"{self.type.capitalize()} in {self.precision}, with a rejection threshold of {self.threshold:.1%}",
            f"Words ({len(self.words)}): {', '.join(self.words)}",
        ]
        shapes = {name: ", ".join(str(size or "n") for size in shape) for name, shape in self.tensors.items()}
        sections = {
            "Origin": [f"{key}: {value}" for key, value in self.origin.items() if value is not None],
            "Tensors": [f"{name}: [{shape}]" for name, shape in shapes.items()],
            "Layers": format_precisions(self.layers),
        }
        for engine in self.engines:
            sections[f"Engine {engine.name}"] = [engine.summary, *format_precisions(engine.layers)]
        for title, section in sections.items():
            lines += [title, *(f"  {line}" for line in section)]
        if self.type == "bundle" and not self.engines:
            lines.append("No engines; `tvta build` creates one for this machine")
        return lines


def describe_model(path: Path | str) -> ModelDescription:
    """The contents of the run or bundle in `path`. Raises `TvtaError` if it is neither, or is damaged."""
    path = Path(path)
    directory_type = get_directory_type(path)
    if not directory_type:
        raise TvtaError(f"{path}: not a run or a bundle; pass the --out directory of `tvta train` or `tvta export`")
    return _describe_run(path) if directory_type == "run" else _describe_bundle(Bundle.open(path))


def _describe_run(directory: Path) -> ModelDescription:
    """This reads the checkpoint without creating the model, so it does not import a custom block."""
    from tvta.run import Run

    run = Run.open(directory)
    record, words = run.record, list(run.record.vocabulary)
    weights = [name for name, tensor in run.read_state("student").items() if tensor.ndim > 1 and ".weight" in name]
    layers = {name.rpartition(".")[0]: "fp32" for name in weights}
    tensors: dict[str, list[int | None]] = {"voxels": [None, *record.config.voxels.shape], "logits": [None, len(words)]}
    origin = {
        "preset": record.config.preset or None,
        "epochs_completed": len(run.read_metrics()),
        "epochs_planned": record.epochs,
        "selected_epoch": run.get_selected_epoch(),
        "data_digest": record.data_digest,
        "start_digest": record.start_digest or None,
    }
    return ModelDescription("run", words, run.get_confidence().threshold, "fp32", layers, tensors, origin)


def _describe_bundle(bundle: Bundle) -> ModelDescription:
    manifest = bundle.manifest
    layers: dict[str, str] = {}
    tensors: dict[str, list[int | None]] = {}
    for name, model in bundle.graphs_without_weights._asdict().items():
        # A spiking encoder and a bundle of format 1 have products outside any declared layer.
        layers |= {product.layer: product.precision for product in list_products(model, model)}
        # A quantized op without weights only converts a tensor.
        layers |= {each.name: each.precision for each in list_layers(model) if each.op.weights or not each.is_quantized}
        for value in (*model.graph.input, *model.graph.output):
            tensors[f"{name}.{value.name}"] = [axis.dim_value or None for axis in value.type.tensor_type.shape.dim]
    origin = {"format_version": manifest.format_version, "checksum": manifest.checksum}
    records = sorted((bundle.directory / ENGINES).glob(f"[!.]*/{engine_files.RECORD}"))
    engines = [_describe_engine(path, manifest.precision) for path in records]
    words, threshold = list(manifest.vocabulary), manifest.confidence.threshold
    return ModelDescription("bundle", words, threshold, manifest.precision, layers, tensors, origin, engines)


def _describe_engine(path: Path, precision: str) -> EngineInfo:
    """A damaged record is reported in the result, since it does not affect the bundle or its other engines."""
    name = path.parent.name
    try:
        if name.startswith("cpu-"):
            choice = read_record(path, provider_choice.ProviderChoice, provider_choice.FORMAT_VERSION)
            provider = "TVTA's kernels" if choice.kernels else "ONNX Runtime"
            return EngineInfo(name, f"CPU backend with {provider}")
        record = read_record(path, engine_files.EngineRecord, engine_files.FORMAT_VERSION)
    except TvtaError as error:
        return EngineInfo(name, f"unreadable: {error}")
    summary = f"{record.variant} for {record.key.gpu} with TensorRT {record.key.tensorrt}"
    if not record.layers:
        summary += "; precision not inspected, so run `tvta build` again"
    elif precision == "int8" and not record.int8_confirmed:
        summary += "; precision not confirmed"
    return EngineInfo(name, summary, record.layers)
