"""Products of MX by MX on the units that apply the blocks' scales: Blackwell's, and gfx950's."""

from __future__ import annotations

from fewbits.arrays.devices import FP4_MATRIX, Gpu
from fewbits.arrays.operands import grid_slot
from fewbits.backends.gpu.isa import OCP
from fewbits.backends.gpu.language import Program, ScaledTile, TileVariable, dot_scaled
from fewbits.backends.gpu.matmul import tiles
from fewbits.backends.gpu.matmul.product import GpuOperand, Product
from fewbits.backends.gpu.memory import Span, Window, strided
from fewbits.backends.shared.types import F32
from fewbits.formats.dtypes import E2M1, E8M0, DType
from fewbits.plan.launches import Commands

_BLOCK = 32
_NAMES: dict[DType, str] = {E2M1: "e2m1", **{fmt: type.kind[:4] for fmt, type in OCP.items()}}
# The block-scaled instruction of sm_100 has 128 rows. None of these sizes was timed.
_SHAPE, _BLOCK_K = (128, 128), 128


def _problem(side: GpuOperand) -> str | None:
    operand, scales = side.operand, side.operand.scales
    is_mx = scales and scales.is_plain and scales.format == E8M0 and side.block == _BLOCK
    if not (scales and is_mx and scales.block[-2] == 1 and operand.codes.dtype in _NAMES):
        return f"{side.name} is not MX's fp8 or fp4, with blocks along K"
    return f"{side.name} is stored transposed" if operand.flipped else None


def refuses(product: Product, gpu: Gpu) -> list[str]:
    problems = sorted(filter(None, map(_problem, product.sides)))
    if reasons := gpu.lacks(FP4_MATRIX) or problems:
        return reasons
    if len({side.operand.codes.dtype for side in product.sides}) > 1:
        reasons.append("both sides must have the same elements")
    return [*reasons, "K ends within a block"] if product.k % _BLOCK else reasons


def summarize(product: Product, gpu: Gpu) -> str:
    return f"block-scaled {product.call.a.codes.dtype}, in tiles of 128 x 128 x {_BLOCK_K}"


def _load(side: GpuOperand, window: Window) -> ScaledTile:
    """Codes and scales as they are stored. Past an edge both are zero, which adds nothing."""
    f, dtype, (grid,) = window.f, side.operand.codes.dtype, side.operand.grids
    in_bytes, in_blocks = (window.columns.in_runs(n) for n in (8 // dtype.bits, _BLOCK))
    element = next((type for fmt, type in OCP.items() if fmt == dtype), None)
    codes = side.array(f, element).load(window._replace(columns=in_bytes))
    scales = strided(f, grid_slot("scale", side.name), grid.spec)
    return ScaledTile(codes, scales.load(window._replace(columns=in_blocks)), _NAMES[dtype])


def prepare(product: Product, gpu: Gpu) -> Commands:
    f = Program("block_scaled", gpu, product.extent, 8, 3 if gpu.runtime == "cuda" else 2)
    window = tiles.window_of(f, product, _SHAPE)
    total = TileVariable(f.zeros(F32, *_SHAPE))
    with f.loop(f.unhinted(-(-product.k // _BLOCK_K))) as k:
        along_k = Span(k, _BLOCK_K, product.k)
        parts = (Window(window.batch, span, along_k) for span in (window.rows, window.columns))
        a, b = map(_load, product.sides, parts)
        total.value = dot_scaled(a, b, total.value)
    product.epilogue(window, total.value)
    return product.launch(f)
