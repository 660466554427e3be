"""A run's accuracy on a test split with every layer in INT8, and then with INT4 weights where supported.

    python -m benchmarks.precisions RUN DATA

Unlike an export, neither has an accuracy budget, so they show the cost of each precision. The calibration is
stored in the run, where `tvta export` finds it.
"""

import argparse
from pathlib import Path

from calibration.calibrate import calibrate, resolve_settings, sample_calibration_clips
from calibration.quantizer import Precisions, Quantizer
from edge.cpu import CpuBackend
from export.exporter import trace_run
from tvta.data.dataset import list_clips
from tvta.metrics.evaluation import evaluate
from tvta.run import Run


def compare_precisions(run: Path, data: Path) -> None:
    opened, settings, test = Run.open(run), resolve_settings(run), list_clips(data, "test")
    manifest, graphs, _ = trace_run(opened, opened.load_model())
    calibration = calibrate(
        run, graphs, manifest, sample_calibration_clips(list_clips(data, "train"), settings), settings
    )
    backend, quantizers = CpuBackend(manifest, graphs), list(map(Quantizer, graphs, calibration.ranges))
    reference = evaluate(backend, test)

    int8: Precisions = dict.fromkeys(calibration.sensitivity, "int8")
    layers = (layer for quantizer in quantizers for layer in quantizer.layers.values())
    int4: Precisions = {layer.name: "int4" for layer in layers if layer.min_precision == "int4"}
    print(f"| Weights | Accuracy on {len(test)} clips | Same word |\n|---|--:|--:|")
    print(f"| FP32 | {reference.accuracy:.2%} | |", flush=True)
    for name, precisions in {
        "INT8": int8,
        f"INT4 in {len(int4)} of {len(int8)} layers": {**int8, **int4},
    }.items():
        for quantizer in quantizers:
            backend = backend.with_graph(quantizer.quantize(precisions), quantizer.arrays)
        evaluation = evaluate(backend, test)
        print(
            f"| {name} | {evaluation.accuracy:.2%} | {(evaluation.predictions == reference.predictions).mean():.2%} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    compare_precisions(**vars(parser.parse_args()))
