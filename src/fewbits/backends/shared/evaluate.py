"""Evaluating a graph's steps on lanes. The kernel loads the inputs and stores the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic

from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.types import F32, F64, MASK, U8, U64, Type, float_type, sint, uint
from fewbits.backends.shared.values import Isa, V, maximum
from fewbits.formats.dtypes import BOOL, DType, Format, Integer, working_format
from fewbits.formats.rounding import Rounding, for_store
from fewbits.plan.graph import Graph, Output, Primitive, Reducer, Step


def type_of(work: DType) -> Type:
    if isinstance(work, Format):
        return float_type(work)
    assert isinstance(work, Integer)
    return (sint if work.signed else uint)(work.bits)


def combine(reducer: Reducer, a: V, b: V) -> V:
    return maximum(a, b) if reducer == "max" else a + b if reducer == "sum" else a * b


@dataclass(frozen=True)
class Evaluator(Generic[V]):
    """Emits a graph's steps. Each is emitted once, in the loops that are open at its first use.

    `leaf(number, step, *operands)` gives an input's codes, and the value of a scalar, index, count,
    reduction or scan. `watch` sees any values whose NaN a format is about to lose.
    """

    isa: Isa[V]
    graph: Graph
    model: V  # any value with the number of lanes that constants should have
    leaf: Callable[..., V]
    watch: Callable[[V, DType], None] = lambda *_: None
    precise: bool = False  # compute in float64, and round from there
    known: dict[int, V] = field(default_factory=dict)
    _codes: dict[tuple[int, DType], V] = field(default_factory=dict)

    def inside(self, leaf: Callable[..., V], watch: Callable[[V, DType], None]) -> Evaluator[V]:
        """An evaluator for an inner loop, which reuses the steps that have been emitted so far."""
        return replace(self, leaf=leaf, watch=watch, known=dict(self.known), _codes={})

    def values(self, roots: Iterable[int]) -> list[V]:
        for number in self.graph.needed(roots := list(roots), self.known):
            self.known[number] = self._evaluate(number, self.graph.steps[number])
        return [self.known[number] for number in roots]

    def codes(self, output: Output) -> V:
        (value,) = self.values([output.step])
        if (cast := self._codes.get(output[:2])) is not None:
            return cast
        return self._encode(value, output.dtype, for_store(output.dtype))

    def _evaluate(self, number: int, step: Step) -> V:
        kind, work, type = step.kind, step.work, type_of(step.work)
        operands = [] if kind == "reduce" else [self.known[i] for i in step.operands]
        if kind == "input":
            return self._decode(self.leaf(number, step), step.detail[1], work)
        if kind == "constant":
            return self.model.constant(step.detail, U64).view(type)
        if kind == "convert":
            return operands[0].ne(0) if work == BOOL else operands[0].to(type)
        if kind == "round":
            codes = self._codes[number, step.detail[0]] = self._encode(operands[0], *step.detail)
            return self._decode(codes, step.detail[0], work)
        if kind == "apply":
            return self._apply(step.detail, operands, type)
        return self.leaf(number, step, *operands)

    def _apply(self, function: Primitive, operands: list[V], type: Type) -> V:
        if function.precision == "double" or self.precise:
            operands = [x.to(F64) if x.type.kind == "float" else x for x in operands]
        result: V = function.lower(self.isa, *operands)
        return result if self.precise else result.to(type)

    def _decode(self, codes: V, dtype: DType, work: DType) -> V:
        if isinstance(work, Integer):
            return codes.ne(0) if work == BOOL else codes.to(type_of(work))
        return decode(self.isa, codes, dtype, working_format(dtype)).to(type_of(work))

    def _encode(self, value: V, dtype: DType, rounding: Rounding) -> V:
        value = value.to(U8) if value.type[1] == MASK else value
        if value.type.kind != "float" and isinstance(dtype, Format) and value.type.bits < 64:
            value = value.to(F32 if value.type.bits <= 16 else F64)
        self.watch(value, dtype)
        return encode(self.isa, value, dtype, rounding)


def activate(isa: Isa[V], graph: Graph, z: V, scalars: Sequence[V]) -> V:
    """Apply a graph of one input to `z`, in its type. `scalars` are its scalars' bits."""

    def leaf(_: int, step: Step) -> V:
        if step.kind == "input":
            return z.view(uint(z.type.bits))
        return scalars[int(step.detail)].view(type_of(step.work))

    return Evaluator(isa, graph, z, leaf).values([graph.outputs[0].step])[0]
