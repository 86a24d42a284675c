"""The order in which an elementwise kernel visits strided arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fewbits.arrays.buffers import Spec, contiguous
from fewbits.arrays.operands import Grid, Scales
from fewbits.formats.dtypes import UINT8
from fewbits.formats.layout import Shape
from fewbits.formats.schemes import WHOLE
from fewbits.plan.calls import Cast, Evaluate

LARGE = 1 << 16  # elements, from which a better order is worth compiling more kernels for
_SHORT = 8  # an axis with fewer elements is not worth running along
_LONG = 512  # elements in a row, from which the cost of starting it no longer counts


class Axis(NamedTuple):
    length: int
    strides: Shape  # of each operand


class Walk(NamedTuple):
    """A loop nest: two or more axes, outermost first, with each operand's strides along them."""

    shape: Shape
    strides: tuple[Shape, ...]
    block: Shape

    def permuted(self, order: list[int]) -> Walk:
        shape, block, *strides = (
            tuple(values[axis] for axis in order)
            for values in (self.shape, self.block, *self.strides)
        )
        return Walk(shape, tuple(strides), block)


def _block_walk(shape: Shape, strides: list[Shape], block: Shape, may_turn: bool = True) -> Walk:
    """A walk of rank 2 or more. With `may_turn`, very short rows swap with taller columns."""
    pad = max(0, 2 - len(shape))
    walk = Walk((1,) * pad + shape, tuple((0,) * pad + s for s in strides), (1,) * pad + block)
    *batch, rows, columns = range(len(walk.shape))
    height, width = (min(walk.shape[axis], walk.block[axis]) for axis in (rows, columns))
    return walk.permuted([*batch, columns, rows]) if may_turn and width < _SHORT <= height else walk


def merged(shape: Shape, strides: Sequence[Shape], order: Iterable[int]) -> list[Axis]:
    """The axes listed in `order`, less those of length 1, merged wherever all strides allow."""
    axes: list[Axis] = []
    for axis in order:
        length, steps = shape[axis], tuple(s[axis] for s in strides)
        if axes and axes[-1].strides == tuple(length * step for step in steps):
            axes[-1] = Axis(axes[-1].length * length, steps)
        elif length != 1:
            axes.append(Axis(length, steps))
    return axes


def _plain_walk(shape: Shape, strides: list[Shape], source: int = 0, out: int = 1) -> Walk:
    """A walk that follows operand `out` through memory."""
    axes = merged(shape, strides, sorted(range(len(shape)), key=lambda i: -abs(strides[out][i])))
    # The rows of a tile run along the source's densest remaining axis.
    axes[:-1] = sorted(axes[:-1], key=lambda axis: -abs(axis.strides[source]))
    steps = [tuple(axis.strides[i] for axis in axes) for i in range(len(strides))]
    return _block_walk(tuple(axis.length for axis in axes), steps, (WHOLE,) * len(axes))


def walk_of(call: Cast) -> Walk:
    """A cast's walk. Its operands are the source, output, row-major index and any grids."""
    shape, source, out = call.source.shape, call.source.strides, call.out.strides
    nothing = (0,) * len(shape)
    index = contiguous(UINT8, shape).strides if call.rounding.mode == "stochastic" else nothing
    if call.scales is None:
        return _plain_walk(shape, [source, out, index])
    may_turn = call.scales.is_plain and not (call.sub_byte_source or call.sub_byte_out)
    grids = [grid.spec.strides for grid in call.scales.grids]
    return _block_walk(shape, [source, out, index, *grids], call.scales.block, may_turn)


def blocks_of(call: Cast, walk: Walk) -> list[Shape]:
    """The block of each of a cast's grids, along the axes of its walk."""
    others = call.scales.grids[1:] if call.scales else ()
    return [walk.block, *((1, 1, *grid.block)[-len(walk.shape) :] for grid in others)]


def with_long_rows(call: Cast) -> Cast:
    """A scaled cast with its short rows joined into longer ones, while blocks and strides allow."""
    if call.scales is None or len(call.source.shape) < 2 or call.work < LARGE:
        return call
    *outer, rows, columns = call.source.shape
    shape, grids = (*outer, rows * columns), [_joined(x, rows, columns) for x in call.scales.grids]
    if None in grids:
        return call
    specs = []
    for spec, sub_byte in ((call.source, call.sub_byte_source), (call.out, call.sub_byte_out)):
        items, rest = divmod(columns * (spec.dtype.bits if sub_byte else 8), 8)
        if columns >= _LONG or rest or spec.strides[-2] != items * spec.strides[-1]:
            return call
        specs.append(replace(spec, shape=shape, strides=(*spec.strides[:-2], spec.strides[-1])))
    scales = Scales(tuple(filter(None, grids)))
    return with_long_rows(replace(call, source=specs[0], out=specs[1], scales=scales))


def _joined(grid: Grid, rows: int, columns: int) -> Grid | None:
    """The grid of a matrix whose rows are joined into one, if its blocks and strides allow."""
    spec, (*blocks, height, width) = grid.spec, grid.block
    width = min(width, columns)
    if height >= rows and width == columns:
        width, count, step = WHOLE, 1, 0
    elif height == 1 and not columns % width:
        count, step = rows * columns // width, spec.strides[-1 if width < columns else -2]
        if spec.strides[-2] != columns // width * step:
            return None
    else:
        return None
    spec = replace(spec, shape=(*spec.shape[:-2], count), strides=(*spec.strides[:-2], step))
    return Grid(grid.role, spec, (*blocks, width))


def step_walk(specs: Sequence[Spec]) -> Walk:
    """An optimizer's walk. Its operands are the parameter, gradient, state and row-major index."""
    shape = specs[0].shape
    strides = [*(x.strides for x in specs), contiguous(UINT8, shape).strides]
    if any(x.dtype.itemsize == 1 for x in specs):  # state in blocks, which follow a matrix's rows
        return Walk(shape, tuple(strides), (1, 1))
    return _plain_walk(shape, strides, 1, 0)


def _strides_of(call: Evaluate) -> list[Shape]:
    """The strides of each input, of each output, and last of the index, 0 if that is unused."""
    lengths = tuple(call.shape[axis] for axis in call.axes)
    steps = dict(zip(call.axes, contiguous(UINT8, lengths).strides, strict=True))
    is_used = bool(call.graph.numbers("index"))
    index = tuple(steps.get(axis, 0) if is_used else 0 for axis in range(len(call.shape)))
    return [*(spec.broadcast_to(call.shape).strides for spec in call.inputs + call.outputs), index]


def _largest(specs: Sequence[Spec]) -> int:
    return max(range(len(specs)), key=lambda i: specs[i].size)


def map_walk(call: Evaluate) -> tuple[Walk, int]:
    """An elementwise graph's walk, and the first operand strided along it (else the output)."""
    specs, strides = call.inputs + call.outputs, _strides_of(call)
    out = len(call.inputs) + _largest(call.outputs)
    steps = [s[-1] for s in _plain_walk(call.shape, strides, out, out).strides]
    source = next((i for i, s in enumerate(specs) if steps[i] not in (0, s.dtype.itemsize)), out)
    return _plain_walk(call.shape, strides, source, out), source


class Fold(NamedTuple):
    """A reduction's loop nest: its kept and reduced axes, at least one of each, outermost first."""

    kept: list[Axis]
    reduced: list[Axis]
    along_reduced: bool  # whether memory runs along the last reduced axis, or the last kept one


def fold_of(call: Evaluate, closing_cost: int = 1) -> Fold:
    """A reduction's loops. A reduced axis counts as `closing_cost` times shorter than it is."""
    specs, strides = call.inputs + call.outputs, _strides_of(call)
    lead, nothing = _largest(specs), (0,) * len(strides)
    order = sorted(range(len(call.shape)), key=lambda i: -abs(strides[lead][i] or 1 << 62))
    kept = merged(call.shape, strides, (i for i in order if i not in call.axes))
    in_order = call.axes if call.graph.numbers("scan") else (i for i in order if i in call.axes)
    reduced = merged(call.shape, strides, in_order)
    if not all(axis.length for axis in reduced):
        reduced = [Axis(0, nothing)]
    kept, reduced = kept or [Axis(1, nothing)], reduced or [Axis(1, nothing)]

    def appeal(axis: Axis, cost: int = 1) -> tuple[int, int]:
        return min(axis.length // cost, _SHORT), -abs(axis.strides[lead] or 1 << 62)

    return Fold(kept, reduced, appeal(reduced[-1], closing_cost) >= appeal(kept[-1]))
