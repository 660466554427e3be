"""A tracer: NumPy's operators and elementwise functions on a `Tensor` emit ONNX nodes.

No int64 goes through Min, Max, ReduceMin or ReduceMax. On x86, ONNX Runtime 1.23 and 1.24 compute those incorrectly for
values on both sides of an odd multiple of 2^31, which a camera's clock passes every 72 minutes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

Operand = Any  # a `Tensor`, an array or a number

INT64_MAX = np.iinfo(np.int64).max
ARITHMETIC_OPS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "floor_divide": "Div",
    "remainder": "Mod",
    "matmul": "MatMul",
}
FLOAT_OPS = {"divide": "Div", "power": "Pow", "sqrt": "Sqrt", "log": "Log", "exp": "Exp", "absolute": "Abs"}
COMPARISON_OPS = {
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "equal": "Equal",
}
LOGICAL_OPS = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
EXTREMUM_OPS = {"minimum": ("Min", np.less), "maximum": ("Max", np.greater)}


class Tensor(NDArrayOperatorsMixin):
    """A value of the graph that is being traced. It follows NumPy, except that `//` rounds towards zero."""

    def __init__(self, name: str, dtype: DTypeLike) -> None:
        self.name, self.dtype = name, np.dtype(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Operand, out: Any = None) -> "Tensor":
        """A tensor is immutable, so the caller must use the result and not `out`."""
        name = ufunc.__name__
        if name in LOGICAL_OPS:
            return emit(LOGICAL_OPS[name] if self.dtype == bool else f"Bitwise{LOGICAL_OPS[name]}", *inputs)
        if name in FLOAT_OPS:
            return emit(FLOAT_OPS[name], *promote_operands(*inputs, default=np.float64))
        first, second = promote_operands(*inputs)
        if name in COMPARISON_OPS:
            return emit(COMPARISON_OPS[name], first, second, dtype=bool)
        if name in EXTREMUM_OPS:
            op_type, compare = EXTREMUM_OPS[name]
            is_float = first.dtype.kind == "f"
            return emit(op_type, first, second) if is_float else select(compare(first, second), first, second)
        return emit(ARITHMETIC_OPS[name], first, second)

    def __round__(self) -> "Tensor":
        return emit("Round", self).astype(np.int64)

    def __ceil__(self) -> "Tensor":
        return emit("Ceil", self).astype(np.int64)

    def __floor__(self) -> "Tensor":
        return emit("Floor", self).astype(np.int64)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while it is traced; use `where` or `cond`")

    def __array__(self) -> np.ndarray:
        raise TypeError("a tensor has no value while it is traced; use a function of `ops`")

    def __iter__(self) -> Iterator["Tensor"]:
        raise TypeError("a tensor has no length while it is traced; index it")

    def __getitem__(self, key: Any) -> "Tensor":
        """`key` has slices, None and integers on any axes. Only its last item may be a mask or a tensor of indexes."""
        result, axis = self, 0
        for item in key if isinstance(key, tuple) else (key,):
            if item is None:
                result = emit("Unsqueeze", result, [axis])
                axis += 1
            elif isinstance(item, slice):
                result = result._slice_axis(item, axis)
                axis += 1
            elif isinstance(item, Tensor) and item.dtype == bool:
                result = emit("Compress", result, item, axis=axis)
            else:
                result = emit("Gather", result, item, axis=axis)
        return result

    def _slice_axis(self, part: slice, axis: int) -> "Tensor":
        if part.start is None and part.stop is None:
            if part.step is None:
                return self
            if isinstance(part.step, int) and part.step < 0:
                return emit("Slice", self, [-1], [-INT64_MAX], [axis], [part.step])
        start = 0 if part.start is None else part.start
        stop = INT64_MAX if part.stop is None else part.stop
        step = 1 if part.step is None else part.step
        return emit("Slice", self, stack_scalars(start), stack_scalars(stop), [axis], stack_scalars(step))

    @property
    def size(self) -> "Tensor":
        return emit("Size", self, dtype=np.int64)

    @property
    def shape(self) -> "Tensor":
        return emit("Shape", self, dtype=np.int64)

    def item(self, index: Operand = None) -> "Tensor":
        return self if index is None else self.reshape(-1)[index]

    def astype(self, dtype: DTypeLike) -> "Tensor":
        if self.dtype == dtype:
            return self
        return emit("Cast", self, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: Operand) -> "Tensor":
        return emit("Reshape", self, stack_scalars(*shape))

    def sum(self, axis: int | None = None) -> "Tensor":
        return self._reduce("ReduceSum", axis)

    def mean(self, axis: int | None = None) -> "Tensor":
        return self._reduce("ReduceMean", axis)

    def _reduce(self, op_type: str, axis: int | None) -> "Tensor":
        axes = [] if axis is None else [[axis]]
        return emit(op_type, *promote_operands(self), *axes, keepdims=0)

    def cumsum(self, axis: int = 0) -> "Tensor":
        return emit("CumSum", self, axis)

    def argmax(self, axis: int = 0) -> "Tensor":
        return emit("ArgMax", self, dtype=np.int64, axis=axis, keepdims=0)

    def argmin(self, axis: int = 0) -> "Tensor":
        return emit("ArgMin", self, dtype=np.int64, axis=axis, keepdims=0)

    def all(self) -> "Tensor":
        return self.sum() == self.size


@dataclass
class _Scope:
    """The nodes of a graph, or of one branch of an `If`."""

    prefix: str
    name_counter: Iterator[int]  # shared with the branches, so that names are unique
    nodes: list[NodeProto] = field(default_factory=list)
    constants: dict[bytes, Tensor] = field(default_factory=dict)


_scope: ContextVar[_Scope] = ContextVar("scope")


def trace_graph(
    name: str, function: Callable[..., Mapping[str, Tensor]], inputs: Sequence[ValueInfoProto]
) -> GraphProto:
    """The graph of `function`, which takes a tensor for each of `inputs` and returns its outputs by name."""
    with _enter_scope(_Scope(name, count())) as nodes:
        dtypes = (helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type) for entry in inputs)
        results = function(*(Tensor(entry.name, dtype) for entry, dtype in zip(inputs, dtypes, strict=True)))
    nodes += (helper.make_node("Identity", [result.name], [key], f"{name}/{key}") for key, result in results.items())
    outputs = [_make_value_info(Tensor(key, result.dtype)) for key, result in results.items()]
    return helper.make_graph(nodes, name, inputs, outputs)


def emit_if(
    condition: Tensor, if_true: Callable[[], Sequence[Operand]], if_false: Callable[[], Sequence[Operand]]
) -> list[Tensor]:
    """The results of one function or the other. Only the selected branch runs."""
    outer, branches = _scope.get(), {}
    for key, function in (("then_branch", if_true), ("else_branch", if_false)):
        with _enter_scope(_Scope(outer.prefix, outer.name_counter)) as nodes:
            results = [emit("Identity", result) for result in function()]
        branches[key] = helper.make_graph(nodes, key, [], list(map(_make_value_info, results)))
    return emit_many("If", [condition], [result.dtype for result in results], **branches)


def emit(op_type: str, *inputs: Operand, dtype: DTypeLike | None = None, **attributes: Any) -> Tensor:
    """Emit a node with one output, whose `dtype` is by default that of its first input."""
    return emit_many(op_type, inputs, [as_tensor(inputs[0]).dtype if dtype is None else dtype], **attributes)[0]


def emit_many(op_type: str, inputs: Sequence[Operand], dtypes: Sequence[DTypeLike], **attributes: Any) -> list[Tensor]:
    """Emit a node with an output for each of `dtypes`."""
    scope, input_names = _scope.get(), [as_tensor(operand).name for operand in inputs]
    outputs = [Tensor(f"{scope.prefix}/{op_type}_{next(scope.name_counter)}", dtype) for dtype in dtypes]
    output_names = [output.name for output in outputs]
    scope.nodes.append(helper.make_node(op_type, input_names, output_names, output_names[0], **attributes))
    return outputs


def as_tensor(value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value if dtype is None else value.astype(dtype)
    array, constants = np.asarray(value, dtype), _scope.get().constants
    proto = numpy_helper.from_array(array)
    key = proto.SerializeToString()
    if key not in constants:
        constants[key] = emit("Constant", dtype=array.dtype, value=proto)
    return constants[key]


def promote_operands(*operands: Operand, default: DTypeLike = np.int64) -> list[Tensor]:
    """Convert all to the tensors' widest float, else to float64 if a constant is a float, else to `default`."""
    floats = [each.dtype for each in operands if isinstance(each, Tensor) and each.dtype.kind == "f"]
    has_float_constant = any(np.asarray(each).dtype.kind == "f" for each in operands if not isinstance(each, Tensor))
    dtype = max(floats) if floats else np.float64 if has_float_constant else default
    return [as_tensor(operand, dtype) for operand in operands]


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Tensor:
    """As `np.where`."""
    first, second = promote_operands(if_true, if_false)
    return emit("Where", condition, first, second, dtype=first.dtype)


def stack_scalars(*scalars: Operand) -> Tensor:
    if not any(isinstance(scalar, Tensor) for scalar in scalars):
        return as_tensor(np.array(scalars))
    return emit("Concat", *(scalar[None] for scalar in promote_operands(*scalars)), axis=0)


@contextmanager
def _enter_scope(scope: _Scope) -> Iterator[list[NodeProto]]:
    token = _scope.set(scope)
    try:
        yield scope.nodes
    finally:
        _scope.reset(token)


def _make_value_info(tensor: Tensor) -> ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), None)
