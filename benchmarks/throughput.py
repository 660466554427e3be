"""Clips a second over a whole test split: `predict_many` on raw events, against the peers' throughput modes on voxels.

python -m benchmarks.throughput GRID-events --keep DIR [--small RUN]
"""

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import Exports
from benchmarks.peers import compile_with_openvino, onnxruntime
from benchmarks.timing import Job, print_table, time_interleaved
from edge import Recognizer
from edge.threads import count_usable_cores
from tvta.data.dataset import list_clips

TVTA_INT8 = "TVTA INT8, `predict_many`"


def create_openvino_job(path: Path, precision: str | None, clips: Sequence[NDArray]) -> Job:
    """Uses the number of concurrent requests that OpenVINO recommends."""
    import openvino

    queue = openvino.AsyncInferQueue(compile_with_openvino(path, "THROUGHPUT", precision))

    def run_requests() -> None:
        for voxels in clips:
            queue.start_async(voxels, share_inputs=True)
        queue.wait_all()

    return run_requests


def create_onnx_runtime_job(path: Path, clips: Sequence[NDArray]) -> Job:
    """Runs one clip per core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, pool = onnxruntime.InferenceSession(path, options), ThreadPoolExecutor(count_usable_cores())
    return lambda: list(pool.map(lambda voxels: session.run(None, {"voxels": voxels}), clips))


def main(data: Path, keep: Path, small: Path | None) -> None:
    files, clips = Exports.build("small", keep, data, small), list_clips(data, "test")
    voxels = [clip.compute_voxels(files.run.record.config.voxels).astype(np.float32) for clip in clips]
    peers = {
        "Stock export in ONNX Runtime": create_onnx_runtime_job(files.stock, voxels),
        "OpenVINO in FP32": create_openvino_job(files.stock, "f32", voxels),
        "OpenVINO after `nncf.quantize`, the rest in FP32": create_openvino_job(files.nncf, "f32", voxels),
        "The same, with the rest in the default precision": create_openvino_job(files.nncf, None, voxels),
    }
    predict_many = partial(Recognizer(files.int8, "cpu").predict_many, [np.load(clip.path) for clip in clips])
    ms = time_interleaved({**peers, TVTA_INT8: predict_many}, rounds=2)
    rates = {name: f"{1e3 * len(clips) / value:.0f}" for name, value in ms.items()}
    ratio = min(ms[name] for name in peers) / ms[TVTA_INT8]
    print_table("`small`", {"Clips a second": rates | {"TVTA / fastest peer": f"{ratio:.2f}x"}})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--keep", type=Path, required=True)
    parser.add_argument("--small", type=Path)
    main(**vars(parser.parse_args()))
