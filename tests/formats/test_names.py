"""Looking formats and schemes up by name, IEEE P3109's formats, and codebooks."""

import pickle
from statistics import NormalDist

import gfloat
import numpy as np
import pytest
from gfloat.formats import format_info_p3109
from oracles import FLOATS, MODES, assert_same, boundaries, every_code, rounded, wide
from scheme_cases import OWN

import fewbits as fb
from fewbits.formats.schemes import SCHEMES

P3109 = {
    f"binary{k}p{p}{sign}{domain}": format_info_p3109(k, p, signedness, extent)
    for k in (3, 4, 6, 8)
    for sign, signedness in zip(
        "su", (gfloat.Signedness.Signed, gfloat.Signedness.Unsigned), strict=True
    )
    for p in range(1, k + (sign == "u"))
    for domain, extent in zip("ef", (gfloat.Domain.Extended, gfloat.Domain.Finite), strict=True)
}


def test_p3109_s_names_limits_and_values():
    for name, info in P3109.items():
        fmt = fb.Format.named(name.upper())
        assert fmt == fb.Format.named(info.name) == fb.Format.named(fmt.name)
        assert (fmt.bits, fmt.max, fmt.min, fmt.eps) == (info.k, info.max, info.min, info.eps)
        assert_same(fmt.values, gfloat.decode_ndarray(info, np.arange(2**info.k)))
    assert fb.Format.named("binary8p4").name == "binary8p4se"
    assert fb.Format.named("binary8p4sf").name == "float8_e4m3fnuz"


@pytest.mark.sweep(at_most=4)
@pytest.mark.parametrize(
    "name", [x for x in P3109 if x[6:9] in ("8p1", "8p3", "8p7", "4p2", "6p5")]
)
def test_p3109_s_rounding_and_codes(backend, name):
    info = P3109[name]
    x = boundaries(info, np.float32)
    for mode, saturate in zip(MODES, (False, True, False, False, True), strict=True):
        got = fb.round_to(x.astype(float), name, rounding=mode, saturate=saturate)
        assert_same(got, rounded(info, x, mode, saturate), x)
    assert_same(fb.round_to(x, name, saturate=False), rounded(info, x, saturate=False), x)
    values = fb.Format.named(name).values
    q = fb.quantize(values.astype(np.float32), fb.Scheme(name, None), scale=1)
    assert_same(fb.dequantize(q), values)


@pytest.mark.parametrize("name", [x for x in FLOATS if np.dtype(x).itemsize <= 2])
def test_the_values_of_the_named_floats(name):
    assert_same(fb.Format.named(name).values, wide(every_code(name)))


def test_names_that_spell_out_their_fields():
    assert fb.Format.named("E2M5") == fb.Format(2, 5)
    assert fb.Format.named("e3m4fn") == fb.Format(3, 4, specials="fn")
    assert fb.Format.named("e2m2fn") == fb.Format(2, 2, specials="none")
    assert fb.Format.named("Format(3, 1, bias=-2, specials=fn)").bias == -2


@pytest.mark.parametrize("scheme", [*SCHEMES.values(), *OWN.values()], ids=[*SCHEMES, *OWN])
def test_a_scheme_is_found_by_its_own_name(scheme):
    assert fb.Scheme.named(scheme.name) == scheme == pickle.loads(pickle.dumps(scheme))


def test_the_table_s_schemes_are_ordinary_records():
    assert fb.Scheme("int4", (1, 128), "float16") == fb.Scheme.named("INT4")
    assert fb.Scheme("UINT4", [1, 128], "fp16").name == "uint4"
    assert fb.Scheme(fb.Codebook(SCHEMES["nf4"].element.values), (1, 64)).name == "nf4"


def test_normal_float_is_the_paper_s_quantiles():
    positive, negative = (np.linspace(0.9677083, 0.5, n)[:-1] for n in (9, 8))
    quantile = NormalDist().inv_cdf
    table = np.sort([*map(quantile, positive), 0, *(-quantile(p) for p in negative)])
    np.testing.assert_allclose(SCHEMES["nf4"].element.values, table / table.max(), atol=3e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.Format.named("int8"), "is an integer type"),
        (lambda: fb.Format.named("binary8p8se"), "is no format.*exponent_bits is 0"),
        (lambda: fb.Format.named("binary"), "unknown dtype"),
        (lambda: fb.Format(8, 23).values, "values lists up to 16"),
        (lambda: fb.cast([1.0], "int4"), "are for quantize"),
        (lambda: fb.Scheme.named("q4_k_m"), "one of llama.cpp's mixtures"),
        (lambda: fb.Scheme.named("Scheme(int4, (1, 8)"), "brackets"),
        (lambda: fb.Scheme.named("Scheme(int4)"), "missing 1 required"),
        (lambda: fb.Scheme.named("Scheme(open('x', 'w'), None)"), "is not a plain value"),
        (lambda: fb.Scheme.named("Scheme(int4, None).block"), "is not a plain value"),
        (lambda: fb.Scheme.named("Scheme(" + "(" * 20000), "may have 16384"),
        (lambda: fb.Scheme("int16", None), "must be a float of up to 8 bits"),
        (lambda: fb.Scheme(fb.Format(3, 4, bias=500), None), "float32 does not hold"),
        (lambda: fb.Scheme("int4", None, offset="fp16"), "only unsigned integers"),
        (lambda: fb.Scheme("e2m1", None, signed_scale=True), "signed scales are for"),
        (lambda: fb.Scheme("uint4", None, "e8m0"), "needs 16 or 32 bits"),
        (lambda: fb.Scheme("nf4", None, "e8m0"), "rules are for floats and integers"),
        (lambda: fb.Scheme("int4", (1, 32), "int6"), "must be a named float"),
        (lambda: fb.Scheme("int4", (1, 32), super_block=(1, 256)), "must be an integer"),
        (lambda: fb.Scheme("int4", (1, 48), "int6", super_block=(1, 256)), "several whole blocks"),
        (lambda: fb.Scheme("uint4", (1, 32), "uint6", super_block=(1, 64)), "with an offset"),
        (lambda: fb.Codebook([1]), "2 to 256"),
        (lambda: fb.Codebook(range(257)), "2 to 256"),
        (lambda: fb.Codebook([0, np.nan]), "every value must be finite"),
        (lambda: fb.Codebook([2, 2]), "at least two must differ"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
