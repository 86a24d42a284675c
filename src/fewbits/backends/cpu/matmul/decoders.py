"""How a microkernel turns a weight's stored codes into operands, in registers.

A new kind of weight is one more subclass of `Decoder`, listed in `DECODERS`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import ClassVar

from fewbits.arrays.operands import Operand
from fewbits.backends.cpu import bits, memory
from fewbits.backends.cpu.decode import by_shifting, decode
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value
from fewbits.backends.cpu.matmul.instructions import FLOAT32_FMA, Instruction
from fewbits.backends.cpu.matmul.scaling import OperandForm, form_of
from fewbits.backends.cpu.primitives import converts_half, panel_width, subnormals_are_free
from fewbits.backends.shared.decode import fits_half, through_half
from fewbits.backends.shared.types import U32, code_type, uint
from fewbits.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, Format
from fewbits.formats.packing import K_STEP, Bits, Panels


@dataclass(frozen=True)
class Decoder:
    """Decodes any dtype exactly, from whole bytes. The others override what differs."""

    dtype: DType
    instruction: Instruction
    panels: Panels  # the layout that it reads
    finite: bool = False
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
        """The room that one code takes."""
        return 8 * self.dtype.itemsize

    @property
    def group(self) -> int:
        """Values of K in one step of a panel."""
        return self.panels.group

    def load(self, address: Value, lanes: int, count: Value) -> Value:
        """Up to `count` codes from a plain row, one in each lane."""
        return memory.load(address, code_type(self.dtype)[lanes], self.dtype.itemsize, count)

    def convert(self, target: Target, codes: Value) -> Value:
        """Operands from codes that have a lane each."""
        return self.instruction.from_codes(target, codes, self.dtype)

    def read(self, target: Target, address: Value, lanes: int) -> Iterable[Value]:
        """One step of a panel, as vectors of operands for `lanes` outputs, in order of K."""
        code = code_type(self.dtype)
        if self.group == self.instruction.group:
            return [self.convert(target, address.load(code[lanes * self.group]))]
        words = address.load(uint(code.bits * self.group)[lanes])
        return [self.convert(target, (words >> code.bits * i).to(code)) for i in range(self.group)]

    # The rest follows from the methods above.

    @property
    def format(self) -> Format:
        assert isinstance(self.dtype, Format)
        return self.dtype

    @property
    def deficit(self) -> int:
        return self.shortcut.bias - self.format.bias if self.shortcut else 0

    @property
    def step(self) -> int:
        """Values of K in one turn of a microkernel's inner loop."""
        return max(K_STEP, self.group)

    @property
    def scale_size(self) -> int:
        return self.scale.itemsize if self.scale else 0

    @property
    def decoded(self) -> Decoder:
        """The decoder of panels that this one has already decoded into scratch."""
        operands, panels = (
            self.instruction.operands,
            Panels(self.panels.width, self.instruction.group),
        )
        scaling = (self.finite, self.scale, True) if self.scales_sums else (False, None, False)
        return Decoder(operands, self.instruction, panels, *scaling)

    def scales(self, target: Target, address: Value, lanes: int, of_sums: bool) -> Value | None:
        """One block's scales for its sums, or for its codes. None if they go elsewhere."""
        if self.scale is None or of_sums != self.scales_sums:
            return None
        codes = address.load(code_type(self.scale)[lanes])
        return decode(target, codes, self.scale, FLOAT32, self.finite)

    def convert_scaled(self, target: Target, codes: Value, scales: Value | None) -> Value:
        if scales is None:
            return self.convert(target, codes)
        values = replace(self, instruction=FLOAT32_FMA).convert(target, codes)
        return self.instruction.from_row(values * scales)

    def read_scaled(
        self, target: Target, address: Value, lanes: int, scales: Value | None
    ) -> Iterable[Value]:
        if scales is None:
            return self.read(target, address, lanes)
        vectors = replace(self, instruction=FLOAT32_FMA).read(target, address, lanes)
        return self.instruction.from_columns(vector * scales for vector in vectors)


class ThroughHalf(Decoder):
    """Moves a small float's fields into a float16, which the hardware widens."""

    shortcut = FLOAT16

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        fits = isinstance(weight.dtype, Format) and fits_half(weight.dtype)
        return fits and instruction is FLOAT32_FMA and converts_half(target)

    def convert(self, target: Target, codes: Value) -> Value:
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

    def read(self, target: Target, address: Value, lanes: int) -> Iterable[Value]:
        return by_shifting(address.load(U32[lanes]), self.format)


class LookedUpWords(Decoder):
    """Looks up 4- and 6-bit codes, of which each lane holds 32 bits. Three words hold 16 of 6 bits.

    bit   31  28 27  24       7    4 3    0
         | k + 7 | k + 6 | ... | k + 1 |   k   |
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

    @property
    def group(self) -> int:
        return Bits(self.bits).codes_per(32)

    def load(self, address: Value, lanes: int, count: Value) -> Value:
        return bits.load(address, self.bits, lanes, 1, count)

    def read(self, target: Target, address: Value, lanes: int) -> Iterable[Value]:
        offsets = range(0, self.group * self.bits * lanes // 8, 4 * lanes)
        words = [(address + offset).load(U32[lanes]) for offset in offsets]
        return self.instruction.from_columns(bits.decode_words(target, words, self.format))


class ShiftedNibbles(LookedUpWords):
    """Shifts packed 4-bit floats into float32, eight from each lane."""

    shortcut = FLOAT32

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        fits = super().accepts(target, weight, instruction) and weight.dtype.bits == 4
        is_quick = instruction is FLOAT32_FMA and subnormals_are_free(target)
        return fits and is_quick and weight.panels is not None

    def read(self, target: Target, address: Value, lanes: int) -> Iterable[Value]:
        words = address.load(U32[lanes])
        low, high = (by_shifting(part, self.format) for part in (words << 4, words))
        return chain.from_iterable(zip(low, high, strict=True))


# The first that accepts a weight reads it.
DECODERS = [ShiftedNibbles, LookedUpWords, ShiftedBytes, ThroughHalf, Decoder]


def best_panels(target: Target, weight: OperandForm) -> Panels:
    """The layout of the best decoder that could read the weight, once packed and found finite."""
    for decoder in DECODERS:
        panels = decoder.layout(target, weight.dtype)
        if decoder.accepts(target, weight._replace(panels=panels, finite=True), FLOAT32_FMA):
            break
    return panels


def packed_panels(target: Target, weight: Operand) -> Panels:
    return best_panels(target, form_of(weight))
