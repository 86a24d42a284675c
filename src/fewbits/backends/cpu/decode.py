"""The shared codecs on CPU vectors, and the faster ways of decoding that only a CPU has."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from fewbits.arrays.devices import AMD
from fewbits.backends.cpu import primitives
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, ValueLike, concat, interleave, shuffle
from fewbits.backends.shared import decode as portable
from fewbits.backends.shared.decode import field_mask
from fewbits.backends.shared.types import F32, U8, U16, U32, Type
from fewbits.backends.shared.values import Isa, select
from fewbits.formats import dtypes, elements
from fewbits.formats.dtypes import BFLOAT16, E2M1, FLOAT32, DType, Format
from fewbits.formats.float_mode import keeping_subnormals
from fewbits.formats.rounding import Rounding


@dataclass(frozen=True)
class Vectors(Isa[Value]):
    target: Target

    @property
    def converts_half(self) -> bool:
        return primitives.converts_half(self.target)

    @property
    def fuses(self) -> bool:
        return primitives.has_fma(self.target)

    def multiply_add(self, a: Value, b: ValueLike, c: ValueLike) -> Value:
        return primitives.multiply_add(self.target, a, b, c)

    def saturate_to_bytes(self, integers: Value, byte: Type) -> Value:
        packed = primitives.pack_to_bytes(self.target, integers, byte)
        return super().saturate_to_bytes(integers, byte) if packed is None else packed

    def look_up(self, table: Sequence[float], indices: Value) -> Value:
        if primitives.has_float_lookup(self.target, len(table), indices.type.lanes):
            return primitives.float_lookup(self.target, table, indices)
        if len(table) <= 4:
            return super().look_up(table, indices)
        return indices.f.table(F32, table).gather(F32, indices)

    def decode(self, codes: Value, dtype: DType) -> Value | None:
        if dtype == E2M1 and self.target.vector_bits == 512 and codes.type.lanes >= 16:
            return primitives.float_lookup(self.target, elements.table(E2M1), codes.to(U32))
        # On Intel's cores a look-up of 128 bytes takes three times as long.
        is_quick = AMD in self.target.features and codes.type[1] == U8 and not codes.type.lanes % 64
        if is_quick and _has_table(dtype, self.target) and dtypes.holds(BFLOAT16, dtype):
            return concat([x for part in codes.split(64) for x in _by_table(part, dtype)])
        return None

    def encode(self, values: Value, fmt: Format, rounding: Rounding) -> Value | None:
        is_plain = (values.type[1], fmt, rounding) == (F32, BFLOAT16, ("nearest", "none"))
        if not is_plain or self.target.vector_bits < 512 or values.type.lanes % 32:
            return None
        # With the upper and lower halves apart, there are half as many registers to round.
        halves = values.view(U16)
        low, high = (shuffle(halves, halves, range(i, halves.type.lanes, 2)) for i in (0, 1))
        rounded = select((low | high & 1) > 0x8000, high + 1, high)
        return select(values.ne(values), dtypes.nan_code(fmt), rounded)


def decode(target: Target, codes: Value, dtype: DType, work: Format, finite: bool = False) -> Value:
    return portable.decode(Vectors(target), codes, dtype, work, finite)


def by_shifting(words: Value, fmt: Format) -> list[Value]:
    """Decode the finite code at the top of each byte, to float32s too small by 2^(127 - bias).

        e4m3     s eeee mmm
        float32  s 0000eeee mmm00000000000000000000

    The fields only move into place, so subnormals stay subnormal. A multiply makes the first move:
    it extends the sign as it goes, and does not compete with shifts for a port.
    """
    step, mask = 1 << fmt.exponent_bits, field_mask(fmt, FLOAT32)
    even, odd = (primitives.scale_bytes(words, *by).view(U32) for by in ((step, 0), (0, step)))
    return [(part & mask).view(F32) for part in (even << 16, odd << 16, even, odd)]


def decode_to_bfloat16(target: Target, codes: Value, dtype: DType) -> Value:
    """The bfloat16 codes of a dtype that bfloat16 holds."""
    if dtype == BFLOAT16:
        return codes
    if not _has_table(dtype, target):
        return (decode(target, codes, dtype, FLOAT32).view(U32) >> 16).to(U16)
    return concat([interleave(*_bytes_of(part, dtype)).view(U16) for part in codes.split(64)])


def _has_table(dtype: DType, target: Target) -> TypeGuard[Format]:
    is_regular = isinstance(dtype, Format) and dtype.has_negative_zero and dtype.bits <= 8
    return is_regular and primitives.has_byte_lookup(target)


def _bytes_of(codes: Value, fmt: Format) -> tuple[Value, Value]:
    """The low and the high bytes of 64 values as bfloat16."""
    # A look-up reads seven bits, which leaves out the sign of an 8-bit format and nothing else.
    table = (bfloat16_codes(fmt) * 32)[:128]
    low, high = (primitives.byte_lookup([x >> by & 0xFF for x in table], codes) for by in (0, 8))
    return low, high | (codes & 0x80) if fmt.bits == 8 else high


def _by_table(codes: Value, fmt: Format) -> Iterator[Value]:
    """Decode 64 codes to four float32 vectors. Only the first shuffle crosses 128-bit parts."""
    order = (i // 16 * 4 + i % 8 // 2 + i % 2 * 16 + (i & 8) * 4 for i in range(64))
    low, high = _bytes_of(shuffle(codes, codes, order), fmt)
    for upper in (0, 8):
        picks = ((i & -16) + upper + i % 16 // 2 + i % 2 * 64 for i in range(64))
        pairs = shuffle(low, high, picks).view(U32)
        yield from ((pairs << 16).view(F32), (pairs & 0xFFFF0000).view(F32))


def bfloat16_codes(dtype: DType) -> list[int]:
    """The value of each code of an element that bfloat16 holds, as a code of that."""
    with keeping_subnormals():
        return [int.from_bytes(struct.pack(">f", value)[:2]) for value in elements.table(dtype)]
