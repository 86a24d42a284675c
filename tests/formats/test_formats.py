import pickle

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from oracles import FLOATS

import fewbits as fb
from fewbits.formats.dtypes import resolve


@pytest.mark.parametrize("name", FLOATS)
def test_limits_match_ml_dtypes(name):
    fmt, info = resolve("test", name), ml_dtypes.finfo(name)
    assert (fmt.name, fmt.bits, fmt.mantissa_bits) == (name, info.bits, info.nmant)
    assert fmt.max == float(info.max)
    assert fmt.smallest_normal == float(info.smallest_normal)
    assert fmt.smallest_subnormal == float(info.smallest_subnormal)
    assert pickle.loads(pickle.dumps(fmt)) == fmt


def test_every_narrow_float_of_ml_dtypes_is_known():
    assert {name for name in dir(ml_dtypes) if name.startswith("float")} <= set(FLOATS)


@pytest.mark.parametrize(
    "dtype",
    [
        "float8_e4m3fn",
        "e4m3fn",
        ml_dtypes.float8_e4m3fn,
        np.dtype(ml_dtypes.float8_e4m3fn),
        torch.float8_e4m3fn,
        jnp.float8_e4m3fn,
        fb.Format(4, 3, specials="fn"),
    ],
    ids=repr,
)
def test_ways_to_name_a_dtype(dtype):
    assert fb.cast(np.ones(2), dtype).dtype == ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((0, 3), {}, "from 1 to 11"),
        ((4, 53), {}, "from 0 to 52"),
        ((4, 0), {}, "needs a mantissa bit"),
        ((1, 2), {}, "no exponent is left"),
        ((11, 3), {"specials": "none"}, "outside float64"),
        ((4, 3), {"specials": "FN"}, "must be 'ieee'"),
        ((4, 3), {"specials": "none", "signed": False}, "needs a NaN"),
        ((4, 3), {"subnormals": False}, "powers of two"),
    ],
)
def test_impossible_formats(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        fb.Format(*arguments, **keywords)
