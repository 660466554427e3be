"""A small synthetic data set of lips, in the format of DVS-Lip."""

from pathlib import Path

from numpy.random import Generator

from tvta.data.synthetic.lips import WORDS, Speaker
from tvta.data.synthetic.writer import SpeakerFiles, write_data_set


def synthesize(out: Path | str, takes: int = 4, seed: int = 0) -> int:
    """Write `takes` clips of each word by each speaker, and return the clip count. No speaker is in both splits."""

    def generate_files(speaker_index: int, rng: Generator) -> SpeakerFiles:
        speaker = Speaker.sample_parameters(rng)
        for word in WORDS:
            for index in range(takes):
                yield f"{word}/{speaker_index * takes + index}.npy", speaker.synthesize_clip(word, rng)

    return write_data_set(Path(out), takes, seed, generate_files)
