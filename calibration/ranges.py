"""The range of each INT8 activation, measured on training clips."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from calibration.observers import ActivationObserver, Method
from calibration.quantizer import Ranges, list_activations
from edge.backend import select_frames_to_encode
from edge.bundle import Graphs, Manifest
from edge.cpu.kernels.targets import get_host_target
from edge.cpu.program import Program
from edge.threads import count_usable_cores, map_in_parallel
from edge.weights import StoredArrays, detach_weights
from tvta.data.dataset import Clip
from tvta.util.log import track_progress

MAX_CONCURRENT_CLIPS = 4  # each keeps all of its activations in memory


def measure_ranges(graphs: Graphs, manifest: Manifest, clips: Sequence[Clip], method: Method) -> tuple[Ranges, Ranges]:
    """For the encoder and the decoder. Only a few clips are in memory at a time."""
    encoder, decoder = map(_GraphObserver, graphs)

    def observe_clip(clip: Clip) -> None:
        padded, repeats = select_frames_to_encode(clip.compute_voxels(manifest.voxels), manifest.context_frames)
        decoder.run(features=encoder.run(voxels=padded).repeat(repeats, axis=0))

    core_count = count_usable_cores()
    worker_count = core_count if core_count <= MAX_CONCURRENT_CLIPS else 1  # one worker uses every core on each clip
    map_in_parallel(observe_clip, track_progress(clips, "Measuring ranges"), worker_count)
    return encoder.compute_ranges(method), decoder.compute_ranges(method)


class _GraphObserver:
    """Runs a graph, and observes each activation that can be quantized."""

    def __init__(self, model: ModelProto) -> None:
        self.observers = {name: ActivationObserver() for name in list_activations(model)}
        tapped = detach_weights(model)
        del tapped.graph.output[1:]
        for name in self.observers:
            tapped.graph.node.append(helper.make_node("Identity", [name], [f"{name}:tap"]))
            tapped.graph.output.append(helper.make_tensor_value_info(f"{name}:tap", TensorProto.FLOAT, None))
        self._program = Program(tapped, StoredArrays(model), get_host_target())

    def run(self, **inputs: NDArray) -> NDArray[np.float32]:
        with self._program.run_without_copy(**inputs) as (output, *tapped):
            for observer, activation in zip(self.observers.values(), tapped, strict=True):
                observer.observe_activation(activation)
            return output.copy()

    def compute_ranges(self, method: Method) -> dict[str, float]:
        return {name: float(observer.compute_range(method)) for name, observer in self.observers.items()}
