"""The routines that every attention kernel calls: rows in, rows out, and one small product.

In between, all is float32 in scratch, in rows that are padded with zeros to whole panels.
"""

from __future__ import annotations

from typing import Literal

from fewbits.arrays.operands import GridTypes
from fewbits.backends.cpu import bits, memory, scales
from fewbits.backends.cpu.decode import Vectors, decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, concat
from fewbits.backends.cpu.jit.record import Field, Nested, Record
from fewbits.backends.cpu.primitives import bf16_dot, multiply_add, panel_width
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.scaling import Affine
from fewbits.backends.shared.types import F32, I64, PTR, U32, code_type
from fewbits.backends.shared.values import maximum, select
from fewbits.formats.dtypes import FLOAT32, DType
from fewbits.formats.rounding import for_store

TILE_ROWS = 4  # each is a panel wide, so half of the registers are accumulators


class MatrixAccess(Record):
    """How to read or write one of the arrays."""

    move = Field(PTR)  # `stage` or `emit`
    head = Field()
    row = Field()
    column = Field()
    width = Field()
    pitch = Field()  # bytes between its rows in scratch
    grids = Nested(scales.Grids)


def _stage_whole_panels(
    target: Target, dtype: DType, matrix: MatrixAccess, codes: Value, rows: Value, out: Value
) -> None:
    """The usual case, which needs no test for each vector: contiguous rows that need no padding."""
    f, type = codes.f, code_type(dtype)[panel_width(target)]
    width, pitch, row_step = matrix.width, matrix.pitch, matrix.row
    with f.loop(0, rows) as r, f.loop(0, width, type.lanes) as j:
        at = codes + r * row_step + j * dtype.itemsize
        (at + 16 * row_step).prefetch()
        (out + r * pitch + 4 * j).store(decode(target, at.load(type), dtype, FLOAT32))


@routine
def stage(f: Function, target: Target, dtype: DType, grids: GridTypes, in_blocks: bool) -> None:
    """Decode `rows` rows from `first`. Scales change along a row only if it is `in_blocks`.

    `origins` points to the address of each grid. `spare` has room for a line of each.
    """
    types = PTR, PTR, I64, I64, PTR, PTR, PTR, PTR
    record, codes, first, rows, out, origins, factors, spare = f.parameters(*types)
    matrix, globals = MatrixAccess(record), scales.GlobalScales(factors)
    lanes, sub_byte = min(panel_width(target), 32), bool(grids) and dtype.bits < 8
    width, pitch, row_step, step = matrix.width, matrix.pitch, matrix.row, matrix.column
    if not grids:
        with f.when(step.eq(dtype.itemsize) & pitch.eq(4 * width)):
            _stage_whole_panels(target, dtype, matrix, codes + first * row_step, rows, out)
            f.exit()
    line_size = maximum(pitch, 4 * rows) + 8 * scales.OVERRUN
    each = [
        (role, kind, (origins + 8 * i).load(PTR), matrix.grids.axes[i], spare + i * line_size)
        for i, (role, kind) in enumerate(grids)
    ]
    for _, kind, origin, axes, entries in () if in_blocks else each:
        with f.when(rows > 0):
            scales.spread(target, kind, origin, axes.row, globals, first, rows, entries)
    with f.loop(0, rows) as r:
        source, line = codes + (first + r) * row_step, out + r * pitch
        for _, kind, origin, axes, entries in each if in_blocks else ():
            offset = Variable((first + r) * axes.row.stride)
            with f.when(axes.row.block.ne(1)):
                offset.value = axes.row.offset(first + r)
            with f.when(width > 0):
                along = (axes.column, globals, f.value(0, I64), width, entries)
                scales.spread(target, kind, origin + offset.value, *along)
        with f.loop(0, width, lanes) as j:
            at = source + (j * dtype.bits >> 3 if sub_byte else j) * step
            if sub_byte:
                found = bits.load(at, dtype.bits, lanes, step, width - j)
            else:
                found = memory.load(at, code_type(dtype)[lanes], step, width - j)
            values = decode(target, found, dtype, FLOAT32)
            if grids:
                index, type = (j, F32[lanes]) if in_blocks else (r, F32)
                loaded = {role: (entries + 4 * index).load(type) for role, *_, entries in each}
                values = Affine.of(loaded).values(values)
            (line + 4 * j).store(values)
            with f.when(width - j < lanes, rare=True):
                (line + 4 * j).store(select(memory.first_lanes(width - j, lanes), values, 0.0))
        with f.loop((width + (lanes - 1) & -lanes) * 4, pitch, 4 * lanes) as offset_:
            (line + offset_).store(f.value(0, F32[lanes]))


@routine
def emit(f: Function, target: Target, dtype: DType) -> None:
    """Round `rows` staged rows to `dtype`, and store them in the array from row `first`."""
    record, codes, first, rows, staged = f.parameters(PTR, PTR, I64, I64, PTR)
    matrix, lanes = MatrixAccess(record), min(panel_width(target), 32)
    with f.loop(0, rows) as r, f.loop(0, matrix.width, lanes) as j:
        values = (staged + (r * matrix.pitch + 4 * j)).load(F32[lanes])
        result = encode(Vectors(target), values, dtype, for_store(dtype))
        at = codes + ((first + r) * matrix.row + j * matrix.column)
        memory.store(at, result, matrix.column, matrix.width - j)


def scaled(values: Value, factors: Value, block: int) -> Value:
    """Each `block` of the lanes times its own float32, from the address `factors` on."""
    runs = enumerate(values.split(min(block, values.type.lanes)))
    return concat([run * (factors + 4 * i).load(F32) for i, run in runs])


@routine
def product(
    f: Function, target: Target, marks: Literal["a", "b"] | None, streamed: DType | None, block: int
) -> None:
    """The microkernel: `c = rescale * c + a @ b`, where `b` and `c` are a panel wide.

    `rescale` points to one panel of factors, or is null to overwrite `c`. A -0 in the operand that
    `marks` names is a hidden weight, whose term is skipped. If `b` is `streamed`, it holds codes of
    that dtype, and two more arguments give an address to prefetch and its step. If it has a scale
    for each `block` of a row, two more again give those and their step.
    """
    types = [PTR, I64, I64, PTR, I64, PTR, I64, I64, I64, PTR] + [PTR, I64] * (
        bool(streamed) + bool(block)
    )
    a, a_row, a_step, b, b_step, c, c_row, rows, kc, rescale, *ahead = f.parameters(*types)
    panel = F32[panel_width(target)]
    with f.loop(0, rows, TILE_ROWS) as top:
        sums, lines = [f.variable(0, panel) for _ in range(TILE_ROWS)], a + top * a_row
        with f.loop(0, kc) as k:
            codes = (b + k * b_step).load(code_type(streamed or FLOAT32)[panel.lanes])
            right, column = decode(target, codes, streamed or FLOAT32, FLOAT32), lines + k * a_step
            if block:
                right = scaled(right, ahead[2] + k * ahead[3], block)
            if streamed:
                memory.prefetch(ahead[0] + k * ahead[1], 128, 2)
            for r, total in enumerate(sums):
                left = (column + r * a_row).load(F32).splat(panel.lanes)
                added = multiply_add(target, left, right, total.value)
                if marks:
                    is_hidden = (left if marks == "a" else right).view(U32).eq(1 << 31)
                    added = select(is_hidden, total.value, added)
                total.value = added
        with f.when(rescale.to(I64).ne(0)):
            for r, total in enumerate(sums):
                before = (c + (top + r) * c_row).load(panel)
                total.value = multiply_add(target, before, rescale.load(panel), total.value)
        for r, total in enumerate(sums):
            (c + (top + r) * c_row).store(total.value)


@routine
def pair_product(f: Function, target: Target) -> None:
    """`c = a @ b`, where 32 bits of the rows `a` or the panel `b` are two bfloat16 along K."""
    a, a_row, b, c, rows, pairs = f.parameters(PTR, I64, PTR, PTR, I64, I64)
    lanes = panel_width(target)
    with f.loop(0, rows, TILE_ROWS) as top:
        sums = [f.variable(0, F32[lanes]) for _ in range(TILE_ROWS)]
        with f.loop(0, pairs) as k:
            right = (b + k * (4 * lanes)).load(U32[lanes])
            for r, total in enumerate(sums):
                left = (a + ((top + r) * a_row + 4 * k)).load(U32)
                total.value = bf16_dot(target, left, right, total.value)
        for r, total in enumerate(sums):
            (c + (top + r) * (4 * lanes)).store(total.value)
