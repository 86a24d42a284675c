"""Decoding codes to floats, exactly. Codes come in unsigned lanes of their width or more."""

from __future__ import annotations

import math

from fewbits.backends.shared.types import F16, F32, I8, I16, I32, U16, U32, float_type, sint, uint
from fewbits.backends.shared.values import Isa, V, maximum, select
from fewbits.formats import dtypes
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, Format, Integer
from fewbits.formats.elements import table


def integers(codes: V, dtype: Integer) -> V:
    if dtype.bits == 1:
        return codes.ne(0).to(codes.type)
    if dtype.bits < 8:
        raised = codes.to(U32) << (32 - dtype.bits - dtype.low_bit)
        return ((raised.to(I32) if dtype.signed else raised) >> (32 - dtype.bits)).to(I32)
    return codes.to(sint(dtype.bits)) if dtype.signed else codes


def decode(isa: Isa[V], codes: V, dtype: DType, work: Format, finite: bool = False) -> V:
    """The values of `codes` in `work`, float32 or float64. Only a 64-bit integer may round.

    With `finite` the caller vouches that no code is NaN or infinity, which saves those tests.
    """
    if isinstance(dtype, Integer):
        whole = integers(codes, dtype).to(float_type(work))
        return whole if dtype.unit == 1 else whole * dtype.unit
    if isinstance(dtype, Codebook):
        return isa.look_up(table(dtype), codes.to(U32) & (1 << dtype.bits) - 1).to(float_type(work))
    if (native := isa.decode(codes, dtype)) is not None:
        values = native
    elif isa.converts_half and fits_half(dtype):
        values = through_half(codes, dtype, finite)
        if dtype.bias != FLOAT16.bias:
            values *= 2.0 ** (FLOAT16.bias - dtype.bias)
    else:
        # Rebiasing needs every exponent field to land on one of the wider format's.
        wider = dtypes.working_format(dtype) if dtype.bias <= FLOAT32.bias else FLOAT64
        values = _by_arithmetic(codes, dtype, wider, finite)
    return values.to(float_type(work))


def fits_half(fmt: Format) -> bool:
    """Whether `through_half` can decode `fmt`: no finite code gets float16's top exponent."""
    room = fmt.exponent_bits < 5 or (fmt.exponent_bits == 5 and fmt.specials == "ieee")
    is_regular = fmt.signed and fmt.specials != "p3109"
    return room and is_regular and 0 < fmt.mantissa_bits <= 10 and 0 <= fmt.bias <= FLOAT16.bias


def field_mask(fmt: Format, into: Format) -> int:
    """The bits of `into` that hold the sign and the fields of `fmt`."""
    fields = (dtypes.sign_bit(fmt) - 1) << (into.mantissa_bits - fmt.mantissa_bits)
    return dtypes.sign_bit(into) | fields


def through_half(codes: V, fmt: Format, finite: bool = False) -> V:
    """Decode to float32 by moving the fields into a float16's, which handles subnormals too.

    The exponent is not rebiased, so the values are too small by a factor of 2^(15 - bias).
    """
    # The sign goes to bit 15, and is repeated across the gap above the exponent field.
    if fmt.bits == 8:
        placed = codes.to(I8).to(I16) << (10 - fmt.mantissa_bits)
    else:
        placed = (codes.to(U16) << (16 - fmt.bits)).to(I16) >> (5 - fmt.exponent_bits)
    half = placed & field_mask(fmt, FLOAT16)
    first_special = (dtypes.max_code(fmt) + 1) << (10 - fmt.mantissa_bits)
    if finite or not fmt.has_nan or fmt.exponent_bits == 5:
        pass
    elif fmt.specials == "fnuz":
        half = select(half.eq(0x8000), 0x7E00, half)
    elif fmt.exponent_bits == 4:
        # Bit 14 holds a copy of the sign. XOR clears it, or sets it if a special code carries in.
        half = placed ^ ((placed + (0x4000 - first_special)) & 0x4000)
    else:
        half = select((half & 0x7FFF) >= first_special, half | 0x7C00, half)
    return half.view(F16).to(F32)


def _by_arithmetic(codes: V, fmt: Format, work: Format, finite: bool) -> V:
    real = float_type(work)
    point = work.mantissa_bits  # the position of the exponent field
    codes = codes.to(uint(work.bits))
    if (fmt.exponent_bits, fmt.bias, fmt.specials) == (work.exponent_bits, work.bias, "ieee"):
        return (codes << (point - fmt.mantissa_bits)).view(real)
    if not fmt.subnormals and fmt.bias == work.bias:  # e8m0: lowest code is subnormal, top is NaN
        if finite:
            return maximum(codes << point, 1 << point - 1).view(real)
        ends = (codes - 1) >= dtypes.max_code(fmt)
        return select(ends, codes << point | 1 << point - 1, codes << point).view(real)
    magnitude = codes & (dtypes.sign_bit(fmt) - 1)
    bits = (magnitude << (point - fmt.mantissa_bits)) + ((work.bias - fmt.bias) << point)
    # Subnormals: decode as if they had the implicit bit, then subtract the smallest normal.
    lowest = (bits + (1 << point)).view(real)
    lowest = lowest - fmt.smallest_normal if fmt.subnormals else lowest * 0.5
    values = select(magnitude < (1 << fmt.mantissa_bits), lowest, bits.view(real))
    if dtypes.has_nan_for_zero(fmt):
        values = select(codes.eq(dtypes.sign_bit(fmt)), math.nan, values)
    elif fmt.has_nan:
        values = select(magnitude > dtypes.max_code(fmt), math.nan, values)
    if fmt.has_infinity:
        values = select(magnitude.eq(dtypes.max_code(fmt) + 1), math.inf, values)
    if not fmt.signed:
        return values
    sign = (codes & dtypes.sign_bit(fmt)) << (work.bits - fmt.bits)
    return (values.view(codes.type) | sign).view(real)
