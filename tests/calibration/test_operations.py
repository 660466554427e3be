import sys
from unittest.mock import MagicMock

import pytest
import torch

from calibration.operations import measure_operations
from tvta.data.dataset import list_clips
from tvta.model.spiking_encoder import Synapses


@pytest.fixture
def count_with_neurobench(monkeypatch):
    monkeypatch.setitem(sys.modules, "snntorch", MagicMock(SpikingNeuron=type("Unused", (), {})))
    from neurobench.metrics.utils.layers import single_layer_MACs

    return single_layer_MACs


@torch.no_grad()
def test_spiking_encoder_counts_match_neurobench(spiking_run, data, count_with_neurobench):
    model, clips = spiking_run.load_model(), list_clips(data, "test")[:1]
    counted = {layer.name: layer for layer in measure_operations(model, clips).layers}
    layers, inputs = {module: name for name, module in model.named_modules() if isinstance(module, Synapses)}, {}
    for module in layers:
        module.register_forward_pre_hook(lambda module, x: inputs.update({module: x[0][:24].clone()}))
    model(torch.tensor(clips[0].compute_voxels(model.voxel_config))[None])
    assert len(layers) == 10
    for module, name in layers.items():
        weight, _ = module.get_deployed_weights()
        deployed = torch.nn.Conv2d(
            *weight.shape[1::-1], weight.shape[2:], module.conv.stride, module.conv.padding, bias=False
        )
        deployed.weight.copy_(weight)
        effective, is_spiking = count_with_neurobench(inputs[module].clone(), deployed)
        dense, _ = count_with_neurobench(inputs[module].clone(), deployed, total=True)
        actual = counted[name]
        expected = (dense, 0, effective) if is_spiking else (dense, effective, 0)
        assert (actual.dense, actual.multiply_accumulates, actual.accumulates) == pytest.approx(expected, rel=1e-6)
        assert actual.footprint_bytes == 4 * (weight.numel() + len(weight))  # as the NIR file stores them
    assert counted["encoder.pool_neurons"].spike_rate == pytest.approx(inputs[model.encoder.blocks[0].first].mean())


def test_conventional_model_counts_match_calculated_values(run, data):
    operations = measure_operations(run.load_model(), list_clips(data, "test")[:2])
    counted = {layer.name: layer for layer in operations.layers}
    # Along a side of 44, a kernel of 5 at stride 2 has 22 * 5 taps, of which three fall on padding.
    assert counted["encoder.embedding"].dense == 24 * 6 * 16 * 107**2
    assert counted["decoder.word_encoder.rnn"].dense == 24 * 2 * 3 * 64 * (64 + 64)
    assert counted["decoder.classifier"].footprint_bytes == 4 * (128 + 1) * 8
    assert operations.encoder.accumulates == 0 and operations.encoder.spike_rate is None
    assert 0 < operations.encoder.multiply_accumulates < operations.encoder.dense
