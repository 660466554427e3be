"""The time of a whole training step on real batches, side by side with the same model in plain PyTorch.

    python -m benchmarks.training DATA [--preset small] [--device cpu] [--threads N]

Both sides have the same losses, optimizer, teacher and precision, and both include the transfer of their batch. The
plain side is eager, has a Python loop as its scan and none of our kernels, and sends dense voxels.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import count, cycle, islice
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.stock import replace_scan_with_loop
from benchmarks.timing import time_interleaved
from tvta.config import PRESETS, Config
from tvta.data.dataset import label_clips, list_clips
from tvta.model.network import TVTA
from tvta.text.vocabulary import build_viseme_sequences
from tvta.training.distributed import ProcessGroup
from tvta.training.loader import Batch, create_loader
from tvta.training.trainer import Trainer

BATCH_COUNT = 4  # distinct batches, which both sides take in turn
GPU_LOADER_BATCH_COUNT = 200
CPU = torch.device("cpu")


class PlainTrainer(Trainer):
    def __init__(self, model: TVTA, *arguments: object) -> None:
        super().__init__(replace_scan_with_loop(model), *arguments)  # type: ignore[arg-type]
        self._can_capture = False

    def _forward(self, model: nn.Module, voxels: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            logits, viseme_logits = model(voxels)
        return logits.float(), viseme_logits.float()


def convert_to_dense(batch: Batch, device: torch.device) -> Batch:
    weak, strong = (None if view is None else view.to(CPU) for view in (batch.weak, batch.strong))
    if device.type == "cuda":
        weak, strong = (None if view is None else view.pin_memory() for view in (weak, strong))
    assert strong is not None
    return batch._replace(weak=weak, strong=strong)


def create_step(trainer: Trainer, batches: list[Batch]) -> Callable[[], float]:
    """Each call takes one step and reads its loss, so that it includes the wait for a GPU."""
    repeated = cycle(batches)
    return lambda: trainer.step(next(repeated), epoch=0, epochs_done=0.5)["word"].item()


def time_loader(loader: Iterator[Batch], batch_count: int) -> float:
    """Milliseconds between batches, once the workers' queues have been drained."""
    for _ in islice(loader, batch_count):
        pass
    start = time.perf_counter()
    for _ in islice(loader, batch_count):
        pass
    return 1e3 * (time.perf_counter() - start) / batch_count


def compare_steps(data: Path, preset: str, device: torch.device, round_count: int) -> None:
    config: Config = PRESETS[preset]
    clips = list_clips(data, "train")
    words = sorted({clip.word for clip in clips})
    for clip in clips:
        clip.get_localization(config.voxels)  # as `train` does before its first epoch
    processes = ProcessGroup(device)
    loader = iter(create_loader(clips, label_clips(clips, words), config, count(), processes))
    batches = list(islice(loader, BATCH_COUNT))
    loader_ms = time_loader(loader, BATCH_COUNT if device == CPU else GPU_LOADER_BATCH_COUNT)
    del loader

    viseme_sequences = list(build_viseme_sequences(words, {}).values())
    dense_batches = [convert_to_dense(batch, device) for batch in batches]
    steps = {}
    for name, trainer_type, inputs in (("plain", PlainTrainer, dense_batches), ("tvta", Trainer, batches)):
        torch.manual_seed(0)
        model = TVTA(config.model, config.voxels, words)
        steps[name] = create_step(trainer_type(model, viseme_sequences, config.train, processes), inputs)
    step_ms = time_interleaved(steps, round_count)
    speedup = step_ms["plain"] / step_ms["tvta"]
    print(f"| `{preset}` | {step_ms['plain']:.1f} | {step_ms['tvta']:.1f} | {speedup:.2f}x | {loader_ms:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--preset", choices=("paper", "small", "tiny"), action="append")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print("| Preset | Plain PyTorch, ms | TVTA, ms | Speed-up | Loader, ms a batch |\n|---|--:|--:|--:|--:|")
    for preset in options.preset or ["small"]:
        compare_steps(options.data, preset, options.device, options.rounds)


if __name__ == "__main__":
    main()
