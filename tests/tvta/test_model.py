import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from tests.support import make_random_model, make_random_voxels
from tvta.config import load_config
from tvta.model.encoder import DropPath
from tvta.model.network import TVTA
from tvta.text.visemes import CTC_LABELS, to_visemes


def test_paper_preset_parameter_and_mac_counts():
    config = load_config("paper")
    model = TVTA(config.model, config.voxels, [str(n) for n in range(100)])
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == 84
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        features = model.encoder(torch.ones(1, 60, 2, 88, 88))
    assert features.shape == (60, 1, 9, 512)
    assert round(counter.get_total_flops() / 2e9) == 21


@torch.no_grad()
def test_encoder_matches_conv3d_including_empty_frames():
    model = make_random_model("model.embedding_frames=5", "model.embedding_kernel=7")
    encoder, voxels = model.encoder, torch.tensor(make_random_voxels(model.voxel_config, clips=4))
    voxels[0, 3:], voxels[1, 2:20], voxels[2] = 0, 0, 0
    weight = encoder.embedding.conv.weight.unflatten(1, (5, 2)).transpose(1, 2)
    frames = F.conv3d(voxels.float().transpose(1, 2), weight, stride=(1, 2, 2), padding=(2, 3, 3))
    embedded = encoder.embedding.norm(frames.permute(2, 0, 1, 3, 4).flatten(0, 1)).relu()
    expected = encoder.blocks(F.max_pool2d(embedded, 3, 2, 1)).flatten(2).mT.unflatten(0, (24, 4))
    torch.testing.assert_close(encoder(voxels), expected, atol=1e-4, rtol=1e-4)


def test_drop_path_drops_frames_and_preserves_mean():
    torch.manual_seed(0)
    dropped = DropPath(0.2)(torch.ones(5000, 2, 3, 3)).flatten(1)
    assert set(dropped.sum(1).tolist()) == {0, 18 * 1.25}
    assert abs(dropped.mean() - 1) < 0.02


@torch.no_grad()
def test_tda_weights_locations_by_deviation_from_mean():
    tda, X = make_random_model().decoder.tda, torch.randn(24, 2, 4, 64)
    G = [tda.temporal(X[:, :, n] + tda.position[n]) for n in range(4)]
    scores = [torch.exp(tda.importance(G_n - sum(G) / 4) / tda.log_temperature.exp()) for G_n in G]
    torch.testing.assert_close(tda(X), sum(score * G_n for score, G_n in zip(scores, G, strict=True)) / sum(scores))


@torch.no_grad()
def test_vga_gate_interpolates_mean_and_attention():
    vga, H, U = make_random_model().decoder.vga, torch.randn(24, 1, 64), torch.randn(24, 1, 128)
    vga.gate.fill_(-50)
    torch.testing.assert_close(vga(H, U)[0], U.mean(0))
    vga.gate.fill_(50)
    vga.v.weight *= 1e5  # attention then picks one step
    assert torch.isclose(vga(H, U)[0], U).all(-1).sum() == 1


@pytest.mark.parametrize(("frames", "kernel"), [(1, 1), (2, 3), (4, 7), (6, 1)])
@torch.no_grad()
def test_vga_segment_equals_mean_of_frame_convolutions(frames, kernel):
    vga = make_random_model(f"model.segment_frames={frames}", f"model.segment_kernel={kernel}").decoder.vga
    H, U = torch.randn(24, 2, 64), torch.randn(24, 2, 128)
    each_frame = F.conv1d(H.permute(1, 2, 0), vga.segment_conv.weight, vga.segment_conv.bias, padding="same")
    segments = each_frame.permute(2, 0, 1).unflatten(0, (-1, frames)).mean(1)
    torch.testing.assert_close(vga(H, U)[1], vga.viseme_head(vga.segment_model(segments)).transpose(0, 1))


def test_documented_viseme_key_matches_mapping():
    page = (Path(__file__).parents[2] / "docs/model.md").read_text("utf-8")
    documented = dict(re.findall(r"^\| `(\w+)` \| ([A-Z ]+) \|", page, re.MULTILINE))
    assert list(documented) == list(CTC_LABELS[1:])
    assert all(set(to_visemes(phonemes)) == {code} for code, phonemes in documented.items())
