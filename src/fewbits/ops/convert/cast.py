"""`cast` and `round_to`."""

from __future__ import annotations

from functools import partial

from fewbits.arrays.buffers import Array, Spec, allocate, as_buffer, common_device, publish
from fewbits.backends.cpu.convert import transpose as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import cast as gpu
from fewbits.backends.reference import cast as reference
from fewbits.formats import rounding as rules
from fewbits.formats.dtypes import DType, Format, resolve
from fewbits.formats.rounding import Mode, Rounding
from fewbits.ops import gradients, outputs
from fewbits.ops.seeds import noise_key
from fewbits.ops.staging import stageable
from fewbits.ops.tracing.recorder import Traced
from fewbits.ops.trials import tried
from fewbits.plan.calls import Cast
from fewbits.plan.dispatch import Operation

ON_HOST = [*cpu.CAST_KERNELS, reference.KERNEL]
KERNELS = [*tried(gpu.KERNEL), *ON_HOST]


def _describe_cast(name: str, x: Spec, dtype: DType, rounding: Rounding, out: Spec | None) -> Cast:
    device = common_device(name, x, out)
    return Cast(x, outputs.result_spec(name, dtype, x.shape, x.library, device, out), rounding)


def _require_floats(name: str, dtype: DType, fmt: DType) -> Format:
    if not isinstance(fmt, Format) or not isinstance(dtype, Format):
        raise TypeError(
            f"{name}: got {dtype} values and the format {fmt}, but both must be floats. "
            "For integers, use cast."
        )
    return fmt


def _describe_round_to(name: str, x: Spec, fmt: DType, rounding: Rounding) -> Cast:
    fmt = _require_floats(name, x.dtype, fmt)
    out = outputs.result_spec(name, x.dtype, x.shape, x.library, x.device, None)
    store = rules.for_store(x.dtype)
    if rounding.saturation == "all":
        store = store._replace(saturation="all")
    return Cast(x, out, rounding, via=fmt, store=store)


CAST = Operation("cast", _describe_cast, KERNELS, host)
ROUND_TO = Operation("round_to", _describe_round_to, KERNELS, host)


@stageable
def cast(
    x: Array,
    dtype: object,
    *,
    rounding: Mode = "nearest",
    saturate: bool | None = None,
    seed: int | None = None,
    out: Array | None = None,
) -> Array:
    """Convert `x` to `dtype`, rounding once from the source value. Subnormals are kept.

    NaN stays NaN. fp4 and fp6 have none, so it becomes their maximum, with a `RuntimeWarning`
    on the CPU. Integer targets obey `rounding`, clamp, and send NaN to 0. A torch tensor's
    gradient passes straight through a cast to a float type.

    Args:
        x: a NumPy, torch, CuPy or JAX array of any float or integer type, shape and strides.
        dtype: a name ("float8_e4m3fn", "e4m3fn", "bf16"), a library's dtype, or a `Format`.
        rounding: "nearest" (ties to even), "nearest_away", "toward_zero", "up", "down", "odd"
            (an inexact value goes to the neighbour whose code is odd) or "stochastic".
        saturate: True sends overflow and infinity to the largest finite value. False follows
            IEEE 754, with NaN where there is no infinity. None saturates 8 bits and fewer.
        seed: makes stochastic rounding a function of each element's row-major index. Without
            it, the bits for a torch tensor come from torch's generator.
        out: an array of the same shape and of `dtype` to write to. It may overlap `x`.

    Returns:
        `out`, or a new contiguous array of the same kind as `x`.

    >>> cast(np.array([1.0625 + 2**-13, 470, np.inf]), "e4m3fn").tolist()
    [1.125, 448.0, 448.0]
    """
    record = resolve("cast", dtype)
    rule = rules.for_cast("cast", record, rounding, saturate)
    if isinstance(x, Traced) and out is None:
        return x.recorder.round(x, record, rule)
    if gradients.wanted(x) and out is None and isinstance(record, Format):
        again = partial(cast, dtype=record, rounding=rounding, saturate=saturate, seed=seed)
        return gradients.straight_through(again, x)
    source = as_buffer("cast", x)
    given = None if out is None else outputs.out_buffer("cast", out)
    into = given.spec if given else None
    key = noise_key("cast", seed, rule.mode == "stochastic", source.spec, into)
    call, plan = CAST.plan(source.spec, record, rule, into)
    result = given or allocate(call.out)
    in_step = (source.address, source.spec.strides) == (result.address, result.spec.strides)
    if given and not (in_step and source.spec.dtype.itemsize == record.itemsize):
        source = outputs.detached(source, given)
    if plan.run({"source": source, "out": result, "key": key}):
        outputs.warn_lost_nan("cast", record)
    return outputs.delivered(out) if given else publish(result)


@stageable
def round_to(
    x: Array,
    format: object,
    *,
    rounding: Mode = "nearest",
    saturate: bool | None = None,
    seed: int | None = None,
) -> Array:
    """Round `x` to the values of any float `format`, and keep them in the dtype of `x`.

    The options are those of `cast`. A value of `format` that the dtype of `x` lacks is rounded
    again, to nearest, to be stored.

    >>> round_to(np.array([0.3, 2.6, 100.0]), fb.Format(3, 1)).tolist()
    [0.25, 3.0, 12.0]
    """
    record = resolve("round_to", format)
    rule = rules.for_cast("round_to", record, rounding, saturate)
    if isinstance(x, Traced):
        _require_floats("round_to", x.kind.dtype, record)
        return x.recorder.round(x, record, rule).held_in(x.work).typed(x.kind.dtype)
    if gradients.wanted(x):
        again = partial(round_to, format=record, rounding=rounding, saturate=saturate, seed=seed)
        return gradients.straight_through(again, x)
    source = as_buffer("round_to", x)
    key = noise_key("round_to", seed, rule.mode == "stochastic", source.spec)
    call, plan = ROUND_TO.plan(source.spec, record, rule)
    result = allocate(call.out)
    if plan.run({"source": source, "out": result, "key": key}):
        lacking = source.spec.dtype if call.via and call.via.has_nan else record
        outputs.warn_lost_nan("round_to", lacking)
    return publish(result)
