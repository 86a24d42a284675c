"""Every matmul kernel against float64."""

import re

import numpy as np
import pytest
import scheme_cases
from places import assert_same, on

import fewbits as fb
from fewbits.backends.gpu.matmul import panels
from fewbits.cli import check
from fewbits.cli.samples import product_bound, samples, values_of
from fewbits.formats.schemes import SCHEMES

SAMPLES = [sample for sample in samples() if sample.operation == "linear" and sample.on_gpu]


def exact(rng, shape, kind):
    """Small integers and powers of two, which every order of summation adds without error."""
    if isinstance(kind, fb.Scheme) or kind in SCHEMES:
        return scheme_cases.exact(rng, shape, kind)
    return fb.cast(rng.integers(-3, 4, shape), kind)


def put(gpu, x):
    if gpu.library == "cupy" and isinstance(x, np.ndarray) and "float8" in x.dtype.name:
        pytest.skip("CuPy has no fp8")
    return gpu.put(x)


def assert_exact(gpu, kernel, a, b, flip_a=False, flip_b=True, pack=False):
    left, right = put(gpu, a), fb.pack(put(gpu, b)) if pack else put(gpu, b)
    with gpu.using(kernel):
        got = fb.matmul(left, right, transpose_a=flip_a, transpose_b=flip_b, out_dtype="float32")
    a, b = (
        values_of(x).swapaxes(-1, -2) if flip else values_of(x)
        for x, flip in ((a, flip_a), (b, flip_b))
    )
    np.testing.assert_array_equal(gpu.get(got), a @ b)


@pytest.mark.quick("sm_90-many rows of float16", "sm_90-bias", "sm_75-bias")
@on("sm_90", "sm_75")
@pytest.mark.parametrize(
    "rows",
    [
        "one row of bfloat16",
        "one row of f",
        "many rows of float16",
        "many rows of bfloat16",
        "many rows of (?!b?float16)",
        "bias",
    ],
)
def test_the_samples_of_check(gpu, rows, monkeypatch):
    if gpu.machine:  # forcing every other kernel as well is slow to interpret
        monkeypatch.setattr(check, "admitted", lambda call, _: [fb.explain(call).kernel])
    mine = [sample for sample in SAMPLES if re.match(rows, sample.label)]
    found = [
        (s.label, *verdict) for s in mine for verdict in check.verdicts(s, gpu.library, gpu.device)
    ]
    assert found
    assert [each for each in found if each[2]] == []


WEIGHTS = [*SCHEMES, "e4m3fn", fb.Scheme("e5m2", (3, 7), "e8m0"), fb.Scheme("e2m1", (2, 48))]
WEIGHTS += [
    scheme_cases.OWN[name] for name in ("binary", "table-of-40", "uint8-rows", "binary5p3se")
]


@pytest.mark.sweep(at_most=9)
@on("sm_80")
@pytest.mark.parametrize("weight", WEIGHTS, ids=str)
@pytest.mark.parametrize(("kernel", "rows"), [("gpu.rows", 3), ("gpu.half", 17), ("gpu.fma", 5)])
def test_small_integers_are_exact(gpu, rng, kernel, rows, weight):
    if kernel == "gpu.half" and weight in ("nf4", "q4_1", "q5_1", "q2_k", "q4_k", "q5_k"):
        kernel = "gpu.fma"  # since 16 bits do not hold their values
    assert_exact(
        gpu, kernel, exact(rng, (rows, 135), "bf16"), exact(rng, (11, 135), weight), pack=True
    )
    assert_exact(gpu, kernel, exact(rng, (rows, 64), "bf16"), exact(rng, (9, 64), weight))


@pytest.mark.sweep
@on("sm_80")
@pytest.mark.parametrize("weight", ["fp8", "mxfp4", "mxfp6", "fp16"])
@pytest.mark.parametrize(("kernel", "rows"), [("gpu.rows", 1), ("gpu.half", 70), ("gpu.fma", 5)])
def test_transposes_and_batches(gpu, rng, kernel, rows, weight):
    kind = "fp16" if weight == "fp16" else "bf16"
    if weight != "fp8" or kernel != "gpu.half":  # float32 scales along K fit no 16-bit operand
        assert_exact(
            gpu, kernel, exact(rng, (40, rows), kind), exact(rng, (40, 35), weight), True, False
        )
    assert_exact(gpu, kernel, exact(rng, (2, 1, rows, 33), kind), exact(rng, (2, 7, 33), weight))
    assert_exact(gpu, kernel, exact(rng, (9, 32), weight), exact(rng, (rows, 32), kind))


@pytest.mark.sweep
@on("sm_75", "sm_90")
@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp6"])
def test_codes_packed_across_a_few_rows(gpu, rng, scheme):
    assert_exact(gpu, "gpu", exact(rng, (32, 3), scheme), exact(rng, (9, 32), "bf16"), flip_a=True)
    for rows in (1, 9):
        assert_exact(
            gpu, "gpu", exact(rng, (rows, 32), "bf16"), exact(rng, (32, 32), scheme), flip_b=False
        )


@pytest.mark.sweep
@pytest.mark.every_triton
@on("sm_89", "gfx942")
@pytest.mark.parametrize(
    ("a", "b"),
    [("e4m3fn", "e4m3fn"), (fb.Scheme("e4m3fn", (1, 128)), "fp8-block"), ("fp8-tensor", "fp8")],
    ids=str,
)
def test_fp8_tensor_cores(gpu, rng, a, b):
    assert_exact(gpu, "gpu.fp8", exact(rng, (70, 300), a), exact(rng, (133, 300), b))


@pytest.mark.sweep(at_most=2)
@on("sm_100", "gfx950", "cupy sm_120")
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", fb.Scheme("e5m2", (1, 32), "e8m0")], ids=str)
def test_block_scaled_units(gpu, rng, scheme):
    if gpu.machine:
        pytest.importorskip("triton", minversion="3.7", reason="3.6 cannot interpret dot_scaled")
    a, b = exact(rng, (2, 9, 160), scheme), exact(rng, (133, 160), scheme)
    assert_exact(gpu, "gpu.mx", a, b)
    assert_exact(gpu, "gpu.mx", a, b, pack=True)


@pytest.mark.sweep(at_most=2)
@pytest.mark.every_triton
@on("sm_90")
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp8-block"])
def test_tensor_descriptors(gpu, rng, kind):
    a, b = exact(rng, (2, 130, 528), kind), exact(rng, (128, 528), kind)
    assert_exact(gpu, "gpu.descriptors", a, b, pack=True)


@pytest.mark.parametrize(
    ("kernel", "reason", "a", "b", "k"),
    [
        ("mx", "a is not MX", "bf16", "mxfp4", 512),
        ("mx", "b is not MX", "mxfp4", "nvfp4", 512),
        ("mx", "a is not MX", "mxfp6", "mxfp6", 512),
        ("mx", "same elements", "mxfp8", "mxfp4", 512),
        ("mx", "within a block", "mxfp4", "mxfp4", 500),
        ("descriptors", "b must be decoded", "bf16", "fp8", 512),
        ("descriptors", "aligned", "bf16", "bf16", 513),
        ("descriptors", "K from 512", "bf16", "bf16", 256),
    ],
)
def test_what_the_newest_units_refuse(rng, kernel, reason, a, b, k):
    operands = exact(rng, (128, k), a), exact(rng, (128, k), b)
    refused = fb.explain(fb.linear, *operands, scale=2.0, device="sm_100").refused
    assert reason in refused[f"gpu.{kernel}"][0]


@pytest.mark.sweep
@on("sm_90", "gfx942", "sm_80")
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("element", ["e4m3fn", "e5m2", "e4m3fnuz"])
def test_every_fp8_code_reaches_the_sum(gpu, rows, element):
    codes = np.zeros((256, 32), np.uint8)
    codes[:, 5] = np.arange(256)
    scheme = fb.Scheme(element, None)
    weight, x = fb.Quantized(codes, 1.0, scheme), fb.quantize(np.ones((rows, 32)), scheme, scale=1)
    got = gpu.get(fb.linear(gpu.put(x), gpu.put(weight), out_dtype="float32"))
    np.testing.assert_array_equal(got, np.tile(values_of(weight)[:, 5], (rows, 1)))


@pytest.mark.sweep(at_most=2)
@pytest.mark.every_triton
@on("sm_75", "cupy sm_70")
@pytest.mark.parametrize(
    ("x", "weight"), [("fp16", "nvfp4"), ("bf16", "fp8-block"), ("fp8-block", "fp8-block")]
)
def test_several_panels_each_way(gpu, rng, monkeypatch, x, weight):
    monkeypatch.setattr(panels, "_PANEL_ROWS", 64)
    assert_exact(gpu, "gpu.panels", exact(rng, (67, 130), x), exact(rng, (70, 130), weight))


@on("sm_75")
def test_panels_narrow_nothing(gpu):
    x, weight = np.zeros((12, 64), np.float32), np.zeros((20, 64), np.float32)
    x[:, 40], x[3, 0], x[4, 1] = 2.0**-90, 2.0**100, np.inf
    weight[:, 40], weight[5, 2] = 3, 2.0**90
    q = fb.quantize(weight, "mxfp4")
    with gpu.using("gpu.panels"):
        got = fb.linear(gpu.put(x.astype("bfloat16")), gpu.put(q), out_dtype="float32")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(gpu.get(got), x.astype(float) @ values_of(q).T)


@pytest.mark.sweep
@on("sm_90", "sm_75", "sm_61")
@pytest.mark.parametrize("rows", [1, 12])
def test_the_epilogue(gpu, rng, rows):
    x, weight = exact(rng, (rows, 48), "fp16"), exact(rng, (10, 48), "nvfp4")
    bias, scale = rng.standard_normal((rows, 1)), np.full((), 0.375, np.float32)
    for activation in ("relu", "gelu", "gelu_tanh", "silu"):
        options = {"activation": activation, "out_dtype": "float32"}
        got = fb.linear(gpu.put(x), gpu.put(weight), gpu.put(bias), scale=gpu.put(scale), **options)
        with fb.use("reference"):
            wanted = fb.linear(x, weight, bias, scale=scale, **options)
        np.testing.assert_allclose(gpu.get(got), wanted, rtol=1e-6, atol=1e-6)
    out = gpu.put(np.zeros((10, 2 * rows), np.int8))
    fb.linear(gpu.put(x), gpu.put(weight), scale=16, out=out[:, ::2].swapaxes(0, 1))
    assert_same(gpu.get(out)[:, ::2].T, fb.linear(x, weight, scale=16, out_dtype="int8"))
    assert not gpu.get(out)[:, 1::2].any()


@pytest.mark.every_triton
@on("sm_90", "cupy sm_75", "cupy sm_61")
def test_edges(gpu, rng):
    for a, b in [
        ((3, 0), (0, 4)),
        ((0, 5), (5, 4)),
        ((5,), (5,)),
        ((2, 3, 5), (5,)),
        ((3, 1), (1, 1)),
    ]:
        a, b = exact(rng, a, "fp16"), exact(rng, b, "fp16")
        got = fb.matmul(gpu.put(a), gpu.put(b), bias=gpu.put(np.ones((), np.float32)))
        np.testing.assert_array_equal(gpu.get(got), a @ b + 1)
    square = exact(rng, (20, 20), "fp16")
    there = gpu.put(square)
    np.testing.assert_array_equal(gpu.get(fb.matmul(there, there, out=there)), square @ square)


@on("sm_90", "sm_75")
@pytest.mark.parametrize(("dtype", "unit"), [("float32", 1), ("float64", 2.0**-29)])
def test_wide_activations_are_not_narrowed(gpu, rng, dtype, unit):
    x, weight = (
        rng.standard_normal((9, 50)).astype(dtype),
        fb.quantize(rng.standard_normal((20, 50)), "nvfp4"),
    )
    error = gpu.get(fb.linear(gpu.put(x), gpu.put(weight))) - x.astype(float) @ values_of(weight).T
    assert (
        abs(error) <= unit * product_bound("gpu.fma", 50) * (abs(x) @ abs(values_of(weight)).T)
    ).all()


@on()
def test_large_tiles_and_long_sums(gpu, rng):
    """Too slow to interpret."""
    for rows, x, weight in [
        (2100, "fp8", "fp8"),
        (2100, "bf16", "nvfp4"),
        (2100, "fp16", "fp16"),
        (1, "bf16", "mxfp4"),
        (24, "bf16", "fp8-block"),
    ]:
        assert_exact(gpu, "gpu", exact(rng, (rows, 4096), x), exact(rng, (2200, 4096), weight))


@on()
def test_the_full_tiles_of_check(gpu):
    mine = [sample for sample in SAMPLES if sample.label.startswith("full tiles")]
    assert {problem for s in mine for _, problem in check.verdicts(s, gpu.library, gpu.device)} == {
        None
    }


def test_check_reaches_the_tiles_of_real_layers():
    details = " ".join(fb.explain(s.function, *s.arguments, device="sm_90").detail for s in SAMPLES)
    assert all(tile in details for tile in ("128 x 256 x 64", "128 x 128 x 128", "64 x 16 x 128"))


@on()
def test_fp8_sums_are_promoted(gpu):
    """Summed in the tensor core's own precision, the small products would all be lost."""
    x = np.full((64, 8192), 2.0**-4)
    x[:, 0] = 256
    q = gpu.put(fb.quantize(x, "fp8-tensor", scale=1))
    with gpu.using("gpu.fp8"):
        got = gpu.get(fb.linear(q, q, out_dtype="float32"))
    assert ((got - 65536) >= (8192 - 128) * 2.0**-8).all()
