"""Iteration over the true lanes of a vector comparison."""

from collections.abc import Iterator

from tvta.jit.language import BOOL, INDEX, Value, Variable, call_intrinsic, constant, while_loop


def iterate_true_lanes(mask: Value) -> Iterator[Value]:
    """A run-time loop over the indexes of the true lanes of `mask`, in ascending order."""
    bits_type = f"i{mask.lanes}"
    bits = Variable(mask.view(bits_type))
    with while_loop(lambda: bits.value != 0):
        yield call_intrinsic(f"llvm.cttz.{bits_type}", bits_type, 1, bits.value, constant(1, BOOL)).to(INDEX)
        bits.value &= bits.value - 1  # clears the lowest set bit
