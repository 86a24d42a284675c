"""Arrays of narrow codes with their scales."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fewbits import arrays
from fewbits.arrays import Array, Buffer, Shape, Spec, as_buffer
from fewbits.calls import Factor, Scales
from fewbits.formats import FLOAT32, UINT8
from fewbits.schemes import Scheme, block_shape, grid_shape, resolve_scheme

_STATE_VERSION = 1


class Operand(NamedTuple):
    """An array as a kernel takes it, whether plain, quantized or packed."""

    factor: Factor
    codes: Buffer
    grid: Buffer | None


class Quantized:
    """Codes, and a grid of scales with one entry per block. The arrays are adopted, not copied.

    A value is `code * (scale * global_scale / global_divisor)` in float32, an absent factor
    being 1.

    Args:
        data: the codes, in the scheme's element dtype or as uint8.
        scale: the grid, with the rank of `data`. Edge blocks may be short. A number will do for a
            single scale, and a last axis of length 1 may be left off. Other dtypes than float32
            are converted.
        scheme: a name such as "fp8", or a `Scheme`.
        shape: the logical shape; for 8-bit codes, that of `data`.

    >>> codes = np.array([[0x38, 0x40], [0x44, 0xB8]], np.uint8)  # 1, 2, 3, -1 in e4m3fn
    >>> fb.dequantize(Quantized(codes, [[0.5], [2.0]], "fp8")).tolist()
    [[0.5, 1.0], [6.0, -2.0]]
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
        codes = as_buffer("Quantized", data)
        library, element = codes.spec.library, self._scheme.element
        if codes.spec.dtype not in (element, UINT8):
            raise TypeError(
                f"Quantized: data is {codes.spec.dtype}, but {self._scheme} needs {element} or "
                "uint8 codes. To quantize values, call quantize()."
            )
        self._shape = codes.spec.shape
        if shape is not None and tuple(shape) != self._shape:
            raise ValueError(
                f"Quantized: shape is {tuple(shape)}, but data holds {self._shape} codes."
            )
        self._data = data if library != "numpy" else codes.owner
        if (native := replace(codes.spec, dtype=element).native_dtype) is not None:
            self._data = self._data if codes.spec.dtype == element else self._data.view(native)
        self._scale = adopt_grid("Quantized", scale, self._scheme, codes.spec)
        self._globals = (
            _checked_global("global_scale", global_scale),
            _checked_global("global_divisor", global_divisor),
        )

    @property
    def data(self) -> Array:
        """The codes."""
        return self._data

    @property
    def scale(self) -> Array:
        """The float32 grid of scales, with the array's rank."""
        return self._scale

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def global_scale(self) -> np.float32 | None:
        return self._globals[0]

    @property
    def global_divisor(self) -> np.float32 | None:
        return self._globals[1]

    @property
    def nbytes(self) -> int:
        """The size of the codes and all the scales."""
        parts = (self._data, self._scale, *self._globals)
        return sum(int(part.nbytes) for part in parts if part is not None)

    def __repr__(self) -> str:
        return f"Quantized(shape={self._shape}, scheme={self._scheme.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        data, scale = (as_buffer("pickle", part) for part in (self._data, self._scale))
        return {
            "version": _STATE_VERSION,
            "library": data.spec.library,
            "data": data.numpy().view(np.uint8),
            "scale": scale.numpy(),
            "scheme": (self._scheme.element.name, self._scheme.block, self._scheme.scale.name),
            "globals": [None if factor is None else float(factor) for factor in self._globals],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version("Quantized", state, _STATE_VERSION)
        data, scale = (arrays.wrap(state[part], state["library"]) for part in ("data", "scale"))
        factors = dict(zip(("global_scale", "global_divisor"), state["globals"], strict=True))
        Quantized.__init__(self, data, scale, Scheme(*state["scheme"]), **factors)


def require_version(name: str, state: dict[str, Any], newest: int) -> None:
    if state["version"] > newest:
        raise ValueError(
            f"{name}: this pickle has format version {state['version']}, but this release reads "
            f"up to {newest}. Upgrade fewbits."
        )


def with_arrays(q: Quantized, data: Array, scale: Array) -> Quantized:
    return Quantized(
        data, scale, q.scheme, global_scale=q.global_scale, global_divisor=q.global_divisor
    )


def _float32(operation: str, name: str, value: Array) -> Buffer:
    buffer = as_buffer(operation, value)
    if buffer.spec.dtype == FLOAT32 or buffer.spec.device != "cpu":
        return buffer
    if buffer.spec.dtype == UINT8:
        raise TypeError(
            f"{operation}: {name} is uint8, which may be exponents, but must be float values."
        )
    with np.errstate(over="ignore"):
        return as_buffer(operation, buffer.numpy().astype(np.float32))


def _checked_global(name: str, value: Array | None) -> np.float32 | None:
    if value is None:
        return None
    buffer = _float32("Quantized", name, value)
    if buffer.spec.size != 1 or buffer.spec.device != "cpu":
        raise ValueError(f"Quantized: {name} must be one number, on the CPU.")
    return np.float32(buffer.numpy().item())


def adopt_grid(operation: str, scale: Array, scheme: Scheme, like: Spec) -> Array:
    """`scale` as the float32 grid for an array `like` this, in its library."""
    grid, wanted = _float32(operation, "scale", scale), grid_shape(scheme, like.shape)
    arrays.common_device(operation, like, grid.spec)
    shape = grid.spec.shape
    if wanted not in (shape, (*shape, 1)) and not (grid.spec.size == 1 and set(wanted) <= {1}):
        raise ValueError(
            f"{operation}: scale has shape {shape}, but {scheme} on shape {like.shape} needs "
            f"{wanted}, one for each block."
        )
    if grid.spec.library == like.library != "numpy":
        return scale if shape == wanted else scale.reshape(wanted)
    array = grid.owner if grid.spec.library == "numpy" else grid.numpy()
    array = array if shape == wanted else array.reshape(wanted)
    return array if like.library == "numpy" else arrays.wrap(array.copy(), like.library)


def scales_of(scheme: Scheme, grid: Spec) -> Scales:
    return Scales(grid.broadcast_to(grid.shape), block_shape(scheme, len(grid.shape)))


def operand_of(operation: str, q: Quantized) -> Operand:
    """Read the arrays afresh, since their owner can reshape or resize them at any time."""
    codes, grid = as_buffer(operation, q.data), as_buffer(operation, q.scale)
    factor, divisor = q._globals
    if factor is not None or divisor is not None:
        with np.errstate(all="ignore"):
            scales = grid.numpy() * (1 if factor is None else factor)
            grid = as_buffer(operation, scales / (1 if divisor is None else divisor))
    return Operand(_scaled_factor(operation, codes.spec, grid.spec, q.scheme), codes, grid)


@lru_cache(maxsize=4096)
def _scaled_factor(operation: str, codes: Spec, grid: Spec, scheme: Scheme) -> Factor:
    fits = grid.shape == grid_shape(scheme, codes.shape) and grid.dtype == FLOAT32
    if not fits or codes.dtype.itemsize != 1:
        raise ValueError(
            f"{operation}: a Quantized's arrays were changed in place, and its {grid.dtype} scales "
            f"of shape {grid.shape} no longer fit its {codes.dtype} codes of shape {codes.shape}."
        )
    return Factor(replace(codes, dtype=scheme.element), scales_of(scheme, grid))
