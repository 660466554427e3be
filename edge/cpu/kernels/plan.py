"""An execution plan: the kernel launches of a graph, recorded once and replayed as one call, like a CUDA graph."""

import math
import mmap
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edge.cpu.kernels.targets import Target
from edge.cpu.kernels.thread_pool import MAX_THREADS, Step, StepExecutor, get_function_address
from tvta.jit.compiler import Kernel, Scratch, compile_kernel, get_signature, pack_arguments

CACHE_LINE = 64


def allocate_aligned(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray:
    """`np.zeros`, aligned to a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def _allocate_pages(size: int) -> NDArray[np.uint8]:
    """Map anonymous memory, so that only the pages that are written become resident."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)


class Arena:
    """Memory shared by plans that never run concurrently."""

    def __init__(self) -> None:
        self.blocks: list[NDArray[np.uint8]] = []  # power-of-two sizes, so that other plans can reuse them
        self.scratch = allocate_aligned((MAX_THREADS, 0), np.uint8)  # a row for each thread

    def reserve_scratch(self, size: int) -> None:
        if size > self.scratch.shape[1]:
            self.scratch = _allocate_pages(MAX_THREADS * size).reshape(MAX_THREADS, size)


class Plan:
    def __init__(self, target: Target, arena: Arena, threads: int) -> None:
        self.target, self.arena, self.threads = target, arena, min(threads, MAX_THREADS)
        self._free_blocks = list(arena.blocks)
        self._steps: list[Step | Callable[[], None]] = []
        self._references: list[object] = []
        self._scratch_bytes = 0  # allocated so far for the next `launch`

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        candidates = [index for index, block in enumerate(self._free_blocks) if len(block) >= size]
        if candidates:
            block = self._free_blocks.pop(min(candidates, key=lambda index: len(self._free_blocks[index])))
        else:
            block = _allocate_pages(1 << max(size - 1, CACHE_LINE).bit_length())
            self.arena.blocks.append(block)
        return block[:size].view(dtype).reshape(shape)

    def free_all_except(self, arrays: Iterable[NDArray]) -> None:
        """Make every block available to `allocate_array` again, except those that contain `arrays`."""
        owners = {id(array.base) for array in arrays}
        self._free_blocks = [block for block in self.arena.blocks if id(block) not in owners]

    def retain_references(self, *arrays: object) -> None:
        """Keep alive `arrays` that the steps reference only by address."""
        self._references += arrays

    def allocate_scratch(self, size: int, dtype: DTypeLike) -> Scratch:
        """Allocate a thread-local array of `size` elements for the next `launch`."""
        array = Scratch(np.dtype(dtype), self._scratch_bytes)
        self._scratch_bytes += math.ceil(size * array.dtype.itemsize / CACHE_LINE) * CACHE_LINE
        self.arena.reserve_scratch(self._scratch_bytes)
        return array

    def launch(self, kernel: Kernel, /, *constants: Hashable, task_count: int, **arguments: Any) -> None:
        """Add a step that calls `kernel(a, target, *constants)` for each `a.task_index` in `range(task_count)`."""
        function = compile_kernel(kernel, (self.target, *constants), get_signature(arguments))
        packed = np.frombuffer(pack_arguments(arguments), np.int64).copy()
        self.retain_references(arguments, packed)
        self._steps.append(Step(get_function_address(function), packed.ctypes.data, task_count, self.threads))
        self._scratch_bytes = 0

    def add_callback(self, function: Callable[[], None]) -> None:
        """Add a step that calls the Python `function`."""
        self._steps.append(function)

    def extend(self, other: "Plan") -> None:
        """Add all the steps of `other`."""
        self._steps += other._steps
        self.retain_references(other)
        self.arena.reserve_scratch(other.arena.scratch.shape[1])

    def replay(self) -> None:
        """Run the steps. Steps added after the first replay are ignored."""
        for segment in self._segments:
            segment()

    @cached_property
    def _segments(self) -> list[Callable[[], None]]:
        """One native call for each sequence of consecutive kernels that have the same thread count."""
        segments: list[Any] = []
        for threads, group in groupby(self._steps, lambda step: step.threads if isinstance(step, Step) else 0):
            steps: list[Any] = list(group)
            segments += [StepExecutor(steps, self.arena.scratch, threads)] if threads else steps
        return segments
