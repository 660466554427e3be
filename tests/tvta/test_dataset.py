import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support import make_event_array
from tvta.data.dataset import Clip, label_clips, list_clips, read_split, sample_clips
from tvta.errors import TvtaError
from tvta.synth import synthesize
from tvta.voxels import VoxelConfig


def list_names(directory):
    return [(clip.word, clip.path.name) for clip in list_clips(directory, "train")]


def test_system_files_and_wrapping_directory_ignored(data, tmp_path):
    shutil.copytree(data, tmp_path / "DVS-Lip")
    for name in (
        ".DS_Store",
        "__MACOSX/train/yes/._0.npy",
        "DVS-Lip/train/.DS_Store",
        "DVS-Lip/train/__MACOSX/0.npy",
        "DVS-Lip/train/.ipynb_checkpoints/0.npy",
        "DVS-Lip/train/yes/._0.npy",
        "DVS-Lip/train/yes/notes.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert list_names(tmp_path) == list_names(data)


def test_multiple_data_sets_raise(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name / "train").mkdir(parents=True)
    with pytest.raises(TvtaError, match=r"several data sets \(one, two\)"):
        list_names(tmp_path)


def test_pickled_clip_raises_without_execution(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.save(tmp_path / "7.npy", np.array([Payload()]), allow_pickle=True)
    with pytest.raises(TvtaError, match=r"7\.npy: .*pickled"):
        Clip(tmp_path / "7.npy", "yes").compute_voxels(VoxelConfig())
    assert not (tmp_path / "ran").exists()


def test_unknown_word_error_names_file():
    with pytest.raises(TvtaError, match=r"3\.npy: the word 'maybe'"):
        label_clips([Clip(Path("test/maybe/3.npy"), "maybe")], ["no", "yes"])


def test_sample_clips_stratifies_by_word():
    clips = [Clip(Path(f"{word}/{n}"), word) for word, size in {"a": 60, "b": 30, "c": 10}.items() for n in range(size)]
    sample, rest = sample_clips(clips, 20, seed=0)
    assert Counter(clip.word for clip in sample) == {"a": 12, "b": 6, "c": 2}
    assert set(sample) | set(rest) == set(clips) and len(rest) == 80
    assert sample == sample_clips(clips, 20, seed=0)[0] != sample_clips(clips, 20, seed=1)[0]


def test_synthetic_clips_use_dvslip_format(clip_path):
    events = np.load(clip_path)
    assert events.dtype == [("t", "<i4"), ("x", "i1"), ("y", "i1"), ("p", "i1")]
    assert (np.diff(events["t"]) >= 0).all() and set(events["p"]) == {0, 1}


def test_synthesize_preserves_existing_files(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(TvtaError, match=str(tmp_path)):
        synthesize(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def create_file(directory, name):
    path = directory / os.fsdecode(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_directories_determine_speakers_and_negatives(tmp_path):
    for name in ("val/yes/0.npy", "val/yes/ann/0.npy", b"val/yes/j\xf6rg/\xe9.NPY", "val/_none/ann/nod.npy"):
        create_file(tmp_path, name)
    clips = list_clips(tmp_path, "val")
    assert [(clip.word, clip.speaker) for clip in clips] == [("yes", None), ("yes", "ann"), ("yes", "j\\xf6rg")]
    assert clips[2].name == "yes/j\\xf6rg/\\xe9.NPY"
    assert [clip.name for clip in read_split(tmp_path, "val").negatives] == ["_none/ann/nod.npy"]
    assert read_split(tmp_path, "train").negatives == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("train/yes/1.npz", r"1\.npz: .*tvta data import"),
        ("train/yes/ann/1.aedat4", r"1\.aedat4: .*tvta data import"),
        ("train/yes/ann/monday/1.npy", "monday: nested too deeply"),
        ("train/1.npy", r"1\.npy: not in a word's directory"),
        (b"train/caf\xe9/1.npy", r"caf\\xe9: this word's name is not UTF-8"),
    ],
)
def test_misplaced_clip_error_names_path(tmp_path, name, message):
    create_file(tmp_path, "train/yes/0.npy")
    create_file(tmp_path, name)
    with pytest.raises(TvtaError, match=message):
        list_names(tmp_path)


@pytest.mark.parametrize("word", ["yes", "_none"])
def test_oversized_clip_error_suggests_import(tmp_path, word):
    np.save(tmp_path / "0.npy", make_event_array([0, 500_000], [64, 345], 64, 1))
    with pytest.raises(TvtaError, match=r"0\.npy: events reach x = 345.*`tvta data import`"):
        Clip(tmp_path / "0.npy", word).get_localization(VoxelConfig())


@pytest.mark.parametrize("variant", ["no\u200b", "\ufeffno", "n\xado", "no\ufe0f", "no ", "NO", "\uff4e\uff4f"])
def test_equivalent_names_merge_across_splits(tmp_path, variant):
    for name in ("train/no/no/0.npy", f"train/{variant}/{variant}/1.npy", f"test/{variant}/0.npy", "test/_None/0.npy"):
        create_file(tmp_path, name)
    train, test = read_split(tmp_path, "train"), read_split(tmp_path, "test")
    assert (len(train.clips), len(test.clips), len(test.negatives)) == (2, 1, 1)
    assert len({clip.word for clip in train.clips + test.clips} | {clip.speaker for clip in train.clips}) == 1


def test_distinct_and_lone_names_preserved(tmp_path):
    words = ["Masse", "Maße", "yes ", "می\u200cروم"]
    for word in words:
        create_file(tmp_path, f"train/{word}/0.npy")
    assert [clip.word for clip in list_clips(tmp_path, "train")] == words


@pytest.mark.parametrize("directory", ["train/_unconfirmed", "train/yes/_unconfirmed", "train/_none/_Unconfirmed"])
def test_unconfirmed_directory_ignored_and_reported(tmp_path, directory):
    create_file(tmp_path, "train/yes/0.npy")
    create_file(tmp_path, f"{directory}/1.npy")
    clips, negatives, (ignored,) = read_split(tmp_path, "train")
    assert ([clip.name for clip in clips], negatives) == (["yes/0.npy"], [])
    assert ignored.path == tmp_path / directory and "listen --save" in ignored.reason
