"""The one loop nest. It knows no format: a plan gives it routines, and it skips the null ones.

for each block of K:
    ready the weight's block         reorder, widen, fold, scales
    for each slab of rows:
        ready the slab               reorder, stage, fold, scales, lift
        for each tile of rows:       the inner loop, across the task's columns
        after the last block:        the epilogue
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fewbits.cpu.matmul.micro import Pitches
from fewbits.cpu.matmul.reader import panel_width
from fewbits.cpu.memory import Strides
from fewbits.cpu.scales import Grid
from fewbits.cpu.tiling import locate
from fewbits.jit.compiler import Target, routine
from fewbits.jit.ir import F64, I64, PTR, Function, Value, Variable, minimum, select
from fewbits.jit.record import Field, Nested, Record

RAW_ROW_WIDTH = 32  # lanes per "panel" when the left operand is reordered into plain rows


class Arguments(Record):
    a = Field(PTR)
    a_grid = Field(PTR)
    b = Field(PTR)
    b_grid = Field(PTR)
    bias = Field(PTR)
    out = Field(PTR)
    scale = Field(F64)


class Side(Record):
    """One operand, as a matrix whose columns run along K."""

    strides = Nested(Strides)
    itemsize = Field()
    group = Field()
    reorder = Field(PTR)
    convert = Field(PTR)
    fold = Field(PTR)
    scaled = Field()  # whether segments take scales from `grid`, rather than ones
    grid = Nested(Grid)
    raw = Field()  # this and the rest are offsets in scratch
    converted = Field()
    scales = Field()


class Plan(Record):
    """Followed by the tiling."""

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
    segment_scales = Field(PTR)
    lift = Field(PTR)
    multiply = Field(PTR)
    epilogue = Field(PTR)
    one = Field()  # the bits of a float32 1, and a grid that repeats it
    ones = Nested(Grid)
    totals = Field()  # offsets in scratch
    spread = Field()


@contextmanager
def _present(routine: Value) -> Iterator[Value]:
    with routine.f.when(routine.to(I64).ne(0)):
        yield routine


class _Task:
    """Emits the steps for the block of K that starts at `k` and is `depth` long."""

    def __init__(self, target: Target, plan: Plan, scratch: Value, k: Value, depth: Value) -> None:
        self.plan, self.scratch, self.k, self.depth = plan, scratch, k, depth
        self.width = panel_width(target)

    def scales(self, side: Side, grid: Value, start: Value, count: Value, pitch: Value) -> None:
        plan, scaled = self.plan, side.scaled.ne(0)
        base = select(scaled, grid, plan.address + Plan.offset_of("one"))
        layout = select(scaled, side.grid.address, plan.ones.address)
        blocks = (self.k, self.depth, plan.pitches.segment)
        plan.segment_scales.call(
            base, layout, start, count, *blocks, self.scratch + side.scales, pitch
        )

    def weight(self, codes: Value, grid: Value, n: Value, columns: Value) -> tuple[Value, Value]:
        """The address of the block's first panel, and the bytes per output."""
        plan, side, k, depth, width = self.plan, self.plan.b, self.k, self.depth, self.width
        block = Variable(codes + (n * side.strides.row + k * side.strides.column))
        stride = Variable(side.strides.row)
        with _present(side.reorder) as reorder:
            block.value, stride.value = self.scratch + side.raw, plan.depth * side.itemsize
            source = (codes, k, n, depth, columns, side.strides.column, side.strides.row)
            step = side.group * side.itemsize * width
            reorder.call(*source, block.value, step, stride.value * width)
        with _present(side.convert) as widen:
            wide, wide_stride = self.scratch + side.converted, plan.depth * plan.operand_size
            widen.call(block.value, stride.value, columns, depth, wide, wide_stride)
            block.value, stride.value = wide, wide_stride
        with _present(side.fold) as fold:
            values = (block.value, plan.operand_size * width, stride.value * width)
            lines, lanes = (side.grid.column.address, k, depth), (side.grid.row.address, n, columns)
            fold.call(*values, grid, self.scratch + plan.spread, *lines, *lanes)
        with k.f.when(k.eq(0) | (side.scaled.ne(0) & (side.grid.column.block < plan.k))):
            self.scales(side, grid, n, columns, plan.pitches.b_scales)
        return block.value, stride.value

    def slab(self, codes: Value, grid: Value, m: Value, rows: Value) -> Value:
        """The address of the first row."""
        plan, side, k, depth = self.plan, self.plan.a, self.k, self.depth
        source = Variable(codes + (m * side.strides.row + k * side.strides.column))
        stride, staged = Variable(side.strides.row), self.scratch + side.converted
        with _present(side.reorder) as reorder:
            source.value, stride.value = self.scratch + side.raw, plan.depth * side.itemsize
            block = (codes, m, k, rows, depth, side.strides.row, side.strides.column)
            reorder.call(*block, source.value, stride.value, side.itemsize * RAW_ROW_WIDTH)
        padded = (rows + plan.tile_rows - 1) // plan.tile_rows * plan.tile_rows
        side.convert.call(source.value, stride.value, rows, padded, depth, staged, plan.pitches.a)
        with _present(side.fold) as fold:
            values = (staged, plan.pitches.a, plan.operand_size * self.width)
            lines, lanes = (side.grid.row.address, m, rows), (side.grid.column.address, k, depth)
            fold.call(*values, grid, self.scratch + plan.spread, *lines, *lanes)
        self.scales(side, grid, m, rows, plan.pitches.a_scales)
        with _present(plan.lift) as lift:
            scales = self.scratch + side.scales
            lift.call(plan.pitches.address, staged, padded, depth, plan.deficit, scales)
        return staged


@routine
def matmul(f: Function, target: Target) -> None:
    address, plan_address, index, scratch = f.parameters(PTR, PTR, I64, PTR)
    given, plan = Arguments(address), Plan(plan_address)
    bases = [given.a, given.a_grid, given.b, given.b_grid, given.bias, given.out]
    row0, height, n, columns, (a, a_grid, b, b_grid, bias, out) = locate(plan.end, index, bases)
    pitches, lost = plan.pitches, f.variable(0)
    with f.loop(0, plan.k, plan.depth) as k:
        depth = minimum(plan.depth, plan.k - k)
        task = _Task(target, plan, scratch, k, depth)
        weight = task.weight(b, b_grid, n, columns)
        with f.loop(0, height, plan.slab) as offset:
            m, rows = row0 + offset, minimum(plan.slab, height - offset)
            slab = task.slab(a, a_grid, m, rows)
            totals = scratch + (plan.totals + offset * pitches.totals)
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
                lost.value |= plan.epilogue.call(*block, *corners)
    f.exit(lost.value)
