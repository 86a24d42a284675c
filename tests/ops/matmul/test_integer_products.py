"""Products and attention with integer and codebook weights, and with int8 activations."""

import pickle

import numpy as np
import pytest
from conftest import running_on
from harness import guarded
from oracles import assert_same, codes_of, dequantized, packed_codes, rounded_to_int8
from scheme_cases import EVERY, exact

import fewbits as fb
from fewbits.arrays.quantized import mapped
from fewbits.formats.activations import why_no_integer_dots
from fewbits.formats.schemes import SCHEMES, grids_of

ROUNDING = {name: x for name, x in (SCHEMES | EVERY).items() if not why_no_integer_dots(x)}
WHOLE = {name: x for name, x in ROUNDING.items() if name != "nf4"}


def product(x, weight):
    return fb.linear(x, weight, out_dtype="float32")


def random_weight(rng, shape, scheme):
    with fb.use("reference"):
        return fb.quantize(rng.standard_normal(shape) * rng.lognormal(0, 1, (shape[0], 1)), scheme)


def assert_close(got, x, w, terms):
    """Within the rounding of `terms` float32 additions."""
    x, w = x.astype(float), w.astype(float)
    assert (
        abs(got - x @ w.T) <= terms * 2.0**-24 * abs(x) @ (abs(w) + abs(w).max(1)[:, None]).T
    ).all()


@pytest.mark.sweep(at_most=10)
@pytest.mark.parametrize("name", EVERY)
def test_small_integers_are_exact(matmul_backend, rng, name):
    k = 600 if EVERY[name].element.has_nan else 601  # or else only the reference would take it
    q = mapped(exact(rng, (70, k), EVERY[name]), guarded)
    w, x = dequantized(q).astype(float), rng.integers(-3, 4, (41, k)).astype("bfloat16")
    for weight in (q, fb.pack(q)):
        for rows in (1, 41):
            assert (product(guarded(x[:rows]), weight) == x[:rows].astype(float) @ w.T).all()
    assert (
        fb.matmul(x[:3, :70], weight, out_dtype="float32") == x[:3, :70].astype(float) @ w
    ).all()


@pytest.mark.quick("uint4", "iq4_xs", "binary", "binary5p3se")
@pytest.mark.parametrize("name", EVERY)
def test_either_side_in_any_orientation(rng, name):
    a, b = (exact(rng, (n, 37), EVERY[name]) for n in (9, 70))
    x, w = (dequantized(q).astype(float) for q in (a, b))
    assert (product(a, b) == x @ w.T).all()
    assert (fb.matmul(fb.pack(b), b, transpose_a=True, out_dtype="float32") == w.T @ w).all()
    assert (fb.linear(x, fb.pack(b)) == x @ w.T).all()


@pytest.mark.sweep(at_most=5)
@pytest.mark.parametrize("name", ["nf4", "q8_0", "q4_0", "q3_k", "q4_k"])
def test_exact_activations_lose_nothing_and_ignore_the_batch(tier, rng, name):
    q, x = random_weight(rng, (70, 1100), name), rng.standard_normal((41, 1100)).astype("bfloat16")
    packed = fb.pack(q)
    assert_close(together := product(x, packed), x, dequantized(q), 64)
    assert_same(product(x[7], packed), together[7])


@pytest.mark.sweep(at_most=4)
@pytest.mark.parametrize("name", ["q8_0", "q4_1", "nf4", "q2_k", "uint8-rows", "int8", "binary"])
def test_keys_and_values(matmul_backend, rng, name):
    pytest.importorskip("torch.nn")  # the emulated Arm has no torch
    import torch

    with fb.use("reference"):
        k, v = (fb.quantize(rng.standard_normal((2, 90, n)), EVERY[name]) for n in (64, 40))
    for queries in (1, 30):
        q = rng.standard_normal((4, queries, 64), np.float32)
        plain = (torch.from_numpy(x).double() for x in (q, dequantized(k), dequantized(v)))
        wanted = torch.nn.functional.scaled_dot_product_attention(*plain, enable_gqa=True)
        got = fb.attention(q, mapped(k, guarded), mapped(v, guarded))
        np.testing.assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.sweep(at_most=12)
@pytest.mark.parametrize("name", WHOLE)
def test_int8_activations_give_the_product_of_the_rounded_input(dot_tier, rng, name):
    q = random_weight(rng, (150, 1077), WHOLE[name])
    x = (rng.standard_normal((41, 1077)) * rng.lognormal(0, 1, 1077)).astype("bfloat16")
    packed = fb.pack(mapped(q, guarded), activations="int8")
    together = product(guarded(x), packed)
    assert_close(together, rounded_to_int8(x), dequantized(q), 48)
    for rows in (np.s_[40:], np.s_[3:5], np.s_[5:12]):
        assert_same(product(guarded(x[rows]), packed), together[rows])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "element", ["int8", "uint8", "int7", "uint6", "int5", "uint4", "iq4", "e2m3"]
)
def test_the_largest_products_do_not_saturate(dot_tier, element):
    scheme = fb.Scheme(element, (1, 32))
    values = scheme.element.values
    codes = np.repeat([[values.argmin()], [values.argmax()]], 64, 1)
    grids = {role: np.full((2, 2), role == "scale", float) for role in grids_of(scheme)}
    q = fb.Quantized(packed_codes(codes, scheme.element.bits), grids.pop("scale"), scheme, **grids)
    x = np.repeat([[127], [-127]] * 20, 64, 1).astype("bfloat16")
    for rows in (x[:1], x):
        assert (
            product(rows, fb.pack(q, activations="int8"))
            == rows.astype(float) @ codes_of(q).astype(float).T
        ).all()


def test_the_rounding_is_quantize_s_on_every_tier(dot_tier, rng):
    x = (rng.standard_normal((7, 70)) * np.exp2(rng.integers(-100, 100, (7, 1)))).astype(np.float32)
    x[0], x[1, :64] = 0, np.arange(64) / 2 + 95.5
    identity = fb.pack(np.eye(70, dtype=np.int8), activations="int8")
    got = product(np.asfortranarray(x), identity)
    with fb.use("reference"):
        assert (got == product(x, identity)).all()
        assert (got == fb.dequantize(fb.quantize(x, fb.Scheme("int8", (1, 32))))).all()


@pytest.mark.parametrize("name", ["q4_k", "nf4"])
def test_the_reference_defines_it_and_the_docs_bound_it(rng, name):
    q, x = random_weight(rng, (20, 512), name), rng.standard_t(2, (3, 512)).astype(np.float32)
    packed, w = fb.pack(q, activations="int8"), dequantized(q).astype(float)
    with fb.use("reference"):
        wanted = product(x, packed)
    np.testing.assert_allclose(product(x, packed), wanted, atol=1e-5 * abs(wanted).max())
    bound = abs(x).reshape(3, -1, 32).max(2).repeat(32, 1) / 254 @ abs(w).T
    if name == "nf4":
        bound += abs(x) @ q.scale.repeat(64, 1).T / 254
    assert (abs(wanted - x @ w.T) <= bound).all()
    assert abs(wanted - x @ w.T).max() > 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["q4_0", "q4_k", "int8"])
def test_a_nan_or_an_infinity_reaches_its_own_row(dot_tier, rng, name):
    x = rng.standard_normal((41, 1077)).astype("bfloat16")
    x[1, 5], x[2, 1076], x[40, 600] = np.nan, np.inf, -np.inf
    w = rng.standard_normal((150, 1077), np.float32)
    w[:9], w[77, 300] = 0, np.nan
    with fb.use("reference"):
        q = fb.quantize(w, name)
    wanted = np.isin(np.arange(41), [1, 2, 40])[:, None] | (np.arange(150) == 77)
    for rows in (3, 41):
        assert (np.isnan(product(x[:rows], fb.pack(q, activations="int8"))) == wanted[:rows]).all()


def test_threads_change_no_bit(rng, threads):
    packed = fb.pack(random_weight(rng, (700, 1077), "q4_0"), activations="int8")
    x, results = rng.standard_normal((90, 1077)).astype("bfloat16"), set()
    for count in (1, 2, 7):
        threads(count)
        results.add(product(x, packed).tobytes() + product(x[0], packed).tobytes())
    assert len(results) == 1


def test_a_weight_packed_for_one_tier_serves_another(dot_tier, rng):
    q, x = random_weight(rng, (70, 300), "q4_k"), rng.standard_normal((3, 300)).astype("bfloat16")
    own = product(x, fb.pack(q, activations="int8"))
    with fb.use("reference"):
        foreign = fb.pack(q, activations="int8")
    assert_same(product(x, foreign), own)


def test_a_weight_packed_by_this_machine_serves_the_portable_kernel(rng):
    q, x = random_weight(rng, (70, 300), "q4_k"), rng.standard_normal((3, 300)).astype("bfloat16")
    packed = fb.pack(q, activations="int8")
    with running_on("generic"):
        assert_close(product(x, packed), rounded_to_int8(x), dequantized(q), 48)


def test_only_what_was_asked_for_is_rounded(rng):
    pytest.importorskip("torch.nn")  # the emulated Arm has no torch
    import torch

    q, x = random_weight(rng, (70, 64), "q4_0"), rng.standard_normal((5, 64), np.float32)
    packed, w = fb.pack(q, activations="INT8"), dequantized(q)
    assert "int8" not in str(fb.explain(fb.linear, x, fb.pack(q)))
    assert "input is rounded to int8" in str(fb.explain(fb.linear, x, packed))
    assert "int8" not in fb.explain(fb.linear, x.astype(float), packed).detail
    assert_close(fb.linear(x.astype(float), packed), x, w, 1)
    assert_same(fb.matmul(packed, x.T).T, product(x, packed))
    leaf, upstream = torch.from_numpy(x).requires_grad_(), torch.randn(5, 70)
    fb.linear(leaf, packed).backward(upstream)
    assert_close(leaf.grad.numpy(), upstream.numpy(), w.T, 64)
    narrow = fb.quantize(x, "nvfp4")
    assert_close(product(narrow, packed), rounded_to_int8(dequantized(narrow)), w, 48)


@pytest.mark.parametrize(
    ("device", "kernel", "instruction"),
    [
        ("zen4", "avx512_vnni", "vpdpbusd"),
        ("alderlake", "avx_vnni", "vpdpbusd"),
        ("avx512", "avx512", "pmaddubsw"),
        ("zen3", "avx2", "pmaddubsw"),
        ("graviton3", "neon_i8mm", "smmla"),
        ("neon", "neon", "16-bit lanes"),
    ],
)
def test_explain_names_the_instruction(device, kernel, instruction):
    packed = fb.pack(np.ones((8, 64), np.int8), activations="int8")
    e = fb.explain(fb.linear, np.ones(64, "bfloat16"), packed, device=device)
    assert (e.kernel, instruction in e.detail) == (f"cpu.{kernel}", True)


def test_a_packed_weight_remembers_its_activations(rng):
    plain = fb.pack(q := random_weight(rng, (70, 64), "q4_0"))
    packed = fb.pack(plain, activations="int8")
    assert (plain.activations, packed.activations) == (None, "int8")
    assert fb.pack(packed) is packed is fb.pack(packed, activations="int8")
    assert (
        repr(pickle.loads(pickle.dumps(packed)))
        == "Packed(shape=(70, 64), q4_0, activations='int8')"
    )
    assert_same(dequantized(packed[[69, 0]]), dequantized(q)[[69, 0]])
    assert product(np.ones((2, 0), "bfloat16"), fb.pack(q[:, :0], activations="int8")).sum() == 0


@pytest.mark.parametrize(
    ("weight", "activations", "message"),
    [
        ("fp8", "int8", "the codes of fp8 do not fit in int8"),
        (None, "int8", "plain float32 array do not fit"),
        (
            fb.Scheme("int4", (1, 24)),
            "int8",
            "int4 scaled in blocks of 1x24, and a block must be",
        ),
        ("q4_0", "fp8", "must be 'int8' or None"),
    ],
)
def test_what_cannot_take_them_is_refused(weight, activations, message):
    x = np.ones((2, 48), np.float32)
    with pytest.raises(ValueError, match=message):
        fb.pack(fb.quantize(x, weight) if weight else x, activations=activations)
