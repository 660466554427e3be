import numpy as np
import pytest

from tvta.config import Config, load_config
from tvta.errors import TvtaError
from tvta.settings.train import TrainConfig


def test_settings_override_file_and_file_overrides_preset(tmp_path):
    file = tmp_path / "run.toml"
    file.write_bytes('\ufeff[train]\r\nepochs = 3\r\nseed = 9\r\n[pronunciations]\r\n"mr." = "M IH S"'.encode())
    config = load_config("small", file, ["train.epochs=5", "model.tda=gru", "model.widths=[16,16,16,16]"])
    assert (config.train.epochs, config.train.seed, config.voxels.frames) == (5, 9, 30)
    assert (config.model.tda, config.model.widths, config.pronunciations) == ("gru", (16,) * 4, {"mr.": "M IH S"})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epoch=3", "did you mean 'train.epochs'"),
        ("epochs=3", "did you mean 'train.epochs'"),
        ("train.epochs=-1", "train.epochs"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("model.tda=GRU", "model.tda cannot be 'GRU'; use (?=.*gru)(?=.*lstm)(?=.*mamba)(?=.*none)"),
        ("train.keep=1", "train.keep cannot be '1'; use best, last"),
        ("model.segment_frames=7", "multiple of model.segment_frames"),
        ("voxels.crop_px=130", "crop_px must not exceed"),
        ("model.widths=[4,16,16,16]", "model.widths"),
        ("train.epochs", "KEY=VALUE"),
    ],
)
def test_invalid_setting_error_names_key(setting, message):
    with pytest.raises(TvtaError, match=message):
        load_config(settings=[setting])


@pytest.mark.parametrize("text", ["ann,7", "[ann, 7]", '["ann", "7"]'])
def test_speaker_list_parses_without_quotes(text):
    assert load_config(settings=[f"train.validation_speakers={text}"]).train.validation_speakers == ("ann", "7")


def test_numpy_scalars_convert_to_builtins():
    config = load_config(Config(train=TrainConfig(epochs=np.int64(3), learning_rate=np.float32(0.5))))
    assert config.train == TrainConfig(epochs=3, learning_rate=0.5) and type(config.train.epochs) is int
