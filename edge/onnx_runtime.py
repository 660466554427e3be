"""Creates ONNX Runtime sessions with the options that the whole toolkit uses."""

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from weakref import WeakSet

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto
from onnx.parser import parse_model

from edge.threads import count_usable_cores

_sessions: WeakSet[onnxruntime.InferenceSession] = WeakSet()

# `tvta` sets ORT_DISABLE_TELEMETRY, which has no effect if the program imported onnxruntime first.
onnxruntime.disable_telemetry_events()


def open_session(
    model: ModelProto, threads: int | None = None, weights: Mapping[str, NDArray] | None = None
) -> onnxruntime.InferenceSession:
    """`weights` are the values of the model's external tensors."""
    options = onnxruntime.SessionOptions()
    # 0 means every physical core, which is too many if the process's CPU affinity is restricted.
    options.intra_op_num_threads = threads or (0 if count_usable_cores() == os.cpu_count() else count_usable_cores())
    _use_shared_arena(options)
    options.log_severity_level = 3
    # Idle threads of the encoder's session would otherwise spin on the cores that the decoder's needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The graphs already contain integer nodes. The Q/DQ optimizer would also quantize the floating-point layers.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (weights or {}).items()}
    options.add_external_initializers(list(values), list(values.values()))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    _sessions.add(session)
    return session


def _leak_inherited_sessions() -> None:
    """Prevent a forked child from freeing a session, which would wait forever for threads that it does not have.

    The session still works, because the calling thread runs the tasks that the pool does not claim.
    """
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_sessions)


def _use_shared_arena(options: onnxruntime.SessionOptions) -> None:
    """Make all sessions use one memory arena. They run one after another, so separate arenas would waste memory."""
    allocator, memory_type = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    arena_config = onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1})  # grow by the requested size
    memory_info = onnxruntime.OrtMemoryInfo("Cpu", allocator, 0, memory_type)
    with suppress(RuntimeError):  # already registered
        onnxruntime.create_and_register_allocator(memory_info, arena_config)
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")  # freed with the session
    options.enable_mem_pattern = False


@cache
def detect_int8_saturation() -> bool:
    """Whether uint8 x int8 products saturate on this processor, as they do on x86 without VNNI.

    ONNX Runtime's own workaround, `session.x64quantprecision`, misses the weights that a loop's body reads.
    """
    probe = parse_model("""
        <ir_version: 9, opset_import: ["" : 19]>
        probe (uint8[1, 64] x, int8[64, 64] w) => (int32[1, 64] y) { y = MatMulInteger (x, w) }
    """)
    feed = {"x": np.full((1, 64), 255, np.uint8), "w": np.full((64, 64), 127, np.int8)}
    return bool((open_session(probe, threads=1).run(None, feed)[0] != 64 * 255 * 127).any())
