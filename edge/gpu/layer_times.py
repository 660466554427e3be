"""Per-layer execution times from TensorRT's profiler."""

import statistics
from collections import defaultdict
from pathlib import Path

import tensorrt as trt

from edge.bundle import Bundle
from edge.gpu.backend import TensorRtBackend
from edge.gpu.plugins import retain_reference


class _Profiler(trt.IProfiler):
    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.times_ms: dict[str, list[float]] = defaultdict(list)
        retain_reference(self)

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        self.times_ms[layer_name].append(ms)

    def compute_ms_per_run(self, run_count: int) -> dict[str, float]:
        """A layer in a loop is reported once per iteration."""
        return {layer: statistics.median(times) * len(times) / run_count for layer, times in self.times_ms.items()}


def measure_layer_times(bundle_directory: Path, run_count: int) -> dict[str, dict[str, float]]:
    """For the encoder and the decoder, each layer's median milliseconds on a full clip, in execution order."""
    encoder, decoder = _Profiler(), _Profiler()
    TensorRtBackend(Bundle.open(bundle_directory)).profile_layers(encoder, decoder, run_count)
    return {"encoder": encoder.compute_ms_per_run(run_count), "decoder": decoder.compute_ms_per_run(run_count)}
