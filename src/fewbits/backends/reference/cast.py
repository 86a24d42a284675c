"""Casts, scaled or not."""

from __future__ import annotations

import numpy as np

from fewbits.arrays.operands import as_bytes
from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.numbers import Values
from fewbits.formats.dtypes import working_format
from fewbits.formats.packing import Bits
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Cast

_CHUNK = 1 << 16


def cast(call: Cast, slots: Slots) -> bool:
    source, out = slots["source"], slots["out"]
    if not call.source.size:
        return False
    shape = call.source.shape or (1,)
    stored = as_bytes(call.source) if call.sub_byte_source else call.source
    array = np.atleast_1d(source.numpy(stored))
    if call.sub_byte_source:
        array = Bits(call.source.dtype.bits).unpack(array, shape[-1])
    result = np.empty(shape, np.uint8) if call.sub_byte_out else np.atleast_1d(out.numpy(call.out))
    lost = False
    for start in range(0, array.size, _CHUNK):
        index = np.arange(start, min(start + _CHUNK, array.size))
        where = np.unravel_index(index, shape)
        values = numbers.values_of(array[where], call.source.dtype)
        if call.scales:
            blocks = tuple(i // n for i, n in zip(where, call.scales.block or (1,), strict=True))
            codes = np.atleast_1d(slots["grid"].numpy(call.scales.grid))[blocks]
            globals = slots["factor"], 1.0 if call.divide else slots["divisor"]
            values = _scaled(call, values, numbers.scales_of(codes, call.scales.format, globals))
        rounding = call.rounding
        random = numbers.noise(index, slots["key"]) if rounding.mode == "stochastic" else index
        lost |= numbers.loses_nan(values, call.via or call.out.dtype)
        if call.via and call.store:
            values, rounding = numbers.round_to(values, call.via, rounding, random), call.store
            lost |= numbers.loses_nan(values, call.out.dtype)
        result[where] = numbers.narrow(values, call.out.dtype, rounding, random).view(result.dtype)
    if call.sub_byte_out:
        np.atleast_1d(out.numpy(as_bytes(call.out)))[...] = Bits(call.out.dtype.bits).pack(result)
    return lost


def _scaled(call: Cast, values: Values, scales: Values) -> Values:
    work = working_format(call.source.dtype)
    values, scales = values.astype(work.name), scales.astype(work.name)
    if not call.divide:
        return (values * scales).astype(np.float64)
    quotient = values / scales
    finite = np.clip(quotient, -work.max, work.max)
    return np.where(np.isinf(values), quotient, finite).astype(np.float64)


KERNEL = kernel(cast)
