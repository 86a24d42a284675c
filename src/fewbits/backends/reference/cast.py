"""Casts, scaled or not."""

from __future__ import annotations

import numpy as np

from fewbits.arrays.operands import as_bytes
from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.numbers import Affine, Values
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
        rounding = call.rounding
        random = numbers.noise(index, slots["key"]) if rounding.mode == "stochastic" else index
        affine = _affine(call, slots, where)
        if affine and call.divide:
            values = _quotients(call, values, affine)
            codes = numbers.to_codes(values, call.out.dtype, rounding, random, affine.zero_point)
            result[where] = codes.view(result.dtype)
            continue
        values = affine.values(values) if affine else values
        lost |= numbers.loses_nan(values, call.via or call.out.dtype)
        if call.via and call.store:
            values, rounding = numbers.round_to(values, call.via, rounding, random), call.store
            lost |= numbers.loses_nan(values, call.out.dtype)
        result[where] = numbers.narrow(values, call.out.dtype, rounding, random).view(result.dtype)
    if call.sub_byte_out:
        np.atleast_1d(out.numpy(as_bytes(call.out)))[...] = Bits(call.out.dtype.bits).pack(result)
    return lost


def _affine(call: Cast, slots: Slots, where: tuple[Values, ...]) -> Affine | None:
    if call.scales is None:
        return None
    entries = []
    for slot, grid in zip(call.scales.slots, call.scales.grids, strict=True):
        blocks = tuple(i // n for i, n in zip(where, grid.block or (1,), strict=True))
        entries.append((grid, np.atleast_1d(slots[slot].numpy(grid.spec))[blocks]))
    return Affine.of(entries, (slots["factor"], 1.0 if call.divide else slots["divisor"]))


def _quotients(call: Cast, values: Values, affine: Affine) -> Values:
    work = working_format(call.source.dtype)
    values = values.astype(work.name)
    shifted = values if affine.offset is None else values - affine.offset
    quotient = shifted / affine.scale
    finite = np.clip(quotient, -work.max, work.max)
    return np.where(np.isinf(values), quotient, finite).astype(np.float64)


KERNEL = kernel(cast)
