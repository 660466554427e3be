"""Validation of a table's columns, which may be interleaved and of any dtype, and conversion to contiguous arrays.

NumPy copies interleaved columns slowly, so a kernel converts native integer columns in one pass.
"""

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.jit.compiler import run_pass
from tvta.jit.language import INT32, UINT8, Arguments, Variable, constant, vector_loop, where
from tvta.jit.loops import LANES
from tvta.parsing.columns import MAX_SIDE_PX, is_coordinate, is_polarity

# The kernel's flags. Polarities of both 0 and -1 are invalid, as is a value out of range.
ZERO_POLARITY, NEGATIVE_POLARITY, INVALID_VALUE = 1, 2, 4
KERNEL_DTYPES = frozenset(map(np.dtype, ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]))


def unpack_columns(t: NDArray, x: NDArray, y: NDArray, p: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """t in its own dtype, x and y as int32, and whether each event is ON. The columns are 1-D, and of one length.

    Raises `TvtaError` if x, y or p contains an invalid value.
    """
    assert t.shape == x.shape == y.shape == p.shape == (len(t),)
    if x.flags.c_contiguous or not KERNEL_DTYPES.issuperset((x.dtype, y.dtype, p.dtype)):
        x, y, p = map(np.ascontiguousarray, (x, y, p))
        _validate_columns(x, y, p)
        return np.ascontiguousarray(t), x.astype(np.int32), y.astype(np.int32), p > 0
    new_x, new_y, on = np.empty(len(t), np.int32), np.empty(len(t), np.int32), np.empty(len(t), np.bool_)
    flags = np.empty(1, np.int32)
    run_pass(
        _unpack_events,
        x=x,
        y=y,
        p=p,
        x_step=x.strides[0],
        y_step=y.strides[0],
        p_step=p.strides[0],
        count=len(t),
        new_x=new_x,
        new_y=new_y,
        on=on,
        flags=flags,
    )
    if flags.item() >= ZERO_POLARITY + NEGATIVE_POLARITY:
        _validate_columns(x, y, p)
    return np.ascontiguousarray(t), new_x, new_y, on


def _validate_columns(x: NDArray, y: NDArray, p: NDArray) -> None:
    for name, column in (("x", x), ("y", y)):
        if not is_coordinate(column):
            extent = f"{column.min():g} to {column.max():g}"
            raise TvtaError(f"{name} runs from {extent}; it must be an integer from 0 to {MAX_SIDE_PX - 1}")
    if not is_polarity(p):
        raise TvtaError(f"polarity takes the values {np.unique(p)[:5].tolist()}; it must be bool, 0/1 or -1/+1")


def _unpack_events(a: Arguments) -> None:
    is_signed, flags = int(a.p.dtype.startswith("i")), Variable(constant(0, INT32, LANES))
    strided_columns = (a.x, a.x_step), (a.y, a.y_step), (a.p, a.p_step)
    for index, lanes in vector_loop(a.count, LANES):
        x, y, p = (column.load_strided(step, index, lanes) for column, step in strided_columns)
        x, y, p = (value if value.dtype.endswith("64") else value.to(INT32) for value in (x, y, p))
        a.new_x.store(index, x.to(INT32))
        a.new_y.store(index, y.to(INT32))
        a.on.store(index, (p > 0).to(UINT8))
        is_negative = (p == -1) & is_signed
        is_valid = x.is_index(MAX_SIDE_PX) & y.is_index(MAX_SIDE_PX) & (p.is_index(2) | is_negative)
        polarity = (p == 0).to(INT32) * ZERO_POLARITY | is_negative.to(INT32) * NEGATIVE_POLARITY
        flags.value |= where(is_valid, polarity, INVALID_VALUE)
    a.flags.store(0, flags.value.reduce("or"))
