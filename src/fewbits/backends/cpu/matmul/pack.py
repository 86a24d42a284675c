"""Laying a weight out in the panels that this tier's matmul reads."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from fewbits.arrays.buffers import allocate_aligned, as_buffer, contiguous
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
from fewbits.formats.dtypes import DType, Format, Integer, max_code, sign_bit, working_format
from fewbits.formats.packing import K_STEP, Panels, round_up
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Pack
from fewbits.plan.launches import Allocate, Commands, InPython

_KC = 1536  # bytes or codes of K in one task: whole runs of 6-bit codes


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
    if isinstance(dtype, Integer):
        return
    special = f.variable(0)
    with (
        f.loop(0, (nc + (width - 1)) // width) as panel,
        f.loop(0, (kc + (K_STEP - 1)) & -K_STEP) as i,
    ):
        codes = (out + (panel * panel_size + i * line)).load(code_type(dtype)[width])
        finite = abs(decode(target, codes, dtype, work)) <= work.max
        special.value |= (~finite).view(uint(width)).ne(0).to(I64)
    f.exit(special.value)


def _all_finite(grid: NDArray[Any], fmt: Format) -> bool:
    codes = grid.view(f"u{grid.itemsize}")
    if fmt.specials == "fnuz":
        return not (codes == sign_bit(fmt)).any()
    return bool((codes & (sign_bit(fmt) - 1)).max(initial=0) <= max_code(fmt))


def _by_blocks(grid: NDArray[Any], fmt: Format) -> NDArray[Any]:
    """A column-major copy of the scales, so that one load gets those of a whole panel.

    A column is an odd number of cache lines, which keeps them out of each other's sets.
    """
    outputs, blocks = grid.shape
    room = allocate_aligned(contiguous(fmt, (blocks, round_up(outputs, 64) | 64)))
    room.owner.fill(1)
    copy: NDArray[Any] = room.owner[:, :outputs].T
    for start in range(0, outputs, 256):
        copy[start : start + 256] = grid[start : start + 256]
    return copy


def prepare(call: Pack, target: Target) -> Commands:
    dtype, shape = call.source.dtype, call.source.shape
    panels = packed_panels(target, call.weight)
    storage = contiguous(dtype, panels.placement(*shape).stored)
    tiling = Tiling(shape, (64, _KC), [])
    parameters = _PackParameters.template(
        reorder=reorder(target, dtype.itemsize, panels, None),
        source=strides_of(call.source.strides),
        panel_size=storage.strides[0],
    )
    task, arguments = (
        pack(target, dtype, panels),
        _PackArguments.template(source="source", out="storage"),
    )

    def finish(slots: Slots) -> bool:
        slots["panels"] = panels
        if not (scales := call.weight.scales):
            return False
        grid, fmt = slots["grid"].numpy(scales.grid), scales.format
        copy = _by_blocks(grid, fmt) if is_microscaled(call.weight) else grid.copy()
        slots["scales"] = as_buffer("pack", copy)
        return not _all_finite(grid, fmt)

    return [
        Allocate("storage", storage),
        launch(task, tiling.tasks, arguments, (*parameters, tiling.pack()), 0.3 * call.work),
        InPython("copy any scales", finish),
    ]


KERNELS = tiers.kernels(prepare)
