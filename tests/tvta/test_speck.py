"""The chip's limits, its two simulations, and the Speck encoder."""

from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.support import make_random_model, make_random_voxels
from tvta.config import PRESETS, load_config
from tvta.errors import TvtaError
from tvta.spiking import speck_limits
from tvta.spiking.lif import record_outputs
from tvta.spiking.simulator import Core
from tvta.spiking.speck import PEAK_FRACTION, SURROGATE_WIDTH, Overload, _IntegrateAndFire

UNNORMALIZED = PRESETS["speck"].voxels


def assign_preset_cores(*settings):
    config = load_config("speck", settings=settings)
    return speck_limits.assign_cores(
        speck_limits.build_layer_chain(config.model.speck_layers, config.voxels.side), config.voxels
    )


def simulate_reference_core(layer, inputs):
    """The chip's update rule, neuron by neuron, in Python integers."""
    geometry, states, fired = layer.geometry, {}, []
    for time, y, x, source in inputs.tolist():
        for row, column, channel in product(range(geometry.side), range(geometry.side), range(geometry.outputs)):
            dy, dx = y + geometry.padding - row * geometry.stride, x + geometry.padding - column * geometry.stride
            if 0 <= dy < geometry.kernel and 0 <= dx < geometry.kernel:
                v = states.get((row, column, channel), 0) + int(layer.weight[channel, source, dy, dx])
                if v >= layer.threshold:
                    v -= layer.threshold
                    fired.append([time, row, column, channel])
                states[row, column, channel] = max(v, -layer.threshold)
    return fired


@given(st.integers(1, 5), st.sampled_from([1, 2, 4]), st.integers(2, 6), st.sampled_from([16, 32]), st.integers(0, 99))
def test_core_spikes_match_reference_loop(kernel, stride, side, outputs, seed):
    rng, geometry = np.random.default_rng(seed), speck_limits.Geometry(3, outputs, kernel, stride, side)
    layer = speck_limits.CoreWeights(
        geometry, rng.integers(-8, 9, (outputs, 3, kernel, kernel)).astype(np.float32), threshold=8
    )
    inputs = np.column_stack([np.arange(40), rng.integers(0, [side, side, 3], (40, 3))]).astype(np.int32)
    core = Core(layer)
    actual = np.concatenate([core.run(inputs[:30]), core.run(inputs[30:])])
    assert actual.tolist() == simulate_reference_core(layer, inputs)
    fan_out = F.conv_transpose2d(
        torch.ones(1, outputs, geometry.side, geometry.side), torch.ones(outputs, 1, kernel, kernel), stride=stride
    )
    padded = F.pad(fan_out[0, 0], (0, stride, 0, stride))[geometry.padding :, geometry.padding :]
    np.testing.assert_array_equal(geometry.compute_fan_out(), padded[:side, :side])


def test_core_output_depends_on_spike_order():
    weight = np.zeros((16, 2, 1, 1), np.float32)
    weight[0, :, 0, 0] = 60, -60
    layer = speck_limits.CoreWeights(speck_limits.Geometry(2, 16, 1, 1, 1), weight, threshold=100)

    def count_spikes(*channels):
        return len(Core(layer).run(np.array([[0, 0, 0, channel] for channel in channels], np.int32)))

    assert count_spikes(0, 0, 1, 1) == 1 and count_spikes(1, 1, 0, 0) == 0
    assert count_spikes(1, 1, 1, 1, 0, 0, 0, 0) == 1  # the lower clamp limits the inhibition to 100


def test_stepped_neuron_resets_by_subtraction_and_clamps():
    # v: 250 and two spikes, 50 + 50 and one, -100 core the floor, 99, 100 and one
    current = torch.tensor([250.0, 50, -900, 199, 1])[:, None]
    assert _IntegrateAndFire.apply(current, 100.0, [1] * 5).flatten().tolist() == [2, 1, 0, 0, 1]


def test_surrogate_gradient_matches_autograd():
    torch.manual_seed(0)
    current = (150 * torch.randn(12, 50)).round().requires_grad_()
    weights, clips_per_step, threshold = torch.randn(12, 50), [3, 3, 2, 1, 1], 100.5
    v, spikes = torch.zeros(3, 50), []
    for x in current[:10].split(clips_per_step):
        level = v[: len(x)] + x / threshold
        soft = level * ((level.detach() - 0.5) / SURROGATE_WIDTH + 0.5).clamp(0, 1)
        spikes.append(level.detach().floor().clamp(min=0) + soft - soft.detach())
        v = (level - spikes[-1]).clamp(min=-1)
    expected, actual = torch.cat(spikes), _IntegrateAndFire.apply(current, threshold, clips_per_step)
    torch.testing.assert_close(actual[:10], expected)
    gradients = (torch.autograd.grad((each * weights[: len(each)]).sum(), current)[0] for each in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("log_gain", [-9, 0, 9])
def test_quantized_parameters_fit_integer_ranges(log_gain):
    for core in make_random_model(preset="speck").encoder.cores:
        core.log_gain.data += log_gain
        layer = core.export_weights()
        assert (layer.weight == layer.weight.round()).all()
        assert layer.weight.min() >= -128 and layer.weight.max() <= min(127, layer.threshold) <= layer.threshold < 2**15
        assert layer.weight.max() == 127 or layer.weight.min() == -128 or layer.threshold == 2**15 - 1


def test_training_simulates_half_of_batch_with_gradients():
    encoder = make_random_model(preset="speck").encoder
    voxels = torch.tensor(make_random_voxels(UNNORMALIZED, clips=4))
    voxels[0, 3:], voxels[1, :2], voxels[3, 9:] = 0, 0, 0
    stepped, mixed = encoder(voxels), encoder.train()(voxels)
    assert torch.equal(mixed[:, 2:], stepped[:, 2:]) and not torch.equal(mixed[:, :2], stepped[:, :2])
    assert not mixed[3:, 0].any() and not mixed[:2, 1].any() and mixed[2, :2].any((1, 2)).all()
    mixed[:, :2].sum().backward()
    assert all(weight.grad.any() for weight in encoder.parameters())


def test_simulation_matches_steps_with_excitatory_weights():
    encoder = make_random_model("model.speck_layers=[[16, 3, 2]]", "model.speck_event_share=1", preset="speck").encoder
    encoder.cores[0].offset.data += 5
    voxels = torch.tensor(make_random_voxels(UNNORMALIZED))
    assert encoder.export_weights()[0].weight.min() >= 0
    assert torch.equal(encoder(voxels), encoder.train()(voxels))


def test_penalty_measures_excess_over_peak_and_budget():
    overload, loads = Overload(operations_per_event=1000, bin_us=40_000), torch.zeros(3, 2, 2)
    loads[0, 0, 0] = PEAK_FRACTION * 1.2e6
    assert overload(loads, torch.tensor(1e4)).item() == pytest.approx(0, abs=1e-6)
    loads[1, 1, 1] = (PEAK_FRACTION + 0.5) * 1.2e6
    assert overload(loads, torch.tensor(1e4)).item() == pytest.approx(0.5 / 2)  # in one clip of two
    assert overload(loads, loads.sum() / 3000).item() == pytest.approx(0.25 + 2)


def test_penalty_gradient_lowers_gain_of_overloading_layer():
    model = make_random_model(preset="speck").train()
    with record_outputs(model, Overload) as penalties:
        model(torch.tensor(20 * make_random_voxels(UNNORMALIZED)))
    penalties["encoder.overload"].backward()
    assert all(core.log_gain.grad.sum() > 0 for core in model.encoder.cores[:-1])


def test_memory_matches_vendor_example():
    assert speck_limits.Geometry(16, 32, 3, 1, 64).memory == (8 * 1024, 128 * 1024)


@given(st.lists(st.tuples(st.sampled_from([16, 32, 64]), st.sampled_from([1, 3]), st.just(1)), min_size=1, max_size=4))
def test_core_assignment_matches_exhaustive_search(sizes):
    layers = speck_limits.build_layer_chain(sizes, 22)

    def is_feasible(cores):
        return all(
            np.less_equal(layer.memory, speck_limits.CORES[core]).all()
            for layer, core in zip(layers, cores, strict=True)
        )

    if any(map(is_feasible, permutations(range(9), len(layers)))):
        cores = speck_limits.assign_cores(layers, UNNORMALIZED)
        assert is_feasible(cores) and len(set(cores)) == len(layers)
    else:
        with pytest.raises(TvtaError, match="does not fit"):
            speck_limits.assign_cores(layers, UNNORMALIZED)


def test_core_assignment_reassigns_earlier_layers():
    small, wide = speck_limits.Geometry(2, 16, 3, 2, 8), speck_limits.Geometry(2, 16, 3, 1, 64)
    assert sorted(speck_limits.assign_cores([small, small, wide, wide, wide], UNNORMALIZED)[2:]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.speck_layers=[[64,5,2],[128,3,2]]", "layer 1 .* kernel memory of 131,072, .* limit is 65,536"),
        ("model.speck_layers=[[32,3,1]]", "layer 0 .* neuron memory of 131,072, .* limit is 65,536"),
        ("model.speck_layers=[[64,5,2],[64,3,1]]", "layer 1 .* 64 Ki of kernel .* 64 Ki of neuron .* no core has both"),
        ("model.speck_layers=[[64,5,4],[64,3,1],[64,3,1],[64,3,1]]", "layer 3 .* other layers need all 2 cores"),
        ("model.speck_layers=[[16,3,3]]", "layer 0 .* stride of 3"),
        ("model.speck_layers=[[16,17,2]]", "layer 0 .* kernel size of 17, .* limit is 16"),
        (f"model.speck_layers=[{'[16,1,2],' * 10}]", "9 cores, too few for 10 layers"),
        ("model.speck_layers=[[16,1,64],[16,2,1]]", "too small"),
        ("voxels.normalize=true", "cannot centre the mouth"),
        ("voxels.cell_px=3 voxels.crop_px=90", "by 1, 2 or 4"),
        ("voxels.cell_px=4 voxels.sensor_px=126", "128 pixels per side"),
        ("model.spiking=true", "set only one"),
    ],
)
def test_limit_error_names_layer_and_limit(setting, message):
    with pytest.raises(TvtaError, match=message):
        assign_preset_cores(*setting.split())
