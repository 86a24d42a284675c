"""Measuring a quantized tensor's error a strip at a time, so that it is never expanded whole."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.buffers import Array
from fewbits.arrays.quantized import Quantized
from fewbits.ops.convert.quantize import dequantize
from fewbits.ops.functions.fuse import fuse

_STRIP = 1 << 20  # values


@fuse
def _squares(approximate: Any, exact: Any) -> Any:
    wide = exact.astype("float64")
    return ((approximate - wide) ** 2).sum(), (wide**2).sum()


def squares(approximate: Array, exact: Array) -> NDArray[np.float64]:
    """The sums of squares of the error and of the exact values."""
    sums = np.zeros(2)
    step = max(1, _STRIP // max(1, exact.shape[-1]))
    for index in np.ndindex(tuple(exact.shape[:-2])):
        for start in range(0, exact.shape[-2], step):
            a, b = (x[(*index, slice(start, start + step))] for x in (approximate, exact))
            a = dequantize(a) if isinstance(a, Quantized) else a
            sums += [x.item() for x in _squares(a, b)]
    return sums


def relative(sums: NDArray[np.float64]) -> float:
    """The relative RMS error, which is NaN if any value is not finite."""
    return math.sqrt(float(sums[0]) / float(sums[1])) if sums[1] else 0.0
