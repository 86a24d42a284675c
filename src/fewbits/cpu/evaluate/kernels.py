"""The kernels for traced graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from fewbits.arrays import Buffer, Spec, allocate, contiguous
from fewbits.calls import Cast, Evaluate
from fewbits.cpu import tiers, transpose
from fewbits.cpu.evaluate import elementwise, reductions
from fewbits.dispatch import Runner
from fewbits.formats import Integer
from fewbits.jit.compiler import Target
from fewbits.rounding import for_store


def _restrided(call: Evaluate, i: int, like: Spec) -> Evaluate:
    new = replace(call.inputs[i], strides=like.broadcast_to(like.shape).strides)
    return replace(call, inputs=(*call.inputs[:i], new, *call.inputs[i + 1 :]))


def _with_copy(
    i: int, dense: Spec, move: Runner, run: Runner, inputs: Sequence[Buffer], *rest: Any
) -> Any:
    move(inputs[i], copy := allocate(dense), 0)
    return run((*inputs[:i], copy, *inputs[i + 1 :]), *rest)


def _direct(call: Evaluate, target: Target) -> Runner:
    """A small strided input that is read again and again is gathered just once."""
    for i, spec in enumerate(call.inputs):
        is_sparse = spec.span[1] - spec.span[0] > spec.size * spec.dtype.itemsize
        if is_sparse and call.work >= max(16 * spec.size, 1 << 16):
            bits = Integer.as_wide_as(spec.dtype)
            dense = contiguous(bits, spec.shape)
            move = transpose.prepare(
                Cast(replace(spec, dtype=bits), dense, for_store(bits)), target
            )
            return partial(_with_copy, i, dense, move, _direct(_restrided(call, i, dense), target))
    if not any(result.size for result in call.results):
        return lambda *_: False
    return (reductions.prepare if call.reduces else elementwise.prepare)(call, target)


def _transposition(call: Evaluate) -> tuple[int, Cast] | None:
    """An input that runs across the only result, and its copy into the room of that result."""
    out, *others = call.outputs
    if others or out.shape != call.shape or call.graph.outputs[0].closing:
        return None
    bits = Integer.as_wide_as(out.dtype)
    for i, spec in enumerate(call.inputs):
        copy = Cast(replace(spec, dtype=bits), replace(out, dtype=bits), for_store(bits))
        fits = (spec.shape, spec.dtype.itemsize) == (out.shape, out.dtype.itemsize)
        if fits and transpose.crosses(copy):
            return i, copy
    return None


def _prepare(call: Evaluate, target: Target) -> Runner:
    """Transposing an input first, and then working in place, is quicker than gathering it."""
    if (found := _transposition(call)) is None:
        return _direct(call, target)
    i, copy = found
    move, in_place = transpose.prepare(copy, target), _direct(_restrided(call, i, copy.out), target)
    gathering = cache(lambda: _direct(call, target))

    def run(inputs: Sequence[Buffer], outs: Sequence[Buffer], scalars: Sequence[float]) -> Any:
        if any(x.overlaps(outs[0]) for x in inputs):
            return gathering()(inputs, outs, scalars)
        move(inputs[i], outs[0], 0)
        return in_place((*inputs[:i], outs[0], *inputs[i + 1 :]), outs, scalars)

    return run


def _summarize(call: Evaluate, target: Target) -> str:
    if elementwise.is_tabulated(call.graph):
        return "a table of the correctly rounded result for every code"
    return f"{call.graph}, in {target.vector_bits}-bit vectors"


KERNELS = tiers.kernels(_prepare, _summarize, lambda call, _: call.graph.objections())
