"""A 3 x 3 convolution by Winograd's F(4, 3), which takes 36 products for a tile of 4 x 4 outputs instead of 144.

    outputs = Aᵀ [(G weights Gᵀ) ⊙ (Bᵀ inputs B)] A

The sum over input channels makes ⊙ a matrix product at each of the 6 x 6 points. Maps are [n, H, W, channels].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tvta.jit.language import Arguments, Pointer, Value, loop
from tvta.jit.loops import LANES
from tvta.jit.tilings import TILINGS
from tvta.model.kernels.launch import Array, PerThread, iterate_thread_indexes, launch_kernel
from tvta.model.kernels.products import add_outer_products, build_term_table, multiply_maps, pack_weights

GROUP_SIZE = 24  # tiles that are transformed and multiplied together, while they are in the cache
TILING = next(tiling for tiling in TILINGS if (tiling.side, tiling.stride) == (4, 1))
POINT_COUNT = TILING.span**2
G = torch.stack(TILING.taps(*torch.eye(3))) / TILING.gain  # [6, 3]
G_2D = torch.kron(G, G)  # [36, 9]
TERMS = build_term_table(POINT_COUNT, ((point, point, point) for point in range(POINT_COUNT)))  # a matrix per point


class WinogradConvolution(torch.autograd.Function):
    """`conv2d` on contiguous maps, with stride 1 and padding 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve_maps(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        outputs, inputs = weight.shape[:2]
        grad_y, grad_points = grad_y.contiguous(), PerThread(POINT_COUNT, inputs, outputs)
        workspace = _create_workspace(inputs, outputs)
        launch_kernel(_add_point_gradients, x=x, grad_y=grad_y, grad_points=grad_points, **workspace)
        grad_taps = G_2D.T @ grad_points.sum_threads().flatten(1)  # [9, inputs * outputs]
        grad_weight = grad_taps.view(3, 3, inputs, outputs).permute(3, 2, 0, 1)
        return _convolve_maps(grad_y, weight.flip(2, 3).transpose(0, 1)), grad_weight


def _convolve_maps(x: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape[:2]
    points = G_2D @ weight.permute(2, 3, 1, 0).reshape(9, -1)  # [36, inputs * outputs]
    weights, y = pack_weights(points.view(-1, inputs, outputs)), x.new_empty(*x.shape[:3], outputs)
    workspace = _create_workspace(inputs, outputs)
    launch_kernel(_convolve_tiles, x=x, weights=weights, y=y, discarded=PerThread(outputs), **workspace)
    return y


def _create_workspace(inputs: int, outputs: int) -> dict[str, Tensor | PerThread]:
    """Each tile has an unused point, which spreads the tiles over the cache sets."""
    return {
        "terms": TERMS,
        "zeros": PerThread(max(inputs, outputs)),
        "input_tiles": PerThread(GROUP_SIZE, POINT_COUNT + 1, inputs),
        "output_tiles": PerThread(GROUP_SIZE, POINT_COUNT + 1, outputs),
    }


def _convolve_tiles(a: Arguments) -> None:
    for start in iterate_thread_indexes(a, _count_tiles(a.x), GROUP_SIZE):
        _transform_maps(TILING.inputs, a.x, start, 1, a.zeros, a.input_tiles)
        multiply_maps(a.input_tiles, a.terms, a.weights, a.output_tiles, 0, GROUP_SIZE)
        for tile in loop(0, GROUP_SIZE):
            pixels = _list_pixels(a.y, start + tile, 0, a.discarded)
            _transform_tile(TILING.outputs, _list_points(a.output_tiles, tile), pixels, a.y.shape[3])


def _add_point_gradients(a: Arguments) -> None:
    for start in iterate_thread_indexes(a, _count_tiles(a.x), GROUP_SIZE):
        _transform_maps(TILING.inputs, a.x, start, 1, a.zeros, a.input_tiles)
        _transform_maps(_transform_gradients, a.grad_y, start, 0, a.zeros, a.output_tiles)
        add_outer_products(a.input_tiles, a.output_tiles, a.terms, a.grad_points, 0, GROUP_SIZE)


def _transform_gradients(g0: Value, g1: Value, g2: Value, g3: Value) -> list[Value]:
    """The transpose of `TILING.outputs`."""
    even, odd, far_even, far_odd = g0 + g2, g1 + g3, g0 + 4 * g2, 2 * g1 + 8 * g3
    return [g0, even + odd, even - odd, far_even + far_odd, far_even - far_odd, 4 * g3]


def _transform_maps(transform: Callable, maps: Array, start: Value, margin: int, zeros: Array, tiles: Array) -> None:
    """Fill `tiles` with the transforms of the tiles of `maps` from index `start` on."""
    for tile in loop(0, GROUP_SIZE):
        pixels = _list_pixels(maps, start + tile, margin, zeros)
        _transform_tile(transform, pixels, _list_points(tiles, tile), maps.shape[3])


def _transform_tile(
    transform: Callable, sources: list[list[Pointer]], destinations: list[list[Pointer]], channel_count: Value
) -> None:
    """Apply the 1D `transform` along each row of `sources`, then along each column."""
    for channel in loop(0, channel_count, LANES):
        rows = [transform(*(source.load(channel, LANES) for source in row)) for row in sources]
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, value in enumerate(transform(*column)):
                destinations[i][j].store(channel, value)


def _get_grid_size(maps: Array) -> list[Value]:
    return [(size + TILING.side - 1) // TILING.side for size in maps.shape[1:3]]


def _count_tiles(maps: Array) -> Value:
    row_count, column_count = _get_grid_size(maps)
    return maps.shape[0] * row_count * column_count


def _list_points(tiles: Array, tile: Value) -> list[list[Pointer]]:
    return [[tiles.get_pointer(tile, i * TILING.span + j) for j in range(TILING.span)] for i in range(TILING.span)]


def _list_pixels(maps: Array, tile: Value, margin: int, fallback: Array) -> list[list[Pointer]]:
    """The pixels of a tile and of the `margin` around it, by row. Those outside `maps` point to `fallback`."""
    row_count, column_count = _get_grid_size(maps)
    n = tile // (row_count * column_count)
    top, left = tile // column_count % row_count * TILING.side, tile % column_count * TILING.side

    def get_pixel(y: Value, x: Value) -> Pointer:
        is_inside = (n < maps.shape[0]) & y.is_index(maps.shape[1]) & x.is_index(maps.shape[2])
        return maps.get_pointer(n, y, x).select_if(is_inside, fallback.pointer)

    offsets = range(-margin, TILING.side + margin)
    return [[get_pixel(top + dy, left + dx) for dx in offsets] for dy in offsets]
