"""The kernels for traced graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from fewbits.arrays.buffers import Buffer
from fewbits.backends.cpu import tiers
from fewbits.backends.cpu.convert import transpose
from fewbits.backends.cpu.convert.bands import Bands, as_copied, copier, copies, is_transposed
from fewbits.backends.cpu.evaluate import elementwise, reductions, short_rows
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.plan.calls import Evaluate, copying
from fewbits.plan.dispatch import Runner
from fewbits.plan.walk import LARGE


def _with_copies(call: Evaluate, target: Target, copied: Sequence[int]) -> Runner:
    copiers = {i: copier(call.inputs[i], target) for i in copied}
    specs = tuple(as_copied(spec) if i in copiers else spec for i, spec in enumerate(call.inputs))
    run = _direct(replace(call, inputs=specs), target)
    return lambda inputs, *rest: run(copies(inputs, copiers), *rest)


def _direct(call: Evaluate, target: Target) -> Runner:
    """A small strided input that is read again and again is gathered just once."""
    for i, spec in enumerate(call.inputs):
        is_sparse = spec.span[1] - spec.span[0] > spec.size * spec.dtype.itemsize
        if is_sparse and call.work >= max(16 * spec.size, LARGE):
            return _with_copies(call, target, [i])
    if not any(result.size for result in call.results):
        return lambda *_: False
    if axes := short_rows.axes_of(call):
        return short_rows.prepare(call, target, axes)
    return (reductions.prepare if call.reduces else elementwise.prepare)(call, target)


def _in_bands(call: Evaluate, target: Target, bands: Bands, copied: list[int]) -> Runner:
    def prepare(count: int) -> Runner:
        inputs, outputs = (
            tuple(bands.part(spec, count) for spec in specs)
            for specs in (call.inputs, call.outputs)
        )
        shape = inputs[copied[0]].shape
        part = replace(call, shape=shape, inputs=inputs, outputs=outputs)
        return _with_copies(part, target, copied)

    plans = list(bands.plans(prepare))

    def run(inputs: Sequence[Buffer], outs: Sequence[Buffer], scalars: Sequence[float]) -> bool:
        lost = False
        for start, part in plans:
            moved = (
                [bands.at(*pair, start) for pair in zip(buffers, specs, strict=True)]
                for buffers, specs in ((inputs, call.inputs), (outs, call.outputs))
            )
            lost |= part(*moved, scalars)
        return lost

    return run


def _in_the_result(
    call: Evaluate, target: Target, i: int, otherwise: Callable[[], Runner]
) -> Runner:
    """Transpose one input into the room of the only result, and work there. Bands are slower."""
    (out,), spec = call.outputs, call.inputs[i]
    move = transpose.prepare(copying(spec, out), target)
    there = replace(spec, strides=out.broadcast_to(out.shape).strides)
    specs = (*call.inputs[:i], there, *call.inputs[i + 1 :])
    in_place = _direct(replace(call, inputs=specs), target)

    def run(inputs: Sequence[Buffer], outs: Sequence[Buffer], scalars: Sequence[float]) -> object:
        if any(x.overlaps(outs[0]) for x in inputs):
            return otherwise()(inputs, outs, scalars)
        move(inputs[i], outs[0], 0)
        return in_place((*inputs[:i], outs[0], *inputs[i + 1 :]), outs, scalars)

    return run


def _prepare(call: Evaluate, target: Target) -> Runner:
    """Where the result runs across an input, transposing that is quicker than gathering it."""
    whole = [spec for spec in call.outputs if spec.shape == call.shape]
    in_order = any(spec.strides[-1:] == (spec.dtype.itemsize,) for spec in whole)
    copied = [
        i
        for i, spec in enumerate(call.inputs)
        if in_order and spec.shape == call.shape and is_transposed(spec)
    ]
    kept = {axis: 1 for axis in range(len(call.shape)) if axis not in call.axes}
    bands = Bands.of(call.inputs[copied[0]], kept) if copied else None

    def general() -> Runner:
        return _in_bands(call, target, bands, copied) if bands else _direct(call, target)

    (out, *others), sizes = call.outputs, [call.inputs[i].dtype.itemsize for i in copied]
    if sizes == [out.dtype.itemsize] and not (others or call.graph.outputs[0].closing):
        return _in_the_result(call, target, copied[0], cache(general))
    return general()


def _summarize(call: Evaluate, target: Target) -> str:
    if elementwise.is_tabulated(call.graph):
        return "a table of the correctly rounded result for every code"
    return f"{call.graph}, in {target.vector_bits}-bit vectors"


KERNELS = tiers.kernels(_prepare, _summarize, lambda call, _: call.graph.objections())
