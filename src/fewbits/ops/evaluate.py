"""Running a function of arrays and numbers as one kernel: trace it, check it, dispatch it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from fewbits import arrays
from fewbits.arrays import Buffer, Library, Shape, Spec, as_buffer
from fewbits.calls import Evaluate
from fewbits.cpu.evaluate import kernels as cpu
from fewbits.dispatch import Operation
from fewbits.expr import Graph, Output, Step, work_of
from fewbits.formats import BOOL, FLOAT64, DType, Format, Integer, resolve
from fewbits.gpu import evaluate as gpu
from fewbits.ops import outputs
from fewbits.ops.tracing import Kind, Recorder, Traced, as_scalar, require_fit
from fewbits.promotion import as_float
from fewbits.reference import evaluate as reference
from fewbits.rounding import for_store


class Recipe(NamedTuple):
    """What is traced: `function(*stand-ins, *options)`. It must be hashable."""

    name: str
    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()
    stand_in: type[Traced] = Traced
    flattens: bool = False  # whether the result is given as a vector
    place: tuple[Library, str] | None = None  # of the result, where no array says


@dataclass(frozen=True)
class _Call(Evaluate):
    """With what only the caller needs."""

    arrays: tuple[int, ...]  # which of the given ones are used
    scalars: tuple[int, ...]
    limits: tuple[tuple[int, Integer], ...]
    several: bool


def pruned(steps: Sequence[Step], results: Sequence[Output]) -> tuple[Graph, list[int], list[int]]:
    """Only what the results need, renumbered. Also the inputs and the scalars that remain."""
    live = {result.step for result in results}
    for i in reversed(range(len(steps))):
        live.update(steps[i].operands if i in live else ())
    new, kept = {old: i for i, old in enumerate(sorted(live))}, []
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


def trace(recipe: Recipe, parameters: Sequence[Spec | Kind]) -> tuple[Recorder, list[Traced], bool]:
    """The results, and whether they came as a tuple."""
    recorder, stand_ins = Recorder(recipe.name, recipe.stand_in), []
    specs = [p for p in parameters if isinstance(p, Spec)]
    recorder.keeps_doubles = not specs or any(as_float(spec.dtype) == FLOAT64 for spec in specs)
    for i, p in enumerate(parameters):
        if isinstance(p, Spec):
            stand_ins.append(
                recorder.leaf(
                    Step("input", work_of(p.dtype), (), (i, p.dtype)), Kind(p.dtype), p.shape
                )
            )
        else:
            stand_ins.append(recorder.scalar(i, p))
    returned = recipe.function(*stand_ins, *recipe.options)
    several = isinstance(returned, tuple | list)
    if returned is None or (several and not returned):
        raise TypeError(
            f"{recipe.name}: the function returned nothing, but must return its results."
        )
    return recorder, [recorder.lift(x) for x in (returned if several else [returned])], several


def _padded(spec: Spec, rank: int) -> Spec:
    return spec.broadcast_to((1,) * (rank - len(spec.shape)) + spec.shape)


def _view(result: Spec, value: Traced, flattens: bool) -> Spec:
    """The result with the axes of the value's extent."""
    if flattens:
        strides = arrays.contiguous(BOOL, value.extent).strides
        return replace(
            result, shape=value.extent, strides=tuple(s * result.strides[0] for s in strides)
        )
    steps, gone = iter(result.strides), (value.recorder.axes or ()) if value.dropped else ()
    strides = tuple(0 if i in gone else next(steps) for i in range(-len(value.extent), 0))
    return replace(result, shape=value.extent, strides=strides)


def _space(recorder: Recorder, values: Sequence[Traced]) -> tuple[Shape, Shape]:
    """The positions that the graph is evaluated at, and which of their axes are reduced."""
    extents, axes = [*(value.extent for value in values), *recorder.swept], recorder.axes or ()
    try:
        shape = np.broadcast_shapes(*extents)
    except ValueError:
        shape = None
    if (
        shape is None
        or any(
            [extent[axis] for axis in axes] != [shape[axis] for axis in axes]
            for extent in recorder.swept
        )
        or any(
            0 not in value.extent
            and any(not n and i not in axes for i, n in enumerate(shape, -len(shape)))
            for value in values
        )
    ):
        raise ValueError(
            f"{recorder.name}: its results and reductions have the shapes "
            f"{', '.join(map(str, dict.fromkeys(extents)))}, which no one pass covers. "
            "Split it in two."
        )
    return shape, tuple(axis + len(shape) for axis in axes)


def _describe(
    _: str,
    recipe: Recipe,
    parameters: tuple[Spec | Kind, ...],
    dtype: DType | None,
    outs: tuple[Spec | None, ...],
) -> _Call:
    name, specs = recipe.name, [p for p in parameters if isinstance(p, Spec)]
    placed = [*specs, *filter(None, outs)]
    library: Library = next((spec.library for spec in placed if spec.library != "numpy"), "numpy")
    library, device = recipe.place or (
        library,
        arrays.common_device(name, *placed) if placed else "cpu",
    )
    recorder, values, several = trace(recipe, parameters)
    if outs and len(outs) != len(values):
        raise ValueError(
            f"{name}: out has {len(outs)} arrays, but there are {len(values)} results."
        )
    shape, axes = _space(recorder, values)
    sweeps = any(
        step.kind in ("reduce", "scan")
        for step in pruned(recorder.steps, [Output(v.number, BOOL) for v in values])[0].steps
    )
    results, views, described = [], [], []
    for value, out in zip(values, outs or [None] * len(values), strict=True):
        own = value.kind.dtype
        asked = (
            dtype
            if not several
            or isinstance(own, Format)
            or all(isinstance(v.kind.dtype, Integer) for v in values)
            else None
        )
        stored = asked or (out.dtype if out else own)
        seen = (math.prod(value.shape),) if recipe.flattens else value.shape
        results.append(outputs.result_spec(name, stored, seen, library, device, out, own == BOOL))
        views.append(view := _padded(_view(results[-1], value, recipe.flattens), len(shape)))
        closing = (
            sweeps
            and any(shape[axis] != 1 for axis in axes)
            and all(view.shape[axis] == 1 for axis in axes)
        )
        described.append(Output(value.number, stored, closing))
    graph, used, scalars = pruned(recorder.steps, described)
    inputs = tuple(
        _padded(p, len(shape))
        for i, p in enumerate(parameters)
        if i in used and isinstance(p, Spec)
    )
    described_call = (name, graph, shape, axes, inputs, tuple(views), tuple(results))
    return _Call(*described_call, tuple(used), tuple(scalars), tuple(recorder.limits), several)


EVALUATE = Operation("elementwise", _describe, [gpu.KERNEL, *cpu.KERNELS, reference.KERNEL])


def _inline(
    recipe: Recipe, arguments: Sequence[Any], recorder: Recorder, dtype: DType | None
) -> Any:
    """As part of a fused function."""
    returned = recipe.function(*map(recorder.lift, arguments), *recipe.options)
    several = isinstance(returned, tuple | list)
    values = [recorder.lift(x) for x in (returned if several else [returned])]
    if recipe.flattens and len(values[0].shape) != 1:
        raise ValueError(f"{recipe.name}: in a fused function it needs an axis.")
    values = [recorder.round(x, dtype, for_store(dtype)) if dtype else x for x in values]
    return tuple(values) if several else values[0]


def _undisturbed(call: _Call, x: Buffer, spec: Spec, outs: Sequence[Buffer]) -> Buffer:
    """An input, copied if writing could change it before it is read."""
    for out, view, output in zip(outs, call.outputs, call.graph.outputs, strict=True):
        same = (x.address, spec.shape, spec.strides, spec.dtype.itemsize) == (
            out.address,
            view.shape,
            view.strides,
            view.dtype.itemsize,
        )
        if output.closing or not (same and spec.shape == call.shape):
            x = outputs.detached(x, out)
    return x


def evaluate(
    recipe: Recipe, arguments: Sequence[Any], out: Any = None, dtype: object = None
) -> Any:
    name, record = recipe.name, None if dtype is None else resolve(recipe.name, dtype)
    given: list[Any] = []
    parameters: list[Spec | Kind] = []
    for x in arguments:
        if isinstance(x, Traced):
            if out is not None:
                raise TypeError(
                    f"{name}: out= cannot be used in a fused function. Return the value."
                )
            return _inline(recipe, arguments, x.recorder, record)
        # Alone, a NumPy scalar is an array, so that its function is rounded as an array's is.
        scalar = None if len(arguments) == 1 and isinstance(x, np.generic) else as_scalar(name, x)
        given.append(scalar[1] if scalar else as_buffer(name, x))
        parameters.append(scalar[0] if scalar else given[-1].spec)
    targets = () if out is None else out if isinstance(out, tuple) else (out,)
    buffers = [None if x is None else outputs.out_buffer(name, x) for x in targets]
    call, run = EVALUATE.plan(
        recipe, tuple(parameters), record, tuple(b and b.spec for b in buffers)
    )
    assert isinstance(call, _Call)
    for position, limit in call.limits:
        require_fit(name, given[position], limit)
    outs = tuple(b or arrays.allocate(spec) for b, spec in zip_longest(buffers, call.results))
    inputs = tuple(given[i] for i in call.arrays)
    if buffers:
        inputs = tuple(
            _undisturbed(call, x, spec, outs) for x, spec in zip(inputs, call.inputs, strict=True)
        )
    if run(inputs, outs, tuple(given[i] for i in call.scalars)):
        outputs.warn_lost_nan(name, call.graph.lacking_nan)
    results = [
        arrays.publish(b) if x is None else outputs.delivered(x)
        for x, b in zip_longest(targets, outs)
    ]
    return tuple(results) if call.several else results[0]
