"""The kernels for traced graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fewbits.arrays import Buffer
from fewbits.calls import Evaluate
from fewbits.cpu import tiers
from fewbits.cpu.bands import Bands, as_copied, copier, is_transposed
from fewbits.cpu.evaluate import elementwise, reductions
from fewbits.dispatch import Runner
from fewbits.jit.compiler import Target
from fewbits.walk import Axis, merged

_SHORT_ROW, _LONG_ROW = 64, 2048  # elements


def _with_copies(call: Evaluate, target: Target, copied: Sequence[int]) -> Runner:
    copiers = {i: copier(call.inputs[i], target) for i in copied}
    specs = tuple(as_copied(spec) if i in copiers else spec for i, spec in enumerate(call.inputs))
    run = _direct(replace(call, inputs=specs), target)
    return lambda inputs, *rest: run(_copies(inputs, copiers), *rest)


def _copies(
    inputs: Sequence[Buffer], copiers: dict[int, Callable[[Buffer], Buffer]]
) -> list[Buffer]:
    return [copiers[i](x) if i in copiers else x for i, x in enumerate(inputs)]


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
            copiers[i] = copier(replace(spec, shape=(group, width), strides=(0, alongs[i])), target)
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
        arrays = [*_copies(inputs, copiers), *outs]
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
            return _with_copies(call, target, [i])
    if not any(result.size for result in call.results):
        return lambda *_: False
    if axes := _short_rows(call):
        return _in_long_rows(call, target, axes)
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
    return _in_bands(call, target, bands, copied) if bands else _direct(call, target)


def _summarize(call: Evaluate, target: Target) -> str:
    if elementwise.is_tabulated(call.graph):
        return "a table of the correctly rounded result for every code"
    return f"{call.graph}, in {target.vector_bits}-bit vectors"


KERNELS = tiers.kernels(_prepare, _summarize, lambda call, _: call.graph.objections())
