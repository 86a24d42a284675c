"""Integers, codebooks and formats of one's own, against their owners' code and definitions."""

import pickle

import gfloat
import ggml_blocks
import gguf
import numpy as np
import pytest
import torch
from gfloat.formats import format_info_mxint8
from harness import DATA, guarded
from oracles import MODES, assert_same, codes_of, dequantized, raw_codes, round_fraction, spread
from scheme_cases import EVERY, OWN, WHOLE_NUMBERS, parts

import fewbits as fb
from fewbits.arrays import rearranging
from fewbits.arrays.quantized import mapped


def by_reference(x, scheme, **options):
    with fb.use("reference"):
        return fb.quantize(x, scheme, **options)


def error(values, x):
    return np.linalg.norm(values - x.astype(float)) / np.linalg.norm(x.astype(float))


def weights():
    rng, shape = np.random.default_rng(0), (32, 1024)
    kinds = {
        "normal": rng.standard_normal(shape),
        "small": 0.002 * rng.standard_normal(shape),
        "heavy tails": rng.standard_t(3, shape),
        "positive": rng.uniform(0, 1, shape),
        "sparse": rng.standard_normal(shape) * (rng.random(shape) < 0.1),
    }
    return {name: x.astype("bfloat16").astype(np.float32) for name, x in kinds.items()}


@pytest.mark.sweep
@pytest.mark.parametrize("name", ggml_blocks.NAMES)
def test_any_bytes_give_ggml_s_bits(backend, rng, name):
    values, size = gguf.GGML_QUANT_SIZES[ggml_blocks.kind(name)]
    rows = rng.integers(0, 256, (40, 768 // values * size), np.uint8)
    q = ggml_blocks.as_quantized(name, rows)
    with np.errstate(all="ignore"):
        assert_same(
            fb.dequantize(mapped(q, guarded)), gguf.dequantize(rows, ggml_blocks.kind(name))
        )
    assert q.nbytes <= 1.05 * rows.nbytes
    assert fb.pack(q[np.arange(64) % 40], activations=None).nbytes <= 1.05 * rows.nbytes * 64 / 40


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_no_value_is_further_off_than_ggml_s(name):
    for x in weights().values():
        theirs = gguf.dequantize(gguf.quantize(x, ggml_blocks.kind(name)), ggml_blocks.kind(name))
        ours = fb.dequantize(fb.quantize(x, name))
        assert (abs(ours - x) <= abs(theirs - x) + 1e-6 * abs(x).max()).all()


# The relative errors of `ggml_quantize_chunk` on `weights()`, as llama-cpp-python 0.3.38 builds it.
GGML_S_ERRORS = {
    "q2_k": [0.2957, 0.296, 0.3561, 0.1359, 0.4426],
    "q3_k": [0.1521, 0.1509, 0.1927, 0.1089, 0.07321],
    "q4_k": [0.07143, 0.07164, 0.09355, 0.02918, 0.05072],
    "q5_k": [0.03639, 0.03639, 0.0477, 0.01437, 0.03605],
    "q6_k": [0.01778, 0.01897, 0.02585, 0.01304, 0.007956],
    "iq4_nl": [0.07645, 0.07646, 0.1026, 0.0602, 0.05525],
    "iq4_xs": [0.077, 0.0779, 0.1038, 0.06073, 0.05675],
}


@pytest.mark.parametrize("name", GGML_S_ERRORS)
def test_a_search_beats_ggml_s(name):
    for x, theirs in zip(weights().values(), GGML_S_ERRORS[name], strict=True):
        assert error(fb.dequantize(fb.quantize(x, name)), x) < theirs


@pytest.mark.parametrize("name", ["int8", "int4", "uint4"])
def test_the_error_is_no_larger_than_compressed_tensors(name):
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    group = 1024 if name == "int8" else 128
    options = {"num_bits": int(name[-1]), "symmetric": name != "uint4", "group_size": group}
    for x in weights().values():
        blocks, args = torch.from_numpy(x).reshape(32, -1, group), QuantizationArgs(**options)
        scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args)
        theirs = fake_quantize(torch.from_numpy(x), scale, zero, args).numpy()
        # Its int8 has one more code, and its scales have more bits.
        slack = 1.01 if name == "int8" else 1.001
        assert error(fb.dequantize(fb.quantize(x, name)), x) <= slack * error(theirs, x)


def test_mxint8_is_ocp_s(backend, rng):
    x = (rng.standard_normal((20, 32)) * rng.lognormal(0, 9, (20, 1))).astype(np.float32)
    x[0, :2] = np.array([1.999, -1.999]) * 2.0**40
    wanted = [
        gfloat.quantize_block(format_info_mxint8, row, gfloat.compute_scale_amax) for row in x
    ]
    q = fb.quantize(x, "mxint8", scale_rule="floor")
    assert (fb.dequantize(q) == wanted).all()
    assert (q.data[0, :2].tolist(), float(q.scale[0, 0])) == ([127, -128], 2.0**40)
    assert error(fb.dequantize(fb.quantize(x, "mxint8")), x) <= error(np.array(wanted), x)


@pytest.mark.sweep(at_most=20)
@pytest.mark.parametrize("name", EVERY)
def test_every_kernel_gives_the_reference_s_bits(tier, rng, name):
    x = (rng.standard_normal((2, 19, 301)) * rng.lognormal(0, 2, (2, 19, 1))).astype(np.float32)
    x[0, 0], x[0, 1], x[0, 2], x[0, 3], x[0, 4] = (
        0,
        1.5,
        abs(x[0, 2]) + 9,
        1e-41,
        3e38 * np.sign(x[0, 4]),
    )
    x[1, 5, 300], x[1, 6, 17] = np.inf, np.nan
    for at_end, view in ((True, np.s_[:]), (False, np.s_[1, ::-2, ::3])):
        q = fb.quantize(guarded(x, at_end)[view], EVERY[name])
        assert parts(q) == parts(by_reference(x[view], EVERY[name]))
        assert_same(fb.dequantize(mapped(q, guarded)), dequantized(q))


@pytest.mark.sweep(at_most=16)
@pytest.mark.parametrize("name", EVERY)
def test_what_any_scheme_promises(rng, name):
    x = rng.standard_normal((40, 520)).astype(np.float32)
    x[:16] = 0
    values = dequantized(by_reference(x, EVERY[name]))
    assert not values[:16].any()
    bits = EVERY[name].element.bits
    assert error(values, x) < {1: 0.65, 2: 0.75}.get(bits, 2.8 / 2**bits)
    for size in (1e-44, 1e38):
        assert np.isfinite(dequantized(by_reference(np.clip(x, -3, 3) * size, EVERY[name]))).all()
    x[20, 7], x[39, 519] = np.nan, -np.inf
    assert not np.isfinite(dequantized(by_reference(x, EVERY[name]))[[20, 39], [7, 519]]).any()
    for shape in ((0, 5), (3, 0), ()):
        assert fb.dequantize(by_reference(np.ones(shape), EVERY[name])).shape == shape


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (), (1,)])
def test_the_smallest_shapes_on_a_kernel(shape):
    for name in ("uint4", "q4_k"):
        x = np.full(shape, 3, np.float32)
        assert parts(fb.quantize(x, name)) == parts(by_reference(x, name))


def test_blocks_that_are_not_runs_go_to_the_reference(rng):
    x, scheme = rng.uniform(-1, 3, (2, 9, 9)), fb.Scheme("uint8", None)
    assert "not runs along one axis" in str(fb.explain(fb.quantize, x, scheme))
    q = fb.quantize(x, scheme)
    assert abs(q.zero_point.item() - 64) <= 2
    assert abs(fb.dequantize(q) - x).max() <= 0.501 * q.scale.item()


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES)
def test_integer_codes_obey_the_rounding_mode(backend, mode):
    x = np.arange(-40, 40) / 4
    q = fb.quantize(x, "int4", scale=1, rounding=mode)
    assert codes_of(q).tolist() == [min(max(round_fraction(v, mode), -8), 7) for v in x]
    q = fb.quantize(
        x := np.clip(x, -5, 10 - (x < 9) * 0.3).astype(np.float32), "uint4", rounding=mode
    )
    steps = (x / spread(q.scale, (1, 128), x.shape)).tolist()
    wanted = [min(round_fraction(v, mode) + q.zero_point.item(), 15) for v in steps]
    assert codes_of(q).tolist() == [max(code, 0) for code in wanted]


def test_int8_leaves_out_its_lowest_code(backend):
    assert fb.quantize([-999.0, 999], "int8", scale=1).data.tolist() == [-127, 127]


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 3, 16, 33, 256])
def test_a_codebook_gives_the_nearest_code(backend, rng, size):
    codebook = fb.Codebook(rng.standard_normal(size))
    table, scheme = np.sort(codebook.values), fb.Scheme(codebook, None)
    points = np.concatenate([table, (table[1:] + table[:-1]) / 2, [-9, 9]]).astype(np.float32)
    x = np.concatenate([np.nextafter(points, side, dtype=np.float32) for side in (-99, points, 99)])
    q = fb.quantize(x, scheme, scale=1)
    assert (codebook.values[raw_codes(q)] == table[abs(x[:, None] - table).argmin(1)]).all()
    between = np.full(4000, 0.75 * table[0] + 0.25 * table[1], np.float32)
    noisy = fb.quantize(between, scheme, scale=1, rounding="stochastic", seed=0)
    assert (codes_of(noisy) == table[1]).mean() == pytest.approx(0.25, abs=0.03)
    assert parts(noisy) == parts(
        by_reference(between, scheme, scale=1, rounding="stochastic", seed=0)
    )


def test_a_code_past_the_table_is_its_last_value(backend):
    q = fb.Quantized(np.uint8([0b11100100]), 1, fb.Scheme(fb.Codebook([5, 6, 7]), None))
    assert fb.dequantize(q).tolist() == [5, 6, 7, 7]


def test_the_grids_that_a_scheme_has():
    def grids(name):
        q = fb.quantize(np.ones((2, 512), np.float32), name)
        found = {x: getattr(q, x) for x in ("zero_point", "offset", "super_scale", "global_scale")}
        return {
            x: (grid.dtype.name, grid.shape[1]) for x, grid in found.items() if grid is not None
        }

    assert grids("int4") == grids("fp8") == {}
    assert grids("uint4") == {"zero_point": ("uint8", 4)}
    assert grids("q4_1") == {"offset": ("float16", 16)}
    assert grids("q2_k") == {"offset": ("uint8", 32), "super_scale": ("float16", 2)}


@pytest.mark.parametrize("name", EVERY)
def test_rearranging_and_pickling_change_no_value(rng, name):
    q = by_reference(rng.standard_normal((2, 48, 800)), EVERY[name])
    values = dequantized(q)
    for key in (
        np.s_[1],
        np.s_[:, 16:],
        np.s_[..., ::-3, :],
        np.s_[0, [4, 4, 1], 0:777],
        np.s_[1, 2],
    ):
        assert_same(dequantized(q[key]), values[key])
    if name in WHOLE_NUMBERS:
        assert_same(dequantized(q[..., 512:]), values[..., 512:])
    assert_same(dequantized(rearranging.transposed(q[1])), values[1].T)
    assert_same(dequantized(rearranging.stacked([q[1], q[0]])), values[::-1])
    assert_same(dequantized(rearranging.concatenated([q[0], q[1]])), np.concatenate(values))
    for same in (pickle.loads(pickle.dumps(fb.to_torch(q))), pickle.loads(pickle.dumps(q))):
        assert (same.scheme, parts(fb.to_numpy(same))) == (q.scheme, parts(q))


def test_a_slice_cannot_cut_a_super_block():
    q = fb.quantize(np.ones((4, 512), np.float32), "q4_k")
    with pytest.raises(IndexError, match="starts at a multiple of 256"):
        q[:, 32:]
    with pytest.raises(IndexError, match="starts at a multiple of 256"):
        rearranging.transposed(q)[32:]


def test_what_was_stored_with_these_schemes_opens():
    stored = pickle.loads((DATA / "version2.pickle").read_bytes())
    saved = fb.load(DATA / "version4.safetensors")
    for name, (q, values) in stored.items():
        assert_same(fb.dequantize(q), values)
        assert_same(fb.dequantize(saved[name]), values)
    assert stored["packed"][0].activations == "int8"


CODES, ONES = np.zeros((1, 64), np.uint8), np.ones((1, 16), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.Quantized(CODES, 1, "uint4"), "uint4 needs zero_point="),
        (lambda: fb.Quantized(CODES, 1, "int4", offset=1), "int4 has no offset"),
        (lambda: fb.Quantized(CODES, 1, "uint4", zero_point=0.5), "not a value of uint8"),
        (lambda: fb.Quantized(CODES, 1, "uint4", zero_point=[1, 2]), "zero_point has shape"),
        (
            lambda: fb.Quantized(CODES, 1, "uint4", zero_point=1, global_scale=2),
            "no global factors",
        ),
        (lambda: fb.Quantized(CODES.view(np.int8), 1, "int4"), "codes packed in uint8"),
        (
            lambda: fb.Quantized(
                CODES, ONES, "q2_k", offset=16 * ONES, super_scale=1, super_offset=1
            ),
            "offset holds 16, but in q2_k it has 4 bits",
        ),
        (lambda: fb.quantize([1.0], "q4_1", scale=1), "needs offset too"),
        (lambda: fb.quantize([1.0], "int4", global_scale=1), "has no global scale"),
        (lambda: fb.quantize([1.0], "q4_0", scale=0), "must be nonzero"),
        (lambda: fb.quantize([1.0], "nf4", rounding="up"), "only 'nearest' or 'stochastic'"),
        (
            lambda: fb.cast([1.0], OWN["e2m5"].element),
            r"quantize\(x, Scheme\(format, None\), scale=1",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("name", ["q4_k", "q5_k", "q6_k", "iq4_xs"])
def test_tiny_values_keep_a_super_scale(rng, name):
    x = rng.standard_normal((8, 512), np.float32) * np.float32(1e-5)
    assert error(fb.dequantize(fb.quantize(x, name)), x) < 0.5


@pytest.mark.parametrize(("values", "best"), [([-1, 1], 0.603), ([-1, 0, 1], 0.436)])
def test_a_search_finds_the_best_scale_of_a_tiny_codebook(rng, values, best):
    x = rng.standard_normal((8, 512), np.float32)
    scheme = fb.Scheme(fb.Codebook(values), (1, 32), signed_scale=True)
    assert error(fb.dequantize(fb.quantize(x, scheme)), x) < 1.02 * best
