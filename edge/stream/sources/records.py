"""faery's default wire format, which standard input and UDP share."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tvta.events import MAX_SIDE_PX, Events
from tvta.parsing.orientation import SensorSize

RECORD = np.dtype([("t", "<u8"), ("x", "<u2"), ("y", "<u2"), ("on", "u1")])  # t in µs
POLL_TIMEOUT_S = 0.3
# A live source yields packets, None or an empty packet after a timeout, and first the sensor's size if it is declared.
SourceItems = Iterator[NDArray | Events | SensorSize | None]


def is_invalid_record(records: NDArray) -> NDArray[np.bool_]:
    return (records["on"] > 1) | (np.maximum(records["x"], records["y"]) >= MAX_SIDE_PX) | (records["t"] >= 2**62)
