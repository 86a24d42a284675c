"""Attention as a step of a chain, whose plan stays the same while a cache grows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fewbits.arrays.buffers import Spec
from fewbits.arrays.operands import Operand, Scales, grid_slot
from fewbits.backends.cpu.attention import kernels as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.formats.dtypes import BOOL, Format
from fewbits.formats.schemes import Scheme, stored_grids
from fewbits.ops import attention_call
from fewbits.ops.attention import merged_splits
from fewbits.ops.attention_call import AttentionCall, Options
from fewbits.ops.chains.flow import Flow, Step, Value
from fewbits.ops.chains.fusion import evaluation
from fewbits.ops.functions.fuse import FusedValue
from fewbits.ops.tracing.graphs import Traceable
from fewbits.plan.blocks import Address
from fewbits.plan.calls import AttentionNumbers
from fewbits.plan.dispatch import Operation
from fewbits.plan.launches import Allocate, Commands, bound
from fewbits.plan.sizes import Size
from fewbits.plan.strided import Strided

_FEWEST_KEYS = 1024  # that a plan has room for
_FAR = 1 << 30  # further than any key is from a query


class Rows(NamedTuple):
    """Keys or values of shape (batch, heads, length, width): plain, or codes and their grids."""

    parts: tuple[Value, ...]
    width: Size
    scheme: Scheme | None = None

    @staticmethod
    def plain(x: Value) -> Rows:
        return Rows((x,), x.shape[-1])

    def slots(self, name: str) -> dict[str, Value]:
        grids = (grid_slot(role, name) for role in stored_grids(self.scheme)) if self.scheme else ()
        return dict(zip((name, *grids), self.parts, strict=True))


def _operand(scheme: Scheme | None, width: int, specs: list[Spec]) -> Operand:
    """Takes its arrays off the front of `specs`."""
    codes = specs.pop(0)
    if scheme is None:
        return Operand(codes)
    scales = Scales.of(scheme, {role: specs.pop(0) for role in stored_grids(scheme)})
    return Operand(replace(codes, dtype=scheme.element, shape=(*codes.shape[:-1], width)), scales)


def _describe(name: str, schemes: tuple[Scheme | None, ...], *specs: Spec) -> AttentionCall:
    q, *others, out = specs
    k, v = (_operand(s, x.shape[-1], others) for s, x in zip(schemes, (q, out), strict=True))
    options = Options(False, None, False, False)  # the band is in slots
    call = attention_call.describe(name, q, k, v, next(iter(others), None), options, True, None)
    *batch, heads, splits, group, _, _ = call.q.shape
    result = attention_call.grouped_by_key(out, tuple(batch), heads, group, 1)
    return replace(call, result=result, out=result if splits == 1 else call.out)


CHAINED_ATTENTION = Operation("attention", _describe, cpu.STEADY_KERNELS, host)


def _plan(*signature: object) -> Commands:
    call, plan = CHAINED_ATTENTION.plan(*signature)
    assert isinstance(call, AttentionCall)
    assert call.result
    room = Allocate("statistics", call.statistics)
    if call.out is call.result:
        return [room, *plan.commands]
    column = replace(call.statistics, shape=(*call.statistics.shape[:-1], 1))
    slots = "splits", "statistics", Address("statistics", column.dtype.itemsize), "out"
    traceable = Traceable("attention", merged_splits, stand_in=FusedValue)
    merge = evaluation(traceable, (call.out, column, column), [call.result], slots)
    return [room, Allocate("splits", call.out), *bound(plan.commands, out="splits"), *merge]


def _room_for(keys: int, fewest: int) -> int:
    return max(1 << (keys - 1).bit_length(), fewest)


def _in_bytes(x: Value) -> Spec:
    """A spec whose sizes may be symbols, for arithmetic on its strides alone."""
    sizes: Any = x.shape, tuple(stride * x.dtype.itemsize for stride in x.view.strides)
    return Spec(x.dtype, *sizes)


def _outline(x: Value, axis: int, room: Size) -> Value:
    """What a plan may know of an array that grows: that it fits, and whether its rows are dense."""
    shape, last = list(x.shape), x.view.strides[-1]
    shape[axis] = room
    strides = (0, 0, 0, last if last == 1 and axis == -2 else 0)
    return x.seen(Strided(tuple(shape), strides, x.view.offset))


def attention(
    flow: Flow, q: Value, k: Rows, v: Rows, mask: Value | None, is_causal: bool, scale: float | None
) -> Value | None:
    """As `fewbits.attention`, aligned top-left, for arrays of rank 4. None if they do not fit."""
    assume, first, second = flow.assume, k.parts[0].shape, v.parts[0].shape
    if not len(q.shape) == len(first) == len(second) == 4:
        return None
    (batch, heads, queries, width), (_, key_heads, keys, _) = q.shape, first
    group, spare = divmod(assume.fixed(heads), assume.fixed(key_heads))
    pairs = [*zip(first[:3], second[:3], strict=True), (first[0], batch), (k.width, width)]
    if spare or not all(assume.equal(*pair) for pair in pairs) or not assume.less(keys, _FAR // 2):
        return None
    growing = k.slots("k") | v.slots("v")
    if mask:
        scores = batch, heads, queries, keys
        is_mask = mask.dtype == BOOL or isinstance(mask.dtype, Format)
        if not (is_mask and assume.can_broadcast(mask.shape, scores)):
            return None
        growing["mask"] = mask.seen(mask.view.expanded(scores))
    fixed = attention_call.stride_slots({s: _in_bytes(x) for s, x in growing.items()}, 1, group)
    fixed |= {"keys": keys, "low": -_FAR, "high": 0 if is_causal else _FAR}
    fixed |= dict.fromkeys(("k_factor", "k_divisor", "v_factor", "v_divisor"), 1.0)
    scale = assume.fixed(width) ** -0.5 if scale is None else scale
    fixed |= AttentionNumbers(scale, 0.0, 0.0, 0).slots()
    outline = partial(_outline, room=assume.derived(_room_for, keys, _FEWEST_KEYS, is_steady=True))
    reads = {"q": q} | {s: outline(x, -1 if s == "mask" else -2) for s, x in growing.items()}
    # Every model goes on to put the heads side by side.
    out = flow.new(q.dtype, (batch, queries, heads, v.width), q, *growing.values())
    out = out.seen(out.view.permuted((0, 2, 1, 3)))
    flow.operations.append(
        Step("attention", _plan, ((k.scheme, v.scheme),), reads, {"out": out}, fixed)
    )
    return out
