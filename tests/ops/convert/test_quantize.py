import copy
import pickle

import numpy as np
import pytest
from harness import guarded
from hypothesis import given
from oracles import assert_same, dequantized, wide
from strategies import views

import fewbits as fb
from fewbits.backends.cpu.convert import bands

SCHEMES = ["fp8", "fp8-tensor", "fp8-block"]
CUSTOM = [fb.Scheme("e5m2", (1, 32)), fb.Scheme("e4m3fnuz", (None, 1)), fb.Scheme("e3m4", (5, 7))]


def by_hand(x, scheme):
    """Scales and codes of a float32 matrix, one block at a time, with ml_dtypes."""
    height, width = (
        size or n for size, n in zip(scheme.block or (None, None), x.shape, strict=True)
    )
    top = np.float32(scheme.element.max)
    scales = np.empty((-(-x.shape[0] // height), -(-x.shape[1] // width)), np.float32)
    codes = np.empty(x.shape, scheme.element.name)
    for i, j in np.ndindex(scales.shape):
        block = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
        scales[i, j] = np.abs(x[block]).max() / top
        codes[block] = np.clip(x[block] / scales[i, j], -top, top)
    return scales, codes


@pytest.mark.sweep
@pytest.mark.parametrize("scheme", [*SCHEMES, *CUSTOM], ids=str)
@pytest.mark.parametrize("shape", [(160, 224), (1, 1), (3, 70001), (300, 3)])
def test_scales_and_codes(backend, rng, scheme, shape):
    x = guarded((rng.standard_normal(shape) * rng.lognormal(0, 3, (shape[0], 1))).astype("f4"))
    q = fb.quantize(x, scheme)
    scales, codes = by_hand(x, q.scheme)
    assert_same(q.scale, scales)
    assert_same(q.data, codes)
    assert (q.shape, q.nbytes) == (shape, codes.nbytes + scales.nbytes)
    adopted = fb.Quantized(guarded(codes), guarded(scales), scheme)
    assert_same(fb.dequantize(adopted), dequantized(q))
    assert_same(fb.dequantize(adopted, "bf16"), dequantized(q).astype("bfloat16"))


@pytest.mark.sweep(at_most=3)
@pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp6", "nvfp4"])
@given(x=views())
def test_any_view_is_as_its_contiguous_copy(backend, scheme, x):
    q = fb.quantize(x, scheme, rounding="stochastic", seed=3)
    with fb.use("reference"):
        expected = fb.quantize(x.copy(), scheme, rounding="stochastic", seed=3)
    assert q.scale.ndim == x.ndim
    assert_same(q.scale, expected.scale)
    assert_same(q.data, expected.data)
    assert_same(fb.dequantize(q), dequantized(q))


@pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp6", "nvfp4", CUSTOM[2]], ids=str)
def test_large_arrays_of_short_or_strided_rows(rng, scheme, monkeypatch):
    monkeypatch.setattr(bands, "_BAND", 1 << 16)
    whole = (rng.standard_normal((3, 481, 96)) * rng.lognormal(0, 3, (481, 1))).astype("bfloat16")
    x = guarded(whole)
    for view in (x, x.reshape(-1, 3), x.reshape(481, -1).T, x.swapaxes(0, 1), x[:, ::-1, 32:]):
        q = fb.quantize(view, scheme)
        with fb.use("reference"):
            expected = fb.quantize(view, scheme)
        assert q.global_scale == expected.global_scale
        assert_same(q.scale, expected.scale)
        assert_same(q.data, expected.data)
        assert_same(fb.dequantize(q), dequantized(q))


@pytest.mark.parametrize(
    ("block", "shape"), [((1, None), (2, 64, 40_000)), ((512, 512), (2, 2048, 1024))]
)
def test_a_transposed_stack_of_blocks_too_large_for_a_cache(rng, block, shape):
    x = rng.standard_normal(shape, np.float32).swapaxes(1, 2).copy().swapaxes(1, 2)
    q, expected = (fb.quantize(each, fb.Scheme("e4m3fn", block)) for each in (x, x.copy()))
    assert_same(q.scale, expected.scale)
    assert q.data.tobytes() == expected.data.tobytes()


def test_grids_of_a_stack(backend, rng):
    x = rng.standard_normal((2, 130, 260), np.float32)
    grids = [fb.quantize(x, scheme).scale.shape for scheme in SCHEMES]
    assert grids == [(2, 130, 1), (1, 1, 1), (2, 2, 3)]
    assert_same(fb.quantize(x, "fp8-block").data[1], fb.quantize(x[1], "fp8-block").data)
    assert fb.quantize(x, "fp8-tensor").scale.item() == np.abs(x).max() / np.float32(448)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "int16"])
def test_narrow_inputs_are_as_their_float32_values(backend, rng, dtype):
    x = (100 * rng.standard_normal((9, 77))).astype(dtype)
    assert_same(fb.quantize(x, "fp8").data, fb.quantize(x.astype(np.float32), "fp8").data)


def test_float64_is_divided_in_float64(backend):
    assert fb.quantize([448, 2.125 + 2**-35], "fp8").data.tolist() == [448, 2.25]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_tiny_and_huge_blocks_stay_finite(backend, dtype):
    limits = np.finfo(dtype)
    x = np.array([[0, -0.0], [limits.smallest_subnormal, 0], [1e-38, 0], [limits.max, -1]], dtype)
    q = fb.quantize(x, "fp8")
    assert q.scale[:3, 0].tolist() == [1, 2.0**-126, 2.0**-126]
    values = fb.dequantize(q)
    assert np.isfinite(values).all()
    assert_same(values[0], [0, -0.0])
    assert values[2:, 0] == pytest.approx([1e-38, np.finfo(np.float32).max], rel=0.06)


@pytest.mark.parametrize("scale", [None, 2.0])
def test_nan_and_infinity_never_look_ordinary(backend, scale):
    x = np.array([[np.inf, 448, -np.inf, np.nan, 2]], np.float32)
    assert_same(
        fb.dequantize(fb.quantize(x, "fp8", scale=scale)), [[np.nan, 448, np.nan, np.nan, 2]]
    )
    kept = fb.dequantize(fb.quantize(x, fb.Scheme("e5m2", None), scale=scale))
    assert_same(kept, x)


def test_given_scales_saturate(backend):
    x = np.array([[1, 3e38], [-4, -3e38]], np.float32)
    scale = np.array([2.0**-100, 0.5], np.float32)
    q = fb.quantize(x, "fp8", scale=scale)
    assert q.data.tolist() == [[448, 448], [-8, -448]]
    assert_same(q.scale, scale[:, None])
    assert not np.shares_memory(q.scale, scale)


def test_threads_change_nothing(threads, rng):
    x = rng.standard_normal((900, 700), np.float32)
    for scheme in [*SCHEMES, "mxfp4", "nvfp4"]:
        results = set()
        for count in (1, 5):
            threads(count)
            q = fb.quantize(x, scheme)
            results.add(q.data.tobytes() + q.scale.tobytes())
        assert len(results) == 1


def test_adopting_shares_memory(backend):
    codes, scale = np.full((2, 3), 0x38, np.uint8), np.ones((2, 1), np.float32)
    q = fb.Quantized(codes, scale, "fp8", (2, 3))
    codes[0, 0], scale[1] = 0x40, 3
    assert q.data.dtype == "float8_e4m3fn"
    assert fb.dequantize(q).tolist() == [[2, 1, 1], [3, 3, 3]]


def test_global_factors_are_applied_to_the_scale_in_order(backend, rng):
    q = fb.quantize(rng.standard_normal((50, 8)), "fp8")
    factored = fb.Quantized(
        q.data, q.scale, "fp8", global_scale=0.3, global_divisor=np.array([7.0])
    )
    expected = q.data.astype(np.float32) * (q.scale * np.float32(0.3) / np.float32(7))
    assert_same(fb.dequantize(factored), expected)
    assert_same(fb.dequantize(fb.pack(factored)), expected)
    assert_same(fb.linear(np.eye(8, dtype=np.float32), fb.pack(factored)) + 0, expected.T + 0)
    assert factored.nbytes == q.nbytes + 8


def test_arrays_reshaped_behind_its_back_are_refused():
    q = fb.quantize(np.ones((4, 6)), "fp8")
    q.data.resize((6, 4), refcheck=False)
    with pytest.raises(ValueError, match="changed in place"):
        fb.dequantize(q)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_pickles(rng, clone):
    x = rng.standard_normal((130, 9), np.float32)
    q = fb.quantize(x, "fp8-block")
    originals = [fb.quantize(x, scheme) for scheme in (CUSTOM[2], "mxfp8", "mxfp6", "nvfp4")]
    for original in (q, *originals, *map(fb.pack, (q, *originals, x.astype("float6_e2m3fn")))):
        twin = clone(original)
        assert (type(twin), twin.shape, twin.scheme) == (type(original), x.shape, original.scheme)
        assert_same(fb.dequantize(twin), fb.dequantize(original))
    assert wide(clone(q).scale).shape == (2, 1)
