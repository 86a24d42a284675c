"""Running a function of arrays and numbers as one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from fewbits.arrays.buffers import Array, Buffer, Spec, allocate, as_buffer, publish
from fewbits.backends.cpu.evaluate import kernels as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import evaluate as gpu
from fewbits.backends.reference import evaluate as reference
from fewbits.formats.dtypes import DType, resolve
from fewbits.formats.rounding import for_store
from fewbits.ops import gradients, outputs
from fewbits.ops.tracing.graphs import Traceable, TracedCall, as_results, describe, stored_types
from fewbits.ops.tracing.recorder import Kind, Recorder, Traced, as_scalar, require_fit
from fewbits.ops.trials import tried
from fewbits.plan.dispatch import Operation


def _describe(name: str, in_place: bool, *signature: Any) -> TracedCall:
    call = describe(name, *signature)
    return replace(call, in_place=True) if in_place else call


EVALUATE = Operation(
    "elementwise", _describe, [*tried(gpu.KERNEL), *cpu.KERNELS, reference.KERNEL], host
)


def _inline(
    traceable: Traceable, arguments: Sequence[Any], recorder: Recorder, dtype: DType | None
) -> Any:
    """Record the function as part of the fused function that is being traced, and run nothing."""
    stand_ins = list(map(recorder.lift, arguments))
    first = len(recorder.steps)
    values, several = as_results(recorder, traceable.function(*stand_ins, *traceable.options))
    recorder.built_in.update(range(first, len(recorder.steps)))
    if traceable.flattens and len(values[0].shape) != 1:
        raise ValueError(f"{traceable.name}: in a fused function it needs an axis.")
    typed = zip(values, stored_types(values, dtype), strict=True)
    values = [recorder.round(x, to, for_store(to)) if to else x for x, to in typed]
    return tuple(values) if several else values[0]


def _undisturbed(call: TracedCall, x: Buffer, spec: Spec, outs: Sequence[Buffer]) -> Buffer:
    """An input, copied if writing could change it before it is read."""
    for out, view, output in zip(outs, call.outputs, call.graph.outputs, strict=True):
        alike = (x.address, spec.strides) == (out.address, view.strides)
        alike &= spec.dtype.itemsize == view.dtype.itemsize
        if output.closing or not (alike and spec.shape == view.shape == call.shape):
            x = outputs.detached(x, out)
    return x


def asked_type(name: str, dtype: object, out: Any) -> DType | None:
    """The result type that a caller has named, if any."""
    asked = getattr(out, "dtype", None) if dtype is None else dtype
    return None if asked is None else resolve(name, asked)


def evaluate(
    traceable: Traceable,
    arguments: Sequence[Any],
    out: Any = None,
    dtype: object = None,
    owner: object = None,
) -> Any:
    """Trace the function and run it as one kernel. With an `owner`, the plan lives as long."""
    name, record = traceable.name, None if dtype is None else resolve(traceable.name, dtype)
    for x in arguments:
        if isinstance(x, Traced):
            if out is not None:
                raise TypeError(
                    f"{name}: out= cannot be used in a fused function. Return the value."
                )
            return _inline(traceable, arguments, x.recorder, record)
    if out is None and gradients.wanted(*arguments):
        return _differentiable(traceable, arguments, record, owner)
    return _run(traceable, arguments, out, record, owner)[0]


def _differentiable(
    traceable: Traceable, arguments: Sequence[Any], dtype: DType | None, owner: object
) -> Any:
    from fewbits.ops.functions import derivatives  # which are written in the functions that call us

    ran: list[Any] = []

    def forward(*arguments: Any) -> tuple[Any, Sequence[Any]]:
        results, call, given = _run(traceable, arguments, None, dtype, owner)
        ran.extend((call, [given[i] for i in call.scalars]))
        return results, [given[i].owner for i in call.arrays]

    def backward(needed: Sequence[bool], upstream: Any, *arrays: Array) -> list[Array | None]:
        (call, scalars), flowing = ran, upstream if isinstance(upstream, tuple) else (upstream,)
        inputs, upstreams = (
            [x if x is None else x.reshape(spec.shape) for x, spec in zip(*pair, strict=True)]
            for pair in ((arrays, call.inputs), (flowing, call.outputs))
        )
        dtypes = [
            spec.dtype if needed[i] else None
            for i, spec in zip(call.arrays, call.inputs, strict=True)
        ]
        sweep = derivatives.Sweep.of(call.shape, call.axes)
        found = derivatives.gradients(
            call.name, call.graph, sweep, inputs, scalars, upstreams, dtypes
        )
        by_position = {
            i: g.reshape(x.shape)
            for i, g, x in zip(call.arrays, found, arrays, strict=True)
            if g is not None
        }
        return [by_position.get(i) for i in range(len(needed))]

    return gradients.differentiable(forward, backward, *arguments)


def _run(
    traceable: Traceable, arguments: Sequence[Any], out: Any, record: DType | None, owner: object
) -> tuple[Any, TracedCall, list[Any]]:
    """The results, the call, and its arguments as buffers and numbers."""
    name = traceable.name
    given: list[Any] = []
    parameters: list[Spec | Kind] = []
    for x in arguments:
        # Alone, a NumPy scalar is an array, so that its function is rounded as an array's is.
        scalar = None if len(arguments) == 1 and isinstance(x, np.generic) else as_scalar(name, x)
        given.append(scalar[1] if scalar else as_buffer(name, x))
        parameters.append(scalar[0] if scalar else given[-1].spec)
    targets = () if out is None else out if isinstance(out, tuple) else (out,)
    buffers = [None if x is None else outputs.out_buffer(name, x) for x in targets]
    in_place = bool(buffers) and any(
        x.overlaps(b) for x in given if isinstance(x, Buffer) for b in buffers if b
    )
    into = tuple([b and b.spec for b in buffers])
    signature = in_place, traceable, tuple(parameters), record, into
    if owner is None:
        call, plan = EVALUATE.plan(*signature)
    else:
        call, plan = EVALUATE.plan_for(owner, *signature)
    assert isinstance(call, TracedCall)
    given += call.captured
    for position, limit in call.limits:
        require_fit(name, given[position], limit)
    outs = [b or allocate(spec) for b, spec in zip_longest(buffers, call.results)]
    inputs = [given[i] for i in call.arrays]
    if in_place:
        described = zip(inputs, call.inputs, strict=True)
        inputs = [_undisturbed(call, x, spec, outs) for x, spec in described]
    values = inputs + outs + [given[i] for i in call.scalars]
    if plan.run(dict(zip(call.slots, values, strict=True))):
        outputs.warn_lost_nan(name, call.graph.lacking_nan)
    pairs = zip_longest(targets, outs)
    results = [publish(b) if x is None else outputs.delivered(x) for x, b in pairs]
    return (tuple(results) if call.several else results[0]), call, given
