"""Packing, for a back end that gains nothing from any particular layout."""

from __future__ import annotations

from fewbits.calls import Operand, Pack
from fewbits.dispatch import Kernel
from fewbits.packing import Panels
from fewbits.reference import kernel
from fewbits.reference.numbers import Values


def pack(call: Pack, weight: Operand) -> tuple[Values, Panels, bool, Values | None]:
    matrix, rows = weight.codes.numpy(call.source), Panels(width=1, group=1)
    return (
        rows.placement(*matrix.shape).pack(matrix),
        rows,
        False,
        weight.grid.numpy().copy() if weight.grid else None,
    )


KERNEL: Kernel[Pack] = kernel(pack)
