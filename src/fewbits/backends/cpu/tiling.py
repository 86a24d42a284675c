"""Cutting a batch of matrices into tiles, one per task."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from fewbits.backends.cpu.jit.ir import Value, Variable
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.shared.types import I64, U64
from fewbits.backends.shared.values import minimum
from fewbits.formats.layout import Shape
from fewbits.formats.packing import round_up
from fewbits.plan.walk import Walk

_TILE = 1 << 16  # elements
_SCALED_COLUMNS = 4096  # a row stays in the L1 cache between being measured and encoded


class TilingHeader(Record):
    """Followed, for each batch axis from the last, by its length and every operand's stride."""

    rows = Field()
    columns = Field()
    tile_rows = Field()
    tile_columns = Field()
    batch_axes = Field()


class Tiling(NamedTuple):
    shape: Shape  # (*batch, rows, columns)
    tile: tuple[int, int]
    strides: Sequence[Sequence[Any]]  # of each operand; only the batch axes are read

    @property
    def tasks(self) -> int:
        *batch, rows, columns = self.shape
        return math.prod(batch) * -(-rows // self.tile[0]) * -(-columns // self.tile[1])

    def words(self) -> list[Any]:
        """A `TilingHeader`, and what follows it."""
        *batch, rows, columns = self.shape
        axes = [axis for axis in reversed(range(len(batch))) if batch[axis] != 1]
        by_axis = (word for a in axes for word in (batch[a], *(s[a] for s in self.strides)))
        return [rows, columns, *self.tile, len(axes), *by_axis]

    def pack(self) -> bytes:
        return struct.pack(f"={len(words := self.words())}q", *words)


class TaskTile(NamedTuple):
    row: Value
    rows: Value
    column: Value
    columns: Value
    origins: list[Value]  # of each operand's matrix


def locate(tiling: Value, task: Value, bases: Sequence[Value]) -> TaskTile:
    """The tile of one task, given the address of a packed `Tiling` and its operands' bases."""
    f, header, rest = task.f, TilingHeader(tiling), Variable(task.to(U64))

    def next_digit(radix: Value) -> Value:
        digit = rest.value % radix.to(U64)
        rest.value //= radix.to(U64)
        return digit.to(I64)

    def next_range(length: Value, step: Value) -> tuple[Value, Value]:
        start = next_digit((length + step - 1) // step) * step
        return start, minimum(step, length - start)

    column, columns = next_range(header.columns, header.tile_columns)
    row, rows = next_range(header.rows, header.tile_rows)
    origins = [Variable(base) for base in bases]
    with f.loop(0, header.batch_axes) as axis:
        words = header.end + axis * (8 + 8 * len(bases))
        index = next_digit(words.load(I64))
        for i, origin in enumerate(origins, start=1):
            origin.value += index * (words + 8 * i).load(I64)
    return TaskTile(row, rows, column, columns, [origin.value for origin in origins])


def tiling_of(walk: Walk, source_size: int, scaled: bool, source: int = 0) -> Tiling:
    """Long rows where the source is contiguous, and squares elsewhere."""
    gathers = walk.strides[source][-1] != source_size and walk.shape[-2] > 1
    most = _SCALED_COLUMNS * (1 if walk.shape[-2] >= 8 else 4) if scaled else _TILE
    columns = max(1, min(walk.shape[-1], 128 if gathers else most))
    rows = (_TILE // 4 if gathers else _TILE) // columns
    return Tiling(walk.shape, (rows, columns), walk.strides)


def whole_blocks(walk: Walk, source_size: int) -> Tiling | None:
    """A tiling that cuts no block and no byte of codes, if its tiles would fit in a cache."""
    tiling, (height, width) = tiling_of(walk, source_size, scaled=True), walk.block[-2:]
    steps = zip(tiling.tile, (height, math.lcm(width, 16)), walk.shape[-2:], strict=True)
    rows, columns = (max(1, min(round_up(n, step), length)) for n, step, length in steps)
    height = max(1, min(height, rows))
    spans_batch = any(min(pair) > 1 for pair in zip(walk.shape[:-2], walk.block, strict=False))
    if spans_batch or columns > _TILE // 2 or height * columns > 2 * _TILE:
        return None
    return tiling._replace(tile=(min(rows, round_up(_TILE // columns, height)), columns))
