"""The student, its EMA teacher and the optimizer, and one step of training them."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.metrics.confidence import NEGATIVE_LABEL
from tvta.model.encoder import Encoder
from tvta.model.kernels import cpu_kernels
from tvta.model.network import TVTA
from tvta.run import States
from tvta.settings.train import TrainConfig
from tvta.spiking.lif import Neurons, record_outputs
from tvta.spiking.speck import Overload, SpeckEncoder
from tvta.training.ctc import VisemeLoss
from tvta.training.cuda_graph import GraphedStep, Losses
from tvta.training.distillation import compute_state_loss, normalize_voxels, record_states
from tvta.training.distributed import ProcessGroup
from tvta.training.initialization import warn_if_exceeds_chip
from tvta.training.loader import Batch
from tvta.training.memory import retain_freed_memory
from tvta.training.optimizer import Optimizer


class Trainer:
    def __init__(
        self,
        model: TVTA,
        viseme_sequences: Sequence[Sequence[str]],
        config: TrainConfig,
        processes: ProcessGroup,
        frozen_teacher: TVTA | None = None,
    ) -> None:
        """`viseme_sequences` contains each word's visemes. A word with none adds nothing to the CTC loss.

        A `frozen_teacher` is a trained model that replaces the EMA teacher as the target of the KL loss.
        """
        self.config, self.device = config, (device := processes.device)
        if device.type == "cpu":
            retain_freed_memory()
        warn_if_exceeds_chip(model)
        self.bf16 = config.precision == "bf16" or (config.precision == "auto" and _has_fast_bf16(device))
        self.student = model.to(device)
        if device.type != "cpu":
            self.student.encoder.to(memory_format=torch.channels_last)
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval().to(device)
        self.frozen_teacher = frozen_teacher and frozen_teacher.eval().to(device)
        self._parallel_student = processes.wrap_data_parallel(self.student)
        self._ema_tensors = (_list_floating_state(self.teacher), _list_floating_state(self.student))
        self.optimizer = Optimizer(model, config)
        self._viseme_loss = VisemeLoss([*viseme_sequences, ()]).to(device)  # the last is NEGATIVE_LABEL's
        self._graphed_step: GraphedStep | None = None
        self._can_capture = device.type == "cuda" and processes.size == 1 and _is_capturable(model, frozen_teacher)
        if self._can_capture:
            torch.backends.cudnn.benchmark = True  # shapes are static, so each convolution is tuned once

    def step(self, batch: Batch, epoch: int, epochs_done: float) -> Losses:
        """Train on `batch` without waiting for the device. The returned scalars are valid until the next step.

        The losses are scaled so that their mean over the processes is their mean over the whole batch.
        """
        config = self.config
        strong = batch.strong.to(self.device, non_blocking=True)
        weak = strong if batch.weak is None else batch.weak.to(self.device, non_blocking=True)
        labels = batch.labels.to(self.device, non_blocking=True)
        kl_weight = config.kl_weight if self.frozen_teacher else config.get_kl_weight(epoch)
        scalars = [kl_weight, config.get_learning_rate(epochs_done)]
        update = partial(self._update_student, batch.weight, batch.has_negatives)
        if self._can_capture:
            self._graphed_step = self._graphed_step or GraphedStep(update)
            losses = self._graphed_step(weak, strong, labels, *(torch.full((), x, device=self.device) for x in scalars))
        else:
            losses = update(weak, strong, labels, *scalars)
        self.update_teacher(config.get_ema_decay(epoch))
        return losses

    def _update_student(
        self,
        batch_weight: float,
        has_negatives: bool,
        weak: Tensor,
        strong: Tensor,
        labels: Tensor,
        kl_weight: float | Tensor,
        learning_rate: float | Tensor,
    ) -> Losses:
        config = self.config
        weights = {
            "word": config.ce_weight,
            "ctc": config.ctc_weight,
            "kl": kl_weight,
            "states": config.kl_weight,
            "spike_rate": config.spike_rate_weight,
            "load": config.spike_rate_weight,
        }
        self.student.zero_grad()
        losses = self.compute_losses(weak, strong, labels, has_negatives)
        losses = {name: batch_weight * loss for name, loss in losses.items()}
        torch.stack([weights[name] * loss for name, loss in losses.items()]).sum().backward()
        self.optimizer.step(learning_rate)
        return {name: loss.detach() for name, loss in losses.items()}

    def compute_losses(self, weak: Tensor, strong: Tensor, labels: Tensor, has_negatives: bool = False) -> Losses:
        with (
            record_outputs(self.student, Neurons) as spikes,
            record_outputs(self.student, Overload) as overloads,
            record_states(self.student) as states,
        ):
            logits, viseme_logits = self._forward(self._parallel_student.train(), strong)
        has_negatives = self.config.non_word_share > 0 or has_negatives
        log_probabilities = _compute_log_probabilities(logits, has_negatives)
        losses = {"word": self._compute_cross_entropy(log_probabilities, labels)}
        if viseme_logits.numel():
            losses["ctc"] = self._viseme_loss(viseme_logits, labels)
        if self.config.kl_weight:
            target, target_states = self._compute_targets(weak, strong)
            target = _compute_log_probabilities(target, has_negatives)
            losses["kl"] = F.kl_div(log_probabilities, target, reduction="batchmean", log_target=True)
            if self.frozen_teacher and isinstance(self.student.encoder, SpeckEncoder):
                losses["states"] = compute_state_loss(states, target_states)  # its encoder is randomly initialized
        if spikes:
            spike_count = torch.stack([layer.sum(dtype=torch.float32) for layer in spikes.values()]).sum()
            step_count = strong.shape[0] * strong.shape[1]
            losses["spike_rate"] = spike_count / (step_count * sum(layer[0].numel() for layer in spikes.values()))
        if overloads:
            (losses["load"],) = overloads.values()
        return losses

    @torch.no_grad()
    def update_teacher(self, decay: float) -> None:
        """Batch norm's statistics are averaged along with the weights that they belong to."""
        torch._foreach_lerp_(*self._ema_tensors, 1 - decay)

    def collect_states(self) -> States:
        optimizer = self.optimizer.state_dict()
        return {"student": self.student.state_dict(), "teacher": self.teacher.state_dict(), "optimizer": optimizer}

    def restore_states(self, states: States) -> None:
        self.student.load_state_dict(states["student"])
        self.teacher.load_state_dict(states["teacher"])
        self.optimizer.load_state_dict(states["optimizer"])

    @torch.no_grad()
    def _compute_targets(self, weak: Tensor, strong: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits and the states of the frozen teacher on the student's own view, or else of the EMA teacher."""
        teacher, view = (self.frozen_teacher, strong) if self.frozen_teacher else (self.teacher, weak)
        if teacher.voxel_config != self.student.voxel_config:
            view = normalize_voxels(view, teacher.voxel_config)
        with record_states(teacher) as states:
            logits, _ = self._forward(teacher, view)
        return logits, states

    def _forward(self, model: nn.Module, voxels: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16), cpu_kernels():
            logits, viseme_logits = model(voxels)
        return logits.float(), viseme_logits.float()

    def _compute_cross_entropy(self, log_probabilities: Tensor, labels: Tensor) -> Tensor:
        """Smoothing spreads a word's label over the real words, and does not apply to negative samples."""
        label_term = log_probabilities[torch.arange(len(labels), device=labels.device), labels]
        uniform_term = log_probabilities[:, : len(self.student.words)].mean(1)
        smoothing = self.config.label_smoothing * (labels != NEGATIVE_LABEL)
        return -torch.lerp(label_term, uniform_term, smoothing).mean()


def _is_capturable(model: TVTA, frozen_teacher: TVTA | None) -> bool:
    """Spiking encoders and distillation have data-dependent shapes, and a user's own block may have them."""
    is_builtin = all(type(module).__module__.startswith(("torch.", "tvta.")) for module in model.modules())
    return is_builtin and isinstance(model.encoder, Encoder) and frozen_teacher is None


def _list_floating_state(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]


def _compute_log_probabilities(logits: Tensor, has_negatives: bool) -> Tensor:
    """The network scores real words only. Negative samples are one more class, whose logit is always 0."""
    return F.pad(logits, (0, int(has_negatives))).log_softmax(-1)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
