"""A reference model and bundles, compared on one split of a data set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibration.evaluation.results import FIRST_VERSION_WITH_NEGATIVES, Outputs, compute_clip_ids, read_outputs
from calibration.evaluation.scoring import ChipEvaluationTarget, EvaluationTarget, log_unknown_words
from calibration.evaluation.selection import has_clips, list_split_clips, select_clips
from tvta.data.dataset import Clip, Split
from tvta.errors import TvtaError
from tvta.util.storage import get_directory_type, require_directory_type

Z_95 = 1.96


@dataclass(frozen=True)
class ComparisonRow:
    """One model's scores, and its differences from the reference. Rates are from 0 to 1."""

    path: str
    backend: str
    precision: str
    accuracy: float
    clips: int  # of words
    negatives: int
    acc1: float | None
    acc2: float | None
    viseme_error_rate: float | None
    threshold: float
    kept: float  # 1 - false_reject_rate
    kept_accuracy: float | None
    false_reject_rate: float
    false_accept_rate: float | None
    calibration_error: float
    drop_points: float
    drop_interval: tuple[float, float]  # 95%, paired
    agreement: float  # the fraction of `clips` with the reference's prediction
    max_logit_error: float
    latency_ms: float
    size_bytes: int


@dataclass(frozen=True)
class Comparison:
    outputs: list[Outputs]  # the reference first

    @property
    def rows(self) -> list[ComparisonRow]:
        return [_create_row(each, self.outputs[0]) for each in self.outputs]

    def format_table(self) -> list[list[str]]:
        """The headings, then one line per model. Columns that apply to no model are omitted."""
        lines = [_format_cells(row, is_reference=not index) for index, row in enumerate(self.rows)]
        headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
        return [headings, *([line[heading] for heading in headings] for line in lines)]

    def require_max_drop(self, max_drop: float) -> None:
        for row in self.rows[1:]:
            if not round(row.drop_points, 9) <= max_drop:
                raise TvtaError(f"{row.path}: loses {row.drop_points:.2f} points, more than the {max_drop:g} allowed")


def compare(
    reference: Path | str,
    bundles: Sequence[Path | str],
    data: Path | str,
    backend: str = "auto",
    split: Split | None = None,
    event_by_event: bool = False,
) -> Comparison:
    """Score `bundles` and `reference` on a `split` of `data`: by default test, or val if there is no test.

    `reference` is a run, or a file from `tvta eval --save`, which needs no torch and determines the split.
    With `event_by_event`, each bundle's Speck encoder is simulated as the chip runs it. A run is always stepped.
    Raises `TvtaError` if the vocabularies differ, or if the file was saved from different clips.
    """
    for bundle in bundles:
        require_directory_type(Path(bundle), "bundle")
    first: Outputs | EvaluationTarget
    if Path(reference).is_file():
        first = read_outputs(Path(reference))
        if split not in (None, first.split):
            raise TvtaError(f"{reference}: saved from the {first.split} split, not from {split}")
        split, clips = first.split, _find_saved_clips(first, Path(data), reference)
    else:
        is_run = get_directory_type(Path(reference)) == "run"
        first = EvaluationTarget(reference, "auto" if is_run and backend != "cpu" else backend)
        split, clips = select_clips(Path(reference), data, split)
    targets = [(ChipEvaluationTarget if event_by_event else EvaluationTarget)(bundle, backend) for bundle in bundles]
    for target in targets:
        if list(target.model.vocabulary) != list(first.model.vocabulary):
            raise TvtaError(f"{target.model.path}: its vocabulary differs from that of {reference}; export it again")
    if not any(clip.word in first.model.vocabulary for clip in clips):
        raise TvtaError(f"{data}: no {split} clip is of a word of {reference}; score negatives alone with `tvta eval`")
    log_unknown_words(clips, first.model)
    return Comparison([each if isinstance(each, Outputs) else each.score(clips, split) for each in (first, *targets)])


def compute_paired_interval(loss_count: int, gain_count: int, clip_count: int) -> tuple[float, float]:
    """The 95% interval of the accuracy drop in points, from the clips that became incorrect and correct.

    This is Agresti and Min's interval: Wald's, with half a clip added to each of the four cells.
    """
    drop = (loss_count - gain_count) / (clip_count + 2)
    radius = Z_95 * math.sqrt(((loss_count + gain_count + 1) / (clip_count + 2) - drop**2) / (clip_count + 2))
    return 100 * max(drop - radius, -1), 100 * min(drop + radius, 1)


def _find_saved_clips(saved: Outputs, data: Path, file: Path | str) -> list[Clip]:
    """The clips of `data` in the saved order. Raises `TvtaError` unless they are identical to the saved ones."""
    split, clips = saved.split, list_split_clips(data, saved.split)
    if split == "val" and not has_clips(data, "val"):  # the run held them out of its training clips
        saved_ids = {(name.removesuffix(f"#{digest}"), digest) for name, digest in saved.clips.items()}
        split = "train"
        clips += [clip for clip in list_split_clips(data, "train") if (clip.name, clip.compute_digest()) in saved_ids]
    clips = [clip for clip in clips if clip.is_word or saved.format_version >= FIRST_VERSION_WITH_NEGATIVES]
    ids = compute_clip_ids(clips)
    for name in ids | saved.clips:
        if ids.get(name) != saved.clips.get(name):
            cause = "is missing" if name not in ids else "differs" if name in saved.clips else "is not among them"
            raise TvtaError(f"{file}: saved from different clips: {split}/{name} {cause}; copy the same {split} split")
    clip_by_name = dict(zip(ids, clips, strict=True))
    return [clip_by_name[name] for name in saved.clips]


def _create_row(outputs: Outputs, reference: Outputs) -> ComparisonRow:
    model, actual, expected, scores = outputs.model, outputs.evaluation, reference.evaluation, outputs.compute_scores()
    changes = actual.is_correct.astype(int) - expected.is_correct
    loss_count, gain_count, clip_count = int((changes < 0).sum()), int((changes > 0).sum()), scores["clips"]
    interval = (0.0, 0.0) if outputs is reference else compute_paired_interval(loss_count, gain_count, clip_count)
    return ComparisonRow(
        model.path,
        model.backend,
        model.precision,
        **scores,
        drop_points=100 * (loss_count - gain_count) / clip_count,
        drop_interval=interval,
        agreement=float((actual.predictions == expected.predictions)[actual.is_word].mean()),
        max_logit_error=float(np.abs(actual.logits - expected.logits).max()),
        latency_ms=outputs.latency_ms,
        size_bytes=model.size_bytes,
    )


def _format_cells(row: ComparisonRow, is_reference: bool) -> dict[str, str]:
    def format_percent(rate: float | None) -> str:
        return "" if rate is None else f"{rate:.2%}"

    differences = {
        "drop (95% CI)": "{:.2f} ({:.2f} to {:.2f})".format(row.drop_points, *row.drop_interval),
        "agreement": format_percent(row.agreement),
        "logit error": f"{row.max_logit_error:.2g}",
    }
    return {
        "model": row.path,
        "backend": f"{row.backend} {row.precision}",
        "accuracy": format_percent(row.accuracy),
        "Acc1": format_percent(row.acc1),
        "Acc2": format_percent(row.acc2),
        **(dict.fromkeys(differences, "") if is_reference else differences),
        "accepted": format_percent(row.kept),
        "accepted accuracy": format_percent(row.kept_accuracy),
        "false accepts": format_percent(row.false_accept_rate),
        "viseme error": format_percent(row.viseme_error_rate),
        "ms": f"{row.latency_ms:.1f}",
        "MB": f"{row.size_bytes / 1e6:.1f}",
    }
