"""A ResNet's convolution: y = conv(x, weights) + bias, plus any `shortcut`, and then a ReLU if `relu` is set.

Tensors are [n, channels, side, side]. The square `kernel` is centred, and `x` is non-negative.
"""

from edge.ops.layer import Layer, Op


def _build_body(layer: Layer) -> str:
    stride, pad = layer.settings["stride"], layer.settings["kernel"] // 2
    # @ is a placeholder for the previous step's output.
    steps = [f"Conv <strides = {[stride] * 2}, pads = {[pad] * 4}> (x, weights, bias)"]
    if "shortcut" in layer.inputs:
        steps.append("Add (@, shortcut)")
    if layer.settings["relu"]:
        steps.append("Relu (@)")
    names = [*(f"step_{index}" for index in range(len(steps) - 1)), "y"]
    return "\n".join(f"{names[index]} = {step.replace('@', names[index - 1])}" for index, step in enumerate(steps))


CONVOLUTION = Op(
    "ResidualConv", ("x", "shortcut"), _build_body, {"weights": 0}, accepts_quantized=True, can_output_quantized=True
)
