"""The checks against PyTorch that an export must pass before it is written."""

from collections.abc import Sequence

import numpy as np

from calibration.budget import estimate_drop
from edge.bundle import Golden
from tvta.data.dataset import Clip
from tvta.data.synthetic.lips import SIDE_PX, WORDS, Speaker
from tvta.errors import TvtaError
from tvta.events import Roi, as_events
from tvta.frontend.resampling import resample
from tvta.metrics.evaluation import Scorer, evaluate
from tvta.voxels import MAX_COUNT, voxelize

GOLDEN_WORDS = 3
FLOAT_TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2}  # of the largest logit, or of 1 if that is smaller
INT8_CLIPS = 16
INT8_MARGIN_POINTS = 0.5  # for the sampling error of INT8_CLIPS clips


def create_golden(student: Scorer) -> Golden:
    """Synthetic words, so that a bundle contains nobody's recording, and one clip with events in every frame."""
    config, rng = student.voxel_config, np.random.default_rng(0)
    utterances = [
        as_events(Speaker.sample_parameters(rng).synthesize_clip(word, rng)) for word in list(WORDS)[:GOLDEN_WORDS]
    ]
    clips = [
        voxelize(resample(events, Roi(0, 0, SIDE_PX, SIDE_PX), config.sensor_px, 1), config) for events in utterances
    ]
    noise = rng.poisson(0.02 * config.cell_px**2, config.shape).clip(max=MAX_COUNT).astype(np.uint8)
    voxels = np.stack([*clips, noise])
    return Golden(voxels, *student.score(voxels))


def check_floating_point(exported: Scorer, golden: Golden, precision: str) -> None:
    """Raises `TvtaError` if the FP32 or FP16 graphs' logits on the golden clips are too far from PyTorch's."""
    for name, actual, expected in zip(("word", "viseme"), exported.score(golden.voxels), golden[1:], strict=True):
        error = np.abs(actual - expected).max(initial=0)
        if not error <= FLOAT_TOLERANCE[precision] * np.abs(expected).max(initial=1):
            raise TvtaError(f"the {precision} {name} logits differ from PyTorch's by {error:.3g}; nothing was written")


def check_int8(exported: Scorer, student: Scorer, clips: Sequence[Clip], max_drop: float) -> None:
    """Compare the final graphs with `student`. The budget search ran before the float layers became FP16."""
    actual, expected = (evaluate(scorer, clips[:INT8_CLIPS]).logits for scorer in (exported, student))
    drop = estimate_drop(actual, expected)
    if not drop <= 2 * max_drop + INT8_MARGIN_POINTS:
        raise TvtaError(f"the finished INT8 graphs would lose {drop:.3g} points against PyTorch; nothing was written")
