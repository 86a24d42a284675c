"""Codes of 4 and 6 bits, packed into bytes from the least significant bit up.

        byte 2     byte 1     byte 0
4 bits  ffffeeee   ddddcccc   bbbbaaaa
6 bits  ddddddcc   ccccbbbb   bbaaaaaa
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.decode import bfloat16_code, decode, table_of
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, ValueLike, Variable, shuffle
from fewbits.backends.cpu.primitives import float_lookup, has_nibble_lookup, nibble_lookup
from fewbits.backends.shared.types import F32, U8, U32, uint
from fewbits.backends.shared.values import select
from fewbits.formats.dtypes import FLOAT32, Format, sign_bit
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
    stored = memory.load(address, U8[lanes * bits // 8], stride, byte_count(count, bits))
    return unpack(stored, bits)


def store(address: Value, codes: Value, bits: int, stride: Value, count: Value) -> None:
    """Store the first `count` codes, and zeros up to the end of their last byte."""
    f, lanes, kept = address.f, codes.type.lanes, Variable(codes)
    with f.when(count < lanes, rare=True):
        kept.value = select(memory.first_lanes(count, lanes), codes, 0)
    memory.store(address, pack(kept.value, bits), stride, byte_count(count, bits))


def decode_words(target: Target, words: Sequence[Value], fmt: Format) -> Iterator[Value]:
    """Decode packed codes in 32-bit lanes: yield every lane's first code, then its second, ...

    A lane's bits run on from one of `words` into the same lane of the next.
    """
    if has_nibble_lookup(target) and fmt.bits == 4:
        yield from _by_byte_tables(target, words[0], fmt)
        return
    for position in range(0, 32 * len(words), fmt.bits):
        index, shift = divmod(position, 32)
        codes = words[index] >> shift  # the look-ups ignore the bits above the code
        if shift + fmt.bits > 32:
            codes |= words[index + 1] << 32 - shift
        if target.vector_bits < 512:
            yield decode(target, codes & (1 << fmt.bits) - 1, fmt, FLOAT32)
        elif fmt.bits == 4:
            yield float_lookup(table_of(fmt, 16), codes)
        else:
            sizes = float_lookup(table_of(fmt, sign_bit(fmt)), codes).view(U32)
            yield (sizes | codes << 32 - fmt.bits & sign_bit(FLOAT32)).view(F32)


def _by_byte_tables(target: Target, words: Value, fmt: Format) -> Iterator[Value]:
    """Decode 4-bit codes by looking up both bytes of a bfloat16, within 128-bit halves."""
    table, size = [bfloat16_code(code, fmt) for code in range(16)], words.type.size
    # Gather the lanes' lower halves before their upper ones, so that interleaving puts them back.
    order = (i & -16 | (i & 6) << 1 | (i & 8) >> 2 | i & 1 for i in range(size))
    stored = shuffle(words.view(U8), words.view(U8), order)
    tables = [[code >> shift & 0xFF for code in table] for shift in (0, 8)]  # low and high bytes
    halves = [[nibble_lookup(target, t, x & 15) for t in tables] for x in (stored, stored >> 4)]
    for upper in (0, 8):
        picks = [(i & -16) + upper + i % 16 // 2 + i % 2 * size for i in range(size)]
        even, odd = (shuffle(low, high, picks).view(U32) for low, high in halves)
        for value in (even << 16, odd << 16, even & 0xFFFF0000, odd & 0xFFFF0000):
            yield value.view(F32)
