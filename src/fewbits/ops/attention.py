"""`attention`: its arguments as a call, and the merging of splits."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fewbits.arrays.buffers import (
    Array,
    Spec,
    allocate,
    as_buffer,
    common_device,
    contiguous,
    publish,
)
from fewbits.arrays.libraries import library_of
from fewbits.arrays.operands import Operand, Scales
from fewbits.backends.cpu.attention import kernels as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import attention as gpu
from fewbits.backends.reference import attention as reference
from fewbits.formats.dtypes import BOOL, FLOAT32, DType, Format, is_integer, working_format
from fewbits.formats.float_mode import as_double
from fewbits.formats.layout import Shape
from fewbits.formats.packing import round_up
from fewbits.ops import gradients, outputs
from fewbits.ops.functions import ufuncs
from fewbits.ops.functions.fuse import FusedValue
from fewbits.ops.matmul.pack import as_operand
from fewbits.ops.seeds import noise_key
from fewbits.ops.tracing.evaluate import evaluate
from fewbits.ops.tracing.graphs import Traceable
from fewbits.plan import dispatch
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Attention, AttentionNumbers
from fewbits.plan.dispatch import Operation
from fewbits.plan.launches import Plan

Causal: TypeAlias = bool | Literal["top_left", "bottom_right"]
SlidingWindow: TypeAlias = tuple[int | None, int | None]

# A few queries' keys are split, by shape alone, into about this many tasks of at least that many.
_FEW_ROWS, _ENOUGH_TASKS, _SHORTEST_SPLIT = 16, 256, 1024


class _Options(NamedTuple):
    causal: Causal
    window: SlidingWindow | None
    softcap: bool
    dropout: bool


def _band(options: _Options, queries: int, keys: int) -> tuple[int, int]:
    if options.causal is True and queries != keys:
        raise ValueError(
            f"attention: causal=True is ambiguous for {queries} queries and {keys} keys. Pass "
            '"bottom_right" if the queries are the last positions, as in decoding, or "top_left".'
        )
    offset, reach = 0 if options.causal == "top_left" else keys - queries, queries + keys
    left, right = (reach if n is None else min(n, reach) for n in options.window or (None, None))
    return max(offset - left, -reach), min(offset + (0 if options.causal else right), reach)


def _shapes(q: Spec, k: Spec, v: Spec) -> tuple[Shape, int, int]:
    """The leading axes, the number of key heads, and how many query heads each serves."""
    sizes = f"attention: q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if (
        min(len(x.shape) for x in (q, k, v)) < 2
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        raise ValueError(f"{sizes}, but they must be (..., L, D), (..., S, D) and (..., S, Dv).")
    try:
        *shared, heads = np.broadcast_shapes(k.shape[:-2], v.shape[:-2], (1,))
        batch = np.broadcast_shapes(q.shape[:-3], tuple(shared))
    except ValueError:
        raise ValueError(f"{sizes}, and their leading axes do not broadcast.") from None
    own = q.shape[-3] if len(q.shape) > 2 else 1
    if own % heads if heads else own:
        raise ValueError(
            f"{sizes}, but {own} query heads do not divide among {heads} key heads. Heads go third "
            "from last, so transpose an array that is (batch, length, heads, D)."
        )
    return batch, heads, own // max(heads, 1)


def _grouped_strides(spec: Spec, batch_axes: int, group: int) -> Shape:
    """From (..., heads * group, rows, columns) to (*batch, heads, splits, group, rows, columns)."""
    own = [0 if n == 1 else stride for n, stride in zip(spec.shape, spec.strides, strict=True)]
    *outer, head, row, column = [0] * (batch_axes + 3 - len(own)) + own
    return (*outer, head * group, 0, head, row, column)


def _grouped(spec: Spec, batch: Shape, heads: int, group: int, splits: int) -> Spec:
    shape = (*batch, heads, splits, group, *spec.shape[-2:])
    return replace(spec, shape=shape, strides=_grouped_strides(spec, len(batch), group))


def _check_types(q: Spec, k: Operand, v: Operand, mask: Spec | None, scores: Shape) -> None:
    if not isinstance(q.dtype, Format) or q.dtype.bits < 16:
        raise TypeError(
            f"attention: q is {q.dtype}, but must be a float of 16 bits or more. Cast it."
        )
    for name, operand in (("k", k), ("v", v)):
        if operand.panels or not isinstance(operand.codes.dtype, Format):
            raise TypeError(f"attention: {name} must be a float array or a Quantized.")
    if mask and not (mask.dtype == BOOL or isinstance(mask.dtype, Format)):
        raise TypeError(
            f"attention: mask is {mask.dtype}, but must be bool, true where a key is seen, "
            "or a float to add."
        )
    if mask and not mask.can_broadcast_to(scores):
        between = "None, " * (len(scores) - 2)
        raise ValueError(
            f"attention: mask has shape {mask.shape}, which does not broadcast to the scores' "
            f"{scores}. For one row of keys per sequence, pass mask[:, {between}:]."
        )


@dataclass(frozen=True)
class _AttentionCall(Attention):
    result: Spec | None = None  # as the user sees it


def _describe(
    name: str,
    q: Spec,
    k: Operand,
    v: Operand,
    mask: Spec | None,
    options: _Options,
    may_split: bool,
    upstream: Spec | None,
) -> _AttentionCall:
    device = common_device(name, q, k.codes, v.codes, mask)
    batch, heads, group = _shapes(q, k.codes, v.codes)
    queries, keys = q.shape[-2], k.codes.shape[-2]
    has_heads = any(len(x.shape) > 2 for x in (q, k.codes, v.codes))
    rows = (*batch, *[heads * group] * has_heads, queries)
    _check_types(q, k, v, mask, (*rows, keys))
    most = min(_ENOUGH_TASKS // max(math.prod(batch) * heads, 1), keys // _SHORTEST_SPLIT)
    span = (
        round_up(-(-keys // most), Attention.SPAN_STEP)
        if may_split and group * queries <= _FEW_ROWS and most > 1
        else keys
    )
    splits, work = -(-keys // span) if keys else 1, working_format(q.dtype)
    by_query, by_key = (
        partial(_grouped, batch=batch, heads=heads, group=n, splits=splits) for n in (group, 1)
    )

    def cached(operand: Operand) -> Operand:
        scales = operand.scales if operand.codes.size else None
        block = (1,) * (len(batch) + 3) + scales.block[-2:] if scales else ()
        return Operand(
            by_key(operand.codes), Scales(by_key(scales.grid), block) if scales else None
        )

    def new(dtype: DType, count: int, length: int, width: int) -> Spec:
        return contiguous(dtype, (*batch, heads, splits, count, length, width), q.library, device)

    def gradient(x: Spec, count: int) -> Spec:
        """Wide, if it is yet to be summed over the axes that `x` is broadcast along."""
        own = new(x.dtype, count, *x.shape[-2:])
        return own if own.size == x.size else new(working_format(x.dtype), count, *x.shape[-2:])

    result = outputs.result_spec(name, q.dtype, (*rows, v.codes.shape[-1]), q.library, device, None)
    out = (
        by_query(upstream)
        if upstream
        else new(q.dtype if splits == 1 else work, group, queries, result.shape[-1])
    )
    inputs = ((q, group), (k.codes, 1), (v.codes, 1))
    return _AttentionCall(
        by_query(q),
        cached(k),
        cached(v),
        by_query(mask.broadcast_to((*rows, keys))) if mask else None,
        out,
        new(work, group, queries, 2),
        _band(options, queries, keys),
        span,
        options.softcap,
        options.dropout,
        not may_split,
        new(work, group, queries, 1) if upstream else None,
        tuple(gradient(x, n) for x, n in inputs if upstream),
        result,
    )


ATTENTION = Operation("attention", _describe, [*gpu.KERNELS, *cpu.KERNELS, reference.KERNEL], host)


def _merged(parts: Any, peaks: Any, totals: Any) -> Any:
    peak = peaks.max(-4, keepdims=True)
    weights = totals * ufuncs.exp(peaks - ufuncs.where(peak == -math.inf, 0, peak))
    total = weights.sum(-4, keepdims=True)
    return ufuncs.where(total == 0, 0, (weights * parts).sum(-4, keepdims=True) / total)


@lru_cache(maxsize=256)
def _outline(q: Spec, k: Operand, v: Operand, mask: Spec | None, options: _Options) -> Hashable:
    """What a plan may rely on while a cache grows: all but the number of keys and the strides.

    Of that number it keeps enough to fix the splits, and whether the arrays agree on it.
    """
    length = k.codes.shape[-2:-1]
    keys = math.prod(length)

    def of_cache(x: Operand) -> Hashable:
        codes, scales = x.codes, x.scales and (x.scales.format, x.scales.block)
        shape = codes.shape[:-2], codes.shape[-2:-1] == length, codes.shape[-1:], len(codes.shape)
        return codes.dtype, codes.library, codes.device, shape, codes.strides[-1:], scales, x.panels

    masked = mask and (mask.dtype, mask.library, mask.device, mask.shape[:-1])
    mask_agrees = mask and mask.shape[-1:] in ((), (1,), length)
    steps = keys if options.dropout else -(-keys // Attention.SPAN_STEP)  # noise goes by position
    return q, options, of_cache(k), of_cache(v), masked, mask_agrees, steps, keys // _SHORTEST_SPLIT


@lru_cache(maxsize=256)
def _lengths(q: Spec, k: Operand, v: Operand, mask: Spec | None, options: _Options) -> Slots:
    """The slots that change as a cache grows. `q` has the call's axes."""
    *batch, _, _, group, queries, _ = q.shape
    keys = k.codes.shape[-2]
    low, high = _band(options, queries, keys)
    slots = {"keys": keys, "low": low, "high": high}
    arrays = {"k": k.codes, "v": v.codes, "mask": mask}
    arrays |= {"k_grid": k.scales and k.scales.grid, "v_grid": v.scales and v.scales.grid}
    for name, spec in arrays.items():
        strides = _grouped_strides(spec, len(batch), group if name == "mask" else 1) if spec else ()
        slots |= {Attention.stride_slot(name, axis): n for axis, n in enumerate(strides)}
    return slots


def _planned(
    arrays: Sequence[Array | None], options: _Options, may_split: bool, upstream: Spec | None
) -> tuple[_AttentionCall, Plan, Slots]:
    """With the slots that q, k, v and the mask fill. The call may be that of a shorter cache."""
    q, k, v = as_buffer("attention", arrays[0]), *(as_operand("attention", x) for x in arrays[1:3])
    mask = None if arrays[3] is None else as_buffer("attention", arrays[3])
    described = k.operand, v.operand, mask and mask.spec, options
    signature = q.spec, *described, may_split, upstream
    if may_split:
        call, plan = ATTENTION.plan_like(_outline(q.spec, *described), "keys", *signature)
    else:
        call, plan = ATTENTION.plan(*signature)
    slots = {"q": q, **k.slots("k"), **v.slots("v"), "mask": mask, **_lengths(call.q, *described)}
    assert isinstance(call, _AttentionCall)
    return call, plan, slots


def _forward(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    options: _Options,
    dials: AttentionNumbers,
    may_split: bool = True,
) -> tuple[Array, Array]:
    """The result, and the statistics that its gradient needs if it was not split."""
    call, plan, slots = _planned((q, k, v, mask), options, may_split, None)
    assert call.result
    is_split = call.q.shape[-4] > 1
    out = allocate(call.out if is_split else call.result)
    statistics = allocate(call.statistics)
    if statistics.spec.size:
        plan.run(slots | dials.slots() | {"out": out, "statistics": statistics})
    if is_split:
        parts = out.owner, statistics.owner[..., :1], statistics.owner[..., 1:]
        out = allocate(call.result)
        merged = out.owner.reshape(*call.out.shape[:-4], 1, *call.out.shape[-3:])
        with dispatch.same_back_end():
            evaluate(Traceable("attention", _merged, stand_in=FusedValue), parts, merged)
    return publish(out), statistics.owner


def _row_dots(a: Any, b: Any) -> Any:
    return (a * b).sum(-1)


def _backward(
    options: _Options,
    dials: AttentionNumbers,
    needed: Sequence[bool],
    upstream: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    result: Array,
    statistics: Array,
) -> list[Array | None]:
    """The gradients of q, k and v, with every leading axis of the result."""
    seen, kept = as_buffer("attention", upstream), as_buffer("attention", statistics)
    call, plan, slots = _planned((q, k, v, mask), options, False, seen.spec)
    assert call.delta
    delta, found = allocate(call.delta), tuple(map(allocate, call.gradients))
    with dispatch.same_back_end():
        evaluate(
            Traceable("attention", _row_dots, stand_in=FusedValue),
            (upstream, result),
            delta.owner.reshape(result.shape[:-1]),
        )
    slots |= zip(call.writes, found, strict=True)
    plan.run(slots | dials.slots() | {"out": seen, "statistics": kept, "delta": delta})
    return [*(x.owner.flatten(-5, -3) for x in found), None]


def _with_gradients(
    inputs: Sequence[Array | None], options: _Options, dials: AttentionNumbers
) -> Array:
    if any(library_of(x) != "torch" for x in inputs if x is not None):
        raise TypeError(
            "attention: a gradient is wanted, so every array must be a plain torch tensor. "
            "Dequantize or convert the others. For inference, call it under torch.no_grad()."
        )
    if gradients.wanted(inputs[-1]):
        raise ValueError(
            "attention: the mask requires a gradient, which is not computed. To train it, use "
            "torch's own scaled_dot_product_attention."
        )

    def forward(q: Array, k: Array, v: Array, mask: Array | None) -> tuple[Array, Sequence[Any]]:
        result, statistics = _forward(q, k, v, mask, options, dials, may_split=False)
        return result, (q, k, v, mask, result, statistics)

    return gradients.differentiable(forward, partial(_backward, options, dials), *inputs)


def _number(name: str, x: object, low: float, high: float, needs: str) -> float:
    if isinstance(x, bool) or not isinstance(x, int | float | np.generic):
        raise TypeError(f"attention: {name} is {type(x).__name__}, but must be a number.")
    if not low <= (number := x if isinstance(x, int) else as_double(x)) <= high:
        raise ValueError(f"attention: {name} is {x}, but must be {needs}.")
    return float(number)


def _checked_window(window: object) -> SlidingWindow | None:
    if window is None:
        return None
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if (
        not isinstance(window, Sequence)
        or not is_pair
        or not all(n is None or is_integer(n) for n in window)
    ):
        raise TypeError(
            f"attention: window is {window!r}, but must be (left, right), each a count of keys or "
            "None. For the last n keys, pass (n - 1, 0)."
        )
    left, right = (None if n is None else operator.index(n) for n in window)
    if min(left or 0, right or 0) < 0:
        raise ValueError(
            f"attention: window is {window}, but no side may be negative. "
            "For an open one, pass None."
        )
    return left, right


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: Causal = False,
    scale: float | None = None,
    window: SlidingWindow | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v`, in memory that is linear in the lengths.

    Sums are float32. A row with nothing to see gives zeros, and what is hidden never reaches the
    result, not even a NaN. For torch tensors, q, k and v get gradients.

    Args:
        q: (..., Hq, L, D), in float32, float16 or bfloat16, as is the result (..., Hq, L, Dv).
        k, v: (..., Hk, S, D) and (..., Hk, S, Dv), in any float format or `Quantized`. Each key
            head serves Hq / Hk consecutive query heads. The leading axes broadcast.
        mask: broadcasts to (..., Hq, L, S). Booleans say what is seen, and floats are added.
        causal: True if L == S, and otherwise "top_left" or "bottom_right".
        scale: by default `1 / sqrt(D)`.
        window: `(left, right)` keeps the keys that near to the query, inclusive. None leaves a side
            open. It is aligned as `causal` is, and bottom-right without it.
        softcap: makes each score `softcap * tanh(score / softcap)`, before the mask.
        dropout, seed: the chance that a weight is dropped, as a function of the seed and its index.
            Without a seed, torch tensors draw one from torch's generator.

    >>> q, k = np.ones((1, 2), "bfloat16"), np.ones((3, 2), "bfloat16")
    >>> v = fb.cast([[1], [2], [6]], "e4m3fn")
    >>> attention(q, k, v).tolist(), attention(q, k, v, causal="top_left").tolist()
    ([[3.0]], [[1.0]])
    """
    if not (
        isinstance(causal, bool | np.bool_)
        or (isinstance(causal, str) and causal in ("top_left", "bottom_right"))
    ):
        raise ValueError(
            f"attention: causal is {causal!r}, but must be True, False, "
            '"top_left" or "bottom_right".'
        )
    if type(mask).__name__ == "CausalBias":
        raise TypeError("attention: torch's CausalBias holds no mask. Pass causal= instead.")
    wanted = gradients.wanted(q, k, v, mask)
    spec = as_buffer("attention", q.detach() if wanted and hasattr(q, "detach") else q).spec
    top = FLOAT32.max
    scale = (
        max(math.prod(spec.shape[-1:]), 1) ** -0.5
        if scale is None
        else _number("scale", scale, -top, top, "finite")
    )
    cap = (
        0.0
        if softcap is None
        else _number("softcap", softcap, FLOAT32.smallest_normal, top, "positive, or None")
    )
    chance = _number("dropout", dropout, 0, 1, "from 0 to 1")
    key = noise_key("attention", seed, bool(chance), spec)
    options = _Options(
        causal if isinstance(causal, str) else bool(causal),
        _checked_window(window),
        bool(cap),
        bool(chance),
    )
    dials = AttentionNumbers(scale, cap, chance, key)
    if not wanted:
        return _forward(q, k, v, mask, options, dials)[0]
    return _with_gradients((q, k, v, mask), options, dials)
