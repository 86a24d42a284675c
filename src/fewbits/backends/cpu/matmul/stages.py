"""The stages that ready a block of an operand for a microkernel, in a task's scratch.

Each takes `(block, pitches, out, pitch)`. It reads what the `OperandBlock` points at, writes lines
that are `pitch` bytes apart at `out`, and points the block at them.
"""

from __future__ import annotations

from fewbits.backends.cpu import bits, memory, scales
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, reduce
from fewbits.backends.cpu.matmul.decoders import Decoder
from fewbits.backends.cpu.matmul.driver import OperandBlock
from fewbits.backends.cpu.matmul.instructions import Instruction
from fewbits.backends.cpu.matmul.loops import Pitches, scale_blocks
from fewbits.backends.cpu.matmul.reorder import PanelCopy
from fewbits.backends.cpu.matmul.scaling import stages_globals
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.shared.types import F32, F64, I32, I64, PTR, U8, code_type, uint
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import FLOAT32, DType, Format
from fewbits.formats.packing import K_STEP, Panels

# Staged rows are padded with zeros to a multiple of the microkernels' steps, which divide this.
ROW_STEP = 64
_ROWS = Panels(32, 1, 1)  # panels that lie side by side, and so make plain rows


def _begin(f: Function) -> tuple[OperandBlock, Pitches, Value, Value]:
    block, pitches, out, pitch = f.parameters(PTR, PTR, PTR, I64)
    return OperandBlock(block), Pitches(pitches), out, pitch


def _globals(block: OperandBlock, applied: bool) -> scales.GlobalScales:
    """The operand's global scales if they are `applied` here, and otherwise ones."""
    if applied:
        return scales.GlobalScales(block.globals)
    ones = block.address.f.stack(F64[2])
    ones.store(ones.f.value(1.0, F64[2]))
    return scales.GlobalScales(ones)


@routine
def unpack(f: Function, target: Target, width: int, packed: Panels | None, flipped: bool) -> None:
    """Give each code of `width` bits a byte. Lines run along K, or across it if `flipped`."""
    block, _, out, pitch = _begin(f)
    (row, rows, k, kc), origin, one = block.extent, block.origin, f.value(1, I64)
    line0, lines, first, count = (k, kc, row, rows) if flipped else (row, rows, k, kc)
    lanes, group, _ = packed or Panels(1, 1)
    stride, step = block.stride, block.k_stride * group
    if flipped and not packed:
        stride, step = step, stride
    start = first & -16  # a code that begins a byte, and a lane's word if packed
    units = uint(8 * group)[ROW_STEP * width // (8 * group)]
    with f.loop(0, lines) as i:
        within = (line0 + i) & (lanes - 1)
        line = origin + ((line0 + i - within) * stride + within * group)
        with f.loop(0, first + count - start, ROW_STEP) as j:
            at = line + (start + j) * width // (8 * group) * step
            needed = (bits.byte_count(first + count - start - j, width) + (group - 1)) // group
            stored = memory.load(at, units, step, needed)
            (out + (i * pitch + j)).store(bits.unpack(stored.view(U8), width))
    block.update(origin=out + (0 - line0 * pitch - start), data=out + (first - start))
    block.update(stride=one if flipped else pitch, k_stride=pitch if flipped else one)


@routine
def reorder_codes(
    f: Function, target: Target, width: int, new: Panels | None, old: Panels | None, flipped: bool
) -> None:
    """Copy codes of `width` bits into `new` panels or plain rows. `old` is how they were packed."""
    block, _, out, pitch = _begin(f)
    (row, rows, k, kc), origin, size = block.extent, block.origin, -(-width // 8)
    if width < 8:  # they move as whole bytes
        k, kc = k * width >> 3, bits.byte_count(kc, width)
    source = (origin, row, k, rows, kc, block.stride, block.k_stride)
    steps = (pitch, f.value(size * _ROWS.width, I64))
    if new:  # K runs down a panel, and the operand's rows across it
        source = (origin, k, row, kc, rows, block.stride if old else block.k_stride, block.stride)
        steps = (f.value(size * new.width * new.group, I64), pitch * new.width)
    turned = flipped if new else not flipped
    PanelCopy(target, size, new or _ROWS, [*source, out, *steps]).emit(old, turned)
    block.update(data=out, stride=pitch)


@routine
def decode_rows(f: Function, target: Target, dtype: DType, instruction: Instruction) -> None:
    """Convert the contiguous rows of `a`, repeating the last one to fill a tile."""
    block, pitches, out, pitch = _begin(f)
    source, stride, rows, kc, mr = block.data, block.stride, block.rows, block.kc, pitches.mr
    lanes, size = target.vector_bits // 8, dtype.itemsize
    with f.loop(0, (rows + mr - 1) // mr * mr) as r:
        source_row, out_row = source + minimum(r, rows - 1) * stride, out + r * pitch
        with f.loop(0, kc, lanes) as k:
            codes = memory.load(source_row + k * size, code_type(dtype)[lanes], size, kc - k)
            values = instruction.from_codes(target, codes, dtype)
            (out_row + k * instruction.operands.itemsize).store(values)
    block.update(data=out, stride=pitch)


@routine
def decode_panels(f: Function, target: Target, decoder: Decoder) -> None:
    """Decode the weight's panels once, for many rows to use."""
    block, pitches, out, pitch = _begin(f)
    source, stride, block_scales = block.data, block.stride, block.block_scales
    width, size = panel_width(target), decoder.instruction.operands.itemsize
    turn, scale_size = max(K_STEP, decoder.group), decoder.scale.itemsize if decoder.scale else 0
    padded = (block.kc + (turn - 1)) & -turn
    with f.loop(0, block.rows, width) as column:
        line = Variable(block_scales + column * scale_size)
        with scale_blocks(decoder, pitches, line, f.value(0, I64), padded) as run:
            if decoder.scale:
                (line.value + width * scale_size).prefetch(2)
            read = decoder.reader(line.value, width)
            with f.loop(*run, decoder.group) as k:
                address = source + (column * stride + k * (width * decoder.bits // 8))
                for offset in range(0, width * decoder.group * decoder.bits // 8, 64):
                    (address + (width * stride + offset)).prefetch(2)
                step = out + (column * pitch + k * (width * size))
                for i, vector in enumerate(read(address)):
                    (step + i * vector.type.size).store(vector)
    block.update(data=out, stride=pitch)


@routine
def reorder_scales(f: Function, target: Target, size: int) -> None:
    """Put the outputs' scales for each block side by side, as `pack` does."""
    block, _, out, pitch = _begin(f)
    grid, zero = scales.Grid(block.grid), f.value(0, I64)
    extent = (zero, zero, scales.touched(grid.column.block, block.k, block.kc)[1], block.rows)
    source = (block.block_scales, *extent, grid.column.stride, grid.row.stride)
    PanelCopy(target, size, _ROWS, [*source, out, pitch, f.value(size * _ROWS.width, I64)]).emit()
    block.update(block_scales=out)


@routine
def decode_scales(f: Function, target: Target, fmt: Format) -> None:
    """Decode the weight's block scales, into a float32 row for each output."""
    block, _, out, pitch = _begin(f)
    source, grid = block.block_scales, scales.Grid(block.grid)
    stride, step = grid.row.stride, grid.column.stride
    _, count = scales.touched(grid.column.block, block.k, block.kc)
    with f.loop(0, block.rows) as n, f.loop(0, count, 16) as i:
        at = source + (n * stride + i * step)
        (at + 8 * stride).prefetch()
        codes = memory.load(at, code_type(fmt)[16], step, count - i)
        (out + (n * pitch + 4 * i)).store(decode(target, codes, fmt, FLOAT32))
    block.update(block_scales=out)


@routine
def fold(f: Function, target: Target, instruction: Instruction, fmt: Format, is_b: bool) -> None:
    """Multiply the staged values by their scales, in place. `out` holds one line's scales."""
    block, _, out, _ = _begin(f)
    (row, rows, k, kc), origin, grid = block.extent, block.scales, scales.Grid(block.grid)
    width, operands, values = panel_width(target), instruction.operands, block.data
    globals, chunk = _globals(block, stages_globals(operands)), width * operands.itemsize
    # A line is a row of `a`, or one value of K in all the weight's panels.
    axes = [(grid.row, row, rows), (grid.column, k, kc)]
    (across, line0, lines), (along, start, count) = reversed(axes) if is_b else axes
    line_step, chunk_step = (chunk, block.stride * width) if is_b else (block.stride, chunk)
    with f.loop(0, lines) as i:
        line = origin + across.offset(line0 + i)
        scales.spread(target, fmt, line, along, globals, start, count, out)
        with f.loop(0, count, width) as j:
            at = values + (i * line_step + j // width * chunk_step)
            staged = decode(target, at.load(code_type(operands)[width]), operands, FLOAT32)
            product = staged * (out + 4 * j).load(F32[width])
            at.store(
                instruction.from_row(select(memory.first_lanes(count - j, width), product, 0.0))
            )


@routine
def segment_scales(f: Function, target: Target, operands: Format, fmt: Format | None) -> None:
    """For each segment of K, a line of every row's scale. With no `fmt`, only the global one."""
    block, pitches, out, pitch = _begin(f)
    (row, rows, k, kc), grid, segment = block.extent, scales.Grid(block.grid), pitches.segment
    globals = _globals(block, not stages_globals(operands))
    with f.loop(0, (kc + segment - 1) // segment) as i:
        if fmt:
            line = block.scales + grid.column.offset(k + i * segment)
            scales.spread(target, fmt, line, grid.row, globals, row, rows, out + i * pitch)
        else:
            same = (globals.factor.to(F32) / globals.divisor.to(F32)).splat(scales.OVERRUN)
            with f.loop(0, rows, scales.OVERRUN) as r:
                (out + (i * pitch + 4 * r)).store(same)
    block.update(segment_scales=out)


@routine
def lift(f: Function, target: Target, deficit: int) -> None:
    """Multiply the float32 rows of `a` by 2^deficit, which a decoder's shortcut leaves out.

    The products are then the true ones. A segment too large to be raised all the way is raised as
    far as it can be, and its scale supplies the rest.
    """
    block, pitches, _, _ = _begin(f)
    values, a_scales, kc, mr = block.data, block.segment_scales, block.kc, pitches.mr
    segment, lanes, padded = (
        pitches.segment,
        target.vector_bits // 8,
        (block.rows + mr - 1) // mr * mr,
    )
    with f.loop(0, padded) as r, f.loop(0, (kc + segment - 1) // segment) as i:
        row, absmax = values + r * pitches.a, f.variable(0, I32[lanes])
        start, stop = i * segment, minimum((i + 1) * segment, kc)
        with f.loop(start, stop, lanes) as k:
            absmax.value = maximum(absmax.value, (row + 4 * k).load(I32[lanes]) & 0x7FFFFFFF)
        raised = minimum(maximum(254 - (reduce(absmax.value, maximum) >> 23), 0), deficit)
        gain, rest = (((power + 127) << 23).view(F32) for power in (raised, deficit - raised))
        with f.loop(start, stop, lanes) as k:
            (row + 4 * k).store((row + 4 * k).load(F32[lanes]) * gain)
        scale = a_scales + (i * pitches.a_scales + 4 * r)
        scale.store(scale.load(F32) * rest)
