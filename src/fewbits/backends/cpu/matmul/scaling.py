"""Where each operand's scales are applied. Nothing else makes that decision.

K is summed in segments, and it is cheapest to scale a segment's sum. A scale that changes within a
segment has to be applied sooner.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from fewbits.arrays.operands import GridTypes, Operand
from fewbits.formats.activations import runs_along_rows
from fewbits.formats.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT8, DType, Format, Integer
from fewbits.formats.packing import Bits, Panels
from fewbits.formats.schemes import WHOLE

SEGMENT = 128  # values of K in a segment, when scales change along K


class OperandForm(NamedTuple):
    """An operand without its sizes and strides: all that the choice of routines depends on."""

    dtype: DType
    sub_byte: bool
    panels: Panels | None  # if it was packed
    flipped: bool  # whether the storage holds the transpose
    contiguous: bool  # whether the storage has plain rows that run along K
    finite: bool  # known to hold no infinity or NaN
    grids: GridTypes
    blocks: tuple[int, ...]  # for each grid, the values of K that share an entry
    grid_panels: Panels | None  # if its grids were packed
    microscaled: bool

    @property
    def runs_along_k(self) -> bool:
        """Whether K is contiguous, once any sub-byte codes have a byte each."""
        return not self.flipped if self.sub_byte else self.contiguous

    @property
    def block(self) -> int:
        return self.blocks[0] if self.blocks else WHOLE

    @property
    def scales_within_bfloat16(self) -> bool:
        """Whether bfloat16 has the precision for every code times every scale."""
        (_, scale), *others = self.grids
        if others or not isinstance(scale, Format):
            return False
        code = self.dtype
        bits = code.bits - code.signed if isinstance(code, Integer) else 8
        bits = code.mantissa_bits + 1 if isinstance(code, Format) else bits
        return bits + scale.mantissa_bits <= BFLOAT16.mantissa_bits


def is_shifted(grids: GridTypes) -> bool:
    return any(role in ("zero_point", "offset") for role, _ in grids)


def form_of(operand: Operand) -> OperandForm:
    codes, scales, sub_byte = operand.codes, operand.scales, operand.sub_byte
    dense = codes.strides[-1] == codes.dtype.itemsize or codes.shape[-1] == 1
    if sub_byte:
        dense = not operand.flipped and codes.strides[-1] in (0, 1)
    storage = (operand.panels, operand.flipped, dense and not operand.panels, operand.finite)
    types, panels = (scales.types, scales.panels) if scales else ((), None)
    blocks = tuple(grid.block[-1] for grid in operand.grids)
    return OperandForm(
        codes.dtype, sub_byte, *storage, types, blocks, panels, is_microscaled(operand)
    )


def is_microscaled(operand: Operand) -> bool:
    """Whether a microkernel reads its grids, a block at a time.

    The blocks must be runs along K: short ones, as in the MX formats, or with more than a scale.
    """
    blocks = [grid.block for grid in operand.grids]
    return bool(blocks) and runs_along_rows(blocks) and (blocks[0][-1] < SEGMENT or len(blocks) > 1)


class Scaling(Enum):
    """What an operand's scales multiply."""

    NOTHING = auto()
    SEGMENT_SUMS = auto()
    BLOCK_SUMS = auto()  # the sum over each of the weight's blocks, in a microkernel
    CODES = auto()  # the weight's values, as the decoder makes them
    STAGED = auto()  # the values in scratch, in a pass of their own


def scaling_of(x: OperandForm, operands: DType, is_weight: bool, blocks: bool = False) -> Scaling:
    """`operands` is the instruction's type. `blocks` says that BLOCK_SUMS may be used."""
    if not x.grids:
        return Scaling.NOTHING
    if stages_globals(operands, is_weight):
        return Scaling.STAGED
    if x.block % SEGMENT == 0 and len(x.grids) == 1:
        return Scaling.SEGMENT_SUMS
    if not (is_weight and x.microscaled):
        return Scaling.STAGED
    if operands == INT8:
        return Scaling.BLOCK_SUMS
    if not blocks or is_shifted(x.grids) or x.block < Bits(x.dtype.bits).codes_per(32):
        return Scaling.CODES
    # Scaling sums saves a quarter of the work on one row, and adds up to a fifth on many. The
    # bfloat16 instruction finishes a block twice as soon, so there it is the second choice.
    prefers_sums = operands == FLOAT32 or not x.scales_within_bfloat16
    return Scaling.BLOCK_SUMS if prefers_sums else Scaling.CODES


def stages_globals(operands: DType, is_weight: bool) -> bool:
    """Whether a global scale multiplies the staged values, and not the segments' sums.

    A quantized value is defined in float32. A float64 product must see it rounded that way, and so
    must the rounding of an input to int8.
    """
    return operands == FLOAT64 or (operands == INT8 and not is_weight)
