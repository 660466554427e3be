"""The bytes that a `paper` word's recurrences load from global memory on an Orin Nano, as counted by the emulator.

    python -m benchmarks.recurrence_loads

These are counts, not times. They need g++ and no GPU. An address counts once when several lanes of a warp load it, or
when a block polls it. The baseline is calculated: every weight loaded at every step, as without on-chip storage.
"""

from importlib import import_module

import numpy as np

from edge.gpu.cuda import ORIN_NANO, ORIN_NANO_LOW_POWER, Limits, MirroredArray, Stream, get_gpu
from edge.gpu.recurrence import CudaRecurrence
from edge.gpu.signatures import get_recurrence_inputs
from tvta.config import PRESETS

emulator = import_module("tests.gpu.emulator")  # the tests have no annotations for mypy

PRECISIONS = {"FP16": 16, "INT8": 8, "INT4": 4}


def count_layer_bytes(steps: int, hidden: int, gates: int, bits: int, limits: Limits) -> int:
    inputs, y = allocate_layer(steps, hidden, gates, bits)
    stream = Stream()
    with emulator.limit_device(limits), emulator.count_loads() as pop_count:
        kernel = CudaRecurrence(steps, hidden, gates, True, bits, limits)
        kernel.launch(stream.handle, {name: x.address for name, x in inputs.items()}, y.address)
        stream.synchronize()
        return int(pop_count())


def allocate_layer(steps: int, hidden: int, gates: int, bits: int) -> tuple[dict[str, MirroredArray], MirroredArray]:
    """Uninitialized inputs and output of a recurrence. The kernel's loads do not depend on their values."""
    columns = 2 * gates * hidden
    sizes_bytes = {
        "gates": 2 * steps * columns,
        "weights": columns * hidden * bits // 8,
        "bias": 4 * columns,
        "scales": 4 * columns,
        "state_scale": 4,
    }
    inputs = {name: MirroredArray([sizes_bytes[name]], np.uint8) for name in get_recurrence_inputs(bits)}
    return inputs, MirroredArray([steps, 2 * hidden], np.float16)


def main() -> None:
    model, frames = PRESETS["paper"].model, PRESETS["paper"].voxels.frames
    # The count of layers with each (steps, hidden, gates): the GRU's, and VGA's LSTM.
    layers = {(frames, model.gru_hidden, 3): model.gru_layers}
    layers[frames // model.segment_frames, model.segment_hidden, 4] = 1
    weight_reads = sum(count * steps * 2 * gates * hidden**2 for (steps, hidden, gates), count in layers.items())
    print("| Weights | Every weight at every step | 8 multiprocessors | 4 multiprocessors |\n|---|--:|--:|--:|")
    for name, bits in PRECISIONS.items():
        totals = [weight_reads * bits // 8]
        for limits in (ORIN_NANO, ORIN_NANO_LOW_POWER):
            totals.append(sum(count * count_layer_bytes(*shape, bits, limits) for shape, count in layers.items()))
        print(f"| {name} | {' | '.join(f'{total / 1e6:,.0f}' for total in totals)} |", flush=True)


if __name__ == "__main__":
    with emulator.use_emulator(), get_gpu():
        main()
