"""Laying a weight out in the panels that this tier's matmul reads."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fewbits.arrays.buffers import Buffer, Spec, as_buffer, contiguous
from fewbits.backends.cpu import tiers
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function
from fewbits.backends.cpu.jit.record import Field, Nested, Record
from fewbits.backends.cpu.launch import launch
from fewbits.backends.cpu.matmul.decoders import packed_panels
from fewbits.backends.cpu.matmul.reorder import reorder
from fewbits.backends.cpu.matmul.scaling import is_microscaled
from fewbits.backends.cpu.memory import Strides, strides_of
from fewbits.backends.cpu.tiling import Tiling, locate
from fewbits.backends.shared.types import I64, PTR, code_type, uint
from fewbits.formats.dtypes import UINT8, DType, Format, Integer, in_numpy, working_format
from fewbits.formats.packing import Panels, round_up
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Pack
from fewbits.plan.launches import Allocate, Commands, InPython

_KC = 1536  # about as many bytes or codes of K are one task


class _PackArguments(Record):
    source = Field(PTR)
    out = Field(PTR)


class _PackParameters(Record):
    """Followed by the tiling."""

    reorder = Field(PTR)
    source = Nested(Strides)
    panel_size = Field()


@routine
def pack(f: Function, target: Target, dtype: DType, panels: Panels) -> None:
    """Reorder one tile, and say whether it holds an infinity or a NaN."""
    arguments_at, parameters_at, task, _ = f.parameters(PTR, PTR, I64, PTR)
    arguments, parameters = _PackArguments(arguments_at), _PackParameters(parameters_at)
    n, nc, k, kc, _ = locate(parameters.end, task, [])
    width, work = panels.width, working_format(dtype)
    line, panel_size = width * dtype.itemsize, parameters.panel_size
    out = arguments.out + (n // width * panel_size + k * line)
    strides = (parameters.source.column, parameters.source.row)
    steps = (line * panels.group, panel_size)
    parameters.reorder.call(arguments.source, k, n, kc, nc, *strides, out, *steps)
    if not isinstance(dtype, Format):
        return
    special = f.variable(0)
    with (
        f.loop(0, (nc + (width - 1)) // width) as panel,
        f.loop(0, (kc + (panels.group - 1)) & -panels.group) as i,
    ):
        codes = (out + (panel * panel_size + i * line)).load(code_type(dtype)[width])
        finite = abs(decode(target, codes, dtype, work)) <= work.max
        special.value |= (~finite).view(uint(width)).ne(0).to(I64)
    f.exit(special.value)


def _into_panels(source: Spec, panels: Panels, target: Target, old: str, new: str) -> Commands:
    """From the slot `old` into a new array, in the slot `new`."""
    dtype = source.dtype if isinstance(source.dtype, Format) else Integer.as_wide_as(source.dtype)
    storage = contiguous(dtype, panels.placement(*source.shape).stored)
    tiling = Tiling(source.shape, (64, round_up(_KC, math.lcm(panels.multiple, 16))), [])
    parameters = _PackParameters.template(
        reorder=reorder(target, dtype.itemsize, panels, None),
        source=strides_of(source.strides),
        panel_size=storage.strides[0],
    )
    task, arguments = pack(target, dtype, panels), _PackArguments.template(source=old, out=new)
    copy = launch(task, tiling.tasks, arguments, (*parameters, tiling.pack()), 0.3 * source.size)
    return [Allocate(new, storage if in_numpy(dtype) else replace(storage, dtype=UINT8)), copy]


def prepare(call: Pack, target: Target) -> Commands:
    weight, panels = call.weight, packed_panels(target, call.weight)
    commands = _into_panels(call.source, panels, target, "source", "storage")
    grid_panels = Panels(panels.width, 1, 1) if is_microscaled(weight) else None
    grids = dict(zip(weight.scales.slots if weight.scales else (), weight.grids, strict=True))
    if grid_panels:
        for slot, grid in grids.items():
            commands += _into_panels(grid.spec, grid_panels, target, slot, f"packed_{slot}")

    def finish(slots: Slots) -> bool:
        slots.update(panels=panels, grid_panels=grid_panels)
        for slot, grid in grids.items():
            slots[slot] = slots.get(f"packed_{slot}") or as_buffer(
                "pack", slots[slot].numpy(grid.spec).copy()
            )
        has_special_codes = (
            weight.sub_byte and weight.codes.dtype.has_nan
        )  # which nothing looked at
        return has_special_codes or not (grid_panels or all(_is_finite(slots[x]) for x in grids))

    return [*commands, InPython("note the layout, and copy any other scales", finish)]


def _is_finite(grid: Buffer) -> bool:
    return bool(np.isfinite(grid.numpy().astype(np.float32)).all())


KERNELS = tiers.kernels(prepare)
