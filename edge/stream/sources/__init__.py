"""Feeds a segmenter from a file, a UDP port, standard input or a camera."""

import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from edge.stream.motion import WARM_UP_BINS
from edge.stream.segmenter import Segmenter
from edge.stream.sources.camera import read_camera_packets
from edge.stream.sources.records import POLL_TIMEOUT_S, SourceItems
from edge.stream.sources.stdin import read_stdin_packets
from edge.stream.sources.udp import read_udp_packets
from tvta.errors import TvtaError, error_context
from tvta.events import EventReader, ReadOptions
from tvta.io import read_recording
from tvta.parsing.orientation import SensorSize
from tvta.util.log import WarningAggregator

STALL_TIMEOUT_S = 1.5  # a shorter pause may be a network delay inside a word
WARNING_TIMEOUT_S = 3
STDIN = "-"


def is_live(source: Path | str) -> bool:
    return isinstance(source, str) and (source == STDIN or source.partition(":")[0] in ("udp", "camera"))


def feed_source(segmenter: Segmenter, source: Path | str, options: ReadOptions) -> Generator[None, None, None]:
    """Yield after each packet or timeout, and after the final flush, which also precedes any `TvtaError`."""
    default_options = segmenter.advisor.options
    segmenter.advisor.options = options = _merge_orientation(options, default_options)
    try:
        with error_context(source):
            yield from (_feed_live_source if is_live(source) else _feed_file)(segmenter, str(source), options)
            segmenter.flush()
        yield
    except TvtaError:
        segmenter.flush()
        yield
        raise
    finally:
        segmenter.advisor.options, segmenter.min_stream_length = default_options, 0
        segmenter.warn.log_summary()


def _merge_orientation(options: ReadOptions, defaults: ReadOptions) -> ReadOptions:
    for name in ("rotate", "flip", "invert_polarity"):
        value, default = getattr(options, name), getattr(defaults, name)
        if value and default and value != default:
            raise TvtaError(f"{name}={value!r} conflicts with the listener's {name}={default!r}; pass only one")
        options = replace(options, **{name: value or default})
    return options


def _feed_file(segmenter: Segmenter, path: str, options: ReadOptions) -> Iterator[None]:
    segmenter.min_stream_length = WARM_UP_BINS  # a file has no latency, and may be a single clip
    for events in read_recording(path, options, salvage=True):
        segmenter.feed_events(events)
        yield


def _feed_live_source(segmenter: Segmenter, source: str, options: ReadOptions) -> Iterator[None]:
    if options.columns or options.stream:
        raise TvtaError("--columns and --stream are for recordings; a live source has a fixed format")
    options = replace(options, time_unit=options.time_unit or "us")
    reader, last_event_s = EventReader(options), time.monotonic()
    for packet in _read_live_packets(source, segmenter.warn):
        silence_s = time.monotonic() - last_event_s
        if isinstance(packet, SensorSize):
            reader = EventReader(options, packet)
        elif packet is not None and len(packet):
            segmenter.feed_events(reader.read(packet))
            last_event_s, silence_s = time.monotonic(), 0
        elif silence_s >= STALL_TIMEOUT_S:  # the stream's own clock has stopped, so it cannot end the word
            segmenter.flush()
        elif silence_s >= POLL_TIMEOUT_S:
            segmenter.reorder_buffer.clear_duplicate_window()
        message = f"no events received from {source} for {WARNING_TIMEOUT_S} s; still listening"
        segmenter.warn.update_condition(message, silence_s >= WARNING_TIMEOUT_S)
        yield
    reader.finish()


def _read_live_packets(source: str, warn: WarningAggregator) -> SourceItems:
    scheme, _, serial = source.partition(":")
    if scheme == "udp":
        return read_udp_packets(source, warn)
    return read_camera_packets(serial or None, warn) if scheme == "camera" else read_stdin_packets(warn)
