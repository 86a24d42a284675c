"""Quantization."""

from __future__ import annotations

import numpy as np

from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.cast import cast
from fewbits.backends.reference.numbers import Values
from fewbits.formats.dtypes import Format, working_format
from fewbits.formats.rounding import Rounding
from fewbits.formats.schemes import ScaleRule
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Quantize
from fewbits.plan.dispatch import Kernel


def _per_block(call: Quantize, sizes: Values) -> Values:
    """The maximum of each block."""
    if not sizes.size:
        return np.zeros(call.scales.grid.shape, sizes.dtype)
    for axis, block in enumerate(call.scales.block):
        sizes = np.maximum.reduceat(sizes, range(0, sizes.shape[axis], block), axis)
    return sizes


def _power_of_two(peaks: Values, element: Format, rule: ScaleRule) -> Values:
    fraction, exponent = np.frexp(peaks)
    significand, places = 2 * fraction, 2**element.mantissa_bits
    steps_up = {
        "floor": False,
        "ceil": significand > 1,
        "rceil": significand * 2**element.max_exponent > element.max,
        "even": np.rint(significand * places) == 2 * places,
    }[rule]
    return np.asarray(np.ldexp(1.0, exponent - 1 + steps_up - element.max_exponent))


def quantize(call: Quantize, slots: Slots) -> None:
    source, grid = slots["source"], slots["grid"]
    sizes = np.abs(numbers.values_of(source.numpy(), call.source.dtype).astype(np.float64))
    peaks = _per_block(call, np.where(np.isfinite(sizes), sizes, 0))
    if call.global_fit and peaks.any():
        top, lowest, highest = call.global_fit
        slots["factor"] = float(np.float32(np.clip(peaks.max() / top, lowest, highest)))
    fmt, (top, lowest, highest) = call.scales.format, call.fit
    if call.given:
        scales = numbers.values_of(grid.numpy(call.scales.grid), fmt)
    else:
        work = np.dtype(working_format(call.source.dtype).name).type
        scales = peaks.astype(work) / (work(top) * work(slots["factor"]))
        if call.rule:
            scales = _power_of_two(peaks, call.element, call.rule)
        scales = np.where(peaks > 0, np.clip(scales.astype(np.float64), lowest, highest), 1)
    if not call.element.has_nan:
        scales = np.where(_per_block(call, ~np.isfinite(sizes)), np.nan, scales)
    grid.numpy(call.scales.grid)[...] = numbers.narrow(
        scales, fmt, Rounding("nearest", "all"), scales
    )
    cast(call.encode, slots)


KERNEL: Kernel[Quantize] = kernel(quantize)
