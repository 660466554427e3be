# ruff: noqa: RUF001
import pytest

from tvta.errors import TvtaError
from tvta.text.ipa import IPA_BY_PHONEME, PHONEME_BY_IPA
from tvta.text.visemes import VISEME_BY_PHONEME, to_visemes
from tvta.text.vocabulary import build_viseme_sequences

LIGHTS_ON = ("L", "FV", "SB", "AlCl", "BV", "AlCl")  # L AY T S, AA N


def test_phrase_concatenates_word_visemes():
    phrases = ["lights on", "lights_on", "Lights-On", "lights  on_"]
    assert build_viseme_sequences(phrases, {}) == dict.fromkeys(phrases, LIGHTS_ON)


def test_phrase_with_unknown_word_requires_override():
    assert build_viseme_sequences(["zzq on", "_", "-"], {}) == {"zzq on": (), "_": (), "-": ()}
    assert build_viseme_sequences(["zzq on"], {"zzq": "M"}) == {"zzq on": ("LCl", "BV", "AlCl")}
    assert build_viseme_sequences(["zzq on"], {"zzq on": "/pu/"}) == {"zzq on": ("LB", "RV")}


def test_override_key_ignores_unicode_normalization():
    assert build_viseme_sequences(["arrêt"], {"arre\u0302t": "aʁɛ"}) == {"arrêt": ("BV", "R", "FV")}


@pytest.mark.parametrize(
    ("word", "ipa"),
    [
        ("action", "/ˈækʃən/"),
        ("change", "t͡ʃeɪnd͡ʒ"),
        ("voice", "[vɔɪs]"),
        ("mouth", "maʊθ"),
        ("young", "jʌŋ"),
        ("weather", "ˈwɛ.ðɚ"),
        ("peace", "/pʰiːs/"),
        ("hello", "həˈloʊ"),
        ("bright", "bɹaɪ̯t"),
    ],
)
def test_english_ipa_matches_cmudict(word, ipa):
    assert to_visemes(ipa) == build_viseme_sequences([word], {})[word]


@pytest.mark.parametrize(
    ("ipa", "visemes"),
    [
        ("/bɔ̃.ʒuʁ/", "LB RV Pal RV R"),  # bonjour
        ("lɪçt", "L OV Y SB"),  # Licht
        ("/ˈʔøːl/", "RV L"),  # Öl
        ("ɕjɛ˥˩", "Pal Y FV"),
        ("/ka.ɪ/", "SB BV OV"),  # two syllables, so no diphthong
    ],
)
def test_non_english_ipa_maps_to_visemes(ipa, visemes):
    assert to_visemes(ipa) == tuple(visemes.split())


def test_ascii_ipa_requires_slashes():
    assert (to_visemes("y"), to_visemes("/y/")) == (("Y",), ("RV",))
    assert to_visemes("Y\u00a0EH") == ("Y", "FV")
    with pytest.raises(TvtaError, match="IPA between slashes"):
        to_visemes("ja")


@pytest.mark.parametrize(("ipa", "message"), [("/JA/", "capital letter j"), ("да", "cyrillic"), ("/ʔ/", "no sound")])
def test_invalid_ipa_raises(ipa, message):
    with pytest.raises(TvtaError, match=message):
        to_visemes(ipa)


def test_ipa_symbols_map_to_unique_visemes():
    assert len(PHONEME_BY_IPA) == sum(len(sounds.split()) for sounds in IPA_BY_PHONEME.values())
    assert all(to_visemes(f"/{sound}/") == (VISEME_BY_PHONEME[phoneme],) for sound, phoneme in PHONEME_BY_IPA.items())
