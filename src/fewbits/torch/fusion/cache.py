"""Keys and values that grow in place.

transformers' dynamic cache copies all that it holds for every token. A fused step moves each of its
layers into a *room*: address space for many tokens, of which only the part in use takes memory.

    one head    |        kept        | new |                                  |
                start                stop                                  capacity

The layer is still an instance of its class. Asked for its `keys` or `values`, it moves out again,
so that they are ordinary tensors, and any code that knows the class works on it.
"""

from __future__ import annotations

import math
import mmap
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fewbits.arrays.buffers import as_integers
from fewbits.arrays.quantized import from_stored, grids_in
from fewbits.formats.schemes import Scheme
from fewbits.ops.convert.quantize import dequantize, quantize

_MOST_TOKENS, _MOST_BYTES = 1 << 17, 1 << 27  # that one array reserves, until it needs more


class Form(NamedTuple):
    """What a token's keys or values are like."""

    heads: int
    width: int
    dtype: torch.dtype
    scheme: Scheme | None

    def parts(self, x: Tensor) -> list[Tensor]:
        """The arrays that store `x`: itself, or its codes and grids as integers."""
        if self.scheme is None:
            return [x]
        q = quantize(x, self.scheme)
        return [as_integers(part) for part in (q.data, *grids_in(q).values())]

    def values(self, *parts: Tensor) -> Tensor:
        if self.scheme is None:
            return parts[0].clone(memory_format=torch.contiguous_format)
        like = quantize(torch.zeros(1, self.width), self.scheme)
        pairs = zip(grids_in(like).items(), parts[1:], strict=True)
        grids = {role: part.view(grid.dtype) for (role, grid), part in pairs}
        shape = (*parts[0].shape[:-1], self.width)
        q = from_stored(parts[0].view(like.data.dtype), grids, self.scheme, shape)
        result: Tensor = dequantize(q, self.dtype)
        return result


@cache
def _rows_of(form: Form) -> list[Tensor]:
    return form.parts(torch.zeros(1, form.width, dtype=form.dtype))


def _reserved(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    pages = mmap.mmap(-1, max(math.prod(shape), 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # or else each head's first token would take 2 MB
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=dtype).view(shape)


class Extent(NamedTuple):
    batch: int
    capacity: int
    start: int
    stop: int


def capacity_for(tokens: int, batch: int, forms: list[Form], window: int | None) -> int:
    """A sliding window gets little more than it needs, so that it soon drops what it has passed."""
    row = batch * max(form.heads * form.width * form.dtype.itemsize for form in forms)
    ample = min(_MOST_TOKENS, _MOST_BYTES // row, 2 * window if window else _MOST_TOKENS)
    return ample if tokens <= ample else 1 << tokens.bit_length()


def _moved_out(name: str) -> Any:
    def get(layer: Roomy) -> Any:
        return getattr(layer.move_out(), name)

    return property(get, lambda layer, x: setattr(layer.move_out(), name, x))


class Roomy(DynamicLayer):
    """A layer in a room. `parts` has the arrays of the keys, and then those of the values."""

    plain_class = DynamicLayer
    forms: tuple[Form, Form]
    parts: list[Tensor]
    extent: Extent
    keys, values = _moved_out("keys"), _moved_out("values")

    def kept(self) -> list[Tensor]:
        return [part[:, :, self.extent.start : self.extent.stop] for part in self.parts]

    def fill(self, kept: list[Tensor], batch: int, capacity: int) -> None:
        """Take a new room, which starts with these rows."""
        rows = [(form.heads, row) for form in self.forms for row in _rows_of(form)]
        parts = [_reserved((batch, n, capacity, row.shape[1]), row.dtype) for n, row in rows]
        for part, old in zip(parts, kept, strict=False):
            part[:, :, : old.shape[2]] = old
        self.parts, self.extent = parts, Extent(batch, capacity, 0, kept[0].shape[2] if kept else 0)

    def _as_plain(self) -> dict[str, Any]:
        own = {k: x for k, x in vars(self).items() if k not in ("forms", "parts", "extent")}
        kept, half = self.kept(), len(self.parts) // 2
        if not self.is_initialized:
            return own | {"keys": None, "values": None}
        keys, values = self.forms[0].values(*kept[:half]), self.forms[1].values(*kept[half:])
        return own | {"keys": keys, "values": values}

    def move_out(self) -> Any:
        self.__dict__, self.__class__ = self._as_plain(), self.plain_class
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds transformers' own layer."""
        return object.__new__, (self.plain_class,), self._as_plain()

    def __deepcopy__(self, memo: dict[int, Any]) -> Roomy:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        twin.fill(self.kept(), *self.extent[:2])
        return twin

    def get_seq_length(self) -> int:
        return self.extent.stop - self.extent.start

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0 or self.is_sliding:
            self.move_out().crop(tokens_to_remove)
            return
        stop = max(self.extent.stop + int(tokens_to_remove), self.extent.start)
        self.extent = self.extent._replace(stop=stop)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if beam_idx.shape != (self.extent.batch,):
            self.move_out().reorder_cache(beam_idx)
            return
        for part in self.kept():
            part.copy_(part.index_select(0, beam_idx))


class RoomySliding(Roomy, DynamicSlidingWindowLayer):
    plain_class = DynamicSlidingWindowLayer
    get_seq_length = DynamicSlidingWindowLayer.get_seq_length


ROOMY = {kind.plain_class: kind for kind in (Roomy, RoomySliding)}


def move_in(layer: Any, forms: tuple[Form, Form], batch: int, capacity: int) -> None:
    """Give one of transformers' layers a room, with a copy of what it holds."""
    held = (layer.keys, layer.values) if layer.get_seq_length() else ()
    kept = [part for form, x in zip(forms, held, strict=False) for part in form.parts(x)]
    roomy = object.__new__(ROOMY[type(layer)])
    roomy.__dict__.update({k: x for k, x in vars(layer).items() if k not in ("keys", "values")})
    roomy.forms = forms
    roomy.fill(kept, batch, capacity)
    layer.__dict__, layer.__class__ = vars(roomy), type(roomy)
