"""Time and peak memory from a cold start to one prediction, at `paper` size. Linux only.

python -m benchmarks.footprint DIR        # the directory that `benchmarks.latency --keep` filled
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from edge.bench import TYPICAL_RATE_HZ, generate_random_clip
from tvta.events import as_events
from tvta.voxels import VoxelConfig, voxelize_word

STOCK_SCRIPT = """
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"voxels": numpy.load(sys.argv[2]).astype(numpy.float32)})
"""


def measure_time_and_memory(*command: Path | str) -> tuple[float, float]:
    report = subprocess.run(["time", "-f", "%e %M", *command], capture_output=True, text=True, check=True).stderr
    seconds, kilobytes = map(float, report.split()[-2:])
    return seconds, kilobytes * 1024 / 1e6


def main(directory: Path, clip: Path) -> None:
    directory, voxels = directory / "paper", clip.with_name("voxels.npy")
    np.save(clip, events := generate_random_clip(1.2, TYPICAL_RATE_HZ, VoxelConfig()))
    np.save(voxels, voxelize_word(as_events(events), VoxelConfig()))  # the peer runs no front end
    run: list[Path | str] = ["-m", "tvta_cli", "run", directory / "int8", clip, "--backend", "cpu"]
    commands: dict[str, list[Path | str]] = {
        "Stock export in ONNX Runtime": ["-c", STOCK_SCRIPT, directory / "stock.onnx", voxels],
        "`tvta run`, INT8, the first time on a machine": run,
        "`tvta run`, INT8": run,
        "`tvta --help`": ["-m", "tvta_cli", "--help"],
    }
    rounds = []
    for round_index in range(5):
        os.environ["XDG_CACHE_HOME"] = str(clip.parent / f"cache{round_index}")
        rounds.append([measure_time_and_memory(sys.executable, *command) for command in commands.values()])
    print("| | Seconds | Peak memory, MB |\n|---|--:|--:|")
    for name, results in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = map(statistics.median, zip(*results, strict=True))
        print(f"| {name} | {seconds:.2f} | {megabytes:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().directory, Path(scratch) / "clip.npy")
