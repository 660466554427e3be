"""One training step: who sees which view, how the losses add up, and what the optimizer does to each parameter."""

import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tests.support import make_random_model, make_random_voxels
from tvta.run import Run
from tvta.settings.train import TrainConfig
from tvta.spiking.lif import Neurons
from tvta.training.distributed import ProcessGroup
from tvta.training.loader import Batch
from tvta.training.muon import orthogonalize_matrices
from tvta.training.optimizer import Optimizer
from tvta.training.trainer import NEGATIVE_LABEL, Trainer

CPU = ProcessGroup(torch.device("cpu"))
VISEME_SEQUENCES = [("OV",), (), ()]
SHORT = ("voxels.frames=4", "model.drop_path=[0,0,0,0]")


def make_trainer(*model_settings, frozen_teacher=None, **train_settings):
    config = TrainConfig(**{"precision": "fp32"} | train_settings)
    return Trainer(make_random_model(*SHORT, *model_settings), VISEME_SEQUENCES, config, CPU, frozen_teacher)


def make_batch(trainer, labels=(0, 1)):
    weak, strong = (make_random_voxels(trainer.student.voxel_config, len(labels), seed) for seed in (1, 2))
    return Batch(torch.tensor(weak), torch.tensor(strong), torch.tensor(labels))


def record_inputs(model):
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    return seen


def test_student_gets_strong_view_and_teacher_weak_view():
    trainer = make_trainer()
    batch, student_inputs, teacher_inputs = (
        make_batch(trainer),
        record_inputs(trainer.student),
        record_inputs(trainer.teacher),
    )
    trainer.step(batch, epoch=0, epochs_done=1)
    assert student_inputs == [batch.strong.tolist()] and teacher_inputs == [batch.weak.tolist()]


def test_frozen_teacher_gets_strong_view():
    trainer = make_trainer(frozen_teacher=make_random_model(*SHORT))
    batch, frozen_inputs, teacher_inputs = (
        make_batch(trainer),
        record_inputs(trainer.frozen_teacher),
        record_inputs(trainer.teacher),
    )
    trainer.step(batch, epoch=0, epochs_done=1)
    assert frozen_inputs == [batch.strong.tolist()] and not teacher_inputs


@pytest.mark.parametrize(("has_frozen_teacher", "ramp"), [(False, math.exp(-1.25)), (True, 1)])
def test_gradient_matches_weighted_losses(has_frozen_teacher, ramp):
    settings = {"ce_weight": 2, "ctc_weight": 3, "kl_weight": 5, "spike_rate_weight": 7}
    frozen_teacher = make_random_model(*SHORT) if has_frozen_teacher else None
    stepped, reference = (
        make_trainer("model.spiking=true", frozen_teacher=frozen_teacher, **settings) for _ in range(2)
    )
    batch = make_batch(stepped)._replace(weight=0.5)
    stepped.step(batch, epoch=20, epochs_done=21)
    losses = reference.compute_losses(batch.weak, batch.strong, batch.labels)
    total = 2 * losses["word"] + 3 * losses["ctc"] + 5 * ramp * losses["kl"] + 7 * losses["spike_rate"]
    (0.5 * total).backward()
    actual, expected = ([weight.grad for weight in each.student.parameters()] for each in (stepped, reference))
    torch.testing.assert_close(actual, expected)


def test_word_loss_matches_smoothed_cross_entropy():
    trainer = make_trainer(label_smoothing=0.3)
    batch = make_batch(trainer)
    expected = F.cross_entropy(trainer.student.train()(batch.strong)[0], batch.labels, label_smoothing=0.3)
    torch.testing.assert_close(trainer.compute_losses(*batch[:3])["word"], expected)


@pytest.mark.parametrize(("fraction", "labels"), [(0.1, (0, NEGATIVE_LABEL)), (0.1, (0, 0)), (0, (0, NEGATIVE_LABEL))])
def test_losses_with_negatives_match_worked_out_values(fraction, labels):
    trainer = make_trainer(non_word_share=fraction, label_smoothing=0.3)
    for model, odds in (
        (trainer.student, [4.0, 3, 2]),
        (trainer.teacher, [1.0, 1, 1]),
    ):  # the negative class has odds of 1
        for head in (model.decoder.classifier, model.decoder.vga.viseme_head):
            head.weight.data.zero_(), head.bias.data.zero_()
        model.decoder.classifier.bias.data = torch.tensor(odds).log()
    word = {0: -0.7 * math.log(0.4) - 0.1 * math.log(0.4 * 0.3 * 0.2), NEGATIVE_LABEL: -math.log(0.1)}
    ctc = {0: -math.log(3 / 15**2), NEGATIVE_LABEL: 0}  # three paths through two segments spell one viseme
    expected = {
        "word": sum(word[label] for label in labels) / 2,
        "ctc": sum(ctc[label] for label in labels) / 2,
        "kl": sum(0.25 * math.log(0.25 / probability) for probability in (0.4, 0.3, 0.2, 0.1)),
    }
    losses = trainer.compute_losses(*make_batch(trainer, labels)[:3], has_negatives=NEGATIVE_LABEL in labels)
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("spiking", ["false", "true"])
def test_bf16_logit_error_is_within_rounding_bound(spiking):
    """A potential within rounding of the threshold flips a spike, and each layer multiplies the flips, to one spike
    in seven at the last. No rounding bound covers that, so the bf16 pass is given the spikes of the FP32 one."""
    spikes, outputs = {}, []

    def make_spike_replay_hook(name):
        return lambda _, __, fired: fired + (spikes.setdefault(name, fired).to(fired.dtype) - fired).detach()

    for precision in ("fp32", "bf16"):
        trainer = make_trainer(f"model.spiking={spiking}", precision=precision)
        for name, layer in trainer.student.named_modules():
            if isinstance(layer, Neurons):
                layer.register_forward_hook(make_spike_replay_hook(name))
        trainer.student.register_forward_hook(lambda _, __, logits: outputs.append(logits))
        trainer.step(make_batch(trainer), epoch=0, epochs_done=1)
        assert all(weight.grad.isfinite().all() for weight in trainer.student.parameters())
    # bf16 rounds by up to 2^-8. About 64 roundings lie on the longest path, and independent errors add as squares.
    bound = math.sqrt(64) * 2**-8
    for exact, mixed in zip(*outputs, strict=True):
        assert mixed.dtype == torch.bfloat16
        assert (mixed - exact).abs().max() < bound * exact.abs().max()


def test_rnns_stay_in_fp32_under_autocast():
    trainer, seen = make_trainer(precision="bf16"), []
    for rnn in (layer for layer in trainer.student.modules() if isinstance(layer, torch.nn.RNNBase)):
        rnn.register_forward_pre_hook(
            lambda _, inputs: seen.append((inputs[0].dtype, torch.is_autocast_enabled("cpu")))
        )
    trainer.compute_losses(*make_batch(trainer)[:3])
    assert seen == [(torch.float32, False)] * 2


def compute_updates(gradient, **train_settings):
    """Each parameter's first value, and what one step at a learning rate of 0.1 adds to it."""
    model = make_random_model(*SHORT)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for weight in model.parameters():
        weight.grad = gradient(weight)
    Optimizer(model, TrainConfig(**train_settings)).step(0.1)
    return before, {name: weight.detach() - before[name] for name, weight in model.named_parameters()}


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "muon"])
def test_weight_decay_skips_batch_norm_and_mamba_dynamics(optimizer):
    before, changes = compute_updates(torch.zeros_like, optimizer=optimizer, weight_decay=0.5)
    exempt = {name for name in before if name.startswith("encoder.") and ".norm." in name}
    for mixer in ("forwards", "backwards"):
        exempt |= {f"decoder.tda.temporal.{mixer}.{name}" for name in ("A_log", "D", "dt_proj.bias")}
    assert {name for name, change in changes.items() if not change.any()} == exempt
    for name in before.keys() - exempt:
        decay = 0.5 * before[name]
        expected = decay / (decay.abs() + 1e-8) if optimizer == "adam" else decay  # Adam rescales a coupled decay
        torch.testing.assert_close(changes[name], -0.1 * expected)


def test_muon_orthogonalizes_hidden_matrices_per_gate():
    _, changes = compute_updates(torch.randn_like, optimizer="muon", weight_decay=0)
    by_adamw = {name for name, change in changes.items() if change.abs().median() == pytest.approx(0.1, rel=1e-4)}
    assert {name for name, change in changes.items() if change.ndim < 2} <= by_adamw
    assert {name.removesuffix(".weight") for name in by_adamw if changes[name].ndim >= 2} == {
        "encoder.embedding.conv",
        *(f"decoder.{name}" for name in ("tda.position", "tda.importance.2", "vga.v", "vga.viseme_head", "classifier")),
        *(f"decoder.tda.temporal.{way}.{name}" for way in ("forwards", "backwards") for name in ("A_log", "conv1d")),
    }
    convolution = changes["encoder.blocks.3.first.conv.weight"].flatten(1)
    for matrix in (convolution, *changes["decoder.word_encoder.rnn.weight_hh_l0"].chunk(3)):
        values = torch.linalg.svdvals(matrix) / (0.1 * 0.2 * math.sqrt(max(matrix.shape)))
        assert values.max() < 1.21 and values.quantile(0.1) > 0.68  # the band that the quintic maps into itself


@pytest.mark.parametrize("shape", [(3, 8, 8), (2, 6, 40), (2, 40, 6)])
def test_orthogonalize_applies_quintic_to_singular_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(
        orthogonalize_matrices(matrices).double(), left * values[:, None] @ right, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_restored_trainer_continues_exactly(optimizer):
    first, restored = (make_trainer(optimizer=optimizer) for _ in range(2))
    batch = make_batch(first)
    first.step(batch, epoch=0, epochs_done=1)
    restored.restore_states(
        {part: {k: v.contiguous() for k, v in state.items()} for part, state in first.collect_states().items()}
    )
    for trainer in (first, restored):
        trainer.step(batch, epoch=1, epochs_done=2)
    torch.testing.assert_close(restored.collect_states(), first.collect_states(), atol=0, rtol=0)


def test_indexed_optimizer_state_maps_to_parameters():
    run = Run.open(Path(__file__).parents[1] / "formats" / "v1" / "run")
    model, stored = run.load_model(), run.read_state("optimizer")
    optimizer = Optimizer(model, run.record.config.train)
    optimizer.load_state_dict(stored)
    state, names = optimizer.state_dict(), [name for name, _ in model.named_parameters()]
    norms = [name for name in names if name.startswith("encoder.") and ".norm." in name]
    assert len(state) == len(stored)
    for number, name in enumerate([name for name in names if name not in norms] + norms):
        assert state[f"{name}.exp_avg"].shape == model.get_parameter(name).shape
        for field in ("step", "exp_avg", "exp_avg_sq"):
            assert torch.equal(state[f"{name}.{field}"], stored[f"{number}.{field}"])
