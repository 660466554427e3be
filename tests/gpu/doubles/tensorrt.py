"""A test double for TensorRT. An engine is its ONNX graph, run by ONNX Runtime or onnx's evaluator.

Plugin nodes go through the registered creators and the plugins' own methods, on the emulated GPU. This shows that
our components integrate, not how TensorRT behaves. test_bindings.py checks each public name here against the real API.
`TVTA_TEST_FAULT` injects the faults that it lists, by the names given to `_has_fault` below.
"""

import atexit
import ctypes
import enum
import os
import pickle
import time
from types import SimpleNamespace as _Namespace

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator as _Evaluator
from onnx.reference.op_run import OpRun as _OpRun

from tests.gpu import emulator

_DRIVER = emulator.start_emulator()
_CREATORS = {}
__version__ = "10.3.0"

DataType = enum.Enum("DataType", {"FLOAT": "float32", "HALF": "float16", "INT32": "int32"})
TensorFormat = enum.Enum("TensorFormat", "LINEAR")
DimensionOperation = enum.Enum("DimensionOperation", "PROD")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
BuilderFlag = enum.Enum("BuilderFlag", "TF32")
ProfilingVerbosity = enum.Enum("ProfilingVerbosity", "LAYER_NAMES_ONLY DETAILED")
LayerInformationFormat = enum.Enum("LayerInformationFormat", "ONELINE")
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
DimsExprs = type("DimsExprs", (list,), {})
PluginFieldCollection = type("PluginFieldCollection", (list,), {})
for _name in (
    *("IPluginV3", "IPluginV3OneCore", "IPluginV3OneBuild", "IPluginV3OneRuntime", "IPluginCreatorV3One"),
    *("PluginCapabilityType", "IPluginResourceContext", "PluginTensorDesc"),
):
    globals()[_name] = type(_name, (), {})


def _has_fault(name):
    return name in os.environ.get("TVTA_TEST_FAULT", "").split()


def _get_shape(value_info):
    return tuple(dim.dim_value or -1 for dim in value_info.type.tensor_type.shape.dim)


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO")


class IProfiler:
    def report_layer_time(self, layer_name, ms):
        raise NotImplementedError


class IExprBuilder:
    def operation(self, op, first, second):
        return {DimensionOperation.PROD: first * second}[op]


class IPluginRegistry:
    def register_creator(self, creator, namespace):
        _CREATORS[creator.name, creator.plugin_version, namespace] = creator


def get_plugin_registry():
    return IPluginRegistry()


class INetworkDefinition:
    def get_input(self, index):
        entry = self._model.graph.input[index]
        return _Namespace(name=entry.name, shape=_get_shape(entry))


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, content):
        self._network._model = onnx.load_from_string(content)
        return True

    def get_error(self, index):
        raise AssertionError("there is no error")


class IOptimizationProfile:
    def set_shape(self, name, min_shape, opt_shape, max_shape):
        assert min_shape <= opt_shape <= max_shape
        self._shapes = [min_shape, opt_shape, max_shape]


class ITimingCache:
    def serialize(self):
        return b"timings"


class IBuilderConfig:
    max_aux_streams, profiling_verbosity = -1, ProfilingVerbosity.LAYER_NAMES_ONLY

    def __init__(self):
        self._profiles = []

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)

    def _accept(self, *_):
        return True

    set_memory_pool_limit = clear_flag = set_timing_cache = _accept

    def create_timing_cache(self, content):
        return ITimingCache()


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        graph = network._model.graph
        fp16_names = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16}
        scales = {node.input[1] for node in graph.node if node.op_type.endswith("uantizeLinear")}
        if _has_fault("fp16-scales") and fp16_names & scales:
            return None
        profiles = config._profiles[: 1 if _has_fault("one-profile") else None]
        return pickle.dumps((network._model, profiles, config.max_aux_streams, config.profiling_verbosity.name))


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, plan):
        return ICudaEngine(*pickle.loads(plan))


class ICudaEngine:
    def __init__(self, model, profiles, max_aux_streams, verbosity):
        self._model, self._profiles, self._max_aux_streams = model, profiles, max_aux_streams
        self._verbosity = ProfilingVerbosity[verbosity]
        self._shapes = {entry.name: _get_shape(entry) for entry in (*model.graph.input, *model.graph.output)}

    def __getitem__(self, index):
        return list(self._shapes)[index]

    @property
    def num_optimization_profiles(self):
        return max(1, len(self._profiles))

    def get_tensor_profile_shape(self, name, profile_index):
        return self._profiles[profile_index]

    def create_execution_context(self):
        return IExecutionContext(self)

    def create_engine_inspector(self):
        return EngineInspector()


class EngineInspector:
    """Reports a kernel for each Conv and MatMul of the context's profile, with the type of its weights."""

    execution_context = None

    def get_engine_information(self, information_format):
        context = self.execution_context
        graph = context.engine._model.graph
        if context.engine._verbosity != ProfilingVerbosity.DETAILED or _has_fault("no-layer-details"):
            return "\n".join(node.name for node in graph.node)
        type_names = {onnx.TensorProto.FLOAT: "FP32", onnx.TensorProto.FLOAT16: "FP16"}
        types = {tensor.name: type_names.get(tensor.data_type) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "DequantizeLinear":
                scale_type = types.get(node.input[1])
                falls_back = _has_fault(f"fallback-{scale_type}") or _has_fault(f"fallback-{context._profile_index}")
                types[node.output[0]] = scale_type if falls_back else "Int8"
        kernel_types = {"Conv": "CaskConvolution", "MatMul": "gemm"}
        return "\n".join(
            f"Name: {node.name}, LayerType: {kernel_types[node.op_type]}, Inputs: [ {{ Name: {node.input[0]}, "
            f"Format/Datatype: Row major {types.get(node.input[1])} format }}], Metadata: [ONNX Layer: {node.name}]"
            for node in graph.node
            if node.op_type in kernel_types
        )


class IExecutionContext:
    profiler, _profile_index = None, 0

    def __init__(self, engine):
        self._engine, self._shapes, self._addresses = engine, dict(engine._shapes), {}
        self._callback = ctypes.CFUNCTYPE(None)(self._run)
        plugins = [type(key[0], (_PluginNode,), {"op_domain": "tvta"}) for key in _CREATORS]
        model = engine._model
        if any(node.domain for node in model.graph.node) or _has_fault("no-onnxruntime"):
            self._evaluator = _Evaluator(model, new_ops=plugins)
        else:
            import onnxruntime

            self._evaluator = onnxruntime.InferenceSession(model.SerializeToString())

    @property
    def engine(self):
        return self._engine

    @property
    def active_optimization_profile(self):
        return self._profile_index

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert 0 <= profile_index < self._engine.num_optimization_profiles
        self._profile_index = profile_index
        return True

    def set_input_shape(self, name, shape):
        min_shape, _, max_shape = self._engine._profiles[self._profile_index]
        if not min_shape <= tuple(shape) <= max_shape or (_has_fault("rejected-shape") and shape[0] < 8):
            return False
        self._shapes[name] = shape
        return True

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        has_loops = any(node.op_type == "Scan" for node in self._engine._model.graph.node)
        if _has_fault("loops-wait") and has_loops and _DRIVER.cuStreamSynchronize(ctypes.c_void_p(stream)):
            return False  # synchronizing invalidates a stream capture
        recurrence_count = sum(node.op_type.startswith("Recurrence") for node in self._engine._model.graph.node)
        if _has_fault("auxiliary-streams") and recurrence_count > 1 and self._engine._max_aux_streams:
            return False  # two cooperative launches at once do not fit on the device
        if self.profiler:
            for node in self._engine._model.graph.node:
                self.profiler.report_layer_time(node.name, 0.25)
        ready = self._addresses.keys() == self._shapes.keys()
        return ready and _DRIVER.queue_callback(ctypes.c_void_p(stream), self._callback) == 0

    def _run(self):
        time.sleep(60 if _has_fault("hang") else 0)
        name, *outputs = self._shapes
        x = np.ctypeslib.as_array(
            ctypes.cast(self._addresses[name], ctypes.POINTER(ctypes.c_float)), self._shapes[name]
        )
        for output, y in zip(outputs, self._evaluator.run(None, {name: x}), strict=True):
            if _has_fault("wrong-engine"):
                y = y * np.float32(1.2)
            if _has_fault("wrong-few-frames") and name == "voxels" and len(y) < 4:
                y = y[..., ::-1]
            y = np.ascontiguousarray(y)
            ctypes.memmove(self._addresses[output], y.ctypes.data, y.nbytes)


class _PluginNode(_OpRun):
    def _run(self, *inputs, plugin_version, plugin_namespace):
        from edge.gpu.cuda import Stream

        if _has_fault("crash"):
            os.abort()
        if _has_fault("crash-at-exit"):
            atexit.register(os.abort)
        creator = _CREATORS[self.op_type, plugin_version, plugin_namespace]
        plugin = creator.create_plugin(self.op_type, creator.field_names, None).clone().attach_to_context(None)
        inputs = [np.ascontiguousarray(x) for x in inputs]
        (dtype,) = plugin.get_output_data_types([DataType(x.dtype.name) for x in inputs])
        (shape,) = plugin.get_output_shapes([DimsExprs(x.shape) for x in inputs], [], IExprBuilder())
        y = np.empty(shape, dtype.value)
        descs = [
            _Namespace(type=DataType(x.dtype.name), dims=x.shape, format=TensorFormat.LINEAR) for x in (*inputs, y)
        ]
        tensors = [_Namespace(desc=desc) for desc in descs]
        assert all(plugin.supports_format_combination(index, tensors, len(inputs)) for index in range(len(descs)))
        stream = Stream()
        plugin.enqueue(descs[:-1], descs[-1:], [x.ctypes.data for x in inputs], [y.ctypes.data], 0, stream.handle)
        stream.synchronize()
        return (y[..., ::-1].copy() if _has_fault("wrong-plugin") and self.op_type.startswith("Recurrence") else y,)
