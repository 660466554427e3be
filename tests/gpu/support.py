import numpy as np

from edge.gpu.cuda import CudaGraph, MirroredArray


def copy_to_device(stream, array):
    mirror = MirroredArray(array.shape, array.dtype)
    mirror.host[...] = array
    mirror.copy_to_device(stream.handle)
    stream.synchronize()
    return mirror


def launch_kernel(stream, kernel, inputs, shape, dtype):
    """Run a kernel as a prediction does, from a CUDA graph, and check that it writes nothing past its output."""
    buffers, size = {name: copy_to_device(stream, x) for name, x in inputs.items()}, int(np.prod(shape))
    y = copy_to_device(stream, np.full(size + 64, 7, dtype))

    def enqueue():
        kernel.launch(stream.handle, {name: x.address for name, x in buffers.items()}, y.address)

    enqueue()  # the graph then runs on the stale output of this launch
    CudaGraph(stream, enqueue).launch()
    y.copy_to_host(stream.handle)
    stream.synchronize()
    assert (y.host[size:] == 7).all()
    return y.host[:size].reshape(shape).copy()


class GpuArray:
    """Like pycuda's array, only `dtype` has the fields, and the interface does not. `view` selects a slice."""

    def __init__(self, stream, array, view=lambda whole: whole):
        self.memory = copy_to_device(stream, array)
        part = view(self.memory.host)
        self.dtype = part.dtype
        self.__cuda_array_interface__ = {
            "shape": part.shape,
            "strides": part.strides,
            "data": (self.memory.address + part.ctypes.data - self.memory.host.ctypes.data, False),
            "typestr": part.dtype.str,
            "stream": None,
            "version": 3,
        }
