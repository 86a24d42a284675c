"""`attention`: checking its options, running it forward and backward, and merging split keys."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fewbits.arrays.buffers import Array, Spec, allocate, as_buffer, publish
from fewbits.backends.cpu.attention import kernels as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import attention as gpu
from fewbits.backends.gpu import vendor_attention
from fewbits.backends.reference import attention as reference
from fewbits.formats.dtypes import FLOAT32, is_integer
from fewbits.formats.float_mode import as_double
from fewbits.ops import attention_call, gradients
from fewbits.ops.attention_call import AttentionCall, Options, SlidingWindow, describe
from fewbits.ops.attention_call import Causal as Causal
from fewbits.ops.functions import ufuncs
from fewbits.ops.functions.fuse import FusedValue
from fewbits.ops.matmul.pack import as_operand
from fewbits.ops.seeds import noise_key
from fewbits.ops.staging import stageable
from fewbits.ops.tracing.evaluate import evaluate
from fewbits.ops.tracing.graphs import Traceable
from fewbits.ops.trials import tried
from fewbits.plan import dispatch
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import AttentionNumbers
from fewbits.plan.dispatch import Operation
from fewbits.plan.launches import Plan

ATTENTION = Operation(
    "attention",
    describe,
    [*tried(vendor_attention.KERNEL, *gpu.KERNELS), *cpu.KERNELS, reference.KERNEL],
    host,
)


def merged_splits(parts: Any, row_max: Any, row_sum: Any) -> Any:
    """The average of the splits' results, each weighted by its share of the softmax's sum."""
    overall = row_max.max(-4, keepdims=True)
    weights = row_sum * ufuncs.exp(row_max - ufuncs.where(overall == -math.inf, 0, overall))
    total = weights.sum(-4, keepdims=True)
    return ufuncs.where(total == 0, 0, (weights * parts).sum(-4, keepdims=True) / total)


def _planned(
    arrays: Sequence[Array | None], options: Options, may_split: bool, upstream: Spec | None
) -> tuple[AttentionCall, Plan, Slots]:
    """The call, its plan, and the slots of q, k, v and the mask. The call may have fewer keys."""
    q, k, v = as_buffer("attention", arrays[0]), *(as_operand("attention", x) for x in arrays[1:3])
    mask = None if arrays[3] is None else as_buffer("attention", arrays[3])
    described = k.operand, v.operand, mask and mask.spec, options
    signature = q.spec, *described, may_split, upstream
    if may_split:
        key = attention_call.plan_key(q.spec, *described)
        call, plan = ATTENTION.plan_like(key, "keys", *signature)
    else:
        call, plan = ATTENTION.plan(*signature)
    lengths = attention_call.length_slots(call.q, *described)
    slots = {"q": q, **k.slots("k"), **v.slots("v"), "mask": mask, **lengths}
    assert isinstance(call, AttentionCall)
    return call, plan, slots


def _forward(
    inputs: Sequence[Any], options: Options, numbers: AttentionNumbers, may_split: bool = True
) -> tuple[Array, Array]:
    """The result, and the statistics that its gradient needs if it was not split."""
    call, plan, slots = _planned(inputs, options, may_split, None)
    assert call.result
    is_split = call.q.shape[-4] > 1
    out = allocate(call.out if is_split else call.result)
    statistics = allocate(call.statistics)
    if statistics.spec.size:
        slots |= numbers.slots() | {"out": out, "statistics": statistics}
        plan.run(slots)
        if slots["out"].spec.on_gpu:  # the vendor's kernel allocates the result itself
            out = slots["out"]
    if is_split:
        parts = out.owner, statistics.owner[..., :1], statistics.owner[..., 1:]
        out = allocate(call.result)
        merged = out.owner.reshape(*call.out.shape[:-4], 1, *call.out.shape[-3:])
        with dispatch.same_back_end():
            evaluate(Traceable("attention", merged_splits, stand_in=FusedValue), parts, merged)
    return publish(out), statistics.owner


def _row_dots(a: Any, b: Any) -> Any:
    return (a * b).sum(-1)


def _backward(
    options: Options, numbers: AttentionNumbers, needed: Sequence[bool], d_out: Array, *saved: Any
) -> list[Array | None]:
    """The gradients of q, k and v, with every leading axis of the result."""
    *inputs, result, statistics = saved
    seen, kept = as_buffer("attention", d_out), as_buffer("attention", statistics)
    call, plan, slots = _planned(inputs, options, False, seen.spec)
    assert call.delta
    delta, found = allocate(call.delta), tuple(map(allocate, call.gradients))
    row_dots = Traceable("attention", _row_dots, stand_in=FusedValue)
    with dispatch.same_back_end():
        evaluate(row_dots, (d_out, result), delta.owner.reshape(result.shape[:-1]))
    slots |= zip(call.writes, found, strict=True)
    plan.run(slots | numbers.slots() | {"out": seen, "statistics": kept, "delta": delta})
    merged = (
        x.owner.reshape(*x.spec.shape[:-5], math.prod(x.spec.shape[-5:-2]), *x.spec.shape[-2:])
        for x in found
    )
    return [*(x if need else None for x, need in zip(merged, needed, strict=False)), None]


def gradients_of(
    inputs: Sequence[Any], options: Options, numbers: AttentionNumbers, d_out: Array
) -> list[Array | None]:
    """Both passes at once, without autograd. The inputs are q, k, v and the mask."""
    kept = _forward(inputs, options, numbers, may_split=False)
    return _backward(options, numbers, [True] * 3, d_out, *inputs, *kept)


def _with_gradients(inputs: Sequence[Any], options: Options, numbers: AttentionNumbers) -> Array:
    if not all(gradients.can_keep(x) and hasattr(x, "reshape") for x in inputs if x is not None):
        raise TypeError(
            "attention: a gradient is wanted, so every array must be a plain torch tensor. "
            "Dequantize or convert the others. For inference, call it under torch.no_grad()."
        )
    if gradients.wanted(inputs[-1]):
        raise ValueError(
            "attention: the mask requires a gradient, which is not computed. To train it, use "
            "torch's own scaled_dot_product_attention."
        )

    def forward(*tensors: Any) -> tuple[Array, Sequence[Any]]:
        result, statistics = _forward(tensors, options, numbers, may_split=False)
        return result, (*tensors, result, statistics)

    return gradients.differentiable(forward, partial(_backward, options, numbers), *inputs)


def _number(name: str, x: object, low: float, high: float, needs: str) -> float:
    if isinstance(x, bool) or not isinstance(x, int | float | np.generic):
        raise TypeError(f"attention: {name} is {type(x).__name__}, but must be a number.")
    if not low <= (number := x if isinstance(x, int) else as_double(x)) <= high:
        raise ValueError(f"attention: {name} is {x}, but must be {needs}.")
    return float(number)


def _checked_window(window: Any) -> SlidingWindow | None:
    if window is None:
        return None
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(n is None or is_integer(n) for n in window):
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


@partial(stageable, keeps_results=True)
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
    if isinstance(causal, bool | np.bool_):
        causal = bool(causal)
    elif not (isinstance(causal, str) and causal in ("top_left", "bottom_right")):
        raise ValueError(
            f"attention: causal is {causal!r}, but must be True, False, "
            '"top_left" or "bottom_right".'
        )
    if type(mask).__name__ == "CausalBias":
        raise TypeError("attention: torch's CausalBias holds no mask. Pass causal= instead.")
    wanted = gradients.wanted(q, k, v, mask)
    spec = as_buffer("attention", q.detach() if wanted and hasattr(q, "detach") else q).spec
    top, cap = FLOAT32.max, 0.0
    if scale is None:
        scale = max(math.prod(spec.shape[-1:]), 1) ** -0.5
    else:
        scale = _number("scale", scale, -top, top, "finite")
    if softcap is not None:
        cap = _number("softcap", softcap, FLOAT32.smallest_normal, top, "positive, or None")
    chance = _number("dropout", dropout, 0, 1, "from 0 to 1")
    key = noise_key("attention", seed, bool(chance), spec)
    options = Options(causal, _checked_window(window), bool(cap), bool(chance))
    numbers = AttentionNumbers(scale, cap, chance, key)
    if not wanted:
        return _forward((q, k, v, mask), options, numbers)[0]
    return _with_gradients((q, k, v, mask), options, numbers)
