"""Elementary functions on vectors, with approximately FP32 precision."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tvta.jit.language import FLOAT, INT32, Operand, Value, call_intrinsic, maximum, minimum

LOG2_E = math.log2(math.e)
MAX_EXPONENT = 100.0  # keeps results out of the denormal range, which is slow
# Adding this leaves the nearest integer, plus FP32's exponent bias, in the lowest bits.
ROUNDING_OFFSET = 1.5 * 2**23 + 127
ROOT_HALF_BITS = 0x3F3504F3  # sqrt(1/2) in FP32


def exp2(x: Value) -> Value:
    """For x up to `MAX_EXPONENT`."""
    x = maximum(x, -MAX_EXPONENT)
    rounded = x + ROUNDING_OFFSET
    fraction = x - (rounded - ROUNDING_OFFSET)
    slope = _approximate_function(fraction, lambda f: np.expm1(f / LOG2_E) / f, -0.5, 0.501)  # no node is at 0
    return (slope * fraction + 1) * (rounded.view(INT32) << 23).view(FLOAT)


def log(x: Value) -> Value:
    """For a positive, normal x. It is 2^e m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    bits = x.view(INT32)
    exponent = (bits - ROOT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).view(FLOAT)  # from sqrt(1/2) to sqrt(2)
    s = (mantissa - 1) / (mantissa + 1)
    return exponent.to(FLOAT) * math.log(2) + _compute_twice_atanh(s, 3 - 2 * math.sqrt(2))


def sqrt(x: Value) -> Value:
    return call_intrinsic(f"llvm.sqrt.{x.mangled_type}", x.dtype, x.lanes, x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp2(minimum(x * -LOG2_E, MAX_EXPONENT)))


def tanh(x: Value) -> Value:
    return 2 * sigmoid(2 * x) - 1


def softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + e), where e = exp(-|x|) and log(1 + e) = 2 atanh(e / (2 + e))."""
    e = exp2(minimum(x, 0 - x) * LOG2_E)
    return maximum(x, 0) + _compute_twice_atanh(e / (2 + e), 1 / 3)


def _compute_twice_atanh(s: Value, bound: float) -> Value:
    """2 atanh(s), for |s| <= `bound`."""
    return s * _approximate_function(s * s, lambda q: 2 * np.arctanh(np.sqrt(q)) / np.sqrt(q), 0, bound**2)


def _approximate_function(x: Value, function: Callable, low: float, high: float) -> Value:
    """Evaluate the degree-4 Chebyshev interpolant of `function` on [`low`, `high`] at `x`."""
    coefficients: Operand = Chebyshev.interpolate(function, 4, [low, high]).convert(kind=Polynomial).coef.tolist()
    return reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))
