"""The captured training step, on a CPU double of a CUDA graph. tests/gpu/test_training_step.py has the real one."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import make_random_model, make_random_voxels
from tvta.settings.train import TrainConfig
from tvta.training.distributed import ProcessGroup
from tvta.training.loader import Batch
from tvta.training.trainer import Trainer


class RecordedGraph(TorchDispatchMode):
    """As with a CUDA graph, a capture has no effect, and a replay repeats the operations on the same memory."""

    def __init__(self):
        super().__init__()
        self.operations, self.initial_memory = [], {}

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        for memory in list_storages((arguments, keywords)):
            self.initial_memory.setdefault(memory.data_ptr(), (memory, memory.clone()))
        result = operation(*arguments, **(keywords or {}))
        if operation.namespace == "aten":
            self.operations.append((operation, arguments, keywords or {}, list_storages(result)))
        return result

    @contextmanager
    def capture(self, **_):
        with self:
            yield
        for memory, content in self.initial_memory.values():
            memory.copy_(content)

    @torch.no_grad()
    def replay(self):
        for operation, arguments, keywords, outputs in self.operations:
            for memory, content in zip(outputs, list_storages(operation(*arguments, **keywords)), strict=True):
                memory.copy_(content)


def list_storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@pytest.fixture(autouse=True)
def cuda_double(monkeypatch):
    for name, double in {"Stream": Mock, "current_stream": Mock, "stream": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, double)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", RecordedGraph.capture)
    monkeypatch.setattr("tvta.training.trainer.cpu_kernels", nullcontext)  # they bypass the dispatcher
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM's outputs depend on the grad mode


def train_steps(optimizer, can_capture):
    """The losses and the final states, and how often Python ran the student. All scheduled scalars change."""
    model = make_random_model("voxels.frames=4", "model.drop_path=[0,0,0,0]")
    config = TrainConfig(optimizer=optimizer, precision="fp32", ramp_fraction=0.5)
    trainer = Trainer(model, [("OV",), ("LB", "BV"), ()], config, ProcessGroup(torch.device("cpu")))
    trainer._can_capture = can_capture
    forward_hook = Mock(return_value=None)
    model.register_forward_hook(forward_hook)
    losses = []
    for step in range(3):
        weak, strong = (torch.tensor(make_random_voxels(model.voxel_config, 2, 2 * step + view)) for view in (0, 1))
        result = trainer.step(Batch(weak, strong, torch.tensor([step, 0])), 25 * step, 2**step / 4)
        losses.append({name: loss.item() for name, loss in result.items()})
    return losses, trainer.collect_states(), forward_hook.call_count


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_replayed_steps_equal_eager_steps(optimizer):
    *expected, _ = train_steps(optimizer, can_capture=False)
    *actual, forward_count = train_steps(optimizer, can_capture=True)
    assert forward_count == 2  # the first step and the capture
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_capture_failure_falls_back_to_eager_steps(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    *expected, _ = train_steps("adam", can_capture=False)
    *actual, forward_count = train_steps("adam", can_capture=True)
    assert forward_count == 3
    assert capsys.readouterr().err.count("capture failed: CUDA out of memory") == 1
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
