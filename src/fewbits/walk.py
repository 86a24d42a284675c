"""The order in which an elementwise kernel visits strided arrays."""

from __future__ import annotations

from typing import NamedTuple

from fewbits.arrays import Shape, contiguous
from fewbits.calls import Cast
from fewbits.formats import UINT8
from fewbits.schemes import WHOLE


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


def _block_walk(shape: Shape, strides: list[Shape], block: Shape, may_turn: bool = True) -> Walk:
    """Pad to rank 2, and run along the rows unless they are much too short."""
    pad = max(0, 2 - len(shape))
    walk = Walk((1,) * pad + shape, tuple((0,) * pad + s for s in strides), (1,) * pad + block)
    *batch, rows, columns = range(len(walk.shape))
    height, width = (min(walk.shape[axis], walk.block[axis]) for axis in (rows, columns))
    return walk.permuted([*batch, columns, rows]) if may_turn and width < 8 <= height else walk


def _plain_walk(shape: Shape, strides: list[Shape]) -> Walk:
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
    return _block_walk(tuple(length for length, _ in axes), merged, (WHOLE,) * len(axes))


def walk_of(call: Cast) -> Walk:
    """The operands are the source, the output, the grid of scales and the logical index."""
    shape, source, out = call.source.shape, call.source.strides, call.out.strides
    nothing = (0,) * len(shape)
    index = contiguous(UINT8, shape).strides if call.rounding.mode == "stochastic" else nothing
    if call.scales is None:
        return _plain_walk(shape, [source, out, nothing, index])
    may_turn = not (call.sub_byte_source or call.sub_byte_out)
    return _block_walk(
        shape, [source, out, call.scales.grid.strides, index], call.scales.block, may_turn
    )
