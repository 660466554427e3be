"""The record of a new or a resumed run: its settings, its vocabulary and its epoch count."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tvta.config import Config, apply_overrides, flatten_config, get_explicit_settings, load_config
from tvta.data.splits import TrainingSplit
from tvta.errors import TvtaError
from tvta.run import FORMAT_VERSION, RunRecord
from tvta.text.visemes import count_ctc_steps
from tvta.text.vocabulary import build_viseme_sequences
from tvta.training.loader import count_batches
from tvta.util.log import log_info

LENGTH_KEYS = ("train.epochs", "train.least_steps")
# These may change on resumption, because the weights trained so far are valid under any of their values.
ADJUSTABLE_KEYS = (*LENGTH_KEYS, "train.patience", "train.keep", "train.score_every")
DEFAULT_NEGATIVE_FRACTION = 0.1  # replaces a `train.non_word_share` of 0 if the data set has negatives
FEW_SHOT_CLIPS = 40  # FEW_SHOT_OVERRIDES apply below this mean number of training clips per word
FEW_SHOT_OVERRIDES = {
    "small": {
        "augment.new_neighbours": 0.45,
        "augment.swapped_ends": 0.35,
        "augment.swapped_middle": 0.3,
        "augment.shift_px": 3,
        "augment.size": 1.1,
        "augment.speed": 1.2,
        "train.learning_rate": 0.015,
        "train.weight_decay": 0.3,
        "train.label_smoothing": 0.1,
        "train.ctc_weight": 0.1,
        "train.keep": "last",  # a few dozen validation clips would select an early epoch by chance
    },
}


def create_config(config: Config | str, overrides: Mapping[str, Any]) -> Config:
    """The validated preset or configuration, with `overrides`."""
    config = load_config(config)
    return apply_overrides(apply_overrides(config, get_explicit_settings(config) if config.preset else {}), overrides)


def resolve_resumed_config(stored: RunRecord, config: Config | str | None, overrides: Mapping[str, Any]) -> Config:
    """The stored settings with the explicit ones applied, since a preset's values can change between releases."""
    if config is None or config == stored.config:
        return apply_overrides(stored.config, overrides)
    config = load_config(config)
    is_preset_unknown = stored.has_flat_data and not stored.config.preset
    if config.preset != stored.config.preset and not is_preset_unknown:
        return create_config(config, overrides)
    stored_values, explicit = flatten_config(stored.config), get_explicit_settings(config)
    changed = {key: value for key, value in explicit.items() if key in LENGTH_KEYS or value != stored_values.get(key)}
    return apply_overrides(apply_overrides(stored.config, changed), overrides)


def enable_negatives(config: Config, clips: TrainingSplit) -> Config:
    if clips.negatives and not config.train.non_word_share:
        return replace(config, train=replace(config.train, non_word_share=DEFAULT_NEGATIVE_FRACTION))
    return config


def adapt_to_dataset_size(config: Config, clips: TrainingSplit) -> Config:
    """Apply FEW_SHOT_OVERRIDES to a run from scratch. Explicit settings take precedence."""
    is_few_shot = len(clips.words) < FEW_SHOT_CLIPS * len({clip.word for clip in clips.words})
    defaults = FEW_SHOT_OVERRIDES.get(config.preset, {}) if is_few_shot else {}
    overrides = {key: value for key, value in defaults.items() if key not in config.explicit_keys}
    if overrides:
        assignments = ", ".join(f"{key}={value}" for key, value in overrides.items())
        log_info(f"With fewer than {FEW_SHOT_CLIPS} clips per word: {assignments}")
    return replace(apply_overrides(config, overrides), explicit_keys=config.explicit_keys)


def create_record(config: Config, clips: TrainingSplit, data_digest: str, start_digest: str) -> RunRecord:
    vocabulary = build_viseme_sequences(sorted({clip.word for clip in clips.words}), config.pronunciations)
    epochs = _count_epochs(config, clips)
    epoch_scale = epochs / config.train.epochs if epochs else 1.0
    record = RunRecord(FORMAT_VERSION, config, vocabulary, data_digest, start_digest, epochs, epoch_scale)
    return replace(record, holds_out_speakers=True)


def resolve_resumed_record(
    stored: RunRecord, epochs_done: int, config: Config, clips: TrainingSplit, data_digest: str, start_digest: str
) -> RunRecord:
    """`stored` with the new values of ADJUSTABLE_KEYS. Raises `TvtaError` if the arguments describe another run."""
    old, new = flatten_config(stored.config), flatten_config(config)
    changed_keys = [key for key in old | new if old.get(key) != new.get(key)]
    conflicts = [f"with {key} = {old.get(key)}" for key in changed_keys if key not in ADJUSTABLE_KEYS]
    if start_digest != stored.start_digest:
        conflicts.append("with a different --init")
    if data_digest != stored.data_digest:
        conflicts.append("on a different data set")
    if conflicts:
        raise TvtaError(f"was trained {conflicts[0]}; pass a new --out")
    if not set(changed_keys) & set(LENGTH_KEYS):
        return replace(stored, config=config) if changed_keys else stored
    epochs = _count_epochs(config, clips)
    if epochs < epochs_done:
        raise TvtaError(f"has completed {epochs_done} epochs, so it cannot stop at {epochs}; pass a new --out")
    return replace(stored, config=config, epochs=epochs, extension_epoch=epochs_done)


def list_ctc_targets(record: RunRecord) -> list[tuple[str, ...]]:
    """Each word's viseme sequence, or an empty one if the CTC head cannot learn it."""
    config, vocabulary = record.config, record.vocabulary
    segment_count = config.voxels.frames // config.model.segment_frames
    unknown = [word for word in vocabulary if not vocabulary[word]]
    too_long = [word for word in vocabulary if count_ctc_steps(vocabulary[word]) > segment_count]
    for words, cause, fix in (
        (unknown, "no pronunciation", "give one with --set 'pronunciations.WORD=PHONEMES'"),
        (too_long, f"more visemes than the {segment_count} segments", "lower model.segment_frames"),
    ):
        if words and config.model.vga != "none":
            log_info(f"These words have {cause}, so they train without the viseme loss: {', '.join(words)}; {fix}")
    return [() if word in too_long else visemes for word, visemes in vocabulary.items()]


def _count_epochs(config: Config, clips: TrainingSplit) -> int:
    steps_per_epoch = count_batches(len(clips.words) + len(clips.negatives), config)
    return config.train.epochs and max(config.train.epochs, math.ceil(config.train.least_steps / steps_per_epoch))
