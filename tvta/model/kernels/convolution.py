"""Dispatch of the model's convolutions to the fastest implementation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tvta.jit.loops import LANES
from tvta.model.kernels import can_use_cpu_kernel
from tvta.model.kernels.direct import DirectConvolution
from tvta.model.kernels.winograd import WinogradConvolution

MAX_CHANNELS = 128  # the weights of a wider layer exceed the cache
MIN_WINOGRAD_SIDE = 4  # a smaller map fills too little of a tile


def apply_convolution(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """`conv(x)`, for a square kernel with padding `kernel_size // 2` and no bias."""
    is_supported = conv.in_channels % LANES == 0 and max(conv.in_channels, conv.out_channels) <= MAX_CHANNELS
    if not (is_supported and can_use_cpu_kernel(conv.weight)) or torch.is_autocast_enabled("cpu"):  # bf16 is faster
        return conv(x)
    assert x.shape[1] == conv.in_channels  # the kernels have no bounds checks
    kernel_size, stride = conv.kernel_size[0], conv.stride[0]
    maps = x.float().permute(0, 2, 3, 1).contiguous()  # [n, H, W, channels]
    if (kernel_size, stride) == (3, 1) and min(x.shape[2:]) >= MIN_WINOGRAD_SIDE:
        return WinogradConvolution.apply(maps, conv.weight).permute(0, 3, 1, 2)
    return DirectConvolution.apply(maps, conv.weight, stride).permute(0, 3, 1, 2)


def apply_causal_convolution(u: Tensor, conv: nn.Conv1d) -> Tensor:
    """The depthwise `conv` along the time axis of `u` [T, batch, channels], with no transpose in memory."""
    padded, bias = F.pad(u, (0, 0, 0, 0, conv.kernel_size[0] - 1, 0)), conv.get_parameter("bias")
    if not can_use_cpu_kernel(bias):
        taps = conv.weight[:, 0].T.contiguous()  # [kernel_size, channels]
        return sum((padded[k : k + len(u)] * tap for k, tap in enumerate(taps)), bias)
    image = padded.float()[None].permute(0, 3, 1, 2)  # [1, channels, padded T, batch], channels last
    with torch.autocast("cpu", enabled=False):
        return F.conv2d(image, conv.weight[..., None], bias, groups=conv.groups).permute(0, 2, 3, 1).squeeze(0)
