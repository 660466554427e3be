"""The agreement of the ONNX file from events with `tvta run`, on a data set's clips or on GRID-faces' whole faces.

python -m benchmarks.onnx_file BUNDLE GRID-events [--split val] [--clips N]
python -m benchmarks.onnx_file BUNDLE GRID-faces --faces
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from benchmarks.faces import list_spoken_words
from edge import Recognizer
from edge.onnx_runtime import open_session
from export.frontend.reasons import REASONS
from export.portable import write_onnx
from tvta.data.dataset import Split, list_clips
from tvta.voxels import voxelize_word


def main(bundle: Path, data: Path, split: Split, faces: bool, clip_count: int | None) -> None:
    recognizer = Recognizer(bundle, "cpu", threads=1)
    manifest = recognizer.backend.manifest
    with tempfile.TemporaryDirectory() as directory:
        end_to_end = open_session(onnx.load(write_onnx(bundle, Path(directory, "whole.onnx"), "events")), threads=1)
        front_end = open_session(
            onnx.load(write_onnx(bundle, Path(directory, "front.onnx"), "events", "voxels")), threads=1
        )
    available = list_spoken_words(data, split) if faces else list_clips(data, split)
    # A random sample: a fixed stride would select the same word positions in every sentence.
    clips = [available[index] for index in sorted(np.random.default_rng(0).permutation(len(available))[:clip_count])]
    counts: Counter[str] = Counter()
    errors, seconds = [], []
    for clip in clips:
        events = clip.read_events()
        feed = {"events": np.stack([events.t_us, events.x, events.y, events.on], 1), "roi": np.zeros(4, np.int64)}
        started = time.process_time()
        expected = recognizer.predict(events)
        after_run = time.process_time()
        index, reason, probabilities = end_to_end.run(["word", "reason", "probabilities"], feed)
        after_file = time.process_time()
        (voxels,) = front_end.run(["voxels"], feed)
        seconds.append(np.diff([started, after_run, after_file, time.process_time()]))

        word = recognizer.words[index] if index >= 0 else None
        counts["The same voxels"] += np.array_equal(voxels, voxelize_word(events, manifest.voxels))
        counts["The same word, or none"] += word == expected.word
        counts["The same reason, or none"] += REASONS[reason] == (expected.reason or "")
        counts["Rejected by `run`"] += expected.word is None
        counts["Correct by `run`"] += expected.word == clip.word
        counts["Correct by the file"] += word == clip.word
        errors.append(np.abs(probabilities - manifest.confidence.compute_probabilities(expected.logits)).max())

    print(f"{len(clips)} clips, {manifest.precision}")
    for name, count in counts.items():
        print(f"{name}: {count}")
    print(f"Difference of a probability: median {np.median(errors):.1e}, largest {max(errors):.1e}")
    run_ms, file_ms, front_ms = 1000 * np.median(seconds, axis=0)
    print(f"Median CPU time: `run` {run_ms:.1f} ms, the file {file_ms:.1f} ms, its front end alone {front_ms:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--faces", action="store_true", help="DATA is GRID-faces")
    parser.add_argument("--clips", dest="clip_count", type=int, help="use a random sample of this size")
    main(**vars(parser.parse_args()))
