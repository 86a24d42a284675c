"""`quantize` and `dequantize`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fewbits.arrays import buffers, transfers
from fewbits.arrays.buffers import Array, Buffer, Number, Resident, Spec, as_buffer, publish
from fewbits.arrays.operands import Operand
from fewbits.arrays.quantized import Quantized, adopt_grid, assembled, checked_global, scales_of
from fewbits.backends.cpu.convert import quantize as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import quantize as gpu
from fewbits.backends.reference import quantize as reference
from fewbits.formats import rounding as rules
from fewbits.formats import schemes
from fewbits.formats.dtypes import E8M0, FLOAT32, UINT8, DType, resolve
from fewbits.formats.packing import Bits
from fewbits.formats.rounding import Mode
from fewbits.formats.schemes import ScaleRule, Scheme
from fewbits.ops import outputs
from fewbits.ops.convert import cast
from fewbits.ops.matmul.pack import Packed, as_operand, unpacked
from fewbits.ops.seeds import noise_key
from fewbits.plan.calls import Cast, Fit, Quantize
from fewbits.plan.dispatch import Operation


def _fits(scheme: Scheme) -> tuple[Fit, Fit | None]:
    """Limits on the block scales and any global one, so that no value overflows or vanishes."""
    element, scale = scheme.element, scheme.scale

    def highest(top: float, mantissa_bits: int) -> float:  # with room to be rounded up
        return float(np.float32(FLOAT32.max / top * (1 - 2.0 ** (1 - mantissa_bits))))

    if scale == E8M0:
        return Fit(element.max, scale.smallest_normal, scale.max / 2**element.max_exponent), None
    if not schemes.has_global_scale(scheme):
        limit = highest(element.max, scale.mantissa_bits)
        return Fit(element.max, scale.smallest_normal, limit), None
    top, lowest = element.max * scale.max, FLOAT32.smallest_normal / scale.smallest_subnormal
    whole = Fit(top, lowest, highest(top, FLOAT32.mantissa_bits))
    return Fit(element.max, scale.smallest_subnormal, scale.max), whole


def _describe_quantize(
    name: str,
    x: Spec,
    scheme: Scheme,
    mode: Mode,
    rule: ScaleRule | None,
    given: bool,
    global_given: bool,
) -> Quantize:
    grid_shape = schemes.grid_shape(scheme, x.shape)
    grid = buffers.contiguous(scheme.scale, grid_shape, x.library, x.device)
    element = scheme.element if scheme.element.bits == 8 else UINT8
    stored = Bits(scheme.element.bits).storage_shape(x.shape)
    data = buffers.contiguous(element, stored, x.library, x.device)
    codes = replace(data, dtype=scheme.element, shape=x.shape)
    scales, rounding = scales_of(scheme, grid), rules.for_store(scheme.element, mode)
    fit, global_fit = _fits(scheme)
    encode = Cast(x, codes, rounding, scales, divide=True)
    results = buffers.storable(data), buffers.storable(grid)
    global_fit = None if given or global_given else global_fit
    has_global = global_given or global_fit is not None
    return Quantize(x, encode, scales, given, rule, fit, global_fit, has_global, results)


def _describe_dequantize(name: str, q: Operand, dtype: DType) -> Cast:
    codes = q.codes
    out = outputs.result_spec(name, dtype, codes.shape, codes.library, codes.device, None)
    return Cast(codes, out, rules.for_store(dtype), q.scales)


_KERNELS = [gpu.KERNEL, *cpu.KERNELS, reference.KERNEL]
QUANTIZE = Operation("quantize", _describe_quantize, _KERNELS, host)
DEQUANTIZE = Operation("dequantize", _describe_dequantize, cast.KERNELS, host)


def _checked_scales(scale: Array, scheme: Scheme, x: Spec) -> Array:
    """The given scales, on the device of `x`. On a GPU they go unchecked, to avoid waiting."""
    given = as_buffer("quantize", scale).spec
    x = replace(x, shape=()) if given.size == 1 else x  # one number serves every block
    if given.device == "cpu":
        on_host = replace(x, library="numpy", device="cpu")
        grid = adopt_grid("quantize", scale, scheme, on_host)
        values = grid.astype(np.float64)
        if not (np.isfinite(values) & (values > 0)).all():
            raise ValueError(
                f"quantize: every given scale must be positive and finite in {scheme.scale}."
            )
        if x.device == "cpu":
            return grid
    return adopt_grid("quantize", scale, scheme, x)


def _copy_scales(given: Array, grid: Buffer, call: Quantize) -> None:
    if grid.spec.on_gpu:
        grid.spec.site.assign(buffers.as_integers(grid.owner), buffers.as_integers(given))
    else:
        grid.numpy(call.scales.grid)[...] = given


def _checked_global(global_scale: Array, scheme: Scheme, x: Spec) -> Number:
    number, (_, fit) = checked_global("quantize", "global_scale", global_scale, x), _fits(scheme)
    if fit is None or number is None:
        raise ValueError(f"quantize: {scheme} has no global scale. Leave global_scale out.")
    if isinstance(number, Resident):
        return Resident(*as_buffer("quantize", transfers.own_copy(number.owner))[1:])
    if not fit.lowest <= number <= fit.highest:
        raise ValueError(
            f"quantize: global_scale is {number}, but must be from {fit.lowest:.3g} to "
            f"{fit.highest:.3g}."
        )
    return number


def quantize(
    x: Array,
    scheme: str | Scheme,
    *,
    scale: Array | None = None,
    scale_rule: ScaleRule | None = None,
    rounding: Mode = "nearest",
    seed: int | None = None,
    global_scale: Array | None = None,
) -> Quantized:
    """Store `x` as narrow codes, `x / scale`, with one scale for each block.

    A computed scale comes from the block's largest finite magnitude. It is finite and positive, and
    1 for a block of zeros. Finite overflow saturates. NaN stays NaN, and an infinity stays one or
    becomes NaN. fp4 and fp6 have neither, so there the block's scale becomes NaN.

    Args:
        x: an array of any float or integer type, shape and strides.
        scheme: "fp8" (a scale per row), "fp8-tensor", "fp8-block" (128 x 128), "mxfp8", "mxfp6",
            "mxfp4", "nvfp4", or a `Scheme`.
        scale: scales to use instead: a positive number, or a grid as for `Quantized`. The values of
            an array on a GPU are not checked.
        scale_rule: how an e8m0 scale is chosen: "floor" (OCP's), "ceil", "rceil" (never clips) or
            "even". The default has the least error: "rceil" for fp8, and "even" for fp6 and fp4.
        rounding, seed: as for `cast`. They apply to the codes.
        global_scale: for "nvfp4", the one to use. By default it is the largest finite magnitude
            over 6 * 448, or absent if `scale` is given.

    >>> q = quantize(np.array([[1.0, -3.5], [0.0, 0.0]]), "fp8")
    >>> q.data.tolist(), q.scale.tolist()
    ([[128.0, -448.0], [0.0, 0.0]], [[0.0078125], [1.0]])
    >>> fb.dequantize(quantize([7.9, 1.0], "mxfp4", scale_rule="floor")).tolist()
    [6.0, 1.0]
    """
    source, record = as_buffer("quantize", x), schemes.resolve_scheme("quantize", scheme)
    mode = rules.checked_mode("quantize", rounding)
    key = noise_key("quantize", seed, mode == "stochastic", source.spec)
    if scale is not None and scale_rule is not None:
        raise ValueError(
            "quantize: scale_rule chooses scales, but scale gives them. Pass only one."
        )
    rule = schemes.resolve_rule("quantize", record, scale_rule)
    factor = None if global_scale is None else _checked_global(global_scale, record, source.spec)
    has_scale, has_global = scale is not None, factor is not None
    call, plan = QUANTIZE.plan(source.spec, record, mode, rule, has_scale, has_global)
    given = None if scale is None else _checked_scales(scale, record, source.spec)
    codes, grid = map(buffers.allocate, call.results)
    if given is not None:
        _copy_scales(given, grid, call)
    slots = {"source": source, "out": codes, "key": key, "grid": grid, "factor": factor or 1.0}
    plan.run(slots)
    if call.global_fit:
        found: Any = slots["factor"]  # a GPU's kernel leaves it in the GPU's memory
        factor = Resident(found.address, found.owner) if isinstance(found, Buffer) else found
    return assembled(publish(codes), publish(grid), record, source.spec.shape, factor)


def dequantize(q: Quantized | Packed, dtype: object = "float32") -> Array:
    """The values of a `Quantized` or a `Packed`, computed in float32 and stored as `dtype`.

    >>> dequantize(fb.quantize(np.array([1.0, -3.5]), "fp8-tensor"), "bf16").tolist()
    [1.0, -3.5]
    """
    if not isinstance(q, Quantized | Packed):
        raise TypeError(
            f"dequantize: got {type(q).__name__}, but needs a Quantized or a Packed. "
            "For a plain array, use cast."
        )
    record = resolve("dequantize", dtype)
    source = as_operand("dequantize", unpacked(q) if isinstance(q, Packed) else q)
    call, plan = DEQUANTIZE.plan(source.operand, record)
    result = buffers.allocate(call.out)
    factor, divisor = source.globals
    slots = {"source": source.codes, "grid": source.grid, "factor": factor, "divisor": divisor}
    if plan.run(slots | {"out": result}):
        outputs.warn_lost_nan("dequantize", record)
    return publish(result)
