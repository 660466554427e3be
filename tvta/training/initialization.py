"""Initialization from another run, for fine-tuning or for conversion to a spiking encoder."""

import hashlib
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors.torch import save

from tvta.config import Config
from tvta.data.splits import Data, read_training_contents
from tvta.errors import TvtaError
from tvta.model.encoder import Encoder
from tvta.model.network import TVTA
from tvta.run import Run
from tvta.spiking import speck_limits
from tvta.spiking.speck import SpeckEncoder
from tvta.text.vocabulary import list_pronunciation_keys
from tvta.util.log import log_info

EMBEDDING = "encoder.embedding.conv.weight"
CLASSIFIER = ("decoder.classifier.weight", "decoder.classifier.bias")


def load_run_config(run: Path | str, data: Data) -> Config:
    """The run's configuration, without the pronunciations and validation speakers that do not occur in `data`."""
    config, clips = Run.open(run).record.config, read_training_contents(data).clips
    words, speakers = list_pronunciation_keys(clip.word for clip in clips), {clip.speaker for clip in clips}
    pronunciations = {word: phonemes for word, phonemes in config.pronunciations.items() if word in words}
    validation_speakers = tuple(name for name in config.train.validation_speakers if name in speakers)
    train = replace(config.train, validation_speakers=validation_speakers)
    return replace(config, train=train, pronunciations=pronunciations)


def hash_weights(model: TVTA) -> str:
    return hashlib.sha256(save({key: value.contiguous() for key, value in model.state_dict().items()})).hexdigest()


@torch.no_grad()
def copy_weights(model: TVTA, source: TVTA) -> None:
    """Copy the layers and the classifier rows that both models have, and log the words of `source` that are dropped."""
    targets, weights = model.state_dict(), source.state_dict()
    if EMBEDDING in targets and EMBEDDING in weights and model.encoder.window == 1:
        weights[EMBEDDING] = weights[EMBEDDING].unflatten(1, (-1, 2)).sum(1)  # one frame replaces the whole window
    shared_words = [word for word in model.words if word in source.words]
    for key in (key for key in targets if key in weights):
        target, weight, first_axis = targets[key], weights[key], int(key in CLASSIFIER)
        if target.shape[first_axis:] != weight.shape[first_axis:]:
            shapes = f"{tuple(weight.shape)} in that run and {tuple(target.shape)} in this one"
            raise TvtaError(f"{key} has the shape {shapes}; use the same model settings")
        if key in CLASSIFIER:
            target[list(map(model.words.index, shared_words))] = weight[list(map(source.words.index, shared_words))]
        else:
            target.copy_(weight)
    if dropped := [word for word in source.words if word not in model.words]:
        log_info(
            f"warning: {len(dropped)} of the {len(source.words)} words of --init have no training clips and are "
            f"dropped from the new model: {', '.join(dropped)}; add their clips to the data set to keep them"
        )


def can_distill(source: TVTA, model: TVTA) -> bool:
    """Whether `source` is conventional and `model` spiking, with the same words and voxels up to normalization."""
    is_conversion = isinstance(source.encoder, Encoder) and not isinstance(model.encoder, Encoder)
    has_same_voxels = source.voxel_config in (model.voxel_config, replace(model.voxel_config, normalize=True))
    return is_conversion and has_same_voxels and source.words == model.words


def warn_if_exceeds_chip(model: TVTA) -> None:
    """Report before training, and not only at export, that a Speck encoder exceeds the chip's limits."""
    if isinstance(model.encoder, SpeckEncoder):
        try:
            speck_limits.assign_cores(model.encoder.geometries, model.voxel_config)
        except TvtaError as error:
            log_info(f"This run will not export: {error}")
