"""The subprocess of test_nvrtc.py: compiles every kernel for a board, and prints ptxas's reports."""

import ctypes
import sys
from unittest.mock import MagicMock, Mock

from edge.gpu import nvrtc, recurrence, scan, voxelizer
from edge.gpu.cuda import Limits
from tvta.voxels import VoxelConfig

architecture, multiprocessors, shared_kib, *older_library = sys.argv[1:]
OPTIONS = (f"--gpu-architecture={architecture}", *nvrtc.OPTIONS, "--ptxas-options=-v")

if not older_library:
    assert nvrtc.compile_cubin('extern "C" __global__ void empty() {}', architecture).startswith(b"\x7fELF")
# cuda-bindings has now loaded its own release's library, and would load no other.
library = ctypes.CDLL(*older_library or [f"libnvrtc.so.{nvrtc.nvrtc.nvrtcVersion()[1]}"])


def compile_kernel(file, _name, defines):
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    library.nvrtcCreateProgram(
        ctypes.byref(program), nvrtc.load_kernel_source(file, defines).encode(), b"a.cu", 0, None, None
    )
    options = (ctypes.c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    status = library.nvrtcCompileProgram(program, len(OPTIONS), options)
    library.nvrtcGetProgramLog(program, log)
    assert status == 0, log.value.decode()
    print(log.value.decode())


limits = Limits(int(multiprocessors), int(shared_kib) << 10)
board = Mock(multiprocessors=limits.multiprocessors, limits=limits, load_function=compile_kernel)
for module in (recurrence, scan, voxelizer):
    module.get_gpu, module.Kernel, module.MirroredArray = lambda: board, MagicMock(), MagicMock()

scan.CudaScan(60, 9, 1024, 16)
for steps, gates in ((60, 3), (12, 4)):
    for bits in (4, 8, 16, 32):
        recurrence.CudaRecurrence(steps, 1024, gates, bits < 32, bits)
voxelizer.GpuVoxelizer(VoxelConfig(), 0, 0)
