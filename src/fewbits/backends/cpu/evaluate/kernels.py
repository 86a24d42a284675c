"""The kernels for traced graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fewbits.backends.cpu import tiers
from fewbits.backends.cpu.convert import transpose
from fewbits.backends.cpu.convert.bands import Bands, as_copied, copy, is_transposed
from fewbits.backends.cpu.evaluate import elementwise, reductions, short_rows
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.plan.calls import Evaluate, copying
from fewbits.plan.launches import Commands, bound
from fewbits.plan.walk import LARGE


def _with_copies(call: Evaluate, target: Target, copied: Sequence[int]) -> Commands:
    specs = tuple(as_copied(spec) if i in copied else spec for i, spec in enumerate(call.inputs))
    copies = [each for i in copied for each in copy(call.inputs[i], target, f"x{i}", f"copy{i}")]
    rest = _direct(replace(call, inputs=specs), target)
    return copies + bound(rest, **{f"x{i}": f"copy{i}" for i in copied})


def _direct(call: Evaluate, target: Target) -> Commands:
    """A small strided input that is read again and again is gathered just once."""
    for i, spec in enumerate(call.inputs):
        is_sparse = spec.span[1] - spec.span[0] > spec.size * spec.dtype.itemsize
        if is_sparse and call.work >= max(16 * spec.size, LARGE):
            return _with_copies(call, target, [i])
    if call.work and (axes := short_rows.axes_of(call)):
        return short_rows.prepare(call, target, axes)
    return _as_it_lies(call, target)


def _as_it_lies(call: Evaluate, target: Target) -> Commands:
    if not any(result.size for result in call.results):
        return []
    return (reductions.prepare if call.reduces else elementwise.prepare)(call, target)


def _in_bands(call: Evaluate, target: Target, bands: Bands, copied: list[int]) -> Commands:
    def one_band(count: int) -> Commands:
        inputs = tuple(bands.part(spec, count) for spec in call.inputs)
        outputs = tuple(bands.part(spec, count) for spec in call.outputs)
        shape = inputs[copied[0]].shape
        part = replace(call, shape=shape, inputs=inputs, outputs=outputs)
        return _with_copies(part, target, copied)

    arrays = dict(zip(call.array_slots, call.inputs + call.outputs, strict=True))
    commands: Commands = []
    for start, band in bands.each(one_band):
        places = {slot: bands.at(slot, spec, start) for slot, spec in arrays.items()}
        commands += bound(band, **places)
    return commands


def _in_the_result(call: Evaluate, target: Target, i: int) -> Commands:
    """Transpose input `i` into the only result, and work there in place. Bands are slower."""
    (out,), (result,), spec = call.outputs, call.writes, call.inputs[i]
    move = transpose.prepare(copying(spec, out), target)
    there = replace(spec, strides=out.broadcast_to(out.shape).strides)
    rest = _direct(replace(call, inputs=(*call.inputs[:i], there, *call.inputs[i + 1 :])), target)
    return bound(move, source=f"x{i}", out=result) + bound(rest, **{f"x{i}": result})


def _prepare(call: Evaluate, target: Target) -> Commands:
    """Where the result runs across an input, transposing that is quicker than gathering it."""
    whole = [spec for spec in call.outputs if spec.shape == call.shape]
    in_order = any(spec.strides[-1:] == (spec.dtype.itemsize,) for spec in whole)
    full_size = (i for i, spec in enumerate(call.inputs) if spec.shape == call.shape)
    copied = [i for i in full_size if in_order and is_transposed(call.inputs[i])]
    (out, *others), sizes = call.outputs, [call.inputs[i].dtype.itemsize for i in copied]
    has_room = sizes == [out.dtype.itemsize] and not (others or call.graph.outputs[0].closing)
    if has_room and not call.in_place:
        return _in_the_result(call, target, copied[0])
    kept = {axis: 1 for axis in range(len(call.shape)) if axis not in call.axes}
    bands = Bands.of(call.inputs[copied[0]], kept) if copied else None
    return _in_bands(call, target, bands, copied) if bands else _direct(call, target)


def _summarize(call: Evaluate, target: Target) -> str:
    if elementwise.is_tabulated(call.graph):
        return "a table of the correctly rounded result for every code"
    return f"{call.graph}, in {target.vector_bits}-bit vectors"


KERNELS = tiers.kernels(_prepare, _summarize, lambda call, _: call.graph.objections())
# These rearrange no input, whatever its size. So no length can call for another routine.
STEADY_KERNELS = tiers.kernels(_as_it_lies, _summarize, lambda call, _: call.graph.objections())
