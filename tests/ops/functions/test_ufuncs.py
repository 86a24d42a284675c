"""Elementwise functions: their values, their types, and any shape."""

import itertools
import pickle

import functions
import numpy as np
import oracles
import pytest
import torch
from harness import guarded
from oracles import assert_same, every_code, wide

import fewbits as fb
from fewbits.ops.functions import ufuncs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SPECIAL = [
    0,
    -0.0,
    1,
    -1,
    2,
    -2,
    0.5,
    -0.5,
    3,
    -3,
    2.5,
    np.inf,
    -np.inf,
    np.nan,
    1e-40,
    3e38,
    -1e10,
    88,
]


def floats(rng, count):
    """Every combination of special values, then any bits, then ordinary numbers."""
    for grid in np.meshgrid(*[np.array(SPECIAL, np.float32)] * count):
        ordinary = rng.standard_normal(9000) * 2.0 ** rng.integers(-6, 7, 9000)
        anything = rng.integers(0, 2**32, 9000, np.uint32).view(np.float32)
        yield np.concatenate([grid.ravel(), anything, ordinary.astype(np.float32)])


def ulps(got, exact):
    near = exact.astype(np.float32)
    same = (got == near) | (np.isnan(got) & np.isnan(exact))
    return np.where(same, 0, np.nan_to_num(abs(got - exact) / np.spacing(abs(near)), nan=np.inf))


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_input_is_correctly_rounded(backend, dtype):
    x = every_code(dtype)
    for name in functions.UNARY:
        print(name)
        assert_same(getattr(fb, name)(x), functions.correctly_rounded(name, dtype), x)


@pytest.mark.quick("float8_e4m3fn")
@pytest.mark.parametrize("dtype", [name for name in oracles.NARROW[2:] if name != oracles.E8M0])
def test_every_narrower_input_is_correctly_rounded(dtype):
    x = every_code(dtype)
    for name in functions.UNARY:
        print(name)
        result = getattr(fb, name)(x)
        assert result.dtype == x.dtype
        assert_same(result, functions.correctly_rounded(name, dtype), x)


def test_every_power_of_two_is_correctly_rounded():
    x = every_code(oracles.E8M0)
    for name, (rough, _) in functions.UNARY.items():
        values = np.array(rough(wide(x)), float)
        if name in ("exp", "exp2", "expm1", "sinh", "cosh", "i0"):
            values = np.minimum(values, 1e300)
        fraction, exponent = np.frexp(values)
        nearest = np.exp2(np.clip(exponent - (fraction < 0.75), -127, 127))
        assert_same(
            getattr(fb, name)(x), np.where((values > 0) & np.isfinite(values), nearest, np.nan), x
        )


@pytest.mark.sweep(at_most=1)
def test_float32_is_within_its_bound(backend, rng):
    (x,) = floats(rng, 1)
    for name, (rough, approximated) in functions.UNARY.items():
        got, exact = getattr(fb, name)(x), np.array(rough(wide(x)), float)
        error = ulps(got, exact)
        if name in ("silu", "gelu", "gelu_tanh"):
            error[abs(got - exact) <= 2.0**-22 * abs(x)] = 0
        if name == "sinc":  # where NumPy's own is inaccurate
            error[abs(got - exact) <= 1e-15] = 0
        assert error.max() <= (3 if approximated else 0), (name, x[error.argmax()])


EXACT = "add subtract multiply divide fmod remainder floor_divide copysign heaviside nextafter"
PREDICATES = (
    "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"
)


@pytest.mark.sweep(at_most=1)
def test_functions_of_two_floats(backend, rng):
    a, b = floats(rng, 2)
    for name in [*EXACT.split(), *PREDICATES.split()]:
        print(name)
        by_way_of = wide if name == "floor_divide" else np.asarray
        assert_same(
            getattr(fb, name)(a, b), getattr(np, name)(by_way_of(a), by_way_of(b)).astype("f4"), a
        )
    for name in ("maximum", "minimum", "fmax", "fmin"):  # either zero will do
        np.testing.assert_array_equal(getattr(fb, name)(a, b), getattr(np, name)(wide(a), wide(b)))
    for name in ("power", "arctan2", "hypot", "logaddexp", "logaddexp2"):
        got, exact = getattr(fb, name)(a, b), getattr(np, name)(wide(a), wide(b))
        assert ulps(got, exact).max() <= 1, name
        assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all(), name
    n = rng.integers(-300, 300, a.size)
    assert_same(fb.ldexp(a, n), np.ldexp(a, n))
    for name in ("isnan", "isinf", "isfinite", "signbit", "logical_not"):
        assert (getattr(fb, name)(a) == getattr(np, name)(a))[
            ~np.isnan(a) | (name != "signbit")
        ].all()
    pairs = [
        (fb.modf(a), np.modf(a)),
        (fb.frexp(a), np.frexp(a)),
        (fb.divmod(a[-9000:], 0.75), np.divmod(a[-9000:], 0.75)),
    ]
    for got, wanted in (pair for both in pairs for pair in zip(*both, strict=True)):
        assert got.dtype == wanted.dtype
        assert_same(got, wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_arithmetic_on_every_pair_of_codes(backend, dtype):
    a, b, fi = every_code(dtype)[:, None], every_code(dtype), oracles.INFOS[dtype]
    for name in ("add", "subtract", "multiply", "divide"):
        assert_same(
            getattr(fb, name)(a, b), functions.stored(fi, getattr(np, name)(wide(a), wide(b)))
        )


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float4_e2m1fn"]
)
def test_neighbours(dtype):
    values = np.unique(wide(every_code(dtype)))
    x = values[np.isfinite(values)].astype(dtype)
    assert (wide(fb.nextafter(x[:-1], x[-1])) == wide(x[1:])).all()
    assert (wide(fb.nextafter(x[1:], x[0])) == wide(x[:-1])).all()
    positive = x[wide(x) >= 0]
    assert (wide(fb.spacing(positive[:-1])) == np.diff(wide(positive))).all()
    assert (wide(fb.spacing(fb.negative(positive[1:-1]))) == -np.diff(wide(positive))[1:]).all()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_integers_behave_as_in_numpy(backend, rng, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 2, 7], dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([edges, -edges])] * 2))
    for name in (
        "add",
        "subtract",
        "multiply",
        "floor_divide",
        "remainder",
        "fmod",
        "maximum",
        "less",
    ):
        np.testing.assert_array_equal(
            getattr(fb, name)(a, b), getattr(np, name)(a, b), name, strict=True
        )
    for name in ("negative", "absolute", "sign", "square"):
        np.testing.assert_array_equal(getattr(fb, name)(a), getattr(np, name)(a), name, strict=True)
    np.testing.assert_array_equal(fb.power(a, b & 127), a ** (b & 127), strict=True)
    assert fb.less(a, 1 << 40).tolist() == [n < 1 << 40 for n in a.tolist()]
    assert fb.power(np.array([2, 1, -1]), -3).tolist() == [0, 1, -1]


def test_integers_do_not_wrap_on_the_way_to_a_wider_result(backend):
    x, yes, huge = np.uint8([200]), np.array([True]), np.full(4, 2**62)
    assert fb.multiply(x, x, dtype="float32") == fb.square(x, out=np.zeros(1, "i4")) == 40000
    assert (fb.add(yes, yes, dtype="int32"), fb.add(x, 300, dtype="int16")) == (2, 500)
    assert fb.sum(huge, dtype="float64") == fb.cumsum(huge, dtype="float32")[-1] == 2.0**64
    assert fb.prod(huge, dtype="float64") == 2.0**248


PROMOTIONS = """
    bfloat16 float16 float32; float8_e4m3fn float8_e5m2 bfloat16; float8_e4m3fn float16 float16;
    float8_e4m3fn float4_e2m1fn float8_e4m3fn; float6_e2m3fn float6_e3m2fn float8_e4m3fn;
    float8_e4m3fn float8_e4m3 bfloat16; float8_e8m0fnu float8_e5m2 bfloat16;
    float8_e8m0fnu float16 float32; float4_e2m1fn int8 bfloat16; float16 uint8 float16;
    bfloat16 int16 float32; float16 int32 float64; float8_e5m2 bool float8_e5m2; int8 uint8 int16;
    uint64 int8 float64; bool uint8 uint8; bool bool bool
"""


@pytest.mark.parametrize("row", [row.split() for row in PROMOTIONS.split(";")], ids=" ".join)
def test_promotion(row):
    a, b = (np.ones(1, name) for name in row[:2])
    assert fb.multiply(a, b).dtype.name == fb.multiply(b, a).dtype.name == row[2]


def test_the_promoted_type_holds_both():
    with fb.use("reference"):
        for names in itertools.combinations(oracles.NARROW, 2):
            a, b = map(every_code, names)
            assert_same(fb.where(True, a, b[:1]), a)
            assert_same(fb.where(False, a[:1], b), b)


def test_numbers(backend):
    half = np.array([2**-10], np.float16)
    assert (fb.multiply(half, 1e5).tolist(), fb.multiply(half, 1e5).dtype) == ([97.625], np.float16)
    assert fb.add(fb.cast([1], "e2m1"), np.array([100], np.int8)).tolist() == [101]
    assert fb.log(np.float16(0.005340576171875)) == -5.23046875
    assert fb.add(half, np.float32(1)).dtype == np.float32
    assert fb.multiply(np.ones(1, "f4"), 2**60 + 2**36 + 1) == 2.0**60 + 2.0**37  # rounded once
    assert (fb.add(1, 2.5).dtype, fb.add(1, 2).dtype, fb.divide(np.ones(1, "i1"), 2).dtype) == (
        "f8",
        "i8",
        "bfloat16",
    )
    assert fb.multiply(fb.cast([3], "bf16"), 1 / 3 + 1e-5, dtype="float32") == np.float32(
        3
    ) * np.float32(1 / 3 + 1e-5)
    assert fb.add(half, 2.5, out=np.zeros(1, np.int8)) == 3


def test_where_clip_and_nan_to_num(backend):
    x = fb.cast([-np.inf, -2, np.nan, 0.5, np.inf], "e5m2", saturate=False)
    assert_same(fb.where(fb.greater(x, 0), x, 7), [7, 7, 7, 0.5, np.inf])
    assert_same(fb.clip(x, -1, 3), [-1, -1, np.nan, 0.5, 3])
    assert_same(
        fb.clip(x, max=np.float16(0.1)), [-np.inf, -2, np.nan, np.float16(0.1), np.float16(0.1)]
    )
    assert_same(fb.nan_to_num(x), [-57344, -2, 0, 0.5, 57344])
    assert_same(fb.nan_to_num(x, nan=1, neginf=-3), [-3, -2, 1, 0.5, 57344])
    assert fb.clip(x, -1, 3).dtype == fb.nan_to_num(x).dtype == x.dtype


def test_float64_gets_numpys_accuracy(rng):
    x = rng.standard_normal(50) * 100
    assert "accurate only to float32" in str(fb.explain(fb.sin, x))
    assert_same(fb.sin(x), np.sin(x))
    assert_same(fb.exp(1.0), np.e)
    assert_same(fb.float_power(x.astype("f2"), 2), wide(x.astype("f2")) ** 2)
    assert fb.explain(fb.sqrt, x).kernel.startswith("cpu.")


def test_a_lost_nan_warns(backend):
    with pytest.warns(RuntimeWarning, match="log: float4_e2m1fn has no NaN"):
        assert fb.log(fb.cast([-1], "e2m1")).tolist() == [6]


def test_any_shapes_and_strides(backend, rng):
    whole = rng.integers(-8, 8, (4, 70, 150)).astype("bfloat16")
    views = [
        whole,
        whole[::-1, :, ::-1],
        whole[0],
        whole[:, :1],
        whole[1, :, 7:8],
        whole[0, 0, 0, ...],
    ]
    for a, b in itertools.product([*views, np.asfortranarray(whole)], views[1:]):
        assert_same(fb.subtract(a, b), wide(a) - wide(b))
    for x in (whole.T, whole[:, ::3, ::2], whole[:0], whole[..., :2], views[-1]):
        assert_same(fb.exp2(x), 2 ** wide(x))


def test_tails_touch_nothing_else(backend):
    for n, at_end in itertools.product((1, 7, 31, 33, 65), (True, False)):
        x, out = (guarded(np.ones((3, n), "float8_e4m3fn"), at_end) for _ in range(2))
        assert (fb.add(x, guarded(x[:, :1], at_end), out=out) == 2).all()
        assert (fb.exp2(x, out=out) == 2).all()


def test_out_may_overlap(backend):
    x = np.arange(300, dtype=np.float32)
    for left, right, out in [
        (np.s_[:-1], np.s_[1:], np.s_[1:]),
        (np.s_[:], np.s_[:1], np.s_[:]),
        (np.s_[::-1], np.s_[:], np.s_[:]),
    ]:
        wanted, view = x[left] + x[right], x[out]
        assert fb.add(x[left], x[right], out=view) is view
        assert_same(view, wanted)
    y, whole = np.array([1.5, -2.25], np.float32), np.zeros(2, np.float32)
    fb.modf(y, out=(y, whole))
    assert (y.tolist(), whole.tolist()) == ([0.5, -0.25], [1, -2])


def test_other_libraries():
    x = torch.tensor([1.0, -2.0]).to(torch.float8_e4m3fn)
    assert (fb.add(x, x).dtype, fb.add(np.ones(2, "f2"), x).tolist()) == (x.dtype, [2, -1])
    assert fb.less(x, 0).dtype == torch.bool
    jnp = pytest.importorskip("jax.numpy")
    assert type(fb.exp(jnp.ones(2, "bfloat16"))) is type(jnp.ones(1))


def test_arange(backend):
    assert fb.arange(300, 310, dtype="bf16").tolist() == [
        300,
        300,
        302,
        304,
        304,
        304,
        306,
        308,
        308,
        308,
    ]
    for arguments in [(5,), (2**60, 2**60 + 9, 4), (9, -70, -7), (3, 3), (1, 0), (0.5, 80, 0.25)]:
        np.testing.assert_array_equal(fb.arange(*arguments), np.arange(*arguments), strict=True)
    assert fb.arange(3, dtype="fp16", like=torch.ones(1)).dtype == torch.float16


def test_every_entry_is_public_and_pickles():
    entries = {name: x for name, x in vars(ufuncs).items() if isinstance(x, ufuncs.Ufunc)}
    missing = [name for name, x in entries.items() if getattr(fb, name, None) is not x]
    assert [name for name in missing if not name.startswith("_")] == []
    for function in (fb.abs, fb.exp, fb.sum, fb.var, fb.softmax):
        assert pickle.loads(pickle.dumps(function)) is function
    assert not {"sum", "max", "abs", "all"} & set(fb.__all__)


@pytest.mark.sweep
@pytest.mark.parametrize(("channels", "dtype"), [(3, "int8"), (5, "float32"), (6, "float16")])
def test_a_few_channels_are_moved_to_either_end(backend, channels, dtype, rng):
    for shape in ((2, channels, 11_003), (2, 11_003, channels)):
        x = guarded(rng.integers(-99, 99, shape).astype(dtype)).swapaxes(1, 2)
        for to in (dtype, "bfloat16"):
            assert (fb.cast(x, to, out=guarded(np.zeros(x.shape, to))) == x).all()


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(30_001, 3), (7, 4096, 3), (1300, 63), (1152, 62)])
def test_many_short_rows_and_repeated_ones(backend, shape, rng):
    x, row, longer = (
        guarded(rng.integers(-9, 9, s).astype("float16")) for s in (shape, shape[-1], 2 * shape[-1])
    )
    both = fb.fuse(lambda x, a, b, c: (x * a + b, x > c))
    for a, b in ((row, longer[::-2]), (x[::-1].copy(), row)):
        total, above = both(x, a, b, row[:1])
        assert (total == x * a + b).all()
        assert (above == (x > row[0])).all()
    wanted = x + x.reshape(-1, shape[-1])[5]
    assert (fb.add(x, x.reshape(-1, shape[-1])[5], out=x) == wanted).all()


@pytest.mark.parametrize("shape", [(1101, 1030), (3, 400_001), (400_001, 3), (5, 300, 701)])
def test_transposed_operands_of_several_bands(shape, rng):
    x, y = (guarded(rng.integers(-9, 9, shape[::-1]).astype(t)).T for t in ("float32", "int8"))
    both = fb.fuse(lambda x, y, row, column: (x * y + row - column, fb.max(x + y, -1)))
    total, most = both(x, y, x[..., :1, :], y[..., :1])
    assert (total == x * y + x[..., :1, :] - y[..., :1]).all()
    assert (most == (x + y).max(-1)).all()
    assert (fb.add(x, y, out=guarded(np.zeros(shape, "float32"))) == x + y).all()
    wanted, room = x + 1, x.T.reshape(shape)
    assert (fb.add(x, 1, out=room) == wanted).all()


def test_a_nan_in_the_last_of_many_short_rows_is_reported():
    x = np.zeros((30_001, 3), "float32")
    x[-1, -1] = np.nan
    with pytest.warns(RuntimeWarning, match="NaN"):
        fb.add(x, x[0], dtype="e2m1")


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize("shape", [(259, 301), (3, 30_000), (30_000, 3), (5, 130, 131)])
def test_large_transposed_operands(backend, shape, rng):
    x = guarded(rng.integers(-9, 9, shape[::-1]).astype("float16")).T
    y = rng.integers(-9, 9, shape).astype("float16")
    wanted = x + y
    for dtype in ("float16", "float32", "int8"):
        assert (fb.cast(x, dtype) == x).all()
    assert (fb.add(y, x) == wanted).all()
    assert (fb.cumsum(x, -1, dtype="float16") == x.astype(float).cumsum(-1).astype("float16")).all()
    np.testing.assert_allclose(fb.softmax(x), fb.softmax(x.copy()), 1e-3, 1e-7)
    assert (fb.add(x, x[..., :1, :]) == x + x[..., :1, :]).all()
    assert (fb.add(y, x, out=y) == wanted).all()
