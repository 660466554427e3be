import math

import pytest
import torch

from tests.support import make_random_model, make_random_voxels
from tvta.data.dataset import list_clips
from tvta.metrics.evaluation import evaluate
from tvta.settings.train import TrainConfig
from tvta.training.distributed import ProcessGroup
from tvta.training.loader import Batch
from tvta.training.trainer import Trainer

CPU = ProcessGroup(torch.device("cpu"))


def test_schedules_match_paper():
    paper = TrainConfig()
    assert [paper.get_learning_rate(e) for e in (0.5, 1, 50.5, 100)] == pytest.approx([1.5e-4, 3e-4, 1.525e-4, 5e-6])
    assert [paper.get_kl_weight(e) for e in (0, 20, 40, 99)] == pytest.approx([math.exp(-5), math.exp(-1.25), 1, 1])
    assert [paper.get_ema_decay(e) for e in (0, 39, 40)] == [0.999, 0.999, 0.9998]


def test_losses_match_expected_values():
    trainer = Trainer(make_random_model(), [("OV",), (), ()], TrainConfig(precision="fp32"), CPU)
    for model, odds in ((trainer.student, [2.0, 1, 1]), (trainer.teacher, [1.0, 1, 1])):
        for head in (model.decoder.classifier, model.decoder.vga.viseme_head):
            head.weight.data.zero_(), head.bias.data.zero_()
        model.decoder.classifier.bias.data = torch.tensor(odds).log()
    voxels = torch.tensor(make_random_voxels(trainer.student.voxel_config, clips=2))
    losses = {name: loss.item() for name, loss in trainer.compute_losses(voxels, voxels, torch.tensor([0, 1])).items()}
    assert losses == pytest.approx(
        {
            "word": (math.log(2) + math.log(4)) / 2,
            "ctc": -math.log(78 / 15**12) / 2,  # 12 * 13 / 2 alignments give one viseme; the other clip has none
            "kl": (math.log(2 / 3) + 2 * math.log(4 / 3)) / 3,
        },
        rel=1e-5,
    )


def test_teacher_equals_moving_average_of_student():
    trainer = Trainer(make_random_model(), [()] * 3, TrainConfig(ema_decay=(0.75, 0.9), learning_rate=0.1), CPU)
    before = {key: value.clone() for key, value in trainer.teacher.state_dict().items() if value.is_floating_point()}
    voxels = torch.tensor(make_random_voxels(trainer.student.voxel_config, clips=2))
    trainer.step(Batch(voxels, voxels, torch.tensor([0, 1])), epoch=0, epochs_done=1)
    student, teacher = trainer.student.state_dict(), trainer.teacher.state_dict()
    assert not torch.equal(student["decoder.classifier.bias"], before["decoder.classifier.bias"])
    for key, value in before.items():
        torch.testing.assert_close(teacher[key], 0.75 * value + 0.25 * student[key])


def test_trained_model_generalizes_to_test_speakers(run, data):
    assert evaluate(run.load_model(), list_clips(data, "test")).accuracy >= 0.9
    first, *_, last = run.read_metrics()
    assert last.losses["ctc"] < first.losses["ctc"] / 2
