"""The training loop, from a data set to a finished run."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from tvta.config import Config, apply_overrides, read_overrides
from tvta.data.dataset import Clip, label_clips
from tvta.data.splits import Data, TrainingSplit
from tvta.errors import TvtaError, error_context
from tvta.metrics.confidence import NEGATIVE_LABEL
from tvta.metrics.evaluation import Evaluation, evaluate
from tvta.model.network import TVTA
from tvta.run import MODEL_NAMES, EpochMetrics, Run, RunRecord, States, find_max_accuracy_epoch, require_utf8
from tvta.training import initialization, monitor, plan
from tvta.training.distributed import ProcessGroup, join_process_group
from tvta.training.loader import Batch, count_batches, create_loader, open_batches
from tvta.training.trainer import Trainer
from tvta.training.training_clips import load_training_clips
from tvta.util.log import suppress_output, track_progress
from tvta.util.staging import remove_stale_staging_directories
from tvta.util.storage import get_directory_type, lock_directory, require_empty_directory


def train(
    data: Data,
    out: Path | str,
    config: Config | str | None = None,
    init: Path | str | None = None,
    *,
    settings: Sequence[str] = (),
    settings_file: Path | str | None = None,
) -> Run:
    """Train into the directory `out`. The same call resumes an interrupted run, and more `train.epochs` extend one.

    `data` is a data set's directory, or an indexable set of (events, word).
    `config` is a configuration or a preset's name. By default it is that of `out`, else of `init`, else `paper`.
    A TOML `settings_file`, then `settings` such as "train.epochs=5", override it.
    `init` is a run that provides the initial weights. Under `torchrun`, all the processes train together.
    Raises `TvtaError`, before anything is written, for an invalid setting or clip, or if `out` contains other files.
    """
    with (
        join_process_group() as processes,
        suppress_output(not processes.is_main),
        lock_directory(Path(out)) if processes.is_main else nullcontext(),
    ):
        out, overrides = Path(out), read_overrides(settings_file, settings)
        stored, history = processes.broadcast(_read_progress(out) if processes.is_main else (None, []))
        if stored:
            config = plan.resolve_resumed_config(stored, config, overrides)
        elif init and config is None:
            config = apply_overrides(initialization.load_run_config(init, data), overrides)
        else:
            config = plan.create_config(config or "paper", overrides)
        source = Run.open(init).load_model() if init else None
        start_digest = initialization.hash_weights(source) if source else ""
        clips, data_digest = load_training_clips(data, config, stored)
        config = plan.enable_negatives(config, clips)
        if stored:
            with error_context(out):
                record = plan.resolve_resumed_record(stored, len(history), config, clips, data_digest, start_digest)
        else:
            config = config if init else plan.adapt_to_dataset_size(config, clips)
            record = plan.create_record(config, clips, data_digest, start_digest)
        _validate_process_group(record, clips, processes)

        run, trainer = Run(out, record), _create_trainer(record, source, processes)
        if stored:
            trainer.restore_states(processes.broadcast(run.read_states() if processes.is_main else {}))
        if processes.is_main and not stored:
            run.create_directory(trainer.collect_states())
        elif processes.is_main and record != stored:
            run.save_record()
        monitor.report_start(record, trainer, clips, len(history), processes)
        if not record.is_finished(history):
            _train_epochs(run, trainer, clips, history, processes)
        if processes.is_main:
            monitor.report_end(run)
        return run


def _read_progress(out: Path) -> tuple[RunRecord | None, list[EpochMetrics]]:
    if get_directory_type(out) != "run":
        require_utf8(out)
        require_empty_directory(out)
        return None, []
    remove_stale_staging_directories(out)  # each can be as large as the checkpoint
    run = Run.open(out)
    return run.record, run.read_metrics()


def _validate_process_group(record: RunRecord, clips: TrainingSplit, processes: ProcessGroup) -> None:
    if processes.broadcast(record) != record:
        raise TvtaError(f"process {processes.rank} differs from process 0 in its clips or settings; make them equal")
    clip_count = len(clips.words) + len(clips.negatives)
    if not clip_count or clip_count // count_batches(clip_count, record.config) < processes.size:
        raise TvtaError(f"too few clips per batch for {processes.size} processes; raise train.batch_clips or add clips")


def _create_trainer(record: RunRecord, source: TVTA | None, processes: ProcessGroup) -> Trainer:
    torch.manual_seed(record.config.train.seed)
    model = record.create_model()
    if source:
        with error_context("--init"):
            initialization.copy_weights(model, source)
    frozen_teacher = source if source and initialization.can_distill(source, model) else None
    return Trainer(model, plan.list_ctc_targets(record), record.get_scaled_config().train, processes, frozen_teacher)


def _train_epochs(
    run: Run, trainer: Trainer, clips: TrainingSplit, history: list[EpochMetrics], processes: ProcessGroup
) -> None:
    """Train until the run is finished, appending to `history`."""
    record, config = run.record, run.record.get_scaled_config()
    labels = label_clips(clips.words, trainer.student.words) + [NEGATIVE_LABEL] * len(clips.negatives)
    batch_count, saved_epoch = count_batches(len(labels), config), len(history)
    best_states = run.read_states(best=True) if processes.is_main and find_max_accuracy_epoch(history) else {}
    epochs = range(len(history), record.epochs)
    with open_batches(create_loader([*clips.words, *clips.negatives], labels, config, epochs, processes)) as batches:
        while not record.is_finished(history):
            start_time = time.perf_counter()
            metrics = _train_epoch(trainer, batches, batch_count, len(history), processes)
            _require_finite(metrics, trainer.student, saved_epoch)
            is_validation_due = metrics.epoch % config.train.score_every == 0 or metrics.epoch == record.epochs
            if is_validation_due and clips.validation:
                metrics = _validate_epoch(metrics, history, trainer, clips, processes)
            if metrics.is_best:
                best_states = _copy_model_states(trainer)
            history.append(replace(metrics, seconds=time.perf_counter() - start_time))
            # With `epoch_scale` above 1 the epochs are short, and saving each would dominate the time.
            if is_validation_due or metrics.epoch - saved_epoch >= round(record.epoch_scale):
                if processes.is_main:
                    run.save(trainer.collect_states(), history, best_states)
                    monitor.report_epochs(run, history, saved_epoch, should_plot=is_validation_due)
                saved_epoch = metrics.epoch


def _train_epoch(
    trainer: Trainer, batches: Iterator[Batch], batch_count: int, epoch_index: int, processes: ProcessGroup
) -> EpochMetrics:
    epoch, config = epoch_index + 1, trainer.config
    # Seeded in each epoch, so that a resumed run draws the same random numbers as an uninterrupted one.
    torch.manual_seed(config.seed * 1_000_003 + epoch + processes.rank * config.epochs)
    totals: dict[str, torch.Tensor] = {}
    epoch_batches = track_progress(islice(batches, batch_count), f"Epoch {epoch}/{config.epochs}", batch_count)
    for step, batch in enumerate(epoch_batches, 1):
        for name, loss in trainer.step(batch, epoch_index, epoch_index + step / batch_count).items():
            totals[name] = totals.get(name, 0) + loss.double()
    # `item` synchronizes with a GPU, so it is called only at the end of the epoch.
    losses = processes.sum_values({name: x.item() / (processes.size * batch_count) for name, x in totals.items()})
    for model in (trainer.student, trainer.teacher):
        processes.synchronize_statistics(model)
    vga = trainer.student.decoder.vga
    return EpochMetrics(epoch, 0.0, losses, vga.gate.sigmoid().item() if vga else None)


def _require_finite(metrics: EpochMetrics, student: TVTA, saved_epoch: int) -> None:
    """The last step can make a weight non-finite while every loss is still finite."""
    subjects = [f"the {name} loss" for name, loss in metrics.losses.items() if not math.isfinite(loss)]
    subjects += ["a weight" for tensor in student.state_dict().values() if not tensor.isfinite().all()]
    if subjects:
        cause = f"{subjects[0]} is not finite in epoch {metrics.epoch}"
        raise TvtaError(f"{cause}; the checkpoint remains at epoch {saved_epoch}; lower train.learning_rate")


def _validate_epoch(
    metrics: EpochMetrics, history: list[EpochMetrics], trainer: Trainer, clips: TrainingSplit, processes: ProcessGroup
) -> EpochMetrics:
    """`metrics` with the validation results. Without the KL loss the EMA teaches nothing, so it can be selected."""
    config, validation_clips = trainer.config, [*clips.validation, *clips.validation_negatives]
    results = {name: _evaluate_sharded(getattr(trainer, name), validation_clips, processes) for name in MODEL_NAMES}
    selected = "student" if config.kl_weight else max(MODEL_NAMES, key=lambda name: results[name].accuracy)
    result, best = results[selected], find_max_accuracy_epoch(history)
    confidence = result.fit_confidence(config.non_word_share > 0)
    rates = result.compute_rates(confidence)
    return replace(
        metrics,
        accuracy={name: results[name].accuracy for name in MODEL_NAMES},
        is_best=not best or _is_within_standard_error(result.accuracy, best.selected_accuracy, rates["clips"]),
        confidence=confidence,
        selected_model=selected,
        false_accept_rate=rates["false_accept_rate"],
    )


def _is_within_standard_error(accuracy: float, best_accuracy: float, clip_count: int) -> bool:
    """A later epoch usually generalizes better, so an earlier one wins only by more than its standard error."""
    return accuracy >= best_accuracy - math.sqrt(best_accuracy * (1 - best_accuracy) / clip_count)


def _copy_model_states(trainer: Trainer) -> States:
    states = trainer.collect_states()
    return {name: {key: value.to("cpu", copy=True) for key, value in states[name].items()} for name in MODEL_NAMES}


def _evaluate_sharded(model: TVTA, clips: Sequence[Clip], processes: ProcessGroup) -> Evaluation:
    shard = processes.select_shard(clips)
    parts = [part for part in processes.gather(evaluate(model, shard) if shard else None) if part]
    labels, logits, is_still = map(np.concatenate, zip(*((x.labels, x.logits, x.is_still) for x in parts), strict=True))
    return Evaluation(labels, logits, None, is_still)
