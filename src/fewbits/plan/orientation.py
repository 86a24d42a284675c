"""Rewriting a product so that the weight is on the right, and the rows are as many as can be."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from fewbits.arrays.buffers import Spec
from fewbits.arrays.operands import Grid, Operand
from fewbits.formats.dtypes import FLOAT32
from fewbits.formats.schemes import WHOLE
from fewbits.plan.calls import Matmul


@lru_cache(maxsize=1)  # each kernel that dispatch asks about a call wants the same answer
def orient(call: Matmul) -> tuple[Matmul, bool]:
    """An equivalent call, and whether its operands have changed places."""
    swap = _wants_swap(call)
    return _merged(swapped(call) if swap else call), swap


def _wants_swap(call: Matmul) -> bool:
    """Whether `a` is the weight, so that the transposed product is the one to compute."""
    a, b = call.a, call.b
    if a.panels or b.panels:
        return is_ready(a) and not is_ready(b)
    (m, n), vector = call.out.shape[-2:], len(call.result.shape) < 2
    # The transposed product stores its results one by one, which only a long sum pays for.
    is_thin = n <= 32 and (n == 1 or call.a.codes.shape[-1] >= 4 * n)
    return n < m and is_thin and (vector or a.codes.dtype.bits <= b.codes.dtype.bits)


def is_ready(operand: Operand) -> bool:
    """Whether the operand is packed, and is used the way round that it was packed."""
    return operand.panels is not None and not operand.flipped


def rounds_input(call: Matmul) -> bool:
    """Whether a product's input is rounded to int8, as the weight that it meets allows."""
    oriented = orient(call)[0]
    is_allowed = oriented.b.rounds_input and is_ready(oriented.b) and not oriented.a.panels
    return is_allowed and call.accumulator == FLOAT32 and not call.home.on_gpu


def _merge_rows(spec: Spec) -> Spec | None:
    """The last batch axis and the rows as one axis, if the strides allow."""
    (*batch, count, rows, columns), (*outer, step, row_step, column_step) = spec.shape, spec.strides
    if count != 1 and rows != 1 and step != rows * row_step:
        return None
    strides = (*outer, step if rows == 1 else row_step, column_step)
    return replace(spec, shape=(*batch, count * rows, columns), strides=strides)


def _drop_batch(spec: Spec) -> Spec | None:
    """Without the last batch axis, if the same matrix serves all along it."""
    shape, strides = ((*t[:-3], *t[-2:]) for t in (spec.shape, spec.strides))
    return None if spec.strides[-3] else replace(spec, shape=shape, strides=strides)


def _reshaped(operand: Operand, change: Callable[[Spec], Spec | None]) -> Operand | None:
    if change is _merge_rows and operand.sub_byte and operand.flipped:  # rows share their bytes
        return None
    codes, grids = change(operand.codes), []
    for role, spec, block in operand.grids:
        new = (change if block[-2] == 1 else _drop_batch)(spec)
        if new is None or (change is _merge_rows and block[-2] not in (1, WHOLE)):
            return None
        grids.append(Grid(role, new, block[1:]))
    scales = operand.scales and operand.scales._replace(grids=tuple(grids))
    return replace(operand, codes=codes, scales=scales) if codes else None


def _merged(call: Matmul) -> Matmul:
    """Fold batch axes that share a weight into the rows, so that the weight is read only once."""
    while len(call.out.shape) > 2 and not call.a.panels:
        a, b = _reshaped(call.a, _merge_rows), _reshaped(call.b, _drop_batch)
        out, bias = _merge_rows(call.out), call.bias and _merge_rows(call.bias)
        if not (a and b and out) or (call.bias and not bias):
            break
        call = replace(call, a=a, b=b, bias=bias, out=out)
    return call


def swapped(call: Matmul) -> Matmul:
    """The transposed product."""
    bias = call.bias and call.bias.transposed()
    return replace(call, a=call.b, b=call.a, bias=bias, out=call.out.transposed())
