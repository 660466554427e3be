"""Batches of augmented clips. They depend on the seed and the epoch alone, not on the number of workers."""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tvta.config import Config
from tvta.data.dataset import Clip
from tvta.frontend.localization import localize_word
from tvta.metrics.confidence import NEGATIVE_LABEL
from tvta.training import splicing
from tvta.training.augment import SceneParameters, create_views
from tvta.training.distributed import ProcessGroup
from tvta.training.negatives import synthesize_negative
from tvta.training.sparse import SparseVoxels, encode_clips
from tvta.util.interrupts import defer_interrupts
from tvta.voxels import Voxels

NEGATIVE_PROBABILITIES = {"silent": 0.52, "reversed": 0.08, "spliced": 0.32, "boundary": 0.08}


class Batch(NamedTuple):
    """One process's shard of a batch."""

    weak: Tensor | SparseVoxels | None  # None if `train.kl_weight` is 0
    strong: Tensor | SparseVoxels
    labels: Tensor
    weight: float = 1.0  # its size divided by the mean size of all the shards
    has_negatives: bool = False  # in the whole training set, so that the loss has the same form in every step


@dataclass(frozen=True)
class _BatchDataset(Dataset):
    """Indexed by an epoch and the sample indexes of one batch. Indexes past `clips` are synthetic negatives."""

    clips: Sequence[Clip]
    labels: NDArray[np.int64]
    config: Config
    processes: ProcessGroup

    def __getitem__(self, key: tuple[int, list[int]]) -> Batch:
        epoch, batch_indexes = key
        indexes = self.processes.select_shard(batch_indexes)
        samples = [self._create_sample(epoch, index) for index in indexes]
        collate = _stack_clips if self.processes.device.type == "cpu" else encode_clips
        weak = collate([views[0] for views in samples]) if self.config.train.kl_weight else None
        strong = collate([views[-1] for views in samples])
        labels = [int(self.labels[index]) if index < len(self.clips) else NEGATIVE_LABEL for index in indexes]
        weight = len(indexes) * self.processes.size / len(batch_indexes)
        return Batch(weak, strong, torch.tensor(labels), weight, NEGATIVE_LABEL in self.labels)

    def _create_sample(self, epoch: int, index: int) -> Voxels:
        rng = np.random.default_rng([self.config.train.seed, epoch, index + 1])
        scene = SceneParameters.sample(self.config.augment, rng)
        return self._augment_clip(index, scene, rng) if index < len(self.clips) else self._create_negative(scene, rng)

    def _augment_clip(self, index: int, scene: SceneParameters, rng: Generator) -> Voxels:
        """Clips of the same word are spliced too, or a splice point alone would identify a negative."""

        def load_donor() -> Voxels:
            return self._load_views(int(rng.integers(len(self.clips))), scene, rng)

        views, augment = self._load_views(index, scene, rng), self.config.augment
        if augment.spliced and rng.random() < augment.spliced:
            other_index = int(rng.choice(np.flatnonzero(self.labels == self.labels[index])))
            views = splicing.splice_clips(views, self._load_views(other_index, scene, rng), rng)
        if augment.new_neighbours:
            views = splicing.replace_context(views, load_donor(), augment.new_neighbours, rng)
        if augment.swapped_ends:
            views = splicing.swap_ends(views, load_donor(), augment.swapped_ends, rng)
        if augment.swapped_middle and rng.random() < augment.swapped_middle:
            views = splicing.swap_middle(views, load_donor(), rng)
        return views

    def _create_negative(self, scene: SceneParameters, rng: Generator) -> Voxels:
        """A silent mouth, or out-of-vocabulary speech."""
        labels, voxel_config = self.labels, self.config.voxels
        index = int(rng.choice(np.flatnonzero(labels != NEGATIVE_LABEL)))
        other_indexes = np.flatnonzero((labels != NEGATIVE_LABEL) & (labels != labels[index]))
        negative_type = rng.choice(list(NEGATIVE_PROBABILITIES), p=list(NEGATIVE_PROBABILITIES.values()))
        if negative_type == "silent" or not len(other_indexes):
            word = self.clips[index].get_localization(voxel_config).apply(self.clips[index].read_events(), voxel_config)
            events = synthesize_negative(word, voxel_config, rng)
            return create_views(events, localize_word(events, voxel_config), self.config, scene, rng)
        views = self._load_views(index, scene, rng)
        if negative_type == "reversed":
            return splicing.reverse_time(views)
        join = splicing.splice_clips if negative_type == "spliced" else splicing.join_across_boundary
        return join(views, self._load_views(int(rng.choice(other_indexes)), scene, rng), rng)

    def _load_views(self, index: int, scene: SceneParameters, rng: Generator) -> Voxels:
        clip = self.clips[index]
        return create_views(clip.read_events(), clip.get_localization(self.config.voxels), self.config, scene, rng)


def _stack_clips(clips: Sequence[Voxels]) -> Tensor:
    return torch.from_numpy(np.stack(clips))


def _count_samples(clip_count: int, config: Config) -> int:
    """Per epoch: the clips and the synthetic negatives."""
    return clip_count + round(config.train.non_word_share * clip_count)


def count_batches(clip_count: int, config: Config) -> int:
    return math.ceil(_count_samples(clip_count, config) / config.train.batch_clips)


def create_loader(
    clips: Sequence[Clip], labels: Sequence[int], config: Config, epochs: Iterable[int], processes: ProcessGroup
) -> DataLoader[Batch]:
    """The `count_batches` batches of each of `epochs` in turn. One set of workers serves all the epochs."""
    is_on_gpu = processes.device.type == "cuda"
    has_static_shape = is_on_gpu and processes.size == 1
    keys = ((epoch, batch) for epoch in epochs for batch in _sample_epoch(len(clips), config, epoch, has_static_shape))
    worker_count = _count_workers(is_on_gpu)
    return DataLoader(
        _BatchDataset(clips, np.array(labels), config, processes),
        batch_size=None,
        sampler=keys,
        num_workers=worker_count,
        pin_memory=is_on_gpu,
        # Other start methods import the user's script again, and pickle every clip for every worker.
        multiprocessing_context="fork" if worker_count else None,
        generator=torch.Generator(),  # so that starting the loader leaves the global generator unchanged
    )


@contextmanager
def open_batches(loader: DataLoader[Batch]) -> Iterator[Iterator[Batch]]:
    """PyTorch stops the workers when it deletes the iterator, which an exception's traceback would prevent."""
    with ExitStack() as stack:
        with defer_interrupts():
            batches: Any = iter(loader)
            if loader.num_workers:
                stack.callback(batches._shutdown_workers)
        yield batches


def _sample_epoch(clip_count: int, config: Config, epoch: int, has_static_shape: bool) -> list[list[int]]:
    """Batch sizes differ by at most 1, so that none is too small for batch norm. A static shape repeats samples."""
    order = np.random.default_rng([config.train.seed, epoch]).permutation(_count_samples(clip_count, config))
    batch_count = count_batches(clip_count, config)
    if has_static_shape:
        order = np.resize(order, batch_count * math.ceil(len(order) / batch_count))
    return [batch.tolist() for batch in np.array_split(order, batch_count)]


def _count_workers(is_on_gpu: bool) -> int:
    """One per core of this process. On a CPU they would take cores from the model, and they need Linux's `fork`."""
    if not is_on_gpu or sys.platform != "linux":
        return 0
    return max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
