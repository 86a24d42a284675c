"""Moving arrays to and from a GPU. Reading from one waits for its stream."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays import buffers
from fewbits.arrays.buffers import ALIGNMENT, Array, Buffer, Spec, as_buffer, contiguous
from fewbits.arrays.libraries import Library
from fewbits.formats.dtypes import UINT8, resolve


def _raw(buffer: Buffer) -> Array:
    """The bytes from the lowest element to the highest, as an array of the same library."""
    low, high = buffer.spec.span
    if not buffer.spec.on_gpu:
        return buffer._replace(address=buffer.address + low).numpy(_bytes(high - low))
    site = buffer.spec.site
    return site.raw(buffer.owner, buffer.address + low - site.address(buffer.owner), high - low)


def _bytes(size: int, library: Library = "numpy", device: str = "cpu") -> Spec:
    return contiguous(UINT8, (size,), library, device)


def duplicate(buffer: Buffer) -> Buffer:
    """A copy on the same device, with the same strides and alignment."""
    spec, (low, high) = buffer.spec, buffer.spec.span
    if not spec.on_gpu:
        copy = as_buffer("copy", _raw(buffer).copy())
        return Buffer(spec, copy.address - low, copy.owner)
    skip = (buffer.address + low) % ALIGNMENT
    copy = buffers.allocate(_bytes(skip + high - low, spec.library, spec.device))
    spec.site.assign(copy.owner[skip:], _raw(buffer))
    return Buffer(spec, copy.address + skip - low, copy.owner[skip:])


def own_copy(number: Array | None) -> Array | None:
    """A private copy of a number that is on a GPU. One on the host is returned as it is."""
    if number is None or not (buffer := as_buffer("copy", number)).spec.on_gpu:
        return number
    return duplicate(buffer).owner.view(number.dtype)


def download(buffer: Buffer) -> Buffer:
    """A copy in host memory, with the same strides."""
    spec = buffer.spec
    data = spec.site.download(_raw(buffer)) if spec.size else np.empty(0, np.uint8)
    return Buffer(replace(spec, device="cpu"), data.ctypes.data - spec.span[0], data)


def fetch(operation: str, x: Array) -> NDArray[Any]:
    """Any array in NumPy: a view, or a copy if it is on a GPU."""
    buffer = as_buffer(operation, x)
    return download(buffer).numpy() if buffer.spec.on_gpu else buffers.as_numpy(operation, x)


def place(array: NDArray[Any], library: Library, device: str) -> Array:
    """A NumPy array in a library: a view, or a contiguous copy if the device is a GPU."""
    dtype = resolve("copy", array.dtype)
    spec = buffers.storable(contiguous(dtype, array.shape, library, device))
    array = array.view(spec.dtype.name)
    if not spec.on_gpu:
        reversed_ = library == "torch" and min(array.strides, default=0) < 0
        return buffers.wrap(array.copy() if reversed_ else array, library)
    copy, data = buffers.allocate(spec), np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if spec.size == 1:  # a fill neither waits, nor ties a CUDA graph to host memory
        spec.site.assign(buffers.as_integers(copy.owner), data.view(f"i{dtype.itemsize}").item())
    elif spec.size:
        spec.site.upload(_raw(copy), data)
    return copy.owner


def write_back(out: Buffer, copy: Buffer) -> None:
    """Upload the elements of a copy that `download` made."""
    if not out.spec.size:
        return
    low, high = out.spec.span
    if high - low > out.spec.size * out.spec.dtype.itemsize:
        # The bytes between the elements may be another result's, so they are read afresh.
        (fresh := download(out)).numpy()[...] = copy.numpy()
        copy = fresh
    out.spec.site.upload(_raw(out), copy.owner)
