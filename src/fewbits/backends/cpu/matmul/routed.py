"""The grouped product of a mixture of experts, in which each row chooses its weight.

A task has one expert and some of its outputs. It gathers the rows that chose that expert, runs a
task of the ordinary product on them, and scatters the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from fewbits.arrays.buffers import Buffer, as_buffer
from fewbits.arrays.devices import Device
from fewbits.arrays.operands import OperandData
from fewbits.backends.cpu import memory
from fewbits.backends.cpu.jit.compiler import Routine, Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value
from fewbits.backends.cpu.jit.record import Field, Nested, Record
from fewbits.backends.cpu.jit.scheduler import JobHeader
from fewbits.backends.cpu.launch import CpuLaunch, launch
from fewbits.backends.cpu.matmul import kernels
from fewbits.backends.cpu.matmul.driver import MatmulArguments
from fewbits.backends.cpu.memory import Strides, strides_of
from fewbits.backends.cpu.tiling import TilingHeader
from fewbits.backends.shared.types import I64, PTR, U8
from fewbits.backends.shared.values import minimum
from fewbits.formats.packing import round_up
from fewbits.plan.blocks import Address, packer
from fewbits.plan.calls import Matmul, Routed
from fewbits.plan.dispatch import Kernel
from fewbits.plan.launches import Commands


class _Parameters(Record):
    """Followed by the product's own: a `JobHeader`, and parameters that end in a `TilingHeader`."""

    product = Field(PTR)
    size = Field()  # of what follows
    experts = Field()
    tokens = Field()
    choices = Field()  # for each token
    a = Nested(Strides)  # between tokens, and between their choices
    chosen = Nested(Strides)
    row_size = Field()  # bytes in a row of `a`
    item_size = Field()  # and in one output
    # Where these are in scratch, which starts with a copy of the product's parameters:
    places_at = Field()  # the number of each gathered row
    rows_at = Field()
    results_at = Field()
    rest_at = Field()


@routine
def routed(f: Function, target: Target) -> None:
    arguments, parameters, task, scratch = f.parameters(PTR, PTR, I64, PTR)
    a, choices, out, experts = ((arguments + 8 * i).load(PTR) for i in range(4))
    p, size = _Parameters(parameters), MatmulArguments.layout.size
    given, own = (TilingHeader(x + (p.size - TilingHeader.layout.size)) for x in (p.end, scratch))
    expert, part = task % p.experts, task // p.experts
    first, width = part * given.tile_columns, given.columns * p.item_size
    places, rows, results = (scratch + at for at in (p.places_at, p.rows_at, p.results_at))
    inner, count = MatmulArguments(f.stack(U8[size])), f.variable(0)

    def multiply() -> None:
        memory.copy(scratch, p.end, U8, 1, p.size)
        own.update(rows=count.value)
        inner.address.store((experts + expert * size).load(U8[size]))
        inner.update(a=rows, out=results)
        p.product.call(inner.address, JobHeader(scratch).end, part, scratch + p.rest_at)
        start = first * p.item_size
        length = minimum(given.tile_columns * p.item_size, width - start)
        with f.loop(0, count.value) as i:
            row = out + (places + 8 * i).load(I64) * width
            memory.copy(row + start, results + (i * width + start), U8, 1, length)
        count.value = f.value(0, I64)

    def at(base: Value, strides: Strides) -> Value:
        return base + (t * strides.row + j * strides.column)

    with f.loop(0, p.tokens) as t, f.loop(0, p.choices) as j:
        choice = at(choices, p.chosen).load(I64)
        with f.when((choice < 0) | (choice >= p.experts), rare=True):
            f.exit(1)
        with f.when(choice.eq(expert)):
            memory.copy(rows + count.value * p.row_size, at(a, p.a), U8, 1, p.row_size)
            (places + 8 * count.value).store(t * p.choices + j)
            count.value += 1
        is_last = (t * p.choices + j + 1).eq(p.tokens * p.choices)
        with f.when(count.value.eq(given.tile_rows) | is_last & (count.value > 0)):
            multiply()


def addresses_of(product: Matmul, experts: Sequence[OperandData]) -> Buffer:
    """What the slot "experts" holds: each expert's `MatmulArguments`, less the input and result."""
    pack, nowhere = (
        packer(kernels.arguments_of(product, "a", "b")),
        experts[0].codes._replace(address=0),
    )
    each = (pack({"a": nowhere, "out": nowhere, "scale": 1.0, **x.slots("b")}) for x in experts)
    return as_buffer("experts", np.frombuffer(b"".join(each), np.uint8))


def _prepare(call: Routed, product: CpuLaunch) -> Commands:
    own = bytes(JobHeader.layout.size) + packer(product.parameters)({})
    _, columns, most, tile_columns, _ = TilingHeader.layout.unpack(own[-TilingHeader.layout.size :])
    row_size, item_size = call.a.shape[-1] * call.a.dtype.itemsize, call.out.dtype.itemsize
    sizes = len(own), 8 * most, most * row_size, most * columns * item_size
    places_at, rows_at, results_at, rest_at = accumulate(round_up(n, 64) for n in sizes)
    parameters = _Parameters.template(
        product=product.routine,
        size=len(own),
        experts=call.experts,
        tokens=call.choices.shape[0],
        choices=call.choices.shape[1],
        a=strides_of(call.a.strides[:2]),
        chosen=strides_of(call.choices.strides),
        row_size=row_size,
        item_size=item_size,
        places_at=places_at,
        rows_at=rows_at,
        results_at=results_at,
        rest_at=rest_at,
    )
    tasks = call.experts * -(-columns // tile_columns)
    cost = product.nanoseconds * -(-call.choices.size // call.product.out.shape[0])
    arguments = tuple(map(Address, ("a", "choices", "out", "experts")))
    task, scratch = routed(product.routine.target), rest_at + product.scratch_size
    whole = launch(task, tasks, arguments, (*parameters, own), cost, scratch)
    callees = (word for word in product.parameters if isinstance(word, Routine))
    return [replace(whole, compile_too=(*callees, *product.compile_too))]


def _around(kernel: Kernel[Matmul]) -> Kernel[Routed]:
    def prepare(call: Routed, device: Device) -> Commands:
        (product,) = kernel.prepare(call.product, device)
        assert isinstance(product, CpuLaunch)
        return _prepare(call, product)

    return Kernel(
        kernel.name,
        lambda call, device: kernel.refuses(call.product, device),
        prepare,
        lambda call, device: kernel.summarize(call.product, device),
        lambda call, device: kernel.is_foreign(call.product, device),
    )


KERNELS = list(map(_around, kernels.KERNELS))
