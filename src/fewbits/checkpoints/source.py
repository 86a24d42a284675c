"""A checkpoint's raw tensors, and the helpers with which conventions make weights of them."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.quantized import Quantized, from_stored
from fewbits.checkpoints import container, files
from fewbits.checkpoints.container import FP4, Stored
from fewbits.checkpoints.settings import Settings, brief
from fewbits.formats.dtypes import E8M0, FLOAT32, FLOATS, DType, Format
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import Role, Scheme, grid_shape, grids_of
from fewbits.ops.convert.blocked import Blocked, from_layout

StoredValue: TypeAlias = NDArray[Any] | Quantized | Blocked
Parts: TypeAlias = dict[str, tuple[str, NDArray[Any]]]  # each part's tensor name and array
Adapter: TypeAlias = Callable[[NDArray[Any]], NDArray[Any]]
_WIDE = ("float64", "float32", "float16", "bfloat16")


class Weight(NamedTuple):
    """A value that has been checked against the headers, but not read."""

    name: str
    shape: Shape
    kind: Scheme | str  # or the name of a dtype
    parts: tuple[Stored, ...]
    read: Callable[[], StoredValue]
    layout: str | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def is_float(self) -> bool:
        return isinstance(self.kind, Scheme) or self.kind in FLOATS

    def read_plain(self) -> NDArray[Any] | Quantized:
        """The value, with a `Blocked` converted to row-major order."""
        value = self.read()
        return from_layout(value) if isinstance(value, Blocked) else value

    def forget(self) -> None:
        """Unmap the pages of its files that reading brought in, along with any change to them."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for memory in {part.memory for part in self.parts}:
                memory.madvise(mmap.MADV_DONTNEED)


class Source:
    """An opened checkpoint. `tensors` holds those that no convention has taken yet."""

    def __init__(self, found: files.Files) -> None:
        self.folder, self.is_partial = found.folder, found.is_partial
        self.tensors: dict[str, Stored] = {}
        self.metadata: list[dict[str, str]] = []
        for path, expected in found.shards.items():
            tensors, metadata = container.read(path)
            self.metadata.append(metadata)
            if absent := set(expected) - {tensor.name for tensor in tensors}:
                name = min(absent)
                raise ValueError(f"{path} lacks tensor {brief(name)}, which the index puts there.")
            for tensor in tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise ValueError(f"{tensor} is in {path}, and in another file too.")
        self.config = Settings.read(found.folder / files.CONFIG)
        settings = self.config or Settings.read(found.folder / files.MISTRAL_CONFIG)
        self.quantization = (
            settings.section("quantization_config")
            or settings.section("text_config").section("quantization_config")
            or settings.section("compression_config")
        )
        self.method = self.quantization.get("quant_method", "").lower()
        if not self.method and any(
            self.ending_in(".qweight")
        ):  # older tools kept a file of their own
            for name, method in files.OLDER_CONFIGS.items():
                if older := self.quantization or Settings.read(found.folder / name):
                    self.quantization = older
                    method = "awq" if "w_bit" in older.raw else method
                    self.method = older.get("quant_method", method).lower()
                    break

    def ending_in(self, suffix: str) -> Iterator[str]:
        """The names that end in `suffix`, without it."""
        for name in list(self.tensors):
            if name.endswith(suffix) and name in self.tensors:
                yield name.removesuffix(suffix)

    def take(self, name: str, weight: str) -> Stored:
        if name not in self.tensors:
            raise ValueError(f"tensor {brief(weight)} needs {brief(name)}, which is missing.")
        return self.tensors.pop(name)


def is_fp8(tensor: Stored) -> bool:
    return tensor.dtype.startswith("float8") and tensor.dtype != E8M0.name


def holds_exponents(scale: Stored) -> bool:
    return scale.dtype in ("uint8", E8M0.name)


def fp8_format(codes: Stored) -> Format:
    if not is_fp8(codes):
        raise ValueError(f"{codes} has a scale, so it must be an 8-bit float.")
    return FLOATS[codes.dtype]


def plain(tensor: Stored) -> Weight:
    return Weight(tensor.name, tensor.shape, tensor.dtype, (tensor,), tensor.read)


def require_shape(tensor: Stored, shapes: list[Shape], reason: str) -> None:
    if tensor.shape not in shapes:
        raise ValueError(f"{tensor} does not fit: {reason} needs a grid of {list(shapes[0])}.")


def accepted_shapes(grid: Shape) -> list[Shape]:
    if math.prod(grid) == 1:
        return [grid, (), (1,)]
    return [grid, grid[:-1]] if grid[-1] == 1 else [grid]


def scaled(
    name: str,
    scheme: Scheme,
    codes: Stored,
    scale: Stored,
    *,
    shape: Shape | None = None,
    adapt_codes: Adapter | None = None,
    adapt_scale: Adapter | None = None,
    others: Mapping[Role, Stored] | None = None,
    **factors: Stored,
) -> Weight:
    """Check codes against scales, and make a weight. `factors` may give either global factor.

    With `adapt_scale`, the caller has checked the scale's shape, and the function gives the grid.
    `others` are the scheme's further grids.
    """
    bits, stored = scheme.element.bits, codes.shape
    if codes.dtype not in (scheme.element.name, "uint8", "int8" if bits < 8 else "uint8"):
        raise ValueError(f"{codes} cannot hold the {scheme.element} codes of {scheme}.")
    if codes.dtype == FP4:
        stored = (*stored[:-1], *(length // 2 for length in stored[-1:]))
    shape = shape or Bits(bits).logical_shape(stored)
    stored, grid = Bits(bits).storage_shape(shape), grid_shape(scheme, shape)
    if math.prod(stored) != codes.nbytes:
        raise ValueError(f"{codes} does not hold {list(shape)} codes of {scheme.element}.")
    if adapt_scale is None:
        require_shape(scale, accepted_shapes(grid), f"{scheme} on {list(shape)}")
    exponents = scale.dtype == "uint8" and scheme.scale == FLOAT32
    if scale.dtype not in _scale_dtypes(grids_of(scheme)["scale"].dtype):
        raise ValueError(f"{scale} cannot hold the {scheme.scale} scales of {scheme}.")
    grids = dict(others or {})
    for role, tensor in grids.items():
        own = grids_of(scheme)[role]
        require_shape(tensor, [own.shape(shape)], f"{scheme} on {list(shape)}")
        if tensor.dtype not in (own.dtype.name, "uint8" if own.dtype.bits == 8 else None):
            raise ValueError(f"{tensor} cannot hold the {own.dtype} {role} of {scheme}.")
    for factor in factors.values():
        if grids:
            raise ValueError(f"{factor} is a global scale, which {scheme} does not have.")
        if math.prod(factor.shape) != 1 or factor.dtype not in _WIDE:
            raise ValueError(f"{factor} is a global scale, so it must be one float.")

    def read() -> Quantized:
        data, scales = codes.raw().reshape(stored), scale.read()
        scales = scales.view(E8M0.name) if exponents else scales
        data, scales = (adapt_codes or np.asarray)(data), (adapt_scale or np.asarray)(scales)
        numbers = {key: factor.read() for key, factor in factors.items()}
        arrays = {role: tensor.read() for role, tensor in grids.items()}
        return from_stored(
            data, {"scale": scales.reshape(grid), **arrays}, scheme, shape, **numbers
        )

    return Weight(name, shape, scheme, (codes, scale, *grids.values(), *factors.values()), read)


def _scale_dtypes(fmt: DType) -> tuple[str, ...]:
    """The dtypes that may store scales of `fmt`. uint8 holds its codes, or for float32 e8m0."""
    if fmt == FLOAT32:
        return (*_WIDE, E8M0.name, "uint8")
    return (fmt.name, "uint8") if fmt.bits == 8 else (fmt.name,)
