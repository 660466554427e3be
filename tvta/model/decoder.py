"""From each frame's features to a word: TDA, the word encoder and VGA."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.model.mamba import BiMamba
from tvta.settings.model import ModelConfig, SequenceType
from tvta.text.visemes import CTC_LABELS


class BiRecurrent(nn.Module):
    """[T, batch, inputs] to [T, batch, 2 * hidden]."""

    def __init__(self, cell_type: str, inputs: int, hidden: int, layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        cell = {"gru": nn.GRU, "lstm": nn.LSTM}[cell_type]
        self.rnn: nn.RNNBase = cell(inputs, hidden, layers, dropout=dropout if layers > 1 else 0, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        # Autocast would run cuDNN's RNNs in FP16, in which their gradients underflow, and is slower on a CPU.
        with torch.autocast(x.device.type, enabled=False):
            return self.rnn(x.float())[0]


def create_sequence_model(name: SequenceType, inputs: int, hidden: int, config: ModelConfig) -> tuple[nn.Module, int]:
    """A bidirectional temporal model, and its output width. Mamba keeps the width of its input."""
    if name == "mamba":
        return BiMamba(inputs, config.mamba), inputs
    return BiRecurrent(name, inputs, hidden), 2 * hidden


class TDA(nn.Module):
    """Trajectory-aware differential aggregation: [T, batch, locations, channels] to [T, batch, width]."""

    def __init__(self, model_type: SequenceType, locations: int, config: ModelConfig) -> None:
        super().__init__()
        channels = config.feature_width
        self.position = nn.Parameter(nn.init.trunc_normal_(torch.empty(locations, channels), std=0.02))
        self.temporal, self.width = create_sequence_model(model_type, channels, math.ceil(channels / 2), config)
        self.importance = nn.Sequential(
            nn.Linear(self.width, config.tda_hidden), nn.ReLU(), nn.Linear(config.tda_hidden, 1, bias=False)
        )
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.tda_temperature)))

    def forward(self, X: Tensor) -> Tensor:
        trajectories = (X + self.position).flatten(1, 2)  # [T, batch * locations, channels]
        G = self.temporal(trajectories).unflatten(1, X.shape[1:3])  # [T, batch, locations, width]
        scores = self.importance(G - G.mean(2, keepdim=True))  # [T, batch, locations, 1]
        w = (scores / self.log_temperature.exp()).softmax(2)
        return (w * G).sum(2)


class VGA(nn.Module):
    """Viseme-guided aggregation of the word encoder's output U, conditioned on segments of its input H."""

    def __init__(self, model_type: SequenceType, frame_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.segment_frames, self.segment_padding = config.segment_frames, config.segment_kernel // 2
        hidden = config.segment_hidden
        self.segment_conv = nn.Conv1d(frame_width, hidden, config.segment_kernel, config.segment_frames)
        self.segment_model, width = create_sequence_model(model_type, hidden, hidden, config)
        self.viseme_head = nn.Linear(width, len(CTC_LABELS))
        self.W_u = nn.Linear(2 * config.gru_hidden, config.attention_hidden, bias=False)
        self.W_s = nn.Linear(width, config.attention_hidden, bias=False)
        self.v = nn.Linear(config.attention_hidden, 1, bias=False)
        self.gate = nn.Parameter(torch.tensor(config.gate_start))

    def forward(self, H: Tensor, U: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the pooled word features [batch, width] and viseme logits [batch, segments, labels]."""
        # A segment is the mean of a convolution over its frames. Averaging first needs one product per segment.
        padded, last = F.pad(H, (0, 0, 0, 0, self.segment_padding, self.segment_padding)), self.segment_frames - 1
        means = torch.stack([padded[k : k - last or None] for k in range(last + 1)]).mean(0)
        segments = self.segment_conv(means.permute(1, 2, 0))  # [batch, segment_hidden, segments]
        S = self.segment_model(segments.permute(2, 0, 1))  # [segments, batch, width]
        a = self.v(torch.tanh(self.W_u(U) + self.W_s(S.mean(0)))).softmax(0)  # [T, batch, 1]
        g = self.gate.sigmoid()
        return (1 - g) * U.mean(0) + g * (a * U).sum(0), self.viseme_head(S).transpose(0, 1)


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, locations: int, words: int) -> None:
        super().__init__()
        self.neurons_per_channel = config.neurons_per_channel if config.spiking else 1
        self.reads_counts = bool(config.speck_layers)
        self.tda = None if config.tda == "none" else TDA(config.tda, locations, config)
        width = self.tda.width if self.tda else config.feature_width
        self.word_encoder = BiRecurrent("gru", width, config.gru_hidden, config.gru_layers, config.gru_dropout)
        self.vga = None if config.vga == "none" else VGA(config.vga, width, config)
        self.classifier = nn.Linear(2 * config.gru_hidden, words)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """[T, batch, locations, channels] to word logits and, with VGA, viseme logits."""
        if self.neurons_per_channel > 1:  # a channel's feature is the number of its neurons that fire
            features = features.unflatten(-1, (self.neurons_per_channel, -1)).sum(-2)
        if self.reads_counts:  # a chip cannot normalize the event density, so its counts span a wide range
            features = features.log1p()
        H = self.tda(features) if self.tda else features.mean(2)
        U = self.word_encoder(H)
        pooled, viseme_logits = self.vga(H, U) if self.vga else (U.mean(0), None)
        return self.classifier(pooled), viseme_logits
