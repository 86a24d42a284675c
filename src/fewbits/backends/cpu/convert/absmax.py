"""The largest magnitude in each block of a band of rows. Floats are compared as integers."""

from __future__ import annotations

from fewbits.backends.cpu import memory, scales
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, reduce, shuffle
from fewbits.backends.shared.types import I64, PTR, code_type, sint, uint
from fewbits.backends.shared.values import maximum, select
from fewbits.formats.dtypes import DType, Format, sign_bit, working_format

# Blocks too short to be worth a reduction each. A vector of them is reduced at once.
SHORT_BLOCKS = (16, 32, 64)
_PREFETCH_AHEAD = 2048  # bytes, measured on Ice Lake


@routine
def raise_peaks(f: Function, target: Target, dtype: DType, short_block: int | None) -> None:
    """Raise `peaks`, which are in the working format, by `count` columns from `start`."""
    strides_at, source, rows, start, count, block, finite_only, peaks = f.parameters(
        PTR, PTR, *[I64] * 5, PTR
    )
    strides = memory.Strides(strides_at)
    step = strides.column
    work = working_format(dtype)
    carrier = dtype if isinstance(dtype, Format) and dtype.bits >= 16 else work
    word, lanes = sint(carrier.bits), target.vector_bits // carrier.bits
    # One more in the exponent carries infinities and NaNs into the sign, so that they lose.
    bump = (finite_only << carrier.mantissa_bits).to(word)

    def sizes(codes: Value) -> Value:
        codes = codes if carrier == dtype else decode(target, codes, dtype, work)
        return (codes.view(word) & (sign_bit(carrier) - 1)) + bump

    def keep(number: Value, largest: Value) -> None:
        codes = (maximum(largest, bump) - bump).to(uint(carrier.bits))
        peak = decode(target, codes, carrier, work).view(sint(work.bits))
        at = peaks + number * work.itemsize
        at.store(maximum(at.load(peak.type), peak))

    done = f.value(0, I64)
    if short_block:
        group = short_block * target.vector_bits // work.bits
        done = select(step.eq(dtype.itemsize) & (start % short_block).eq(0), count & -group, 0)
        with f.loop(0, rows) as r, f.loop(0, done, group) as j:
            at = source + (r * strides.row + j * dtype.itemsize)
            offsets = range(0, group * dtype.itemsize, lanes * dtype.itemsize)
            vectors = [sizes((at + offset).load(code_type(dtype)[lanes])) for offset in offsets]
            keep(j // short_block, _lane_per_block(vectors, short_block, work.bits))
    with scales.blocks(block, start + done, count - done) as (number, first, stop):
        largest, wide = f.variable(0, word[2 * lanes]), code_type(dtype)[2 * lanes]
        with f.loop(0, rows) as r, f.loop(done + first, done + stop, 2 * lanes) as j:
            at = source + (r * strides.row + j * step)
            for offset in range(0, wide.size, 64):
                (at + (_PREFETCH_AHEAD + offset)).prefetch(2)
            codes = memory.load(at, wide, step, done + stop - j)
            largest.value = maximum(largest.value, sizes(codes))
        keep(done // (short_block or 1) + number, reduce(largest.value, maximum))


def _lane_per_block(vectors: list[Value], block: int, unit_bits: int) -> Value:
    """The maximum of each `block` lanes. Shuffles move whole units, which is cheaper."""
    word, lanes = vectors[0].type[1], vectors[0].type.lanes
    units = lanes * word.bits // unit_bits
    while len(vectors) > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        if block <= lanes:
            views = [[vector.view(uint(unit_bits)) for vector in pair] for pair in pairs]
            pairs = [
                (
                    shuffle(a, b, range(0, 2 * units, 2)).view(word),
                    shuffle(a, b, range(1, 2 * units, 2)).view(word),
                )
                for a, b in views
            ]
        vectors, block = [maximum(a, b) for a, b in pairs], block // 2
    (vector,) = vectors
    if units == lanes:
        return vector
    halves = vector.view(sint(unit_bits))
    return maximum(halves >> 16, halves << 16 >> 16).to(word)
