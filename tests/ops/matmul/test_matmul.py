import itertools
import math
import pickle

import machines
import numpy as np
import oracles
import pytest
from conftest import running_on
from harness import guarded, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import E8M0, FLOATS, NARROW, assert_same, dequantized, every_code, wide

import fewbits as fb

SCHEMES = ["fp8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
ROWS = (1, 2, 3, 5, 13, 50)  # between them, every inner loop


def values(x):
    return wide(dequantized(x) if isinstance(x, fb.Quantized) else x)


def make(rng, shape, kind):
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-2, 2, shape)
    if not isinstance(kind, str) or kind in SCHEMES:
        return fb.quantize(x * rng.lognormal(0, 1, (*shape[:-1], 1)), kind)
    return (np.abs(x) if kind.endswith("fnu") else x).astype(kind)


def assert_within_bound(actual, a, b, epsilon=2.0**-24):
    """The documented bound, for `a @ b` before any narrowing."""
    k = a.shape[-1]
    bound = (min(k, 512) + k / 128 + 8) * epsilon * (np.abs(a) @ np.abs(b))
    error = np.abs(wide(actual) - a @ b)
    assert actual.shape == np.shape(a @ b)
    assert (error <= bound).all(), (error / bound).max()


@pytest.mark.sweep(at_most=15)
@pytest.mark.parametrize("kind", [*FLOATS, *SCHEMES])
def test_every_weight_format(matmul_backend, rng, kind):
    weight = make(rng, (70, 300), kind)
    precise = kind == "float64"
    for w, m in itertools.product((weight, fb.pack(weight)), ROWS):
        x = make(rng, (m, 300), "bfloat16")
        y = fb.linear(x, w, out_dtype="float64" if precise else "float32")
        assert_within_bound(y, values(x), values(weight).T, 2.0 ** (-53 if precise else -24))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [*FLOATS, *SCHEMES, "int8", "int32", "bool"])
def test_every_activation_format(matmul_backend, rng, kind):
    x, weight = make(rng, (7, 300), kind), make(rng, (70, 300), "fp8-block")
    assert_within_bound(fb.linear(x, weight, out_dtype="float32"), values(x), values(weight).T)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [name for name in NARROW if name.startswith("float8")] + ["float6_e2m3fn", "float4_e2m1fn"],
)
def test_every_code_is_decoded_exactly(matmul_backend, name):
    codes = every_code(name)
    codes = codes[1:] if name == E8M0 else codes  # 2^-127 is subnormal, and a dot may flush it
    for usable in (codes, codes[np.isfinite(wide(codes))]):
        for position in range(4):
            weight = np.ones((usable.size, 4), name)
            weight[:, position] = usable
            for w, m in itertools.product((weight, fb.pack(weight)), (1, 6, 50)):
                x = np.zeros((m, 4), "bfloat16")
                x[:, position] = 1
                assert_same(fb.linear(x, w, out_dtype="float32")[-1], wide(usable) + 0.0)


@pytest.mark.sweep(at_most=3)
@pytest.mark.parametrize("element", ["e2m1", "e2m3", "e3m2", "e4m3fn"])
@pytest.mark.parametrize("scale", ["e8m0", "e4m3fn"])
def test_every_code_times_every_scale(matmul_backend, element, scale):
    scheme = fb.Scheme(element, (1, 16), scale)
    scales = every_code(scheme.scale.name)[:, None]
    scales = scales[~(np.abs(np.log2(np.abs(wide(scales[:, 0])) + 2.0**-120)) > 100)]
    codes = every_code(scheme.element.name)
    for start in range(0, codes.size, 15):  # so that codes meet every position in a run
        row = np.nan_to_num(wide(np.roll(codes, -start)[:16]))
        data = fb.quantize(np.tile(row, (len(scales), 1)), scheme, scale=1).data
        q = fb.Quantized(data, scales, scheme)
        for w, m in itertools.product((q, fb.pack(q)), (4, 48)):
            x = np.resize(np.eye(16, dtype="bfloat16"), (48, 16))
            y = np.concatenate([fb.linear(x[i : i + m], w, out_dtype="f32") for i in (0, 4, 8, 12)])
            assert_same(y[:16].T + 0, dequantized(q) + 0)


@pytest.mark.sweep(at_most=3)
@pytest.mark.parametrize("kind", ["mxfp8", "mxfp6", "nvfp4"])
def test_block_scales_in_every_orientation(matmul_backend, rng, kind):
    flips = itertools.product([False, True], repeat=2)
    for (flip_a, flip_b), (m, k, n) in itertools.product(flips, [(101, 555, 77), (3, 70, 601)]):
        a = make(rng, (k, m) if flip_a else (m, k), kind)
        b = make(rng, (n, k) if flip_b else (k, n), kind)
        left, right = values(a).T if flip_a else values(a), values(b).T if flip_b else values(b)
        for x, y in itertools.product((a, fb.pack(a)), (b, fb.pack(b))):
            z = fb.matmul(x, y, transpose_a=flip_a, transpose_b=flip_b, out_dtype="float32")
            assert_within_bound(z, left, right)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["fp8-block", "mxfp6", "nvfp4"])
def test_float64_meets_the_dequantized_values(backend, rng, kind):
    x, q = make(rng, (5, 300), "float64"), make(rng, (70, 300), kind)
    for w in (q, fb.pack(q)):
        assert_within_bound(fb.linear(x, w), x, values(q).T, 2.0**-53)
        assert_within_bound(fb.linear(w, np.tile(x, (9, 1)))[:, :5], values(q), x.T, 2.0**-53)


@st.composite
def problems(draw):
    sizes = st.sampled_from([1, 2, 3, 5, 16, 17, 49, 64, 65, 130])
    m, n, k = draw(sizes), draw(sizes), draw(sizes | st.sampled_from([0, 257, 1030, 4200]))
    batches = draw(st.sampled_from([((), ())] * 3 + [((2,), ()), ((), (3,)), ((2, 1), (3,))]))
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    operands = []
    for batch, shape in zip(batches, ((m, k), (k, n)), strict=True):
        flip = draw(st.booleans())
        shape = (*batch, *(shape[::-1] if flip else shape))
        kind = draw(st.sampled_from(["bfloat16", "float32", "float8_e4m3fn", *SCHEMES]))
        x = rng.integers(-4, 5, shape)
        q = fb.quantize(x, kind, scale=1) if kind in SCHEMES else None
        x = q.data if q else x.astype(kind)
        at_end, layout = (
            draw(st.booleans()),
            draw(st.sampled_from(["C", "C", "F", "odd", "packed"])),
        )
        if layout == "F":
            x = guarded(x.T, at_end).T
        elif layout == "odd":
            x = guarded(x.repeat(2, -1), at_end)[..., ::-1, ::2]
        else:
            x = guarded(x, at_end)
        if q:
            scale = (2.0 ** rng.integers(0, 3, q.scale.shape)).astype(q.scale.dtype)
            x = fb.Quantized(x, guarded(scale, at_end), kind, shape, global_divisor=0.5)
        exact = values(x).swapaxes(-1, -2) if flip else values(x)
        operands.append((x, layout == "packed" and not batch, flip, exact))
    return operands


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize("examples", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_small_integers_are_exact_in_any_arrangement(matmul_backend, examples):
    settings(max_examples=examples)(given(problems())(assert_exact))()


def assert_exact(problem):
    (_, _, flip_a, left), (_, _, flip_b, right) = problem
    a, b = (fb.pack(x) if packed else x for x, packed, _, _ in problem)
    expected = left @ right
    bias = guarded(np.arange(expected.shape[-1], dtype=np.float32))
    out = guarded(np.full(expected.shape, np.nan, np.float32))
    fb.matmul(a, b, transpose_a=flip_a, transpose_b=flip_b, bias=bias, scale=0.5, out=out)
    assert np.array_equal(out, expected * 0.5 + bias)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["float16", "float64", "float8_e5m2"])
@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([False, True], repeat=2)))
def test_larger_than_every_block(matmul_backend, rng, kind, flip_a, flip_b):
    a, b = (rng.integers(-3, 4, shape).astype(kind) for shape in ((601, 530), (530, 555)))
    stored = [x.T.copy() if flip else x for x, flip in ((a, flip_a), (b, flip_b))]
    y = fb.matmul(*stored, transpose_a=flip_a, transpose_b=flip_b, out_dtype="float32")
    assert np.array_equal(y, wide(a) @ wide(b))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "scheme",
    [
        *(fb.Scheme("e4m3fn", block) for block in [(1, 128), (1, 32), (None, 1), (3, 256), (7, 5)]),
        fb.Scheme("e2m1", (1, None)),
        fb.Scheme("e2m1", (16, 16), "e4m3fn"),
        fb.Scheme("e3m2", (1, 64), "bf16"),
        fb.Scheme("e5m2", (128, 128), "e8m0"),
    ],
    ids=str,
)
def test_custom_blocks_on_both_sides(matmul_backend, rng, scheme):
    weight = make(rng, (75, 1100), scheme)
    for w, m in itertools.product((weight, fb.pack(weight)), (1, 7, 50)):
        x = make(rng, (m, 1100), scheme)
        assert_within_bound(fb.linear(x, w, out_dtype="float32"), values(x), values(weight).T)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "blocks", [((1, 128), (128, 128)), ((128, 128), (1, 128)), (None, (1, None))]
)
def test_unlike_scaling_recipes_meet(matmul_backend, rng, blocks):
    x, weight = (make(rng, (140, 700), fb.Scheme("e4m3fn", block)) for block in blocks)
    for rows in (x, x[:3]):
        y = fb.linear(rows, weight, out_dtype="float32")
        assert_within_bound(y, values(rows), values(weight).T)


@pytest.mark.sweep
@pytest.mark.parametrize("x_kind", ["bfloat16", "float32"])
@pytest.mark.parametrize("kind", ["fp8", *SCHEMES[2:], "bfloat16", "float16", "float4_e2m1fn"])
def test_a_row_gives_the_same_bits_in_any_batch(tier, rng, threads, kind, x_kind):
    weight, x = fb.pack(make(rng, (150, 4500), kind)), make(rng, (61, 4500), x_kind)
    x[1] *= 1e-37  # products underflow
    x[2, ::300] *= 1e30  # too large to be raised
    bias = make(rng, (150,), "float32")

    def run(rows):
        return fb.linear(rows, weight, bias * 0, activation="gelu", out_dtype="float32").tobytes()

    alone = [run(row) for row in x]
    for count, m in zip(itertools.cycle((1, 3, 8)), (2, 3, 4, 5, 6, 7, 12, 32, 49, 61)):
        threads(count)
        assert run(x[:m]) == b"".join(alone[:m])
    assert (
        run(x[:60].reshape(3, 4, 5, -1)[:, ::-1]) != run(x[:60]) == run(x[:60].reshape(6, 10, -1))
    )
    assert run(np.asfortranarray(x)) == b"".join(alone)


@pytest.mark.parametrize("m", [1, 4, 30, 200])
def test_threads_change_nothing(tier, rng, threads, m):
    a, b = make(rng, (m, 900), "bfloat16"), make(rng, (333, 900), "fp8")
    results = set()
    for count in (1, 2, 7):
        threads(count)
        results.add(fb.linear(a, b, out_dtype="float32").tobytes())
    assert len(results) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("power", [-100, -20, 9, 60, 110])
def test_activations_of_any_magnitude(matmul_backend, rng, power, kind):
    weight = make(rng, (40, 600), kind)
    for w, m in itertools.product((weight, fb.pack(weight)), (1, 50)):
        x = make(rng, (m, 600), "float32") * np.float32(2.0**power)
        assert_within_bound(fb.linear(x, w), values(x), values(weight).T)


@pytest.mark.parametrize("power", [-100, 100])
def test_activations_and_block_scales_of_opposite_magnitudes(matmul_backend, rng, power):
    weight = fb.quantize(rng.standard_normal((40, 600)) * 2.0**-power, "mxfp4")
    for m in (1, 50):
        x = make(rng, (m, 600), "float32") * np.float32(2.0**power)
        assert_within_bound(fb.linear(x, fb.pack(weight)), values(x), values(weight).T)


@pytest.mark.parametrize("kind", ["bfloat16", "mxfp4"])
def test_every_width_of_the_last_panel(tier, rng, kind):
    x, dense = make(rng, (50, 64), "bfloat16"), make(rng, (129, 64), kind)
    for n in (1, 4, 5, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 72, 81, 96, 97, 129):
        weight = guarded(dense[:n].T).T if kind == "bfloat16" else fb.pack(dense[:n])
        product = fb.linear(x, weight, out=guarded(np.zeros((50, n), "float32")))
        assert_within_bound(product, values(x), values(dense[:n]).T)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_that_are_read_in_place_are_not_overrun(tier, rng, dtype):
    """Whole tiles of whole steps are not copied. Beside them is a NaN, or no memory at all."""
    for m, k, n in itertools.product((1, 4, 48, 50), (4, 62, 64, 68, 576), (3, 40)):
        x, weight = (rng.integers(-4, 5, (rows, k)).astype(dtype) for rows in (m, n))
        spaced = np.pad(x, ((0, 1), (0, 4)), constant_values=np.nan)[:m, :k]
        for a in (guarded(x), guarded(x[::-1])[::-1], spaced):
            product = fb.linear(a, weight, out_dtype="float32")
            assert (product == x.astype(float) @ weight.T.astype(float)).all(), (m, k, n)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [((), 17, 33, 16384), ((), 40, 3, 20001), ((3,), 4, 5, 16385), ((), 1, 2, 300_000)],
)
def test_a_long_sum_with_few_outputs_is_cut_into_parts(tier, rng, batch, m, n, k):
    """Small integers are exact, so a part that is lost, repeated or overrun shows."""
    shapes = (*batch, m, k), (*batch, k, n), (m, n)
    a, b, bias = (rng.integers(-3, 4, shape).astype("bfloat16") for shape in shapes)
    wanted = np.maximum(0.5 * (wide(a) @ wide(b)) + wide(bias), 0)
    options = {"bias": bias, "scale": 0.5, "activation": "relu", "out_dtype": "float32"}
    assert "add up the parts of K" in str(fb.explain(fb.matmul, a, b, **options))
    for x, y in itertools.product(*([guarded(z), guarded(z.mT.copy()).mT] for z in (a, b))):
        assert_same(wide(fb.matmul(x, y, **options)), wanted)
    assert_same(wide(fb.matmul(a[..., ::-1], b[..., ::-1, :], **options)), wanted)


@pytest.mark.parametrize(("kind", "epsilon"), [("float32", 2.0**-24), ("float64", 2.0**-53)])
def test_the_parts_of_a_long_sum_do_not_depend_on_the_threads(threads, rng, kind, epsilon):
    a, b = make(rng, (9, 50_000), kind), make(rng, (50_000, 7), kind)
    threads(1)
    alone = fb.matmul(a, b)
    assert_within_bound(alone, wide(a), wide(b), epsilon)
    threads(3)
    assert_same(fb.matmul(a, b), alone)


def test_thousands_of_small_products_are_each_done_once(threads, rng):
    a, b = rng.integers(-9, 9, (2, 4099, 3, 3)).astype("float32")
    for count in (1, 2, 3):
        threads(count)
        assert (fb.matmul(a, b, out=guarded(np.full_like(a, np.nan))) == a @ b).all()


def test_nan_and_infinity_reach_only_their_outputs(matmul_backend):
    weight = np.ones((20, 9), "float8_e4m3fn")
    for m in ROWS:
        x = np.ones((m, 9), "bfloat16")
        x[0, 8] = -np.inf
        expected = np.full((m, 20), 9.0)
        expected[0] = -np.inf
        for w in (weight, fb.pack(weight)):
            assert_same(fb.linear(x, w), expected)
        spoiled = weight.copy()
        spoiled[3, 4] = expected[:, 3] = np.nan
        for w in (spoiled, fb.pack(spoiled)):
            assert_same(fb.linear(x, w), expected)


def test_vectors_follow_numpy(matmul_backend, rng):
    shapes = [(40,), (40, 40), (3, 40, 40)]
    for left, right in itertools.product(shapes, repeat=2):
        for kind in ("bfloat16", "fp8"):
            a, b = make(rng, left, kind), make(rng, right, kind)
            bias = np.full(np.shape(values(a) @ values(b))[-1:], 0, np.float32)
            y = fb.matmul(a, b, bias=bias, out_dtype="float32")
            assert_within_bound(y, values(a), values(b))


@pytest.mark.parametrize("shape", [(), (5,), (70, 1), (70, 5), (2, 1, 5), (2, 70, 5)])
def test_bias_broadcasts(matmul_backend, rng, shape):
    a, b = np.ones((2, 70, 3), "bfloat16"), np.ones((3, 5), "bfloat16")
    bias = rng.integers(-9, 9, shape).astype("float16")
    assert np.array_equal(fb.matmul(a, b, bias=bias), np.full((2, 70, 5), 3) + bias)


def test_empty_shapes(matmul_backend):
    for m, k, n in [(0, 3, 4), (3, 4, 0), (3, 0, 4)]:
        weight = fb.quantize(np.ones((n, k)), "fp8-block")
        for w in (weight, fb.pack(weight)):
            y = fb.linear(np.ones((m, k), "bfloat16"), w, np.full(n, 2.0))
            assert_same(y, np.full((m, n), 2.0))


def test_cases_that_other_tools_get_wrong(matmul_backend):
    sixteens = fb.full((1, 4), 16, "e4m3fn")
    assert fb.matmul(sixteens, sixteens.T).item() == 1024
    assert_same(fb.matmul(fb.ones((3, 5), "e5m2"), fb.ones((5, 7), "e5m2")), np.full((3, 7), 5))
    x = np.array([256, 1], "bfloat16")
    assert fb.matmul(x, fb.ones(2, "bf16"), bias=np.array(-256, "bfloat16")) == 1
    assert fb.matmul(-x[1:], 2 * x[1:], bias=1.0, activation="relu") == 0


def test_float32_activations_are_not_narrowed(matmul_backend):
    x = np.full((1, 1), 1 + 2**-23, np.float32)
    assert fb.linear(x, fb.pack(fb.ones((1, 1), "e4m3fn"))) == x


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("relu", lambda z: max(z, 0.0)),
        ("gelu", lambda z: z * math.erfc(-z / math.sqrt(2)) / 2),
        (
            "gelu_tanh",
            lambda z: z * (1 + math.tanh((2 / math.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
        ),
        ("silu", lambda z: z * (1 + math.tanh(z / 2)) / 2),
    ],
)
def test_activations(matmul_backend, activation, exact):
    z = np.concatenate([np.linspace(-16, 16, 4001), np.geomspace(1e-30, 1e38, 99), [-99, -3e38]])
    z = z.astype(np.float32)

    def run(z):
        return fb.linear(np.ones(1, np.float32), z[:, None], activation=activation)

    expected = np.array([exact(v) for v in z.tolist()])
    assert (np.abs(run(z) - expected) <= 2.0**-22 * np.abs(z)).all()
    tail = (z < 0) & (z > -5)
    assert run(z)[tail] == pytest.approx(expected[tail], rel=4e-6, abs=0)
    specials = run(np.array([np.nan, np.inf, -np.inf], np.float32))
    assert_same(specials + 0, [np.nan, np.inf, 0])


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*has no NaN")
@pytest.mark.parametrize("name", [name for name in FLOATS if name != E8M0])
def test_every_output_format(backend, name):
    z = np.array([0.3, 1.0625 + 2**-13, 2.5, 1e30, -1e30, np.inf, np.nan], np.float32)
    fi = oracles.INFOS[name]
    expected = np.where(np.isinf(z), oracles.rounded(fi, z, saturate=False), oracles.rounded(fi, z))
    y = fb.linear(np.ones(1, np.float32), z[:, None], out_dtype=name)
    assert y.dtype == name
    assert_same(y, expected)


def test_integer_and_fp4_outputs(backend):
    z = np.array([[2.5], [-300], [np.nan]], np.float32)
    assert fb.linear(np.ones(1, np.float32), z, out_dtype="int8").tolist() == [2, -128, 0]
    with pytest.warns(RuntimeWarning, match="has no NaN"):
        assert fb.linear(np.ones(1, np.float32), z, out_dtype="e2m1").tolist() == [2, -6, 6]


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float8_e4m3fn", "float4_e2m1fn", "bfloat16"),
        ("fp8", "fp8", "bfloat16"),
        ("float16", "fp8", "float16"),
        ("float16", "float8_e8m0fnu", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float16", "int8", "float16"),
        ("bfloat16", "int16", "float32"),
        ("float32", "int32", "float64"),
        ("fp8", "float64", "float64"),
    ],
)
def test_result_types(rng, a, b, result):
    x, w = make(rng, (2, 2), a), make(rng, (2, 2), b)
    with fb.use("reference"):
        assert fb.matmul(x, w, bias=np.ones(2)).dtype == fb.linear(x, fb.pack(w)).dtype == result


def test_out_may_be_strided_or_an_input(matmul_backend, rng):
    a, b = (rng.integers(-3, 4, (600, 600)).astype(np.float32) for _ in range(2))
    expected = a @ b + a
    assert fb.matmul(a, b, bias=a, out=a) is a
    assert np.array_equal(a, expected)
    out = np.zeros((1200, 9), np.float32)
    fb.matmul(b[:9], b, out=out[::-2].T)
    assert np.array_equal(out[::-2].T, b[:9] @ b)
    assert not out[::2].any()


def test_a_packed_weight_is_a_snapshot_and_an_unpacked_one_is_not():
    q, x = fb.quantize(np.full((3, 4), 448.0), "fp8"), np.ones(4, np.float32)
    packed = fb.pack(q)
    assert fb.linear(x, q)[0] == 4 * 448
    q.data[...], q.scale[...] = 1, 2
    assert (fb.linear(x, q)[0], fb.linear(x, packed)[0]) == (8, 4 * 448)


@pytest.mark.sweep
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8", "mxfp6"])
def test_a_weight_packed_for_another_tier(matmul_backend, rng, scheme):
    weight, x = make(rng, (70, 131), scheme), make(rng, (5, 131), "bfloat16")
    pickles = set()
    for packer in ("reference", *machines.MACHINES):
        with running_on(packer):
            packed = fb.pack(weight)
        assert_within_bound(fb.linear(x, packed, out_dtype="float32"), values(x), values(weight).T)
        pickles.add(pickle.dumps(packed))
    assert len(pickles) == 1


@pytest.mark.parametrize("shape", [(576, 576), (1536, 576), (50257, 768)])
@pytest.mark.parametrize("scheme", ["fp8", "mxfp6", "nvfp4"])
def test_packing_adds_little(shape, scheme):
    q = fb.quantize(np.broadcast_to(np.float32(1), shape), scheme)
    assert q.nbytes <= fb.pack(q).nbytes <= 1.05 * q.nbytes


def test_scratch_does_not_grow_with_the_weight():
    growth = run_python(
        """
        import harness, numpy as np, fewbits as fb
        fb.set_num_threads(2)
        def run(w):
            x = fb.ones((64, w.shape[0]), "bf16")
            for rows in (x[0], x[:8], x):
                fb.linear(rows, w), fb.matmul(rows, w), fb.matmul(w, rows.T)
        small, large = (fb.Quantized(np.ones((n, n), "u1"), np.ones(n), "fp8") for n in (99, 8192))
        run(small)
        before = harness.peak_memory()
        run(large)
        print(harness.peak_memory() - before)
        """
    )
    assert int(growth) < 12 << 20
