"""Reading intervals of a long recording, in memory that does not grow with its length."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tvta.errors import TvtaError
from tvta.events import NO_EVENTS, Events, ReadOptions
from tvta.frontend.utterance import MAX_EVENTS, Utterance, collect_utterance
from tvta.io import read_recording

Interval = tuple[int, int]  # in microseconds; the end is exclusive


def read_sorted_chunks(path: Path, options: ReadOptions) -> Iterator[Events]:
    """The recording's chunks, each sorted by time. A truncated file gives its readable part."""
    for chunk in read_recording(path, options, salvage=True):
        is_sorted = (chunk.t_us[1:] >= chunk.t_us[:-1]).all()
        yield chunk if is_sorted else chunk[chunk.t_us.argsort(kind="stable")]


def read_intervals(
    path: Path, options: ReadOptions, chunk_starts_us: Sequence[int], intervals: Sequence[Interval]
) -> Iterator[Utterance]:
    """The events of each of `intervals`, in one pass. They are sorted by start, and may overlap.

    `chunk_starts_us` is the first time in each chunk of `read_sorted_chunks`, from an earlier pass.
    """
    # Chunks need not be in order, so an interval is complete only when no later chunk starts before its end.
    later_starts_us = np.array([*chunk_starts_us[1:], np.iinfo(np.int64).max])
    watermarks_us = np.minimum.accumulate(later_starts_us[::-1])[::-1]
    pending = deque(_IntervalBuffer(*interval) for interval in intervals)
    for chunk, watermark_us in zip(read_sorted_chunks(path, options), watermarks_us, strict=False):
        for buffer in pending:
            if buffer.start_us > chunk.t_us[-1]:
                break
            buffer.add_chunk(chunk)
        while pending and pending[0].end_us <= watermark_us:
            yield pending.popleft().build_utterance()
        if not pending:
            return
    raise TvtaError("became shorter while it was read; try again")


@dataclass
class _IntervalBuffer:
    """The events of one interval so far, subsampled as by `collect_utterance`."""

    start_us: int
    end_us: int
    parts: list[Events] = field(default_factory=list)
    stride: int = 1
    total: int = 0

    def add_chunk(self, chunk: Events) -> None:
        start, stop = chunk.t_us.searchsorted([self.start_us, self.end_us]).tolist()
        offset = -self.total % self.stride  # up to the interval's next multiple of the stride
        self.parts.append(chunk[np.arange(start + offset, stop, self.stride)])
        self.total += stop - start
        if self.total > self.stride * MAX_EVENTS:
            subsampled = collect_utterance(self.parts)
            self.parts, self.stride = [subsampled.events], self.stride * subsampled.stride

    def build_utterance(self) -> Utterance:
        return Utterance(Events.concatenate(self.parts or [NO_EVENTS]), self.stride, self.total)
