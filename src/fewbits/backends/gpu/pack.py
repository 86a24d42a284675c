"""Packing. Triton lays tiles out for the matrix unit by itself, so all it wants is dense rows."""

from __future__ import annotations

from fewbits.arrays.buffers import Spec, storable
from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import cast, launch
from fewbits.backends.gpu.memory import scratch
from fewbits.formats.dtypes import UINT8, in_numpy
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Panels
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Pack, copying
from fewbits.plan.launches import Allocate, Commands, InPython, bound

_ROWS = Panels(width=1, group=1, multiple=1)


def _copy(source: Spec, shape: Shape, gpu: Gpu, old: str, new: str) -> Commands:
    """From the slot `old` into a contiguous array of that shape, in the slot `new`."""
    kept = source.dtype if in_numpy(source.dtype) else UINT8
    result = storable(scratch(kept, shape, source))
    copy = cast.prepare(copying(source, scratch(source.dtype, source.shape, source)), gpu)
    return [Allocate(new, result), *bound(copy, source=old, out=new)]


def prepare(call: Pack, gpu: Gpu) -> Commands:
    stored = _ROWS.placement(*call.source.shape).stored
    commands = _copy(call.source, stored, gpu, "source", "storage")
    scales = call.weight.scales
    grids = dict(zip(scales.slots, scales.grids, strict=True)) if scales else {}
    for slot, (_, spec, _) in grids.items():
        commands += _copy(spec, spec.shape, gpu, slot, f"packed_{slot}")

    def finish(slots: Slots) -> bool:
        slots.update({slot: slots[f"packed_{slot}"] for slot in grids}, panels=_ROWS)
        return True  # to learn that all is finite would mean waiting for the GPU

    return [*commands, InPython("note the layout", finish)]


KERNEL = launch.kernel("pack", prepare, lambda *_: "a row-major copy")
