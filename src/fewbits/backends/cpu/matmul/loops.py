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

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, reduce
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.matmul.decoders import Decoder
from fewbits.backends.cpu.matmul.instructions import FLOAT32_FMA
from fewbits.backends.cpu.primitives import multiply_add, panel_width
from fewbits.backends.cpu.scales import coarse
from fewbits.backends.shared.types import F32, I64, PTR, float_type
from fewbits.backends.shared.values import minimum, select

_SHORT_K = 64  # too few products to hide a prefetch behind
_Range = tuple[Value, Value]  # (start, stop) along K
_TYPES = (PTR, PTR, PTR, I64, PTR, I64, I64, PTR, PTR, PTR, I64, PTR)  # of a `TileCall`


class Pitches(Record):
    """The shape of a task's scratch, known at run time. A pitch is the bytes from row to row."""

    segment = Field()  # values of K
    source_size = Field()  # bytes of a row of `a` in one kc, or 0 if it is not contiguous
    source = Field()  # of `a` as it is stored
    a = Field()  # of `a` as the microkernel reads it
    totals = Field()
    a_scales = Field()
    b_scales = Field()
    mr = Field()


class BlockScales(Record):
    """Where a microkernel finds one of the weight's grids, from this task's outputs and kc on."""

    data = Field(PTR)
    stride = Field()  # bytes per output


def lines_of(decoder: Decoder, located: Value, panel: Value, lane: Value | int = 0) -> list[Value]:
    """Where each grid's first entries are, for the outputs from that lane of that panel on."""
    grids = (BlockScales(located + i * BlockScales.layout.size) for i in range(len(decoder.grids)))
    pairs = zip(grids, decoder.grids, strict=True)
    return [x.data + (panel * x.stride + lane * dtype.itemsize) for x, (_, dtype) in pairs]


@contextmanager
def scale_blocks(decoder: Decoder, start: Value, stop: Value) -> Iterator[_Range]:
    """Loop over the weight's blocks, or over turns if those are longer."""
    if not decoder.grids:
        yield start, stop
        return
    step = max(decoder.blocks[0], decoder.turn)
    with start.f.loop(start, stop, step) as first:
        yield first, minimum(first + step, stop)


class TileCall(NamedTuple):
    """The arguments that every microkernel takes."""

    pitches_at: Value
    a: Value
    b: Value
    b_stride: Value  # bytes per output
    block_scales: Value  # a `BlockScales` for each grid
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


class PanelRun(NamedTuple):
    """Outputs that lie side by side in a panel: where their codes and grid entries start."""

    codes: Value
    lines: list[Value]


@routine
def tile(
    f: Function,
    target: Target,
    sums: type[TileSums],
    decoder: Decoder,
    mr: int,
    nr: int,
    trims: bool,
) -> None:
    """Multiply by panels, mr x nr at a time, with outputs across the lanes.

    nr is some whole panels, or a part of one. With `trims`, a last panel that is partly empty is
    taken in as few registers as hold it.
    """
    call, width = TileCall(*f.parameters(*_TYPES)), panel_width(target)
    pitches, lanes = Pitches(call.pitches_at), target.vector_bits // 32
    whole = (call.nc + (lanes - 1)) & -width if trims else call.nc

    def run(column: Value, lanes: int) -> PanelRun:
        lane = column & (width - 1) if lanes < width else 0
        within = lane * (decoder.panels.group * decoder.dtype.itemsize)
        lines = lines_of(decoder, call.block_scales, column - lane, lane)
        return PanelRun(call.b + ((column - lane) * call.b_stride + within), lines)

    sums.begin(f, decoder)
    with f.loop(0, whole, nr) as column:
        # Past the last panel, read it again. The epilogue ignores those totals.
        firsts = [minimum(column + p, (call.nc - 1) & -width) for p in range(width, nr, width)]
        if nr <= width:  # fetch a's next rows a little at a time, so that staging need not wait
            with f.when(4 * column < pitches.source_size):
                rows = [call.upcoming + (r * pitches.source + 4 * column) for r in range(mr)]
                for row in rows:
                    memory.prefetch(row, 4 * nr, 2)
        runs = [run(first, min(nr, width)) for first in (column, *firsts)]
        sums(decoder, call, mr, min(nr, width), runs).add(column)
    for used in range(lanes, width, lanes) if trims else ():
        with f.when(((call.nc + (lanes - 1)) & -lanes).eq(whole + used)):
            runs = [run(whole + first, lanes) for first in range(0, used, lanes)]
            sums(decoder, call, mr, lanes, runs).add(whole)
    sums.end(f)


class TileSums:
    """The products of mr rows with runs of `lanes` outputs."""

    ahead = 1536  # bytes to prefetch: Zen 3 is content with 256, but Ice Lake needs over 1024

    def __init__(
        self, decoder: Decoder, call: TileCall, mr: int, lanes: int, runs: list[PanelRun]
    ) -> None:
        self.f, self.target, self.decoder, self.call = call.a.f, decoder.target, decoder, call
        self.pitches, self.lanes, self.runs = Pitches(call.pitches_at), lanes, runs
        self.real = float_type(decoder.instruction.accumulator)
        self.a_rows = [call.a + r * self.pitches.a for r in range(mr)]

    @classmethod
    def begin(cls, f: Function, decoder: Decoder) -> None:
        """What a call of the microkernel does first."""

    @classmethod
    def end(cls, f: Function) -> None:
        """What a call of the microkernel does last."""

    def add(self, column: Value) -> None:
        """Add them to the totals from `column` on."""
        call, lanes, real, rows = self.call, self.lanes, self.real, range(len(self.a_rows))
        totals = [call.totals + (r * self.pitches.totals + column * real.size) for r in rows]
        with self.f.when(call.kc > _SHORT_K):
            for row in totals:
                memory.prefetch(row, lanes * len(self.runs) * real.size)
        with call.segments() as (start, stop, a_scales, b_scales):
            sums = [self._zeros() for _ in self.runs]
            self.sum_segment(start, stop, sums)
            for r, p in product(rows, range(len(sums))):
                self.add_to_totals(
                    sums[p][r].value, r, column + p * lanes, start, a_scales, b_scales
                )

    def add_to_totals(
        self,
        sums: Value,
        r: Value | int,
        column: Value,
        start: Value,
        a_scales: Value,
        b_scales: Value,
    ) -> None:
        """Scale row `r`'s sums for the segment from `start`, and add them in."""
        call, real = self.call, self.real
        a_scale = (a_scales + 4 * r).load(F32).to(real)
        b_scale = (b_scales + 4 * column).load(F32[self.lanes]).to(real)
        at = call.totals + (self.pitches.totals * r + column * real.size)
        total = select((call.resume | start).ne(0), at.load(real[self.lanes]), 0.0)
        at.store(multiply_add(self.target, sums * a_scale, b_scale, total))

    def sum_segment(self, start: Value, stop: Value, sums: list[list[Variable]]) -> None:
        """Add a segment's products to the sums, of which each run has one for each row."""
        with scale_blocks(self.decoder, start, stop) as block:
            self.prefetch_scales(block[0])
            partials = [self._zeros() for _ in self.runs] if self.decoder.scales_sums else sums
            self._multiply(block, partials)
            if self.decoder.scales_sums:
                for run, run_sums, run_partials in zip(self.runs, sums, partials, strict=True):
                    scale = self.decoder.affine(run.lines, block[0], self.lanes).scale
                    for sum, partial in zip(run_sums, run_partials, strict=True):
                        sum.value = multiply_add(self.target, partial.value, scale, sum.value)

    def prefetch_scales(self, k: Value) -> None:
        decoder = self.decoder
        for run in self.runs:
            for (_, dtype), block, line in zip(
                decoder.grids, decoder.blocks, run.lines, strict=True
            ):
                size = decoder.panels.width * dtype.itemsize
                at = line + (k >> block.bit_length() - 1) * size
                memory.prefetch(at + self.ahead // 4, size)

    def step_at(self, run: PanelRun, k: Value, step: int) -> Value:
        """The address of the codes `step` values into the turn at `k`. It fetches later ones."""
        decoder, width = self.decoder, panel_width(self.target)
        line = width * decoder.bits // 8
        address = run.codes + (k + step) * line
        if self.lanes == width:  # once for each cache line in the turn
            for offset in range(-step * line % 64, decoder.group * line, 64):
                (address + (offset + self.ahead)).prefetch()
        return address

    def _zeros(self) -> list[Variable]:
        return [self.f.variable(0, self.real[self.lanes]) for _ in self.a_rows]

    def _multiply(self, block: _Range, sums: list[list[Variable]]) -> None:
        """Add the products of a range of K, over which each run's scales stay the same."""
        target, decoder, instruction = self.target, self.decoder, self.decoder.instruction
        readers = [decoder.reader(run.lines, *block, self.lanes) for run in self.runs]
        with self.f.loop(*block, decoder.turn) as k:
            for step, p in product(range(0, decoder.turn, decoder.group), range(len(self.runs))):
                for i, b in enumerate(readers[p](self.step_at(self.runs[p], k, step))):
                    along = (k + (step + i * instruction.group)) * instruction.operands.itemsize
                    for a_row, sum in zip(self.a_rows, sums[p], strict=True):
                        a = (a_row + along).load(instruction.lane)
                        sum.value = instruction.accumulate(target, a, b, sum.value)


@routine
def dots(f: Function, target: Target, decoder: Decoder, mr: int, nr: int) -> None:
    """Multiply by the rows of an unpacked weight, mr x nr at a time, with K across the lanes."""
    call, instruction = TileCall(*f.parameters(*_TYPES)), decoder.instruction
    pitches, real = Pitches(call.pitches_at), float_type(instruction.accumulator)
    lanes = 2 * target.vector_bits // real.bits
    a_rows, decoded = [call.a + r * pitches.a for r in range(mr)], BlockScales(call.block_scales)
    step, pairs = lanes * instruction.group, [(r, j) for j in range(nr) for r in range(mr)]
    with f.loop(0, call.nc, nr) as column:
        columns = [minimum(column + j, call.nc - 1) for j in range(nr)]
        b_rows = [call.b + index * call.b_stride for index in columns]
        lines = [decoded.data + index * decoded.stride for index in columns]
        totals = {pair: f.variable(0, real[lanes]) for pair in pairs}
        with call.segments() as (start, stop, a_scales, b_scales):
            sums = {pair: f.variable(0, real[lanes]) for pair in pairs}

            def multiply(k: Value, count: Value) -> None:
                a_at = [row + k * instruction.operands.itemsize for row in a_rows]
                for j, b_row in enumerate(b_rows):
                    at = b_row + (k * decoder.bits >> 3)
                    (at + nr * call.b_stride).prefetch(2)
                    codes = decoder.load(at, step, count)
                    if decoder.grids:
                        scales = coarse(lines[j], f.value(decoder.blocks[0], I64), k, step)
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
