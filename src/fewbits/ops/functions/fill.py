"""`zeros`, `ones`, `full` and `arange`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fewbits.arrays import buffers
from fewbits.arrays.buffers import Array, Spec, allocate, as_buffer, contiguous, publish
from fewbits.arrays.devices import Device
from fewbits.arrays.libraries import Library, library_of
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import fill as gpu
from fewbits.formats import rounding
from fewbits.formats.dtypes import DType, Format, resolve
from fewbits.formats.layout import Shape
from fewbits.formats.promotion import INT64, UINT64
from fewbits.ops import outputs
from fewbits.ops.convert.cast import ON_HOST
from fewbits.ops.functions import ufuncs
from fewbits.ops.staging import stageable
from fewbits.ops.tracing.evaluate import evaluate
from fewbits.ops.tracing.graphs import Traceable
from fewbits.ops.tracing.recorder import Kind, Traced, as_scalar, from_big_integer
from fewbits.ops.trials import tried
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Cast, Fill
from fewbits.plan.dispatch import Kernel, Operation
from fewbits.plan.graph import Step
from fewbits.plan.launches import Allocate, Commands, InPython


def _describe(
    _: str, name: str, value: Spec, dtype: DType, shape: Shape, library: Library, device: str
) -> Fill:
    source, code = (contiguous(each, ()) for each in (value.dtype, dtype))
    cast = Cast(source, code, rounding.for_cast(name, dtype, "nearest", None))
    return Fill(cast, outputs.result_spec(name, dtype, shape, library, device, None))


def _repeating(cast: Kernel[Cast]) -> Kernel[Fill]:
    """A fill on the host, from a cast kernel: it casts the one number, and NumPy repeats it."""

    def prepare(call: Fill, device: Device) -> Commands:
        def repeat(slots: Slots) -> None:
            bits = f"u{call.out.dtype.itemsize}"
            slots["result"].numpy().view(bits).fill(slots["out"].owner.view(bits))

        convert = cast.prepare(call.value, device)
        return [Allocate("out", call.value.out), *convert, InPython("repeat the code", repeat)]

    return Kernel(
        cast.name,
        lambda call, device: cast.refuses(call.value, device),
        prepare,
        lambda call, device: cast.summarize(call.value, device),
    )


FULL = Operation("full", _describe, [*tried(gpu.KERNEL), *map(_repeating, ON_HOST)], host)


def _place(operation: str, like: Array | None) -> tuple[Library, str]:
    library = library_of(like)
    if library == "numpy" and not (like is None or isinstance(like, np.ndarray)):
        raise TypeError(f"{operation}: like is {type(like).__name__}, but must be an array.")
    return library, buffers.device_of(like)


def _fill(operation: str, shape: Any, value: Array, dtype: object, like: Array | None) -> Array:
    record = resolve(operation, dtype)
    place = _place(operation, like)
    lengths = buffers.checked_shape(operation, shape)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        value = from_big_integer(value, record)
    source = as_buffer(operation, value)
    if source.spec.size != 1 or source.spec.device != "cpu":
        raise ValueError(f"{operation}: value must be one number, on the CPU.")
    call, plan = FULL.plan(operation, source.spec, record, lengths, *place)
    result = allocate(call.out)
    if plan.run({"source": source._replace(spec=call.value.source), "result": result}):
        outputs.warn_lost_nan(operation, record)
    return publish(result)


@partial(stageable, has_own_lengths=True)
def full(
    shape: int | Sequence[int], value: Array, dtype: object, *, like: Array | None = None
) -> Array:
    """An array of `value`, rounded as `cast` would, in the library and on the device of `like`.

    >>> full(2, 1e5, "e4m3fn").tolist()
    [448.0, 448.0]
    """
    return _fill("full", shape, value, dtype, like)


@partial(stageable, has_own_lengths=True)
def zeros(shape: int | Sequence[int], dtype: object, *, like: Array | None = None) -> Array:
    """An array of zeros. See `full`.

    >>> zeros((1, 2), "e2m1").tolist()
    [[0.0, 0.0]]
    """
    record = resolve("zeros", dtype)
    if isinstance(record, Format) and not record.subnormals:
        raise ValueError(f"zeros: {record} has no zero. Use ones or full.")
    return _fill("zeros", shape, 0.0, record, like)


@partial(stageable, has_own_lengths=True)
def ones(shape: int | Sequence[int], dtype: object, *, like: Array | None = None) -> Array:
    """An array of ones. See `full`.

    >>> ones(2, "bf16").tolist()
    [1.0, 1.0]
    """
    return _fill("ones", shape, 1.0, dtype, like)


def _arange(start: Traced, step: Traced, length: int) -> Any:
    index = start.recorder.leaf(Step("index", INT64), Kind(INT64), (length,))
    start.recorder.sweep(index, 0)
    return ufuncs.add(ufuncs.multiply(index, step), start)


@partial(stageable, has_own_lengths=True)
def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: object = None,
    *,
    like: Array | None = None,
) -> Array:
    """`start + i * step` up to `stop`, each computed in int64 or float64 and rounded once.

    With one number, that is `stop`. By default the result is int64 or float64, as in NumPy.

    >>> arange(300, 306, dtype="bf16").tolist()
    [300.0, 300.0, 302.0, 304.0, 304.0, 304.0]
    """
    arguments = (0, start, step) if stop is None else (start, stop, step)
    given = [as_scalar("arange", x) for x in arguments]
    numbers: list[Any] = [scalar[1] for scalar in given if scalar]
    if len(numbers) < 3:
        raise TypeError("arange: start, stop and step must be numbers. Pass dtype= by name.")
    if not (all(map(math.isfinite, numbers)) and numbers[2]):
        got = "{}, {} and {}".format(*numbers)
        raise ValueError(f"arange: got {got}, but needs finite numbers, and a step that is not 0.")
    if any(scalar and (scalar[0].huge or scalar[0].dtype == UINT64) for scalar in given):
        raise ValueError("arange: got an integer that may be past int64. Pass a float, or an int.")
    whole = all(isinstance(number, int) for number in numbers)
    start, stop, step = map(int if whole else float, numbers)
    length = -((start - stop) // step) if whole else min((stop - start) / step, 2.0**62)
    count = max(math.ceil(length), 0)
    traceable = Traceable("arange", _arange, (count,), place=_place("arange", like))
    return evaluate(traceable, (start, step), dtype=dtype)
