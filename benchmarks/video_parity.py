"""Accuracy on the GRID-faces test words, read from videos and from event files.

python -m benchmarks.video_parity RUN|BUNDLE GRID-faces VIDEOS [--split train]

VIDEOS contains one video for each event file of the split, with the same stem.
"""

import argparse
import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np

import tvta
from benchmarks.faces import MARGIN_US, list_spoken_words
from tvta.io.video import is_video
from tvta.util.storage import get_directory_type


def compare_sources(bundle: Path, faces: Path, videos: Path, split: str) -> None:
    recognizer = tvta.Recognizer(bundle)
    video_by_stem = {path.stem: path for path in videos.iterdir() if is_video(path)}
    results: dict[str, list[tuple[bool, bool, int]]] = {"Event files": [], "Videos": []}
    for file, group in groupby(list_spoken_words(faces, split), lambda word: word.file):
        words = list(group)
        for rows, path in zip(results.values(), (file, video_by_stem[file.stem]), strict=True):
            events = tvta.read_events(path)
            for word in words:
                clip = events[(events["t"] >= word.start_us - MARGIN_US) & (events["t"] < word.end_us + MARGIN_US)]
                prediction = recognizer.predict(clip)
                is_correct = prediction.candidates[0].word == word.word
                rows.append((is_correct, prediction.word == word.word, len(clip)))
    print("| Input | Words | Top-1, % | Correct and accepted, % | Mean events per word |\n|---|--:|--:|--:|--:|")
    for name, rows in results.items():
        accuracy, accepted_accuracy, event_count = np.mean(rows, axis=0)
        print(f"| {name} | {len(rows)} | {100 * accuracy:.1f} | {100 * accepted_accuracy:.1f} | {event_count:,.0f} |")


def main(model: Path, faces: Path, videos: Path, split: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        if get_directory_type(model) == "run":
            model = tvta.export(model, Path(directory) / "bundle")
        compare_sources(model, faces, videos, split)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "faces", "videos"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--split", choices=("train", "test"), default="test")
    main(**vars(parser.parse_args()))
