"""Runs a sequence of kernels on several cores, with helper threads that the whole process shares.

Each step is a kernel and a task count. Every thread visits the steps in order, claims tasks until none is left, and
waits until all claimed tasks have finished. The caller therefore never waits for a helper to wake: it steals that
helper's tasks. Helpers, and the lock that reserves them, live in native code, beyond the GIL and Python's interrupts.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.threads import is_worker
from tvta.jit.compiler import compile_kernel, get_signature, pack_arguments
from tvta.jit.language import (
    BOOL,
    INDEX,
    INT32,
    UINT8,
    Arguments,
    Pointer,
    Value,
    Variable,
    call_intrinsic,
    constant,
    emit,
    loop,
    when,
    while_loop,
    write_instruction,
)
from tvta.util.interrupts import defer_interrupts

MAX_THREADS = 8  # a layer takes only milliseconds
PITCH = 16  # int64 elements between two counters or mailboxes, which prevents false sharing
SPINS_PER_YIELD = 1 << 14
SPINS_BEFORE_SLEEP = 1 << 21  # about 1 ms

# The fields of a helper's mailbox. A byte written to its pipe wakes the helper.
# Thread 0 is the caller, so the STATE of mailbox 0 is free to serve as the lock on all helpers.
STATE, KERNEL, ARGUMENTS, IS_ASLEEP, PIPE, READ_BUFFER = range(6)
IDLE, POSTED, BUSY = range(3)


def get_function_address(function: Any) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0


class Step(NamedTuple):
    kernel_address: int
    arguments_address: int
    task_count: int
    threads: int


class StepExecutor:
    """Runs `steps` as one native call. `scratch` has one row per thread."""

    def __init__(self, steps: list[Step], scratch: NDArray[np.uint8], threads: int) -> None:
        self._threads = threads
        counters = np.empty(len(steps) * (threads + 1) * PITCH, np.int64)
        self._arguments: dict[str, Any] = {
            "steps": np.array(steps, np.int64),
            "count": len(steps),
            "counters": counters,
        }
        self._arguments |= {"scratch_rows": scratch, "scratch_pitch": scratch.shape[1], "mailboxes": _MAILBOXES}
        self._kernel = compile_kernel(_run_steps, (), get_signature(self._arguments | {"threads": threads}))
        self._packed = {count: pack_arguments(self._arguments | {"threads": count}) for count in (1, threads)}

    def __call__(self) -> None:
        threads = 1 if is_worker() else self._threads
        if len(_helpers.pipes) < threads - 1:
            _helpers.start_threads(threads - 1, self._kernel)
        self._kernel(self._packed[threads], 0, None)


class _HelperThreads:
    def __init__(self) -> None:
        self.pipes: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def start_threads(self, helper_count: int, run_steps: Any) -> None:
        with defer_interrupts(), self._lock:
            while (thread := len(self.pipes) + 1) <= helper_count:
                read_end, write_end = os.pipe()
                self.pipes.append((read_end, write_end))
                mailbox = _MAILBOXES[thread]
                mailbox[KERNEL], mailbox[PIPE] = get_function_address(run_steps), write_end
                arguments = {"mailbox": mailbox, "pipe": read_end, "thread": thread}
                # Compiled on the caller's thread, because the process may exit while a helper is still starting.
                serve = compile_kernel(_serve_mailbox, (), get_signature(arguments))
                helper = threading.Thread(None, serve, "tvta-helper", (pack_arguments(arguments), 0, None), daemon=True)
                with suppress(RuntimeError):  # no thread can start during interpreter shutdown
                    helper.start()

    def reset_after_fork(self) -> None:
        """A forked child inherits no helper thread."""
        for descriptor in (descriptor for pipe in self.pipes for descriptor in pipe):
            os.close(descriptor)
        _MAILBOXES[:] = 0
        self.pipes, self._lock = [], threading.Lock()


_MAILBOXES = np.zeros((MAX_THREADS, PITCH), np.int64)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_MAILBOXES))  # helpers read it after the interpreter has shut down
_helpers = _HelperThreads()
os.register_at_fork(after_in_child=_helpers.reset_after_fork)


def _serve_mailbox(a: Arguments) -> None:
    spins, state = Variable(constant(0, INDEX)), a.mailbox + STATE
    with while_loop(lambda: constant(1, BOOL)):
        _spin_once(spins)
        with when(state.atomic_load() == POSTED), when(_compare_and_swap(state, POSTED, BUSY)):
            run_steps, arguments = (a.mailbox.load_pointer(field, UINT8) for field in (KERNEL, ARGUMENTS))
            _call_kernel(run_steps, arguments, a.thread, a.scratch)
            _compare_and_swap(state, BUSY, IDLE)
            spins.value = constant(0, INDEX)
        with when(spins.value > SPINS_BEFORE_SLEEP):
            _compare_and_swap(a.mailbox + IS_ASLEEP, 0, 1)
            with when(state.atomic_load() != POSTED):
                _transfer_byte("read", a.pipe, a.mailbox + READ_BUFFER)
            _compare_and_swap(a.mailbox + IS_ASLEEP, 1, 0)
            spins.value = constant(0, INDEX)


def _run_steps(a: Arguments) -> None:
    """The caller posts its own arguments to the helpers, and returns only when no helper uses them.

    If another caller has reserved the helpers, this one runs all tasks itself.
    """
    thread, lock, has_lock = a.task_index, a.mailboxes + STATE, Variable(constant(0, BOOL))
    with when(thread == 0):
        for index in loop(0, a.count * (a.threads + 1) * PITCH, PITCH):
            a.counters.store(index, constant(0, INDEX))
        with when(a.threads > 1):
            has_lock.value = _compare_and_swap(lock, IDLE, BUSY)
    with when(has_lock.value):
        for helper in loop(1, a.threads):
            mailbox = a.mailboxes + helper * PITCH
            mailbox.store(ARGUMENTS, _get_address(a.packed))
            _compare_and_swap(mailbox + STATE, IDLE, POSTED)
            with when(_compare_and_swap(mailbox + IS_ASLEEP, 1, 0)):
                _transfer_byte("write", mailbox.load(PIPE), mailbox + PIPE)
    for step in loop(0, a.count):
        _run_tasks(a, thread, step)
    with when(has_lock.value):
        for helper in loop(1, a.threads):
            state = a.mailboxes + helper * PITCH + STATE
            _compare_and_swap(state, POSTED, IDLE)
            _wait_until(lambda: state.atomic_load() == IDLE)  # noqa: B023
        _compare_and_swap(lock, BUSY, IDLE)


def _run_tasks(a: Arguments, thread: Value, step: Value) -> None:
    """Each thread starts with its own range of the tasks, which keeps the same data in its cache between steps."""
    fields = a.steps + len(Step._fields) * step
    kernel, arguments = (fields.load_pointer(column, UINT8) for column in (0, 1))
    task_count, scratch = fields.load(2), a.scratch_rows + thread * a.scratch_pitch
    counters, own_count = a.counters + step * (a.threads + 1) * PITCH, Variable(constant(0, INDEX))
    for offset in loop(0, a.threads):
        owner = (thread + offset) % a.threads
        first, stop = ((task_count * (owner + end) + a.threads - 1) // a.threads for end in (0, 1))
        claimed_count = counters + owner * PITCH
        task_index = Variable(first + claimed_count.atomic_add(1))
        with while_loop(lambda: task_index.value < stop):  # noqa: B023
            _call_kernel(kernel, arguments, task_index.value, scratch)
            own_count.value += 1
            task_index.value = first + claimed_count.atomic_add(1)
    finished_count = counters + a.threads * PITCH
    finished_count.atomic_add(own_count.value)
    _wait_until(lambda: finished_count.atomic_load() >= task_count)


def _wait_until(is_ready: Callable[[], Value]) -> None:
    spins = Variable(constant(0, INDEX))
    with while_loop(lambda: is_ready() == 0):
        _spin_once(spins)


def _spin_once(spins: Variable) -> None:
    spins.value += 1
    with when(spins.value % SPINS_PER_YIELD == 0):
        call_intrinsic("sched_yield", INT32, 1)


def _call_kernel(kernel: Pointer, arguments: Pointer, task_index: Value, scratch: Pointer) -> None:
    write_instruction(f"call void {kernel.name}({arguments}, {task_index}, {scratch})")


def _transfer_byte(system_call: str, descriptor: Value, buffer: Pointer) -> None:
    call_intrinsic(system_call, INDEX, 1, descriptor.to(INT32), _get_address(buffer), constant(1, INDEX))


def _compare_and_swap(pointer: Pointer, expected: int, new: int) -> Value:
    """Return whether `pointer` contained `expected`."""
    pair = emit(INDEX, 1, f"cmpxchg {pointer}, i64 {expected}, i64 {new} seq_cst seq_cst")
    return emit(BOOL, 1, f"extractvalue {{ i64, i1 }} {pair.name}, 1")


def _get_address(pointer: Pointer) -> Value:
    return emit(INDEX, 1, f"ptrtoint {pointer} to i64")
