"""`tvta build` on a machine without TensorRT: benchmarks our kernels and ONNX Runtime, and selects the faster."""

import statistics
from pathlib import Path

import numpy as np

from edge.bench import measure_time_ms
from edge.bundle import Bundle
from edge.cpu import CpuBackend
from edge.cpu.provider_choice import FORMAT_VERSION, ProviderChoice, get_choice_directory
from edge.gpu.engine_files import RECORD
from export.golden_errors import compute_error_tolerance
from tvta.metrics.evaluation import compute_relative_error
from tvta.util.log import log_info
from tvta.util.storage import write_atomically, write_record

ROUNDS = 9


def choose_cpu_provider(bundle: Bundle) -> Path:
    """Store the choice among the bundle's engines, and return its directory. Inaccurate kernels are excluded."""
    ours, peer = (
        CpuBackend(bundle.manifest, bundle.graphs_without_weights, None, bundle.directory, kernels)
        for kernels in (True, False)
    )
    providers = [peer]
    tolerance = compute_error_tolerance(_measure_error(peer, bundle), bundle.manifest.precision)
    if ours.detail == peer.detail:
        log_info("Our kernels do not support this bundle on this processor")
    elif _measure_error(ours, bundle) <= tolerance:
        providers.append(ours)
    else:
        log_info("Our kernels' logits are too far from PyTorch's on this processor")

    full_clip = bundle.golden.voxels[-1]
    rounds = [[_time_inference(provider, full_clip) for provider in providers] for _ in range(ROUNDS)]
    ms = dict(zip(providers, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    fastest = min(ms, key=ms.__getitem__)
    times = "; ".join(f"{provider.detail}: {each:.3g} ms" for provider, each in ms.items())
    log_info(f"{times}. Selected: {fastest.detail}")
    directory = get_choice_directory(bundle)
    with write_atomically(directory, replaces=[directory / RECORD]) as staging:
        staging.mkdir()
        write_record(staging / RECORD, ProviderChoice(FORMAT_VERSION, fastest is ours, ms.get(ours), ms[peer]))
    return directory


def _measure_error(backend: CpuBackend, bundle: Bundle) -> float:
    return compute_relative_error(backend.score(bundle.golden.voxels)[0], bundle.golden.logits)


def _time_inference(backend: CpuBackend, voxels: np.ndarray) -> float:
    backend.infer(voxels)  # to warm the caches that the other provider has just used
    return measure_time_ms(lambda: backend.infer(voxels))
