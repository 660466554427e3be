"""A run's whole configuration: a preset, then a TOML file, then single settings."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cache, reduce
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tomllib
from msgspec import inspect
from msgspec.structs import replace

from tvta.errors import TvtaError
from tvta.settings.augment import AugmentConfig
from tvta.settings.model import MambaConfig, ModelConfig
from tvta.settings.schema import Record
from tvta.settings.train import TrainConfig
from tvta.settings.voxels import PAPER_VOXELS, VoxelConfig
from tvta.spiking import speck_limits


class Config(Record, frozen=True):
    """The defaults are the `paper` preset."""

    voxels: VoxelConfig = PAPER_VOXELS
    model: ModelConfig = ModelConfig()
    augment: AugmentConfig = AugmentConfig(zoom_pads_each_side=True)
    train: TrainConfig = TrainConfig()
    pronunciations: dict[str, str] = {}  # word to phonemes, in ARPAbet or in IPA between slashes
    tda_block: str = ""  # a name given to `tvta.blocks.register_block`; that block replaces TDA's Mamba

    # The origin of the settings. On resumption, only the explicit ones are compared with the stored ones.
    preset: str = ""
    explicit_keys: tuple[str, ...] = msgspec.field(default=(), name="named")  # those that override the preset

    def __post_init__(self) -> None:
        if self.model.vga != "none" and self.voxels.frames % self.model.segment_frames:
            raise ValueError("voxels.frames must be a multiple of model.segment_frames")
        if self.tda_block and self.model.tda != "mamba":
            raise ValueError("tda_block replaces Mamba, so model.tda must be mamba")
        if any(layer.side < 1 for layer in speck_limits.build_layer_chain(self.model.speck_layers, self.voxels.side)):
            raise ValueError("model.speck_layers has an even kernel on a map that is too small for it")


# The front end normalizes most of a clip's position, size, timing and event rate. This covers the rest, and noise.
FIELD_AUGMENT = AugmentConfig(
    shift_px=3,
    flip=0.0,
    holes=1,
    zoom_px=0,
    time_masks=1,
    time_mask_fraction=0.05,
    size=1.1,
    tilt_degrees=5.0,
    speed=1.4,
    gain=1.3,
    thinning=2.5,
    noise=2.0,
    cut_off_px=44,
    edge_ms=40,
    faded=0.25,
    margin_ms=80,
    spliced=0.2,
)

_TINY = Config(
    VoxelConfig(frames=24, bin_us=50_000, cell_px=2, normalize=True),
    ModelConfig(
        embedding_frames=3,
        embedding_kernel=5,
        widths=(16, 16, 32, 64),
        blocks_per_stage=1,
        drop_path=(0.0, 0.0, 0.05, 0.05),
        skip_empty_frames=True,
        tda_hidden=16,
        mamba=MambaConfig(state=4, expand=1),
        gru_hidden=64,
        gru_layers=1,
        segment_frames=2,
        segment_kernel=3,
        segment_hidden=64,
        attention_hidden=32,
    ),
    FIELD_AUGMENT,
    TrainConfig(
        epochs=12,
        holdout=0.1,
        keep="best",
        non_word_share=0.15,
        batch_clips=16,
        score_every=4,
        optimizer="muon",
        learning_rate=3e-3,
        weight_decay=0.05,
        label_smoothing=0.1,
        ema_decay=(0.9, 0.97),
    ),
)
_SMALL = Config(
    replace(_TINY.voxels, frames=30, bin_us=40_000),
    replace(
        _TINY.model,
        widths=(32, 48, 64, 128),
        tda_hidden=32,
        mamba=MambaConfig(state=8, expand=1),
        gru_hidden=128,
        segment_hidden=128,
        attention_hidden=64,
    ),
    replace(FIELD_AUGMENT, shift_px=5, size=1.15, swapped_ends=0.15),
    TrainConfig(
        epochs=36,
        least_steps=1500,
        holdout=0.1,
        keep="best",
        non_word_share=0.33,
        score_every=2,
        optimizer="muon",
        learning_rate=8e-3,
        warmup_epochs=0.5,
        weight_decay=0.15,
        label_smoothing=0.05,
        ctc_weight=0.5,
        kl_weight=0.0,
        ema_decay=(0.98, 0.995),
    ),
)
# The decoder is that of `small`, so that a `small` run can initialize it and be its teacher.
_SPECK = Config(
    replace(_SMALL.voxels, normalize=False),
    replace(_SMALL.model, speck_layers=((48, 9, 4), (64, 3, 2), (64, 3, 2), (128, 2, 1))),
    replace(FIELD_AUGMENT, shift_px=4, thinning=1.0, noise=0.2, cut_off_px=0, faded=0.0, margin_ms=0),
    replace(
        _SMALL.train,
        epochs=44,
        least_steps=900,
        non_word_share=0.15,
        score_every=4,
        weight_decay=0.05,
        label_smoothing=0.1,
        kl_weight=1.0,
    ),
)
PRESETS = {"paper": Config(), "small": _SMALL, "tiny": _TINY, "speck": _SPECK}


def load_config(preset: str | Config = "paper", file: Path | str | None = None, settings: Sequence[str] = ()) -> Config:
    """Apply a TOML `file`, then `settings` such as "train.epochs=5", to a preset or a configuration.

    Raises `TvtaError` for a setting that is unknown or out of range.
    """
    if isinstance(preset, str):
        if preset not in PRESETS:
            raise TvtaError(f"no preset is named '{preset}'; use {', '.join(PRESETS)}")
        preset = replace(PRESETS[preset], preset=preset)
    return apply_overrides(preset, read_overrides(file, settings))


def read_overrides(file: Path | str | None, settings: Sequence[str]) -> dict[str, Any]:
    """The values in a TOML `file` and in `settings`, by key. `settings` take precedence."""
    return (flatten_tree(_read_toml(Path(file))) if file else {}) | dict(map(_parse_setting, settings))


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """`config` with `overrides` applied, and with every value validated."""
    values = flatten_config(config)
    for key in overrides:
        if key not in values and not key.startswith("pronunciations."):
            hints = [known for known in values if known.endswith(f".{key}")] or get_close_matches(key, values, 1)
            raise TvtaError(f"no setting is named '{key}'" + (f"; did you mean '{hints[0]}'?" if hints else ""))
    if "train.epochs" in overrides:
        values["train.least_steps"] = 0  # an explicit epoch count is never raised
    values.update(overrides)
    for key, value in values.items():
        if (choices := _list_choices(key)) and value not in choices:
            raise TvtaError(f"invalid setting: {key} cannot be '{value}'; use {', '.join(map(str, choices))}")
    try:
        validated = msgspec.convert(_unflatten_tree(values), Config)
    except msgspec.ValidationError as error:
        raise TvtaError(f"invalid setting: {error}".replace("$.", "")) from error
    return replace(validated, preset=config.preset, explicit_keys=tuple(sorted({*config.explicit_keys, *overrides})))


def flatten_config(config: Config) -> dict[str, Any]:
    """Every setting's value, by key."""
    tree = msgspec.to_builtins(config, enc_hook=_convert_to_builtin)
    del tree["preset"], tree["named"]
    return flatten_tree(tree)


def get_explicit_settings(config: Config) -> dict[str, Any]:
    """The settings that do not come from the preset: overrides, and values that were replaced in Python."""
    defaults = flatten_config(PRESETS[config.preset]) if config.preset in PRESETS else {}
    values = flatten_config(config)
    return {key: value for key, value in values.items() if key in config.explicit_keys or value != defaults.get(key)}


def flatten_tree(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} to {"a.b": 1}."""
    flat = {}
    for key, value in tree.items():
        flat.update(flatten_tree(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _unflatten_tree(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".", 1 if key.startswith("pronunciations.") else -1)  # a word may contain a dot
        reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value
    return tree


def _convert_to_builtin(value: object) -> object:
    """A value of any type but NumPy's becomes a string, so that validation reports it under its key."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else repr(value)


@cache
def _list_choices(key: str) -> list[object]:
    """The permitted values of a setting whose type is a `Literal`. Empty for any other setting."""
    node = inspect.type_info(Config)
    for name in key.split("."):
        fields = node.fields if isinstance(node, inspect.StructType) else ()
        node = next((field.type for field in fields if field.name == name), inspect.AnyType())
    options = node.types if isinstance(node, inspect.UnionType) else [node]
    literals = [option for option in options if isinstance(option, inspect.LiteralType)]
    return [value for literal in literals for value in literal.values] if len(literals) == len(options) else []


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise TvtaError(f"{file}: not TOML in UTF-8 ({error})") from error


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise TvtaError(f"the setting '{setting}' must have the form KEY=VALUE")
    if key == "train.validation_speakers":  # a shell strips the quotes of a TOML list, and names may be numbers
        return key, [name for part in text.strip("[]").split(",") if (name := part.strip(" \"'"))]
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # a string needs no quotes here
        return key, text
