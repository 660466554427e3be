"""Events on standard input, as records or as a Prophesee RAW stream."""

import os
import select
import sys
from collections.abc import Iterator
from itertools import chain

import numpy as np

from edge.stream.sources.records import POLL_TIMEOUT_S, RECORD, SourceItems, is_invalid_record
from tvta.errors import TvtaError
from tvta.io.raw import RawDecoder
from tvta.util.log import WarningAggregator

READ_BYTES = 1 << 20
MAX_INVALID_RECORDS = 16  # per read; more mean another format, if they are also the majority
TRUNCATED = "standard input ended {} bytes into a record"
FORMATS = f"{RECORD.itemsize}-byte records of t (uint64 µs), x and y (uint16) and on (a byte), or RAW with its header"


def read_stdin_packets(warn: WarningAggregator) -> SourceItems:
    if sys.stdin is None or sys.stdin.closed:
        raise TvtaError("standard input is closed; pipe events into it, or name another source")
    chunks, head = _read_chunks(), b""
    while len(head) < RECORD.itemsize:
        if (data := next(chunks, None)) is None:
            raise TvtaError(f"no events came on standard input, which must contain {FORMATS}")
        head += data
        yield None
    # A record's timestamp may also start with "% ", but its last byte is 0 or 1.
    is_raw = head.startswith(b"% ") and head[RECORD.itemsize - 1] > 1
    yield from (_decode_raw if is_raw else _decode_records)(chain([head], chunks), warn)


def _read_chunks() -> Iterator[bytes]:
    """An empty chunk is a timeout."""
    while True:
        if not select.select([sys.stdin], [], [], POLL_TIMEOUT_S)[0]:
            yield b""
        elif data := os.read(sys.stdin.fileno(), READ_BYTES):
            yield data
        else:
            return


def _decode_raw(chunks: Iterator[bytes], warn: WarningAggregator) -> SourceItems:
    decoder = RawDecoder()
    for data in chunks:
        sensor, outlier_count = decoder.sensor, decoder.outlier_count
        events = decoder.decode_bytes(data)
        if decoder.sensor != sensor:
            yield decoder.sensor
        if decoder.outlier_count > outlier_count:
            warn("skipped events outside the sensor", count=decoder.outlier_count - outlier_count)
        yield events
    if decoder.pending_bytes:
        warn(TRUNCATED.format(len(decoder.pending_bytes)))


def _decode_records(chunks: Iterator[bytes], warn: WarningAggregator) -> SourceItems:
    remainder = b""
    for chunk in chunks:
        data = remainder + chunk
        records = np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)
        remainder, is_invalid = data[records.nbytes :], is_invalid_record(records)
        if invalid_count := int(np.count_nonzero(is_invalid)):
            if invalid_count > max(MAX_INVALID_RECORDS, len(records) // 2):
                raise TvtaError(f"standard input must contain {FORMATS}; pass any other recording by its path")
            warn("skipped invalid records", count=invalid_count)
            records = records[~is_invalid]
        yield records
    if remainder:
        warn(TRUNCATED.format(len(remainder)))
