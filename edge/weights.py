"""Stores large weights as ONNX external data, because each pass over a graph copies its inline weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from edge.graph import Arrays, GraphEditor

WEIGHTS = "weights.bin"
MIN_EXTERNAL_ELEMENTS = 1 << 14


class StoredArrays(Mapping[str, NDArray]):
    """The initializers of `model`, read on demand. External ones are memory-mapped from the bundle in `directory`."""

    def __init__(self, model: ModelProto, directory: Path | None = None) -> None:
        self._tensors, self._directory = {tensor.name: tensor for tensor in model.graph.initializer}, directory

    def __getitem__(self, name: str) -> NDArray:
        tensor = self._tensors[name]
        if not (self._directory and uses_external_data(tensor)):
            return numpy_helper.to_array(tensor)
        dtype, offset = helper.tensor_dtype_to_np_dtype(tensor.data_type), ExternalDataInfo(tensor).offset or 0
        return np.memmap(self._directory / WEIGHTS, dtype, "r", offset, tuple(tensor.dims))

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def create_external_tensor(name: str, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0) -> TensorProto:
    """Create a reference to a tensor that starts `offset` bytes into the bundle's weights file."""
    data_type = helper.np_dtype_to_tensor_dtype(dtype)
    tensor = TensorProto(name=name, dims=shape, data_type=data_type, data_location="EXTERNAL")
    for key, value in {"location": WEIGHTS, "offset": offset, "length": math.prod(shape) * dtype.itemsize}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def detach_weights(model: ModelProto, store: Callable[[NDArray], int] | None = None) -> ModelProto:
    """Return `model` with its large weights made external. `store` writes one array and returns its file offset."""
    editor = GraphEditor(model)
    for name, tensor in editor.constants.items():
        if math.prod(tensor.dims) >= MIN_EXTERNAL_ELEMENTS:
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            offset = store(editor.get_array(name)) if store else 0
            editor.constants[name] = create_external_tensor(name, tuple(tensor.dims), dtype, offset)
    editor.copy_all_nodes()
    return editor.build_model()


def attach_weights(model: ModelProto, arrays: Arrays) -> ModelProto:
    """Return `model` with each external tensor replaced by its value in `arrays`."""
    editor = GraphEditor(model, arrays)
    for name, tensor in editor.constants.items():
        if uses_external_data(tensor):
            editor.constants[name] = numpy_helper.from_array(editor.get_array(name), name)
    editor.copy_all_nodes()
    return editor.build_model()
