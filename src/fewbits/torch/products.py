"""Products and look-ups of torch tensors with quantized matrices."""

from __future__ import annotations

from typing import TypeAlias

import torch
from torch import Tensor

from fewbits.arrays.quantized import Quantized
from fewbits.ops.convert.interop import to_torch
from fewbits.ops.convert.quantize import dequantize
from fewbits.ops.matmul.pack import Packed
from fewbits.ops.matmul.products import linear, matmul

Piece: TypeAlias = Quantized | Packed
# A matrix is one piece, or several stacked by rows where a file stored them separately.
Matrix: TypeAlias = tuple[Piece, ...]


def autocast(x: Tensor) -> Tensor:
    place = "cpu" if x.is_cpu else x.device.type
    if torch.is_autocast_enabled(place) and x.is_floating_point() and x.itemsize in (2, 4):
        return x.to(torch.get_autocast_dtype(place))
    return x


def project(x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix.T + bias`."""
    if len(matrix) == 1:
        result: Tensor = linear(x, matrix[0], bias)
        return result
    heights = [piece.shape[0] for piece in matrix]
    biases = [None] * len(matrix) if bias is None else torch.split(bias, heights)
    return torch.cat([linear(x, *pair) for pair in zip(matrix, biases, strict=True)], -1)


def combine(x: Tensor, matrix: Matrix) -> Tensor:
    """`x @ matrix`."""
    if len(matrix) == 1:
        result: Tensor = matmul(x, matrix[0])
        return result
    pairs = zip(torch.split(x, [piece.shape[0] for piece in matrix], -1), matrix, strict=True)
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.stack([matmul(*pair, out_dtype=wide) for pair in pairs]).sum(0).to(x.dtype)


def look_up(indices: Tensor, table: Piece, dtype: torch.dtype) -> Tensor:
    rows, (count, width) = indices.reshape(-1).cpu().numpy(), table.shape
    if rows.dtype.kind != "i" or (rows.size and not 0 <= rows.min() <= rows.max() < count):
        raise IndexError(f"embedding: the indices must be integers from 0 to {count - 1}.")
    values: Tensor = to_torch(dequantize(table[rows], dtype))
    return values.reshape(*indices.shape, width)
