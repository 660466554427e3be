"""The front end's latency, from an array of raw events to voxels, on one thread.

python -m benchmarks.frontend GRID-events GRID-faces
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.faces import read_mouth_centers
from benchmarks.timing import time_interleaved
from tvta.config import PRESETS
from tvta.frontend.utterance import as_utterance
from tvta.voxels import VoxelConfig, Voxels, voxelize_word

RECORDING_COUNT = 40  # per category
SPEECH_US = (700_000, 1_900_000)  # of a sentence


def run_front_end(array: NDArray, config: VoxelConfig) -> Voxels:
    return voxelize_word(as_utterance(array).events, config)


def load_evenly_spaced(files: list[Path]) -> list[NDArray]:
    return [np.load(file) for file in files[:: max(1, len(files) // RECORDING_COUNT)][:RECORDING_COUNT]]


def main(grid: Path, faces: Path) -> None:
    sentences = load_evenly_spaced(sorted(grid.glob("sentences/*.npy")))
    categories = {
        "One word": load_evenly_spaced(sorted(grid.glob("train/*/*.npy"))),
        "1.2 s of speech": [array[slice(*array["t"].searchsorted(SPEECH_US))] for array in sentences],
        "A whole face for 3 s, with no region": load_evenly_spaced(sorted(read_mouth_centers(faces))),
    }
    print("| Recording | Events | `small`, ms | `paper`, ms |\n|---|--:|--:|--:|")
    for category, arrays in categories.items():
        times = [
            time_interleaved(
                {name: partial(run_front_end, array, PRESETS[name].voxels) for name in ("small", "paper")}, rounds=15
            )
            for array in arrays
        ]
        small_ms, paper_ms = (statistics.median(ms[name] for ms in times) for name in ("small", "paper"))
        print(f"| {category} | {statistics.median(map(len, arrays)):,.0f} | {small_ms:.2f} | {paper_ms:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grid", type=Path)
    parser.add_argument("faces", type=Path)
    main(**vars(parser.parse_args()))
