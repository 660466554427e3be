# ruff: noqa: RUF001
"""The International Phonetic Alphabet. Each sound maps to the visually closest English phoneme."""

import re
from unicodedata import category, name, normalize

from tvta.errors import TvtaError

# Consonants are grouped by place of articulation, and vowels by roundedness and height.
IPA_BY_PHONEME = {
    "IY": "i ɪ ɨ ᵻ ɯ",  # close, unrounded
    "EH": "e ɛ æ",  # front, unrounded
    "AH": "a ɑ ɐ ʌ ə ɘ ɜ ɤ",  # open, central or back, unrounded
    "UW": "u ʊ ʉ ᵿ y ʏ o ɔ ɒ ø œ ɶ ɵ ɞ",  # rounded
    "AY": "aɪ eɪ",  # a diphthong is one viseme, as in English
    "AW": "aʊ oʊ əʊ ɔɪ ɔʏ",
    "W": "w ʍ ɥ ʷ",
    "P": "p b ɓ ʙ ɸ β ʘ",  # bilabial
    "M": "m",
    "F": "f v ʋ ⱱ ɱ",  # labiodental
    "S": "s z n ɳ ɲ ʦ ʣ",
    "T": "t d θ ð ɾ ʈ ɖ ɽ ɗ ǀ ǃ ǁ ǂ",  # dental to retroflex
    "K": "c ɟ ʄ k g ɡ ɠ x ɣ ɰ q ɢ ʛ χ",  # palatal to uvular
    "NG": "ŋ ɴ",
    "SH": "ʃ ʒ ʂ ʐ ɕ ʑ ɧ tʃ dʒ ʧ ʤ tɕ dʑ ʨ ʥ tʂ dʐ ʈʂ ɖʐ",
    "L": "l ɫ ɬ ɮ ɭ ʎ ʟ ɺ",
    "R": "r ɹ ɻ ʀ ʁ ɚ ɝ",
    "Y": "j ç ʝ",
    "HH": "h ɦ ħ ʕ ʜ ʢ",  # pharyngeal and glottal fricatives
}
PHONEME_BY_IPA = {
    normalize("NFD", sound): phoneme for phoneme, sounds in IPA_BY_PHONEME.items() for sound in sounds.split()
}
SOUND = re.compile("|".join([*sorted(PHONEME_BY_IPA, key=len, reverse=True), "."]), re.DOTALL)
CEDILLA = "\u0327"  # turns c into another phoneme, unlike other diacritics
STRESS_MARKS = "ˈˌ'"  # stress starts a syllable, so no diphthong or affricate spans it
IGNORED_SYMBOLS = f"{STRESS_MARKS}ʔʡ/[]().:|‖‿-↗↘ꜛꜜ"  # glottal and epiglottal stops, and punctuation


def is_ipa(pronunciation: str) -> bool:
    """ARPAbet is ASCII without brackets. ASCII-only IPA must therefore be delimited: /ja/ or [ja]."""
    return pronunciation.strip().startswith(("/", "[")) or not "".join(pronunciation.split()).isascii()


def convert_ipa_to_arpabet(ipa: str) -> list[str]:
    """ARPAbet phonemes. Length, tone, aspiration and other diacritics are invisible on the lips, and ignored."""
    letters = "".join(letter for letter in normalize("NFD", ipa) if not _is_ignored_diacritic(letter))
    phonemes = []
    for sound in SOUND.findall(letters):
        if sound in PHONEME_BY_IPA:
            phonemes.append(PHONEME_BY_IPA[sound])
        elif not (sound.isspace() or sound in IGNORED_SYMBOLS):
            raise TvtaError(f"'{sound}' ({name(sound, 'unnamed').lower()}) is not a symbol of IPA")
    if not phonemes:
        raise TvtaError(f"{ipa} contains no sound that is visible on the lips")
    return phonemes


def _is_ignored_diacritic(letter: str) -> bool:
    is_meaningful = letter in PHONEME_BY_IPA or letter in STRESS_MARKS or letter == CEDILLA
    return not is_meaningful and category(letter) in ("Mn", "Lm", "Sk", "No")
