"""What a task of any attention kernel reads, and the steps that all those kernels share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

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
from fewbits.formats.schemes import MOST_GRIDS

Scaler: TypeAlias = Callable[[Value], Value]
BLOCK = 64  # rows that are staged at a time

GRIDS = {name: [f"{name}_grid{i}" for i in range(MOST_GRIDS)] for name in "kv"}
_INPUTS = ("q", "k", "v", "mask")
# The arguments are an address for each of `BUFFERS`, the `AttentionArguments`, a `MatrixAccess` for
# each of `MATRICES`, and the tiling of `ARRAYS`. "index" (of the dropout noise) and "first" (a
# split's first key) are plain numbers, which advance by strides just as addresses do.
_PLAIN = (*_INPUTS, "out", "statistics", "delta", "d_q", "d_k", "d_v")
BUFFERS, MATRICES = (*_PLAIN, *GRIDS["k"], *GRIDS["v"]), (*_PLAIN, "index")
ARRAYS = (*BUFFERS, "index", "first")
# Areas of scratch, each of BLOCK rows of the widest pitch. The gradients need two of some.
_PAIRED = ("rows", "other_rows", "panel", "other_panel", "sums", "other_sums")
AREAS = (*_PAIRED, "scores", "upstream", "bias", "spare")


class AttentionVariant(NamedTuple):
    """What the code is specialized on."""

    mask: DType | None
    softcap: bool
    dropout: bool
    in_pairs: bool = False  # whether scores come from the bfloat16 dot product


class AttentionArguments(Record):
    k = Nested(scales.GlobalScales)
    v = Nested(scales.GlobalScales)
    scale = Field(F64)
    softcap = Field(F64)
    boost = Field(F64)  # 1 / (1 - dropout)
    threshold = Field()  # dropout keeps a weight whose noise is at least this
    key = Field(U64)
    product = Field(PTR)
    careful_product = Field(PTR)  # slower, but skips hidden terms
    pair_product = Field(PTR)
    area = Field()  # bytes in each of `AREAS`
    group = Field()  # query heads for each key head
    queries = Field()
    keys = Field()
    span = Field()  # keys in each split
    low = Field()  # query i sees key j if low <= j - i <= high
    high = Field()


class AttentionTask:
    def __init__(self, f: Function, target: Target, variant: AttentionVariant) -> None:
        address, self.job, number, scratch = f.parameters(PTR, PTR, I64, PTR)
        self.f, self.variant, self.target = f, variant, target
        self.isa, self.lanes = Vectors(target), panel_width(target)
        self.args = AttentionArguments(address + 8 * len(BUFFERS))
        self.matrix = {
            name: MatrixAccess(self.args.end + i * MatrixAccess.layout.size)
            for i, name in enumerate(MATRICES)
        }
        bases = [(address + 8 * i).load(PTR) for i in range(len(BUFFERS))]
        self.zero = f.value(0, I64)
        self.tile = locate(self.matrix[MATRICES[-1]].end, number, [*bases, self.zero, self.zero])
        self.origin = dict(zip(ARRAYS, self.tile.origins, strict=True))
        self.area = {name: scratch + i * self.args.area for i, name in enumerate(AREAS)}
        scale, cap = (x.to(F32) for x in (self.args.scale, self.args.softcap))
        self.scoring = Scoring(self.isa, scale, cap if variant.softcap else None)

    def decay(self, x: Value) -> Value:
        """exp(x), flushed to 0 early: subnormal weights add nothing, and slow every product."""
        return select(x < -70.0, 0.0, exponentials.decay(self.isa, x, least=-71.0))

    def at(self, name: str, head: ValueLike, row: ValueLike, column: ValueLike = 0) -> Value:
        matrix = self.matrix[name]
        return self.origin[name] + (matrix.head * head + matrix.row * row + matrix.column * column)

    def stage(self, name: str, head: ValueLike, first: Value, rows: ValueLike, out: Value) -> None:
        """Decode `rows` rows of an array into float32 scratch at `out`."""
        matrix, globals = self.matrix[name], self.args.v if name == "v" else self.args.k
        grid = self.f.stack(I64[MOST_GRIDS])
        for i, each in enumerate(GRIDS.get(name, ())):
            (grid + 8 * i).store(self.origin[each])
        move, source, spare = matrix.move, self.at(name, head, 0), self.area["spare"]
        move.call(matrix.address, source, first, rows, out, grid, globals.address, spare)

    def emit(self, name: str, head: Value, first: Value, rows: ValueLike, staged: Value) -> None:
        matrix = self.matrix[name]
        matrix.move.call(matrix.address, self.at(name, head, 0), first, rows, staged)

    def visible_keys(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The range of this split that the queries from `first` to `last` may see."""
        start, args = self.origin["first"], self.args
        stop = minimum(minimum(start + args.span, args.keys), last + args.high + 1)
        return maximum(start, first + args.low), stop

    def bias(self, head: Value, i: Value, j: Value, count: Value, along_keys: bool) -> Value:
        """What the mask and the window add to `count` scores, from query `i` and key `j` on."""
        f, lanes, steps = self.f, self.lanes, self.f.vector(I32, range(self.lanes))
        distance = (j - i).to(I32) + (steps if along_keys else -steps)
        inside = (distance >= self.args.low.to(I32)) & (distance <= self.args.high.to(I32))
        bias = f.value(0, F32[lanes])
        if dtype := self.variant.mask:
            at, type = self.at("mask", head, i, j), code_type(dtype)
            step = self.matrix["mask"].column if along_keys else self.matrix["mask"].row
            codes = Variable(at.load(type).splat(lanes))
            with f.when(step.ne(0)):
                codes.value = memory.load(at, type[lanes], step, count)
            bias = bias_of(self.isa, codes.value, dtype)
        return select(inside & memory.first_lanes(count, lanes), bias, HIDDEN)

    def dropout(self, head: Value, i: Value, j: Value, along_keys: bool) -> Scaler:
        """Dropout for the weights from query `i` and key `j` on. A hidden weight stays -0."""
        if not self.variant.dropout:
            return lambda values: values
        steps = self.f.vector(I64, range(self.lanes))
        steps *= 1 if along_keys else self.matrix["index"].row
        random = noise((steps + self.at("index", head, i, j)).to(U64), self.args.key)
        kept = random >= self.args.threshold.to(U32)
        return lambda values: values * select(kept, self.args.boost.to(F32).splat(self.lanes), 0.0)

    def anywhere(self, mask: Value) -> Value:
        return mask.view(uint(self.lanes)).ne(0)

    @contextmanager
    def attempts(self, sums: list[tuple[Value, Value]]) -> Iterator[Value]:
        """Zero `sums`, each an (address, bytes), and run the body with the quick product routine.

        A NaN in the sums may be 0 times a hidden row, so the body then reruns with the careful one.
        """
        f, panel, attempt = self.f, F32[self.lanes], self.f.variable(0)
        with f.repeat(lambda: attempt.value < 2):
            for address, size in sums:
                with f.loop(0, size, panel.size) as offset:
                    (address + offset).store(f.value(0, panel))
            yield select(attempt.value.eq(0), self.args.product, self.args.careful_product)
            step = f.variable(2)
            for address, size in sums:
                with f.loop(0, size, panel.size) as offset:
                    values = (address + offset).load(panel)
                    step.value = select(self.anywhere(values.ne(values)), 1, step.value)
            attempt.value += step.value
