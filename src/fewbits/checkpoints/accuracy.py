"""The error of a narrow tensor, found without expanding it whole."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits.ops.cast import cast
from fewbits.ops.quantize import dequantize
from fewbits.quantized import Quantized

_STRIP = 1 << 18  # values


def _float64(x: NDArray[Any] | Quantized) -> Any:
    return dequantize(x, "float64") if isinstance(x, Quantized) else cast(x, "float64")


def squares(approximate: NDArray[Any] | Quantized, exact: NDArray[Any]) -> NDArray[np.float64]:
    """The sums of squares of the error and of the exact values."""
    sums, step = np.zeros(2), max(1, _STRIP // max(1, exact.shape[-1]))
    for index in np.ndindex(exact.shape[:-2]):
        for start in range(0, exact.shape[-2], step):
            a, b = (_float64(x[(*index, slice(start, start + step))]) for x in (approximate, exact))
            with np.errstate(all="ignore"):
                a -= b
                sums += np.einsum("ij,ij", a, a), np.einsum("ij,ij", b, b)
    return sums


def relative(sums: NDArray[np.float64]) -> float:
    """The relative RMS error, which is NaN if any value is not finite."""
    return math.sqrt(float(sums[0]) / float(sums[1])) if sums[1] else 0.0
