"""Elementwise and reduction kernels on arbitrarily strided views, with NumPy's semantics."""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.cpu.kernels.plan import Plan
from edge.cpu.kernels.targets import Target
from edge.ops.layer import INT8_MAX
from tvta.jit.compiler import Kernel
from tvta.jit.functions import LOG2_E, exp2, sigmoid, tanh
from tvta.jit.language import FLOAT, INT32, Arguments, Operand, Value, Variable, loop, maximum, minimum, vector_loop

ELEMENTS_PER_TASK = 8192

Operands = tuple[tuple[str, bool], ...]  # (element type, is the last axis contiguous), with the result first


def quantize(x: Value, scale: Value, zero_point: Operand = 0) -> Value:
    """ONNX's QuantizeLinear to int8, plus `zero_point`, as INT32."""
    return maximum(minimum(x / scale, INT8_MAX), -INT8_MAX - 1).to(INT32) + zero_point


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Identity": lambda x: x,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": maximum,
    "Relu": lambda x: maximum(x, 0),
    "Sigmoid": sigmoid,
    "Tanh": tanh,
    "ExpMinusMax": lambda x, peak: exp2((x - peak) * LOG2_E),  # softmax's numerator
    "Quantize": lambda x, scale, zero_point: quantize(x, scale, zero_point.to(INT32)),
    "Dequantize": lambda x, scale: x.to(FLOAT) * scale,
}


def launch_elementwise(plan: Plan, function: str, *inputs: Any, out: NDArray | None = None) -> NDArray:
    """Apply `FUNCTIONS[function]` to the broadcast `inputs`. `out` defaults to a new float32 array."""
    if out is None:
        out = plan.allocate_array(np.broadcast_shapes(*map(np.shape, inputs)), np.float32)
    _launch_strided(plan, _map_elements, function, [out, *(np.broadcast_to(x, out.shape) for x in inputs)])
    return out


def launch_reduction(
    plan: Plan, function: str, x: NDArray[np.float32], axis: int, gain: float = 1.0
) -> NDArray[np.float32]:
    """Reduce `x` along `axis` with "Add" or "Max", and multiply by `gain`. The axis remains, with size 1."""
    first, _ = np.split(x, [1], axis)  # the kernel advances from this view along `axis`
    out = plan.allocate_array(first.shape, np.float32)
    pitch = x.strides[axis] // x.itemsize
    _launch_strided(plan, _reduce_elements, function, [out, first], count=x.shape[axis], pitch=pitch, gain=gain)
    return out


def make_contiguous(plan: Plan, x: NDArray) -> NDArray:
    if x.flags.c_contiguous:
        return x
    return launch_elementwise(plan, "Identity", x, out=plan.allocate_array(x.shape, x.dtype))


def reshape_view(plan: Plan, x: NDArray, shape: Sequence[int]) -> NDArray:
    """Reshape `x`. If that needs a copy, add it as a step: NumPy would copy now, before any step has written `x`."""
    view = x.reshape(shape)
    return view if np.may_share_memory(view, x) else make_contiguous(plan, x).reshape(shape)


def view_as_rows(plan: Plan, x: NDArray) -> NDArray:
    """Reshape `x` to [rows, last axis], with each row contiguous."""
    rows = reshape_view(plan, x, (-1, x.shape[-1]))
    return rows if rows.strides[1] == x.itemsize else make_contiguous(plan, rows)


def launch_quantize(plan: Plan, x: NDArray[np.float32], y_scale: NDArray) -> NDArray[np.int8]:
    x = np.moveaxis(x, 1, -1)  # channels-last, as the convolutions require
    y = launch_elementwise(plan, "Quantize", x, y_scale, np.float32(0), out=plan.allocate_array(x.shape, np.int8))
    return np.moveaxis(y, -1, 1)


def launch_dequantize(plan: Plan, x: NDArray[np.int8], x_scale: NDArray) -> NDArray[np.float32]:
    return np.moveaxis(launch_elementwise(plan, "Dequantize", np.moveaxis(x, 1, -1), x_scale), -1, 1)


def _launch_strided(plan: Plan, kernel: Kernel, function: Hashable, views: list[NDArray], **arguments: Any) -> None:
    """Pass the address of each row of each of `views` in a table, so that one kernel supports any rank."""
    views = [np.atleast_1d(view.squeeze()) for view in views]
    *outer, size = views[0].shape
    strides = np.array([view.strides for view in views])  # [views, axes]
    rows = np.indices(outer).reshape(len(outer), math.prod(outer)).T  # [rows, axes - 1]
    addresses = rows @ strides[:, :-1].T + [view.ctypes.data for view in views]
    steps = strides[:, -1] // [view.itemsize for view in views]
    element_types = (f"{view.dtype.kind}{8 * view.itemsize}" for view in views)
    operands = tuple(zip(element_types, (steps == 1).tolist(), strict=True))
    lanes = plan.target.lanes if np.isin(steps, (0, 1)).all() else 1
    rows_per_task = math.ceil(ELEMENTS_PER_TASK / max(1, size * arguments.get("count", 1)))
    arguments |= {"addresses": addresses.astype(np.int64), "steps": steps.astype(np.int64), "size": size}
    arguments |= {"rows": len(rows), "rows_per_task": rows_per_task}
    plan.retain_references(views)
    plan.launch(kernel, function, operands, lanes, task_count=math.ceil(len(rows) / rows_per_task), **arguments)


def _iterate_vectors(a: Arguments, operands: Operands, max_lanes: int) -> Iterator[tuple[Callable, Callable]]:
    """For each vector of the task's rows, yield functions that load an input and store the result."""
    steps = [1 if is_dense else a.steps.load(index) for index, (_, is_dense) in enumerate(operands)]
    for row in loop(a.task_index * a.rows_per_task, minimum((a.task_index + 1) * a.rows_per_task, a.rows)):
        starts = [a.addresses.load_pointer(row * len(operands) + k, dtype) for k, (dtype, _) in enumerate(operands)]
        for column, lanes in vector_loop(a.size, max_lanes):
            pointers = [start + column * step for start, step in zip(starts, steps, strict=True)]

            def load_input(index: int, offset: Operand = 0, pointers: list = pointers, lanes: int = lanes) -> Value:
                return pointers[index].load(offset, lanes if operands[index][1] else 1).repeat(lanes)

            yield load_input, lambda value, out=pointers[0]: out.store(0, value.to(out.dtype))


def _map_elements(a: Arguments, target: Target, function: str, operands: Operands, lanes: int) -> None:
    for load_input, store_result in _iterate_vectors(a, operands, lanes):
        store_result(FUNCTIONS[function](*map(load_input, range(1, len(operands)))))


def _reduce_elements(a: Arguments, target: Target, function: str, operands: Operands, lanes: int) -> None:
    for load_input, store_result in _iterate_vectors(a, operands, lanes):
        total = Variable(load_input(1))
        for k in loop(1, a.count):
            total.value = FUNCTIONS[function](total.value, load_input(1, k * a.pitch))
        store_result(total.value * a.gain)
