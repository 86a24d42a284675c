"""Deciding how to run a product: the arithmetic, the inner loop and the block sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from fewbits.arrays.devices import AMD
from fewbits.arrays.operands import Operand
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.pool import threads_for
from fewbits.backends.cpu.matmul.reader import (
    Arithmetic,
    Reader,
    in_words,
    is_microscaled,
    packed_panels,
    staged_panels,
)
from fewbits.backends.cpu.matmul.staging import ROW_STEP
from fewbits.backends.cpu.primitives import has_bf16_dot, panel_width
from fewbits.formats.dtypes import BFLOAT16, FLOAT32, FLOAT64, Format
from fewbits.formats.packing import Bits, round_up
from fewbits.formats.schemes import WHOLE
from fewbits.plan.calls import Matmul
from fewbits.plan.orientation import is_ready

# Scales whose blocks along K are a multiple of this apply to sums. Finer ones apply to operands.
SCALED_SEGMENT = 128

# The most rows for which each loop is the fastest, measured on Zen 3 and on Ice Lake, where
# decoding takes the same ports as multiplying.
_DOT_ROWS = 8
_SUB_BYTE_DOT_ROWS = 2  # on Zen 4
_NARROW_ROWS_AMD = 32
_NARROW_ROWS = 12

Loop: TypeAlias = Literal["dots", "narrow", "wide"]


class InnerLoop(NamedTuple):
    """One way to multiply.

    "dots" runs along the rows of an unpacked weight. "narrow" runs down panels, decoding in
    registers, and "wide" down panels that were decoded beforehand, a block at a time.
    """

    kind: Loop
    reader: Reader
    rows: int
    panels: int  # or, for "dots", rows of the weight


def folds(factor: Operand, accumulator: Format) -> bool:
    """Whether the scales apply within a segment, rather than to its sum."""
    if factor.scales is None:
        return False
    return accumulator == FLOAT64 or factor.scales.block[-1] % SCALED_SEGMENT != 0


def reader_scale(call: Matmul) -> Format | None:
    """The format of the weight's scales, if its reader applies them."""
    in_registers = is_microscaled(call.b) and call.accumulator != FLOAT64
    return call.b.scales.format if in_registers and call.b.scales else None


def runs_along_k(factor: Operand) -> bool:
    """Whether K is contiguous, once any sub-byte codes have been unpacked."""
    if factor.sub_byte:
        return not factor.flipped
    codes = factor.codes
    dense = codes.strides[-1] == codes.dtype.itemsize or codes.shape[-1] == 1
    return dense and factor.panels is None


def is_native(factor: Operand, target: Target) -> bool:
    """Whether the inner loops can read a packed weight where it lies."""
    return is_ready(factor) and factor.panels == packed_panels(target, factor)


def inner_loops(call: Matmul, target: Target) -> list[InnerLoop]:
    """Every inner loop that these operands may get, whatever their sizes."""
    b, dtype = call.b, call.b.codes.dtype
    # Each shape keeps eight or more registers of sums in flight, and leaves room to decode.
    few, many = [(1, 4), (2, 2), (4, 1)], (6 if panel_width(target) > 8 else 4, 1)
    if in_words(b) and target.registers == 16:  # tables take registers too; measured on Zen 5
        few = [(1, 2), (2, 1), (4, 1)]
    if call.accumulator == FLOAT64:
        few, many = [(1, 2)], (2, 1)
    arithmetic = Arithmetic(BFLOAT16 if has_bf16_dot(target) else call.accumulator)
    panels = (packed_panels if is_native(b, target) else staged_panels)(target, b)
    exact = Reader(dtype, arithmetic, panels.group, scale=reader_scale(call))
    if in_words(b):
        exact = exact._replace(group=Bits(dtype.bits).codes_per(32), route="words")
    if folds(b, call.accumulator) and not exact.scale:
        return [InnerLoop("wide", exact, *shape) for shape in (*few, many)]
    fast = exact.fastest(target, b)
    # Scaling sums saves a quarter of the work on one row, and adds up to a fifth on many. The dot
    # instruction finishes a block twice as soon, so there it would cost too much.
    if fast.scale and arithmetic.operands == FLOAT32:
        fast = fast._replace(scales_sums=True)
    # A packed weight keeps one reader, so that even its underflows are the same in any batch.
    wide = InnerLoop("wide", fast if b.panels else exact, *many)
    if runs_along_k(b) and not b.panels and (not b.sub_byte or b.codes.strides[-1] in (0, 1)):
        return [*(InnerLoop("dots", fast, *shape) for shape in few[:2]), wide]
    return [*(InnerLoop("narrow", fast, *shape) for shape in few), wide]


@dataclass(frozen=True)
class Strategy:
    loop: InnerLoop
    reorders: bool  # whether the weight is copied into panels, a block at a time
    segment: int  # values of K between additions to the totals
    depth: int  # values of K staged at once
    slab: int  # rows staged at once
    task: tuple[int, int]
    nanoseconds: float

    def __str__(self) -> str:
        operands = self.loop.reader.arithmetic.operands
        unit = "bfloat16 dot products" if operands == BFLOAT16 else f"{operands} multiply-adds"
        how = {
            "dots": "the weight is read in place and decoded in registers",
            "narrow": "the weight's panels are decoded in registers",
            "wide": "the weight is decoded a block at a time",
        }[self.loop.kind]
        return f"{unit} on {self.loop.rows}-row tiles; {how}"


def _best_loop(call: Matmul, target: Target) -> InnerLoop:
    (m, n), k = call.out.shape[-2:], call.a.codes.shape[-1]
    loops = inner_loops(call, target)
    width = panel_width(target)
    narrow_rows = _NARROW_ROWS_AMD if AMD in target.features else _NARROW_ROWS
    dot_rows = _SUB_BYTE_DOT_ROWS if call.b.sub_byte else _DOT_ROWS
    suits = {
        # Few outputs would leave most of a panel's lanes empty, and a short K a dot product's.
        "dots": (m <= dot_rows or 2 * n < width) and k >= width,
        "narrow": m <= narrow_rows and (2 * n > width or m < 4),
    }
    kind = loops[0].kind if suits.get(loops[0].kind) else "wide"
    # Reading the weight costs about as much as two rows, and every tile pays it.
    candidates = (loop for loop in loops if loop.kind == kind)
    return min(candidates, key=lambda loop: -(-m // loop.rows) * (loop.rows + 2))


def choose(call: Matmul, target: Target) -> Strategy:
    *batch, m, n = call.out.shape
    k, loop = call.a.codes.shape[-1], _best_loop(call, target)
    arithmetic, itemsize = loop.reader.arithmetic, loop.reader.bits / 8
    reorders = loop.kind != "dots" and not is_native(call.b, target)
    cache = 1 << (19 if target.vector_bits == 512 else 18)  # half of a typical L2 cache
    if loop.kind == "wide":
        depth = 256 * arithmetic.group
        largest = (1056, cache // (depth * arithmetic.operands.itemsize))
    elif loop.kind == "dots" or (m <= loop.rows and not reorders):  # one pass: stream it
        staged_scales = loop.kind == "dots" and loop.reader.scale
        depth, largest = 4096, (48, 512 if m <= loop.rows and not staged_scales else 64)
    else:
        depth, largest = 512, (48, cache // (128 * max(8, loop.reader.bits)))
    segment = depth if loop.kind == "dots" else 256 * arithmetic.group
    on_sums = (x.scales for x in (call.a, call.b) if x.scales and not folds(x, call.accumulator))
    if any(scales.block[-1] != WHOLE for scales in on_sums):
        segment = SCALED_SEGMENT
    nanoseconds_per_weight = 0.03 * itemsize + 5 * m / target.vector_bits
    nanoseconds = math.prod(batch) * (n * k * nanoseconds_per_weight + 0.1 * m * (n + k) + 150)
    threads = threads_for(nanoseconds)
    grain = (loop.rows, loop.panels * (1 if loop.kind == "dots" else panel_width(target)))
    return Strategy(
        loop=loop,
        reorders=reorders,
        segment=segment,
        depth=min(depth, round_up(k, ROW_STEP)),
        slab=loop.rows if runs_along_k(call.a) and (k > 64 or n > 256) else 48,
        task=_task_shape((m, n), grain, largest, -(-threads // math.prod(batch))),
        nanoseconds=nanoseconds,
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
