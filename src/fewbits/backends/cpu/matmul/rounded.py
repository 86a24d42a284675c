"""Products whose input is rounded to int8: the stage that rounds it, and the sums that use it.

A rounded row is a list of *runs*, each of 32 values or, if the weight's blocks are shorter, of 16:

    | codes, in the decoder's order | scale | correction | the sum of the rounded values |
      a byte each                     f32     i32          f32

A run's integer sum is exact. It then joins the output's float32 sum, in order, as

    sum += integer sum * (weight's scale * input's scale) + weight's offset * the input's sum
"""

from __future__ import annotations

import operator
from itertools import chain, islice

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, reduce, shuffle
from fewbits.backends.cpu.matmul.decoders import WholeBytes
from fewbits.backends.cpu.matmul.loops import TileSums
from fewbits.backends.cpu.matmul.stages import begin
from fewbits.backends.cpu.primitives import multiply_add
from fewbits.backends.shared.scaling import Affine
from fewbits.backends.shared.types import F32, I8, I32, code_type
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import FLOAT32, DType, max_code
from fewbits.plan.calls import Matmul

_SCALE, _CORRECTION, _SUM, TRAILER = 0, 4, 8, 12  # bytes after a run's codes
_MAGIC = 1.5 * 2.0**23  # adding it rounds to an integer, which is then in the low bits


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
    lanes, size = Matmul.ROUNDED_BLOCK, dtype.itemsize
    with f.loop(0, (rows + mr - 1) // mr * mr) as r:
        source_row, at = source + minimum(r, rows - 1) * stride, Variable(out + r * pitch)
        with f.loop(0, kc, lanes) as k:
            stored = memory.load(source_row + k * size, code_type(dtype)[lanes], size, kc - k)
            values = decode(target, stored, dtype, FLOAT32)
            absmax = reduce(values.view(I32) & 0x7FFFFFFF, maximum)
            scale = maximum(absmax.view(F32) / 127.0, FLOAT32.smallest_normal)
            scale = select(absmax > max_code(FLOAT32), float("nan"), scale)
            whole = (values / scale + _MAGIC).view(I32) - f.value(_MAGIC, F32).view(I32)
            codes = shuffle(small := whole.to(I8), small, order)
            for own, numbers in zip(codes.split(run), whole.split(run), strict=True):
                total, trailer = reduce(numbers, operator.add), at.value + run
                at.value.store(own)
                (trailer + _SCALE).store(scale * unit)
                (trailer + _CORRECTION).store(total * -bias)
                (trailer + _SUM).store(total.to(F32) * scale)
                at.value += run + TRAILER
    block.update(data=out, stride=pitch)


class RoundedSums(TileSums):
    """The sums of a tile whose rows `round_rows` has made."""

    decoder: WholeBytes

    def sum_segment(self, start: Value, stop: Value, sums: list[list[Variable]]) -> None:
        decoder, run, size = self.decoder, self.decoder.run, self.decoder.run + TRAILER
        with self.f.loop(start, stop, decoder.turn) as k:
            self.prefetch_scales(k)
            along = (k >> run.bit_length() - 1) * size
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
        offset = affine.offset if affine.zero_point is None else -affine.zero_point * affine.scale
        if offset is None:
            return total
        return multiply_add(self.target, offset, (trailer + _SUM).load(F32), total)
