"""Activation functions, and erf.

Most are z times a *gate*, a function that rises from 0 to 1. A gate is computed from its tail, its
value at -|z|, which is small and so suffers no cancellation.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from fewbits.backends.shared.exact import copy_sign
from fewbits.backends.shared.exponentials import decay, is_wide, polynomial
from fewbits.backends.shared.values import Isa, V, absolute, maximum, minimum, select

# Phi(-z) = exp(-z^2 / 2) * t * P(t), with t = 1 / (1 + 0.3 z). P interpolates at the Chebyshev
# points of 0 <= z <= 15, beyond which Phi(-z) is zero in float32.
_NORMAL_TAIL = (
    *(0.11968775, 0.119550118, 0.110423197, 0.0774857708, 0.0988308408),
    *(-0.0844812815, 0.197921643, -0.232835482, 0.114402111, -0.0209846693),
)
_MIDDLE, _RADIUS = 13 / 22, 9 / 22  # of t's range


@cache
def _wide_normal_tail() -> list[float]:
    """The coefficients of P for float64, in powers of (t - _MIDDLE) / _RADIUS."""

    def exact(u: float) -> float:
        t = _MIDDLE + _RADIUS * u
        z = (1 / t - 1) / 0.3 / math.sqrt(2)
        return math.erfc(z) * math.exp(z * z) / (2 * t)

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(exact), 19)
    return list(map(float, np.polynomial.chebyshev.cheb2poly(series)))


def _normal_tail(isa: Isa[V], magnitude: V) -> V:
    if is_wide(magnitude):
        t = 1.0 / isa.multiply_add(minimum(magnitude, 15.0), 0.3, 1.0)
        series = polynomial(isa, (t - _MIDDLE) * (1 / _RADIUS), _wide_normal_tail())
    else:
        t = 1.0 / isa.multiply_add(magnitude, 0.3, 1.0)
        series = polynomial(isa, t, _NORMAL_TAIL)
    return t * series * decay(isa, -0.5 * magnitude * magnitude)


def _logistic_tail(isa: Isa[V], magnitude: V) -> V:
    small = decay(isa, -magnitude)
    return small / (1.0 + small)


def _gate(z: V, tail: V) -> V:
    """A gate's value at z, given `tail`, its value at -|z|."""
    return select(z < 0.0, tail, 1.0 - tail)


def _gated(z: V, tail: V) -> V:
    """z times its gate. At minus infinity the result is the limit, -0, and not NaN."""
    if is_wide(z):  # half of a subnormal may be a tie, which the gate's slope must break
        tail = select(absolute(z) < 2.0**-36, 0.5 - 2.0**-40, tail)
    return maximum(z, -1e30) * _gate(z, tail)


def sigmoid(isa: Isa[V], z: V) -> V:
    return _gate(z, _logistic_tail(isa, absolute(z)))


def silu(isa: Isa[V], z: V) -> V:
    return _gated(z, _logistic_tail(isa, absolute(z)))


def gelu_tanh(isa: Isa[V], z: V) -> V:
    """GELU's tanh approximation, whose gate (1 + tanh(u)) / 2 is computed as sigmoid(2u)."""
    slope = polynomial(isa, z * z, [c * math.sqrt(8 / math.pi) for c in (1, 0.044715)])
    return _gated(z, _logistic_tail(isa, absolute(z) * slope))


def gelu(isa: Isa[V], z: V) -> V:
    return _gated(z, _normal_tail(isa, absolute(z)))


def erf(isa: Isa[V], x: V) -> V:
    magnitude = absolute(x)
    count = 18 if is_wide(x) else 11
    gain = 2 / math.sqrt(math.pi)
    terms = ((-1) ** k * gain / math.factorial(k) / (2 * k + 1) for k in range(count))
    far = 1.0 - 2.0 * _normal_tail(isa, magnitude * math.sqrt(2))
    return select(magnitude < 1.0, x * polynomial(isa, x * x, terms), copy_sign(far, x))
