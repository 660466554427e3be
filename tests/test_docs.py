"""Runs the manual's commands and examples as written."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.clips import build_spoken_stream
from edge import Recognizer
from tests.support import run_cli
from tvta.config import Config, flatten_config, load_config
from tvta.data.dataset import Clip

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ARCHITECTURE = ROOT / "docs" / "architecture.md"


def list_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def list_cli_commands(page):
    lines = (shlex.split(line, comments=True) for block in list_code_blocks(page, "sh") for line in block.splitlines())
    return [line[1:] for line in lines if line[0] == "tvta"]


def test_readme_commands_and_code_run(tmp_path):
    printed = {}
    for command in list_cli_commands("README.md"):
        result = run_cli(*command, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        printed[command[0]] = result.stdout
    assert list(printed) == ["data", "train", "export", "run", "compare"]
    assert printed["run"].split()[1] == "open"
    assert "cpu int8" in printed["compare"] and (tmp_path / "report.html").exists()
    (code,) = list_code_blocks("README.md", "python")
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).startswith("open ")


def test_int8_page_commands_run(run, data, tmp_path):
    shutil.copytree(run.directory, tmp_path / "RUN")
    (tmp_path / "DATA").symlink_to(data)
    for command in list_cli_commands("docs/int8.md"):
        result = run_cli(*command, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert "cpu int8" in result.stdout and "pytorch fp32" in result.stdout


def test_spiking_and_streaming_examples_run(spiking_bundle, int8_bundle, clip_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("bundles").mkdir()
    for name, target in {"bundles/spiking": spiking_bundle, "BUNDLE": int8_bundle, "clip.npy": clip_path}.items():
        Path(name).symlink_to(target)
    exec(*list_code_blocks("docs/spiking.md", "python"), {})
    assert capsys.readouterr().out.split() == [Recognizer(spiking_bundle).predict_file(clip_path).word]
    stream, _ = build_spoken_stream([Clip(clip_path, "open")] * 3, 0.1, 0)
    exec(*list_code_blocks("docs/streams.md", "python"), names := {"packets": np.array_split(stream, 50)})
    printed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert printed + [word.word for word in names["last_words"]] == ["open"] * 3


def test_front_end_example_runs(clip_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("clip.npy").symlink_to(clip_path)
    exec(*list_code_blocks("docs/frontend.md", "python"), {})
    assert capsys.readouterr().out == "(30, 2, 44, 44)\n"


def test_documented_commands_parse():
    from typer.main import get_command

    from tvta_cli import app

    commands = [command for page in PAGES for command in list_cli_commands(page)]
    assert len(commands) > 20
    for words in commands:
        command = get_command(app)
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        command.make_context("tvta", words)


def test_documented_functions_exist():
    names = re.findall(
        r"`((?:export|tvta|calibration|edge)[\w.]*)\.(\w+)\(", (ROOT / "docs/commands.md").read_text("utf-8")
    )
    assert len(names) > 15
    for module, name in names:
        assert callable(getattr(importlib.import_module(module), name))


def test_settings_are_documented_and_example_loads(tmp_path):
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert [key for key in flatten_config(Config()) if f"`{key.split('.', 1)[-1]}`" not in page] == []
    (tmp_path / "example.toml").write_text(*list_code_blocks("docs/settings.md", "toml"))
    assert load_config("paper", tmp_path / "example.toml").model.tda == "gru"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert re.search(
                rf"^#+ {anchor.replace('-', '[- ]')}$", path.read_text("utf-8"), re.MULTILINE | re.IGNORECASE
            )


def test_architecture_page_matches_tree():
    paths = set(
        re.findall(r"`((?:tvta|edge|export|calibration)/(?:[\w/]*(?:/|\.py))?)`", ARCHITECTURE.read_text("utf-8"))
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []
    packages = [ROOT / name for name in ("tvta", "edge", "export", "calibration")]
    subpackages = [file.parent for package in packages for file in package.glob("*/__init__.py")]
    assert {f"{path.relative_to(ROOT)}/" for path in subpackages} <= paths
    assert {f"tvta/{file.name}" for file in (ROOT / "tvta").glob("*.py")} <= paths
