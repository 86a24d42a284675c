"""Where a result goes: a new array, or the caller's `out`."""

from __future__ import annotations

import sys
from dataclasses import replace

import numpy as np

from fewbits import arrays, rounding, transfers
from fewbits.arrays import Array, Buffer, Library, Shape, Spec, as_buffer
from fewbits.errors import warn
from fewbits.formats import DType
from fewbits.rounding import Mode


def out_buffer(operation: str, out: Array) -> Buffer:
    library = arrays.library_of(out)
    if library == "jax":
        raise TypeError(f"{operation}: out is a JAX array, which is immutable. Leave out out=.")
    if library == "numpy" and not isinstance(out, np.ndarray):
        raise TypeError(f"{operation}: out is {type(out).__name__}, but must be an array.")
    buffer = as_buffer(operation, out)
    if library == "numpy" and not out.flags.writeable:
        raise ValueError(f"{operation}: out is read-only. Pass a writable array.")
    if out.is_neg() if library == "torch" else not out.dtype.isnative:
        raise ValueError(f"{operation}: out is byte-swapped or a negated view. Pass a plain array.")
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
    if out is None:
        return arrays.require_storable(operation, arrays.contiguous(dtype, shape, library, device))
    if out.dtype != dtype:
        raise TypeError(f"{operation}: out is {out.dtype}, but the result is {dtype}.")
    if out.shape != shape:
        raise ValueError(f"{operation}: out has shape {out.shape}, but the result has {shape}.")
    if out.size and _repeats_elements(out):
        raise ValueError(
            f"{operation}: out has strides {out.strides}, so its elements may share memory. "
            "Pass an array that is not broadcast or overlapping."
        )
    return out


def _repeats_elements(spec: Spec) -> bool:
    reach = spec.dtype.itemsize
    for stride, length in sorted(zip(map(abs, spec.strides), spec.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += (length - 1) * stride
    return False


def detached(buffer: Buffer, out: Buffer) -> Buffer:
    """An input that writing to `out` cannot disturb: a copy of its bytes if the two overlap."""
    if not buffer.overlaps(out):
        return buffer
    # NumPy reads only their addresses, so it does not matter what device these are on.
    mine, theirs = (x._replace(spec=replace(x.spec, device="cpu")).numpy() for x in (buffer, out))
    try:  # columns of one matrix share a span of bytes, but no element
        if not np.shares_memory(mine, theirs, max_work=10_000):  # type: ignore[arg-type]
            return buffer
    except np.exceptions.TooHardError:
        pass
    return transfers.duplicate(buffer)


def delivered(out: Array) -> Array:
    """The caller's `out`, once it has been written."""
    if arrays.library_of(out) == "torch" and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)
    return out


def noise_key(operation: str, mode: Mode, seed: int | None, source: Spec) -> int:
    if mode == "stochastic" and seed is None and source.on_gpu and source.site.is_capturing():
        raise ValueError(
            f"{operation}: a CUDA graph would replay the same random bits every time. Call it "
            "outside the graph, or pass a seed if that is what you want."
        )
    return rounding.noise_key(operation, mode, seed)


def warn_lost_nan(operation: str, dtype: DType) -> None:
    warn(f"{operation}: {dtype} has no NaN, so NaN became {dtype.max}.", RuntimeWarning)
