"""The products, look-ups and attention that a packed model runs on torch tensors."""

from __future__ import annotations

from typing import TypeAlias

import torch
from torch import Tensor

from fewbits.arrays.quantized import Quantized
from fewbits.ops.attention import attention
from fewbits.ops.convert.interop import to_torch
from fewbits.ops.convert.quantize import dequantize
from fewbits.ops.matmul.pack import Packed
from fewbits.ops.matmul.products import linear, matmul
from fewbits.torch.fusion.active import recorded

Piece: TypeAlias = Quantized | Packed
# A matrix is one piece, or several stacked by rows where a file stored them separately.
Matrix: TypeAlias = tuple[Piece, ...]


def autocast(x: Tensor) -> Tensor:
    place = "cpu" if x.is_cpu else x.device.type
    if torch.is_autocast_enabled(place) and x.is_floating_point() and x.itemsize in (2, 4):
        return x.to(torch.get_autocast_dtype(place))
    return x


@recorded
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


@recorded
def look_up(indices: Tensor, table: Piece, dtype: torch.dtype) -> Tensor:
    rows, (count, width) = indices.reshape(-1).cpu().numpy(), table.shape
    if rows.dtype.kind != "i" or (rows.size and not 0 <= rows.min() <= rows.max() < count):
        raise IndexError(f"embedding: the indices must be integers from 0 to {count - 1}.")
    values: Tensor = to_torch(dequantize(table[rows], dtype))
    return values.reshape(*indices.shape, width)


@recorded
def routed(x: Tensor, stack: Tensor, choices: Tensor) -> Tensor:
    """`x[t, j] @ stack[choices[t, j]].T`, where `x` may have one row for all of a token's choices.

    A fused step has a kernel for it. This loop serves the stacks that the kernel does not take.
    """
    rows, result = x.expand(*choices.shape, -1), x.new_empty((*choices.shape, stack.shape[1]))
    for expert in sorted(set(choices.flatten().tolist())):
        result[choices == expert] = torch.nn.functional.linear(
            rows[choices == expert], stack[expert]
        )
    return result


@recorded
def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    result: Tensor = attention(q, k, v, mask=mask, causal=is_causal and "top_left", scale=scale)
    return result
