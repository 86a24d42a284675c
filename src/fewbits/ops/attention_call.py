"""From attention's arguments to the call that kernels see, with heads grouped and keys split.

It also says which calls can share a plan, so that decoding does not plan again for every token.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fewbits.arrays.buffers import Spec, common_device, contiguous
from fewbits.arrays.operands import Grid, Operand, grid_slot
from fewbits.formats.dtypes import BOOL, DType, Format, working_format
from fewbits.formats.layout import Shape
from fewbits.formats.packing import round_up
from fewbits.ops import outputs
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Attention

Causal: TypeAlias = bool | Literal["top_left", "bottom_right"]
SlidingWindow: TypeAlias = tuple[int | None, int | None]

# Split-KV: with few queries, the keys are split so as to make enough tasks. Only shapes decide it.
_FEW_ROWS, _ENOUGH_TASKS, _SHORTEST_SPLIT = 16, 256, 1024


class Options(NamedTuple):
    causal: Causal
    window: SlidingWindow | None
    softcap: bool
    dropout: bool


def _band(options: Options, queries: int, keys: int) -> tuple[int, int]:
    """The least and greatest (key's position - query's) that `causal` and `window` let be seen."""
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
    are_matrices = all(len(x.shape) >= 2 for x in (q, k, v))
    if not are_matrices or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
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


def grouped_by_key(spec: Spec, batch: Shape, heads: int, group: int, splits: int) -> Spec:
    shape = (*batch, heads, splits, group, *spec.shape[-2:])
    return replace(spec, shape=shape, strides=_grouped_strides(spec, len(batch), group))


def _check_types(q: Spec, k: Operand, v: Operand, mask: Spec | None, scores: Shape) -> None:
    if not isinstance(q.dtype, Format) or q.dtype.bits < 16:
        raise TypeError(
            f"attention: q is {q.dtype}, but must be a float of 16 bits or more. Cast it."
        )
    for name, operand in (("k", k), ("v", v)):
        if operand.panels or not (operand.scales or isinstance(operand.codes.dtype, Format)):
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
class AttentionCall(Attention):
    result: Spec | None = None  # as the user sees it


def describe(
    name: str,
    q: Spec,
    k: Operand,
    v: Operand,
    mask: Spec | None,
    options: Options,
    may_split: bool,
    upstream: Spec | None,
) -> AttentionCall:
    device = common_device(name, q, k.codes, v.codes, mask)
    batch, heads, group = _shapes(q, k.codes, v.codes)
    queries, keys = q.shape[-2], k.codes.shape[-2]
    has_heads = any(len(x.shape) > 2 for x in (q, k.codes, v.codes))
    rows = (*batch, heads * group, queries) if has_heads else (*batch, queries)
    _check_types(q, k, v, mask, (*rows, keys))
    most = min(_ENOUGH_TASKS // max(math.prod(batch) * heads, 1), keys // _SHORTEST_SPLIT)
    is_split = may_split and group * queries <= _FEW_ROWS and most > 1
    span = round_up(-(-keys // most), Attention.SPAN_STEP) if is_split else keys
    splits, work = -(-keys // span) if keys else 1, working_format(q.dtype)
    grouped = partial(grouped_by_key, batch=batch, heads=heads, splits=splits)
    by_query, by_key = partial(grouped, group=group), partial(grouped, group=1)

    def grouped_kv(operand: Operand) -> Operand:
        if not (operand.scales and operand.codes.size):
            return Operand(by_key(operand.codes))
        outer = (1,) * (len(batch) + 3)
        scales = operand.scales.map(lambda x: Grid(x.role, by_key(x.spec), outer + x.block[-2:]))
        return Operand(by_key(operand.codes), scales)

    def new(dtype: DType, count: int, length: int, width: int) -> Spec:
        return contiguous(dtype, (*batch, heads, splits, count, length, width), q.library, device)

    def gradient(x: Spec, count: int) -> Spec:
        """The gradient of `x`: in the working format, if it must still be summed over some axes."""
        own = new(x.dtype, count, *x.shape[-2:])
        return own if own.size == x.size else new(working_format(x.dtype), count, *x.shape[-2:])

    result = outputs.result_spec(name, q.dtype, (*rows, v.codes.shape[-1]), q.library, device, None)
    stored = q.dtype if splits == 1 else work  # splits are rounded only once they are merged
    out = by_query(upstream) if upstream else new(stored, group, queries, result.shape[-1])
    inputs = ((q, group), (k.codes, 1), (v.codes, 1))
    return AttentionCall(
        by_query(q),
        grouped_kv(k),
        grouped_kv(v),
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


@lru_cache(maxsize=256)
def plan_key(q: Spec, k: Operand, v: Operand, mask: Spec | None, options: Options) -> Hashable:
    """A key that stays equal while a KV cache grows, for as long as one plan can serve it.

    A call with a known key skips `describe`, so the key must hold all that `describe` checks. Of
    the number of keys that is whether the arrays agree on it, and what fixes the splits.
    """
    length = k.codes.shape[-2:-1]
    keys = math.prod(length)

    def of_cache(x: Operand) -> Hashable:
        codes, scales = x.codes, tuple((y.role, y.spec.dtype, y.block) for y in x.grids)
        shape = codes.shape[:-2], codes.shape[-2:-1] == length, codes.shape[-1:], len(codes.shape)
        is_dense = codes.strides[-1:] == (codes.dtype.itemsize,)
        return codes.dtype, codes.library, codes.device, shape, is_dense, scales, x.panels

    masked = mask and (mask.dtype, mask.library, mask.device, mask.shape[:-1])
    mask_agrees = mask and mask.shape[-1:] in ((), (1,), length)
    steps = keys if options.dropout else -(-keys // Attention.SPAN_STEP)  # noise goes by position
    return q, options, of_cache(k), of_cache(v), masked, mask_agrees, steps, keys // _SHORTEST_SPLIT


@lru_cache(maxsize=256)
def length_slots(q: Spec, k: Operand, v: Operand, mask: Spec | None, options: Options) -> Slots:
    """The slots that change as a cache grows. `q` has the call's axes."""
    *batch, _, _, group, queries, _ = q.shape
    keys = k.codes.shape[-2]
    low, high = _band(options, queries, keys)
    arrays = {"k": k.codes, "v": v.codes, "mask": mask}
    for name, operand in (("k", k), ("v", v)):
        arrays |= {grid_slot(grid.role, name): grid.spec for grid in operand.grids}
    return {"keys": keys, "low": low, "high": high} | stride_slots(arrays, len(batch), group)


def stride_slots(arrays: Mapping[str, Spec | None], batch_axes: int, group: int) -> Slots:
    """The slots that hold the strides of the keys, the values, their grids and the mask."""
    slots: Slots = {}
    for name, spec in arrays.items():
        strides = _grouped_strides(spec, batch_axes, group if name == "mask" else 1) if spec else ()
        slots |= {Attention.stride_slot(name, axis): n for axis, n in enumerate(strides)}
    return slots
