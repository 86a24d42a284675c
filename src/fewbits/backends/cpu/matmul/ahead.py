"""Rounding a product's input to int8 ahead of it, so that other products can use that too.

Left to itself, every task of a product rounds the rows that it needs. The bits are the same.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fewbits.arrays.buffers import contiguous
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function
from fewbits.backends.cpu.jit.record import Field, Nested, Record
from fewbits.backends.cpu.launch import launch
from fewbits.backends.cpu.matmul.driver import OperandBlock
from fewbits.backends.cpu.matmul.instructions import Instruction
from fewbits.backends.cpu.matmul.loops import Pitches
from fewbits.backends.cpu.matmul.parameters import launch_of
from fewbits.backends.cpu.matmul.stages import ROW_STEP
from fewbits.backends.cpu.matmul.strategy import choose
from fewbits.backends.shared.types import I64, PTR
from fewbits.backends.shared.values import minimum
from fewbits.formats.dtypes import UINT8
from fewbits.formats.packing import round_up
from fewbits.plan.blocks import Address, Block, rebound
from fewbits.plan.calls import Matmul
from fewbits.plan.launches import Allocate, Commands, Derive

_FEWEST_ROWS = 8  # that repay a launch of their own; measured on Zen 5


class _Parameters(Record):
    stage = Field(PTR)
    pitches = Nested(Pitches)  # `source` is that of the input, and `a` that of the result
    rows = Field()
    k = Field()


@routine
def round_ahead(f: Function, target: Target) -> None:
    """One tile's rows."""
    arguments, parameters, task, _ = f.parameters(PTR, PTR, I64, PTR)
    p, block = _Parameters(parameters), OperandBlock(f.stack(I64[OperandBlock.layout.size // 8]))
    pitches, first = p.pitches, task * p.pitches.mr
    rows, data = minimum(pitches.mr, p.rows - first), arguments.load(PTR)
    block.update(data=data + first * pitches.source, stride=pitches.source, rows=rows, kc=p.k)
    out = (arguments + 8).load(PTR) + first * pitches.a
    p.stage.call(block.address, pitches.address, out, pitches.a)


def prepare(dot: Instruction, call: Matmul, target: Target, arguments: Block) -> Commands:
    """For an oriented call whose input is in the slot "a"."""
    (strategy, mr, *_), a = choose(dot, call, target), call.a.codes
    stage, *others = strategy.a_stages
    if len(a.shape) > 2 or len(others) > 1 or a.shape[0] < _FEWEST_ROWS:
        own = launch_of(dot, call, target, arguments)
        return [replace(own, compile_too=(*own.compile_too, round_ahead(target)))]
    rows, k = a.shape
    pitch = round_up(math.ceil(round_up(k, ROW_STEP) * stage.size), 64) + stage.padding
    unused = dict.fromkeys(("segment", "source_size", "totals", "a_scales", "b_scales"), 0)
    pitches = Pitches.pack(source=a.strides[0], a=pitch, mr=mr, **unused)
    parameters = _Parameters.template(stage=stage.routine, pitches=pitches, rows=rows, k=k)
    slots, tasks = (Address("a"), Address("rounded")), -(-rows // mr)
    rounding = launch(round_ahead(target), tasks, slots, parameters, 0.3 * a.size)
    room = Allocate("rounded", contiguous(UINT8, (round_up(rows, mr), pitch)))
    product = launch_of(dot, call, target, rebound(arguments, {"a": "rounded"}), ready=pitch)
    return [Derive(room, "a", rounding), product]
