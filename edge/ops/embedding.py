"""The embedding, ReLU and max pooling: voxels [n + window - 1, 2, H, W] to [n, channels, H / 4, W / 4].

It is a stride-2 convolution of `kernel` x `kernel` over `window` frames. INT8 kernels vectorize over more channels than
a window has. Each 2 x 2 block of voxels is therefore folded into channels (space-to-depth), and the `weights`
[channels, window * 8, taps, taps] have stride 1.
"""

import sys

import numpy as np
from numpy.typing import NDArray

from edge.ops.layer import Layer, Op
from tvta.voxels import MAX_COUNT


def fold_weights(weights: NDArray) -> NDArray:
    """Fold `weights` [channels, window * 2, kernel, kernel], after zero-padding `kernel` to an even size."""
    channels, planes, kernel, _ = weights.shape
    front, taps = kernel // 2 % 2, (kernel + 1) // 2
    padded = np.pad(weights, ((0, 0), (0, 0), (front, 1 - front), (front, 1 - front)))
    blocks = padded.reshape(channels, planes, taps, 2, taps, 2)
    blocks = blocks.transpose(0, 1, 3, 5, 2, 4)  # [channels, planes, row in a block, column in a block, taps, taps]
    return blocks.reshape(channels, 4 * planes, taps, taps)


def compute_folded_pads(kernel: int) -> tuple[int, int]:
    """Return the padding before and after each spatial axis, in 2 x 2 blocks."""
    radius = kernel // 2
    return radius - radius // 2, radius // 2


def _build_body(layer: Layer) -> str:
    window, half = layer.settings["window"], layer.settings["side"] // 2
    front, back = compute_folded_pads(layer.settings["kernel"])
    # Slice k omits the last `window - 1 - k` frames. An end of 0 would omit all frames, so it becomes sys.maxsize.
    shifted = [
        f"""
        start_{k} = Constant <value = int64[1] {{{k}}}> ()
        stop_{k} = Constant <value = int64[1] {{{k + 1 - window or sys.maxsize}}}> ()
        frames_{k} = Slice (folded, start_{k}, stop_{k}, time)
        """
        for k in range(window)
    ]
    return f"""
        time = Constant <value = int64[1] {{0}}> ()
        block_shape = Constant <value = int64[6] {{-1, 2, {half}, 2, {half}, 2}}> ()
        folded_shape = Constant <value = int64[4] {{-1, 8, {half}, {half}}}> ()
        blocks = Reshape (x, block_shape)
        blocks_first = Transpose <perm = [0, 1, 3, 5, 2, 4]> (blocks)
        folded = Reshape (blocks_first, folded_shape)
        {"".join(shifted)}
        windows = Concat <axis = 1> ({", ".join(f"frames_{k}" for k in range(window))})
        sums = Conv <pads = [{front}, {front}, {back}, {back}]> (windows, weights, bias)
        active = Relu (sums)
        y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (active)
    """


EMBEDDING = Op("Embedding", ("x",), _build_body, weights={"weights": 0}, x_range=MAX_COUNT, can_output_quantized=True)
