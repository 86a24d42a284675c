"""Vector loads and stores of any stride and length, which touch no byte outside their lanes.

A strided or short vector is masked, or passes through the stack, so tails share the arithmetic of
the body.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from fewbits.backends.cpu.jit.ir import Function, Value, ValueLike, Variable
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.shared.types import I32, I64, MASK, U32, Type, uint
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import DType, Format


class Strides(Record):
    """Bytes between the rows and the columns of a matrix."""

    row = Field()
    column = Field()


def strides_of(strides: Sequence[int]) -> bytes:
    return Strides.pack(row=strides[-2], column=strides[-1])


def _is_plain(type: Type, stride: Value, count: Value) -> Value:
    return (count >= type.lanes) & stride.eq(type[1].size)


def _can_mask(f: Function, type: Type) -> bool:
    return f.mask_bits == 8 and 4 <= type.lanes <= 64 and type.lanes.bit_count() == 1


def _mask(count: Value, lanes: int) -> Value:
    """The mask that `first_lanes` gives, made from an integer's bits, as AVX-512 holds masks."""
    bits = select(count < lanes, (1 << maximum(count, 0)) - 1, -1)
    return bits.to(uint(lanes)).view(MASK)


def _short_load(address: Value, type: Type, count: Value) -> Value | None:
    """A masked load of the first `count` contiguous lanes, or None if the target has none."""
    f, words = address.f, type.size // 4
    if _can_mask(f, type):
        return address.load_where(_mask(count, type.lanes), type)
    if f.mask_bits != 32 or words < 4 or words.bit_count() != 1:
        return None
    size = maximum(count, 0) * type[1].size
    whole = address.load_where(first_lanes(size >> 2, words), U32[words])
    if type.bits >= 32:
        return whole
    last = f.variable(0)  # the bytes of a word that is cut short
    with f.loop(size & -4, size, type[1].size) as i:
        last.value |= (address + i).load(uint(type.bits)).to(I64) << 8 * (i & 3)
    return select(f.vector(I32, range(words)).eq((size >> 2).to(I32)), last.value.to(U32), whole)


def load(address: Value, type: Type, stride: ValueLike, count: Value) -> Value:
    """Up to `count` lanes, `stride` bytes apart. The others are zero."""
    f, source = address.f, Variable(address)
    stride = f.value(stride, I64)
    with f.when(~_is_plain(type, stride, count), rare=True):
        staging = source.value = f.stack(type)
        with f.when(is_dense := stride.eq(type[1].size)):
            if (short := _short_load(address, type, count)) is not None:
                staging.store(short)
        with f.when(~is_dense | (short is None)):
            staging.store(f.value(0, type))
            with f.loop(0, minimum(count, type.lanes)) as i:
                (staging + i * type[1].size).store((address + i * stride).load(type[1]))
    return source.value.load(type)


def store(address: Value, vector: Value, stride: Value, count: Value) -> None:
    """The first `count` lanes, `stride` bytes apart."""
    f, type = address.f, vector.type
    plain, staging, masks = _is_plain(type, stride, count), f.stack(type), _can_mask(f, type)
    select(plain, address, staging).store(vector)
    with f.when(~plain, rare=True):
        is_dense = stride.eq(type[1].size) & masks
        if masks:
            with f.when(is_dense):
                address.store_where(_mask(count, type.lanes), vector)
        with f.when(~is_dense), f.loop(0, minimum(count, type.lanes)) as i:
            (address + i * stride).store((staging + i * type[1].size).load(type[1]))


def prefetch(address: Value, size: int, level: Literal[1, 2] = 1) -> None:
    """Ask for `size` bytes, which may lie anywhere, in the L1 or L2 cache."""
    for offset in range(0, size, 64):
        (address + offset).prefetch(level)


def copy(out: Value, source: Value, type: Type, stride: ValueLike, count: Value) -> None:
    """Bring `count` elements that are `stride` bytes apart side by side."""
    f, lanes = out.f, 64 // type.size
    with f.loop(0, count, lanes) as i:
        some = load(source + i * stride, type[lanes], stride, count - i)
        store(out + i * type.size, some, f.value(type.size, I64), count - i)


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    return count.f.vector(I32, range(lanes)) < minimum(count, lanes).to(I32)


def note_nan(lost: Variable, count: Value, values: Value, dtype: DType) -> None:
    """Set `lost` if one of the first `count` lanes is a NaN that `dtype` cannot hold."""
    if isinstance(dtype, Format) and not dtype.has_nan and values.type.kind == "float":
        lanes = values.type.lanes
        nans = values.ne(values) & first_lanes(count, lanes)
        lost.value |= nans.view(uint(lanes)).ne(0).to(I64)
