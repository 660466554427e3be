"""The speed of the event simulator, as a multiple of real time on one core.

python -m benchmarks.simulator VIDEO...
"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

from tvta.io.dvs import DvsConfig, simulate_frames
from tvta.io.frames import read_frames


def main(videos: list[Path]) -> None:
    speeds = defaultdict(list)
    for video in videos:
        start_s = time.process_time()  # CPU time, summed over any threads of the decoder
        frames = list(read_frames(video))
        decoded_s = time.process_time()
        list(simulate_frames(frames, DvsConfig()))
        end_s = time.process_time()
        duration_s = frames[-1].time_us / 1e6
        speeds["Decoding"].append(duration_s / (decoded_s - start_s))
        speeds["Simulation"].append(duration_s / (end_s - decoded_s))
        speeds["Both"].append(duration_s / (end_s - start_s))
    print("| Stage | Median multiple of real time |\n|---|--:|")
    for stage, values in speeds.items():
        print(f"| {stage} | {statistics.median(values):.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    main(**vars(parser.parse_args()))
