"""Kernels that decode the words of Prophesee's EVT 2.0, 2.1 and 3.0 encodings."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.events import Events
from tvta.jit.compiler import run_kernel
from tvta.jit.language import (
    BOOL,
    INDEX,
    INT32,
    UINT8,
    UINT16,
    UINT32,
    Arguments,
    Value,
    Variable,
    call_intrinsic,
    constant,
    loop,
    when,
    where,
    while_loop,
)

# A word's type is in its 4 high bits. In EVT 2.0 and 2.1, the types 0 and 1 are OFF and ON events.
ADDR_Y, OTHER_ADDR_Y, ADDR_X, VECT_BASE_X, VECT_12, VECT_8, TIME_LOW = range(7)
TIME_HIGH = 8
COORDINATE_MASK = 0x7FF
MAX_TIME_GLITCH_US = 10_000
UNKNOWN = -(2**30)  # of the state until a word sets it; it stays negative when offsets are added
STATE_SIZE = 5


class Encoding(NamedTuple):
    word_bytes: int
    time_high_bits: int
    time_low_bits: int
    min_wrap_step: int  # TIME_HIGH has wrapped around if it decreases by at least this much
    mask_index: int | None = None  # in EVT 2.1, the 32-bit half of a word that contains the mask of 32 pixels


EVT3 = Encoding(2, 12, 12, min_wrap_step=1 << 11)
EVT2 = Encoding(4, 28, 6, min_wrap_step=63 << 22)  # allows a gap of 268 s at the wraparound
EVT21 = EVT2._replace(word_bytes=8, mask_index=0)
EVT21_LEGACY = EVT21._replace(mask_index=1)


def decode_words(data: bytes, encoding: Encoding, state: NDArray[np.int64]) -> Events:
    """The events in the complete words of `data`. Updates `state`, which is [STATE_SIZE] and initially `UNKNOWN`."""
    word_count = len(data) // encoding.word_bytes
    words = np.frombuffer(data, np.uint8)
    count = np.empty(1, np.int64)
    run_kernel(_count_events, encoding, data=words, word_count=word_count, count=count)
    events = Events.allocate(count.item())
    outputs = events.to_kernel_outputs()
    run_kernel(_decode_events, encoding, data=words, word_count=word_count, state=state, count=count, **outputs)
    return events[: count.item()]


def _load_word(a: Arguments, index: Value, encoding: Encoding) -> tuple[Value, Value, Value]:
    """The word's type, its payload, and a mask with one bit for each of its events."""
    if encoding == EVT3:
        word = a.data.view(UINT16).load(index).to(INDEX)
        word_type, payload = word >> 12, word & 0xFFF
        mask = where(word_type == VECT_8, payload & 0xFF, (word_type == ADDR_X).to(INDEX))
        return word_type, payload, where(word_type == VECT_12, payload, mask)
    halves = a.data.view(UINT32)
    if encoding.mask_index is None:
        word, mask = halves.load(index).to(INDEX), constant(1, INDEX)
    else:
        word = halves.load(2 * index + 1 - encoding.mask_index).to(INDEX)
        mask = halves.load(2 * index + encoding.mask_index).to(INDEX)
    return word >> 28, word & 0xFFF_FFFF, where(word >> 28 <= 1, mask, 0)


def _count_events(a: Arguments, encoding: Encoding) -> None:
    """`count` receives the capacity that `_decode_events` needs."""
    count = Variable(constant(0, INDEX))
    for index in loop(0, a.word_count):
        _, _, mask = _load_word(a, index, encoding)
        count.value += call_intrinsic("llvm.ctpop.i64", INDEX, 1, mask)
    a.count.store(0, count.value)


def _decode_events(a: Arguments, encoding: Encoding) -> None:
    """An event is dropped if its time or its position depends on a word from before the start of the stream."""
    state = time_high, time_low, row, base_x, base_polarity = [Variable(a.state.load(i)) for i in range(STATE_SIZE)]
    count = Variable(constant(0, INDEX))
    for index in loop(0, a.word_count):
        word_type, payload, mask = _load_word(a, index, encoding)
        with when(word_type == TIME_HIGH):
            unwrapped = _unwrap_time_high(time_high.value, payload, encoding)
            time_low.value = where(unwrapped == time_high.value, time_low.value, 0)
            time_high.value = unwrapped
        with when(time_high.value >= 0):
            if encoding == EVT3:
                coordinate, polarity = payload & COORDINATE_MASK, payload >> 11
                time_low.value = where(word_type == TIME_LOW, payload, time_low.value)
                row.value = where(word_type == ADDR_Y, coordinate, where(word_type == OTHER_ADDR_Y, UNKNOWN, row.value))
                x = where(word_type == ADDR_X, coordinate, base_x.value)
                on = where(word_type == ADDR_X, polarity, base_polarity.value)
                vector_width = (word_type == VECT_12).to(INDEX) * 12 + (word_type == VECT_8).to(INDEX) * 8
                base_x.value = where(word_type == VECT_BASE_X, coordinate, base_x.value + vector_width)
                base_polarity.value = where(word_type == VECT_BASE_X, polarity, base_polarity.value)
            else:
                time_low.value, row.value = payload >> 22, payload & COORDINATE_MASK
                x, on = payload >> 11 & COORDINATE_MASK, word_type
            remaining = Variable(where((x | row.value) >= 0, mask, 0))
            with while_loop(lambda: remaining.value != 0):  # noqa: B023 (called within this iteration)
                offset = call_intrinsic("llvm.cttz.i64", INDEX, 1, remaining.value, constant(1, BOOL))
                a.new_t_us.store(count.value, time_high.value << encoding.time_low_bits | time_low.value)
                a.new_x.store(count.value, (x + offset).to(INT32))
                a.new_y.store(count.value, row.value.to(INT32))
                a.new_on.store(count.value, on.to(UINT8))
                count.value += 1
                remaining.value &= remaining.value - 1
    for state_index, variable in enumerate(state):
        a.state.store(state_index, variable.value)
    a.count.store(0, count.value)


def _unwrap_time_high(previous: Value, payload: Value, encoding: Encoding) -> Value:
    """`payload`, extended to 64 bits. A glitch that steps back across the last wraparound is not a long gap."""
    period, max_glitch = 1 << encoding.time_high_bits, MAX_TIME_GLITCH_US >> encoding.time_low_bits
    step = payload - (previous & period - 1)
    step = where(step <= -encoding.min_wrap_step, step + period, step)
    step = where((step >= period - max_glitch) & (previous >= period), step - period, step)
    return where(previous >= 0, previous + step, payload)
