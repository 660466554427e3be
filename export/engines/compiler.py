"""Compiles a bundle's graphs with TensorRT, by one code path for 10.3 to 11."""

import math
from collections.abc import Sequence
from pathlib import Path

import tensorrt as trt
from onnx import ModelProto

from edge.bundle import Bundle
from edge.gpu.cuda import get_gpu
from edge.gpu.engine_files import Variant
from edge.gpu.engines import get_logger, get_platform_tag, write_engines
from edge.gpu.lowering import lower_graph
from edge.gpu.plugins import register_plugins
from tvta.errors import TvtaError
from tvta.util.storage import get_cache_directory, write_atomically

WORKSPACE_BYTES = 1 << 29  # a 4 GB board shares its memory with the system and the builder itself
STREAM_FRAME_RANGE = (1, 3, 8)  # min, opt and max frames per encoder call; `listen` usually encodes 3


def compile_engines(bundle_directory: Path, engine_directory: Path, variant: Variant) -> None:
    """Write a bundle's engines in the new `engine_directory`. Raises `TvtaError` if TensorRT rejects a graph."""
    bundle = Bundle.open(bundle_directory)
    timing_cache = get_cache_directory() / f"{get_platform_tag()}.timings"
    graphs = (lower_graph(graph, variant) for graph in bundle.graphs)
    padding = 2 * bundle.manifest.context_frames
    clip_frames = bundle.manifest.voxels.frames
    # Profile 0 is tuned for a whole clip, and profile 1 for the chunks of a stream.
    stream_range = [min(count, math.ceil(clip_frames / 2)) for count in STREAM_FRAME_RANGE]
    profiles = [[count + padding for count in counts] for counts in ((1, clip_frames, clip_frames), stream_range)]
    register_plugins()
    with get_gpu():
        encoder, decoder = (compile_graph(graph, profiles, timing_cache) for graph in graphs)
    write_engines(engine_directory, bundle, variant, encoder, decoder)


def compile_graph(model: ModelProto, profiles: Sequence[Sequence[int]], timing_cache: Path) -> bytes:
    """`profiles` are the (min, opt, max) sizes of a dynamic first axis. `timing_cache` is read and updated."""
    builder = trt.Builder(get_logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, get_logger())
    if not parser.parse(model.SerializeToString()):
        raise TvtaError(f"TensorRT cannot parse the {model.graph.name}: {parser.get_error(0)}")

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    config.clear_flag(trt.BuilderFlag.TF32)  # TF32 would round FP32 operands to 10 mantissa bits
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # otherwise the inspector reports only layer names
    if any(node.domain for node in model.graph.node):
        # The GRU and LSTM plugins are parallel branches, and each is a cooperative launch on all multiprocessors.
        config.max_aux_streams = 0
    network_input = network.get_input(0)
    frames, *frame_shape = network_input.shape
    for frame_counts in profiles if frames == -1 else ():
        profile = builder.create_optimization_profile()
        profile.set_shape(network_input.name, *((count, *frame_shape) for count in frame_counts))
        config.add_optimization_profile(profile)

    cache = config.create_timing_cache(timing_cache.read_bytes() if timing_cache.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, False):  # damaged, or from another device
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise TvtaError(f"TensorRT cannot build the {model.graph.name}")
    with write_atomically(timing_cache) as temporary_file:
        temporary_file.write_bytes(bytes(cache.serialize()))
    return bytes(plan)
