"""Which elementwise operations and reductions share a kernel.

The graph is read backwards, so that an operation's readers are known when it is reached. It joins
the kernel of its first reader if it can, and is stored only if another reads it too:

    h = x + y              h is stored, for the next layer
    n = h * rsqrt(...)     and n is computed in the same pass

A kernel that reads a `Join` is run once for each part, on the matching slices of its other inputs.
So the two halves of a rotary embedding are never put side by side.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from fewbits.arrays.buffers import Spec
from fewbits.backends.cpu.evaluate import kernels as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.formats.dtypes import FLOAT32, Format
from fewbits.ops.chains.flow import Flow, Join, Map, Node, Step, Value
from fewbits.ops.functions.fuse import FusedValue, activation_graph
from fewbits.ops.tracing.graphs import Traceable, TracedCall, describe
from fewbits.plan import sizes
from fewbits.plan.blocks import Binding
from fewbits.plan.dispatch import Operation
from fewbits.plan.graph import Graph
from fewbits.plan.launches import Commands, bound
from fewbits.plan.sizes import Size, hint
from fewbits.plan.strided import Strided

FUSED = Operation("elementwise", describe, cpu.STEADY_KERNELS, host)

_Time: TypeAlias = tuple[int, int]  # a phase, and a place in the order of the operations
_Slice: TypeAlias = tuple[int, Size, Size]  # an axis, a start and a length


class _Program(NamedTuple):
    """A kernel's arithmetic. Each line is a function, and a (kind, detail) for each argument."""

    lines: tuple[tuple[Callable[..., Any], tuple[tuple[str, Any], ...]], ...]
    results: tuple[tuple[str, int], ...]


def _interpreted(*arguments: Any) -> tuple[Any, ...]:
    *inputs, program = arguments
    made: list[Any] = []
    fetch: dict[str, Callable[[Any], Any]] = {
        "input": inputs.__getitem__,
        "line": made.__getitem__,
        "number": float.fromhex,  # as text, so that 0 and -0 differ
        "option": lambda x: x,
    }
    for function, given in program.lines:
        made.append(function(*(fetch[kind](detail) for kind, detail in given)))
    return tuple(fetch[kind](detail) for kind, detail in program.results)


def evaluation(
    traceable: Traceable, inputs: Sequence[Spec], outs: Sequence[Spec], slots: Sequence[Binding]
) -> Commands:
    """The launches of a fused function, on a slot for each of its inputs and then its results."""
    call, plan = FUSED.plan(traceable, tuple(inputs), None, tuple(outs))
    assert isinstance(call, TracedCall)
    numbers = (call.captured[i - len(inputs)] for i in call.scalars)
    bindings = [*(slots[i] for i in call.arrays), *slots[len(inputs) :], *numbers]
    return bound(plan.commands, **dict(zip(call.slots, bindings, strict=True)))


def _plan(program: _Program, *specs: Spec) -> Commands:
    traceable = Traceable("elementwise", _interpreted, (program,), FusedValue)
    inputs, slots = len(specs) - len(program.results), [f"array{i}" for i in range(len(specs))]
    return evaluation(traceable, specs[:inputs], specs[inputs:], slots)


@lru_cache(maxsize=256)
def _activation(program: _Program) -> Graph:
    return activation_graph("linear", lambda z: _interpreted(z, program)[0], FLOAT32)


class _Kernel:
    """Operations that run in one pass. The first of those that are `stored` is the last of all."""

    def __init__(self, last: Map | Join, time: _Time) -> None:
        self.time, self.stored = time, [last]
        self.shape = (
            last.operands[0].shape if isinstance(last, Map) and last.axes else last.view.shape
        )
        self.members: set[Node] = set()
        self.axes: tuple[int, ...] = ()
        self.join: Join | None = None
        self.take(last)

    def admits(self, node: Map | Join) -> bool:
        if isinstance(node, Join):
            is_simple = not (self.join or self.axes) and len(self.stored) == 1
            return is_simple and hint(node.view.shape[node.axis]) == hint(self.shape[node.axis])
        is_alike = node.operands[0].shape == self.shape and self.axes in ((), node.axes)
        return not node.into and (not node.axes or (is_alike and not self.join))

    def can_store(self, node: Map | Join) -> bool:
        return isinstance(node, Map) and not self.join and node.view.shape == self.shape

    def take(self, node: Map | Join) -> None:
        self.members.add(node)
        if isinstance(node, Join):
            self.join = node
        else:
            self.axes = self.axes or node.axes

    def steps(self) -> Iterator[Step]:
        if self.join is None:
            yield self._step(None, None)
            return
        start: Size = 0
        for part in self.join.operands:
            yield self._step(part, (self.join.axis, start, part.shape[self.join.axis]))
            start += part.shape[self.join.axis]

    def _step(self, part: Value | None, window: _Slice | None) -> Step:
        inputs: dict[Value, int] = {}
        lines: dict[Any, int] = {}
        known: dict[tuple[Node, _Slice | None], tuple[str, int]] = {}

        def refer(x: Value | Hashable, window: _Slice | None) -> tuple[str, Any]:
            if not isinstance(x, Value):
                return ("number", x.hex()) if isinstance(x, float) else ("option", x)
            if x.node not in self.members:
                return "input", inputs.setdefault(_sliced(x, window), len(inputs))
            if not isinstance(node := x.node, Map):
                return refer(part, None)
            if (node, window) not in known:
                line = node.function, tuple(refer(each, window) for each in node.arguments)
                known[node, window] = "line", lines.setdefault(line, len(lines))
            return known[node, window]

        results = tuple(refer(node.value, window) for node in self.stored)
        places = (x.into.view if isinstance(x, Map) and x.into else x.view for x in self.stored)
        outs = [_sliced(Value(*pair), window) for pair in zip(self.stored, places, strict=True)]
        slots = {f"array{i}": value for i, value in enumerate([*inputs, *outs])}
        reads, writes = list(slots.items())[: len(inputs)], list(slots.items())[len(inputs) :]
        program = _Program(tuple(lines), results)
        return Step("elementwise", _plan, (program,), dict(reads), dict(writes))


def _sliced(x: Value, window: _Slice | None) -> Value:
    if window is None or len(x.shape) < -window[0] or hint(x.shape[window[0]]) == 1:
        return x
    return x.seen(x.view.narrowed(*window))


class _Use(NamedTuple):
    time: _Time
    kernel: _Kernel | None = None  # if that could compute the value itself


def _kernel_for(node: Map | Join, time: _Time, uses: set[_Use]) -> _Kernel:
    first = min((use.time for use in uses), default=time)
    kernel, *others = [use.kernel for use in uses if use.time == first] or [None]
    if kernel is None or others or not kernel.admits(node):
        return _Kernel(node, time)
    if len(uses) > 1:
        if not kernel.can_store(node):
            return _Kernel(node, time)
        kernel.stored.append(node)
        node.phase = kernel.time[0]
    kernel.take(node)
    return kernel


def _with_activation(product: Step, kernel: _Kernel) -> Step | None:
    """The product with the kernel as its activation, if that is all that the kernel is."""
    (step, *others), out = kernel.steps(), product.writes["out"]
    (x, *more), result = step.reads.values(), kernel.stored[0]
    is_plain = not (others or more or kernel.axes or kernel.stored[1:] or result.home is not result)
    is_in_order = x.view == Strided.dense(x.shape) and x.view.reshaped(out.shape) == out.view
    is_all = sizes.product(x.shape) == sizes.product(out.shape) and x.shape == result.view.shape
    if not (is_plain and is_in_order and is_all and isinstance(result.dtype, Format)):
        return None
    options = (*product.options[:-1], _activation(step.options[0]))
    return replace(product, options=options, writes={"out": Value(result, out.view)})


def fused(flow: Flow, wanted: Iterable[tuple[Node, int]]) -> list[Step]:
    """The steps that compute these nodes, each before the given phase, in an order that works."""
    uses: defaultdict[Node, set[_Use]] = defaultdict(set)
    for node, phase in wanted:
        uses[node].add(_Use((phase, -1)))
    found: dict[_Time, _Kernel | Step] = {}
    candidates: list[tuple[_Time, _Time]] = []  # products with one reader, and those readers
    timed = sorted(((x.phase, i), x) for i, x in enumerate(flow.operations))
    for time, operation in reversed(timed):
        if not isinstance(operation, Step):
            if uses[operation] or operation.home is not operation:
                kernel = _kernel_for(operation, time, uses[operation])
                found[kernel.time] = kernel
                for x in operation.operands:
                    uses[x.node].add(_Use(kernel.time, kernel if x.is_whole else None))
        elif readers := {use.time for x in operation.writes.values() for use in uses[x.node]}:
            found[time] = operation
            if operation.takes_activation and len(readers) == 1:
                candidates.append((time, min(readers)))
            for x in operation.reads.values():
                uses[x.node].add(_Use(time))
    for time, later in candidates:
        product, reader = found[time], found.get(later)
        assert isinstance(product, Step)
        if not isinstance(reader, _Kernel) or time[0] != later[0]:
            continue
        if activated := _with_activation(product, reader):
            found[time] = activated
            del found[later]
    each = (found[time] for time in sorted(found))
    return [step for x in each for step in (x.steps() if isinstance(x, _Kernel) else [x])]
