"""Packing. Triton lays tiles out for the matrix unit by itself, so all it wants is dense rows."""

from __future__ import annotations

from collections.abc import Callable

from fewbits.arrays.buffers import Array, Buffer, Spec, allocate, contiguous, storable
from fewbits.arrays.devices import Gpu
from fewbits.arrays.operands import OperandData
from fewbits.backends.gpu import cast, launch
from fewbits.formats.packing import Panels
from fewbits.plan.calls import Pack, copying
from fewbits.plan.dispatch import Runner

_ROWS = Panels(width=1, group=1, multiple=1)


def _copier(source: Spec, shape: tuple[int, ...], gpu: Gpu) -> Callable[[Buffer], Array]:
    """A function that gives a contiguous copy, of that shape."""
    dense = contiguous(source.dtype, source.shape, source.library, source.device)
    copy = cast.prepare(copying(source, dense), gpu)
    result = storable(contiguous(source.dtype, shape, source.library, source.device))

    def run(buffer: Buffer) -> Array:
        out = allocate(result)
        copy(buffer, out, 0)
        return out.owner

    return run


def prepare(call: Pack, gpu: Gpu) -> Runner:
    codes, scales = (
        _copier(call.source, _ROWS.placement(*call.source.shape).stored, gpu),
        call.weight.scales,
    )
    grid = _copier(scales.grid, scales.grid.shape, gpu) if scales else None

    def run(weight: OperandData) -> tuple[Array, Panels, bool, Array | None]:
        return (
            codes(weight.codes),
            _ROWS,
            False,
            grid(weight.grid) if grid and weight.grid else None,
        )

    return run


KERNEL = launch.kernel("pack", prepare, lambda *_: "a row-major copy")
