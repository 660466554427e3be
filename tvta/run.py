"""A run: the directory that training writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tvta.blocks import create_block
from tvta.config import Config
from tvta.data.files import format_path
from tvta.errors import TvtaError, error_context
from tvta.metrics.confidence import UNFITTED_THRESHOLD, Confidence
from tvta.model.network import TVTA
from tvta.settings.schema import NonNegativeInt, Record
from tvta.settings.voxels import PAPER_VOXELS, VoxelConfig
from tvta.util.storage import RUN_RECORD, read_record, require_directory_type, write_atomically, write_record

FORMAT_VERSION = 5
CHECKPOINT = "checkpoint.safetensors"
# Versions 1 and 2 store no preset name, so it is inferred from `voxels.frames` and `model.widths`.
PRESETS_BY_SIZE = {
    (60, (64, 128, 256, 512)): "paper",
    (30, (32, 48, 64, 128)): "small",
    (24, (16, 16, 32, 64)): "tiny",
}

Keep = Literal["last", "best"]
ModelName = Literal["student", "teacher"]
StateName = Literal[ModelName, "optimizer"]
States = dict[StateName, dict[str, Tensor]]
MODEL_NAMES: tuple[ModelName, ...] = get_args(ModelName)


class EpochMetrics(Record, frozen=True):
    epoch: int
    seconds: float
    losses: dict[str, float]
    gate: float | None
    accuracy: dict[str, float] = {}  # on validation, by model name; empty in an epoch without validation
    is_best: bool = False  # `selected_accuracy` is within one standard error of the maximum so far
    confidence: Confidence | None = None  # fitted to the validation logits of `selected_model`
    selected_model: ModelName = "student"  # the model that is exported from this epoch
    false_accept_rate: float | None = None  # on the validation negatives, with `confidence`

    @property
    def selected_accuracy(self) -> float:
        return self.accuracy[self.selected_model]


class RunRecord(Record, frozen=True):
    format_version: int
    config: Config
    vocabulary: dict[str, tuple[str, ...]]  # each word's visemes, in the order of the logits
    data_digest: str  # of the clips, so that the run resumes only on the same data
    start_digest: str = ""  # of the initial weights, if they came from another run
    epochs: NonNegativeInt = 0  # `train.epochs`, or more if `train.least_steps` raised it
    epoch_scale: Annotated[float, msgspec.Meta(ge=1)] = msgspec.field(default=1.0, name="stretch")  # by that factor
    extension_epoch: NonNegativeInt = msgspec.field(default=0, name="extended_at")  # when `epochs` last changed
    has_flat_data: bool = False  # created in version 1 or 2, which read only train/<word>/<clip>.npy
    holds_out_speakers: bool = False  # `train.holdout` selects whole speakers if it can; since version 5

    def migrate(self) -> "RunRecord":
        """Convert to FORMAT_VERSION. A setting that an older version lacks defaults to that version's behaviour."""
        record, config = self, self.config
        if self.format_version == 1 and config.model.spiking:
            model = replace(config.model, embedding_frames=1, neurons_per_channel=1, pruned=0.0)
            config = replace(config, model=model)
        if self.format_version <= 2:
            config = replace(config, preset=PRESETS_BY_SIZE.get((config.voxels.frames, config.model.widths), ""))
            record = replace(record, epochs=config.train.epochs, has_flat_data=True)
        if self.format_version <= 4 and config.voxels == VoxelConfig():  # these values implied `voxels.precut`
            config = replace(config, voxels=PAPER_VOXELS)
        return replace(record, format_version=FORMAT_VERSION, config=config)

    def get_scaled_config(self) -> Config:
        """The settings that training uses: intervals in epochs are multiplied by `epoch_scale`, unless explicit."""
        train = replace(self.config.train, epochs=self.epochs)
        if "train.score_every" not in self.config.explicit_keys:
            train = replace(train, score_every=round(train.score_every * self.epoch_scale))
        if "train.warmup_epochs" not in self.config.explicit_keys:
            train = replace(train, warmup_epochs=train.warmup_epochs * self.epoch_scale)
        return replace(self.config, train=train)

    def is_finished(self, history: Sequence[EpochMetrics]) -> bool:
        """Whether all epochs are complete, or the last `train.patience` validations brought no improvement."""
        best, patience = find_max_accuracy_epoch(history), self.config.train.patience
        later_epochs = history[max(best.epoch, self.extension_epoch) :] if best else []
        return len(history) >= self.epochs or 0 < patience <= sum(bool(metrics.accuracy) for metrics in later_epochs)

    def create_model(self) -> TVTA:
        model = TVTA(self.config.model, self.config.voxels, list(self.vocabulary))
        if self.config.tda_block and (tda := model.decoder.tda):
            tda.temporal = create_block(self.config.tda_block, tda.width)
        return model


@dataclass(frozen=True)
class Run:
    directory: Path
    record: RunRecord

    def __fspath__(self) -> str:
        """So that the result of `train` is accepted wherever a run directory is."""
        return str(self.directory)

    @classmethod
    def open(cls, directory: Path | str) -> "Run":
        directory = Path(directory)
        require_directory_type(directory, "run")
        require_utf8(directory)
        return cls(directory, read_record(directory / RUN_RECORD, RunRecord, FORMAT_VERSION).migrate())

    def create_directory(self, states: States) -> None:
        with write_atomically(self.directory) as staging_directory:
            staging_directory.mkdir()
            write_record(staging_directory / RUN_RECORD, self.record)
            Run(staging_directory, self.record).save(states, [])

    def save_record(self) -> None:
        with write_atomically(self.directory / RUN_RECORD) as temporary_path:
            write_record(temporary_path, self.record)

    def save(self, states: States, history: list[EpochMetrics], best_states: States | None = None) -> None:
        """Weights, optimizer state and metrics are in one file, so that a crash cannot make them inconsistent."""
        sections = {str(name): state for name, state in states.items()}
        if best_states and not history[-1].is_best:  # otherwise they equal `states`
            sections |= {f"best_{name}": state for name, state in best_states.items()}
        tensors = {f"{name}.{key}": value.contiguous() for name in sections for key, value in sections[name].items()}
        with write_atomically(self.directory / CHECKPOINT) as temporary_path:
            try:
                save_file(tensors, temporary_path, {"metrics": msgspec.json.encode(history).decode()})
            except SafetensorError as error:
                raise TvtaError(f"{self.directory}: cannot save the checkpoint ({error})") from error

    def read_metrics(self) -> list[EpochMetrics]:
        with self._open_checkpoint() as checkpoint:
            return msgspec.json.decode(checkpoint.metadata()["metrics"], type=list[EpochMetrics])

    def is_finished(self) -> bool:
        return self.record.is_finished(self.read_metrics())

    def get_selected_epoch(self, keep: Keep | None = None) -> int:
        """The epoch that `keep` selects. It defaults to `train.keep`, and then to the last if there is no best."""
        if keep not in (None, *get_args(Keep)):
            raise TvtaError(f"keep cannot be '{keep}'; use best or last")
        history = self.read_metrics()
        best_epochs = [metrics.epoch for metrics in history if metrics.is_best]
        if keep == "best" and not best_epochs:
            raise TvtaError(f"{self.directory}: has no best epoch, because it was never validated; use --keep last")
        return best_epochs[-1] if best_epochs and (keep or self.record.config.train.keep) == "best" else len(history)

    def get_confidence(self, keep: Keep | None = None) -> Confidence:
        """That of the last validation up to the selected epoch, or the unfitted default if there was none."""
        history = self.read_metrics()[: self.get_selected_epoch(keep)]
        has_negatives = self.record.config.train.non_word_share > 0
        unfitted = Confidence(threshold=UNFITTED_THRESHOLD * has_negatives, knows_non_words=has_negatives)
        return next((metrics.confidence for metrics in reversed(history) if metrics.confidence), unfitted)

    def read_state(self, name: StateName, best: bool = False) -> dict[str, Tensor]:
        """A state dict of the last epoch, or of the `best` one."""
        with self._open_checkpoint() as checkpoint:
            keys = checkpoint.keys()
            has_best = any(key.startswith(f"best_{name}.") for key in keys)
            prefix = f"best_{name}." if best and has_best else f"{name}."
            return {key.removeprefix(prefix): checkpoint.get_tensor(key) for key in keys if key.startswith(prefix)}

    def read_states(self, best: bool = False) -> States:
        """Only the last epoch has optimizer state."""
        return {name: self.read_state(name, best) for name in (MODEL_NAMES if best else get_args(StateName))}

    def load_model(self, teacher: bool = False, keep: Keep | None = None) -> TVTA:
        """See the function `load_model`."""
        epoch, history = self.get_selected_epoch(keep), self.read_metrics()
        selected_model = history[epoch - 1].selected_model if epoch else "student"
        with error_context(self.directory):
            model = self.record.create_model()
        try:
            model.load_state_dict(self.read_state("teacher" if teacher else selected_model, best=epoch < len(history)))
        except RuntimeError as error:
            raise TvtaError(f"{self.directory}: {CHECKPOINT} does not match the model in {RUN_RECORD}") from error
        return model.eval()

    def _open_checkpoint(self) -> safe_open:
        path = self.directory / CHECKPOINT
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise TvtaError(f"{path}: missing or damaged ({error}); copy the run again") from error


def find_max_accuracy_epoch(history: Sequence[EpochMetrics]) -> EpochMetrics | None:
    """The first epoch with the maximum validation accuracy."""
    return max((each for each in history if each.is_best), key=lambda each: each.selected_accuracy, default=None)


def require_utf8(directory: Path) -> None:
    if format_path(directory) != str(directory):
        raise TvtaError(f"{format_path(directory)}: safetensors requires a path in UTF-8; rename the directory")


def load_model(run: Path | str, teacher: bool = False, keep: Keep | None = None) -> TVTA:
    """The model that `export` uses, or the EMA `teacher`, as an `nn.Module` on the CPU and in evaluation mode.

    `keep` selects the "best" or the "last" epoch, and defaults to `train.keep`.
    Raises `TvtaError` if the run is missing or damaged.
    """
    return Run.open(run).load_model(teacher, keep)
