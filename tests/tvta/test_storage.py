import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tvta.errors import TvtaError
from tvta.util.names import normalize_name, validate_name
from tvta.util.storage import require_empty_directory, require_replaceable_file, write_atomically


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "old").touch()
    return tmp_path / "target"


def list_tree(target):
    return sorted(path.name for path in target.parent.rglob("*"))


def replace_directory(target):
    with write_atomically(target, replaces=[target / "old"]) as staged:
        staged.mkdir()
        (staged / "fresh").touch()


def test_completed_write_replaces_directory(target):
    replace_directory(target)
    assert list_tree(target) == ["fresh", "target"]


@pytest.mark.parametrize("failing", ["touch", "replace"])
def test_failed_write_keeps_old_directory(target, monkeypatch, failing):
    def raise_io_error(*_):
        raise OSError("No space remaining on device")

    monkeypatch.setattr(Path, failing, raise_io_error)
    with pytest.raises(OSError, match="No space"):
        replace_directory(target)
    assert list_tree(target) == ["old", "target"]


def test_files_created_during_write_kept(target):
    with write_atomically(target, replaces=[target / "old"]) as staged:
        (staged / "inner").mkdir(parents=True)
        (staged / "inner" / "fresh").touch()
        (target / "inner").mkdir()
        (target / "inner" / "mine").write_text("mine")
        (target / "empty").mkdir()
    assert list_tree(target) == ["empty", "fresh", "inner", "mine", "target"]
    assert (target / "inner" / "mine").read_text() == "mine"


def test_name_collision_aborts_write(target):
    (target / "fresh").write_text("mine")
    with pytest.raises(TvtaError, match="target/fresh: already exists"):
        replace_directory(target)
    assert list_tree(target) == ["fresh", "old", "target"] and (target / "fresh").read_text() == "mine"


def test_file_never_replaces_directory(target):
    with pytest.raises(IsADirectoryError), write_atomically(target) as staged:
        staged.touch()
    assert list_tree(target) == ["old", "target"]


def test_symlinked_files_not_deleted(target, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "plan").touch()
    (target / "link").symlink_to(outside.parent)
    with write_atomically(target, replaces=[target / "link" / "plan"]) as staged:
        staged.mkdir()
    assert (target / "link" / "plan").exists()


KILLED_WRITER = """
import os, sys
from pathlib import Path
from tvta.util.storage import write_atomically

target, step = Path(sys.argv[1]), sys.argv[2]
setattr(Path, step, lambda *_: os._exit(9))
with write_atomically(target, replaces=[target / "old"]) as staged:
    staged.mkdir()
    (staged / "fresh").touch()
"""


@pytest.mark.parametrize(("step", "remaining"), [("touch", "old"), ("replace", "old"), ("unlink", "fresh")])
def test_next_write_recovers_after_kill(target, step, remaining):
    (target / "mine").touch()
    assert subprocess.call([sys.executable, "-c", KILLED_WRITER, target, step]) == 9
    assert len(list(target.parent.glob(".*"))) == 1
    with write_atomically(target.parent / "other") as staged:
        staged.touch()
    assert list_tree(target) == sorted(["mine", "other", "target", remaining])


def test_stale_staging_directory_counts_as_empty(tmp_path):
    assert subprocess.call([sys.executable, "-c", KILLED_WRITER, tmp_path / "inner", "touch"]) == 9
    require_empty_directory(tmp_path)
    assert not any(tmp_path.iterdir())


def test_live_staging_and_user_directories_kept(target):
    (target.parent / ".target.tvta-draft-mine").mkdir()
    with write_atomically(target.parent / "slow") as staged:
        staged.write_text("whole")
        replace_directory(target)
    assert (target.parent / "slow").read_text() == "whole"
    assert list_tree(target) == [".target.tvta-draft-mine", "fresh", "slow", "target"]


def test_errors_name_target_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TvtaError, match=r"^out/part: bad$"), write_atomically(Path("out")) as staged:
        raise TvtaError(f"{staged / 'part'}: bad")
    with pytest.raises(OSError) as inside, write_atomically(Path("out")) as staged:
        (staged / "no" / "directory").touch()
    Path("file").touch()
    with pytest.raises(OSError) as before, write_atomically(Path("file/out")):
        pass
    assert (inside.value.filename, before.value.filename) == ("out", "file/out")


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_modes_follow_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        with write_atomically(tmp_path / "file") as file, write_atomically(tmp_path / "directory") as directory:
            directory.mkdir()
            for path in (file, directory / "file"):
                path.touch(0o600)
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("file", "directory/file")] == [mode, mode]


def test_directory_mode_preserved(target):
    target.chmod(0o700)
    replace_directory(target)
    assert target.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), OSError("9507 requested and 3451 written")])
def test_full_disk_error_names_file_and_cause(error, tmp_path):
    with pytest.raises(OSError, match=r"disk is full.*clip\.npy"), write_atomically(tmp_path / "clip.npy") as staged:
        staged.touch()
        raise error
    assert not any(tmp_path.iterdir())


def test_only_earlier_output_replaceable(tmp_path):
    require_replaceable_file(path := tmp_path / "report")
    path.write_bytes(b"<title>Report</title>")
    require_replaceable_file(path, b"Report")
    for existing, signature in ((path, None), (path, b"Picture"), (tmp_path, b"Report")):
        with pytest.raises(TvtaError, match="already exists"):
            require_replaceable_file(existing, signature)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("no\u200b", "no"),
        ("\ufeffn\u200do", "no"),
        (" thank\u00a0 you ", "thank you"),
        ("cafe\u0301", "caf\u00e9"),
        ("\u0645\u06cc\u200c\u0631\u0648\u0645", "\u0645\u06cc\u200c\u0631\u0648\u0645"),  # Persian keeps its joiner
    ],
)
def test_name_normalization(name, expected):
    assert normalize_name(name) == expected
    validate_name(expected, "word")


@pytest.mark.parametrize("name", ["", " ", "..", ".hidden", "a/b", "a\\b", "a\nb", "\u200d", "\u00e9" * 101])
def test_invalid_name_raises(name):
    with pytest.raises(TvtaError, match="not a valid directory name"):
        validate_name(name, "word")
