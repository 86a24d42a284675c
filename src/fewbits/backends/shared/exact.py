"""Elementwise functions that need no approximation. Most take floats and integers alike."""

from __future__ import annotations

import math

from fewbits.backends.shared.types import F64, I32, I64, MASK, sint, uint
from fewbits.backends.shared.values import V, absolute, maximum, minimum, select


def is_float(x: V) -> bool:
    return x.type.kind == "float"


def bits_of(x: V) -> V:
    return x.view(sint(x.type.bits))


def mantissa_bits(x: V) -> int:
    return 23 if x.type.bits == 32 else 52


def is_nan(x: V) -> V:
    return x.ne(x)


def is_infinite(x: V) -> V:
    return absolute(x).eq(math.inf) if is_float(x) else x.constant(0, MASK)


def is_finite(x: V) -> V:
    return absolute(x) < math.inf if is_float(x) else x.constant(1, MASK)


def sign_bit(x: V) -> V:
    return (bits_of(x) if is_float(x) else x) < 0


def copy_sign(x: V, y: V) -> V:
    sign = 1 << x.type.bits - 1
    return (bits_of(x) & ~sign | bits_of(y) & sign).view(x.type[1])


def magnitude(x: V) -> V:
    return absolute(x) if is_float(x) else select(x < 0, -x, x)


def sign(x: V) -> V:
    return select(is_nan(x), x, (x > 0).to(x.type[1]) - (x < 0).to(x.type[1]))


def heaviside(x: V, at_zero: V) -> V:
    return select(is_nan(x), x, select(x.eq(0), at_zero, (x > 0).to(x.type[1])))


def larger(a: V, b: V) -> V:
    """The greater of `a` and `b`, or NaN if either is NaN."""
    return select(is_nan(b), b, maximum(a, b))


def smaller(a: V, b: V) -> V:
    return select(is_nan(b), b, minimum(a, b))


def rint(x: V) -> V:
    """Round to the nearest integer, by adding 2^23 or 2^52, which leaves no room for a fraction."""
    if not is_float(x):
        return x
    size, whole = absolute(x), 2.0 ** mantissa_bits(x)
    return copy_sign(select(size < whole, size + whole - whole, size), x)


def floor(x: V) -> V:
    near = rint(x)
    return select(near > x, near - 1, near)


def ceil(x: V) -> V:
    return -floor(-x)


def trunc(x: V) -> V:
    return copy_sign(floor(absolute(x)), x) if is_float(x) else x


def fraction(x: V) -> V:
    return copy_sign(select(is_infinite(x), 0.0, x - trunc(x)), x)


def next_after(x: V, toward: V) -> V:
    """The neighbour of `x` in the direction of `toward`, in float32 or float64, as `x` is held."""
    step = select((x < toward) ^ sign_bit(x), bits_of(x) + 1, bits_of(x) - 1).view(x.type[1])
    is_zero = x.eq(0)
    smallest = x.constant(1, uint(x.type.bits)).view(x.type[1])
    step = select(is_zero, copy_sign(smallest, toward), step)
    return select(is_nan(x), x, select(x.eq(toward) | is_nan(toward), toward, step))


def flip_negatives(bits: V) -> V:
    """Map floats' bits to signed integers that sort as the floats do. It is its own inverse."""
    return bits ^ bits >> bits.type.bits - 1 & (1 << bits.type.bits - 1) - 1


def exponent(x: V) -> V:
    """The exponent that frexp gives, for a float64 that is not subnormal."""
    return select(is_finite(x) & x.ne(0), (bits_of(absolute(x)) >> 52) - 1022, 0).to(I32)


def ldexp(x: V, n: V) -> V:
    return x * (minimum(maximum(n, -400), 400).to(I64) + 1023 << 52).view(F64)


def _divisor(b: V) -> V:
    """`b`, with 1 in place of the integer divisors that can trap: 0, and -1 by overflow."""
    return select(b.eq(0) | (b.eq(-1) & (b < 0)), 1, b)


def fmod(a: V, b: V) -> V:
    """C's fmod. Floats are float32 values in float64, where long division by 26 bits is exact."""
    if not is_float(a):
        return a % _divisor(b)
    rest, size = absolute(a), absolute(b)
    for shift in range(260, -1, -26):
        step = size * 2.0**shift
        rest = select(rest < step, rest, rest - floor(rest / step) * step)
    return copy_sign(rest, a)


def _signs_differ(rest: V, b: V) -> V:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def remainder(a: V, b: V) -> V:
    rest = fmod(a, b)
    rest = select(_signs_differ(rest, b), rest + b, rest)
    return copy_sign(rest, b) if is_float(a) else rest


def floor_divide(a: V, b: V) -> V:
    rest = fmod(a, b)
    below = _signs_differ(rest, b).to(a.type[1])
    if is_float(a):
        return select(b.eq(0), a / b, copy_sign(rint((a - rest) / b) - below, a / b))
    return select(_divisor(b).eq(b), a // _divisor(b) - below, a * b)


def integer_power(base: V, power: V) -> V:
    """`base ** power`, wrapping on overflow. A negative power gives the reciprocal's whole part."""
    result, square = base.constant(1), base
    for bit in range(base.type.bits):
        result = select((power >> bit & 1).ne(0), result * square, result)
        square *= square
    return select((power < 0) & magnitude(base).ne(1), 0, result)
