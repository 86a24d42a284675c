"""The microkernels' code, which adds mr rows of products to the float32 or float64 totals.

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

from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, reduce
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.matmul.decoders import Decoder
from fewbits.backends.cpu.primitives import multiply_add, panel_width
from fewbits.backends.cpu.scales import coarse
from fewbits.backends.shared.types import F32, I64, PTR, Type, float_type
from fewbits.backends.shared.values import minimum, select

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
) -> Iterator[tuple[Value, Value]]:
    """Loop over the (start, stop) of the weight's blocks, with `line` at each one's scales."""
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

    @classmethod
    def of(cls, f: Function) -> _TileCall:
        return cls(*f.parameters(PTR, PTR, PTR, I64, PTR, I64, I64, PTR, PTR, PTR, I64, PTR))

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
    call, width, lanes = _TileCall.of(f), panel_width(target), target.vector_bits // 32
    pitches = Pitches(call.pitches_at)
    whole = (call.nc + (width // 2 - 1)) & -width if strips else call.nc
    with f.loop(0, whole, nr) as column:
        # Past the last panel, read it again. Nobody looks at those totals.
        last = (call.nc - 1) & -width
        firsts = [minimum(column + p * width, last) for p in range(nr // width)]
        if nr == width:  # fetch the next rows of `a` bit by bit, so that staging need not wait
            with f.when(4 * column < pitches.source_size):
                for r, offset in product(range(mr), range(0, 4 * width, 64)):
                    (call.upcoming + (r * pitches.source + 4 * column + offset)).prefetch(2)
        runs = [_Strip(first, call.b + first * call.b_stride) for first in firsts]
        _TileSums(target, decoder, call, mr, width).add(column, runs)
    if strips:
        with f.loop(whole, call.nc, lanes) as column:
            within = (column - whole) * (decoder.group * decoder.bits // 8)
            run = _Strip(column, call.b + (whole * call.b_stride + within))
            _TileSums(target, decoder, call, mr, lanes).add(column, [run])


class _Strip(NamedTuple):
    """Outputs that lie side by side in a panel."""

    first: Value
    codes: Value


class _TileSums:
    """The products of some rows with runs of `lanes` outputs."""

    def __init__(
        self, target: Target, decoder: Decoder, call: _TileCall, mr: int, lanes: int
    ) -> None:
        self.target, self.decoder, self.call, self.lanes = target, decoder, call, lanes
        self.f, self.pitches = call.a.f, Pitches(call.pitches_at)
        self.a_rows = [call.a + r * self.pitches.a for r in range(mr)]

    def add(self, column: Value, runs: list[_Strip]) -> None:
        """Add the tile's products to the totals that start at `column`."""
        call, decoder, pitches, lanes = self.call, self.decoder, self.pitches, self.lanes
        real, width = float_type(decoder.instruction.accumulator), lanes * len(runs)
        totals = [
            call.totals + (r * pitches.totals + column * real.size) for r in range(len(self.a_rows))
        ]
        for row, offset in product(totals, range(0, width * real.size, 64)):
            (row + offset).prefetch()
        line = Variable(call.block_scales)
        with call.segments() as (start, stop, a_scales, b_scales):
            sums = self._zeros(real, runs)
            with scale_blocks(decoder, pitches, line, start, stop) as block:
                scales = [line.value + run.first * decoder.scale_size for run in runs]
                if decoder.scale:
                    for at in scales:
                        (at + 2 * pitches.block_scales).prefetch()
                        (at + width * decoder.scale_size).prefetch(2)
                self._add_block(block, runs, scales, sums)
            keep = (call.resume | start).ne(0)
            for r, row in enumerate(totals):
                a_scale = (a_scales + 4 * r).load(F32).to(real)
                for p, run_sums in enumerate(sums):
                    b_scale = (b_scales + 4 * (column + p * lanes)).load(F32[lanes]).to(real)
                    at = row + p * lanes * real.size
                    total = select(keep, at.load(real[lanes]), 0.0)
                    at.store(multiply_add(self.target, run_sums[r].value * a_scale, b_scale, total))

    def _zeros(self, real: Type, runs: list[_Strip]) -> list[list[Variable]]:
        return [[self.f.variable(0, real[self.lanes]) for _ in self.a_rows] for _ in runs]

    def _add_block(
        self,
        block: tuple[Value, Value],
        runs: list[_Strip],
        scales: list[Value],
        sums: list[list[Variable]],
    ) -> None:
        """Add the products of a range of K, over which each run's scales stay the same."""
        target, decoder = self.target, self.decoder
        partials = self._zeros(F32, runs) if decoder.scales_sums else sums
        folded = [decoder.scales(target, at, self.lanes, of_sums=False) for at in scales]
        with self.f.loop(*block, decoder.step) as k:
            for step in range(0, decoder.step, decoder.group):
                for each in zip(runs, folded, partials, strict=True):
                    self._add_step(k, step, *each)
        for at, run_sums, run_partials in zip(scales, sums, partials, strict=True):
            if (scale := decoder.scales(target, at, self.lanes, of_sums=True)) is not None:
                for total, partial in zip(run_sums, run_partials, strict=True):
                    total.value = multiply_add(target, partial.value, scale, total.value)

    def _add_step(
        self, k: Value, step: int, run: _Strip, scales: Value | None, sums: list[Variable]
    ) -> None:
        """Add the products of one step of a panel, at `k + step`, to each row's sums."""
        target, decoder, instruction = self.target, self.decoder, self.decoder.instruction
        line = panel_width(target) * decoder.bits // 8
        address = run.codes + (k + step) * line
        if self.lanes == panel_width(target):
            # Once for each cache line, wherever the lines fall in the unrolled loop.
            for offset in range(-step * line % 64, decoder.group * line, 64):
                (address + (offset + _PREFETCH_AHEAD)).prefetch()
        for i, b in enumerate(decoder.read_scaled(target, address, self.lanes, scales)):
            along = (k + (step + i * instruction.group)) * instruction.operands.itemsize
            for a_row, partial in zip(self.a_rows, sums, strict=True):
                a = (a_row + along).load(instruction.lane)
                partial.value = instruction.accumulate(target, a, b, partial.value)


@routine
def dots(f: Function, target: Target, decoder: Decoder, mr: int, nr: int) -> None:
    """Multiply by the rows of an unpacked weight, mr x nr at a time, with K across the lanes."""
    call, instruction = _TileCall.of(f), decoder.instruction
    pitches, real = Pitches(call.pitches_at), float_type(instruction.accumulator)
    lanes = 2 * target.vector_bits // real.bits
    step = lanes * instruction.group
    a_rows = [call.a + r * pitches.a for r in range(mr)]
    block = pitches.block
    pairs = [(r, j) for j in range(nr) for r in range(mr)]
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
                    scales = coarse(lines[j], block, k, step) if decoder.scale else None
                    b = decoder.convert_scaled(target, codes, scales)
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
