"""Quantization: a cast that first chooses the scales of its own tile, so the source is read once.

A global scale, and blocks too large for a tile, need a pass beforehand to find the absmax.
"""

from __future__ import annotations

from dataclasses import replace

from fewbits.arrays.buffers import Spec
from fewbits.arrays.devices import Gpu
from fewbits.arrays.operands import Scales
from fewbits.backends.gpu import launch
from fewbits.backends.gpu.cast import CastProgram, cast_tile
from fewbits.backends.gpu.fill import fill
from fewbits.backends.gpu.isa import GpuIsa
from fewbits.backends.gpu.language import Program, Tile
from fewbits.backends.gpu.launch import GpuLaunch, float_argument
from fewbits.backends.gpu.memory import Strided, next_power_of_2, scratch
from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.scaling import Conversion, fitted, power_of_two
from fewbits.backends.shared.types import U32, float_type, sint
from fewbits.backends.shared.values import select
from fewbits.formats import dtypes
from fewbits.formats.dtypes import E8M0, FLOAT32, Format, working_format
from fewbits.formats.schemes import WHOLE
from fewbits.plan.calls import Cast, Fit, Quantize
from fewbits.plan.launches import Allocate, Commands, bound
from fewbits.plan.walk import walk_of

_LARGEST_TILE = 128 << 10  # bytes in the working format: half of a multiprocessor's registers


def _tile_of_blocks(call: Cast) -> tuple[int, int] | None:
    """A tile that cuts no block, if one fits."""
    walk = walk_of(call)
    *batch, tall, wide = map(min, walk.shape, walk.block)
    sides = zip((tall, wide), walk.shape[-2:], strict=True)
    if any(n.bit_count() > 1 and n < length for n, length in sides) or max(batch, default=1) > 1:
        return None
    height, width = cast_tile(call, walk)
    tall, wide = next_power_of_2(tall), next_power_of_2(wide)
    columns = max(wide, 16, min(width, height * width // tall))
    rows = max(tall, height * width // columns)
    fits = rows * columns * working_format(call.source.dtype).itemsize <= _LARGEST_TILE
    return (rows, columns) if fits else None


def _absmax(part: CastProgram, codes: Tile, finite_only: bool) -> Tile:
    """The largest magnitude of each run. Floats are compared as integers, so NaN wins."""
    dtype, inside = part.call.source.dtype, part.window.indices()[1]
    work = working_format(dtype)
    values = decode(GpuIsa(part.f.gpu), codes, dtype, work)
    magnitudes = values.view(sint(work.bits)) & dtypes.sign_bit(work) - 1
    if finite_only:
        magnitudes = select(magnitudes > dtypes.max_code(work), 0, magnitudes)
    # A load gives code 0 past the edges, which in a format such as e8m0 is not the value 0.
    if inside is not None and isinstance(dtype, Format) and not dtype.subnormals:
        magnitudes = select(inside, magnitudes, 0)
    return part.blocks.maximum(magnitudes)


def _absmax_grid(part: CastProgram) -> Strided:
    """The scratch array of each block's absmax, laid out as the contiguous grid of scales is."""
    assert part.call.scales
    size, bits = part.call.scales.format.itemsize, working_format(part.call.source.dtype).bits
    strides = tuple(s // size for s in part.walk.strides[3])
    return Strided(part.f.pointer("absmax", sint(bits)), strides)


def _absmax_pass(call: Cast, gpu: Gpu, finite_only: bool) -> Commands:
    """Fill the slot "absmax" with the largest magnitude in each block of the source."""
    assert call.scales
    spec = scratch(working_format(call.source.dtype), call.scales.grid.shape, call.home)
    part = CastProgram.of("find_absmax", call, gpu)
    part.blocks.atomic_max(_absmax_grid(part), _absmax(part, part.load(), finite_only))
    zeros = bound(fill(spec, gpu), out="absmax", code=0)
    return [Allocate("absmax", spec), *zeros, GpuLaunch.of(part.f, call.home)]


def _find_global_scale(call: Cast, fit: Fit, gpu: Gpu) -> Commands:
    rank, work = len(call.source.shape), working_format(call.source.dtype)
    whole = Scales.only(Spec(FLOAT32, (1,) * rank, (0,) * rank), (WHOLE,) * rank)
    first_pass = _absmax_pass(replace(call, scales=whole), gpu, finite_only=True)
    f = Program("global_scale", gpu, 1, warps=1)
    absmax = f.pointer("absmax", sint(work.bits)).load([])
    top = f.constant(fit.top, float_type(work))
    code = fitted(GpuIsa(gpu), absmax, top, fit[1:], FLOAT32)
    f.pointer("out", U32).store([], code)
    choose = bound([GpuLaunch.of(f, call.home)], out="factor")
    return [*first_pass, Allocate("factor", scratch(FLOAT32, (), call.home)), *choose]


def _choose(call: Quantize, part: CastProgram, absmax: Tile, factor: Tile) -> Tile:
    """Choose and store the scales' codes. All programs that touch a block store the same one."""
    work, fmt = working_format(call.source.dtype), call.scales.format
    if call.given:
        codes = part.blocks.load(part.grid())
    elif call.rule:
        codes = power_of_two(absmax, work, call.element, call.rule)
    else:
        top = factor.to(float_type(work)) * call.fit.top
        codes = fitted(GpuIsa(part.f.gpu), absmax, top, call.fit[1:], fmt)
    if not call.element.has_nan:
        codes = select(absmax > dtypes.max_code(work), dtypes.nan_code(fmt), codes)
    part.blocks.store(part.grid(), codes)
    return codes


def _chooses(call: Quantize) -> bool:
    return not (call.given and call.element.has_nan)


def _program(call: Quantize, gpu: Gpu, tile: tuple[int, int] | None) -> Program:
    part, fmt = CastProgram.of("quantize", call.encode, gpu, tile), call.scales.format
    codes, factor = part.load(), float_argument(part.f, "factor")
    if not _chooses(call):
        scales = part.blocks.load(part.grid())
    elif tile:
        scales = _choose(call, part, _absmax(part, codes, call.element.has_nan), factor)
    else:
        scales = _choose(call, part, part.blocks.load(_absmax_grid(part)), factor)
    fits = not (call.given or call.has_global) and working_format(call.source.dtype) == FLOAT32
    how = Conversion.of(call.encode, fits)
    if how.inverts:  # the code of the reciprocal, and NaN's own for NaN
        decoded = decode(GpuIsa(gpu), dtypes.max_code(E8M0) - scales, fmt, FLOAT32)
    else:
        decoded = decode(GpuIsa(gpu), scales, fmt, FLOAT32) * factor
    part.finish(how, codes, {"scale": decoded})
    return part.f


def prepare(call: Quantize, gpu: Gpu) -> Commands:
    if not call.work:  # rows of no elements still have a scale each
        one = call.scales.format.bias << call.scales.format.mantissa_bits
        return [] if call.given else bound(fill(call.results["grid"], gpu), out="grid", code=one)
    commands = _find_global_scale(call.encode, call.global_fit, gpu) if call.global_fit else []
    tile = _tile_of_blocks(call.encode) if _chooses(call) else None
    if _chooses(call) and not tile:
        commands += _absmax_pass(call.encode, gpu, call.element.has_nan)
    return [*commands, GpuLaunch.of(_program(call, gpu, tile), call.home)]


def _summarize(call: Quantize, gpu: Gpu) -> str:
    if not _chooses(call):
        return "one pass"
    passes = "one pass"
    if not _tile_of_blocks(call.encode):
        passes = "a pass for the absmax, and one to encode"
    return f"{passes}, after one for any global scale" if call.global_fit else passes


KERNEL = launch.kernel("quantize", prepare, _summarize)
