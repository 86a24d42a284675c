"""The kernels for traced graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
from fewbits.walk import Axis, merged

_SHORT_ROW, _LONG_ROW = 64, 2048  # elements


def _restrided(call: Evaluate, i: int, like: Spec) -> Evaluate:
    new = replace(call.inputs[i], strides=like.broadcast_to(like.shape).strides)
    return replace(call, inputs=(*call.inputs[:i], new, *call.inputs[i + 1 :]))


def _copier(spec: Spec, target: Target) -> Callable[[Buffer], Buffer]:
    """A function that gives a contiguous copy of such an array."""
    bits = Integer.as_wide_as(spec.dtype)
    dense = contiguous(bits, spec.shape)
    move = transpose.prepare(Cast(replace(spec, dtype=bits), dense, for_store(bits)), target)

    def copy(source: Buffer) -> Buffer:
        move(source, result := allocate(dense), 0)
        return result

    return copy


def _with_copy(
    i: int, copy: Callable[[Buffer], Buffer], run: Runner, inputs: Sequence[Buffer], *rest: Any
) -> Any:
    return run((*inputs[:i], copy(inputs[i]), *inputs[i + 1 :]), *rest)


def _short_rows(call: Evaluate) -> list[Axis] | None:
    """The axes of many short rows that only a repeated row keeps from being one long one."""
    if call.reduces or call.graph.numbers("index") or call.work < 1 << 16:
        return None
    strides = [spec.broadcast_to(call.shape).strides for spec in call.inputs + call.outputs]
    axes = merged(call.shape, strides, range(len(call.shape)))
    if len(axes) != 2 or axes[1].length >= _SHORT_ROW:
        return None
    steps = enumerate(zip(axes[0].strides, axes[1].strides, strict=True))
    fit = (
        down == along * axes[1].length or (not down and i < len(call.inputs))
        for i, (down, along) in steps
    )
    return axes if all(fit) else None


def _in_long_rows(call: Evaluate, target: Target, axes: list[Axis]) -> Runner:
    """Repeat such rows in memory, and take that many rows of the others at a time."""
    (rows, downs), (width, alongs) = axes
    group, specs, count = (
        min(rows, _LONG_ROW // width & -32),
        call.inputs + call.outputs,
        len(call.inputs),
    )
    steps, copiers = list(alongs), {}
    for i, spec in enumerate(call.inputs):
        if alongs[i] and not downs[i]:
            copiers[i] = _copier(
                replace(spec, shape=(group, width), strides=(0, alongs[i])), target
            )
            steps[i] = spec.dtype.itemsize

    def part(*shape: int) -> Runner:
        views = tuple(
            replace(spec, shape=shape, strides=(down * group, step))
            for spec, down, step in zip(specs, downs, steps, strict=True)
        )
        return elementwise.prepare(
            replace(call, shape=shape, inputs=views[:count], outputs=views[count:]), target
        )

    whole, rest = divmod(rows, group)
    parts = [(0, part(whole, group * width))]
    parts += [(rows - rest, part(1, rest * width))] if rest else []

    def run(inputs: Sequence[Buffer], outs: Sequence[Buffer], scalars: Sequence[float]) -> bool:
        arrays = [copiers[i](x) if i in copiers else x for i, x in enumerate((*inputs, *outs))]
        lost = False
        for row, start in parts:
            moved = [x.moved(row * down) for x, down in zip(arrays, downs, strict=True)]
            lost |= start(moved[:count], moved[count:], scalars)
        return lost

    return run


def _direct(call: Evaluate, target: Target) -> Runner:
    """A small strided input that is read again and again is gathered just once."""
    for i, spec in enumerate(call.inputs):
        is_sparse = spec.span[1] - spec.span[0] > spec.size * spec.dtype.itemsize
        if is_sparse and call.work >= max(16 * spec.size, 1 << 16):
            run = _direct(_restrided(call, i, contiguous(spec.dtype, spec.shape)), target)
            return partial(_with_copy, i, _copier(spec, target), run)
    if not any(result.size for result in call.results):
        return lambda *_: False
    if axes := _short_rows(call):
        return _in_long_rows(call, target, axes)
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
