"""The accuracy of a Speck model against its teacher, and the load on each core.

python -m benchmarks.speck CONVENTIONAL_RUN SPECK_RUN SPECK_BUNDLE DATA [--split val]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from calibration.evaluation.chip import Chip, ChipActivity, extract_word_events
from calibration.evaluation.comparison import Comparison
from calibration.evaluation.scoring import ChipEvaluationTarget, EvaluationTarget
from calibration.evaluation.selection import select_clips
from edge import Recognizer
from edge.bundle import NIR
from tvta.data.dataset import SPLITS, Clip, Split


def main(conventional: Path, run: Path, bundle: Path, data: Path, split: Split) -> None:
    _, clips = select_clips(run, data, split)
    clips = [clip for clip in clips if clip.is_word]
    candidates = (
        EvaluationTarget(conventional),
        EvaluationTarget(run),
        ChipEvaluationTarget(run),
        ChipEvaluationTarget(bundle),
    )
    for row in Comparison([candidate.score(clips, split) for candidate in candidates]).rows:
        drop = "{:.1f} ({:.1f} to {:.1f})".format(row.drop_points, *row.drop_interval)
        print(f"{row.path}, {row.backend} {row.precision}: {row.accuracy:.2%}, a drop of {drop} points")

    recognizer = Recognizer(bundle)
    chip = Chip.from_nir(bundle / NIR, recognizer.backend.voxel_config)
    for name, reset_states in (("with a reset for each word", True), ("with no reset", False)):
        print(f"predict_spikes, {name}: {_measure_accuracy(recognizer, chip, clips, reset_states):.2%}")

    print(f"\n{len(clips)} words")
    _print_loads(ChipActivity.measure(chip, (extract_word_events(clip, chip.config) for clip in clips)))


def _measure_accuracy(recognizer: Recognizer, chip: Chip, clips: Sequence[Clip], reset_states: bool) -> float:
    """Without `start_us`. The clips are shuffled, so that states do not carry over from the same word."""
    correct_count = 0
    for index in np.random.default_rng(0).permutation(len(clips)).tolist():
        output = chip.run(extract_word_events(clips[index], chip.config), reset_states)[-1]
        prediction = recognizer.predict_spikes(unstructured_to_structured(output, names=["t", "y", "x", "channel"]))
        correct_count += prediction.candidates[0].word == clips[index].word
    return correct_count / len(clips)


def _print_loads(activity: ChipActivity) -> None:
    for name, rates_hz in (
        ("Mean", activity.operations.sum(0) / activity.seconds.sum()),
        ("Peak over 40 ms, 99th percentile", np.percentile(activity.peak_hz, 99, axis=0)),
        ("Peak over 40 ms, maximum", activity.peak_hz.max(0)),
    ):
        print(f"{name}, M operations per second by core: {', '.join(f'{rate / 1e6:.1f}' for rate in rates_hz)}")
    print(f"No core exceeds its limit in {activity.is_within_limit.all(1).mean():.2%}")
    print(f"The last core outputs {activity.spikes[:, -1].sum() / activity.seconds.sum():,.0f} spikes per second")
    print(f"{activity.operations.sum(1).mean() / 1e6:.2f} M operations per word")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("conventional", "run", "bundle", "data"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--split", choices=SPLITS, default="test")
    main(**vars(parser.parse_args()))
