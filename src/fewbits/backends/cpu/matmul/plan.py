"""Turning a strategy into the plan that the driver follows: its routines, pitches and scratch."""

from __future__ import annotations

import struct
from dataclasses import replace

from fewbits.arrays.operands import NO_GLOBALS, Operand
from fewbits.backends.cpu import scales
from fewbits.backends.cpu.jit.compiler import Routine, Target
from fewbits.backends.cpu.launch import CpuLaunch, launch
from fewbits.backends.cpu.matmul import driver, micro, staging
from fewbits.backends.cpu.matmul.epilogue import epilogue
from fewbits.backends.cpu.matmul.reader import in_words, staged_panels
from fewbits.backends.cpu.matmul.reorder import PanelSource, reorder
from fewbits.backends.cpu.matmul.strategy import (
    InnerLoop,
    choose,
    folds,
    inner_loops,
    is_native,
    runs_along_k,
)
from fewbits.backends.cpu.memory import strides_of
from fewbits.backends.cpu.tiling import Tiling
from fewbits.formats.dtypes import FLOAT32, FLOAT64
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Panels, round_up
from fewbits.formats.schemes import WHOLE
from fewbits.plan.blocks import Block
from fewbits.plan.calls import Matmul

_NO_GRID = scales.grid_of((0, 0), (WHOLE, WHOLE))
_FLOAT32_ONE = 0x3F800000
_ROWS = Panels(driver.RAW_ROW_WIDTH, 1, 1)


def _loop_routines(target: Target, loop: InnerLoop) -> tuple[Routine | None, Routine]:
    """The routine that widens the weight, if any, and the one that multiplies."""
    kind, reader, rows, panels = loop
    if kind == "dots":
        return None, micro.dots(target, reader, rows, panels)
    if kind == "narrow":
        return None, micro.tile(target, reader, rows, panels, False)
    widen = None if reader == reader.widened else staging.widen_panels(target, reader)
    return widen, micro.tile(target, reader.widened, rows, panels, panels == 1)


def _unpacks(factor: Operand, left: bool) -> bool:
    return factor.sub_byte and (left or not in_words(factor))


def _reorder(target: Target, factor: Operand, left: bool) -> Routine:
    packed = None
    if factor.panels and not _unpacks(factor, left):
        packed = PanelSource(factor.panels, lanes_along_k=left != factor.flipped)
    panels = _ROWS if left else staged_panels(target, factor)
    return reorder(target, factor.codes.dtype.itemsize, panels, packed)


def _stage_grid(call: Matmul, target: Target, loop: InnerLoop) -> Routine | None:
    """What brings a reader's scales into the order that it reads them in, unless `pack` has."""
    fmt = loop.reader.scale
    if fmt is None or is_native(call.b, target):
        return None
    if loop.kind == "dots":
        return staging.decode_grid(target, fmt)
    return reorder(target, fmt.itemsize, _ROWS, None)


def _compile_for_every_size(call: Matmul, target: Target) -> tuple[Routine, ...]:
    """So that a new shape compiles nothing."""
    routines = [None if is_native(call.b, target) else _reorder(target, call.b, left=False)]
    for loop in inner_loops(call, target):
        routines += (*_loop_routines(target, loop), _stage_grid(call, target, loop))
        routines.append(staging.lift_rows(target) if loop.reader.deficit else None)
    return tuple(filter(None, routines))


def _panel_row_size(factor: Operand, panels: Panels) -> int:
    return round_up(factor.stored.shape[-1], panels.multiple) * factor.codes.dtype.itemsize


def _code_strides(factor: Operand, reordered: bool) -> Shape:
    if factor.panels is None:
        return factor.codes.strides
    per_output = _panel_row_size(factor, factor.panels)
    return (
        per_output,
        per_output if reordered else factor.panels.width * factor.codes.dtype.itemsize,
    )


class _Planner:
    def __init__(self, call: Matmul, target: Target) -> None:
        self.call, self.target, self.strategy = call, target, choose(call, target)
        self.reader = self.strategy.loop.reader
        self.scratch_size = 0
        self.epilogue = epilogue(
            target,
            call.accumulator,
            call.bias.dtype if call.bias else None,
            call.activation and call.activation.without_constants(),
            call.out.dtype,
        )

    def take(self, size: int) -> int:
        """An offset in scratch. Every region has slack for vectors that run past its end."""
        offset = self.scratch_size
        self.scratch_size += round_up(size, 64) + 512
        return offset

    def unpacking(self, factor: Operand, rows: int) -> tuple[Block, Shape]:
        """The record, and the strides of the bytes that it leaves."""
        panels, extents = factor.panels or Panels(1, 1), (rows, self.strategy.depth)
        lines, count = extents[::-1] if factor.flipped else extents
        pitch, stored = round_up(count + 16, staging.ROW_STEP), factor.stored.strides
        if factor.panels:
            stored = _panel_row_size(factor, panels), panels.width * panels.group
        record = driver.Unpacking.template(
            routine=staging.unpack_lines(self.target, factor.codes.dtype.bits, panels),
            stored=strides_of(stored),
            flipped=factor.flipped,
            out=self.take(lines * pitch),
            pitch=pitch,
        )
        return record, (1, pitch) if factor.flipped else (pitch, 1)

    def side(self, left: bool, convert: Routine | None, pitch: int, scales_pitch: int) -> Block:
        call = self.call
        target = self.target
        strategy = self.strategy
        operands = self.reader.arithmetic.operands
        factor, rows = (call.a, strategy.slab) if left else (call.b, strategy.task[1])
        reorders = not runs_along_k(factor) if left else strategy.reorders
        unpack: Block
        unpack, strides = (bytes(driver.Unpacking.layout.size),), _code_strides(factor, reorders)
        if _unpacks(factor, left):
            unpack, strides = self.unpacking(factor, rows)
        size = factor.codes.dtype.itemsize
        grid = factor.scales
        folded = folds(factor, call.accumulator)
        fold = None
        if grid and folded and (left or not self.reader.scale):
            fold = staging.fold_scales(target, operands, grid.format)
        on_sums = grid.format if grid and not folded else None
        return driver.Side.template(
            unpack=unpack,
            strides=strides_of(strides),
            itemsize=size,
            bits=min(8, self.reader.bits),
            group=staged_panels(target, factor).group,
            reorder=_reorder(target, factor, left) if reorders else 0,
            convert=convert,
            fold=fold,
            folds_globals=operands == FLOAT64,
            segment_scales=staging.segment_scales(target, on_sums or FLOAT32),
            scaled=on_sums is not None,
            grid=scales.grid_of(grid.grid.strides, grid.block) if grid else _NO_GRID,
            raw=self.take(rows * strategy.depth * size if reorders else 0),
            converted=self.take(rows * pitch if convert else 0),
            scales=self.take(-(-strategy.depth // strategy.segment) * scales_pitch),
        )

    def reader_grid(self) -> tuple[int, int, int]:
        """The block of a reader's scales, their pitch, and their size in scratch."""
        grid, columns = self.call.b.scales, self.strategy.task[1]
        if not (grid and self.reader.scale):
            return WHOLE, 0, 0
        block, blocks = grid.block[-1], self.strategy.depth // grid.block[-1]
        if is_native(self.call.b, self.target):
            return block, grid.grid.strides[-1], 0
        if self.strategy.loop.kind == "dots":
            pitch = 4 * round_up(blocks, 16) + 64
            return block, pitch, columns * pitch
        pitch = round_up(columns, driver.RAW_ROW_WIDTH) * grid.format.itemsize
        return block, pitch, blocks * pitch

    def plan(self) -> Block:
        call, target, strategy, reader = self.call, self.target, self.strategy, self.reader
        (rows, columns), operand_size = strategy.task, reader.arithmetic.operands.itemsize
        widen, multiply = _loop_routines(target, strategy.loop)
        stage = staging.stage_rows(target, call.a.codes.dtype, reader.arithmetic)
        # An extra cache line per row keeps rows out of each other's sets.
        a_pitch, b_pitch = strategy.depth * operand_size + 64, strategy.depth * operand_size
        totals_pitch = round_up(columns * call.accumulator.itemsize, 64) + 64
        a_scales, b_scales = (4 * (count + scales.OVERRUN) for count in (strategy.slab, columns))
        block, block_pitch, grid_size = self.reader_grid()
        constants = call.activation.constants if call.activation else []
        record = driver.Plan.template(
            constants=8 * len(constants),
            a=self.side(True, stage, a_pitch, a_scales),
            b=self.side(False, widen, b_pitch, b_scales),
            bias=strides_of(call.bias.strides if call.bias else (0, 0)),
            out=strides_of(call.out.strides),
            pitches=micro.Pitches.pack(
                segment=strategy.segment,
                source_size=strategy.depth * call.a.codes.dtype.itemsize * runs_along_k(call.a),
                source=call.a.codes.strides[-2],
                a=a_pitch,
                totals=totals_pitch,
                a_scales=a_scales,
                b_scales=b_scales,
                block=block,
                block_scales=block_pitch,
            ),
            k=call.a.codes.shape[-1],
            depth=strategy.depth,
            slab=strategy.slab,
            tile_rows=strategy.loop.rows,
            operand_size=operand_size,
            deficit=reader.deficit,
            stage_grid=_stage_grid(call, target, strategy.loop),
            scale_size=reader.scale_size,
            lift=staging.lift_rows(target) if reader.deficit else 0,
            multiply=multiply,
            epilogue=self.epilogue,
            one=_FLOAT32_ONE,
            ones=_NO_GRID,
            no_globals=scales.GlobalScales.layout.pack(*NO_GLOBALS),
            totals=self.take(rows * totals_pitch),
            spread=self.take(4 * max(columns, strategy.depth)),
            block_scales=self.take(grid_size),
        )
        return (*record, struct.pack(f"={len(constants)}Q", *constants))


def launch_of(call: Matmul, target: Target, arguments: Block) -> CpuLaunch:
    planner, nowhere = _Planner(call, target), (0,) * len(call.out.shape)
    plan, strategy = planner.plan(), planner.strategy
    a_grid, b_grid = (factor.scales and factor.scales.grid for factor in (call.a, call.b))
    operands = (call.a.codes, a_grid, call.b.codes, b_grid, call.bias, call.out)
    tiling = Tiling(call.out.shape, strategy.task, [s.strides if s else nowhere for s in operands])
    task = driver.matmul(target)
    parameters, cost = (*plan, tiling.pack()), strategy.nanoseconds
    own = launch(task, tiling.tasks, arguments, parameters, cost, planner.scratch_size)
    return replace(own, compile_too=_compile_for_every_size(call, target))
