"""The cast kernel, which with scales also quantizes and dequantizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from fewbits.arrays.operands import NO_GLOBALS
from fewbits.backends.cpu import bits, memory, scales
from fewbits.backends.cpu.decode import Vectors
from fewbits.backends.cpu.jit.compiler import Routine, Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable
from fewbits.backends.cpu.jit.record import Field, Nested, Pointer, Record, Repeated
from fewbits.backends.cpu.launch import CpuLaunch, launch
from fewbits.backends.cpu.memory import Strides, strides_of
from fewbits.backends.cpu.tiling import TaskTile, Tiling, locate, tiling_of
from fewbits.backends.shared.encode import noise
from fewbits.backends.shared.scaling import Affine, Conversion, convert
from fewbits.backends.shared.types import F32, I64, PTR, U64, code_type
from fewbits.backends.shared.values import minimum, select
from fewbits.formats.dtypes import DType
from fewbits.formats.packing import round_up
from fewbits.formats.schemes import MOST_GRIDS
from fewbits.plan.blocks import Block
from fewbits.plan.calls import Cast
from fewbits.plan.launches import Commands
from fewbits.plan.walk import Walk, blocks_of, walk_of, with_long_rows

_PREFETCH_AHEAD = 4096  # bytes, measured on Zen 3
_STREAM_FROM = 32 << 20  # output bytes, past which no last-level cache would keep them


Factors: TypeAlias = Callable[[Value], Affine[Value] | None]


class CastArguments(Record):
    """What changes from call to call. When quantizing, what `choose` needs comes after it."""

    source = Field(PTR)
    out = Field(PTR)
    grids = Repeated(Pointer, MOST_GRIDS)
    key = Field(U64)
    globals = Nested(scales.GlobalScales)


class CastParameters(Record):
    """Followed by the tiling."""

    source = Nested(Strides)
    out = Nested(Strides)
    index = Nested(Strides)
    grids = Nested(scales.Grids)
    line_size = Field()  # bytes of scratch for each grid's entries along a row
    ahead = Field()  # bytes to prefetch
    stream = Field()  # whether to use non-temporal stores
    # If not null, fills a line of the grid just before it is read. It is called with (arguments,
    # parameters, the source's corner, rows, first column, columns, the line, scratch).
    choose = Field(PTR)

    @property
    def grid(self) -> scales.GridAxes:
        """The axes of the scales."""
        return self.grids.axes[0]


class _CastVariant(NamedTuple):
    """The part of a `Cast` that the code is specialized on."""

    conversion: Conversion
    coarse: bool
    sub_byte_source: bool
    sub_byte_out: bool


def _along(index: Value, step: Value, dtype: DType, sub_byte: bool) -> Value:
    """The offset in bytes of element `index` of a row."""
    return (index * dtype.bits >> 3 if sub_byte else index) * step


def _factors(
    variant: _CastVariant, parameters: CastParameters, left: Value, lines: Value, lanes: int
) -> Factors:
    """A function that gives the scales of the vector `j` columns from the tile's `left` edge."""
    blocks, size = [axes.column.block for axes in parameters.grids.axes], parameters.line_size

    def entries(i: int, j: Value) -> Value:
        if not variant.coarse:
            return (lines + (i * size + 4 * j)).load(F32[lanes])
        return scales.coarse(lines + i * size, blocks[i], (left & (blocks[i] - 1)) + j, lanes)

    roles = [role for role, _ in variant.conversion.grids]
    return lambda j: Affine.of({x: entries(i, j) for i, x in enumerate(roles)}) if roles else None


def _row(
    target: Target,
    variant: _CastVariant,
    parameters: CastParameters,
    key: Value,
    starts: tuple[Value, Value, Value],
    columns: Value,
    factors: Factors,
    lost: Variable,
) -> None:
    """Convert one row of a tile, given where its source, output and logical index start."""
    f, lanes, (source, out, index) = key.f, _lanes(target, variant), starts
    source_step, out_step = parameters.source.column, parameters.out.column
    index_step, ahead = parameters.index.column, parameters.ahead
    conversion, size = variant.conversion, variant.conversion.out.itemsize
    # To stream, a short first vector brings the output to alignment. That would cut across blocks
    # and bytes, so scaled casts, whose output is always new memory, leave the code out.
    alignment = min(64, lanes * size)
    misalignment = out.to(I64) & (alignment - 1)
    stream = parameters.stream.ne(0) & (misalignment & (size - 1)).eq(0) & (not conversion.grids)
    head = ((0 - misalignment) & (alignment - 1)) // size
    done, step = f.variable(0), Variable(select(stream & (head > 0), head, lanes))
    with f.repeat(lambda: done.value < columns):
        j = done.value
        count = minimum(step.value, columns - j)
        codes_at = source + _along(j, source_step, conversion.source, variant.sub_byte_source)
        out_at = out + _along(j, out_step, conversion.out, variant.sub_byte_out)
        memory.prefetch(codes_at + ahead, lanes * conversion.source.itemsize)
        if variant.sub_byte_source:
            codes = bits.load(codes_at, conversion.source.bits, lanes, source_step, count)
        else:
            codes = memory.load(codes_at, code_type(conversion.source)[lanes], source_step, count)
        random = None
        if conversion.rounding.mode == "stochastic":
            offsets = f.vector(I64, range(lanes)) * index_step
            random = noise((offsets + (index + j * index_step)).to(U64), key)
        watch = partial(memory.note_nan, lost, count)
        result = convert(Vectors(target), conversion, codes, factors(j), random, watch)
        if variant.sub_byte_out:
            bits.store(out_at, result, conversion.out.bits, out_step, count)
        else:
            streamed = stream & count.eq(lanes)
            with f.when(streamed):
                out_at.stream(result)
            with f.when(~streamed):
                memory.prefetch(out_at + _PREFETCH_AHEAD, lanes * size)
                memory.store(out_at, result, out_step, count)
        done.value, step.value = j + count, f.value(lanes, I64)


def tile_of(
    arguments: CastArguments, parameters: CastParameters, task: Value, grids: int
) -> TaskTile:
    """A task's tile, with its origins in the source, the output, the logical index and grids."""
    bases = [arguments.source, arguments.out, task.f.value(0, I64)]
    return locate(parameters.end, task, bases + [x.value for x in arguments.grids[:grids]])


@routine
def cast(f: Function, target: Target, variant: _CastVariant) -> None:
    address, fixed, task, scratch = f.parameters(PTR, PTR, I64, PTR)
    arguments, parameters = CastArguments(address), CastParameters(fixed)
    conversion, lanes = variant.conversion, _lanes(target, variant)
    top, rows, left, columns, origins = tile_of(arguments, parameters, task, len(conversion.grids))
    source, out, index, *grids = origins
    source += _along(left, parameters.source.column, conversion.source, variant.sub_byte_source)
    out += _along(left, parameters.out.column, conversion.out, variant.sub_byte_out)
    index += left * parameters.index.column
    factors = _factors(variant, parameters, left, scratch, lanes)
    lost = f.variable(0)
    with scales.blocks(parameters.grid.row.block, top, rows) as (_, first, stop):
        for i, (_, dtype) in enumerate(conversion.grids):
            axes = parameters.grids.axes[i]
            line = grids[i] + axes.row.offset(top + first)
            if len(grids) == 1:
                with f.when(parameters.choose.to(I64).ne(0)):
                    corner = source + (top + first) * parameters.source.row
                    band = (corner, stop - first, left, columns)
                    parameters.choose.call(address, fixed, *band, line, scratch)
            along = (line, axes.column, arguments.globals, left, columns)
            entries = scratch + i * parameters.line_size
            scales.spread(target, dtype, *along, entries, conversion.inverts, variant.coarse)
        with f.loop(top + first, top + stop) as row:
            reads = source + row * parameters.source.row
            starts = reads, out + row * parameters.out.row, index + row * parameters.index.row
            _row(target, variant, parameters, arguments.key, starts, columns, factors, lost)
    f.exit(lost.value)


def _lanes(target: Target, variant: _CastVariant) -> int:
    """Lanes: a register of the narrowest codes, or two of float32 on the slower paths."""
    sizes = variant.conversion.source.itemsize, variant.conversion.out.itemsize
    narrowest = min(*sizes, 2)
    quick = variant.conversion.rounding.mode == "nearest" and max(sizes) < 8
    lanes = target.vector_bits // (8 * narrowest if quick else 16)
    return max(lanes, 16) if variant.sub_byte_out else lanes  # so that they fill two bytes


def converter(call: Cast, target: Target, walk: Walk, fits: bool = False) -> Routine:
    sub_byte = (call.sub_byte_source, call.sub_byte_out)
    coarse = all(x[-1] >= scales.COARSE and x[-1].bit_count() == 1 for x in blocks_of(call, walk))
    return cast(target, _CastVariant(Conversion.of(call, fits), coarse, *sub_byte))


def launch_of(
    task: Routine,
    call: Cast,
    walk: Walk,
    tiling: Tiling,
    arguments: Block,
    choose: Routine | None = None,
) -> CpuLaunch:
    """Launch a routine that reads `CastParameters`, with a task for each tile of a cast."""
    (source, out, index, *grids), (rows, columns) = walk.strides, tiling.tile
    size = call.out.dtype.itemsize
    dense = out[-1] == size and columns >= 2048
    ahead, row_size = _PREFETCH_AHEAD, columns * call.source.dtype.itemsize
    if call.scales and min(rows, walk.shape[-2]) > 1:  # what comes next is below
        ahead = -(-ahead // row_size) * source[-2]
    axes = (scales.GridAxes.of(*each) for each in zip(grids, blocks_of(call, walk), strict=False))
    line_size = 8 * round_up(columns + 128, 64)
    parameters = CastParameters.template(
        source=strides_of(source),
        out=strides_of(out),
        index=strides_of(index),
        grids=scales.Grids.of(list(axes)),
        line_size=line_size,
        ahead=ahead,
        stream=dense and call.out.size * size >= _STREAM_FROM,
        choose=choose,
    )
    scratch, cost = line_size * len(grids), 0.15 * call.source.size
    return launch(task, tiling.tasks, arguments, (*parameters, tiling.pack()), cost, scratch)


def arguments_of(call: Cast) -> Block:
    factor, divisor = ("factor", "divisor") if call.scales else NO_GLOBALS
    globals = scales.GlobalScales.template(factor=factor, divisor=1.0 if call.divide else divisor)
    grids = scales.addresses_of(call.scales.slots if call.scales else ())
    key = "key" if call.rounding.mode == "stochastic" else 0
    return CastArguments.template(source="source", out="out", grids=grids, key=key, globals=globals)


def prepare(call: Cast, target: Target) -> Commands:
    walk = walk_of(call := with_long_rows(call))
    tiling = tiling_of(walk, call.source.dtype.itemsize, scaled=call.scales is not None)
    return [launch_of(converter(call, target, walk), call, walk, tiling, arguments_of(call))]
