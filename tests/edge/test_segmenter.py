"""Segmentation of streams into utterances, without a model."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.clips import apply_flicker, merge_events, split_into_packets
from edge.stream import history
from edge.stream.segmenter import Segmenter
from tests.edge.streams import (
    CONFIG,
    DAVIS,
    END,
    VGA,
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
from tvta.events import ReadOptions, as_events
from tvta.frontend.endpoints import EDGE_BINS, TIME_BIN_US

STREAM = make_speech()
EDGE_MS = EDGE_BINS * TIME_BIN_US / 1000  # the maximum that high noise adds to a word


@pytest.fixture(scope="module")
def baseline():
    return SegmentCollector(STREAM)


def test_clean_stream_gives_all_words_without_warnings(baseline):
    assert_spans(baseline.words)
    assert not baseline.warnings


@settings(max_examples=6)
@given(st.integers(2, 3000), st.integers(0, 99))
def test_segments_are_independent_of_packet_sizes(baseline, packets, seed):
    boundaries = np.sort(np.random.default_rng(seed).integers(0, len(STREAM), packets - 1))
    result = SegmentCollector(*np.split(STREAM, boundaries))
    assert result.words == baseline.words and result.list_events() == baseline.list_events()


@pytest.mark.parametrize("gap_ms", [100, 200, 600])
def test_endpoint_follows_min_trailing_silence(gap_ms):
    def count_words(wait_ms):
        return len(SegmentCollector(select_between(STREAM, 0, WORDS[0][1] + wait_ms), flush=False, gap_ms=gap_ms).words)

    assert (count_words(gap_ms - 10), count_words(gap_ms + 40)) == (0, 1)


@pytest.mark.parametrize("start_ms", [0, 200])
@pytest.mark.parametrize("background", ["quiet", "noise", "hot pixels", "large sensor"])
def test_first_word_is_emitted_without_warm_up(start_ms, background):
    spans = [(start_ms, start_ms + 300), (start_ms + 600, start_ms + 900)]
    noise = {
        "quiet": make_noise((0, 1500), 0.05),
        "noise": merge_events(make_noise((0, 1500), 0.5), make_noise((0, 1500), 1.5, (50, 60))),
        "hot pixels": make_event_array(np.arange(0, 1_500_000, 250), 30, 90, 1),
        "large sensor": make_noise((0, 1500), 0.1, DAVIS),
    }[background]
    mouth = ((170, 190), 40) if background == "large sensor" else ()
    stream = merge_events(noise, *(make_lips(ms, *mouth) for ms in spans))
    for count, (_, end_ms) in enumerate(spans, 1):
        assert_spans(SegmentCollector(select_between(stream, 0, end_ms + 260), flush=False).words, spans[:count])


def test_words_are_segmented_without_noise_events():
    assert_spans(SegmentCollector(*split_into_packets(make_speech(pixel_hz=0), 10_000)).words)


def test_events_outside_roi_advance_clock():
    inside, outside = (
        merge_events(make_lips((1500, 2000)), make_noise((0, 2000), 0.05)),
        make_blob((2000, 2400), 500, (250, 60), (50, 50)),
    )
    assert_spans(SegmentCollector(inside, outside, roi=(0, 0, 128, 128), flush=False).words, [(1500, 2000)])


@pytest.mark.parametrize("end_ms", [1000, END])
def test_empty_roi_warns_once(end_ms, capsys):
    assert not SegmentCollector(select_between(STREAM, 0, end_ms), roi=(200, 0, 50, 50)).words
    assert capsys.readouterr().err.count("no events inside the region 200,0,50,50") == 1


@pytest.mark.parametrize("mains_hz", [50, 60, 100, 120])
@pytest.mark.parametrize("lit_size", [(128, 128), (70, 128)], ids=["all", "one side"])
def test_flicker_preserves_words(mains_hz, lit_size):
    assert_spans(SegmentCollector(make_speech(apply_flicker(make_noise((0, END), 0.5, lit_size), mains_hz))).words)


def test_high_noise_preserves_words_and_warns_once(capsys):
    assert_spans(SegmentCollector(make_speech(pixel_hz=10)).words, within_ms=EDGE_MS)
    assert capsys.readouterr().err.count("the noise may hide words") == 1


@pytest.mark.parametrize("pixel_hz", [0.5, 3])
def test_noise_steps_preserve_words(pixel_hz):
    assert_spans(
        SegmentCollector(make_speech(make_noise((2400, 4300), pixel_hz), make_noise((6400, 9000), pixel_hz))).words,
        within_ms=EDGE_MS,
    )


def test_noise_gives_no_segment():
    segments, steps = [], enumerate([0.05, 2, 0.01, 0.3, 10, 0.05])
    segmenter = Segmenter(CONFIG, None, segments.append)
    for index, pixel_hz in steps:
        segmenter.feed_packet(make_noise((5000 * index, 5000 * index + 5000), pixel_hz))
    assert not segments


def test_hot_pixels_and_uneven_noise_preserve_words_after_packet_loss():
    hot = [make_event_array(np.arange(0, 1000 * END, step), 30 + step // 40, 90, 1) for step in (500, 1000, 3000)]
    stream = make_speech(*hot, make_noise((0, END), 1.5, (50, 60)))
    assert_spans(SegmentCollector(stream).words)
    assert_spans(SegmentCollector(select_between(stream, 0, 4650), select_between(stream, 5380, END)).words)


RANDOM_PACKETS = st.tuples(
    st.sampled_from([0, 900, 2000, 2300, 7000, 10**9]),  # start
    st.sampled_from([1, 30, 600, 2500]),  # duration
    st.sampled_from([1, 20, 3000]),  # event count
    st.sampled_from([(0, 0), (1, 40), (64, 20), (4000, 4000)]),  # size
)


@settings(max_examples=30)
@given(
    st.lists(RANDOM_PACKETS, max_size=6), st.sampled_from([None, "auto", (0, 0, 128, 128)]), st.sampled_from([None, 50])
)
def test_segmenter_recovers_from_arbitrary_packets(specifications, roi, every_ms):
    blobs = [
        make_blob((start, start + ms), count, np.add(size, 10) / 2, size) for start, ms, count, size in specifications
    ]
    packets = [as_events(blob, ReadOptions(time_unit="us")) for blob in blobs]
    speech, offset_ms = select_between(STREAM, 0, 4000), 2 * 10**9
    speech["t"] += 1000 * offset_ms
    words = SegmentCollector(*packets, speech, roi=roi, every_ms=every_ms, on_partial=bool).words
    assert all(word.start_us < word.end_us for word in words)
    assert_spans([word for word in words if word.start_us > 1000 * offset_ms], np.add(WORDS[:2], offset_ms))


def test_motion_outside_crop_and_lighting_changes_give_no_word():
    edge = make_blob((2000, 2500), 6000, (64, 9), (90, 16))
    assert not SegmentCollector(
        merge_events(make_noise((0, 9000), 0.05), edge, make_noise((4000, 4300), 20), make_noise((6000, 6020), 200))
    ).words


def make_multi_burst_utterance(seed):
    """Three or four bursts with little motion between them, then 1 s of weak motion, in uneven noise."""
    rng, center = np.random.default_rng(seed), (320, 280)
    start = now = int(rng.integers(400, 1000))
    peak = rng.uniform(300, 900)
    parts = [make_noise((0, 3000), 0.04, VGA), make_noise((0, 3000), 0.5, (150, 480))]
    for fraction in rng.permutation([1, 0.7, 0.5, 0.6][: rng.integers(3, 5)]):
        end = now + int(rng.integers(100, 170))
        parts.append(make_lips((now, end), center, 250, fraction * peak))
        now = end + int(rng.integers(60, 230))
    parts.append(make_lips((start, end), center, 250, 0.03 * peak))
    parts.append(make_lips((end, min(3000, end + 1000)), center, 250, 0.05 * peak))
    for after in (int(rng.integers(200, 400)), int(rng.integers(550, 800))):
        parts.append(make_lips((end + after, end + after + 120), center, 250, 0.15 * peak))
    return merge_events(*parts), start, end


@pytest.mark.parametrize("seed", range(6))
def test_multi_burst_utterance_gives_one_word(seed):
    events, start_ms, end_ms = make_multi_burst_utterance(seed)
    (word,) = SegmentCollector(events, roi=(70, 30, 500, 500) if seed % 2 else None).words
    assert abs(word.start_us / 1000 - start_ms) < 100 and word.end_us / 1000 >= min(end_ms, start_ms + 1150)


def test_silence_ends_refractory_period():
    stream = merge_events(
        make_noise((0, 4000), 0.05), make_lips((1500, 2000), per_ms=60), make_lips((2350, 2800), per_ms=6)
    )
    assert_spans(SegmentCollector(stream).words, [(1500, 2000), (2350, 2800)])


def test_overrun_warns_and_preserves_next_word(capsys):
    bursts = [make_lips((start, start + 150)) for start in range(1000, 8000, 250)]
    assert_spans(
        SegmentCollector(merge_events(make_noise((0, 10_000), 0.05), *bursts, make_lips((8600, 9100)))).words,
        [(8600, 9100)],
    )
    assert "motion that lasted over 3 s" in capsys.readouterr().err


@pytest.mark.parametrize("every_ms", [10, 400, 5000])
def test_sliding_window_emits_each_word_once(every_ms):
    assert_spans(SegmentCollector(make_speech(pixel_hz=0.3), every_ms=every_ms).words)
    assert (
        len(
            SegmentCollector(merge_events(make_noise((0, 5000), 0.3), make_lips((2000, 3500))), every_ms=every_ms).words
        )
        == 1
    )
    assert not SegmentCollector(make_noise((0, 5000), 1), every_ms=every_ms).words


def test_sliding_window_splits_continuous_motion():
    bursts = [make_lips((start, start + 150)) for start in range(2000, 8200, 250)]
    words = SegmentCollector(merge_events(make_noise((0, 9000), 0.05), *bursts), every_ms=100).words
    assert len(words) == 5 and all(one.end_us <= after.start_us for one, after in pairwise(words))


@pytest.mark.parametrize(
    ("second_ms", "min_ms", "expected"),
    [
        ((2100, 2400), 600, [(1500, 2400)]),
        ((2100, 2400), 0, [(1500, 1800), (2100, 2400)]),  # each half is a word
        ((2300, 2600), 600, []),  # too long a hold
        ((2100, 2900), 1000, []),  # too long for the model
    ],
)
def test_rejected_halves_are_joined(second_ms, min_ms, expected):
    words = []

    def handle_segment(segment):  # a model that accepts only words of at least `min_ms`
        is_word = segment.localization.end_us - segment.localization.start_us >= 1000 * min_ms
        words.extend([segment.localization] * is_word)
        return is_word

    Segmenter(CONFIG, None, handle_segment).feed_packet(
        merge_events(make_noise((0, 4000), 0.05), make_lips((1500, 1800)), make_lips(second_ms))
    )
    assert_spans(words, expected)


@pytest.mark.parametrize(("joined_score", "expected"), [(0.9, (1500, 2400)), (0.6, (2100, 2400))])
def test_accepted_second_half_yields_to_more_probable_join(joined_score, expected):
    def score_segment(segment):
        if segment.end_us < 2_000_000:
            return 0
        return joined_score if segment.localization.start_us < 2_000_000 else 0.7

    def handle_segment(segment):
        words.extend([segment.localization] if score_segment(segment) else [])
        return bool(score_segment(segment))

    words, stream = [], merge_events(make_noise((0, 4000), 0.05), make_lips((1500, 1800)), make_lips((2100, 2400)))
    Segmenter(CONFIG, None, handle_segment, score_segment).feed_packet(stream)
    assert_spans(words, [expected])


@pytest.mark.parametrize("is_clock_stuck", [False, True])
def test_memory_is_bounded(monkeypatch, is_clock_stuck):
    monkeypatch.setattr(history, "MAX_EVENTS", 50_000)
    monkeypatch.setattr("edge.stream.segmenter.MAX_PENDING_EVENTS", 50_000)
    segmenter, packet, allocated = Segmenter(CONFIG, None, bool), make_noise((0, 100), 20), []
    tracemalloc.start()
    for _ in range(120):
        segmenter.feed_packet(packet)
        packet["t"] = 100_000 if is_clock_stuck else packet["t"] + 100_000
        allocated.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(allocated[80:]) < max(allocated[:60]) + 200_000 < 12_000_000  # all the events would be 67 MB


def test_gain_compensates_for_subsampling(monkeypatch):
    monkeypatch.setattr(history, "MAX_EVENTS", 20_000)
    (segment,) = SegmentCollector(
        merge_events(make_noise((0, 2500), 0.05), make_lips((1500, 2000), per_ms=100))
    ).segments
    assert segment.utterance.stride > 1 and len(
        segment.localization.apply(segment.utterance.events, CONFIG)
    ) == pytest.approx(50_000, rel=0.03)
