"""Arithmetic between many short rows and one broadcast row, such as pixels minus their means."""

from __future__ import annotations

from dataclasses import replace

from fewbits.backends.cpu.convert.bands import copy
from fewbits.backends.cpu.evaluate import elementwise
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.plan.blocks import Address
from fewbits.plan.calls import Evaluate
from fewbits.plan.launches import Commands, bound
from fewbits.plan.walk import LARGE, Axis, merged

_SHORT_ROW, _LONG_ROW = 64, 2048  # elements


def axes_of(call: Evaluate) -> list[Axis] | None:
    """The call's two axes, if only a broadcast row keeps them from merging into one long axis."""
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


def prepare(call: Evaluate, target: Target, axes: list[Axis]) -> Commands:
    """Copy each broadcast row many times over, so that as many rows can be taken as one."""
    (rows, downs), (width, alongs) = axes
    group = min(rows, _LONG_ROW // width & -32)
    specs, count = call.inputs + call.outputs, len(call.inputs)
    steps, slots = list(alongs), list(call.array_slots)
    commands: Commands = []
    for i, spec in enumerate(call.inputs):
        if alongs[i] and not downs[i]:
            repeated = replace(spec, shape=(group, width), strides=(0, alongs[i]))
            commands += copy(repeated, target, slots[i], f"rows{i}")
            steps[i], slots[i] = spec.dtype.itemsize, f"rows{i}"

    def part(first_row: int, *shape: int) -> Commands:
        views = tuple(
            replace(spec, shape=shape, strides=(down * group, step))
            for spec, down, step in zip(specs, downs, steps, strict=True)
        )
        long_rows = replace(call, shape=shape, inputs=views[:count], outputs=views[count:])
        places = {
            name: Address(slot, first_row * down)
            for name, slot, down in zip(call.array_slots, slots, downs, strict=True)
        }
        return bound(elementwise.prepare(long_rows, target), **places)

    whole, rest = divmod(rows, group)
    commands += part(0, whole, group * width)
    return commands + (part(rows - rest, 1, rest * width) if rest else [])
