"""One model's outputs on a split: their summary, and the file that `tvta eval --save` writes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvta.data.dataset import Clip, Split
from tvta.errors import TvtaError
from tvta.metrics.confidence import NEGATIVE_LABEL, Confidence
from tvta.metrics.evaluation import Evaluation
from tvta.settings.schema import Record
from tvta.util.storage import read_record

FORMAT_VERSION = 3
FIRST_VERSION_WITH_NEGATIVES = 3
MAX_CONFUSIONS = 10
SCORE_NAMES = {"accuracy": "Accuracy", "acc1": "Acc1", "acc2": "Acc2", "viseme_error_rate": "viseme error rate"}


class ModelInfo(Record, frozen=True):
    path: str
    backend: str
    precision: str
    size_bytes: int
    vocabulary: dict[str, tuple[str, ...]]
    sensitivity: dict[str, float] = {}
    float_layers: tuple[str, ...] = ()
    confidence: Confidence = Confidence()
    four_bit_layers: tuple[str, ...] = ()


class Outputs(Record, frozen=True):
    format_version: int
    model: ModelInfo
    latency_ms: float  # the median, from one clip's raw events to its logits
    clips: dict[str, str]  # see `compute_clip_ids`; in the order of the rows below
    labels: list[int]
    logits: bytes  # little-endian float32 [clips, words]
    visemes: list[tuple[str, ...]] | None
    split: Split = "test"
    speakers: list[str | None] = []  # of each clip; empty in version 1
    still: list[int] = []  # the rows that the front end rejects

    @property
    def evaluation(self) -> Evaluation:
        logits = np.frombuffer(self.logits, "<f4").reshape(len(self.labels), -1)
        return Evaluation(np.array(self.labels), logits, self.visemes, np.isin(range(len(logits)), self.still))

    def compute_scores(self) -> dict[str, Any]:
        return self.evaluation.compute_scores(self.model.vocabulary, self.model.confidence)

    def summary(self) -> dict[str, Any]:
        """The scores over all clips, by word and by speaker, and the most frequent confusions."""
        words = list(self.model.vocabulary)
        by_word = self._compute_rates_by([None if label == NEGATIVE_LABEL else words[label] for label in self.labels])
        confusions = self.evaluation.list_confusions(words).most_common(MAX_CONFUSIONS)
        return self.compute_scores() | {
            "split": self.split,
            "by_word": {word: {key: rates[key] for key in ("clips", "accuracy")} for word, rates in by_word.items()},
            "by_speaker": self._compute_rates_by(self.speakers),
            "confusions": [{"word": word, "answer": answer, "clips": count} for (word, answer), count in confusions],
        }

    def format_lines(self) -> list[str]:
        """`summary` as text."""
        summary = self.summary()
        scores = [f"{name} {summary[key]:.2%}" for key, name in SCORE_NAMES.items() if summary[key] is not None]
        lines = [f"{', '.join(scores) or 'No accuracy'} on {summary['clips']} {self.split} clips"]
        lines.append(f"At the threshold of {summary['threshold']:.2f}: {_format_error_rates(summary)}")
        if summary["kept_accuracy"] is not None:
            lines.append(f"Accuracy of the accepted clips {summary['kept_accuracy']:.2%}")
        if summary["calibration_error"] is not None:
            lines.append(f"Expected calibration error {100 * summary['calibration_error']:.1f} points")
        for group_type in ("word", "speaker"):
            if groups := summary[f"by_{group_type}"]:
                lines += ["", f"By {group_type}, lowest accuracy first:"]
                lines += [f"  {name:{max(map(len, groups))}}  {_format_group(groups[name])}" for name in groups]
        if confusions := summary["confusions"]:
            lines += ["", "Most frequent confusions:"]
            lines += ["  {clips:3}  {word}, predicted as {answer}".format(**confusion) for confusion in confusions]
        return lines

    def _compute_rates_by(self, groups: Sequence[str | None]) -> dict[str, dict[str, Any]]:
        """`groups` has each clip's group, or None. The result is sorted by ascending accuracy."""
        evaluation, group_array = self.evaluation, np.array(groups, object)
        rates = {
            name: evaluation.select_clips(group_array == name).compute_rates(self.model.confidence)
            for name in sorted(set(filter(None, groups)))
        }
        return dict(sorted(rates.items(), key=lambda item: (not item[1]["clips"], item[1]["accuracy"] or 0)))


def _format_group(rates: dict[str, Any]) -> str:
    accuracy = f"{rates['accuracy']:6.1%} of {rates['clips']}" if rates["clips"] else "no words"
    return f"{accuracy}, {_format_error_rates(rates)}" if "negatives" in rates else accuracy


def _format_error_rates(rates: dict[str, Any]) -> str:
    parts = [f"false reject rate {rates['false_reject_rate']:.2%}"] if rates["clips"] else []
    if rates["negatives"]:
        parts.append(f"false accept rate {rates['false_accept_rate']:.2%} of {rates['negatives']} negatives")
    return ", ".join(parts)


def compute_clip_ids(clips: Sequence[Clip]) -> dict[str, str]:
    """Each clip's digest by its name. A negative of val/ and a held-out one may share a name, which gets a suffix."""
    name_counts = Counter(clip.name for clip in clips)
    pairs = ((clip.name, clip.compute_digest()) for clip in clips)
    return {name if name_counts[name] == 1 else f"{name}#{digest}": digest for name, digest in pairs}


def read_outputs(path: Path) -> Outputs:
    outputs = read_record(path, Outputs, FORMAT_VERSION, "not a complete file from `tvta eval --save`")
    row_count = len(outputs.clips)
    has_every_row = len(outputs.labels) == row_count and len(outputs.speakers) in (0, row_count)
    has_logits = len(outputs.logits) == 4 * row_count * len(outputs.model.vocabulary)
    if not (has_every_row and has_logits and all(0 <= row < row_count for row in outputs.still)):
        raise TvtaError(f"{path}: its logits do not match its clips; save it again")
    return outputs
