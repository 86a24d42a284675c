"""Activation functions on float32, from polynomials, which need no library on any processor."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fewbits.calls import Activation, Matmul
from fewbits.formats import FLOAT64
from fewbits.lanes.types import F32, I32
from fewbits.lanes.values import Isa, V, absolute, maximum, minimum, select

_LN2_HIGH = 0.693359375  # few enough bits for its multiples to be exact
_ROUNDER = 1.5 * 2**23

# Phi(-z) = exp(-z^2 / 2) * t * P(t), with t = 1 / (1 + 0.3 z). P interpolates at the Chebyshev
# points of 0 <= z <= 15, beyond which Phi(-z) is zero in float32.
_NORMAL_TAIL = (
    *(0.11968775, 0.119550118, 0.110423197, 0.0774857708, 0.0988308408),
    *(-0.0844812815, 0.197921643, -0.232835482, 0.114402111, -0.0209846693),
)


def _polynomial(isa: Isa[V], x: V, coefficients: Sequence[float]) -> V:
    result = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = isa.multiply_add(result, x, coefficient)
    return result


def _decay(isa: Isa[V], x: V) -> V:
    """exp(-x) for x >= 0, as 2^-n * exp(r) with |r| <= ln(2) / 2."""
    x = minimum(x, 120.0)
    shifted = x * math.log2(math.e) + _ROUNDER
    n = shifted - _ROUNDER
    r = isa.multiply_add(n, math.log(2) - _LN2_HIGH, n * _LN2_HIGH - x)
    series = _polynomial(isa, r, [1 / math.factorial(i) for i in range(8)])
    # n sits in the low bits of `shifted`. Going by way of 2^64 lets the result be subnormal.
    return series * ((127 + 64 - shifted.view(I32)) << 23).view(F32) * 2.0**-64


def _gated(z: V, tail: V) -> V:
    """z times a gate whose value at -|z| is `tail`. At minus infinity that is the limit, -0."""
    return maximum(z, -1e30) * select(z < 0.0, tail, 1.0 - tail)


def _logistic_tail(isa: Isa[V], x: V) -> V:
    small = _decay(isa, x)
    return small / (1.0 + small)


def _relu(isa: Isa[V], z: V) -> V:
    return maximum(z, 0.0)


def _silu(isa: Isa[V], z: V) -> V:
    return _gated(z, _logistic_tail(isa, absolute(z)))


def _gelu_tanh(isa: Isa[V], z: V) -> V:
    """(1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel."""
    twice_u = absolute(z) * _polynomial(
        isa, z * z, [c * math.sqrt(8 / math.pi) for c in (1, 0.044715)]
    )
    return _gated(z, _logistic_tail(isa, twice_u))


def _gelu(isa: Isa[V], z: V) -> V:
    t = 1.0 / isa.multiply_add(absolute(z), 0.3, 1.0)
    return _gated(z, t * _polynomial(isa, t, _NORMAL_TAIL) * _decay(isa, 0.5 * z * z))


def objections(call: Matmul) -> list[str]:
    """Why a kernel with these activations would refuse a product."""
    if call.accumulator == FLOAT64 and call.activation not in (None, "relu"):
        return [f"its {call.activation} is accurate only to float32"]
    return []


def activate(isa: Isa[V], name: Activation, z: V) -> V:
    return {"relu": _relu, "gelu": _gelu, "gelu_tanh": _gelu_tanh, "silu": _silu}[name](isa, z)
