"""The microkernels' code, which adds mr rows of products to the float32 or float64 totals.

`tile` fixes the order of summation. Each output has one accumulator, which starts at zero in every
segment of K and takes the products in order, or for a microscaled weight the scaled sums of its
blocks; then `total += (sum * a's scale) * b's scale`. None of that depends on the tile's shape, so
a row gives the same bits alone as in any batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, reduce
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.matmul.decoders import Decoder
from fewbits.backends.cpu.matmul.instructions import FLOAT32_FMA
from fewbits.backends.cpu.primitives import multiply_add, panel_width
from fewbits.backends.cpu.scales import coarse
from fewbits.backends.shared.types import F32, I64, PTR, float_type
from fewbits.backends.shared.values import minimum, select
from fewbits.formats.packing import K_STEP

_Range = tuple[Value, Value]  # (start, stop) along K
_TYPES = (PTR, PTR, PTR, I64, PTR, I64, I64, PTR, PTR, PTR, I64, PTR)  # of a `_TileCall`
_PREFETCH_AHEAD = 1536  # bytes: Zen 3 is content with 256, but Ice Lake needs over 1024


class Pitches(Record):
    """The shape of a task's scratch, known at run time. A pitch is the bytes from row to row."""

    segment = Field()  # values of K
    source_size = Field()  # bytes of a row of `a` in one kc, or 0 if it is not contiguous
    source = Field()  # of `a` as it is stored
    a = Field()  # of `a` as it is staged
    totals = Field()
    a_scales = Field()
    b_scales = Field()
    block = Field()  # values of K that share one of a decoder's scales
    block_scales = Field()
    mr = Field()


@contextmanager
def scale_blocks(
    decoder: Decoder, pitches: Pitches, line: Variable, start: Value, stop: Value
) -> Iterator[_Range]:
    """Loop over the weight's blocks, with `line` at each one's scales."""
    if decoder.scale is None:
        yield start, stop
        return
    block, pitch = pitches.block, pitches.block_scales
    with start.f.loop(start, stop, block) as first:
        yield first, minimum(first + block, stop)
        line.value += pitch


class _TileCall(NamedTuple):
    """The arguments that every microkernel takes."""

    pitches_at: Value
    a: Value
    b: Value
    b_stride: Value  # bytes per output
    block_scales: Value
    nc: Value
    kc: Value
    a_scales: Value
    b_scales: Value
    totals: Value
    resume: Value  # whether the totals hold anything yet
    upcoming: Value  # the source of the next rows, to prefetch

    @contextmanager
    def segments(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Loop over (start, stop, a's scales, b's scales)."""
        pitches = Pitches(self.pitches_at)
        a_scales, b_scales = Variable(self.a_scales), Variable(self.b_scales)
        with self.a.f.loop(0, self.kc, pitches.segment) as start:
            stop = minimum(start + pitches.segment, self.kc)
            yield start, stop, a_scales.value, b_scales.value
            a_scales.value += pitches.a_scales
            b_scales.value += pitches.b_scales


@routine
def tile(f: Function, target: Target, decoder: Decoder, mr: int, nr: int, strips: bool) -> None:
    """Multiply by panels, mr x nr at a time, with outputs across the lanes.

    With `strips`, a last panel that is half empty or more is taken a register at a time.
    """
    call, width = _TileCall(*f.parameters(*_TYPES)), panel_width(target)
    pitches, lanes = Pitches(call.pitches_at), target.vector_bits // 32
    whole = (call.nc + (width // 2 - 1)) & -width if strips else call.nc
    with f.loop(0, whole, nr) as column:
        # Past the last panel, read it again. The epilogue ignores those totals.
        last = (call.nc - 1) & -width
        firsts = [minimum(column + p * width, last) for p in range(nr // width)]
        if nr == width:  # fetch a's next rows a little at a time, so that staging need not wait
            with f.when(4 * column < pitches.source_size):
                for r, offset in product(range(mr), range(0, 4 * width, 64)):
                    (call.upcoming + (r * pitches.source + 4 * column + offset)).prefetch(2)
        runs = [(first, call.b + first * call.b_stride) for first in firsts]
        _TileSums(target, decoder, call, mr, width).add(column, runs)
    if strips:
        with f.loop(whole, call.nc, lanes) as column:
            within = (column - whole) * (decoder.group * decoder.bits // 8)
            run = (column, call.b + (whole * call.b_stride + within))
            _TileSums(target, decoder, call, mr, lanes).add(column, [run])


class _TileSums:
    """The products of mr rows with runs of `lanes` outputs, which lie side by side in a panel."""

    def __init__(self, target: Target, decoder: Decoder, call: _TileCall, mr: int, lanes: int):
        self.target, self.decoder, self.call, self.lanes = target, decoder, call, lanes
        self.pitches = Pitches(call.pitches_at)
        self.real = float_type(decoder.instruction.accumulator)
        self.a_rows = [call.a + r * self.pitches.a for r in range(mr)]

    def add(self, column: Value, runs: list[tuple[Value, Value]]) -> None:
        """Add them to the totals from `column` on. A run is its first output, and its codes."""
        call, decoder, pitches, lanes = self.call, self.decoder, self.pitches, self.lanes
        real, nr, rows = self.real, lanes * len(runs), range(len(self.a_rows))
        totals = [call.totals + (r * pitches.totals + column * real.size) for r in rows]
        for row, offset in product(totals, range(0, nr * real.size, 64)):
            (row + offset).prefetch()
        line, size = Variable(call.block_scales), decoder.scale.itemsize if decoder.scale else 0
        with call.segments() as (start, stop, a_scales, b_scales):
            sums = [self._zeros() for _ in runs]
            with scale_blocks(decoder, pitches, line, start, stop) as block:
                scales = [line.value + first * size for first, _ in runs]
                if decoder.scale:
                    for at in scales:
                        (at + 2 * pitches.block_scales).prefetch()
                        (at + nr * size).prefetch(2)
                partials = [self._zeros() for _ in runs] if decoder.scales_sums else sums
                self._multiply(block, [codes for _, codes in runs], scales, partials)
                if decoder.scales_sums:
                    for at, run_sums, run_partials in zip(scales, sums, partials, strict=True):
                        scale = decoder.scales(at, lanes)
                        for sum, partial in zip(run_sums, run_partials, strict=True):
                            sum.value = multiply_add(self.target, partial.value, scale, sum.value)
            keep = (call.resume | start).ne(0)
            for r, row in enumerate(totals):
                a_scale = (a_scales + 4 * r).load(F32).to(real)
                for p, run_sums in enumerate(sums):
                    b_scale = (b_scales + 4 * (column + p * lanes)).load(F32[lanes]).to(real)
                    at = row + p * lanes * real.size
                    total = select(keep, at.load(real[lanes]), 0.0)
                    at.store(multiply_add(self.target, run_sums[r].value * a_scale, b_scale, total))

    def _zeros(self) -> list[Variable]:
        return [row.f.variable(0, self.real[self.lanes]) for row in self.a_rows]

    def _multiply(
        self, block: _Range, runs: list[Value], scales: list[Value], sums: list[list[Variable]]
    ) -> None:
        """Add the products of a range of K, over which each run's scales stay the same."""
        target, decoder, instruction = self.target, self.decoder, self.decoder.instruction
        line, turn = panel_width(target) * decoder.bits // 8, max(K_STEP, decoder.group)
        readers = [decoder.reader(at, self.lanes) for at in scales]
        with self.call.a.f.loop(*block, turn) as k:
            for step, p in product(range(0, turn, decoder.group), range(len(runs))):
                address = runs[p] + (k + step) * line
                if self.lanes == panel_width(target):  # once for each cache line in the turn
                    for offset in range(-step * line % 64, decoder.group * line, 64):
                        (address + (offset + _PREFETCH_AHEAD)).prefetch()
                for i, b in enumerate(readers[p](address)):
                    along = (k + (step + i * instruction.group)) * instruction.operands.itemsize
                    for a_row, sum in zip(self.a_rows, sums[p], strict=True):
                        a = (a_row + along).load(instruction.lane)
                        sum.value = instruction.accumulate(target, a, b, sum.value)


@routine
def dots(f: Function, target: Target, decoder: Decoder, mr: int, nr: int) -> None:
    """Multiply by the rows of an unpacked weight, mr x nr at a time, with K across the lanes."""
    call, instruction = _TileCall(*f.parameters(*_TYPES)), decoder.instruction
    pitches, real = Pitches(call.pitches_at), float_type(instruction.accumulator)
    lanes = 2 * target.vector_bits // real.bits
    a_rows, block = [call.a + r * pitches.a for r in range(mr)], pitches.block
    step, pairs = lanes * instruction.group, [(r, j) for j in range(nr) for r in range(mr)]
    with f.loop(0, call.nc, nr) as column:
        columns = [minimum(column + j, call.nc - 1) for j in range(nr)]
        b_rows = [call.b + index * call.b_stride for index in columns]
        lines = [call.block_scales + index * pitches.block_scales for index in columns]
        totals = {pair: f.variable(0, real[lanes]) for pair in pairs}
        with call.segments() as (start, stop, a_scales, b_scales):
            sums = {pair: f.variable(0, real[lanes]) for pair in pairs}

            def multiply(k: Value, count: Value) -> None:
                a_at = [row + k * instruction.operands.itemsize for row in a_rows]
                for j, b_row in enumerate(b_rows):
                    at = b_row + (k * decoder.bits >> 3)
                    (at + nr * call.b_stride).prefetch(2)
                    codes = decoder.load(at, step, count)
                    if decoder.scale:
                        scales = coarse(lines[j], block, k, step)
                        values = replace(decoder, instruction=FLOAT32_FMA).convert(codes)
                        b = instruction.from_row(values * scales)
                    else:
                        b = decoder.convert(codes)
                    for r in range(mr):
                        a = a_at[r].load(instruction.lane[lanes])
                        sums[r, j].value = instruction.accumulate(target, a, b, sums[r, j].value)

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
