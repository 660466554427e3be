"""The throughput and memory of `listen` over a long stream and in bursts. Linux only.

python -m benchmarks.stream_load BUNDLE [--minutes 60]
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from benchmarks.clips import generate_noise, merge_events, split_into_packets
from edge import Listener, Recognizer
from tvta.util.log import suppress_output

SENSORS = ((128, 128), (640, 480))
CYCLE_US, WORD_US, PACKET_US = 2_000_000, 1_000_000, 10_000
WORD_EVENTS_PER_PIXEL = 0.8  # as in DVS-Lip
BURST_HZ, BURST_US, BURST_LOOP_US = 10_000_000, 5_000_000, 100_000


def get_resident_mb() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def generate_lips(span_us: int, count: float, size: tuple[int, int], rng: Generator) -> NDArray:
    """A horizontal bar of events at the center of the sensor, half as wide as the sensor is high."""
    width, height = size[1] // 2, size[1] // 7
    events = generate_noise(0, span_us, count / (width * height * span_us / 1e6), rng, (width, height))
    events["x"] += (size[0] - width) // 2
    events["y"] += (size[1] - height) // 2
    return events


def measure_sensor(recognizer: Recognizer, size: tuple[int, int], minutes: int) -> None:
    listener, rng, now_us = Listener(recognizer), np.random.default_rng(0), 0
    pixel_count = size[0] * size[1]
    speech = merge_events(
        generate_lips(WORD_US, WORD_EVENTS_PER_PIXEL * pixel_count, size, rng),
        generate_noise(0, CYCLE_US, 0.05, rng, size),
    )
    burst = generate_noise(0, BURST_LOOP_US, BURST_HZ / pixel_count, rng, size)
    on_mouth = generate_lips(BURST_LOOP_US, BURST_HZ * BURST_LOOP_US / 1e6, size, rng)

    def measure_phase(name: str, loop: NDArray, loop_us: int, span_us: int) -> None:
        nonlocal now_us
        word_count, busy_s, peak_mb, packets = 0, 0.0, 0.0, split_into_packets(loop, PACKET_US)
        for _ in range(span_us // loop_us):
            for index, packet in enumerate(packets):
                packet = packet.copy()
                packet["t"] += now_us
                start_s = time.perf_counter()
                word_count += len(listener.feed(packet))
                busy_s += time.perf_counter() - start_s
                peak_mb = max(peak_mb, get_resident_mb()) if index % 5 == 0 else peak_mb
            now_us += loop_us
        print(
            f"| {size[0]} x {size[1]} | {name} | {word_count} | {span_us / 1e6 / busy_s:.1f}x | {peak_mb:.0f} |",
            flush=True,
        )

    measure_phase("First minute", speech, CYCLE_US, 60_000_000)
    if minutes > 1:
        measure_phase(f"Up to minute {minutes}", speech, CYCLE_US, (minutes - 1) * 60_000_000)
    measure_phase("5 s at 10 million events a second, everywhere", burst, BURST_LOOP_US, BURST_US)
    measure_phase("10 s of words", speech, CYCLE_US, 10_000_000)
    measure_phase("5 s at 10 million events a second, on the mouth", on_mouth, BURST_LOOP_US, BURST_US)
    measure_phase("One more minute", speech, CYCLE_US, 60_000_000)


def main(bundle: Path, minutes: int) -> None:
    recognizer = Recognizer(bundle, threshold=0)  # the bar is not a word, but must be accepted
    print("| Sensor | Stream | Words | Faster than real time | Peak memory, MB |\n|---|---|--:|--:|--:|")
    with suppress_output():
        for size in SENSORS:
            measure_sensor(recognizer, size, minutes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--minutes", type=int, default=60)
    main(**vars(parser.parse_args()))
