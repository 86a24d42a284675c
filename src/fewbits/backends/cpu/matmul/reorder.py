"""Copying a block of codes, undecoded, from any strides into panels.

A panel holds `width` lanes (a weight's outputs), and is read front to back down its rows (K). Each
step has `group` rows of every lane. With a width of 3 and a group of 2:

               lane 0   lane 1   lane 2
    step 0   | k0 k1  | k0 k1  | k0 k1  |      the next step is `step` bytes on
    step 1   | k2 k3  | k2 k3  | k2 k3  |      the next panel, of lanes 3 to 5, `panel_step` bytes

Zeros pad the lanes to whole panels, and the rows to the panels' `multiple`.
"""

from __future__ import annotations

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, concat, interleave, shuffle
from fewbits.backends.shared.types import I64, PTR, uint
from fewbits.backends.shared.values import select
from fewbits.formats.packing import Panels


@routine
def reorder(f: Function, target: Target, size: int, panels: Panels, packed: Panels | None) -> None:
    """The copy as a routine of its own, whose arguments are the region."""
    PanelCopy(target, size, panels, f.parameters(PTR, *[I64] * 6, PTR, I64, I64)).emit(packed)


class PanelCopy:
    """Emits the copy of a region of codes of `size` bytes."""

    def __init__(self, target: Target, size: int, panels: Panels, region: list[Value]) -> None:
        self.base, self.row0, self.lane0, self.rows, self.lanes = region[:5]
        self.row_stride, self.lane_stride, self.start, self.step, self.panel_step = region[5:]
        self.f, self.size, self.panels = self.base.f, size, panels
        # A tile is as many groups as fill 16 bytes, by as many lanes as fill up to two such halves.
        self.units = 16 // (size * panels.group)
        self.tile_lanes = min(panels.width, self.units * min(2, target.vector_bits // 128))

    def emit(
        self, packed: Panels | None = None, turned: bool = False, pads_lanes: Value | bool = True
    ) -> None:
        """A `packed` source has `row_stride` bytes an output. If `turned`, its K is our lanes.

        Without `pads_lanes`, an earlier copy of as many lanes has zeroed the others.
        """
        f, size, rows, lanes = self.f, self.size, self.rows, self.lanes
        width, group, multiple = self.panels
        padded_rows = (rows + (multiple - 1)) // multiple * multiple
        with f.loop(0, lanes, width) as lane:  # zero every step that holds any padding
            first = select((lane + width > lanes) & pads_lanes, 0, rows & -group)
            with f.loop(first, padded_rows, group) as row:
                self._out(row, lane).store(f.value(0, uint(8 * size)[width * group]))
        tiled_rows, tiled_lanes = f.variable(0), Variable(lanes & -self.tile_lanes)
        if packed is None:
            with f.when(self.lane_stride.eq(size)):
                tiled_rows.value, tiled_lanes.value, whole = rows & -group, lanes, lanes & -width
                with f.loop(0, tiled_rows.value, group) as row, f.loop(0, whole, width) as lane:
                    self._interleave(row, lane, width, f.value(width, I64))
                with (  # in this order, a mask is made once
                    f.loop(whole, lanes, self.tile_lanes) as lane,
                    f.loop(0, tiled_rows.value, group) as row,
                ):
                    self._interleave(row, lane, self.tile_lanes, lanes - lane)
            if self.tile_lanes >= self.units:
                with f.when(self.row_stride.eq(size) & self.lane_stride.ne(size)):
                    tiled_rows.value = rows & -(self.units * group)
                    self._transpose(tiled_rows.value, tiled_lanes.value)
        with (  # whatever the vectors left, a code at a time
            f.loop(select(tiled_rows.value.eq(rows), tiled_lanes.value, 0), lanes) as lane,
            f.loop(select(lane < tiled_lanes.value, tiled_rows.value, 0), rows) as row,
        ):
            out, source = self._out(row, lane), self._source(row, lane)
            if packed:
                down, across = self.row0 + row, self.lane0 + lane
                k, n = (across, down) if turned else (down, across)
                steps = (packed.width * packed.group * size, self.row_stride * packed.width)
                source = self.base + _offset(packed, size, k, n, *steps)
            out.store(source.load(uint(8 * size)))

    def _source(self, row: Value, lane: Value) -> Value:
        down = (self.row0 + row) * self.row_stride
        return self.base + (down + (self.lane0 + lane) * self.lane_stride)

    def _out(self, row: Value, lane: Value) -> Value:
        return self.start + _offset(self.panels, self.size, row, lane, self.step, self.panel_step)

    def _interleave(self, row: Value, lane: Value, width: int, count: Value) -> None:
        """Copy one step of up to `width` lanes, from a source whose lanes are contiguous."""
        group, type = self.panels.group, uint(8 * self.size)[width]
        starts = [self._source(row, lane) + i * self.row_stride for i in range(group)]
        vectors = [memory.load(start, type, self.size, count) for start in starts]
        for start in starts:
            (start + 8 * self.row_stride).prefetch()
        while half := len(vectors) // 2:
            vectors = [interleave(vectors[i], vectors[i + half]) for i in range(half)]
        self._out(row, lane).store(vectors[0])

    def _transpose(self, rows: Value, lanes: Value) -> None:
        """Copy from a source whose rows are contiguous. No shuffle crosses a 128-bit half."""
        f, units, total, stride = self.f, self.units, self.tile_lanes, self.lane_stride
        type, first, share = uint(128 // units)[units], f.value(0, I64), max(1, total // 4)
        low = [i - i % units + i % units // 2 + i % 2 * total for i in range(total)]
        halves = (low, [pick + units // 2 for pick in low])
        with f.loop(0, lanes, total) as lane:
            source, out = Variable(self._source(first, lane)), Variable(self._out(first, lane))
            with f.loop(0, rows // (units * self.panels.group)) as tile:
                corner = source.value
                # A tile reads a quarter of a line per lane, so it fetches a quarter of the next.
                for i in range(share):
                    (corner + ((tile & 3) * share + (total + i)) * stride).prefetch(2)
                vectors = [
                    concat([(corner + j * stride).load(type) for j in range(i, total, units)])
                    for i in range(units)
                ]
                for _ in range(units.bit_length() - 1):
                    pairs = zip(vectors[: units // 2], vectors[units // 2 :], strict=True)
                    vectors = [shuffle(a, b, picks) for a, b in pairs for picks in halves]
                for vector in vectors:
                    out.value.store(vector)
                    out.value += self.step
                source.value += 16


def _offset(
    panels: Panels, size: int, row: Value, lane: Value, step: Value | int, panel_step: Value
) -> Value:
    width, group, _ = panels  # both are powers of two
    within = ((lane & (width - 1)) * group + (row & (group - 1))) * size
    panel, groups = lane >> (width.bit_length() - 1), row >> (group.bit_length() - 1)
    return panel * panel_step + groups * step + within
