"""The TensorRT backend. A prediction is one copy of the word's events and one CUDA graph."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt
from numpy.typing import NDArray

from edge.backend import Backend, DecoderOutputs
from edge.bundle import Bundle
from edge.gpu.arrays import copy_to_host
from edge.gpu.cuda import CudaGraph, MirroredArray, Stream, get_gpu
from edge.gpu.engines import get_engine_directory, get_logger, read_engines
from edge.gpu.plugins import register_plugins
from edge.gpu.voxelizer import GpuVoxelizer
from tvta.errors import TvtaError
from tvta.events import Events
from tvta.util.interrupts import defer_interrupts
from tvta.util.log import log_info
from tvta.voxels import Voxels


class TensorRtBackend(Backend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, engine_directory: Path | None = None) -> None:
        """`engine_directory` overrides the bundle's directory for this platform."""
        super().__init__(bundle.manifest)
        self.record, plans = read_engines(engine_directory or get_engine_directory(bundle), bundle)
        self.detail = f"{get_gpu().name}, {self.record.variant}"
        if self.manifest.precision == "int8" and not self.record.int8_confirmed:
            self.detail += ", precision not confirmed"
        self._lock = threading.Lock()
        self._profile_encoders: dict[int, tuple[trt.IExecutionContext, MirroredArray]] = {}
        register_plugins()
        with get_gpu():
            self._runtime = trt.Runtime(get_logger())
            self._stream = Stream()
            self._allocate_buffers(*(_require_loaded(self._runtime.deserialize_cuda_engine(plan)) for plan in plans))
            self._launch_prediction = self._capture_prediction()

    def recognize(self, word: Events) -> DecoderOutputs:
        with self._lock_device():
            self._voxelizer.submit(word)
            self._launch_prediction()
            self._stream.synchronize()
            return self._copy_outputs()

    def to_host(self, events: Any) -> Any:
        if not hasattr(events, "__cuda_array_interface__"):
            return events
        with defer_interrupts(), get_gpu():
            return copy_to_host(events)

    def encode(self, padded: Voxels) -> NDArray[np.float32]:
        with self._lock_device():
            context, voxels = self._select_encoder(len(padded))
            voxels.host[: len(padded)] = padded
            voxels.copy_to_device(self._stream.handle, voxels.host[: len(padded)].nbytes)
            _set_input_shape(context, padded.shape)
            self._enqueue_engine(context)
            features = self._features.host[: len(padded) - 2 * self.manifest.context_frames]
            self._features.copy_to_host(self._stream.handle, features.nbytes)
            self._stream.synchronize()
            return features.copy()

    def decode(self, features: NDArray[np.float32]) -> DecoderOutputs:
        with self._lock_device():
            self._features.host[:] = features
            self._features.copy_to_device(self._stream.handle)
            self._enqueue_decoder()
            self._stream.synchronize()
            return self._copy_outputs()

    def profile_layers(self, encoder: trt.IProfiler, decoder: trt.IProfiler, run_count: int) -> None:
        """Report each layer's time to its engine's profiler, `run_count` times. The profilers stay attached."""
        with self._lock_device():
            self._encoder.profiler, self._decoder.profiler = encoder, decoder
            for _ in range(run_count):
                self._enqueue_prediction()
                self._stream.synchronize()

    def inspect_engines(self) -> list[str]:
        """The engine inspector's text for the encoder, in every optimization profile, and for the decoder."""
        with self._lock_device():
            encoders = [self._select_encoder(limit)[0] for limit in self._profile_limits]
            return ["\n".join(map(_inspect_context, contexts)) for contexts in (encoders, [self._decoder])]

    @contextmanager
    def _lock_device(self) -> Iterator[None]:
        """The buffers serve one call at a time. Ctrl-C is deferred, so that the lock and the context are released."""
        with defer_interrupts(), self._lock, get_gpu():
            yield

    def _select_encoder(self, padded_frames: int) -> tuple[trt.IExecutionContext, MirroredArray]:
        """A context on the last optimization profile that admits `padded_frames`, and its input buffer.

        The CUDA graph has a separate context, whose input shape must never change.
        """
        index = max((index for index, limit in enumerate(self._profile_limits) if padded_frames <= limit), default=0)
        if index not in self._profile_encoders:
            self._profile_encoders[index] = self._create_encoder_context(self._encoder.engine, index)
        return self._profile_encoders[index]

    def _allocate_buffers(self, encoder: trt.ICudaEngine, decoder: trt.ICudaEngine) -> None:
        """Allocate every buffer, and connect the voxelizer to the encoder and the encoder to the decoder."""
        self._decoder = _require_loaded(decoder.create_execution_context())
        buffers = {name: MirroredArray(tuple(self._decoder.get_tensor_shape(name)), np.float32) for name in decoder}
        _bind_buffers(self._decoder, buffers)
        self._features = buffers["features"]
        self._outputs = [buffers[name] for name in ("logits", "viseme_logits") if name in buffers]

        # The maximum padded frame count of each profile. An engine of an earlier release has only profile 0.
        indices = range(encoder.num_optimization_profiles)
        self._profile_limits = [encoder.get_tensor_profile_shape("voxels", index)[2][0] for index in indices]
        self._encoder, self._voxels = self._create_encoder_context(encoder, 0)
        self._voxels.host[:] = 0
        self._voxels.copy_to_device(self._stream.handle)  # the padding frames stay zero
        first_frame = self._voxels.address + self.manifest.context_frames * self._voxels.host[0].nbytes
        self._voxelizer = GpuVoxelizer(self.voxel_config, first_frame, self._stream.handle)

    def _create_encoder_context(
        self, engine: trt.ICudaEngine, profile_index: int
    ) -> tuple[trt.IExecutionContext, MirroredArray]:
        voxels = MirroredArray([self._profile_limits[profile_index], *self.voxel_config.shape[1:]], np.float32)
        context = _require_loaded(engine.create_execution_context())
        context.set_optimization_profile_async(profile_index, self._stream.handle)  # raises if it fails
        _set_input_shape(context, voxels.host.shape)
        _bind_buffers(context, {"voxels": voxels, "features": self._features})
        return context, voxels

    def _capture_prediction(self) -> Callable[[], None]:
        """Return the function that launches a prediction. An engine with loops may synchronize, which fails capture."""
        self._enqueue_prediction()
        self._stream.synchronize()
        try:
            return CudaGraph(self._stream, self._enqueue_prediction).launch
        except TvtaError:
            log_info("This engine cannot be captured in a CUDA graph, so its kernels are launched one by one")
            self.detail += ", no CUDA graph"
            return self._enqueue_prediction

    def _enqueue_prediction(self) -> None:
        self._voxelizer.enqueue()
        self._enqueue_engine(self._encoder)
        self._enqueue_decoder()

    def _enqueue_decoder(self) -> None:
        self._enqueue_engine(self._decoder)
        for output in self._outputs:
            output.copy_to_host(self._stream.handle)

    def _enqueue_engine(self, context: trt.IExecutionContext) -> None:
        if not context.execute_async_v3(self._stream.handle):
            raise TvtaError("TensorRT cannot run the engine; try `tvta build --no-plugins`")

    def _copy_outputs(self) -> DecoderOutputs:
        return [output.host.copy() for output in self._outputs]  # the next clip overwrites the buffers


def _require_loaded(loaded: Any) -> Any:
    if loaded is None:
        raise TvtaError("TensorRT cannot load the engine; free some memory, or run `tvta build` again")
    return loaded


def _inspect_context(context: trt.IExecutionContext) -> str:
    inspector = context.engine.create_engine_inspector()
    inspector.execution_context = context  # without its input shape, the inspector omits the tensors' types
    return str(inspector.get_engine_information(trt.LayerInformationFormat.ONELINE))


def _bind_buffers(context: trt.IExecutionContext, buffers: Mapping[str, MirroredArray]) -> None:
    for name, buffer in buffers.items():
        if not context.set_tensor_address(name, buffer.address):
            raise TvtaError(f"the engine rejects a buffer for '{name}'; run `tvta build` again")


def _set_input_shape(context: trt.IExecutionContext, shape: tuple[int, ...]) -> None:
    """After a failed call the context keeps its previous shape, and would process the wrong frame count."""
    if not context.set_input_shape("voxels", shape):
        raise TvtaError(f"the engine rejects voxels of shape {shape}; run `tvta build` again")
