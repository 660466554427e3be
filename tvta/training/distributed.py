"""Data-parallel training over the processes that `torchrun` started, or over this process alone."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

Item = TypeVar("Item")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process accesses the run directory, so machines need no shared file system."""
        return self.rank == 0

    def select_shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's shard. No item is dropped or repeated, so shard sizes may differ by 1."""
        return items[self.rank :: self.size]

    def sum_values(self, values: dict[str, float]) -> dict[str, float]:
        gathered = self.gather(values)
        return {key: sum(each[key] for each in gathered) for key in values}

    def gather(self, value: Item) -> list[Item]:
        """Every process's `value`, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: Item) -> Item:
        objects: list[Any] = [value]
        if self.size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]

    def synchronize_statistics(self, model: nn.Module) -> None:
        """Broadcast the main process's batch norm statistics, which are those that the checkpoint stores."""
        for buffer in model.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)

    def wrap_data_parallel(self, model: nn.Module) -> nn.Module:
        """`model`, with gradients that are averaged over the processes."""
        return DistributedDataParallel(model, broadcast_buffers=False) if self.size > 1 else model


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not distributed.is_torchelastic_launched():
        yield ProcessGroup(device)
        return
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
