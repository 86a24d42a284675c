"""Products by the vendor's float16 GEMM, for tensor cores that Triton does not use.

Each side is decoded into a float16 panel of bounded size, the vendor sums in float32, and the
epilogue follows. Values that float16 lacks the range for are moved there by a power of two for each
row. Where it lacks the precision, they become two panels: a leading part and the rest. A row that
still does not fit is marked, and the epilogue computes its tiles by FMA, so nothing is narrowed.
"""

from __future__ import annotations

import itertools
import math
from functools import reduce
from operator import add
from typing import NamedTuple

from fewbits.arrays.buffers import Spec
from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import memory
from fewbits.backends.gpu.language import Program, Tile, TileVariable
from fewbits.backends.gpu.matmul import tiles
from fewbits.backends.gpu.matmul.product import GpuOperand, Product
from fewbits.backends.gpu.memory import Span, Window, strided, tiled
from fewbits.backends.shared.types import F16, F32, I32
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, holds
from fewbits.formats.packing import round_up
from fewbits.plan.blocks import Slots
from fewbits.plan.launches import Allocate, Commands, InPython, Loop

_PANEL_VALUES = 1 << 23
_PANEL_ROWS = 2048
_GRAIN = 64  # a multiple of every tile's height, and of what tensor cores want K padded to
_STAGING_TILE = (4, 512)
_REST = 2.0**11  # multiplies the second panel, which holds the remainders, lest they underflow


def problem(side: GpuOperand) -> str | None:
    dtype = side.operand.codes.dtype
    fits = holds(FLOAT16, dtype) or holds(BFLOAT16, dtype)
    return None if fits else f"{side.name} is {dtype}, which is wider than float16"


class Panel(NamedTuple):
    """A float16 buffer, into which `height` rows of an operand are decoded at a time."""

    side: GpuOperand
    height: int
    width: int

    @staticmethod
    def of(side: GpuOperand) -> Panel:
        rows, k = side.operand.codes.shape
        width = round_up(k, _GRAIN)
        most = min(max(_PANEL_VALUES // width, _GRAIN), _PANEL_ROWS)
        return Panel(side, round_up(-(-rows // -(-rows // most)), _GRAIN), width)

    @property
    def starts(self) -> range:
        return range(0, self.side.operand.codes.shape[0], self.height)

    @property
    def shifts(self) -> bool:
        """Whether each row must be scaled by a power of two to fit float16's range."""
        if self.side.block and not tiles.folds_exactly(self.side, FLOAT16):
            return True
        return not holds(FLOAT16, self.side.operand.codes.dtype)

    @property
    def parts(self) -> int:
        exact = (tiles.folds_exactly(self.side, fmt) for fmt in (FLOAT16, BFLOAT16))
        return 2 if self.side.block and not any(exact) else 1

    def scratch(self) -> dict[str, Spec]:
        home, name = self.side.operand.codes, self.side.name
        panel = memory.scratch(FLOAT16, (self.parts * self.height, self.width), home)
        shift = memory.scratch(FLOAT32, (self.height, 1), home)
        return {f"{name}_panel": panel, f"{name}_shift": shift}

    def rows(self, local: Span) -> Span:
        """Rows of the panel, as rows of the side."""
        first = local.number.f.argument(f"{self.side.name}_first", local.number.type)
        length = self.side.operand.codes.shape[0]
        return Span(first // local.count + local.number, local.count, length, varies=True)


def _row_shifts(panel: Panel, rows: Span, steps: Tile) -> tuple[Tile, Tile]:
    """The power of two that takes each row's absmax just below 2^15, and its inverse."""
    f, side, step = steps.f, panel.side, _STAGING_TILE[1]
    absmax = TileVariable(f.zeros(I32, rows.count, step))
    with f.loop(steps) as k:
        window = Window((), rows, Span(k, step, side.operand.codes.shape[1]))
        so_far, values = absmax.value, side.values(window, FLOAT32, bool(side.block))
        absmax.value = maximum(so_far, abs(values).view(I32))
    exponent = minimum(maximum(absmax.value.reduce_rows("max") >> 23, 15), 254) - 14
    return ((254 - exponent) << 23).view(F32), (exponent << 23).view(F32)


def _stage(panel: Panel, gpu: Gpu, extent: int) -> Program:
    """The program that decodes rows into a panel. A row that does not fit gets a NaN shift."""
    f, side, (height, step) = Program("stage", gpu, extent), panel.side, _STAGING_TILE
    f.count = panel.height // height
    local = Span(f.program_id(), height, panel.height)
    steps = f.unhinted(-(-panel.width // step))
    rows = panel.rows(local)
    (name, halves), (shift_name, shifts) = panel.scratch().items()
    up, down = _row_shifts(panel, rows, steps) if panel.shifts else (None, None)
    misses = TileVariable(f.zeros(I32, height, step))
    with f.loop(steps) as k:
        window = Window((), rows, Span(k, step, side.operand.codes.shape[1]))
        values = side.values(window, FLOAT32, bool(side.block))
        raised = values if up is None else values * up
        parts = [raised.to(F16)]
        kept = parts[0].to(F32)
        if panel.parts == 2:
            parts.append(((raised - kept) * _REST).to(F16))
            kept = parts[1].to(F32).fma(1 / _REST, kept)
        if down is not None:
            misses.value |= (~(abs(kept * down - values) <= abs(values) * 2.0**-22)).to(I32)
        for i, part in enumerate(parts):
            number = local.number + f.unhinted(i * f.count)
            place = Window((), Span(number, height, halves.shape[0]), Span(k, step, panel.width))
            strided(f, name, halves, element=F16).store(place, part)
    if down is not None:
        marked = select(misses.value.reduce_rows("max") > 0, math.nan, down)
        strided(f, shift_name, shifts, element=F32).store(_column(local), marked)
    return f


def _column(rows: Span) -> Window:
    return Window((), rows, Span(rows.number.constant(0), 1, 1))


def _epilogue(product: Product, panels: list[Panel], sums: Spec, gpu: Gpu, extent: int) -> Program:
    by_fma = tiles.choose(product, (FLOAT32, FLOAT32), gpu)
    f, (left, right) = Program("finish", gpu, extent), panels
    local = tiled(f, (left.height, right.height), by_fma.shape, rows_vary=False)
    window = Window((), left.rows(local.rows), right.rows(local.columns))
    pitch = sums.strides[0]
    array = strided(f, "sums", sums, (left.height * pitch, right.height * 4, pitch, 4), F32)
    pairs = itertools.product(range(left.parts), range(right.parts))
    quadrants = (
        array.load(local._replace(batch=(f.constant(i, f.index), f.constant(j, f.index))))
        * _REST ** -(i + j)
        for i, j in pairs
    )
    total, marks = reduce(add, quadrants), []
    for i, (panel, span) in enumerate(zip(panels, (local.rows, local.columns), strict=True)):
        if panel.shifts:
            _, (name, spec) = panel.scratch().items()
            shifts = strided(f, name, spec, element=F32).load(_column(span))
            total *= shifts.transposed() if i else shifts
            marks.append(shifts.ne(shifts).to(I32).max())
    result = TileVariable(total)
    if marks:
        with f.when(reduce(add, marks) > 0):
            result.value = tiles.mainloop(by_fma, window)
    product.epilogue(window, result.value)
    return f


def prepare(product: Product, gpu: Gpu) -> Commands:
    home, panels = product.call.home, [Panel.of(side) for side in product.sides]
    shape = tuple(panel.parts * panel.height for panel in panels)
    sums = memory.scratch(FLOAT32, shape, home)
    scratch = panels[0].scratch() | panels[1].scratch() | {"sums": sums}
    extent = max(product.extent, *(spec.span[1] for spec in scratch.values()))
    stage_left, stage_right = (product.launch(_stage(panel, gpu, extent)) for panel in panels)
    finish = product.launch(_epilogue(product, panels, sums, gpu, extent))
    (left, right), (a, b) = panels, product.names

    def multiply(slots: Slots) -> None:
        home.site.half_product(*(slots[n].owner for n in (f"{a}_panel", f"{b}_panel", "sums")))

    each_pair = [*stage_left, InPython("the vendor's GEMM", multiply), *finish]
    each_right = [*stage_right, Loop(f"{a}_first", left.starts, each_pair)]
    room = [Allocate(name, spec) for name, spec in scratch.items()]
    return [*room, Loop(f"{b}_first", right.starts, each_right)]
