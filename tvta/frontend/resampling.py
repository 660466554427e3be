"""Kernels that resample events onto a sensor of another size, with more or fewer events."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.events import Bounds, Events, Roi
from tvta.frontend.selection import build_inside_predicate
from tvta.jit.compiler import run_pass
from tvta.jit.language import (
    INDEX,
    INT32,
    UINT32,
    Arguments,
    Value,
    Variable,
    constant,
    get_lane_indexes,
    loop,
    vector_loop,
    when,
    where,
    while_loop,
)
from tvta.jit.loops import LANES, build_divider

COPIES_PER_WRITE = 4  # covers the usual gains
RUN_EVENTS = 512  # sorted events need only a small table of duplicates, if fewer than twice this many share a time
SEED_ROW_PITCH = 8192  # indexes the pixels for their seeds; twice the widest sensor
GAIN_BITS = 16  # fractional bits of the gain, and bits of the random number that rounds it
SUBPIXEL_BITS = 8  # of a copy's position within its pixel
SUBPIXEL_MASK = 2**SUBPIXEL_BITS - 1
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

# Odd multipliers that mix all the bits of a 32-bit word.
MIXERS = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F], np.uint32)


def resample(
    events: Events, region: Roi, side_px: int, gain: float, origin_us: int = 0, only: Bounds | None = None
) -> Events:
    """Scale the events inside `region` onto a square of `side_px`, and repeat each `gain` times on average.

    Each copy gets a random position within its pixel; otherwise a coarse sensor would leave stripes on a finer one.
    The random numbers hash the event's pixel and its time since `origin_us`, so they are independent of other events.
    Events outside the bounds `only` are dropped too.
    """
    if not 0 <= gain < 2 ** (32 - GAIN_BITS) - 1:
        raise TvtaError(f"an event cannot be repeated {gain:g} times")
    first_us, last_us, box = only or Bounds(INT64_MIN, INT64_MAX, region)
    limits = Bounds(max(first_us, INT64_MIN), min(last_us, INT64_MAX), region.intersect(box))
    columns = events.to_kernel_arguments()
    if (
        gain == 1
        and region.width == region.height == side_px
        and len(events)
        and limits.contains(events.compute_bounds())
    ):
        x, y = columns["x"], columns["y"]
        return Events(columns["t_us"], x - region.x if region.x else x, y - region.y if region.y else y, columns["on"])
    seeds, copies, total = np.empty(len(events), np.uint32), np.empty(len(events), np.uint32), np.empty(1, np.int64)
    run_pass(_compute_seeds, **columns, left=region.x, top=region.y, origin_us=origin_us, seeds=seeds)
    if gain < 1:  # duplicates would otherwise be kept or dropped together
        _reseed_duplicates(columns, seeds)
    run_pass(
        _count_copies,
        **columns,
        seeds=seeds,
        region=np.array(limits.box, np.int64),
        first_us=limits.first_us,
        last_us=limits.last_us,
        gain=int(gain * 2**GAIN_BITS),
        copies=copies,
        total=total,
    )
    result = Events.allocate(total.item() + COPIES_PER_WRITE)
    run_pass(
        _write_copies,
        **columns,
        seeds=seeds,
        copies=copies,
        region=np.array(region, np.int64),
        side_px=side_px,
        **result.to_kernel_outputs(),
    )
    return result[: total.item()]


def _compute_seeds(a: Arguments) -> None:
    for index, lanes in vector_loop(a.count, LANES):
        x, y = a.x.load(index, lanes) - a.left.to(INT32), a.y.load(index, lanes) - a.top.to(INT32)
        elapsed_us = a.t_us.load(index, lanes) - a.origin_us
        a.seeds.store(index, elapsed_us.to(UINT32) + (y * SEED_ROW_PITCH + x).to(UINT32) * int(MIXERS[0]))


def _reseed_duplicates(columns: dict[str, Any], seeds: NDArray[np.uint32]) -> None:
    """Duplicates have the same time, pixel and polarity. Each but the first gets a distinct seed."""
    t_us = columns["t_us"]
    samples_us = t_us[::RUN_EVENTS]
    has_short_runs = bool((t_us[1:] >= t_us[:-1]).all() and (samples_us[1:] > samples_us[:-1]).all())
    max_entries = min(len(t_us), 2 * RUN_EVENTS) if has_short_runs else len(t_us)
    slots = 1 << (4 * max_entries).bit_length()
    table = np.zeros(slots, np.uint32)
    run_pass(_advance_duplicate_seeds, **columns, seeds=seeds, has_short_runs=has_short_runs, table=table, slots=slots)


def _advance_duplicate_seeds(a: Arguments) -> None:
    """`table` is a hash table with linear probing. A slot is 1 + the index of the latest event with its key.

    With `has_short_runs`, the slots of earlier times count as empty, so the table is small enough to stay in the cache.
    """
    oldest, previous_us = Variable(constant(0, INDEX)), Variable(constant(0, INDEX))
    for index in loop(0, a.count):
        t_us = a.t_us.load(index)
        oldest.value = where((a.has_short_runs != 0) & (t_us != previous_us.value), index, oldest.value)
        previous_us.value = t_us
        slot = Variable(((a.seeds.load(index) * int(MIXERS[1])).to(INDEX) * a.slots) >> 32)
        with while_loop(lambda: a.table.load(slot.value).to(INDEX) > oldest.value):  # noqa: B023
            other = a.table.load(slot.value).to(INDEX) - 1
            is_equal = [column.load(other) == column.load(index) for column in (a.t_us, a.x, a.y, a.on)]
            is_duplicate = is_equal[0] & is_equal[1] & is_equal[2] & is_equal[3]
            with when(is_duplicate):
                a.seeds.store(index, a.seeds.load(other) + int(MIXERS[3]))
                a.table.store(slot.value, constant(0, UINT32))  # ends the search at this slot
            slot.value = where(is_duplicate, slot.value, (slot.value + 1) & (a.slots - 1))
        a.table.store(slot.value, (index + 1).to(UINT32))


def _count_copies(a: Arguments) -> None:
    """`gain` is in fixed point, and is rounded stochastically for each event."""
    is_inside, total = build_inside_predicate(a.region), Variable(constant(0, INDEX))
    for index, lanes in vector_loop(a.count, LANES):
        t_us, x, y = (column.load(index, lanes) for column in (a.t_us, a.x, a.y))
        fraction = _mix_bits(a.seeds.load(index, lanes)) >> (32 - GAIN_BITS)
        rounded_gain = (fraction + a.gain.to(UINT32)) >> GAIN_BITS
        copies = where((t_us >= a.first_us) & (t_us <= a.last_us) & is_inside(x, y), rounded_gain, 0)
        a.copies.store(index, copies)
        total.value += copies.reduce("add").to(INDEX)
    a.total.store(0, total.value)


def _write_copies(a: Arguments) -> None:
    """A scalar loop stores each copy's source pixel in `new_x` and its seed in `new_y`. A vector loop scales them."""
    left, top = a.region.load(0).to(INT32), a.region.load(1).to(INT32)
    end = Variable(constant(0, INDEX))
    for first, lanes in vector_loop(a.count, LANES):
        with when(a.copies.load(first, lanes).reduce("or") != 0):
            for index in loop(first, first + lanes):
                t_us, on, seed, copies = (column.load(index) for column in (a.t_us, a.on, a.seeds, a.copies))
                pixel = (a.y.load(index) - top) << 16 | (a.x.load(index) - left)
                # The first group is written unconditionally, so most events take no branch.
                _write_copy_group(a, end.value, t_us, on, pixel, seed)
                for copy in loop(COPIES_PER_WRITE, copies.to(INDEX), COPIES_PER_WRITE):
                    _write_copy_group(a, end.value + copy, t_us, on, pixel, seed + copy.to(UINT32) * int(MIXERS[3]))
                end.value += copies.to(INDEX)

    side_px = a.side_px.to(INT32)
    divide_by_width, divide_by_height = (build_divider(a.region.load(index) << SUBPIXEL_BITS) for index in (2, 3))
    for index, lanes in vector_loop(end.value, LANES):
        pixel, bits = a.new_x.load(index, lanes), _mix_bits(a.new_y.load(index, lanes).to(UINT32)).to(INT32)
        # The low halves of `pixel` and `bits` are for x, and the high halves for y.
        x = ((pixel & 0xFFFF) << SUBPIXEL_BITS) | (bits & SUBPIXEL_MASK)
        y = ((pixel >> 16) << SUBPIXEL_BITS) | ((bits >> 16) & SUBPIXEL_MASK)
        a.new_x.store(index, divide_by_width(x * side_px))
        a.new_y.store(index, divide_by_height(y * side_px))


def _write_copy_group(a: Arguments, offset: Value, t_us: Value, on: Value, pixel: Value, seed: Value) -> None:
    """Write `COPIES_PER_WRITE` copies of an event from `offset` on. Each advances `seed` by one more step."""
    steps = (1 + get_lane_indexes(COPIES_PER_WRITE)).to(UINT32)
    a.new_t_us.store(offset, t_us.repeat(COPIES_PER_WRITE))
    a.new_on.store(offset, on.repeat(COPIES_PER_WRITE))
    a.new_x.store(offset, pixel.repeat(COPIES_PER_WRITE))
    a.new_y.store(offset, (seed + steps * int(MIXERS[3])).to(INT32))


def _mix_bits(seed: Value) -> Value:
    seed = (seed ^ seed >> 16) * int(MIXERS[1])
    seed = (seed ^ seed >> 13) * int(MIXERS[2])
    return seed ^ seed >> 16
