"""Checking the arrays and numbers that a caller gives as a `Quantized`'s parts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays import buffers, transfers
from fewbits.arrays.buffers import Array, Buffer, Number, Spec, as_buffer, as_numpy
from fewbits.arrays.libraries import Library
from fewbits.formats.dtypes import FLOAT32, UINT8, DType, Format, Integer, numpy_dtype
from fewbits.formats.elements import storage
from fewbits.formats.float_mode import as_double
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import Role, Scheme, grids_of


def adopt_codes(data: Array, scheme: Scheme, shape: Shape | None) -> tuple[Array, Spec]:
    """The codes in their own dtype, and a `Spec` of their logical shape, library and device."""
    element, dtype = scheme.element, storage(scheme.element)
    if str(getattr(data, "dtype", None)) == "torch.float4_e2m1fn_x2" and element.bits == 4:
        data = data.view(Spec(UINT8, (), (), "torch").native_dtype)
    spec, _, owner = as_buffer("Quantized", data)
    if spec.dtype not in (UINT8, dtype):
        needed = "uint8 codes" if dtype == UINT8 else f"{dtype} or uint8 codes"
        raise TypeError(
            f"Quantized: data is {spec.dtype}, but {scheme} needs "
            f"{needed if element.bits == 8 else 'codes packed in uint8'}. "
            "To quantize values, call quantize()."
        )
    if shape is None:
        shape = Bits(element.bits).logical_shape(spec.shape)
    shape = buffers.checked_shape("Quantized", shape)
    if (stored := Bits(element.bits).storage_shape(shape)) != spec.shape:
        raise ValueError(
            f"Quantized: shape is {shape}, which takes data of shape {stored} in {element}, "
            f"but data has {spec.shape}."
        )
    data = owner if spec.library == "numpy" else data
    return _viewed_as(data, spec, dtype, spec.library), replace(spec, shape=shape)


def _viewed_as(array: Array, spec: Spec, dtype: DType, library: Library) -> Array:
    """`array` viewed as `dtype`, or as uint8 if `library` has no such type."""
    dtype = buffers.storable(replace(spec, dtype=dtype, library=library)).dtype
    return array if dtype == spec.dtype else array.view(replace(spec, dtype=dtype).native_dtype)


def _converted(operation: str, name: str, buffer: Buffer, dtype: Format | Integer) -> Buffer:
    if buffer.spec.dtype == dtype or (buffer.spec.dtype == UINT8 and dtype.bits == 8):
        return buffer
    buffer = transfers.download(buffer) if buffer.spec.on_gpu else buffer
    if buffer.spec.dtype == UINT8 or buffer.spec.device != "cpu":
        raise TypeError(f"{operation}: {name} is {buffer.spec.dtype}, but must be {dtype} values.")
    with np.errstate(all="ignore"):
        values = buffer.numpy().astype(np.float64)
        result = values.astype(numpy_dtype(dtype))
        stays_nan = np.isnan(values) & dtype.has_nan
        inexact = dtype != FLOAT32 and (result.astype(np.float64) != values) & ~stays_nan
    if np.any(inexact):
        raise ValueError(
            f"{operation}: {name} holds {values[inexact][0]}, which is not a value of {dtype}. "
            "Round it with cast first."
        )
    return as_buffer(operation, result)


def checked_global(operation: str, name: str, value: Array | None, like: Spec) -> Number | None:
    if value is None:
        return None
    buffer = as_buffer(operation, value)
    if buffer.spec.size != 1:
        raise ValueError(f"{operation}: {name} must be one number.")
    if buffer.spec.device != "cpu":
        return buffers.resident(operation, name, buffer, like)
    return as_double(_converted(operation, name, buffer, FLOAT32).numpy())


def checked_order(order: Array | None, shape: Shape) -> NDArray[np.int32] | None:
    """A copy of a permutation of the columns, or None if it moves none."""
    if order is None:
        return None
    given, columns = transfers.fetch("Quantized", order), np.arange(shape[-1] if shape else 0)
    if (
        given.dtype.kind not in "iu"
        or given.ndim != 1
        or not np.array_equal(np.sort(given), columns)
    ):
        raise ValueError(
            f"Quantized: order must be integers that name each of the {len(columns)} columns once."
        )
    return None if np.array_equal(given, columns) else given.astype(np.int32)


def adopt_grid(operation: str, role: Role, array: Array, scheme: Scheme, like: Spec) -> Array:
    """Check `array` as one grid of an array `like`, and put it in its library and device."""
    own = grids_of(scheme)[role]
    given, wanted = as_buffer(operation, array), own.shape(like.shape)
    is_literal = isinstance(array, list | tuple) or given.spec.size == 1
    if not (like.on_gpu and given.spec.device == "cpu" and is_literal):
        buffers.common_device(operation, like, given.spec)
    shape = given.spec.shape
    if wanted not in (shape, (*shape, 1)) and not (given.spec.size == 1 and set(wanted) <= {1}):
        raise ValueError(
            f"{operation}: {role} has shape {shape}, but {scheme} on shape {like.shape} needs "
            f"{wanted}, one for each {'block' if own.block == scheme.block else 'super-block'}."
        )
    grid = _converted(operation, role, given, own.dtype)
    library: Library = grid.spec.library
    in_place = (library, grid.spec.device) == (like.library, like.device)
    if not in_place or library == "numpy":
        array, library = as_numpy(operation, grid.owner), "numpy"
    array = array if shape == wanted else array.reshape(wanted)
    array = _viewed_as(array, replace(grid.spec, library=library), own.dtype, like.library)
    return array if in_place else transfers.place(array.copy(), like.library, like.device)


def in_one_byte(scale: Array, offset: Array, scheme: Scheme) -> Array:
    """Each scale, with its offset in the top half of its byte."""
    for name, grid in (("scale", scale), ("offset", offset)):
        if (grid > 15).any():
            raise ValueError(
                f"Quantized: {name} holds {grid.max()}, but in {scheme} it has 4 bits."
            )
    return scale | offset << 4
