import json
import os
import shutil
from dataclasses import asdict

import numpy as np

from tests.support import make_event_array
from tvta.data import dvslip
from tvta.survey import check_data


def write_clip(directory, name, span_us=500_000, event_count=2):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    np.save(directory / name, make_event_array(np.linspace(0, span_us, event_count), 64, 64, 1))


def test_report_lists_statistics_and_errors(tmp_path):
    write_clip(tmp_path, "train/yes/0.npy", 400_000, 10)
    write_clip(tmp_path, "train/yes/1.npy", 1_300_000, 30)
    write_clip(tmp_path, "train/zzyzx9/0.npy", 600_000, 20)
    write_clip(tmp_path, "test/no/0.npy")
    shutil.copytree(tmp_path / "train/zzyzx9", tmp_path / "test/zzyzx9")
    (tmp_path / "train/yes/2.npy").write_bytes(b"\x93NUMPY")
    statistics = check_data(tmp_path)
    assert statistics.format_lines()[:4] == [
        "train: 4 clips of 2 words",
        "  clips per word: 1 (zzyzx9) to 3 (yes)",
        "  seconds: 0.40 to 1.30, median 0.60; 1 extend past the last frame",
        "  events: 10 to 30, median 20",
    ]
    assert statistics.without_pronunciation == ["zzyzx9"]
    assert statistics.in_both_splits == [str(tmp_path / "test/zzyzx9/0.npy")]
    truncated, unknown_word = statistics.faults
    assert "2.npy: " in truncated and unknown_word.startswith("test/no:")
    assert statistics.unlike_dvslip == "train has 0 of its 100 words, and 2 others"


def test_dvslip_match_requires_words_and_counts(tmp_path, monkeypatch):
    for word in dvslip.WORDS:
        write_clip(tmp_path, f"train/{word}/0.npy")
        write_clip(tmp_path, f"test/{word}/0.npy", event_count=3)
    assert check_data(tmp_path).unlike_dvslip == "train has 100 clips, not 14,896"
    monkeypatch.setattr(dvslip, "CLIPS", {"train": 100, "test": 100})
    assert "The whole of DVS-Lip: yes" in check_data(tmp_path).format_lines()


def test_report_accounts_for_every_file(tmp_path):
    root = tmp_path / "wrapper"
    for name in ("train/yes/0.npy", "train/yes/ann/0.npy", "train/_none/0.npy", "val/yes/bob/0.npy"):
        write_clip(root, name)
    misplaced = ["train/yes/1.npz", "val/yes/bob/1.aedat4", "train/loose.npy", os.fsdecode(b"train/caf\xe9/0.npy")]
    unused = ["train/yes/notes.txt", "train/yes/.DS_Store", "labels.csv", "../licence", "valid/yes/0.npy"]
    for name in misplaced + unused:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    statistics = check_data(tmp_path)
    assert {
        name: (split.clips, split.non_words, split.clips_by_speaker) for name, split in statistics.splits.items()
    } == {
        "train": (2, 1, {"ann": 1}),
        "val": (1, 0, {"bob": 1}),
    }
    error_paths = {error.partition(": ")[0].removeprefix(f"{root}/") for error in statistics.faults}
    assert error_paths == {*misplaced[:3], "train/caf\\xe9"}
    assert set(statistics.unused) == {str((root / name).resolve()) for name in (*unused[:4], "valid")}
    assert statistics.in_both_splits == [str(root / "val/yes/bob/0.npy")]
    printed = "\n".join(statistics.format_lines()).encode()
    assert all(path.encode() in printed for path in json.loads(json.dumps(asdict(statistics)))["unused"])


def test_lone_training_split_has_no_errors(tmp_path):
    write_clip(tmp_path, "train/yes/0.npy")
    assert check_data(tmp_path).format_lines()[-2:] == ["Not used: none", "Errors: none"]


def test_millisecond_clip_error_suggests_import(clip_path, tmp_path):
    events = np.load(clip_path)
    events["t"] //= 1000
    (tmp_path / "train" / "open").mkdir(parents=True)
    np.save(tmp_path / "train" / "open" / "0.npy", events)
    (error,) = check_data(tmp_path).faults
    assert "--time-unit" in error and "tvta data import" in error


def test_identical_clips_with_different_words_reported(tmp_path):
    names = ["train/yes/0.npy", "train/_none/0.npy", "test/no/0.npy"]
    for name in names:
        write_clip(tmp_path, name)
    for name in ("train/no/0.npy", "train/no/1.npy"):
        write_clip(tmp_path, name, event_count=3)
    assert check_data(tmp_path).conflicts == [[str(tmp_path / name) for name in names]]


def test_corrupt_import_record_reported_as_unused(tmp_path):
    write_clip(tmp_path, "train/yes/0.npy")
    (tmp_path / "import.json").write_text("{")
    statistics = check_data(tmp_path)
    assert (list(statistics.unused), statistics.faults) == ([str(tmp_path / "import.json")], [])
