"""Reading a grid of scales. Block sizes are run-time data, so no kernel is tied to a scheme."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fewbits.arrays.operands import NO_GLOBALS, Operand
from fewbits.backends.cpu import memory
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, Variable, concat
from fewbits.backends.cpu.jit.record import Field, Nested, Record
from fewbits.backends.shared.types import F32, F64, I64, MASK, code_type
from fewbits.backends.shared.values import minimum
from fewbits.formats.dtypes import FLOAT32, Format
from fewbits.formats.layout import Shape
from fewbits.plan.blocks import Block

# `spread` may write this many scales past its end.
OVERRUN = 16
# Blocks that are a power of two, and at least this long, need no spreading: see `coarse`.
COARSE = 16


class GridAxis(Record):
    stride = Field()
    block = Field()

    def offset(self, index: Value) -> Value:
        """Bytes from the first scale to that of element `index`."""
        return index // self.block * self.stride


class Grid(Record):
    row = Nested(GridAxis)
    column = Nested(GridAxis)


class GlobalScales(Record):
    factor = Field(F64)
    divisor = Field(F64)

    @classmethod
    def of(cls, name: str, operand: Operand) -> Block:
        """From the slots of the operand of that name."""
        if not operand.scales:
            return (cls.layout.pack(*NO_GLOBALS),)
        return cls.template(factor=f"{name}_factor", divisor=f"{name}_divisor")


def grid_of(strides: Shape, block: Shape) -> bytes:
    row, column = (GridAxis.pack(stride=strides[i], block=block[i]) for i in (-2, -1))
    return Grid.pack(row=row, column=column)


def touched(block: Value, start: Value, count: Value) -> tuple[Value, Value]:
    """The first block that `count` elements from `start` touch, and how many blocks they touch."""
    first = start // block
    return first, (start + count - 1) // block - first + 1


@contextmanager
def blocks(block: Value, start: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the blocks that `count` elements from `start` touch.

    Yields (number, first, stop). Blocks count from the first of them, and elements from `start`.
    """
    f, step = block.f, minimum(block, count)
    number, first, stop = f.variable(0), f.variable(0), Variable(block - start % block)
    with f.repeat(lambda: first.value < count):
        yield number.value, first.value, minimum(stop.value, count)
        first.value = stop.value
        stop.value += step
        number.value += 1


def coarse(per_block: Value, block: Value, index: Value, lanes: int) -> Value:
    """The scales of `lanes` elements from `index`, read from one float32 per block."""
    shift = block.f.external("llvm.cttz.i64", I64, block, block.f.value(0, MASK))
    scales = ((per_block + 4 * (index + i >> shift)).load(F32) for i in range(0, lanes, COARSE))
    return concat([scale.splat(min(lanes, COARSE)) for scale in scales])


def spread(
    target: Target,
    fmt: Format,
    line: Value,
    axis: GridAxis,
    globals: GlobalScales,
    start: Value,
    count: Value,
    out: Value,
    invert: bool = False,
    per_block: bool = False,
) -> None:
    """Decode the scales of `count` elements from `start`, along a line of the grid, into `out`.

    It writes a float32 for each element, or one `per_block`. With `invert`, they are reciprocals.
    """
    f, block, stride = line.f, axis.block, axis.stride
    first, total = touched(block, start, count)
    decoded, step, as_is = f.stack(F32[OVERRUN]), minimum(block, count), block.eq(1) | per_block
    at, stop = f.variable(0), Variable(minimum(block - start % block, count))
    factor, divisor = globals.factor.to(F32), globals.divisor.to(F32)
    with f.loop(0, total, OVERRUN) as i:
        codes = memory.load(line + (first + i) * stride, code_type(fmt)[OVERRUN], stride, total - i)
        values = decode(target, codes, fmt, FLOAT32) * factor
        decoded.store(values)
        if invert:
            decoded.store(divisor / values)
        else:
            with f.when(divisor.ne(1.0)):
                decoded.store(values / divisor)
        with f.when(as_is):
            (out + 4 * i).store(decoded.load(F32[OVERRUN]))
        with f.when(~as_is), f.loop(0, minimum(total - i, OVERRUN)) as j:
            vector = (decoded + 4 * j).load(F32).splat(OVERRUN)
            (out + 4 * at.value).store(vector)
            with f.loop(at.value + OVERRUN, stop.value, OVERRUN) as k:
                (out + 4 * k).store(vector)
            at.value, stop.value = stop.value, minimum(stop.value + step, count)
