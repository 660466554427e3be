"""The CTC loss in tensor operations of static shape. On a GPU, `torch.nn.functional.ctc_loss` waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tvta.text.visemes import BLANK, CTC_LABELS

LOG_ZERO = -1e30  # finite, because the gradient of logsumexp over -inf alone is NaN


class VisemeLoss(nn.Module):
    """The mean over clips of the CTC loss per viseme. A word with no visemes contributes 0."""

    state_labels: Tensor
    log_initial: Tensor
    log_transitions: Tensor
    log_final: Tensor
    weights: Tensor

    def __init__(self, viseme_sequences: Sequence[Sequence[str]]) -> None:
        """`viseme_sequences` has one entry for each label. Its CTC states are its visemes, with blanks around each."""
        super().__init__()
        lengths = torch.tensor([len(visemes) for visemes in viseme_sequences])
        states = torch.arange(2 * int(lengths.max()) + 1)
        state_labels = torch.full((len(lengths), len(states)), BLANK)
        for row, visemes in zip(state_labels, viseme_sequences, strict=True):
            row[1 : 2 * len(visemes) : 2] = torch.tensor([CTC_LABELS.index(viseme) for viseme in visemes])

        # A path repeats a state, advances by one, or skips the blank between two different visemes.
        advance = states[:, None] - states  # [to, from]
        labels_differ = state_labels[:, :, None] != state_labels[:, None, :]  # [labels, to, from]
        is_transition = (advance == 0) | (advance == 1) | ((advance == 2) & labels_differ)
        last_state = 2 * lengths[:, None]
        is_final = (states == last_state) | (states == last_state - 1)

        self.register_buffer("state_labels", state_labels)
        self.register_buffer("log_initial", torch.where(states < 2, 0, LOG_ZERO))
        self.register_buffer("log_transitions", torch.where(is_transition, 0, LOG_ZERO))
        self.register_buffer("log_final", torch.where(is_final, 0, LOG_ZERO))
        self.register_buffer("weights", (lengths > 0) / lengths.clamp(min=1))

    def forward(self, viseme_logits: Tensor, labels: Tensor) -> Tensor:
        """From logits [batch, segments, CTC labels] and word labels [batch]."""
        state_labels = self.state_labels[labels]  # [batch, states]
        log_transitions = self.log_transitions[labels]  # [batch, to, from]
        emissions = viseme_logits.log_softmax(-1).take_along_dim(state_labels[:, None], 2)  # [batch, segments, states]
        first, *others = emissions.unbind(1)
        alpha = first + self.log_initial
        for emission in others:
            alpha = emission + (alpha[:, None] + log_transitions).logsumexp(2)
        log_likelihood = (alpha + self.log_final[labels]).logsumexp(1)
        return -(log_likelihood * self.weights[labels]).mean()
