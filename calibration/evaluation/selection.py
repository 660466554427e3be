"""The clips that a model is scored on: words and negatives."""

from pathlib import Path

from tvta.data.dataset import SPLITS, Clip, Split, list_clips, read_split
from tvta.data.splits import Data, is_directory, read_training_contents
from tvta.errors import TvtaError
from tvta.util.log import log_info
from tvta.util.storage import get_directory_type


def select_clips(model: Path, data: Data, split: Split | None = None) -> tuple[Split, list[Clip]]:
    """The clips of `split`: by default test, or val if test has no words. An indexable set is used whole."""
    if split not in (None, *SPLITS):
        raise TvtaError(f"no split is named '{split}'; use {', '.join(SPLITS)}")
    if not is_directory(data):
        words, negatives, _ = read_training_contents(data)
        return split or "test", words + negatives
    directory = Path(data)
    if split in ("train", "test") or (split is None and has_clips(directory, "test")):
        return split or "test", list_split_clips(directory, split or "test") or list_clips(directory, split or "test")
    if clips := _list_validation_clips(model, directory):
        if split is None:
            log_info(f"{data} has no test split with words, so the validation clips are scored, which is optimistic")
        return "val", clips
    if split is None and (negatives := list_split_clips(directory, "test")):
        return "test", negatives
    cause = "held none out" if get_directory_type(model) == "run" else "is not a run, so its holdout is unknown"
    raise TvtaError(f"{data}: no clips in {'' if split else 'test/ or '}val/, and {model} {cause}; add clips there")


def has_clips(data: Path, split: Split) -> bool:
    return bool(read_split(data, split).clips)


def list_split_clips(data: Path, split: Split) -> list[Clip]:
    words, negatives, _ = read_split(data, split)
    return words + negatives


def _list_validation_clips(model: Path, data: Path) -> list[Clip]:
    """If val/ has no words, they are the training clips that `model` held out, which only a run can reproduce."""
    if has_clips(data, "val") or get_directory_type(model) != "run" or not has_clips(data, "train"):
        return list_split_clips(data, "val")
    from tvta.run import Run  # imports torch, which scoring a bundle does not need
    from tvta.training.training_clips import load_validation_clips

    return load_validation_clips(Run.open(model), data)
