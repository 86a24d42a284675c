"""The elementwise functions that NumPy lacks, or gets wrong in a corner. All take float64."""

from __future__ import annotations

import math

import numpy as np

from fewbits.backends.reference.numbers import Values

erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def sigmoid(z: Values) -> Values:
    return np.asarray(1 / (1 + np.exp(-z)))


def _gated(z: Values, gate: Values) -> Values:
    """`z * gate`. Near zero the gate rounds to 1/2, so it is nudged to break ties correctly."""
    gate = np.where(gate == 0.5, 0.5 + np.sign(z) * 2.0**-53, gate)
    return np.where(z == -np.inf, -0.0, z * gate)


def silu(z: Values) -> Values:
    return _gated(z, sigmoid(z))


def gelu(z: Values) -> Values:
    return _gated(z, _erfc(-z / math.sqrt(2)) / 2)


def gelu_tanh(z: Values) -> Values:
    return _gated(z, sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)))


def sinc(x: Values) -> Values:
    near = np.rint(x)
    sine = np.sin(np.pi * (x - near)) * (1 - 2 * (near % 2))
    return np.where(x == 0, 1, sine / (np.pi * x) + 0.0)


def i0(x: Values) -> Values:
    return np.where(np.isinf(x), np.inf, np.i0(x))


def i1(x: Values) -> Values:
    """By the midpoint rule, which converges geometrically for a periodic integrand."""
    cosines = np.cos(np.linspace(0, np.pi, 256, endpoint=False) + np.pi / 512)
    mean: Values = sum(np.sinh(x * c) * c / 256 for c in cosines)  # type: ignore[assignment]
    return mean


def integer_power(base: Values, power: Values) -> Values:
    result = np.power(base, np.where(power < 0, power & 1, power))
    return np.where((power < 0) & (abs(base) != 1), 0, result)


def flip_negatives(bits: Values) -> Values:
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
