"""How a weight's codes become the operands of multiplications, in registers."""

from __future__ import annotations

from typing import Literal, NamedTuple

from fewbits.cpu import primitives
from fewbits.cpu.decode import (
    by_shifting,
    code_type,
    decode,
    decode_to_bfloat16,
    fits_half,
    float_type,
    through_half,
)
from fewbits.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, Format
from fewbits.jit.compiler import Target
from fewbits.jit.ir import U32, Type, Value, uint
from fewbits.layouts import Panels


def panel_width(target: Target) -> int:
    """Outputs side by side: two registers of float32, or four where there are 32 of them."""
    return {128: 8, 256: 16, 512: 64}[target.vector_bits]


def _shifts(target: Target, dtype: DType) -> bool:
    small = isinstance(dtype, Format) and dtype.bits == 8 and dtype.signed
    return small and primitives.subnormals_are_free(target)


def staged_panels(target: Target, dtype: DType) -> Panels:
    """Whatever can become bfloat16 comes in pairs along K, as the dot instruction takes it."""
    return Panels(panel_width(target), 2 if dtype.itemsize == 1 or dtype == BFLOAT16 else 1)


def packed_panels(target: Target, dtype: DType) -> Panels:
    """Codes that are decoded by shifting come four to a 32-bit lane."""
    panels = staged_panels(target, dtype)
    return panels._replace(group=4) if _shifts(target, dtype) else panels


class Arithmetic(NamedTuple):
    """What the inner loop multiplies: float32, float64, or pairs of bfloat16."""

    operands: Format

    @property
    def accumulator(self) -> Format:
        return FLOAT64 if self.operands == FLOAT64 else FLOAT32

    @property
    def group(self) -> int:
        """Values of K in one lane."""
        return 2 if self.operands == BFLOAT16 else 1

    @property
    def lane(self) -> Type:
        return U32 if self.operands == BFLOAT16 else float_type(self.operands)

    def convert(self, target: Target, codes: Value, dtype: DType) -> Value:
        if self.operands == BFLOAT16:
            return decode_to_bfloat16(target, codes, dtype).view(U32)
        return decode(target, codes, dtype, self.operands)

    def accumulate(self, target: Target, a: Value, b: Value, sums: Value) -> Value:
        if self.operands == BFLOAT16:
            return primitives.bf16_dot(a, b, sums)
        return primitives.multiply_add(target, a, b, sums)


class Reader(NamedTuple):
    """The "half" and "shift" routes skip the rebiasing, and so fall short by 2^deficit."""

    dtype: DType
    arithmetic: Arithmetic
    group: int
    route: Literal["exact", "half", "shift"] = "exact"
    finite: bool = False

    @property
    def deficit(self) -> int:
        if self.route == "exact":
            return 0
        assert isinstance(self.dtype, Format)
        return (FLOAT16 if self.route == "half" else FLOAT32).bias - self.dtype.bias

    def fastest(self, target: Target, finite: bool) -> Reader:
        if self.arithmetic.operands != FLOAT32 or not isinstance(self.dtype, Format):
            return self
        if finite and self.group == 4:
            return self._replace(route="shift", finite=True)
        if primitives.converts_half(target) and fits_half(self.dtype):
            return self._replace(route="half", finite=finite)
        return self

    def convert(self, target: Target, codes: Value) -> Value:
        if self.route == "exact":
            return self.arithmetic.convert(target, codes, self.dtype)
        assert isinstance(self.dtype, Format)
        return through_half(codes, self.dtype, self.finite)

    def read(self, target: Target, address: Value, width: int) -> list[Value]:
        """One step of a panel, as vectors of `width` lanes in order of K."""
        code = code_type(self.dtype)
        if self.group == self.arithmetic.group:
            return [self.convert(target, address.load(code[width * self.group]))]
        words = address.load(uint(code.bits * self.group)[width])
        if self.route == "shift":
            assert isinstance(self.dtype, Format)
            return by_shifting(words, self.dtype)
        return [self.convert(target, (words >> code.bits * i).to(code)) for i in range(self.group)]
