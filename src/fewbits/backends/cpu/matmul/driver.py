"""The one loop nest. It knows no format: a plan gives it routines, and it skips the null ones.

for each block of K:
    ready the weight's block         unpack, reorder, widen, fold, scales
    for each slab of rows:
        ready the slab               unpack, reorder, stage, fold, scales, lift
        for each tile of rows:       the inner loop, across the task's columns
        after the last block:        the epilogue
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fewbits.backends.cpu.bits import byte_count
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable
from fewbits.backends.cpu.jit.record import Field, Nested, Record
from fewbits.backends.cpu.jit.scheduler import exit_if_cancelled
from fewbits.backends.cpu.matmul.micro import Pitches
from fewbits.backends.cpu.memory import Strides
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.cpu.scales import GlobalScales, Grid, touched
from fewbits.backends.cpu.tiling import locate
from fewbits.backends.shared.types import F64, I64, PTR
from fewbits.backends.shared.values import minimum, select

RAW_ROW_WIDTH = 32  # lanes per "panel" when the left operand is reordered into plain rows


class Arguments(Record):
    a = Field(PTR)
    a_grid = Field(PTR)
    a_globals = Nested(GlobalScales)
    b = Field(PTR)
    b_grid = Field(PTR)
    b_globals = Nested(GlobalScales)
    bias = Field(PTR)
    out = Field(PTR)
    scale = Field(F64)


class Unpacking(Record):
    """Giving sub-byte codes a byte each, in scratch."""

    routine = Field(PTR)
    stored = Nested(Strides)
    flipped = Field()  # whether the bytes run across K
    out = Field()  # an offset in scratch
    pitch = Field()


class Side(Record):
    """One operand, as a matrix whose columns run along K."""

    unpack = Nested(Unpacking)
    strides = Nested(Strides)
    itemsize = Field()
    bits = Field()  # of each code in a byte of the weight, or 8 if codes have items to themselves
    group = Field()
    reorder = Field(PTR)
    convert = Field(PTR)
    fold = Field(PTR)
    folds_globals = Field()  # rather than leave them to the sums
    segment_scales = Field(PTR)
    scaled = Field()  # whether segments take scales from `grid`, rather than ones
    grid = Nested(Grid)
    raw = Field()  # this and the rest are offsets in scratch
    converted = Field()
    scales = Field()


class Plan(Record):
    """Followed by the activation's constants, and then the tiling."""

    constants = Field()  # bytes
    a = Nested(Side)
    b = Nested(Side)
    bias = Nested(Strides)
    out = Nested(Strides)
    pitches = Nested(Pitches)
    k = Field()
    depth = Field()
    slab = Field()
    tile_rows = Field()
    operand_size = Field()
    deficit = Field()
    stage_grid = Field(PTR)  # for a reader that multiplies scales in
    scale_size = Field()
    lift = Field(PTR)
    multiply = Field(PTR)
    epilogue = Field(PTR)
    one = Field()  # the bits of a float32 1, and a grid that repeats it
    ones = Nested(Grid)
    no_globals = Nested(GlobalScales)
    totals = Field()  # offsets in scratch
    spread = Field()
    block_scales = Field()


class _Source(NamedTuple):
    """One matrix of an operand."""

    side: Side
    codes: Value
    grid: Value
    globals: GlobalScales


@contextmanager
def _present(routine: Value) -> Iterator[Value]:
    with routine.f.when(routine.to(I64).ne(0)):
        yield routine


class _Task:
    """Emits the steps for the block of K that starts at `k` and is `depth` long."""

    def __init__(self, target: Target, plan: Plan, scratch: Value, k: Value, depth: Value) -> None:
        self.plan, self.scratch, self.k, self.depth = plan, scratch, k, depth
        self.width = panel_width(target)

    def codes(self, source: _Source, row: Value, rows: Value) -> Value:
        """The matrix's origin. Of unpacked codes only these rows exist, within this block."""
        origin, unpack = Variable(source.codes), source.side.unpack
        with _present(unpack.routine) as routine:
            ranges, flipped = (row, rows, self.k, self.depth), unpack.flipped.ne(0)
            line, lines, start, count = (
                select(flipped, ranges[i - 2], ranges[i]) for i in range(4)
            )
            out, aligned = self.scratch + unpack.out, start & -16
            block = (line, lines, aligned, start + count - aligned)
            routine.call(source.codes, unpack.stored.address, *block, out, unpack.pitch)
            origin.value = out + (0 - line * unpack.pitch - aligned)
        return origin.value

    def fold(self, source: _Source, *values_and_axes: Value) -> None:
        plan, side = self.plan, source.side
        with _present(side.fold) as fold:
            globals = select(
                side.folds_globals.ne(0), source.globals.address, plan.no_globals.address
            )
            fold.call(source.grid, globals, self.scratch + plan.spread, *values_and_axes)

    def scales(self, source: _Source, start: Value, count: Value, pitch: Value) -> None:
        plan, side, scaled = self.plan, source.side, source.side.scaled.ne(0)
        base = select(scaled, source.grid, plan.address + Plan.offset_of("one"))
        layout = select(scaled, side.grid.address, plan.ones.address)
        globals = select(side.folds_globals.ne(0), plan.no_globals.address, source.globals.address)
        blocks, out = (self.k, self.depth, plan.pitches.segment), self.scratch + side.scales
        side.segment_scales.call(base, layout, globals, start, count, *blocks, out, pitch)

    def block_scales(self, grid: Value, n: Value, columns: Value) -> Value:
        """Where a reader finds its first scale."""
        plan, row, column = self.plan, self.plan.b.grid.row, self.plan.b.grid.column
        first, count = touched(column.block, self.k, self.depth)
        line = Variable(grid + (n * row.stride + first * column.stride))
        with _present(plan.stage_grid) as stage:
            line.value = self.scratch + plan.block_scales
            block = (grid, first, n, count, columns, column.stride, row.stride)
            stage.call(
                *block, line.value, plan.pitches.block_scales, plan.scale_size * RAW_ROW_WIDTH
            )
        return line.value

    def weight(self, source: _Source, n: Value, columns: Value) -> tuple[Value, Value, Value]:
        """The address of the block's first panel, the bytes per output, and a reader's scales."""
        plan, side, k, depth, width = self.plan, source.side, self.k, self.depth, self.width
        codes = self.codes(source, n, columns)
        block_scales = self.block_scales(source.grid, n, columns)
        first, items = k * side.bits >> 3, byte_count(depth, side.bits)
        block = Variable(codes + (n * side.strides.row + first * side.strides.column))
        stride = Variable(side.strides.row)
        with _present(side.reorder) as reorder:
            block.value = self.scratch + side.raw
            stride.value = plan.depth * side.bits * side.itemsize >> 3
            part = (codes, first, n, items, columns, side.strides.column, side.strides.row)
            reorder.call(
                *part, block.value, side.group * side.itemsize * width, stride.value * width
            )
        with _present(side.convert) as widen:
            wide, wide_stride = self.scratch + side.converted, plan.depth * plan.operand_size
            narrow = (block.value, stride.value, block_scales)
            widen.call(plan.pitches.address, *narrow, columns, depth, wide, wide_stride)
            block.value, stride.value = wide, wide_stride
        values = (block.value, plan.operand_size * width, stride.value * width)
        lines, lanes = (side.grid.column.address, k, depth), (side.grid.row.address, n, columns)
        self.fold(source, *values, *lines, *lanes)
        with k.f.when(k.eq(0) | (side.scaled.ne(0) & (side.grid.column.block < plan.k))):
            self.scales(source, n, columns, plan.pitches.b_scales)
        return block.value, stride.value, block_scales

    def slab(self, source: _Source, m: Value, rows: Value) -> Value:
        """The address of the first row."""
        plan, side, k, depth = self.plan, source.side, self.k, self.depth
        codes = self.codes(source, m, rows)
        raw = Variable(codes + (m * side.strides.row + k * side.strides.column))
        stride, staged = Variable(side.strides.row), self.scratch + side.converted
        with _present(side.reorder) as reorder:
            raw.value, stride.value = self.scratch + side.raw, plan.depth * side.itemsize
            block = (codes, m, k, rows, depth, side.strides.row, side.strides.column)
            reorder.call(*block, raw.value, stride.value, side.itemsize * RAW_ROW_WIDTH)
        padded = (rows + plan.tile_rows - 1) // plan.tile_rows * plan.tile_rows
        side.convert.call(raw.value, stride.value, rows, padded, depth, staged, plan.pitches.a)
        values = (staged, plan.pitches.a, plan.operand_size * self.width)
        lines, lanes = (side.grid.row.address, m, rows), (side.grid.column.address, k, depth)
        self.fold(source, *values, *lines, *lanes)
        self.scales(source, m, rows, plan.pitches.a_scales)
        with _present(plan.lift) as lift:
            scales = self.scratch + side.scales
            lift.call(plan.pitches.address, staged, padded, depth, plan.deficit, scales)
        return staged


@routine
def matmul(f: Function, target: Target) -> None:
    address, plan_address, index, scratch = f.parameters(PTR, PTR, I64, PTR)
    given, plan = Arguments(address), Plan(plan_address)
    bases = [given.a, given.a_grid, given.b, given.b_grid, given.bias, given.out]
    tiling = plan.end + plan.constants
    row0, height, n, columns, (a, a_grid, b, b_grid, bias, out) = locate(tiling, index, bases)
    pitches, lost = plan.pitches, f.variable(0)
    with f.loop(0, plan.k, plan.depth) as k:
        exit_if_cancelled(plan_address)
        depth = minimum(plan.depth, plan.k - k)
        task = _Task(target, plan, scratch, k, depth)
        weight = task.weight(_Source(plan.b, b, b_grid, given.b_globals), n, columns)
        with f.loop(0, height, plan.slab) as offset:
            m, rows = row0 + offset, minimum(plan.slab, height - offset)
            slab = task.slab(_Source(plan.a, a, a_grid, given.a_globals), m, rows)
            # With one block of K, every slab can have the same totals, which then stay in cache.
            totals = scratch + (
                plan.totals + select(plan.k > plan.depth, offset, 0) * pitches.totals
            )
            upcoming = a + ((m + rows) * pitches.source + k * plan.a.itemsize)
            with f.loop(0, rows, plan.tile_rows) as r:
                scales = (scratch + (plan.a.scales + 4 * r), scratch + plan.b.scales)
                operands = (slab + r * pitches.a, *weight, columns, depth, *scales)
                tile = totals + r * pitches.totals
                plan.multiply.call(pitches.address, *operands, tile, k, upcoming)
            with f.when((k + depth).eq(plan.k)):
                corners = [
                    word
                    for base, strides in ((bias, plan.bias), (out, plan.out))
                    for word in (base + (m * strides.row + n * strides.column), strides.address)
                ]
                block = (totals, pitches.totals, rows, columns, given.scale)
                lost.value |= plan.epilogue.call(*block, *corners, plan.end)
    f.exit(lost.value)
