"""INT8 accuracy on a test split over several calibration draws, beside two other quantizers at their defaults.

    pip install nncf
    python -m benchmarks.int8_accuracy DATA RUN... [--draws 5] [--no-peers]

The others quantize a stock ONNX export, from the same clips, and run in ONNX Runtime.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.peers import load_onnx_runtime, quantize_with_nncf, quantize_with_onnx_runtime
from benchmarks.stock import export_stock_model
from calibration.calibrate import CalibrationSettings, sample_calibration_clips
from edge import Recognizer
from edge.bundle import Bundle
from export.exporter import export_run
from tvta.data.dataset import list_clips
from tvta.metrics.evaluation import evaluate
from tvta.run import Run

PEERS = {"quantize_static": quantize_with_onnx_runtime, "nncf.quantize": quantize_with_nncf}


def compare_quantizers(data: Path, runs: Sequence[Path], draws: int, peers: bool, scratch: Path) -> None:
    results, test = defaultdict(list), list_clips(data, "test")
    for index, directory in enumerate(runs):
        run = Run.open(shutil.copytree(directory, scratch / str(index)))  # its stored calibration stays unchanged
        student, config = run.load_model(), run.record.config.voxels
        reference, stock = evaluate(student, test), export_stock_model(student, run.directory / "stock.onnx")
        for seed in range(draws):
            settings = CalibrationSettings(seed=seed)
            bundle = export_run(run.directory, scratch / "bundle", "int8", data, method=settings.method, seed=seed)
            manifest = Bundle.open(bundle).manifest
            print(f"{len(manifest.float_layers)} layers in floating point, {len(manifest.four_bit_layers)} in INT4")
            predictions = {"tvta export": evaluate(Recognizer(bundle).backend, test).predictions}
            calibration_voxels = [
                clip.compute_voxels(config)
                for clip in sample_calibration_clips(list_clips(data, "train"), settings).range_clips
            ]
            for name, quantize in PEERS.items() if peers else ():
                compute_logits = load_onnx_runtime(quantize(stock, calibration_voxels, scratch / "quantized.onnx"))
                predictions[name] = np.array([compute_logits(clip.compute_voxels(config)).argmax() for clip in test])
            for name, words in predictions.items():
                drop = 100 * (reference.accuracy - (words == reference.labels).mean())
                agreement = 100 * (words == reference.predictions).mean()
                results[name].append((drop, agreement))
                print(f"{directory} seed {seed}, {name}: drop {drop:.2f}, agreement {agreement:.1f}%", flush=True)

    print("| Quantizer | Mean drop, points | Worst drop | Mean agreement | Worst agreement |\n|---|--:|--:|--:|--:|")
    for name, pairs in results.items():
        drops, rates = np.transpose(pairs)
        print(f"| `{name}` | {drops.mean():.2f} | {drops.max():.2f} | {rates.mean():.1f}% | {rates.min():.1f}% |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    with tempfile.TemporaryDirectory() as scratch:
        compare_quantizers(**vars(parser.parse_args()), scratch=Path(scratch))
