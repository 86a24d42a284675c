"""An output head and its loss as one function, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fewbits.arrays.quantized import Quantized
from fewbits.ops import gradients
from fewbits.ops.functions import reductions, ufuncs
from fewbits.ops.functions.fuse import fuse
from fewbits.ops.matmul.pack import Packed
from fewbits.ops.matmul.products import linear, matmul
from fewbits.ops.staging import stageable
from fewbits.plan import dispatch
from fewbits.torch.products import autocast
from fewbits.torch.weight import PackedWeight, pieces

_LOGITS, _LEAST_ROWS = 1 << 23, 64  # at a time. Each strip reads the whole weight.


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _strips(x: Tensor, weight: Any, rows: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each strip of `rows`, with its inputs and its logits, which the next overwrites."""
    count = max(_LOGITS // weight.shape[0], _LEAST_ROWS)
    room = x.new_empty((min(count, len(rows)), weight.shape[0]), dtype=_wide(x))
    for start in range(0, len(rows), count):
        inputs = x[rows[strip := slice(start, start + count)]]
        yield strip, inputs, linear(inputs, weight, out=room[: len(inputs)])


@fuse
def _of_logits(
    logits: Any, total: Any, upstream: Any, columns: Any, target: Any, dtype: Any
) -> Any:
    return ((ufuncs.exp(logits - total) - (columns == target)) * upstream).astype(dtype)


def _counted(target: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The numbers of the rows that are not ignored, and their classes as a column."""
    (rows,) = torch.nonzero(target != ignore_index, as_tuple=True)
    own = target[rows].long()
    if ((own < 0) | (own >= classes)).any():
        raise IndexError(
            f"linear_cross_entropy: a target is neither from 0 to {classes - 1}, "
            f"nor {ignore_index}."
        )
    return rows, own[:, None]


# Both passes are opaque to `torch.compile`, since the number of rows that count is not known to it.
@stageable
def _forward(x: Tensor, weight: Any, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the log of its sum of exponentials."""
    losses, totals = (x.new_zeros(len(x), dtype=_wide(x)) for _ in range(2))
    if not dispatch.is_rehearsing():
        counted, classes = _counted(target, weight.shape[0], ignore_index)
        for strip, _, logits in _strips(x, weight, counted):
            total = totals[counted[strip]] = reductions.logsumexp(logits, 1)
            losses[counted[strip]] = total - logits.gather(1, classes[strip])[:, 0]
    return losses, totals


@stageable
def _backward(
    x: Tensor,
    weight: Any,
    target: Tensor,
    ignore_index: int,
    totals: Tensor,
    upstream: Tensor,
    needed: tuple[bool, bool],
) -> tuple[Tensor, ...]:
    """Those of the gradients of `x` and `weight` that are `needed`."""
    dx = x.new_zeros(x.shape) if needed[0] else None
    dw = totals.new_zeros(weight.shape) if needed[1] else None
    if not dispatch.is_rehearsing():
        counted, classes = _counted(target, weight.shape[0], ignore_index)
        columns = torch.arange(weight.shape[0], dtype=torch.int32, device=x.device)
        dtype = x.dtype if x.dtype == torch.bfloat16 else totals.dtype  # fp16 would underflow
        for strip, inputs, logits in _strips(x, weight, counted):
            rows, own = counted[strip], classes[strip].int()
            slopes = _of_logits(
                logits, totals[rows, None], upstream[rows, None], columns, own, dtype
            )
            if dx is not None:
                dx[rows] = matmul(slopes, weight, out_dtype=dx.dtype)
            if dw is not None:
                _accumulate(dw, slopes, inputs)
    return tuple(g for g in (dx, dw) if g is not None)


def _accumulate(dw: Tensor, slopes: Tensor, inputs: Tensor) -> None:
    for start in range(0, len(dw), 4096):  # so as to hold no second gradient
        part = slice(start, start + 4096)
        dw[part] = matmul(
            slopes[:, part], inputs, transpose_a=True, bias=dw[part], out_dtype=dw.dtype
        )


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Any, target: Tensor, ignore_index: int) -> Any:
        losses, totals = _forward(x, weight, target, ignore_index)
        context.frozen = None if isinstance(weight, Tensor) else weight
        context.ignore_index = ignore_index
        context.save_for_backward(x, weight if context.frozen is None else None, target, totals)
        return losses

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Any:
        gradients.require_first_order()
        x, weight, target, totals = context.saved_tensors
        weight, needed = (
            weight if context.frozen is None else context.frozen,
            context.needs_input_grad,
        )
        found = iter(
            _backward(x, weight, target, context.ignore_index, totals, upstream[0], needed[:2])
        )
        return tuple(next(found) if need else None for need in needed)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | Quantized | Packed,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(x @ weight.T, target)`, without ever holding all the logits.

    They are computed in float32, about 32 MB at a time, and again in the backward pass. Ignored
    rows cost nothing. The loss is float32, or float64 if `x` is.

    Args:
        x: (..., K).
        weight: (classes, K). It may be frozen: a `Quantized`, a `Packed` or a packed layer's.
        target: (...), the integer class of each row.
        ignore_index, reduction: as in torch: "mean", "sum" or "none".

    >>> x, weight, target = torch.zeros(3, 8), torch.ones(2, 8), torch.tensor([0, 1, -100])
    >>> round(linear_cross_entropy(x, weight, target).item(), 3)
    0.693
    """
    name = "linear_cross_entropy"
    if not (
        isinstance(x, Tensor)
        and isinstance(target, Tensor)
        and isinstance(weight, Tensor | Quantized | Packed)
    ):
        raise TypeError(f"{name}: x and target must be tensors, and weight one too, or quantized.")
    if target.dtype not in (torch.int64, torch.int32) or not x.is_floating_point():
        raise TypeError(
            f"{name}: x is {x.dtype} and target {target.dtype}, but needs floats and classes."
        )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: reduction is {reduction!r}, but must be mean, sum or none.")
    if len(weight.shape) != 2 or x.shape != (*target.shape, weight.shape[1]) or not weight.shape[0]:
        raise ValueError(
            f"{name}: x, weight and target have the shapes {tuple(x.shape)}, {tuple(weight.shape)} "
            f"and {tuple(target.shape)}, but need (..., K), (classes, K) and (...)."
        )
    if isinstance(weight, PackedWeight):
        is_simple = len(pieces(weight)) == 1 and not weight._is_flipped
        weight = pieces(weight)[0] if is_simple else weight.dequantize()
    rows = autocast(x).reshape(target.numel(), x.shape[-1])
    losses: Tensor = _Losses.apply(rows, weight, target.flatten(), ignore_index)  # type: ignore[no-untyped-call]
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()
