"""Packing, for a back end that gains nothing from any particular layout."""

from __future__ import annotations

from fewbits.arrays.buffers import as_buffer
from fewbits.arrays.operands import grid_slot
from fewbits.backends.reference import kernel
from fewbits.formats.packing import Panels
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Pack


def pack(call: Pack, slots: Slots) -> bool:
    matrix, rows = slots["source"].numpy(call.source), Panels(width=1, group=1)
    slots.update(storage=as_buffer("pack", rows.placement(*matrix.shape).pack(matrix)), panels=rows)
    for slot in map(grid_slot, call.weight.roles):
        slots[slot] = as_buffer("pack", slots[slot].numpy().copy())
    return True  # not known to be finite


KERNEL = kernel(pack)
