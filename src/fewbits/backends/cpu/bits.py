"""Codes of fewer than 8 bits, packed into bytes from the least significant bit up.

        byte 2     byte 1     byte 0
4 bits  ffffeeee   ddddcccc   bbbbaaaa
6 bits  ddddddcc   ccccbbbb   bbaaaaaa
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.decode import bfloat16_codes, decode
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, ValueLike, Variable, shuffle
from fewbits.backends.cpu.primitives import float_lookup, has_nibble_lookup, nibble_lookup
from fewbits.backends.shared.types import F32, U8, U32, uint
from fewbits.backends.shared.values import by_bits, select
from fewbits.formats.dtypes import BFLOAT16, FLOAT32, DType, Format, Integer, holds, sign_bit
from fewbits.formats.elements import table
from fewbits.formats.packing import Bits


def byte_count(count: Value, bits: ValueLike) -> Value:
    return (count * bits + 7) >> 3


def unpack(stored: Value, bits: int) -> Value:
    """Spread packed codes out, one to each byte: `bbbbaaaa` becomes `0000bbbb 0000aaaa`."""
    codes = Bits(bits).codes_per(8)
    size = codes * bits // 8
    starts = range(0, stored.type.lanes, size)
    picks = (start + min(i, size - 1) for start in starts for i in range(codes))
    words, mask = shuffle(stored, stored, picks).view(uint(8 * codes)), (1 << bits) - 1
    fields = (words << (8 - bits) * i & mask << 8 * i for i in range(codes))
    joined: Value = reduce(operator.or_, fields)
    return joined.view(U8)


def pack(lanes: Value, bits: int) -> Value:
    """Pack codes that have a byte each: `0000bbbb 0000aaaa` becomes `bbbbaaaa`."""
    codes = Bits(bits).codes_per(8)
    words, mask = lanes.view(uint(8 * codes)), (1 << bits) - 1
    fields = (words >> (8 - bits) * i & mask << bits * i for i in range(codes))
    joined: Value = reduce(operator.or_, fields).view(U8)
    picks = (i for i in range(lanes.type.lanes) if i % codes < codes * bits // 8)
    return shuffle(joined, joined, picks)


def load(address: Value, bits: int, lanes: int, stride: ValueLike, count: Value) -> Value:
    """At least the first `count` of `lanes` codes, from bytes that are `stride` apart."""
    type = U8[max(lanes, 16) * bits // 8]  # one byte would be no vector
    return unpack(memory.load(address, type, stride, byte_count(count, bits)), bits).split(lanes)[0]


def store(address: Value, codes: Value, bits: int, stride: Value, count: Value) -> None:
    """Store the first `count` codes, and zeros up to the end of their last byte."""
    f, lanes, kept = address.f, codes.type.lanes, Variable(codes)
    with f.when(count < lanes, rare=True):
        kept.value = select(memory.first_lanes(count, lanes), codes, 0)
    memory.store(address, pack(kept.value, bits), stride, byte_count(count, bits))


def field(words: Sequence[Value], position: int, width: int) -> Value:
    """`width` bits from `position` on, in the low bits of each lane. Others may lie above them.

    A lane's bits run on from one of `words` into the same lane of the next.
    """
    index, shift = divmod(position, 32)
    low = words[index] >> shift
    return low | words[index + 1] << 32 - shift if shift + width > 32 else low


def in_bytes(words: Sequence[Value], bits: int) -> Iterator[Value]:
    """Packed codes in 32-bit lanes, four at a time with a byte each.

    Codes of 2 or 4 bits come as they lie, from the same place in each byte. Others come in order.
    """
    mask = (1 << bits) - 1
    if bits in (2, 4, 8):
        yield from (words[0] >> shift & mask * 0x01010101 for shift in range(0, 8, bits))
        return
    for position in range(0, 32 * len(words), 4 * bits):
        four = field(words, position, 4 * bits)  # two go to each half, and then one to each byte
        low = (1 << 2 * bits) - 1
        halves = four & low | four << 16 - 2 * bits & low << 16
        yield halves & mask * 0x00010001 | halves << 8 - bits & mask * 0x01000100


def translated(target: Target, codes: Value, table: list[int]) -> Value:
    """`table[code]` in each byte. The table of an integer needs no look-up."""
    if all((number ^ code ^ table[0]) % 256 == 0 for code, number in enumerate(table)):
        return codes ^ table[0]
    if not has_nibble_lookup(target):
        return by_bits([codes.constant(number) for number in table], codes)
    nibbles, parts = codes if len(table) <= 16 else codes & 15, range(0, len(table), 16)
    looked_up = [nibble_lookup(target, (table[i : i + 16] * 8)[:16], nibbles) for i in parts]
    return by_bits(looked_up, codes, first_bit=4)


def decode_words(target: Target, words: Sequence[Value], dtype: DType) -> Iterator[Value]:
    """Decode packed codes in 32-bit lanes: yield every lane's first code, then its second, ..."""
    values, bits, is_wide = table(dtype), dtype.bits, target.vector_bits == 512
    is_table = not isinstance(dtype, Integer)
    if (
        is_table
        and bits == 4
        and not is_wide
        and has_nibble_lookup(target)
        and holds(BFLOAT16, dtype)
    ):
        yield from _by_byte_tables(target, words[0], dtype)
        return
    for position in range(0, 32 * len(words), bits):
        codes = field(words, position, bits)  # the look-ups ignore the bits above the code
        if is_wide and bits <= 5:
            yield float_lookup(target, values, codes)
        elif is_wide and bits == 6 and isinstance(dtype, Format) and dtype.has_negative_zero:
            sizes = float_lookup(target, values[:32], codes).view(U32)
            yield (sizes | codes << 32 - bits & sign_bit(FLOAT32)).view(F32)
        else:
            yield decode(target, codes & (1 << bits) - 1, dtype, FLOAT32)


def _by_byte_tables(target: Target, words: Value, dtype: DType) -> Iterator[Value]:
    """Decode 4-bit codes by looking up both bytes of a bfloat16, within 128-bit halves."""
    codes, size = bfloat16_codes(dtype), words.type.size
    # Gather the lanes' lower halves before their upper ones, so that interleaving puts them back.
    order = (i & -16 | (i & 6) << 1 | (i & 8) >> 2 | i & 1 for i in range(size))
    stored = shuffle(words.view(U8), words.view(U8), order)
    tables = [[code >> shift & 0xFF for code in codes] for shift in (0, 8)]  # low and high bytes
    halves = [[nibble_lookup(target, t, x & 15) for t in tables] for x in (stored, stored >> 4)]
    for upper in (0, 8):
        picks = [(i & -16) + upper + i % 16 // 2 + i % 2 * size for i in range(size)]
        even, odd = (shuffle(low, high, picks).view(U32) for low, high in halves)
        for value in (even << 16, odd << 16, even & 0xFFFF0000, odd & 0xFFFF0000):
            yield value.view(F32)
