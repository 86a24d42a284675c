"""Small calls that between them reach every kernel, and how closely each must be right."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fewbits as fb
from fewbits.arrays import transfers
from fewbits.arrays.buffers import Array, device_of
from fewbits.arrays.libraries import Library, library_of
from fewbits.arrays.quantized import moved
from fewbits.formats.activations import why_no_integer_dots
from fewbits.formats.dtypes import FLOATS, in_numpy
from fewbits.formats.rounding import MODES
from fewbits.formats.schemes import SCHEMES

Values = NDArray[Any]
_WITH_FP8_UNITS = ("gpu.fp8", "gpu.vendor_fp8", "gpu.mx", "gpu.descriptors")
_K = 416  # whole blocks of 32, and a short one of 128


class Sample(NamedTuple):
    operation: str
    label: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    exact: bool = True
    on_gpu: bool = True

    def on(self, library: Library, device: str) -> Callable[[], Any] | None:
        """The call, with its arrays on `device`; None if it cannot be made there."""
        if device != "cpu" and not self.on_gpu:
            return None
        placed = [place(x, library, device) for x in self.arguments]
        for x, y in zip(self.arguments, placed, strict=True):
            if isinstance(x, np.ndarray) and x.dtype.name not in str(y.dtype):
                return None
        return partial(self.function, *placed)


def place(x: Array, library: Library, device: str) -> Array:
    if isinstance(x, fb.Quantized):
        return moved(x, library, device)
    return transfers.place(x, library, device)


def _edge_values() -> Values:
    """Every value of five significand bits, which covers fp8's ties, and a float32 near each."""
    codes = np.arange(1 << 14, dtype=np.uint32) << 18
    nearby = codes + np.random.default_rng(0).choice([1, -1, 0x8000, 0x1000], codes.size)
    return np.concatenate([codes, nearby.astype(np.uint32)]).view(np.float32)


def _normal(*shape: int) -> Values:
    """Rows of unequal size, so that a scale in the wrong place shows."""
    rng = np.random.default_rng(shape)
    return (rng.standard_normal(shape) * rng.lognormal(0, 1, (shape[0], 1))).astype(np.float32)


def _conversions() -> Iterator[Sample]:
    edges = _edge_values()
    for name, fmt in FLOATS.items():
        short = name.partition("_")[2] or name
        yield Sample("round_to", short, partial(fb.round_to, format=fmt), (edges,))
        if in_numpy(fmt):
            codes = np.arange(1 << min(fmt.bits, 16)).astype(f"u{fmt.itemsize}").view(name)
            yield Sample("cast", f"to {short}", partial(fb.cast, dtype=fmt), (edges,))
            yield Sample("cast", f"from {short}", partial(fb.cast, dtype="float32"), (codes,))
    for mode in MODES[1:]:
        rounded = partial(fb.round_to, format="e4m3fn", rounding=mode, seed=1)
        yield Sample("round_to", f"e4m3fn, {mode}", rounded, (edges,))
    yield Sample("cast", "to int8", partial(fb.cast, dtype="int8"), (edges,))
    yield Sample("full", "float16", lambda x: fb.full((3, 1500), 0.1, "fp16", like=x), (edges[:1],))


def _schemes() -> Iterator[Sample]:
    x = _normal(130, _K)
    x[1], x[2, 0], x[3, 40] = 0, np.nan, np.inf
    for name in SCHEMES:
        q = fb.quantize(x, name)
        yield Sample("quantize", name, partial(fb.quantize, scheme=name), (x,))
        yield Sample("dequantize", name, fb.dequantize, (q,))
    yield Sample("pack", "mxfp4", fb.pack, (fb.quantize(x, "mxfp4"),))


def _products() -> Iterator[Sample]:
    dense = _normal(136, _K)
    weights = {name: fb.quantize(dense, name) for name in SCHEMES}
    linear = partial(fb.linear, out_dtype="float32")
    for rows, title in ((1, "one row"), (72, "many rows")):
        x = _normal(rows, _K)
        for dtype in ("float16", "bfloat16"):
            some = {k: q for k, q in weights.items() if dtype == "bfloat16" or "fp" in k}
            for name, weight in {**some, dtype: dense.astype(dtype)}.items():
                label = f"{title} of {dtype} x {name}"
                yield Sample("linear", label, linear, (x.astype(dtype), weight))
        yield Sample("linear", f"{title} of float32 x fp8", linear, (x, weights["fp8"]))
    for name in ("fp8", "fp8-block", "mxfp8", "mxfp4", "nvfp4"):
        operands = fb.quantize(x, name), weights[name]
        yield Sample("linear", f"many rows of {name} x {name}", linear, operands)
    fused = partial(linear, scale=0.125, activation="gelu")
    arguments = x.astype("float16"), weights["fp8"], dense[:, 0]
    yield Sample("linear", "bias and gelu", fused, arguments)


def _full_tiles() -> Iterator[Sample]:
    """Products large enough for full tiles, in small integers that sum exactly in any order."""
    rng, linear = np.random.default_rng(0), partial(fb.linear, out_dtype="float32")
    x, dense = rng.integers(-3, 4, (2, 2048, 256), np.int8)
    fp8, nvfp4 = fb.quantize(dense, "fp8", scale=0.5), fb.quantize(dense, "nvfp4", scale=1)
    halves, eights = x.astype("float16"), fb.quantize(x, "fp8", scale=2)
    for label, arguments in {
        "fp8 x fp8": (eights, fp8),
        "fp8-tensor x fp8-tensor": tuple(fb.quantize(y, "fp8-tensor", scale=2) for y in (x, dense)),
        "float16 x float16": (halves, dense.astype("float16")),
        "long rows of fp8": tuple(fb.quantize(np.tile(y, 2), "fp8", scale=2) for y in (x, dense)),
        "float16 x nvfp4": (halves, nvfp4),
        "16 rows x fp8": (halves[:16], fp8),
    }.items():
        yield Sample("linear", f"full tiles of {label}", linear, arguments)


def _integer_dots() -> Iterator[Sample]:
    """The weights are packed beforehand, since a kernel for integer dots does no packing."""

    def product(x: Array, weight: fb.Quantized) -> Array:
        return fb.linear(x, packed[weight.scheme], out_dtype="float32")

    dense = _normal(136, _K)
    weights = [fb.quantize(dense, x) for x in SCHEMES.values() if not why_no_integer_dots(x)]
    packed = {weight.scheme: fb.pack(weight, activations="int8") for weight in weights}
    for weight in weights:
        label = f"int8 activations x {weight.scheme}"
        yield Sample("linear", label, product, (_normal(67, _K), weight), exact=False, on_gpu=False)


def _graphs() -> Iterator[Sample]:
    x, long = _normal(70, _K).astype("float16"), _normal(1, 70000)
    fused = fb.fuse(lambda a, b: (a * b + 1) / fb.sqrt(abs(a)))
    yield Sample("fuse", "arithmetic", fused, (x, x[0]))
    yield Sample("argmax", "rows", partial(fb.argmax, axis=1), (x,))
    for function in (fb.exp, fb.log, fb.sin, fb.gelu, fb.softmax, fb.layer_norm, fb.cumsum):
        yield Sample(function.__name__, "float16", partial(function, dtype="float32"), (x,), False)
    yield Sample("sum", "columns", partial(fb.sum, axis=0, dtype="float32"), (x,), False)
    yield Sample("var", "in chunks", fb.var, (long,), False)


def _attention() -> Iterator[Sample]:
    rng, causal = np.random.default_rng(0), partial(fb.attention, causal="bottom_right")
    q, (k, v) = rng.standard_normal((2, 150, 64)), rng.standard_normal((2, 1, 2100, 64), np.float32)
    for dtype in ("float16", "bfloat16", "float32"):
        arguments = tuple(x[:, :200].astype(dtype) for x in (q, k, v))
        yield Sample("attention", f"causal {dtype}", causal, arguments, False)
    square = tuple(x[:, :150].astype("bfloat16") for x in (q, k, v))
    yield Sample("attention", "square causal bfloat16", causal, square, False)
    cache = fb.quantize(k, "fp8"), fb.quantize(v, "fp8")
    yield Sample("attention", "decoding fp8", causal, (q[:, :1].astype("float16"), *cache), False)


def _stepped(function: Callable[..., None], *arrays: Array) -> Array:
    """Run two optimizer steps on copies of `arrays`, and return the parameter's copy."""
    fetched = ((transfers.fetch("check", x).copy(), library_of(x), device_of(x)) for x in arrays)
    copies = [transfers.place(*each) for each in fetched]
    for step in (1, 2):
        function(step, *copies)
    return copies[0]


def _steps() -> Iterator[Sample]:
    def caffe2(step: int, param: Array, grad: Array, buffer: Array) -> None:
        fb.momentum_sgd_update(grad, buffer, 0.1, param, momentum=0.9, nesterov=True)

    def adamw(step: int, *arrays: Array) -> None:
        lists = ([x[:1], x[1:3], x[3:, ::2]] for x in arrays)
        fb.adamw_step(*lists, step=step, seed=0)

    x = _normal(3, 5 * _K).reshape(3, 5, _K)
    arrays = tuple(x.astype("float16"))
    yield Sample("momentum_sgd_update", "float16", partial(_stepped, caffe2), arrays)
    halves = (*x.astype("bfloat16"), (x[1] ** 2).astype("bfloat16"))
    yield Sample("adamw_step", "bfloat16", partial(_stepped, adamw), halves)


def _layouts() -> Iterator[Sample]:
    def transposed(x: Array) -> Array:
        return fb.from_layout(fb.Blocked(x, "FRACTAL_NZ", (30, 60)).T)

    x = _normal(40, 70).astype("float16")
    for name in ("FRACTAL_NZ", "NC1HWC0"):
        yield Sample("to_layout", name, lambda x, name=name: fb.to_layout(x, name).storage, (x,))
    yield Sample("from_layout", "a view", transposed, (x.ravel()[:2048],))


@cache
def samples() -> list[Sample]:
    inexact = (sample._replace(exact=False) for sample in _products())
    products = [*inexact, *_full_tiles(), *_integer_dots()]
    others = [*_graphs(), *_attention(), *_steps(), *_layouts()]
    return [*_conversions(), *_schemes(), *products, *others]


def values_of(x: Array) -> Values:
    """Any kind of array, as float64 in host memory."""
    with fb.use("reference"), np.errstate(invalid="ignore"):
        x = fb.dequantize(x) if isinstance(x, fb.Quantized | fb.Packed) else x
        return transfers.fetch("check", x).astype(np.float64)


def product_bound(kernel: str, k: int) -> float:
    """A float32 product's greatest error over `k` terms, as a share of their magnitudes' sum."""
    bound = (k + 8) * 2.0**-23
    return bound + 2.0**-6 if kernel in _WITH_FP8_UNITS else bound


def mismatch(sample: Sample, kernel: str, got: Values, wanted: Values) -> str | None:
    """How a kernel's result departs from the reference's, if it does by more than is documented."""
    if not sample.exact and sample.operation != "linear":
        typical = np.median(abs(wanted[np.isfinite(wanted)]))
        unit = 2.0**-18
        if sample.operation == "attention":  # whose weights and result are rounded as q is
            unit = 2.0**-15 + 4 * 2.0 ** -FLOATS[sample.arguments[0].dtype.name].mantissa_bits
        right = np.isclose(got, wanted, unit, unit * typical, equal_nan=True)
    elif not sample.exact:
        x, weight = (np.abs(values_of(operand)) for operand in sample.arguments[:2])
        bias = sum(np.abs(values_of(extra)) for extra in sample.arguments[2:])
        right = abs(got - wanted) <= product_bound(kernel, _K) * (x @ weight.T + bias)
    else:
        same = (got == wanted) & (np.signbit(got) == np.signbit(wanted))
        right = same | (np.isnan(got) & np.isnan(wanted))
    if right.all():
        return None
    first = tuple(map(int, np.argwhere(~right)[0]))
    return f"{(~right).sum()} values differ, such as {got[first]} for {wanted[first]} at {first}"
