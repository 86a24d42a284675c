"""`quantize` with a search, an importance or a Hessian."""

import numpy as np
import pytest
from conftest import running_on
from harness import guarded

import fewbits as fb
from fewbits.formats.schemes import SCHEMES

OWN = [
    fb.Scheme("uint3", (1, 16), "bf16"),
    fb.Scheme(fb.Codebook([-1, -0.2, 0.1, 1]), (1, 8)),
    fb.Scheme(fb.Format(2, 5), (4, 8), "float16"),
]
EVERY = [*SCHEMES.values(), *OWN]
K = 300  # which leaves a short block in every scheme


@pytest.fixture
def layer(rng):
    """A weight with heavy tails, and inputs that are correlated and of unequal size."""
    mixing = (np.eye(K) + 0.1 * rng.standard_normal((K, K))) * rng.lognormal(0, 1, K)
    return np.float32(0.02 * rng.standard_t(5, (9, K))), rng.standard_normal((900, K)) @ mixing


def misses(w, *args, **options):
    return fb.dequantize(fb.quantize(w, *args, **options), "float64") - w


@pytest.mark.sweep(at_most=14)
@pytest.mark.parametrize("scheme", EVERY, ids=str)
def test_each_method_lowers_the_error_that_it_is_for(scheme, layer):
    w, x = layer
    importance = (x**2).mean(0)
    plain, searched = misses(w, scheme), misses(w, scheme, scale_rule="SEARCH")
    weighted, fed = misses(w, scheme, importance=importance), misses(w, scheme, hessian=x.T @ x)
    assert (searched**2).sum() <= (plain**2).sum()
    assert (weighted**2 @ importance).sum() <= (searched**2 @ importance).sum() * 1.01
    assert np.linalg.norm(x @ fed.T) < 0.8 * np.linalg.norm(x @ plain.T)


@pytest.mark.parametrize("scheme", ["nvfp4", "q4_0", "int4", "nf4", "mxfp4"])
def test_a_search_comes_close_to_trying_every_scale(scheme, rng):
    block = fb.Scheme.named(scheme).block[1]
    w = np.float32(rng.standard_normal((64, block)))
    plain = fb.quantize(w, scheme)
    given = {"global_scale": plain.global_scale} if scheme == "nvfp4" else {}
    factors = np.linspace(0.5, 2, 151)
    factors = [*factors, *-factors] if scheme == "q4_0" else factors
    scales = (fb.cast(np.float64(plain.scale) * f, plain.scheme.scale) for f in factors)
    best = np.min([(misses(w, scheme, scale=s, **given) ** 2).sum(1) for s in scales], 0)
    assert (misses(w, scheme, scale_rule="search") ** 2).sum() < 1.02 * best.sum()


def test_error_feedback_is_gptq(layer):
    """Beside the paper's own loop, with an inverse that loses a row and a column at each step."""
    w, x = layer
    hessian, scale = x.T @ x, fb.quantize(w, "int4").scale
    steps, rest = np.float64(scale).repeat(128, 1)[:, :K], np.float64(w)
    inverse = np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(K))
    wanted = np.empty_like(rest)
    for j in np.argsort(-hessian.diagonal()):
        wanted[:, j] = np.rint(rest[:, j] / steps[:, j]).clip(-8, 7) * steps[:, j]
        rest -= np.outer(rest[:, j] - wanted[:, j], inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j] / inverse[j, j])
    got = fb.dequantize(fb.quantize(w, "int4", scale=scale, hessian=hessian), "float64")
    assert (got == wanted).all(1).sum() >= len(w) - 1  # a near tie sends a row another way


@pytest.mark.sweep
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8", "uint4", "q4_0", "q2_k", "iq4_xs"])
def test_every_tier_finds_the_same_numbers(scheme, backend, layer):
    w, importance = layer[0], np.float32((layer[1] ** 2).mean(0))
    got = fb.quantize(guarded(w), scheme, importance=guarded(importance))
    with running_on("reference"):
        wanted = fb.quantize(w, scheme, importance=importance)
    assert np.array_equal(fb.dequantize(got), fb.dequantize(wanted))


@pytest.mark.parametrize("scheme", ["q4_0", "nvfp4", "q4_k"])
@pytest.mark.parametrize("case", ["zero", "one row", "dead columns", "huge", "tiny"])
def test_poor_statistics_give_a_sound_result(case, scheme, layer):
    w, x = layer
    changed = {"zero": 0 * x, "one row": x[:1], "dead columns": x * (np.arange(K) % 3 > 0)}
    x = (changed | {"huge": x * 1e100, "tiny": x * 1e-100})[case]
    plain, fed = misses(w, scheme), misses(w, scheme, hessian=x.T @ x)
    assert np.abs(x @ fed.T).sum() <= np.abs(x @ plain.T).sum()
    assert np.linalg.norm(fed) < 3 * np.linalg.norm(plain)


@pytest.mark.parametrize("scheme", ["fp8", "q4_0", "mxfp4", "q4_k"])
def test_a_nan_stays_in_its_row(scheme, layer):
    w, x = layer
    w[2, 5] = np.nan
    values = fb.dequantize(fb.quantize(w, scheme, hessian=x.T @ x))
    assert np.isnan(values[2, 5])
    assert np.isfinite(np.delete(values, 2, 0)).all()


def test_a_singular_hessian_may_be_rounded_to_bfloat16(layer):
    w, x = layer[0], layer[1][:8]
    ours = misses(w, "q4_0", hessian=fb.cast(x.T @ x, "bf16"))
    assert np.linalg.norm(ours @ x.T) < 0.5 * np.linalg.norm(misses(w, "q4_0") @ x.T)


def test_a_stack_shares_the_statistics(layer):
    w, hessian = layer[0], layer[1].T @ layer[1]
    flat = misses(w, "q4_0", hessian=hessian)
    assert np.array_equal(misses(w.reshape(3, 3, K), "q4_0", hessian=hessian).reshape(9, K), flat)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"importance": np.ones(3)}, r"needs \(4,\)"),
        ({"hessian": np.ones(4)}, r"needs \(4, 4\)"),
        ({"importance": -np.ones(4)}, "not negative"),
        ({"hessian": np.full((4, 4), np.nan)}, "finite"),
        ({"hessian": 2 - np.eye(4)}, "positive semidefinite"),
        ({"hessian": np.eye(4), "rounding": "stochastic"}, "rounds to nearest"),
        ({"importance": np.ones(4), "scale": 1}, "Leave out scale"),
    ],
)
def test_bad_statistics_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        fb.quantize(np.ones((2, 4)), "int8", **options)
