"""The supported instruction sets. Each kernel is written once, with a `Target` as a parameter."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Literal

from tvta.jit.compiler import get_host_processor
from tvta.jit.language import BOOL, INT8, INT16, INT32, Value, call_intrinsic, constant

# The element type of a product's left matrix. A 32-bit cell contains one float32, two int16, or four 8-bit values,
# which range from 0 to 127 for "uint7". A cell of the right matrix contains the same number of weights.
OperandType = Literal["float32", "int16", "uint7", "int8"]


class Target(ABC):
    name: str
    features: frozenset[str]  # required CPU features, by their LLVM names
    is_enabled_by_default: bool  # otherwise the kernels run only if `tvta build` measures them as faster
    lanes: int  # 32-bit cells per vector register
    tile_rows: int  # `tile_rows` x `tile_vectors` accumulators occupy most of the vector registers
    tile_vectors: int
    multiplies_by_lane = False  # whether a multiplication can read its left cell from one lane of a register
    zero_point = 0  # added to int8 left operands if the dot product instruction requires unsigned values
    int16_cost: float | None = None  # the cost of an int16 product relative to an int8 one; None if unsupported

    def __repr__(self) -> str:
        return self.name

    def get_tile_rows(self, operand_type: OperandType) -> int:
        return self.tile_rows

    @abstractmethod
    def accumulate_dot_product(
        self, operand_type: OperandType, accumulators: Value, left: Value, right: Value
    ) -> Value:
        """Return `accumulators` plus, in each lane, the exact dot product of the `left` and `right` cells."""


class Avx2(Target):
    name, features, is_enabled_by_default = "AVX2", frozenset({"avx2", "fma"}), True
    lanes, tile_rows, tile_vectors = 8, 6, 2
    int16_cost = 1.0

    def get_tile_rows(self, operand_type: OperandType) -> int:
        return self.tile_rows if operand_type in ("float32", "int16") else 4  # int8 needs temporary registers

    def accumulate_dot_product(
        self, operand_type: OperandType, accumulators: Value, left: Value, right: Value
    ) -> Value:
        if operand_type == "int16":
            return accumulators + self._multiply_add_pairs(left.view(INT16), right.view(INT16))
        left, right = left.view(INT8), right.view(INT8)
        if operand_type == "int8":  # pmaddubsw needs an unsigned left operand, so its sign moves to the weight
            right = call_intrinsic("llvm.x86.avx2.psign.b", INT8, 32, right, left)
            left = call_intrinsic("llvm.abs.v32i8", INT8, 32, left, constant(0, BOOL))
        # Each sum is at most 2 * 128 * 127, so it never saturates.
        pairs = call_intrinsic("llvm.x86.avx2.pmadd.ub.sw", INT16, 16, left, right)
        return accumulators + self._multiply_add_pairs(pairs, constant(1, INT16, 16))

    def _multiply_add_pairs(self, left: Value, right: Value) -> Value:
        return call_intrinsic("llvm.x86.avx2.pmadd.wd", INT32, self.lanes, left, right)


class AvxVnni(Target):
    name, features, is_enabled_by_default = "AVX-VNNI", frozenset({"avx2", "fma", "avxvnni"}), True
    lanes, tile_rows, tile_vectors = 8, 6, 2
    zero_point, int16_cost = 128, 2.0

    def accumulate_dot_product(
        self, operand_type: OperandType, accumulators: Value, left: Value, right: Value
    ) -> Value:
        instruction, element_type = ("vpdpwssd", INT16) if operand_type == "int16" else ("vpdpbusd", INT8)
        name = f"llvm.x86.avx512.{instruction}.{32 * self.lanes}"
        return call_intrinsic(name, INT32, self.lanes, accumulators, left.view(element_type), right.view(element_type))


class Avx512Vnni(AvxVnni):
    name, features = "AVX-512 VNNI", frozenset({"avx512bw", "avx512vl", "avx512vnni"})
    lanes, tile_vectors = 16, 4


class Neon(Target):
    """64-bit ARM with the dot product extension, as in a Jetson Orin or a Raspberry Pi 5."""

    name, features, is_enabled_by_default = "NEON", frozenset({"neon", "dotprod"}), False
    lanes, tile_rows, tile_vectors = 4, 4, 4
    multiplies_by_lane = True

    def accumulate_dot_product(
        self, operand_type: OperandType, accumulators: Value, left: Value, right: Value
    ) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return call_intrinsic(name, INT32, self.lanes, accumulators, right.view(INT8), left.view(INT8))


TARGETS = (Avx512Vnni(), AvxVnni(), Avx2(), Neon())  # the fastest first


def list_host_targets() -> list[Target]:
    """List the targets whose features the host processor has."""
    features = {feature[1:] for feature in get_host_processor().features.split(",") if feature.startswith("+")}
    return [target for target in TARGETS if target.features <= features]


@cache
def get_host_target() -> Target | None:
    return next(iter(list_host_targets()), None)
