"""What one task of any attention kernel is given, and the steps that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fewbits.backends.cpu import memory, scales
from fewbits.backends.cpu.attention.parts import MatrixAccess
from fewbits.backends.cpu.decode import Vectors
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Function, Value, ValueLike, Variable
from fewbits.backends.cpu.jit.record import Field, Nested, Record
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.cpu.tiling import locate
from fewbits.backends.shared import exponentials
from fewbits.backends.shared.attention import HIDDEN, Scoring, bias_of
from fewbits.backends.shared.encode import noise
from fewbits.backends.shared.types import F32, F64, I32, I64, PTR, U32, U64, code_type, uint
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import DType

BLOCK = 64  # rows that are staged at a time

# The arguments are an address for each of these, the `AttentionArguments`, a `MatrixAccess` for
# each of these, and the tiling. The last two have no address. They are numbers that move as one
# does: the noise's index, and a split's first key.
ARRAYS = (
    "q",
    "k",
    "v",
    "k_grid",
    "v_grid",
    "mask",
    "out",
    "statistics",
    "delta",
    "d_q",
    "d_k",
    "d_v",
    "index",
    "first",
)
# Areas of scratch, each of BLOCK rows of the widest pitch.
AREAS = (
    "near",
    "far",
    "panel",
    "other_panel",
    "sums",
    "other_sums",
    "scores",
    "upstream",
    "bias",
    "spare",
)


class AttentionVariant(NamedTuple):
    """What the code is specialized on."""

    mask: DType | None
    softcap: bool
    dropout: bool


class AttentionArguments(Record):
    k = Nested(scales.GlobalScales)
    v = Nested(scales.GlobalScales)
    scale = Field(F64)
    softcap = Field(F64)
    boost = Field(F64)
    threshold = Field()
    key = Field(U64)
    product = Field(PTR)
    careful_product = Field(PTR)
    area = Field()
    group = Field()
    queries = Field()
    keys = Field()
    span = Field()
    low = Field()
    high = Field()


class AttentionTask:
    def __init__(self, f: Function, target: Target, recipe: AttentionVariant) -> None:
        address, self.job, number, scratch = f.parameters(PTR, PTR, I64, PTR)
        self.f, self.recipe, self.isa, self.lanes = f, recipe, Vectors(target), panel_width(target)
        self.given = AttentionArguments(address + 8 * (len(ARRAYS) - 2))
        self.matrix = {
            name: MatrixAccess(self.given.end + i * MatrixAccess.layout.size)
            for i, name in enumerate(ARRAYS)
        }
        bases = [(address + 8 * i).load(PTR) for i in range(len(ARRAYS) - 2)]
        self.tile = locate(self.matrix[ARRAYS[-1]].end, number, [*bases, *[f.value(0, I64)] * 2])
        self.origin = dict(zip(ARRAYS, self.tile.origins, strict=True))
        self.area = {name: scratch + i * self.given.area for i, name in enumerate(AREAS)}
        self.null = f.value(0, I64)
        scale, cap = (x.to(F32) for x in (self.given.scale, self.given.softcap))
        self.scoring = Scoring(self.isa, scale, cap if recipe.softcap else None)

    def decay(self, x: Value) -> Value:
        """Subnormal weights would slow every product that they enter, and add nothing."""
        return select(x < -70.0, 0.0, exponentials.decay(self.isa, x, least=-71.0))

    def at(self, name: str, head: ValueLike, row: ValueLike, column: ValueLike = 0) -> Value:
        matrix = self.matrix[name]
        return self.origin[name] + (matrix.head * head + matrix.row * row + matrix.column * column)

    def stage(self, name: str, head: ValueLike, first: Value, rows: ValueLike, out: Value) -> None:
        matrix, globals = self.matrix[name], self.given.v if name == "v" else self.given.k
        grid = self.origin.get(f"{name}_grid", out)
        matrix.move.call(
            matrix.address,
            self.at(name, head, 0),
            first,
            rows,
            out,
            grid,
            globals.address,
            self.area["spare"],
        )

    def emit(
        self, name: str, head: ValueLike, first: Value, rows: ValueLike, staged: Value
    ) -> None:
        matrix = self.matrix[name]
        matrix.move.call(matrix.address, self.at(name, head, 0), first, rows, staged)

    def visible_keys(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The range of this split that the queries from `first` to `last` may see."""
        start, given = self.origin["first"], self.given
        stop = minimum(minimum(start + given.span, given.keys), last + given.high + 1)
        return maximum(start, first + given.low), stop

    def bias(self, head: Value, i: Value, j: Value, count: Value, along_keys: bool) -> Value:
        """For `count` lanes, which run along the keys from `j` or else the queries from `i`."""
        f, lanes, steps = self.f, self.lanes, self.f.vector(I32, range(self.lanes))
        distance = (j - i).to(I32) + (steps if along_keys else -steps)
        inside = (distance >= self.given.low.to(I32)) & (distance <= self.given.high.to(I32))
        bias = f.value(0, F32[lanes])
        if dtype := self.recipe.mask:
            at, type = self.at("mask", head, i, j), code_type(dtype)
            step = self.matrix["mask"].column if along_keys else self.matrix["mask"].row
            codes = Variable(at.load(type).splat(lanes))
            with f.when(step.ne(0)):
                codes.value = memory.load(at, type[lanes], step, count)
            bias = bias_of(self.isa, codes.value, dtype)
        return select(inside & memory.first_lanes(count, lanes), bias, HIDDEN)

    def dropped(
        self, head: Value, i: Value, j: Value, along_keys: bool
    ) -> Callable[[Value], Value]:
        """Dropout, for a vector as in `bias`. The mark of a hidden weight survives it."""
        if not self.recipe.dropout:
            return lambda values: values
        steps = self.f.vector(I64, range(self.lanes)) * (
            1 if along_keys else self.matrix["index"].row
        )
        random = noise((steps + self.at("index", head, i, j)).to(U64), self.given.key)
        kept = random >= self.given.threshold.to(U32)
        return lambda values: values * select(kept, self.given.boost.to(F32).splat(self.lanes), 0.0)

    def anywhere(self, mask: Value) -> Value:
        return mask.view(uint(self.lanes)).ne(0)

    @contextmanager
    def attempts(self, sums: list[tuple[Value, Value]]) -> Iterator[Value]:
        """Zero these (address, bytes), and run the body with a product.

        If a NaN comes of it, that may be from a hidden row, so do it again with the careful one.
        """
        f, panel, attempt = self.f, F32[self.lanes], self.f.variable(0)
        with f.repeat(lambda: attempt.value < 2):
            for address, size in sums:
                with f.loop(0, size, panel.size) as offset:
                    (address + offset).store(f.value(0, panel))
            yield select(attempt.value.eq(0), self.given.product, self.given.careful_product)
            step = f.variable(2)
            for address, size in sums:
                with f.loop(0, size, panel.size) as offset:
                    values = (address + offset).load(panel)
                    step.value = select(self.anywhere(values.ne(values)), 1, step.value)
            attempt.value += step.value
