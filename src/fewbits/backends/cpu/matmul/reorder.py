"""Copying a block of codes, undecoded, from any strides into panels.

A panel holds `width` lanes (a weight's outputs), and is read front to back down its rows (K). Each
step has `group` rows of every lane. With a width of 3 and a group of 2:

               lane 0   lane 1   lane 2
    step 0   | k0 k1  | k0 k1  | k0 k1  |      the next step is `step` bytes on
    step 1   | k2 k3  | k2 k3  | k2 k3  |      the next panel, of lanes 3 to 5, `panel_step` bytes

Zeros pad the lanes to whole panels, and the rows to the panels' `multiple`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, concat, interleave, shuffle
from fewbits.backends.shared.types import I64, PTR, uint
from fewbits.backends.shared.values import select
from fewbits.formats.packing import Panels


class PanelSource(NamedTuple):
    """A source that is already in panels. Its `row_stride` is the bytes that one output takes."""

    panels: Panels
    lanes_along_k: bool


class _PanelCopy(NamedTuple):
    source: Callable[[Value, Value], Value]  # the address of (row, lane)
    out: Callable[[Value, Value], Value]
    step: Value
    size: int
    group: int
    tile_rows: int
    tile_lanes: int


@routine
def reorder(
    f: Function, target: Target, size: int, panels: Panels, packed: PanelSource | None
) -> None:
    copy_to_panels(target, size, panels, packed, f.parameters(PTR, *[I64] * 6, PTR, I64, I64))


def copy_to_panels(
    target: Target, size: int, panels: Panels, packed: PanelSource | None, region: list[Value]
) -> None:
    """Emit the copy of a `region` of codes of `size` bytes."""
    base, row0, lane0, rows, lanes, row_stride, lane_stride, out, step, panel_step = region
    f, (width, group, multiple) = base.f, panels

    def source(row: Value, lane: Value) -> Value:
        if packed is None:
            return base + ((row0 + row) * row_stride + (lane0 + lane) * lane_stride)
        n, k = (row0 + row, lane0 + lane) if packed.lanes_along_k else (lane0 + lane, row0 + row)
        theirs = packed.panels
        return base + _offset(
            theirs, size, k, n, theirs.width * theirs.group * size, row_stride * theirs.width
        )

    # A tile is as many groups as fill 16 bytes, by as many lanes as fill up to two such halves.
    units = 16 // (size * group)
    copy = _PanelCopy(
        source,
        lambda row, lane: out + _offset(panels, size, row, lane, step, panel_step),
        step,
        size,
        group,
        units * group,
        min(width, units * min(2, target.vector_bits // 128)),
    )
    padded_rows = (rows + (multiple - 1)) // multiple * multiple
    with f.loop(0, lanes, width) as lane:  # zero every step that holds any padding
        first = select(lane + width > lanes, 0, rows & -group)
        with f.loop(first, padded_rows, group) as row:
            copy.out(row, lane).store(f.value(0, uint(8 * size)[width * group]))
    tiled_rows, tiled_lanes = f.variable(0), Variable(lanes & -copy.tile_lanes)
    if packed is None:
        with f.when(lane_stride.eq(size)):
            tiled_rows.value, tiled_lanes.value, whole = rows & -group, lanes, lanes & -width
            by_panels = copy._replace(tile_lanes=width)
            _interleave_rows(by_panels, tiled_rows.value, (0, whole), row_stride, whole=True)
            _interleave_rows(copy, tiled_rows.value, (whole, lanes), row_stride)
        if copy.tile_lanes >= units:
            with f.when(row_stride.eq(size) & lane_stride.ne(size)):
                tiled_rows.value = rows & -copy.tile_rows
                _transpose(copy, tiled_rows.value, tiled_lanes.value, lane_stride)
    with (  # whatever the vectors left, a code at a time
        f.loop(select(tiled_rows.value.eq(rows), tiled_lanes.value, 0), lanes) as lane,
        f.loop(select(lane < tiled_lanes.value, tiled_rows.value, 0), rows) as row,
    ):
        copy.out(row, lane).store(source(row, lane).load(uint(8 * size)))


def _offset(
    panels: Panels, size: int, row: Value, lane: Value, step: Value | int, panel_step: Value
) -> Value:
    width, group, _ = panels  # both are powers of two
    within = ((lane & (width - 1)) * group + (row & (group - 1))) * size
    panel, groups = lane >> (width.bit_length() - 1), row >> (group.bit_length() - 1)
    return panel * panel_step + groups * step + within


def _interleave_rows(
    copy: _PanelCopy,
    rows: Value,
    lanes: tuple[Value | int, Value],
    stride: Value,
    whole: bool = False,
) -> None:
    """Copy from a source whose lanes are contiguous. `whole` promises that no vector is short."""
    f, type = rows.f, uint(8 * copy.size)[copy.tile_lanes]
    with f.loop(0, rows, copy.group) as row, f.loop(*lanes, copy.tile_lanes) as lane:
        corner = copy.source(row, lane)
        count = f.value(type.lanes, I64) if whole else lanes[1] - lane
        starts = (corner + i * stride for i in range(copy.group))
        vectors = [memory.load(start, type, copy.size, count) for start in starts]
        for i in range(copy.group):
            (corner + (i + 8) * stride).prefetch()
        while len(vectors) > 1:
            half = len(vectors) // 2
            vectors = [interleave(vectors[i], vectors[i + half]) for i in range(half)]
        copy.out(row, lane).store(vectors[0])


def _transpose(copy: _PanelCopy, rows: Value, lanes: Value, lane_stride: Value) -> None:
    """Copy from a source whose rows are contiguous. No shuffle crosses a 128-bit half."""
    f, units = rows.f, copy.tile_rows // copy.group
    type, total = uint(128 // units)[units], copy.tile_lanes

    def unpack(a: Value, b: Value, high: int) -> Value:
        picks = (i - i % units + i % units // 2 + i % 2 * total for i in range(total))
        return shuffle(a, b, (pick + high * units // 2 for pick in picks))

    with f.loop(0, lanes, total) as lane:
        first = f.value(0, I64)
        source, out = Variable(copy.source(first, lane)), Variable(copy.out(first, lane))
        with f.loop(0, rows // copy.tile_rows) as tile:
            corner = source.value
            # A tile reads a quarter of a line per lane, so it fetches for a quarter of the next.
            share = max(1, total // 4)
            for i in range(share):
                (corner + ((tile & 3) * share + (total + i)) * lane_stride).prefetch(2)
            vectors = [
                concat([(corner + j * lane_stride).load(type) for j in range(i, total, units)])
                for i in range(units)
            ]
            for _ in range(units.bit_length() - 1):
                pairs = zip(vectors[: units // 2], vectors[units // 2 :], strict=True)
                vectors = [unpack(a, b, high) for a, b in pairs for high in (0, 1)]
            for vector in vectors:
                out.value.store(vector)
                out.value += copy.step
            source.value += 16
