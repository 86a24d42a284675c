"""The safetensors format: eight bytes of length, a JSON header, and the tensors' bytes.

The safetensors library neither maps a file for NumPy, nor loads its 8-bit floats, nor writes one
tensor at a time.
"""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits.checkpoints.settings import MAX_JSON_BYTES, Settings, brief
from fewbits.formats.dtypes import E2M1
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits

FP4 = E2M1.name
DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": FP4,
}
WRITABLE = {name: tag for tag, name in DTYPES.items() if name != FP4}
_MAX_RANK = 32


class Stored(NamedTuple):
    """A tensor as it lies in a mapped file."""

    name: str
    dtype: str
    shape: Shape
    memory: mmap.mmap
    offset: int

    @property
    def nbytes(self) -> int:
        return _size(self.dtype, self.shape)

    def raw(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.memory, np.uint8, self.nbytes, self.offset)

    def read(self) -> NDArray[Any]:
        """A view of the file. Only plain fp4 is copied, since NumPy gives each value a byte."""
        stored = Bits(4).unpack(self.raw(), 2 * self.nbytes) if self.dtype == FP4 else self.raw()
        return stored.view(self.dtype).reshape(self.shape)

    def __str__(self) -> str:
        return f"tensor {brief(self.name)} ({self.dtype}, {list(self.shape)})"


def _size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) // 2 if dtype == FP4 else math.prod(shape) * np.dtype(dtype).itemsize


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{brief(key)} appears twice")
        found[key] = value
    return found


def refuse_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        if file.read(16) == b"version https://":
            raise ValueError(f"{path} is a Git LFS pointer, not the weights. Run git lfs pull.")


def mapped(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        try:  # copy on write, so that the arrays are writable, as torch needs
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:  # which the system may refuse for a file larger than its memory
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def refuse_overlaps(path: Path, tensors: Iterable[Stored]) -> None:
    for first, second in pairwise(sorted((t for t in tensors if t.nbytes), key=lambda t: t.offset)):
        if first.offset + first.nbytes > second.offset:
            raise ValueError(f"{path}: {first} and {second} have offsets that overlap.")


def _header_size(path: Path, start: bytes, file_size: int) -> int:
    size = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{":
        if start.startswith((b"PK\x03\x04", b"\x80")) and file_size > 8:
            raise ValueError(
                f"{path} is a pickle, which could run any code, so it is not read. "
                "Convert it to safetensors."
            )
        refuse_pointer(path)
    if start[8:].lstrip()[:1] not in (b"{", b""):
        raise ValueError(f"{path} is not a safetensors file: it has no JSON header.")
    if size > MAX_JSON_BYTES:
        raise ValueError(f"{path} has a header of {size:,} bytes. The limit is {MAX_JSON_BYTES:,}.")
    if 8 + size > file_size:
        raise ValueError(
            f"{path} is truncated: it has {file_size:,} bytes, and ends in its header."
        )
    return size


def _stored(name: str, entry: Settings, memory: mmap.mmap, data_start: int) -> Stored:
    dtype, shape = DTYPES.get(entry.get("dtype", "")), entry.sizes("shape")
    if dtype is None:
        raise entry.refuse("dtype", f"one of {', '.join(DTYPES)}")
    huge = len(shape) > _MAX_RANK or math.prod(filter(None, shape)) >= 2**56
    if huge or entry.raw.get("shape") is None or (dtype == FP4 and math.prod(shape) % 2):
        raise entry.refuse("shape", "that of an array of whole bytes")
    offsets, room = entry.sizes("data_offsets"), len(memory) - data_start
    if len(offsets) == 2 and max(offsets) > room:
        raise ValueError(
            f"{entry.where} has offsets {list(offsets)}, outside the file's {room:,} bytes of "
            "data. The file is truncated or damaged."
        )
    if len(offsets) != 2 or offsets[1] - offsets[0] != _size(dtype, shape):
        raise entry.refuse("data_offsets", f"{_size(dtype, shape):,} bytes apart")
    return Stored(name, dtype, shape, memory, data_start + offsets[0])


def read(path: Path) -> tuple[list[Stored], dict[str, str]]:
    """Map a file, and check its header. Returns its tensors and its metadata."""
    with open(path, "rb") as file:
        size = _header_size(path, file.read(32), os.fstat(file.fileno()).st_size)
    memory = mapped(path)
    header = Settings.parse(memory[8 : 8 + size], f"{path}: the header", object_pairs_hook=_unique)
    notes = header.section("__metadata__")
    tensors = [
        _stored(name, Settings(entry, f"{path}: tensor {brief(name)}"), memory, 8 + size)
        for name, entry in header.raw.items()
        if name != "__metadata__"
    ]
    refuse_overlaps(path, tensors)
    return tensors, {key: notes.get(key, "") for key in notes.raw}


def write(
    path: Path,
    outlines: Mapping[str, tuple[str, Shape]],
    metadata: Mapping[str, str],
    tensors: Iterable[tuple[str, NDArray[Any]]],
) -> None:
    """Write a file. `outlines` gives each dtype and shape, so `tensors` can come one at a time."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    # The widest come first, so that every tensor is aligned.
    for name in sorted(outlines, key=lambda name: -np.dtype(outlines[name][0]).itemsize):
        (dtype, shape), start = outlines[name], end
        end += _size(dtype, shape)
        header[name] = {"dtype": WRITABLE[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"the header would be over the limit of {MAX_JSON_BYTES:,} bytes.")
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, array in tensors:
            if (array.dtype.name, array.shape) != outlines.get(name):
                raise ValueError(f"tensor {brief(name)} changed while it was being saved.")
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            del array  # before the next one is made
