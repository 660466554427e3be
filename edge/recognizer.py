"""End-to-end recognition, from raw events to a word."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from edge.backend import Backend, DecoderOutputs
from edge.bundle import Bundle
from edge.gpu import has_tensorrt, require_tensorrt
from edge.prediction import LOW_CONFIDENCE, NOT_A_WORD, Candidate, Prediction
from edge.spikes import count_spikes
from edge.threads import map_in_parallel
from tvta.errors import TvtaError, error_context
from tvta.events import ReadOptions
from tvta.frontend.localization import Localization, RoiOption, localize_word
from tvta.frontend.orientation import suggest_orientation
from tvta.frontend.utterance import Utterance, as_utterance, read_utterance
from tvta.text.visemes import decode_visemes
from tvta.util.interrupts import defer_interrupts

DEFAULT_TOP = 3
MAX_SUGGESTIONS = 100  # per `predict_many` call, because a prediction's suggestion keeps its events in memory


class Recognizer:
    """Recognizes one word per utterance with an exported bundle, or gives the reason for rejecting the utterance."""

    def __init__(
        self,
        bundle: Path | str,
        backend: str = "auto",
        threads: int | None = None,
        threshold: float | None = None,
        top: int = DEFAULT_TOP,
    ) -> None:
        """Open `bundle`. Raises `TvtaError` if it is damaged, or if the backend cannot run.

        `backend` is "cpu", "tensorrt", or "auto" for TensorRT if it is installed. `threads` limits the CPU threads
        (default: one per core). A word with a probability below `threshold` (default: the bundle's) is rejected.
        A prediction lists `top` candidates.
        """
        if not (threshold is None or 0 <= threshold <= 1) or top < 1 or not (threads is None or threads >= 1):
            raise TvtaError("--threshold must be from 0 to 1, and --top and --threads at least 1")
        self.backend = open_backend(Bundle.open(bundle), backend, threads)
        self.words, self.top = self.backend.words, top
        self.threshold = self.backend.manifest.confidence.threshold if threshold is None else threshold

    def predict(
        self,
        events: Any,
        roi: RoiOption = None,
        *,
        columns: str | None = None,
        time_unit: str | None = None,
        rotate: int = 0,
        flip: str | None = None,
        invert_polarity: bool = False,
    ) -> Prediction:
        """Recognize one utterance of at most 60 s. Raises `TvtaError` if `events` is invalid.

        `events` is a NumPy array or, for TensorRT, any array with a `__cuda_array_interface__`. `roi` is the mouth's
        region as (x, y, width, height), or "auto" to detect it, which is the default on a sensor larger than the
        model's. The keyword-only parameters are those of `tvta.read_events`. `roi` applies after `rotate` and `flip`.
        """
        options = ReadOptions(columns, time_unit, None, rotate, flip, invert_polarity)
        return self._predict(as_utterance(self.backend.to_host(events), options), roi, options)

    def predict_many(
        self,
        takes: Iterable[Any],
        roi: RoiOption = None,
        *,
        columns: str | None = None,
        time_unit: str | None = None,
        rotate: int = 0,
        flip: str | None = None,
        invert_polarity: bool = False,
    ) -> list[Prediction]:
        """`predict` each event array of `takes`, one per core, in order. An error message gives the array's index."""
        options = ReadOptions(columns, time_unit, None, rotate, flip, invert_polarity)
        front_end_lock = threading.Lock()  # concurrent front ends would only contend for the GIL

        def copy_events(index: int, events: Any) -> tuple[int, Utterance]:
            """Runs on the caller's thread, before `takes` can reuse the buffer of `events`."""
            with defer_interrupts(), front_end_lock, error_context(f"takes[{index}]"):
                return index, as_utterance(self.backend.to_host(events), options)

        def predict_item(item: tuple[int, Utterance]) -> Prediction:
            index, utterance = item
            with error_context(f"takes[{index}]"):
                return self._predict(utterance, roi, options if index < MAX_SUGGESTIONS else None, front_end_lock)

        return map_in_parallel(predict_item, starmap(copy_events, enumerate(takes)), self.backend.threads)

    def predict_file(
        self,
        path: Path | str,
        roi: RoiOption = None,
        *,
        columns: str | None = None,
        time_unit: str | None = None,
        stream: str | None = None,
        rotate: int = 0,
        flip: str | None = None,
        invert_polarity: bool = False,
    ) -> Prediction:
        """`predict` a recording in any supported format. `stream` selects one of several event streams in the file."""
        options = ReadOptions(columns, time_unit, stream, rotate, flip, invert_polarity)
        with error_context(path):
            return self._predict(read_utterance(path, options), roi, options)

    def predict_spikes(self, spikes: Any, start_us: int | None = None) -> Prediction:
        """Recognize one utterance from the output `spikes` of a Speck chip. Only the decoder runs.

        `spikes` is a structured array with the integer fields t (microseconds), x, y and channel. The utterance starts
        at `start_us` (default: the first spike). Raises `TvtaError` if the bundle is not a Speck bundle, or if `spikes`
        does not match the shape of its last core.
        """
        features, localization = count_spikes(spikes, self.backend.manifest, start_us)
        return self.postprocess(self.backend.decode(features), localization, np.size(spikes))

    def postprocess(self, outputs: DecoderOutputs, localization: Localization, event_count: int) -> Prediction:
        """Convert the decoder's `outputs` for an utterance of `event_count` events to a prediction."""
        manifest = self.backend.manifest
        (logits,), *viseme_logits = outputs
        probabilities = manifest.confidence.compute_probabilities(logits)
        ranked = np.argsort(-logits, kind="stable")[: self.top]
        candidates = tuple(Candidate(self.words[index], float(probabilities[index])) for index in ranked)
        best, reason = candidates[0], localization.reason
        if not reason and best.probability < self.threshold:
            reason = NOT_A_WORD if 1 - probabilities.sum() > best.probability else LOW_CONFIDENCE
        return Prediction(
            word=None if reason else best.word,
            probability=best.probability,
            logits=logits,
            visemes=decode_visemes(viseme_logits[0][0], manifest.visemes) if viseme_logits else (),
            events=event_count,
            candidates=candidates,
            reason=reason,
            roi=localization.roi,
            start_us=localization.start_us,
            end_us=localization.end_us,
            lost=localization.lost,
        )

    def _predict(
        self, utterance: Utterance, roi: RoiOption, options: ReadOptions | None, lock: Any = None
    ) -> Prediction:
        """The front end runs under `lock`. With the `options` of `utterance`, a rejection can suggest other ones."""
        config = self.backend.voxel_config
        with lock or nullcontext():
            localization = localize_word(utterance.events, config, roi, utterance.stride)
            word = localization.apply(utterance.events, config)
        prediction = self.postprocess(self.backend.recognize(word), localization, utterance.total)
        if prediction.reason and options:
            return replace(prediction, _suggest=partial(suggest_orientation, utterance.events, options))
        return prediction


def open_backend(bundle: Bundle, name: str = "auto", threads: int | None = None) -> Backend:
    if name == "tensorrt" or (name == "auto" and has_tensorrt() and not bundle.manifest.spiking):
        bundle.require_conventional("TensorRT")
        require_tensorrt()
        from edge.gpu.backend import TensorRtBackend

        backend = TensorRtBackend(bundle)
        backend.threads = threads  # limits the workers of `predict_many`
        return backend
    if name not in ("auto", "cpu"):
        raise TvtaError(f"no backend is named '{name}'; use auto, cpu or tensorrt")
    from edge.cpu import CpuBackend
    from edge.cpu.provider_choice import read_kernel_choice

    use_kernels = read_kernel_choice(bundle)
    return CpuBackend(bundle.manifest, bundle.graphs_without_weights, threads, bundle.directory, use_kernels)
