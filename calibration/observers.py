"""The histogram of one activation, and the four methods that choose its range from it.

Magnitudes are counted by their top 16 bits, which gives 128 bins to an octave at any scale. So one pass is
enough, memory does not grow with the clips, and their order cannot matter.
"""

from threading import Lock
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from edge.ops.layer import INT8_MAX
from tvta.jit.compiler import run_kernel
from tvta.jit.language import Arguments, Value, minimum
from tvta.jit.loops import accumulate_histogram, allocate_histogram

Method = Literal["least-error", "percentile", "entropy", "min-max"]

FIRST_BIN, LAST_BIN = (127 - 24) << 7, (127 + 24) << 7  # 2^-24 and 2^24
# The upper edge of each bin, which is also each range that can be chosen.
BIN_EDGES = (np.arange(FIRST_BIN + 1, LAST_BIN + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
BIN_CENTERS = BIN_EDGES * (1 - 2**-8.5)
PEAK_PERCENTILE = 90
ENTROPY_BINS_PER_LEVEL = 8

_STEPS = BIN_EDGES / INT8_MAX
_FIRST_NONZERO = np.searchsorted(BIN_CENTERS, _STEPS / 2)  # for each range, the first bin that does not round to zero


class ActivationObserver:
    def __init__(self) -> None:
        self.values = np.zeros(len(BIN_EDGES), np.int64)
        self.peaks = np.zeros(len(BIN_EDGES), np.int64)  # each clip's largest value
        self.log_errors = np.zeros(len(BIN_EDGES), np.int64)  # for each range, the sum of the clips' 1000 log10(error)
        self._lock = Lock()

    def observe_activation(self, activation: NDArray[np.float32]) -> None:
        """Add one clip's `activation`. Several threads may call this at once."""
        bits, counts = activation.ravel("K").view(np.int32), allocate_histogram(len(BIN_EDGES), np.int64)
        run_kernel(_count_magnitudes, bits=bits, count=len(bits), counts=counts, bins=len(BIN_EDGES))
        counts = counts[: len(BIN_EDGES)]
        if counts.any():
            log_errors = np.rint(1000 * np.log10(_compute_squared_errors(counts))).astype(np.int64)
            with self._lock:
                self.values += counts
                self.peaks[np.flatnonzero(counts)[-1]] += 1
                self.log_errors += log_errors

    def compute_range(self, method: Method) -> float:
        """The magnitude that INT8_MAX should represent, or 0 if the activation was always 0."""
        if not self.peaks.any():
            return 0.0
        if method == "least-error":  # a mean of logarithms is robust to a few outlier clips
            return BIN_EDGES[self.log_errors.argmin()]
        if method == "entropy":
            return _minimize_kl_divergence(self.values)
        fraction = PEAK_PERCENTILE / 100 if method == "percentile" else 1
        return BIN_EDGES[np.searchsorted(self.peaks.cumsum(), fraction * self.peaks.sum())]


def _count_magnitudes(a: Arguments) -> None:
    """Values above the last bin count in it, and those below the first are ignored."""

    def get_bin(index: Value, lanes: int) -> Value:
        return minimum(a.bits.load(index, lanes) >> 16 & 0x7FFF, LAST_BIN - 1) - FIRST_BIN

    accumulate_histogram(a.counts, a.bins, a.count, get_bin)


def _compute_squared_errors(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each range in `BIN_EDGES`, the summed error of the values that become 0, are rounded, or are clipped."""
    moments = counts * BIN_CENTERS ** np.arange(3)[:, None]  # [(count, sum, sum of squares), bins]
    below = np.pad(moments.cumsum(1), ((0, 0), (1, 0)))  # of the bins before each
    reverse_sums = moments[:, :0:-1].cumsum(1)
    count, total, squares = np.pad(reverse_sums[:, ::-1], ((0, 0), (0, 1)))  # of the bins after each
    rounded = (below[0, 1:] - below[0, _FIRST_NONZERO]) * _STEPS**2 / 12
    clipped = np.maximum(squares - 2 * BIN_EDGES * total + BIN_EDGES**2 * count, 0)
    return below[2, _FIRST_NONZERO] + rounded + clipped


def _minimize_kl_divergence(counts: NDArray[np.int64]) -> float:
    """The range that minimizes the KL divergence between the clipped and the quantized distributions."""
    cumulative, last = counts.cumsum(), np.flatnonzero(counts)[-1]
    median = np.searchsorted(cumulative, cumulative[-1] / 2)

    def compute_divergence(magnitude: float) -> float:
        edges = np.linspace(0, magnitude, (INT8_MAX + 1) * ENTROPY_BINS_PER_LEVEL + 1)
        fine = np.diff(np.interp(edges, BIN_EDGES, cumulative, left=0)).reshape(-1, ENTROPY_BINS_PER_LEVEL)
        coarse = (fine > 0) * fine.sum(1, keepdims=True) / np.maximum((fine > 0).sum(1, keepdims=True), 1)
        fine[-1, -1] += max(cumulative[-1] - fine.sum(), 0)
        p, q = (each[fine > 0] / each.sum() for each in (fine, coarse))
        return float((p * np.log(p / np.maximum(q, 1e-12))).sum())

    return min(BIN_EDGES[np.arange(last, median - 1, -8)], key=compute_divergence)
