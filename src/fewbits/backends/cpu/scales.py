"""Reading a grid of scales. Block sizes are run-time data, so no kernel is tied to a scheme."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fewbits.arrays.operands import NO_GLOBALS, Operand
from fewbits.backends.cpu import memory
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, Variable, concat
from fewbits.backends.cpu.jit.record import Field, Nested, Record, Repeated
from fewbits.backends.shared.types import F32, F64, I64, MASK, code_type
from fewbits.backends.shared.values import minimum
from fewbits.formats.dtypes import FLOAT32, DType
from fewbits.formats.layout import Shape
from fewbits.formats.schemes import MOST_GRIDS, WHOLE
from fewbits.plan.blocks import Address, Block

# `spread` may write this many scales past its end.
OVERRUN = 16
# Blocks that are a power of two, and at least this long, need no spreading: see `coarse`.
COARSE = 16


class GridAxis(Record):
    stride = Field()
    block = Field()
    width = Field()  # 1 or, along a packed weight's outputs, that of its panels
    lane = Field()  # bytes between the entries within one of those

    @classmethod
    def of(cls, stride: int | str, block: int, width: int = 1, lane: int = 0) -> Block:
        return cls.template(stride=stride, block=block, width=width, lane=lane)

    def entry(self, number: Value) -> Value:
        """Bytes from the first entry to that of block `number`."""
        within = number & (self.width - 1)
        return (number - within) * self.stride + within * self.lane

    def offset(self, index: Value) -> Value:
        """Bytes from the first entry to that of element `index`."""
        return self.entry(index // self.block)


class GridAxes(Record):
    row = Nested(GridAxis)
    column = Nested(GridAxis)

    @classmethod
    def of(cls, strides: Sequence[int | str], block: Shape) -> Block:
        return GridAxis.of(strides[-2], block[-2]) + GridAxis.of(strides[-1], block[-1])


class Grids(Record):
    """The axes of each of an array's grids, in their order."""

    axes = Repeated(GridAxes, MOST_GRIDS)

    @classmethod
    def of(cls, grids: Sequence[Block]) -> Block:
        return sum(grids, ()) + _NO_GRID * (MOST_GRIDS - len(grids))


_NO_GRID = GridAxes.of((0, 0), (WHOLE, WHOLE))


def addresses_of(slots: Sequence[str]) -> Block:
    """The address of each of an array's grids, with nulls for those that it lacks."""
    return (*map(Address, slots), bytes(8 * (MOST_GRIDS - len(slots))))


class GlobalScales(Record):
    factor = Field(F64)
    divisor = Field(F64)

    @classmethod
    def of(cls, name: str, operand: Operand) -> Block:
        """From the slots of the operand of that name."""
        if not operand.scales:
            return (cls.layout.pack(*NO_GLOBALS),)
        return cls.template(factor=f"{name}_factor", divisor=f"{name}_divisor")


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
    fmt: DType,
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

    An array with several grids has no global factors, so those of `globals` are then ones.

    It writes a float32 for each element, or one `per_block`. With `invert`, they are reciprocals.
    """
    f, block, stride = line.f, axis.block, axis.stride
    first, total = touched(block, start, count)
    decoded, step, as_is = f.stack(F32[OVERRUN]), minimum(block, count), block.eq(1) | per_block
    at, stop = f.variable(0), Variable(minimum(block - start % block, count))
    factor, divisor = globals.factor.to(F32), globals.divisor.to(F32)
    type = code_type(fmt)[OVERRUN]
    with f.loop(0, total, OVERRUN) as i:
        source, spacing = Variable(line + (first + i) * stride), Variable(stride)
        with f.when(axis.width > 1, rare=True):
            source.value, spacing.value = f.stack(type), f.value(fmt.itemsize, I64)
            with f.loop(0, minimum(total - i, OVERRUN)) as j:
                entry = (line + axis.entry(first + i + j)).load(type[1])
                (source.value + j * fmt.itemsize).store(entry)
        (source.value + 8 * OVERRUN * spacing.value).prefetch()
        codes = memory.load(source.value, type, spacing.value, total - i)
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
