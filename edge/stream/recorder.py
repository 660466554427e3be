"""Prompts a speaker for words, and saves each utterance for `tvta data import`."""

import os
import random
import select
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import numpy as np

from edge.stream.saving import save_utterance
from edge.stream.segmenter import Segment, Segmenter
from edge.stream.sources import STDIN, feed_source, is_live
from tvta.data.dataset import NEGATIVE_DIRECTORY
from tvta.errors import TvtaError
from tvta.events import Events, ReadOptions, load_npy
from tvta.frontend.localization import RoiOption
from tvta.settings.voxels import VoxelConfig
from tvta.util.log import log_info
from tvta.util.names import normalize_name, validate_name

MAX_TAKES = 10_000
FINAL_REDO_TIMEOUT_S = 3
MIN_MATCHING_EVENTS = 100  # with equal timestamps, for two utterances to be the same
RECORDER_CONFIG = VoxelConfig(frames=100)  # utterances are saved uncropped, so this only limits their length


def record_takes(
    source: Path | str,
    words: Sequence[str],
    takes: int,
    speaker: str,
    out: Path | str,
    roi: RoiOption = None,
    *,
    columns: str | None = None,
    time_unit: str | None = None,
    stream: str | None = None,
    rotate: int = 0,
    flip: str | None = None,
    invert_polarity: bool = False,
) -> int:
    """Prompt until `out/<word>/<speaker>/` has `takes` recordings of each word, the source ends, or Ctrl-C.

    Returns the number of recordings in those directories. Raises `TvtaError` if a name is invalid, or if the source
    fails or replays an utterance that is already saved. Every completed recording is on disk by then.
    """
    options = ReadOptions(columns, time_unit, stream, rotate, flip, invert_polarity)
    schedule = PromptSchedule(words, takes, speaker, Path(out))
    with suppress(KeyboardInterrupt):
        if schedule.count_missing():
            RecordingSession(schedule, roi, source).record_source(options)
    recording_count = schedule.recount_recordings()
    if missing_count := schedule.count_missing():
        advice = "the same command resumes" if is_live(source) else "resume with another recording"
        log_info(f"{missing_count} takes are still to record; {advice}")
    return recording_count


class PromptSchedule:
    """The order of prompts. It depends only on the recordings on disk, so a session can resume."""

    def __init__(self, words: Sequence[str], takes: int, speaker: str, out: Path) -> None:
        if not words or not 1 <= takes <= MAX_TAKES:
            raise TvtaError(f"--words must name at least one word, and --takes be from 1 to {MAX_TAKES}")
        validate_name(speaker, "speaker")
        for word in words:
            validate_name(word, "word")
        if len({normalize_name(word).casefold() for word in words}) < len(words):
            raise TvtaError("--words names a word twice")
        out.mkdir(parents=True, exist_ok=True)
        self.total, self._takes, self._speaker = takes * len(words), takes, speaker
        self.directories = {word: out / word / speaker for word in words}
        self.recount_recordings()
        self._existing_spans = _read_time_spans([directory / speaker for directory in out.iterdir()])

    def recount_recordings(self) -> int:
        self.counts = {word: len(list(directory.glob("[!.]*.npy"))) for word, directory in self.directories.items()}
        return sum(self.counts.values())

    def count_missing(self) -> int:
        return sum(max(0, self._takes - recorded) for recorded in self.counts.values())

    def get_next_word(self) -> str | None:
        """Each round is a new permutation of the words, so that no word correlates with time or with a neighbor."""
        round_index = min(self.counts.values())
        order = sorted(self.counts)
        random.Random(f"{self._speaker} {round_index}").shuffle(order)
        return min(order, key=self.counts.__getitem__) if round_index < self._takes else None

    def find_existing_copy(self, events: Events) -> Path | None:
        """The recording from an earlier session that has the same timestamps where it overlaps `events`, if any."""
        t_us = np.sort(events.t_us)
        for path, (first_us, last_us) in self._existing_spans.items():
            start_us, end_us = max(first_us, t_us[0]), min(last_us, t_us[-1])
            if start_us < end_us and path.exists():
                saved, new = (times[(times > start_us) & (times < end_us)] for times in (load_npy(path)["t"], t_us))
                if len(new) >= MIN_MATCHING_EVENTS and np.array_equal(saved, new):
                    return path
        return None


def _read_time_spans(directories: list[Path]) -> dict[Path, tuple[int, int]]:
    spans = {}
    for path in (path for directory in directories for path in directory.glob("*.npy")):
        with suppress(ValueError, IndexError):  # not written by the recorder
            spans[path] = tuple(load_npy(path)["t"][[0, -1]].tolist())
    return spans


class Keyboard:
    """Detects Enter on standard input. Available only with a camera or UDP source."""

    def __init__(self, source: Path | str) -> None:
        self.is_open = False
        with suppress(OSError, ValueError):  # standard input may be closed, or not a file, as in a notebook
            self.is_open = bool(is_live(source) and source != STDIN and sys.stdin and sys.stdin.fileno() >= 0)

    def poll_enter(self, timeout_s: float = 0) -> bool:
        if not (self.is_open and select.select([sys.stdin], [], [], timeout_s)[0]):
            return False
        data = os.read(sys.stdin.fileno(), 1 << 12)
        self.is_open = bool(data)
        return b"\n" in data


class RecordingSession:
    def __init__(self, schedule: PromptSchedule, roi: RoiOption, source: Path | str) -> None:
        self._schedule, self._source, self._keyboard = schedule, source, Keyboard(source)
        self._segmenter = Segmenter(RECORDER_CONFIG, roi, self._handle_segment)
        self._prompt: str | None = None
        self._last_saved: tuple[str, Path] | None = None
        self._redo_us: int | None = None  # the stream's time at the last Enter
        self._error: TvtaError | None = None

    def record_source(self, options: ReadOptions) -> None:
        log_info("Say each word once, then keep still." + " Enter repeats the last word." * self._keyboard.is_open)
        self._show_next_prompt()
        with closing(feed_source(self._segmenter, self._source, options)) as steps:
            for _ in steps:
                if self._error:
                    raise self._error
                if not self._prompt and self._keyboard.is_open:
                    log_info(f"That was the last. Enter within {FINAL_REDO_TIMEOUT_S} s redoes it.")
                if self._keyboard.poll_enter(0 if self._prompt else FINAL_REDO_TIMEOUT_S):
                    self._discard_last_recording()
                if not self._prompt:
                    return

    def _show_next_prompt(self) -> None:
        self._prompt, total = self._schedule.get_next_word(), self._schedule.total
        self._segmenter.scene.requires_mouth = self._prompt != NEGATIVE_DIRECTORY
        if self._prompt:
            log_info(f"[{total - self._schedule.count_missing() + 1}/{total}] Say: {self._prompt}")

    def _handle_segment(self, segment: Segment) -> bool:
        word, localization = self._prompt, segment.localization
        if not word or self._error:
            return False
        if localization.reason and word != NEGATIVE_DIRECTORY:
            log_info(f"  not kept: {localization.reason}")
            return False
        redo_us, self._redo_us = self._redo_us, None
        if redo_us is not None and localization.start_us < redo_us <= segment.end_us + 1_000_000:
            return True  # it answers the prompt that Enter withdrew
        events = self._segmenter.get_padded_events(segment)
        if copy := self._schedule.find_existing_copy(events):
            # The prompts have advanced since, so the replayed utterances would be saved under other words.
            self._error = TvtaError(f"{self._source}: already recorded, as {copy}; pass new events, or a new --out")
            return False
        path = save_utterance(self._schedule.directories[word], count(self._schedule.counts[word]), events)
        self._schedule.counts[word] += 1
        self._last_saved = word, path
        log_info(f"  kept {(localization.end_us - localization.start_us) / 1e6:.2f} s as {path}")
        self._show_next_prompt()
        return True

    def _discard_last_recording(self) -> None:
        if not self._last_saved:
            log_info("  there is no recording to repeat")
            return
        word, path = self._last_saved
        path.unlink(missing_ok=True)
        self._schedule.counts[word] -= 1
        log_info(f"  discarded {path}")
        self._last_saved, self._redo_us = None, self._segmenter.now_us
        self._show_next_prompt()
