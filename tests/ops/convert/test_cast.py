"""Casts on awkward arrays, stochastic rounding, and the fills."""

import tracemalloc

import ml_dtypes
import numpy as np
import oracles
import pytest
from harness import guarded
from hypothesis import given
from oracles import INFOS, assert_same, wide
from strategies import views

import fewbits as fb
from fewbits.backends.cpu.convert import cast as cpu_cast

E4M3 = INFOS["float8_e4m3fn"]


@given(x=views())
def test_any_view(backend, x):
    actual = fb.cast(x, "e4m3fn")
    assert actual.flags.c_contiguous
    assert_same(actual, oracles.rounded(E4M3, x))


@given(x=views())
def test_stochastic_rounding_follows_the_logical_index(backend, x):
    out = np.empty([2 * n for n in x.shape[::-1]], "bfloat16")
    out = out[(*[slice(None, None, -2)] * x.ndim, ...)].T
    assert fb.cast(x, "bf16", rounding="stochastic", seed=5, out=out) is out
    with fb.use("reference"):
        expected = fb.cast(x.ravel(), "bf16", rounding="stochastic", seed=5)
    assert_same(out.ravel(), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["float32", "float64", "bfloat16", "int64"])
@pytest.mark.parametrize(
    "name", ["float32", "float16", "e4m3fn", "e5m2fnuz", "e2m1", "e8m0", "int8"]
)
def test_stochastic_rounding_picks_a_neighbour_and_the_same_one(backend, rng, source, name):
    spread = (0, 62) if source == "int64" else (-40, 20)
    x = (rng.uniform(-1, 1, 5000) * 2.0 ** rng.integers(*spread, 5000)).astype(source)
    actual = wide(fb.cast(x, name, rounding="stochastic", seed=-1, saturate=True))
    with fb.use("reference"):
        assert_same(actual, fb.cast(x, name, rounding="stochastic", seed=-1, saturate=True), x)
        low, high = (wide(fb.cast(x, name, rounding=m, saturate=True)) for m in ("down", "up"))
    assert ((actual == low) | (actual == high) | np.isnan(low)).all()


@pytest.mark.parametrize(("value", "step"), [(1.03, 1 / 8), (-300.0, 32), (2**-13, 2**-9)])
def test_stochastic_rounding_is_unbiased_and_uncorrelated(value, step):
    n = 1 << 20
    x = np.full(n, value, np.float32)
    first, second = (wide(fb.cast(x, "e4m3fn", rounding="stochastic", seed=s)) for s in (0, 1))
    assert abs(first.mean() - value) < 2.5 * step / n**0.5
    for other in (second, *(np.roll(first, lag) for lag in (1, 2, 64, 4096))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 5 / n**0.5


def test_without_a_seed_each_call_differs():
    x = np.full(999, 1.06, np.float32)
    assert (
        fb.cast(x, "e4m3fn", rounding="stochastic") != fb.cast(x, "e4m3fn", rounding="stochastic")
    ).any()


def test_threads_change_nothing(threads, rng):
    x = rng.standard_normal((700, 1001), np.float32).T
    results = set()
    for count in (1, 2, 7):
        threads(count)
        results.add(fb.cast(x, "e4m3fn", rounding="stochastic", seed=1).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize(
    ("source", "name"), [("float32", "float8_e4m3fn"), ("float8_e5m2", "float64")]
)
def test_tails_stay_off_guard_pages(backend, rng, source, name, at_end):
    for n in [*range(1, 70), 127, 129, 4096]:
        x = guarded(rng.standard_normal(n).astype(source), at_end)
        out = guarded(np.zeros(n, name), at_end)
        for step in (1, -1):
            fb.cast(x[::step], name, out=out[::step])
            assert_same(out, x.astype(name))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "bfloat16", "float32"])
def test_streaming_stores_at_every_alignment(backend, monkeypatch, rng, name):
    monkeypatch.setattr(cpu_cast, "_STREAM_FROM", 0)
    x = rng.standard_normal(70001).astype(np.float16)
    size = x.size * np.dtype(name).itemsize
    for offset in (0, 1, 2, 4, 12, 32, 60):
        raw = np.zeros(size + 128, np.uint8)
        out = fb.cast(x, name, out=raw[offset : offset + size].view(name))
        assert_same(out, x.astype(np.float32).astype(name))
        assert not raw[:offset].any()
        assert not raw[offset + size :].any()


@pytest.mark.slow
def test_more_than_2_to_the_32_elements():
    """Stochastic noise must not repeat when the index outgrows 32 bits."""
    x = np.broadcast_to(np.full(1 << 16, 1.06, np.float32), ((1 << 16) + 1, 1 << 16))
    out = fb.cast(x, "e4m3fn", rounding="stochastic", seed=0)
    assert wide(out[-1]).mean() == pytest.approx(1.06, abs=0.002)
    assert (out[-1] != out[0]).mean() > 0.4


def test_out_may_overlap_the_input(backend, rng):
    original = rng.standard_normal(300, np.float32)
    for source, target in [(np.s_[:-1], np.s_[1:]), (np.s_[::-1], np.s_[:]), (np.s_[:], np.s_[:])]:
        x = original.copy()
        fb.cast(x[source], "float32", out=x[target])
        assert_same(x[target], original[source])
    x = original.copy()
    x.view("bfloat16")[:300] = original
    fb.cast(x.view("bfloat16")[:300], "float32", out=x)
    assert_same(x, original.astype("bfloat16"))


def test_columns_of_one_matrix_are_not_copied():
    x = np.arange(1 << 22, dtype=np.float32).reshape(2048, -1)
    fb.cast(x[:, :8], "float32", out=x[:, 16:24])
    tracemalloc.start()
    fb.cast(x[:, :8], "float32", out=x[:, 8:16])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 16
    assert np.array_equal(x[:, :8], x[:, 8:16])


def test_a_cast_allocates_only_its_output():
    x = np.ones((2000, 2000), np.float32)[::2].T
    fb.cast(x, "e4m3fn")
    tracemalloc.start()
    out = fb.cast(x, "e4m3fn")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes + 20_000


def test_nan_becomes_the_maximum_of_fp4_with_a_warning(backend):
    x = np.ones(100, np.float32)
    x[-1] = -np.nan
    for function in (fb.cast, fb.round_to):
        with pytest.warns(RuntimeWarning, match="float4_e2m1fn has no NaN") as caught:
            assert function(x, "e2m1")[-1] == 6
        assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_nothing_else_warns(backend):
    assert fb.cast([np.inf, -1e300], "e2m1").tolist() == [6, -6]
    assert np.isnan(fb.cast([np.nan, 1e300], "e4m3fn", saturate=False)).all()


def test_round_to_stores_in_a_narrower_dtype(backend):
    x = np.array([65504, np.inf], np.float16)
    assert fb.round_to(x, "bf16").tolist() == [np.inf, np.inf]
    assert fb.round_to(x, "bf16", saturate=True).tolist() == [65504, 65504]


def test_fills(backend):
    assert_same(fb.full((16, 16), 1e5, "e4m3fn"), np.full((16, 16), 448))
    assert_same(fb.full((16, 16), 1e5, ml_dtypes.float8_e5m2), np.full((16, 16), 57344))
    assert_same(fb.full([2], -0.0, "bf16"), [-0.0, -0.0])
    assert fb.full((), 3 + 2**-7 + 2**-35, "bf16") == 3.015625
    assert fb.full(1, 2**80 + 2**72 + 1, "bf16").item() == 2**80 + 2**73
    assert fb.full(1, -(10**400), "float64") == -np.inf
    assert fb.full(1, 300.7, "int8") == 127
    assert fb.zeros((0, 3), "e3m2").shape == (0, 3)
    assert fb.ones(3, "e8m0").view(np.uint8).tolist() == [127] * 3
