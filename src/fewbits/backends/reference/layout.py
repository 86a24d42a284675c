"""Changes of layout, by way of the logical values."""

from __future__ import annotations

import numpy as np

from fewbits.backends.reference import kernel, numbers
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Relayout


def relayout(call: Relayout, slots: Slots) -> bool:
    source, out = slots["source"], slots["out"]
    (shape, strides, offset), old, new = call.view, call.source.spec.dtype, call.out.spec.dtype
    whole = call.source.placement.unpack(numbers.bits(source.numpy(call.source.spec))).ravel()
    positions = np.zeros(shape, np.int64) + offset
    for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
        positions += index * stride
    codes, lost = whole[positions.ravel()], False
    if old != new:
        values = numbers.values_of(codes.view(old.name), old)
        codes = numbers.narrow(values, new, call.rounding, codes)
        lost = numbers.loses_nan(values, new)
    numbers.bits(out.numpy(call.out.spec))[...] = call.out.placement.pack(numbers.bits(codes))
    return lost


KERNEL = kernel(relayout)
