from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvta.config import load_config
from tvta.data.dataset import Clip
from tvta.data.splits import select_holdout_by_hash, select_holdout_recordings, split_training_data
from tvta.errors import TvtaError


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def split_names(directory, *settings, by_speaker=True):
    groups = split_training_data(directory, load_config(settings=settings).train, by_speaker)
    return [[clip.name for clip in clips] for clips in groups]


def test_validation_source_precedence(tmp_path):
    ann, bob = ["yes/ann/0.npy", "yes/ann/1.npy"], ["yes/bob/0.npy", "yes/bob/1.npy"]
    create_files(tmp_path / "train", *ann, *bob)
    settings = "train.holdout=0.25", "train.validation_speakers=bob"
    assert split_names(tmp_path) == [ann + bob, [], [], []]
    assert list(map(len, split_names(tmp_path, settings[0]))) == [3, 1, 0, 0]
    assert split_names(tmp_path, *settings) == [ann, bob, [], []]
    create_files(tmp_path, "val/yes/9.npy", "val/_none/9.npy")
    assert split_names(tmp_path, *settings) == [ann + bob, ["yes/9.npy"], [], ["_none/9.npy"]]


@pytest.mark.parametrize(("speaker", "message"), [("eve", "by 'eve'; use ann, bob"), ("bob", "no one else says 'no'")])
def test_invalid_validation_speaker_raises(tmp_path, speaker, message):
    create_files(tmp_path, "train/yes/ann/0.npy", "train/yes/bob/0.npy", "train/no/bob/0.npy")
    with pytest.raises(TvtaError, match=message):
        split_names(tmp_path, f"train.validation_speakers={speaker}")


def test_negatives_follow_validation_speaker(tmp_path):
    names = ["yes/ann/0.npy", "yes/bob/0.npy", "_none/ann/0.npy", "_none/bob/0.npy"]
    create_files(tmp_path / "train", *names)
    assert split_names(tmp_path, "train.validation_speakers=bob") == [[name] for name in names]


def test_holdout_selects_whole_speakers_despite_anonymous_clip(tmp_path):
    names = [f"{word}/{speaker}/{index}.npy" for word in ("yes", "no") for speaker in "abcd" for index in range(5)]
    create_files(tmp_path / "train", *names, "yes/anonymous.npy")
    words, validation, *_ = split_names(tmp_path, "train.holdout=0.1")
    assert (len(words), len(validation), len({name.split("/")[1] for name in validation})) == (31, 10, 1)
    assert len(split_names(tmp_path, "train.holdout=0.1", by_speaker=False)[1]) == 4
    assert split_names(tmp_path, "train.holdout=0")[1] == []


@pytest.mark.parametrize("clips_per_recording", [1, 2, 5])
def test_holdout_stratifies_by_word(clips_per_recording):
    sizes = {"a": 100, "b": 50, "c": 50}
    clips = [
        Clip(Path(f"{word}{n // clips_per_recording}@{n}.npy"), word) for word in sizes for n in range(sizes[word])
    ]
    assert Counter(clip.word for clip in select_holdout_recordings(clips, 0.2)) == {"a": 20, "b": 10, "c": 10}


def test_holdout_selection_matches_stored_releases():
    """Stored runs and repeated imports depend on these selections."""
    clips = [Clip(Path(f"r{n // 2}@{n}.npy"), "abc"[n % 3]) for n in range(30)]
    assert [clip.path.stem for clip in select_holdout_recordings(clips, 0.2)] == [
        "r14@28",
        "r14@29",
        "r3@6",
        "r3@7",
        "r13@26",
        "r13@27",
    ]
    assert sorted(select_holdout_by_hash([(clip.word, clip.recording[1]) for clip in clips], 0.2)) == [
        "r10",
        "r11",
        "r12",
        "r6",
    ]


def test_recording_names_scoped_by_speaker():
    clips = [Clip(Path(f"{speaker}/me@home@{n}.npy"), "yes", speaker) for speaker in ("ann", "bob") for n in range(3)]
    assert select_holdout_recordings(clips, 0.1) in (clips[:3], clips[3:])


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 9)), min_size=1), st.floats(0.01, 0.99))
def test_holdout_preserves_recordings_and_vocabulary(samples, fraction):
    clips = [Clip(Path(f"{word}/{recording}@{n}.npy"), word) for n, (word, recording) in enumerate(samples)]
    held = select_holdout_recordings(clips, fraction)
    trained = [clip for clip in clips if clip not in held]
    recordings = [{clip.path.name.partition("@")[0] for clip in group} for group in (held, trained)]
    assert len(held) + len(trained) == len(clips) and not recordings[0] & recordings[1]
    assert {clip.word for clip in trained} == {word for word, _ in samples}
