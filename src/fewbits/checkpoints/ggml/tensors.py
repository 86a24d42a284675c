"""The tensors of a GGUF file, or of all the parts of a split one, checked against their sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.quantized import Quantized, blank
from fewbits.checkpoints import container
from fewbits.checkpoints.container import Stored
from fewbits.checkpoints.ggml import blocks, header
from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import Weight
from fewbits.errors import warn
from fewbits.formats.layout import Shape

NAME = "GGUF"
PLAIN = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "bf16": "bfloat16",
}


class Tensor(NamedTuple):
    """A row is whole blocks, so rows are picked and permuted on the file's own bytes."""

    kind: str  # ggml's name for the type, in lower case
    shape: Shape
    stored: Stored  # as bytes: (rows, bytes in each)

    def rows(self, start: int, count: int) -> Tensor:
        """A matrix of some of the rows, counted through all the leading axes."""
        length, offset = self.stored.shape[1], self.stored.offset
        stored = self.stored._replace(shape=(count, length), offset=offset + start * length)
        return Tensor(self.kind, (count, self.shape[-1]), stored)

    def read(self, picks: NDArray[np.intp] | None = None) -> NDArray[Any] | Quantized:
        """The values, with `picks` permuting the first axis."""
        rows = self.stored.read()
        if self.kind in PLAIN:
            values = rows.view(PLAIN[self.kind]).reshape(self.shape)
            return values if picks is None else values[picks]
        return blocks.decode(self.kind, rows if picks is None else rows[picks], self.shape)

    def weight(self, name: str, picks: NDArray[np.intp] | None = None) -> Weight:
        kind = PLAIN.get(self.kind) or blocks.scheme_of(self.kind)
        return Weight(name, self.shape, kind, (self.stored,), lambda: self.read(picks))


def _tensor(path: Path, entry: header.Entry, memory: Any) -> Tensor:
    import gguf

    name, shape, number, offset = entry
    known = {int(each): each for each in gguf.GGMLQuantizationType}.get(number)
    if known is None or (kind := known.name.lower()) not in (*PLAIN, *blocks.READABLE):
        raise ValueError(
            f"{path}: tensor {brief(name)} is of ggml's type {known.name if known else number}, "
            "which is not read."
        )
    values, size = gguf.GGML_QUANT_SIZES[known]
    if shape[-1] % values or not all(shape):
        raise ValueError(
            f"{path}: tensor {brief(name)} has the shape {list(shape)}, whose rows are not whole "
            f"blocks of {known.name}."
        )
    stored = Stored(
        name, "uint8", (math.prod(shape[:-1]), shape[-1] // values * size), memory, offset
    )
    if offset + stored.nbytes > len(memory):
        raise ValueError(
            f"{path} is truncated or damaged: tensor {brief(name)} ends at byte "
            f"{offset + stored.nbytes:,}, and the file has {len(memory):,}."
        )
    return Tensor(kind, shape, stored)


class File:
    """An opened GGUF file. The first of a split file's `paths` holds the metadata."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.path, self.tensors = paths[0], dict[str, Tensor]()
        for path in paths:
            if not header.starts(path):
                container.refuse_pointer(path)
                raise ValueError(f"{path} is not a GGUF file: it does not start with GGUF.")
            metadata, entries = header.read(path, memory := container.mapped(path))
            if path == self.path:
                self.metadata = Settings(metadata, str(path))
            tensors = [_tensor(path, entry, memory) for entry in entries]
            container.refuse_overlaps(path, [tensor.stored for tensor in tensors])
            for tensor in tensors:
                if self.tensors.setdefault(tensor.stored.name, tensor) is not tensor:
                    raise ValueError(f"{path}: tensor {brief(tensor.stored.name)} appears twice.")
        parts = self.metadata.get("split.count", 0) or 1
        count = self.metadata.get("split.tensors.count", len(self.tensors))
        if (parts, count) != (len(paths), len(self.tensors)):
            raise ValueError(
                f"{self.path} belongs to a file of {count} tensors in {parts} parts, but "
                f"{len(self.tensors)} in {len(paths)} were found. The parts need their own names, "
                f"such as model-00001-of-{parts:05}.gguf."
            )
        self._warn_of_widening()

    def _warn_of_widening(self) -> None:
        if widened := [x for x in self.tensors.values() if blocks.is_widened(x.kind)]:
            kinds = ", ".join(sorted({x.kind.upper() for x in widened}))
            before = sum(x.stored.nbytes for x in widened)
            after = sum(blank(x.shape, blocks.scheme_of(x.kind)).nbytes for x in widened)
            warn(
                f"{self.path.name} has {len(widened)} tensors in {kinds}. They are read exactly, "
                f"but into wider codes: {after / 1e6:,.2f} MB of memory in place of "
                f"{before / 1e6:,.2f} MB.",
                UserWarning,
            )
