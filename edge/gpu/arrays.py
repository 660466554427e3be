"""Reads device arrays through `__cuda_array_interface__`."""

import math
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from edge.gpu.cuda import call_driver


def copy_to_host(array: Any) -> NDArray:
    """Copy `array` with any strides, after synchronizing with the stream that its interface names."""
    interface = array.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    if dtype.kind == "V":  # a structured dtype, whose fields pycuda omits from the interface
        dtype = np.dtype(getattr(array, "dtype", None) or interface.get("descr", dtype))
    if 0 in shape:
        return np.empty(shape, dtype)
    if interface.get("stream"):
        call_driver(driver.cuStreamSynchronize, interface["stream"])
    strides = interface.get("strides") or [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    offset = -sum(span for span in spans if span < 0)  # of the first element, from the lowest address
    buffer = np.empty(sum(map(abs, spans)) + dtype.itemsize, np.uint8)
    call_driver(driver.cuMemcpyDtoH, buffer.ctypes.data, interface["data"][0] - offset, buffer.nbytes)
    return np.ndarray(shape, dtype, buffer, offset, strides)
