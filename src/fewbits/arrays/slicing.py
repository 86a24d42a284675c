"""Indexing codes and their scales together."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fewbits.formats.packing import Bits
from fewbits.formats.schemes import WHOLE, GridFormat, Role, Scheme, grids_of, with_blocks


class QuantizedParts(NamedTuple):
    data: Any  # NumPy's, or an array on a GPU
    grids: dict[Role, Any]
    scheme: Scheme
    shape: tuple[int, ...]


def take(parts: QuantizedParts, key: tuple[Any, ...]) -> QuantizedParts:
    """Index codes and grids together. The last axis takes only a slice. No value changes."""
    data, grids, scheme, shape = parts
    *leading, last = _without_ellipsis(key, len(shape))
    formats = grids_of(scheme)
    *_, longest = formats.values()
    length, stored = _columns(last, scheme, longest.extents(1)[0], shape[-1])
    data = _pick(data, leading, stored)
    height = longest.extents(len(shape))[-2] if len(shape) > 1 and scheme.block else 1
    cuts_blocks = height > 1 and _whole_blocks(leading[-1], shape[-2], height) is None
    if cuts_blocks and scheme.super_block:
        raise IndexError(
            f"Quantized: the rows are indexed by {leading[-1]!r}, but in {scheme} they take only a "
            f"slice of step 1 that starts at a multiple of {height}."
        )

    def of_grid(grid: Any, own: GridFormat) -> Any:
        if own.block is None:
            return grid.reshape((1,) * data.ndim)
        tall, wide = (1, *own.extents(len(shape)))[-2:]
        blocks = _whole_blocks(last, shape[-1], wide)
        assert blocks is not None
        if tall == 1:
            return _pick(grid, leading, blocks)
        if not cuts_blocks:
            return _pick(grid, [*leading[:-1], _whole_blocks(leading[-1], shape[-2], tall)], blocks)
        # The rows are taken out of their blocks, so each gets a copy of its entries.
        lines = np.arange(math.prod(grid.shape[:-1])).reshape(grid.shape[:-1])
        line = lines[..., np.arange(shape[-2]) // tall][tuple(leading)]
        return _pick(grid.reshape(lines.size, grid.shape[-1]), [line], blocks)

    grids = {role: of_grid(grid, formats[role]) for role, grid in grids.items()}
    if cuts_blocks and scheme.block:
        scheme = with_blocks(scheme, (1, scheme.block[1]))
    return QuantizedParts(data, grids, scheme, (*data.shape[:-1], length))


def require_whole_rows(key: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    last = _without_ellipsis(key, len(shape))[-1]
    if not isinstance(last, slice) or last.indices(shape[-1]) != (0, shape[-1], 1):
        raise IndexError(
            f"Quantized: the last axis is indexed by {last!r}, but its columns are stored in "
            "another order. Index the result of dequantize() instead."
        )


def _pick(array: Any, leading: list[Any], last: slice) -> Any:
    """NumPy's `array[*leading, last]`, also for libraries that read some indices differently."""
    if isinstance(array, np.ndarray) or all(map(_is_plain, (*leading, last))):
        return array[(*leading, last)]
    axes = np.indices(array.shape[:-1], sparse=True)
    rows = [np.broadcast_to(axis[..., None], (*array.shape[:-1], 1)) for axis in axes]
    rows = [np.array(row[(*leading, slice(None))]) for row in rows]
    if _is_plain(last):
        return array[(*(row[..., 0] for row in rows), last)]
    return array[(*rows, np.arange(*last.indices(array.shape[-1])))]


def _is_plain(item: object) -> bool:
    if isinstance(item, slice):
        return item.step is None or item.step > 0
    return type(item) is int or isinstance(item, np.integer) or item is None or item is ...


def _without_ellipsis(key: tuple[Any, ...], rank: int) -> list[Any]:
    """`key` with its ellipsis, written or implied, expanded into slices."""
    items = [np.asarray(item) if isinstance(item, list) and item else item for item in key]
    indices = (item for item in items if item is not None and item is not ...)
    axes = sum(np.ndim(item) if np.asarray(item).dtype == bool else 1 for item in indices)
    if axes > rank or not rank:
        raise IndexError(f"Quantized: too many indices for an array of {rank} axes.")
    at, *others = [i for i, item in enumerate(items) if item is ...] or [len(items)]
    if others:
        raise IndexError("Quantized: an index can have only one ellipsis.")
    # An ellipsis of no axes is kept between index arrays: in NumPy it changes what they mean.
    filling: list[Any] = [slice(None)] * (rank - axes) or ([...] if 0 < at < len(items) - 2 else [])
    return [*items[:at], *filling, *items[at + 1 :]]


def _whole_blocks(item: object, length: int, block: int) -> slice | None:
    """The blocks that `item` covers, or None unless it is a slice that cuts only its last one."""
    if not isinstance(item, slice):
        return None
    if block == WHOLE:
        return slice(None)
    start, stop, step = item.indices(length)
    if not range(start, stop, step):
        return slice(0)
    return slice(start // block, -(-stop // block)) if step == 1 and start % block == 0 else None


def _columns(item: object, scheme: Scheme, block: int, length: int) -> tuple[int, slice]:
    """The new length of the last axis, and its slice of the data. No `block` may be cut."""
    bits = scheme.element.bits
    if _whole_blocks(item, length, block) is not None and isinstance(item, slice):
        start, stop, step = item.indices(length)
        count = len(range(start, stop, step))
        if bits == 8 or not count:
            return count, item if count else slice(0)
        if step == 1 and start * bits % 8 == 0:
            return count, slice(start * bits // 8, *Bits(bits).storage_shape((stop,)))
    grain = math.lcm(Bits(bits).codes_per(8), 1 if block == WHOLE else block)
    needs = f" of step 1 that starts at a multiple of {grain}" if grain > 1 else ""
    raise IndexError(
        f"Quantized: the last axis is indexed by {item!r}, but in {scheme} it takes only a "
        f"slice{needs}. Index the result of dequantize() instead."
    )
