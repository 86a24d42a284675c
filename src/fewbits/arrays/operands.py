"""Any array, whether plain, quantized or packed, as a product or attention reads it.

Scaled codes of 4 and 6 bits are always stored as `Bits`. Their `Spec` has the logical shape, and
the strides of the bytes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from fewbits.arrays.buffers import Buffer, Number, Spec
from fewbits.formats.dtypes import UINT8, Format
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits, Panels

# Every scale of a grid is multiplied by the first and then divided by the second, in float32.
Globals: TypeAlias = tuple[Number, Number]
NO_GLOBALS: Globals = (1.0, 1.0)


class Scales(NamedTuple):
    """Element `i` of an array has the scale `grid[i // block]`, axis by axis.

    Along any axis but the last two, a block has length 1 or else the grid has stride 0.
    """

    grid: Spec
    block: Shape

    @property
    def format(self) -> Format:
        assert isinstance(self.grid.dtype, Format)
        return self.grid.dtype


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

    @property
    def sub_byte(self) -> bool:
        return self.scales is not None and self.codes.dtype.bits < 8

    @property
    def stored(self) -> Spec:
        """The array that the user gave: not flipped, and of bytes if the codes are sub-byte."""
        codes = self.codes.transposed() if self.flipped else self.codes
        return as_bytes(codes) if self.sub_byte else codes

    def transposed(self) -> Operand:
        scales = self.scales
        if scales:
            *batch, rows, columns = scales.block
            scales = Scales(scales.grid.transposed(), (*batch, columns, rows))
        return Operand(self.codes.transposed(), scales, self.panels, not self.flipped, self.finite)


class OperandData(NamedTuple):
    """An `Operand` with the memory that one call reads it from."""

    operand: Operand
    codes: Buffer
    grid: Buffer | None = None
    globals: Globals = NO_GLOBALS

    def slots(self, name: str) -> dict[str, Any]:
        """The operand's slots. For the name "a", they are a, a_grid, a_factor and a_divisor."""
        grid, factor, divisor = _slot_names(name)
        times, over = self.globals
        return {name: self.codes, grid: self.grid, factor: times, divisor: over}

    @staticmethod
    def from_slots(operand: Operand, name: str, slots: dict[str, Any]) -> OperandData:
        grid, factor, divisor = (slots[slot] for slot in _slot_names(name))
        return OperandData(operand, slots[name], grid, (factor, divisor))


@cache
def _slot_names(name: str) -> tuple[str, str, str]:
    return f"{name}_grid", f"{name}_factor", f"{name}_divisor"
