"""From a function and its arguments' types to a checked call on a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from fewbits.arrays.buffers import Spec, common_device, contiguous
from fewbits.arrays.libraries import Library
from fewbits.formats.dtypes import BOOL, FLOAT32, FLOAT64, DType, Format, Integer
from fewbits.formats.layout import Shape
from fewbits.formats.promotion import as_float
from fewbits.ops import outputs
from fewbits.ops.tracing import captured
from fewbits.ops.tracing.recorder import Kind, Recorder, Traced, live_steps
from fewbits.plan.calls import Evaluate
from fewbits.plan.graph import Graph, Output, Step


class Traceable(NamedTuple):
    """A function to trace, as `function(*stand-ins, *options)`. It is a cache key, so hashable."""

    name: str
    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()
    stand_in: type[Traced] = Traced
    flattens: bool = False  # whether the result is given as a vector
    place: tuple[Library, str] | None = None  # the result's library and device, if no array decides


@dataclass(frozen=True)
class TracedCall(Evaluate):
    """An `Evaluate`, with what its caller needs to pass the arguments and return the results."""

    arrays: tuple[int, ...]  # the positions of the arguments that the graph uses
    scalars: tuple[int, ...]
    captured: tuple[float, ...]  # further scalars, numbered after the arguments
    limits: tuple[tuple[int, Integer], ...]  # a scalar's position, and the type that it must fit
    several: bool  # whether the function returns a tuple


def pruned(steps: Sequence[Step], results: Sequence[Output]) -> tuple[Graph, list[int], list[int]]:
    """The graph of the steps that `results` need, and the inputs and scalars that it uses."""
    live = live_steps(steps, (result.step for result in results))
    new = {old: i for i, old in enumerate(live)}
    kept = []
    used: dict[str, list[int]] = {"input": [], "scalar": []}
    for kind, work, operands, detail in (steps[i] for i in new):
        if kind == "input":
            used[kind].append(detail[0])
            detail = len(used[kind]) - 1, detail[1]
        elif kind == "scalar":
            used[kind].append(detail)
            detail = len(used[kind]) - 1
        kept.append(Step(kind, work, tuple(new[i] for i in operands), detail))
    renumbered = tuple(result._replace(step=new[result.step]) for result in results)
    return Graph(tuple(kept), renumbered), used["input"], used["scalar"]


def as_results(recorder: Recorder, returned: Any) -> tuple[list[Traced], bool]:
    """What a traced function returned, and whether that was a tuple."""
    several = isinstance(returned, tuple | list)
    if returned is None or (several and not returned):
        raise TypeError(
            f"{recorder.name}: the function returned nothing, but must return its results."
        )
    return [recorder.lift(x) for x in (returned if several else [returned])], several


def trace(
    traceable: Traceable, parameters: Sequence[Spec | Kind]
) -> tuple[Recorder, list[Traced], bool]:
    recorder = Recorder(traceable.name, traceable.stand_in)
    dtypes = [as_float(p.dtype) for p in parameters if isinstance(p, Spec)]
    recorder.keeps_doubles = not dtypes or FLOAT64 in dtypes
    stand_ins = [
        recorder.array(i, p) if isinstance(p, Spec) else recorder.scalar(i, p)
        for i, p in enumerate(parameters)
    ]
    return recorder, *as_results(recorder, traceable.function(*stand_ins, *traceable.options))


def stored_types(values: Sequence[Traced], dtype: DType | None) -> list[DType | None]:
    """Each result's requested type. `dtype` skips an integer beside a float, as in frexp."""
    floats = [isinstance(value.kind.dtype, Format) for value in values]
    return [dtype if is_float or not any(floats) else None for is_float in floats]


def _padded(spec: Spec, rank: int) -> Spec:
    return spec.broadcast_to((1,) * (rank - len(spec.shape)) + spec.shape)


def _view(result: Spec, value: Traced, flattens: bool) -> Spec:
    """The spec of a result, viewed with the axes of the value's `extent`."""
    if flattens:
        strides = tuple(s * result.strides[0] for s in contiguous(BOOL, value.extent).strides)
        return replace(result, shape=value.extent, strides=strides)
    steps = iter(result.strides)
    gone = (value.recorder.axes or ()) if value.dropped else ()
    strides = tuple(0 if i in gone else next(steps) for i in range(-len(value.extent), 0))
    return replace(result, shape=value.extent, strides=strides)


def _iteration_space(
    recorder: Recorder, values: Sequence[Traced]
) -> tuple[Shape, Shape, list[bool]]:
    """The shape to loop over, its reduced axes, and whether each result has the reduced shape."""
    axes = recorder.axes or ()
    live = live_steps(recorder.steps, (v.number for v in values))
    reduces = any(recorder.steps[i].kind in ("reduce", "scan") for i in live)
    swept = recorder.swept if reduces else []
    extents = list(dict.fromkeys([*(value.extent for value in values), *swept]))
    uncovered = ValueError(
        f"{recorder.name}: its results and reductions have the shapes "
        f"{', '.join(map(str, extents))}, which no one pass covers. Split it in two."
    )
    try:
        shape = np.broadcast_shapes(*extents)
    except ValueError:
        raise uncovered from None
    axes = tuple(axis + len(shape) for axis in axes if swept or axis + len(shape) >= 0)

    def reduced(extent: Shape) -> list[int]:
        return [((1,) * len(shape) + extent)[axis - len(shape)] for axis in axes]

    closing = [bool(swept) and set(reduced(v.extent)) == {1} != set(reduced(shape)) for v in values]
    kept = [n for axis, n in enumerate(shape) if axis not in axes]
    unreached = (
        0 not in v.extent and 0 in (kept if closes else shape)
        for v, closes in zip(values, closing, strict=True)
    )
    if any(unreached) or any(reduced(extent) != reduced(shape) for extent in swept):
        raise uncovered
    return shape, axes, closing


def _result_place(traceable: Traceable, specs: Sequence[Spec]) -> tuple[Library, str]:
    if traceable.place or not specs:
        return traceable.place or ("numpy", "cpu")
    first = min(specs, key=lambda spec: spec.library == "numpy")
    return first.library, common_device(traceable.name, *specs)


def describe(
    _: str,
    traceable: Traceable,
    parameters: tuple[Spec | Kind, ...],
    dtype: DType | None,
    outs: tuple[Spec | None, ...],
) -> TracedCall:
    name = traceable.name
    specs = {i: p for i, p in enumerate(parameters) if isinstance(p, Spec)}
    home = _result_place(traceable, [*specs.values(), *filter(None, outs)])
    recorder, values, several = trace(traceable, parameters)
    if outs and len(outs) != len(values):
        raise ValueError(
            f"{name}: out has {len(outs)} arrays, but there are {len(values)} results."
        )
    shape, axes, closing = _iteration_space(recorder, values)
    results, views, described = [], [], []
    asked_types = stored_types(values, dtype)
    for value, out, asked, closes in zip_longest(values, outs, asked_types, closing):
        own = value.kind.dtype
        own = FLOAT32 if value.kind.weak and own == FLOAT64 and not recorder.keeps_doubles else own
        stored = asked or (out.dtype if out else own)
        seen = (math.prod(value.shape),) if traceable.flattens else value.shape
        result = outputs.result_spec(name, stored, seen, *home, out, value.kind.dtype == BOOL)
        results.append(result)
        views.append(_padded(_view(result, value, traceable.flattens), len(shape)))
        described.append(Output(value.number, stored, closes))
    steps, numbers = captured.as_scalars(recorder, len(parameters))
    graph, used, scalars = pruned(steps, described)
    inputs = tuple(_padded(specs[i], len(shape)) for i in used)
    for_kernels = (name, graph, shape, axes, inputs, tuple(views), tuple(results))
    return TracedCall(
        *for_kernels, tuple(used), tuple(scalars), numbers, tuple(recorder.limits), several
    )
