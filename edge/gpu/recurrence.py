"""The recurrence kernel's launch configuration, weight layout and tiling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.gpu.cuda import Kernel, Limits, fill_memory, get_gpu
from edge.gpu.signatures import get_recurrence_inputs

CHUNK_BYTES = 16  # the widest load of a thread
WARP = 32
MIN_THREADS = 256  # a thread has at most 255 registers, so fewer could not use them all
MAX_THREADS = 512
MAX_LANES = 16  # with more, a warp would read only half of each 32-byte sector
SCHEDULERS, SCHEDULER_REGISTERS = 4, 1 << 14  # per multiprocessor; a warp's registers come from one scheduler
WORKING_REGISTERS = 64  # per thread, excluding weights


@dataclass(frozen=True)
class RecurrenceTiling:
    """The distribution of a layer's weights over registers and shared memory. recurrence.cu defines the fields."""

    concurrent_directions: int
    units: int
    threads: int
    lanes: int
    chunks: int
    depth: int
    register_depth: int
    shared_depth: int
    shared_bytes: int

    @classmethod
    def select(cls, hidden: int, gates: int, bits: int, limits: Limits) -> "RecurrenceTiling":
        """Run both directions concurrently if all their weights then fit on chip, and otherwise sequentially."""
        if limits.multiprocessors > 1:
            concurrent = cls._create_tiling(hidden, gates, bits, limits, concurrent_directions=2)
            if concurrent.fits_on_chip:
                return concurrent
        return cls._create_tiling(hidden, gates, bits, limits, concurrent_directions=1)

    @property
    def fits_on_chip(self) -> bool:
        return self.register_depth + self.shared_depth == self.depth and self.units * self.lanes <= self.threads

    @classmethod
    def _create_tiling(
        cls, hidden: int, gates: int, bits: int, limits: Limits, concurrent_directions: int
    ) -> "RecurrenceTiling":
        """One block per multiprocessor, which uses all of its registers and shared memory."""
        blocks = limits.multiprocessors // concurrent_directions
        units = max(math.ceil(hidden / blocks), MIN_THREADS // MAX_LANES)
        lanes = next(count for count in (1, 2, 4, 8, MAX_LANES) if units * count >= MIN_THREADS)
        warps = math.ceil(min(units * lanes, MAX_THREADS) / WARP)
        threads = warps * WARP

        weights_per_chunk = 8 * CHUNK_BYTES // bits
        chunks = math.ceil(hidden / weights_per_chunk)
        depth = math.ceil(chunks / lanes)

        # Registers are allocated in multiples of 8. A thread that processes several units has none for weights.
        registers = SCHEDULER_REGISTERS // (math.ceil(warps / SCHEDULERS) * WARP) // 8 * 8
        weight_registers = registers - WORKING_REGISTERS if units * lanes <= threads else 0
        register_depth = min(depth, 4 * weight_registers // (gates * CHUNK_BYTES))

        state_bytes = depth * lanes * weights_per_chunk * (1 if bits <= 8 else 4)
        header_bytes = state_bytes + CHUNK_BYTES  # the kernel's `Shared`
        bytes_per_depth = threads * gates * CHUNK_BYTES
        shared_depth = min(depth - register_depth, (limits.shared_bytes - header_bytes) // bytes_per_depth)
        shared_bytes = header_bytes + shared_depth * bytes_per_depth
        return cls(
            concurrent_directions, units, threads, lanes, chunks, depth, register_depth, shared_depth, shared_bytes
        )


class CudaRecurrence:
    def __init__(
        self, steps: int, hidden: int, gates: int, half: bool, bits: int, limits: Limits | None = None
    ) -> None:
        """Compile the kernel for a layer with 3 `gates` (GRU) or 4 (LSTM). Raises `TvtaError` if that fails.

        `half` selects FP16 input and output. Weights of 4 or 8 `bits` are integers, and of 16 or 32, floats.
        `limits` overrides the GPU's multiprocessor count and shared memory size.
        """
        self.tiling = tiling = RecurrenceTiling.select(hidden, gates, bits, limits or get_gpu().limits)
        defines = {"STEPS": steps, "HIDDEN": hidden, "GATES": gates, "HALF": int(half), "BITS": bits}
        for name in ("units", "threads", "lanes", "chunks", "depth", "register_depth", "shared_depth"):
            defines[name.upper()] = getattr(tiling, name)
        function = get_gpu().load_function("recurrence", "recurrence", defines)
        grid = (math.ceil(hidden / tiling.units), tiling.concurrent_directions)
        self._kernel = Kernel(function, grid, tiling.threads, tiling.shared_bytes)
        self._input_names = get_recurrence_inputs(bits)
        self._y_bytes = steps * 2 * hidden * (2 if half else 4)

    def launch(self, stream: int, inputs: Mapping[str, int], y: int) -> None:
        """`inputs` contains the device address for each name in `get_recurrence_inputs`."""
        fill_memory(stream, y, 0xFF, self._y_bytes)
        self._kernel.launch(stream, [y, *(inputs[name] for name in self._input_names)], cooperative=True)


def pack_weights(forwards: NDArray, backwards: NDArray, bits: int) -> NDArray[np.int32]:
    """Two [hidden, gates * hidden] matrices to [2, chunks, gates, hidden, 4], independently of the tiling.

    INT4 values are passed as int8. The result is always int32, since TensorRT accepts an int8 constant only as the
    input of a DequantizeLinear.
    """
    hidden = len(forwards)
    weights_per_chunk = 8 * CHUNK_BYTES // bits
    padded = np.pad(np.stack([forwards, backwards]), ((0, 0), (0, -hidden % weights_per_chunk), (0, 0)))
    chunks = padded.reshape(2, -1, weights_per_chunk, padded.shape[2] // hidden, hidden)
    chunks = np.moveaxis(chunks, 2, -1)  # [2, chunks, gates, hidden, weights_per_chunk]
    if bits == 4:
        low, high = np.split(chunks.view(np.uint8), 2, axis=-1)
        chunks = (low & 0x0F) | (high << 4)
    return np.ascontiguousarray(chunks).view(np.int32)
