"""Reading a grid of scales. Block sizes are run-time data, so no kernel is tied to a scheme."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fewbits.arrays import Shape
from fewbits.jit.ir import F32, Value, Variable, minimum
from fewbits.jit.record import Field, Nested, Record

# `spread` may write this many scales past its end.
OVERRUN = 16


class Axis(Record):
    stride = Field()
    block = Field()

    def offset(self, index: Value) -> Value:
        """Bytes from the first scale to that of element `index`."""
        return index // self.block * self.stride


class Grid(Record):
    row = Nested(Axis)
    column = Nested(Axis)


def grid_of(strides: Shape, block: Shape) -> bytes:
    row, column = (Axis.pack(stride=strides[i], block=block[i]) for i in (-2, -1))
    return Grid.pack(row=row, column=column)


@contextmanager
def blocks(line: Value, axis: Axis, start: Value, count: Value) -> Iterator[tuple[Value, ...]]:
    """Loop over the blocks of `count` elements from `start`: (scale's address, first, stop).

    `first` and `stop` count from `start`.
    """
    f, block, stride = line.f, axis.block, axis.stride
    scale, first = Variable(line + axis.offset(start)), f.variable(0)
    stop = Variable(block - start % block)
    with f.repeat(lambda: first.value < count):
        yield scale.value, first.value, minimum(stop.value, count)
        first.value = stop.value
        stop.value += minimum(block, count)
        scale.value += stride


def spread(line: Value, axis: Axis, start: Value, count: Value, out: Value) -> None:
    """Write one scale per element, for `count` elements from `start` along one line of a grid."""
    with blocks(line, axis, start, count) as (scale, first, stop):
        vector = scale.load(F32).splat(OVERRUN)
        with line.f.loop(first, stop, OVERRUN) as i:
            (out + 4 * i).store(vector)
