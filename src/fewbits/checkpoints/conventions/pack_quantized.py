"""compressed-tensors' integers: biased codes in 32-bit words, or plain int8 ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.container import Stored
from fewbits.checkpoints.conventions import integers
from fewbits.checkpoints.conventions.integers import SCALES, rebiased, require, words
from fewbits.checkpoints.source import Parts, Source, Weight, accepted_shapes, require_shape
from fewbits.formats.dtypes import Integer
from fewbits.formats.layout import Shape
from fewbits.formats.schemes import Scheme, grid_shape, with_blocks
from fewbits.ops.convert.shuffle import Bytes, pack_codes, unpack_codes

FORMAT = "pack-quantized"
SHORTEST_GROUP = 32  # that vLLM has a kernel for


def holds(scheme: Scheme) -> bool:
    """Whether the format has the scheme: integers, in groups along a row or by whole rows."""
    is_plain = (
        isinstance(scheme.element, Integer) and scheme.element.unit == 1 and not scheme.offset
    )
    is_by_row = scheme.block is not None and scheme.block[0] == 1
    return is_plain and is_by_row and scheme.scale.name in SCALES and not scheme.global_last


def as_written(scheme: Scheme, length: int) -> Scheme:
    """The scheme in which rows of this length are written.

    The format has no short last group. So groups of 128 in a row of 576 become groups of 64, with
    each scale written twice. No value changes.
    """
    size = scheme.block[1] if holds(scheme) and scheme.block else None
    if size and (shorter := math.gcd(size, length)) >= SHORTEST_GROUP:
        return with_blocks(scheme, (1, shorter))
    return scheme


def _repeats(scheme: Scheme, written: Scheme) -> int:
    return (
        (scheme.block[1] or 1) // (written.block[1] or 1) if scheme.block and written.block else 1
    )


def _shape(codes: Stored, stated: Stored | None, bits: int) -> Shape:
    if codes.dtype == "int8" and len(codes.shape) > 1:
        return codes.shape
    shape = (*codes.shape[:-1], *(32 * n // bits for n in codes.shape[-1:]))
    if stated:
        require(stated, ("int64", "int32"), (len(codes.shape),))
        shape = tuple(stated.read().tolist())
    if len(shape) < 2:
        raise ValueError(f"{codes} holds integers, but is not a matrix.")
    require(codes, ("int32",), (*shape[:-1], words(shape[-1], bits)))
    return shape


def _biased(codes: NDArray[np.int8], bits: int) -> Bytes:
    return codes.view(np.uint8) + np.uint8(1 << bits - 1)


def from_parts(
    scheme: Scheme, shape: Shape, codes: Any, scale: Any, zero: Any, groups: Stored | None = None
) -> Quantized:
    """A weight from the arrays that are written for it. Zero points are packed down the columns."""
    bits, is_whole = scheme.element.bits, scale.shape == grid_shape(scheme, shape)
    step = 1 if is_whole else _repeats(scheme, as_written(scheme, shape[-1]))
    if zero is not None:
        if zero.dtype == np.int8:
            zero = _biased(zero, bits).reshape(scale.shape)
        else:
            columns = np.ascontiguousarray(zero.swapaxes(-1, -2)).view(np.uint8)
            zero = unpack_codes(columns, bits, scale.shape[-2]).swapaxes(-1, -2)
        zero = np.ascontiguousarray(zero[..., ::step])
    return integers.quantized(codes.view(np.uint8), scale[..., ::step], zero, scheme, shape, groups)


def weight(
    source: Source, name: str, codes: Stored, scale: Stored, scheme: Scheme, is_ours: bool = False
) -> Weight:
    """Take the other tensors of a weight. If it `is_ours`, its groups may have been shortened."""
    stated, zeros, groups = (
        source.tensors.pop(f"{name}_{x}", None) for x in ("shape", "zero_point", "g_idx")
    )
    bits = scheme.element.bits
    shape = _shape(codes, stated, bits)
    written = as_written(scheme, shape[-1]) if is_ours else scheme
    grid = grid_shape(written, shape)
    require_shape(scale, accepted_shapes(grid), f"{written} on {list(shape)}")
    if scale.dtype != scheme.scale.name:
        raise ValueError(f"{scale} cannot hold the {scheme.scale} scales of {scheme}.")
    if scheme.has_zero_point:
        zeros = zeros or source.take(f"{name}_zero_point", name)
        if zeros.dtype == "int8":
            require_shape(zeros, accepted_shapes(grid), f"{written} on {list(shape)}")
        else:
            require(zeros, ("int32",), (*grid[:-2], words(grid[-2], bits), grid[-1]))
    elif zeros and zeros.raw().any():
        raise ValueError(f"{zeros} is not zero, but its group of the configuration is symmetric.")
    if groups:
        require(groups, ("int32", "int64"), shape[-1:])

    def read() -> Quantized:
        rows, scales = codes.read(), scale.read().reshape(grid)
        zero = zeros.read() if zeros and scheme.has_zero_point else None
        if codes.dtype == "int8":
            if bits == 8 and zero is None and not groups:
                return Quantized(rows, scales, scheme)
            if (rows := _biased(rows, bits)).max(initial=0) >= 2**bits:
                raise ValueError(f"{codes} holds a code that does not fit in {bits} bits.")
            rows = pack_codes(rows, bits)
        return from_parts(scheme, shape, rows, scales, zero, groups)

    return Weight(name, shape, scheme, tuple(filter(None, (codes, scale, zeros, groups))), read)


def _in_words(rows: Bytes) -> NDArray[Any]:
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)]).view(np.int32)


def parts_of(name: str, q: Quantized) -> Parts:
    """The tensors of a matrix whose scheme the format `holds`."""
    bits, (_, length) = q.scheme.element.bits, q.shape
    written = as_written(q.scheme, length)

    def spread(grid: NDArray[Any]) -> NDArray[Any]:
        return grid.repeat(_repeats(q.scheme, written), 1)[:, : grid_shape(written, q.shape)[1]]

    rows = q.data.view(np.uint8)
    rows = rows if q.scheme.has_zero_point else rebiased(rows, bits, length)
    parts = {
        "data": (f"{name}_packed", _in_words(rows)),
        "scale": (f"{name}_scale", spread(q.scale)),
        "shape": (f"{name}_shape", np.array(q.shape, np.int64)),
    }
    if q.zero_point is not None:
        columns = pack_codes(spread(q.zero_point).T, bits)
        parts["zero_point"] = f"{name}_zero_point", _in_words(np.ascontiguousarray(columns)).T
    return parts
