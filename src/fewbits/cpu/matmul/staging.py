"""Routines that ready one block of operands for the inner loops, in a task's scratch."""

from __future__ import annotations

from fewbits.cpu import memory, scales
from fewbits.cpu.decode import code_type, float_type
from fewbits.cpu.matmul.micro import Pitches
from fewbits.cpu.matmul.reader import Arithmetic, Reader, panel_width
from fewbits.formats import DType, Format
from fewbits.jit.compiler import Target, routine
from fewbits.jit.ir import F32, I32, I64, PTR, Function, maximum, minimum, reduce, select
from fewbits.layouts import K_STEP

# Staged rows are padded with zeros to a multiple of the inner loops' steps, which divide this.
ROW_STEP = 64


def row_step(target: Target) -> int:
    return target.vector_bits // 8


@routine
def stage_rows(f: Function, target: Target, dtype: DType, arithmetic: Arithmetic) -> None:
    """Convert rows of contiguous codes. Rows from `rows` to `padded` repeat the last."""
    source, stride, rows, padded, depth, out, pitch = f.parameters(PTR, *[I64] * 4, PTR, I64)
    lanes, size = row_step(target), dtype.itemsize
    with f.loop(0, padded) as r:
        source_row, out_row = source + minimum(r, rows - 1) * stride, out + r * pitch
        with f.loop(0, depth, lanes) as k:
            codes = memory.load(source_row + k * size, code_type(dtype)[lanes], size, depth - k)
            values = arithmetic.convert(target, codes, dtype)
            (out_row + k * arithmetic.operands.itemsize).store(values)


@routine
def widen_panels(f: Function, target: Target, reader: Reader) -> None:
    """Decode panels once, for many rows to use. Strides are bytes per output."""
    source, stride, columns, depth, out, out_stride = f.parameters(PTR, I64, I64, I64, PTR, I64)
    width, arithmetic = panel_width(target), reader.arithmetic
    with (
        f.loop(0, columns, width) as column,
        f.loop(0, (depth + (K_STEP - 1)) & -K_STEP, reader.group) as k,
    ):
        address = source + (column * stride + k * (width * reader.dtype.itemsize))
        (address + width * stride).prefetch(2)
        step = out + (column * out_stride + k * (width * arithmetic.operands.itemsize))
        for i, vector in enumerate(reader.read(target, address, width)):
            (step + i * vector.type.size).store(vector)


@routine
def segment_scales(f: Function, target: Target) -> None:
    """For each segment of K, the scales of `count` rows of an operand from `start`."""
    base, grid_at, start, count, k0, depth, segment, out, pitch = f.parameters(
        PTR, PTR, *[I64] * 5, PTR, I64
    )
    grid = scales.Grid(grid_at)
    with f.loop(0, (depth + segment - 1) // segment) as i:
        line = base + grid.column.offset(k0 + i * segment)
        scales.spread(line, grid.row, start, count, out + i * pitch)


@routine
def fold_scales(f: Function, target: Target, work: Format) -> None:
    """Multiply staged values by scales that change within a segment, in float32.

    The values are `lines` lines of `count`, each in chunks of a panel's width.
    """
    values, line_step, chunk_step, base, spread, across, line0, lines, along, start, count = (
        f.parameters(PTR, I64, I64, PTR, PTR, PTR, I64, I64, PTR, I64, I64)
    )
    width, real = panel_width(target), float_type(work)
    with f.loop(0, lines) as i:
        line = base + scales.Axis(across).offset(line0 + i)
        scales.spread(line, scales.Axis(along), start, count, spread)
        with f.loop(0, count, width) as j:
            at = values + (i * line_step + j // width * chunk_step)
            product = at.load(real[width]).to(F32) * (spread + 4 * j).load(F32[width])
            at.store(select(memory.first_lanes(count - j, width), product, 0.0).to(real))


@routine
def lift_rows(f: Function, target: Target) -> None:
    """Make up for a reader's deficit by raising the float32 rows that it is multiplied with.

    The products are then the true ones. A segment too large to be raised all the way is raised as
    far as it can be, and its scale supplies the rest.
    """
    pitches_at, values, rows, depth, deficit, a_scales = f.parameters(PTR, PTR, I64, I64, I64, PTR)
    pitches, lanes = Pitches(pitches_at), row_step(target)
    segment = pitches.segment
    with f.loop(0, rows) as r, f.loop(0, (depth + segment - 1) // segment) as i:
        row = values + r * pitches.a
        start, stop = i * segment, minimum((i + 1) * segment, depth)
        largest = f.variable(0, I32[lanes])
        with f.loop(start, stop, lanes) as k:
            largest.value = maximum(largest.value, (row + 4 * k).load(I32[lanes]) & 0x7FFFFFFF)
        headroom = maximum(254 - (reduce(largest.value, maximum) >> 23), 0)
        raised = minimum(headroom, deficit.to(I32))
        factor, rest = (
            ((power + 127) << 23).view(F32) for power in (raised, deficit.to(I32) - raised)
        )
        with f.loop(start, stop, lanes) as k:
            (row + 4 * k).store((row + 4 * k).load(F32[lanes]) * factor)
        scale = a_scales + (i * pitches.a_scales + 4 * r)
        scale.store(scale.load(F32) * rest)
