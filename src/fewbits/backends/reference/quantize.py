"""Quantization."""

from __future__ import annotations

import numpy as np

from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.cast import cast
from fewbits.backends.reference.numbers import Values
from fewbits.formats.dtypes import Format, working_format
from fewbits.formats.elements import as_format
from fewbits.formats.rounding import Rounding
from fewbits.formats.schemes import ScaleRule
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Quantize


def _per_block(call: Quantize, magnitudes: Values) -> Values:
    """The maximum of each block."""
    if not magnitudes.size:
        return np.zeros(call.scales.grid.shape, magnitudes.dtype)
    for axis, block in enumerate(call.scales.block):
        magnitudes = np.maximum.reduceat(magnitudes, range(0, magnitudes.shape[axis], block), axis)
    return magnitudes


def _power_of_two(absmax: Values, element: Format, rule: ScaleRule) -> Values:
    fraction, exponent = np.frexp(absmax)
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
    magnitudes = np.abs(numbers.values_of(source.numpy(), call.source.dtype).astype(np.float64))
    absmax = _per_block(call, np.where(np.isfinite(magnitudes), magnitudes, 0))
    if call.global_fit and absmax.any():
        top, lowest, highest, _ = call.global_fit
        slots["factor"] = float(np.float32(np.clip(absmax.max() / top, lowest, highest)))
    fmt, (top, lowest, highest, blank) = call.scales.format, call.fit
    if call.given:
        scales = numbers.values_of(grid.numpy(call.scales.grid), fmt)
    else:
        work = np.dtype(working_format(call.source.dtype).name).type
        scales = absmax.astype(work) / (work(top) * work(slots["factor"]))
        if call.rule:
            scales = _power_of_two(absmax, as_format(call.element), call.rule)
        scales = np.where(absmax > 0, np.clip(scales.astype(np.float64), lowest, highest), blank)
    if not call.element.has_nan:
        scales = np.where(_per_block(call, ~np.isfinite(magnitudes)), np.nan, scales)
    codes = numbers.narrow(scales, fmt, Rounding("nearest", "all"), scales)
    grid.numpy(call.scales.grid)[...] = codes
    cast(call.encode, slots)


KERNEL = kernel(quantize)
