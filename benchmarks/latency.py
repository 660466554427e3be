"""CPU latency from raw events to the word, at each model size, for TVTA and for other runtimes (the peers).

    pip install nncf openvino
    python -m benchmarks.latency GRID-events --keep DIR [--small RUN] [--sizes small paper]

TVTA's time includes its whole front end. Each peer receives precomputed voxels. Runs are interleaved, on all cores.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.clips import STREAM_EVENT, generate_noise
from benchmarks.models import SIZES, Exports
from benchmarks.peers import Predictor, load_onnx_runtime, load_openvino, load_pytorch
from benchmarks.timing import Job, print_table, time_interleaved
from edge import Listener, Recognizer
from edge.bench import generate_random_clip
from tvta.events import as_events
from tvta.voxels import VoxelConfig, voxelize_word

STOCK, OPENVINO = "Stock export in ONNX Runtime", "OpenVINO in FP32"
FP32, INT8, WORD_END = "TVTA FP32", "TVTA INT8", "TVTA INT8, from the word's end"
LEAD_IN_US, SPEECH_START_US = 1_500_000, 700_000


class EndpointBenchmark:
    """Times the work of `listen` after a word's last event. The trailing silence is fed without waiting."""

    def __init__(self, recognizer: Recognizer, events: NDArray) -> None:
        self.recognizer, self.word, rng = recognizer, events.astype(STREAM_EVENT), np.random.default_rng(0)
        self.word["t"] += LEAD_IN_US - self.word["t"][0]
        end_us = int(self.word["t"][-1])
        self.lead_in, self.silence = (
            generate_noise(0, LEAD_IN_US, 0.05, rng),
            generate_noise(end_us, end_us + 250_000, 0.05, rng),
        )

    def feed_word(self) -> None:
        self.listener = Listener(self.recognizer)
        self.listener.feed(np.concatenate([self.lead_in, self.word]))

    def feed_silence(self) -> None:
        (_,) = self.listener.feed(self.silence)


def load_clips(data: Path) -> dict[str, NDArray]:
    """Real speech from the sentence with the median number of events, and random events at DVS-Lip's rates."""

    def crop_speech(sentence: NDArray, seconds: float) -> NDArray:
        elapsed_us = sentence["t"] - sentence["t"][0] - SPEECH_START_US
        return sentence[(elapsed_us >= 0) & (elapsed_us < seconds * 1e6)]

    sentences = sorted(map(np.load, sorted((data / "sentences").glob("*.npy"))), key=lambda s: len(crop_speech(s, 1.2)))
    real = {f"Real, {seconds} s": crop_speech(sentences[len(sentences) // 2], seconds) for seconds in (1.2, 0.4)}
    rates = {"Random, usual": 13_000, "Random, busy": 90_000}
    return real | {name: generate_random_clip(1.2, rate_hz, VoxelConfig()) for name, rate_hz in rates.items()}


def load_peers(files: Exports) -> dict[str, Predictor]:
    return {
        "PyTorch, eager": load_pytorch(files.run.load_model()),
        STOCK: load_onnx_runtime(files.stock),
        "The same after `quantize_static`": load_onnx_runtime(files.static),
        OPENVINO: load_openvino(files.stock, "f32"),
        "OpenVINO after `nncf.quantize`, the rest in FP32": load_openvino(files.nncf, "f32"),
        "The same, with the rest in the default precision": load_openvino(files.nncf),
    }


def time_clip(
    events: NDArray, peers: dict[str, Predictor], recognizers: dict[str, Recognizer], rounds: int
) -> dict[str, str]:
    voxels = voxelize_word(as_events(events), recognizers[FP32].backend.voxel_config)
    np.testing.assert_allclose(recognizers[FP32].predict(events).logits, peers[STOCK](voxels), atol=1e-3)
    candidates: dict[str, Job] = {name: partial(predict, voxels) for name, predict in peers.items()}
    candidates |= {name: partial(recognizer.predict, events) for name, recognizer in recognizers.items()}
    end = EndpointBenchmark(recognizers[INT8], events)
    ms = time_interleaved(
        {**candidates, WORD_END: end.feed_silence}, rounds, pause_s=0.05, before={WORD_END: end.feed_word}
    )
    fastest = min(ms[name] for name in peers)
    ratios = {
        "Fastest peer / INT8": fastest / ms[INT8],
        "Fastest peer / word end": fastest / ms[WORD_END],
        "Fastest FP32 peer / FP32": min(ms[STOCK], ms[OPENVINO]) / ms[FP32],
    }
    return {name: f"{value:.3g}" for name, value in ms.items()} | {
        name: f"{value:.2f}x" for name, value in ratios.items()
    }


def main(data: Path, keep: Path, small: Path | None, sizes: Sequence[str], rounds: int) -> None:
    for size in sizes:
        files = Exports.build(size, keep, data, small if size == "small" else None)
        recognizers = {
            FP32: Recognizer(files.fp32, "cpu", threshold=0),
            INT8: Recognizer(files.int8, "cpu", threshold=0),
        }
        peers = load_peers(files)
        columns = {name: time_clip(events, peers, recognizers, rounds) for name, events in load_clips(data).items()}
        print_table(f"`{size}`, median ms", columns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--keep", type=Path, required=True, help="cache directory for the exported models")
    parser.add_argument("--small", type=Path, help="a trained run of that preset; other sizes have random weights")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=9)
    main(**vars(parser.parse_args()))
