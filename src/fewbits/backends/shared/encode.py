"""Encoding values as codes, with one rounding.

Every path first finds the magnitude's code as if the exponent had no upper limit. Codes are in the
order of their values, so rounding up is adding 1, and overflow is a clamp.
"""

from __future__ import annotations

import math
import struct
from typing import Generic, NamedTuple

from fewbits.backends.shared import types
from fewbits.backends.shared.types import F16, F32, F64, I8, I64, MASK, U8, U32, U64, Type
from fewbits.backends.shared.values import Isa, V, absolute, maximum, minimum, select
from fewbits.formats import dtypes
from fewbits.formats.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, Format, Integer
from fewbits.formats.rounding import NOISE_BITS, NOISE_MIXER, Mode, Rounding, Saturation


def noise(index: V, key: V) -> V:
    """The `NOISE_BITS` random bits that round the elements at these row-major indices."""
    return random_word(index, key) >> (32 - NOISE_BITS)


def random_word(index: V, key: V) -> V:
    """32 random bits for each index, by the hash that `formats/rounding.py` specifies."""
    state = _mix(index.to(U32) ^ key.to(U32))
    return _mix(state + ((index >> 32).to(U32) + (key >> 32).to(U32)))


def _mix(state: V) -> V:
    for shift, multiplier in NOISE_MIXER:
        state = (state ^ state >> shift) * multiplier
    return state


def encode(isa: Isa[V], values: V, dtype: DType, rounding: Rounding, random: V | None = None) -> V:
    """Round floats or integers to codes. For a float `dtype`, integers must have 64 bits."""
    if isinstance(dtype, Integer):
        code_type = types.code_type(dtype)
        if values.type.kind == "float":
            return _float_to_integer(values, dtype, rounding.mode, random).to(code_type)
        return _clamp_integer(values, dtype).to(code_type)
    assert isinstance(dtype, Format)
    if values.type.kind != "float":
        parts = _integer_parts(values)
        magnitude = _round_parts(parts, dtype, rounding.mode, random)
        never = values.constant(0, MASK)
        return _finish(magnitude, parts.negative, never, never, dtype, rounding, values.ne(0))
    if not _covers_normals(_format_of(values), dtype):
        values = values.to(F64)
    native = _native(isa, values, dtype, rounding)
    return _encode_float(isa, values, dtype, rounding, random) if native is None else native


def _format_of(values: V) -> Format:
    return FLOAT32 if values.type.bits == 32 else FLOAT64


def _covers_normals(work: Format, fmt: Format) -> bool:
    """Whether every normal number of `fmt` is a normal number of `work`."""
    in_range = work.min_exponent <= fmt.min_exponent and fmt.max_exponent <= work.max_exponent
    return in_range and fmt.mantissa_bits <= work.mantissa_bits


def _native(isa: Isa[V], values: V, fmt: Format, rounding: Rounding) -> V | None:
    """Encode with the hardware's conversion, or None if that does not round as asked."""
    work = _format_of(values)
    if rounding.saturation == "none" and fmt == work:
        return values.view(types.code_type(fmt))
    if rounding == ("nearest", "none"):
        if fmt == FLOAT32:
            return values.to(F32).view(types.code_type(fmt))
        if fmt == FLOAT16 and work == FLOAT32 and isa.converts_half:
            return values.to(F16).view(types.code_type(fmt))
    return isa.encode(values, fmt, rounding)


def _storage(fmt: Format) -> Type:
    return types.uint(max(8, 1 << (fmt.bits - 1).bit_length()))


def _bits_of(number: float, work: Format) -> int:
    return int.from_bytes(struct.pack(">f" if work == FLOAT32 else ">d", number))


def _encode_float(isa: Isa[V], values: V, fmt: Format, rounding: Rounding, random: V | None) -> V:
    work = _format_of(values)
    bits = values.view(types.sint(work.bits))
    size = bits & (dtypes.sign_bit(work) - 1)
    negative = bits < 0
    dropped = work.mantissa_bits - fmt.mantissa_bits
    simple = rounding.mode == "nearest" and fmt.mantissa_bits > 0 and dropped > 1
    can_add_noise = fmt.mantissa_bits > 0 and 0 < dropped <= NOISE_BITS
    is_stochastic = rounding.mode == "stochastic" and can_add_noise
    if (simple or is_stochastic) and fmt.min_exponent == work.min_exponent:
        # In a truncation, such as bf16, the sign stays put and overflow carries into infinity.
        truncated = Format(work.exponent_bits, fmt.mantissa_bits)
        is_truncation = rounding.saturation == "none" and fmt == truncated
        wide = (bits if is_truncation else size).to(types.uint(work.bits))
        if is_stochastic and random is not None:
            magnitude = (wide + (random >> NOISE_BITS - dropped).to(wide.type)) >> dropped
        else:
            magnitude = (wide + ((1 << dropped - 1) - 1) + (wide >> dropped & 1)) >> dropped
        if is_truncation:
            return select(values.ne(values), dtypes.nan_code(fmt), magnitude).to(_storage(fmt))
    elif simple and fmt.max_exponent + 1 + dropped <= work.max_exponent:
        if fmt.bits <= 8:
            return _encode_byte(isa, values, fmt, rounding.saturation)
        magnitude = _round_by_adding(absolute(values), fmt, True).to(types.uint(work.bits))
    else:
        magnitude = _round_parts(_float_parts(size, negative, work), fmt, rounding.mode, random)
    infinity = _bits_of(math.inf, work)
    return _finish(magnitude, negative, size.eq(infinity), size > infinity, fmt, rounding, size > 0)


def _round_by_adding(size: V, fmt: Format, overflows: bool) -> V:
    """The code of a magnitude, rounded to nearest by adding a magic power of two.

    The sum's last place is the format's, so the adder does the rounding. What is too large gets the
    largest finite code or, if it `overflows`, the next.
    """
    work = _format_of(size)
    word, point = types.sint(work.bits), work.mantissa_bits
    dropped, last_step = point - fmt.mantissa_bits, 2.0 ** (fmt.max_exponent - fmt.mantissa_bits)
    clamped = minimum(size, fmt.max + last_step if overflows else fmt.max)
    binade = maximum((clamped.view(word) & -(1 << point)).view(size.type), fmt.smallest_normal)
    magic = binade * 2.0**dropped
    steps = (clamped + magic).view(word) - magic.view(word)
    return steps + ((binade.view(word) - _bits_of(fmt.smallest_normal, work)) >> dropped)


def _encode_byte(isa: Isa[V], values: V, fmt: Format, saturation: Saturation) -> V:
    """Round to nearest in a format of 8 bits or fewer.

    NaN survives as a huge code, so that it and the sign can be handled on bytes, four or eight
    times as many at once.
    """
    if saturation == "finite" and not fmt.has_infinity:  # x * 0 + x makes infinity NaN
        values, saturation = isa.multiply_add(values, 0.0, values), "all"
    size, word, top = absolute(values), types.sint(values.type.bits), dtypes.max_code(fmt)
    code = isa.saturate_to_bytes(_round_by_adding(size, fmt, saturation == "none"), U8)
    nan = code.eq(255)
    if saturation == "finite":
        code = select(size.eq(math.inf), top + 1, code)
    if not fmt.signed:
        return select(nan | (values < 0.0), dtypes.nan_code(fmt), code)
    negative = isa.saturate_to_bytes(values.view(word), I8) < 0
    if not fmt.has_negative_zero:
        negative &= code.ne(0)
    return select(nan, dtypes.nan_code(fmt), select(negative, code | dtypes.sign_bit(fmt), code))


class _Fields(NamedTuple, Generic[V]):
    """A value as significand * 2^(exponent - point)."""

    negative: V
    exponent: V
    significand: V
    point: int


def _float_parts(size: V, negative: V, work: Format) -> _Fields[V]:
    point = work.mantissa_bits
    biased = maximum(size >> point, 1)
    significand = (size - ((biased - 1) << point)).to(types.uint(work.bits))
    return _Fields(negative, biased - work.bias, significand, point)


def _integer_parts(values: V) -> _Fields[V]:
    negative = values < 0
    size = select(negative, -values, values).to(U64)
    zeros = (size | 1).leading_zeros()
    exponent = select(size.eq(0), FLOAT64.min_exponent, 63 - zeros.to(I64))
    return _Fields(negative, exponent, size << zeros, 63)


def _round_parts(parts: _Fields[V], fmt: Format, mode: Mode, random: V | None) -> V:
    """The magnitude's code, rounded in any mode by integer arithmetic, with no overflow check."""
    significand, word = parts.significand, parts.significand.type
    below = maximum(fmt.min_exponent - parts.exponent, 0)
    cut = (below + (parts.point - fmt.mantissa_bits)).to(word)
    inside, last = cut < word.bits, word.bits - 1
    kept = select(inside, significand >> minimum(cut, last), 0)
    # The dropped bits, aligned to the top of the word. Any that fall off the end set the last one.
    deep = significand >> minimum(cut - word.bits, last)
    sticky = (cut > word.bits) & significand.ne(0)
    aligned = significand << 1 << (last - minimum(cut, last))
    fraction = select(inside, aligned, deep | sticky.to(word))
    binade = maximum(parts.exponent - fmt.min_exponent, 0).to(word)
    code = kept + (binade << fmt.mantissa_bits)
    if not fmt.subnormals:  # as in ml_dtypes: no zero, so the codes start one up, and ties go up
        mode = "nearest_away" if mode == "nearest" else mode
    stored = code if fmt.subnormals else code - 1
    code += _rounds_away(stored, fraction, parts.negative, mode, random).to(word)
    return code if fmt.subnormals else maximum(code, 1) - 1


def _rounds_away(kept: V, fraction: V, negative: V, mode: Mode, random: V | None) -> V:
    """Whether to add 1 to `kept`. `fraction` holds the dropped bits, at the top of its word."""
    half = 1 << (fraction.type.bits - 1)
    if mode == "stochastic":
        assert random is not None
        leading = fraction >> (fraction.type.bits - NOISE_BITS)
        return leading + random.to(fraction.type) >= 1 << NOISE_BITS
    if mode == "nearest":
        return (fraction | (kept & 1)) > half
    if mode == "nearest_away":
        return fraction >= half
    if mode == "odd":
        return fraction.ne(0) & (kept & 1).eq(0)
    return fraction.ne(0) & _leads_from_zero(negative, mode)


def _leads_from_zero(negative: V, mode: Mode) -> V:
    """Whether a directed rounding mode goes away from zero, for values of this sign."""
    return {"up": ~negative, "down": negative}.get(mode, negative & 0)


def _finish(
    magnitude: V, negative: V, infinite: V, nan: V, fmt: Format, rounding: Rounding, nonzero: V
) -> V:
    """Apply the overflow rule, the sign and NaN to a rounded magnitude."""
    word, top = magnitude.type, dtypes.max_code(fmt)
    if rounding.saturation == "all":
        code = minimum(magnitude, top)
    elif rounding.saturation == "finite":
        code = select(infinite, top + 1, minimum(magnitude, top))
    elif rounding.mode in ("toward_zero", "up", "down", "odd"):
        overflows = infinite | _leads_from_zero(negative, rounding.mode)
        code = minimum(magnitude, overflows.to(word) + top)
    else:
        code = minimum(magnitude, top + 1)
    if not fmt.signed:
        nan |= negative & nonzero if fmt.subnormals else negative | ~nonzero
    else:
        signed = negative if fmt.has_negative_zero else negative & code.ne(0)
        code |= select(signed, code.constant(dtypes.sign_bit(fmt)), 0)
    return select(nan, dtypes.nan_code(fmt), code).to(_storage(fmt))


def _clamp_integer(values: V, dtype: Integer) -> V:
    source = Integer(values.type.bits, values.type.kind == "int")
    return minimum(maximum(values, max(dtype.min, source.min)), min(dtype.max, source.max))


def _float_to_integer(values: V, dtype: Integer, mode: Mode, random: V | None) -> V:
    work = _format_of(values)
    bits, whole = values.view(types.sint(work.bits)), 2.0**work.mantissa_bits
    # Seen as a format whose subnormals are the integers, this is an ordinary rounding.
    grid = Format(1, work.mantissa_bits, bias=1 - work.mantissa_bits, specials="none")
    size = minimum(bits & (dtypes.sign_bit(work) - 1), _bits_of(whole, work))
    rounded = _round_parts(_float_parts(size, bits < 0, work), grid, mode, random)
    rounded = rounded.to(bits.type).to(values.type)
    values = select(absolute(values) < whole, select(bits < 0, -rounded, rounded), values)
    # The float just past the type's maximum is exact, and the maximum itself may not be.
    too_big = values >= float(dtype.max + 1)
    safe = select(too_big | values.ne(values), 0.0, maximum(values, float(dtype.min)))
    kind = types.sint if dtype.signed or dtype.bits < 32 else types.uint
    result = kind(max(dtype.bits, 32))
    return select(too_big, dtype.max, safe.to(result))
