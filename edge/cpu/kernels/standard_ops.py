"""Kernels for the standard ONNX nodes between the model's layers, so that a whole graph can be one plan.

Parameters have the names of the node's ONNX inputs and attributes. Nodes that only rearrange data return NumPy views.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from edge.cpu.kernels.elementwise import (
    ELEMENTS_PER_TASK,
    launch_elementwise,
    launch_reduction,
    make_contiguous,
    reshape_view,
)
from edge.cpu.kernels.plan import Plan
from edge.cpu.kernels.targets import Target
from tvta.jit.functions import sqrt
from tvta.jit.language import FLOAT, Arguments, Value, Variable, constant, loop, minimum, vector_loop

Axes = NDArray[np.int64]
ELEMENTWISE_OPS = ("Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "Tanh")
VARIADIC_OPS = (*ELEMENTWISE_OPS, "Concat")  # in every other op, only the first input may be non-constant


def _lower_reshape(plan: Plan, x: NDArray, shape: Axes, allowzero: int = 0) -> NDArray:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)]
    return reshape_view(plan, x, sizes)


def _lower_slice(
    plan: Plan, x: NDArray, starts: Axes, ends: Axes, axes: Axes | None = None, steps: Axes | None = None
) -> NDArray:
    index = [slice(None)] * x.ndim
    for k, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(starts[k], -x.shape[axis])  # ONNX clamps to the first element, also for a negative step
        index[axis] = slice(start, ends[k], 1 if steps is None else steps[k])
    return x[tuple(index)]


def _lower_split(
    plan: Plan, x: NDArray, split: Axes | None = None, axis: int = 0, num_outputs: int = 1
) -> list[NDArray]:
    sizes = [math.ceil(x.shape[axis] / num_outputs)] * num_outputs if split is None else split
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _lower_concat(plan: Plan, *inputs: NDArray, axis: int) -> NDArray:
    sizes, shape = [x.shape[axis] for x in inputs], list(inputs[0].shape)
    shape[axis] = sum(sizes)
    y = plan.allocate_array(tuple(shape), np.float32)
    for x, part in zip(inputs, _lower_split(plan, y, np.array(sizes), axis), strict=True):
        launch_elementwise(plan, "Identity", x, out=part)
    return y


def _lower_pad(
    plan: Plan, x: NDArray, pads: Axes, value: Any = None, axes: Axes | None = None, mode: str = ""
) -> NDArray:
    before, after = np.zeros((2, x.ndim), int)
    selected_axes = np.arange(x.ndim) if axes is None else axes
    before[selected_axes], after[selected_axes] = pads.reshape(2, -1)
    starts, stops = (-before).clip(0), x.shape + after.clip(max=0)  # a negative pad crops
    x = x[tuple(map(slice, starts, stops))]
    before, after = before.clip(0), after.clip(0)
    y = plan.allocate_array(tuple((before + x.shape + after).tolist()), np.float32)
    launch_elementwise(plan, "Identity", np.float32(0) if value is None else value.reshape(()), out=y)
    launch_elementwise(plan, "Identity", x, out=y[tuple(map(slice, before, before + x.shape))])
    return y


def _lower_reduction(
    is_mean: bool, plan: Plan, x: NDArray, axes: Axes | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> NDArray:
    selected_axes = () if axes is None else tuple(axes.tolist())
    selected_axes = selected_axes or (() if noop_with_empty_axes else tuple(range(x.ndim)))
    for axis in selected_axes:
        x = launch_reduction(plan, "Add", x, axis, 1 / x.shape[axis] if is_mean else 1.0)
    return x if keepdims else x.squeeze(selected_axes)


def _lower_softmax(plan: Plan, x: NDArray, axis: int = -1) -> NDArray:
    exponentials = launch_elementwise(plan, "ExpMinusMax", x, launch_reduction(plan, "Max", x, axis))
    return launch_elementwise(plan, "Div", exponentials, launch_reduction(plan, "Add", exponentials, axis))


def _lower_layer_norm(
    plan: Plan, x: NDArray, scale: NDArray, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> NDArray:
    rows = make_contiguous(plan, x).reshape(-1, x.shape[-1])
    y, rows_per_task = plan.allocate_array(x.shape, np.float32), math.ceil(ELEMENTS_PER_TASK / x.shape[-1])
    scale = np.full(x.shape[-1], scale, np.float32)
    bias = np.full(x.shape[-1], 0 if bias is None else bias, np.float32)
    sizes = {"rows": len(rows), "size": x.shape[-1], "rows_per_task": rows_per_task}
    task_count = math.ceil(len(rows) / rows_per_task)
    plan.launch(_normalize_rows, task_count=task_count, x=rows, y=y, scale=scale, bias=bias, epsilon=epsilon, **sizes)
    return y


def _normalize_rows(a: Arguments, target: Target) -> None:
    def compute_mean(function: Callable[[Value], Value], row: Value) -> Value:
        accumulators = {lanes: Variable(constant(0, FLOAT, lanes)) for lanes in (target.lanes, 1)}
        for index, lanes in vector_loop(a.size, target.lanes):
            accumulators[lanes].value += function(a.x.load(row * a.size + index, lanes))
        return (accumulators[target.lanes].value.sum() + accumulators[1].value) / a.size.to(FLOAT)

    for row in loop(a.task_index * a.rows_per_task, minimum((a.task_index + 1) * a.rows_per_task, a.rows)):
        mean = compute_mean(lambda x: x, row)
        variance = compute_mean(lambda x: (x - mean) * (x - mean), row)  # noqa: B023
        gain = 1 / sqrt(variance + a.epsilon)
        for index, lanes in vector_loop(a.size, target.lanes):
            normed = (a.x.load(row * a.size + index, lanes) - mean) * gain
            a.y.store(row * a.size + index, normed * a.scale.load(index, lanes) + a.bias.load(index, lanes))


def _lower_elementwise(function: str, plan: Plan, *inputs: NDArray) -> NDArray:
    return launch_elementwise(plan, function, *inputs)


def is_supported(node: NodeProto, attributes: dict[str, Any]) -> bool:
    if node.op_type == "LayerNormalization":
        return attributes.get("axis", -1) == -1 and len(node.output) == 1
    return node.op_type in STANDARD_KERNELS and attributes.get("mode", "constant") == "constant"  # an attribute of Pad


STANDARD_KERNELS: dict[str, Callable[..., Any]] = {
    **{name: partial(_lower_elementwise, name) for name in ELEMENTWISE_OPS},
    "Identity": lambda plan, x: x,
    "Transpose": lambda plan, x, perm=None: x.transpose(perm),
    "Squeeze": lambda plan, x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda plan, x, axes: np.expand_dims(x, tuple(axes)),
    "Reshape": _lower_reshape,
    "Slice": _lower_slice,
    "Split": _lower_split,
    "Concat": _lower_concat,
    "Pad": _lower_pad,
    "ReduceMean": partial(_lower_reduction, True),
    "ReduceSum": partial(_lower_reduction, False),
    "Softmax": _lower_softmax,
    "LayerNormalization": _lower_layer_norm,
}
