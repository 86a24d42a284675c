"""Copying values from one layout into new storage in another."""

from __future__ import annotations

import math
from typing import NamedTuple

from fewbits.arrays.buffers import Array, Buffer, Spec, allocate, allocate_aligned, clear, publish
from fewbits.backends.cpu.convert import layout as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import layout as gpu
from fewbits.backends.reference import layout as reference
from fewbits.formats import rounding
from fewbits.formats.dtypes import DType
from fewbits.formats.layout import Layout, Placement, Shape
from fewbits.formats.views import View
from fewbits.ops import outputs
from fewbits.ops.trials import tried
from fewbits.plan.calls import LaidOut, Relayout
from fewbits.plan.dispatch import Operation


class BlockedSource(NamedTuple):
    storage: Buffer
    layout: Layout
    shape: Shape  # the logical shape of what is stored, before `view`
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
    source = LaidOut(storage, Placement.of(name, old, shape, storage.dtype.itemsize))
    if storage.shape != source.placement.stored:
        raise ValueError(
            f"{name}: the storage was changed in place, and its {storage.dtype} of shape "
            f"{storage.shape} no longer holds {shape} in {old.name}."
        )
    assert view.fits(math.prod(shape))
    placement = Placement.of(name, new, view.shape, dtype.itemsize)
    place, keeps_type = (storage.library, storage.device), dtype == storage.dtype
    out = outputs.result_spec(name, dtype, placement.stored, *place, None, may_be_bool=keeps_type)
    nearest = rounding.for_cast(name, dtype, "nearest", None)
    return Relayout(name, source, view, LaidOut(out, placement), nearest)


RELAYOUT = Operation(
    "to_layout", _describe, [*tried(*gpu.KERNELS), *cpu.KERNELS, reference.KERNEL], host
)


def relayout(name: str, source: BlockedSource, layout: Layout, dtype: DType | None) -> Array:
    storage, *place = source
    call, plan = RELAYOUT.plan(name, storage.spec, *place, layout, dtype or storage.spec.dtype)
    # A transpose writes whole cache lines only if they are aligned, as torch's own are.
    is_numpy = storage.spec.library == "numpy"
    out = (allocate_aligned if is_numpy else allocate)(call.out.spec)
    if out.spec.size > call.work:
        clear(out)
    if call.work and plan.run({"source": storage, "out": out}):
        outputs.warn_lost_nan(name, call.out.spec.dtype)
    return publish(out)
