"""The subprocess of test_parser.py: our build code on TensorRT for RTX."""

import json
import os
import sys
from pathlib import Path

import onnx
import tensorrt_rtx as trt

sys.modules["tensorrt"] = trt

from edge.bundle import Bundle  # noqa: E402
from edge.gpu import plugins  # noqa: E402
from edge.gpu.engine_files import Variant  # noqa: E402
from edge.gpu.engines import get_logger  # noqa: E402
from edge.gpu.lowering import lower_graph, lower_to_plugins  # noqa: E402
from edge.graph import GraphEditor  # noqa: E402
from export.engines.build import get_fallback_order  # noqa: E402
from export.engines.compiler import compile_graph  # noqa: E402
from export.engines.precision import compute_precision_report  # noqa: E402
from tvta.errors import TvtaError  # noqa: E402


def convert_weights_to_fp16(model):
    """Replace each DequantizeLinear of weights by an FP16 constant, which forces floating-point convolutions."""
    editor = GraphEditor(model)
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in editor.constants:
            weights = onnx.numpy_helper.to_array(editor.constants[node.input[0]]).astype("float16")
            editor.constants[node.output[0]] = onnx.numpy_helper.from_array(weights, node.output[0])
        else:
            editor.copy_node(node)
    return editor.build_model()


job, bundle = sys.argv[1], Bundle.open(sys.argv[2])
if job == "build":
    single = Path(sys.argv[3])
    variants = get_fallback_order(bundle.manifest.precision, plugins=False)
    for graph in (*(lower_graph(graph, variant) for variant in variants for graph in bundle.graphs), onnx.load(single)):
        print(len(compile_graph(graph, [(3, 26, 26), (3, 5, 10)], single.with_name("timings"))))
elif job == "inspect":
    # Deserializing needs a GPU, but the builder logs each kernel in the inspector's one-line format.
    messages = []
    type(get_logger()).log = lambda _logger, _severity, message: messages.append(message)
    for stored in bundle.graphs:
        messages.clear()
        lowered = compiled = lower_graph(stored, Variant(plugins=False))
        if sys.argv[4:]:  # the engine runs the same nodes in floating point
            compiled = convert_weights_to_fp16(lowered)
        compile_graph(compiled, [(3, 26, 26), (3, 5, 10)], Path(sys.argv[3]))
        report = compute_precision_report(stored, lowered, "\n".join(messages))
        print(json.dumps({"layers": report.layers, "fallbacks": report.list_fallbacks()}, separators=",:"))
        if sys.argv[4:]:
            break
elif job == "parse":  # as trtexec does
    builder = trt.Builder(get_logger())
    for name in ("encoder.onnx", "decoder.onnx"):
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        print(trt.OnnxParser(network, get_logger()).parse_from_file(str(bundle.directory / name)))
else:
    # A real plugin aborts this edition of TensorRT, and None stops its parser. So each node is parsed alone.
    plugins.Creator.create_plugin = lambda self, *_: print(self.name)
    plugins.register_plugins()
    model = lower_to_plugins(bundle.graphs.decoder)
    typed = onnx.shape_inference.infer_shapes(bundle.graphs.decoder)
    for node in (node for node in model.graph.node if node.domain):
        inputs = [entry for entry in typed.graph.value_info if entry.name in node.input]
        constants = [tensor for tensor in model.graph.initializer if tensor.name in node.input]
        outputs = [onnx.helper.make_empty_tensor_value_info(node.output[0])]
        graph = onnx.helper.make_graph([node], "one", inputs, outputs, constants)
        try:
            compile_graph(onnx.helper.make_model(graph, opset_imports=model.opset_import), [], Path("unused"))
        except TvtaError as error:
            assert "cannot parse" in str(error)
sys.stdout.flush()
os._exit(0)
