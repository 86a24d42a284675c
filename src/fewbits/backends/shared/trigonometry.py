"""Trigonometric functions of float32 values, computed in float64."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache

from fewbits.backends.shared.exact import copy_sign, is_finite, is_nan, sign_bit
from fewbits.backends.shared.exponentials import polynomial
from fewbits.backends.shared.types import I64
from fewbits.backends.shared.values import Isa, V, absolute, maximum, minimum, select

# Range reduction multiplies by 2/pi in pieces, each so short that its product with a float32 is
# exact. Nine reach 50 bits past the worst cancellation, of 30 bits, for arguments up to 2^128.
_PIECE_BITS, _PIECES = 24, 9


@cache
def _two_over_pi() -> list[float]:
    """2/pi as a sum of `_PIECES` floats, computed in integers from Machin's formula."""
    one = 1 << _PIECE_BITS * (_PIECES + 1)

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(60))

    ratio = 2 * one * one // (16 * arccot(5) - 4 * arccot(239))
    shifts = range(_PIECE_BITS * _PIECES, 0, -_PIECE_BITS)
    return [((ratio >> shift) % 2**_PIECE_BITS << shift) / one for shift in shifts]


def _sine_and_cosine(isa: Isa[V], quarters: Iterable[V]) -> tuple[V, V]:
    """sin and cos of a sum of quarter turns, each of at most 48 bits. Whole turns drop exactly."""
    quadrant = rest = None
    for part in quarters:
        part = select(part < 2.0**53, part - (part + 1.5 * 2**54 - 1.5 * 2**54), 0.0)
        rest = part if rest is None else rest + part
        shifted = rest + 1.5 * 2**52
        rest -= shifted - 1.5 * 2**52
        quadrant = shifted.view(I64) if quadrant is None else quadrant + shifted.view(I64)
    assert rest is not None
    assert quadrant is not None
    r = rest * (math.pi / 2)
    cosine = polynomial(isa, r * r, ((-1) ** k / math.factorial(2 * k) for k in range(9)))
    sine = r * polynomial(isa, r * r, ((-1) ** k / math.factorial(2 * k + 1) for k in range(9)))
    turned, opposite = (quadrant & 1).ne(0), (quadrant & 2).ne(0)
    sine, cosine = select(turned, cosine, sine), select(turned, -sine, cosine)
    return select(opposite, -sine, sine), select(opposite, -cosine, cosine)


def _of_radians(isa: Isa[V], x: V) -> tuple[V, V]:
    sine, cosine = _sine_and_cosine(isa, (absolute(x) * piece for piece in _two_over_pi()))
    sine = select(sign_bit(x), -sine, sine)
    return select(is_finite(x), sine, math.nan), select(is_finite(x), cosine, math.nan)


def sin(isa: Isa[V], x: V) -> V:
    return _of_radians(isa, x)[0]


def cos(isa: Isa[V], x: V) -> V:
    return _of_radians(isa, x)[1]


def tan(isa: Isa[V], x: V) -> V:
    sine, cosine = _of_radians(isa, x)
    return sine / cosine


def sinc(isa: Isa[V], x: V) -> V:
    sine, _ = _sine_and_cosine(isa, [absolute(x) * 2.0])
    result = select(x.eq(0), 1.0, (sine + 0.0) / (absolute(x) * math.pi))
    return select(is_finite(x), result, math.nan)


def arctan2(isa: Isa[V], y: V, x: V) -> V:
    rise, run = absolute(y), absolute(x)
    t = select(rise.eq(run), minimum(rise * 2.0**500, 1.0), minimum(rise, run) / maximum(rise, run))
    for _ in range(2):  # halve the angle
        t = t / ((t * t + 1.0).sqrt() + 1.0)
    angle = t * polynomial(isa, t * t, (4 * (-1) ** k / (2 * k + 1) for k in range(11)))
    angle = select(rise > run, math.pi / 2 - angle, angle)
    angle = select(sign_bit(x), math.pi - angle, angle)
    return select(is_nan(x), x, copy_sign(angle, y))


def _other_side(x: V) -> V:
    return ((1.0 - x) * (1.0 + x)).sqrt()


def arcsin(isa: Isa[V], x: V) -> V:
    return arctan2(isa, x, _other_side(x))


def arccos(isa: Isa[V], x: V) -> V:
    return arctan2(isa, _other_side(x), x)
