"""A dataflow graph, in which nothing is changed in place but a cache.

A `Node` is an array, and a `Value` is a view of one. The graph's owner may run work of its own in
between, so it is cut into *phases*. In each, the owner's work comes first, and then one chain.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from fewbits.arrays.buffers import Spec
from fewbits.formats.dtypes import DType
from fewbits.plan.blocks import Slots
from fewbits.plan.launches import Commands
from fewbits.plan.sizes import Assumptions, Size, phase_of
from fewbits.plan.strided import Strided

# Dispatch caches plans by the identity of their specs, so equal ones must be one object.
spec_of = lru_cache(maxsize=4096)(Spec)


@dataclass(eq=False)
class Node:
    """An array that a `Step` writes."""

    dtype: DType
    view: Strided  # of all of it
    phase: int

    @property
    def value(self) -> Value:
        return Value(self, self.view)

    @property
    def home(self) -> Node:
        """The node whose memory it is in."""
        return self


class Value(NamedTuple):
    node: Node
    view: Strided

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.view.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def is_whole(self) -> bool:
        return self.view == self.node.view

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (*self.view.shape, *self.view.strides, self.view.offset)

    def seen(self, view: Strided) -> Value:
        return Value(self.node, view)


class Given(Node):
    """An array that the owner supplies, before the chain of its phase."""


@dataclass(eq=False)
class Map(Node):
    """`function(*arguments)`, as written for `fuse`. It keeps any `axes` that it reduces along."""

    function: Callable[..., Any]
    arguments: tuple[Value | Hashable, ...]
    axes: tuple[int, ...] = ()  # counted from the end
    into: Value | None = None  # where the result goes, if that is part of a given array

    @property
    def operands(self) -> list[Value]:
        return [x for x in self.arguments if isinstance(x, Value)]

    @property
    def home(self) -> Node:
        return self.into.node if self.into else self


@dataclass(eq=False)
class Join(Node):
    """Arrays side by side along an axis, which is counted from the end."""

    operands: list[Value]
    axis: int


@dataclass(eq=False)
class Step:
    """Work that has a kernel. `plan(*options, *specs)` takes a spec for each array, in order.

    The arrays are listed by slot. `fixed` fills the other slots, with buffers, numbers and sizes.
    """

    name: str
    plan: Callable[..., Commands]
    options: tuple[Hashable, ...]
    reads: dict[str, Value]
    writes: dict[str, Value]
    fixed: Slots = field(default_factory=dict)
    takes_activation: bool = False  # as its last option

    @property
    def phase(self) -> int:
        return next(iter(self.writes.values())).node.phase


def unchanged(x: Any) -> Any:
    return x


def earliest_phase(values: Iterable[Value], sizes: Iterable[object] = ()) -> int:
    """The first phase whose chain can use all of these."""
    return max([phase_of(sizes), *(max(x.node.phase, phase_of(x.sizes)) for x in values)])


class Flow:
    """The operations in the order in which they were asked for."""

    def __init__(self) -> None:
        self.assume = Assumptions()
        self.operations: list[Map | Join | Step] = []

    def new(self, dtype: DType, shape: Iterable[Size], *after: Value | None) -> Value:
        """A dense array for a step to write, which reads the values that it comes `after`."""
        view = Strided.dense(tuple(shape))
        return Node(dtype, view, earliest_phase(filter(None, after), view.shape)).value

    def add(self, operation: Map | Join) -> Value:
        self.operations.append(operation)
        return operation.value

    def map(
        self,
        function: Callable[..., Any],
        arguments: Iterable[Value | Hashable],
        dtype: DType,
        shape: Iterable[Size],
        axes: tuple[int, ...] = (),
    ) -> Value:
        given, view = tuple(arguments), Strided.dense(tuple(shape))
        phase = earliest_phase((x for x in given if isinstance(x, Value)), view.shape)
        return self.add(Map(dtype, view, phase, function, given, axes))

    def copy(self, x: Value) -> Value:
        return self.map(unchanged, [x], x.dtype, x.shape)

    def reshape(self, x: Value, shape: Iterable[Size]) -> Value:
        """A view if there is one, and else a copy. The shape must have as many elements."""
        if (wanted := tuple(shape)) == x.shape:
            return x
        view = x.view.reshaped(wanted)
        return x.seen(view) if view else self.copy(x).seen(Strided.dense(wanted))

    def join(self, parts: list[Value], axis: int, dtype: DType) -> Value:
        shape = list(parts[0].shape)
        shape[axis] = sum(x.shape[axis] for x in parts)
        view = Strided.dense(tuple(shape))
        joined = Join(dtype, view, earliest_phase(parts), parts, axis % len(shape) - len(shape))
        return self.add(joined) if len(parts) > 1 or parts[0].dtype != dtype else parts[0]

    def store(self, x: Value, into: Value) -> Node:
        """Write `x` to part of a given array. Views of the result see that array afterwards."""
        view, phase = Strided.dense(x.shape), earliest_phase([x, into])
        return self.add(Map(x.dtype, view, phase, unchanged, (x,), into=into)).node
