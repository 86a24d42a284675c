"""Routines that ready one block of operands for the inner loops, in a task's scratch."""

from __future__ import annotations

from fewbits.backends.cpu import bits, memory, scales
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Variable, reduce
from fewbits.backends.cpu.matmul.micro import Pitches, scale_blocks
from fewbits.backends.cpu.matmul.reader import Arithmetic, Reader
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.shared.types import F32, I32, I64, PTR, U8, code_type, uint
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import FLOAT32, DType, Format
from fewbits.formats.packing import Panels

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
def unpack_lines(f: Function, target: Target, width: int, panels: Panels) -> None:
    """Give each code of `width` bits a byte. `start` is a multiple of 16."""
    base, strides_at, line0, lines, start, count, out, pitch = f.parameters(
        PTR, PTR, *[I64] * 4, PTR, I64
    )
    strides, group = memory.Strides(strides_at), panels.group
    units = uint(8 * group)[ROW_STEP * width // (8 * group)]
    with f.loop(0, lines) as i:
        within = (line0 + i) & (panels.width - 1)
        line = base + ((line0 + i - within) * strides.row + within * group)
        with f.loop(0, count, ROW_STEP) as j:
            at = line + (start + j) * width // (8 * group) * strides.column
            needed = (bits.byte_count(count - j, width) + (group - 1)) // group
            stored = memory.load(at, units, strides.column, needed)
            (out + (i * pitch + j)).store(bits.unpack(stored.view(U8), width))


@routine
def widen_panels(f: Function, target: Target, reader: Reader) -> None:
    """Decode panels once, for many rows to use. Strides are bytes per output."""
    pitches_at, source, stride, block_scales, columns, depth, out, out_stride = f.parameters(
        PTR, PTR, I64, PTR, I64, I64, PTR, I64
    )
    width, size = panel_width(target), reader.arithmetic.operands.itemsize
    pitches, padded = Pitches(pitches_at), (depth + (reader.step - 1)) & -reader.step
    with f.loop(0, columns, width) as column:
        line = Variable(block_scales + column * reader.scale_size)
        with scale_blocks(reader, pitches, line, f.value(0, I64), padded) as block:
            if reader.scale:
                (line.value + width * reader.scale_size).prefetch(2)
            scales = reader.folded_scales(target, line.value, width)
            with f.loop(*block, reader.group) as k:
                address = source + (column * stride + k * (width * reader.bits // 8))
                for offset in range(0, width * reader.group * reader.bits // 8, 64):
                    (address + (width * stride + offset)).prefetch(2)
                step = out + (column * out_stride + k * (width * size))
                for i, vector in enumerate(reader.read(target, address, width, scales)):
                    (step + i * vector.type.size).store(vector)


@routine
def decode_grid(f: Function, target: Target, fmt: Format) -> None:
    """A float32 row of scales for each output. The parameters are those of `reorder`."""
    base, block0, output0, blocks, outputs, block_stride, output_stride, out, pitch, _ = (
        f.parameters(PTR, *[I64] * 6, PTR, I64, I64)
    )
    with f.loop(0, outputs) as n, f.loop(0, blocks, 16) as i:
        at = base + ((output0 + n) * output_stride + (block0 + i) * block_stride)
        (at + 8 * output_stride).prefetch()
        codes = memory.load(at, code_type(fmt)[16], block_stride, blocks - i)
        (out + (n * pitch + 4 * i)).store(decode(target, codes, fmt, FLOAT32))


@routine
def segment_scales(f: Function, target: Target, fmt: Format) -> None:
    """For each segment of K, the scales of `count` rows of an operand from `start`."""
    base, grid_at, globals_at, start, count, k0, depth, segment, out, pitch = f.parameters(
        PTR, PTR, PTR, *[I64] * 5, PTR, I64
    )
    grid, globals = scales.Grid(grid_at), scales.GlobalScales(globals_at)
    with f.loop(0, (depth + segment - 1) // segment) as i:
        line = base + grid.column.offset(k0 + i * segment)
        scales.spread(target, fmt, line, grid.row, globals, start, count, out + i * pitch)


@routine
def fold_scales(f: Function, target: Target, operands: Format, fmt: Format) -> None:
    """Multiply staged values by scales that change within a segment, in float32.

    The values are `lines` lines of `count`, each in chunks of a panel's width.
    """
    base, globals_at, spread, values, line_step, chunk_step, *axes = f.parameters(
        PTR, PTR, PTR, *[PTR, I64, I64] * 3
    )
    (across, line0, lines, along, start, count), width = axes, panel_width(target)
    globals = scales.GlobalScales(globals_at)
    with f.loop(0, lines) as i:
        line = base + scales.GridAxis(across).offset(line0 + i)
        scales.spread(target, fmt, line, scales.GridAxis(along), globals, start, count, spread)
        with f.loop(0, count, width) as j:
            at = values + (i * line_step + j // width * chunk_step)
            staged = decode(target, at.load(code_type(operands)[width]), operands, FLOAT32)
            product = staged * (spread + 4 * j).load(F32[width])
            product = select(memory.first_lanes(count - j, width), product, 0.0)
            at.store(Arithmetic(operands).from_float32(product))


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
