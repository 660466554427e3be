"""The settings of the optimization, and their schedules."""

import math
from typing import Literal

from tvta.settings.schema import Int1To8192, NonNegativeInt, Record, ZeroTo100, ZeroToBelowOne, ZeroToOne


class TrainConfig(Record, frozen=True):
    epochs: NonNegativeInt = 100
    batch_clips: Int1To8192 = 32
    seed: NonNegativeInt = 0
    holdout: ZeroToBelowOne = 0.0  # the fraction of the training split that is used for validation
    validation_speakers: tuple[str, ...] = ()
    keep: Literal["last", "best"] = "last"
    patience: NonNegativeInt = 0  # validations without improvement before early stopping; 0 disables it
    least_steps: NonNegativeInt = 0  # `epochs` is raised until the run has this many steps
    non_word_share: ZeroToBelowOne = 0.0  # synthetic negatives per training clip
    score_every: Int1To8192 = 1  # the validation interval, in epochs
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    optimizer: Literal["adam", "adamw", "muon"] = "adam"
    learning_rate: ZeroToOne = 3e-4
    final_learning_rate: ZeroToOne = 5e-6
    warmup_epochs: ZeroTo100 = 1.0
    weight_decay: ZeroToOne = 1e-4

    ce_weight: ZeroTo100 = 1.0
    label_smoothing: ZeroToBelowOne = 0.0
    ctc_weight: ZeroTo100 = 1.0
    kl_weight: ZeroTo100 = 1.0
    spike_rate_weight: ZeroTo100 = 0.5
    ramp_fraction: ZeroToOne = 0.4
    ema_decay: tuple[ZeroToBelowOne, ZeroToBelowOne] = (0.999, 0.9998)  # during the ramp, and after it

    def get_learning_rate(self, epochs_done: float) -> float:
        """A linear warm-up, then a cosine."""
        if epochs_done <= self.warmup_epochs:
            return self.learning_rate * epochs_done / self.warmup_epochs
        cosine = math.cos(math.pi * (epochs_done - self.warmup_epochs) / (self.epochs - self.warmup_epochs))
        return self.final_learning_rate + (self.learning_rate - self.final_learning_rate) * (1 + cosine) / 2

    def get_kl_weight(self, epoch: int) -> float:
        return self.kl_weight * math.exp(-5 * (1 - self._get_ramp_progress(epoch)) ** 2)

    def get_ema_decay(self, epoch: int) -> float:
        during_ramp, after_ramp = self.ema_decay
        return during_ramp if self._get_ramp_progress(epoch) < 1 else after_ramp

    def _get_ramp_progress(self, epoch: int) -> float:
        length = self.ramp_fraction * self.epochs
        return epoch / length if epoch < length else 1
