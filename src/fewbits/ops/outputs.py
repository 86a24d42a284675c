"""Where a result goes: a new array, or the caller's `out`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Array, Buffer, Spec, as_buffer, contiguous, require_storable
from fewbits.arrays.libraries import Library, imported, library_of
from fewbits.errors import warn
from fewbits.formats.dtypes import DType
from fewbits.formats.layout import Shape


def out_buffer(operation: str, out: Array, what: str = "out") -> Buffer:
    library = library_of(out)
    if library == "jax":
        advice = "Leave out out=." if what == "out" else "Pass a NumPy copy."
        raise TypeError(f"{operation}: {what} is a JAX array, which is immutable. {advice}")
    if library == "numpy" and not isinstance(out, np.ndarray):
        raise TypeError(f"{operation}: {what} is {type(out).__name__}, but must be an array.")
    buffer = as_buffer(operation, out)
    if library == "numpy" and not out.flags.writeable:
        raise ValueError(f"{operation}: {what} is read-only. Pass a writable array.")
    if out.is_neg() if library == "torch" else not out.dtype.isnative:
        raise ValueError(
            f"{operation}: {what} is byte-swapped or a negated view. Pass a plain array."
        )
    return buffer


def result_spec(
    operation: str,
    dtype: DType,
    shape: Shape,
    library: Library,
    device: str,
    out: Spec | None,
    may_be_bool: bool = False,
) -> Spec:
    """`out` if it can take the result, or else the description of a new array."""
    if dtype.bits == 1 and not may_be_bool:
        raise TypeError(f"{operation}: the result cannot be bool. Ask for a float or integer type.")
    if math.prod(shape) * dtype.itemsize >= 1 << 62:
        raise MemoryError(f"{operation}: no machine could hold a result of shape {shape}.")
    if out is None:
        return require_storable(operation, contiguous(dtype, shape, library, device))
    if out.dtype != dtype:
        raise TypeError(f"{operation}: out is {out.dtype}, but the result is {dtype}.")
    if out.shape != shape:
        raise ValueError(f"{operation}: out has shape {out.shape}, but the result has {shape}.")
    require_distinct(operation, "out", out)
    return out


def require_distinct(operation: str, what: str, spec: Spec) -> None:
    if spec.size and _repeats_elements(spec):
        raise ValueError(
            f"{operation}: {what} has strides {spec.strides}, so its elements may share memory. "
            "Pass an array that is not broadcast or overlapping."
        )


def _repeats_elements(spec: Spec) -> bool:
    reach = spec.dtype.itemsize
    for stride, length in sorted(zip(map(abs, spec.strides), spec.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += (length - 1) * stride
    return False


def detached(buffer: Buffer, out: Buffer) -> Buffer:
    """An input that writing to `out` cannot disturb: a copy of its bytes if the two overlap."""
    return transfers.duplicate(buffer) if may_share(buffer, out) else buffer


def may_share(a: Buffer, b: Buffer) -> bool:
    if not a.overlaps(b):
        return False
    # NumPy reads only their addresses, so it does not matter what device these are on.
    mine, theirs = (x._replace(spec=replace(x.spec, device="cpu")).numpy() for x in (a, b))
    try:  # columns of one matrix share a span of bytes, but no element
        return np.shares_memory(mine, theirs, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def delivered(out: Array) -> Array:
    """Return the caller's `out`, having told autograd that it was written in place."""
    all_delivered([out])
    return out


def all_delivered(written: Sequence[Array]) -> None:
    if torch := imported("torch"):
        if not all(issubclass(kind, torch.Tensor) for kind in set(map(type, written))):
            written = [x for x in written if isinstance(x, torch.Tensor)]
        torch.autograd.graph.increment_version(written)


def warn_lost_nan(operation: str, dtype: DType) -> None:
    warn(f"{operation}: {dtype} has no NaN, so NaN became {dtype.max}.", RuntimeWarning)
