"""`listen` on a long, noisy stream of whole faces with no ROI, against `run` on the same words alone.

    python -m benchmarks.stream_accuracy BUNDLE GRID-faces faces.mp4 [--minutes 60] [--split test]

Words alternate with negative samples. Noise and flicker vary, and packets are swapped, duplicated and corrupted.
Consecutive words come from different sentences, so the mouth jumps between words.
"""

import argparse
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from benchmarks.clips import PAUSE_US, STREAM_EVENT, apply_flicker, generate_noise, merge_events, split_into_packets
from benchmarks.faces import SpokenWord, list_spoken_words
from benchmarks.negatives import KINDS, generate_face_negatives
from edge import Listener, Prediction, Recognizer
from tvta.events import Events
from tvta.util.log import suppress_output, track_progress

SENSOR = (346, 260)
CLIP_NOISE_HZ = 0.05  # per pixel; the clips already contain this
EXTRA_NOISE_HZ = (0, 0, 0.2, 0.5, 1.0)
FLICKER_HZ, MAINS_HZ = 0.5, (0, 0, 0, 0, 50, 60, 100, 120)
NOISE_PERIOD_US = (5_000_000, 20_000_000)  # the duration of one noise setting
PACKET_US = 10_000
SWAPPED, DUPLICATED, REPEATED_LATE, ZEROED = 0.03, 0.03, 0.002, 0.002  # fractions of the packets
MAX_NEGATIVES = 20 * len(KINDS)  # they are slow to generate, so they are reused


@dataclass
class Slot:
    """One word or negative sample of the stream."""

    spoken: SpokenWord | None
    label: str
    start_us: int
    end_us: int


class Background:
    """Noise and flicker, which change independently of the words."""

    def __init__(self, rng: Generator) -> None:
        self._rng, self._until_us = rng, 0
        self._noise_hz = self._mains_hz = 0.0

    def generate_events(self, start_us: int, end_us: int) -> Iterator[NDArray]:
        rng = self._rng
        while start_us < end_us:
            if start_us >= self._until_us:
                self._until_us = start_us + int(rng.integers(*NOISE_PERIOD_US))
                self._noise_hz, self._mains_hz = float(rng.choice(EXTRA_NOISE_HZ)), float(rng.choice(MAINS_HZ))
            stop_us = min(end_us, self._until_us)
            yield generate_noise(start_us, stop_us, self._noise_hz, rng, SENSOR)
            if self._mains_hz:
                yield apply_flicker(generate_noise(start_us, stop_us, FLICKER_HZ, rng, SENSOR), self._mains_hz)
            start_us = stop_us


def plan_slots(
    faces: Path, video: Path, split: str, minutes: float, rng: Generator
) -> list[tuple[Slot, Events | None]]:
    """The stream's slots, each with its events if it is a negative sample."""
    words = list_spoken_words(faces, split)
    count = min(MAX_NEGATIVES, max(len(KINDS), round(15 * minutes)))
    negatives = zip(cycle(KINDS), generate_face_negatives(video, count, seed=int(split == "test")))
    slots: list[tuple[Slot, Events | None]] = []
    now_us = 0
    for index, (label, negative) in zip(cycle(rng.permutation(len(words))), cycle(negatives)):
        if now_us >= minutes * 60e6:
            break
        for spoken, events in ((words[index], words[index].read_events()), (None, negative)):
            start_us = now_us + int(rng.integers(*PAUSE_US))
            now_us = start_us + int(np.ptp(events.t_us)) + 1 if len(events) else start_us + 1
            slots.append((Slot(spoken, "word" if spoken else label, start_us, now_us), None if spoken else events))
    return slots


def generate_packets(slots: Iterable[tuple[Slot, Events | None]], rng: Generator) -> Iterator[NDArray]:
    """The stream's packets, in order."""
    background, now_us = Background(rng), 0
    for slot, negative in slots:
        events = slot.spoken.read_events() if slot.spoken else negative
        assert events is not None
        clip = events.to_array().astype(STREAM_EVENT)
        clip["t"] += slot.start_us - (clip["t"][0] if len(clip) else 0)
        pause = generate_noise(now_us, slot.start_us, CLIP_NOISE_HZ, rng, SENSOR)
        yield from split_into_packets(
            merge_events(pause, clip, *background.generate_events(now_us, slot.end_us)), PACKET_US
        )
        now_us = slot.end_us


def corrupt_packets(packets: Iterator[NDArray], rng: Generator) -> Iterator[NDArray]:
    sent: deque[NDArray] = deque(maxlen=300)
    for packet in packets:
        swapped, duplicated, repeated_late, zeroed = rng.random(4) < (SWAPPED, DUPLICATED, REPEATED_LATE, ZEROED)
        if swapped:
            yield next(packets, packet)
        yield packet
        sent.append(packet)
        if duplicated:
            yield packet
        if repeated_late:
            yield sent[rng.integers(len(sent))]
        if zeroed:
            yield np.zeros(100, STREAM_EVENT)


def find_slot_index(word: Prediction, slots: list[Slot], ends_us: NDArray) -> int | None:
    """The slot that `word` overlaps most."""
    first = int(np.searchsorted(ends_us, word.start_us))
    overlaps = [min(word.end_us, slot.end_us) - max(word.start_us, slot.start_us) for slot in slots[first : first + 3]]
    return first + int(np.argmax(overlaps)) if max(overlaps, default=0) > 0 else None


def main(bundle: Path, faces: Path, video: Path, split: str, minutes: float, threshold: float | None) -> None:
    recognizer, rng = Recognizer(bundle, threshold=threshold), np.random.default_rng(0)
    planned = plan_slots(faces, video, split, minutes, rng)
    slots, listener, predictions = [slot for slot, _ in planned], Listener(recognizer), []
    for packet in corrupt_packets(generate_packets(track_progress(planned, "Listening"), rng), rng):
        with suppress_output():
            predictions += listener.feed(packet)
    predictions += listener.flush()

    # A word's prediction is the first that overlaps it. Every other prediction is a false accept.
    predicted_words: dict[int, str | None] = {}
    false_accepts: Counter[str] = Counter()
    ends_us = np.array([slot.end_us for slot in slots])
    for word in predictions:
        index = find_slot_index(word, slots, ends_us)
        if index is not None and slots[index].spoken and index not in predicted_words:
            predicted_words[index] = word.word
        else:
            false_accepts["pause" if index is None else slots[index].label] += 1

    spoken = {index: slot.spoken for index, slot in enumerate(slots) if slot.spoken}
    isolated = {
        each: recognizer.predict(each.read_events()).word for each in track_progress(set(spoken.values()), "Running")
    }
    rows = {
        "`run`, each word alone": [isolated[each] for each in spoken.values()],
        "`listen`": map(predicted_words.get, spoken),
    }
    print(f"{len(spoken)} words and as many negative samples in {ends_us[-1] / 60e6:.1f} minutes")
    print(f"Threshold {recognizer.threshold}\n\n| | Correct | Wrong | Rejected |\n|---|--:|--:|--:|")
    for name, words in rows.items():
        pairs = list(zip(words, spoken.values(), strict=True))
        correct, rejected = np.mean([(word == each.word, word is None) for word, each in pairs], axis=0)
        print(f"| {name} | {correct:.1%} | {1 - correct - rejected:.1%} | {rejected:.1%} |")
    print(f"\nFalse accepts in five minutes: {false_accepts.total() / (ends_us[-1] / 300e6):.2f}", dict(false_accepts))
    for message, count in listener.warn.counts.items():
        print(f"{count:>10,}  {message}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("faces", type=Path)
    parser.add_argument("video", type=Path, help="of whole faces, whose stills become the negative samples")
    parser.add_argument("--split", choices=("train", "test"), default="test")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--threshold", type=float, help="defaults to the bundle's")
    main(**vars(parser.parse_args()))
