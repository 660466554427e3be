import shutil
from pathlib import Path

import pytest

import export.exporter
from edge.bundle import Bundle
from export.exporter import export_run

FORMATS = Path(__file__).parents[1] / "formats" / "v1"


@pytest.mark.parametrize("has_old_bundle", [False, True])
def test_export_deletes_only_bundle_files(has_old_bundle, tmp_path, monkeypatch):
    out, stored = tmp_path / "out", Bundle.open(FORMATS / "int8")
    user_files = ["notes.txt", "encoder.nir", "engines/mine.engine", "engines/orin/log", "engines/own/encoder.engine"]
    built = [f"engines/{gpu}/{name}" for gpu in ("orin", "thor") for name in ("engine.json", "encoder.engine")]

    def write_files(names):
        for name in names:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_text(name)

    def trace_and_write_user_files(*_):
        write_files(user_files)
        return stored.manifest, stored.graphs, stored.golden

    if has_old_bundle:
        shutil.copytree(stored.directory, out)
        write_files(built)
    monkeypatch.setattr(export.exporter, "trace_run", trace_and_write_user_files)
    bundle = Bundle.open(export_run(FORMATS / "run", out))
    actual = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert actual == {*user_files, *bundle.manifest.files, "manifest.json"}
    assert [(out / name).read_text() for name in user_files] == user_files
    assert not (out / "engines" / "thor").exists() and list(tmp_path.iterdir()) == [out]
