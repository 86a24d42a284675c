"""A graph's arrays and scalars, as a kernel reads and writes them.

The operands are the inputs, the outputs and the index. The arguments are the address of each of the
first two kinds, and then the scalars.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.decode import Vectors
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value
from fewbits.backends.cpu.memory import Strides
from fewbits.backends.shared.evaluate import Evaluator, type_of
from fewbits.backends.shared.types import I64, PTR, code_type
from fewbits.formats.dtypes import DType, Format
from fewbits.plan.blocks import Address, Block, Scalar
from fewbits.plan.calls import Evaluate
from fewbits.plan.graph import Graph, Step


class GraphVariant(NamedTuple):
    """What the code is specialized on."""

    graph: Graph
    repeated: tuple[bool, ...]  # whether each input is the same in every lane

    @staticmethod
    def of(call: Evaluate, steps: Sequence[int]) -> GraphVariant:
        return GraphVariant(call.graph, tuple(not step for step in steps[: len(call.inputs)]))

    def lanes(self, target: Target) -> int:
        """Two registers of float32, or four where they are packed into one of bytes."""
        to_bytes = any(
            isinstance(o.dtype, Format) and o.dtype.bits <= 8 for o in self.graph.outputs
        )
        return target.vector_bits // (8 if to_bytes and not self.graph.is_lone_function else 16)


def arguments_of(call: Evaluate) -> Block:
    steps = (step for step in call.graph.steps if step.kind == "scalar")
    works = sorted((step.detail, step.work) for step in steps)
    scalars = (Scalar(f"s{i}", "d" if isinstance(work, Format) else "q") for i, work in works)
    return (*map(Address, call.array_slots), *scalars)


def pack_strides(rows: Sequence[int], columns: Sequence[int]) -> bytes:
    return b"".join(Strides.pack(row=r, column=c) for r, c in zip(rows, columns, strict=True))


class Operands:
    """Vectors run along the columns. `strides` is the address of what `pack_strides` gave."""

    def __init__(
        self, target: Target, recipe: GraphVariant, arguments: Value, strides: Value
    ) -> None:
        f, self.target, self.recipe, self.lanes = arguments.f, target, recipe, recipe.lanes(target)
        arrays = len(recipe.repeated) + len(recipe.graph.outputs)
        records = [Strides(strides + i * Strides.layout.size) for i in range(arrays + 1)]
        self.bases = [*((arguments + 8 * i).load(PTR) for i in range(arrays)), f.value(0, I64)]
        self.rows, self.columns = [r.row for r in records], [r.column for r in records]
        self.end, self._scalars, self.lost = records[-1].end, arguments + 8 * arrays, f.variable(0)

    def with_lanes(self, lanes: int) -> Operands:
        other = copy.copy(self)
        other.lanes = lanes
        return other

    def root(self) -> Evaluator[Value]:
        """An evaluator that knows nothing yet."""
        graph, model = self.recipe.graph, self.end.f.value(0, I64[self.lanes])
        isa = Vectors(self.target)
        return Evaluator(isa, graph, model, self._number, precise=graph.is_lone_function)

    def _number(self, _: int, step: Step) -> Value:
        return (self._scalars + 8 * int(step.detail)).load(type_of(step.work)).splat(self.lanes)

    def moved(self, places: Sequence[Value], steps: Sequence[Value], by: Value) -> list[Value]:
        return [place + step * by for place, step in zip(places, steps, strict=True)]

    def at(
        self,
        outer: Evaluator[Value],
        places: Sequence[Value],
        count: Value,
        other: Callable[..., Value] | None = None,
        ahead: int = 0,
    ) -> Evaluator[Value]:
        """For the vector of `count` lanes at these places. `other` supplies any other leaves."""

        def leaf(number: int, step: Step, *operands: Value) -> Value:
            if step.kind == "scalar":
                return self._number(number, step)
            if step.kind == "index":
                return count.f.vector(I64, range(self.lanes)) * self.columns[-1] + places[-1]
            if step.kind == "input":
                return self._load(step.detail[0], step.detail[1], places, count, ahead)
            assert other
            return other(number, step, *operands)

        return outer.inside(leaf, partial(memory.note_nan, self.lost, count))

    def _load(
        self, i: int, dtype: DType, places: Sequence[Value], count: Value, ahead: int
    ) -> Value:
        type = code_type(dtype)[self.lanes]
        if self.recipe.repeated[i]:
            return places[i].load(type[1]).splat(self.lanes)
        for offset in range(ahead, ahead + type.size * bool(ahead), 64):
            (places[i] + offset).prefetch()
        return memory.load(places[i], type, self.columns[i], count)

    def store(
        self,
        evaluator: Evaluator[Value],
        places: Sequence[Value],
        count: Value,
        closing: bool = False,
    ) -> None:
        """The closing outputs, or the others. All is read before any is written."""
        outputs = enumerate(self.recipe.graph.outputs, start=len(self.recipe.repeated))
        codes = {i: evaluator.codes(output) for i, output in outputs if output.closing == closing}
        for i, vector in codes.items():
            memory.store(places[i], vector, self.columns[i], count)
