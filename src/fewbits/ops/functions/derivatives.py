"""The backward pass of a graph, which is more graphs. They compute again what they need.

The steps are visited from last to first, and each hands its gradient on to its operands. Where an
operand was broadcast, that gradient must be summed. A kernel has only one set of reduced axes, so
any other sum is put off until an input is reached. Until then a gradient is kept as *terms*, one
for each shape. In all there are:

    one kernel      for the terms that need no sum, and for the rows' statistics that others need
    a kernel each   for every set of axes that terms are summed over, such as a norm's weight's
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fewbits.arrays.buffers import Array, as_buffer, contiguous
from fewbits.arrays.libraries import library_of
from fewbits.formats.dtypes import FLOAT64, DType, Format
from fewbits.formats.layout import Shape
from fewbits.formats.promotion import INT64
from fewbits.ops.functions import fill, reductions, ufuncs
from fewbits.ops.functions.fuse import FusedValue
from fewbits.ops.tracing.evaluate import evaluate
from fewbits.ops.tracing.graphs import Traceable, pruned
from fewbits.ops.tracing.recorder import Kind, Recorder, live_steps
from fewbits.plan.graph import Graph, Output, Step

_Terms: TypeAlias = dict[Shape, Any]  # by the shape that each is to be summed from
_Outline: TypeAlias = tuple[DType, Shape]


class Sweep(NamedTuple):
    """The axes that a graph reduces, and a shape that has their lengths, and is 1 elsewhere."""

    axes: Shape
    span: Shape

    @staticmethod
    def of(shape: Shape, axes: Shape) -> Sweep:
        return Sweep(axes, tuple(n if i in axes else 1 for i, n in enumerate(shape)))

    def is_closed(self, extent: Shape) -> bool:
        """Whether a value of this shape is the same all along the reduced axes."""
        return all(extent[axis] == 1 for axis in self.axes if extent)

    def total(self, x: Any) -> Any:
        return x.recorder.reduce("sum", _spread(x, self.span), self.axes, FLOAT64).typed(FLOAT64)


def _spread(x: Any, shape: Shape) -> Any:
    """`x`, broadcast. That takes no step, since a graph knows no shape."""
    return FusedValue(x.recorder, x.number, x.kind, np.broadcast_shapes(x.extent, shape))


def _held(x: Any, work: DType) -> Any:
    return x.held_in(work).typed(work)


def _replayed(
    graph: Graph, sweep: Sweep, arrays: Sequence[Any], scalars: Sequence[Any]
) -> list[Any]:
    """The graph's steps, recorded again. A count becomes the last scalar."""
    recorder, values = (*arrays, *scalars)[0].recorder, list[Any]()
    for kind, work, operands, detail in graph.steps:
        given = [values[i] for i in operands]
        if kind in ("input", "scalar", "count"):
            x = arrays[detail[0]] if kind == "input" else scalars[-1 if detail is None else detail]
        elif kind == "reduce":
            x = recorder.reduce(detail, _spread(given[0], sweep.span), sweep.axes, work)
        else:
            x = recorder.record(kind, work, Kind(work), given, detail)
            if kind in ("index", "scan"):
                recorder.sweep(given[0] if given else (x := _spread(x, sweep.span)), sweep.axes)
        values.append(x.typed(work))
    recorder.built_in.update(range(len(recorder.steps)))
    return values


def _sources(graph: Graph, number: int) -> tuple[int, ...]:
    """The steps to which one hands its gradient. An extreme's passes over its integer keys."""
    step = graph.steps[number]
    if step.detail is reductions.EXTREME:
        while not isinstance(graph.steps[step.operands[-1]].work, Format):
            step = graph.steps[step.operands[-1]]
    return step.operands


def _handed_on(step: Step, sweep: Sweep, g: Any, y: Any, operands: Sequence[Any]) -> Sequence[Any]:
    if step.kind == "apply":
        found = step.detail.derivative(g, y, *operands) if step.detail.derivative else ()
        return found if isinstance(found, tuple) else (found,)
    if step.kind == "reduce" and step.detail == "prod":  # the product of all the others
        (x,) = operands
        zeros = sweep.total(_held(x == 0, x.work))
        rest = x.recorder.reduce("prod", ufuncs.where(x == 0, 1, x), sweep.axes, step.work)
        return (
            g * ufuncs.where(zeros == 0, rest / x, ufuncs.where((zeros == 1) & (x == 0), rest, 0)),
        )
    return (g,)  # a sum, or a cast, through which it passes straight


def _terms(
    graph: Graph,
    sweep: Sweep,
    values: Sequence[Any],
    upstreams: Sequence[Any],
    needed: Sequence[bool],
) -> Iterator[tuple[int, Any]]:
    """The terms of each needed input's gradient, with the input's number."""
    terms: dict[int, _Terms] = {}  # for the steps that depend on a needed input
    for i, step in enumerate(graph.steps):
        is_needed = (
            needed[step.detail[0]] if step.kind == "input" else terms.keys() & _sources(graph, i)
        )
        if is_needed and isinstance(step.work, Format):
            terms[i] = {}

    def add(number: int, term: Any) -> None:
        if term is None or number not in terms:
            return
        own = values[number]
        term = _spread(term, own.extent)
        if graph.passes and sweep.is_closed(own.extent) and not sweep.is_closed(term.extent):
            term = sweep.total(term)
        term, known = _held(term, own.work), terms[number].get(term.extent)
        terms[number][term.extent] = term if known is None else known + term

    for output, upstream in zip(graph.outputs, upstreams, strict=True):
        add(output.step, upstream)
    for i in reversed(terms):
        step, sources = graph.steps[i], _sources(graph, i)
        for term in terms[i].values():
            if step.kind == "input":
                yield step.detail[0], term
                continue
            found = _handed_on(step, sweep, term, values[i], [values[j] for j in sources])
            for source, part in zip(sources, found, strict=False):
                add(source, part)


def _traced(*given: Any) -> tuple[Any, ...]:
    *stand_ins, graph, sweep, extents, sums = given
    arrays = len({step.detail[0] for step in graph.steps if step.kind == "input"})
    values = _replayed(graph, sweep, stand_ins[:arrays], stand_ins[arrays:])
    results = (
        _spread(values[x.step], extent) for x, extent in zip(graph.outputs, extents, strict=True)
    )
    return tuple(
        (sweep.total(x) if sums else x).typed(out.dtype)
        for x, out in zip(results, graph.outputs, strict=True)
    )


class _Kernel(NamedTuple):
    traceable: Traceable
    arrays: list[int]  # its arguments, as positions among all the arrays and all the scalars
    scalars: list[int]

    @staticmethod
    def of(
        name: str,
        steps: Sequence[Step],
        results: Sequence[tuple[Output, Shape]],
        sweep: Sweep,
        sums: bool = False,
    ) -> _Kernel:
        outputs, extents = zip(*results, strict=True)
        graph, arrays, scalars = pruned(steps, outputs)
        return _Kernel(
            Traceable(name, _traced, (graph, sweep, extents, sums), FusedValue), arrays, scalars
        )

    def run(self, arrays: Sequence[Array], scalars: Sequence[float]) -> tuple[Array, ...]:
        given = [*(arrays[i] for i in self.arrays), *(scalars[i] for i in self.scalars)]
        results: tuple[Array, ...] = evaluate(self.traceable, given)
        return results


def _statistics(
    steps: Sequence[Step], roots: Sequence[int], is_closed: Sequence[bool]
) -> list[int]:
    """The last steps before `roots` that depend on a reduction, and have one value for each row."""
    reduced: set[int] = set()
    for i, step in enumerate(steps):
        if step.kind == "reduce" or reduced.intersection(step.operands):
            reduced.add(i)
    found, live = [], set(roots)
    for i in reversed(range(len(steps))):
        if i in live and i in reduced and is_closed[i]:
            found.append(i)
        elif i in live:
            live.update(steps[i].operands)
    return found


def _extents(steps: Sequence[Step], shapes: Sequence[Shape], sweep: Sweep) -> list[Shape]:
    extents: list[Shape] = []
    for kind, _, operands, detail in steps:
        own = shapes[detail[0]] if kind == "input" else sweep.span if kind == "index" else ()
        whole = np.broadcast_shapes(own, (1,) * len(sweep.span), *(extents[i] for i in operands))
        extents.append(
            tuple(1 if kind == "reduce" and i in sweep.axes else n for i, n in enumerate(whole))
        )
    return extents


@lru_cache(maxsize=1024)
def _planned(
    name: str,
    graph: Graph,
    sweep: Sweep,
    arrays: tuple[_Outline | None, ...],
    dtypes: tuple[DType | None, ...],
) -> tuple[list[_Kernel], dict[int, list[int]]]:
    """The kernels, and where each input's terms are. `arrays` are the inputs and the upstreams.

    Each kernel's results are added to the end of the arrays, where later kernels find them.
    """
    recorder = Recorder(name, FusedValue)
    given = [x and recorder.array(i, contiguous(*x)) for i, x in enumerate(arrays)]
    works = {graph.steps[i].detail: graph.steps[i].work for i in graph.numbers("scalar")}
    scalars = [recorder.scalar(i, Kind(works.get(i, INT64))) for i in range(len(works) + 1)]
    values = _replayed(graph, sweep, given, scalars)
    terms = list(_terms(graph, sweep, values, given[len(dtypes) :], list(map(bool, dtypes))))
    shapes, owners = [x[1] if x else () for x in arrays], [owner for owner, _ in terms]
    groups: dict[Shape, list[tuple[int, tuple[Output, Shape]]]] = {(): []}
    for owner, term in terms:
        axes = tuple(i for i, n in enumerate(term.extent) if n != shapes[owner][i])
        output = Output(term.number, dtypes[owner] if owners.count(owner) == 1 else term.work)  # type: ignore[arg-type]
        groups.setdefault(axes, []).append((owner, (output, term.extent)))
    steps, extents = list(recorder.steps), _extents(recorder.steps, shapes, sweep)
    summed = [output.step for axes in groups if axes for _, (output, _) in groups[axes]]
    kept = _statistics(steps, summed, list(map(sweep.is_closed, extents)))
    first = [(Output(i, steps[i].work), extents[i]) for i in kept] + [x for _, x in groups[()]]
    kernels = [_Kernel.of(name, steps, first, sweep)] if first else []
    for place, i in enumerate(kept, len(arrays)):
        steps[i] = Step("input", steps[i].work, (), (place, steps[i].work))
    places, following = dict[int, list[int]](), count(len(arrays) + len(kept))
    for axes, group in groups.items():
        for owner, _ in group:
            places.setdefault(owner, []).append(next(following))
        if axes:
            results = [x for _, x in group]
            kernels.append(_Kernel.of(name, steps, results, Sweep.of(results[0][1], axes), True))
    return kernels, places


def _outline(name: str, x: Array | None) -> _Outline | None:
    return None if x is None else (as_buffer(name, x).spec.dtype, tuple(x.shape))


def _added(parts: Sequence[Array], dtype: DType) -> Array:
    *others, last = parts
    return ufuncs.add(reduce(ufuncs.add, others), last, dtype=dtype) if others else last


def _flipped(x: Array, axes: Shape) -> Array:
    return x.flip(axes) if library_of(x) == "torch" else np.flip(x, axes)


def gradients(
    name: str,
    graph: Graph,
    sweep: Sweep,
    inputs: Sequence[Array],
    scalars: Sequence[float],
    upstreams: Sequence[Array | None],
    dtypes: Sequence[DType | None],
) -> list[Array | None]:
    """The gradient of each input that has a type in `dtypes`. All arrays have the same rank."""
    live = live_steps(graph.steps, (output.step for output in graph.outputs))
    if scans := [i for i in live if graph.steps[i].kind == "scan"]:
        return _around_scan(name, graph, scans[-1], sweep, inputs, scalars, upstreams, dtypes)
    arrays = [*inputs, *upstreams]
    outlines = tuple(_outline(name, x) for x in arrays)
    kernels, places = _planned(name, graph, sweep, outlines, tuple(dtypes))
    for kernel in kernels:
        arrays += kernel.run(arrays, [*scalars, math.prod(sweep.span)])

    def gradient(i: int, dtype: DType) -> Array:
        if i not in places:
            return fill.zeros(inputs[i].shape, dtype, like=inputs[i])
        return _added([arrays[place] for place in places[i]], dtype)

    return [dtype and gradient(i, dtype) for i, dtype in enumerate(dtypes)]


def _around_scan(
    name: str,
    graph: Graph,
    number: int,
    sweep: Sweep,
    inputs: Sequence[Array],
    scalars: Sequence[float],
    upstreams: Sequence[Array | None],
    dtypes: Sequence[DType | None],
) -> list[Array | None]:
    """A running sum's gradient runs backwards, which no sweep does. So the graph is cut there."""
    steps, (_, work, (source,), _) = list(graph.steps), graph.steps[number]
    if "count" in (step.kind for step in steps):
        counted = Step("scalar", INT64, (), len(scalars))
        steps = [counted if step.kind == "count" else step for step in steps]
        scalars = [*scalars, math.prod(sweep.span)]
    before = Graph(tuple(steps), (Output(source, work),))
    (sums,) = _Kernel.of(name, steps, [(Output(number, work), sweep.span)], sweep).run(
        inputs, scalars
    )
    steps[number] = Step("input", work, (), (len(inputs), work))
    after, own = Graph(tuple(steps), graph.outputs), work if isinstance(work, Format) else None
    *late, of_sums = gradients(
        name, after, sweep, [*inputs, sums], scalars, upstreams, [*dtypes, own]
    )
    if of_sums is None:
        return late
    running = evaluate(
        Traceable(name, reductions.running_sums, (sweep.axes, None)),
        [_flipped(of_sums, sweep.axes)],
    )
    early = gradients(name, before, sweep, inputs, scalars, [_flipped(running, sweep.axes)], dtypes)
    return [dtype and _added(pair, dtype) for *pair, dtype in zip(early, late, dtypes, strict=True)]
