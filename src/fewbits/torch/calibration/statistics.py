"""What a layer's inputs say about how to round its weight.

Let x be the inputs in the model as quantized so far, and x + d those in the dense model. The layer
is to give the dense model's outputs (x + d) W^T from x. By least squares its best weight is

    W + W (d^T x) H^-1,  where H = x^T x

and what it then loses by rounding is measured by H, as `quantize` takes it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewbits.arrays import rearranging
from fewbits.arrays.quantized import Quantized, moved
from fewbits.formats.dtypes import Integer
from fewbits.formats.schemes import ScaleRule, Scheme, grids_of, has_global_scale
from fewbits.ops.convert.quantize import quantize
from fewbits.ops.matmul.products import matmul
from fewbits.torch.calibration.lockstep import Arrival
from fewbits.torch.weight import dense_values

_STRIP = 8192  # rows of a table that are worked on at a time


class Rows(NamedTuple):
    """A layer's inputs, a row for each token, in the two models."""

    rounded: Tensor
    exact: Tensor


class Statistics(NamedTuple):
    hessian: Tensor
    correction: Tensor  # (d^T x) H^-1


def rows_of(arrival: Arrival) -> Rows:
    rounded, mask = arrival.rounded[0], arrival.mask
    is_paired = arrival.exact is not None and arrival.exact[0].shape == rounded.shape
    both = rounded, arrival.exact[0] if arrival.exact and is_paired else rounded
    is_padded = mask is not None and rounded.shape[:-1] in (mask.shape, (mask.numel(),))
    kept = mask.flatten() if mask is not None and is_padded else slice(None)
    return Rows(*(x.reshape(-1, x.shape[-1])[kept] for x in both))


def _norms(x: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x.float(), dim=1, keepdim=True)
    return norms


def summed(name: str, parts: Iterable[Rows]) -> Statistics | None:
    """None if there is nothing to go by."""
    parts = list(parts)
    lengths = torch.cat([_norms(part.rounded) for part in parts] or [torch.zeros(0)])
    if not lengths.isfinite().all():
        raise ValueError(
            f"calibration: the inputs of {name} are not finite. Try dtype=torch.float32."
        )
    if not lengths.any():
        return None
    # A few tokens, such as the first, have inputs a thousand times the others'. Norms undo that.
    usual, width = lengths[lengths > 0].median(), parts[0].rounded.shape[1]
    x, drift = (
        parts[0].rounded.new_empty((len(lengths), width), dtype=torch.bfloat16) for _ in range(2)
    )
    start = 0
    for rounded, exact in parts:
        rounded = rounded.float()  # the gain may be beyond float16
        rows, difference = slice(start, start := start + len(rounded)), exact.float() - rounded
        gain = 1 / lengths[rows].clamp(min=2 * usual)
        is_same_token = _norms(difference) < lengths[rows]  # which routing may break
        torch.mul(rounded, gain, out=x[rows])
        torch.mul(difference.nan_to_num_(), gain * is_same_token, out=drift[rows])
    hessian, cross = (matmul(a, x, transpose_a=True, out_dtype="float32") for a in (x, drift))
    # A repeated row tells nothing new. Unlike rows all but never have the same projection.
    direction = torch.arange(width, device=x.device).float().sin()
    distinct = len(torch.unique(matmul(x, direction)))
    del x, drift
    return _regularized(hessian, cross, distinct)


def _regularized(hessian: Tensor, cross: Tensor, rows: int) -> Statistics:
    """With few rows for their width, much of what they show is chance.

    So H shrinks towards its diagonal, and that towards its mean, which in the limit is a plain
    search. The correction is a regression on the same rows, and gets a ridge on top.
    """
    diagonal, scarcity = hessian.diagonal(), len(hessian) / rows
    diagonal += diagonal * (0.5 * scarcity) + diagonal.mean() * (16 / rows)
    kept = diagonal.clone()
    diagonal += kept * (2 * scarcity) + kept.mean() * 0.01
    factor = torch.linalg.cholesky(hessian)
    diagonal.copy_(kept)
    return Statistics(hessian, torch.cholesky_solve(cross.T, factor).T)


def _is_by_row(scheme: Scheme) -> bool:
    return scheme.block is not None and scheme.block[0] == 1


def quantized(
    dense: Tensor,
    statistics: Statistics | None,
    scheme: Scheme,
    scale_rule: ScaleRule | None,
    global_scale: float | None,
) -> Quantized:
    """A matrix (outputs, inputs). With no statistics, its scales are searched for all the same."""
    if statistics is None:
        rule = scale_rule or ("search" if _is_by_row(scheme) else None)
        return quantize(dense, scheme, scale_rule=rule, global_scale=global_scale)
    if dense.isfinite().all():
        dense = matmul(dense, statistics.correction, bias=dense, out_dtype="float32")
    return quantize(
        dense, scheme, scale_rule=scale_rule, global_scale=global_scale, hessian=statistics.hessian
    )


def quantized_table(
    dense: Tensor, statistics: Statistics | None, scheme: Scheme, **options: Any
) -> Quantized:
    """A head whose rows are also looked up, and so must stay close to what they were.

    In 8 bits there is room for error feedback. The scales are the plain ones, and so is the largest
    code of each block of integers. So plain rounding finds the same codes again, which lets
    `save_pretrained` write the table as its values.
    """
    is_simple = list(grids_of(scheme)) == ["scale"] and not has_global_scale(scheme)
    if statistics is None or scheme.element.bits < 8 or not (is_simple and _is_by_row(scheme)):
        return quantize(dense, scheme, **options)
    strips = []
    for rows in torch.split(dense, _STRIP):
        plain = quantize(rows, scheme, **options)
        q = quantize(rows, scheme, scale=plain.scale, hessian=statistics.hessian)
        if isinstance(scheme.element, Integer):
            q.data.copy_(torch.where(plain.data.abs() == scheme.element.max, plain.data, q.data))
        strips.append(q)
    whole = rearranging.concatenated(strips)
    assert whole is not None
    return moved(whole, "torch", str(dense.device))


class Experts:
    """The inputs of each of a stack of experts, in transformers' common form.

    They are found an expert at a time. Those of the second layer come from the first's outputs.
    """

    def __init__(self, module: Any, arrivals: list[Arrival]) -> None:
        self._module, self._first = module, "gate_up_proj" if module.has_gate else "up_proj"
        self._dense = getattr(module, self._first)
        routed = [(x, x.rounded[1]) for x in arrivals]
        self._rows = [
            (rows_of(x), rows_of(Arrival([choices], None, x.mask)).rounded) for x, choices in routed
        ]

    def _hidden(self, stack: Tensor, expert: int, x: Tensor) -> Tensor:
        module, matrix = self._module, dense_values(stack[expert])
        bias = getattr(module, f"{self._first}_bias")[expert] if module.has_bias else None
        up = matmul(x, matrix, transpose_b=not module.is_transposed, bias=bias)
        hidden: Tensor = module._apply_gate(up) if module.has_gate else module.act_fn(up)
        return hidden

    def rows(self, attribute: str, expert: int) -> Rows:
        chosen = [(rows, (choices == expert).any(1)) for rows, choices in self._rows]
        rows = Rows(*(torch.cat([pair[i][mine] for pair, mine in chosen]) for i in range(2)))
        if attribute == self._first:
            return rows
        stacks = getattr(self._module, self._first), self._dense
        return Rows(
            *(self._hidden(stack, expert, x) for stack, x in zip(stacks, rows, strict=True))
        )


def has_common_form(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")
