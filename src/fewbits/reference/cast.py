"""Casts, scaled or not."""

from __future__ import annotations

import numpy as np

from fewbits.arrays import Buffer
from fewbits.calls import Cast
from fewbits.dispatch import Kernel
from fewbits.formats import working_format
from fewbits.reference import kernel, numbers
from fewbits.reference.numbers import Values

_CHUNK = 1 << 16


def cast(call: Cast, source: Buffer, out: Buffer, grid: Buffer | None, key: int) -> bool:
    array, result = np.atleast_1d(source.numpy(call.source), out.numpy(call.out))
    lost = False
    for start in range(0, array.size, _CHUNK):
        index = np.arange(start, min(start + _CHUNK, array.size))
        where = np.unravel_index(index, array.shape)
        values = numbers.values_of(array[where], call.source.dtype)
        if call.scales and grid:
            blocks = tuple(i // n for i, n in zip(where, call.scales.block or (1,), strict=True))
            values = _scaled(call, values, np.atleast_1d(grid.numpy(call.scales.grid))[blocks])
        rounding = call.rounding
        random = numbers.noise(index, key) if rounding.mode == "stochastic" else index
        lost |= numbers.loses_nan(values, call.via or call.out.dtype)
        if call.via and call.store:
            values, rounding = numbers.round_to(values, call.via, rounding, random), call.store
            lost |= numbers.loses_nan(values, call.out.dtype)
        result[where] = numbers.narrow(values, call.out.dtype, rounding, random)
    return lost


def _scaled(call: Cast, values: Values, scales: Values) -> Values:
    work = working_format(call.source.dtype)
    values, scales = values.astype(work.name), scales.astype(work.name)
    if not call.divide:
        return (values * scales).astype(np.float64)
    quotient = np.clip(values / scales, -work.max, work.max)
    return np.where(np.isinf(values), values, quotient).astype(np.float64)


KERNEL: Kernel[Cast] = kernel(cast)
