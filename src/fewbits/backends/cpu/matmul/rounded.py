"""Products whose input is rounded to int8: the stage that rounds it, and the sums that use it.

A rounded row is a list of *runs*, each of 32 values or, if the weight's blocks are shorter, of 16:

    | codes, in the decoder's order | scale | correction | the sum of the rounded values | unused |
      a byte each                     f32     i32          f32                             4 bytes

A run's integer sum is exact. It then joins the output's float32 sum, in order, as

    sum += integer sum * (weight's scale * input's scale) + weight's offset * the input's sum
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from itertools import chain, islice

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.decode import Vectors, decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, interleave, reduce_each, shuffle
from fewbits.backends.cpu.matmul.decoders import WholeBytes
from fewbits.backends.cpu.matmul.loops import TileSums, lines_of
from fewbits.backends.cpu.matmul.stages import begin
from fewbits.backends.cpu.primitives import multiply_add
from fewbits.backends.shared.scaling import Affine
from fewbits.backends.shared.types import F32, I8, I32, code_type
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import FLOAT32, DType, max_code
from fewbits.plan.calls import Matmul

_SCALE, _CORRECTION, _SUM, TRAILER = 0, 4, 8, 16  # bytes after a run's codes
_MAGIC = 1.5 * 2.0**23  # adding it rounds to an integer, which is then in the low bits


class _Folded:
    """Room for a register of each of a vector of blocks, whose lanes are yet to be combined."""

    def __init__(self, f: Function, side: int) -> None:
        self.type, self.room = I32[side], f.stack(I32[side * side])
        self.room.store(f.value(0, I32[side * side]))

    def put(self, i: Value, block: Value, combine: Callable[[Value, Value], Value]) -> None:
        (self.room + i * self.type.size).store(
            functools.reduce(combine, block.split(self.type.lanes))
        )

    def each(self, combine: Callable[[Value, Value], Value]) -> Value:
        offsets = range(0, self.type.lanes * self.type.size, self.type.size)
        return reduce_each([(self.room + offset).load(self.type) for offset in offsets], combine)


@routine
def round_rows(
    f: Function,
    target: Target,
    dtype: DType,
    run: int,
    order: tuple[int, ...],
    bias: int,
    unit: float,
) -> None:
    """Round the contiguous rows of `a`, repeating the last one to fill a tile.

    The scale that is stored includes the `unit` of the weight's whole numbers.
    """
    block, pitches, out, pitch = begin(f)
    source, stride, rows, kc, mr = block.data, block.stride, block.rows, block.kc, pitches.mr
    length, size, side = Matmul.ROUNDED_BLOCK, dtype.itemsize, target.vector_bits // 32
    # A vector of blocks is taken at once, so that their maxima and sums are found together.
    runs, step = length // run, run + TRAILER
    values, scales = f.stack(F32[side * length]), f.stack(F32[side])
    folded = [_Folded(f, side) for _ in range(runs)]
    with f.loop(0, (rows + mr - 1) // mr * mr) as r, f.loop(0, kc, side * length) as first:
        start = source + (minimum(r, rows - 1) * stride + first * size)
        blocks = minimum((kc - first + (length - 1)) // length, side)
        line = out + (r * pitch + first // run * step)
        with f.loop(0, blocks) as i:
            type, count = code_type(dtype)[length], kc - first - i * length
            x = decode(
                target, memory.load(start + i * length * size, type, size, count), dtype, FLOAT32
            )
            (values + i * x.type.size).store(x)
            folded[0].put(i, x.view(I32) & 0x7FFFFFFF, maximum)
        absmax = folded[0].each(maximum)
        scale = maximum(absmax.view(F32) / 127.0, FLOAT32.smallest_normal)
        scales.store(scale := select(absmax > max_code(FLOAT32), math.nan, scale))
        with f.loop(0, blocks) as i:
            quotients = (values + i * 4 * length).load(F32[length]) / (scales + 4 * i).load(F32)
            whole = (quotients + _MAGIC).view(I32) - f.value(_MAGIC, F32).view(I32)
            codes = Vectors(target).saturate_to_bytes(whole, I8)
            for j, own in enumerate(shuffle(codes, codes, order).split(run)):
                (line + (i * runs + j) * step).store(own)
                folded[j].put(i, whole.split(run)[j], operator.add)
        for j, totals in enumerate(each.each(operator.add) for each in folded):
            fields = [(scale * unit).view(I32), totals * -bias, (totals.to(F32) * scale).view(I32)]
            pairs = interleave(fields[0], fields[2]), interleave(fields[1], fields[1])
            (trailers := f.stack(I32[4 * side])).store(interleave(*pairs))
            with f.loop(0, blocks) as i:
                (line + ((i * runs + j) * step + run)).store((trailers + TRAILER * i).load(I32[4]))
    block.update(data=out, stride=pitch)


@routine
def decode_affines(f: Function, target: Target, decoder: WholeBytes) -> None:
    """Turn the weight's grids into panels of those that `decoder.decoded` reads."""
    block, _, out, pitch = begin(f)
    width, count, length = decoder.panels.width, len(decoder.decoded.grids), decoder.blocks[0]
    blocks = (block.kc + (length - 1)) // length
    starts = [out + i * blocks * (4 * width) for i in range(count)]
    with f.loop(0, block.rows, width) as column, f.loop(0, blocks) as i:
        lines = lines_of(decoder, block.block_scales[0].address, column)
        scale, _, offset = decoder.affine(lines, i * length, width)
        for start, values in zip(starts, (scale, offset), strict=False):
            assert values is not None
            (start + (column * pitch + i * (4 * width))).store(values)
    for located, start in zip(block.block_scales, starts, strict=False):
        located.update(data=start, stride=pitch)


class RoundedSums(TileSums):
    """The sums of a tile whose rows `round_rows` has made."""

    decoder: WholeBytes
    ahead = 4096  # measured on Zen 5

    def sum_segment(self, start: Value, stop: Value, sums: list[list[Variable]]) -> None:
        decoder, run, size = self.decoder, self.decoder.run, self.decoder.run + TRAILER
        with self.f.loop(start, stop, decoder.turn) as k:
            self.prefetch_scales(k)
            along = self._along(k)
            for outputs, own in zip(self.runs, sums, strict=True):
                places = (
                    self.step_at(outputs, k, i) for i in range(0, decoder.turn, decoder.group)
                )
                weights = chain.from_iterable(decoder.read(at, self.lanes) for at in places)
                for i in range(decoder.turn // run):
                    rows = [row + (along + i * size) for row in self.a_rows]
                    starts = [self._start(row + run) for row in rows]
                    some = islice(weights, run // 4)
                    exact = decoder.instruction.sums(
                        self.target, some, decoder.spread, rows, starts
                    )
                    affine = None
                    if decoder.grids:
                        place = minimum(k + i * run, stop - 1) if i else k
                        affine = decoder.affine(outputs.lines, place, self.lanes)
                    for total, integers, row in zip(own, exact, rows, strict=True):
                        total.value = self._joined(total.value, integers, affine, row + run)

    def _along(self, k: Value) -> Value:
        """How many bytes into a rounded row the run at `k` starts."""
        run = self.decoder.run
        return (k >> run.bit_length() - 1) * (run + TRAILER)

    def _start(self, trailer: Value) -> Value:
        if not self.decoder.bias:
            return self.f.value(0, I32[self.lanes])
        return (trailer + _CORRECTION).load(I32).splat(self.lanes)

    def _joined(
        self, total: Value, integers: Value, affine: Affine[Value] | None, trailer: Value
    ) -> Value:
        scale = (trailer + _SCALE).load(F32)
        if affine is None:
            return multiply_add(self.target, integers.to(F32), scale, total)
        total = multiply_add(self.target, integers.to(F32), affine.scale * scale, total)
        if affine.offset is None:
            return total
        return multiply_add(self.target, affine.offset, (trailer + _SUM).load(F32), total)
