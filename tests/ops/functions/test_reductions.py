"""Reductions against NumPy and torch in float64."""

import itertools

import numpy as np
import pytest
import torch
from harness import guarded, run_python
from oracles import assert_same, wide

import fewbits as fb

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
AXES = [None, 0, 1, -1, (0, 2), (2, 1), ()]
NAMES = "sum prod mean var std min max argmin argmax"


def close(got, wanted, tolerance=2e-6):
    assert got.shape == np.shape(wanted)
    np.testing.assert_allclose(wide(got), wanted, tolerance, tolerance)


@pytest.mark.parametrize(
    "name", [*NAMES.split(), *(f"nan{name}" for name in NAMES.split()), "any", "all"]
)
def test_each_over_any_axes(rng, name):
    x = (rng.standard_normal((5, 9, 70)) / 4 + (name[-4:] == "prod")).astype("bfloat16")
    x[1, 2, 3], x[2, 3, 4:6], x[3, 4, 5], x[0, 0, 0] = (
        np.nan,
        9,
        0,
        -np.inf * (name[-3:] in ("min", "max")),
    )
    options = {} if "arg" in name or name in ("any", "all") else {"dtype": "float32"}
    for axis, kernel in itertools.product(AXES, ("cpu", "reference")):
        if "arg" not in name or not isinstance(axis, tuple):
            with fb.use(kernel):
                close(getattr(fb, name)(x, axis, **options), getattr(np, name)(wide(x), axis))
    assert getattr(fb, name)(x, 1, keepdims=True).shape == (5, 1, 70)


SHAPES = [(3, 9000), (9000, 3), (2, 300001), (300, 2100), (40000, 17), (2, 70, 3, 600), (1, 1)]


@pytest.mark.sweep(at_most=3)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_way_of_cutting_the_work(backend, rng, shape):
    whole = rng.integers(-4, 5, shape).astype("float8_e4m3fn")
    for x, axis in itertools.product(
        [whole, whole.T[::-1]], [None, 0, -1, (0, -2)][: 3 + (len(shape) > 2)]
    ):
        assert_same(fb.sum(x, axis, dtype="float32"), wide(x).sum(axis) + 0.0)
        if not isinstance(axis, tuple):
            np.testing.assert_array_equal(fb.argmax(x, axis), wide(x).argmax(axis), strict=True)
            assert_same(fb.cumsum(x, axis, dtype="float32"), wide(x).cumsum(axis) + 0.0)
        powers = np.exp(wide(x))
        np.testing.assert_allclose(
            fb.softmax(x, axis, dtype="float32"), powers / powers.sum(axis, keepdims=True), 4e-6
        )


@pytest.mark.sweep(at_most=1)
def test_accumulators_are_wide(backend):
    ones = fb.ones(3000, "bf16")
    assert [f(ones).tolist() for f in (fb.sum, fb.mean, fb.var)] == [3008, 1, 0]
    for order in "CF":
        assert fb.sum(np.ones((5000, 2), np.float16, order), 0).tolist() == [5000, 5000]
    assert fb.nansum(fb.cast([3, np.nan, 5], "bf16")) == 8
    assert fb.sum(fb.ones(3000, "e2m1"), dtype="int16") == 3000
    assert fb.sum(np.array([1, 2**-30, -1], "f4"), dtype="float64") == 2**-30
    huge = fb.cast([3 * 2.0**100, -(2.0**102)], "bf16")
    assert (fb.norm(huge, np.int64(2)), fb.std(huge)) == (5 * 2.0**100, 3.5 * 2.0**100)
    assert (
        fb.prod(
            np.array([2.0**100] * 64 + [2.0**-100] * 64, "f4")
            .reshape(2, 8, 8)
            .transpose(1, 0, 2)[0]
        )
        == 1
    )


def test_the_error_of_a_long_sum(rng):
    x = rng.random(1 << 24, np.float32)
    for view, axis in ((x, None), (x.reshape(-1, 64), 0)):
        assert (abs(fb.sum(view, axis) / wide(view).sum(axis) - 1) < 2.0**-22).all()


def test_result_types():
    for dtype, summed, averaged in [
        ("float4_e2m1fn", "bfloat16", "bfloat16"),
        ("float16",) * 3,
        ("int8", "int64", "bfloat16"),
        ("uint32", "uint64", "float64"),
        ("bool", "int64", "float32"),
    ]:
        x = np.ones(3, dtype)
        assert {f(x).dtype.name for f in (fb.sum, fb.prod, fb.cumsum)} == {summed}
        assert {f(x).dtype.name for f in (fb.mean, fb.std, fb.norm, fb.softmax, fb.rms_norm)} == {
            averaged
        }
        assert (fb.max(x).dtype, fb.max(x), fb.sum(x), fb.any(x).dtype) == (x.dtype, 1, 3, bool)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["uint64", "int64", "uint32", "int8", "float64"])
def test_extremes_of_wide_types(backend, rng, dtype):
    x = rng.integers(0, 2**64, (3, 50), np.uint64).astype(dtype)
    for name in ("min", "max", "argmin"):
        np.testing.assert_array_equal(getattr(fb, name)(x, 1), getattr(np, name)(x, 1), strict=True)


@pytest.mark.sweep(at_most=1)
def test_nothing_to_reduce(backend):
    x = np.ones((0, 3), np.float16)
    for function, value in [
        (fb.sum, 0),
        (fb.prod, 1),
        (fb.mean, np.nan),
        (fb.norm, 0),
        (fb.logsumexp, -np.inf),
        (fb.any, 0),
        (fb.all, 1),
    ]:
        assert_same(function(x, axis=0), [value] * 3)
    assert (fb.max(x, 1).shape, fb.softmax(x, 0).shape, fb.cumsum(x).shape) == ((0,), (0, 3), (0,))
    nans = np.full((2, 2), np.nan, np.float16)
    assert np.isnan(
        [
            fb.nanmax(nans),
            fb.nanmin(nans),
            fb.nanmean(nans),
            fb.var(x[:, 0]),
            fb.var(nans[0, 0], ddof=1),
        ]
    ).all()
    assert fb.nanargmax(nans, 0).tolist() == [-1, -1]
    assert (fb.sum(2.5), fb.argmax(np.float16(3)), fb.cumsum(np.ones((), "f4")).tolist()) == (
        2.5,
        0,
        [1],
    )


@pytest.mark.sweep
@pytest.mark.parametrize("axis", [-1, 0])
def test_softmax_and_its_kin(backend, rng, axis):
    x = (30 * rng.standard_normal((40, 45))).astype(np.float16)
    x[1, :9], x[2], x[3, 3], x[4, 4], x[5, 5], x[:, 6] = (
        -np.inf,
        -np.inf,
        np.nan,
        np.inf,
        -np.nan,
        -np.inf,
    )
    for name in ("softmax", "log_softmax", "logsumexp"):
        close(
            getattr(fb, name)(x, axis, dtype="float32"),
            getattr(torch, name)(torch.tensor(wide(x)), axis),
        )


@pytest.mark.sweep(at_most=1)
def test_norms(backend, rng):
    x, weight, bias = (
        rng.standard_normal(shape).astype("f4") for shape in ((4, 6, 50), (6, 50), (50,))
    )
    there = [torch.tensor(wide(each)) for each in (x, weight, bias)]
    close(fb.rms_norm(x, weight, axis=(1, 2)), torch.rms_norm(there[0], (6, 50), there[1], 1e-6))
    close(
        fb.layer_norm(x, bias, bias, eps=0.5),
        torch.layer_norm(there[0], (50,), there[2], there[2], 0.5),
    )
    far = x + 1e4
    close(fb.layer_norm(far), torch.layer_norm(torch.tensor(wide(far)), (50,)))
    for order in (0, 1, 2, np.inf):
        close(fb.norm(x, order, 1), np.linalg.norm(wide(x), order, 1))
    close(fb.var(x, 1, ddof=1), wide(x).var(1, ddof=1))
    assert fb.rms_norm(fb.cast(x, "e4m3fn"), bias.astype("f2")).dtype == np.float16


def test_threads_change_no_bit(rng, threads):
    x, results = rng.standard_normal((1500, 700), np.float32), set()
    for count in (1, 2, 5):
        threads(count)
        calls = itertools.product((fb.sum, fb.softmax, fb.var), (None, 0, 1))
        results.add(b"".join(function(x, axis).tobytes() for function, axis in calls))
    assert len(results) == 1


def test_tails_touch_nothing_else(backend):
    for n, axis, at_end in itertools.product((1, 9, 33, 70), (0, 1), (True, False)):
        x, out = (guarded(np.ones((n, n + 1), "bfloat16"), at_end) for _ in range(2))
        assert (
            fb.sum(x, axis, out=guarded(np.ones(x.shape[1 - axis], "f4"), at_end)) == x.shape[axis]
        ).all()
        assert fb.cumsum(x, axis, out=out)[-1, -1] == x.shape[axis]
        assert (fb.rms_norm(x, axis=axis, out=out) == 1).all()


def test_out_may_overlap(backend, rng):
    x = rng.standard_normal((40, 40)).astype(np.float32)
    wanted = fb.softmax(x), fb.sum(x, 0), fb.cumsum(x)[::-1]
    a, b, c = x.copy(), x.copy(), x.copy()
    got = (
        fb.softmax(a, out=a),
        fb.sum(b, 0, out=b[:, 3]),
        fb.cumsum(c, out=c.reshape(-1)[::-1])[::-1],
    )
    for each in zip(got, wanted, strict=True):
        assert_same(*each)


@pytest.mark.slow
def test_no_temporary_is_as_large_as_the_input():
    script = """
        import numpy as np, fewbits as fb
        from harness import peak_memory
        fused = fb.fuse(lambda x, y: (fb.silu(x) * y + 1).sum(-1))

        def work(x, out):
            fb.exp(x, out=out), fb.var(x), fb.argmax(x, 0), fused(x, out), fb.cumsum(x, 0, out=out)
            for axis in (0, 1, None):
                fb.softmax(x, axis, out=out), fb.layer_norm(x, axis=axis, out=out)
            fb.softmax(x.reshape(-1, 2), out=out.reshape(-1, 2))

        x, out = np.ones((2, 4096, 4096), "bfloat16")
        work(x[:64], out[:64])
        before = peak_memory()
        work(x, out)
        print((peak_memory() - before) / x.nbytes)
    """
    assert float(run_python(script)) < 0.25
