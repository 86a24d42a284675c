"""Transposing, concatenating and stacking `Quantized` matrices in host memory. No value changes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fewbits.arrays.quantized import Quantized, grids_in, moved, with_arrays
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import grids_of, turned


def transposed(q: Quantized) -> Quantized:
    """The transpose of a matrix, with its blocks and its scale grid transposed too."""
    q = moved(q, "numpy", "cpu")
    bits, codes = Bits(q.scheme.element.bits), q.data.view(np.uint8)
    data = codes.T.copy() if bits.bits == 8 else bits.pack(bits.unpack(codes, q.shape[1]).T)
    grids = {role: grid.T.copy() for role, grid in grids_in(q).items()}
    return with_arrays(q, data, grids, turned(q.scheme), q.shape[::-1])


def concatenated(matrices: Sequence[Quantized]) -> Quantized | None:
    """Join by rows. None if schemes or global factors differ, or a block would span a seam."""
    first, *_ = matrices = [moved(q, "numpy", "cpu") for q in matrices]
    if len(matrices) == 1:
        return first
    height = max(grid.extents(2)[0] for grid in grids_of(first.scheme).values())
    shared = {(q.scheme, q.global_scale, q.global_divisor) for q in matrices}
    if len(shared) > 1 or any(q.shape[0] % height for q in matrices[:-1]):
        return None
    data = np.concatenate([q.data for q in matrices])
    grids = {
        role: np.concatenate([grids_in(q)[role] for q in matrices]) for role in grids_in(first)
    }
    return with_arrays(first, data, grids, shape=(len(data), first.shape[1]))


def stacked(matrices: Sequence[Quantized]) -> Quantized | None:
    """Stack along a new axis. None if schemes, global factors or per-tensor scales differ."""
    first, *_ = matrices = [moved(q, "numpy", "cpu") for q in matrices]
    if len({(q.scheme, q.global_scale, q.global_divisor) for q in matrices}) > 1:
        return None
    grids = {role: np.stack([grids_in(q)[role] for q in matrices]) for role in grids_in(first)}
    if first.scheme.block is None:
        if any((grid != grid[:1]).any() for grid in grids.values()):
            return None
        grids = {role: grid[:1] for role, grid in grids.items()}
    data = np.stack([q.data for q in matrices])
    return with_arrays(first, data, grids, shape=(len(data), *first.shape))
