"""The Python API: its public names, in-memory data sets, and custom blocks."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import tvta
from tests import support
from tests.test_docs import list_code_blocks
from tvta.data.indexed import list_indexed_clips
from tvta.errors import TvtaError
from tvta.run import Run

STORED = Path(__file__).parents[1] / "formats" / "v1"
CLIPS = sorted((STORED / "data" / "train").glob("*/*.npy"))


class TonicStyleDataset:
    classes = ("yes", "unsaid", "stop")

    def __len__(self):
        return len(CLIPS)

    def __getitem__(self, index):
        stored = np.load(CLIPS[index])
        events = support.make_event_array(*(stored[name] for name in "xypt"), ("i2", "i2", "?", "i8"), "xypt")
        return events, self.classes.index(CLIPS[index].parent.name)


def test_public_names_match_stub():
    stub = ast.parse(Path(tvta.__file__).with_suffix(".pyi").read_text())
    imports = [(node.module, alias) for node in stub.body if isinstance(node, ast.ImportFrom) for alias in node.names]
    assert sorted(alias.asname or alias.name for _, alias in imports) == sorted(tvta.__all__)
    for module, alias in imports:
        assert getattr(tvta, alias.asname or alias.name) is getattr(sys.modules[module], alias.name)
    assert f'version = "{tvta.__version__}"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert not hasattr(tvta, "nothing")


def test_runtime_imports_no_torch_and_reports_shadowing(tmp_path):
    (tmp_path / "export.py").write_text("print('ran')")
    code = "import sys, tvta; tvta.Recognizer, tvta.evaluate, tvta.compare; print('torch' in sys.modules); tvta.export"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "False\n" and "export.py hides TVTA's own" in result.stderr


def test_indexable_dataset_trains_like_directory(tmp_path):
    config = Run.open(STORED / "run").record.config
    sources = {"directory": STORED / "data", "set": TonicStyleDataset()}
    runs = [
        tvta.train(data, tmp_path / name, config, settings=["train.holdout=0.25"]) for name, data in sources.items()
    ]
    from_directory, from_set = map(tvta.load_model, runs)
    assert from_set.words == ("stop", "yes")
    torch.testing.assert_close(from_set.state_dict(), from_directory.state_dict(), atol=0, rtol=0)
    assert tvta.train(TonicStyleDataset(), runs[1]).is_finished()
    with pytest.raises(TvtaError, match="a different data set"):
        tvta.train(Subset(TonicStyleDataset(), [1, 0, 2, 3]), runs[1])


def test_indexed_label_is_string_or_class_index():
    events = np.load(CLIPS[0])
    assert [clip.word for clip in list_indexed_clips(Subset(TonicStyleDataset(), [3, 0]))] == ["yes", "stop"]
    assert [clip.word for clip in list_indexed_clips([(events, "go"), (events, torch.tensor(7))])] == ["go", "7"]
    by_mapping = Subset([(events, np.int64(4))], [0])
    by_mapping.classes = {"go": 4}
    assert [clip.word for clip in list_indexed_clips(by_mapping)] == ["go"]


def test_clips_of_different_datasets_are_unequal():
    assert (
        len({*list_indexed_clips([(np.load(CLIPS[0]), "go")]), *list_indexed_clips([(np.load(CLIPS[1]), "go")])}) == 2
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "contains no clips"),
        (iter([]), "a directory or an indexable set"),
        ([np.zeros((2, 4))], "item 0: not a pair"),
        ([(np.zeros((2, 4)), 0.5)], "item 0: .*a string or an integer"),
        ([(np.zeros((30, 2, 44, 44)), "yes")], "item 0: .*shape"),
    ],
)
def test_invalid_indexable_dataset_raises(data, message, tmp_path):
    with pytest.raises(TvtaError, match=message):
        tvta.train(data, tmp_path / "run", "tiny")


def test_documented_custom_block_trains_and_exports(tmp_path):
    shutil.copytree(STORED / "data", tmp_path / "lips")
    (code,) = list_code_blocks("docs/training.md", "python")
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.startswith("TemporalConv("), result.stderr
    assert "decoder.tda.temporal.conv.weight" in Run.open(tmp_path / "runs/conv").read_state("student")
    assert tvta.evaluate(tmp_path / "bundles/conv", tmp_path / "lips").model.precision == "int8"
    with pytest.raises(TvtaError, match=r"runs/conv: TDA's block 'conv' is not registered"):
        tvta.load_model(tmp_path / "runs/conv")
