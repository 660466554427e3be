"""The embedding's convolution, batch norm, ReLU and max pool, computed from the non-zero voxels alone.

Each such voxel adds a patch of weights to the feature map. A window's map is pooled while it is in the cache, and the
backward pass recomputes it. Batch norm and ReLU are monotonic once the sign of the norm's scale is folded into the
weights, so they run after the pool, on a quarter of the values.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.jit.language import (
    FLOAT,
    Arguments,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    vector_loop,
    where,
)
from tvta.jit.loops import LANES
from tvta.jit.masks import iterate_true_lanes
from tvta.model.kernels import can_use_cpu_kernel
from tvta.model.kernels.launch import Array, PerThread, iterate_thread_indexes, launch_kernel

VOXELS_PER_LOAD = 64


def embed_windows(windows: Tensor, layer: Any) -> Tensor:
    """Counts [n, inputs, H, W] through the `ConvNorm` `layer`, ReLU and the pool, to [n, channels, H / 4, W / 4]."""
    device = windows.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    if windows.dtype == torch.uint8 and can_use_cpu_kernel(layer.conv.weight):
        return _embed_sparse_windows(windows, layer.conv, layer.norm).to(dtype)
    return pool_embedding(layer(windows.contiguous(memory_format=torch.channels_last).to(dtype)))


def pool_embedding(maps: Tensor) -> Tensor:
    return F.max_pool2d(maps.relu_(), 3, stride=2, padding=1)


def _embed_sparse_windows(windows: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    assert windows.shape[1] == conv.in_channels  # the kernels have no bounds checks
    sign = torch.where(norm.weight < 0, -1.0, 1.0)
    patches = _build_patches(conv.weight * sign.view(-1, 1, 1, 1))
    pooled, moments = _PooledConvolution.apply(windows.contiguous(), patches)
    mean, variance = norm.running_mean, norm.running_var
    assert mean is not None and variance is not None and norm.num_batches_tracked is not None and norm.momentum
    if norm.training:
        height, width = _get_map_size(windows)
        count = len(windows) * height * width
        signed_mean, mean_square = moments.double().sum(0) / count
        batch_mean = (sign * signed_mean).float()
        batch_variance = (mean_square - signed_mean**2).clamp(min=0).float()
        mean.lerp_(batch_mean.detach(), norm.momentum)
        variance.lerp_(batch_variance.detach() * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
        mean, variance = batch_mean, batch_variance
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.addcmul(norm.bias - scale * mean, pooled, scale * sign).relu_().permute(0, 3, 1, 2)


def _get_map_size(windows: Tensor | Array) -> list[Any]:
    """The height and width of the convolution's output."""
    return [(size + 1) // 2 for size in windows.shape[2:]]


def _build_patches(weight: Tensor) -> Tensor:
    """The span x span outputs of a count of 1, by its input channel and the parity of its row and column."""
    taps = F.pad(weight, (0, 1, 0, 1))  # [channels, inputs, 2 * span, 2 * span]
    taps = taps.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))  # [channels, inputs, span, 2, span, 2]
    return taps.flip(2, 4).permute(1, 3, 5, 2, 4, 0).contiguous()  # [inputs, 2, 2, span, span, channels]


class _PooledConvolution(torch.autograd.Function):
    """The pooled maps [n, H / 4, W / 4, channels], and each unpooled map's sum and sum of squares [n, 2, channels]."""

    @staticmethod
    def forward(ctx: Any, windows: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(windows, patches)
        n, channels, feature_map = len(windows), patches.shape[-1], _allocate_map(windows, patches)
        pooled = patches.new_empty(n, *((size + 1) // 2 for size in _get_map_size(windows)), channels)
        moments = patches.new_empty(n, 2, channels)
        launch_kernel(_run_forward, windows=windows, patches=patches, map=feature_map, pooled=pooled, moments=moments)
        return pooled, moments

    @staticmethod
    def backward(ctx: Any, grad_pooled: Tensor, grad_moments: Tensor) -> tuple[None, Tensor]:
        windows, patches = ctx.saved_tensors
        grad_patches = PerThread(*patches.shape)
        maps = {name: _allocate_map(windows, patches) for name in ("map", "grad_map")}
        gradients = {"grad_pooled": grad_pooled.contiguous(), "grad_moments": grad_moments.contiguous()}
        launch_kernel(_run_backward, windows=windows, patches=patches, grad_patches=grad_patches, **maps, **gradients)
        return None, grad_patches.sum_threads()


def _allocate_map(windows: Tensor, patches: Tensor) -> PerThread:
    """A feature map with a margin for the patches at its border. Its first pixel is at [span - 1, span - 1]."""
    span, channels = patches.shape[-2:]
    return PerThread(*(size + 2 * span for size in _get_map_size(windows)), channels)


def _run_forward(a: Arguments) -> None:
    for n in iterate_thread_indexes(a, a.windows.shape[0]):
        _convolve_window(a, n)
        for c in loop(0, a.map.shape[2], LANES):
            total, squares = Variable(constant(0, FLOAT, LANES)), Variable(constant(0, FLOAT, LANES))
            for y, x in _iterate_pixels(a):
                value = a.map[y, x, c]
                total.value += value
                squares.value += value * value
            a.moments[n, 0, c], a.moments[n, 1, c] = total.value, squares.value
            for y, x, pixels in _iterate_pool_windows(a, a.pooled):
                a.pooled[n, y, x, c] = reduce(maximum, (a.map[row, column, c] for row, column in pixels))


def _run_backward(a: Arguments) -> None:
    for n in iterate_thread_indexes(a, a.windows.shape[0]):
        _convolve_window(a, n)
        for c in loop(0, a.map.shape[2], LANES):  # the margin of `grad_map` stays zero
            offset, slope = a.grad_moments[n, 0, c], 2 * a.grad_moments[n, 1, c]
            for y, x in _iterate_pixels(a):
                a.grad_map[y, x, c] = offset + slope * a.map[y, x, c]
            for y, x, pixels in _iterate_pool_windows(a, a.grad_pooled):
                values = [a.map[row, column, c] for row, column in pixels]
                largest, remaining = reduce(maximum, values), a.grad_pooled[n, y, x, c]
                for (row, column), value in zip(pixels, values, strict=True):
                    gradient = where(value < largest, 0, remaining)  # the first maximum gets all of it, as in PyTorch
                    a.grad_map[row, column, c] += gradient
                    remaining -= gradient
        for count, grad_patch, grad_pixels in _iterate_patch_vectors(a.windows.select(n), a.grad_patches, a.grad_map):
            grad_patch.store(0, grad_patch.load(0, LANES) + count * grad_pixels.load(0, LANES))


def _convolve_window(a: Arguments, n: Value) -> None:
    a.map.fill_zeros()
    for count, patch, pixels in _iterate_patch_vectors(a.windows.select(n), a.patches, a.map):
        pixels.store(0, pixels.load(0, LANES) + count * patch.load(0, LANES))


def _iterate_patch_vectors(window: Array, patches: Array, maps: Array) -> Iterator[tuple[Value, Pointer, Pointer]]:
    """For each non-zero voxel and each vector of its patch: the count, the vector, and its location in `maps`."""
    (inputs, height, width), (span, channels) = window.shape, patches.shape[-2:]
    for start, lanes in vector_loop(inputs * height * width, VOXELS_PER_LOAD):
        for lane in iterate_true_lanes(window.pointer.load(start, lanes) != 0):
            count, line = window.pointer.load(start + lane).to(FLOAT), (start + lane) // width
            y, x = line % height + span - 1, (start + lane) % width + span - 1
            for row in loop(0, span):
                patch = patches.get_pointer(line // height, y & 1, x & 1, row)
                pixels = maps.get_pointer((y >> 1) + row, x >> 1)
                for offset in loop(0, span * channels, LANES):  # a patch's row is contiguous in both
                    yield count, patch + offset, pixels + offset


def _iterate_pixels(a: Arguments) -> Iterator[tuple[Value, Value]]:
    """The rows and columns of `a.map` inside its margin."""
    (height, width), margin = _get_map_size(a.windows), a.patches.shape[3] - 1
    for y in loop(margin, margin + height):
        for x in loop(margin, margin + width):
            yield y, x


def _iterate_pool_windows(a: Arguments, pooled: Array) -> Iterator[tuple[Value, Value, list[tuple[Value, Value]]]]:
    """Each row and column of `pooled`, with its 3 x 3 pixels of `a.map`. A window at the border repeats pixels."""
    (height, width), margin = _get_map_size(a.windows), a.patches.shape[3] - 1

    def list_indexes(center: Value, size: Value) -> list[Value]:
        return [margin + maximum(center - 1, 0), margin + center, margin + minimum(center + 1, size - 1)]

    for y in loop(0, pooled.shape[1]):
        for x in loop(0, pooled.shape[2]):
            yield y, x, list(product(list_indexes(2 * y, height), list_indexes(2 * x, width)))
