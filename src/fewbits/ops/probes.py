"""One small call for each kind of GPU kernel, which is made there and by the reference.

A probe makes its inputs on the host, from a generator of its own, so it needs no other GPU kernel
and leaves the caller's random state alone. Its sizes leave a ragged last tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Array
from fewbits.arrays.libraries import Library
from fewbits.arrays.quantized import Quantized, moved
from fewbits.ops import attention
from fewbits.ops.attention_call import Options
from fewbits.ops.convert.blocked import Blocked, from_layout, to_layout
from fewbits.ops.convert.cast import round_to
from fewbits.ops.convert.quantize import dequantize, quantize
from fewbits.ops.functions.fill import full
from fewbits.ops.functions.reductions import softmax
from fewbits.ops.functions.ufuncs import multiply
from fewbits.ops.matmul.pack import Packed, pack
from fewbits.ops.matmul.products import linear
from fewbits.ops.optimizers.steps import adamw_step
from fewbits.plan.calls import AttentionNumbers
from fewbits.plan.dispatch import REFERENCE, forcing

Values: TypeAlias = NDArray[Any]


class Probe(NamedTuple):
    function: Callable[..., Any]  # which returns an array, or a list of them
    arguments: Sequence[Array]
    tolerance: float = 0.0  # as a share of a result's largest finite magnitude


def _normal(*shape: int, dtype: str = "float16") -> Values:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def _small_integers(rows: int, columns: int = 256) -> Values:
    """Values whose products sum exactly in any order. Rows differ in size, and so in scale."""
    rng = np.random.default_rng(rows)
    values = rng.integers(-3, 4, (rows, columns)) * 2.0 ** rng.integers(-1, 2, (rows, 1))
    return values.astype(np.float16)


def _with_nan(x: Values, *at: int) -> Values:
    x[at] = np.nan
    return x


def _product(rows: int) -> Probe:
    operands = _small_integers(rows), quantize(_with_nan(_small_integers(80), 5, 40), "mxfp4")
    return Probe(partial(linear, out_dtype="float32"), operands)


def _vendor_product() -> Probe:
    """The first output's halves cancel but for 1, which partial sums in float16 would lose."""
    x, weight = _with_nan(_small_integers(20, 4096), 5, 40), _small_integers(16, 4096)
    x[0], weight[0] = np.repeat([2, -2], 2048), 1
    x[0, 0] = 3

    def products(x: Array, weight: Array, bias: Array) -> list[Array]:
        return [linear(x, weight, bias), linear(x, weight), linear(x, weight, out_dtype="float32")]

    return Probe(products, (x, weight, _small_integers(1, 16)))


def _fp8_operands() -> tuple[Values, Values]:
    """The first output keeps its small terms only if the sums are promoted to float32."""
    operands = _with_nan(_small_integers(130, 512), 5, 40), _small_integers(144, 512)
    for x in operands:
        x[:, 0] = x[0, :128] = 0
        x[0, 0], x[0, 128:] = 256, 2.0**-3
    return operands


def _products(*pairs: Sequence[Array]) -> Probe:
    def products(*sides: Array) -> list[Array]:
        return list(map(partial(linear, out_dtype="float32"), sides[::2], sides[1::2]))

    return Probe(products, [side for pair in pairs for side in pair])


def _mx_products() -> Probe:
    """A NaN is in the codes of fp8, and in the scales of fp4."""
    return _products(*([quantize(x, name) for x in _fp8_operands()] for name in ("mxfp8", "mxfp4")))


def _described_products() -> Probe:
    halves = _small_integers(130, 520), _small_integers(136, 520)
    return _products(halves, [quantize(x, "fp8", scale=1) for x in _fp8_operands()])


def _fp8_products(narrow: str) -> Probe:
    operands = _fp8_operands()
    whole = [quantize(x, "fp8-tensor", scale=s) for x, s in zip(operands, (1, 2), strict=True)]
    by_row = [quantize(x, "fp8", scale=2.0 ** (np.arange(len(x))[:, None] % 3)) for x in operands]

    def products(*sides: Quantized) -> list[Array]:
        return [linear(*sides[:2], out_dtype="float32"), linear(*sides[2:], out_dtype=narrow)]

    return Probe(products, whole + by_row)


def _attention(dtype: str, tolerance: float) -> Probe:
    """A query, a key and a value each hold a NaN, which must reach only the rows that see it."""
    q, (k, v) = _normal(2, 136, 64, dtype=dtype), _normal(2, 1, 136, 64, dtype=dtype)
    arguments = _with_nan(q, 1, 7, 3), _with_nan(k, 0, -1, 9), _with_nan(v, 0, -3, 5)
    return Probe(partial(attention.attention, causal=True), arguments, tolerance)


def _gradients(dtype: str, tolerance: float) -> Probe:
    def both_passes(q: Array, k: Array, v: Array, upstream: Array) -> list[Array | None]:
        options, numbers = Options(True, None, False, False), AttentionNumbers(0.125, 0.0, 0.0, 0)
        return attention.gradients_of((q, k, v, None), options, numbers, upstream)[:3]

    return Probe(both_passes, list(_normal(4, 1, 40, 64, dtype=dtype)), tolerance)


def _step() -> Probe:
    def step(*arrays: Array) -> list[Array]:
        adamw_step(*([x[:1], x[1:]] for x in arrays), step=1, lr=0.125, seed=0)
        return list(arrays)

    return Probe(step, list(abs(_normal(4, 3, 200, dtype="float32"))), 2.0**-20)


def _edges() -> Values:
    """Every float32 of five significand bits, which covers fp8's ties and special values."""
    return (np.arange(1 << 13, dtype=np.uint32) << 19).view(np.float32)[3:]


def _casts() -> Probe:
    """`dequantize` is this kernel's too, and only it reads scales and packed codes."""

    def both(x: Array, q: Quantized) -> list[Array]:
        return [round_to(x, "e4m3fn"), dequantize(q)]

    return Probe(both, [_edges(), quantize(_normal(20, 96), "nvfp4")])


def _graphs() -> Probe:
    """A graph with a reduction and one without get different programs."""

    def both(x: Array) -> list[Array]:
        return [softmax(x, dtype="float32"), multiply(x, x[0], dtype="float32")]

    return Probe(both, [_normal(20, 200)], 2.0**-16)


def _transposed(storage: Array) -> Array:
    return from_layout(Blocked(storage, "FRACTAL_NZ", (30, 60)).T)


# Each is built under the reference, which quantizes its inputs.
PROBES: dict[str, Callable[[], Probe]] = {
    "gpu.rows": partial(_product, 3),
    "gpu.vendor": _vendor_product,
    "gpu.vendor_fp8": partial(_fp8_products, "bfloat16"),
    "gpu.mx": _mx_products,
    "gpu.descriptors": _described_products,
    "gpu.fp8": partial(_fp8_products, "float32"),
    "gpu.half": partial(_product, 72),
    "gpu.panels": partial(_product, 72),
    "gpu.fma": partial(_product, 20),
    "gpu.pack": lambda: Probe(pack, [quantize(_normal(20, 96), "mxfp4")]),
    "gpu.cast": _casts,
    "gpu.fill": lambda: Probe(lambda x: full(4500, 0.1, "float16", like=x), [_normal(1)]),
    "gpu.quantize": lambda: Probe(partial(quantize, scheme="nvfp4"), [_normal(20, 96)]),
    "gpu.quantize, fitting": lambda: Probe(partial(quantize, scheme="q4_1"), [_normal(20, 96)]),
    "gpu.evaluate": _graphs,
    "gpu.vendor_attention": partial(_attention, "float16", 2.0**-8),
    "gpu.attention_half": partial(_attention, "float16", 2.0**-8),
    "gpu.attention_fma": partial(_attention, "float32", 2.0**-14),
    "gpu.attention_half, for gradients": partial(_gradients, "float16", 2.0**-7),
    "gpu.attention_fma, for gradients": partial(_gradients, "float32", 2.0**-13),
    "gpu.step": _step,
    "gpu.boxes": lambda: Probe(lambda x: to_layout(x, "FRACTAL_NZ").storage, [_normal(32, 40)]),
    "gpu.gather": lambda: Probe(_transposed, [_normal(2048)]),
}


def _placed(x: Array, library: Library, device: str) -> Array:
    if isinstance(x, Quantized):
        return moved(x, library, device)
    return transfers.place(x.copy(), library, device)


def _results(kernel: str, probe: Probe, library: Library, device: str) -> list[Values]:
    with forcing(kernel):
        found = probe.function(*(_placed(x, library, device) for x in probe.arguments))
    listed = found if isinstance(found, list) else [found]
    with forcing(REFERENCE):
        dense = [dequantize(x) if isinstance(x, Quantized | Packed) else x for x in listed]
    return [transfers.fetch("trial", x).astype(np.float64) for x in dense]


def mismatch(kind: str, library: Library, device: str) -> str | None:
    """Run a kind of kernel's probe on a device, and say how it departs from the reference."""
    with forcing(REFERENCE), np.errstate(all="ignore"):
        probe = PROBES[kind]()
        expected = _results(REFERENCE, probe, "numpy", "cpu")
        found = _results(kind.partition(",")[0], probe, library, device)
        for got, wanted in zip(found, expected, strict=True):
            slack = probe.tolerance * abs(wanted[np.isfinite(wanted)]).max()
            if (wrong := ~np.isclose(got, wanted, 0, slack, equal_nan=True)).any():
                example = f"{got[wrong][0]} for {wanted[wrong][0]}"
                return f"{wrong.sum()} of {wrong.size} values differ, such as {example}"
    return None
