"""Where each operand's scales are applied. Nothing else makes that decision.

K is summed in segments, and it is cheapest to scale a segment's sum. A scale that changes within a
segment has to be applied sooner.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from fewbits.arrays.operands import Operand
from fewbits.formats.dtypes import FLOAT32, FLOAT64, DType, Format
from fewbits.formats.packing import Panels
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
    scale: Format | None  # the format of its scales
    block: int  # values of K that share a scale
    microscaled: bool

    @property
    def runs_along_k(self) -> bool:
        """Whether K is contiguous, once any sub-byte codes have a byte each."""
        return not self.flipped if self.sub_byte else self.contiguous


def form_of(operand: Operand) -> OperandForm:
    codes, scales, sub_byte = operand.codes, operand.scales, operand.sub_byte
    dense = codes.strides[-1] == codes.dtype.itemsize or codes.shape[-1] == 1
    if sub_byte:
        dense = not operand.flipped and codes.strides[-1] in (0, 1)
    storage = (operand.panels, operand.flipped, dense and not operand.panels, operand.finite)
    scale, block = (scales.format, scales.block[-1]) if scales else (None, WHOLE)
    return OperandForm(codes.dtype, sub_byte, *storage, scale, block, is_microscaled(operand))


def is_microscaled(operand: Operand) -> bool:
    """Whether each scale covers a short run along K, as in the MX formats and NVFP4."""
    return operand.scales is not None and operand.scales.block[-2:] in ((1, 16), (1, 32), (1, 64))


class Scaling(Enum):
    """What an operand's scales multiply."""

    NOTHING = auto()
    SEGMENT_SUMS = auto()
    BLOCK_SUMS = auto()  # the sum over each of the weight's blocks, in a microkernel
    CODES = auto()  # the weight's values, as the decoder makes them
    STAGED = auto()  # the values in scratch, in a pass of their own


def scaling_of(x: OperandForm, operands: Format, is_weight: bool, blocks: bool = False) -> Scaling:
    """`operands` is the instruction's format. `blocks` says that BLOCK_SUMS may be used."""
    if x.scale is None:
        return Scaling.NOTHING
    if x.block % SEGMENT == 0 and not stages_globals(operands):
        return Scaling.SEGMENT_SUMS
    if stages_globals(operands) or not (is_weight and x.microscaled):
        return Scaling.STAGED
    # Scaling sums saves a quarter of the work on one row, and adds up to a fifth on many. The
    # bfloat16 instruction finishes a block twice as soon, so there it would cost too much.
    return Scaling.BLOCK_SUMS if blocks and operands == FLOAT32 else Scaling.CODES


def stages_globals(operands: Format) -> bool:
    """Whether a global scale multiplies the staged values, and not the segments' sums.

    A quantized value is defined in float32, so a float64 product must see it rounded that way.
    """
    return operands == FLOAT64
