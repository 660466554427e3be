"""Streams with swapped, duplicated, lost and mistimed packets."""

from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.clips import STREAM_EVENT, split_into_packets
from edge.stream.reordering import ReorderBuffer
from tests.edge.streams import (
    END,
    WORDS,
    SegmentCollector,
    assert_spans,
    make_blob,
    make_lips,
    make_noise,
    make_speech,
    select_between,
)
from tests.support import make_event_array
from tvta.errors import TvtaError
from tvta.events import Events, ReadOptions, as_events
from tvta.util.log import WarningAggregator

STREAM = make_speech()


@pytest.fixture(scope="module")
def baseline():
    return SegmentCollector(STREAM)


def swap_packets(packets):
    return chain.from_iterable(packets[index : index + 2][::-1] for index in range(0, len(packets), 2))


def duplicate_packets(packets):
    return chain.from_iterable(zip(packets, packets, strict=True))


@pytest.mark.parametrize("disorder", [swap_packets, duplicate_packets])
@pytest.mark.parametrize("is_merged", [False, True], ids=["apart", "merged"])
@pytest.mark.parametrize("size", ["4 ms", "50 ms", "300 ms", "100 events", "700 events"])
def test_swapped_or_duplicated_packets_preserve_words(baseline, disorder, size, is_merged):
    number, unit = size.split()
    by_count = np.array_split(STREAM, len(STREAM) // int(number))
    packets = list(disorder(split_into_packets(STREAM, 1000 * int(number)) if unit == "ms" else by_count))
    result = SegmentCollector(*([np.concatenate(packets)] if is_merged else packets))
    assert_spans(result.words)
    for segment, (start_ms, end_ms) in zip(result.segments, WORDS, strict=True):
        assert len(select_between(segment.utterance.events.to_array(), start_ms, end_ms)) == len(
            select_between(STREAM, start_ms, end_ms)
        )
    assert not any("clock" in message for message in result.warnings)


INVALID_PACKETS = {
    "a duplicate from 0.6 s before": lambda ms: select_between(STREAM, ms - 600, ms - 560),
    "a duplicate from 3 s before": lambda ms: select_between(STREAM, ms - 3000, ms - 2700),
    "zeros": lambda _: np.zeros(100, STREAM_EVENT),
    "an event from the past": lambda _: make_event_array(7, 60, 60, 1),
    "an event from the next second": lambda ms: make_event_array(1000 * ms + 750_000, 3, 3, 1),
    "an event from next year": lambda _: make_event_array(3 * 10**13, 60, 60, 1),
    "an event outside the sensor": lambda ms: make_event_array(1000 * ms, 3000, 200, 1),
    "a packet outside the sensor": lambda ms: make_blob((ms, ms + 1), 200, (300, 200), (90, 90)),
}


@pytest.mark.parametrize("packet_type", INVALID_PACKETS)
@pytest.mark.parametrize("at_ms", [4400, 5000], ids=["in a word", "in a pause"])
def test_invalid_packet_preserves_words(baseline, packet_type, at_ms):
    packets = select_between(STREAM, 0, at_ms), INVALID_PACKETS[packet_type](at_ms), select_between(STREAM, at_ms, END)
    for result in (SegmentCollector(*packets), SegmentCollector(np.concatenate(packets))):
        assert result.words == baseline.words
        assert sum(result.warnings.values()) == (0 if "next second" in packet_type else len(packets[1]))


@pytest.mark.parametrize("offset_us", [-(10**9), 10**9])
def test_second_clock_is_skipped(baseline, offset_us):
    other = make_noise((0, END), 1)
    other["t"] += offset_us
    packets = chain.from_iterable(
        zip(split_into_packets(STREAM, 50_000), split_into_packets(other, 50_000), strict=True)
    )
    result = SegmentCollector(*list(packets)[:-1])
    assert result.words == baseline.words and list(result.warnings) == ["skipped mistimed events"]


def test_packet_loss_in_pause_preserves_words():
    packets = split_into_packets(
        np.concatenate([select_between(STREAM, 0, 3310), select_between(STREAM, 4090, END)]), 10_000
    )
    assert_spans(SegmentCollector(*packets).words)


@pytest.mark.parametrize("packets", [1, 2, 900])
def test_clock_reset_restarts_stream_with_warning(packets, capsys):
    assert_spans(SegmentCollector(*np.array_split(np.concatenate([STREAM, STREAM]), packets)).words, 2 * WORDS)
    assert capsys.readouterr().err.count("the clock jumped back") == 1


def test_clips_starting_at_zero_are_segmented_separately():
    spans = [(0, 500), (0, 400), (0, 700), (0, 600)]
    for packet_us in (10_000, 10**6):
        assert_spans(
            SegmentCollector(*chain.from_iterable(split_into_packets(make_lips(ms), packet_us) for ms in spans)).words,
            spans,
        )


def test_clip_replayed_after_pause_is_not_duplicate():
    result = SegmentCollector(clip := make_lips((0, 500)), flush=False)
    result.segmenter.reorder_buffer.clear_duplicate_window()
    result.segmenter.feed_packet(clip)
    result.segmenter.flush()
    assert len(result.words) == 2


def test_shuffled_events_raise():
    with pytest.raises(TvtaError, match="not in time order"):
        SegmentCollector(np.random.default_rng(0).permutation(STREAM))


def test_clock_wraparound_and_forward_jump_preserve_words(baseline):
    columns = STREAM["t"] + 2**32 - 4_967_296, STREAM["x"], STREAM["y"], STREAM["p"]
    wrapped = SegmentCollector(*np.array_split(make_event_array(*columns, ("u4", "i2", "i2", "i1")), 50))
    assert [word.start_us - 4_290_000_000 for word in wrapped.words] == [word.start_us for word in baseline.words]
    shifted = STREAM.copy()
    shifted["t"] += 10**15
    assert len(SegmentCollector(STREAM, shifted).words) == 16


def reorder_packets(packets):
    buffer = ReorderBuffer(WarningAggregator())
    runs = [run for packet in packets for run in buffer.push_events(as_events(packet, ReadOptions(time_unit="us")))]
    return np.sort(Events.concatenate([*runs, *buffer.flush()]).to_array()).tolist()


@pytest.mark.parametrize("packet_count", [1, 2, 100, 777])
def test_doubled_events_with_one_swap_are_all_kept(packet_count):
    events = make_lips((0, 1000)).repeat(2)
    events[[13_000, 13_001, 13_004, 13_005]] = events[[13_004, 13_005, 13_000, 13_001]]
    assert len(events) == 26_000 and np.diff(events["t"]).min() < 0
    assert reorder_packets(np.array_split(events, packet_count)) == np.sort(events).tolist()


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 200))
def test_duplicate_removal_matches_reference_for_any_packet_size(seed, copy_count, packet_count):
    rng, events = np.random.default_rng(seed), make_lips((0, 30)).repeat(copy_count)
    for index in rng.integers(0, len(events) - 40, 3):
        events[[index, index + 3]] = events[[index + 3, index]]
        events = np.insert(events, index + 40, events[index + 10 : index + 40])  # a retransmission

    expected, first_epochs, epoch, last_us = [], {}, 0, 0
    for event in events.tolist():
        epoch, last_us = epoch + (event[0] < last_us), event[0]
        if first_epochs.setdefault(event, epoch) == epoch:
            expected.append(event)
    assert len(expected) <= len(events) - 90
    assert reorder_packets(np.array_split(events, packet_count)) == sorted(expected)
