"""Each function of one argument in float64 and in mpmath. Nothing here uses fewbits."""

import math
from fractions import Fraction
from functools import cache

import mpmath as mp
import numpy as np
import oracles

erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


def _logistic(z, exp=np.exp):
    return 1 / (1 + exp(-z))


def _cubic(z, sqrt=np.sqrt, pi=np.pi, number=float):
    return sqrt(8 / pi) * (z + number("0.044715") * z**3)


def _gated(gate):
    return lambda z: np.where(z == -np.inf, -0.0, z * gate(z))


def _sinc(x):
    return np.where(x == 0, 1, np.where(np.isfinite(x) & (x == np.rint(x)), 0, np.sinc(x)))


_SAME = "sqrt exp expm1 log log10 log1p sin cos tan sinh cosh tanh"
UNARY = {
    **{name: (getattr(np, name), getattr(mp, name)) for name in _SAME.split()},
    **{
        f"arc{n}": (getattr(np, f"arc{n}"), getattr(mp, f"a{n}"))
        for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "square": (np.square, lambda x: x * x),
    "reciprocal": (np.reciprocal, lambda x: 1 / x),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x)),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "exp2": (np.exp2, lambda x: 2**x),
    "log2": (
        np.log2,
        lambda x: mp.log(x, 2) if mp.frexp(x)[0] != 0.5 else mp.mpf(mp.frexp(x)[1] - 1),
    ),
    "deg2rad": (np.deg2rad, mp.radians),
    "rad2deg": (np.rad2deg, mp.degrees),
    "angle": (np.angle, mp.arg),
    "sinc": (_sinc, mp.sincpi),
    "i0": (lambda x: np.where(np.isinf(x), np.inf, np.i0(x)), lambda x: mp.besseli(0, x)),
    "erf": (erf, mp.erf),
    "sigmoid": (_logistic, lambda z: _logistic(z, mp.exp)),
    "silu": (_gated(_logistic), lambda z: z * _logistic(z, mp.exp)),
    "gelu": (_gated(lambda z: erfc(-z / math.sqrt(2)) / 2), lambda z: z * mp.ncdf(z)),
    "gelu_tanh": (
        _gated(lambda z: _logistic(_cubic(z))),
        lambda z: z * _logistic(_cubic(z, mp.sqrt, mp.pi, mp.mpf), mp.exp),
    ),
}
# Those whose float64 results are exact.
EXACT = "negative positive conjugate absolute fabs sign rint floor ceil trunc"
UNARY |= {name: (getattr(np, name), None) for name in EXACT.split()}
UNARY["relu"] = (lambda x: np.where(x < 0, 0, x), None)


def stored(fi, values):
    """As a computed result is: 8 bits or fewer saturate finite overflow alone."""
    return np.where(
        np.isinf(values), oracles.rounded(fi, values, saturate=False), oracles.rounded(fi, values)
    )


def _rounded_to_odd(value):
    """A float64 that any narrower format rounds as it would `value`."""
    sign, mantissa, exponent, bits = value._mpf_
    excess = max(bits - 50, 0)
    kept = mantissa >> excess | (mantissa % (1 << excess) != 0)
    return (-1) ** sign * float(kept * Fraction(2) ** (exponent + excess))


@cache
def correctly_rounded(name, dtype):
    """For every code. float64 decides, unless it is within 2^-36 of a boundary."""
    (rough, exact), fi, x = (
        UNARY[name],
        oracles.INFOS[dtype],
        oracles.wide(oracles.every_code(dtype)),
    )
    with np.errstate(all="ignore"), mp.workprec(400):
        values = np.array(rough(x), float)
        overflowed = np.isinf(values) & np.isfinite(x) & (abs(x) > 1)
        values[overflowed] = np.sign(values[overflowed]) * 1e300
        low, high = (stored(fi, values * (1 + side * 2.0**-36)) for side in (-1, 1))
        for i in np.flatnonzero((low != high) & ~np.isnan(low) & bool(exact)):
            values[i] = _rounded_to_odd(exact(mp.mpf(x[i])))
    return stored(fi, values)
