"""A direct convolution that skips the taps on padding, which are the majority on a small feature map."""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvta.jit.language import Arguments, minimum
from tvta.model.kernels.launch import PerThread, iterate_thread_indexes, launch_kernel
from tvta.model.kernels.products import add_outer_products, build_term_table, multiply_maps, pack_weights

GROUP_SIZE = 12  # feature maps that are processed together, while they are in the cache


class _TermTables(NamedTuple):
    by_output: Tensor
    by_input: Tensor
    by_tap: Tensor


class DirectConvolution(torch.autograd.Function):
    """`conv2d` on contiguous maps [n, H, W, channels], for a square kernel with padding `kernel_size // 2`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        n, height, width, _ = x.shape
        ctx.save_for_backward(x, weight)
        ctx.terms = _build_term_tables(height, width, weight.shape[2], stride)
        y = x.new_empty(n, len(range(0, height, stride)), len(range(0, width, stride)), len(weight))
        taps = pack_weights(weight.flatten(2).permute(2, 1, 0))
        launch_kernel(_convolve_maps, x=x.flatten(1, 2), terms=ctx.terms.by_output, weights=taps, y=y.flatten(1, 2))
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        taps = weight.flatten(2).permute(2, 1, 0)  # [taps, inputs, outputs]
        grad_x, grad_taps, grad_y = torch.empty_like(x), PerThread(*taps.shape), grad_y.contiguous().flatten(1, 2)
        transposed = pack_weights(taps.mT)
        launch_kernel(_convolve_maps, x=grad_y, terms=ctx.terms.by_input, weights=transposed, y=grad_x.flatten(1, 2))
        launch_kernel(_add_tap_gradients, x=x.flatten(1, 2), grad_y=grad_y, terms=ctx.terms.by_tap, grad_taps=grad_taps)
        return grad_x, grad_taps.sum_threads().permute(2, 1, 0).reshape(weight.shape), None


@cache
def _build_term_tables(height: int, width: int, kernel_size: int, stride: int) -> _TermTables:
    centers = list(product(range(0, height, stride), range(0, width, stride)))
    offsets = list(product(range(-(kernel_size // 2), kernel_size // 2 + 1), repeat=2))
    terms = [
        (pixel, (y + dy) * width + x + dx, tap)
        for (pixel, (y, x)), (tap, (dy, dx)) in product(enumerate(centers), enumerate(offsets))
        if 0 <= y + dy < height and 0 <= x + dx < width
    ]
    return _TermTables(
        build_term_table(len(centers), terms),
        build_term_table(height * width, ((source, pixel, tap) for pixel, source, tap in terms)),
        build_term_table(len(offsets), ((tap, source, pixel) for pixel, source, tap in terms)),
    )


def _convolve_maps(a: Arguments) -> None:
    for start in iterate_thread_indexes(a, a.x.shape[0], GROUP_SIZE):
        multiply_maps(a.x, a.terms, a.weights, a.y, start, minimum(start + GROUP_SIZE, a.x.shape[0]))


def _add_tap_gradients(a: Arguments) -> None:
    for start in iterate_thread_indexes(a, a.x.shape[0], GROUP_SIZE):
        add_outer_products(a.x, a.grad_y, a.terms, a.grad_taps, start, minimum(start + GROUP_SIZE, a.x.shape[0]))
