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

from fewbits.backends.cpu import bits, memory
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, reduce
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.matmul.reader import Reader
from fewbits.backends.cpu.primitives import multiply_add, panel_width
from fewbits.backends.cpu.scales import coarse
from fewbits.backends.shared.types import F32, I64, PTR, Type, code_type, float_type
from fewbits.backends.shared.values import minimum, select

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
def tile(f: Function, target: Target, reader: Reader, rows: int, panels: int, strips: bool) -> None:
    """`rows` rows by `panels` panels at a time, with outputs across the lanes.

    With `strips`, a last panel that is half empty or more is taken a register at a time.
    """
    call, width, lanes = _Call.of(f), panel_width(target), target.vector_bits // 32
    pitches = Pitches(call.pitches_at)
    whole = (call.columns + (width // 2 - 1)) & -width if strips else call.columns
    with f.loop(0, whole, width * panels) as column:
        # Past the last panel, read it again. Nobody looks at those totals.
        last = (call.columns - 1) & -width
        firsts = [minimum(column + p * width, last) for p in range(panels)]
        if panels == 1:  # a little at a time, so that staging the next rows need not wait
            with f.when(4 * column < pitches.source_size):
                for r, offset in product(range(rows), range(0, 4 * width, 64)):
                    (call.upcoming + (r * pitches.source + 4 * column + offset)).prefetch(2)
        runs = [_Run(first, call.b + first * call.b_stride) for first in firsts]
        _Tile(target, reader, call, rows, width).add(column, runs)
    if strips:
        with f.loop(whole, call.columns, lanes) as column:
            within = (column - whole) * (reader.group * reader.bits // 8)
            run = _Run(column, call.b + (whole * call.b_stride + within))
            _Tile(target, reader, call, rows, lanes).add(column, [run])


class _Run(NamedTuple):
    """Outputs that lie side by side in a panel."""

    first: Value
    codes: Value


class _Tile:
    """The products of some rows with runs of `lanes` outputs."""

    def __init__(self, target: Target, reader: Reader, call: _Call, rows: int, lanes: int) -> None:
        self.target, self.reader, self.call, self.lanes = target, reader, call, lanes
        self.f, self.pitches = call.a.f, Pitches(call.pitches_at)
        self.a_rows = [call.a + r * self.pitches.a for r in range(rows)]

    def add(self, column: Value, runs: list[_Run]) -> None:
        """To the totals from `column` on."""
        call, reader, pitches, lanes = self.call, self.reader, self.pitches, self.lanes
        real, width = float_type(reader.arithmetic.accumulator), lanes * len(runs)
        totals = [
            call.totals + (r * pitches.totals + column * real.size) for r in range(len(self.a_rows))
        ]
        for row, offset in product(totals, range(0, width * real.size, 64)):
            (row + offset).prefetch()
        line = Variable(call.block_scales)
        with call.segments() as (start, stop, a_scales, b_scales):
            sums = self._zeros(real, runs)
            with scale_blocks(reader, pitches, line, start, stop) as block:
                scales = [line.value + run.first * reader.scale_size for run in runs]
                for at in scales * bool(reader.scale):
                    (at + 2 * pitches.block_scales).prefetch()
                    (at + width * reader.scale_size).prefetch(2)
                self._add_block(block, runs, scales, sums)
            keep = (call.resume | start).ne(0)
            for r, row in enumerate(totals):
                a_scale = (a_scales + 4 * r).load(F32).to(real)
                for p, run_sums in enumerate(sums):
                    b_scale = (b_scales + 4 * (column + p * lanes)).load(F32[lanes]).to(real)
                    at = row + p * lanes * real.size
                    total = select(keep, at.load(real[lanes]), 0.0)
                    at.store(multiply_add(self.target, run_sums[r].value * a_scale, b_scale, total))

    def _zeros(self, real: Type, runs: list[_Run]) -> list[list[Variable]]:
        return [[self.f.variable(0, real[self.lanes]) for _ in self.a_rows] for _ in runs]

    def _add_block(
        self,
        block: tuple[Value, Value],
        runs: list[_Run],
        scales: list[Value],
        sums: list[list[Variable]],
    ) -> None:
        """Add the products of a range of K, over which each run's scales stay the same."""
        target, reader = self.target, self.reader
        partials = self._zeros(F32, runs) if reader.scales_sums else sums
        folded = [reader.folded_scales(target, at, self.lanes) for at in scales]
        with self.f.loop(*block, reader.step) as k:
            for step in range(0, reader.step, reader.group):
                for each in zip(runs, folded, partials, strict=True):
                    self._add_step(k, step, *each)
        if reader.scales_sums:
            for at, run_sums, run_partials in zip(scales, sums, partials, strict=True):
                scale = reader.scales(target, at, self.lanes)
                for total, partial in zip(run_sums, run_partials, strict=True):
                    total.value = multiply_add(target, partial.value, scale, total.value)

    def _add_step(
        self, k: Value, step: int, run: _Run, scales: Value | None, sums: list[Variable]
    ) -> None:
        """Add the products of one step of a panel, at `k + step`, to each row's sums."""
        target, reader, arithmetic = self.target, self.reader, self.reader.arithmetic
        line = panel_width(target) * reader.bits // 8
        address = run.codes + (k + step) * line
        if self.lanes == panel_width(target):
            _prefetch(address, step * line, reader.group * line)
        for i, b in enumerate(reader.read(target, address, self.lanes, scales)):
            along = (k + (step + i * arithmetic.group)) * arithmetic.operands.itemsize
            for a_row, partial in zip(self.a_rows, sums, strict=True):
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
