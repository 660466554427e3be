"""Other runtimes and quantizers, applied to the stock export. A `Predictor` maps one clip's voxels to its logits."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from benchmarks.stock import StockModel
from tvta.model.network import TVTA
from tvta.voxels import Voxels

# isort: split
import onnxruntime  # after tvta, which turns its telemetry off
from onnxruntime.quantization import CalibrationDataReader, quantize_static

Predictor = Callable[[Voxels], NDArray[np.float32]]


def load_pytorch(model: TVTA) -> Predictor:
    stock = StockModel(model).eval().requires_grad_(False)
    return lambda voxels: stock(torch.from_numpy(voxels).float())[0].numpy()


def load_onnx_runtime(path: Path) -> Predictor:
    session = onnxruntime.InferenceSession(path)
    return lambda voxels: session.run(None, {"voxels": voxels.astype(np.float32)})[0][0]


def compile_with_openvino(path: Path, hint: str, precision: str | None) -> Any:
    """Without a `precision`, OpenVINO uses bf16 if the processor supports it."""
    import openvino

    settings = {"PERFORMANCE_HINT": hint} | ({"INFERENCE_PRECISION_HINT": precision} if precision else {})
    return openvino.compile_model(path, "CPU", settings)


def load_openvino(path: Path, precision: str | None = None) -> Predictor:
    request = compile_with_openvino(path, "LATENCY", precision).create_infer_request()
    return lambda voxels: request.infer(voxels.astype(np.float32), share_inputs=True)[0][0]


def quantize_with_onnx_runtime(stock: Path, clips: Sequence[Voxels], out: Path) -> Path:
    feeds = iter(_build_feeds(clips))
    quantize_static(stock, out, type("Reader", (CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})())
    return out


def quantize_with_nncf(stock: Path, clips: Sequence[Voxels], out: Path) -> Path:
    """For ONNX Runtime or, if `out` ends in .xml, for OpenVINO."""
    import nncf
    import openvino

    data = nncf.Dataset(_build_feeds(clips))
    if out.suffix == ".xml":
        unsupported = nncf.IgnoredScope(types=["LSTMSequence"])  # quantized, it fails to compile
        openvino.save_model(nncf.quantize(openvino.Core().read_model(stock), data, ignored_scope=unsupported), out)
    else:
        onnx.save(nncf.quantize(onnx.load(stock), data), out)
    return out


def _build_feeds(clips: Sequence[Voxels]) -> list[dict[str, NDArray[np.float32]]]:
    return [{"voxels": voxels.astype(np.float32)} for voxels in clips]
