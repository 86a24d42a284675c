"""Fused functions, and activations that are functions."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from oracles import assert_same, wide
from routines import routines_of

import fewbits as fb
from fewbits.arrays.devices import DEVICES
from fewbits.backends.cpu.jit import compiler

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def xyz(rng):
    return [rng.standard_normal(shape).astype("bfloat16") for shape in ((9, 70), (70,), (9, 1))]


def test_arithmetic_is_float32_with_one_rounding_and_no_contraction(backend, xyz):
    def function(x, y, z, gain):
        return (
            np.where((x > 0) & ~(y == z), (x * 1.1 + y) / np.sqrt(abs(z)), 2 - x**2) * gain
            - x % 3 // 0.5
        )

    wanted = function(*(each.astype(np.float32) for each in xyz), 0.3)
    assert_same(fb.fuse(function)(*xyz, 0.3), wanted.astype("bfloat16"))
    assert fb.explain(fb.fuse(function), *xyz, 0.3).operation == "function"


def test_several_outputs_casts_and_a_closing_reduction(backend, xyz):
    @fb.fuse
    def function(x, y, z):
        rough = fb.cast(x * y, "e4m3fn")
        error = fb.round_to(x * y, fb.Format(3, 2), rounding="up") - rough
        return (
            rough,
            error.astype("float32"),
            abs(error).max(-1) + 1,
            (x > z).sum(axis=1, keepdims=True),
            y * 2,
        )

    x, y, z = (each.astype(np.float32) for each in xyz)
    rough = fb.cast(x * y, "e4m3fn")
    error = fb.round_to(x * y, fb.Format(3, 2), rounding="up") - rough.astype(np.float32)
    wanted = (
        rough,
        error,
        (abs(error).max(-1) + 1).astype("bfloat16"),
        (x > z).sum(1, keepdims=True),
        xyz[1] * 2,
    )
    for got, each in zip(function(*xyz), wanted, strict=True):
        assert got.dtype == each.dtype
        assert_same(got, each)


def test_reductions_inside(backend, xyz):
    inner = fb.fuse(lambda x: x - np.mean(x, 0))

    @fb.fuse
    def function(x, y):
        return fb.softmax(inner(x) * y, 0, dtype="float32"), fb.cumsum(
            x * x.shape[0], 0, dtype="float32"
        )

    x, y, _ = map(wide, xyz)
    first, second = function(*xyz[:2])
    np.testing.assert_allclose(first, torch.softmax(torch.tensor((x - x.mean(0)) * y), 0), 1e-5)
    np.testing.assert_allclose(second, (x * 9).cumsum(0), 1e-6)


@pytest.fixture
def loads(monkeypatch):
    """The symbols of the routines that are loaded from here on."""
    found, load = [], compiler._load
    monkeypatch.setattr(compiler, "_load", lambda *given: found.append(given[1]) or load(*given))
    return found


def test_new_numbers_and_shapes_compile_nothing(xyz, loads):
    traces = []

    @fb.fuse
    def function(x, rate, *, steps, double=False):
        traces.append(x.shape)
        return (x * (1 - rate) * fb.exp(rate) + steps * (1 + double)).mean(-1)

    function(xyz[0], 0.5, steps=1)
    loads.clear()
    for rate, steps in [(0.25, 2), (-0.0, 2**40), (math.inf, -1)]:
        function(xyz[0], rate, steps=steps)
    assert function(xyz[0][:3, :50] * 0, 0.1, steps=3).tolist() == [3, 3, 3]
    assert (traces, loads) == ([(9, 70), (3, 50)], [])
    assert function(xyz[0] * 0, 0.1, steps=3, double=True)[0] == 6


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        ("float32", lambda x, n, c: x * (c + 0.1) - n / (c + 0.3)),
        ("float32", lambda x, n, c: np.clip(x, -c, c + 0.5).max(-1) * n),
        ("int64", lambda x, n, c: x * n + (2**62 + c)),
        ("uint64", lambda x, n, c: x + np.uint64(2**64 - c)),
    ],
)
def test_captured_numbers_compile_nothing(backend, loads, dtype, function):
    x = np.arange(80, dtype=dtype).reshape(2, 40)
    for c in (101, 103, 107):
        loads.clear()
        got = fb.fuse(lambda x, n, c=c: function(x, n, c))(x, 3)
        np.testing.assert_allclose(got, function(x, 3, c), 1e-6)
        assert dtype == "float32" or (got == function(x, 3, c)).all()
    assert loads == []


def test_a_divisor_of_integers_stays_in_the_code(loads):
    """There the compiler replaces the division, which is several times slower."""
    x = np.arange(-2000, 2000, dtype=np.int32)
    for divisor in (1009, 1013):
        loads.clear()
        assert (fb.fuse(lambda x, divisor=divisor: x // divisor)(x) == x // divisor).all()
    assert len(loads) == 1


@pytest.mark.parametrize("options", [{}, {"flag": True}])
def test_a_fused_function_goes_with_what_it_captured(options):
    table = np.ones(3)
    watched = weakref.ref(table)
    assert fb.fuse(lambda x, t=table, flag=False: x * t[0])(np.float32([2]), **options) == 2
    del table
    gc.collect()
    assert watched() is None


def test_fusing_a_function_again_reuses_its_trace():
    traces = []

    def function(x):
        traces.append(x.shape)
        return x + 1

    assert [fb.fuse(function)(np.float32([i])) for i in range(3)] == [1, 2, 3]
    assert traces == [(1,)]


def test_a_callable_that_has_no_weak_reference():
    class Double:
        __slots__ = ()

        def __call__(self, x):
            return x * 2

    assert fb.fuse(Double())(np.float32([4])) == 8


@pytest.mark.parametrize(
    ("function", "x", "n"),
    [
        (lambda x, n: x * 2**-n + x * n**-1, np.float32([8]), 2),
        (lambda x, n: divmod(7, x)[1] + np.clip(x, a_min=n, a_max=4), np.float32([1, 5]), 2),
        (lambda x, n: x * 10**n, np.float32([1]), 20),
        (lambda x, n: np.maximum(x, np.negative(n)), np.uint8([200, 3]), 1),
        (lambda x, n: np.where(x > n, 1000, 0) + x, np.uint8([200, 3]), 5),
        (lambda x, n: (x > n) * 300 * x, np.uint8([200, 3]), 5),
        (lambda x, n: x.astype(np.int32) * n, np.float32([1.7, -2.6, 3.5]), 1),
        (lambda x, n: (np.float32(2) < x) * x.size + x.argmax() * len(x), np.float32([1, 3]), 1),
    ],
)
def test_fusing_does_not_change_what_numbers_mean(backend, function, x, n):
    assert_same(fb.fuse(function)(x, n), function(x, n))


def test_a_numpy_constant_does_not_widen(xyz):
    function = fb.fuse(lambda x: (np.tanh(np.sqrt(2 / np.pi) * x), (x > 0) * 2.5))
    assert [result.dtype.name for result in function(xyz[0])] == ["bfloat16", "float32"]
    assert fb.explain(function, xyz[0]).kernel.startswith("cpu.")


def test_constants_that_are_equal_but_not_alike():
    function, x = fb.fuse(lambda x, constants: x * constants[0]), np.ones(1, np.int8)
    assert [function(x, (c,)).dtype.name for c in (1, 1.0, True)] == ["int8", "bfloat16", "int8"]
    assert [np.signbit(function(x, (c,))[0]) for c in (0.0, -0.0)] == [False, True]


def test_a_kernel_has_code_only_for_its_formats(xyz):
    def text(x):
        return "".join(
            routine.text() for routine in routines_of(DEVICES["avx2"], lambda: fb.add(x, x))
        )

    assert "half" in text(xyz[0].astype("float16"))
    assert "half" not in text(xyz[0])


@pytest.mark.sweep(at_most=3)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_function_as_an_activation(matmul_backend, rng, dtype):
    x, weight = (rng.integers(-3, 4, (rows, 40)).astype(dtype) for rows in (5, 70))
    z = wide(x) @ wide(weight).T
    for slope in (0.25, 0.5):

        def leaky(z):
            return fb.where(z > 0, z, slope * z)  # noqa: B023

        assert_same(
            fb.linear(x, weight, activation=leaky, out_dtype="float32"),
            np.where(z > 0, z, slope * z),
        )
    assert_same(
        fb.linear(x, weight, activation=fb.fuse(lambda z: z.astype("e2m1"))), fb.cast(z, "e2m1")
    )
    assert_same(fb.matmul(x, weight.T, activation=np.abs), abs(z))
    assert_same(fb.matmul(x, weight.T, activation=lambda z: 2), np.full_like(z, 2))
    for a, b in ((0.5, -3), (-0.25, 7)):
        assert_same(fb.linear(x, weight, activation=lambda z, a=a, b=b: z * a + b), z * a + b)


X = np.ones((2, 3), np.float16)
ERRORS = [
    (
        ValueError,
        r"add: the shapes \(2, 3\) and \(2,\) do not broadcast",
        lambda: fb.add(X, X[:, 0]),
    ),
    (ValueError, "sum: axis 2 is out of bounds", lambda: fb.sum(X, 2)),
    (ValueError, "names an axis twice", lambda: fb.sum(X, (1, -1))),
    (TypeError, "sum: axis must be", lambda: (fb.sum(X, 1), fb.sum(X, 1.0))),
    (
        ValueError,
        r"max: the array has shape \(0, 3\), so there is nothing",
        lambda: fb.max(X[:0], 0),
    ),
    (ValueError, "argmin: .* nothing to choose", lambda: fb.argmin(X[:0])),
    (ValueError, "300 does not fit in int8", lambda: fb.add(X.astype("i1"), 300)),
    (ValueError, "-1 does not fit in uint8", lambda: fb.fuse(lambda x: x * -1)(X.astype("u1"))),
    (ValueError, "exp: out has shape", lambda: fb.exp(X, out=X[0].copy())),
    (
        TypeError,
        "exp: out is float16, but the result is float32",
        lambda: fb.exp(X, out=X, dtype="f32"),
    ),
    (ValueError, "modf: out has 1 arrays", lambda: fb.modf(X, out=X)),
    (TypeError, "exp: got 2 arguments", lambda: fb.exp(X, X)),
    (TypeError, "exp: got str", lambda: fb.exp("1")),
    (TypeError, "add: got Quantized", lambda: fb.add(X, fb.quantize(X, "fp8"))),
    (TypeError, "ldexp: the exponent is float16", lambda: fb.ldexp(X, X)),
    (ValueError, "norm: ord is 'fro'", lambda: fb.norm(X, "fro")),
    (ValueError, "a step that is not 0", lambda: fb.arange(0, 5, 0)),
    (TypeError, "must be numbers", lambda: fb.arange(5, "bf16")),
    (
        ValueError,
        "requires a gradient",
        lambda: fb.exp(torch.ones(1, requires_grad=True), out=torch.ones(1)),
    ),
    (TypeError, "cannot branch.*fb.where", lambda: fb.fuse(lambda x: x if x > 0 else 0)(X)),
    (TypeError, "cannot branch", lambda: fb.fuse(lambda x, n: max(x, n))(X, 1)),
    (TypeError, "cannot index", lambda: fb.fuse(lambda x: x[0])(X)),
    (TypeError, "rather than math's", lambda: fb.fuse(math.exp)(X)),
    (TypeError, "Pass any array as an argument", lambda: fb.fuse(lambda x: X + x)(X)),
    (TypeError, "NumPy's sort has no counterpart", lambda: fb.fuse(lambda x: np.sort(x))(X)),
    (TypeError, "only booleans", lambda: fb.fuse(lambda x: x & x)(X)),
    (TypeError, "returned nothing", lambda: fb.fuse(lambda x: None)(X)),
    (TypeError, "out= cannot be used", lambda: fb.fuse(lambda x: fb.exp(x, out=X))(X)),
    (ValueError, "over the same axes", lambda: fb.fuse(lambda x: (x.sum(0), x.sum(1)))(X)),
    (ValueError, "over the same axes", lambda: fb.fuse(lambda x: x.sum(-1).sum(-1))(X)),
    (ValueError, "keepdims=True", lambda: fb.fuse(lambda x: x - x.max(1))(X[:, :2])),
    (
        ValueError,
        "no one pass covers",
        lambda: fb.fuse(lambda x, y: x * y.sum(1, keepdims=True))(X, X[:, :1]),
    ),
    (ValueError, "which no one pass", lambda: fb.fuse(lambda x, y: (x.sum(), y * 2))(X[:0], X[0])),
    (
        ValueError,
        "no one pass covers. Split",
        lambda: fb.fuse(lambda x, y: x.sum() + y)(X[:0], X[0]),
    ),
    (TypeError, "subtract: got only booleans", lambda: fb.subtract(X > 0, X < 0)),
    (
        TypeError,
        "linalg.norm has no counterpart",
        lambda: fb.fuse(lambda x: np.linalg.norm(x, 1))(X),
    ),
    (ValueError, "equal: got an integer past int64", lambda: fb.equal(X.astype("u8"), 2**63)),
    (ValueError, "arange: got an integer that may", lambda: fb.arange(2**63, 2**63 + 3)),
    (TypeError, "got tuple, but needs plain", lambda: fb.fuse(lambda x, more: x)(X, (X, X))),
    (ValueError, "cumsum cannot be reduced", lambda: fb.fuse(lambda x: fb.cumsum(x, 1).sum(1))(X)),
    (
        ValueError,
        "cannot be stochastic",
        lambda: fb.fuse(lambda x: fb.cast(x, "bf16", rounding="stochastic"))(X),
    ),
    (ValueError, "must be elementwise", lambda: fb.linear(X, X, activation=fb.sum)),
    (TypeError, "fuse: got int", lambda: fb.fuse(3)),
]


@pytest.mark.parametrize(
    ("error", "message", "call"), ERRORS, ids=[message for _, message, _ in ERRORS]
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()
    assert (X == 1).all()
