"""Moving arrays to and from a GPU. Reading from one waits for its stream."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.buffers import (
    ALIGNMENT,
    Array,
    Buffer,
    Resident,
    Spec,
    allocate,
    as_buffer,
    as_integers,
    as_numpy,
    contiguous,
    storable,
    wrap,
)
from fewbits.arrays.libraries import Library
from fewbits.formats.dtypes import UINT8, resolve

T = TypeVar("T")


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
    copy = allocate(_bytes(skip + high - low, spec.library, spec.device))
    spec.site.assign(copy.owner[skip:], _raw(buffer))
    return Buffer(spec, copy.address + skip - low, copy.owner[skip:])


def own_copy(number: Array | None) -> Array | None:
    """A number that nobody else can change."""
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
    return download(buffer).numpy() if buffer.spec.on_gpu else as_numpy(operation, x)


def place(array: NDArray[Any], library: Library, device: str) -> Array:
    """A NumPy array in a library: a view, or a contiguous copy if the device is a GPU."""
    dtype = resolve("copy", array.dtype)
    spec = storable(contiguous(dtype, array.shape, library, device))
    array = array.view(spec.dtype.name)
    if not spec.on_gpu:
        reversed_ = library == "torch" and min(array.strides, default=0) < 0
        return wrap(array.copy() if reversed_ else array, library)
    copy, data = allocate(spec), np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if spec.size == 1:  # a fill neither waits, nor ties a CUDA graph to host memory
        spec.site.assign(as_integers(copy.owner), data.view(f"i{dtype.itemsize}").item())
    elif spec.size:
        spec.site.upload(_raw(copy), data)
    return copy.owner


def _rebuilt(value: Any, changes: dict[type, Callable[[Any], Any]]) -> Any:
    """Nested tuples and dataclasses, with each part of a listed type changed."""
    if type(value) in changes:
        return changes[type(value)](value)
    if isinstance(value, tuple):
        items = [_rebuilt(item, changes) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        new = {name: _rebuilt(part, changes) for name, part in parts.items()}
        return value if new == parts else replace(value, **new)
    return value


def as_if_on_cpu(call: T) -> T:
    moved: T = _rebuilt(call, {Spec: lambda spec: replace(spec, device="cpu")})
    return moved


def _write_back(out: Buffer, copy: Buffer) -> None:
    """The bytes between its elements may be another result's, so they are read afresh."""
    low, high = out.spec.span
    if high - low > out.spec.size * out.spec.dtype.itemsize:
        (fresh := download(out)).numpy()[...] = copy.numpy()
        copy = fresh
    out.spec.site.upload(_raw(out), copy.owner)


def through_host(
    run: Callable[..., Any], writes: tuple[int, ...], home: Spec
) -> Callable[..., Any]:
    """A CPU kernel's runner, made to take the arrays of a GPU, and to return them."""
    down: dict[type, Callable[[Any], Any]] = {
        Buffer: lambda buffer: download(buffer) if buffer.spec.on_gpu else buffer,
        Resident: float,
    }

    def staged(*arguments: Any) -> Any:
        copies = _rebuilt(arguments, down)
        result = run(*copies)
        for i in writes:
            many = not isinstance(arguments[i], Buffer)
            for out, copy in (
                zip(arguments[i], copies[i], strict=True) if many else [(arguments[i], copies[i])]
            ):
                if out.spec.size:
                    _write_back(out, copy)
        return _rebuilt(result, {np.ndarray: lambda x: place(x, home.library, home.device)})

    return staged
