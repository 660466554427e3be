"""The time of a whole prediction on a GPU: our TensorRT engines against the same model in PyTorch.

    python -m benchmarks.gpu_prediction [--preset small] [--precision fp16] [--rehearse]

Both sides start from events on the host, use our front end, and end with logits on the host. The peer voxelizes on
the host, and replays its network in FP16, with a plain loop as the scan, from one CUDA graph. The weights are random.
Without TensorRT only the peer is timed. `--rehearse` runs `tiny` on the test doubles, whose times mean nothing.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from numpy.typing import NDArray
from torch import nn

from benchmarks.kernels import capture_graph
from benchmarks.recurrence_loads import emulator
from benchmarks.stock import replace_scan_with_loop
from benchmarks.timing import time_interleaved
from edge.bench import TYPICAL_RATE_HZ, generate_random_clip
from edge.bundle import Precision
from edge.gpu import has_tensorrt
from edge.recognizer import Recognizer
from tvta.config import load_config
from tvta.events import as_events
from tvta.metrics.evaluation import compute_relative_error
from tvta.model.network import TVTA
from tvta.voxels import voxelize_word

WORD_COUNT = 100  # as in DVS-Lip; with TensorRT, the model has the synthetic data set's words instead
MAX_LOGIT_ERROR = 0.25  # relative to FP32; this detects a broken side, and is no measure of accuracy


def convert_to_fp16(model: TVTA, device: torch.device) -> TVTA:
    """A copy of `model` without our kernels. The hooks undo the model's casts of these modules' inputs to FP32."""
    peer = replace_scan_with_loop(model).eval().to(device).half()
    peer.get_submodule("encoder").to(memory_format=torch.channels_last)
    recurrences = [module for module in peer.modules() if isinstance(module, nn.RNNBase)]
    for module in (peer.get_submodule("encoder.embedding"), *recurrences):
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    return peer


def create_peer(model: TVTA, events: NDArray, device: torch.device) -> tuple[Callable[[], NDArray], Callable[[], None]]:
    """The peer's whole prediction, and its network alone."""
    peer, config = convert_to_fp16(model, device), model.voxel_config
    host_voxels = torch.zeros(1, *config.shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    voxels = torch.zeros_like(host_voxels, device=device)
    logits = torch.zeros(1, len(model.words), device=device)

    def enqueue_network() -> None:
        logits.copy_(peer(voxels)[0])

    run_network = capture_graph(enqueue_network, repeat_count=1) if device.type == "cuda" else enqueue_network

    def predict_logits() -> NDArray:
        host_voxels.numpy()[0] = voxelize_word(as_events(events), config)
        voxels.copy_(host_voxels, non_blocking=True)
        run_network()
        return logits[0].cpu().numpy()

    return predict_logits, run_network


def build_recognizer(preset: str, precision: Precision, directory: Path) -> tuple[TVTA, Recognizer]:
    """An untrained model and its engines. An INT8 export quantizes every layer that supports it."""
    from export.exporter import export_run
    from tvta.synth import synthesize
    from tvta.training.loop import train

    synthesize(directory / "data", takes=1)
    run = train(directory / "data", directory / "run", load_config(preset, settings=["train.epochs=0"]))
    options = {"data": directory / "data", "max_drop": 100} if precision == "int8" else {}
    bundle = export_run(run.directory, directory / "bundle", precision, **options)  # type: ignore[arg-type]
    return run.load_model(), Recognizer(bundle, "tensorrt")


def compare_predictions(preset: str, precision: Precision, device: torch.device, round_count: int) -> None:
    torch.manual_seed(0)
    config, recognizer = load_config(preset), None
    if has_tensorrt():
        with tempfile.TemporaryDirectory() as directory:
            model, recognizer = build_recognizer(preset, precision, Path(directory))
    else:
        model = TVTA(config.model, config.voxels, [f"word{index}" for index in range(WORD_COUNT)])
    events = generate_random_clip(config.voxels.frames * config.voxels.bin_us / 1e6, TYPICAL_RATE_HZ, config.voxels)
    (expected,), _ = model.score(voxelize_word(as_events(events), config.voxels)[None])

    with torch.no_grad():
        predict_peer, run_network = create_peer(model, events, device)
        predictors = {"peer": predict_peer}
        if recognizer:
            predictors["tvta"] = lambda: recognizer.predict(events).logits
        for name, predict in predictors.items():
            error = compute_relative_error(predict(), expected)
            assert error < MAX_LOGIT_ERROR, f"the {name} logits differ from FP32 by {error:.1%}"
        ms = time_interleaved({**predictors, "network": run_network}, round_count)
    ours = f"{ms['tvta']:.2f} | {ms['peer'] / ms['tvta']:.2f}x" if recognizer else "not measured | "
    print(f"| `{preset}` | {ms['peer']:.2f} | {ms['network']:.2f} | {ours} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=("paper", "small", "tiny"), action="append")
    parser.add_argument("--precision", choices=("int8", "fp16"), default="int8", help="of our engines")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if options.rehearse:
        sys.path.insert(0, str(emulator.DOUBLES))
        print("A rehearsal on the test doubles: these times are not measurements.\n")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    else:
        parser.error("PyTorch finds no GPU; use --rehearse to run on the test doubles")
    if not has_tensorrt():
        print("TensorRT is not installed, so TVTA's prediction was not measured.\n")
    torch.backends.cudnn.benchmark = True
    device, round_count = (torch.device("cpu"), 1) if options.rehearse else (torch.device("cuda"), 50)
    print(f"| Preset | PyTorch FP16, ms | Its CUDA graph alone, ms | TVTA {options.precision}, ms | Speed-up |")
    print("|---|--:|--:|--:|--:|", flush=True)
    with emulator.use_emulator() if options.rehearse else nullcontext():
        for preset in options.preset or (["tiny"] if options.rehearse else ["small", "paper"]):
            compare_predictions(preset, options.precision, device, round_count)


if __name__ == "__main__":
    main()
