"""Loading and storing tiles of strided arrays. Every mask comes from a `Span`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add, and_, or_
from typing import NamedTuple, TypeAlias

from fewbits.arrays.buffers import Spec, contiguous
from fewbits.backends.gpu.language import Pointer, Program, Tile, interleave
from fewbits.backends.shared.types import U8, U32, Type, code_type
from fewbits.formats.dtypes import DType
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits

# Indices or offsets along each axis, and the mask to load or store with, if one is needed.
Access: TypeAlias = tuple[list[Tile], Tile | None]


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def scratch(dtype: DType, shape: Shape, home: Spec) -> Spec:
    """A contiguous array in the library and on the device of `home`."""
    return contiguous(dtype, shape, home.library, home.device)


def extent_of(*specs: Spec | None) -> int:
    """A bound on every index and offset into these arrays."""
    return max(max(s.span[1] - s.span[0], s.size, *s.shape) for s in specs if s)


@dataclass(frozen=True)
class Span:
    """A tile's indices along an axis of `length`: `count` of them, from `number * count` on.

    The code is specialized on what divides the length, for wide loads, unless the length `varies`.
    """

    number: Tile
    count: int
    length: int
    varies: bool = False
    short: bool = False  # whether the axis may end before the last run begins
    comb: tuple[int, int, int] | None = None  # (n, period, first): only n indices of each period

    def indices(self, axis: int) -> Tile:
        """As a column for axis 0, and as a row for axis 1."""
        kept, every, first = self.comb or (1, 1, 0)
        steps = self.number.f.range(self.count // every * kept)
        if self.comb:
            steps = steps // kept * every + first + steps % kept
        return (self.number * self.count + steps).with_axis(1 - axis)

    def mask(self, indices: Tile) -> Tile | None:
        if self.length % self.count == 0 and not (self.varies or self.short):
            return None
        return indices < self.number.f.size(self.length, hinted=not self.varies)

    def in_runs(self, run: int) -> Span:
        """The same span, where each `run` consecutive indices count as one."""
        return replace(self, count=self.count // run, length=-(-self.length // run))


class Window(NamedTuple):
    """A tile's place in an array of shape (*batch, rows, columns)."""

    batch: tuple[Tile, ...]
    rows: Span
    columns: Span

    @property
    def f(self) -> Program:
        return self.rows.number.f

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.count, self.columns.count

    def transposed(self) -> Window:
        return Window(self.batch, self.columns, self.rows)

    def indices(self) -> Access:
        """The indices along each axis, and a mask of those inside the array, if one is needed."""
        rows, columns = self.rows.indices(0), self.columns.indices(1)
        masks = [m for m in (self.rows.mask(rows), self.columns.mask(columns)) if m is not None]
        return [*self.batch, rows, columns], reduce(and_, masks) if masks else None


def unravel(number: Tile, lengths: Sequence[int]) -> list[Tile]:
    """The row-major coordinates of a number below the product of `lengths`."""
    coordinates = []
    for length in reversed(lengths[1:]):
        size = number.f.unhinted(length)
        coordinates.append(number % size)
        number //= size
    return [number, *reversed(coordinates)]


def linear_index(indices: Sequence[Tile], steps: Sequence[int]) -> Tile:
    """The sum of each index times its step. The code does not depend on how the steps divide."""
    pairs = zip(indices, steps, strict=True)
    return reduce(add, (i * i.f.unhinted(step) for i, step in pairs))


def tiled(f: Program, shape: Shape, tile: tuple[int, int], rows_vary: bool = True) -> Window:
    """Give `f` a grid of one program for each tile of an array, and return the program's tile."""
    *batch, rows, columns = shape
    counts = [*batch, -(-rows // tile[0]), -(-columns // tile[1])]
    f.count = math.prod(counts)
    *outer, row, column = unravel(f.program_id(), counts)
    return Window(tuple(outer), Span(row, tile[0], rows, rows_vary), Span(column, tile[1], columns))


class Strided(NamedTuple):
    """An array argument, with strides in elements."""

    pointer: Pointer
    strides: Shape

    def offsets(self, indices: Sequence[Tile]) -> list[Tile]:
        return [i * i.f.size(stride) for i, stride in zip(indices, self.strides, strict=True)]

    def load(self, window: Window) -> Tile:
        """The window's elements, with zeros past the edges of the array."""
        indices, mask = window.indices()
        return self.pointer.load(self.offsets(indices), mask)

    def store(self, window: Window, codes: Tile) -> None:
        indices, mask = window.indices()
        self.pointer.store(self.offsets(indices), codes, mask)

    def as_words(self, window: Window, bits: int) -> Strided | None:
        """Rows of codes of that many bits, as 32-bit words, if each row is whole, aligned words."""
        (*outer, along), (f, name, _) = self.strides, self.pointer
        columns = window.columns
        whole = math.gcd(columns.length, columns.count) % Bits(bits).codes_per(32) == 0
        if not (whole and along == 1 and f.arguments[name].divisible) or any(s % 4 for s in outer):
            return None
        return Strided(f.pointer(name, U32), (*(s // 4 for s in outer), 1))

    def load_bits(self, window: Window, bits: int) -> Tile:
        """Load codes that are packed as `Bits`, and unpack each into a byte."""
        pointer, places = self._units(window, bits)
        units, size, planes = [pointer.load(*at) for at in places], pointer.element.bits, []
        for start in range(0, size * len(units), bits):
            i, shift = divmod(start, size)
            code = units[i] >> shift
            code = code | units[i + 1] << size - shift if shift + bits > size else code
            planes.append((code & (1 << bits) - 1).to(U8))
        return _inside_row(window, interleave(planes), bits)

    def store_bits(self, window: Window, codes: Tile, bits: int) -> None:
        pointer, places = self._units(window, bits)
        size = pointer.element.bits
        codes = _inside_row(window, codes, bits).to(pointer.element)
        planes = codes.planes(Bits(bits).codes_per(size))
        for i, (offsets, mask) in enumerate(places):
            shifts = ((code, j * bits - i * size) for j, code in enumerate(planes))
            parts = (x << by if by >= 0 else x >> -by for x, by in shifts if -bits < by < size)
            pointer.store(offsets, reduce(or_, parts), mask)

    def _units(self, window: Window, bits: int) -> tuple[Pointer, list[Access]]:
        """Where each byte or word of a group is. A group is the fewest codes that fill whole ones.

        Three bytes of 6-bit codes cannot be loaded at once, so for those, words save instructions.
        """
        array = (self.as_words(window, bits) if bits == 6 else None) or self
        size, places = array.pointer.element.bits, []
        per, stored = Bits(bits).codes_per(size), -(-window.columns.length * bits // size)
        for i in range(count := per * bits // size):
            groups, length = window.columns.in_runs(per), -(-(stored - i) // count)
            groups = replace(groups, length=length, short=length < groups.length)
            (*outer, group), mask = window._replace(columns=groups).indices()
            places.append((array.offsets([*outer, group * count + i]), mask))
        return array.pointer, places


def _inside_row(window: Window, codes: Tile, bits: int) -> Tile:
    """`codes`, zeroed past the end of a row, so that the spare bits of its last byte are zero."""
    columns = window.columns
    if columns.length % Bits(bits).codes_per(8) == 0:
        return codes
    return (columns.indices(1) < codes.f.size(columns.length)).choose(codes, 0)


def strided(
    f: Program, name: str, spec: Spec, strides: Shape | None = None, element: Type | None = None
) -> Strided:
    """The argument that `spec` describes, by default as codes. `strides` may reorder its own."""
    element = element or code_type(spec.dtype)
    in_bytes = spec.broadcast_to(spec.shape).strides if strides is None else strides
    pointer = f.pointer(name, element, spec.aligned)
    return Strided(pointer, tuple(s // element.size for s in in_bytes))
