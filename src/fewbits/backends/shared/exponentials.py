"""exp, log and the functions built on them, by Taylor series, as LLVM's own would call libm.

Arguments are float32 values. Held in float64, they have 29 bits to spare and nothing overflows, so
that plain formulas are accurate enough to round correctly to 16 bits.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable

from fewbits.backends.shared import exact
from fewbits.backends.shared.values import Isa, V, absolute, maximum, minimum, select

LN2, LOG2_E = math.log(2), math.log2(math.e)
_LN2_HIGH = 0.693359375  # few enough bits for its multiples to be exact
_LN2_LOW = -2.1219444005469058e-4


def is_wide(x: V) -> bool:
    return x.type.bits == 64


def polynomial(isa: Isa[V], x: V, coefficients: Iterable[float]) -> V:
    """A polynomial in `x` by Horner's rule. The constant term is the first coefficient."""
    *rest, last = coefficients
    result = x.constant(last)
    for coefficient in reversed(rest):
        result = isa.multiply_add(result, x, coefficient)
    return result


def _nearest(isa: Isa[V], x: V, factor: float) -> tuple[V, V]:
    """The integer nearest to `x * factor`: as a float, and in the low bits of an integer."""
    rounder = 1.5 * 2.0 ** exact.mantissa_bits(x)
    shifted = isa.multiply_add(x, factor, rounder)
    return shifted - rounder, exact.bits_of(shifted)


def _two_to(n: V, like: V) -> V:
    """2^n in the float type of `like`. Only the low bits of `n` matter."""
    return (n + (1023 if is_wide(like) else 127) << exact.mantissa_bits(like)).view(like.type[1])


def _small_expm1(isa: Isa[V], r: V) -> V:
    """exp(r) - 1, for |r| <= ln(2) / 2."""
    terms = (1 / math.factorial(i) for i in range(2, 14 if is_wide(r) else 8))
    return isa.multiply_add(r * r, polynomial(isa, r, terms), r)


def _reduce_range(isa: Isa[V], x: V) -> tuple[V, V]:
    """The integer n and the remainder r for which x = n * ln(2) + r."""
    whole, n = _nearest(isa, x, LOG2_E)
    return n, isa.multiply_add(whole, -_LN2_LOW, isa.multiply_add(whole, -_LN2_HIGH, x))


def _scaled_exp(isa: Isa[V], x: V, n: V, r: V) -> V:
    """2^n * exp(r). `x` is the argument before it was clamped, which may be infinite."""
    near_one = _small_expm1(isa, r) + 1.0
    if is_wide(x):
        return select(exact.is_infinite(x), maximum(x, 0.0), near_one * _two_to(n, x))
    half = n >> 1  # two steps reach the subnormals, and infinity
    return near_one * _two_to(half, x) * _two_to(n - half, x)


def _clamped(x: V, limit: float) -> V:
    return minimum(maximum(x, -limit), limit)


def exp(isa: Isa[V], x: V) -> V:
    return _scaled_exp(isa, x, *_reduce_range(isa, _clamped(x, 700.0 if is_wide(x) else 120.0)))


def exp2(isa: Isa[V], x: V) -> V:
    clamped = _clamped(x, 1000.0 if is_wide(x) else 170.0)
    whole, n = _nearest(isa, clamped, 1.0)
    return _scaled_exp(isa, x, n, (clamped - whole) * LN2)


def decay(isa: Isa[V], x: V, least: float = -120.0) -> V:
    """exp(x) for x <= 0, in fewer steps than `exp`. In float32, x is clamped at `least`."""
    if is_wide(x):
        return exp(isa, x)
    n, r = _reduce_range(isa, maximum(x, least))
    series = polynomial(isa, r, (2.0**-64 / math.factorial(i) for i in range(8)))
    return series * _two_to(n + 64, x)  # by way of 2^64, the result may be subnormal


def expm1(isa: Isa[V], x: V) -> V:
    """exp(x) - 1. In float32 it is right only for x up to 80."""
    n, r = _reduce_range(isa, _clamped(x, 700.0 if is_wide(x) else 80.0))
    power = _two_to(n, x)
    return select(
        x.eq(0) | x.eq(math.inf), x, isa.multiply_add(power, _small_expm1(isa, r), power - 1.0)
    )


def _log_parts(isa: Isa[V], x: V) -> tuple[V, V]:
    """n and ln(m), where x = 2^n * m and m is within a factor of sqrt(2) of 1."""
    point, tiny = exact.mantissa_bits(x), x < 2.0**-126
    bits = exact.bits_of(x if is_wide(x) else select(tiny, x * 2.0**32, x))
    n = bits - int.from_bytes(struct.pack(">d" if is_wide(x) else ">f", math.sqrt(0.5))) >> point
    m, whole = (bits - (n << point)).view(x.type[1]), n.to(x.type[1])
    s = (m - 1.0) / (m + 1.0)  # ln(m) = 2 * artanh(s)
    tail = polynomial(isa, s * s, (2 / i for i in range(3, 23 if is_wide(x) else 11, 2)))
    # 2s = (m - 1) - s * (m - 1), whose first term is exact.
    log = isa.multiply_add(s, isa.multiply_add(s * s, tail, 1.0 - m), m - 1.0)
    return whole if is_wide(x) else select(tiny, whole - 32.0, whole), log


def _logarithm(x: V, regular: V) -> V:
    special = select(x.eq(0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & exact.is_finite(x), regular, special)


def log(isa: Isa[V], x: V) -> V:
    n, rest = _log_parts(isa, x)
    return _logarithm(x, isa.multiply_add(n, _LN2_HIGH, isa.multiply_add(n, _LN2_LOW, rest)))


def log2(isa: Isa[V], x: V) -> V:
    n, rest = _log_parts(isa, x)
    return _logarithm(x, isa.multiply_add(rest, LOG2_E, n))


def log1p(isa: Isa[V], x: V) -> V:
    """ln(1 + x), with a correction term for what the sum 1 + x rounded away."""
    total = x + 1.0
    lost = select(exact.is_finite(total) & (total > 0.0), (x - (total - 1.0)) / total, 0.0)
    return select(x.eq(0), x, log(isa, total) + lost)


def log_add_exp(isa: Isa[V], a: V, b: V, unit: float = 1.0) -> V:
    """logaddexp of `a` and `b`, in the base whose natural logarithm is `unit`."""
    gap = select(a.eq(b), 0.0, absolute(a - b))
    return exact.larger(a, b) + log1p(isa, exp(isa, gap * -unit)) * (1 / unit)


def power(isa: Isa[V], x: V, y: V) -> V:
    size = absolute(x)
    is_one = y.eq(0) | (size.eq(1) & ~exact.is_nan(y)) | x.eq(1)
    result = exp2(isa, select(is_one, 0.0, y * log2(isa, size)))
    whole, even = exact.floor(y).eq(y), exact.floor(y * 0.5).eq(y * 0.5)
    result = select(exact.sign_bit(x) & whole & ~even, -result, result)
    return select((x < 0.0) & exact.is_finite(x) & ~whole, math.nan, result)


def cbrt(isa: Isa[V], x: V) -> V:
    return exact.copy_sign(exp2(isa, log2(isa, absolute(x)) / 3.0), x)


def hypot(isa: Isa[V], a: V, b: V) -> V:
    return select(exact.is_infinite(a) | exact.is_infinite(b), math.inf, (a * a + b * b).sqrt())


def sinh(isa: Isa[V], x: V) -> V:
    t = expm1(isa, absolute(x))
    return select(exact.is_infinite(x), x, exact.copy_sign((t + t / (t + 1.0)) * 0.5, x))


def cosh(isa: Isa[V], x: V) -> V:
    t = exp(isa, absolute(x))
    return (t + 1.0 / t) * 0.5


def tanh(isa: Isa[V], x: V) -> V:
    t = expm1(isa, minimum(absolute(x), 30.0) * 2.0)
    return exact.copy_sign(t / (t + 2.0), x)


def arcsinh(isa: Isa[V], x: V) -> V:
    result = log1p(isa, absolute(x) + x * x / ((x * x + 1.0).sqrt() + 1.0))
    return select(exact.is_infinite(x), x, exact.copy_sign(result, x))


def arccosh(isa: Isa[V], x: V) -> V:
    t = x - 1.0
    return select(x < 1.0, math.nan, log1p(isa, t + (t * (t + 2.0)).sqrt()))


def arctanh(isa: Isa[V], x: V) -> V:
    size = absolute(x)
    return exact.copy_sign(log1p(isa, 2.0 * size / (1.0 - size)) * 0.5, x)


def bessel(isa: Isa[V], x: V, order: int = 0) -> V:
    """I0 or I1, by its series of positive terms. Past 100, float32 has overflowed."""
    quarter, total = minimum(x * x, 1e4) * 0.25, x.constant(1.0)
    for k in range(110, 0, -1):
        total = isa.multiply_add(total, quarter * (1 / (k * (k + order))), 1.0)
    if order:
        return total * x * 0.5
    return select(exact.is_infinite(x), math.inf, total)
