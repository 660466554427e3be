"""Conversion of timestamps of any unit and dtype to int64 microseconds."""

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError

UNIT_US = {"ns": 0.001, "us": 1, "ms": 1000, "s": 1_000_000}
MAX_CLOCK_PERIOD_US = 100
MAX_TIMESTAMP_US = 2**62  # so that the difference of two timestamps fits in 64 bits
TIME_UNIT_HINT = "give their unit with --time-unit ns, us, ms or s"
# The number of events with one timestamp that indicates a stopped clock, in a recording and at the start of a stream.
STOPPED_RECORDING_EVENTS, STOPPED_STREAM_EVENTS = 256, 1 << 15
STOPPED_EVENTS_PER_PIXEL = 8  # also required of a stream, because a simulator may fire every pixel at time 0
STOPPED_CLOCK = "every timestamp is {}, so the camera's clock was not running; enable its timestamps and record again"


def is_integral(column: NDArray) -> bool:
    return column.dtype.kind != "f" or bool((column == np.rint(column)).all())


class TimestampConverter:
    """Converts the successive packets of one recording."""

    def __init__(self) -> None:
        self.inferred_unit: str | None = None  # from the first packet: "s" if it has fractions, otherwise "us"
        self._last_tick: int | None = None

    def convert_to_us(self, t: NDArray, unit: str | None) -> NDArray[np.int64]:
        """Returns a new array. Without `unit`, every packet is read in `inferred_unit`."""
        if t.dtype.kind == "f":
            return self._convert_floats(t, unit)
        unit = unit or self._infer_unit(t)
        ticks = self._unwrap_timestamps(t)
        if unit == "ns":
            return (ticks + 500) // 1000
        if unit != "us":
            _validate_range(max(-float(ticks.min()), float(ticks.max())), UNIT_US[unit])
            ticks *= int(UNIT_US[unit])
        return ticks

    def _infer_unit(self, t: NDArray) -> str:
        unit = "us" if self.inferred_unit != "s" and is_integral(t) else "s"
        if self.inferred_unit not in (None, unit):
            raise TvtaError(f"the timestamps change from integers (microseconds) to fractions; {TIME_UNIT_HINT}")
        self.inferred_unit = unit
        return unit

    def _convert_floats(self, t: NDArray, unit: str | None) -> NDArray[np.int64]:
        magnitude = np.abs(t).max()
        if not np.isfinite(magnitude):
            raise TvtaError("some timestamps are NaN or infinite")
        unit_us = UNIT_US[unit or self._infer_unit(t)]
        if t.dtype.itemsize < 8 and float(np.spacing(magnitude)) * unit_us > MAX_CLOCK_PERIOD_US:
            fix = "save them as int64 microseconds" + ("" if unit else f", or {TIME_UNIT_HINT}")
            raise TvtaError(f"{t.dtype} is too coarse for timestamps near {magnitude:g}; {fix}")
        _validate_range(float(magnitude), unit_us)
        return np.rint(t.astype(np.float64) * unit_us).astype(np.int64)

    def _unwrap_timestamps(self, t: NDArray) -> NDArray[np.int64]:
        ticks = t.astype(np.int64)
        previous = int(ticks[0]) if self._last_tick is None else self._last_tick
        if t.dtype.itemsize == 4 and max(previous - int(ticks.min()), int(ticks.max()) - previous) > 2**31:
            steps = np.diff(ticks, prepend=previous).astype(np.int32)  # a 32-bit clock has wrapped around
            ticks = previous + np.cumsum(steps, dtype=np.int64)
        self._last_tick = int(ticks[-1])
        return ticks


def _validate_range(magnitude: float, unit_us: float) -> None:
    if magnitude * unit_us >= MAX_TIMESTAMP_US:
        raise TvtaError(f"timestamps near {magnitude:g} overflow 64-bit microseconds; {TIME_UNIT_HINT}")


class ClockCheck:
    """Raises `TvtaError` if all the events of a recording, or many at the start of a stream, have one timestamp."""

    def __init__(self) -> None:
        self._timestamps: set[float] = set()  # extended only until it has two elements
        self._pixels: set[int] = set()
        self._event_count = 0

    def add_events(self, t: NDArray, x: NDArray, y: NDArray) -> None:
        if len(self._timestamps) > 1 or not len(t):
            return
        self._timestamps.update((t[0].item(), t[-1].item()))
        if len(self._timestamps) == 1:
            self._timestamps.update((t.min().item(), t.max().item()))
            self._pixels.update(np.unique(y.astype(np.int32) << 16 | x).tolist())
            self._event_count += len(t)
            self.require_running_clock(max(STOPPED_STREAM_EVENTS, STOPPED_EVENTS_PER_PIXEL * len(self._pixels)))

    def require_running_clock(self, min_event_count: int = STOPPED_RECORDING_EVENTS) -> None:
        """A burst from a single pixel is left to the hot pixel filter."""
        if len(self._timestamps) == 1 and len(self._pixels) > 1 and self._event_count >= min_event_count:
            raise TvtaError(STOPPED_CLOCK.format(*self._timestamps))
