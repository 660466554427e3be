"""Training output: a log line per epoch, TensorBoard scalars and a plot of the curves."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tensorboard.summary import Writer

from tvta.data.splits import TrainingSplit
from tvta.model.scan import SelectiveScan, describe_scan
from tvta.run import EpochMetrics, Run, RunRecord
from tvta.training.distributed import ProcessGroup
from tvta.training.trainer import Trainer
from tvta.util.log import log_info
from tvta.util.storage import write_atomically

TENSORBOARD_DIRECTORY, PLOT_FILE = "tensorboard", "training.png"
PANEL_TITLES = {"accuracy": "Validation accuracy", "loss": "Loss", "gate": "Attention weight, sigmoid(g)"}


def report_start(
    record: RunRecord, trainer: Trainer, clips: TrainingSplit, epochs_done: int, processes: ProcessGroup
) -> None:
    student, config = trainer.student, record.config.train
    has_scan = any(isinstance(module, SelectiveScan) for module in student.modules())
    log_info(
        f"{sum(weight.numel() for weight in student.parameters()) / 1e6:.1f} M parameters, "
        f"{processes.size} x {processes.device.type} in {'bf16' if trainer.bf16 else 'fp32'}"
        + (f", with {describe_scan(processes.device)}" if has_scan else "")
    )
    training, validation = (
        f"{len(words):,} clips" + (f" and {len(negatives):,} negatives" if negatives else "")
        for words, negatives in ((clips.words, clips.negatives), (clips.validation, clips.validation_negatives))
    )
    log_info(f"{len(record.vocabulary)} words: {training} for training, {validation} for validation")
    if not clips.validation and (config.holdout or config.keep == "best" or config.patience):
        fix = "add recordings" if config.holdout else "set train.holdout"
        log_info(f"With no clips for validation, all epochs run and the last is selected; {fix}, or add val/")
    raised = f", raised from {config.epochs} to reach {config.least_steps:,} steps" * (record.epochs > config.epochs)
    log_info(f"{epochs_done} of {record.epochs} epochs done{raised}")


def report_epochs(run: Run, history: Sequence[EpochMetrics], reported_count: int, should_plot: bool) -> None:
    """`history` ends with the epoch that was just saved. TensorBoard already has its first `reported_count` epochs."""
    latest, new_epochs, epoch_count = history[-1], history[reported_count:], run.record.epochs
    parts = [f"epoch {latest.epoch}/{epoch_count}", f"{sum(metrics.seconds for metrics in new_epochs):.0f} s"]
    parts += [f"{name} {loss:.3f}" for name, loss in latest.losses.items()]
    parts += [f"{name} validation {accuracy:.1%}" for name, accuracy in latest.accuracy.items()]
    if latest.false_accept_rate is not None:
        parts.append(f"false accepts {latest.false_accept_rate:.1%}")
    if remaining_s := round((epoch_count - latest.epoch) * statistics.mean(each.seconds for each in history[-8:])):
        parts.append(f"{timedelta(seconds=remaining_s)} left")
    log_info("  ".join(parts))

    writer = Writer(str(run.directory / TENSORBOARD_DIRECTORY))
    for tag, curve in _collect_curves(new_epochs).items():
        for epoch, value in curve.items():
            writer.add_scalar(tag, value, epoch)
    writer.close()
    if should_plot:
        with write_atomically(run.directory / PLOT_FILE) as temporary_path:
            draw_curves(history).savefig(temporary_path, format="png")


def report_end(run: Run) -> None:
    history, epoch = run.read_metrics(), run.get_selected_epoch()
    if len(history) < run.record.epochs:
        patience = run.record.config.train.patience
        log_info(f"Stopped after epoch {len(history)}, because {patience} validations brought no improvement")
    if epoch and (metrics := history[epoch - 1]).confidence:
        log_info(
            f"Selected the {metrics.selected_model} of epoch {epoch}: {metrics.selected_accuracy:.1%} on validation"
        )


def draw_curves(history: Sequence[EpochMetrics]) -> Figure:
    curves = _collect_curves(history)
    panels = [panel for panel in PANEL_TITLES if any(tag.startswith(panel) for tag in curves)]
    figure = Figure(figsize=(4 * len(panels), 3.2), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        for tag in (tag for tag in curves if tag.startswith(panel)):
            axes.plot(list(curves[tag]), list(curves[tag].values()), marker=".", label=tag.partition("/")[2])
        axes.set(title=PANEL_TITLES[panel], xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if panel != "gate":
            axes.legend()
    return figure


def _collect_curves(history: Sequence[EpochMetrics]) -> dict[str, dict[int, float]]:
    """The value of each TensorBoard tag, by epoch."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for metrics in history:
        for panel, values in (("accuracy", metrics.accuracy), ("loss", metrics.losses)):
            for name, value in values.items():
                curves[f"{panel}/{name}"][metrics.epoch] = value
        if metrics.gate is not None:
            curves["gate"][metrics.epoch] = metrics.gate
    return curves
