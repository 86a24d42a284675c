"""Random calls against the reference. `python tests/gpu/fuzz.py FIRST LAST` also compiles each."""

import sys
import traceback
import warnings

import numpy as np
import places
import support

import fewbits as fb
from fewbits.cli.check import admitted
from fewbits.cli.samples import product_bound, values_of
from fewbits.formats import FLOATS
from fewbits.gpu.compiler import compiled
from fewbits.rounding import MODES
from fewbits.schemes import SCHEMES

LENGTHS = [1, 2, 3, 5, 8, 16, 17, 31, 32, 48, 64, 65, 100, 128, 144]
DTYPES = ["float64", "float32", "float16", "bfloat16", "int8", "int64"]
NARROW = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def dtype_for(rng, gpu):
    return pick(rng, DTYPES + NARROW * (gpu.library == "torch"))


def scheme_of(rng):
    if rng.random() < 0.6:
        return pick(rng, list(SCHEMES))
    block = pick(rng, [None, 1, 1, 2, 5, 16, 64]), pick(rng, [None, 1, 3, 8, 16, 48, 64, 128])
    element = pick(rng, ["e4m3fn", "e5m2", "e3m4", "e4m3fnuz", "e2m1", "e2m3", "e3m2"])
    return fb.Scheme(element, block, pick(rng, ["float32", "bf16", "fp16", "e8m0", "e4m3fn"]))


def array(rng, gpu, shape, dtype):
    """The same view of the same values, on the host and on the GPU."""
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
    views = [x[..., skip::step] for x in (whole, gpu.put(whole))]
    for i in range(len(shape)):
        j, order = list(order).index(i), order.copy()
        order[[i, j]], views = order[[j, i]], [x.swapaxes(i, j) for x in views]
    return views


def conversion(rng, gpu):
    shape = [
        *[pick(rng, [1, 2, 3])] * rng.integers(2),
        *(pick(rng, LENGTHS) for _ in range(rng.integers(1, 3))),
    ]
    x, there = array(rng, gpu, shape, dtype_for(rng, gpu))
    options = {"rounding": pick(rng, ["nearest"] * 4 + list(MODES)), "seed": 1}
    dtype, scheme, fmt = dtype_for(rng, gpu), scheme_of(rng), pick(rng, list(FLOATS))
    got = fb.cast(there, dtype, **options), fb.quantize(there, scheme, **options)
    with fb.use("reference"):
        wanted = fb.cast(x, dtype, **options), fb.quantize(x, scheme, **options)
        values = fb.dequantize(wanted[1], dtype)
    places.assert_same(gpu.get(got[0]), wanted[0])
    places.assert_same_quantized(gpu, got[1], wanted[1])
    places.assert_same(gpu.get(fb.dequantize(got[1], dtype)), values)
    if "float" in x.dtype.name:
        places.assert_same(
            gpu.get(fb.round_to(there, fmt, **options)), fb.round_to(x, fmt, **options)
        )


def operand(rng, gpu, shape, dtypes):
    if rng.random() < 0.5:
        x, there = array(rng, gpu, shape, pick(rng, dtypes))
    else:
        x = fb.quantize(rng.standard_normal(shape), scheme_of(rng))
        there = gpu.put(x)
    return values_of(x), fb.pack(there) if len(shape) == 2 and rng.random() < 0.3 else there


def product(rng, gpu):
    m, n, k = pick(rng, LENGTHS[:12]), pick(rng, LENGTHS[:12]), pick(rng, LENGTHS)
    flips, dtypes = rng.random(2) < [0.2, 0.7], ["float16", "bfloat16", pick(rng, DTYPES[:4])]
    batch = pick(rng, [((), ()), ((), ()), ((2,), ()), ((), (2,)), ((2, 1), (2,))])
    a, left = operand(rng, gpu, (*batch[0], *((k, m) if flips[0] else (m, k))), dtypes)
    b, right = operand(
        rng, gpu, (*batch[1], *((n, k) if flips[1] else (k, n))), [*dtypes, dtype_for(rng, gpu)]
    )
    a, b = (x.swapaxes(-1, -2) if flip else x for x, flip in zip((a, b), flips, strict=True))
    bias, offsets = array(rng, gpu, pick(rng, [(n,), (m, 1), (m, n)]), "float32")

    def call():
        return fb.matmul(
            left,
            right,
            transpose_a=flips[0],
            transpose_b=flips[1],
            bias=offsets,
            out_dtype="float32",
        )

    for kernel in list(admitted(call, on_gpu=True)):
        with fb.use(kernel):
            error = gpu.get(call()) - (a @ b + bias)
        assert (abs(error) <= product_bound(kernel, k) * (abs(a) @ abs(b) + abs(bias))).all(), (
            kernel
        )


def graph(rng, gpu):
    shape = [pick(rng, LENGTHS[:9]) for _ in range(rng.integers(1, 4))]
    shape[rng.integers(len(shape))] = pick(rng, LENGTHS)
    narrower = [pick(rng, [n, 1]) for n in shape[rng.integers(len(shape)) :]]
    (x, left), (y, right) = (array(rng, gpu, s, pick(rng, DTYPES[1:5])) for s in (shape, narrower))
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
        np.testing.assert_allclose(gpu.get(got).astype(float), each.astype(float), 1e-4, 1e-3)


def case(gpu, seed):
    (conversion, product, graph)[seed % 3](np.random.default_rng(seed), gpu)


def main(first, last):
    warnings.simplefilter("ignore")
    for seed in range(first, last):
        rng = np.random.default_rng([seed, 1])
        name = f"{pick(rng, ['torch', 'cupy'])} {pick(rng, list(support.TARGETS))}"
        try:
            with places.simulating(name) as gpu:
                case(gpu, seed)
            for source, _, _ in gpu.machine.launches:
                assert compiled(source).metadata.shared <= source.gpu.shared_bytes
        except Exception:
            print(f"seed {seed} on {name}: {traceback.format_exc()}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
