"""The GPU's training step. Without `--gpu` it runs on meta tensors, which raise on any read of a value."""

import copy
import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_random_model, make_random_voxels
from tvta.config import load_config
from tvta.data.dataset import list_clips
from tvta.model.encoder import repeat_evenly
from tvta.run import Run
from tvta.settings.train import TrainConfig
from tvta.training.distributed import ProcessGroup
from tvta.training.loader import Batch, count_batches, create_loader
from tvta.training.loop import train
from tvta.training.sparse import encode_clips
from tvta.training.trainer import Trainer

VISEME_SEQUENCES = [("OV",), ("LB", "BV"), ()]


@pytest.fixture
def cuda(real):
    return torch.device("cuda") if real else pytest.skip("needs --gpu")


def make_batch(model, seed):
    weak, strong = (make_random_voxels(model.voxel_config, 3, seed + view) for view in (0, 100))
    strong[:, 3 + seed :] = 0
    return Batch(encode_clips(weak), encode_clips(strong), torch.tensor([0, 1, -1]), has_negatives=True)


def test_meta_step_reads_no_device_value(meta_device, monkeypatch):
    triton_scan = pytest.importorskip("tvta.model.kernels.triton_scan")
    launches = []
    monkeypatch.setattr(triton_scan, "_launch_kernel", lambda kernel, *_: launches.append(kernel.__name__))
    monkeypatch.setattr("tvta.model.scan.find_triton_error", lambda _: None)
    model = make_random_model("voxels.frames=4")
    trainer = Trainer(model, VISEME_SEQUENCES, TrainConfig(precision="fp32"), ProcessGroup(meta_device))
    monkeypatch.setattr(trainer.optimizer, "step", lambda _: None)  # fused Adam rejects meta tensors
    losses = trainer.step(make_batch(model, 0), epoch=0, epochs_done=1)
    assert list(losses) == ["word", "ctc", "kl"]
    assert launches == ["scan_forward"] * 4 + ["scan_backward"] * 2
    assert model.encoder.blocks[0].first.conv.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_step_has_no_synchronizations(cuda, optimizer):
    model = make_random_model("model.gru_layers=2")
    trainer = Trainer(model, VISEME_SEQUENCES, TrainConfig(optimizer=optimizer), ProcessGroup(cuda))
    batch = make_batch(model, 0)
    trainer.step(batch, epoch=0, epochs_done=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            losses = trainer.step(batch, epoch=0, epochs_done=1)
            losses["word"].item()  # the only synchronization, which shows that they are counted
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_graph_replay_matches_cpu_steps(cuda, optimizer, monkeypatch):
    """Each step starts from the CPU's state, which also tests `restore` into channels-last parameters."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config = TrainConfig(optimizer=optimizer, precision="fp32", learning_rate=1e-3)
    model = make_random_model("model.drop_path=[0,0,0,0]", "model.skip_empty_frames=false")
    on_cpu, on_gpu = (
        Trainer(copy.deepcopy(model), VISEME_SEQUENCES, config, ProcessGroup(device))
        for device in (torch.device("cpu"), cuda)
    )
    on_cpu.step(make_batch(model, 9), epoch=0, epochs_done=0.1)
    on_gpu.restore_states(on_cpu.collect_states())
    initial = torch.nn.utils.parameters_to_vector(on_cpu.student.parameters()).detach()
    for step in range(4):  # the batch, the KL weight and the learning rate all change
        expected, actual = (
            each.step(make_batch(model, step), 10 * step, 0.25 * (step + 1)) for each in (on_cpu, on_gpu)
        )
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_device=False)
    expected, actual = (
        torch.cat([weight.detach().cpu().flatten() for weight in each.student.parameters()]) - initial
        for each in (on_cpu, on_gpu)
    )
    # A learning rate frozen at capture would shrink the total update by 60%.
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_gpu_run_resumes_and_loads_on_cpu(cuda, data, tmp_path):
    train(data, tmp_path / "run", "tiny", settings=["train.epochs=2"])
    train(data, tmp_path / "run", settings=["train.epochs=14"])
    run = Run.open(tmp_path / "run")
    assert run.read_metrics()[-1].accuracy["student"] > 0.8
    assert all(weight.is_cpu for weight in run.load_model().parameters())


def test_gpu_loader_has_static_shapes_and_covers_each_epoch(cuda, data):
    config = load_config("tiny", settings=["train.non_word_share=0"])
    loader = iter(create_loader(list_clips(data, "train")[:37], range(37), config, [0, 1], ProcessGroup(cuda)))
    for _ in range(2):
        batches = list(islice(loader, count_batches(37, config)))
        assert [batch.strong.shape[0] for batch in batches] == [13] * 3
        assert set(torch.cat([batch.labels for batch in batches]).tolist()) == set(range(37))


@given(st.integers(1, 3), st.integers(1, 700), st.sampled_from([0, 0.001, 0.1, 1]), st.integers(0, 99))
def test_sparse_voxels_round_trip(clip_count, voxel_count, density, seed):
    rng = np.random.default_rng(seed)
    shape = (clip_count, 1, 2, 1, voxel_count)
    voxels = (rng.integers(1, 128, shape) * (rng.random(shape) < density)).astype(np.uint8)
    np.testing.assert_array_equal(encode_clips(voxels).to(torch.device("cpu")), voxels)


@pytest.mark.parametrize("preset", ["paper", "small"])
def test_sparse_batch_is_under_a_tenth_of_dense_views(preset, data):
    config = load_config(preset)
    clips = list_clips(data, "train")[::8]
    loader = create_loader(clips, range(len(clips)), config, [0], ProcessGroup(torch.device("meta")))
    batch = next(iter(loader))
    sparse_bytes = sum(view.gaps.nbytes + view.counts.nbytes for view in (batch.weak, batch.strong) if view)
    assert sparse_bytes < 0.1 * 2 * np.prod(batch.strong.shape)


@given(st.integers(1, 200), st.data())
def test_repeated_windows_keep_each_selected_window(length, data):
    selected_count = data.draw(st.integers(1, length))
    order, ranks = torch.arange(length).flip(0), torch.arange(selected_count)
    stretched, slots = repeat_evenly(order, ranks, torch.tensor(selected_count))
    assert torch.equal(stretched[slots], order[:selected_count])
    repeats = stretched.unique(return_counts=True)[1]
    assert len(repeats) == selected_count and repeats.max() - repeats.min() <= 1
