"""Scoring a run or a bundle on a data set."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from calibration.evaluation.results import FORMAT_VERSION, ModelInfo, Outputs, compute_clip_ids, read_outputs
from calibration.evaluation.selection import select_clips
from edge.backend import Backend
from edge.bundle import NIR, Bundle
from edge.recognizer import open_backend
from tvta.data.dataset import Clip, Split
from tvta.data.files import format_path
from tvta.data.splits import Data
from tvta.errors import TvtaError
from tvta.events import Events, as_events
from tvta.frontend.localization import localize_word
from tvta.metrics.evaluation import Evaluation, Scorer, collect_evaluation, evaluate
from tvta.util.log import log_info, track_progress
from tvta.util.storage import get_directory_type, require_directory_type, write_atomically, write_record
from tvta.voxels import voxelize

if TYPE_CHECKING:
    from tvta.run import Keep

MAX_TIMED_CLIPS = 51


class EvaluationTarget:
    """An opened run or bundle."""

    scorer: Scorer
    _recognize: Callable[[Events], object]  # takes a word on the model's sensor

    def __init__(
        self, path: Path | str, backend: str = "auto", teacher: bool = False, keep: "Keep | None" = None
    ) -> None:
        self._disable_tf32: Callable[[], AbstractContextManager] = nullcontext
        if get_directory_type(Path(path)) != "bundle":
            require_directory_type(Path(path), "run")
            self._open_run(Path(path), backend, teacher, keep)
        elif teacher or keep:
            option = "--teacher" if teacher else "--keep"
            raise TvtaError(f"{path}: a bundle contains only the exported model, so {option} needs its run")
        else:
            self._open_bundle(Bundle.open(path), backend)

    def _open_bundle(self, bundle: Bundle, backend_name: str) -> None:
        backend, manifest = open_backend(bundle, backend_name), bundle.manifest
        self.scorer, self._recognize = backend, backend.recognize
        self.model = ModelInfo(
            format_path(bundle.directory),
            backend.name,
            manifest.precision,
            bundle.size_bytes,
            manifest.vocabulary,
            manifest.sensitivity,
            manifest.float_layers,
            manifest.confidence,
            manifest.four_bit_layers,
        )

    def _open_run(self, path: Path, backend: str, teacher: bool, keep: "Keep | None") -> None:
        import torch  # which scoring a bundle does not need

        from tvta.run import Run

        run = Run.open(path)
        if backend not in ("auto", "cpu"):
            raise TvtaError(f"{path}: a run is scored in PyTorch, so backend cannot be '{backend}'; use auto or cpu")
        is_on_gpu = backend == "auto" and torch.cuda.is_available()
        self.scorer = network = run.load_model(teacher, keep).to("cuda" if is_on_gpu else "cpu")
        if is_on_gpu:  # a reference must not be less precise than the bundles
            self._disable_tf32 = lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        self._recognize = lambda word: network.score(voxelize(word, network.voxel_config)[None])
        size_bytes = sum(tensor.nbytes for tensor in network.state_dict().values())
        name, confidence = "pytorch-cuda" if is_on_gpu else "pytorch", run.get_confidence(keep)
        self.model = ModelInfo(str(path), name, "fp32", size_bytes, run.record.vocabulary, confidence=confidence)

    def score(self, clips: Sequence[Clip], split: Split = "test") -> Outputs:
        log_info(f"Scoring {self.model.path} ({self.model.backend}, {self.model.precision}) on {len(clips)} clips")
        with self._disable_tf32():
            result, latency_ms = self._evaluate(clips), self._measure_latency_ms(clips)
        rows = (result.labels.tolist(), result.logits.astype("<f4").tobytes(), result.visemes)
        speakers, still = [clip.speaker for clip in clips], np.flatnonzero(np.asarray(result.is_still)).tolist()
        return Outputs(FORMAT_VERSION, self.model, latency_ms, compute_clip_ids(clips), *rows, split, speakers, still)

    def _evaluate(self, clips: Sequence[Clip]) -> Evaluation:
        return evaluate(self.scorer, clips)

    def _measure_latency_ms(self, clips: Sequence[Clip]) -> float:
        """The median over at most MAX_TIMED_CLIPS of `clips`. The first call for a clip length also records a plan."""
        config, times_ms = self.scorer.voxel_config, []
        for clip in clips[:: math.ceil(len(clips) / MAX_TIMED_CLIPS)]:
            array = clip.read_events().to_array()
            for _ in range(2):
                start_time = time.perf_counter()
                events = as_events(array)
                self._recognize(localize_word(events, config).apply(events, config))
            times_ms.append(1e3 * (time.perf_counter() - start_time))
        return statistics.median(times_ms)


class ChipEvaluationTarget(EvaluationTarget):
    """A Speck run or bundle, whose encoder is simulated event by event. Its latency is that of the simulation."""

    def __init__(
        self, path: Path | str, backend: str = "auto", teacher: bool = False, keep: "Keep | None" = None
    ) -> None:
        from calibration.evaluation.chip import Chip
        from tvta.model.network import TVTA
        from tvta.spiking.speck import SpeckEncoder

        super().__init__(path, backend, teacher, keep)
        scorer = self.scorer
        if isinstance(scorer, TVTA) and isinstance(scorer.encoder, SpeckEncoder):
            chip = Chip(scorer.encoder.export_weights(), scorer.voxel_config)
        elif isinstance(scorer, Backend) and scorer.manifest.chip_output:
            chip = Chip.from_nir(Path(path) / NIR, scorer.voxel_config)
        else:
            raise TvtaError(f"{path}: its encoder is not for a chip; --event-by-event needs one from --preset speck")
        self.model = replace(self.model, backend=f"event-by-event + {self.model.backend}")
        self._recognize = self._simulate = lambda word: scorer.decode(chip.encode(word))

    def _evaluate(self, clips: Sequence[Clip]) -> Evaluation:
        from calibration.evaluation.chip import extract_word_events

        words = (extract_word_events(clip, self.scorer.voxel_config) for clip in track_progress(clips, "Simulating"))
        return collect_evaluation(self.scorer, clips, map(self._simulate, words))


def evaluate_directory(
    folder: Path | str,
    data: Data,
    teacher: bool = False,
    backend: str = "auto",
    save: Path | str | None = None,
    split: Split | None = None,
    keep: "Keep | None" = None,
    event_by_event: bool = False,
) -> Outputs:
    """Score the run or bundle in `folder` on a data set's `split`, or on an indexable set of (events, word).

    `split` defaults to test, or to val if there is no test. `_none` clips and unknown words count as negatives.
    `keep` selects a run's "best" or "last" epoch. A run is scored on a GPU if there is one, unless `backend` is "cpu".
    `save` names a file for `compare` to read. With `event_by_event`, a Speck encoder is simulated as the chip runs it.
    """
    if save and Path(save).exists():
        read_outputs(Path(save))  # raises unless it is an earlier output
    target = (ChipEvaluationTarget if event_by_event else EvaluationTarget)(folder, backend, teacher, keep)
    split, clips = select_clips(Path(folder), data, split)
    log_unknown_words(clips, target.model)
    outputs = target.score(clips, split)
    if save:
        with write_atomically(Path(save)) as temporary_path:
            write_record(temporary_path, outputs)
    return outputs


def log_unknown_words(clips: Sequence[Clip], model: ModelInfo) -> None:
    if words := [clip.word for clip in clips if clip.is_word and clip.word not in model.vocabulary]:
        names = ", ".join(sorted(set(words)))
        log_info(f"{len(words):,} clips count as negatives, because {model.path} lacks their words: {names}")
