"""Activation functions on float32 vectors, from polynomials: LLVM's own would call libm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fewbits.calls import Activation
from fewbits.cpu.primitives import multiply_add
from fewbits.jit.compiler import Target
from fewbits.jit.ir import F32, I32, Value, maximum, minimum, select

_LN2_HIGH = 0.693359375  # few enough bits for its multiples to be exact
_ROUNDER = 1.5 * 2**23

# Phi(-z) = exp(-z^2 / 2) * t * P(t), with t = 1 / (1 + 0.3 z). P interpolates at the Chebyshev
# points of 0 <= z <= 15, beyond which Phi(-z) is zero in float32.
_NORMAL_TAIL = (
    *(0.11968775, 0.119550118, 0.110423197, 0.0774857708, 0.0988308408),
    *(-0.0844812815, 0.197921643, -0.232835482, 0.114402111, -0.0209846693),
)


def _polynomial(target: Target, x: Value, coefficients: Sequence[float]) -> Value:
    result = x.f.value(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(target, result, x, coefficient)
    return result


def _decay(target: Target, x: Value) -> Value:
    """exp(-x) for x >= 0, as 2^-n * exp(r) with |r| <= ln(2) / 2."""
    x = minimum(x, 120.0)
    shifted = x * math.log2(math.e) + _ROUNDER
    n = shifted - _ROUNDER
    r = multiply_add(target, n, math.log(2) - _LN2_HIGH, n * _LN2_HIGH - x)
    series = _polynomial(target, r, [1 / math.factorial(i) for i in range(8)])
    # n sits in the low bits of `shifted`. Going by way of 2^64 lets the result be subnormal.
    return series * ((127 + 64 - shifted.view(I32)) << 23).view(F32) * 2.0**-64


def _gated(z: Value, tail: Value) -> Value:
    """z times a gate whose value at -|z| is `tail`. At minus infinity that is the limit, -0."""
    return maximum(z, -1e30) * select(z < 0.0, tail, 1.0 - tail)


def _logistic_tail(target: Target, x: Value) -> Value:
    small = _decay(target, x)
    return small / (1.0 + small)


def _relu(target: Target, z: Value) -> Value:
    return maximum(z, 0.0)


def _silu(target: Target, z: Value) -> Value:
    return _gated(z, _logistic_tail(target, abs(z)))


def _gelu_tanh(target: Target, z: Value) -> Value:
    """(1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel."""
    twice_u = abs(z) * _polynomial(
        target, z * z, [c * math.sqrt(8 / math.pi) for c in (1, 0.044715)]
    )
    return _gated(z, _logistic_tail(target, twice_u))


def _gelu(target: Target, z: Value) -> Value:
    t = 1.0 / multiply_add(target, abs(z), 0.3, 1.0)
    return _gated(z, t * _polynomial(target, t, _NORMAL_TAIL) * _decay(target, 0.5 * z * z))


ACTIVATIONS: dict[Activation, Callable[[Target, Value], Value]] = {
    "relu": _relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
}
