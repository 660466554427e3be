"""The helper threads of the kernel thread pool."""

import os
import threading
import time

import numpy as np
import pytest

from edge.cpu.kernels.plan import Arena, Plan
from tvta.jit.language import INDEX, INT32, Variable, call_intrinsic, constant, while_loop

MAX_SPINS = 20_000_000  # many seconds of a yielding loop


def wait_at_barrier(a, target):
    """Each task waits for all the others, so all pass before the timeout only if each has its own thread."""
    spins = Variable(constant(0, INDEX))
    a.arrived.atomic_add(1)
    with while_loop(lambda: (a.arrived.atomic_load() < a.party_count) & (spins.value < MAX_SPINS)):
        spins.value += 1
        call_intrinsic("sched_yield", INT32, 1)
    a.seen.store(a.task_index, a.arrived.atomic_load())


def add_neighbours(a, target):
    a.y.store(a.task_index, (a.x.load(a.task_index) + a.x.load((a.task_index + 1) % a.size)) % 1009)


def run_barrier(threads):
    plan, arrived, seen = Plan(None, Arena(), threads), np.zeros(1, np.int64), np.zeros(threads, np.int64)
    plan.launch(wait_at_barrier, task_count=threads, arrived=arrived, seen=seen, party_count=threads)
    plan.replay()
    return (seen == threads).all()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_helpers_run_tasks_after_sleep_and_after_fork():
    assert run_barrier(3)
    time.sleep(0.3)
    assert run_barrier(3)
    if not (child := os.fork()):
        os._exit(0 if run_barrier(3) else 1)
    assert os.waitpid(child, 0)[1] == 0 and run_barrier(2)


def test_steps_stay_ordered_with_concurrent_callers():
    def check_replays(results):
        plan, rows = Plan(None, Arena(), 4), np.zeros((41, 13), np.int64)
        for step in range(40):
            plan.launch(add_neighbours, task_count=13, x=rows[step], y=rows[step + 1], size=13)
        for seed in range(200):
            rows[0] = expected = np.random.default_rng(seed).integers(0, 1009, 13)
            plan.replay()
            for _ in range(40):
                expected = (expected + np.roll(expected, -1)) % 1009
            results.append((rows[-1] == expected).all())

    results = []
    callers = [threading.Thread(target=check_replays, args=[results]) for _ in range(2)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert sum(results) == 400
