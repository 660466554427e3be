"""Measures the latency of each inference stage of a bundle."""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge.doctor import get_power_mode
from edge.recognizer import Recognizer
from tvta.errors import TvtaError
from tvta.events import as_events, as_records
from tvta.util.log import track_progress
from tvta.voxels import VoxelConfig, voxelize_word

TYPICAL_RATE_HZ = 13_000  # DVS-Lip's median
WARM_UP_RUNS = 3


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Benchmark:
    backend: str
    events: int
    runs: int
    load_ms: float
    stages: dict[str, Timing]  # each stage separately, then "predict", end to end
    clips_per_second: float
    peak_memory_mb: float  # of the process on the host
    power_mode: str | None  # on a Jetson


def bench(
    bundle: Path | str,
    backend: str = "auto",
    threads: int | None = None,
    runs: int = 100,
    rate_hz: int = TYPICAL_RATE_HZ,
) -> Benchmark:
    """Time `runs` predictions, and each stage separately, on random events at `rate_hz`.

    The events fill every frame, which is the slowest case. `backend` and `threads` are passed to `Recognizer`. Raises
    `TvtaError` if the bundle cannot be opened, or if `runs` or `rate_hz` is out of range.
    """
    if not (1 <= runs <= 1_000_000 and 100 <= rate_hz <= 10_000_000):
        raise TvtaError("--runs must be from 1 to 1000000, and --rate from 100 to 10000000 events a second")
    start_s = time.perf_counter()
    recognizer = Recognizer(bundle, backend, threads)
    load_ms, executor = 1e3 * (time.perf_counter() - start_s), recognizer.backend
    config = executor.voxel_config
    events = generate_random_clip(config.frames * config.bin_us / 1e6, rate_hz, config)
    voxels = voxelize_word(as_events(events), config)
    features = executor.encode_clip(voxels)
    functions: dict[str, Callable[[], object]] = {
        "voxelize": lambda: voxelize_word(as_events(events), config),
        "encode": lambda: executor.encode_clip(voxels),
        "decode": lambda: executor.decode(features),
        "predict": lambda: recognizer.predict(events),
    }
    progress = track_progress(range(WARM_UP_RUNS + runs), "Timing")
    rounds = [[measure_time_ms(function) for function in functions.values()] for _ in progress]
    times = dict(zip(functions, np.transpose(rounds[WARM_UP_RUNS:]), strict=True))
    stages = {name: Timing(*np.percentile(samples, (50, 99)).tolist()) for name, samples in times.items()}
    throughput = 1e3 / float(times["predict"].mean())
    peak_memory_mb = get_peak_memory_mb()
    return Benchmark(str(executor), len(events), runs, load_ms, stages, throughput, peak_memory_mb, get_power_mode())


def generate_random_clip(seconds: float, rate_hz: int, config: VoxelConfig) -> NDArray:
    """Return events that are normally distributed around the sensor's centre, with DVS-Lip's dtypes."""
    rng, count = np.random.default_rng(0), max(1, int(seconds * rate_hz))
    t = np.sort(rng.integers(0, int(seconds * 1e6), count, np.int32))
    x, y = rng.normal(config.sensor_px / 2, config.crop_px / 5.5, (2, count)).clip(0, config.sensor_px - 1)
    return as_records([t, x.astype(np.int16), y.astype(np.int16), rng.integers(0, 2, count, np.int8)])


def get_peak_memory_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def measure_time_ms(function: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    function()
    return 1e3 * (time.perf_counter() - start_s)
