"""Transposing, concatenating and stacking `Quantized` matrices in host memory. No value changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.adopting import checked_order
from fewbits.arrays.quantized import Quantized, grids_in, moved, with_arrays, with_order
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import grids_of, turned


def _are_alike(matrices: Sequence[Quantized]) -> bool:
    """Whether they have the same scheme, global factors and order of columns."""
    orders = {None if q.order is None else q.order.tobytes() for q in matrices}
    return len(orders) == len({(q.scheme, q.global_scale, q.global_divisor) for q in matrices}) == 1


def transposed(q: Quantized) -> Quantized:
    """The transpose of a matrix, with its blocks and its scale grid transposed too."""
    assert q.order is None
    q = moved(q, "numpy", "cpu")
    bits, codes = Bits(q.scheme.element.bits), q.data.view(np.uint8)
    data = codes.T.copy() if bits.bits == 8 else bits.pack(bits.unpack(codes, q.shape[1]).T)
    grids = {role: grid.T.copy() for role, grid in grids_in(q).items()}
    return with_arrays(q, data, grids, turned(q.scheme), q.shape[::-1])


def with_columns(q: Quantized, columns: NDArray[Any]) -> Quantized | None:
    """`q[..., columns]`, as an order of the same codes. None unless each column comes once."""
    if not np.array_equal(np.sort(columns), np.arange(q.shape[-1])):
        return None
    places = np.argsort(columns)
    return with_order(q, checked_order(places if q.order is None else places[q.order], q.shape))


def concatenated(matrices: Sequence[Quantized]) -> Quantized | None:
    """Join by rows. None if they are not alike, or a block would span a seam."""
    first, *_ = matrices = [moved(q, "numpy", "cpu") for q in matrices]
    if len(matrices) == 1:
        return first
    height = max(grid.extents(2)[0] for grid in grids_of(first.scheme).values())
    if not _are_alike(matrices) or any(q.shape[0] % height for q in matrices[:-1]):
        return None
    data = np.concatenate([q.data for q in matrices])
    grids = {
        role: np.concatenate([grids_in(q)[role] for q in matrices]) for role in grids_in(first)
    }
    return with_arrays(first, data, grids, shape=(len(data), first.shape[1]))


def stacked(matrices: Sequence[Quantized]) -> Quantized | None:
    """Stack along a new axis. None if they are not alike, or per-tensor scales differ."""
    first, *_ = matrices = [moved(q, "numpy", "cpu") for q in matrices]
    if not _are_alike(matrices):
        return None
    grids = {role: np.stack([grids_in(q)[role] for q in matrices]) for role in grids_in(first)}
    if first.scheme.block is None:
        if any((grid != grid[:1]).any() for grid in grids.values()):
            return None
        grids = {role: grid[:1] for role, grid in grids.items()}
    data = np.stack([q.data for q in matrices])
    return with_arrays(first, data, grids, shape=(len(data), *first.shape))
