"""Quantization: a cast that first chooses the scales of its own tile, so the source is read once.

Only blocks that no tile holds, and a global scale, take a survey beforehand.
"""

from __future__ import annotations

from dataclasses import replace

from fewbits.arrays.buffers import Spec, contiguous
from fewbits.arrays.devices import Gpu
from fewbits.arrays.operands import Scales
from fewbits.backends.gpu import launch
from fewbits.backends.gpu.cast import Pass, cast_tile
from fewbits.backends.gpu.fill import fill
from fewbits.backends.gpu.isa import Tiles
from fewbits.backends.gpu.language import Program, Tile
from fewbits.backends.gpu.launch import GpuLaunch, number
from fewbits.backends.gpu.memory import Strided, power_of_two_above
from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.scaling import Conversion, fitted, power_of_two
from fewbits.backends.shared.types import U32, float_type, sint
from fewbits.backends.shared.values import select
from fewbits.formats.dtypes import (
    E8M0,
    FLOAT32,
    Format,
    Integer,
    max_code,
    nan_code,
    sign_bit,
    working_format,
)
from fewbits.formats.schemes import WHOLE
from fewbits.plan.calls import Cast, Fit, Quantize
from fewbits.plan.launches import Allocate, Commands, bound
from fewbits.plan.walk import walk_of

_LARGEST_TILE = 128 << 10  # bytes in the working format: half of a multiprocessor's registers


def _tile_of_blocks(call: Cast) -> tuple[int, int] | None:
    """A tile that cuts no block, if one fits."""
    walk = walk_of(call)
    *batch, tall, wide = map(min, walk.shape, walk.block)
    ragged = (
        n.bit_count() > 1 and n < length
        for n, length in zip((tall, wide), walk.shape[-2:], strict=True)
    )
    height, width = cast_tile(call, walk)
    tall, wide = power_of_two_above(tall), power_of_two_above(wide)
    if any(ragged) or max(batch, default=1) > 1:
        return None
    columns = max(wide, 16, min(width, height * width // tall))
    rows = max(tall, height * width // columns)
    fits = rows * columns * working_format(call.source.dtype).itemsize <= _LARGEST_TILE
    return (rows, columns) if fits else None


def _peaks(part: Pass, codes: Tile, finite_only: bool) -> Tile:
    """The largest magnitude of each run. Floats are compared as integers, so NaN wins."""
    dtype, inside = part.call.source.dtype, part.window.indices()[1]
    work = working_format(dtype)
    sizes = decode(Tiles(part.f.gpu), codes, dtype, work).view(sint(work.bits)) & sign_bit(work) - 1
    if finite_only:
        sizes = select(sizes > max_code(work), 0, sizes)
    if inside is not None and isinstance(dtype, Format) and not dtype.subnormals:  # 0 is no zero
        sizes = select(inside, sizes, 0)
    return part.blocks.maximum(sizes)


def _peaks_grid(part: Pass) -> Strided:
    """It has the layout of the contiguous grid of scales."""
    assert part.call.scales
    size, bits = part.call.scales.format.itemsize, working_format(part.call.source.dtype).bits
    return Strided(
        part.f.pointer("peaks", sint(bits)), tuple(s // size for s in part.walk.strides[2])
    )


def _scratch(dtype: Format | Integer, shape: tuple[int, ...], home: Spec) -> Spec:
    return contiguous(dtype, shape, home.library, home.device)


def _survey(call: Cast, gpu: Gpu, finite_only: bool) -> Commands:
    """Fill the slot "peaks" with those of the source's blocks."""
    assert call.scales
    spec = _scratch(working_format(call.source.dtype), call.scales.grid.shape, call.home)
    part = Pass.of("survey", call, gpu)
    part.blocks.raise_to(_peaks_grid(part), _peaks(part, part.load(), finite_only))
    zeros = bound(fill(spec, gpu), out="peaks", code=0)
    return [Allocate("peaks", spec), *zeros, GpuLaunch.of(part.f, call.home)]


def _find_global_scale(call: Cast, fit: Fit, gpu: Gpu) -> Commands:
    rank, work = len(call.source.shape), working_format(call.source.dtype)
    whole = Scales(Spec(FLOAT32, (1,) * rank, (0,) * rank), (WHOLE,) * rank)
    survey = _survey(replace(call, scales=whole), gpu, finite_only=True)
    f = Program("global_scale", gpu, 1, warps=1)
    peak, top = f.pointer("peak", sint(work.bits)).load([]), f.constant(fit.top, float_type(work))
    f.pointer("out", U32).store([], fitted(Tiles(gpu), peak, top, fit.lowest, fit.highest, FLOAT32))
    choose = bound([GpuLaunch.of(f, call.home)], peak="peaks", out="factor")
    return [*survey, Allocate("factor", _scratch(FLOAT32, (), call.home)), *choose]


def _choose(call: Quantize, part: Pass, peaks: Tile, factor: Tile) -> Tile:
    """The scales' codes. Every program that touches a block stores the same one."""
    work, fmt = working_format(call.source.dtype), call.scales.format
    if call.given:
        codes = part.blocks.load(part.grid())
    elif call.rule:
        codes = power_of_two(peaks, work, call.element, call.rule)
    else:
        top = factor.to(float_type(work)) * call.fit.top
        codes = fitted(Tiles(part.f.gpu), peaks, top, call.fit.lowest, call.fit.highest, fmt)
    if not call.element.has_nan:
        codes = select(peaks > max_code(work), nan_code(fmt), codes)
    part.blocks.store(part.grid(), codes)
    return codes


def _chooses(call: Quantize) -> bool:
    return not (call.given and call.element.has_nan)


def _program(call: Quantize, gpu: Gpu, tile: tuple[int, int] | None) -> Program:
    part, fmt = Pass.of("quantize", call.encode, gpu, tile), call.scales.format
    codes, factor = part.load(), number(part.f, "factor")
    if not _chooses(call):
        scales = part.blocks.load(part.grid())
    elif tile:
        scales = _choose(call, part, _peaks(part, codes, call.element.has_nan), factor)
    else:
        scales = _choose(call, part, part.blocks.load(_peaks_grid(part)), factor)
    fits = not (call.given or call.has_global) and working_format(call.source.dtype) == FLOAT32
    how = Conversion.of(call.encode, fits)
    if how.inverts:  # the code of the reciprocal, and NaN's own for NaN
        factors = decode(Tiles(gpu), max_code(E8M0) - scales, fmt, FLOAT32)
    else:
        factors = decode(Tiles(gpu), scales, fmt, FLOAT32) * factor
    part.finish(how, codes, factors)
    return part.f


def prepare(call: Quantize, gpu: Gpu) -> Commands:
    if not call.work:  # rows of no elements still have a scale each
        one = call.scales.format.bias << call.scales.format.mantissa_bits
        return [] if call.given else bound(fill(call.results[1], gpu), out="grid", code=one)
    commands = _find_global_scale(call.encode, call.global_fit, gpu) if call.global_fit else []
    tile = _tile_of_blocks(call.encode) if _chooses(call) else None
    if _chooses(call) and not tile:
        commands += _survey(call.encode, gpu, call.element.has_nan)
    return [*commands, GpuLaunch.of(_program(call, gpu, tile), call.home)]


def _summarize(call: Quantize, gpu: Gpu) -> str:
    if not _chooses(call):
        return "one pass"
    passes = (
        "one pass" if _tile_of_blocks(call.encode) else "a pass for the peaks, and one to encode"
    )
    return passes + ", after one for any global scale" * bool(call.global_fit)


KERNEL = launch.kernel("quantize", prepare, _summarize)
