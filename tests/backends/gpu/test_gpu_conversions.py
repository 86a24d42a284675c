"""Casts, fills and quantization give the reference's bits."""

import numpy as np
import pytest
from codes import dequantized
from places import assert_same, assert_same_quantized, on
from scheme_cases import EVERY

import fewbits as fb
from fewbits.arrays.buffers import allocate, contiguous
from fewbits.backends.gpu import language
from fewbits.cli.check import verdicts
from fewbits.cli.samples import samples
from fewbits.formats.rounding import MODES
from fewbits.formats.schemes import SCHEMES

SAMPLES = [sample for sample in samples() if sample.operation != "linear"]
OWN_SCHEMES = [
    fb.Scheme("e5m2", (3, 7), "e8m0"),
    fb.Scheme("e2m1", None, "fp16"),
    fb.Scheme("e2m3", (None, 3), "bf16"),
    fb.Scheme("e3m2", (4, 24), "e4m3fn"),
    fb.Scheme("e4m3fnuz", (None, 1)),
    fb.Scheme("e4m3fn", (2, 64)),
]


def reference(function, *arguments, **options):
    with fb.use("reference"):
        return function(*arguments, **options)


def wild(rng, *shape, dtype=np.float32):
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-12, 12, shape)).astype(dtype)


# The first has every conversion in hardware, and the second has none.
@pytest.mark.quick("sm_90-cast", "sm_90-full", "gfx942-cast", "gfx942-pack")
@on("sm_90", "gfx942")
@pytest.mark.parametrize(
    "operation", ["cast", "round_to", "full", "quantize", "dequantize", "pack"]
)
def test_the_samples_of_check(gpu, operation):
    mine = [sample for sample in SAMPLES if sample.operation == operation]
    found = [(s.label, *verdict) for s in mine for verdict in verdicts(s, gpu.library, gpu.device)]
    assert found
    assert [each for each in found if each[2]] == []


@on("sm_90")
@pytest.mark.parametrize("mode", MODES)
def test_wide_sources_round_once(gpu, rng, mode):
    ties = np.array(
        [3 + 2**-7 + 2**-35, 2.125 + 2**-35, 1 + 2**-11 + 2**-40, 1e-310, 1e300, np.inf]
    )
    integers = rng.integers(-(2**63), 2**63, 200) >> rng.integers(0, 63, 200)
    sources = [
        np.concatenate([ties, -ties, wild(rng, 200, dtype=float)]),
        integers,
        integers.astype("u8"),
    ]
    for x in [*sources, integers.astype("i1"), integers > 0]:
        for dtype in ("float16", "float32", "int16", "uint64"):
            options = {"rounding": mode, "seed": 5}
            assert_same(
                gpu.get(fb.cast(gpu.put(x), dtype, **options)),
                reference(fb.cast, x, dtype, **options),
            )


@on("sm_90", "sm_89")
def test_every_16_bit_value_under_each_overflow_rule(gpu):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    for fmt, saturate in [
        ("e4m3fn", True),
        ("e4m3fn", False),
        ("e5m2", True),
        ("e2m1", True),
        ("e3m2", True),
    ]:
        got = fb.round_to(gpu.put(x), fmt, saturate=saturate)
        assert_same(gpu.get(got), reference(fb.round_to, x, fmt, saturate=saturate))


VIEWS = {
    "transposed": lambda x: x.swapaxes(0, 2),
    "stepped": lambda x: x[::2, 1:, ::3],
    "off alignment": lambda x: x.reshape(-1)[1:4100],
    "a column": lambda x: x[:, :, 5],
    "no axes": lambda x: x[1:2, 2:3, 3:4].reshape(()),
    "empty": lambda x: x[:, :0],
    "empty rows": lambda x: x[..., :0],
    "reversed": lambda x: x[::-1, :, ::-1],
}


@pytest.mark.sweep(at_most=4)
@pytest.mark.every_triton
@on("sm_90", "cupy sm_75", "sm_61")
@pytest.mark.parametrize("view", VIEWS)
def test_any_view(gpu, rng, view):
    x = wild(rng, 3, 21, 70)
    if (gpu.library, view) == ("torch", "reversed"):
        x = x[:1].copy()  # torch has no negative strides, but has zero ones
        ours, theirs = gpu.put(x).expand(3, 21, 70), np.broadcast_to(x, (3, 21, 70))
    else:
        ours, theirs = VIEWS[view](gpu.put(x)), VIEWS[view](x)
    options = {"rounding": "stochastic", "seed": 3}
    assert_same(
        gpu.get(fb.cast(ours, "fp16", **options)), reference(fb.cast, theirs, "fp16", **options)
    )
    for scheme in ("fp8", "nvfp4"):
        assert_same_quantized(
            gpu, fb.quantize(ours, scheme), reference(fb.quantize, theirs, scheme)
        )


@on("sm_90", "cupy sm_90", "cupy sm_61")
def test_out_may_be_strided_and_may_overlap(gpu, rng):
    x = wild(rng, 9000)
    whole = gpu.put(x)
    fb.cast(whole[1:-1], "float32", out=whole[2:])
    x[2:] = x[1:-1].copy()
    fb.cast(gpu.put(np.arange(3000.0)), "float32", out=whole[::3])
    x[::3] = np.arange(3000)
    assert_same(gpu.get(whole), x)


@pytest.mark.sweep(at_most=4)
@on("sm_90")
@pytest.mark.parametrize(
    "scheme", [*(x for name, x in SCHEMES.items() if name not in EVERY), *OWN_SCHEMES], ids=str
)
def test_any_shape_in_any_scheme(gpu, rng, scheme):
    for shape, dtype in [((2, 5, 67), "float16"), ((131, 48), "float64"), ((33,), "int16")]:
        x = wild(rng, *shape, dtype=dtype)
        if dtype != "int16":
            x.reshape(-1)[[7, 150, 400]] = np.nan, -np.inf, 0
        q, wanted = fb.quantize(gpu.put(x), scheme), reference(fb.quantize, x, scheme)
        assert_same_quantized(gpu, q, wanted)
        assert_same(gpu.get(fb.dequantize(q, "fp16")), reference(fb.dequantize, wanted, "fp16"))


@pytest.mark.quick(*(f"sm_90-{name}" for name in ("uint4", "q2_k", "nf4", "q5_0")))
@on("sm_90", "cupy sm_80")
@pytest.mark.parametrize("name", EVERY)
def test_integers_and_codebooks(gpu, rng, name):
    x = wild(rng, 2, 3, 70, dtype="float16")
    x[0, 1], x[1, 2, 40] = 0, np.inf
    q, wanted = fb.quantize(gpu.put(x), EVERY[name]), reference(fb.quantize, x, EVERY[name])
    assert_same_quantized(gpu, q, wanted)
    assert_same(gpu.get(fb.dequantize(q[1])), dequantized(wanted[1]))


@on("sm_90", "cupy sm_80", "sm_61")
def test_the_options_of_quantize(gpu, rng):
    x = wild(rng, 6, 96)
    x[2, 3] = np.inf
    grid = np.exp2(rng.integers(-3, 3, (6, 3))).astype(np.float32)
    for scheme, options in [
        ("fp8-tensor", {"scale": 1e-38}),
        ("mxfp4", {"scale": 0.5}),
        (fb.Scheme("e2m3", (1, 32)), {"scale": grid}),
        ("nvfp4", {"global_scale": 0.25}),
        ("nvfp4", {"global_scale": np.full(1, 0.3, np.float32)}),
        ("mxfp8", {"rounding": "stochastic", "seed": 2}),
        *(("mxfp6", {"scale_rule": rule}) for rule in ("floor", "ceil", "rceil")),
    ]:
        placed = {k: gpu.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        got = fb.quantize(gpu.put(x), scheme, **placed)
        assert_same_quantized(gpu, got, reference(fb.quantize, x, scheme, **options))


@on("sm_90")
def test_rows_longer_than_any_tile(gpu, rng):
    x = wild(rng, 2, 33000)
    assert "a pass for the absmax" in fb.explain(fb.quantize, x, "fp8", device="sm_90").detail
    assert_same_quantized(gpu, fb.quantize(gpu.put(x), "fp8"), reference(fb.quantize, x, "fp8"))


@on("sm_90", "cupy gfx90a", "sm_52")
def test_fills(gpu):
    like = gpu.put(np.ones(1))
    for shape, value, dtype in [
        ((), 2**64 - 1, "uint64"),
        ((3, 1400), 1e5, "fp16"),
        ((0, 2), 1, "int8"),
        (5, 2**70 + 1, "float32"),
    ]:
        assert_same(gpu.get(fb.full(shape, value, dtype, like=like)), fb.full(shape, value, dtype))
    assert gpu.get(fb.zeros(3, "bf16", like=like)).tolist() == [0, 0, 0]


@on("sm_90")
def test_offsets_past_2_to_the_31(gpu, rng):
    x, weight = rng.integers(-4, 5, (2, 3, 64)).astype(np.float16)
    pitch = (1 << 30) + 64
    room = allocate(contiguous(fb.Format(5, 10), (3, pitch), gpu.library, gpu.device))
    far = fb.cast(gpu.put(x), "fp16", out=room.owner[:, :64])
    assert 2 * pitch > language.WIDE_FROM
    assert_same(gpu.get(fb.cast(far, "float32")), x.astype(np.float32))
    assert_same_quantized(gpu, fb.quantize(far, "mxfp4"), fb.quantize(x, "mxfp4"))
    for kernel in ("gpu.rows", "gpu.fma"):
        with gpu.using(kernel):
            assert_same(gpu.get(fb.linear(gpu.put(weight), far)), weight @ x.T)
