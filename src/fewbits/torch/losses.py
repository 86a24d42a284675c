"""An output head and its loss as one function, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fewbits.arrays.quantized import Quantized
from fewbits.ops.functions import reductions, ufuncs
from fewbits.ops.functions.fuse import fuse
from fewbits.ops.matmul.pack import Packed
from fewbits.ops.matmul.products import linear, matmul
from fewbits.torch.products import autocast
from fewbits.torch.weight import PackedWeight, pieces

_LOGITS, _LEAST_ROWS = 1 << 23, 64  # at a time. Each strip reads the whole weight.


def _strips(x: Tensor, weight: Any) -> Iterator[tuple[slice, Tensor]]:
    """Each strip's rows and logits, which the next overwrites."""
    count, wide = (
        max(_LOGITS // weight.shape[0], _LEAST_ROWS),
        torch.promote_types(x.dtype, torch.float32),
    )
    room = x.new_empty((min(count, len(x)), weight.shape[0]), dtype=wide)
    for start in range(0, len(x), count):
        rows = slice(start, start + count)
        yield rows, linear(x[rows], weight, out=room[: len(x[rows])])


@fuse
def _of_logits(
    logits: Any, total: Any, upstream: Any, columns: Any, target: Any, dtype: Any
) -> Any:
    return ((ufuncs.exp(logits - total) - (columns == target)) * upstream).astype(dtype)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Any, target: Tensor) -> Any:
        totals = x.new_empty((len(x), 1), dtype=torch.promote_types(x.dtype, torch.float32))
        picked = torch.empty_like(totals)
        for rows, logits in _strips(x, weight):
            reductions.logsumexp(logits, 1, keepdims=True, out=totals[rows])
            picked[rows] = logits.gather(1, target[rows])
        context.frozen = None if isinstance(weight, Tensor) else weight
        context.save_for_backward(x, weight if context.frozen is None else None, target, totals)
        return totals - picked

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> Any:
        x, weight, target, totals = context.saved_tensors
        weight = weight if context.frozen is None else context.frozen
        dx = torch.empty_like(x) if context.needs_input_grad[0] else None
        dw = totals.new_zeros(weight.shape) if context.needs_input_grad[1] else None
        columns = torch.arange(weight.shape[0], dtype=torch.int32, device=x.device)
        dtype = (
            torch.bfloat16 if x.dtype == torch.bfloat16 else totals.dtype
        )  # fp16 would underflow
        for rows, logits in _strips(x, weight):
            slopes = _of_logits(
                logits, totals[rows], upstream[rows], columns, target[rows].int(), dtype
            )
            if dx is not None:
                matmul(slopes, weight, out=dx[rows])
            if dw is not None:
                for start in range(0, len(dw), 4096):  # so as to hold no second gradient
                    part = slice(start, start + 4096)
                    dw[part] = matmul(
                        slopes[:, part],
                        x[rows],
                        transpose_a=True,
                        bias=dw[part],
                        out_dtype=dw.dtype,
                    )
        return dx, dw, None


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
    is_kept = target != ignore_index
    classes = target[is_kept].long()
    if ((classes < 0) | (classes >= weight.shape[0])).any():
        raise IndexError(
            f"{name}: a target is neither from 0 to {weight.shape[0] - 1}, nor {ignore_index}."
        )
    losses: Tensor = _Losses.apply(autocast(x)[is_kept], weight, classes[:, None])[:, 0]  # type: ignore[no-untyped-call]
    if reduction == "none":
        return losses.new_zeros(target.shape).masked_scatter(is_kept, losses)
    return losses.sum() if reduction == "sum" else losses.mean()
