"""Any array, whether plain, quantized or packed, as a product or attention reads it.

Scaled codes of fewer than 8 bits are always stored as `Bits`. Their `Spec` has the logical shape,
and the strides of the bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from fewbits.arrays.buffers import Buffer, Number, Spec
from fewbits.caching import cached_property
from fewbits.formats.dtypes import UINT8, DType, Format, Integer
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits, Panels
from fewbits.formats.schemes import Role, Scheme, grids_of, shares_bytes

# Every scale of a grid is multiplied by the first and then divided by the second, in float32.
Globals: TypeAlias = tuple[Number, Number]
NO_GLOBALS: Globals = (1.0, 1.0)
# The part of an array's grids that a kernel's code depends on: each one's role and dtype.
GridTypes: TypeAlias = tuple[tuple[Role, DType], ...]


class Grid(NamedTuple):
    """Element `i` of an array has the entry `spec[i // block]`, axis by axis.

    Along any axis but the last two, a block has length 1 or else the grid has stride 0.
    """

    role: Role
    spec: Spec
    block: Shape

    def transposed(self) -> Grid:
        *batch, rows, columns = self.block
        return Grid(self.role, self.spec.transposed(), (*batch, columns, rows))


@cache
def grid_slot(role: Role, operand: str = "") -> str:
    """The slot that holds a grid. That of the scales is "grid", or "a_grid" for the operand "a"."""
    name = "grid" if role == "scale" else role
    return f"{operand}_{name}" if operand else name


class Scales(NamedTuple):
    """The grids that give an array's codes their values. The first holds the scales themselves.

    With `panels`, each is stored in that layout, and its strides mean nothing.
    """

    grids: tuple[Grid, ...]
    panels: Panels | None = None

    @staticmethod
    def only(grid: Spec, block: Shape) -> Scales:
        return Scales((Grid("scale", grid, block),))

    @staticmethod
    def of(scheme: Scheme, stored: Mapping[Role, Spec]) -> Scales:
        """From the arrays that hold the scheme's `stored_grids`."""
        nibbles: dict[Role, Integer] = {}
        if shares_bytes(scheme):
            nibbles = {"scale": Integer(4, False), "offset": Integer(4, False, low_bit=4)}
        grids = []
        for role, grid in grids_of(scheme).items():
            spec = replace(stored.get(role, stored["scale"]), dtype=nibbles.get(role, grid.dtype))
            grids.append(Grid(role, spec.broadcast_to(spec.shape), grid.extents(len(spec.shape))))
        return Scales(tuple(grids))

    @property
    def grid(self) -> Spec:
        return self.grids[0].spec

    @property
    def block(self) -> Shape:
        return self.grids[0].block

    @property
    def format(self) -> Format:
        assert isinstance(self.grid.dtype, Format)
        return self.grid.dtype

    @property
    def is_plain(self) -> bool:
        """Whether a value is simply its code times its scale."""
        return len(self.grids) == 1

    @property
    def types(self) -> GridTypes:
        return tuple((grid.role, grid.spec.dtype) for grid in self.grids)

    @property
    def slots(self) -> list[str]:
        """Where a cast finds each grid. An offset that shares the scale's byte is in its slot."""
        shared = (
            x for x in self.grids if isinstance(x.spec.dtype, Integer) and x.spec.dtype.low_bit
        )
        within = {grid.role for grid in shared}
        return [grid_slot("scale" if grid.role in within else grid.role) for grid in self.grids]

    def map(self, change: Callable[[Grid], Grid]) -> Scales:
        return self._replace(grids=tuple(map(change, self.grids)))


def as_bytes(codes: Spec) -> Spec:
    """The array that holds sub-byte codes."""
    return replace(codes, dtype=UINT8, shape=Bits(codes.dtype.bits).storage_shape(codes.shape))


@dataclass(frozen=True, eq=False)
class Operand:
    """One side of a product, of logical shape `codes.shape`.

    The storage holds that matrix, or its transpose if `flipped`. With `panels`, it holds `stored`
    in that layout, and the strides mean nothing.
    """

    codes: Spec
    scales: Scales | None = None
    panels: Panels | None = None
    flipped: bool = False
    finite: bool = False  # known to hold no infinity or NaN, in its codes or its scales
    rounds_input: bool = False  # whether it was packed with activations="int8"

    @property
    def sub_byte(self) -> bool:
        return self.scales is not None and self.codes.dtype.bits < 8

    @property
    def grids(self) -> tuple[Grid, ...]:
        return self.scales.grids if self.scales else ()

    @cached_property
    def roles(self) -> tuple[Role, ...]:
        return tuple(grid.role for grid in self.grids)

    @property
    def stored(self) -> Spec:
        """The array that the user gave: not flipped, and of bytes if the codes are sub-byte."""
        codes = self.codes.transposed() if self.flipped else self.codes
        return as_bytes(codes) if self.sub_byte else codes

    def transposed(self) -> Operand:
        scales = self.scales and self.scales.map(Grid.transposed)
        return replace(self, codes=self.codes.transposed(), scales=scales, flipped=not self.flipped)


class OperandData(NamedTuple):
    """An `Operand` with the memory that one call reads it from."""

    operand: Operand
    codes: Buffer
    grids: tuple[Buffer, ...] = ()
    globals: Globals = NO_GLOBALS

    def slots(self, name: str) -> dict[str, Any]:
        """The operand's slots. For "a", they are a and, with scales, a_grid, a_factor and so on."""
        if not self.grids:
            return {name: self.codes}
        values = (self.codes, *self.globals, *self.grids)
        return dict(zip(_slot_names(name, self.operand.roles), values, strict=True))

    @staticmethod
    def from_slots(operand: Operand, name: str, slots: dict[str, Any]) -> OperandData:
        if not operand.scales:
            return OperandData(operand, slots[name])
        codes, factor, divisor, *grids = (slots[x] for x in _slot_names(name, operand.roles))
        return OperandData(operand, codes, tuple(grids), (factor, divisor))


@cache
def _slot_names(name: str, roles: tuple[Role, ...]) -> tuple[str, ...]:
    return name, f"{name}_factor", f"{name}_divisor", *(grid_slot(role, name) for role in roles)
