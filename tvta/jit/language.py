"""A small language for vector kernels. Running a kernel's Python on `Value`s and `Pointer`s writes its LLVM IR.

Python's own `for` and `if` execute at trace time, and therefore unroll. `loop` and `when` execute at run time.
Integers wrap around.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partialmethod
from itertools import count
from typing import Any

# LLVM's type names. LLVM has no unsigned types, so the "u" names exist only in this module.
INT8, UINT8, INT16, INT32, INDEX, FLOAT, BOOL = "i8", "u8", "i16", "i32", "i64", "f32", "i1"
UINT16, UINT32, UINT64, DOUBLE = "u16", "u32", "u64", "f64"
_FLOATS, _UNSIGNED = (FLOAT, DOUBLE), (UINT8, UINT16, UINT32, UINT64, BOOL)

Operand = Any  # a `Value`, or a Python number, which adopts the type of the other operand
Arguments = Any  # a kernel's inputs by name: each array as a `Pointer`, and each number as a `Value`


@dataclass
class Trace:
    variables: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    numbers: Iterator[int] = field(default_factory=count)


TRACE: ContextVar[Trace] = ContextVar("trace")


def get_llvm_type(dtype: str, lanes: int = 1) -> str:
    element = {FLOAT: "float", DOUBLE: "double"}.get(dtype) or dtype.replace("u", "i")
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value:
    """A scalar, or a vector of `lanes` elements. Operations broadcast a scalar to the other operand's lanes."""

    def __init__(self, dtype: str, lanes: int, name: str) -> None:
        self.dtype, self.lanes, self.name, self.type = dtype, lanes, name, get_llvm_type(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def mangled_type(self) -> str:
        """The type as it appears in the names of LLVM intrinsics."""
        return _mangle_type(self.dtype, self.lanes)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value at trace time; use `when` or `where`")

    def _emit_arithmetic(
        self, integer_operation: str, float_operation: str, other: Operand, swap: bool = False
    ) -> "Value":
        a, b = _broadcast_operands(other, self) if swap else _broadcast_operands(self, other)
        operation = f"{float_operation} contract" if a.dtype in _FLOATS else integer_operation
        return emit(a.dtype, a.lanes, f"{operation} {a}, {b.name}")

    def _emit_comparison(self, relation: str, other: Operand) -> "Value":
        a, b = _broadcast_operands(self, other)
        if a.dtype in _FLOATS:
            comparison = f"fcmp o{relation}"
        elif relation in ("eq", "ne"):
            comparison = f"icmp {relation}"
        else:
            comparison = f"icmp {'u' if a.dtype in _UNSIGNED else 's'}{relation}"
        return emit(BOOL, a.lanes, f"{comparison} {a}, {b.name}")

    def __neg__(self) -> "Value":
        return 0 - self

    def __rshift__(self, bits: Operand) -> "Value":
        return self._emit_arithmetic("lshr" if self.dtype in _UNSIGNED else "ashr", "", bits)

    __add__ = __radd__ = partialmethod(_emit_arithmetic, "add", "fadd")
    __mul__ = __rmul__ = partialmethod(_emit_arithmetic, "mul", "fmul")
    __sub__ = partialmethod(_emit_arithmetic, "sub", "fsub")
    __rsub__ = partialmethod(_emit_arithmetic, "sub", "fsub", swap=True)
    __truediv__ = partialmethod(_emit_arithmetic, "", "fdiv")
    __rtruediv__ = partialmethod(_emit_arithmetic, "", "fdiv", swap=True)
    __floordiv__ = partialmethod(_emit_arithmetic, "udiv", "")  # of values that are not negative
    __mod__ = partialmethod(_emit_arithmetic, "urem", "")
    __lshift__ = partialmethod(_emit_arithmetic, "shl", "")
    __and__ = partialmethod(_emit_arithmetic, "and", "")
    __or__ = partialmethod(_emit_arithmetic, "or", "")
    __xor__ = partialmethod(_emit_arithmetic, "xor", "")
    __eq__ = partialmethod(_emit_comparison, "eq")  # type: ignore[assignment]
    __ne__ = partialmethod(_emit_comparison, "ne")  # type: ignore[assignment]
    __lt__ = partialmethod(_emit_comparison, "lt")
    __le__ = partialmethod(_emit_comparison, "le")
    __ge__ = partialmethod(_emit_comparison, "ge")
    __gt__ = partialmethod(_emit_comparison, "gt")

    def to(self, dtype: str) -> "Value":
        """Convert to another type. Floats round to the nearest integer, with ties to even."""
        if dtype == self.dtype:
            return self
        result = get_llvm_type(dtype, self.lanes)
        if self.dtype in _FLOATS and dtype not in _FLOATS:
            return call_intrinsic(
                f"llvm.lrint.{_mangle_type(dtype, self.lanes)}.{self.mangled_type}", dtype, self.lanes, self
            )
        if self.dtype in _FLOATS:
            operation = "fpext" if dtype == DOUBLE else "fptrunc"
        elif dtype in _FLOATS:
            operation = "uitofp" if self.dtype in _UNSIGNED else "sitofp"
        elif _get_bit_width(dtype) == _get_bit_width(self.dtype):
            operation = "bitcast"
        else:
            widening = "zext" if self.dtype in _UNSIGNED else "sext"
            operation = "trunc" if _get_bit_width(dtype) < _get_bit_width(self.dtype) else widening
        return emit(dtype, self.lanes, f"{operation} {self} to {result}")

    def truncate_to(self, dtype: str) -> "Value":
        """Convert floats to integers, rounding towards zero. An out-of-range value gives an arbitrary integer."""
        integral = emit(dtype, self.lanes, f"fptosi {self} to {get_llvm_type(dtype, self.lanes)}")
        return emit(dtype, self.lanes, f"freeze {integral}")

    def is_index(self, size: Operand) -> "Value":
        """Whether these integers lie in `range(size)`, for a `size` that is not negative."""
        a, b = _broadcast_operands(self, size)
        return emit(BOOL, a.lanes, f"icmp ult {a}, {b.name}")

    def view(self, dtype: str) -> "Value":
        """Reinterpret the bits as another type."""
        lanes = self.lanes * _get_bit_width(self.dtype) // _get_bit_width(dtype)
        return emit(dtype, lanes, f"bitcast {self} to {get_llvm_type(dtype, lanes)}")

    def __getitem__(self, part: slice) -> "Value":
        return self.shuffle(range(self.lanes)[part])

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Select `lanes` from the concatenation of this vector and `other`."""
        order = [f"i32 {lane}" for lane in lanes]
        second = f"{self.type} poison" if other is None else other
        return emit(
            self.dtype, len(order), f"shufflevector {self}, {second}, <{len(order)} x i32> <{', '.join(order)}>"
        )

    def sum(self) -> "Value":
        """Sum the lanes of a float vector, in unspecified order."""
        if self.lanes == 1:
            return self
        zero = constant(0, self.dtype)
        return call_intrinsic(
            f"llvm.vector.reduce.fadd.{self.mangled_type}", self.dtype, 1, zero, self, flags="reassoc"
        )

    def reduce(self, operation: str) -> "Value":
        """The lanes combined by one of LLVM's vector reductions, such as "add", "or", "smin", "smax" or "fmax"."""
        if self.lanes == 1:
            return self
        return call_intrinsic(f"llvm.vector.reduce.{operation}.{self.mangled_type}", self.dtype, 1, self)

    def repeat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        vector = get_llvm_type(self.dtype, lanes)
        first = emit(self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0")
        return emit(self.dtype, lanes, f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer")


class Pointer:
    def __init__(self, dtype: str, name: str) -> None:
        self.dtype, self.name = dtype, name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, elements: Operand) -> "Pointer":
        step = f"getelementptr {get_llvm_type(self.dtype)}, {self}, {_to_index(elements).to(INDEX)}"
        return Pointer(self.dtype, emit(INDEX, 1, step).name)

    def view(self, dtype: str) -> "Pointer":
        """The same address, as the start of an array of another type."""
        return Pointer(dtype, self.name)

    def load(self, index: Operand = 0, lanes: int = 1) -> Value:
        return emit(self.dtype, lanes, f"load {get_llvm_type(self.dtype, lanes)}, {self + index}, align 1")

    def load_strided(self, step_bytes: Value, index: Value, lanes: int) -> Value:
        """Load `lanes` elements, starting at `index`, from an array with a stride of `step_bytes`."""
        first = self.view(UINT8) + index * step_bytes
        elements = [(first + lane * step_bytes).view(self.dtype).load() for lane in range(lanes)]
        vector = elements[0].repeat(lanes)
        for lane in range(1, lanes):
            vector = emit(self.dtype, lanes, f"insertelement {vector}, {elements[lane]}, i32 {lane}")
        return vector

    def load_pointer(self, index: Operand, dtype: str) -> "Pointer":
        """Load the address at `index`, as a pointer to elements of the given type."""
        return Pointer(dtype, emit(INDEX, 1, f"load ptr, {self + index}").name)

    def store(self, index: Operand, value: Value) -> None:
        assert value.dtype == self.dtype
        write_instruction(f"store {value}, {self + index}, align 1")

    def select_if(self, condition: Value, other: "Pointer") -> "Pointer":
        """This pointer if `condition` is true, otherwise `other`."""
        return Pointer(self.dtype, emit(INDEX, 1, f"select {condition}, {self}, {other}").name)

    def atomic_add(self, amount: Operand) -> Value:
        """Add `amount` atomically, with acquire-release ordering, and return the previous value."""
        return emit(INDEX, 1, f"atomicrmw add {self}, {_to_index(amount)} acq_rel")

    def atomic_load(self) -> Value:
        return emit(INDEX, 1, f"load atomic i64, {self} acquire, align 8")


class Variable:
    """A mutable value, such as a loop-carried one. LLVM promotes it to a register."""

    def __init__(self, start: Value) -> None:
        self._start, self._address = start, _create_name()
        TRACE.get().variables.append(f"{self._address} = alloca {start.type}")
        self.value = start

    @property
    def value(self) -> Value:
        return emit(self._start.dtype, self._start.lanes, f"load {self._start.type}, ptr {self._address}")

    @value.setter
    def value(self, new: Value) -> None:
        write_instruction(f"store {self._start.type} {new.name}, ptr {self._address}")


def constant(number: float, dtype: str, lanes: int = 1) -> Value:
    # LLVM's syntax for a float constant is the hexadecimal form of the equal double.
    if dtype == FLOAT:
        (number,) = struct.unpack("f", struct.pack("f", number))
    text = "0x" + struct.pack(">d", number).hex() if dtype in _FLOATS else number
    return Value(dtype, lanes, f"{text}" if lanes == 1 else f"splat ({get_llvm_type(dtype)} {text})")


def get_lane_indexes(lanes: int) -> Value:
    """0, 1, 2 and so on, as INT32."""
    numbers = ", ".join(f"i32 {lane}" for lane in range(lanes))
    return Value(INT32, lanes, "0" if lanes == 1 else f"<{numbers}>")


def allocate_local_array(dtype: str, size: int) -> Pointer:
    """Allocate an uninitialized array of `size` elements on the stack."""
    TRACE.get().variables.append(f"{(address := _create_name())} = alloca [{size} x {get_llvm_type(dtype)}], align 64")
    return Pointer(dtype, address)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = _broadcast_operands(if_true, if_false)
    return emit(a.dtype, a.lanes, f"select {condition}, {a}, {b}")


def call_intrinsic(function: str, dtype: str, lanes: int, *arguments: Value, flags: str = "") -> Value:
    """Call an LLVM intrinsic or a C library `function`, whose result has the given type and `lanes`."""
    result = get_llvm_type(dtype, lanes)
    TRACE.get().declarations.add(f"declare {result} @{function}({', '.join(x.type for x in arguments)})")
    return emit(dtype, lanes, f"call {flags} {result} @{function}({', '.join(map(str, arguments))})")


def minimum(x: Value, limit: Operand) -> Value:
    return where(x > limit, limit, x)


def maximum(x: Value, limit: Operand) -> Value:
    return where(x < limit, limit, x)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """`range`, at run time."""
    counter = Variable(_to_index(start))
    with _emit_loop_header() as header_label, when((index := counter.value) < stop):
        yield index
        counter.value = index + step
        _emit_jump(header_label)


def vector_loop(size: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Yield (index, lane count) pairs that cover `range(size)`: full vectors first, then single elements."""
    vectorized_size = size - size % lanes
    yield from ((index, lanes) for index in loop(0, vectorized_size, lanes))
    yield from ((index, 1) for index in loop(vectorized_size, size))


@contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    """`while`, at run time."""
    with _emit_loop_header() as header_label, when(condition()):
        yield
        _emit_jump(header_label)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    body_label, exit_label = _create_name(), _create_name()
    write_instruction(f"br {condition}, label {body_label}, label {exit_label}", f"{body_label[1:]}:")
    yield
    write_instruction(f"br label {exit_label}", f"{exit_label[1:]}:")


@contextmanager
def _emit_loop_header() -> Iterator[str]:
    header_label = _create_name()
    write_instruction(f"br label {header_label}", f"{header_label[1:]}:")
    yield header_label


def _emit_jump(label: str) -> None:
    write_instruction(f"br label {label}", f"{_create_name()[1:]}:")


def _broadcast_operands(a: Operand, b: Operand) -> tuple[Value, Value]:
    values = [x for x in (a, b) if isinstance(x, Value)]
    (dtype,), lanes = {x.dtype for x in values}, max(x.lanes for x in values)
    first, second = (x.repeat(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in (a, b))
    return first, second


def _to_index(number: Operand) -> Value:
    return number if isinstance(number, Value) else constant(number, INDEX)


def _mangle_type(dtype: str, lanes: int) -> str:
    element = dtype.replace("u", "i")
    return element if lanes == 1 else f"v{lanes}{element}"


def _get_bit_width(dtype: str) -> int:
    return int(dtype[1:])


def emit(dtype: str, lanes: int, instruction: str) -> Value:
    """Append an LLVM `instruction` to the trace, and return its result."""
    write_instruction(f"{(name := _create_name())} = {instruction}")
    return Value(dtype, lanes, name)


def write_instruction(*lines: str) -> None:
    TRACE.get().lines.extend(lines)


def _create_name() -> str:
    return f"%v{next(TRACE.get().numbers)}"
