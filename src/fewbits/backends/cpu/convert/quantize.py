"""Quantization: a scaled cast that chooses the scales of a band of rows just before encoding it.

So the source is read from memory once. Only a block too large for the cache, or a global scale,
needs a survey: an earlier pass that finds the absmax of every block.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fewbits.arrays.buffers import Spec, contiguous
from fewbits.arrays.operands import Scales
from fewbits.backends.cpu import memory, scales, tiers
from fewbits.backends.cpu.convert import cast
from fewbits.backends.cpu.convert.absmax import SHORT_BLOCKS, update_absmax
from fewbits.backends.cpu.convert.bands import Bands, as_copied, copy
from fewbits.backends.cpu.decode import Vectors
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.tiling import tiling_of, whole_blocks
from fewbits.backends.shared.scaling import fitted, power_of_two
from fewbits.backends.shared.types import F64, I64, PTR, U8, code_type, float_type, sint
from fewbits.backends.shared.values import select
from fewbits.formats.dtypes import FLOAT32, DType, Format, max_code, nan_code, working_format
from fewbits.formats.elements import reach
from fewbits.formats.schemes import WHOLE, ScaleRule
from fewbits.plan.blocks import Block, Slots
from fewbits.plan.calls import Cast, Fit, Quantize
from fewbits.plan.launches import Allocate, Commands, InPython, bound
from fewbits.plan.walk import LARGE, Walk, merged, walk_of, with_long_rows

_SHORT_RUN = 256  # elements


class _ChooseArguments(Record):
    """What `choose` and `survey` need. It follows the cast's arguments."""

    update_absmax = Field(PTR)
    finite_only = Field()
    surveyed = Field(PTR)  # the absmax of every block, or null if there was no survey
    lowest = Field(F64)
    highest = Field(F64)
    blank = Field(F64)

    def measure(
        self, parameters: cast.CastParameters, work: Format, band: list[Value], out: Value
    ) -> None:
        """Write the absmax of each block in a band: (its corner, rows, first column, columns)."""
        f, block = out.f, parameters.grid.column.block
        with f.loop(0, scales.touched(block, *band[2:])[1] * work.itemsize, 64) as offset:
            (out + offset).store(f.value(0, U8[64]))
        self.update_absmax.call(parameters.source.address, *band, block, self.finite_only, out)


@routine
def survey(f: Function, target: Target, work: Format) -> None:
    """Fold one tile into the absmax of each block. That array takes the place of the grid."""
    address, fixed, task, scratch = f.parameters(PTR, PTR, I64, PTR)
    arguments, parameters = cast.CastArguments(address), cast.CastParameters(fixed)
    top, rows, left, columns, (source, *_, absmax) = cast.tile_of(arguments, parameters, task, 1)
    start, count = scales.touched(parameters.grid.column.block, left, columns)
    word = sint(work.bits)
    with scales.blocks(parameters.grid.row.block, top, rows) as (_, first, stop):
        corner = source + ((top + first) * parameters.source.row + left * parameters.source.column)
        context = _ChooseArguments(arguments.end)
        context.measure(parameters, work, [corner, stop - first, left, columns], scratch)
        line = absmax + parameters.grid.row.offset(top + first)
        with f.loop(0, count) as i:
            entry = line + (start + i) * parameters.grid.column.stride
            largest = (scratch + i * work.itemsize).load(word)
            with f.when(largest > entry.atomic_load(word)):
                entry.atomic("umax", largest)


@routine
def choose(
    f: Function,
    target: Target,
    work: Format,
    element: DType,
    fmt: Format,
    rule: ScaleRule | None,
    given: bool,
) -> None:
    """Choose the scales that one band of rows uses, and write them to its line of the grid."""
    address, fixed, *band, line, scratch = f.parameters(PTR, PTR, PTR, I64, I64, I64, PTR, PTR)
    arguments, parameters = cast.CastArguments(address), cast.CastParameters(fixed)
    context, stride = _ChooseArguments(arguments.end), parameters.grid.column.stride
    start, count = scales.touched(parameters.grid.column.block, *band[2:])
    line += start * stride
    local, ratio = context.surveyed.to(I64).eq(0), work.itemsize // fmt.itemsize
    with f.when(local):
        context.measure(parameters, work, band, scratch)
    surveyed = context.surveyed + (line.to(I64) - arguments.grids[0].value.to(I64)) * ratio
    absmax, real = select(local, scratch, surveyed), float_type(work)
    step, lanes = select(local, work.itemsize, stride * ratio), 16
    with f.loop(0, count, lanes) as i:
        largest = memory.load(absmax + i * step, sint(work.bits)[lanes], step, count - i)
        if given:
            codes = memory.load(line + i * stride, code_type(fmt)[lanes], stride, count - i)
        elif rule:
            codes = power_of_two(largest, work, element, rule)
        else:
            top = arguments.globals.factor.to(real) * reach(element)
            limits = context.lowest.to(real), context.highest.to(real), context.blank.to(real)
            codes = fitted(Vectors(target), largest, top, limits, fmt)
        codes = select(largest > max_code(work), nan_code(fmt), codes)
        memory.store(line + i * stride, codes, stride, count - i)


def _survey(call: Cast, target: Target, finite_only: bool) -> Commands:
    """Fill the slot "absmax" with that of each block of the source, strided as the grid is."""
    assert call.scales
    source, grid, work = call.source, call.scales.grid, working_format(call.source.dtype)
    strides = tuple(stride // grid.dtype.itemsize * work.itemsize for stride in grid.strides)
    spec = Spec(work, grid.shape, strides).broadcast_to(grid.shape)
    call = replace(call, scales=Scales.only(spec, call.scales.block))
    walk = walk_of(call)
    tiling = tiling_of(walk, source.dtype.itemsize, scaled=walk.block[-1] != WHOLE)
    arguments = cast.CastArguments.template(
        source="source", out=None, grids=scales.addresses_of(["absmax"]), key=0, globals=bytes(16)
    )
    arguments += _context(target, call, walk, finite_only, Fit(0, 0, 0))
    allocate = Allocate("absmax", contiguous(work, (spec.span[1] // work.itemsize,)), zeroed=True)
    return [allocate, cast.launch_of(survey(target, work), call, walk, tiling, arguments)]


def _context(
    target: Target, call: Cast, walk: Walk, finite_only: bool, fit: Fit, surveyed: bool = False
) -> Block:
    short_block = walk.block[-1] if walk.block[-1] in SHORT_BLOCKS else None
    return _ChooseArguments.template(
        update_absmax=update_absmax(target, call.source.dtype, short_block),
        finite_only=finite_only,
        surveyed="absmax" if surveyed else None,
        lowest=fit.lowest,
        highest=fit.highest,
        blank=fit.blank,
    )


def _find_global_scale(call: Quantize, fit: Fit, target: Target) -> Commands:
    rank = len(call.source.shape)
    whole = Scales.only(contiguous(FLOAT32, (1,) * rank), (WHOLE,) * rank)
    order = sorted(range(rank), key=lambda axis: -abs(call.source.strides[axis]))
    shape, strides = (tuple(t[i] for i in order) for t in (call.source.shape, call.source.strides))
    source = replace(call.source, shape=shape, strides=strides)  # any order will do
    reading = with_long_rows(Cast(source, source, call.encode.rounding, whole))

    def choose_factor(slots: Slots) -> None:
        largest = slots["absmax"].owner
        if largest.view(f"u{largest.itemsize}").any():  # as an integer, in case subnormals flush
            scale = min(max(largest.item() / fit.top, fit.lowest), fit.highest)
            slots["factor"] = float(np.float32(scale))

    return [*_survey(reading, target, True), InPython("the global scale", choose_factor)]


def _with_cast(call: Quantize, encode: Cast) -> Quantize:
    assert encode.scales
    return replace(call, source=encode.source, encode=encode, scales=encode.scales)


def _encode(call: Quantize, target: Target) -> Commands:
    """Choose the blocks' scales and encode the elements. Any global scale is already known."""
    call = _with_cast(call, with_long_rows(call.encode))
    encode, element, walk = call.encode, call.element, walk_of(call.encode)
    work, size = working_format(call.source.dtype), call.source.dtype.itemsize
    fits = not (call.given or call.has_global) and work == FLOAT32
    task, arguments = cast.converter(encode, target, walk, fits), cast.arguments_of(encode)
    if call.given and element.has_nan:  # no scale is chosen, nor changed to NaN
        return [cast.launch_of(task, encode, walk, tiling_of(walk, size, True), arguments)]
    tiling = whole_blocks(walk, size)
    first = [] if tiling else _survey(encode, target, element.has_nan)
    arguments += _context(target, encode, walk, element.has_nan, call.fit, surveyed=not tiling)
    chooser = choose(target, work, element, call.scales.format, call.rule, call.given)
    tiling = tiling or tiling_of(walk, size, True)
    return [*first, cast.launch_of(task, encode, walk, tiling, arguments, chooser)]


def _bands(call: Quantize) -> Bands | None:
    """Bands to copy a large, badly strided source in. Not with noise, which depends on position."""
    source, block = call.source, call.scales.block
    if source.size < LARGE or call.encode.rounding.mode == "stochastic":
        return None
    *outer, last = merged(source.shape, [source.strides], range(len(block)))
    if last.strides == (source.dtype.itemsize,) and (not outer or last.length > _SHORT_RUN):
        return None
    return Bands.of(source, {axis: n for axis, n in enumerate(block[:-1]) if n != WHOLE})


def _encode_in_bands(call: Quantize, target: Target, bands: Bands) -> Commands:
    grid, block, codes = call.scales.grid, call.scales.block, call.encode.out
    height = block[bands.axis]

    def one_band(count: int) -> Commands:
        source, out = bands.part(call.source, count), bands.part(codes, count)
        own = Scales.only(bands.part(grid, -(-count // height)), block)
        encode = replace(call.encode, source=as_copied(source), out=out, scales=own)
        rest = _encode(_with_cast(call, encode), target)
        return copy(source, target, "source", "band") + bound(rest, source="band")

    commands: Commands = []
    for start, band in bands.each(one_band):
        source, out = bands.at("source", call.source, start), bands.at("out", codes, start)
        line = bands.at("grid", grid, start // height)
        commands += bound(band, source=source, out=out, grid=line)
    return commands


def prepare(call: Quantize, target: Target) -> Commands:
    commands: Commands = []
    if not call.source.size and not call.given:  # rows of no elements still have a scale each
        ones = InPython("scales of 1", lambda slots: slots["grid"].numpy(call.scales.grid).fill(1))
        commands.append(ones)
    if call.global_fit:
        commands += _find_global_scale(call, call.global_fit, target)
    bands = _bands(call)
    return commands + (_encode_in_bands(call, target, bands) if bands else _encode(call, target))


KERNELS = tiers.kernels(prepare)
