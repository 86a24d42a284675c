"""How a microkernel turns a weight's stored codes into operands, in registers.

A new way to decode is one more subclass of `Decoder`, listed in `DECODERS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import ClassVar

from fewbits.arrays.operands import Operand
from fewbits.backends.cpu import bits, memory
from fewbits.backends.cpu.decode import by_shifting, decode
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value
from fewbits.backends.cpu.matmul.instructions import FLOAT32_FMA, Instruction
from fewbits.backends.cpu.matmul.scaling import OperandForm, Scaling, form_of
from fewbits.backends.cpu.primitives import converts_half, panel_width, subnormals_are_free
from fewbits.backends.shared.decode import fits_half, through_half
from fewbits.backends.shared.types import U32, code_type, uint
from fewbits.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, Format
from fewbits.formats.packing import Bits, Panels


@dataclass(frozen=True)
class Decoder:
    """Decodes any dtype exactly, from whole bytes. The others override what differs."""

    target: Target
    dtype: DType
    instruction: Instruction
    panels: Panels  # the layout that it reads
    finite: bool = False  # whether it may assume that no code or scale is infinite or NaN
    scale: Format | None = None  # the format of the block scales, if the microkernel applies them
    scales_sums: bool = False  # whether they multiply each block's sum, or else each code

    # A shortcut only moves a code's fields into those of this format, and leaves the bias as it
    # was. Its values are too small by 2^deficit, and `stages.lift` makes up for that.
    shortcut: ClassVar[Format | None] = None

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        return True

    @classmethod
    def layout(cls, target: Target, dtype: DType) -> Panels:
        """Whatever can become bfloat16 comes in pairs along K, as that instruction takes it."""
        return Panels(panel_width(target), 2 if dtype.itemsize == 1 or dtype == BFLOAT16 else 1)

    @property
    def bits(self) -> int:
        """The room that one code takes in a panel."""
        return 8 * self.dtype.itemsize

    @property
    def group(self) -> int:
        """Values of K in one step of a panel. Sub-byte codes fill whole 32-bit words."""
        return Bits(self.bits).codes_per(32) if self.bits < 8 else self.panels.group

    def load(self, address: Value, lanes: int, count: Value) -> Value:
        """Up to `count` codes from a plain row, one in each lane."""
        return memory.load(address, code_type(self.dtype)[lanes], self.dtype.itemsize, count)

    def convert(self, codes: Value) -> Value:
        """Operands from codes that have a lane each."""
        return self.instruction.from_codes(self.target, codes, self.dtype)

    def read(self, address: Value, lanes: int) -> Iterable[Value]:
        """One step of a panel, as vectors of operands for `lanes` outputs, in order of K."""
        code = code_type(self.dtype)
        if self.group == self.instruction.group:
            return [self.convert(address.load(code[lanes * self.group]))]
        words = address.load(uint(code.bits * self.group)[lanes])
        return [self.convert((words >> code.bits * i).to(code)) for i in range(self.group)]

    @property
    def format(self) -> Format:
        assert isinstance(self.dtype, Format)
        return self.dtype

    @property
    def deficit(self) -> int:
        return self.shortcut.bias - self.format.bias if self.shortcut else 0

    @property
    def decoded(self) -> Decoder:
        """The decoder of panels that this one has already decoded into scratch."""
        panels = Panels(self.panels.width, self.instruction.group)
        scaling = (self.finite, self.scale, True) if self.scales_sums else (False, None, False)
        return Decoder(self.target, self.instruction.operands, self.instruction, panels, *scaling)

    def scales(self, address: Value, lanes: int) -> Value:
        assert self.scale
        codes = address.load(code_type(self.scale)[lanes])
        return decode(self.target, codes, self.scale, FLOAT32, self.finite)

    def reader(self, scales_at: Value, lanes: int) -> Callable[[Value], Iterable[Value]]:
        """`read` for the steps of one block, with its scales if they multiply the codes."""
        if not self.scale or self.scales_sums:
            return lambda address: self.read(address, lanes)
        scales, plain = self.scales(scales_at, lanes), replace(self, instruction=FLOAT32_FMA)
        return lambda at: self.instruction.from_columns(x * scales for x in plain.read(at, lanes))


class ThroughHalf(Decoder):
    """Moves a small float's fields into a float16, which the hardware widens."""

    shortcut = FLOAT16

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        fits = isinstance(weight.dtype, Format) and fits_half(weight.dtype)
        return fits and instruction is FLOAT32_FMA and converts_half(target)

    def convert(self, codes: Value) -> Value:
        return through_half(codes, self.format, self.finite)


class ShiftedBytes(Decoder):
    """Shifts finite 8-bit floats into float32, four from each lane. Subnormals stay subnormal."""

    shortcut = FLOAT32

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        dtype = weight.dtype
        fits = isinstance(dtype, Format) and dtype.bits == 8 and dtype.signed and weight.finite
        is_laid_out = weight.panels == cls.layout(target, dtype) and not weight.flipped
        is_quick = instruction is FLOAT32_FMA and subnormals_are_free(target)
        return fits and is_laid_out and is_quick and not weight.microscaled

    @classmethod
    def layout(cls, target: Target, dtype: DType) -> Panels:
        return Panels(panel_width(target), 4)

    def read(self, address: Value, lanes: int) -> Iterable[Value]:
        return by_shifting(address.load(U32[lanes]), self.format)


class LookedUpWords(Decoder):
    """Looks up 4- and 6-bit codes in tables. A lane is 32 bits of one output's codes:

    bit  31     28 27     24       7       4 3       0
        |  k + 7  |  k + 6  | ... |  k + 1  |    k    |    (with 6 bits, 16 codes span 3 words)
    """

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        return weight.sub_byte and not weight.flipped

    @classmethod
    def layout(cls, target: Target, dtype: DType) -> Panels:
        """The panels are of bytes, and are padded to words that end with a whole code."""
        return Panels(panel_width(target), 4, Bits(dtype.bits).codes_per(32) * dtype.bits // 8)

    @property
    def bits(self) -> int:
        return self.dtype.bits

    def load(self, address: Value, lanes: int, count: Value) -> Value:
        return bits.load(address, self.bits, lanes, 1, count)

    def read(self, address: Value, lanes: int) -> Iterable[Value]:
        offsets = range(0, self.group * self.bits * lanes // 8, 4 * lanes)
        words = [(address + offset).load(U32[lanes]) for offset in offsets]
        return self.instruction.from_columns(bits.decode_words(self.target, words, self.format))


class ShiftedNibbles(LookedUpWords):
    """Shifts packed 4-bit floats into float32, eight from each lane."""

    shortcut = FLOAT32

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        fits = super().accepts(target, weight, instruction) and weight.dtype.bits == 4
        is_quick = instruction is FLOAT32_FMA and subnormals_are_free(target)
        return fits and is_quick and weight.panels is not None

    def read(self, address: Value, lanes: int) -> Iterable[Value]:
        words = address.load(U32[lanes])
        low, high = (by_shifting(part, self.format) for part in (words << 4, words))
        return chain.from_iterable(zip(low, high, strict=True))


DECODERS = [ShiftedNibbles, LookedUpWords, ShiftedBytes, ThroughHalf, Decoder]  # the best first


def decoder_for(
    target: Target, instruction: Instruction, weight: OperandForm, scaling: Scaling, fast: bool
) -> Decoder:
    """The first that accepts the weight. `fast` allows a shortcut, unless scales are staged."""
    allowed = (x for x in DECODERS if not x.shortcut or (fast and scaling is not Scaling.STAGED))
    kind = next(x for x in allowed if x.accepts(target, weight, instruction))
    packed = weight.panels if is_packed_for(target, weight) else None
    scale = weight.scale if scaling in (Scaling.CODES, Scaling.BLOCK_SUMS) else None
    panels, on_sums = packed or kind.layout(target, weight.dtype), scaling is Scaling.BLOCK_SUMS
    finite = weight.finite and kind is not Decoder  # which has one routine for all its weights
    return kind(target, weight.dtype, instruction, panels, finite, scale, on_sums)


def packed_panels(target: Target, weight: Operand | OperandForm) -> Panels:
    """The layout of the best decoder that could read the weight, once packed and found finite."""
    form = form_of(weight) if isinstance(weight, Operand) else weight
    for kind in DECODERS:
        panels = kind.layout(target, form.dtype)
        if kind.accepts(target, form._replace(panels=panels, finite=True), FLOAT32_FMA):
            break
    return panels


def is_packed_for(target: Target, weight: OperandForm) -> bool:
    return not weight.flipped and weight.panels == packed_panels(target, weight)
