"""The subprocess of test_bindings.py."""

import enum
import runpy
import sys

import tensorrt_bindings as trt

sys.modules["tensorrt"] = trt

import edge.gpu.backend  # noqa: E402
import edge.gpu.layer_times  # noqa: E402
import export.engines.compiler  # noqa: E402, F401
from edge.gpu import plugins, signatures  # noqa: E402

# The double's API is a subset of the real one, and our code runs on the double.
for name, member in runpy.run_path(sys.argv[1]).items():
    if name[0].isupper() or name == "get_plugin_registry":
        attributes = member.__members__ if isinstance(member, enum.EnumMeta) else vars(member)
        for attribute in attributes:
            if attribute == "__getitem__" or not attribute.startswith("_"):
                assert hasattr(getattr(trt, name), attribute), f"{name}.{attribute}"
        assert hasattr(trt, name), name


def create_descriptors(*types):
    tensors = [trt.DynamicPluginTensorDesc() for _ in types]
    for tensor, dtype in zip(tensors, types, strict=True):
        tensor.desc.type, tensor.desc.format = dtype, trt.TensorFormat.LINEAR
    return tensors


FLOAT, HALF, INT32 = trt.DataType.FLOAT, trt.DataType.HALF, trt.DataType.INT32
for op_type, names in signatures.INPUTS_OF.items():
    creator = plugins.retain_reference(plugins.Creator(op_type))
    assert (creator.name, creator.plugin_namespace, creator.plugin_version) == (op_type, "tvta", "1")
    assert len(creator.field_names) == 0
    plugin = creator.create_plugin("node", creator.field_names, trt.TensorRTPhase.BUILD).clone().attach_to_context(None)
    assert (plugin.plugin_name, plugin.plugin_namespace, plugin.num_outputs) == (op_type, "tvta", 1)
    assert plugin.get_capability_interface(trt.PluginCapabilityType.RUNTIME) is plugin
    assert len(plugin.get_fields_to_serialize()) == 0
    valid = [FLOAT] * 8 if op_type == signatures.SCAN else [HALF, INT32, *[FLOAT] * (len(names) - 2), HALF]
    assert plugin.get_output_data_types(valid[:-1]) == valid[-1:]
    for index in range(len(valid)):
        assert plugin.supports_format_combination(index, create_descriptors(*valid), len(valid) - 1)
        invalid = create_descriptors(*valid[:index], trt.DataType.INT8, *valid[index + 1 :])
        assert not plugin.supports_format_combination(index, invalid, len(valid) - 1)
    if op_type == signatures.SCAN:
        assert len(plugin.get_output_shapes([trt.DimsExprs(3)] * 7, [], None)[0]) == 3

# The launches read real descriptors.
x, weights, A = (trt.PluginTensorDesc() for _ in range(3))
x.dims, x.type, weights.dims, A.dims = (
    trt.Dims([60, 1, 6144]),
    HALF,
    trt.Dims([2, 32, 3, 1024, 4]),
    trt.Dims([16, 6144]),
)
plugins._get_recurrence = plugins._get_scan = lambda *sizes: sizes
recurrence = plugins.RecurrencePlugin("RecurrenceInt4")
assert recurrence.get_kernel({"gates": x, "weights": weights}) == (60, 1024, 3, True, 4)
assert plugins.ScanPlugin(signatures.SCAN).get_kernel({"u": x, "A": A}) == (60, 1, 6144, 16)

profiler = edge.gpu.layer_times._Profiler()
assert isinstance(profiler, trt.IProfiler)
edge.gpu.engines.get_logger().log(trt.ILogger.Severity.INFO, "not shown")
print(trt.__version__)
# The interpreter now exits as a user's program does, which must not free a plugin.
