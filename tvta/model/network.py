"""The complete network, with NumPy entry points for evaluation."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tvta.model.decoder import Decoder
from tvta.model.encoder import STRIDE, Encoder
from tvta.model.spiking_encoder import SpikingEncoder
from tvta.settings.model import ModelConfig
from tvta.spiking.speck import SpeckEncoder
from tvta.text.visemes import CTC_LABELS
from tvta.voxels import VoxelConfig, Voxels


class TVTA(nn.Module):
    def __init__(self, config: ModelConfig, voxel_config: VoxelConfig, words: Sequence[str]) -> None:
        super().__init__()
        self.voxel_config, self.words = voxel_config, tuple(words)
        self.encoder: Encoder | SpikingEncoder | SpeckEncoder
        if config.speck_layers:
            self.encoder = SpeckEncoder(config, voxel_config)
            locations = math.prod(self.encoder.output_shape[1:])
        else:
            self.encoder = SpikingEncoder(config) if config.spiking else Encoder(config)
            locations = math.ceil(voxel_config.side / STRIDE) ** 2
        self.decoder = Decoder(config, locations, len(words))

    def forward(self, voxels: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, T, 2, H, W] to word logits [batch, words] and viseme logits [batch, segments, labels].

        A model without VGA has no segments.
        """
        logits, viseme_logits = self.decoder(self.encoder(voxels))
        return logits, logits.new_zeros(len(logits), 0, len(CTC_LABELS)) if viseme_logits is None else viseme_logits

    @torch.inference_mode()
    def score(self, voxels: Voxels) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """`forward` on NumPy arrays. This puts the model in evaluation mode."""
        logits, viseme_logits = self.eval()(torch.from_numpy(voxels).to(self.decoder.classifier.weight.device))
        return logits.cpu().numpy(), viseme_logits.cpu().numpy()

    @torch.inference_mode()
    def decode(self, features: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """The decoder alone, on NumPy features [T, batch, locations, channels]: word logits, then any viseme logits."""
        outputs = self.eval().decoder(torch.from_numpy(features).to(self.decoder.classifier.weight.device))
        return [logits.cpu().numpy() for logits in outputs if logits is not None]
