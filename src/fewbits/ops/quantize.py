"""`quantize` and `dequantize`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fewbits import arrays
from fewbits import rounding as rules
from fewbits.arrays import Array, Spec, as_buffer
from fewbits.calls import Cast, Factor, Quantize
from fewbits.cpu import quantize as cpu
from fewbits.dispatch import Operation
from fewbits.formats import FLOAT32, UINT8, DType, Format, resolve
from fewbits.ops import cast, outputs
from fewbits.ops.pack import Packed, operand, unpacked
from fewbits.quantized import Quantized, adopt_grid, scales_of
from fewbits.reference import quantize as reference
from fewbits.rounding import Mode
from fewbits.schemes import Scheme, grid_shape, resolve_scheme


def _scale_limits(element: Format) -> tuple[float, float]:
    """From the smallest normal float32 to the largest whose product with every code is finite."""
    highest = np.float32(FLOAT32.max / element.max)
    if float(highest) * element.max > FLOAT32.max:
        highest = np.nextafter(highest, np.float32(0))
    return FLOAT32.smallest_normal, float(highest)


def _describe_quantize(name: str, x: Spec, scheme: Scheme, mode: Mode, given: bool) -> Quantize:
    grid = arrays.contiguous(FLOAT32, grid_shape(scheme, x.shape), x.library, x.device)
    codes = arrays.contiguous(scheme.element, x.shape, x.library, x.device)
    scales, rounding = scales_of(scheme, grid), rules.for_store(scheme.element, mode)
    encode = Cast(x, codes, rounding, scales, divide=True)
    return Quantize(x, encode, scales, grid, given, _scale_limits(scheme.element))


def _describe_dequantize(name: str, q: Factor, dtype: DType) -> Cast:
    codes = q.codes
    out = outputs.result_spec(name, dtype, codes.shape, codes.library, codes.device, None)
    return Cast(codes, out, rules.for_store(dtype), q.scales)


QUANTIZE = Operation("quantize", _describe_quantize, [*cpu.KERNELS, reference.KERNEL])
DEQUANTIZE = Operation("dequantize", _describe_dequantize, cast.KERNELS)


def _checked_scales(scale: Array, scheme: Scheme, x: Spec) -> Array:
    """The given scales in NumPy. One number serves every block."""
    given = as_buffer("quantize", scale)
    arrays.common_device("quantize", x, given.spec)
    if given.spec.size == 1:
        scale = np.broadcast_to(given.numpy().reshape(()), grid_shape(scheme, x.shape))
    grid = adopt_grid("quantize", scale, scheme, replace(x, library="numpy"))
    if not (np.isfinite(grid) & (grid > 0)).all():
        raise ValueError("quantize: every given scale must be positive and finite in float32.")
    return grid


def quantize(
    x: Array,
    scheme: str | Scheme,
    *,
    scale: Array | None = None,
    scale_rule: str | None = None,
    rounding: Mode = "nearest",
    seed: int | None = None,
) -> Quantized:
    """Store `x` as narrow codes, `x / scale`, with one float32 scale for each block.

    A computed scale is the block's largest finite magnitude over the largest code. It is always
    finite and normal, and 1 for a block of zeros. Finite overflow saturates. NaN stays NaN, and an
    infinity stays one, or becomes NaN in a format that has none.

    Args:
        x: an array of any float or integer type, shape and strides.
        scheme: "fp8" (a scale per row), "fp8-tensor", "fp8-block" (128 x 128), or a `Scheme`.
        scale: scales to use instead: a positive number, or a grid as for `Quantized`.
        scale_rule: must be None, since float32 scales need no rule for rounding them.
        rounding, seed: as for `cast`.

    >>> q = quantize(np.array([[1.0, -3.5], [0.0, 0.0]]), "fp8")
    >>> q.data.tolist(), q.scale.tolist()
    ([[128.0, -448.0], [0.0, 0.0]], [[0.0078125], [1.0]])
    """
    source, record = as_buffer("quantize", x), resolve_scheme("quantize", scheme)
    mode = rules.checked_mode("quantize", rounding)
    key = rules.noise_key("quantize", mode, seed)
    if scale_rule is not None:
        raise ValueError(
            f"quantize: scale_rule is {scale_rule!r}, but {record} has float32 scales, which need "
            "no rule. Leave it out."
        )
    call, run = QUANTIZE.plan(source.spec, record, mode, scale is not None)
    given = None if scale is None else _checked_scales(scale, record, source.spec)
    spec = call.encode.out
    codes = arrays.allocate(replace(spec, dtype=UINT8) if spec.native_dtype is None else spec)
    grid = arrays.allocate(call.grid)
    if given is not None:
        grid.numpy()[...] = given
    run(source, codes, grid, key)
    return Quantized(arrays.publish(codes), arrays.publish(grid), record)


def dequantize(q: Quantized | Packed, dtype: object = "float32") -> Array:
    """The values of a `Quantized` or a `Packed`: `code * scale` in float32, stored as `dtype`.

    >>> dequantize(fb.quantize(np.array([1.0, -3.5]), "fp8-tensor"), "bf16").tolist()
    [1.0, -3.5]
    """
    if not isinstance(q, Quantized | Packed):
        raise TypeError(
            f"dequantize: got {type(q).__name__}, but needs a Quantized or a Packed. "
            "For a plain array, use cast."
        )
    record = resolve("dequantize", dtype)
    factor, codes, grid = operand("dequantize", unpacked(q) if isinstance(q, Packed) else q)
    call, run = DEQUANTIZE.plan(factor, record)
    result = arrays.allocate(call.out)
    if run(codes, result, grid, 0):
        outputs.warn_lost_nan("dequantize", record)
    return arrays.publish(result)
