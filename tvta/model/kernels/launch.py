"""Runs `tvta.jit` kernels on tensors, in PyTorch's intra-op thread pool.

A kernel is a function `kernel(a)` that runs once per thread. `a` has each tensor as an `Array`, and `thread_index` and
`thread_count`. Shapes are run-time values, so each kernel is compiled once. No index is bounds-checked.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tvta.jit.compiler import compile_kernel
from tvta.jit.language import FLOAT, INDEX, UINT8, Arguments, Operand, Pointer, Value, constant, emit, loop
from tvta.jit.loops import LANES

ELEMENT_TYPES = {torch.float32: FLOAT, torch.int64: INDEX, torch.uint8: UINT8}

Layout = tuple[str, str, int, bool]  # an argument's name, element type and rank, and whether it is `PerThread`


@dataclass(frozen=True)
class Array:
    """A tensor inside a kernel. Subscripts load and store `LANES` adjacent elements; omitted trailing indexes are 0."""

    pointer: Pointer
    shape: list[Value]
    strides: list[Operand]

    def get_pointer(self, *indexes: Operand) -> Pointer:
        return self.pointer + sum(index * stride for index, stride in zip(indexes, self.strides, strict=False))

    def select(self, *indexes: Operand) -> "Array":
        """The view at these leading `indexes`."""
        return Array(self.get_pointer(*indexes), self.shape[len(indexes) :], self.strides[len(indexes) :])

    def load_scalar(self, *indexes: Operand) -> Value:
        return self.get_pointer(*indexes).load()

    def __getitem__(self, indexes: tuple[Operand, ...]) -> Value:
        return self.get_pointer(*indexes).load(0, LANES)

    def __setitem__(self, indexes: tuple[Operand, ...], value: Value) -> None:
        self.get_pointer(*indexes).store(0, value)

    def fill_zeros(self) -> None:
        """The array must be contiguous, with at least two axes."""
        for offset in loop(0, self.shape[0] * self.strides[0], LANES):
            self.pointer.store(offset, constant(0, FLOAT, LANES))


class PerThread:
    """A zeroed FP32 buffer of `shape` for each thread. Separate accumulators keep gradients deterministic."""

    def __init__(self, *shape: int) -> None:
        self.tensor = torch.zeros(torch.get_num_threads(), *shape, dtype=torch.float32)

    def sum_threads(self) -> Tensor:
        return self.tensor.sum(0)


def iterate_thread_indexes(a: Arguments, stop: Value, step: int = 1) -> Iterator[Value]:
    """A run-time loop over this thread's part of `range(0, stop, step)`, assigned round-robin."""
    return loop(a.thread_index * step, stop, a.thread_count * step)


def launch_kernel(kernel: Callable[[Arguments], None], /, **arguments: Tensor | PerThread) -> None:
    """Run `kernel` on `torch.get_num_threads()` threads. The last axis of each tensor must have stride 1."""
    thread_count = torch.get_num_threads()
    descriptors, layouts = [thread_count], []
    for name, argument in arguments.items():
        tensor = argument.tensor if isinstance(argument, PerThread) else argument
        assert tensor.stride(-1) == 1 or tensor.shape[-1] == 1
        descriptors += [tensor.data_ptr(), *tensor.shape, *tensor.stride()[:-1]]
        layouts.append((name, ELEMENT_TYPES[tensor.dtype], tensor.ndim, isinstance(argument, PerThread)))
    callback = compile_kernel(_trace_callback, (kernel.__module__, kernel.__name__, tuple(layouts)), ())
    context = np.array(descriptors, np.int64)
    error_code = _load_parallel_for()(0, thread_count, 1, callback, context.ctypes.data)
    assert error_code == 0


def _trace_callback(entry: Arguments, module: str, kernel_name: str, layouts: tuple[Layout, ...]) -> None:
    """`torch_parallel_for` passes (begin, end, context) in the positions of a compiled kernel's three parameters."""
    begin, end, context = emit(INDEX, 1, f"ptrtoint {entry.packed} to i64"), entry.task_index, entry.scratch.view(INDEX)
    offsets = count()
    thread_count = context.load(next(offsets))
    for thread_index in loop(begin, end):
        arrays = {}
        for name, element_type, rank, is_per_thread in layouts:
            pointer = context.load_pointer(next(offsets), element_type)
            sizes = [context.load(next(offsets)) for _ in range(2 * rank - 1)]
            array = Array(pointer, shape=sizes[:rank], strides=[*sizes[rank:], 1])
            arrays[name] = array.select(thread_index) if is_per_thread else array
        kernel = getattr(sys.modules[module], kernel_name)
        kernel(SimpleNamespace(thread_index=thread_index, thread_count=thread_count, **arrays))


@cache
def _load_parallel_for() -> Any:
    """From PyTorch's stable C ABI. A pool of our own would compete for cores with PyTorch's spinning threads."""
    filename = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}.get(sys.platform, "libtorch_cpu.so")
    function = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / filename)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2  # begin, end, grain size, callback, context
    return function
