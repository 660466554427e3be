"""Accuracy against the number of recordings per word: `small` with default settings, on GRID-events' 26 longer words.

python -m benchmarks.few_shot GRID-events OUT [--takes 5 10 20 50] [--spread] [--unused]

Each run gets the first clips of each word, including those for validation, and is stored in OUT. GRID's sentences are
sorted, so a word's first clips all have the same neighbouring words. --spread samples them evenly instead.
--unused scores the training clips that a run did not get, instead of the test split: use it to choose settings.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import tvta
from tvta.data.dataset import Clip, list_clips
from tvta.events import Events


def select_clips(clips: list[Clip], count: int, spread: bool) -> list[Clip]:
    totals = Counter(clip.word for clip in clips)
    strides = {word: max(1, total // count) if spread else 1 for word, total in totals.items()}
    return [clip for clip in clips if int(clip.path.stem) in range(0, count * strides[clip.word], strides[clip.word])]


def load_pairs(clips: list[Clip]) -> list[tuple[Events, str]]:
    return [(clip.read_events(), clip.word) for clip in clips]


def main(data: Path, out: Path, takes: list[int], spread: bool, unused: bool) -> None:
    training_clips = [clip for clip in list_clips(data, "train") if len(clip.word) > 1]
    test = [clip for clip in list_clips(data, "test") if len(clip.word) > 1]
    print("| Recordings per word | Top-1, % | Training, minutes |\n|--:|--:|--:|")
    for count in takes:
        started = time.perf_counter()
        selected = select_clips(training_clips, count, spread)
        run = tvta.train(load_pairs(selected), out / str(count), "small")
        minutes = (time.perf_counter() - started) / 60
        scored = [clip for clip in training_clips if clip not in selected] if unused else test
        accuracy = tvta.evaluate(run.directory, load_pairs(scored)).evaluation.accuracy
        print(f"| {count} | {100 * accuracy:.1f} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--takes", type=int, nargs="+", default=[5, 10, 20, 50])
    parser.add_argument("--spread", action="store_true")
    parser.add_argument("--unused", action="store_true")
    main(**vars(parser.parse_args()))
