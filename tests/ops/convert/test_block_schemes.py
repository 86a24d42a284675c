"""MX and NVFP4, sub-byte storage, and indexing."""

import math
import pickle
from fractions import Fraction

import gfloat
import numpy as np
import oracles
import pytest
from conftest import running_on
from gfloat import formats
from harness import DATA, guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from oracles import assert_same, codes_of, dequantized, wide

import fewbits as fb

MX = ["mxfp8", "mxfp6", "mxfp4"]
GENERAL = [
    fb.Scheme("e3m2", (1, 64), "e8m0"),
    fb.Scheme("e2m1", (16, 16), "e4m3fn"),
    fb.Scheme("e2m3", (None, 3), "bf16"),
    fb.Scheme("e2m1", (1, None)),
    fb.Scheme("e2m1", None, "fp16"),
    fb.Scheme("e5m2", (3, 7), "e8m0"),
]


def blocks_of(x, size):
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % size)))
    return padded.reshape(len(x), -1, size)


def exponent_by_hand(peak, fi, rule):
    def floor_log2(value):
        guess = value.numerator.bit_length() - value.denominator.bit_length()
        return guess - (Fraction(2) ** guess > value)

    peak, top = Fraction(peak), Fraction(fi.max)
    unit = Fraction(2) ** (floor_log2(peak) - fi.tSignificandBits)
    return {
        "floor": floor_log2(peak) - floor_log2(top),
        "ceil": -floor_log2(1 / peak) - floor_log2(top),
        "rceil": -floor_log2(top / peak),
        "even": floor_log2(round(peak / unit) * unit) - floor_log2(top),
    }[rule]


@pytest.mark.sweep
@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("scheme", MX)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_mx_scales_and_codes(backend, rng, scheme, rule, dtype):
    x = rng.uniform(-1, 1, (4, 1100))
    # Every significand at which a rule steps up, with its neighbours.
    steps = np.array([1, 1.5, 1.75, 1.875, 1.9375, 2], dtype)
    edges = (steps.view(f"u{steps.itemsize}") + np.array([[0], [1], [2]], "u1") - 1).view(dtype)
    x[0, 5 : 32 * 18 : 32] = edges.ravel()
    x = guarded((x * 2.0 ** np.array([[0], [-40], [70], [-118]])).astype(dtype))
    q = fb.quantize(x, scheme, scale_rule=rule)
    fi = oracles.INFOS[q.scheme.element.name]
    peaks = np.abs(blocks_of(wide(x), 32)).max(-1)
    scales = 2.0 ** np.vectorize(exponent_by_hand)(peaks, fi, rule).clip(-127, None)
    assert q.scale.dtype == oracles.E8M0
    assert_same(q.scale, scales)
    assert_same(codes_of(q), oracles.rounded(fi, wide(x) / scales.repeat(32, 1)[:, :1100]))
    assert_same(fb.dequantize(q), dequantized(q))


@pytest.mark.parametrize(
    ("scheme", "info"),
    [
        ("mxfp8", formats.format_info_mxfp8_e4m3),
        ("mxfp6", formats.format_info_mxfp6_e2m3),
        ("mxfp4", formats.format_info_mxfp4_e2m1),
    ],
)
def test_the_floor_rule_is_the_ocp_standard(rng, scheme, info):
    x = rng.standard_normal((9, 32)) * 100
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x]
    assert_same(fb.dequantize(fb.quantize(x, scheme, scale_rule="floor")), expected)


def test_a_rule_decides_whether_the_peak_is_clipped(backend):
    def peak(scheme, rule):
        return fb.dequantize(fb.quantize([7.9, 1, 0], scheme, scale_rule=rule))[0]

    assert [peak(s, rule) for rule in ("floor", "rceil") for s in ("mxfp8", "mxfp4")] == [
        7,
        6,
        8,
        8,
    ]


@pytest.mark.parametrize("scheme", MX)
def test_the_default_rule_has_the_least_error(rng, scheme):
    x = rng.standard_normal((300, 1024)) * rng.lognormal(0, 1, (300, 1))

    def error(rule):
        return np.linalg.norm(fb.dequantize(fb.quantize(x, scheme, scale_rule=rule)) - x)

    assert error(None) <= 1.001 * min(map(error, ["floor", "ceil", "rceil", "even"]))


@pytest.mark.parametrize("shape", [(5, 1100), (1, 1), (300, 17), (2, 70001)])
@pytest.mark.parametrize("factor", [None, 0.01])
def test_nvfp4(backend, rng, shape, factor):
    x = guarded((rng.standard_normal(shape) * rng.lognormal(0, 4, (shape[0], 1))).astype("f4"))
    q = fb.quantize(x, "nvfp4", global_scale=factor)
    g = np.float32(factor or np.abs(x).max() / np.float32(6 * 448))
    scales = (np.abs(blocks_of(x, 16)).max(-1) / (6 * g)).clip(2**-9, 448).astype("float8_e4m3fn")
    spread = (scales.astype("f4") * g).repeat(16, 1)[:, : shape[1]]
    assert (q.global_scale, q.global_divisor) == (g, None)
    assert_same(q.scale, scales)
    assert_same(codes_of(q), (x / spread).clip(-6, 6).astype("float4_e2m1fn"))
    assert_same(fb.dequantize(q), dequantized(q))
    assert q.nbytes == shape[0] * (math.ceil(shape[1] / 2) + math.ceil(shape[1] / 16)) + 4


def test_the_order_of_bits(backend):
    assert fb.quantize([[0.5, -6, 1]] * 2, "mxfp4").data.tolist() == [[0xF1, 0x02]] * 2
    six = fb.quantize([0.125, -7.5, 0.25, 1, 0.375], "mxfp6")
    assert int.from_bytes(six.data, "little") == 1 | 63 << 6 | 2 << 12 | 8 << 18 | 3 << 24
    assert six.data.shape == (4,)


@pytest.mark.sweep(at_most=5)
@pytest.mark.parametrize("scheme", [*MX, "nvfp4", *GENERAL], ids=str)
@pytest.mark.parametrize("backend_name", ["generic", "avx2", "avx512"])
def test_any_shape_agrees_with_the_reference(backend_name, rng, scheme):

    shapes = [(), (0,), (3, 0), (0, 5), (1,), (2, 3, 67), (33, 2100), (40000,), (2100, 130)]
    for i, shape in enumerate(shapes):
        x = guarded(rng.standard_normal(shape).astype(["float32", "float16"][i % 2]), i % 3 > 0)
        with fb.use("reference"):
            expected = fb.quantize(x, scheme)
        with running_on(backend_name):
            q = fb.quantize(x, scheme)
            parts = (guarded(part, i % 3 > 0) for part in (q.data, q.scale))
            values = fb.dequantize(fb.Quantized(*parts, scheme, shape, global_scale=q.global_scale))
        assert (q.shape, q.global_scale) == (shape, expected.global_scale)
        assert_same(q.scale, expected.scale)
        assert_same(q.data, expected.data)
        assert_same(values, dequantized(q))
        assert np.linalg.norm(values - wide(x)) <= 0.25 * np.linalg.norm(wide(x))


@pytest.mark.parametrize("scheme", [*MX, "nvfp4", *GENERAL], ids=str)
def test_zero_tiny_and_huge_blocks_stay_finite(backend, scheme):
    for size in (0, 1e-45, 1e-38, 3.4028234e38):
        q = fb.quantize(np.array([[size, 0], [0, 0]], np.float32), scheme)
        values = fb.dequantize(q)
        assert np.isfinite(values).all()
        assert (wide(q.scale) > 0).all()
        assert values[0, 0] >= 0.5 * size or size < 1


@pytest.mark.sweep
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [None, 1])
@pytest.mark.parametrize("scheme", [*MX, "nvfp4"])
def test_nan_and_infinity_spoil_only_their_block(backend, scheme, scale):
    x = np.full((3, 1056), 3, "bfloat16")
    x[0, 40], x[1, 1055], x[2, 0] = np.nan, np.inf, -np.inf
    q = fb.quantize(x, scheme, scale=scale)
    size = 1 if scheme == "mxfp8" else q.scheme.block[1]
    spoiled = (~np.isfinite(blocks_of(wide(x), size))).any(-1).repeat(size, 1)
    values = fb.dequantize(q)
    assert np.array_equal(np.isnan(values), spoiled)
    assert values[~spoiled] == pytest.approx(3)
    assert np.isnan(fb.linear(np.zeros(1056, "bfloat16"), fb.pack(q))).all()


def test_stochastic_codes_are_unbiased():
    x = np.tile(np.array([6, 2.25], np.float32), 1 << 16)
    values = fb.dequantize(fb.quantize(x, "mxfp4", rounding="stochastic", seed=1))[1::2]
    assert set(values) == {2, 3}
    assert values.mean() == pytest.approx(2.25, abs=0.01)


@settings(max_examples=400)
@given(data=st.data())
def test_indexing_changes_no_value(data):
    schemes = ["fp8", "fp8-tensor", "mxfp6", "nvfp4", *GENERAL]
    shape = data.draw(st.sampled_from([(70,), (37, 70), (2, 37, 70)]))
    q = fb.quantize(
        np.random.default_rng(0).lognormal(0, 2, shape), data.draw(st.sampled_from(schemes))
    )
    rows = [
        arrays.basic_indices(shape[:-1], allow_newaxis=True, allow_ellipsis=False),
        *[arrays.integer_array_indices(shape[:-1]), arrays.arrays(bool, shape[:-1])]
        * (len(shape) > 1),
    ]
    key = data.draw(st.one_of(rows))
    key = key if isinstance(key, tuple) else (key,)
    if data.draw(st.booleans()):
        key = (*key, ..., data.draw(st.slices(70) | st.sampled_from([np.s_[:33], np.s_[64:]])))
    try:
        part = q[key]
    except IndexError as error:
        assert "the last axis" in str(error)  # noqa: PT017
        assert key[-1].indices(70)[::2] != (0, 1)
    else:
        assert_same(fb.dequantize(part), dequantized(q)[key])


def test_slices_are_views_and_gathers_stay_narrow(rng):
    q = fb.quantize(rng.standard_normal((300, 256)), "fp8-block")
    part = q[128:290, 128:]
    assert (part.scheme, part.scale.shape) == (q.scheme, (2, 1))
    assert np.shares_memory(part.data, q.data)
    assert q[[299, 0]].scheme == fb.Scheme("e4m3fn", (1, 128))
    assert [row.shape for row in q[:2]] == [(256,), (256,)]
    for key in (300, (0, 0), (0, 0, 0), np.s_[:, 5:]):
        with pytest.raises(IndexError):
            q[key]


def test_ellipses_and_iteration_follow_numpy(rng):
    q = fb.quantize(rng.standard_normal((2, 2, 2, 32)), "fp8")
    for key in (np.s_[:, [0, 1], ..., [0, 1], :], np.s_[0, 1, 0, ..., 3:], np.s_[0, 1, 0, :, ...]):
        assert_same(fb.dequantize(q[key]), dequantized(q)[key])
    with pytest.raises(IndexError, match="one ellipsis"):
        q[..., ..., :1]
    with pytest.raises(TypeError, match="only rows"):
        list(q[0, 0, 0])


def test_pickles_of_format_version_1():
    stored = pickle.loads((DATA / "version1.pickle").read_bytes())
    assert len(stored) == 6
    for array in stored:
        assert fb.dequantize(array).tolist() == [[0.5, -1, 6], [0, 3, 1.5]]
