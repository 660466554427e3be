"""The transforms of Winograd's 3 x 3 convolution, scaled so that it is exact in integers.

The matrices are from Lavin and Gray, 2016. Along one axis, `side` outputs need one product for each of their
`span` inputs, instead of three for each output:

    outputs(taps(g) * inputs(d)) = gain * correlate(d, g)

The usual fractions are scaled to integers so that in two dimensions both factors of a product fit 16 bits. The sums may
wrap around in 32 bits. The result stays exact, because the odd part of the gain has an inverse modulo 2³², and the even
part only reduces the result's range by `gain_bits`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tvta.jit.language import FLOAT, Operand, Value

Transform = Callable[..., list[Operand]]


class WinogradTiling(NamedTuple):
    side: int
    stride: int
    gain: int
    taps: Transform
    inputs: Transform
    outputs: Transform

    def __repr__(self) -> str:
        return f"Tiling({self.side}, {self.stride})"

    @property
    def span(self) -> int:
        return self.stride * (self.side - 1) + 3

    @property
    def gain_bits(self) -> int:
        """The number of trailing zero bits in the gain of both axes."""
        return math.gcd(self.gain**2, 2**32).bit_length() - 1

    @property
    def max_sum(self) -> int:
        return 2 ** (31 - self.gain_bits) - 1

    def remove_gain(self, sums: Value) -> Value:
        if sums.dtype == FLOAT:
            return sums * self.gain**-2
        odd_part = self.gain**2 >> self.gain_bits
        return (sums * pow(odd_part, -1, 2**32)) >> self.gain_bits


def _transform_taps_3(a: Operand, b: Operand, c: Operand) -> list[Operand]:
    outer_sum = a + c
    return [3 * a, -3 * (outer_sum + b), b - outer_sum, a + 2 * b + 4 * c, 6 * c]


def _transform_inputs_3(a: Operand, b: Operand, c: Operand, d: Operand, e: Operand) -> list[Operand]:
    odd, delta = d - b, d - c
    return [2 * (a - c) + odd, delta - 2 * b, delta + 2 * (b - c), odd, e - c - 2 * odd]


def _transform_outputs_3(a: Operand, b: Operand, c: Operand, d: Operand, e: Operand) -> list[Operand]:
    return [a + (total := b + c) + d, b - c + 2 * d, total + 4 * d + e]


def _transform_taps_4(a: Operand, b: Operand, c: Operand) -> list[Operand]:
    outer_sum, slope = a + c, a + 4 * c
    return [6 * a, -4 * (outer_sum + b), 4 * (b - outer_sum), slope + 2 * b, slope - 2 * b, 6 * c]


def _transform_inputs_4(a: Operand, b: Operand, c: Operand, d: Operand, e: Operand, f: Operand) -> list[Operand]:
    even, odd, far_even, far_odd = e - 4 * c, d - 4 * b, e - c, 2 * (d - b)
    return [4 * (a - c) + far_even, even + odd, even - odd, far_even + far_odd, far_even - far_odd, f - d - 2 * far_odd]


def _transform_outputs_4(a: Operand, b: Operand, c: Operand, d: Operand, e: Operand, f: Operand) -> list[Operand]:
    near_sum, near_difference, far_sum, far_difference = b + c, b - c, d + e, d - e
    return [
        a + near_sum + far_sum,
        near_difference + 2 * far_difference,
        near_sum + 4 * far_sum,
        near_difference + 8 * far_difference + 4 * f,
    ]


# At stride 2, only the middle tap multiplies the odd inputs, and the even inputs form a two-tap convolution.
def _transform_taps_strided(a: Operand, b: Operand, c: Operand) -> list[Operand]:
    return [2 * a, a + c, a - c, 2 * c, *[2 * b] * 3]


def _transform_inputs_strided(*inputs: Operand) -> list[Operand]:
    a, b, c, d = inputs[::2]
    return [a - c, b + c, c - b, d - b, *inputs[1::2]]


def _transform_outputs_strided(a: Operand, b: Operand, c: Operand, d: Operand, *middles: Operand) -> list[Operand]:
    return [a + (total := b + c) + middles[0], b - c + middles[1], total + d + middles[2]]


TILINGS = (
    WinogradTiling(3, 1, 6, _transform_taps_3, _transform_inputs_3, _transform_outputs_3),
    WinogradTiling(4, 1, 24, _transform_taps_4, _transform_inputs_4, _transform_outputs_4),
    WinogradTiling(3, 2, 2, _transform_taps_strided, _transform_inputs_strided, _transform_outputs_strided),
)
