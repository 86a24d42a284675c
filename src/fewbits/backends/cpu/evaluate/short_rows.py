"""Arithmetic between many short rows and one that is repeated, as of pixels and their means."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fewbits.arrays.buffers import Buffer
from fewbits.backends.cpu.convert.bands import copier, copies
from fewbits.backends.cpu.evaluate import elementwise
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.plan.calls import Evaluate
from fewbits.plan.dispatch import Runner
from fewbits.plan.walk import LARGE, Axis, merged

_SHORT_ROW, _LONG_ROW = 64, 2048  # elements


def axes_of(call: Evaluate) -> list[Axis] | None:
    """The axes of many short rows that only a repeated row keeps from being one long one."""
    if call.reduces or call.graph.numbers("index") or call.work < LARGE:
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


def prepare(call: Evaluate, target: Target, axes: list[Axis]) -> Runner:
    """Repeat such rows in memory, and take that many rows of the others at a time."""
    (rows, downs), (width, alongs) = axes
    group = min(rows, _LONG_ROW // width & -32)
    specs, count = call.inputs + call.outputs, len(call.inputs)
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
        arrays = [*copies(inputs, copiers), *outs]
        lost = False
        for row, start in parts:
            moved = [x.moved(row * down) for x, down in zip(arrays, downs, strict=True)]
            lost |= start(moved[:count], moved[count:], scalars)
        return lost

    return run
