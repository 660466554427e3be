"""The host side of a Speck model: converts the chip's output spikes to the decoder's input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.bundle import Manifest
from tvta.errors import TvtaError
from tvta.events import Roi
from tvta.frontend.localization import NO_MOTION, Localization
from tvta.parsing.timestamps import ClockCheck

FIELDS = ("t", "x", "y", "channel")  # as sinabs's `events_to_xytp` names them
CLOCK_PERIOD_US = 2**32  # of a 32-bit timestamp counter
MAX_WORD_SPAN_US = 60_000_000


def count_spikes(spikes: Any, manifest: Manifest, start_us: int | None) -> tuple[NDArray[np.float32], Localization]:
    """The features [frames, 1, locations, channels] of one word, and its localization.

    Raises `TvtaError` if the bundle is not for a chip, or if `spikes` cannot have come from its last core.
    """
    if not manifest.chip_output:
        raise TvtaError("this bundle's encoder is not for a chip, so it cannot read spikes; pass events to `predict`")
    config, (channels, rows, columns) = manifest.voxels, manifest.chip_output
    t_us, x, y, channel = _extract_columns(spikes)
    for name, values, size in (("x", x, columns), ("y", y, rows), ("channel", channel, channels)):
        if ((values < 0) | (values >= size)).any():
            raise TvtaError(
                f"the spikes' {name} runs from {values.min()} to {values.max()}, but the last core's is from 0 to "
                f"{size - 1}; pass only that core's spikes"
            )
    clock_check = ClockCheck()
    clock_check.add_events(t_us, channel, y * columns + x)  # each neuron counts as a pixel
    clock_check.require_running_clock()
    t_us = _unwrap_timestamps(t_us)
    if start_us is None:
        start_us = int(t_us.min()) if len(t_us) else 0
    frame = (t_us - start_us) // config.bin_us
    is_counted, is_late = (frame >= 0) & (frame < config.frames), frame >= config.frames
    index = ((frame * rows + y) * columns + x) * channels + channel
    counts = np.bincount(index[is_counted], minlength=config.frames * rows * columns * channels)

    sensor = Roi(0, 0, config.sensor_px, config.sensor_px)
    end_us = int(t_us[is_counted].max(initial=start_us)) + 1
    lost_fraction = int(is_late.sum()) / max(1, int(is_late.sum() + is_counted.sum()))
    reason = None if is_counted.any() else NO_MOTION
    localization = Localization(sensor, sensor, start_us, end_us, 1, lost_fraction, reason)
    return counts.astype(np.float32).reshape(config.frames, 1, rows * columns, channels), localization


def _unwrap_timestamps(t_us: NDArray[np.int64]) -> NDArray[np.int64]:
    """Add `CLOCK_PERIOD_US` to the timestamps after a wraparound that occurs within the word."""
    unwrapped = np.where(t_us < CLOCK_PERIOD_US // 2, t_us + CLOCK_PERIOD_US, t_us)
    has_wraparound = len(t_us) and np.ptp(unwrapped) < MAX_WORD_SPAN_US < np.ptp(t_us)
    return unwrapped if has_wraparound else t_us


def _extract_columns(spikes: Any) -> list[NDArray[np.int64]]:
    array = np.asarray(spikes)
    if not all(name in (array.dtype.names or ()) and array[name].dtype.kind in "iu" for name in FIELDS):
        raise TvtaError("the spikes must be a structured array with integer fields t (microseconds), x, y and channel")
    return [array[name].astype(np.int64).ravel() for name in FIELDS]
