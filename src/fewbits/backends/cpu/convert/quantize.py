"""Quantization: a scaled cast that chooses each band's scales just before it needs them.

So the source is read from memory once. Only a block too large for the cache, or a global scale,
takes a survey beforehand.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fewbits.arrays.buffers import Buffer, Spec, as_buffer, contiguous
from fewbits.arrays.operands import NO_GLOBALS, Scales
from fewbits.backends.cpu import memory, scales, tiers
from fewbits.backends.cpu.convert import cast
from fewbits.backends.cpu.convert.absmax import SHORT_BLOCKS, raise_peaks
from fewbits.backends.cpu.convert.bands import Bands, Copier, as_copied, copier
from fewbits.backends.cpu.decode import Vectors
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.tiling import tiling_of, whole_blocks
from fewbits.backends.shared.scaling import fitted, power_of_two
from fewbits.backends.shared.types import F64, I64, PTR, U8, code_type, float_type, sint
from fewbits.backends.shared.values import select
from fewbits.formats.dtypes import FLOAT32, Format, max_code, nan_code, numpy_dtype, working_format
from fewbits.formats.schemes import WHOLE, ScaleRule
from fewbits.plan.calls import Cast, Quantize
from fewbits.plan.dispatch import Runner
from fewbits.plan.walk import LARGE, merged, walk_of, with_long_rows

_SHORT_RUN = 256  # elements


class _Context(Record):
    """Follows the cast's arguments."""

    raise_peaks = Field(PTR)
    finite_only = Field()
    surveyed = Field(PTR)  # the whole grid's peaks, or null
    lowest = Field(F64)
    highest = Field(F64)


def _measure(
    context: _Context,
    plan: cast.CastParameters,
    work: Format,
    band: tuple[Value, ...],
    peaks: Value,
) -> None:
    """Write the peak of each block in a band: (its corner, rows, first column, columns)."""
    f, block = peaks.f, plan.grid.column.block
    with f.loop(0, scales.touched(block, *band[2:])[1] * work.itemsize, 64) as offset:
        (peaks + offset).store(f.value(0, U8[64]))
    context.raise_peaks.call(plan.source.address, *band, block, context.finite_only, peaks)


@routine
def survey(f: Function, target: Target, work: Format) -> None:
    """Raise the peaks, which stand in for the grid, by one tile."""
    address, plan_address, task, scratch = f.parameters(PTR, PTR, I64, PTR)
    arguments, plan, word = (
        cast.CastArguments(address),
        cast.CastParameters(plan_address),
        sint(work.bits),
    )
    top, rows, column, columns, (source, _, peaks, _) = cast.tile_of(arguments, plan, task)
    start, count = scales.touched(plan.grid.column.block, column, columns)
    with scales.blocks(plan.grid.row.block, top, rows) as (_, first, stop):
        corner = source + ((top + first) * plan.source.row + column * plan.source.column)
        _measure(
            _Context(arguments.end), plan, work, (corner, stop - first, column, columns), scratch
        )
        line = peaks + plan.grid.row.offset(top + first)
        with f.loop(0, count) as i:
            entry = line + (start + i) * plan.grid.column.stride
            peak = (scratch + i * work.itemsize).load(word)
            with f.when(peak > entry.atomic_load(word)):
                entry.atomic("umax", peak)


@routine
def choose(
    f: Function,
    target: Target,
    work: Format,
    element: Format,
    fmt: Format,
    rule: ScaleRule | None,
    given: bool,
) -> None:
    """Fill the part of a line of the grid that a band uses."""
    address, plan_address, *band, line, scratch = f.parameters(PTR, PTR, PTR, *[I64] * 3, PTR, PTR)
    arguments, plan = cast.CastArguments(address), cast.CastParameters(plan_address)
    context, stride, real = _Context(arguments.end), plan.grid.column.stride, float_type(work)
    start, count = scales.touched(plan.grid.column.block, *band[2:])
    line += start * stride
    local, ratio = context.surveyed.to(I64).eq(0), work.itemsize // fmt.itemsize
    with f.when(local):
        _measure(context, plan, work, tuple(band), scratch)
    peaks = select(
        local, scratch, context.surveyed + (line.to(I64) - arguments.grid.to(I64)) * ratio
    )
    step, lanes = select(local, work.itemsize, stride * ratio), 16
    with f.loop(0, count, lanes) as i:
        peak = memory.load(peaks + i * step, sint(work.bits)[lanes], step, count - i)
        if given:
            codes = memory.load(line + i * stride, code_type(fmt)[lanes], stride, count - i)
        elif rule:
            codes = power_of_two(peak, work, element, rule)
        else:
            top = arguments.globals.factor.to(real) * element.max
            limits = context.lowest.to(real), context.highest.to(real)
            codes = fitted(Vectors(target), peak, top, *limits, fmt)
        codes = select(peak > max_code(work), nan_code(fmt), codes)
        memory.store(line + i * stride, codes, stride, count - i)


def _surveyor(call: Cast, target: Target, finite_only: bool) -> Callable[[Buffer], Buffer]:
    """A function from the source to its blocks' peaks, which are strided as the grid is."""
    assert call.scales
    source, (grid, block), work = call.source, call.scales, working_format(call.source.dtype)
    strides = tuple(stride // grid.dtype.itemsize * work.itemsize for stride in grid.strides)
    spec = Spec(work, grid.shape, strides).broadcast_to(grid.shape)
    call = replace(call, scales=Scales(spec, block))
    walk = walk_of(call)
    tiling = tiling_of(walk, source.dtype.itemsize, scaled=walk.block[-1] != WHOLE)
    launch = cast.launch(call, walk, tiling, survey(target, work))
    context = _context(target, call, walk.block[-1], finite_only)

    def run(buffer: Buffer) -> Buffer:
        peaks = as_buffer("quantize", np.zeros(spec.span[1] // work.itemsize, numpy_dtype(work)))
        launch(cast.arguments(buffer, buffer, 0, peaks.address, NO_GLOBALS) + context(0, 0, 0))
        return peaks

    return run


def _context(target: Target, call: Cast, block: int, finite_only: bool) -> Callable[..., bytes]:
    """A function that packs a `_Context` from its other fields."""
    address = raise_peaks(
        target, call.source.dtype, block if block in SHORT_BLOCKS else None
    ).address
    return lambda *rest: _Context.layout.pack(address, finite_only, *rest)


def _global_scale(call: Quantize, target: Target) -> Callable[[Buffer], float]:
    if call.global_fit is None:
        return lambda _: 1.0
    rank, (top, lowest, highest) = len(call.source.shape), call.global_fit
    whole = Scales(contiguous(FLOAT32, (1,) * rank), (WHOLE,) * rank)
    order = sorted(range(rank), key=lambda axis: -abs(call.source.strides[axis]))
    shape, strides = (tuple(t[i] for i in order) for t in (call.source.shape, call.source.strides))
    source = replace(call.source, shape=shape, strides=strides)  # any order will do
    reading = with_long_rows(Cast(source, source, call.encode.rounding, whole))
    peak_of = _surveyor(reading, target, finite_only=True)

    def run(source: Buffer) -> float:
        peak = peak_of(source).owner
        if not peak.view(f"u{peak.itemsize}").any():  # as an integer, in case subnormals flush
            return 1.0
        return float(np.float32(min(max(peak.item() / top, lowest), highest)))

    return run


def _with_cast(call: Quantize, encode: Cast) -> Quantize:
    assert encode.scales
    return replace(call, source=encode.source, encode=encode, scales=encode.scales)


def _direct(call: Quantize, target: Target) -> Runner:
    """It is given the global scale."""
    call = _with_cast(call, with_long_rows(call.encode))
    source, element, walk = call.source, call.element, walk_of(call.encode)
    work, size = working_format(source.dtype), source.dtype.itemsize
    chooses = not (call.given and element.has_nan)
    tiling = whole_blocks(walk, size) if chooses else None
    peaks_of = None
    if chooses and tiling is None:
        peaks_of = _surveyor(call.encode, target, element.has_nan)
    chooser = choose(target, work, element, call.scales.format, call.rule, call.given)
    fits = not (call.given or call.global_fit) and work == FLOAT32
    task = cast.converter(call.encode, target, walk, fits)
    tiling = tiling or tiling_of(walk, size, True)
    launch = cast.launch(call.encode, walk, tiling, task, chooser.address if chooses else 0)
    context = _context(target, call.encode, walk.block[-1], element.has_nan) if chooses else None

    def run(source: Buffer, out: Buffer, key: int, grid: Buffer, factor: float) -> None:
        peaks = peaks_of(source) if peaks_of else None
        surveyed = peaks.address if peaks else 0
        rest = context(surveyed, call.fit.lowest, call.fit.highest) if context else b""
        launch(cast.arguments(source, out, key, grid.address, (factor, 1.0)) + rest)

    return run


def _bands(call: Quantize) -> Bands | None:
    """For a large source that would be gathered, or read in short runs. Noise goes by position."""
    source, block = call.source, call.scales.block
    if source.size < LARGE or call.encode.rounding.mode == "stochastic":
        return None
    *outer, last = merged(source.shape, [source.strides], range(len(block)))
    if last.strides == (source.dtype.itemsize,) and (not outer or last.length > _SHORT_RUN):
        return None
    return Bands.of(source, {axis: n for axis, n in enumerate(block[:-1]) if n != WHOLE})


def _in_bands(call: Quantize, target: Target, bands: Bands) -> Runner:
    (grid_spec, block), codes = call.scales, call.encode.out
    height = block[bands.axis]

    def prepare(count: int) -> tuple[Copier, Runner]:
        source, scales = bands.part(call.source, count), bands.part(grid_spec, -(-count // height))
        encode = replace(
            call.encode,
            source=as_copied(source),
            out=bands.part(codes, count),
            scales=Scales(scales, block),
        )
        return copier(source, target), _direct(_with_cast(call, encode), target)

    plans = list(bands.plans(prepare))

    def run(source: Buffer, out: Buffer, key: int, grid: Buffer, factor: float) -> None:
        for start, (copy, part) in plans:
            band, scales = (
                bands.at(source, call.source, start),
                bands.at(grid, grid_spec, start // height),
            )
            part(copy(band), bands.at(out, codes, start), key, scales, factor)

    return run


def prepare(call: Quantize, target: Target) -> Runner:
    bands, global_scale_of = _bands(call), _global_scale(call, target)
    encode = _in_bands(call, target, bands) if bands else _direct(call, target)

    def run(source: Buffer, out: Buffer, key: int, grid: Buffer, factor: float | None) -> float:
        if not source.spec.size and not call.given:
            grid.numpy(call.scales.grid).fill(1)
        factor = factor or global_scale_of(source)
        encode(source, out, key, grid, factor)
        return factor

    return run


KERNELS = tiers.kernels(prepare)
