"""The CUDA kernels against their peers, at `paper` size and batch 1. Needs a GPU and torch, but no TensorRT.

    python -m benchmarks.kernels

The scan and the GRU are replayed from CUDA graphs on both sides, so Python's launch cost favours neither.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.recurrence_loads import PRECISIONS
from benchmarks.timing import time_interleaved
from edge.bench import generate_random_clip
from edge.gpu.cuda import CudaGraph, Stream, get_gpu
from edge.gpu.recurrence import CudaRecurrence, pack_weights
from edge.gpu.scan import CudaScan
from edge.gpu.signatures import SCAN_INPUTS
from edge.gpu.voxelizer import GpuVoxelizer
from tvta.events import as_events
from tvta.model.scan import scan_reference
from tvta.voxels import MAX_COUNT, VoxelConfig

STEPS, HIDDEN, REPEATS, ROUNDS = 60, 1024, 20, 50


def capture_graph(work: Callable[[], object], repeat_count: int = REPEATS) -> Callable[[], None]:
    """Returns a function that replays `work` `repeat_count` times from a CUDA graph, and synchronizes."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # cuBLAS and cuDNN initialize per stream, which a capture cannot include
        work()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeat_count):
            work()

    def replay_graph(_retained: object = work) -> None:  # the graph reads tensors that only `work` may reference
        graph.replay()
        torch.cuda.synchronize()

    return replay_graph


def print_row(job: str, peer: str, ms: dict[str, float], repeats: int = REPEATS) -> None:
    theirs, ours = (1e3 * ms[side] / repeats for side in ("peer", "ours"))
    print(f"| {job} | {peer} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.1f}x |", flush=True)


def launch_kernel(kernel: CudaScan | CudaRecurrence, inputs: dict[str, Tensor], y: Tensor) -> Tensor:
    addresses = {name: x.data_ptr() for name, x in inputs.items()}
    kernel.launch(torch.cuda.current_stream().cuda_stream, addresses, y.data_ptr())
    return y


def benchmark_gru(precision: str) -> None:
    """One inner layer. Both sides include the input projections, in FP16."""
    rnn = torch.nn.GRU(2 * HIDDEN, HIDDEN, bidirectional=True).cuda().half()
    x, y = torch.randn(2, STEPS, 1, 2 * HIDDEN).cuda().half()
    input_weights, weights, input_bias, bias = (torch.stack(pair) for pair in zip(*rnn.all_weights, strict=True))
    bits, constants = PRECISIONS[precision], {"bias": bias.float()}
    if bits <= 8:
        scales = weights.float().abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)
        weights = (weights / scales).round().char()
        for name, rounded in zip(("weight_hh_l0", "weight_hh_l0_reverse"), weights * scales, strict=True):
            rnn.get_parameter(name).copy_(rounded)  # so that both sides compute the same
        constants |= {"scales": scales, "state_scale": torch.tensor([1 / 127]).cuda()}
    forwards, backwards = weights.mT.cpu().numpy()
    constants["weights"] = torch.tensor(pack_weights(forwards, backwards, bits)).cuda()
    kernel = CudaRecurrence(STEPS, HIDDEN, 3, half=True, bits=bits)

    def run_ours() -> Tensor:
        gates = F.linear(x, input_weights.flatten(0, 1), input_bias.flatten())
        return launch_kernel(kernel, {"gates": gates, **constants}, y)

    torch.testing.assert_close(run_ours(), rnn(x)[0], atol=0.03, rtol=0)
    ms = time_interleaved({"peer": capture_graph(lambda: rnn(x)), "ours": capture_graph(run_ours)}, ROUNDS)
    print_row(f"BiGRU layer, {precision}", "cuDNN, FP16", ms)


def benchmark_scan() -> None:
    """Against plain PyTorch, and against mamba-ssm's CUDA kernel if it is installed."""
    u, delta, z, y = torch.randn(4, STEPS, 9, HIDDEN).cuda()
    B, C = torch.randn(2, STEPS, 9, 16).cuda()
    A, D = -torch.rand(16, HIDDEN).cuda() - 0.5, torch.randn(HIDDEN).cuda()
    inputs = dict(zip(SCAN_INPUTS, (u, delta, A, B, C, D, z), strict=True))
    run_ours = partial(launch_kernel, CudaScan(STEPS, 9, HIDDEN, 16), inputs, y)
    peers: dict[str, Callable[[], Tensor]] = {"Plain PyTorch": partial(scan_reference, *inputs.values())}
    if find_spec("selective_scan_cuda"):
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

        time_last = [x.movedim(0, -1).contiguous() for x in inputs.values()]  # each side gets its own layout
        peers["mamba-ssm"] = lambda: selective_scan_fn(*time_last, delta_softplus=True).movedim(-1, 0)
    for name, run_peer in peers.items():
        torch.testing.assert_close(run_ours(), run_peer(), atol=1e-3, rtol=1e-3)
        ms = time_interleaved({"peer": capture_graph(run_peer), "ours": capture_graph(run_ours)}, ROUNDS)
        print_row("Selective scan", name, ms)


def benchmark_voxelizer(rate_hz: int) -> None:
    """From events on the host to voxels on the device."""
    config, events, stream = VoxelConfig(), generate_random_clip(1.2, rate_hz, VoxelConfig()), Stream()
    expected, actual = torch.zeros(2, *config.shape).cuda()
    voxelizer = GpuVoxelizer(config, actual.data_ptr(), stream.handle)
    graph = CudaGraph(stream, voxelizer.enqueue)

    def run_peer() -> None:
        t, x, y, p = torch.from_numpy(np.stack([events[name] for name in "txyp"])).cuda().long()
        frame, x, y = (t - t.min()) // config.bin_us, x - config.margin_px, y - config.margin_px
        in_bounds = (frame < config.frames) & (x >= 0) & (x < config.side) & (y >= 0) & (y < config.side)
        index = (((frame * 2 + p) * config.side + y) * config.side + x) * in_bounds  # a mask would wait for the GPU
        expected.zero_().view(math.prod(config.shape)).index_put_((index,), in_bounds.float(), accumulate=True)
        expected.clamp_(max=MAX_COUNT)
        torch.cuda.synchronize()

    def run_ours() -> None:
        voxelizer.submit(as_events(events))
        graph.launch()
        stream.synchronize()

    ms = time_interleaved({"peer": run_peer, "ours": run_ours}, ROUNDS)
    assert torch.equal(actual, expected)
    print_row(f"Voxels, {len(events):,} events", "index_put_", ms, repeats=1)


if __name__ == "__main__":
    with get_gpu(), torch.no_grad():
        print(f"{get_gpu().name}\n\n| Job | Peer | Peer, µs | TVTA, µs | Speed-up |\n|---|---|--:|--:|--:|")
        for precision in PRECISIONS:
            benchmark_gru(precision)
        benchmark_scan()
        for rate in (1_500, 13_000, 90_000):
            benchmark_voxelizer(rate)
