import numpy as np
import onnx
import pytest
import torch

from edge.bundle import Manifest
from edge.cpu import CpuBackend
from edge.graph import list_layers
from edge.ops.scan import SELECTIVE_SCAN
from export.tracing import trace_model
from tests.support import make_random_model, make_random_voxels
from tvta.text.visemes import CTC_LABELS


def assert_equal_to_pytorch(model, graphs):
    manifest = Manifest(
        1, "fp32", dict.fromkeys(model.words, ()), CTC_LABELS, model.voxel_config, model.encoder.window // 2
    )
    voxels = make_random_voxels(model.voxel_config, clips=3)
    voxels[1, 1:], voxels[2, 9:] = 0, 0  # so that the encoder runs at other lengths
    for backend in (CpuBackend(manifest, graphs, kernels=kernels) for kernels in (True, False)):
        for actual, expected in zip(backend.score(voxels), model.score(voxels), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
    for graph in graphs:
        onnx.checker.check_model(graph, full_check=True)


@pytest.mark.parametrize(
    "settings",
    [
        ("model.tda=none", "model.vga=none", "model.embedding_frames=1", "model.embedding_kernel=3"),
        ("model.tda=gru", "model.vga=mamba", "model.segment_frames=1"),
        ("model.tda=lstm", "model.vga=gru", "model.segment_frames=3", "model.gru_hidden=70"),
    ],
)
def test_each_architecture_equals_pytorch(settings):
    model = make_random_model(*settings)
    assert_equal_to_pytorch(model, trace_model(model))


def test_graph_size_is_independent_of_frame_count():
    op_types = []
    for frames in (30, 200):
        model = make_random_model(f"voxels.frames={frames}")
        graphs = trace_model(model)
        assert_equal_to_pytorch(model, graphs)
        op_types.append([node.op_type for graph in graphs for node in graph.graph.node])
    assert op_types[0] == op_types[1] and sum(layer.op is SELECTIVE_SCAN for layer in list_layers(graphs[1])) == 2


def test_paper_geometry_equals_pytorch():
    """The paper's geometry with fewer channels, because initializing 80 million weights is slow."""
    narrow = ["widths=[32,32,64,64]", "gru_hidden=64", "segment_hidden=64", "attention_hidden=32"]
    model = make_random_model(*(f"model.{setting}" for setting in narrow), "voxels.frames=10", preset="paper")
    assert_equal_to_pytorch(model, trace_model(model))


class CenteredConvolution(torch.nn.Module):
    """Like Mamba's causal convolution, but centered. Its linear layer runs twice, and its weight is also read."""

    def __init__(self, channels):
        super().__init__()
        self.taps, self.mix = torch.nn.Parameter(torch.randn(3, channels)), torch.nn.Linear(channels, channels)

    def forward(self, x):
        padded = torch.nn.functional.pad(self.mix(x), (0, 0, 0, 0, 1, 1))
        mixed = torch.nn.functional.silu(sum(padded[k : k + len(x)] * tap for k, tap in enumerate(self.taps)))
        return self.mix(torch.nn.functional.gelu(mixed).cumsum(0) / len(x)) @ self.mix.weight


def test_undeclared_module_runs_as_standard_onnx():
    model = make_random_model()
    model.decoder.tda.temporal = CenteredConvolution(64)
    graphs = trace_model(model)
    assert_equal_to_pytorch(model, graphs)
    names = [layer.name for layer in list_layers(graphs.decoder) if layer.name.startswith("tda.temporal")]
    assert names == ["tda.temporal.mix", "tda.temporal.mix_1"]
