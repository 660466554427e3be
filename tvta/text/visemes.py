"""Visemes: the classes of phonemes that look alike on the lips."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from numpy.typing import NDArray

from tvta.errors import TvtaError
from tvta.text.ipa import convert_ipa_to_arpabet, is_ipa

PHONEMES_BY_VISEME = {
    "OV": "IH IY",
    "BV": "AH AA",
    "FV": "AE EH AY EY HH",
    "RV": "AW UH UW OW AO W OY",
    "L": "L",
    "R": "ER R",
    "Y": "Y",
    "LB": "B P",
    "LCl": "M",
    "AlCl": "S Z N",
    "Pal": "CH JH SH ZH",
    "SB": "T D TH DH G K",
    "LFr": "F V",
    "VlCl": "NG",
}
VISEME_BY_PHONEME = {phoneme: viseme for viseme, phonemes in PHONEMES_BY_VISEME.items() for phoneme in phonemes.split()}
BLANK = 0
CTC_LABELS = ("<blank>", *PHONEMES_BY_VISEME)


def to_visemes(pronunciation: str) -> tuple[str, ...]:
    """The visemes of ARPAbet, such as "AE1 K SH AH0 N", or of IPA, such as "/ja/". Stress marks are ignored."""
    if is_ipa(pronunciation):
        return tuple(VISEME_BY_PHONEME[phoneme] for phoneme in convert_ipa_to_arpabet(pronunciation))
    phonemes = [phoneme.rstrip("012") for phoneme in pronunciation.upper().split()]
    if unknown := [phoneme for phoneme in phonemes if phoneme not in VISEME_BY_PHONEME]:
        known = " ".join(sorted(VISEME_BY_PHONEME))
        raise TvtaError(f"{unknown[0]} is not an ARPAbet phoneme; use {known}, or IPA between slashes")
    return tuple(VISEME_BY_PHONEME[phoneme] for phoneme in phonemes)


def count_ctc_steps(visemes: Sequence[str]) -> int:
    """The minimum length of a CTC path for `visemes`: repeated labels need a blank between them."""
    return len(visemes) + sum(first == second for first, second in pairwise(visemes))


def decode_visemes(logits: NDArray, labels: Sequence[str]) -> tuple[str, ...]:
    """Greedy CTC decoding of [segments, labels]."""
    return tuple(labels[label] for label, _ in groupby(logits.argmax(-1).tolist()) if label != BLANK)


def compute_edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    costs = list(range(len(second) + 1))
    for row, item in enumerate(first, 1):
        previous, costs = costs, [row]
        for column, other in enumerate(second):
            costs.append(min(previous[column] + (item != other), previous[column + 1] + 1, costs[-1] + 1))
    return costs[-1]
