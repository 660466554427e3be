"""Prophesee RAW files and byte streams: a text header, then EVT words."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tvta.errors import TruncatedFileError, TvtaError
from tvta.events import NO_EVENTS, Events, ReadOptions, Roi
from tvta.io.evt import EVT2, EVT3, EVT21, EVT21_LEGACY, STATE_SIZE, UNKNOWN, Encoding, decode_words
from tvta.parsing.orientation import SensorSize
from tvta.util.log import log_warning_once

CHUNK_BYTES = 1 << 19
MAX_SENSOR = SensorSize(2048, 2048)  # coordinates have 11 bits
ENCODINGS = {"EVT2": EVT2, "EVT21": EVT21, "EVT3": EVT3}
LEGACY_SYSTEM_IDS = range(1, 0x37)  # these systems swap the halves of an EVT 2.1 word
# Older headers have no "% end" line. A TIME_HIGH word may start with "% ", but then contains a non-ASCII byte.
HEADER = re.compile(rb"(?:% (?!end\s)(?!.?[\x80-\xff])[\t\r -\xff]*\n)*(?P<end>% end[ \r]*\n)?")
INCOMPLETE_LINE = re.compile(rb"%?|% [\t\r -\xff]{0,4096}")


class RawDecoder:
    """Decodes one stream of bytes, split at any offsets. The stream starts with a header unless `encoding` is given."""

    def __init__(self, encoding: Encoding | None = None, sensor: SensorSize | None = None) -> None:
        self.sensor = sensor  # as declared
        self.outlier_count = 0  # of the events that were dropped for being outside the sensor
        self.pending_bytes = b""  # an incomplete header or word
        self._encoding = encoding
        self._time_origin_us = 0
        self._state = np.full(STATE_SIZE, UNKNOWN, np.int64)

    def decode_bytes(self, data: bytes) -> Events:
        """The events that `data` completes, possibly none. Raises `TvtaError` for an invalid header."""
        data = self.pending_bytes + data
        if self._encoding is None:
            header = HEADER.match(data)
            assert header
            if not header["end"] and INCOMPLETE_LINE.fullmatch(data, header.end()):
                self.pending_bytes = data
                return NO_EVENTS
            self._encoding, self.sensor, self._time_origin_us = _parse_header(header[0].decode(errors="replace"))
            data = data[header.end() :]
        self.pending_bytes = data[len(data) - len(data) % self._encoding.word_bytes :]
        events = decode_words(data, self._encoding, self._state)
        if self._time_origin_us:
            events.t_us[:] += self._time_origin_us
        region = Roi(0, 0, *(self.sensor or MAX_SENSOR))
        if not len(events) or region.contains(events.compute_bounds().box):
            return events
        is_inside = events.is_inside(region)
        self.outlier_count += int(np.count_nonzero(~is_inside))
        return events[is_inside]

    def log_outliers(self, source: Path | str) -> None:
        if self.outlier_count:
            log_warning_once(f"{source}: dropped {self.outlier_count:,} events that are outside the sensor")


def read_raw(path: Path, options: ReadOptions) -> Iterator[Events | SensorSize]:
    decoder = RawDecoder()
    with path.open("rb") as file:
        while data := file.read(CHUNK_BYTES):
            events = decoder.decode_bytes(data)
            if decoder.sensor:
                yield decoder.sensor
            yield events
    decoder.log_outliers(path)
    if decoder.pending_bytes and not HEADER.fullmatch(decoder.pending_bytes):
        raise TruncatedFileError("truncated in the middle of an event")


def _parse_header(header: str) -> tuple[Encoding, SensorSize | None, int]:
    """The encoding, the sensor's size, and the time origin in microseconds, which faery writes as `t0`."""
    fields = dict(re.findall(r"^% (\S+)[ \t]+(.*\S)", header, re.MULTILINE))
    name, _, parameters = fields.get("format", "EVT" + fields.get("evt", "")).partition(";")
    fields |= dict(re.findall(r"(\w+)=([^;]*)", parameters))
    if name == "EVT":
        raise TvtaError("not a Prophesee RAW recording: its header has no '% format' or '% evt' line")
    encoding = ENCODINGS.get(name.upper().removesuffix(".0").replace(".", ""))
    if encoding is None:
        raise TvtaError(f"the {name} encoding is not supported; convert the file with `metavision_file_to_dat -i FILE`")
    numbers = {key: int(value) for key, value in fields.items() if re.fullmatch(r"[0-9]{1,18}", value)}
    default_endianness = "legacy" if numbers.get("system_ID") in LEGACY_SYSTEM_IDS else "little"
    if encoding == EVT21 and fields.get("endianness", default_endianness) == "legacy":
        encoding = EVT21_LEGACY
    geometry = fields.get("geometry") or f"{numbers.get('width')}x{numbers.get('height')}"
    size = re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", geometry)
    return encoding, SensorSize(int(size[1]), int(size[2])) if size else None, numbers.get("t0", 0)
