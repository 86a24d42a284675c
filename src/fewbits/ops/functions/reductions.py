"""Reductions, and the functions built on them. Each is traced into a few primitives.

This module's own `sum`, `min`, `max`, `any` and `all` hide Python's.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from fewbits.arrays.buffers import Array
from fewbits.backends.reference import functions as reference
from fewbits.backends.shared import exact, exponentials
from fewbits.backends.shared.types import Type
from fewbits.formats.dtypes import BOOL, FLOAT32, FLOAT64, DType, Format, Integer, is_integer
from fewbits.formats.promotion import INT32, INT64, as_float, of_sum, promote
from fewbits.ops.functions import ufuncs as u
from fewbits.ops.functions.examples import EXAMPLES
from fewbits.ops.staging import stageable
from fewbits.ops.tracing.evaluate import asked_type, evaluate
from fewbits.ops.tracing.graphs import Traceable
from fewbits.ops.tracing.recorder import Kind, Traced
from fewbits.plan.graph import Primitive, Step, work_of

Axes: TypeAlias = int | Sequence[int] | None

# A float's *key* is an integer that sorts as the float does, so one integer `max` serves for both.
# The least and the greatest keys are NaNs.
_TO_KEY = Primitive(
    "key",
    lambda x: reference.flip_negatives(x.view(f"i{x.itemsize}")),
    lambda _, x: exact.flip_negatives(exact.bits_of(x)),
)
_FROM_KEY = Primitive(
    "unkey",
    lambda key: reference.flip_negatives(key).view(f"f{key.itemsize}"),
    lambda _, key: exact.flip_negatives(key).view(Type("float", key.type.bits)),
)
_INVERT = Primitive("invert", np.invert, lambda _, x: ~x)
_DECAY = Primitive("exp", np.exp, exponentials.decay, "single", lambda g, y, _: g * y)
# The root of a sum of squares has a kink at zero, where torch takes its gradient to be zero.
_ROOT = Primitive(
    "sqrt", np.sqrt, lambda _, x: x.sqrt(), "exact", lambda g, y, _: u.where(y == 0, 0, g / (2 * y))
)


def _of_extreme(g: Any, y: Any, x: Any) -> Any:
    """The values of `x` that tie for the extreme share its gradient."""
    hits = (x == y) | (u.isnan(x) & u.isnan(y))
    return u.where(
        hits, g / _total(hits.held_in(INT32), y.recorder.axes).held_in(g.work).typed(g.work), 0
    )


# Its derivative is given the float that the key was made from, and not the key.
EXTREME = replace(_FROM_KEY, derivative=_of_extreme)


def _root(x: Traced) -> Traced:
    return x.recorder.apply(_ROOT, x.kind, [x])


def _as_float(x: Traced, work: DType | None = None) -> Traced:
    """`x` as a float that is held in `work`, and typed as a sum of such floats is."""
    fmt = as_float(x.kind.dtype)
    return x.held_in(work or work_of(fmt)).typed(of_sum(fmt))


def _summand(x: Traced, asked: DType | None, wide: bool = False) -> Traced:
    dtype = of_sum(x.kind.dtype)
    if isinstance(dtype, Integer):
        dtype = FLOAT64 if isinstance(asked, Format) else dtype
        return x.held_in(dtype).typed(dtype)
    return x.held_in(FLOAT64 if wide or asked == FLOAT64 else x.work).typed(dtype)


def _total(x: Traced, axis: Axes) -> Traced:
    """The sum along `axis`. That of floats is held in float64."""
    return x.recorder.reduce("sum", x, axis, FLOAT64 if isinstance(x.work, Format) else x.work)


def _without_nan(x: Traced, skip_nan: bool, instead: Any) -> Any:
    return u.where(u.isnan(x), instead, x) if skip_nan and isinstance(x.work, Format) else x


def _count(x: Traced, axis: Axes, skip_nan: bool) -> Traced:
    """How many values are reduced, as a weak number, so that it changes no result's type."""
    count = x.recorder.leaf(Step("count", INT64), Kind(INT64, weak=True))
    if skip_nan:
        count = _total(u.logical_not(u.isnan(x)).held_in(INT64), axis)
        count.kind = Kind(INT64, weak=True)
    return count


def _sum(x: Traced, axis: Axes, skip_nan: bool, asked: DType | None) -> Traced:
    return _total(_without_nan(_summand(x, asked), skip_nan, 0), axis)


def _prod(x: Traced, axis: Axes, skip_nan: bool, asked: DType | None) -> Traced:
    x = _summand(x, asked, wide=True)
    return x.recorder.reduce("prod", _without_nan(x, skip_nan, 1), axis, x.work)


def _mean(x: Traced, axis: Axes, skip_nan: bool, asked: DType | None) -> Any:
    x = _as_float(x, FLOAT64 if asked == FLOAT64 else None)
    return u.divide(_total(_without_nan(x, skip_nan, 0), axis), _count(x, axis, skip_nan))


def _var(x: Traced, ddof: Traced, axis: Axes, skip_nan: bool) -> Any:
    """The variance, in two passes and in float64, where no square overflows."""
    x = _as_float(x, FLOAT64)
    deviations = u.subtract(x, _mean(x, axis, skip_nan, FLOAT64))
    total = _total(u.square(u.where(u.isnan(x), 0, deviations) if skip_nan else deviations), axis)
    return u.divide(total, u.maximum(u.subtract(_count(x, axis, skip_nan), ddof), 0))


def _std(*arguments: Any) -> Any:
    return _root(_var(*arguments))


def _largest(
    x: Traced, axis: Axes, nan: str = "any", least: bool = False, unkey: Primitive = EXTREME
) -> Traced:
    """The maximum along `axis`, or with `least` the minimum, found on integer keys.

    `nan` says whether a NaN "wins", "loses", or may do either. An empty axis gives the lowest key.
    """
    recorder, kind, work = x.recorder, x.kind, x.work
    integer = INT32 if work.bits < 32 or work == FLOAT32 else INT64 if work == FLOAT64 else work
    assert isinstance(integer, Integer)
    if isinstance(work, Format):
        key = recorder.apply(_TO_KEY, Kind(integer), [x], integer)
    else:
        key = x.held_in(integer).typed(integer)
    key = recorder.apply(_INVERT, key.kind, [key]) if least else key
    if isinstance(work, Format) and nan != "any":
        key = u.where(u.isnan(x), integer.max if nan == "wins" else integer.min, key)
    key = recorder.reduce("max", key, axis, integer)
    key = recorder.apply(_INVERT, key.kind, [key]) if least else key
    if isinstance(work, Format):
        return recorder.apply(unkey, kind, [key], work)
    return key.held_in(work).typed(kind.dtype)


def _extreme(x: Traced, axis: Axes, skip_nan: bool, least: bool) -> Traced:
    if 0 in x.recorder.sweep(x, axis):
        raise ValueError(
            f"{x.recorder.name}: the array has shape {x.shape}, so there is nothing to choose from "
            f"along axis={axis}. Check for an empty array first."
        )
    return _largest(x, axis, "loses" if skip_nan else "wins", least)


def _arg_extreme(x: Traced, axis: Axes, skip_nan: bool, least: bool) -> Any:
    hits = u.equal(x, _extreme(x, axis, skip_nan, least))
    hits = hits if skip_nan else u.logical_or(hits, u.isnan(x))
    index = x.recorder.leaf(Step("index", INT64), Kind(INT64), x.extent)
    first = _largest(u.where(hits, index, INT64.max), axis, least=True)
    return u.where(u.equal(first, INT64.max), -1, first) if skip_nan else first


def _any(x: Traced, axis: Axes, negated: bool) -> Any:
    flags = (u.logical_not(x) if negated else x.held_in(BOOL)).held_in(INT32).typed(INT32)
    return (u.less_equal if negated else u.greater)(_largest(flags, axis), 0)


def _norm(x: Traced, axis: Axes, order: float) -> Any:
    size = u.absolute(_as_float(x, FLOAT64))
    if order == math.inf:
        is_empty = 0 in x.recorder.sweep(x, axis)
        return _total(size, axis) if is_empty else _largest(size, axis, "wins")
    if order == 2:
        return _root(_total(u.square(size), axis))
    terms = size if order else u.not_equal(x, 0).held_in(FLOAT64).typed(size.kind.dtype)
    return _total(terms, axis)


def _softmax_parts(x: Traced, axis: Axes, nan: str = "any") -> tuple[Traced, Traced, Traced]:
    """The maximum along `axis`, `exp(x - maximum)`, and the sum of those exponentials."""
    row_max = _largest(x, axis, nan, unkey=_FROM_KEY)  # which cancels, and so needs no gradient
    powers = x.recorder.apply(_DECAY, x.kind, [u.subtract(x, row_max)])
    return row_max, powers, _total(powers, axis).held_in(x.work)


def _logsumexp(x: Traced, axis: Axes) -> Any:
    x = _as_float(x)
    if 0 in x.recorder.sweep(x, axis):
        return u.log(_total(x, axis).held_in(x.work))
    row_max, _, total = _softmax_parts(x, axis, "wins")
    return u.where(u.isinf(row_max), row_max, u.add(row_max, u.log(total)))


def _softmax(x: Traced, axis: Axes) -> Any:
    _, powers, total = _softmax_parts(_as_float(x), axis)
    return u.multiply(powers, u.reciprocal(total))


def _log_softmax(x: Traced, axis: Axes) -> Any:
    x = _as_float(x)
    row_max, _, total = _softmax_parts(x, axis)
    return u.subtract(u.subtract(x, row_max), u.log(total))


def _normalized(x: Traced, eps: Traced, *rest: Any) -> Any:
    *given, has_weight, has_bias, centred, axis = rest
    floats = [as_float(each.kind.dtype) for each in (x, *given) if not each.kind.weak]
    dtype = of_sum(promote(*floats))
    x = _as_float(x, work_of(dtype))
    if centred:
        mean = _mean(x, axis, False, FLOAT64)
        # The mean is subtracted in two parts, since its low bits matter where the spread is tiny.
        near = mean.held_in(x.work)
        x = u.subtract(u.subtract(x, near), u.subtract(mean, near).held_in(x.work))
    spread = u.add(_mean(u.square(x), axis, False, None), eps)
    x = u.multiply(x, u.reciprocal(u.sqrt(spread)).held_in(x.work))
    x = u.multiply(x, given.pop(0)) if has_weight else x
    return (u.add(x, given.pop(0)) if has_bias else x).typed(dtype)


def running_sums(x: Traced, axis: Axes, asked: DType | None) -> Traced:
    x = _summand(x, asked, wide=True)
    x.recorder.sweep(x, axis)
    return x.recorder.record("scan", x.work, x.kind, [x], "sum")


def _reduced(*arguments: Any) -> Traced:
    """Trace a reduction, and drop its axes unless they are to be kept."""
    *arguments_, trace, keepdims = arguments
    result: Traced = trace(*arguments_)
    result = result.held_in(work_of(result.kind.dtype)) if result.recorder.is_fused else result
    return type(result)(result.recorder, result.number, result.kind, result.extent, not keepdims)


def _hashable(axis: Axes) -> Any:
    """`axis` as part of a cache key. A float must not match a cached integer, though 1.0 == 1."""
    if isinstance(axis, tuple | list):
        return tuple(map(_hashable, axis))
    if axis is None:
        return None
    if is_integer(axis):
        return operator.index(axis)
    return object()


class _Reduction(Protocol):
    def __call__(
        self,
        x: Array,
        axis: Axes = None,
        *,
        dtype: object = None,
        out: Array | None = None,
        keepdims: bool = False,
    ) -> Array: ...


class _Spread(Protocol):
    def __call__(
        self,
        x: Array,
        axis: Axes = None,
        *,
        dtype: object = None,
        out: Array | None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Array: ...


_Function = TypeVar("_Function", bound=Callable[..., Array])


def _published(function: _Function, name: str, doc: str) -> _Function:
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "fewbits", f"{doc}\n\n{_COMMON}{EXAMPLES[name]}"
    return stageable(function)


def _reduction(
    name: str, doc: str, trace: Callable[..., Any], *options: Hashable, adds: bool = False
) -> _Reduction:
    def function(
        x: Array,
        axis: Axes = None,
        *,
        dtype: object = None,
        out: Array | None = None,
        keepdims: bool = False,
    ) -> Array:
        asked = [asked_type(name, dtype, out)] if adds else []
        fixed = (_hashable(axis), *options, *asked, trace, bool(keepdims))
        return evaluate(Traceable(name, _reduced, fixed), (x,), out, dtype)

    return _published(function, name, doc)


def _spread(name: str, doc: str, trace: Callable[..., Any], skip_nan: bool) -> _Spread:
    def function(
        x: Array,
        axis: Axes = None,
        *,
        dtype: object = None,
        out: Array | None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Array:
        traceable = Traceable(name, _reduced, (_hashable(axis), skip_nan, trace, bool(keepdims)))
        return evaluate(traceable, (x, ddof), out, dtype)

    return _published(function, name, f"{doc} It divides by the count less `ddof`.")


_COMMON = """`axis` is None for all, an integer or a tuple. `dtype` is the result's type, and
narrows no accumulator. Floats of 8 bits or fewer add up to bfloat16, and integers to 64 bits.
"""

sum = _reduction(
    "sum", "The sum, in float32 over short runs and float64 beyond.", _sum, False, adds=True
)
nansum = _reduction("nansum", "The sum, ignoring NaN.", _sum, True, adds=True)
prod = _reduction("prod", "The product, in float64.", _prod, False, adds=True)
nanprod = _reduction("nanprod", "The product, ignoring NaN.", _prod, True, adds=True)
mean = _reduction("mean", "The mean, which is NaN for no values.", _mean, False, adds=True)
nanmean = _reduction("nanmean", "The mean, ignoring NaN.", _mean, True, adds=True)
var = _spread("var", "The variance, in two passes.", _var, False)
nanvar = _spread("nanvar", "The variance, ignoring NaN.", _var, True)
std = _spread("std", "The standard deviation.", _std, False)
nanstd = _spread("nanstd", "The standard deviation, ignoring NaN.", _std, True)
max = _reduction("max", "The greatest value, or NaN if there is one.", _extreme, False, False)
min = _reduction("min", "The least value, or NaN if there is one.", _extreme, False, True)
nanmax = _reduction("nanmax", "The greatest value, ignoring NaN.", _extreme, True, False)
nanmin = _reduction("nanmin", "The least value, ignoring NaN.", _extreme, True, True)
argmax = _reduction("argmax", "Row-major index of the first `max`.", _arg_extreme, False, False)
argmin = _reduction("argmin", "Row-major index of the first `min`.", _arg_extreme, False, True)
nanargmax = _reduction(
    "nanargmax", "`argmax`, ignoring NaN; -1 if all are NaN.", _arg_extreme, True, False
)
nanargmin = _reduction(
    "nanargmin", "`argmin`, ignoring NaN; -1 if all are NaN.", _arg_extreme, True, True
)
any = _reduction("any", "Whether any value is not zero.", _any, False)
all = _reduction("all", "Whether no value is zero.", _any, True)
logsumexp = _reduction("logsumexp", "`log(sum(exp(x)))`, which does not overflow.", _logsumexp)


@stageable
def norm(
    x: Array,
    ord: float | None = None,
    axis: Axes = None,
    *,
    dtype: object = None,
    out: Array | None = None,
    keepdims: bool = False,
) -> Array:
    """The norm of the values along `axis`, taken as one vector. `ord` is 2, 1, 0 or infinity.

    >>> norm(fb.cast([3, 4], "e4m3fn")).tolist()
    5.0
    """
    if not (ord is None or (isinstance(ord, Real) and ord in (0, 1, 2, math.inf))):
        raise ValueError(f"norm: ord is {ord!r}, but must be 2, 1, 0, inf or None.")
    options = (_hashable(axis), 2 if ord is None else float(ord), _norm, bool(keepdims))
    return evaluate(Traceable("norm", _reduced, options), (x,), out, dtype)


@partial(stageable, has_own_lengths=True)
def cumsum(
    x: Array, axis: int | None = None, *, dtype: object = None, out: Array | None = None
) -> Array:
    """Running sums, in float64 or 64-bit integers. Without `axis`, of the flattened array.

    >>> cumsum(fb.ones(1000, "bf16"))[-1].tolist()
    1000.0
    """
    options = (_hashable(axis), asked_type("cumsum", dtype, out))
    return evaluate(
        Traceable("cumsum", running_sums, options, flattens=axis is None), (x,), out, dtype
    )


@stageable
def softmax(x: Array, axis: Axes = -1, *, dtype: object = None, out: Array | None = None) -> Array:
    """`exp(x) / sum(exp(x))`, in float32. A row with NaN, +inf or nothing but -inf gives NaN.

    >>> softmax(fb.cast([1, 1, 1, 1], "e2m1")).tolist()
    [0.25, 0.25, 0.25, 0.25]
    """
    return evaluate(Traceable("softmax", _softmax, (_hashable(axis),)), (x,), out, dtype)


@stageable
def log_softmax(
    x: Array, axis: Axes = -1, *, dtype: object = None, out: Array | None = None
) -> Array:
    """`x - logsumexp(x)`. See `softmax`.

    >>> log_softmax(fb.cast([0, -100], "bf16")).tolist()[1]
    -100.0
    """
    return evaluate(Traceable("log_softmax", _log_softmax, (_hashable(axis),)), (x,), out, dtype)


def _layer(
    name: str, x: Array, weight: Array, bias: Array, eps: float, axis: Axes, out: Array, dtype: Any
) -> Array:
    """Evaluate the normalization layer `name`: "rms_norm" or "layer_norm"."""
    options = (weight is not None, bias is not None, name == "layer_norm", _hashable(axis))
    given = (each for each in (weight, bias) if each is not None)
    return evaluate(Traceable(name, _normalized, options), (x, eps, *given), out, dtype)


@stageable
def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    axis: Axes = -1,
    dtype: object = None,
    out: Array | None = None,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight`, in float32, narrowed once. `weight` broadcasts.

    >>> rms_norm(fb.cast([3, -3], "bf16"), fb.cast([1, 2], "bf16")).tolist()
    [1.0, -2.0]
    """
    return _layer("rms_norm", x, weight, None, eps, axis, out, dtype)


@stageable
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    axis: Axes = -1,
    dtype: object = None,
    out: Array | None = None,
) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`. See `rms_norm`.

    >>> layer_norm(fb.cast([1, 5], "bf16"), bias=fb.cast([10, 10], "bf16")).tolist()
    [9.0, 11.0]
    """
    return _layer("layer_norm", x, weight, bias, eps, axis, out, dtype)
