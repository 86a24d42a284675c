"""The grid of scales under a tile. One scale is read for each run of elements that share it."""

from __future__ import annotations

import math
from typing import NamedTuple

from fewbits.arrays.operands import Grid
from fewbits.backends.gpu.isa import GpuIsa
from fewbits.backends.gpu.language import Tile
from fewbits.backends.gpu.memory import Access, Span, Strided, Window
from fewbits.backends.shared.decode import decode
from fewbits.formats.dtypes import FLOAT32
from fewbits.formats.layout import Shape


def _run(span: Span, block: int) -> int:
    return span.count if block >= span.length else math.gcd(block, span.count)


class Blocks(NamedTuple):
    """A window, cut into the longest power-of-two runs that stay inside a block."""

    window: Window
    block: tuple[int, ...]

    @property
    def runs(self) -> tuple[int, int]:
        return _run(self.window.rows, self.block[-2]), _run(self.window.columns, self.block[-1])

    def _places(self, grid: Strided) -> Access:
        batch, *spans = self.window
        coarse = (span.in_runs(run) for span, run in zip(spans, self.runs, strict=True))
        indices, mask = Window(batch, *coarse).indices()
        for axis, span in zip((-2, -1), spans, strict=True):
            if self.block[axis] >= span.length:
                indices[axis] *= 0
            else:
                indices[axis] //= self.block[axis] // self.runs[axis]
        return grid.offsets(indices), mask

    def load(self, grid: Strided) -> Tile:
        return grid.pointer.load(*self._places(grid))

    def store(self, grid: Strided, codes: Tile) -> None:
        offsets, mask = self._places(grid)
        grid.pointer.store(offsets, codes, mask)

    def atomic_max(self, grid: Strided, values: Tile) -> None:
        offsets, mask = self._places(grid)
        grid.pointer.atomic_max(offsets, values, mask)

    def maximum(self, integers: Tile) -> Tile:
        """The maximum of each run."""
        (rows, columns), (tall, wide) = integers.shape, self.runs
        if wide > 1:
            integers = integers.reshape(rows, columns // wide, wide).reduce("max", 2)
        if tall > 1:
            integers = integers.reshape(rows // tall, tall, columns // wide).reduce("max", 1)
        return integers


def entries(window: Window, array: Strided, grid: Grid, block: Shape | None = None) -> Tile:
    """A grid's entries under a window in float32, one for each run. `block` may reorder its own."""
    codes = Blocks(window, block or grid.block).load(array)
    return decode(GpuIsa(window.f.gpu), codes, grid.spec.dtype, FLOAT32)


def spread(per_run: Tile, shape: tuple[int, ...]) -> Tile:
    """Repeat each entry, so that the result broadcasts to `shape`."""
    for axis, wanted in enumerate(shape):
        before, have, after = per_run.shape[:axis], per_run.shape[axis], per_run.shape[axis + 1 :]
        if 1 < have < wanted:
            repeats, column = wanted // have, per_run.with_axis(axis + 1)
            per_run = column.broadcast((*before, have, repeats, *after))
            per_run = per_run.reshape(*before, wanted, *after)
    return per_run
