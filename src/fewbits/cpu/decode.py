"""The shared codecs on CPU vectors, and the ways of decoding that only those have."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass

from fewbits.cpu import primitives
from fewbits.cpu.primitives import (
    byte_lookup,
    float_lookup,
    has_byte_lookup,
    scale_bytes,
)
from fewbits.formats import (
    BFLOAT16,
    E2M1,
    FLOAT32,
    DType,
    Format,
    max_code,
    sign_bit,
)
from fewbits.jit.compiler import Target
from fewbits.jit.ir import Operand, Value, concat, interleave
from fewbits.lanes import decode as portable
from fewbits.lanes.decode import field_mask
from fewbits.lanes.types import F32, U16, U32, Type
from fewbits.lanes.values import Isa


@dataclass(frozen=True)
class Vectors(Isa[Value]):
    target: Target

    @property
    def converts_half(self) -> bool:
        return primitives.converts_half(self.target)

    def multiply_add(self, a: Value, b: Operand, c: Operand) -> Value:
        return primitives.multiply_add(self.target, a, b, c)

    def saturate_to_bytes(self, integers: Value, byte: Type) -> Value:
        packed = primitives.pack_to_bytes(self.target, integers, byte)
        return super().saturate_to_bytes(integers, byte) if packed is None else packed

    def decode(self, codes: Value, dtype: DType) -> Value | None:
        if dtype == E2M1 and self.target.vector_bits == 512 and codes.type.lanes >= 16:
            return float_lookup(table_of(E2M1, 16), codes.to(U32))
        return None


def decode(target: Target, codes: Value, dtype: DType, work: Format, finite: bool = False) -> Value:
    return portable.decode(Vectors(target), codes, dtype, work, finite)


def by_shifting(words: Value, fmt: Format) -> list[Value]:
    """The four finite 8-bit codes of each word, as float32 values too small by 2^(127 - bias).

    The fields only move into place, so subnormals stay subnormal. A multiply makes the first move:
    it extends the sign as it goes, and does not compete with shifts for a port.
    """
    step, mask = 1 << (BFLOAT16.mantissa_bits - fmt.mantissa_bits), field_mask(fmt, FLOAT32)
    even, odd = (scale_bytes(words, *factors).view(U32) for factors in ((step, 0), (0, step)))
    return [(part & mask).view(F32) for part in (even << 16, odd << 16, even, odd)]


def decode_to_bfloat16(target: Target, codes: Value, dtype: DType) -> Value:
    """The bfloat16 codes of a dtype that bfloat16 holds."""
    if dtype == BFLOAT16:
        return codes
    if not (isinstance(dtype, Format) and dtype.signed and dtype.specials != "fnuz") or not (
        has_byte_lookup(target)
    ):
        return (decode(target, codes, dtype, FLOAT32).view(U32) >> 16).to(U16)
    # A look-up reads seven bits, which leaves out the sign of an 8-bit format and nothing else.
    table = [bfloat16_code(index, dtype) for index in range(128)]
    parts = []
    for part in codes.split(64):
        low = byte_lookup([code & 0xFF for code in table], part)
        high = byte_lookup([code >> 8 for code in table], part)
        parts.append(interleave(low, high | (part & 0x80) if dtype.bits == 8 else high).view(U16))
    return concat(parts)


def table_of(fmt: Format, count: int) -> tuple[float, ...]:
    """The values of the first `count` codes of a format that bfloat16 holds."""
    words = (bfloat16_code(code, fmt) << 16 for code in range(count))
    return struct.unpack(f"{count}f", struct.pack(f"{count}I", *words))


def bfloat16_code(code: int, fmt: Format) -> int:
    sign, magnitude = 0x8000 if code & sign_bit(fmt) else 0, code % sign_bit(fmt)
    if magnitude > max_code(fmt):
        return 0x7F80 if fmt.has_infinity and magnitude == max_code(fmt) + 1 else 0x7FC0
    exponent = max(magnitude >> fmt.mantissa_bits, 1)
    significand = magnitude - ((exponent - 1) << fmt.mantissa_bits)
    fraction, power = math.frexp(math.ldexp(significand, exponent - fmt.bias - fmt.mantissa_bits))
    return sign | (((power + 125) << 7) + int(fraction * 256) if significand else 0)
