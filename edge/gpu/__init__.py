"""The GPU runtime: CUDA kernels, TensorRT plugins and the TensorRT backend."""

from importlib.util import find_spec

from tvta.errors import TvtaError

MIN_TENSORRT_VERSION = (10, 3)


def has_tensorrt() -> bool:
    """Whether TensorRT is installed. An installation that cannot run is an error, never a fallback to the CPU."""
    return find_spec("tensorrt") is not None


def get_tensorrt_version() -> str:
    """Import TensorRT. Raises `TvtaError` if its version is below `MIN_TENSORRT_VERSION`."""
    import tensorrt

    if tuple(map(int, tensorrt.__version__.split(".")[:2])) < MIN_TENSORRT_VERSION:
        raise TvtaError(f"TensorRT {tensorrt.__version__} is older than 10.3; install JetPack 6.1 or later")
    return str(tensorrt.__version__)


def require_tensorrt() -> None:
    """Raise `TvtaError` unless TensorRT, cuda-bindings and a GPU are all available."""
    if not has_tensorrt():
        raise TvtaError("TensorRT is not installed for this Python; see `tvta doctor`")
    try:
        get_tensorrt_version()
        from edge.gpu.cuda import get_gpu
    except ImportError as error:
        raise TvtaError(f"the TensorRT backend cannot load ({error}); see `tvta doctor`") from error
    get_gpu()
