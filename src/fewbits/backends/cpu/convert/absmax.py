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
def update_absmax(f: Function, target: Target, dtype: DType, short_block: int | None) -> None:
    """Fold `count` columns from `start` into `absmax`: one number per block, in working format."""
    types = PTR, PTR, I64, I64, I64, I64, I64, PTR
    strides_at, source, rows, start, count, block, finite_only, absmax = f.parameters(*types)
    strides = memory.Strides(strides_at)
    step = strides.column
    work = working_format(dtype)
    carrier = dtype if isinstance(dtype, Format) and dtype.bits >= 16 else work
    word, lanes = sint(carrier.bits), target.vector_bits // carrier.bits
    # Adding 1 to the exponent carries infinities and NaNs into the sign bit, so they compare low.
    bump = (finite_only << carrier.mantissa_bits).to(word)

    def magnitudes(codes: Value) -> Value:
        codes = codes if carrier == dtype else decode(target, codes, dtype, work)
        return (codes.view(word) & (sign_bit(carrier) - 1)) + bump

    def update(number: Value, largest: Value) -> None:
        codes = (maximum(largest, bump) - bump).to(uint(carrier.bits))
        widened = decode(target, codes, carrier, work).view(sint(work.bits))
        at = absmax + number * work.itemsize
        at.store(maximum(at.load(widened.type), widened))

    done = f.value(0, I64)
    if short_block:
        group = short_block * target.vector_bits // work.bits
        done = select(step.eq(dtype.itemsize) & (start % short_block).eq(0), count & -group, 0)
        with f.loop(0, rows) as r, f.loop(0, done, group) as j:
            at = source + (r * strides.row + j * dtype.itemsize)
            offsets = range(0, group * dtype.itemsize, lanes * dtype.itemsize)
            type = code_type(dtype)[lanes]
            vectors = [magnitudes((at + offset).load(type)) for offset in offsets]
            update(j // short_block, _lane_per_block(vectors, short_block, work.bits))
    with scales.blocks(block, start + done, count - done) as (number, first, stop):
        largest, wide = f.variable(0, word[2 * lanes]), code_type(dtype)[2 * lanes]
        with f.loop(0, rows) as r, f.loop(done + first, done + stop, 2 * lanes) as j:
            at = source + (r * strides.row + j * step)
            memory.prefetch(at + _PREFETCH_AHEAD, wide.size, 2)
            codes = memory.load(at, wide, step, done + stop - j)
            largest.value = maximum(largest.value, magnitudes(codes))
        update(done // (short_block or 1) + number, reduce(largest.value, maximum))


def _lane_per_block(vectors: list[Value], block: int, unit_bits: int) -> Value:
    """The maximum of each `block` lanes. Shuffles move whole units, which is cheaper."""
    word, lanes = vectors[0].type[1], vectors[0].type.lanes
    units = lanes * word.bits // unit_bits
    even, odd = range(0, 2 * units, 2), range(1, 2 * units, 2)
    while len(vectors) > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        if block <= lanes:
            views = [(a.view(uint(unit_bits)), b.view(uint(unit_bits))) for a, b in pairs]
            pairs = [(shuffle(*v, even).view(word), shuffle(*v, odd).view(word)) for v in views]
        vectors, block = [maximum(a, b) for a, b in pairs], block // 2
    (vector,) = vectors
    if units == lanes:
        return vector
    halves = vector.view(sint(unit_bits))
    return maximum(halves >> 16, halves << 16 >> 16).to(word)
