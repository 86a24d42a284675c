"""Quantization."""

from __future__ import annotations

import numpy as np

from fewbits.arrays import Buffer
from fewbits.calls import Quantize
from fewbits.dispatch import Kernel
from fewbits.reference import kernel, numbers
from fewbits.reference.cast import cast


def quantize(call: Quantize, source: Buffer, out: Buffer, grid: Buffer, key: int) -> None:
    if not call.given:
        values = numbers.values_of(source.numpy(), call.source.dtype).astype(np.float64)
        peaks = np.where(np.isfinite(values), np.abs(values), 0)
        for axis, block in enumerate(call.scales.block if values.size else ()):
            peaks = np.maximum.reduceat(peaks, range(0, peaks.shape[axis], block), axis)
        scales = np.clip(peaks / call.encode.out.dtype.max, *call.scale_limits)
        grid.numpy()[...] = np.where(peaks > 0, scales, 1) if values.size else 1
    cast(call.encode, source, out, grid, key)


KERNEL: Kernel[Quantize] = kernel(quantize)
