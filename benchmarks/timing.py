"""Interleaved timing, so that drift in the machine's speed affects all candidates equally."""

import statistics
import time
from collections.abc import Callable, Mapping

MIN_SAMPLE_S = 0.02  # a fast candidate is repeated for this long in each round
Job = Callable[[], object]


def time_interleaved(
    candidates: Mapping[str, Job], rounds: int, pause_s: float = 0.0, before: Mapping[str, Job] | None = None
) -> dict[str, float]:
    """Return the median time of each candidate in ms. `pause_s` lets the previous one's spinning threads stop.

    Before each sample, its job in `before` runs untimed, or else the candidate itself, to warm caches and threads.
    """
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, candidate in candidates.items():
            time.sleep(pause_s)
            (before or {}).get(name, candidate)()
            deadline = time.perf_counter() + (0 if name in (before or {}) else MIN_SAMPLE_S)
            while True:
                start_s = time.perf_counter()
                candidate()
                times[name].append(1e3 * (time.perf_counter() - start_s))
                if time.perf_counter() >= deadline:
                    break
    return {name: statistics.median(value) for name, value in times.items()}


def print_table(title: str, columns: Mapping[str, Mapping[str, str]]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |", flush=True)
