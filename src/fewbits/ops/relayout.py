"""Copying values from one layout into new storage in another."""

from __future__ import annotations

import math
from typing import NamedTuple

from fewbits import arrays, rounding
from fewbits.arrays import Array, Buffer, Shape, Spec
from fewbits.calls import Relayout, Stored
from fewbits.cpu import layout as cpu
from fewbits.dispatch import Operation
from fewbits.formats import DType
from fewbits.gpu import layout as gpu
from fewbits.layout import Layout, Placement
from fewbits.ops import outputs
from fewbits.reference import layout as reference
from fewbits.views import View


class Source(NamedTuple):
    storage: Buffer
    layout: Layout
    shape: Shape  # that the storage describes
    view: View


def _describe(
    _: str,
    name: str,
    storage: Spec,
    old: Layout,
    shape: Shape,
    view: View,
    new: Layout,
    dtype: DType,
) -> Relayout:
    source = Stored(storage, Placement.of(name, old, shape, storage.dtype.itemsize))
    if storage.shape != source.placement.stored:
        raise ValueError(
            f"{name}: the storage was changed in place, and its {storage.dtype} of shape "
            f"{storage.shape} no longer holds {shape} in {old.name}."
        )
    assert view.fits(math.prod(shape))
    placement = Placement.of(name, new, view.shape, dtype.itemsize)
    where = storage.library, storage.device
    out = outputs.result_spec(
        name, dtype, placement.stored, *where, None, may_be_bool=dtype == storage.dtype
    )
    return Relayout(
        name, source, view, Stored(out, placement), rounding.for_cast(name, dtype, "nearest", None)
    )


RELAYOUT = Operation("to_layout", _describe, [*gpu.KERNELS, *cpu.KERNELS, reference.KERNEL])


def relayout(name: str, source: Source, layout: Layout, dtype: DType | None) -> Array:
    storage, *place = source
    call, run = RELAYOUT.plan(name, storage.spec, *place, layout, dtype or storage.spec.dtype)
    # A transpose writes whole cache lines only if they are aligned, as torch's own are.
    is_numpy = storage.spec.library == "numpy"
    out = (arrays.allocate_aligned if is_numpy else arrays.allocate)(call.out.spec)
    if out.spec.size > call.work:
        arrays.clear(out)
    if call.work and run(storage, out):
        outputs.warn_lost_nan(name, call.out.spec.dtype)
    return arrays.publish(out)
