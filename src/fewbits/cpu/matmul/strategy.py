"""Deciding how to run a product: the arithmetic, the inner loop and the block sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fewbits.calls import Factor, Matmul
from fewbits.cpu.matmul.orientation import is_ready
from fewbits.cpu.matmul.reader import Arithmetic, Reader, packed_panels, panel_width, staged_panels
from fewbits.cpu.matmul.staging import ROW_STEP
from fewbits.cpu.primitives import has_bf16_dot
from fewbits.formats import BFLOAT16, FLOAT64, Format
from fewbits.jit.compiler import Target
from fewbits.jit.pool import threads_for
from fewbits.layouts import round_up
from fewbits.schemes import WHOLE

# Scales whose blocks along K are a multiple of this apply to sums. Finer ones apply to operands.
SCALED_SEGMENT = 128

_FEW_ROWS = 48  # up to here, decoding a weight again for each tile beats decoding it to memory


class TileShape(NamedTuple):
    rows: int
    panels: int  # or, for `dots`, rows of the weight


def tile_shapes(target: Target, accumulator: Format) -> list[TileShape]:
    """Each keeps at least eight registers of sums in flight. The last is for many rows."""
    if accumulator == FLOAT64:
        return [TileShape(1, 2), TileShape(2, 1)]
    shapes = [TileShape(1, 4), TileShape(2, 2), TileShape(4, 1), TileShape(6, 1)]
    return shapes if target.vector_bits > 128 else shapes[:-1]


DOT_SHAPES = [TileShape(1, 4), TileShape(2, 2)]


def folds(factor: Factor, accumulator: Format) -> bool:
    """Whether the scales are multiplied into the operand, as `dequantize` would."""
    if factor.scales is None:
        return False
    return accumulator == FLOAT64 or factor.scales.block[-1] % SCALED_SEGMENT != 0


def runs_along_k(factor: Factor) -> bool:
    codes = factor.codes
    dense = codes.strides[-1] == codes.dtype.itemsize or codes.shape[-1] == 1
    return dense and factor.panels is None


@dataclass(frozen=True)
class Strategy:
    """ "dots" runs along rows of the weight; "narrow" and "wide" run down panels of it, decoding
    in registers or a block at a time.
    """

    loop: Literal["dots", "narrow", "wide"]
    shape: TileShape
    reader: Reader
    reorders: bool  # whether the weight is copied into panels, a block at a time
    segment: int
    depth: int
    slab: int
    task: tuple[int, int]
    threads: int

    def __str__(self) -> str:
        operands = self.reader.arithmetic.operands
        unit = "bfloat16 dot products" if operands == BFLOAT16 else f"{operands} multiply-adds"
        how = {
            "dots": "the weight is read in place and decoded in registers",
            "narrow": "the weight's panels are decoded in registers",
            "wide": "the weight is decoded a block at a time",
        }[self.loop]
        return f"{unit}, {self.shape.rows} row(s) at a time; {how}"


def options(call: Matmul, target: Target) -> list[tuple[str, TileShape, Reader]]:
    """Every inner loop that these operands may get, whatever their sizes."""
    b, shapes = call.b, tile_shapes(target, call.accumulator)
    arithmetic = Arithmetic(BFLOAT16 if has_bf16_dot(target) else call.accumulator)
    panels = b.panels if is_native(b, target) else None
    exact = Reader(
        b.codes.dtype, arithmetic, (panels or staged_panels(target, b.codes.dtype)).group
    )
    if folds(b, call.accumulator):
        return [("wide", shape, exact) for shape in shapes]
    fast = exact.fastest(target, b.finite)
    found = [("dots", shape, fast) for shape in DOT_SHAPES if runs_along_k(b)]
    found += [("narrow", shape, fast) for shape in shapes]
    # A packed weight keeps one reader, so that even its underflows are the same in any batch.
    return [*found, ("wide", shapes[-1], fast if b.panels else exact)]


def is_native(factor: Factor, target: Target) -> bool:
    """Whether the inner loops can read a packed weight where it lies."""
    return is_ready(factor) and factor.panels == packed_panels(target, factor.codes.dtype)


def choose(call: Matmul, target: Target) -> Strategy:
    *batch, m, n = call.out.shape
    k, width = call.a.codes.shape[-1], panel_width(target)
    candidates = options(call, target)
    thin = m <= 4 or n < width // 2
    preferred = ("dots", "narrow") if thin else ("narrow",) if m <= _FEW_ROWS else ()
    loop = next(name for name in (*preferred, "wide") if any(c[0] == name for c in candidates))
    # Decoding costs about as much as two rows, and is paid again by each tile.
    _, shape, reader = min(
        (c for c in candidates if c[0] == loop), key=lambda c: -(-m // c[1].rows) * (c[1].rows + 2)
    )
    operand_size = reader.arithmetic.operands.itemsize
    blocked = any(f.scales and f.scales.block[-1] != WHOLE for f in (call.a, call.b))
    segment = SCALED_SEGMENT if blocked else 256 * reader.arithmetic.group
    reorders = loop != "dots" and not is_native(call.b, target)
    cache = 1 << (19 if target.vector_bits == 512 else 18)  # the share of L2 for a weight's block
    if loop == "wide":
        depth = 256 * reader.arithmetic.group
        most = (528, cache // (depth * operand_size))
    elif reorders:
        depth, most = 512, (_FEW_ROWS, cache // 2 // (512 * reader.dtype.itemsize))
    elif m <= shape.rows or loop == "dots":
        depth, most = 4096, (_FEW_ROWS, 512)
    else:
        depth, most = 1024, (_FEW_ROWS, cache // 2 // (1024 * reader.dtype.itemsize))
    if loop == "dots" and not blocked:
        segment = depth
    per_value = 0.03 * reader.dtype.itemsize + 0.02 * m * 256 / target.vector_bits  # nanoseconds
    threads = threads_for(math.prod(batch) * n * k * per_value)
    grain = (shape.rows, shape.panels * (1 if loop == "dots" else width))
    return Strategy(
        loop=loop,  # type: ignore[arg-type]
        shape=shape,
        reader=reader,
        reorders=reorders,
        segment=segment,
        depth=min(depth, round_up(k, ROW_STEP)),
        slab=shape.rows if runs_along_k(call.a) else 48,
        task=_task_shape((m, n), grain, most, -(-threads // max(1, math.prod(batch)))),
        threads=threads,
    )


def _task_shape(
    extent: tuple[int, int], grain: tuple[int, int], most: tuple[int, int], threads: int
) -> tuple[int, int]:
    """Equal tasks of whole tiles, as large as the caches allow while every thread has its share."""
    units = [-(-length // step) for length, step in zip(extent, grain, strict=True)]
    cuts = [
        -(-u // max(1, limit // step)) for u, limit, step in zip(units, most, grain, strict=True)
    ]
    while cuts[0] * cuts[1] % threads and cuts[0] * cuts[1] < 8 * threads and cuts != units:
        longer = extent[0] / cuts[0] > extent[1] / cuts[1]
        cuts[0 if cuts[1] == units[1] or (longer and cuts[0] < units[0]) else 1] += 1
    rows, columns = (-(-u // c) * step for u, c, step in zip(units, cuts, grain, strict=True))
    return rows, columns
