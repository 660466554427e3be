import json
import shutil

import msgspec
import pytest

from edge.bundle import FILES, Bundle, _compute_manifest_checksum
from tvta.errors import TvtaError
from tvta.voxels import VoxelConfig


@pytest.fixture
def bundle(int8_bundle, tmp_path):
    return shutil.copytree(int8_bundle, tmp_path / "bundle")


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    (bundle / "manifest.json").write_text(json.dumps(manifest | change(manifest)))


@pytest.mark.parametrize("name", [*FILES, "manifest.json"])
def test_changed_byte_raises_with_file_name(bundle, name):
    content = bytearray((bundle / name).read_bytes())
    content[content.index(b"backward") if name == "manifest.json" else len(content) // 2] ^= 1
    (bundle / name).write_bytes(content)
    with pytest.raises(TvtaError, match=f"{name}: changed"):
        Bundle.open(bundle)


@pytest.mark.parametrize("name", [*FILES, "manifest.json"])
def test_missing_file_raises_with_file_name(bundle, name):
    (bundle / name).unlink()
    with pytest.raises(TvtaError, match=name):
        Bundle.open(bundle)


def test_newer_format_version_raises(bundle):
    edit_manifest(bundle, lambda _: {"format_version": 99, "unknown_field": 1})
    with pytest.raises(TvtaError, match="format version 99 is newer"):
        Bundle.open(bundle)


@pytest.mark.parametrize("path", ["../outside.onnx", "/outside.onnx"])
def test_manifest_path_outside_bundle_raises(bundle, path):
    edit_manifest(bundle, lambda manifest: {"files": manifest["files"] | {path: "0"}})
    with pytest.raises(TvtaError, match=path):
        Bundle.open(bundle)


def test_symlinked_bundle_loads_weights(int8_bundle, tmp_path):
    for file in int8_bundle.iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert (
        Bundle.open(tmp_path).graphs == Bundle.open(int8_bundle).graphs != Bundle.open(tmp_path).graphs_without_weights
    )


def test_manifest_checksum_ignores_whitespace(bundle, int8_bundle):
    edit_manifest(bundle, lambda _: {})
    assert Bundle.open(bundle).manifest == Bundle.open(int8_bundle).manifest


@pytest.mark.parametrize(("changes", "expected"), [({}, True), ({"frames": 30}, False), ({"precut": False}, False)])
def test_manifest_without_precut_is_precut_only_with_paper_voxels(bundle, changes, expected):
    voxels = {key: value for key, value in msgspec.to_builtins(VoxelConfig()).items() if key != "precut"}
    edit_manifest(bundle, lambda _: {"voxels": voxels | changes})
    edit_manifest(bundle, lambda manifest: {"checksum": _compute_manifest_checksum(json.dumps(manifest).encode())})
    assert Bundle.open(bundle).manifest.voxels.precut == expected
