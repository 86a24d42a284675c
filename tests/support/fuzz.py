"""Random calls against the reference: `make fuzz`, or `make fuzz SEEDS="gpu 0 500"`.

The CPU's tiers run against guard pages. A GPU's kernels are interpreted, and compiled.
"""

import faulthandler
import math
import sys
import traceback
import warnings
from functools import partial
from unittest import mock

import machines
import numpy as np
import places
import support
from codes import rounded_to_int8
from conftest import running_on
from harness import guarded
from scheme_cases import OWN

import fewbits as fb
from fewbits.arrays.quantized import mapped
from fewbits.backends.cpu.convert import bands
from fewbits.backends.gpu.compiler import compiled
from fewbits.cli.check import admitted
from fewbits.cli.samples import product_bound, values_of
from fewbits.formats.activations import why_no_integer_dots
from fewbits.formats.dtypes import FLOATS
from fewbits.formats.rounding import MODES
from fewbits.formats.schemes import SCHEMES

LENGTHS = [1, 2, 3, 5, 8, 16, 17, 31, 32, 48, 64, 65, 100, 128, 144]
DTYPES = ["float64", "float32", "float16", "bfloat16", "int8", "int64"]
NARROW = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def dtype_for(rng, place):
    return pick(rng, DTYPES + NARROW * (place.library != "cupy"))


def scheme_of(rng):
    if (draw := rng.random()) < 0.7:
        return pick(rng, list((SCHEMES if draw < 0.5 else OWN).values()))
    block = pick(rng, [None, 1, 1, 2, 5, 16, 64]), pick(rng, [None, 1, 3, 8, 16, 48, 64, 128])
    element = pick(
        rng, ["e4m3fn", "e5m2", "e3m4", "e4m3fnuz", "e2m1", "e2m3", "e3m2", "int5", "int8"]
    )
    return fb.Scheme(element, block, pick(rng, ["float32", "bf16", "fp16", "e8m0", "e4m3fn"]))


def array(rng, place, shape, dtype):
    """The same view of the same values, on the host and in the place under test."""
    order, step, skip = (
        rng.permutation(len(shape)),
        pick(rng, [1, 1, 1, 2]),
        pick(rng, [0, 0, 1, 16]),
    )
    order = order if rng.random() < 0.3 else np.arange(len(shape))
    *outer, last = (shape[axis] for axis in order)
    whole = fb.cast(4 * rng.standard_normal((*outer, skip + last * step)), dtype)
    if dtype == "float8_e8m0fnu":
        whole.view(np.uint8)[...] %= 130
    views = [x[..., skip::step] for x in (whole, place.put(whole))]
    for i in range(len(shape)):
        j, order = list(order).index(i), order.copy()
        order[[i, j]], views = order[[j, i]], [x.swapaxes(i, j) for x in views]
    return views


def perhaps_large(rng, place, shape):
    """The CPU transposes, joins and repeats the rows only of large arrays."""
    if place.device == "cpu" and rng.random() < 0.3:
        axis = rng.integers(len(shape))
        shape[axis] = shape[axis] * (70_000 // math.prod(shape) + 1) + rng.integers(2)
    return shape


def conversion(rng, place):
    shape = [
        *[pick(rng, [1, 2, 3])] * rng.integers(2),
        *(pick(rng, LENGTHS) for _ in range(rng.integers(1, 3))),
    ]
    shape = perhaps_large(rng, place, shape)
    x, there = array(rng, place, shape, dtype_for(rng, place))
    options = {"rounding": pick(rng, ["nearest"] * 4 + list(MODES)), "seed": 1}
    dtype, scheme, fmt = dtype_for(rng, place), scheme_of(rng), pick(rng, list(FLOATS))
    if isinstance(scheme.element, fb.Codebook) and options["rounding"] != "stochastic":
        options["rounding"] = "nearest"
    got = fb.cast(there, dtype, **options), fb.quantize(there, scheme, **options)
    with fb.use("reference"):
        wanted = fb.cast(x, dtype, **options), fb.quantize(x, scheme, **options)
        values = fb.dequantize(wanted[1], dtype)
    places.assert_same(place.get(got[0]), wanted[0])
    places.assert_same_quantized(place, got[1], wanted[1])
    places.assert_same(place.get(fb.dequantize(got[1], dtype)), values)
    if "float" in x.dtype.name:
        places.assert_same(
            place.get(fb.round_to(there, fmt, **options)), fb.round_to(x, fmt, **options)
        )


def operand(rng, place, shape, dtypes):
    if rng.random() < 0.5:
        x, there = array(rng, place, shape, pick(rng, dtypes))
    else:
        x = fb.quantize(rng.standard_normal(shape), scheme_of(rng))
        there = place.put(x)
    return values_of(x), fb.pack(there) if len(shape) == 2 and rng.random() < 0.3 else there


def product(rng, place):
    m, n, k = pick(rng, LENGTHS[:12]), pick(rng, LENGTHS[:12]), pick(rng, LENGTHS)
    flips, dtypes = rng.random(2) < [0.2, 0.7], ["float16", "bfloat16", pick(rng, DTYPES[:4])]
    batch = pick(rng, [((), ()), ((), ()), ((2,), ()), ((), (2,)), ((2, 1), (2,))])
    a, left = operand(rng, place, (*batch[0], *((k, m) if flips[0] else (m, k))), dtypes)
    b, right = operand(
        rng, place, (*batch[1], *((n, k) if flips[1] else (k, n))), [*dtypes, dtype_for(rng, place)]
    )
    a, b = (x.swapaxes(-1, -2) if flip else x for x, flip in zip((a, b), flips, strict=True))
    bias, offsets = array(rng, place, pick(rng, [(n,), (m, 1), (m, n)]), "float32")

    def call():
        return fb.matmul(
            left,
            right,
            transpose_a=flips[0],
            transpose_b=flips[1],
            bias=offsets,
            out_dtype="float32",
        )

    for kernel in list(admitted(call, on_gpu=place.device != "cpu")):
        with fb.use(kernel):
            error = place.get(call()) - (a @ b + bias)
        assert (abs(error) <= product_bound(kernel, k) * (abs(a) @ abs(b) + abs(bias))).all(), (
            kernel
        )


def integer_product(rng, place):
    m, n, k = pick(rng, LENGTHS[:13]), pick(rng, LENGTHS), pick(rng, [*LENGTHS, 513, 1100])
    while why_no_integer_dots(scheme := scheme_of(rng)) or scheme == SCHEMES["nf4"]:
        pass
    dtypes = DTYPES[1:5] + ([] if place.library == "cupy" else list(NARROW[:2]))
    a, left = operand(rng, place, (*[2] * rng.integers(2), m, k), dtypes)
    q = fb.quantize(rng.standard_normal((n, k)), scheme)
    weight, b = fb.pack(place.put(q), activations="int8"), values_of(q)
    call = partial(fb.linear, left, weight, out_dtype="float32")
    a = rounded_to_int8(a) if "int8 in blocks" in fb.explain(call).detail else a
    for kernel in list(admitted(call, on_gpu=place.device != "cpu")):
        with fb.use(kernel):
            error = place.get(call()) - a @ b.T
        assert (abs(error) <= product_bound(kernel, k) * abs(a) @ (abs(b) + abs(b).max()).T).all()


def graph(rng, place):
    shape = [pick(rng, LENGTHS[:9]) for _ in range(rng.integers(1, 4))]
    shape[rng.integers(len(shape))] = pick(rng, LENGTHS)
    shape = perhaps_large(rng, place, shape)
    narrower = [pick(rng, [n, 1]) for n in shape[rng.integers(len(shape)) :]]
    (x, left), (y, right) = (
        array(rng, place, s, pick(rng, DTYPES[1:5])) for s in (shape, narrower)
    )
    axis = tuple(np.flatnonzero(rng.random(len(shape)) < 0.6).tolist())
    name = pick(rng, ["add", "sum", "std", "nanmin", "argmax", "cumsum", "softmax", "layer_norm"])

    @fb.fuse
    def function(a, b):
        z = fb.maximum(a, b * 0.5)
        result = fb.add(z, b) if name == "add" else getattr(fb, name)(z, axis=axis)
        return result.astype("float32"), z

    with fb.use("reference"):
        wanted = function(x, y)
    for got, each in zip(function(left, right), wanted, strict=True):
        np.testing.assert_allclose(place.get(got).astype(float), each.astype(float), 1e-4, 1e-3)


def attention(rng, place):
    heads, group, (queries, keys) = *rng.integers(1, 4, 2), (pick(rng, LENGTHS) for _ in range(2))
    width, other = (pick(rng, LENGTHS[:13]) for _ in range(2))
    q = array(rng, place, (heads * group, queries, width), "float32")
    k, v = (
        array(
            rng, place, (heads, keys, n), pick(rng, DTYPES[1:4] + NARROW[: place.library != "cupy"])
        )
        for n in (width, other)
    )
    if rng.random() < 0.4:
        k = [x := fb.quantize(k[0], scheme_of(rng)), place.put(x)]
    options = {
        "causal": pick(rng, [False, "top_left", "bottom_right"]),
        "window": pick(rng, [None, None, (9, 2)]),
        "scale": 0.02,
    }
    mask = rng.random((queries, keys)) < 0.8 if rng.random() < 0.3 else None
    with fb.use("reference"):
        wanted = fb.attention(q[0], k[0], v[0], mask=mask, **options)
    got = fb.attention(q[1], k[1], v[1], mask=mask if mask is None else place.put(mask), **options)
    np.testing.assert_allclose(place.get(got), wanted, 1e-4, 2e-4)


def step(rng, place):
    shape = [pick(rng, LENGTHS) for _ in range(rng.integers(1, 3))]
    dtype, update = pick(rng, DTYPES[:4]), pick(rng, ["stochastic", "nearest"])
    here, there = zip(*(array(rng, place, shape, dtype) for _ in range(3)), strict=True)
    here = [x.copy() for x in here]
    options = {"lr": 0.01, "momentum": 0.9, "update": update, "step": 2, "seed": 1}
    fb.sgd_step(*there, **options)
    with fb.use("reference"):
        fb.sgd_step(*here, **options)
    for got, wanted in zip(there, here, strict=True):
        places.assert_same(place.get(got), wanted)


def layout(rng, place):
    shape = perhaps_large(rng, place, [pick(rng, LENGTHS[:11]) for _ in range(rng.integers(1, 5))])
    x, there = array(rng, place, shape, dtype_for(rng, place))
    for _ in range(2):
        name = pick(rng, ["ND", "HWCN", "NC1HWC0", "nChw8c", "FRACTAL_NZ", "FRACTAL_NZ_C0_2"])
        dtype, order = pick(rng, [None, None, dtype_for(rng, place)]), rng.permutation(len(shape))
        with fb.use("reference"):
            x = fb.to_layout(x, name, dtype=dtype)
        there = fb.to_layout(there, name, dtype=dtype)
        places.assert_same(place.get(there.storage), x.storage)
        x, there = (b.transpose(order) if order[0] else b for b in (x, there))


KINDS = (conversion, product, graph, attention, step, layout, integer_product)


def case(place, seed):
    with mock.patch.object(bands, "_BAND", 1 << 15):
        KINDS[seed % len(KINDS)](np.random.default_rng(seed), place)


class Guarded:
    """The CPU, with every array against a page that may not be touched."""

    library, device, get = "numpy", "cpu", staticmethod(np.asarray)

    def __init__(self, at_end):
        self.at_end = at_end

    def put(self, x):
        if isinstance(x, fb.Quantized):
            return mapped(x, self.put)
        return guarded(x, self.at_end)


def on_a_cpu(seed, rng):
    with running_on(pick(rng, list(machines.EVERY))):
        case(Guarded(rng.random() < 0.7), seed)


def on_a_gpu(seed, rng):
    with places.simulating(
        f"{pick(rng, ['torch', 'cupy'])} {pick(rng, list(support.TARGETS))}"
    ) as gpu:
        case(gpu, seed)
    for source, _, _ in gpu.machine.launches:
        assert compiled(source).metadata.shared <= source.gpu.shared_bytes


def main(where, first, last):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    failures = 0
    for seed in range(int(first), int(last)):
        try:
            {"cpu": on_a_cpu, "gpu": on_a_gpu}[where](seed, np.random.default_rng([seed, 1]))
        except Exception:
            print(f"seed {seed}: {traceback.format_exc()}", flush=True)
            failures += 1
    print(f"{failures} of {int(last) - int(first)} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
