"""A bundle's accept and reject rates at its own threshold, and its calibration error.

python -m benchmarks.rejection BUNDLE GRID-events MOUTHS.mp4 [--split val] [--seed 0]

Clips of words that the bundle lacks are counted separately, as unseen words.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.negatives import KINDS, generate_mouth_negatives
from edge import Recognizer
from tvta.data.dataset import SPLITS, Split, list_clips
from tvta.metrics.confidence import compute_calibration_error

NEGATIVES_PER_TYPE = 60


def main(bundle: Path, data: Path, video: Path, split: Split, seed: int) -> None:
    recognizer, clips = Recognizer(bundle), list_clips(data, split)
    known = [clip for clip in clips if clip.word in recognizer.words]
    predictions = recognizer.predict_many(clip.read_events() for clip in known)
    is_correct = np.array([each.candidates[0].word == clip.word for each, clip in zip(predictions, known, strict=True)])
    is_accepted = np.array([each.word is not None for each in predictions])
    error = compute_calibration_error(np.array([each.probability for each in predictions]), is_correct)
    print(f"{recognizer.backend}, threshold {recognizer.threshold:.3f}, {len(known)} clips")
    print(f"Top-1 {is_correct.mean():.1%}; correct and accepted {(is_correct & is_accepted).mean():.1%}")
    print(f"Correct predictions that are accepted {is_accepted[is_correct].mean():.1%}")
    print(f"Accuracy when accepted {is_correct[is_accepted].mean():.1%}; calibration error {100 * error:.1f} points")

    if unseen := [clip.read_events() for clip in clips if clip.word not in recognizer.words]:
        accept_rate = np.mean([each.word is not None for each in recognizer.predict_many(unseen)])
        print(f"False accept rate on unseen words {accept_rate:.1%} of {len(unseen)}")

    negatives = recognizer.predict_many(generate_mouth_negatives(video, NEGATIVES_PER_TYPE * len(KINDS), seed))
    is_false_accept = np.array([each.word is not None for each in negatives]).reshape(NEGATIVES_PER_TYPE, len(KINDS))
    by_type = ", ".join(f"{name} {count}" for name, count in zip(KINDS, is_false_accept.sum(0), strict=True))
    print(f"False accept rate on negatives {is_false_accept.mean():.1%} of {is_false_accept.size} ({by_type})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("bundle", "data", "video"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
