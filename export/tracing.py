"""From a PyTorch model to its two FP32 ONNX graphs."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import onnxsim
import torch
from onnx import ModelProto, TensorProto, helper
from onnxscript import ir, optimizer
from onnxscript.ir.passes.common import LiftConstantsToInitializersPass
from torch import Tensor, nn

from edge import ops
from edge.bundle import Graphs
from edge.graph import GraphEditor, list_layers
from edge.ops.bodies import walk_nodes
from edge.weights import detach_weights
from export.layers import build_deployed_module
from tvta.model.network import TVTA

TRACED_FRAMES = 3


def trace_model(model: TVTA) -> Graphs:
    """The encoder takes any number of frames. The decoder takes one whole clip."""
    return Graphs(_trace_encoder(model), trace_decoder(model))


def _trace_encoder(model: TVTA) -> ModelProto:
    voxels = torch.zeros(TRACED_FRAMES + model.encoder.window - 1, *model.voxel_config.shape[1:])
    dynamic_shapes = ({0: "padded_frames"},)
    encoder = build_deployed_module(model.encoder)
    return _trace_module("encoder", encoder, voxels, ["voxels", "features"], dynamic_shapes=dynamic_shapes)


def trace_decoder(model: TVTA) -> ModelProto:
    with torch.no_grad():
        features = torch.zeros(model.encoder(torch.zeros(1, *model.voxel_config.shape)).shape)
    outputs = ["logits", "viseme_logits"] if model.decoder.vga else ["logits"]
    return _trace_module("decoder", build_deployed_module(model.decoder), features, ["features", *outputs])


def _trace_module(name: str, module: nn.Module, example: Tensor, io_names: list[str], **options: Any) -> ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of torchvision, which is not used
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of its deprecated parts
        program = torch.onnx.export(
            module,
            (example,),
            input_names=io_names[:1],
            output_names=io_names[1:],
            opset_version=ops.OPSET,
            dynamo=True,
            optimize=False,  # its rewrites take an epsilon of 1e-8 or less for 0, and drop the addition
            verbose=False,
            **options,
        )
    assert program is not None
    _fold_constants(program.model)
    traced = program.model_proto
    del program
    traced.graph.name = name
    return _finalize_graph(_simplify_graph(traced))


def _fold_constants(model: ir.Model) -> None:
    """Each constant becomes an initializer, which is how the later passes and the backends tell that it is fixed."""

    def should_fold(node: ir.Node) -> bool | None:  # a layer has no body yet; None selects the default rule
        return False if node.domain == ops.DOMAIN else None

    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold)
    optimizer.remove_unused_nodes(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def _simplify_graph(model: ModelProto) -> ModelProto:
    """onnxsim copies a graph many times, so the layers' large weights are temporarily graph inputs."""
    parameters = {tensor for layer in list_layers(model) for tensor in layer.inputs.values()}
    detached = detach_weights(model).graph.initializer
    large = {tensor.name for tensor in detached if tensor.data_location == TensorProto.EXTERNAL} & parameters
    editor = GraphEditor(model)
    weights = [editor.constants.pop(name) for name in sorted(large)]
    editor.inputs += [helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in weights]
    editor.copy_all_nodes()
    without_weights = editor.build_model()
    without_weights.graph.value_info.extend(entry for entry in model.graph.value_info if entry.name not in large)
    simplified, _ = onnxsim.simplify(without_weights)
    del simplified.graph.input[len(model.graph.input) :]
    simplified.graph.initializer.extend(weights)
    return simplified


def _finalize_graph(model: ModelProto) -> ModelProto:
    """Give each layer its body, and remove the exporter's metadata, which contains paths of the user's machine."""
    graph = model.graph
    nodes = [inner for node in graph.node for inner in walk_nodes(node)]
    subgraphs = [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]
    for each in (graph, *subgraphs):
        for entry in (each, *each.node, *each.input, *each.output, *each.value_info, *each.initializer):
            entry.ClearField("metadata_props")
            entry.ClearField("doc_string")
    editor = GraphEditor(model)
    for node in graph.node:
        if layer := ops.Layer.from_node(node):  # a module that runs twice makes two layers, which need a name each
            editor.add_layer(replace(layer, name=editor.create_unique_name(layer.name)))
        else:
            editor.copy_node(node)
    return editor.build_model()
