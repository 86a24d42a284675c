"""`to_numpy` and `to_torch`: the same memory in another library."""

from __future__ import annotations

import importlib
from dataclasses import replace

import numpy as np

from fewbits.arrays import buffers, transfers
from fewbits.arrays.buffers import Array, Buffer, as_buffer, as_numpy
from fewbits.arrays.libraries import library_of
from fewbits.arrays.quantized import Quantized, mapped


def _shared(operation: str, x: Array) -> Buffer:
    library = library_of(x)
    if library == "numpy" and not isinstance(x, np.ndarray):
        raise TypeError(f"{operation}: got {type(x).__name__}, but needs an array or a Quantized.")
    buffer = as_buffer(operation, x)
    if buffer.spec.device != "cpu" and (operation, library) != ("to_torch", "cupy"):
        raise ValueError(f"{operation}: x is on {buffer.spec.device}. Move it to the CPU first.")
    if x.is_neg() if library == "torch" else not x.dtype.isnative:
        raise ValueError(f"{operation}: x is byte-swapped or a negated view, so it needs a copy.")
    return buffer


def to_numpy(x: Array) -> Array:
    """A NumPy view of an array or a `Quantized`, with an ml_dtypes dtype where NumPy has none.

    A view of a JAX array is read-only.

    >>> x = fb.ones(2, "e4m3fn")
    >>> to_numpy(x) is x
    True
    """
    if isinstance(x, Quantized):
        return mapped(x, to_numpy)
    if isinstance(x, np.ndarray):
        return x
    return as_numpy("to_numpy", _shared("to_numpy", x).owner)


def _as_bytes(x: Array) -> Array:
    """An 8-bit NumPy array as uint8, in case torch lacks its dtype. Others stay as they are."""
    return x.view(np.uint8) if isinstance(x, np.ndarray) and x.itemsize == 1 else x


def to_torch(x: Array) -> Array:
    """A torch view of an array or a `Quantized`, narrow dtypes included. It never copies.

    torch has no read-only tensors. It warns about a view of read-only memory, such as a JAX array,
    which must then not be written to.

    Raises:
        TypeError: torch lacks the dtype, as for fp6.
        ValueError: torch cannot express the strides.

    >>> to_torch(fb.ones(2, "e4m3fn")).dtype
    torch.float8_e4m3fn
    """
    if isinstance(x, Quantized):
        return mapped(x, lambda part: to_torch(_as_bytes(part)))
    if library_of(x) == "torch":
        return x
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise ImportError("to_torch: torch is not installed. Install fewbits[torch].") from error
    buffer = _shared("to_torch", x)
    spec = buffers.require_storable("to_torch", replace(buffer.spec, library="torch"))
    strides = spec.broadcast_to(spec.shape).strides
    if not spec.size:
        return transfers.place(transfers.fetch("to_torch", x).copy(), "torch", spec.device)
    misaligned = any(n % spec.dtype.itemsize for n in (*strides, buffer.address))
    if misaligned or min(strides, default=0) < 0:
        raise ValueError(
            f"to_torch: x has strides {spec.strides}, and torch cannot share memory that is "
            "reversed or misaligned. Pass x.copy()."
        )
    array = buffer.owner
    if spec.on_gpu:
        return torch.from_dlpack(buffers.as_integers(array)).view(spec.native_dtype)
    if min(spec.strides, default=0) < 0:  # on an axis of length 1, where it means nothing
        codes = array.view(f"u{array.itemsize}")
        array = np.lib.stride_tricks.as_strided(codes, strides=strides).view(array.dtype)
    return buffers.wrap(array, "torch")
