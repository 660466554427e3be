import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import run_cli
from tvta.errors import TvtaError
from tvta.util.import_guard import require_own_package

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.mark.parametrize(
    ("file", "reported", "command"),
    [
        ("export.py", "export.py", "build b"),
        ("edge.py", "edge.py", "doctor"),
        ("calibration/__init__.py", "calibration", "eval b --data d"),
    ],
)
def test_shadowing_module_reported_before_import(file, reported, command, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("print('ran')")
    result = run_cli(*command.split(), cwd=tmp_path, env=ENVIRONMENT)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"error: {tmp_path / reported} hides")


def test_namespace_package_and_unused_module_allowed(tmp_path):
    (tmp_path / "edge").mkdir()
    (tmp_path / "export.py").touch()
    assert run_cli("doctor", cwd=tmp_path, env=ENVIRONMENT).returncode == 0


def test_imported_shadowing_module_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "export", SimpleNamespace(__file__="/mine/export.py"))
    with pytest.raises(TvtaError, match=r"/mine/export\.py hides"):
        require_own_package("export")
