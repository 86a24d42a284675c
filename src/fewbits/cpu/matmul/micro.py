"""The inner loops, which add a few rows of products to the float32 or float64 totals.

`tile` fixes the order of summation. Each output has one accumulator, which starts at zero in every
segment of K and takes the products in order, or for a microscaled weight the scaled sums of its
blocks; then `total += (sum * a's scale) * b's scale`. None of that depends on the tile's shape, so
a row gives the same bits alone as in any batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from fewbits.cpu import bits, memory
from fewbits.cpu.matmul.reader import Reader, panel_width
from fewbits.cpu.primitives import multiply_add
from fewbits.cpu.scales import coarse
from fewbits.jit.compiler import Target, routine
from fewbits.jit.ir import Function, Value, Variable, reduce
from fewbits.jit.record import Field, Record
from fewbits.lanes.types import F32, I64, PTR, Type, code_type, float_type
from fewbits.lanes.values import minimum, select

_PREFETCH_AHEAD = 1536  # bytes: Zen 3 is content with 256, but Ice Lake needs over 1024


class Pitches(Record):
    """The run-time shape of a task's scratch. Pitches are bytes from row to row."""

    segment = Field()  # values of K
    source_size = Field()  # bytes of a row of `a` in one block, or 0 if it is not contiguous
    source = Field()
    a = Field()
    totals = Field()
    a_scales = Field()
    b_scales = Field()
    block = Field()  # values of K that share one of a reader's scales
    block_scales = Field()


@contextmanager
def scale_blocks(
    reader: Reader, pitches: Pitches, line: Variable, start: Value, stop: Value
) -> Iterator[tuple[Value, Value]]:
    """Loop over a reader's blocks, moving `line` down a grid whose columns are outputs."""
    if reader.scale is None:
        yield start, stop
        return
    block, pitch = pitches.block, pitches.block_scales
    with start.f.loop(start, stop, block) as first:
        yield first, minimum(first + block, stop)
        line.value += pitch


class _Call(NamedTuple):
    """The parameters of an inner loop."""

    pitches_at: Value
    a: Value
    b: Value
    b_stride: Value  # bytes per output
    block_scales: Value
    columns: Value
    depth: Value
    a_scales: Value
    b_scales: Value
    totals: Value
    resume: Value  # whether the totals hold anything yet
    upcoming: Value  # the source of the next rows, to prefetch

    @classmethod
    def of(cls, f: Function) -> _Call:
        return cls(*f.parameters(PTR, PTR, PTR, I64, PTR, I64, I64, PTR, PTR, PTR, I64, PTR))

    @contextmanager
    def segments(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Loop over (start, stop, a's scales, b's scales)."""
        pitches = Pitches(self.pitches_at)
        a_scales, b_scales = Variable(self.a_scales), Variable(self.b_scales)
        with self.a.f.loop(0, self.depth, pitches.segment) as start:
            stop = minimum(start + pitches.segment, self.depth)
            yield start, stop, a_scales.value, b_scales.value
            a_scales.value += pitches.a_scales
            b_scales.value += pitches.b_scales


@routine
def tile(f: Function, target: Target, reader: Reader, rows: int, panels: int) -> None:
    """`rows` rows by `panels` panels at a time, with outputs across the lanes."""
    call, width = _Call.of(f), panel_width(target)
    pitches, real = Pitches(call.pitches_at), float_type(reader.arithmetic.accumulator)
    a_rows = [call.a + r * pitches.a for r in range(rows)]
    with f.loop(0, call.columns, width * panels) as column:
        # Past the last panel, read it again. Nobody looks at those totals.
        last = (call.columns - 1) & -width
        columns = [minimum(column + p * width, last) for p in range(panels)]
        starts = [call.b + first * call.b_stride for first in columns]
        totals = [call.totals + (r * pitches.totals + column * real.size) for r in range(rows)]
        for row in totals:
            for offset in range(0, width * panels * real.size, 64):
                (row + offset).prefetch()
        if panels == 1:  # a little at a time, so that staging the next rows need not wait
            with f.when(4 * column < pitches.source_size):
                for r, offset in product(range(rows), range(0, 4 * width, 64)):
                    (call.upcoming + (r * pitches.source + 4 * column + offset)).prefetch(2)
        line = Variable(call.block_scales)
        with call.segments() as (start, stop, a_scales, b_scales):
            sums = _zeros(f, real[width], rows, panels)
            with scale_blocks(reader, pitches, line, start, stop) as block:
                scales = [line.value + first * reader.scale_size for first in columns]
                for at in scales * bool(reader.scale):
                    (at + 2 * pitches.block_scales).prefetch()
                    (at + panels * width * reader.scale_size).prefetch(2)
                _add_block(target, reader, a_rows, block, starts, scales, sums)
            keep = (call.resume | start).ne(0)
            for r, row in enumerate(totals):
                a_scale = (a_scales + 4 * r).load(F32).to(real)
                for p in range(panels):
                    b_scale = (b_scales + 4 * (column + p * width)).load(F32[width]).to(real)
                    at = row + p * width * real.size
                    total = select(keep, at.load(real[width]), 0.0)
                    at.store(multiply_add(target, sums[p][r].value * a_scale, b_scale, total))


def _zeros(f: Function, type: Type, rows: int, panels: int) -> list[list[Variable]]:
    return [[f.variable(0, type) for _ in range(rows)] for _ in range(panels)]


def _add_block(
    target: Target,
    reader: Reader,
    a_rows: list[Value],
    block: tuple[Value, Value],
    panels: list[Value],
    scales: list[Value],
    sums: list[list[Variable]],
) -> None:
    """Add the products of a range of K, over which each panel's scales stay the same."""
    f, width = panels[0].f, panel_width(target)
    partials = _zeros(f, F32[width], len(a_rows), len(panels)) if reader.scales_sums else sums
    folded = [reader.folded_scales(target, at, width) for at in scales]
    with f.loop(*block, reader.step) as k:
        for step in range(0, reader.step, reader.group):
            for panel in zip(panels, folded, partials, strict=True):
                _add_step(target, reader, a_rows, k, step, *panel)
    if reader.scales_sums:
        for at, panel_sums, panel_partials in zip(scales, sums, partials, strict=True):
            scale = reader.scales(target, at, width)
            for total, partial in zip(panel_sums, panel_partials, strict=True):
                total.value = multiply_add(target, partial.value, scale, total.value)


def _add_step(
    target: Target,
    reader: Reader,
    a_rows: list[Value],
    k: Value,
    step: int,
    panel: Value,
    scales: Value | None,
    sums: list[Variable],
) -> None:
    """Add the products of one step of a panel, at `k + step`, to each row's sums."""
    width, arithmetic = panel_width(target), reader.arithmetic
    line = width * reader.bits // 8
    address = panel + (k + step) * line
    _prefetch(address, step * line, reader.group * line)
    for i, b in enumerate(reader.read(target, address, width, scales)):
        along = (k + (step + i * arithmetic.group)) * arithmetic.operands.itemsize
        for a_row, partial in zip(a_rows, sums, strict=True):
            a = (a_row + along).load(arithmetic.lane)
            partial.value = arithmetic.accumulate(target, a, b, partial.value)


def _prefetch(address: Value, position: int, size: int) -> None:
    """Fetch ahead once per cache line of the `size` bytes at `position` in an unrolled loop."""
    for offset in range(-position % 64, size, 64):
        (address + (offset + _PREFETCH_AHEAD)).prefetch()


@routine
def dots(f: Function, target: Target, reader: Reader, rows: int, outputs: int) -> None:
    """`rows` rows by `outputs` rows of an unpacked weight at a time, with K across the lanes."""
    call, arithmetic = _Call.of(f), reader.arithmetic
    pitches, real = Pitches(call.pitches_at), float_type(arithmetic.accumulator)
    lanes = 2 * target.vector_bits // real.bits
    step, size = lanes * arithmetic.group, reader.dtype.itemsize
    a_rows = [call.a + r * pitches.a for r in range(rows)]
    block = pitches.block
    pairs = [(r, j) for j in range(outputs) for r in range(rows)]
    with f.loop(0, call.columns, outputs) as column:
        columns = [minimum(column + j, call.columns - 1) for j in range(outputs)]
        b_rows = [call.b + index * call.b_stride for index in columns]
        lines = [call.block_scales + index * pitches.block_scales for index in columns]
        totals = {pair: f.variable(0, real[lanes]) for pair in pairs}
        with call.segments() as (start, stop, a_scales, b_scales):
            sums = {pair: f.variable(0, real[lanes]) for pair in pairs}

            def multiply(k: Value, count: Value) -> None:
                a_at = [row + k * arithmetic.operands.itemsize for row in a_rows]
                for j, b_row in enumerate(b_rows):
                    at = b_row + (k * reader.bits >> 3)
                    (at + outputs * call.b_stride).prefetch(2)
                    if reader.route == "words":
                        codes = bits.load(at, reader.bits, step, 1, count)
                    else:
                        codes = memory.load(at, code_type(reader.dtype)[step], size, count)
                    scales = coarse(lines[j], block, k, step) if reader.scale else None
                    b = reader.convert(target, codes, scales)
                    for r in range(rows):
                        a = a_at[r].load(arithmetic.lane[lanes])
                        sums[r, j].value = arithmetic.accumulate(target, a, b, sums[r, j].value)

            whole = stop & -step
            with f.loop(start, whole, step) as k:
                multiply(k, f.value(step, I64))
            with f.when(whole < stop):
                multiply(whole, stop - whole)
            for r, j in pairs:
                partial = sums[r, j].value * (a_scales + 4 * r).load(F32).to(real)
                b_scale = (b_scales + 4 * columns[j]).load(F32).to(real)
                totals[r, j].value = multiply_add(target, partial, b_scale, totals[r, j].value)
        for r, j in pairs:
            at = call.totals + (r * pitches.totals + (column + j) * real.size)
            earlier = select(call.resume.ne(0), at.load(real), 0.0)
            at.store(earlier + reduce(totals[r, j].value, lambda x, y: x + y))
