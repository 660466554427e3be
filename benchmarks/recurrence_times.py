"""The time of a `paper` GRU layer's recurrence, on the whole GPU and under an Orin Nano's limits.

    python -m benchmarks.recurrence_times [--rehearse]

A larger GPU keeps its own clocks and its larger L2, so this shows the cost of the arithmetic and of the waits between
blocks, and is not an Orin's time. `--rehearse` runs a small layer on the emulator, whose times mean nothing.
"""

import argparse
from contextlib import nullcontext

from benchmarks.recurrence_loads import PRECISIONS, allocate_layer, emulator
from benchmarks.timing import time_interleaved
from edge.gpu.cuda import ORIN_NANO, ORIN_NANO_LOW_POWER, CudaGraph, Limits, Stream, fill_memory, get_gpu
from edge.gpu.recurrence import CudaRecurrence
from tvta.config import PRESETS

GATES = 3


def time_layer(steps: int, hidden: int, bits: int, limits: Limits, rounds: int) -> float:
    """Milliseconds for one replay of a CUDA graph, including the synchronization."""
    stream, kernel = Stream(), CudaRecurrence(steps, hidden, GATES, True, bits, limits)
    inputs, y = allocate_layer(steps, hidden, GATES, bits)
    for x in inputs.values():  # as a float of either size, these bytes are a normal number, which avoids slow division
        fill_memory(stream.handle, x.address, 0x30, x.host.nbytes)
    addresses = {name: x.address for name, x in inputs.items()}
    graph = CudaGraph(stream, lambda: kernel.launch(stream.handle, addresses, y.address))

    def replay_graph() -> None:
        graph.launch()
        stream.synchronize()

    return time_interleaved({"layer": replay_graph}, rounds)["layer"]


def main(preset: str, rounds: int) -> None:
    steps, hidden = PRESETS[preset].voxels.frames, PRESETS[preset].model.gru_hidden
    print(f"{get_gpu().name}: ms for {steps} steps of {hidden} units, both directions\n")
    print(f"| Multiprocessors | {' | '.join(PRECISIONS)} |\n|--:|{'--:|' * len(PRECISIONS)}")
    for limits in dict.fromkeys((get_gpu().limits, ORIN_NANO, ORIN_NANO_LOW_POWER)):
        if (
            limits.multiprocessors <= get_gpu().limits.multiprocessors
            and limits.shared_bytes <= get_gpu().limits.shared_bytes
        ):
            times = [f"{time_layer(steps, hidden, bits, limits, rounds):.3f}" for bits in PRECISIONS.values()]
            print(f"| {limits.multiprocessors} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    with emulator.use_emulator() if rehearse else nullcontext(), get_gpu():
        main("tiny" if rehearse else "paper", rounds=1 if rehearse else 200)
