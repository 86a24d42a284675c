"""The tiled product: one loop along K, whose operands are fp8, 16-bit floats, or wider for FMA."""

from __future__ import annotations

import math
from typing import NamedTuple

from fewbits.arrays.buffers import ALIGNMENT
from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu.isa import E4M3FNUZ, TYPES, GpuIsa
from fewbits.backends.gpu.language import Descriptor, Program, Tile, TileVariable, dot
from fewbits.backends.gpu.matmul.product import GpuOperand, Product
from fewbits.backends.gpu.memory import Span, Strided, Window, next_power_of_2, unravel
from fewbits.backends.gpu.scales import spread
from fewbits.backends.shared.types import float_type
from fewbits.backends.shared.values import minimum, select
from fewbits.formats.dtypes import BFLOAT16, E4M3FN, E8M0, FLOAT32, Format, holds
from fewbits.formats.layout import Shape
from fewbits.plan.launches import Commands

# fp8 tensor cores sum in about 14 bits. This many products go by between promotions to float32.
PROMOTE_EVERY = 128
# From this length on, scaling the sum of a block is cheaper than scaling its codes.
LONG_BLOCK = 64
_MIN_BLOCK_K = 16
_GROUP_M = 8  # rows of tiles that run together, so that their operands stay in the L2 cache
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor of a large GPU


def folds_exactly(side: GpuOperand, fmt: Format) -> bool:
    """Whether `fmt` holds each code times each scale, short of float32's own underflow."""
    codes, scales = side.operand.codes.dtype, side.operand.scales
    assert scales
    if not (isinstance(codes, Format) and scales.is_plain):
        return False
    scale = scales.format
    precise = codes.mantissa_bits + scale.mantissa_bits + (scale != E8M0) <= fmt.mantissa_bits
    smallest = codes.smallest_subnormal * scale.smallest_subnormal
    in_range = codes.max * scale.max <= fmt.max and smallest >= fmt.smallest_subnormal
    return precise and (in_range or fmt == BFLOAT16)


def problem(side: GpuOperand, fmt: Format) -> str | None:
    """Why a side cannot be an operand in `fmt`."""
    if not holds(fmt, dtype := side.operand.codes.dtype):
        return f"{fmt} does not hold {side.name}'s {dtype}"
    if side.has_offset:
        return f"{fmt} does not hold {side.name}'s values, which have an offset"
    if side.block and side.block % _MIN_BLOCK_K and not folds_exactly(side, fmt):
        return f"{side.name} has a scale for every {side.block} along K, which {fmt} cannot absorb"
    return None


class ProductTiling(NamedTuple):
    product: Product
    formats: tuple[Format, Format]  # of the two operands
    folds: tuple[bool, ...]  # whether a side is scaled before the dot product, or else after it
    shape: tuple[int, int]
    block_k: int
    warps: int
    stages: int
    by_descriptors: bool = False

    def __str__(self) -> str:
        names = " x ".join(dict.fromkeys(fmt.name for fmt in self.formats))
        how = " by tensor descriptors" if self.by_descriptors else ""
        return (
            f"{names} operands{how}, in tiles of {self.shape[0]} x {self.shape[1]} x {self.block_k}"
        )


def _is_direct(side: GpuOperand, fmt: Format) -> bool:
    return side.operand.codes.dtype == fmt


def _tile(product: Product, gpu: Gpu, decodes: bool, two_sums: bool) -> tuple[int, int]:
    """The largest tile of the result that spills no registers and leaves no multiprocessor idle."""
    *batch, rows, columns = product.call.out.shape
    if gpu.runtime == "hip":
        widest = 64 if decodes or two_sums else 128
    else:  # from Hopper on, the right operand takes no registers
        large_smem = gpu.shared_bytes > (200 if decodes else 160) << 10
        widest = 256 if large_smem and not two_sums and product.k % 16 == 0 else 128
    height = 64 if gpu.runtime == "hip" and gpu.warp == 32 and decodes else 128
    width = min(max(16, next_power_of_2(columns)), widest)
    while max(height, width) > 64:
        if math.prod(batch) * -(-rows // height) * -(-columns // width) >= _ENOUGH_PROGRAMS:
            break
        height, width = (height, width // 2) if width > height else (height // 2, width)
    return height, width


def choose(product: Product, formats: tuple[Format, Format], gpu: Gpu) -> ProductTiling:
    """The sizes follow from the registers and shared memory of each design. None was timed."""
    fmt, columns = formats[0], product.call.out.shape[-1]
    if fmt.bits >= 32:
        folds = tuple(bool(side.block) for side in product.sides)
        shape = (32, 16 if columns <= 16 else 64) if fmt == FLOAT32 else (16, 16)
        return ProductTiling(product, formats, folds, shape, _MIN_BLOCK_K, warps=4, stages=2)
    # Only the left operand of Hopper's matrix instruction can come straight from registers.
    decoded = [not _is_direct(*pair) for pair in zip(product.sides, formats, strict=True)]
    if decoded == [False, True] and columns >= 64:
        product, formats = product.swapped(), formats[::-1]
    blocks = [side.block or 0 for side in product.sides]
    sides = zip(product.sides, blocks, strict=True)
    folds = tuple(block % LONG_BLOCK > 0 and folds_exactly(side, fmt) for side, block in sides)
    stepped = [block for block, fold in zip(blocks, folds, strict=True) if block and not fold]
    height, width = _tile(product, gpu, any(decoded), two_sums=bool(stepped) or fmt.bits == 8)
    block_k = math.gcd(PROMOTE_EVERY if fmt.bits == 8 or width <= 32 else 64, *stepped)
    room = gpu.shared_bytes // ((height + width) * block_k * fmt.itemsize)
    stages = min(4, room) if gpu.runtime == "cuda" else 2
    warps = 8 if height * width >= 128 * (128 if gpu.runtime == "cuda" else 64) else 4
    return ProductTiling(product, formats, folds, (height, width), block_k, warps, stages)


def window_of(f: Program, product: Product, shape: tuple[int, int]) -> Window:
    """Set the grid, and return this program's tile. Tiles go in groups of `_GROUP_M` rows."""
    out, (height, width) = product.call.out, shape
    *batch, rows, columns = out.shape
    down, across = -(-rows // height), -(-columns // width)
    f.count = math.prod(batch) * down * across
    *outer, number = unravel(f.program_id(), [*batch, down * across])
    per_group = f.unhinted(_GROUP_M * across)
    top, within = number // per_group * _GROUP_M, number % per_group
    tall = minimum(f.unhinted(down) - top, _GROUP_M)
    dense = [stride == out.dtype.itemsize for stride in out.strides[-2:]]
    row = Span(top + within % tall, height, rows, varies=not dense[0])
    return Window(tuple(outer), row, Span(within // tall, width, columns, varies=not dense[1]))


def _operand(side: GpuOperand, window: Window, fmt: Format, fold: bool, work: Format) -> Tile:
    if _is_direct(side, fmt) and not fold:
        return side.codes(window, TYPES[fmt])
    if fmt == E4M3FNUZ:
        # e4m3fn's bits mean half as much in e4m3fnuz, save that NaN takes the place of -0.
        assert side.operand.codes.dtype == E4M3FN
        codes = side.codes(window)
        codes = select((codes & 0x7F).eq(0x7F), 0x80, select(codes.eq(0x80), 0, codes))
        return codes.view(TYPES[fmt])
    return GpuIsa(window.f.gpu).exactly(side.values(window, work, fold), fmt)


def descriptor_problem(side: GpuOperand, fmt: Format, fold: bool) -> str | None:
    """Why a side's tiles cannot go straight from memory to the matrix unit."""
    codes = side.operand.codes
    *outer, along = codes.strides
    if fold or not _is_direct(side, fmt):
        return f"{side.name} must be decoded first"
    is_aligned = codes.aligned and not any(step % ALIGNMENT for step in outer)
    if not (is_aligned and along == fmt.itemsize and outer[-1] >= codes.shape[-1] * along):
        return f"{side.name}'s rows are not contiguous, aligned and in order"
    return None


def _descriptor(side: GpuOperand, fmt: Format, window: Window, tile: Shape) -> Descriptor:
    pointer, (*outer, pitch, _) = side.array(window.f, TYPES[fmt])
    offsets = Strided(pointer, tuple(outer)).offsets(window.batch)
    return pointer.describe(offsets, side.operand.codes.shape[-2:], pitch, tile)


def mainloop(tiling: ProductTiling, window: Window) -> Tile:
    """Loop along K for a window of the result. `Product.epilogue` has yet to scale these sums."""
    f, (product, formats, folds, _, block_k, *_) = window.f, tiling
    work, sides = product.call.accumulator, product.sides
    zeros = f.zeros(float_type(work), *window.shape)
    if not product.k:
        return zeros
    total, fp8 = TileVariable(zeros), formats[0].bits == 8
    descriptors = [
        _descriptor(side, fmt, window, (rows, block_k))
        for side, fmt, rows in zip(sides, formats, window.shape, strict=True)
        if tiling.by_descriptors
    ]
    with f.loop(f.unhinted(-(-product.k // block_k))) as k:
        along_k = Span(k, block_k, product.k)
        parts = [Window(window.batch, span, along_k) for span in (window.rows, window.columns)]
        if descriptors:
            starts = (part.rows.number * part.rows.count for part in parts)
            a, b = (x.load(row, k * block_k) for x, row in zip(descriptors, starts, strict=True))
        else:
            each_side = zip(sides, parts, formats, folds, strict=True)
            a, b = (_operand(*each, work) for each in each_side)
        unfolded = [i for i in (0, 1) if sides[i].block and not folds[i]]
        scales = [spread(sides[i].scales(parts[i]), parts[i].shape) for i in unfolded]
        if 1 in unfolded:  # the right side's scales run along the result's columns
            scales[-1] = scales[-1].transposed()
        if not scales and not fp8:
            total.value = dot(a, b, total.value)
        else:
            partial = dot(a, b, zeros)
            partial = partial * scales.pop() if len(scales) > 1 else partial
            # Triton would fold a plain sum back into the dot product, where it is narrow.
            total.value = partial.fma(scales[0] if scales else 1.0, total.value)
    # Each side that was read as e4m3fnuz, but is not stored so, came out half as large.
    halved = sum(formats[i] == E4M3FNUZ != sides[i].operand.codes.dtype for i in (0, 1))
    return total.value * 2.0**halved if halved else total.value


def prepare(tiling: ProductTiling, gpu: Gpu) -> Commands:
    product = tiling.product
    f = Program("tiles", gpu, product.extent, tiling.warps, tiling.stages)
    window = window_of(f, product, tiling.shape)
    product.epilogue(window, mainloop(tiling, window))
    return product.launch(f)
