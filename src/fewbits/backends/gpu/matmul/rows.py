"""GEMV: a few rows times a weight, by FMA. To keep up with memory, a code gets few instructions.

A lane takes a run of consecutive codes. They are separated into planes, the first code of every
run, the second and so on, so that summing a run is a chain of FMAs that moves nothing.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from fewbits.arrays.buffers import ALIGNMENT
from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu.isa import GpuIsa, decodes_in_pairs, half_pair
from fewbits.backends.gpu.language import Program, Tile, TileVariable
from fewbits.backends.gpu.matmul.product import GpuOperand, Product
from fewbits.backends.gpu.memory import Span, Window, next_power_of_2, unravel
from fewbits.backends.gpu.scales import spread
from fewbits.backends.shared.types import F32
from fewbits.formats.dtypes import FLOAT16, FLOAT32
from fewbits.plan.launches import Commands

MOST_ROWS = 8
_SHORTEST_BLOCK = 8  # a block of a multiple of this many codes is summed first, and then scaled


class RowTiling(NamedTuple):
    outputs: int  # which share a thread's decoded activations
    threads: int
    run: int  # the codes in a thread's one widest load

    def __str__(self) -> str:
        return f"float32 multiply-adds, on {self.outputs} outputs at a time"


def choose(product: Product, gpu: Gpu) -> RowTiling:
    weight, rows = product.call.a, product.call.out.shape[-1]
    dtype = weight.codes.dtype
    run = 8 * ALIGNMENT // (4 if weight.sub_byte and dtype.bits == 4 else 8 * dtype.itemsize)
    return RowTiling(8 if rows <= 2 else 4, 128 if product.k > 64 * run else gpu.warp, run)


def _weight_planes(
    weight: GpuOperand, window: Window, run: int, fold: bool
) -> tuple[list[Tile], float]:
    """The decoded planes, and a power of two by which their sum has yet to be multiplied."""
    operand, fmt = weight.operand, weight.operand.codes.dtype
    dense = fmt.bits == 8 or (fmt.bits == 4 and operand.sub_byte and not operand.flipped)
    if dense and not fold and not GpuIsa(window.f.gpu).decodes(fmt) and decodes_in_pairs(fmt):
        per, array = 32 // fmt.bits, weight.array(window.f).as_words(window, fmt.bits)
        if array:
            words = array.load(window._replace(columns=window.columns.in_runs(per)))
            starts = range(0, 16, fmt.bits)
            pairs = [[half_pair(x, fmt, at) for at in starts] for x in words.planes(run // per)]
            planes = [pair[half] for word in pairs for half in (0, 1) for pair in word]
            return planes, 2.0 ** (FLOAT16.bias - fmt.bias)
    return weight.values(window, FLOAT32, fold).planes(run), 1.0


def _row_planes(x: GpuOperand, window: Window, run: int) -> list[Tile]:
    """Each thread loads its own run, a piece at a time, so none has to pass values to another."""
    piece = ALIGNMENT // x.operand.codes.dtype.itemsize
    if piece >= run or x.block or x.operand.sub_byte or len(x.operand.grids) > 1:
        return x.values(window, FLOAT32, bool(x.block)).planes(run)
    combs = (replace(window.columns, comb=(piece, run, first)) for first in range(0, run, piece))
    pieces = (x.values(window._replace(columns=comb), FLOAT32, False) for comb in combs)
    return [plane for values in pieces for plane in values.planes(piece)]


def _accumulate(total: Tile, codes: list[Tile], values: list[Tile], scales: list[Tile]) -> Tile:
    """Add the dot product of the planes to `total`. Each scale serves an equal share of them."""
    share = len(codes) // max(len(scales), 1)
    for i in range(0, len(codes), share):
        partial = codes[i] * values[i]
        for j in range(i + 1, i + share):
            partial = codes[j].fma(values[j], partial)
        total = partial.fma(scales[i // share], total) if scales else total + partial
    return total


def prepare(product: Product, gpu: Gpu) -> Commands:
    (weight, x), (height, threads, run) = product.sides, choose(product, gpu)
    *batch, outputs, rows = product.call.out.shape
    f = Program("rows", gpu, product.extent, threads // gpu.warp)
    counts = [*batch, -(-outputs // height)]
    f.count = math.prod(counts)
    *outer, number = unravel(f.program_id(), counts)
    # Rows up to the next power of two share one kernel.
    padded_rows = next_power_of_2(rows)
    each = [Span(number.constant(i), 1, rows, varies=i > 2) for i in range(padded_rows)]
    place = Window(tuple(outer), Span(number, height, outputs), each[0])
    fold = weight.has_offset or bool(weight.block and weight.block % _SHORTEST_BLOCK)
    block_k = threads * run
    totals = [TileVariable(f.zeros(F32, height, threads)) for _ in each]
    with f.loop(f.unhinted(-(-product.k // block_k))) as k:
        window = place._replace(columns=Span(k, block_k, product.k))
        (codes, correction), scales = _weight_planes(weight, window, run, fold), []
        if weight.block and not fold:
            count = run // math.gcd(run, weight.block)
            scales = spread(weight.scales(window), (height, threads * count)).planes(count)
        for row, total in zip(each, totals, strict=True):
            values = _row_planes(x, window._replace(rows=row), run)
            total.value = _accumulate(total.value, codes, values, scales)
    for row, total in zip(each, totals, strict=True):
        sums = total.value.reduce_rows("sum") * correction
        product.epilogue(place._replace(columns=row), sums)
    return product.launch(f)
