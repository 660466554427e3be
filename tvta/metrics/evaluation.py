"""The one evaluator, for a run and for every backend."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tvta.data import dvslip
from tvta.data.dataset import Clip
from tvta.metrics.confidence import NEGATIVE_LABEL, Confidence, compute_calibration_error
from tvta.text.visemes import CTC_LABELS, compute_edit_distance, decode_visemes
from tvta.util.log import track_progress
from tvta.voxels import VoxelConfig, Voxels

BATCH_CLIPS = 16

Logits = NDArray[np.float32]


class Scorer(Protocol):
    """A model or a backend that maps voxels to logits."""

    @property
    def words(self) -> Sequence[str]: ...

    @property
    def voxel_config(self) -> VoxelConfig: ...

    def score(self, voxels: Voxels) -> tuple[Logits, Logits]:
        """[clips, frames, 2, H, W] to word logits [clips, words] and viseme logits [clips, segments, labels]."""


@dataclass(frozen=True)
class Evaluation:
    """Accuracies are over the clips of words. Negatives count only in the false accept rate and the threshold."""

    labels: NDArray[np.int64]  # [clips]; NEGATIVE_LABEL for a negative
    logits: Logits  # [clips, words]
    visemes: list[tuple[str, ...]] | None  # as decoded for each clip; None without VGA
    is_still: NDArray[np.bool_] | None = None  # [clips]; the front end rejects these at any threshold

    @property
    def is_word(self) -> NDArray[np.bool_]:
        return self.labels != NEGATIVE_LABEL

    @property
    def predictions(self) -> NDArray[np.int64]:
        return self.logits.argmax(-1)

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        return self.predictions == self.labels

    @property
    def accuracy(self) -> float:
        return float(self.is_correct[self.is_word].mean())

    def select_clips(self, mask: NDArray[np.bool_]) -> "Evaluation":
        visemes = self.visemes and list(compress(self.visemes, mask))
        is_still = None if self.is_still is None else self.is_still[mask]
        return Evaluation(self.labels[mask], self.logits[mask], visemes, is_still)

    def compute_acceptance(self, confidence: Confidence) -> NDArray[np.float64]:
        """For each clip, the highest threshold at which it is accepted, or -1 if there is none."""
        top = confidence.compute_probabilities(self.logits).max(1)
        return top if self.is_still is None else np.where(self.is_still, -1, top)

    def fit_confidence(self, knows_non_words: bool) -> Confidence:
        """A negative that the front end rejects is left out, because no threshold changes its result."""
        is_used = self.is_word | (self.compute_acceptance(Confidence()) >= 0)
        return Confidence.fit(self.logits[is_used], self.labels[is_used], knows_non_words)

    def compute_rates(self, confidence: Confidence) -> dict[str, Any]:
        """Top-1 accuracy, and the error rates at the threshold of `confidence`. A rate over 0 clips is None."""
        is_accepted = self.compute_acceptance(confidence) >= confidence.threshold
        return {
            "clips": int(self.is_word.sum()),
            "accuracy": _compute_mean(self.is_correct[self.is_word]),
            "false_reject_rate": _compute_mean(~is_accepted[self.is_word]),
            "negatives": int((~self.is_word).sum()),
            "false_accept_rate": _compute_mean(is_accepted[~self.is_word]),
        }

    def compute_scores(self, vocabulary: dict[str, tuple[str, ...]], confidence: Confidence) -> dict[str, Any]:
        """`compute_rates` and the other scores of `tvta eval --json`."""
        words = self.select_clips(self.is_word)
        is_accepted = words.compute_acceptance(confidence) >= confidence.threshold
        top = confidence.compute_probabilities(words.logits).max(1)
        return {
            **self.compute_rates(confidence),
            **words._compute_dvslip_accuracies([word.lower() for word in vocabulary]),
            "viseme_error_rate": words._compute_viseme_error_rate(list(vocabulary.values())),
            "threshold": confidence.threshold,
            "kept": _compute_mean(is_accepted),
            "kept_accuracy": _compute_mean(words.is_correct[is_accepted]),
            "calibration_error": compute_calibration_error(top, words.is_correct) if len(top) else None,
        }

    def list_confusions(self, words: Sequence[str]) -> Counter[tuple[str, str]]:
        """The count of each pair of a true word and an incorrect prediction."""
        errors = self.select_clips(self.is_word & ~self.is_correct)
        return Counter((words[a], words[b]) for a, b in zip(errors.labels, errors.predictions, strict=True))

    def _compute_dvslip_accuracies(self, words: Sequence[str]) -> dict[str, float | None]:
        """Acc1 and Acc2, if all of `words` are in DVS-Lip."""
        if not set(words) <= dvslip.WORDS:
            return dict.fromkeys(dvslip.SUBSETS)
        masks = {name: np.isin(words, list(subset))[self.labels] for name, subset in dvslip.SUBSETS.items()}
        return {name: _compute_mean(self.is_correct[mask]) for name, mask in masks.items()}

    def _compute_viseme_error_rate(self, viseme_sequences: Sequence[Sequence[str]]) -> float | None:
        """Edits per reference viseme, over the clips whose word has a viseme sequence."""
        references = [viseme_sequences[label] for label in self.labels]
        if self.visemes is None or not any(references):
            return None
        edit_count = sum(compute_edit_distance(*pair) for pair in zip(references, self.visemes, strict=True) if pair[0])
        return edit_count / sum(map(len, references))


def evaluate(scorer: Scorer, clips: Sequence[Clip]) -> Evaluation:
    """A clip whose word is not in `scorer.words` is a negative."""
    batches = (clips[i : i + BATCH_CLIPS] for i in track_progress(range(0, len(clips), BATCH_CLIPS), "Scoring"))
    outputs = (
        scorer.score(np.stack([clip.compute_voxels(scorer.voxel_config) for clip in batch])) for batch in batches
    )
    return collect_evaluation(scorer, clips, outputs)


def collect_evaluation(scorer: Scorer, clips: Sequence[Clip], outputs: Iterable[Sequence[Logits]]) -> Evaluation:
    """`outputs` contains the word logits, and optionally the viseme logits, of each consecutive batch of `clips`."""
    logits, *viseme_logits = map(np.concatenate, zip(*outputs, strict=True))
    visemes = [decode_visemes(each, CTC_LABELS) for array in viseme_logits if array.size for each in array]
    label_by_word = {word: label for label, word in enumerate(scorer.words)}
    labels = np.array([label_by_word.get(clip.word, NEGATIVE_LABEL) for clip in clips], np.int64)
    is_still = np.array([bool(clip.get_localization(scorer.voxel_config).reason) for clip in clips])
    return Evaluation(labels, logits, visemes or None, is_still)


def compute_relative_error(logits: Logits, reference: Logits) -> float:
    """The RMS error of `logits`, divided by the RMS of `reference`."""
    return float(np.linalg.norm(logits - reference) / max(float(np.linalg.norm(reference)), 1e-12))


def _compute_mean(values: NDArray[np.bool_]) -> float | None:
    return float(values.mean()) if len(values) else None
