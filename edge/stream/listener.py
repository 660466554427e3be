"""Recognizes the words in a stream of event packets."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from edge.prediction import NOT_A_WORD, Prediction
from edge.recognizer import Recognizer
from edge.stream.encoding import FrameCache
from edge.stream.head_motion import HEAD_MOVED
from edge.stream.saving import save_utterance
from edge.stream.segmenter import DEFAULT_GAP_MS, Segment, Segmenter
from edge.stream.sources import feed_source
from tvta.data.files import UNCONFIRMED_DIRECTORY
from tvta.events import ReadOptions
from tvta.frontend.localization import RoiOption
from tvta.util.names import validate_name
from tvta.voxels import voxelize

MIN_REPORTED_LOSS = 0.005
HEAD_MOTION_THRESHOLD = 0.9  # the probability that a word needs if the head moved


class Listener:
    """Recognizes each word of a stream at its endpoint."""

    def __init__(
        self,
        recognizer: Recognizer,
        roi: RoiOption = None,
        every_ms: float | None = None,
        gap_ms: float = DEFAULT_GAP_MS,
        save: Path | str | None = None,
        *,
        rotate: int = 0,
        flip: str | None = None,
        invert_polarity: bool = False,
    ) -> None:
        """Raises `TvtaError` if a setting is out of range.

        A word ends after `gap_ms` without motion. With `every_ms`, continuous motion is classified at that interval.
        With `save`, each utterance is written to `save/<word>/`, or to `save/_unconfirmed/` if it is rejected.
        `roi` and the orientation options are those of `Recognizer.predict`.
        """
        self._recognizer, self._config = recognizer, recognizer.backend.voxel_config
        # Normalization depends on the whole word, so it rules out incremental encoding.
        self._frames = None if self._config.normalize else FrameCache(recognizer.backend)
        on_partial = self._encode_partial if self._frames else None
        options = ReadOptions(rotate=rotate, flip=flip, invert_polarity=invert_polarity)
        self._segmenter = Segmenter(
            self._config, roi, self._handle_segment, self._score_segment, on_partial, every_ms, gap_ms, options
        )
        self.warn = self._segmenter.warn
        self._predictions: WeakKeyDictionary[Segment, Prediction | None] = WeakKeyDictionary()
        self._words: list[Prediction] = []
        self._save_directory = None if save is None else Path(save)
        if self._save_directory:
            for word in recognizer.words:
                validate_name(word, "word")
            self._save_directory.mkdir(parents=True, exist_ok=True)

    def feed(self, packet: Any) -> list[Prediction]:
        """Process an array of events, and return the accepted words that ended in it."""
        self._segmenter.feed_packet(packet)
        return self._pop_words()

    def flush(self) -> list[Prediction]:
        """End the word in progress. Call this when the stream ends or stalls; more packets may follow."""
        self._segmenter.flush()
        return self._pop_words()

    def _pop_words(self) -> list[Prediction]:
        words, self._words = self._words, []
        return words

    def _encode_partial(self, segment: Segment) -> None:
        word = segment.localization.apply(segment.utterance.events, self._config)
        if self._frames and len(word):
            complete_frames = (segment.end_us - int(word.t_us.min())) // self._config.bin_us
            self._frames.encode_prefix(voxelize(word, self._config), complete_frames)

    def _score_segment(self, segment: Segment) -> float:
        if segment not in self._predictions:
            self._predictions[segment] = self._predict_segment(segment)
        prediction = self._predictions[segment]
        return prediction.probability if prediction and prediction.word else 0

    def _predict_segment(self, segment: Segment) -> Prediction | None:
        """None if the front end rejects it. People nod as they speak, so a model that knows negatives may override."""
        backend, (events, _, event_count) = self._recognizer.backend, segment.utterance
        reason = segment.localization.reason
        if reason and not (reason == HEAD_MOVED and backend.manifest.confidence.knows_non_words):
            return None
        word = segment.localization.apply(events, self._config)
        outputs = self._frames.infer(voxelize(word, self._config)) if self._frames else backend.recognize(word)
        prediction = self._recognizer.postprocess(outputs, replace(segment.localization, reason=None), event_count)
        return None if reason and prediction.probability < HEAD_MOTION_THRESHOLD else prediction

    def _handle_segment(self, segment: Segment) -> bool:
        self._score_segment(segment)
        prediction = self._predictions[segment]
        word = prediction.word if prediction else None
        if prediction and word:
            self._words.append(prediction)
        if prediction and prediction.lost >= MIN_REPORTED_LOSS and prediction.reason != NOT_A_WORD:
            self.warn("a word was too long for the model", f"{prediction.lost:.0%} of it came after the last frame")
        if self._save_directory:
            name = os.fsdecode((word or UNCONFIRMED_DIRECTORY).encode())  # UTF-8 under any locale
            prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{segment.localization.start_us // 1000}"
            stems = (f"{prefix}-{index}" for index in count())
            try:
                save_utterance(self._save_directory / name, stems, segment.utterance.events)
            except OSError as error:
                self.warn(f"cannot save utterances in {self._save_directory}", str(error.strerror))
        return bool(word)


def listen(
    listener: Listener,
    source: Path | str,
    *,
    columns: str | None = None,
    time_unit: str | None = None,
    stream: str | None = None,
    rotate: int = 0,
    flip: str | None = None,
    invert_polarity: bool = False,
) -> Iterator[Prediction]:
    """Yield the words of a recording, "udp://:PORT", "camera", "camera:SERIAL" or "-" (standard input).

    The options are those of `Recognizer.predict_file`; the orientation defaults to that of `listener`. If the source
    fails, raises `TvtaError` after yielding the words before the failure.
    """
    options = ReadOptions(columns, time_unit, stream, rotate, flip, invert_polarity)
    for _ in feed_source(listener._segmenter, source, options):
        yield from listener._pop_words()
