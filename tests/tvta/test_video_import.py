from pathlib import Path

import pytest

from tests.tvta.videos import make_mouth_images, write_video
from tvta.data.dataset import list_clips
from tvta.data.importing import import_data
from tvta.data.importing.alignments import match_alignments, read_alignment
from tvta.errors import TvtaError
from tvta.io import video
from tvta.io.simulation import simulate_videos
from tvta.survey import check_data

ALIGNMENT = "0 6250 sil\r\n6250 15000 bin\r\n15000 15500 sp\r\n15500 24000 blue\r\n24000 30000 sil\r\n"


@pytest.mark.parametrize("directory", ["s1", "align", "alignments/s1"])
def test_grid_layout_import(directory, tmp_path, monkeypatch):
    source = tmp_path / "grid"
    (source / directory).mkdir(parents=True)
    for seed, stem in enumerate(("bbaf2n", "bbaf3s", "bbaf4p")):
        write_video(source / "s1" / f"{stem}.mpg", make_mouth_images(seed), "mpeg1video")
        (source / directory / f"{stem}.align").write_text(ALIGNMENT if seed < 2 else "garbage")
    decoded, read_frames = [], video.read_frames
    monkeypatch.setattr(
        video, "read_frames", lambda path, sensor: decoded.append(path.stem) or read_frames(path, sensor)
    )
    imported = import_data(source, tmp_path / "data")
    actual = [(clip.word, clip.speaker, clip.start_us, clip.end_us, clip.simulated) for clip in imported.clips]
    assert actual == 2 * [("bin", "s1", 170_000, 680_000, True), ("blue", "s1", 540_000, 1_040_000, True)]
    assert decoded == ["bbaf2n", "bbaf3s"]
    assert [item.file for item in imported.skipped] == ["s1/bbaf4p.mpg"] and not imported.unused
    assert any(line.startswith("Simulated from video: 4 clips") for line in imported.format_lines())


@pytest.mark.parametrize("text", ["10 5 bin", "0.1 0.5 bin", "0 100 sil", ""])
def test_malformed_alignment_raises(text, tmp_path):
    (tmp_path / "a.align").write_text(text)
    with pytest.raises(TvtaError, match=r"a\.align: "):
        read_alignment(tmp_path / "a.align")


@pytest.mark.parametrize(
    ("videos", "alignments", "expected"),
    [
        ("s1/a s2/a", "x/s1/a x/s2/a", "x/s1/a x/s2/a"),
        ("s1/a s1/b s1/c", "x/s1/a x/s1/d x/s1/e x/s2/a x/s2/b x/s2/c", "x/s2/a x/s2/b x/s2/c"),
        ("s1/a s1/b s1/c", "x/s2/a x/s2/d x/s2/e", ""),
        ("s1/a", "x/a y/a", ""),
    ],
    ids=["shared-sentence", "misnumbered", "other-speaker", "ambiguous"],
)
def test_alignment_directory_matching(videos, alignments, expected):
    matches = match_alignments(*(list(map(Path, names.split())) for names in (videos, alignments)), Path())
    assert [path.as_posix() for path in matches.values()] == expected.split()


def test_simulated_files_marked_and_previews_ignored(tmp_path):
    paths = [write_video(tmp_path / "in" / word / "a.mp4", make_mouth_images(len(word))) for word in ("yes", "no")]
    simulate_videos(paths, tmp_path / "events")
    write_video(tmp_path / "events/yes/a.mp4", make_mouth_images(9))
    imported = import_data(tmp_path / "events", tmp_path / "data")
    assert [(clip.file, clip.simulated) for clip in imported.clips] == [("no/a.npy", True), ("yes/a.npy", True)]
    assert "yes/a.mp4" in imported.unused
    write_video(tmp_path / "data/train/yes/preview.mp4", make_mouth_images(9))
    assert len(list_clips(tmp_path / "data", "train")) == 2
    (tmp_path / "data" / imported.clips[0].clip).unlink()
    assert any(line.startswith("Simulated from video: 1 ") for line in check_data(tmp_path / "data").format_lines())
