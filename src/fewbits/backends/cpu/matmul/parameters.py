"""Fitting a strategy to one shape: the block sizes, the tasks, and the bytes that each reads."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from dataclasses import replace

from fewbits.arrays.operands import Grid, Operand
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.pool import threads_for
from fewbits.backends.cpu.launch import CpuLaunch, launch
from fewbits.backends.cpu.matmul import driver
from fewbits.backends.cpu.matmul.epilogue import epilogue
from fewbits.backends.cpu.matmul.instructions import Instruction
from fewbits.backends.cpu.matmul.loops import Pitches
from fewbits.backends.cpu.matmul.stages import ROW_STEP
from fewbits.backends.cpu.matmul.strategy import Stage, choose
from fewbits.backends.cpu.memory import strides_of
from fewbits.backends.cpu.scales import GridAxes, GridAxis, Grids
from fewbits.backends.cpu.tiling import Tiling
from fewbits.formats.packing import round_up
from fewbits.formats.schemes import MOST_GRIDS
from fewbits.plan.blocks import Block
from fewbits.plan.calls import Matmul

_SLACK = 512  # bytes after each region of scratch, for vectors that run past its end


def launch_of(
    dot: Instruction, call: Matmul, target: Target, arguments: Block, ready: int = 0
) -> CpuLaunch:
    """With `ready`, the rows of `a` have been through their first stage, and have that pitch."""
    strategy, mr, nr, candidates = choose(dot, call, target)
    first, a_stages = strategy.a_stages[0], strategy.a_stages[bool(ready) :]
    (*batch, m, n), k, a, b = call.out.shape, call.a.codes.shape[-1], call.a, call.b
    per_weight = 0.03 * strategy.kernel.decoder.bits / 8 + 5 * m / target.vector_bits
    nanoseconds = math.prod(batch) * (n * k * per_weight + 0.1 * m * (n + k) + 150)
    mc, nc, kc = strategy.kernel.block_sizes(one_tile=m <= mr)
    threads = -(-threads_for(nanoseconds) // math.prod(batch))
    whole_panels = max(nr, strategy.kernel.width if strategy.kernel.reads_panels else 1)
    mc, nc = _task_shape((m, n), (mr, whole_panels), (mc, nc), threads)
    segment, kc = min(strategy.segment, kc), min(kc, round_up(k, ROW_STEP))
    # Rows that need no reordering are staged a tile at a time, unless that is too little work.
    slab = mr if strategy.a.runs_along_k and (k > 64 or n > 256) else round_up(48, mr)
    totals = round_up(nc * call.accumulator.itemsize, 64) + 64
    stages, pitches, scratch = _lay_out(
        ((slab, a_stages), (nc, strategy.b_stages)), kc, mc * totals
    )
    source = _operand(a, len(a_stages))
    size: float = a.codes.dtype.itemsize if strategy.a.runs_along_k else 0
    if ready:
        pitches["a"], size = ready, first.size
        source = driver.OperandParameters.template(
            strides=strides_of((ready, 1)),
            bits=int(8 * size),
            grids=Grids.of([]),
            stages=len(a_stages),
        )
    activation = call.activation and call.activation.without_constants()
    constants = call.activation.constants if call.activation else []
    bias_dtype = call.bias.dtype if call.bias else None
    finish = epilogue(target, call.accumulator, bias_dtype, activation, call.out.dtype)
    parameters = driver.MatmulParameters.template(
        a=source,
        b=_operand(b, len(strategy.b_stages)),
        bias=strides_of(call.bias.strides if call.bias else (0, 0)),
        out=strides_of(call.out.strides),
        pitches=Pitches.pack(
            segment=segment,
            source_size=int(kc * size),
            source=ready or a.codes.strides[-2],
            totals=totals,
            mr=mr,
            **pitches,
        ),
        k=k,
        kc=kc,
        slab=slab,
        microkernel=strategy.tiles[mr, nr],
        epilogue=finish,
        constants=len(constants),
    )
    arrays, nowhere = [a.codes, b.codes, call.bias, call.out], (0,) * len(batch)
    for x in (a, b):
        arrays += [*(grid.spec for grid in x.grids), *[None] * (MOST_GRIDS - len(x.grids))]
    tiling = Tiling(call.out.shape, (mc, nc), [x.strides if x else nowhere for x in arrays])
    parameters += (*stages, struct.pack(f"={len(constants)}Q", *constants), tiling.pack())
    own = launch(driver.matmul(target), tiling.tasks, arguments, parameters, nanoseconds, scratch)
    return replace(own, compile_too=tuple(each for other in candidates for each in other.routines))


def _lay_out(
    operands: Iterable[tuple[int, list[Stage]]], kc: int, start: int
) -> tuple[Block, dict[str, int], int]:
    """Give each stage room in scratch. Return their records, their named pitches and the end."""
    records: Block = ()
    pitches, end = {}, start + _SLACK
    for rows, stages in operands:
        for routine, size, k_per_line, pitch_name, padding, once in stages:
            lines, length = (-(-kc // k_per_line), rows) if k_per_line else (rows, kc)
            pitch = round_up(math.ceil(length * size), 64) + padding
            records += driver.StageParameters.template(
                routine=routine, once=once, out=end, pitch=pitch
            )
            end += lines * pitch + _SLACK
            if pitch_name:
                pitches[pitch_name] = pitch
    return records, pitches, end


def _grid(x: Operand, grid: Grid) -> Block:
    if not (x.scales and x.scales.panels):
        return GridAxes.of(grid.spec.strides, grid.block)
    grid = grid.transposed() if x.flipped else grid
    size, width = grid.spec.dtype.itemsize, x.scales.panels.width
    outputs = GridAxis.of(grid.spec.shape[-1] * size, grid.block[-2], width, size)
    along_k = GridAxis.of(width * size, grid.block[-1])
    return along_k + outputs if x.flipped else outputs + along_k


def _operand(x: Operand, stages: int) -> Block:
    strides = x.codes.strides
    if x.panels:  # the bytes that each output takes, and each value of K in a panel
        size, length = x.codes.dtype.itemsize, round_up(x.stored.shape[-1], x.panels.multiple)
        strides = (length * size, x.panels.width * size)
    return driver.OperandParameters.template(
        strides=strides_of(strides),
        bits=x.codes.dtype.bits if x.sub_byte else 8,
        grids=Grids.of([_grid(x, grid) for grid in x.grids]),
        stages=stages,
    )


def _task_shape(
    extent: tuple[int, int], tile: tuple[int, int], most: tuple[int, int], threads: int
) -> tuple[int, int]:
    """(mc, nc): equal tasks of whole tiles, as large as may be while every thread has its share."""
    tiles = [-(-extent[i] // tile[i]) for i in (0, 1)]
    cuts = [-(-tiles[i] // max(1, most[i] // tile[i])) for i in (0, 1)]
    while cuts[0] * cuts[1] % threads and cuts[0] * cuts[1] < 8 * threads and cuts != tiles:
        longer = extent[0] / cuts[0] > extent[1] / cuts[1]
        cuts[0 if cuts[1] == tiles[1] or (longer and cuts[0] < tiles[0]) else 1] += 1
    return -(-tiles[0] // cuts[0]) * tile[0], -(-tiles[1] // cuts[1]) * tile[1]
