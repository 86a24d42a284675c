"""`Quantized`: an array of narrow codes, with the scales that give their values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from fewbits.arrays import buffers, gpu_libraries, slicing, transfers
from fewbits.arrays.buffers import (
    Array,
    Buffer,
    Number,
    Resident,
    Spec,
    as_buffer,
    as_numpy,
    device_of,
)
from fewbits.arrays.libraries import Library, library_of
from fewbits.arrays.operands import Operand, OperandData, Scales
from fewbits.errors import require_version
from fewbits.formats.dtypes import FLOAT32, UINT8, Format, numpy_dtype
from fewbits.formats.float_mode import as_double
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import Scheme, block_shape, grid_shape, resolve_scheme

_STATE_VERSION = 1


class Quantized:
    """Codes, and a grid of scales with one entry per block. The arrays are adopted, not copied.

    A value is `code * (scale * global_scale / global_divisor)` in float32, an absent factor
    being 1.

    Indexing gives another `Quantized` with exactly the same values. Any NumPy index will do for the
    leading axes, and slices give views. The last axis takes a slice that starts on a block. Rows
    taken from taller blocks get a scale each, and so a scheme with blocks of one row.

    Args:
        data: the codes, in the scheme's element dtype or as uint8. 4- and 6-bit codes are uint8,
            packed along the last axis from the lowest bits, each row starting on a byte.
        scale: the grid, with the rank of `data`. Edge blocks may be short. A number will do for a
            single scale, and a last axis of length 1 may be left off. 8-bit scales may be uint8
            codes. Other dtypes are converted: to a narrow format, only if that is exact.
        scheme: a name such as "fp8", or a `Scheme`.
        shape: the logical shape. By default, as many codes as `data` holds.
        global_scale, global_divisor: one number each. A float32 array on a GPU stays there.

    >>> codes = np.array([[0x21, 0xF7]], np.uint8)  # 0.5, 1, 6, -6 in e2m1
    >>> q = Quantized(codes, [[4.0]], "mxfp4")
    >>> q.shape, fb.dequantize(q[0, :3]).tolist()
    ((1, 4), [2.0, 4.0, 24.0])
    """

    def __init__(
        self,
        data: Array,
        scale: Array,
        scheme: str | Scheme,
        shape: Shape | None = None,
        *,
        global_scale: Array | None = None,
        global_divisor: Array | None = None,
    ) -> None:
        self._scheme = resolve_scheme("Quantized", scheme)
        element = self._scheme.element
        if str(getattr(data, "dtype", None)) == "torch.float4_e2m1fn_x2" and element.bits == 4:
            data = data.view(Spec(UINT8, (), (), "torch").native_dtype)
        codes = as_buffer("Quantized", data)
        if codes.spec.dtype != UINT8 and (codes.spec.dtype != element or element.bits < 8):
            needed = f"{element} or uint8 codes" if element.bits == 8 else "codes packed in uint8"
            raise TypeError(
                f"Quantized: data is {codes.spec.dtype}, but {self._scheme} needs {needed}. "
                "To quantize values, call quantize()."
            )
        self._shape = _logical_shape(shape, codes.spec.shape, element)
        self._data = data if codes.spec.library != "numpy" else codes.owner
        if element.bits == 8:
            self._data = _viewed_as(self._data, codes.spec, element, codes.spec.library)
        like = replace(codes.spec, shape=self._shape)
        self._scale = adopt_grid("Quantized", scale, self._scheme, like)
        self._globals = (
            checked_global("Quantized", "global_scale", global_scale, like),
            checked_global("Quantized", "global_divisor", global_divisor, like),
        )

    @property
    def data(self) -> Array:
        """The codes: uint8 if they are packed, or if the library lacks their dtype."""
        return self._data

    @property
    def scale(self) -> Array:
        """The grid of scales, with the array's rank: uint8 if the library lacks their dtype."""
        return self._scale

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def global_scale(self) -> Array | None:
        """A float32 number. One that was computed or given on a GPU is a 0-d array there."""
        return _public_scalar(self._globals[0])

    @property
    def global_divisor(self) -> Array | None:
        return _public_scalar(self._globals[1])

    @property
    def nbytes(self) -> int:
        """The size of the codes and all the scales."""
        parts = (self._data, self._scale, self.global_scale, self.global_divisor)
        return sum(int(part.nbytes) for part in parts if part is not None)

    def __repr__(self) -> str:
        return f"Quantized(shape={self._shape}, scheme={self._scheme.name!r})"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a Quantized is not a plain array. Call dequantize for its values, or take its .data "
            "and .scale."
        )

    def to(self, device: object) -> Quantized:
        """The same codes and scales on another device, or this one itself if it is there.

        "cuda", "cuda:1" or a `torch.device` gives torch tensors, and a `cupy.cuda.Device` CuPy
        arrays. On "cpu", tensors stay tensors and CuPy arrays become NumPy's.
        """
        library, name = gpu_libraries.resolve_place("Quantized.to", device)
        now = library_of(self._data), device_of(self._data)
        target = library or ("numpy" if now[0] == "cupy" else now[0])
        return self if (target, name) == now else moved(self, target, name)

    def __getitem__(self, key: Any) -> Quantized:
        items = key if isinstance(key, tuple) else (key,)
        key = tuple(
            x if library_of(x) == "numpy" else transfers.fetch("Quantized", x) for x in items
        )
        spec = as_buffer("Quantized", self._data).spec
        view = buffers.as_integers if spec.on_gpu else partial(as_numpy, "Quantized")
        data, scale = view(self._data), view(self._scale)
        part = slicing.take(slicing.QuantizedParts(data, scale, self.scheme, self.shape), key)
        if spec.on_gpu:
            data, scale = part.data.view(self._data.dtype), part.scale.view(self._scale.dtype)
        else:
            data, scale = (transfers.place(x, spec.library, "cpu") for x in (part.data, part.scale))
        return with_arrays(self, data, scale, part.scheme, part.shape)

    def __iter__(self) -> Iterator[Quantized]:
        if len(self._shape) < 2:
            raise TypeError("Quantized: only rows can be iterated over. Call dequantize() first.")
        return (self[i] for i in range(self._shape[0]))

    def __getstate__(self) -> dict[str, Any]:
        data, scale = (transfers.fetch("pickle", part) for part in (self._data, self._scale))
        return {
            "version": _STATE_VERSION,
            **place_state(library_of(self._data), device_of(self._data)),
            "shape": self._shape,
            "data": data.view(np.uint8),
            "scale": scale.view(f"u{scale.itemsize}"),
            "scheme": (self._scheme.element.name, self._scheme.block, self._scheme.scale.name),
            "globals": [None if factor is None else float(factor) for factor in self._globals],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version("Quantized: this pickle", state["version"], _STATE_VERSION)
        scheme = Scheme(*state["scheme"])
        data = restored(state["data"], state)
        scale = state["scale"].view(numpy_dtype(scheme.scale))
        if device_of(data) != "cpu":
            scale = restored(scale, state)
        factors = dict(zip(("global_scale", "global_divisor"), state["globals"], strict=True))
        Quantized.__init__(self, data, scale, scheme, state["shape"], **factors)


def place_state(library: Library, device: str) -> dict[str, str]:
    """The entries of a pickle that record an array's library and device."""
    return {"library": library, **({} if device == "cpu" else {"device": device})}


def restored(array: Array, state: dict[str, Any]) -> Array:
    """An unpickled array on its recorded device, or on the CPU if this machine lacks it."""
    library, device = state["library"], state.get("device", "cpu")
    if device != "cpu" and device not in gpu_libraries.present(library):
        library = "numpy" if library == "cupy" else library
        device = "cpu"
    return transfers.place(array, library, device)


def moved(q: Quantized, library: Library, device: str) -> Quantized:
    """`q` in another library or device: a view from host to host, and otherwise a copy."""
    on_host = (transfers.fetch("Quantized", part) for part in (q.data, q.scale))
    data, scale = (transfers.place(part, library, device) for part in on_host)
    factor, divisor = (None if number is None else float(number) for number in q._globals)
    return Quantized(data, scale, q.scheme, q.shape, global_scale=factor, global_divisor=divisor)


def _public_scalar(number: Number | None) -> Array | None:
    if isinstance(number, Resident):
        return number.owner.reshape(())
    return None if number is None else np.float32(number)


def global_factor(q: Quantized) -> float | None:
    """`global_scale / global_divisor`, or None if `q` has neither."""
    if all(number is None for number in q._globals):
        return None
    factor, divisor = (np.float32(1 if x is None else float(x)) for x in q._globals)
    with np.errstate(all="ignore"):
        return float(factor / divisor)


def assembled(
    data: Array, scale: Array, scheme: Scheme, shape: Shape, global_scale: Number | None
) -> Quantized:
    """A `Quantized` made of a kernel's results, skipping the constructor's slow checks."""
    q = object.__new__(Quantized)
    q._data, q._scale, q._scheme, q._shape = data, scale, scheme, shape
    q._globals = global_scale, None
    return q


def blank(shape: Shape, scheme: Scheme, global_scale: float | None = None) -> Quantized:
    """A placeholder `Quantized` that has the right dtypes and shapes, and takes no memory."""
    data = np.broadcast_to(np.uint8(0), Bits(scheme.element.bits).storage_shape(shape))
    scale = np.broadcast_to(np.ones((), numpy_dtype(scheme.scale)), grid_shape(scheme, shape))
    return Quantized(data, scale, scheme, shape, global_scale=global_scale)


def with_arrays(
    q: Quantized,
    data: Array,
    scale: Array,
    scheme: Scheme | None = None,
    shape: Shape | None = None,
) -> Quantized:
    """A `Quantized` of other codes and scales, with the global factors of `q`."""
    factors = {"global_scale": q.global_scale, "global_divisor": q.global_divisor}
    return Quantized(data, scale, scheme or q.scheme, shape or q.shape, **factors)


def _logical_shape(shape: Shape | None, stored: Shape, element: Format) -> Shape:
    if shape is None:
        shape = Bits(element.bits).logical_shape(stored)
    shape = buffers.checked_shape("Quantized", shape)
    if (needed := Bits(element.bits).storage_shape(shape)) != stored:
        raise ValueError(
            f"Quantized: shape is {shape}, which takes data of shape {needed} in {element}, "
            f"but data has {stored}."
        )
    return shape


def _viewed_as(array: Array, spec: Spec, fmt: Format, library: Library) -> Array:
    """`array` viewed as `fmt`, or as uint8 if `library` has no dtype for that."""
    dtype = buffers.storable(replace(spec, dtype=fmt, library=library)).dtype
    return array if dtype == spec.dtype else array.view(replace(spec, dtype=dtype).native_dtype)


def _converted(operation: str, name: str, buffer: Buffer, fmt: Format) -> Buffer:
    if buffer.spec.dtype == fmt or (buffer.spec.dtype == UINT8 and fmt.bits == 8):
        return buffer
    buffer = transfers.download(buffer) if buffer.spec.on_gpu else buffer
    if buffer.spec.dtype == UINT8 or buffer.spec.device != "cpu":
        raise TypeError(f"{operation}: {name} is {buffer.spec.dtype}, but must be {fmt} values.")
    with np.errstate(all="ignore"):
        values = buffer.numpy().astype(np.float64)
        result = values.astype(numpy_dtype(fmt))
        inexact = fmt != FLOAT32 and (result.astype(np.float64) != values) & ~np.isnan(values)
    if np.any(inexact):
        raise ValueError(
            f"{operation}: {name} holds {values[inexact][0]}, which is not a value of {fmt}. "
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


def adopt_grid(operation: str, scale: Array, scheme: Scheme, like: Spec) -> Array:
    """Check `scale` as the scale grid of an array `like`, and put it in its library and device."""
    given, wanted = as_buffer(operation, scale), grid_shape(scheme, like.shape)
    is_literal = isinstance(scale, list | tuple) or given.spec.size == 1
    if not (like.on_gpu and given.spec.device == "cpu" and is_literal):
        buffers.common_device(operation, like, given.spec)
    shape = given.spec.shape
    if wanted not in (shape, (*shape, 1)) and not (given.spec.size == 1 and set(wanted) <= {1}):
        raise ValueError(
            f"{operation}: scale has shape {shape}, but {scheme} on shape {like.shape} needs "
            f"{wanted}, one for each block."
        )
    grid = _converted(operation, "scale", given, scheme.scale)
    library: Library = grid.spec.library
    in_place = (library, grid.spec.device) == (like.library, like.device)
    if not in_place or library == "numpy":
        scale, library = as_numpy(operation, grid.owner), "numpy"
    scale = scale if shape == wanted else scale.reshape(wanted)
    scale = _viewed_as(scale, replace(grid.spec, library=library), scheme.scale, like.library)
    return scale if in_place else transfers.place(scale.copy(), like.library, like.device)


def scales_of(scheme: Scheme, grid: Spec) -> Scales:
    grid = replace(grid, dtype=scheme.scale).broadcast_to(grid.shape)
    return Scales(grid, block_shape(scheme, len(grid.shape)))


def operand_of(operation: str, q: Quantized) -> OperandData:
    """`q` as a product's operand. Its arrays are read afresh, as their owner may resize them."""
    codes, grid = as_buffer(operation, q.data), as_buffer(operation, q.scale)
    factor, divisor = (1.0 if number is None else number for number in q._globals)
    described = _scaled_operand(operation, codes.spec, grid.spec, q.scheme, q.shape)
    return OperandData(described, codes, grid, (factor, divisor))


@lru_cache(maxsize=4096)
def _scaled_operand(
    operation: str, codes: Spec, grid: Spec, scheme: Scheme, shape: Shape
) -> Operand:
    shapes = Bits(scheme.element.bits).storage_shape(shape), grid_shape(scheme, shape)
    sizes = codes.dtype.itemsize, grid.dtype.itemsize
    if (codes.shape, grid.shape) != shapes or sizes != (1, scheme.scale.itemsize):
        raise ValueError(
            f"{operation}: a Quantized's arrays were changed in place, and its {grid.dtype} scales "
            f"of shape {grid.shape} no longer fit its {codes.dtype} codes of shape {codes.shape}."
        )
    return Operand(replace(codes, dtype=scheme.element, shape=shape), scales_of(scheme, grid))
