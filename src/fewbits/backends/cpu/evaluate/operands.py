"""A graph's arrays and scalars, as a kernel reads and writes them.

The operands are the inputs, the outputs and the logical index, which advances by strides as an
address does. The arguments are the addresses of the inputs and outputs, and then the scalars.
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
        """Two registers of float32, or four where they are packed into one of bytes.

        With 32 registers, a polynomial gets four too: each of its steps waits for the one before.
        """
        dtypes = (output.dtype for output in self.graph.outputs)
        to_bytes = any(isinstance(dtype, Format) and dtype.bits <= 8 for dtype in dtypes)
        precisions = {step.detail.precision for step in self.graph.approximations}
        is_wide = to_bytes or (precisions == {"single"} and target.registers == 32)
        return target.vector_bits // (8 if is_wide and not self.graph.is_lone_function else 16)


def pack_strides(rows: Sequence[int], columns: Sequence[int]) -> bytes:
    return b"".join(Strides.pack(row=r, column=c) for r, c in zip(rows, columns, strict=True))


class Operands:
    """Vectors run along the columns. `strides` is the address of what `pack_strides` gave."""

    def __init__(self, target: Target, variant: GraphVariant, arguments: Value, strides: Value):
        f, self.target, self.variant = arguments.f, target, variant
        self.lanes = variant.lanes(target)
        arrays = len(variant.repeated) + len(variant.graph.outputs)
        records = [Strides(strides + i * Strides.layout.size) for i in range(arrays + 1)]
        self.bases = [*((arguments + 8 * i).load(PTR) for i in range(arrays)), f.value(0, I64)]
        self.rows, self.columns = [r.row for r in records], [r.column for r in records]
        self.end, self._scalars, self.lost = records[-1].end, arguments + 8 * arrays, f.variable(0)

    @staticmethod
    def arguments(call: Evaluate) -> Block:
        steps = (step for step in call.graph.steps if step.kind == "scalar")
        works = sorted((step.detail, step.work) for step in steps)
        scalars = (Scalar(f"s{i}", "d" if isinstance(work, Format) else "q") for i, work in works)
        return (*map(Address, call.array_slots), *scalars)

    def with_lanes(self, lanes: int) -> Operands:
        other = copy.copy(self)
        other.lanes = lanes
        return other

    def root(self) -> Evaluator[Value]:
        """An evaluator that knows nothing yet."""
        graph, model = self.variant.graph, self.end.f.value(0, I64[self.lanes])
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
        """An evaluator for the `count` lanes at `places`. `other` gives reductions' leaves."""

        def leaf(number: int, step: Step, *operands: Value) -> Value:
            if step.kind == "scalar":
                return self._number(number, step)
            if step.kind == "index":
                return count.f.vector(I64, range(self.lanes)) * self.columns[-1] + places[-1]
            if step.kind == "input":
                i, dtype = step.detail
                return self._load(i, dtype, places[i], count, ahead)
            assert other
            return other(number, step, *operands)

        return outer.inside(leaf, partial(memory.note_nan, self.lost, count))

    def _load(self, i: int, dtype: DType, address: Value, count: Value, ahead: int) -> Value:
        type = code_type(dtype)[self.lanes]
        if self.variant.repeated[i]:
            return address.load(type[1]).splat(self.lanes)
        if ahead:
            memory.prefetch(address + ahead, type.size)
        return memory.load(address, type, self.columns[i], count)

    def prefetch_next_row(self, places: Sequence[Value]) -> None:
        """For a sweep whose own row is in the cache already, so that memory does not stand idle."""
        graph = self.variant.graph
        arrays = [graph.steps[i].detail for i in graph.numbers("input")]
        arrays = [(i, dtype) for i, dtype in arrays if not self.variant.repeated[i]]
        outputs = enumerate(graph.outputs, start=len(self.variant.repeated))
        for i, dtype in arrays + [(i, x.dtype) for i, x in outputs if not x.closing]:
            memory.prefetch(places[i] + self.rows[i], self.lanes * dtype.itemsize, 2)

    def store(
        self, evaluator: Evaluator[Value], places: Sequence[Value], count: Value, closing: bool
    ) -> None:
        """Write the outputs of the reduced shape if `closing`, and otherwise those of the full one.

        All are computed before any is written, since an output may be an input too.
        """
        outputs = enumerate(self.variant.graph.outputs, start=len(self.variant.repeated))
        codes = {i: evaluator.codes(output) for i, output in outputs if output.closing == closing}
        for i, vector in codes.items():
            memory.store(places[i], vector, self.columns[i], count)
