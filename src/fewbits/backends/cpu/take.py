"""Copying the rows that a list of indices names, as an embedding does, or the columns."""

from __future__ import annotations

from fewbits.backends.cpu import memory, tiers
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.launch import launch
from fewbits.backends.shared.types import I64, PTR, U32, sint, uint
from fewbits.backends.shared.values import minimum
from fewbits.plan.blocks import Address
from fewbits.plan.calls import Take, TakeColumns
from fewbits.plan.launches import Commands

_ROWS = 16  # in a task


class _Parameters(Record):
    rows = Field()  # these six are the `Table`'s
    height = Field()
    width = Field()
    panel = Field()
    lane = Field()
    step = Field()
    count = Field()  # of indices
    spacing = Field()  # bytes between them
    length = Field()  # entries in a row


@routine
def take(f: Function, target: Target, index_bits: int, entry_bits: int) -> None:
    arguments, parameters, task, _ = f.parameters(PTR, PTR, I64, PTR)
    table, indices, out = ((arguments + 8 * i).load(PTR) for i in range(3))
    p, entry = _Parameters(parameters), uint(entry_bits)
    with f.loop(task * _ROWS, minimum((task + 1) * _ROWS, p.count)) as i:
        index = (indices + i * p.spacing).load(sint(index_bits)).to(I64)
        with f.when((index < 0) | (index >= p.rows), rare=True):
            f.exit(1)
        row = index // p.height
        source = table + (row // p.width * p.panel + row % p.width * p.lane)
        memory.copy(out + i * p.length * entry.size, source, entry, p.step, p.length)


def _prepare(call: Take, target: Target) -> Commands:
    (count, length), (spacing,) = call.out.shape, call.indices.strides
    sizes = _Parameters.pack(**call.table._asdict(), count=count, spacing=spacing, length=length)
    task = take(target, call.indices.dtype.bits, call.out.dtype.bits)
    arguments = tuple(map(Address, ("table", "indices", "out")))
    return [launch(task, -(-count // _ROWS), arguments, (sizes,), call.work)]


class _Columns(Record):
    length = Field()
    row_stride = Field()  # of the source
    stride = Field()


@routine
def take_columns(f: Function, target: Target, entry_bits: int) -> None:
    arguments, parameters, row, _ = f.parameters(PTR, PTR, I64, PTR)
    source, order, out = ((arguments + 8 * i).load(PTR) for i in range(3))
    p, entry = _Columns(parameters), uint(entry_bits)
    source, out = source + row * p.row_stride, out + row * p.length * entry.size
    length, stride = p.length, p.stride
    with f.loop(0, length) as j:
        column = (order + j * U32.size).load(U32).to(I64)
        with f.when(column >= length, rare=True):
            f.exit(1)
        (out + j * entry.size).store((source + column * stride).load(entry))


def _prepare_columns(call: TakeColumns, target: Target) -> Commands:
    (rows, length), (row_stride, stride) = call.out.shape, call.source.strides
    sizes = _Columns.pack(length=length, row_stride=row_stride, stride=stride)
    arguments = tuple(map(Address, ("source", "order", "out")))
    return [launch(take_columns(target, call.out.dtype.bits), rows, arguments, (sizes,), call.work)]


KERNELS, COLUMN_KERNELS = tiers.kernels(_prepare), tiers.kernels(_prepare_columns)
