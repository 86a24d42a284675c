"""Laying a weight out in the panels that this tier's matmul reads."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from fewbits.arrays import Buffer, allocate_aligned, contiguous
from fewbits.calls import Pack
from fewbits.cpu import tiers
from fewbits.cpu.decode import code_type, decode
from fewbits.cpu.matmul.reader import packed_panels
from fewbits.cpu.memory import Strides, strides_of
from fewbits.cpu.reorder import reorder
from fewbits.cpu.tiling import Tiling, locate
from fewbits.dispatch import Runner
from fewbits.formats import DType, working_format
from fewbits.jit.compiler import Target, routine
from fewbits.jit.ir import I64, PTR, Function, uint
from fewbits.jit.pool import Launch, threads_for
from fewbits.jit.record import Field, Nested, Record
from fewbits.layouts import K_STEP, Panels

_TILE_DEPTH = 2048


class _Arguments(Record):
    source = Field(PTR)
    out = Field(PTR)


class _Plan(Record):
    """Followed by the tiling."""

    reorder = Field(PTR)
    source = Nested(Strides)
    panel_size = Field()


@routine
def pack(f: Function, target: Target, dtype: DType, panels: Panels) -> None:
    """Reorder one tile, and say whether it holds an infinity or a NaN."""
    address, plan_address, task, _ = f.parameters(PTR, PTR, I64, PTR)
    arguments, plan = _Arguments(address), _Plan(plan_address)
    n, outputs, k, depth, _ = locate(plan.end, task, [])
    width, work = panels.width, working_format(dtype)
    line, panel_size = width * dtype.itemsize, plan.panel_size
    out = arguments.out + (n // width * panel_size + k * line)
    strides = (plan.source.column, plan.source.row)
    steps = (line * panels.group, panel_size)
    plan.reorder.call(arguments.source, k, n, depth, outputs, *strides, out, *steps)
    special = f.variable(0)
    with (
        f.loop(0, (outputs + (width - 1)) // width) as panel,
        f.loop(0, (depth + (K_STEP - 1)) & -K_STEP) as i,
    ):
        codes = (out + (panel * panel_size + i * line)).load(code_type(dtype)[width])
        finite = abs(decode(target, codes, dtype, work)) <= work.max
        special.value |= (~finite).view(uint(width)).ne(0).to(I64)
    f.exit(special.value)


def prepare(call: Pack, target: Target) -> Runner:
    dtype, shape = call.source.dtype, call.source.shape
    panels = packed_panels(target, dtype)
    storage = contiguous(dtype, panels.storage_shape(*shape))
    tiling = Tiling(shape, (64, _TILE_DEPTH), [])
    plan = _Plan.pack(
        reorder=reorder(target, dtype.itemsize, panels, K_STEP, None).address,
        source=strides_of(call.source.strides),
        panel_size=storage.strides[0],
    )
    threads = threads_for(0.3 * call.work)
    launch = Launch(pack(target, dtype, panels), plan + tiling.pack(), tiling.tasks, threads)

    def run(source: Buffer) -> tuple[NDArray[Any], Panels, bool]:
        out = allocate_aligned(storage)
        return out.owner, panels, not launch(_Arguments.layout.pack(source.address, out.address))

    return run


KERNELS = tiers.kernels(prepare)
