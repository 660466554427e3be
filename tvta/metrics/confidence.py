"""Temperature scaling of the logits, and the threshold below which a prediction is rejected."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from tvta.settings.schema import Record, ZeroToOne

NEGATIVE_LABEL = -1  # of a clip with no vocabulary word. As an index, it selects the class after the words.
TARGET_ACCEPT_RATE = 0.95  # of the correct predictions
MARGIN_SIGMAS = 1.5  # in standard errors of a count of the correct predictions, twice that of the fit itself
MIN_REJECT_RATE = 0.01  # with few clips, the margin would otherwise reduce the reject rate to 0
MIN_NEGATIVE_COUNT = 20  # the divisor for fewer negatives, so that 1 negative outweighs at most 5% of the words
THRESHOLD_RANGE = (0.1, 0.9)  # a small or easy validation set does not determine the tail of the distribution
UNFITTED_THRESHOLD = 0.3  # for a model that was trained with negatives but without validation clips
TEMPERATURES = np.geomspace(0.4, 4, 93)
CALIBRATION_BINS = 10


class Confidence(Record, frozen=True):
    """The defaults are the standard softmax, and reject nothing."""

    temperature: Annotated[float, Meta(gt=0, le=100)] = 1.0
    threshold: ZeroToOne = 0.0
    knows_non_words: bool = False  # the model was trained with a class for negatives, whose logit is always 0

    @classmethod
    def fit(cls, logits: NDArray[np.float32], labels: NDArray[np.int64], knows_non_words: bool) -> "Confidence":
        """Fit to the validation `logits` [clips, words]. Negatives in `labels` affect only the threshold."""
        is_word = labels != NEGATIVE_LABEL
        is_correct = (logits.argmax(1) == labels)[is_word]
        # Platt's targets, so that a small set without errors does not drive the probabilities to 1.
        correct_count, error_count = np.count_nonzero(is_correct), np.count_nonzero(~is_correct)
        targets = np.where(is_correct, (correct_count + 1) / (correct_count + 2), 1 / (error_count + 2))

        def compute_top_probabilities(temperature: float) -> NDArray[np.float64]:
            return cls(temperature, 0.0, knows_non_words).compute_probabilities(logits).max(1)

        def compute_log_loss(temperature: float) -> float:
            top = compute_top_probabilities(temperature)[is_word].clip(1e-9, 1 - 1e-9)
            return -float((targets * np.log(top) + (1 - targets) * np.log1p(-top)).sum())

        temperature = min(TEMPERATURES.tolist(), key=compute_log_loss)
        top = compute_top_probabilities(temperature)
        min_threshold = _fit_accept_rate(top[is_word]) if correct_count else THRESHOLD_RANGE[0]
        return cls(temperature, _minimize_error_rates(top[is_word], top[~is_word], min_threshold), knows_non_words)

    def compute_probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float64]:
        """[..., words]. 1 minus their sum is the probability that the clip is a negative."""
        scaled = logits.astype(np.float64) / self.temperature
        total = np.logaddexp.reduce(scaled, axis=-1, keepdims=True)
        if self.knows_non_words:
            total = np.logaddexp(total, 0)
        return np.exp(scaled - total)


def _fit_accept_rate(probabilities: NDArray[np.float64]) -> float:
    """The highest threshold that meets TARGET_ACCEPT_RATE, given the calibrated top-1 `probabilities` of word clips.

    Each clip counts as its probability of being correct, which has less variance than a count of the correct clips.
    """
    ranked = np.sort(probabilities)
    expected_correct = ranked.sum()
    standard_error = math.sqrt(TARGET_ACCEPT_RATE * (1 - TARGET_ACCEPT_RATE) / max(expected_correct, 1))
    reject_rate = max(MIN_REJECT_RATE, 1 - TARGET_ACCEPT_RATE - MARGIN_SIGMAS * standard_error)
    return float(np.clip(np.interp(reject_rate * expected_correct, ranked.cumsum(), ranked), *THRESHOLD_RANGE))


def _minimize_error_rates(words: NDArray[np.float64], negatives: NDArray[np.float64], min_threshold: float) -> float:
    """The lowest threshold that minimizes the reject rate of correct predictions plus the false accept rate.

    `words` and `negatives` are top-1 probabilities. Thresholds are multiples of 0.001, from `min_threshold` up.
    """
    thresholds = np.arange(math.floor(1000 * min_threshold), round(1000 * THRESHOLD_RANGE[1]) + 1)[:, None] / 1000
    reject_rates = ((words < thresholds) * words).sum(1) / max(words.sum(), 1e-9)
    false_accept_rates = (negatives >= thresholds).sum(1) / max(len(negatives), MIN_NEGATIVE_COUNT)
    return float(thresholds[np.argmin(reject_rates + false_accept_rates), 0])


def compute_calibration_error(probabilities: NDArray[np.float64], is_correct: NDArray[np.bool_]) -> float:
    """The expected calibration error of the top-1 `probabilities`, over bins of equal width."""
    bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, probabilities - is_correct)).sum() / len(bins))
