"""The accuracy and the latency of mouth detection, on GRID-faces' test sentences and five other speakers.

python -m benchmarks.mouth GRID-faces VIDEOS

VIDEOS contains faces.mp4 and others.mp4, with faces.csv and others.csv, which name their sentences in order.
"""

import argparse
import csv
import math
import statistics
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.faces import REGION_PX, list_spoken_words, load_sentence, read_mouth_centers
from benchmarks.timing import time_interleaved
from benchmarks.video import SENTENCE_FRAMES, read_frames, simulate_camera, warp_frame
from tvta.config import PRESETS
from tvta.events import Events
from tvta.frontend.localization import localize_word
from tvta.frontend.mouth import REGION_WIDTHS, detect_mouth

ZOOMS = (0.7, 1, 1.5, 2.5, 3.5, 5)
ZOOMED_SENTENCES = 10
TIMED_EVENTS = 200_000


def read_sentence_videos(videos: Path, name: str) -> Iterator[tuple[str, NDArray]]:
    frames = read_frames(videos / f"{name}.mp4")
    with (videos / f"{name}.csv").open(newline="") as table:
        for row in csv.DictReader(table):
            yield f"{row['sentence']}.npy", np.stack(list(islice(frames, SENTENCE_FRAMES)))


def simulate_zoomed_view(video: NDArray, mouth: complex, zoom: float, seed: int) -> tuple[Events, complex]:
    """Also return the mouth's position in the view. A zoom of 3 or more uses a 640 x 480 sensor."""
    rng, size = np.random.default_rng(seed), (346, 260) if zoom < 3 else (640, 480)
    target = complex(size[0] * rng.uniform(0.4, 0.6), size[1] * rng.uniform(0.5, 0.7))
    return simulate_camera(np.stack([warp_frame(frame, size, mouth, target, zoom) for frame in video]), rng), target


def main(faces: Path, videos: Path) -> None:
    centres = {file: complex(*centre) for file, centre in read_mouth_centers(faces).items()}
    others = {file: detect_mouth(load_sentence(file)) for file in centres if file.parent.name == "others"}
    print("| Other speaker | Found | Error, px | Width, px |\n|---|---|--:|--:|")
    for file, mouth in others.items():
        error = abs(complex(mouth.x, mouth.y) - centres[file])
        print(f"| {file.stem} | {'yes' if mouth.is_detected else 'no'} | {error:.1f} | {mouth.width:.0f} |")

    # A true width is known for speaker 1. Each other speaker's is taken to be the one detected without zoom.
    test_files = {word.file for word in list_spoken_words(faces, "test")}
    first = (
        (faces / name, video) for name, video in read_sentence_videos(videos, "faces") if faces / name in test_files
    )
    cases = [(file, video, REGION_PX / REGION_WIDTHS) for file, video in islice(first, ZOOMED_SENTENCES)]
    for name, video in read_sentence_videos(videos, "others"):
        file = faces / "others" / name
        cases.append((file, video, others[file].width))
    print("\n| Zoom | Size within 20% | Median size error | Worst | Median position error, unzoomed px |")
    print("|--:" * 5 + "|")
    for zoom in ZOOMS:
        size_errors, position_errors = [], []
        for seed, (file, video, width) in enumerate(cases):
            events, target = simulate_zoomed_view(video, centres[file], zoom, seed)
            mouth = detect_mouth(events)
            size_errors.append(abs(mouth.width / (zoom * width) - 1) if mouth.is_detected else math.inf)
            position_errors.append(abs(complex(mouth.x, mouth.y) - target) / zoom)
        within = f"{sum(error <= 0.2 for error in size_errors)} of {len(cases)}"
        sizes = f"{statistics.median(size_errors):.0%} | {max(size_errors):.0%}"
        print(f"| {zoom} | {within} | {sizes} | {statistics.median(position_errors):.1f} |", flush=True)

    utterance = events[np.sort(np.random.default_rng(0).integers(0, len(events), TIMED_EVENTS))]
    config, mouth = PRESETS["small"].voxels, detect_mouth(utterance)
    jobs = {
        "with no region": lambda: localize_word(utterance, config),
        "within a given region": lambda: localize_word(utterance, config, mouth.region),
    }
    for name, ms in time_interleaved(jobs, rounds=30).items():
        print(f"\nFinding the mouth and the word {name}, in 3 s and {TIMED_EVENTS:,} events: {ms:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", type=Path)
    parser.add_argument("videos", type=Path)
    main(**vars(parser.parse_args()))
