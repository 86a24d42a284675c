"""Transposing, concatenating and stacking `Quantized` matrices in host memory. No value changes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fewbits.arrays.quantized import Quantized, moved, with_arrays
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import block_shape, turned


def transposed(q: Quantized) -> Quantized:
    """The transpose of a matrix, with its blocks and its scale grid transposed too."""
    q = moved(q, "numpy", "cpu")
    bits, codes = Bits(q.scheme.element.bits), q.data.view(np.uint8)
    data = codes.T.copy() if bits.bits == 8 else bits.pack(bits.unpack(codes, q.shape[1]).T)
    return with_arrays(q, data, q.scale.T.copy(), turned(q.scheme), q.shape[::-1])


def concatenated(matrices: Sequence[Quantized]) -> Quantized | None:
    """Join by rows. None if schemes or global factors differ, or a block would span a seam."""
    first, *_ = matrices = [moved(q, "numpy", "cpu") for q in matrices]
    if len(matrices) == 1:
        return first
    height = block_shape(first.scheme, 2)[0]
    shared = {(q.scheme, q.global_scale, q.global_divisor) for q in matrices}
    if len(shared) > 1 or any(q.shape[0] % height for q in matrices[:-1]):
        return None
    data = np.concatenate([q.data for q in matrices])
    scales = np.concatenate([q.scale for q in matrices])
    return with_arrays(first, data, scales, shape=(len(data), first.shape[1]))


def stacked(matrices: Sequence[Quantized]) -> Quantized | None:
    """Stack along a new axis. None if schemes, global factors or per-tensor scales differ."""
    first, *_ = matrices = [moved(q, "numpy", "cpu") for q in matrices]
    is_per_tensor = first.scheme.block is None
    if len({(q.scheme, q.global_scale, q.global_divisor) for q in matrices}) > 1:
        return None
    if is_per_tensor and len({q.scale.item() for q in matrices}) > 1:
        return None
    data, scales = np.stack([q.data for q in matrices]), np.stack([q.scale for q in matrices])
    scales = scales[:1] if is_per_tensor else scales
    return with_arrays(first, data, scales, shape=(len(data), *first.shape))
