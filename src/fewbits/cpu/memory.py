"""Vector loads and stores of any stride and length, which touch no byte outside their lanes.

A strided or short vector passes through the stack, so tails share the arithmetic of the body.
"""

from __future__ import annotations

from fewbits.formats import DType, Format
from fewbits.jit.ir import Operand, Value, Variable
from fewbits.jit.record import Field, Record
from fewbits.lanes.types import I32, I64, Type, uint
from fewbits.lanes.values import minimum, select


class Strides(Record):
    """Bytes between the rows and the columns of a matrix."""

    row = Field()
    column = Field()


def strides_of(strides: tuple[int, ...]) -> bytes:
    return Strides.pack(row=strides[-2], column=strides[-1])


def _is_plain(type: Type, stride: Value, count: Value) -> Value:
    return (count >= type.lanes) & stride.eq(type[1].size)


def load(address: Value, type: Type, stride: Operand, count: Value) -> Value:
    """Up to `count` lanes, `stride` bytes apart. The others are zero."""
    f, source = address.f, Variable(address)
    stride = f.value(stride, I64)
    with f.when(~_is_plain(type, stride, count), rare=True):
        staging = source.value = f.stack(type)
        staging.store(f.value(0, type))
        with f.loop(0, minimum(count, type.lanes)) as i:
            (staging + i * type[1].size).store((address + i * stride).load(type[1]))
    return source.value.load(type)


def store(address: Value, vector: Value, stride: Value, count: Value) -> None:
    """The first `count` lanes, `stride` bytes apart."""
    f, type = address.f, vector.type
    plain, staging = _is_plain(type, stride, count), f.stack(type)
    select(plain, address, staging).store(vector)
    with f.when(~plain, rare=True), f.loop(0, minimum(count, type.lanes)) as i:
        (address + i * stride).store((staging + i * type[1].size).load(type[1]))


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    return count.f.vector(I32, range(lanes)) < minimum(count, lanes).to(I32)


def note_nan(lost: Variable, count: Value, values: Value, dtype: DType) -> None:
    """Set `lost` if one of the first `count` lanes is a NaN that `dtype` cannot hold."""
    if isinstance(dtype, Format) and not dtype.has_nan and values.type.kind == "float":
        lanes = values.type.lanes
        nans = values.ne(values) & first_lanes(count, lanes)
        lost.value |= nans.view(uint(lanes)).ne(0).to(I64)
