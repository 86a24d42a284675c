"""Expected values from gfloat, ml_dtypes and exact fractions. Nothing here uses fewbits."""

import math
from fractions import Fraction

import gfloat
import ml_dtypes
import numpy as np
from codes import codes_of, dequantized, packed_codes, raw_codes, rounded_to_int8, spread  # noqa: F401

MODES = {
    "nearest": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}


def info(exponent, mantissa, bias, specials, signed=True):
    return gfloat.FormatInfo(
        name=f"e{exponent}m{mantissa}",
        k=signed + exponent + mantissa,
        precision=mantissa + 1,
        bias=bias,
        is_signed=signed,
        domain=gfloat.Domain.Extended if specials == "ieee" else gfloat.Domain.Finite,
        has_nz=signed and specials != "fnuz",
        num_high_nans={"ieee": 2**mantissa - 1, "fn": 1}.get(specials, 0),
        has_subnormals=True,
        is_twos_complement=False,
    )


INFOS = {
    "float64": info(11, 52, 1023, "ieee"),
    "float32": info(8, 23, 127, "ieee"),
    "bfloat16": info(8, 7, 127, "ieee"),
    "float16": info(5, 10, 15, "ieee"),
    "float8_e4m3fn": info(4, 3, 7, "fn"),
    "float8_e5m2": info(5, 2, 15, "ieee"),
    "float8_e4m3": info(4, 3, 7, "ieee"),
    "float8_e3m4": info(3, 4, 3, "ieee"),
    "float8_e4m3fnuz": info(4, 3, 8, "fnuz"),
    "float8_e5m2fnuz": info(5, 2, 16, "fnuz"),
    "float8_e4m3b11fnuz": info(4, 3, 11, "fnuz"),
    "float8_e5m3fnu": info(5, 3, 15, "fn", signed=False),
    "float6_e2m3fn": info(2, 3, 1, "none"),
    "float6_e3m2fn": info(3, 2, 3, "none"),
    "float4_e2m1fn": info(2, 1, 1, "none"),
}
E8M0 = "float8_e8m0fnu"
FLOATS = [name for name in [*INFOS, E8M0] if hasattr(ml_dtypes, name) or hasattr(np, name)]
NARROW = [name for name in FLOATS if name not in ("float64", "float32")]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def wide(x):
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(np.float64)


def every_code(name):
    dtype = np.dtype(name)
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)


def boundaries(fi, carrier):
    """Each value and midpoint of a format with both its neighbours, and the special values."""
    rng = np.random.default_rng(1)
    top = 2 ** (fi.k - fi.is_signed)
    if fi.k <= 16:
        codes = np.arange(top)
    else:
        codes = np.concatenate(
            [
                np.arange(99),
                rng.integers(0, top, 9999),
                top - 2**fi.tSignificandBits - np.arange(1, 99),
            ]
        )
    with np.errstate(all="ignore"):
        values = gfloat.decode_ndarray(fi, codes)
        values = values[np.isfinite(values)]
        steps = np.ldexp(1.0, np.frexp(np.maximum(values, fi.smallest_normal))[1] - fi.precision)
        own = np.finfo(carrier)
        extremes = [np.inf, np.nan, own.max, own.smallest_normal, own.smallest_subnormal]
        points = [values, values + steps / 2, [fi.max + steps.max(), fi.max * 3], extremes]
        points = np.concatenate(points).astype(carrier)
        near = [np.nextafter(points, carrier(side)) for side in (0, np.inf)]
    points = np.concatenate([points, *near])
    return np.concatenate([points, -points])


def rounded(fi, x, mode="nearest", saturate=None):
    """gfloat's result, plus our rules for the inputs on which gfloat raises or is silent."""
    x, has_nan = wide(x), fi.num_nans > 0
    saturate = (fi.k <= 8 if saturate is None else saturate) or not has_nan
    with np.errstate(all="ignore"):
        result = gfloat.round_ndarray(fi, x if fi.is_signed else np.abs(x), MODES[mode], saturate)
    if not fi.is_signed:
        result = np.where(x < 0, np.nan, result)
    return result if has_nan else np.where(np.isnan(x), fi.max, result)


def round_fraction(value, mode):
    """An exact number rounded to an integer."""
    half = Fraction(1, 2)
    return {
        "nearest": round,
        "nearest_away": lambda v: math.trunc(v + (half if v > 0 else -half)),
        "toward_zero": math.trunc,
        "up": math.ceil,
        "down": math.floor,
    }[mode](Fraction(value))


def assert_same(actual, expected, inputs=None):
    """Equal values and equal signs of zero. All NaNs are alike."""
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape
    same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    wrong = ~(same | (np.isnan(actual) & np.isnan(expected)))
    shown = None if inputs is None else wide(inputs)[wrong][:5]
    assert not wrong.any(), (wrong.sum(), shown, actual[wrong][:5], expected[wrong][:5])
