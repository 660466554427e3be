"""Compiles the kernels at run time, so that a board needs no compiler."""

from collections.abc import Mapping
from importlib.resources import files

from cuda.bindings import nvrtc

from tvta.errors import TvtaError

Defines = Mapping[str, int | str]

OPTIONS = ("--std=c++17",)


def load_kernel_source(name: str, defines: Defines) -> str:
    header = "".join(f"#define {key} {value}\n" for key, value in defines.items())
    directory = files("edge.gpu") / "kernels"
    return header + "".join((directory / file).read_text("utf-8") for file in ("common.cuh", f"{name}.cu"))


def compile_cubin(source: str, architecture: str) -> bytes:
    """Machine code for one GPU, such as "sm_87". Unlike PTX, it loads on a driver older than NVRTC."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"tvta.cu", 0, [], [])
    try:
        options = [option.encode() for option in (f"--gpu-architecture={architecture}", *OPTIONS)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise TvtaError(f"NVRTC cannot compile for {architecture}: {log[:-1].decode()}; see `tvta doctor`")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
