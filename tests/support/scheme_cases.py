"""Schemes of one's own, and arrays of any scheme whose products are exact."""

import numpy as np
from codes import packed_codes

import fewbits as fb
from fewbits.formats.schemes import SCHEMES, grids_of

GRIDS = ("scale", "zero_point", "offset", "super_scale", "super_offset")
WHOLE_NUMBERS = [name for name in SCHEMES if "fp" not in name]
_rng = np.random.default_rng(7)
OWN = {
    "binary": fb.Scheme(fb.Codebook([-1, 1]), (1, 16), signed_scale=True),
    "ternary": fb.Scheme(fb.Codebook([0, 1, -1]), (2, 5), "bf16"),
    "table-of-40": fb.Scheme(fb.Codebook(_rng.permutation(np.arange(-20, 20))), (1, 32), "fp16"),
    "table-of-256": fb.Scheme(fb.Codebook(_rng.permutation(256) - 128), (1, None)),
    "int2": fb.Scheme("int2", (1, 16), "e4m3fn"),
    "int3-mx": fb.Scheme("int3", (1, 64), "e8m0"),
    "int7": fb.Scheme("int7", (3, 128), "bf16"),
    "uint3-columns": fb.Scheme("uint3", (16, 1)),
    "uint6-offset": fb.Scheme("uint6", (1, 24), offset="bf16"),
    "uint8-rows": fb.Scheme("uint8", (1, None)),
    "super-48": fb.Scheme("int5", (1, 16), "int4", super_block=(1, 48)),
    "e2m5": fb.Scheme(fb.Format(2, 5), (1, 32)),
    "e1m1": fb.Scheme(fb.Format(1, 1, specials="none"), (1, 32), "e8m0"),
    "binary5p3se": fb.Scheme("binary5p3se", (1, 16), "fp16"),
    "binary4p2sf": fb.Scheme("binary4p2sf", (1, 32), "e8m0"),
}
EVERY = {name: SCHEMES[name] for name in WHOLE_NUMBERS} | OWN


def parts(q):
    """The bytes of its codes and grids. All NaNs are alike."""
    arrays = (getattr(q, name) for name in ("data", *GRIDS))
    plain = (np.asarray(x) for x in arrays if x is not None)
    return [np.where(x != x, np.ones_like(x), x).tobytes() for x in plain]


def exact(rng, shape, scheme):
    """Small codes under small powers of two, which every order of summation adds without error."""
    scheme = SCHEMES.get(scheme, scheme)
    values = scheme.element.values
    whole = np.flatnonzero((values * 64 == np.rint(values * 64)) & (abs(values) <= 128))
    small = whole[np.argsort(abs(values[whole]), kind="stable")[:7]]
    data = packed_codes(rng.choice(small, shape), scheme.element.bits)
    if spare := -shape[-1] * scheme.element.bits % 8:  # as a slice leaves them
        data[..., -1] |= 0xFF << 8 - spare & 0xFF
    grids = {
        role: np.exp2(rng.integers(0, 2, grid.shape(shape)))
        for role, grid in grids_of(scheme).items()
    }
    factors = {"global_scale": 2.0, "global_divisor": 8.0} if len(grids) == 1 else {}
    return fb.Quantized(data, grids.pop("scale"), scheme, shape, **grids, **factors)
