"""A bundle's accuracy on GRID-events under simulated deployment conditions, and on whole faces.

python -m benchmarks.field BUNDLE GRID-events GRID-faces [--split val] [--seed 0]
"""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from benchmarks.faces import get_reference_rois, list_spoken_words
from edge import Recognizer
from tvta.data.dataset import Split, list_clips
from tvta.events import Events, Roi
from tvta.frontend.localization import RoiOption

SIDE_PX = 128
Utterance = tuple[Events, RoiOption]


def generate_noise(start_us: int, end_us: int, pixel_hz: float, rng: Generator) -> Events:
    count = rng.poisson(pixel_hz * SIDE_PX**2 * (end_us - start_us) / 1e6)
    x, y = rng.integers(0, SIDE_PX, (2, count), np.int32)
    return Events(rng.integers(start_us, end_us, count), x, y, rng.random(count) < 0.5)


def keep_unchanged(word: Events, rng: Generator) -> Utterance:
    return word, None


def embed_in_noise(word: Events, rng: Generator) -> Utterance:
    delayed = replace(word, t_us=word.t_us + rng.integers(300_000, 1_400_000))
    return Events.concatenate([delayed, generate_noise(0, 2_300_000, 0.05, rng)]), None


def prepend_outlier(word: Events, rng: Generator) -> Utterance:
    delayed = replace(word, t_us=word.t_us + rng.integers(100_000, 600_000))
    return Events.concatenate([generate_noise(0, 1, 1e4, rng)[:1], delayed]), None


def upscale_sensor(word: Events, rng: Generator) -> Utterance:
    copies = word[np.repeat(np.arange(len(word)), 9)]
    dy, dx = np.divmod(np.arange(len(copies), dtype=np.int32) % 9, 3)
    return replace(copies, x=3 * copies.x + dx + 100, y=3 * copies.y + dy + 40), (100, 40, 384, 384)


def scale_density(factor: float, word: Events, rng: Generator) -> Utterance:
    copies = word[np.repeat(np.arange(len(word)), (factor + rng.random(len(word))).astype(int))]
    return replace(copies, t_us=copies.t_us + rng.integers(0, 2000, len(copies))), None


def add_noise(pixel_hz: float, pulse_us: int, word: Events, rng: Generator) -> Utterance:
    added = generate_noise(0, int(word.t_us.max()), pixel_hz, rng)
    if pulse_us:  # all of each period's noise comes in its first fifth
        added = replace(added, t_us=added.t_us - added.t_us % pulse_us * 4 // 5)
    return Events.concatenate([word, added]), None


def transform_position(size: float, offset_px: float, word: Events, rng: Generator) -> Utterance:
    centre = complex(SIDE_PX, SIDE_PX) / 2
    points = word.x + rng.random(len(word)) + 1j * (word.y + rng.random(len(word)))
    points = centre + (points - centre) * size + offset_px * np.exp(2j * np.pi * rng.random())
    transformed = replace(word, x=np.floor(points.real).astype(np.int32), y=np.floor(points.imag).astype(np.int32))
    return transformed[transformed.is_inside(Roi(0, 0, SIDE_PX, SIDE_PX))], None


def scale_duration(factor: float, word: Events, rng: Generator) -> Utterance:
    return replace(word, t_us=(word.t_us * factor).astype(np.int64)), None


CONDITIONS: dict[str, Callable[[Events, Generator], Utterance]] = {
    "Clean": keep_unchanged,
    "The word starts 0.3 to 1.4 s into 2.3 s of noise at 0.05 Hz a pixel": embed_in_noise,
    "One outlier event 0.1 to 0.6 s before the word": prepend_outlier,
    "A sensor three times as fine, with `--roi`": upscale_sensor,
    "0.4 times the events": partial(scale_density, 0.4),
    "2.5 times the events": partial(scale_density, 2.5),
    "Noise at 1 Hz a pixel": partial(add_noise, 1, 0),
    "The same noise in 100 Hz pulses": partial(add_noise, 1, 10_000),
    "The mouth 14 px off centre": partial(transform_position, 1, 14),
    "The mouth at 0.8 times the size": partial(transform_position, 0.8, 0),
    "The mouth at 1.25 times the size": partial(transform_position, 1.25, 0),
    "Speech 1.3 times slower": partial(scale_duration, 1.3),
    "Speech 1.3 times faster": partial(scale_duration, 1 / 1.3),
}


def print_accuracy(name: str, recognizer: Recognizer, utterances: Iterable[Utterance], words: list[str]) -> None:
    predictions = [recognizer.predict(events, roi) for events, roi in utterances]
    top_1 = np.mean([each.candidates[0].word == word for each, word in zip(predictions, words, strict=True)])
    accepted = np.mean([each.word == word for each, word in zip(predictions, words, strict=True)])
    print(f"| {name} | {100 * top_1:.1f} | {100 * accepted:.1f} |", flush=True)


def main(bundle: Path, data: Path, faces: Path, split: Split, seed: int) -> None:
    recognizer, clips = Recognizer(bundle), list_clips(data, split)
    events, words = [clip.read_events() for clip in clips], [clip.word for clip in clips]
    print("| Condition | Top-1, % | Correct and accepted, % |\n|---|--:|--:|")
    for name, condition in CONDITIONS.items():
        rng = np.random.default_rng(seed)
        print_accuracy(name, recognizer, (condition(each, rng) for each in events), words)

    spoken, regions = list_spoken_words(faces, split), get_reference_rois(faces)
    words = [each.word for each in spoken]
    if spoken:
        with_roi = ((each.read_events(), regions[each.file]) for each in spoken)
        print_accuracy("The whole face at 346 x 260, with the region given", recognizer, with_roi, words)
        print_accuracy(
            "The whole face, with no region", recognizer, ((each.read_events(), None) for each in spoken), words
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bundle", "data", "faces"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
