"""Changes of layout: a strided cast for each box, and a gather for what is not strided."""

from __future__ import annotations

import struct
from dataclasses import replace

from fewbits.arrays.buffers import contiguous
from fewbits.backends.cpu import memory, tiers
from fewbits.backends.cpu.convert.transpose import begin, converted, launch_of, moves
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function
from fewbits.backends.cpu.launch import CpuLaunch
from fewbits.backends.cpu.tiling import tiling_of
from fewbits.backends.shared.layout import stored_at
from fewbits.backends.shared.scaling import Conversion
from fewbits.backends.shared.types import I64, U64, code_type
from fewbits.backends.shared.values import minimum
from fewbits.formats.layout import ND, Placement
from fewbits.formats.views import View
from fewbits.plan import boxes
from fewbits.plan.calls import LaidOut, Relayout
from fewbits.plan.launches import Allocate, Commands, bound
from fewbits.plan.walk import LARGE, walk_of

_GATHERED = 16  # lanes


def _prepare(call: Relayout, target: Target) -> Commands:
    return [move for box in boxes.strided_boxes(call) for move in moves(box, target)]


@routine
def gather(f: Function, target: Target, conversion: Conversion, counts: tuple[int, ...]) -> None:
    """Convert elements that are found one by one, from their logical positions.

    The parameters end with a table for `stored_at`, with `counts[i]` pairs for axis i.
    """
    source, tile, reads, writes, table = begin(f)
    lost, code = f.variable(0), code_type(conversion.source)
    numbers = ((table + 8 * i).load(U64) for i in range(2 * sum(counts)))
    axes = [[(next(numbers), next(numbers)) for _ in range(count)] for count in counts]
    staged, end = f.stack(code[_GATHERED]), tile.column + tile.columns
    staged.store(f.value(0, code[_GATHERED]))
    with f.loop(tile.row, tile.row + tile.rows) as i, f.loop(tile.column, end, _GATHERED) as j:
        first, step = tile.origins[0] + i * reads.row, reads.column
        count = minimum(end - j, _GATHERED)
        with f.loop(0, count) as k:
            offset = stored_at((first + (j + k) * step).to(U64), axes).to(I64)
            (staged + k * code.size).store((source + offset).load(code))
        result = converted(target, conversion, staged.load(code[_GATHERED]), lost, count)
        out = tile.origins[1] + (i * writes.row + j * writes.column)
        memory.store(out, result, writes.column, count)
    f.exit(lost.value)


def _gathering(box: boxes.Box, axes: list[list[tuple[int, int]]], target: Target) -> CpuLaunch:
    walk, numbers = walk_of(box.cast), [n for axis in axes for pair in axis for n in pair]
    tiling = tiling_of(walk, 1, scaled=False)._replace(strides=walk.strides[:2])
    task = gather(target, Conversion.of(box.cast), tuple(map(len, axes)))
    table = struct.pack(f"={len(numbers)}q", *numbers)
    return launch_of(task, box, tiling, 5 * box.cast.work, table)


def _takes_most(call: Relayout) -> bool:
    """Whether a view is large, and sees enough of its storage for all of that to be unblocked."""
    return call.work >= max(LARGE, call.source.spec.size // 2)


def _by_way_of_rows(call: Relayout, target: Target) -> Commands:
    """Once the values are in row-major order, any view of them is strided."""
    shape, dtype = call.source.placement.shape, call.source.spec.dtype
    plain = LaidOut(contiguous(dtype, shape), Placement.of(call.name, ND, shape, dtype.itemsize))
    unblock = _prepare(replace(call, view=View.whole(shape), out=plain), target)
    parts = boxes.gathered_boxes(call, dtype.itemsize)
    finish = [move for box in parts for move in moves(box, target)]
    allocate = Allocate("rows", plain.spec)
    return [allocate, *bound(unblock, out="rows"), *bound(finish, source="rows")]


def _summarize_gather(call: Relayout, _: Target) -> str:
    if _takes_most(call):
        return "the storage is unblocked into a copy, in which the view is strided"
    return "each element is found by its index"


def _prepare_gather(call: Relayout, target: Target) -> Commands:
    if _takes_most(call):
        return _by_way_of_rows(call, target)
    axes = boxes.radices(call.source)
    return [_gathering(box, axes, target) for box in boxes.gathered_boxes(call)]


KERNELS = [
    *tiers.kernels(
        _prepare,
        lambda *_: "strided boxes, transposed in registers",
        lambda call, _: boxes.objections(call),
    ),
    *tiers.kernels(_prepare_gather, _summarize_gather, tiers=[tiers.GATHER]),
]
