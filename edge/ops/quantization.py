"""Conversion between floating point and the int8 tensors that connect the encoder's quantized layers.

The setting `relu` is 1 if the values are a ReLU's output, and therefore non-negative.
"""

from edge.ops.layer import Op

_ZERO = "zero = Constant <value = int8 {0}> ()"

QUANTIZE = Op("Quantize", ("x",), lambda _: f"{_ZERO} y = QuantizeLinear (x, y_scale, zero)")
DEQUANTIZE = Op("Dequantize", ("x",), lambda _: f"{_ZERO} y = DequantizeLinear (x, x_scale, zero)")
