"""Matrix products in float64, a strip of each operand at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product

import numpy as np

from fewbits.arrays import Buffer
from fewbits.calls import Activation, Factor, Matmul
from fewbits.dispatch import Kernel
from fewbits.reference import kernel, numbers
from fewbits.reference.numbers import Values
from fewbits.rounding import for_store

_STRIP = 1 << 21  # elements

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_GATES: dict[Activation, Callable[[Values], Values]] = {
    "relu": lambda z: z > 0,
    "gelu": lambda z: _erfc(-z / math.sqrt(2)) / 2,
    "gelu_tanh": lambda z: 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: 1 / (1 + np.exp(-z)),
}


def _codes(factor: Factor, buffer: Buffer) -> Values:
    if factor.panels is None:
        return buffer.numpy(factor.codes)
    rows, columns = factor.codes.shape[-2:]
    if factor.flipped:
        matrix = factor.panels.unpack(buffer.numpy(), columns, rows).T
    else:
        matrix = factor.panels.unpack(buffer.numpy(), rows, columns)
    return np.broadcast_to(matrix, factor.codes.shape)


def _strip(factor: Factor, codes: Values, grid: Buffer | None, rows: slice) -> Values:
    values = numbers.values_of(codes[..., rows, :], factor.codes.dtype).astype(np.float64)
    if factor.scales is None or grid is None:
        return values
    scales, block = grid.numpy(factor.scales.grid), factor.scales.block
    i, j = np.arange(codes.shape[-2])[rows, None], np.arange(codes.shape[-1])
    scaled: Values = values.astype(np.float32) * scales[..., i // block[-2], j // block[-1]]
    return scaled.astype(np.float64)


def matmul(
    call: Matmul,
    a: Buffer,
    a_grid: Buffer | None,
    b: Buffer,
    b_grid: Buffer | None,
    bias: Buffer | None,
    out: Buffer,
    scale: float,
) -> bool:
    result, dtype, lost = out.numpy(call.out), call.out.dtype, False
    a_codes, b_codes = _codes(call.a, a), _codes(call.b, b)
    *batch, m, k = a_codes.shape
    step = max(1, min(1024, _STRIP // max(1, k * math.prod(batch))))
    strips = ([slice(i, i + step) for i in range(0, n, step)] for n in (m, result.shape[-1]))
    for rows, columns in product(*strips):
        left, right = (
            _strip(call.a, a_codes, a_grid, rows),
            _strip(call.b, b_codes, b_grid, columns),
        )
        z = left @ right.swapaxes(-1, -2) * np.array(scale, call.accumulator.name)
        if bias and call.bias:
            z += numbers.values_of(bias.numpy(call.bias)[..., rows, columns], call.bias.dtype)
        if call.activation:
            z = np.where(z == -np.inf, 0, z * _GATES[call.activation](z))
            z += 0.0 if call.activation == "relu" else -0.0  # relu gives +0 for negatives
        lost |= numbers.loses_nan(z, dtype)
        result[..., rows, columns] = numbers.narrow(z, dtype, for_store(dtype), z)
    return lost


KERNEL: Kernel[Matmul] = kernel(matmul)
