"""Packing, for a back end that gains nothing from any particular layout."""

from __future__ import annotations

from fewbits.arrays.operands import OperandData
from fewbits.backends.reference import kernel
from fewbits.backends.reference.numbers import Values
from fewbits.formats.packing import Panels
from fewbits.plan.calls import Pack
from fewbits.plan.dispatch import Kernel


def pack(call: Pack, weight: OperandData) -> tuple[Values, Panels, bool, Values | None]:
    matrix, rows = weight.codes.numpy(call.source), Panels(width=1, group=1)
    return (
        rows.placement(*matrix.shape).pack(matrix),
        rows,
        False,
        weight.grid.numpy().copy() if weight.grid else None,
    )


KERNEL: Kernel[Pack] = kernel(pack)
