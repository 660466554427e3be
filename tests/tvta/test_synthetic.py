import numpy as np
import pytest

from tvta.data.synthetic.faces import synthesize_faces, synthesize_utterance
from tvta.data.synthetic.lips import WORDS, Speaker
from tvta.events import as_events
from tvta.frontend.mouth import detect_mouth


@pytest.mark.parametrize(("speaker", "word"), list(enumerate(WORDS)))
def test_ground_truth_matches_lip_motion(speaker, word):
    utterance = synthesize_utterance(word, speaker)
    events = as_events(utterance.events)
    on_lips = (np.abs(events.x - utterance.x) < utterance.width / 2) & (
        np.abs(events.y - utterance.y) < utterance.width / 4
    )
    in_word = (events.t_us >= utterance.start_us) & (events.t_us < utterance.end_us)
    assert in_word[on_lips].mean() > 0.7 > on_lips.mean()
    mouth = detect_mouth(events)
    assert mouth.is_detected and np.hypot(mouth.x - utterance.x, mouth.y - utterance.y) < 8
    assert mouth.width == pytest.approx(utterance.width, rel=0.2)


@pytest.mark.parametrize(("seed", "word"), list(enumerate(WORDS)))
def test_synthetic_clip_mouth_detected(seed, word):
    rng = np.random.default_rng(seed)
    mouth = detect_mouth(as_events(Speaker.sample_parameters(rng).synthesize_clip(word, rng)), (40, 100))
    assert mouth.is_detected and mouth.width == pytest.approx(64, rel=0.2)


def test_seed_determines_utterance():
    first, repeated, other = (synthesize_utterance("yes", seed=seed).events for seed in (1, 1, 2))
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_synthetic_speakers_disjoint_across_splits(tmp_path):
    assert synthesize_faces(tmp_path, takes=1) == len(list(tmp_path.glob("*/*/*/0.npy"))) == 16 * 9
    train, test = ({path.name for path in (tmp_path / split).glob("*/*")} for split in ("train", "test"))
    assert (len(train), len(test), len(train | test)) == (12, 4, 16)
