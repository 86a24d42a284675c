"""Fitting a strategy to one shape: the block sizes, the tasks, and the bytes that each reads."""

from __future__ import annotations

import math
import struct

from fewbits.arrays.operands import Operand
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.pool import Launch, threads_for
from fewbits.backends.cpu.matmul import driver
from fewbits.backends.cpu.matmul.epilogue import epilogue
from fewbits.backends.cpu.matmul.loops import Pitches
from fewbits.backends.cpu.matmul.stages import ROW_STEP
from fewbits.backends.cpu.matmul.strategy import Stage, choose
from fewbits.backends.cpu.memory import strides_of
from fewbits.backends.cpu.scales import grid_of
from fewbits.backends.cpu.tiling import Tiling
from fewbits.formats.packing import round_up
from fewbits.formats.schemes import WHOLE
from fewbits.plan.calls import Matmul

_NO_GRID = grid_of((0, 0), (WHOLE, WHOLE))
_SLACK = 512  # bytes after each region of scratch, for vectors that run past its end


def launch(call: Matmul, target: Target) -> Launch:
    strategy, mr, nr, candidates = choose(call, target)
    for other in candidates:  # compile for every size now, so that a new shape never has to wait
        for routine in other.routines:
            _ = routine.address
    (*batch, m, n), k, a, b = call.out.shape, call.a.codes.shape[-1], call.a, call.b
    per_weight = 0.03 * strategy.kernel.decoder.bits / 8 + 5 * m / target.vector_bits
    nanoseconds = math.prod(batch) * (n * k * per_weight + 0.1 * m * (n + k) + 150)
    mc, nc, kc = strategy.kernel.block_sizes(one_tile=m <= mr)
    threads = -(-threads_for(nanoseconds) // math.prod(batch))
    mc, nc = _task_shape((m, n), (mr, nr), (mc, nc), threads)
    segment, kc = min(strategy.segment, kc), min(kc, round_up(k, ROW_STEP))
    # Rows that need no reordering are staged a tile at a time, unless that is too little work.
    slab = mr if strategy.a.runs_along_k and (k > 64 or n > 256) else 48

    # Scratch holds the totals, and then what each stage writes.
    pitches = {"totals": round_up(nc * call.accumulator.itemsize, 64) + 64}
    pitches["block_scales"] = b.scales.grid.strides[-1] if b.scales else 0
    scratch_size, stages = mc * pitches["totals"] + _SLACK, b""
    for rows, listed in ((slab, strategy.a_stages), (nc, strategy.b_stages)):
        for routine, size, k_per_line, pitch_name, padding, once in listed:
            lines, length = (-(-kc // k_per_line), rows) if k_per_line else (rows, kc)
            pitch = round_up(math.ceil(length * size), 64) + padding
            stages += driver.StageParameters.pack(
                routine=routine.address, once=once, out=scratch_size, pitch=pitch
            )
            scratch_size += lines * pitch + _SLACK
            if pitch_name:
                pitches[pitch_name] = pitch

    activation, constants = None, []
    if call.activation:
        activation, constants = call.activation.without_constants(), call.activation.constants
    bias_dtype = call.bias.dtype if call.bias else None
    finish = epilogue(target, call.accumulator, bias_dtype, activation, call.out.dtype)
    parameters = driver.MatmulParameters.pack(
        a=_operand(a, strategy.a_stages),
        b=_operand(b, strategy.b_stages),
        bias=strides_of(call.bias.strides if call.bias else (0, 0)),
        out=strides_of(call.out.strides),
        pitches=Pitches.pack(
            segment=segment,
            source_size=kc * a.codes.dtype.itemsize if strategy.a.runs_along_k else 0,
            source=a.codes.strides[-2],
            block=b.scales.block[-1] if b.scales else WHOLE,
            mr=mr,
            **pitches,
        ),
        k=k,
        kc=kc,
        slab=slab,
        microkernel=strategy.tiles[mr, nr].address,
        epilogue=finish.code.address,
        constants=len(constants),
    )
    parameters += stages + struct.pack(f"={len(constants)}Q", *constants)
    grids = [x.scales and x.scales.grid for x in (a, b)]
    arrays = (a.codes, grids[0], b.codes, grids[1], call.bias, call.out)
    tiling = Tiling(
        call.out.shape, (mc, nc), [x.strides if x else (0,) * len(batch) for x in arrays]
    )
    task = driver.matmul(target)
    return Launch(
        task,
        parameters + tiling.pack(),
        tiling.tasks,
        nanoseconds,
        scratch_size,
        calls=[finish],
    )


def _operand(x: Operand, stages: list[Stage]) -> bytes:
    strides = x.codes.strides
    if x.panels:  # the bytes that each output takes, and each value of K in a panel
        size, length = x.codes.dtype.itemsize, round_up(x.stored.shape[-1], x.panels.multiple)
        strides = (length * size, x.panels.width * size)
    return driver.OperandParameters.pack(
        strides=strides_of(strides),
        bits=x.codes.dtype.bits if x.sub_byte else 8,
        grid=grid_of(x.scales.grid.strides, x.scales.block) if x.scales else _NO_GRID,
        stages=len(stages),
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
