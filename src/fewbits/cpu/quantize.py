"""Quantization: a pass to find each block's largest magnitude, then a scaled cast."""

from __future__ import annotations

import numpy as np

from fewbits.arrays import Buffer, allocate, contiguous
from fewbits.calls import Quantize
from fewbits.cpu import cast, memory, scales, tiers
from fewbits.cpu.decode import code_type, decode
from fewbits.cpu.memory import Strides, strides_of
from fewbits.cpu.tiling import locate
from fewbits.cpu.walk import block_walk
from fewbits.dispatch import Runner
from fewbits.formats import DType, max_code, sign_bit, working_format
from fewbits.jit.compiler import Target, routine
from fewbits.jit.ir import I64, PTR, Function, maximum, reduce, select, sint
from fewbits.jit.pool import Launch, threads_for
from fewbits.jit.record import Field, Nested, Record


class _Arguments(Record):
    source = Field(PTR)
    peaks = Field(PTR)


class _Plan(Record):
    """Followed by the tiling."""

    source = Nested(Strides)
    peaks = Nested(scales.Grid)


@routine
def find_peaks(f: Function, target: Target, dtype: DType) -> None:
    """Raise each block's entry to its largest finite magnitude, comparing floats as integers."""
    address, plan_address, task, _ = f.parameters(PTR, PTR, I64, PTR)
    arguments, plan = _Arguments(address), _Plan(plan_address)
    tile = locate(plan.end, task, [arguments.source, arguments.peaks])
    source, peaks = tile.origins
    work, lanes, step = working_format(dtype), target.vector_bits // 8, plan.source.column
    word = sint(work.bits)
    with f.loop(tile.row, tile.row + tile.rows) as row:
        source_row = source + (row * plan.source.row + tile.column * step)
        line = peaks + plan.peaks.row.offset(row)
        with scales.blocks(line, plan.peaks.column, tile.column, tile.columns) as block:
            entry, first, stop = block
            largest = f.variable(0, word[lanes])
            with f.loop(first, stop, lanes) as j:
                codes = memory.load(source_row + j * step, code_type(dtype)[lanes], step, stop - j)
                size = decode(target, codes, dtype, work).view(word) & (sign_bit(work) - 1)
                largest.value = maximum(largest.value, select(size > max_code(work), 0, size))
            peak = reduce(largest.value, maximum)
            with f.when(peak > entry.atomic_load(word)):
                entry.atomic("umax", peak)


def prepare(call: Quantize, target: Target) -> Runner:
    encode = cast.prepare(call.encode, target)
    if call.given:
        return encode
    source, element = call.source, call.encode.out.dtype
    peaks_spec = contiguous(working_format(source.dtype), call.scales.grid.shape)
    peak_strides = peaks_spec.broadcast_to(peaks_spec.shape).strides
    walk = block_walk(source.shape, [source.strides, peak_strides], call.scales.block)
    tiling = walk.tiling(source.dtype.itemsize)
    plan = _Plan.pack(
        source=strides_of(walk.strides[0]), peaks=scales.grid_of(walk.strides[1], walk.block)
    )
    threads = threads_for(0.1 * source.size)
    launch = Launch(find_peaks(target, source.dtype), plan + tiling.pack(), tiling.tasks, threads)
    lowest, highest = (limit * element.max for limit in call.scale_limits)

    def run(source: Buffer, out: Buffer, grid: Buffer, key: int) -> None:
        buffer = allocate(peaks_spec)
        peaks = buffer.owner
        peaks.fill(0)
        launch(_Arguments.layout.pack(source.address, buffer.address))
        # Clamping before dividing keeps subnormals, and so the caller's flush mode, out of it.
        wide = np.clip(peaks.astype(np.float64), lowest, highest)
        grid.numpy()[...] = np.where(peaks.view(f"u{peaks.itemsize}"), wide / element.max, 1)
        encode(source, out, grid, key)

    return run


KERNELS = tiers.kernels(prepare)
