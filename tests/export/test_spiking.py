"""The NIR file in two other simulators, and the spiking bundle in the runtime."""

import shutil
import sys
from unittest.mock import MagicMock

import nir
import numpy as np
import pytest
import torch

from benchmarks.clips import build_spoken_stream
from calibration.evaluation.comparison import compare
from edge import Recognizer
from edge.backend import frame_windows
from edge.bundle import Bundle
from export.engines.build import build_engines
from tests.edge.test_listener import assert_words_equal_run
from tvta.data.dataset import list_clips
from tvta.errors import TvtaError


def load_in_spikingjelly(path, _):
    from spikingjelly.activation_based.nir_exchange import import_from_nir

    return import_from_nir(nir.read(path), dt=1)


def load_in_norse(path, monkeypatch):
    """Norse 1.1 imports `torch.jit.script`, which PyTorch has removed, and torchvision for its data sets."""
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    for name in ("torchvision", "torchvision.transforms", "torchaudio"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    from norse.torch import from_nir

    return from_nir(nir.read(path), dt=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Norse's own
@pytest.mark.parametrize("load", [load_in_spikingjelly, load_in_norse])
@torch.no_grad()
def test_nir_simulator_matches_spikes(load, spiking_run, spiking_bundle, data, monkeypatch):
    network, model = load(spiking_bundle / "encoder.nir", monkeypatch), spiking_run.load_model()
    backend = Recognizer(spiking_bundle).backend
    for clip in list_clips(data, "test")[::16]:
        voxels, state, steps = clip.compute_voxels(model.voxel_config), None, []
        for frame in torch.tensor(frame_windows(voxels, backend.manifest.context_frames)).float():
            spikes, state = network(frame[None], state)
            steps.append(spikes.flatten(2).mT)
        assert 0.01 < torch.stack(steps).mean() < 0.5
        np.testing.assert_array_equal(torch.stack(steps), model.encoder(torch.tensor(voxels)[None]))
        np.testing.assert_array_equal(torch.stack(steps), backend.encode_clip(voxels))


def test_nir_graph_has_only_convolution_and_lif_nodes(spiking_bundle):
    node_types = {type(node).__name__ for node in nir.read(spiking_bundle / "encoder.nir").nodes.values()}
    assert node_types == {"Input", "Conv2d", "LIF", "Output"}


def test_bundle_matches_trained_pytorch_model(spiking_run, spiking_bundle, data):
    pytorch, bundle = compare(spiking_run.directory, [spiking_bundle], data).rows
    assert bundle.agreement == 1 and bundle.max_logit_error < 1e-4 and pytorch.accuracy > 0.6


def test_stream_resets_states_per_word(spiking_bundle, data, tmp_path):
    clips = list_clips(data, "test")[::25]
    packets = np.array_split(build_spoken_stream(clips, 0.1, 0)[0], 300)
    packets[40:42] = packets[41], packets[40]
    assert_words_equal_run(Recognizer(spiking_bundle, threshold=0), packets, tmp_path, len(clips))


def test_modified_nir_file_raises(spiking_bundle, tmp_path):
    with (shutil.copytree(spiking_bundle, tmp_path / "copy") / "encoder.nir").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(TvtaError, match=r"encoder\.nir: changed"):
        Bundle.open(tmp_path / "copy")


def test_tensorrt_rejects_spiking_bundle(spiking_bundle, monkeypatch):
    monkeypatch.setattr("export.engines.build.has_tensorrt", lambda: True)
    for attempt in (
        lambda: build_engines(spiking_bundle),
        lambda: Recognizer(spiking_bundle, "tensorrt"),
    ):
        with pytest.raises(TvtaError, match="a spiking"):
            attempt()
