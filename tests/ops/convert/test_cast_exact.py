"""Casts against gfloat, ml_dtypes and exact fractions, on every back end."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import oracles
import pytest
from conftest import running_on
from oracles import (
    E8M0,
    FLOATS,
    INFOS,
    INTEGERS,
    MODES,
    NARROW,
    assert_same,
    boundaries,
    every_code,
    wide,
)

import fewbits as fb

pytestmark = pytest.mark.filterwarnings("ignore:.*has no NaN:RuntimeWarning")
GFLOATS = [name for name in FLOATS if name != E8M0]


def overflow_rules(name):
    return (True, False) if INFOS[name].num_nans else (False,)


@pytest.mark.sweep(at_most=9)
@pytest.mark.parametrize("carrier", [np.float32, np.float64])
@pytest.mark.parametrize("name", [name for name in GFLOATS if name != "float64"])
def test_every_midpoint_and_its_neighbours(backend, name, carrier):
    x = oracles.boundaries(INFOS[name], carrier)
    for mode in MODES:
        for saturate in overflow_rules(name):
            actual = fb.cast(x, name, rounding=mode, saturate=saturate)
            assert actual.dtype == name
            assert_same(actual, oracles.rounded(INFOS[name], x, mode, saturate), x)


@pytest.mark.sweep(at_most=4)
@pytest.mark.parametrize("source", NARROW)
def test_every_code_to_every_format(backend, source):
    """A kernel is a decoder and an encoder, so beyond 16 bits the modes take turns."""
    x, modes = every_code(source), list(MODES)
    for i, name in enumerate(GFLOATS, start=NARROW.index(source)):
        for mode in modes if x.itemsize == 2 else [modes[i % len(modes)]]:
            assert_same(fb.cast(x, name, rounding=mode), oracles.rounded(INFOS[name], x, mode), x)


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["float64", "float32", *NARROW])
def test_e8m0_follows_ml_dtypes(backend, source):
    if source in NARROW:
        x = every_code(source)
    else:
        x = oracles.boundaries(INFOS["bfloat16"], getattr(np, source))
        x = np.concatenate([x, x[np.abs(x) < 1e-36] / 8])
    with np.errstate(all="ignore"):
        exact = wide(x)
        # ml_dtypes itself goes through float32 in some releases, so give it what float32 holds.
        usable = (exact.astype(np.float32) == exact) | np.isnan(exact)
        expected = exact.astype(np.float32).astype(E8M0)
    assert_same(fb.cast(x, E8M0, saturate=False)[usable], expected[usable], x[usable])


def test_e8m0_in_the_other_modes(backend):
    x = np.array([1.5 - 2**-40, 3, 4, 1e-300, 1e300, np.inf])
    low, high = 2.0**-127, 2.0**127
    assert_same(fb.cast(x, "e8m0"), [1, 4, 4, low, high, high])
    assert_same(fb.cast(x, "e8m0", rounding="up"), [2, 4, 4, low, high, high])
    down = fb.cast(x, "e8m0", rounding="down", saturate=False)
    assert_same(down, [1, 2, 4, low, high, np.nan])


def test_float64_is_kept(backend):
    x = np.array([5e-324, -1.7976931348623157e308, np.pi, np.inf, np.nan, -0.0])
    assert_same(fb.cast(x, "float64", rounding="up"), x)
    assert_same(fb.cast(x, "float64", saturate=True), np.minimum(x, np.finfo(float).max))


def test_cases_that_other_tools_round_twice_or_overflow(backend):
    assert fb.cast(3 + 2**-7 + 2**-35, "bf16") == 3.015625
    assert fb.cast(2.125 + 2**-35, "e4m3fn") == 2.25
    assert fb.cast(np.float32(1.0625 + 2**-13), "e4m3fn") == 1.125
    assert_same(fb.cast([470, 7e4, np.inf], "e4m3fn"), [448] * 3)
    assert_same(fb.cast([470, 7e4, np.inf], "e5m2"), [448, 57344, 57344])
    assert np.isnan(fb.cast(np.uint8(0x80).view(ml_dtypes.float8_e4m3fnuz), "float32"))


def awkward_integers(dtype):
    """Ties of every float precision, and their neighbours, at every magnitude."""
    limits = np.iinfo(dtype)
    ties = [
        2**top + odd * 2 ** (top - precision)
        for top in range(64)
        for precision in (1, 2, 3, 4, 8, 11, 24, 53)
        for odd in (0, 1, 3)
        if top >= precision
    ]
    values = {s * (t + d) for t in [0, *ties, limits.max] for d in (-1, 0, 1) for s in (1, -1)}
    return np.array(sorted(v for v in values if limits.min <= v <= limits.max), dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["int64", "uint64", "int32"])
@pytest.mark.parametrize("name", ["float64", "float32", "bfloat16", "float8_e5m2"])
def test_integers_round_once(backend, source, name):
    x, fi = awkward_integers(source), INFOS[name]
    for mode in MODES:
        expected = []
        for value in x.tolist():
            step = 2 ** max(0, abs(value).bit_length() - fi.precision)
            expected.append(float(oracles.round_fraction(Fraction(value, step), mode) * step))
        assert_same(fb.cast(x, name, rounding=mode), np.clip(expected, -fi.max, fi.max), x)


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["int8", "uint16", "int64"])
def test_small_integers_to_every_format(backend, source):
    x = np.arange(-300, 300).astype(source)
    for name in GFLOATS:
        assert_same(fb.cast(x, name), oracles.rounded(INFOS[name], x), x)
    assert_same(fb.cast(x, E8M0), wide(x).astype(E8M0), x)


def test_booleans_are_zero_and_one(backend):
    x = np.array([0, 1, 2, 255], np.uint8).view(bool)
    assert fb.cast(x, "e2m1").tolist() == fb.cast(x, "int16").tolist() == [0, 1, 1, 1]


@pytest.mark.sweep(at_most=4)
@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("carrier", [np.float32, np.float64])
def test_floats_to_integers(backend, name, carrier):
    limits = np.iinfo(name)
    powers = 2.0 ** np.arange(-3, 66)
    points = np.concatenate([np.arange(0, 300, 0.25), powers, powers + 0.5, powers - 0.5, [1e-44]])
    points = points.astype(carrier)
    x = np.concatenate([points, *(np.nextafter(points, carrier(s)) for s in (0, np.inf))])
    x = np.concatenate([x, -x])
    for mode in MODES:
        exact = (oracles.round_fraction(value, mode) for value in x.tolist())
        expected = [min(max(value, limits.min), limits.max) for value in exact]
        assert fb.cast(x, name, rounding=mode).tolist() == expected
    specials = np.array([np.nan, np.inf, -np.inf], carrier)
    assert fb.cast(specials, name).tolist() == [0, limits.max, limits.min]


@pytest.mark.sweep
@pytest.mark.parametrize("source", INTEGERS)
def test_integers_clamp(backend, source):
    x = awkward_integers(source)
    for name in INTEGERS:
        limits = np.iinfo(name)
        assert fb.cast(x, name).tolist() == [
            min(max(v, limits.min), limits.max) for v in x.tolist()
        ]


@pytest.mark.sweep(at_most=6)
@pytest.mark.parametrize(
    ("exponent", "mantissa", "bias", "specials", "signed"),
    [
        (3, 1, 3, "ieee", True),
        (8, 10, 127, "ieee", True),
        (8, 3, 127, "fn", True),
        (8, 3, 140, "ieee", True),
        (4, 0, 7, "fn", True),
        (1, 2, 1, "none", True),
        (5, 6, 15, "fnuz", True),
        (5, 6, -3, "ieee", True),
        (4, 4, 7, "ieee", False),
        (11, 4, 1023, "ieee", True),
        (6, 22, 31, "ieee", True),
        (6, 23, 31, "ieee", True),
        (7, 30, 63, "ieee", True),
    ],
)
def test_round_to_user_formats(backend, exponent, mantissa, bias, specials, signed):
    fi = oracles.info(exponent, mantissa, bias, specials, signed)
    fmt = fb.Format(exponent, mantissa, bias=bias, specials=specials, signed=signed)
    assert (fmt.max, fmt.smallest_subnormal) == (fi.max, fi.smallest_subnormal)
    for carrier in (np.float32, np.float64):
        x = oracles.boundaries(fi, carrier)
        for mode, saturate in (("nearest", False), ("up", False), ("nearest_away", True)):
            actual = fb.round_to(x, fmt, rounding=mode, saturate=saturate)
            assert actual.dtype == carrier
            expected = oracles.rounded(fi, x, mode, saturate)
            stored = oracles.rounded(INFOS[carrier.__name__], expected, saturate=saturate)
            assert_same(actual, stored, x)


@pytest.mark.sweep
@pytest.mark.parametrize("name", NARROW)
def test_round_to_is_a_cast_there_and_back(backend, name):
    x = every_code("bfloat16").astype(np.float32)
    assert_same(fb.round_to(x, name), fb.cast(x, name), x)


@pytest.mark.parametrize("name", [name for name in FLOATS if np.dtype(name).itemsize == 1])
def test_decoding_by_byte_tables_keeps_every_value_in_its_place(name, rng):
    codes = rng.permutation(np.resize(every_code(name), 1024))
    with running_on("avx512-bf16-vbmi"):
        got = fb.cast(codes, "float32")
    wanted = codes.astype(np.float32)
    np.testing.assert_array_equal(got, wanted)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


@pytest.mark.sweep(at_most=6)
@pytest.mark.parametrize("name", [x for x in NARROW if x != E8M0])
def test_rounding_to_odd(backend, name):
    x = boundaries(INFOS[name], np.float32)
    x = x[np.isfinite(x) & ((x >= 0) | INFOS[name].is_signed)]
    inward, down, up = (
        oracles.rounded(INFOS[name], x, mode, True) for mode in ("toward_zero", "down", "up")
    )
    is_odd = inward.astype(name).view(f"u{np.dtype(name).itemsize}") % 2 == 1
    wanted = np.where(is_odd | (down == up), inward, np.where(x < 0, down, up))
    assert_same(fb.cast(x, name, rounding="odd", saturate=False), wanted, x)


def test_rounding_to_odd_integers_and_powers_of_two(backend):
    x = np.float32([-2.5, -2, -0.1, 0, 0.9, 1.5, 2.001, 126.5, 300])
    assert fb.cast(x, "int8", rounding="odd").tolist() == [-3, -2, -1, 0, 1, 1, 3, 127, 127]
    powers = fb.cast(np.float32([1, 1.1, 2, 2.1, 3.9]), E8M0, rounding="odd")
    assert powers.view(np.uint8).tolist() == [127, 127, 128, 129, 129]
