import pytest
import torch

from tests.support import make_random_model, make_random_voxels
from tvta.model.spiking_encoder import MAX_BIAS
from tvta.spiking.lif import THRESHOLD, Neurons, record_outputs


def test_neuron_leaks_fires_and_resets():
    # v: 0.56, 0.63 and a spike, 0.56, 0.07, 0.569, 0.946 and a spike
    current = torch.tensor([0.64, 0.64, 0.64, 0, 0.64, 1])[:, None]
    assert Neurons()(current, [1] * 6).flatten().tolist() == [0, 1, 0, 0, 0, 1]


def test_surrogate_gradient_matches_autograd():
    torch.manual_seed(0)
    current, weights, clips_per_step = torch.randn(12, 5, requires_grad=True), torch.randn(12, 5), [3, 3, 2, 1, 1]
    v, spikes = torch.zeros(3, 5), []
    for x in current[:10].split(clips_per_step):
        v = (v[: len(x)] + 7 * x) / 8
        soft, hard = 1.5 * (v - THRESHOLD) / (1 + 3 * (v - THRESHOLD).abs()), (v > THRESHOLD).float()
        spikes.append(hard + soft - soft.detach())
        v = v * (1 - hard)
    expected, actual = torch.cat(spikes), Neurons()(current, clips_per_step)
    torch.testing.assert_close(actual[:10], expected)
    gradients = (torch.autograd.grad((each * weights[: len(each)]).sum(), current)[0] for each in (actual, expected))
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_spikes_are_independent_of_batch_and_absent_without_events():
    model = make_random_model("model.spiking=true")
    for name, parameter in model.encoder.named_parameters():
        parameter += 3 * name.endswith("norm.bias")  # these would fire continuously without the cap
    voxels = torch.tensor(make_random_voxels(model.voxel_config, clips=4)) * 5
    voxels[0, 3:], voxels[1, 2:20], voxels[2] = 0, 0, 0
    batched = model.encoder(voxels)
    torch.testing.assert_close(batched, torch.cat([model.encoder(clip[None]) for clip in voxels], 1), atol=0, rtol=0)
    assert batched[23, 1].any() and batched[3, 0].any()  # the window of step 3 still contains frame 2
    assert not any(empty_steps.any() for empty_steps in (batched[4:, 0], batched[3:19, 1], batched[:, 2]))
    with record_outputs(model, Neurons) as spikes:
        model(voxels[1:2])
    assert len(spikes) == 10 and not any(layer[3:19].any() for layer in spikes.values())


def test_training_caps_bias():
    layer = make_random_model("model.spiking=true").encoder.pool.train()
    layer.norm.bias.data += 3
    x = torch.cat([torch.rand(3, 32, 6, 6).round(), torch.zeros(1, 32, 6, 6)])
    assert layer(x)[-1].flatten().tolist() == pytest.approx([MAX_BIAS] * 144 + [MAX_BIAS / 2] * 144, abs=1e-5)


@pytest.mark.parametrize("copies", [1, 2, 3])
@torch.no_grad()
def test_deployed_weights_match_training_currents(copies):
    layer = make_random_model(
        "model.spiking=true", f"model.neurons_per_channel={copies}", "model.pruned=0"
    ).encoder.pool
    x = torch.cat([(torch.rand(3, 16 * copies, 6, 6) < 0.1).float(), torch.zeros(1, 16 * copies, 6, 6)])
    deployed = layer(x)
    layer.train().norm.eval()
    torch.testing.assert_close(deployed, layer(x), atol=0.01, rtol=0)
    torch.testing.assert_close(deployed[:, :16] / copies, deployed[:, -16:], atol=0.01, rtol=0)


def test_pruning_removes_smallest_weights_per_neuron():
    unpruned, pruned = (
        make_random_model("model.spiking=true", f"model.pruned={fraction}")
        .encoder.pool.get_deployed_weights()[0][:16, :16]
        .flatten(1)
        for fraction in (0, 0.25)
    )
    is_nonzero = pruned != 0
    assert is_nonzero.sum(1).tolist() == [108] * 16 and (pruned[is_nonzero] == unpruned[is_nonzero]).all()
    assert ((unpruned.abs() * ~is_nonzero).amax(1) <= unpruned.abs().where(is_nonzero, torch.inf).amin(1)).all()


def test_deployed_weights_are_cached_until_parameters_change():
    layer = make_random_model("model.spiking=true").encoder.pool
    with torch.inference_mode():
        weight, bias = layer.get_deployed_weights()
    assert layer.get_deployed_weights()[0] is weight and not weight.is_inference()
    layer.norm.running_mean.data += 1
    assert not torch.equal(layer.get_deployed_weights()[1], bias)
