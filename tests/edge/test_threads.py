import os
import subprocess
import sys
import threading
from itertools import count, islice

import pytest

from edge.threads import is_worker, map_in_parallel


@pytest.mark.parametrize("threads", [1, 2, 5, None])
def test_results_are_ordered_and_caller_affinity_is_unchanged(threads):
    cores = os.sched_getaffinity(0)
    assert map_in_parallel(lambda n: n * n, range(100), threads) == [n * n for n in range(100)]
    assert os.sched_getaffinity(0) == cores and not is_worker()


def test_items_run_concurrently():
    barrier = threading.Barrier(2, timeout=60)
    assert sorted(map_in_parallel(lambda _: barrier.wait(), range(2), 2)) == [0, 1]


def test_error_stops_reading_generate_items():
    counter = count()
    with pytest.raises(ZeroDivisionError):
        map_in_parallel(lambda n: 1 / (n - 3), islice(counter, 10**6), 2)
    assert next(counter) < 50


def test_map_works_after_main_thread_exits():
    code = """
import threading
from edge.threads import map_in_parallel
def generate_items():
    yield from range(50)
    started.set()
    threading.main_thread().join()
    yield from range(50, 100)
def print_result():
    print(map_in_parallel(abs, generate_items(), 2) == map_in_parallel(abs, range(100), 2) == list(range(100)))
started = threading.Event()
threading.Thread(target=print_result).start()
started.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


def test_error_of_lowest_index_is_raised():
    second_failed = threading.Event()

    def raise_in_reverse_order(index):
        if index == 0:
            second_failed.wait(60)
        second_failed.set()
        raise ValueError(index)

    with pytest.raises(ValueError, match="0"):
        map_in_parallel(raise_in_reverse_order, range(2), 2)
