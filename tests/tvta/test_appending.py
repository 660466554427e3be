import json
import shutil

import numpy as np
import pytest

from tests.support import run_cli
from tvta.data.dataset import list_clips
from tvta.data.importing import import_data, importer
from tvta.data.synthetic.faces import synthesize_utterance
from tvta.errors import TvtaError


def write_recording(path, word, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    utterance = synthesize_utterance(word, seed % 3, seed)
    np.save(path, utterance.events)
    return utterance


def write_source(directory, speakers, seed):
    for index, speaker in enumerate(speakers):
        write_recording(directory / "yes" / speaker / "0.npy", "yes", seed + index)
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def data_set(tmp_path):
    import_data(write_source(tmp_path / "first", ["ann", "bo"], 0), tmp_path / "data", test_speakers=["bo"])
    return tmp_path / "data"


@pytest.mark.parametrize("has_record", [True, False])
def test_append_preserves_files_and_speaker_splits(has_record, data_set, tmp_path):
    before = read_files(data_set)
    del before[data_set / "import.json"]
    last_page = before.pop(data_set / "sheets/001.html")
    if not has_record:
        (data_set / "import.json").unlink()
    imported = import_data(write_source(tmp_path / "second", ["ann", "Bo"], 10), data_set, append=True)
    assert {clip.speaker: clip.split for clip in imported.clips} == {"ann": "train", "bo": "test"}
    assert before.items() <= read_files(data_set).items()
    assert len({clip.recording for clip in list_clips(data_set, "test")}) == 2
    assert len(json.loads((data_set / "import.json").read_text())["clips"]) == (4 if has_record else 2)
    assert [clip.tile for clip in imported.clips] == [31, 32] and (data_set / "sheets/002.png").exists()
    assert (data_set / "sheets/001.html").read_bytes().replace(b' <a href="002.html">next</a>', b"", 1) == last_page
    assert (data_set / "sheets/001.html").read_bytes() != last_page


def test_new_speaker_stays_in_one_split(data_set, tmp_path):
    for seed in range(3):
        write_recording(tmp_path / f"second/yes/cy/{seed}.npy", "yes", 10 + seed)
    assert [clip.split for clip in import_data(tmp_path / "second", data_set, append=True).clips] == ["train"] * 3
    imported = import_data(write_source(tmp_path / "third", ["di"], 20), data_set, append=True, test_speakers=["di"])
    assert [clip.split for clip in imported.clips] == ["test"]


@pytest.mark.parametrize("record", ["current", "without-hashes", "missing"])
def test_append_skips_imported_clips(record, data_set, tmp_path):
    source, path, roi = tmp_path / "first", data_set / "import.json", (20, 20, 300, 220)
    if record == "current":
        source = shutil.copytree(source, tmp_path / "moved")
    elif record == "missing":
        path.unlink()
        roi = None
    else:
        content = json.loads(path.read_text())
        for clip in content["clips"]:
            del clip["recording_sha256"], clip["label_us"], clip["source"], clip["simulated"]
        path.write_text(json.dumps(content))
    imported = import_data(source, data_set, roi=roi, append=True)
    assert not imported.clips and [item.reason for item in imported.skipped] == ["already in the data set"] * 2
    assert "href" not in (data_set / "sheets/001.html").read_text()


def test_new_label_joins_recording_split(tmp_path):
    source, rows, new_rows = tmp_path / "in", [], []
    for seed in range(2):
        utterance = write_recording(source / f"{seed}.npy", "yes", seed)
        rows.append(f"{seed}.npy,yes,{utterance.start_us},{utterance.end_us}\n")
        new_rows.append(f"{seed}.npy,yeah,{utterance.start_us + 50_000},{utterance.end_us}\n")
    table = "file,word,start_us,end_us\n" + "".join(rows)
    (source / "labels.csv").write_text(table)
    expected = {clip.file: clip.split for clip in import_data(source, tmp_path / "data").clips}
    (source / "labels.csv").write_text(table + "".join(new_rows))
    clips = import_data(source, tmp_path / "data", append=True, test_share=0).clips
    assert {clip.file: clip.split for clip in clips} == expected and set(expected.values()) == {"train", "test"}
    assert [clip.clip.rpartition("/")[2] for clip in clips] == ["0@2.npy", "1@2.npy"]


def test_failed_append_changes_nothing(data_set, tmp_path, monkeypatch):
    before, source = read_files(data_set), write_source(tmp_path / "second", ["ann", "cy"], 10)
    with pytest.raises(TvtaError, match="'ann' is already in the train split"):
        import_data(source, data_set, append=True, test_speakers=["ann"])

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(importer, "write_record", raise_disk_full)
    with pytest.raises(OSError, match="disk is full"):
        import_data(source, data_set, append=True)
    assert read_files(data_set) == before


def test_append_option_required(data_set, tmp_path):
    command = "data", "import", write_source(tmp_path / "second", ["ann"], 10), "--out", data_set
    assert "pass --append" in run_cli(*command).stderr
    assert "Appended to 2 existing clips" in run_cli(*command, "--append").stdout


def test_anonymous_clip_keeps_split_by_speaker(data_set, tmp_path):
    write_recording(tmp_path / "second/yes/saved.npy", "yes", 5)
    assert [clip.split for clip in import_data(tmp_path / "second", data_set, append=True).clips] == ["train"]
    for seed in range(3):
        write_recording(tmp_path / f"third/yes/cy/{seed}.npy", "yes", 10 + seed)
    assert [clip.split for clip in import_data(tmp_path / "third", data_set, append=True).clips] == ["train"] * 3


def test_segment_name_collision_keeps_speaker_split(data_set, tmp_path):
    (trained,) = list_clips(data_set, "train")
    write_recording(tmp_path / "second/YES\u200b/bo\u200b" / trained.path.name, "yes", 10)
    (clip,) = import_data(tmp_path / "second", data_set, append=True).clips
    assert (clip.word, clip.speaker, clip.split) == ("yes", "bo", "test")


def test_conflict_with_existing_clip_skipped(data_set, tmp_path):
    before = list_clips(data_set, "train")
    write_recording(tmp_path / "second/no/ann/0.npy", "yes", 0)
    with pytest.raises(TvtaError, match=r"conflicting labels \(the same events are 'yes' in .*train/yes/ann"):
        import_data(tmp_path / "second", data_set, append=True)
    assert list_clips(data_set, "train") == before
