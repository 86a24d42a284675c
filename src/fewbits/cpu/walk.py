"""The order in which an elementwise kernel visits strided arrays."""

from __future__ import annotations

import math
from typing import NamedTuple

from fewbits.arrays import Shape
from fewbits.cpu.tiling import Tiling
from fewbits.layouts import round_up
from fewbits.schemes import WHOLE

_TILE = 1 << 16  # elements
_SCALED_COLUMNS = 4096  # a row stays in the L1 cache between being measured and encoded


class Walk(NamedTuple):
    """Axes in the order to visit them, with each operand's strides. The rank is at least 2."""

    shape: Shape
    strides: tuple[Shape, ...]
    block: Shape

    def permuted(self, order: list[int]) -> Walk:
        shape, block, *strides = (
            tuple(values[axis] for axis in order)
            for values in (self.shape, self.block, *self.strides)
        )
        return Walk(shape, tuple(strides), block)

    def tiling(self, source_size: int, scaled: bool) -> Tiling:
        """Long rows where the source, the first operand, is contiguous, and squares elsewhere."""
        gathers = self.strides[0][-1] != source_size and self.shape[-2] > 1
        most = _SCALED_COLUMNS * (1 if self.shape[-2] >= 8 else 4) if scaled else _TILE
        columns = max(1, min(self.shape[-1], 128 if gathers else most))
        return Tiling(
            self.shape, ((_TILE // 4 if gathers else _TILE) // columns, columns), self.strides
        )

    def whole_blocks(self, source_size: int) -> Tiling | None:
        """A tiling that cuts no block and no byte of codes, if its tiles would fit in a cache."""
        tiling, (height, width) = self.tiling(source_size, scaled=True), self.block[-2:]
        steps = zip(tiling.tile, (height, math.lcm(width, 16)), self.shape[-2:], strict=True)
        rows, columns = (max(1, min(round_up(n, step), length)) for n, step, length in steps)
        height = max(1, min(height, rows))
        spans_batch = any(min(pair) > 1 for pair in zip(self.shape[:-2], self.block, strict=False))
        if spans_batch or columns > _TILE // 2 or height * columns > 2 * _TILE:
            return None
        return tiling._replace(tile=(min(rows, round_up(_TILE // columns, height)), columns))


def block_walk(shape: Shape, strides: list[Shape], block: Shape, may_turn: bool = True) -> Walk:
    """Pad to rank 2, and run along the rows unless they are much too short."""
    pad = max(0, 2 - len(shape))
    walk = Walk((1,) * pad + shape, tuple((0,) * pad + s for s in strides), (1,) * pad + block)
    *batch, rows, columns = range(len(walk.shape))
    height, width = (min(walk.shape[axis], walk.block[axis]) for axis in (rows, columns))
    return walk.permuted([*batch, columns, rows]) if may_turn and width < 8 <= height else walk


def plain_walk(shape: Shape, strides: list[Shape]) -> Walk:
    """Follow the output, the second operand, through memory, with as few axes as possible."""
    axes: list[tuple[int, list[int]]] = []
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[1][axis])):
        length, steps = shape[axis], [s[axis] for s in strides]
        if axes and axes[-1][1] == [length * step for step in steps]:
            axes[-1] = (axes[-1][0] * length, steps)
        elif length != 1:
            axes.append((length, steps))
    # The rows of a tile run along the source's densest remaining axis.
    axes[:-1] = sorted(axes[:-1], key=lambda axis: -abs(axis[1][0]))
    merged = [tuple(steps[i] for _, steps in axes) for i in range(len(strides))]
    return block_walk(tuple(length for length, _ in axes), merged, (WHOLE,) * len(axes))
