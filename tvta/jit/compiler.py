"""Compiles kernels to machine code for the host processor, and stores the code in the user's cache directory.

A kernel is a function `kernel(a, *constants)`. The constants are compiled in, and the other arguments are attributes
of `a`. Kernels have no bounds checks, so the caller must validate all sizes.
"""

import ctypes
import hashlib
import os
import platform
import struct
import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding

from tvta.jit.language import FLOAT, INDEX, TRACE, UINT8, Pointer, Trace, Value
from tvta.util.interrupts import defer_interrupts
from tvta.util.storage import get_cache_directory, write_atomically

Kernel = Callable[..., None]
Signature = tuple[tuple[str, type, np.dtype | None], ...]  # each argument's name, class and element dtype

DIGEST_BYTES = 32
GIL_RELEASE_COUNT = 100_000  # items, or about 0.1 ms
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's headers
# The parameters of every compiled kernel: packed arguments, task index, and the thread's scratch memory.
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
_FUNCTION_WITH_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
_MEMORY_WORDS = (ctypes.c_uint64 * 2**59).from_address(0)  # the address space, for reading without an allocation
_OBJECT_HEADER_BYTES = object.__basicsize__
_LOCK = Lock()
if hasattr(os, "register_at_fork"):  # otherwise a child could inherit the lock while another thread owns it
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


class Scratch(NamedTuple):
    """A thread-local array that starts `offset` bytes into the thread's scratch memory."""

    dtype: np.dtype
    offset: int


class Processor(NamedTuple):
    """The fields use LLVM's names."""

    triple: str
    name: str
    features: str


def run_kernel(kernel: Kernel, /, *constants: Hashable, **arguments: Any) -> None:
    """Run `kernel` on this thread, without the GIL. Each argument is an array, an `int` or a `float`."""
    _call_kernel(kernel, constants, arguments, keeps_gil=False)


def run_pass(kernel: Kernel, /, **arguments: Any) -> None:
    """`run_kernel` for a kernel whose time is proportional to its argument `count`, or negligible if it has none.

    Below `GIL_RELEASE_COUNT` items it keeps the GIL, because reacquiring it would take longer than the kernel.
    """
    _call_kernel(kernel, (), arguments, keeps_gil=arguments.get("count", 0) < GIL_RELEASE_COUNT)


def _call_kernel(kernel: Kernel, constants: tuple[Hashable, ...], arguments: dict[str, Any], keeps_gil: bool) -> None:
    values = list(arguments.values())
    types: Any = tuple([x.dtype if isinstance(x, np.ndarray) else type(x) for x in values])
    function, layout, array_indexes = _prepare_call(kernel, constants, tuple(arguments), types, keeps_gil)
    for index in array_indexes:
        values[index] = _get_data_address(values[index])
    function(layout.pack(*values), 0, None)


def get_signature(arguments: Mapping[str, Any]) -> Signature:
    return tuple([(name, type(x), getattr(x, "dtype", None)) for name, x in arguments.items()])


def pack_arguments(arguments: Mapping[str, Any]) -> bytes:
    """Pack each argument into 8 bytes. An array is passed by address, so the caller must keep a reference to it."""
    values = [x.offset if type(x) is Scratch else x for x in arguments.values()]
    numbers = [_get_data_address(x) if isinstance(x, np.ndarray) else x for x in values]
    return _get_layout(get_signature(arguments)).pack(*numbers)


@cache
@defer_interrupts()  # protects `_LOCK`, and llvmlite's own lock and finalizers
def compile_kernel(kernel: Kernel, constants: tuple[Hashable, ...], signature: Signature) -> Any:
    """Return `kernel` as a ctypes function. The `repr` of each constant is part of the cache key, so must be unique."""
    assert kernel.__closure__ is None
    sources = [_hash_sources(Path(file).parent) for file in (__file__, str(sys.modules[kernel.__module__].__file__))]
    identity = (binding.llvm_version_info, get_host_processor(), sources, kernel.__module__, kernel.__qualname__)
    symbol = "k" + hashlib.sha256(repr((identity, constants, signature)).encode()).hexdigest()
    with _LOCK:
        target, engine = _get_jit_engine()
        if not (code := _read_cached_code(symbol)):
            code = target.emit_object(_optimize_ir(trace_kernel(kernel, constants, signature, symbol), target))
            _write_cached_code(symbol, code)
        if not engine.get_function_address(symbol):
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
        return _FUNCTION(engine.get_function_address(symbol))


def trace_kernel(kernel: Kernel, constants: tuple[Hashable, ...], signature: Signature, symbol: str = "kernel") -> str:
    """Return the LLVM IR of `kernel`, as a function named `symbol`."""
    TRACE.set(trace := Trace())
    packed, scratch = Pointer(INDEX, "%arguments"), Pointer(UINT8, "%scratch")
    arguments = {"packed": packed, "task_index": Value(INDEX, 1, "%task_index"), "scratch": scratch}
    for index, (name, cls, dtype) in enumerate(signature):
        element_type = f"{dtype.kind}{8 * dtype.itemsize}".replace("b8", UINT8) if dtype else ""
        if issubclass(cls, np.ndarray):
            arguments[name] = packed.load_pointer(index, element_type)
        elif cls is Scratch:
            arguments[name] = (scratch + packed.load(index)).view(element_type)
        else:
            arguments[name] = (packed + index).view(FLOAT if cls is float else INDEX).load()
    kernel(SimpleNamespace(**arguments), *constants)
    header = f"define void @{symbol}(ptr %arguments, i64 %task_index, ptr %scratch) nounwind {{"
    return "\n".join([header, *trace.variables, *trace.lines, "ret void", "}", *sorted(trace.declarations)])


def compile_to_assembly(source: str, processor: Processor) -> str:
    """Compile the IR `source` for any `processor` that LLVM supports."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = _create_target_machine(processor)
    return target.emit_assembly(_optimize_ir(source, target))


@cache
@defer_interrupts()  # protects llvmlite's lock
def get_host_processor() -> Processor:
    features = ""
    with suppress(RuntimeError):  # on some systems LLVM cannot list features, and infers them from the CPU name
        features = binding.get_host_cpu_features().flatten()
    if (sys.platform, platform.machine()) == ("linux", "aarch64"):  # LLVM's list omits dotprod
        has_dot_product = ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP
        features += ",+dotprod" if has_dot_product else ",-dotprod"
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


@cache
def _prepare_call(
    kernel: Kernel, constants: tuple[Hashable, ...], names: tuple[str, ...], types: tuple[Any, ...], keeps_gil: bool
) -> tuple[Any, struct.Struct, list[int]]:
    """Return the function, its argument layout and the indexes of its arrays. `types` are dtypes or scalar classes."""
    signature: Signature = ()
    for name, argument_type in zip(names, types, strict=True):
        if isinstance(argument_type, np.dtype):
            signature += ((name, np.ndarray, argument_type),)
        else:  # NumPy scalars and Python scalars share one compiled function
            signature += ((name, float if issubclass(argument_type, float | np.floating) else int, None),)
    array_indexes = [index for index, (_, cls, _) in enumerate(signature) if cls is np.ndarray]
    function = compile_kernel(kernel, constants, signature)
    return ctypes.cast(function, _FUNCTION_WITH_GIL) if keeps_gil else function, _get_layout(signature), array_indexes


def _get_layout(signature: Signature) -> struct.Struct:
    return struct.Struct("".join(["f4x" if cls is float else "q" for _, cls, _ in signature]))


def _get_data_address(array: np.ndarray) -> int:
    """Read the pointer that follows the object header, as `PyArray_DATA` does. `array.ctypes` is far slower."""
    return _MEMORY_WORDS[(id(array) + _OBJECT_HEADER_BYTES) >> 3]


def _optimize_ir(source: str, target: binding.TargetMachine) -> binding.ModuleRef:
    """Kernels are vectorized by hand, so further passes would only add compile time."""
    module, passes = binding.parse_assembly(source), binding.create_new_module_pass_manager()
    passes.add_verifier()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(target, binding.create_pipeline_tuning_options()))
    return module


def _create_target_machine(processor: Processor) -> binding.TargetMachine:
    target = binding.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, jit=True)


@cache
def _get_jit_engine() -> tuple[binding.TargetMachine, binding.ExecutionEngine]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = _create_target_machine(get_host_processor())
    return target, binding.create_mcjit_compiler(binding.parse_assembly(""), target)


@cache
def _hash_sources(directory: Path) -> str:
    """The cache key uses the source instead of the IR, so that a cache hit needs no tracing."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).hexdigest()


def _read_cached_code(symbol: str) -> bytes | None:
    with suppress(OSError, RuntimeError):
        content = (get_cache_directory() / symbol).read_bytes()
        if content[:DIGEST_BYTES] == hashlib.sha256(code := content[DIGEST_BYTES:]).digest():
            return code
    return None


def _write_cached_code(symbol: str, code: bytes) -> None:
    """If the cache directory is not writable, every process compiles the kernel again."""
    with suppress(OSError, RuntimeError), write_atomically(get_cache_directory() / symbol) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(code).digest() + code)
