"""The types of run-time values. `str()` of one gives its name in LLVM IR."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

from fewbits.caching import cached_property
from fewbits.formats.dtypes import DType, Format

# The fp8 kinds, like bfloat, serve only as an instruction's operands.
TypeKind: TypeAlias = Literal[
    "int", "uint", "float", "ptr", "bfloat", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"
]


@dataclass(frozen=True)
class Type:
    """A scalar type or, as in `F32[8]`, a vector of them."""

    kind: TypeKind
    bits: int
    lanes: int = 1

    def __getitem__(self, lanes: int) -> Type:
        return _interned(self.kind, self.bits, lanes)

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def suffix(self) -> str:
        """The type as it appears in an intrinsic's name."""
        letter = {"float": "f", "bfloat": "bf"}.get(self.kind, "i")
        return f"{f'v{self.lanes}' if self.lanes > 1 else ''}{letter}{self.bits}"

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        if self.kind == "float":
            scalar = {16: "half", 32: "float", 64: "double"}[self.bits]
        else:
            scalar = f"i{self.bits}" if self.kind in ("int", "uint") else self.kind
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"


_interned = cache(Type)


def uint(bits: int) -> Type:
    return Type("uint", bits)


def sint(bits: int) -> Type:
    return Type("int", bits)


MASK, U8, U16, U32, U64 = map(uint, (1, 8, 16, 32, 64))
I8, I16, I32, I64 = map(sint, (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
BF16 = Type("bfloat", 16)  # only as an intrinsic's operand: arithmetic on it calls compiler-rt
PTR = Type("ptr", 64)


def code_type(dtype: DType) -> Type:
    return uint(8 * dtype.itemsize)


def float_type(work: Format) -> Type:
    return Type("float", work.bits)
