"""Transposing, concatenating and stacking `Quantized` matrices in host memory. No value changes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fewbits.arrays.quantized import Quantized, moved, with_arrays
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import block_shape, turned


def transposed(q: Quantized) -> Quantized:
    """Its blocks turn with it."""
    q, old = moved(q, "numpy", "cpu"), q.scheme
    bits, codes = Bits(old.element.bits), q.data.view(np.uint8)
    data = codes.T.copy() if bits.bits == 8 else bits.pack(bits.unpack(codes, q.shape[1]).T)
    return with_arrays(q, data, q.scale.T.copy(), turned(old), q.shape[::-1])


def concatenated(matrices: Sequence[Quantized]) -> Quantized | None:
    """One below the other. None if they differ in a factor, or a block would straddle two."""
    first, *_ = matrices = [moved(q, "numpy", "cpu") for q in matrices]
    if len(matrices) == 1:
        return first
    height = block_shape(first.scheme, 2)[0]
    shared = {(q.scheme, q.global_scale, q.global_divisor) for q in matrices}
    if len(shared) > 1 or any(q.shape[0] % height for q in matrices[:-1]):
        return None
    data, scales = (
        np.concatenate(x) for x in zip(*((q.data, q.scale) for q in matrices), strict=True)
    )
    return with_arrays(first, data, scales, shape=(len(data), first.shape[1]))


def stacked(matrices: Sequence[Quantized]) -> Quantized | None:
    """None if they differ in a factor that a stack has only one of."""
    first, *_ = matrices = [moved(q, "numpy", "cpu") for q in matrices]
    scales, is_single = np.stack([q.scale for q in matrices]), first.scheme.block is None
    shared = {
        (q.scheme, q.global_scale, q.global_divisor, is_single and q.scale.item()) for q in matrices
    }
    if len(shared) > 1:
        return None
    data = np.stack([q.data for q in matrices])
    return with_arrays(
        first, data, scales[:1] if is_single else scales, shape=(len(data), *first.shape)
    )
