"""The stages that ready a block of an operand for a microkernel, in a task's scratch.

Each takes `(block, pitches, out, pitch)`. It reads what the `OperandBlock` points at, writes lines
that are `pitch` bytes apart at `out`, and points the block at them.
"""

from __future__ import annotations

from dataclasses import replace

from fewbits.arrays.operands import GridTypes
from fewbits.backends.cpu import bits, memory, scales
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, reduce
from fewbits.backends.cpu.matmul.decoders import Decoder
from fewbits.backends.cpu.matmul.driver import OperandBlock
from fewbits.backends.cpu.matmul.instructions import Instruction
from fewbits.backends.cpu.matmul.loops import Pitches, lines_of, scale_blocks
from fewbits.backends.cpu.matmul.reorder import PanelCopy
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.shared.scaling import Affine
from fewbits.backends.shared.types import F32, F64, I32, I64, PTR, U8, code_type, uint
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import FLOAT32, DType
from fewbits.formats.elements import starts_at_zero
from fewbits.formats.packing import Panels

# Staged rows are padded with zeros to a multiple of the microkernels' steps, which divide this.
ROW_STEP = 64
_ROWS = Panels(32, 1, 1)  # panels that lie side by side, and so make plain rows


def begin(f: Function) -> tuple[OperandBlock, Pitches, Value, Value]:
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
    block, _, out, pitch = begin(f)
    (row, rows, k, kc), origin, one = block.extent, block.origin, f.value(1, I64)
    line0, lines, first, count = (k, kc, row, rows) if flipped else (row, rows, k, kc)
    lanes, group, _ = packed or Panels(1, 1)
    stride, step = block.stride, block.k_stride * group
    if flipped and not packed:
        stride, step = step, stride
    start = first & -32  # a code that begins a byte, and a lane's word if packed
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
    block, _, out, pitch = begin(f)
    (row, rows, k, kc), origin, size = block.extent, block.origin, -(-width // 8)
    if width < 8:  # they move as whole bytes
        k, kc = k * width >> 3, bits.byte_count(kc, width)
    source = (origin, row, k, rows, kc, block.stride, block.k_stride)
    steps = (pitch, f.value(size * _ROWS.width, I64))
    if new:  # K runs down a panel, and the operand's rows across it
        source = (origin, k, row, kc, rows, block.stride if old else block.k_stride, block.stride)
        steps = (f.value(size * new.width * new.group, I64), pitch * new.width)
    turned = flipped if new else not flipped
    pads_lanes = block.k.eq(0) if new else True  # a task's outputs are the same for every kc
    PanelCopy(target, size, new or _ROWS, [*source, out, *steps]).emit(old, turned, pads_lanes)
    block.update(data=out, stride=pitch)


@routine
def decode_rows(
    f: Function, target: Target, dtype: DType, instruction: Instruction, step: int
) -> None:
    """Convert the contiguous rows of `a`, repeating the last one to fill a tile.

    With a `step`, a microkernel can read them where they lie, that many values at a time. They are
    then copied only if they need padding.
    """
    block, pitches, out, pitch = begin(f)
    source, stride, rows, kc, mr = block.data, block.stride, block.rows, block.kc, pitches.mr
    lanes, size, padded = target.vector_bits // 8, dtype.itemsize, (rows + mr - 1) // mr * mr
    if step:
        with f.when(padded.eq(rows) & (kc & (step - 1)).eq(0)):
            f.exit()
    with f.loop(0, padded) as r:
        source_row, out_row = source + minimum(r, rows - 1) * stride, out + r * pitch
        with f.loop(0, kc, lanes) as k:
            codes = memory.load(source_row + k * size, code_type(dtype)[lanes], size, kc - k)
            values = instruction.from_codes(target, codes, dtype)
            if not starts_at_zero(dtype):  # the padding must
                plain = decode(target, codes, dtype, FLOAT32)
                values = instruction.from_row(select(memory.first_lanes(kc - k, lanes), plain, 0.0))
            (out_row + k * instruction.operands.itemsize).store(values)
    block.update(data=out, stride=pitch)


@routine
def decode_panels(f: Function, target: Target, decoder: Decoder) -> None:
    """Decode the weight's panels once, for many rows to use."""
    block, _, out, pitch = begin(f)
    source, stride, kc = block.data, block.stride, block.kc
    width, size = panel_width(target), decoder.instruction.operands.itemsize
    scaled = decoder if not decoder.scales_sums else replace(decoder, grids=(), blocks=())
    with f.loop(0, block.rows, width) as column:
        lines = lines_of(scaled, block.block_scales[0].address, column)
        with scale_blocks(scaled, f.value(0, I64), kc) as (start, stop):
            read = scaled.reader(lines, start, stop, width)
            with f.loop(start, (stop + (decoder.turn - 1)) & -decoder.turn, decoder.group) as k:
                address = source + (column * stride + k * (width * decoder.bits // 8))
                memory.prefetch(
                    address + width * stride, width * decoder.group * decoder.bits // 8, 2
                )
                step = out + (column * pitch + k * (width * size))
                for i, vector in enumerate(read(address)):
                    (step + i * vector.type.size).store(vector)
    block.update(data=out, stride=pitch)


@routine
def locate_scales(f: Function, target: Target, grids: int) -> None:
    """Point the microkernel at the weight's grids, which `pack` has put in its panels."""
    block, *_ = begin(f)
    for i, located in enumerate(block.block_scales[:grids]):
        origin, axes = block.grid(i)
        data = origin + (block.row * axes.row.stride + axes.column.offset(block.k))
        located.update(data=data, stride=axes.row.stride)


@routine
def reorder_scales(f: Function, target: Target, i: int, size: int, packed: Panels | None) -> None:
    """Copy the weight's grid number `i` into panels, as `pack` does. It may be `packed` now."""
    block, _, out, pitch = begin(f)
    (origin, axes), panels = block.grid(i), Panels(panel_width(target), 1, 1)
    first, count = scales.touched(axes.column.block, block.k, block.kc)
    strides = axes.row.stride if packed else axes.column.stride, axes.row.stride
    steps = f.value(size * panels.width, I64), pitch * panels.width
    region = [origin, first, block.row, count, block.rows, *strides, out, *steps]
    PanelCopy(target, size, panels, region).emit(packed)
    block.block_scales[i].update(data=out, stride=pitch)


@routine
def decode_scales(f: Function, target: Target, fmt: DType) -> None:
    """Decode the weight's block scales, into a float32 row for each output."""
    block, _, out, pitch = begin(f)
    origin, axes = block.grid(0)
    stride, step = axes.row.stride, axes.column.stride
    first, count = scales.touched(axes.column.block, block.k, block.kc)
    source = origin + (block.row * stride + first * step)
    with f.loop(0, block.rows) as n, f.loop(0, count, 16) as i:
        at = source + (n * stride + i * step)
        (at + 8 * stride).prefetch()
        codes = memory.load(at, code_type(fmt)[16], step, count - i)
        (out + (n * pitch + 4 * i)).store(decode(target, codes, fmt, FLOAT32))
    block.block_scales[0].update(data=out, stride=pitch)


@routine
def fold(
    f: Function,
    target: Target,
    instruction: Instruction,
    grids: GridTypes,
    is_b: bool,
    with_globals: bool,
) -> None:
    """Give the staged codes their values, in place. `out` has a line of entries for each grid."""
    block, _, out, _ = begin(f)
    (row, rows, k, kc), globals = block.extent, _globals(block, with_globals)
    width, operands, values = panel_width(target), instruction.operands, block.data
    # A line is a row of `a`, or one value of K in all the weight's panels.
    (line0, lines), (start, count) = ((k, kc), (row, rows)) if is_b else ((row, rows), (k, kc))
    chunk, line_size = width * operands.itemsize, (4 * count + 511) & -256
    line_step, chunk_step = (chunk, block.stride * width) if is_b else (block.stride, chunk)
    entries = {role: out + i * line_size for i, (role, _) in enumerate(grids)}
    with f.loop(0, lines) as i:
        for number, (role, dtype) in enumerate(grids):
            origin, axes = block.grid(number)
            across, along = (axes.column, axes.row) if is_b else (axes.row, axes.column)
            line = origin + across.offset(line0 + i)
            scales.spread(target, dtype, line, along, globals, start, count, entries[role])
        with f.loop(0, count, width) as j:
            at = values + (i * line_step + j // width * chunk_step)
            staged = decode(target, at.load(code_type(operands)[width]), operands, FLOAT32)
            affine = Affine.of({role: (x + 4 * j).load(F32[width]) for role, x in entries.items()})
            inside = memory.first_lanes(count - j, width)
            at.store(instruction.from_row(select(inside, affine.values(staged), 0.0)))


@routine
def segment_scales(f: Function, target: Target, fmt: DType | None, with_globals: bool) -> None:
    """For each segment of K, a line of every row's scale. With no `fmt`, only the global one."""
    block, pitches, out, pitch = begin(f)
    (row, rows, k, kc), (origin, axes), segment = block.extent, block.grid(0), pitches.segment
    globals = _globals(block, with_globals)
    with f.loop(0, (kc + segment - 1) // segment) as i:
        if fmt:
            line = origin + axes.column.offset(k + i * segment)
            scales.spread(target, fmt, line, axes.row, globals, row, rows, out + i * pitch)
        else:
            same = (globals.factor.to(F32) / globals.divisor.to(F32)).splat(scales.OVERRUN)
            with f.loop(0, rows, scales.OVERRUN) as r:
                (out + (i * pitch + 4 * r)).store(same)
    block.update(segment_scales=out)


@routine
def lift(f: Function, target: Target, deficit: int) -> None:
    """Multiply the float32 rows of `a` by 2^deficit, which a decoder's shortcut leaves out.

    The products are then the true ones. A segment too large to be raised all the way, or too small
    to be lowered, goes as far as it safely can, and its scale supplies the rest.
    """
    block, pitches, _, _ = begin(f)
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
        room = (254 if deficit > 0 else 64) - (reduce(absmax.value, maximum) >> 23)
        raised = minimum(maximum(room, min(deficit, 0)), max(deficit, 0))
        gain, rest = (((power + 127) << 23).view(F32) for power in (raised, deficit - raised))
        with f.loop(start, stop, lanes) as k:
            (row + 4 * k).store((row + 4 * k).load(F32[lanes]) * gain)
        scale = a_scales + (i * pitches.a_scales + 4 * r)
        scale.store(scale.load(F32) * rest)
