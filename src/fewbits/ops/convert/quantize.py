"""`quantize` and `dequantize`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fewbits.arrays import buffers, quantized, transfers
from fewbits.arrays.adopting import adopt_grid, checked_global
from fewbits.arrays.buffers import Array, Buffer, Number, Resident, Spec, as_buffer, publish
from fewbits.arrays.operands import Operand, Scales, grid_slot
from fewbits.arrays.quantized import Quantized, assembled, from_stored, global_factor, grids_in
from fewbits.backends.cpu.convert import fit as cpu_fit
from fewbits.backends.cpu.convert import quantize as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import fit as gpu_fit
from fewbits.backends.gpu import quantize as gpu
from fewbits.backends.reference import fit as reference_fit
from fewbits.backends.reference import quantize as reference
from fewbits.formats import elements, schemes
from fewbits.formats import rounding as rules
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import E8M0, FLOAT32, DType, Format, resolve
from fewbits.formats.packing import Bits
from fewbits.formats.rounding import Mode
from fewbits.formats.schemes import ScaleRule, Scheme
from fewbits.ops import outputs
from fewbits.ops.convert import cast, feedback
from fewbits.ops.matmul.pack import Packed, as_operand, unpacked, without_order
from fewbits.ops.seeds import noise_key
from fewbits.ops.staging import stageable
from fewbits.plan import dispatch, fitting
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Cast, Fit, Quantize
from fewbits.plan.dispatch import Operation

_LEAST_IMPORTANCE = 1e-4  # of the median


def _fits(scheme: Scheme) -> tuple[Fit, Fit | None]:
    """Limits on the block scales and any global one, so that no value overflows or vanishes."""
    element, scale, top = scheme.element, scheme.scale, elements.reach(scheme.element)
    assert isinstance(scale, Format)
    largest, blank = max(map(abs, elements.span(element))), float(0 in elements.table(element))
    blank = blank or float(not scale.subnormals)

    def highest(top: float, mantissa_bits: int) -> float:  # with room to be rounded up
        return float(np.float32(FLOAT32.max / max(top, 1) * (1 - 2.0 ** (1 - mantissa_bits))))

    if scale == E8M0:
        return Fit(top, scale.smallest_normal, scale.max / 2 ** elements.headroom(element)), None
    if scale.max_exponent == FLOAT32.max_exponent:
        return Fit(top, scale.smallest_normal, highest(largest, scale.mantissa_bits), blank), None
    blocks = Fit(top, scale.smallest_subnormal, scale.max, blank)
    if not schemes.has_global_scale(scheme):
        return blocks, None
    lowest = FLOAT32.smallest_normal / scale.smallest_subnormal
    limit = highest(max(largest, 1) * scale.max, FLOAT32.mantissa_bits)
    return blocks, Fit(top * scale.max, lowest, limit)


def _encoding(name: str, x: Spec, scheme: Scheme, mode: Mode) -> tuple[Cast, dict[str, Spec]]:
    """The cast that makes the codes, and the arrays of the result by their slots."""
    element, place = scheme.element, (x.library, x.device)
    if isinstance(element, Codebook) and mode not in ("nearest", "stochastic"):
        raise ValueError(
            f"{name}: rounding is {mode!r}, but a codebook takes only 'nearest' or 'stochastic'."
        )
    stored = Bits(element.bits).storage_shape(x.shape)
    data = buffers.contiguous(elements.storage(element), stored, *place)
    grids = {
        role: buffers.contiguous(grid.dtype, grid.shape(x.shape), *place)
        for role, grid in schemes.stored_grids(scheme).items()
    }
    codes, rounding = replace(data, dtype=element, shape=x.shape), rules.for_store(element, mode)
    results = {"out": data} | {grid_slot(role): grid for role, grid in grids.items()}
    encode = Cast(x, codes, rounding, Scales.of(scheme, grids), divide=True)
    return encode, {slot: buffers.storable(spec) for slot, spec in results.items()}


def _describe_quantize(
    name: str,
    x: Spec,
    scheme: Scheme,
    mode: Mode,
    rule: ScaleRule | None,
    given: bool,
    global_given: bool,
) -> Quantize:
    (encode, results), (fit, global_fit) = _encoding(name, x, scheme, mode), _fits(scheme)
    assert encode.scales
    global_fit = None if given or global_given else global_fit
    has_global = global_given or global_fit is not None
    return Quantize(x, encode, encode.scales, given, rule, fit, global_fit, has_global, results)


def _describe_fitting(name: str, x: Spec, scheme: Scheme, mode: Mode) -> fitting.Fitting:
    return fitting.describe(scheme, *_encoding(name, x, scheme, mode))


def _describe_refining(
    name: str, x: Spec, scheme: Scheme, mode: Mode, searches: bool
) -> fitting.Fitting:
    call = fitting.describe_refining(scheme, *_encoding(name, x, scheme, mode))
    return call if searches else replace(call, choices=())


def _describe_dequantize(name: str, q: Operand, dtype: DType) -> Cast:
    codes = q.codes
    out = outputs.result_spec(name, dtype, codes.shape, codes.library, codes.device, None)
    return Cast(codes, out, rules.for_store(dtype), q.scales)


_KERNELS = [gpu.KERNEL, *cpu.KERNELS, reference.KERNEL]
QUANTIZE = Operation("quantize", _describe_quantize, _KERNELS, host)
_FITTING_KERNELS = [gpu_fit.KERNEL, *cpu_fit.KERNELS, reference_fit.KERNEL]
FIT = Operation("quantize", _describe_fitting, _FITTING_KERNELS, host)
REFINE = Operation("quantize", _describe_refining, _FITTING_KERNELS, host)
DEQUANTIZE = Operation("dequantize", _describe_dequantize, cast.KERNELS, host)


def _checked_scales(scale: Array, scheme: Scheme, x: Spec) -> Array:
    """The given scales, on the device of `x`. On a GPU they go unchecked, to avoid waiting."""
    given = as_buffer("quantize", scale).spec
    x = replace(x, shape=()) if given.size == 1 else x  # one number serves every block
    if given.device == "cpu":
        on_host = replace(x, library="numpy", device="cpu")
        grid = adopt_grid("quantize", "scale", scale, scheme, on_host)
        values = grid.astype(np.float64)
        if not (np.isfinite(values) & ((values > 0) | scheme.signed_scale & (values < 0))).all():
            sign = "nonzero" if scheme.signed_scale else "positive"
            raise ValueError(
                f"quantize: every given scale must be {sign} and finite in {scheme.scale}."
            )
        if x.device == "cpu":
            return grid
    return adopt_grid("quantize", "scale", scale, scheme, x)


def _copy_scales(given: Array, grid: Buffer, call: Quantize) -> None:
    if grid.spec.on_gpu:
        grid.spec.site.assign(buffers.as_integers(grid.owner), buffers.as_integers(given))
    else:
        grid.numpy(call.scales.grid)[...] = given


def _checked_global(global_scale: Array, scheme: Scheme, x: Spec) -> Number:
    number = checked_global("quantize", "global_scale", global_scale, x)
    fit = _fits(scheme)[1] if schemes.has_global_scale(scheme) else None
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


@partial(stageable, has_own_lengths=True)
def quantize(
    x: Array,
    scheme: str | Scheme,
    *,
    scale: Array | None = None,
    scale_rule: ScaleRule | None = None,
    rounding: Mode = "nearest",
    seed: int | None = None,
    global_scale: Array | None = None,
    importance: Array | None = None,
    hessian: Array | None = None,
) -> Quantized:
    """Store `x` as narrow codes, `x / scale`, with one scale for each block.

    A computed scale comes from the block's largest finite magnitude, and is finite and positive.
    Schemes with a signed scale, a zero point or an offset use the block's range instead, and ggml's
    K and IQ types search for the least squared error. Finite overflow saturates. NaN stays NaN, and
    an infinity stays one or becomes NaN. If the codes have neither, the block's scale becomes NaN.

    Args:
        x: an array of any float or integer type, shape and strides.
        scheme: a `Scheme`, or the name of one. Of floats: "fp8" (a scale per row), "fp8-tensor",
            "fp8-block" (128 x 128), "mxfp8", "mxfp6", "mxfp4", "nvfp4". Of integers and codebooks:
            "int8", "int4", "uint4", "nf4", "mxint8", and ggml's "q8_0", "q4_0", "q4_1", "q5_0",
            "q5_1", "q2_k" to "q6_k", "iq4_nl" and "iq4_xs".
        scale: scales to use instead, if the scheme has no other grid: a positive number, or a grid
            as for `Quantized`. The values of an array on a GPU are not checked.
        scale_rule: "search" tries many scales and offsets for each block, in any scheme, and keeps
            those with the least squared error. Otherwise, how an e8m0 scale is chosen: "floor"
            (OCP's), "ceil", "rceil" (never clips, the default for 8 bits) or "even" (for fewer).
        rounding, seed: as for `cast`, for the codes. Codebooks take "nearest" and "stochastic".
        global_scale: for "nvfp4", the one to use. By default it is the largest finite magnitude
            over 6 * 448, or absent if `scale` is given.
        importance: (K,), what each column's squared error weighs in the search, which it implies.
            For a weight, that is the mean square of each input.
        hessian: (K, K), `inputs.T @ inputs` for a weight (N, K). Each rounding error is then made
            up for in the columns not yet rounded, as in GPTQ, so that the products lose least. It
            implies a search, unless `scale` or another rule is given, or blocks span several rows.

    >>> q = quantize(np.array([[1.0, -3.5], [0.0, 0.0]]), "fp8")
    >>> q.data.tolist(), q.scale.tolist()
    ([[128.0, -448.0], [0.0, 0.0]], [[0.0078125], [1.0]])
    >>> fb.dequantize(quantize([7.9, 1.0], "mxfp4", scale_rule="floor")).tolist()
    [6.0, 1.0]
    >>> fb.dequantize(quantize([1.4, 1.4], "int8", scale=1, hessian=np.ones((2, 2)))).tolist()
    [2.0, 1.0]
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
    if scale is not None and len(grids := schemes.grids_of(record)) > 1:
        raise ValueError(
            f"quantize: scale is given, but {record} needs {' and '.join(list(grids)[1:])} too. "
            "Leave it out, or wrap codes and grids of your own in a Quantized."
        )
    chooses = scale is None and (scale_rule is None or rule == "search")
    if importance is not None and not chooses:
        raise ValueError("quantize: importance guides a search. Leave out scale and scale_rule.")
    if hessian is not None and mode != "nearest":
        raise ValueError(f"quantize: hessian rounds to nearest, but rounding is {mode!r}.")
    weights, matrix = (
        _statistics("importance", importance, source, 1),
        _statistics("hessian", hessian, source, 2),
    )
    start = schemes.resolve_rule("quantize", record, None) if rule == "search" else rule
    q = _plain(source, record, mode, key, start, scale, factor)
    if not (source.spec.size and source.spec.shape) or dispatch.is_rehearsing():
        return q
    factors = None if matrix is None else feedback.factored(matrix)
    is_by_row = max(schemes.block_shape(record, 2)[:1]) == 1
    if rule == "search" or weights is not None or (factors and chooses and is_by_row):
        weights = factors.importance if factors and weights is None else weights
        _refine(source, q, mode, key, np.ones(q.shape[-1]) if weights is None else weights)
    if factors:
        values = transfers.fetch("quantize", cast.cast(x, FLOAT32))
        moved = feedback.adjusted(values, quantized.moved(q, "numpy", "cpu"), factors)
        placed = transfers.place(moved, source.spec.library, source.spec.device)
        _refine(as_buffer("quantize", placed), q, mode, key, None)
    return q


def _statistics(name: str, given: Array | None, source: Buffer, rank: int) -> Any:
    """An argument that describes the columns, on the host. It has `rank` axes of their number."""
    if given is None:
        return None
    array, shape = transfers.fetch("quantize", given), source.spec.shape[-1:] * rank
    if array.shape != shape or not shape:
        raise ValueError(
            f"quantize: {name} has shape {array.shape}, but x of shape {source.spec.shape} "
            f"needs {shape}."
        )
    if array.dtype not in (np.float32, np.float64):
        dtype, array = resolve("quantize", array.dtype), array.astype(np.float64)
        if rank == 2 and isinstance(dtype, Format):  # whose rounding may have left it indefinite
            array.flat[:: len(array) + 1] *= 1 + len(array) ** 0.5 / 2 ** (dtype.mantissa_bits + 1)
    if (
        not np.isfinite(array).all()
        or (array.diagonal() if rank == 2 else array).min(initial=0) < 0
    ):
        where = " on its diagonal" * (rank == 2)
        raise ValueError(f"quantize: {name} must be finite, and not negative{where}.")
    return array


def _plain(
    source: Buffer,
    scheme: Scheme,
    mode: Mode,
    key: Any,
    rule: ScaleRule | None,
    scale: Array | None,
    factor: Number | None,
) -> Quantized:
    slots: Slots = {"source": source, "key": key, "factor": factor or 1.0}
    if schemes.needs_range(scheme) and scale is None:
        fitted, plan = FIT.plan(source.spec, scheme, mode)
        results = {slot: buffers.allocate(spec) for slot, spec in fitted.results.items()}
        plan.run(slots | results)
    else:
        are_given = scale is not None, factor is not None
        call, plan = QUANTIZE.plan(source.spec, scheme, mode, rule, *are_given)
        given = None if scale is None else _checked_scales(scale, scheme, source.spec)
        results = {slot: buffers.allocate(spec) for slot, spec in call.results.items()}
        if given is not None:
            _copy_scales(given, results["grid"], call)
        slots |= results
        plan.run(slots)
        if call.global_fit:
            found: Any = slots["factor"]  # a GPU's kernel leaves it in the GPU's memory
            factor = Resident(found.address, found.owner) if isinstance(found, Buffer) else found
    data, *stored = map(publish, results.values())
    by_role = dict(zip(schemes.stored_grids(scheme), stored, strict=True))
    return assembled(data, by_role, scheme, source.spec.shape, factor)


def _refine(source: Buffer, q: Quantized, mode: Mode, key: Any, importance: Any) -> None:
    """Search for better grids, if there is any `importance`, and make the codes again, in place."""
    spec, factor = source.spec, global_factor(q) or 1.0
    _, plan = REFINE.plan(spec, q.scheme, mode, importance is not None)
    grids = {role: as_buffer("quantize", grid) for role, grid in grids_in(q).items()}
    slots: Slots = {
        "source": source,
        "out": as_buffer("quantize", q.data),
        "key": key,
        "factor": factor,
    }
    slots |= {grid_slot(role): grid for role, grid in grids.items()}
    if importance is not None:
        # An input that was never seen to matter still counts for a little.
        shares = importance.astype(np.float64) / (importance.max() or 1)
        weights = np.sqrt(
            np.maximum(shares, _LEAST_IMPORTANCE * (np.median(shares) or shares.mean() or 1))
        )
        for slot, x in (("weights", weights), ("unit", [factor])):
            slots[slot] = as_buffer(
                "quantize", transfers.place(np.array(x, np.float32), spec.library, spec.device)
            )
        slots |= {
            f"old_{role}": grids.get(role, grids["scale"]) for role in schemes.grids_of(q.scheme)
        }
    plan.run(slots)


@partial(stageable, has_own_lengths=True)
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
    q = unpacked(q) if isinstance(q, Packed) else q
    if isinstance(q, Quantized) and q.order is not None:
        return dequantize(without_order(q), record)[..., np.argsort(q.order)]
    if isinstance(q, Quantized) and q.scheme.global_last and (last := global_factor(q)) is not None:
        unscaled = from_stored(q.data, grids_in(q), q.scheme, q.shape)
        return cast.cast(dequantize(unscaled) * last, record)
    source = as_operand("dequantize", q)
    call, plan = DEQUANTIZE.plan(source.operand, record)
    result = buffers.allocate(call.out)
    factor, divisor = source.globals
    slots = {"source": source.codes, "out": result, "factor": factor, "divisor": divisor}
    if plan.run(slots | dict(zip(map(grid_slot, source.operand.roles), source.grids, strict=True))):
        outputs.warn_lost_nan("dequantize", record)
    return publish(result)
