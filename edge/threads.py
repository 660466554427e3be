"""A parallel map over clips, with one clip per core."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from tvta.util.interrupts import defer_interrupts

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKER_NAME = "tvta-worker"
BATCH_ITEMS_PER_WORKER = 4


def count_usable_cores() -> int:
    return len(_list_allowed_cores()) or os.cpu_count() or 1


def map_in_parallel(function: Callable[[Item], Result], items: Iterable[Item], threads: int | None) -> list[Result]:
    """Return `function` of each of `items`, in order, computed on `threads` workers (default: one per core).

    The caller's thread reads `items`, at most two batches ahead. After an error or an interrupt, each worker finishes
    only its current item. `concurrent.futures` is unsuitable: an interrupt can leave one of its locks held, which
    deadlocks the workers, whereas each operation of a `SimpleQueue` is atomic.
    """
    worker_count = threads or count_usable_cores()
    if worker_count == 1 or is_worker():
        return list(map(function, items))
    batch_size, cores = BATCH_ITEMS_PER_WORKER * worker_count, _list_allowed_cores()
    tasks: SimpleQueue[tuple[int, Item] | None] = SimpleQueue()
    started_batches: SimpleQueue[None] = SimpleQueue()  # wakes the caller once per batch, not once per item
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}  # by item index; an error cancels all later items
    workers: list[threading.Thread] = []

    def run_worker(worker_index: int) -> None:
        # Under a hypervisor, Linux schedules threads that alternate on the GIL onto one core, unless they are pinned.
        if len(cores) == worker_count:
            with suppress(OSError):
                os.sched_setaffinity(0, {cores[worker_index]})
        for index, item in iter(tasks.get, None):
            if index % batch_size == 0:
                started_batches.put(None)
            try:
                if index < min(errors.copy(), default=index + 1):
                    results[index] = function(item)
            except BaseException as error:
                errors[index] = error
        tasks.put(None)  # forwards the sentinel to the next worker

    def join_workers() -> None:
        tasks.put(None)
        for worker in workers:
            worker.join()

    try:
        with defer_interrupts(), suppress(RuntimeError):  # no thread can start during interpreter shutdown
            for worker_index in range(worker_count):
                worker = threading.Thread(target=run_worker, name=WORKER_NAME, args=[worker_index], daemon=True)
                worker.start()
                workers.append(worker)
        if not workers:
            return list(map(function, items))
        for index, item in enumerate(items):
            tasks.put((index, item))
            if index and index % batch_size == 0:
                started_batches.get()
            if errors:
                break
        join_workers()
    except BaseException as error:
        errors[-1] = error
        join_workers()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(results))]


def is_worker() -> bool:
    """Whether this thread is a worker of `map_in_parallel`, and must therefore use only one core."""
    return threading.current_thread().name == WORKER_NAME


def _list_allowed_cores() -> list[int]:
    """Empty on a system without CPU affinity."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
