"""`zeros`, `ones` and `full`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fewbits import arrays, rounding
from fewbits.arrays import Array, Library, Spec, as_buffer
from fewbits.calls import Cast
from fewbits.dispatch import Operation
from fewbits.formats import FLOAT64, DType, Format, resolve
from fewbits.ops import outputs
from fewbits.ops.cast import KERNELS


def _describe(name: str, value: Spec, dtype: DType, device: str) -> Cast:
    """The cast of the one value. Repeating its bits needs no kernel."""
    source = arrays.contiguous(value.dtype, (), device=device)
    return Cast(
        source, arrays.contiguous(dtype, ()), rounding.for_cast(name, dtype, "nearest", None)
    )


FULL = Operation("full", _describe, KERNELS)


def _from_big_integer(value: int, dtype: DType) -> float:
    """A float64 that rounds to `dtype` as `value` itself would."""
    size = abs(value)
    if dtype != FLOAT64:  # round to odd
        excess = size.bit_length() - 53
        size = (size >> excess | (size % (1 << excess) != 0)) << excess
    magnitude = float(size) if size < 2**1024 - 2**970 else math.inf
    return -magnitude if value < 0 else magnitude


def _fill(operation: str, shape: Any, value: Array, dtype: object, like: Array | None) -> Array:
    record = resolve(operation, dtype)
    library: Library = arrays.library_of(like)
    if library == "numpy" and not (like is None or isinstance(like, np.ndarray)):
        raise TypeError(f"{operation}: like is {type(like).__name__}, but must be an array.")
    device = str(like.device) if like is not None and library == "torch" else "cpu"
    spec = outputs.result_spec(
        operation, record, arrays.checked_shape(operation, shape), library, device, None
    )
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        value = _from_big_integer(value, record)
    source = as_buffer(operation, value)
    if source.spec.size != 1 or source.spec.device != "cpu":
        raise ValueError(f"{operation}: value must be one number, on the CPU.")
    call, run = FULL.plan(source.spec, record, device)
    code = arrays.allocate(call.out)
    if run(source._replace(spec=call.source), code, 0):
        outputs.warn_lost_nan(operation, record)
    result, bits = arrays.allocate(spec), f"u{record.itemsize}"
    result.numpy().view(bits).fill(code.owner.view(bits))
    return arrays.publish(result)


def full(
    shape: int | Sequence[int], value: Array, dtype: object, *, like: Array | None = None
) -> Array:
    """An array of `value`, rounded as `cast` would, in the library of `like` (by default NumPy).

    >>> full(2, 1e5, "e4m3fn").tolist()
    [448.0, 448.0]
    """
    return _fill("full", shape, value, dtype, like)


def zeros(shape: int | Sequence[int], dtype: object, *, like: Array | None = None) -> Array:
    """An array of zeros. See `full`.

    >>> zeros((1, 2), "e2m1").tolist()
    [[0.0, 0.0]]
    """
    record = resolve("zeros", dtype)
    if isinstance(record, Format) and not record.subnormals:
        raise ValueError(f"zeros: {record} has no zero. Use ones or full.")
    return _fill("zeros", shape, 0.0, record, like)


def ones(shape: int | Sequence[int], dtype: object, *, like: Array | None = None) -> Array:
    """An array of ones. See `full`.

    >>> ones(2, "bf16").tolist()
    [1.0, 1.0]
    """
    return _fill("ones", shape, 1.0, dtype, like)
