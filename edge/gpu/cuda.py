"""Wrappers for the CUDA driver API."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike, NDArray

from edge.gpu import nvrtc
from tvta.errors import TvtaError

Attribute = driver.CUdevice_attribute


def call_driver(function: Callable[..., tuple], *arguments: object) -> Any:
    """Return the first result of the driver's `function`, if any. Raises `TvtaError` on an error status."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise TvtaError(f"{function.__name__} failed with {status.name}; see `tvta doctor`")
    return results[0] if results else None


class Limits(NamedTuple):
    """A kernel's resource limits. The register count per multiprocessor is the same on every supported GPU."""

    multiprocessors: int
    shared_bytes: int  # per block


# These limit a kernel to an Orin's multiprocessor count and shared memory, on a larger GPU or in the emulator.
ORIN_NANO = Limits(8, 163 << 10)
ORIN_NANO_LOW_POWER = Limits(4, 163 << 10)


class Gpu:
    """The first visible GPU. Inside `with`, its primary context is current; TensorRT and torch share that one."""

    def __init__(self) -> None:
        try:
            call_driver(driver.cuInit, 0)
        except RuntimeError as error:  # how cuda-bindings reports a missing libcuda
            raise TvtaError("no NVIDIA driver is installed; see `tvta doctor`") from error
        device = call_driver(driver.cuDeviceGet, 0)
        self.name: str = call_driver(driver.cuDeviceGetName, 128, device).partition(b"\0")[0].decode()
        major, minor, self.multiprocessors, shared_bytes = (
            call_driver(driver.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self.limits = Limits(self.multiprocessors, shared_bytes)
        self.architecture = f"sm_{major}{minor}"
        self._context = call_driver(driver.cuDevicePrimaryCtxRetain, device)
        self._modules: dict[str, Any] = {}

    def __enter__(self) -> "Gpu":
        call_driver(driver.cuCtxPushCurrent, self._context)
        return self

    def __exit__(self, *_: object) -> None:
        call_driver(driver.cuCtxPopCurrent)

    def load_function(self, file: str, name: str, defines: nvrtc.Defines) -> Any:
        source = nvrtc.load_kernel_source(file, defines)
        if source not in self._modules:
            self._modules[source] = call_driver(driver.cuModuleLoadData, nvrtc.compile_cubin(source, self.architecture))
        return call_driver(driver.cuModuleGetFunction, self._modules[source], name.encode())


@cache
def get_gpu() -> Gpu:
    return Gpu()


def _register_finalizer(owner: object, release: Callable[..., tuple], handle: object) -> None:
    def release_handle() -> None:
        with get_gpu():
            release(handle)

    weakref.finalize(owner, release_handle).atexit = False  # the driver may already be unloaded at exit


class Kernel:
    """A kernel whose arguments are all device addresses, with its launch configuration."""

    def __init__(self, function: Any, grid: tuple[int, int], threads: int, shared_bytes: int = 0) -> None:
        self._launch = (function, *grid, 1, threads, 1, 1, shared_bytes)
        if shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call_driver(driver.cuFuncSetAttribute, function, limit, shared_bytes)

    def launch(self, stream: int, addresses: Sequence[int], cooperative: bool = False) -> None:
        arguments = (tuple(addresses), (ctypes.c_void_p,) * len(addresses))
        if cooperative:
            call_driver(driver.cuLaunchCooperativeKernel, *self._launch, stream, arguments)
        else:
            call_driver(driver.cuLaunchKernel, *self._launch, stream, arguments, 0)


class MirroredArray:
    """A device array and its copy `host` in pinned memory. `host` must not outlive this object."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.address = int(call_driver(driver.cuMemAlloc, size_bytes))
        _register_finalizer(self, driver.cuMemFree, self.address)
        self._pinned = int(call_driver(driver.cuMemAllocHost, size_bytes))
        _register_finalizer(self, driver.cuMemFreeHost, self._pinned)
        pinned_bytes = (ctypes.c_byte * size_bytes).from_address(self._pinned)
        self.host: NDArray = np.ndarray(shape, dtype, memoryview(pinned_bytes))

    def copy_to_device(self, stream: int, size_bytes: int | None = None) -> None:
        call_driver(driver.cuMemcpyHtoDAsync, self.address, self._pinned, size_bytes or self.host.nbytes, stream)

    def copy_to_host(self, stream: int, size_bytes: int | None = None) -> None:
        call_driver(driver.cuMemcpyDtoHAsync, self._pinned, self.address, size_bytes or self.host.nbytes, stream)


class Stream:
    """A blocking stream: it synchronizes with the default stream, which writes arrays that name no stream."""

    def __init__(self) -> None:
        self.handle = int(call_driver(driver.cuStreamCreate, 0))
        _register_finalizer(self, driver.cuStreamDestroy, self.handle)

    def synchronize(self) -> None:
        call_driver(driver.cuStreamSynchronize, self.handle)


class CudaGraph:
    """Captures the work that `enqueue` submits to `stream`, for replay in one call.

    Raises `TvtaError` if the capture fails; `stream` remains usable. `enqueue` must have run once before, since
    neither kernel compilation nor TensorRT's initialization can be captured.
    """

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call_driver(driver.cuStreamBeginCapture, stream.handle, mode)
        try:
            enqueue()
        finally:
            graph = call_driver(driver.cuStreamEndCapture, stream.handle)
        self._executable = call_driver(driver.cuGraphInstantiate, graph, 0)
        _register_finalizer(self, driver.cuGraphExecDestroy, self._executable)
        call_driver(driver.cuGraphDestroy, graph)

    def launch(self) -> None:
        call_driver(driver.cuGraphLaunch, self._executable, self._stream.handle)


def fill_memory(stream: int, address: int, byte: int, size_bytes: int) -> None:
    call_driver(driver.cuMemsetD8Async, address, byte, size_bytes, stream)
