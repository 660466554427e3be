"""Selects the compiled kernel for each node. ONNX Runtime runs the nodes that have none."""

from collections.abc import Callable, Set
from functools import partial

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from edge.cpu.kernels import convolution, elementwise, embedding, linear, mamba, recurrence
from edge.cpu.kernels.standard_ops import STANDARD_KERNELS, VARIADIC_OPS, is_supported
from edge.cpu.kernels.targets import Target
from edge.ops import Layer, Op
from edge.ops.causal import CAUSAL_CONVOLUTION
from edge.ops.convolution import CONVOLUTION
from edge.ops.embedding import EMBEDDING
from edge.ops.layer import get_attributes
from edge.ops.linear import LINEAR
from edge.ops.quantization import DEQUANTIZE, QUANTIZE
from edge.ops.recurrence import GRU, LSTM
from edge.ops.scan import SELECTIVE_SCAN

# Takes a plan and the node's non-constant inputs, adds its steps to the plan, and returns their output arrays.
NodeKernel = Callable[..., NDArray | list[NDArray]]


def _bind_parameters(launch: NodeKernel, target: Target, layer: Layer, **parameters: NDArray) -> NodeKernel:
    """The factory of a kernel that needs no weight packing. It copies `parameters` out of the bundle's file."""
    return partial(launch, **{name: np.array(value) for name, value in parameters.items()})


# Each factory takes the target, the layer, and the layer's parameters as keyword arguments.
LAYER_KERNELS: dict[Op, Callable[..., NodeKernel]] = {
    QUANTIZE: partial(_bind_parameters, elementwise.launch_quantize),
    DEQUANTIZE: partial(_bind_parameters, elementwise.launch_dequantize),
    CAUSAL_CONVOLUTION: partial(_bind_parameters, mamba.launch_causal_convolution),
    EMBEDDING: embedding.EmbeddingKernel,
    CONVOLUTION: convolution.ConvolutionKernel,
    LINEAR: linear.LinearKernel,
    SELECTIVE_SCAN: mamba.SelectiveScanKernel,
    GRU: recurrence.RecurrenceKernel,
    LSTM: recurrence.RecurrenceKernel,
}


def create_layer_kernel(layer: Layer, target: Target, get_array: Callable[[str], NDArray]) -> NodeKernel | None:
    if layer.op not in LAYER_KERNELS or layer.settings.get("hidden", 0) % recurrence.HIDDEN_MULTIPLE:
        return None
    parameters = {name: get_array(tensor) for name, tensor in layer.inputs.items() if name not in layer.op.inputs}
    return LAYER_KERNELS[layer.op](target, layer, **parameters)


def create_standard_kernel(node: NodeProto, float_tensors: Set[str], constants: Set[str]) -> NodeKernel | None:
    """Return None unless the data inputs of `node` are in `float_tensors` and its other inputs are in `constants`."""
    attributes = get_attributes(node)
    if node.domain or not is_supported(node, attributes):
        return None
    data = node.input if node.op_type in VARIADIC_OPS else node.input[:1]
    parameters = set(node.input[len(data) :]) - {""}
    is_lowerable = set(data) <= float_tensors and parameters <= constants
    return partial(STANDARD_KERNELS[node.op_type], **attributes) if is_lowerable else None
