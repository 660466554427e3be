"""The `tvta` ops as TensorRT plugins, for TensorRT 10.3 to 11.

They have no plugin fields, which 10.3 misreads under NumPy 2. All sizes come from their input tensors.
"""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import tensorrt as trt

from edge.gpu.cuda import get_gpu
from edge.gpu.recurrence import CudaRecurrence
from edge.gpu.scan import CudaScan
from edge.gpu.signatures import INPUTS_OF, NAMESPACE, PLUGIN_VERSION, RECURRENCE_OF_BITS, SCAN

# Each kernel configuration is compiled once for all layers and execution contexts.
_get_scan, _get_recurrence = cache(CudaScan), cache(CudaRecurrence)


def retain_reference(instance: Any) -> Any:
    """Increment the reference count permanently; a global list would be cleared at interpreter exit.

    Python crashes when it frees a plugin, and TensorRT may call a creator or the logger until the process ends.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
    return instance


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    """One output, of the type of the first input. Every tensor is dense and row-major."""

    def __init__(self, op_type: str) -> None:
        for interface in Plugin.__bases__:
            interface.__init__(self)
        self.op_type = self.plugin_name = op_type
        self.plugin_namespace, self.plugin_version, self.num_outputs = NAMESPACE, PLUGIN_VERSION, 1
        self._fields = trt.PluginFieldCollection([])  # TensorRT keeps only a pointer to it
        retain_reference(self)

    def get_allowed_types(self, name: str) -> Sequence[trt.DataType]:
        """The data types that the input `name` may have."""
        raise NotImplementedError

    def get_kernel(self, inputs: Mapping[str, trt.PluginTensorDesc]) -> CudaScan | CudaRecurrence:
        raise NotImplementedError

    def key_by_name(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Convert one of TensorRT's per-input lists to a dictionary by input name."""
        return dict(zip(INPUTS_OF[self.op_type], inputs, strict=True))

    def get_capability_interface(self, _: trt.PluginCapabilityType) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return type(self)(self.op_type)

    def attach_to_context(self, _: trt.IPluginResourceContext) -> "Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> trt.PluginFieldCollection:
        return self._fields

    def get_output_data_types(self, input_types: Sequence[trt.DataType]) -> list[trt.DataType]:
        return [input_types[0]]

    def supports_format_combination(self, position: int, tensors: Sequence[Any], num_inputs: int) -> bool:
        tensor, names = tensors[position].desc, INPUTS_OF[self.op_type]
        allowed = self.get_allowed_types(names[position]) if position < num_inputs else [tensors[0].desc.type]
        return tensor.format == trt.TensorFormat.LINEAR and tensor.type in allowed

    def configure_plugin(self, inputs: object, outputs: object) -> None:
        """TensorRT requires this, `on_shape_change` and `set_tactic`. `enqueue` selects the kernel."""

    on_shape_change = configure_plugin

    def set_tactic(self, tactic: int) -> None:
        pass

    def enqueue(
        self,
        input_descs: Sequence[trt.PluginTensorDesc],
        output_descs: Sequence[trt.PluginTensorDesc],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        with get_gpu():
            self.get_kernel(self.key_by_name(input_descs)).launch(stream, self.key_by_name(inputs), outputs[0])


class ScanPlugin(Plugin):
    """u, delta, A, B, C, D, z to y."""

    def get_allowed_types(self, name: str) -> Sequence[trt.DataType]:
        return [trt.DataType.FLOAT]

    def get_output_shapes(self, inputs: Sequence[trt.DimsExprs], shape_inputs: object, _: object) -> list[Any]:
        return [trt.DimsExprs(self.key_by_name(inputs)["u"])]

    def get_kernel(self, inputs: Mapping[str, trt.PluginTensorDesc]) -> CudaScan | CudaRecurrence:
        steps, batch, inner = inputs["u"].dims
        state, _ = inputs["A"].dims
        return _get_scan(steps, batch, inner, state)


class RecurrencePlugin(Plugin):
    """gates [T, 1, 2 * G * H], packed weights [2, chunks, G, H, 4], a bias and any scales to y [T, 1, 2 * H]."""

    def get_allowed_types(self, name: str) -> Sequence[trt.DataType]:
        if name == "gates":
            return [trt.DataType.FLOAT, trt.DataType.HALF]
        return [trt.DataType.INT32 if name == "weights" else trt.DataType.FLOAT]

    def get_output_shapes(
        self, inputs: Sequence[trt.DimsExprs], shape_inputs: object, builder: trt.IExprBuilder
    ) -> list[Any]:
        shapes = self.key_by_name(inputs)
        directions, hidden = shapes["weights"][0], shapes["weights"][3]
        y = trt.DimsExprs(shapes["gates"])
        y[2] = builder.operation(trt.DimensionOperation.PROD, directions, hidden)
        return [y]

    def get_kernel(self, inputs: Mapping[str, trt.PluginTensorDesc]) -> CudaScan | CudaRecurrence:
        steps, _, _ = inputs["gates"].dims
        _, _, gates, hidden, _ = inputs["weights"].dims
        bits = next(bits for bits, op_type in RECURRENCE_OF_BITS.items() if op_type == self.op_type)
        return _get_recurrence(steps, hidden, gates, inputs["gates"].type == trt.DataType.HALF, bits)


class Creator(trt.IPluginCreatorV3One):
    def __init__(self, op_type: str) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.op_type = self.name = op_type
        self.plugin_namespace, self.plugin_version = NAMESPACE, PLUGIN_VERSION
        self._fields = self.field_names = trt.PluginFieldCollection([])

    def create_plugin(self, name: str, fields: object, phase: object) -> Plugin | None:
        return (ScanPlugin if self.op_type == SCAN else RecurrencePlugin)(self.op_type)


@cache
def register_plugins() -> None:
    for op_type in INPUTS_OF:
        trt.get_plugin_registry().register_creator(retain_reference(Creator(op_type)), NAMESPACE)
