"""How a microkernel turns a weight's stored codes into operands, in registers.

A new way to decode is one more subclass of `Decoder`, listed in `DECODERS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import ClassVar

from fewbits.arrays.operands import GridTypes, Operand
from fewbits.backends.cpu import bits, memory
from fewbits.backends.cpu.decode import by_shifting, decode
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, shuffle
from fewbits.backends.cpu.matmul.instructions import FLOAT32_FMA, Instruction
from fewbits.backends.cpu.matmul.integer_dots import IntegerDot, baseline_dot
from fewbits.backends.cpu.matmul.scaling import OperandForm, Scaling, form_of, is_shifted
from fewbits.backends.cpu.primitives import converts_half, panel_width, subnormals_are_free
from fewbits.backends.shared.decode import fits_half, through_half
from fewbits.backends.shared.scaling import Affine
from fewbits.backends.shared.types import F32, I32, U8, U32, code_type, uint
from fewbits.backends.shared.values import minimum
from fewbits.formats.dtypes import BFLOAT16, E2M1, FLOAT16, FLOAT32, INT8, DType, Format, Integer
from fewbits.formats.elements import OCP_INT8, WholeNumbers, whole_numbers
from fewbits.formats.packing import K_STEP, Bits, Panels
from fewbits.formats.schemes import Role
from fewbits.plan.calls import Matmul


@dataclass(frozen=True)
class Decoder:
    """Decodes any dtype exactly, from whole bytes. The others override what differs."""

    target: Target
    dtype: DType
    instruction: Instruction
    panels: Panels  # the layout that it reads
    finite: bool = False  # whether it may assume that no code or scale is infinite or NaN
    grids: GridTypes = ()  # those that the microkernel applies
    blocks: tuple[int, ...] = ()  # the values of K that share an entry of each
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
        scaling = (self.finite, self.grids, self.blocks, True) if self.scales_sums else ()
        return Decoder(self.target, self.instruction.operands, self.instruction, panels, *scaling)

    @property
    def turn(self) -> int:
        """Values of K in one turn of a microkernel's loop."""
        return max(K_STEP, self.group)

    def affine(self, lines: list[Value], k: Value, lanes: int) -> Affine[Value]:
        """The scales of `lanes` outputs at `k`, given where their entries of each grid start."""
        entries = {}
        for (role, dtype), block, line in zip(self.grids, self.blocks, lines, strict=True):
            at = line + (k >> block.bit_length() - 1) * (self.panels.width * dtype.itemsize)
            codes = at.load(code_type(dtype)[lanes])
            entries[role] = decode(self.target, codes, dtype, FLOAT32, self.finite)
        return Affine.of(entries)

    def affines(
        self, lines: list[Value], start: Value, stop: Value, lanes: int
    ) -> list[Affine[Value]]:
        """`affine` for each block in a turn from `start`. Past `stop`, the last is repeated."""
        later = (minimum(start + k, stop - 1) for k in range(0, self.turn, self.blocks[0])[1:])
        return [self.affine(lines, k, lanes) for k in (start, *later)]

    def reader(
        self, lines: list[Value], start: Value, stop: Value, lanes: int
    ) -> Callable[[Value], Iterable[Value]]:
        """`read` for the steps of a block, with its scales if they apply to the codes."""
        if not self.grids or self.scales_sums:
            return lambda address: self.read(address, lanes)
        affines, plain = (
            self.affines(lines, start, stop, lanes),
            replace(self, instruction=FLOAT32_FMA),
        )
        return lambda at: self.instruction.from_columns(
            affines[i // self.blocks[0]].values(x) for i, x in enumerate(plain.read(at, lanes))
        )


class ThroughHalf(Decoder):
    """Moves a small float's fields into a float16, which the hardware widens."""

    shortcut = FLOAT16

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        fits = isinstance(weight.dtype, Format) and fits_half(weight.dtype)
        return fits and instruction is FLOAT32_FMA and converts_half(target)

    def convert(self, codes: Value) -> Value:
        return through_half(codes, self.format, self.finite)


def _can_shift(dtype: DType) -> bool:
    """Whether `by_shifting` takes the format, and a float32 can make up for its deficit."""
    return (
        isinstance(dtype, Format) and dtype.signed and dtype.exponent_bits < 8 and dtype.bias >= 0
    )


class ShiftedBytes(Decoder):
    """Shifts finite 8-bit floats into float32, four from each lane. Subnormals stay subnormal."""

    shortcut = FLOAT32

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        dtype = weight.dtype
        fits = _can_shift(dtype) and dtype.bits == 8 and weight.finite
        is_laid_out = weight.panels == cls.layout(target, dtype) and not weight.flipped
        is_quick = instruction is FLOAT32_FMA and subnormals_are_free(target)
        return fits and is_laid_out and is_quick and not weight.microscaled

    @classmethod
    def layout(cls, target: Target, dtype: DType) -> Panels:
        return Panels(panel_width(target), 4)

    def read(self, address: Value, lanes: int) -> Iterable[Value]:
        return by_shifting(address.load(U32[lanes]), self.format)


class SignedBytes(Decoder):
    """Converts 8-bit integers, four from each lane."""

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        is_laid_out = weight.panels == cls.layout(target, weight.dtype) and not weight.flipped
        return weight.dtype in (INT8, OCP_INT8) and is_laid_out

    @classmethod
    def layout(cls, target: Target, dtype: DType) -> Panels:
        return Panels(panel_width(target), 4)

    def read(self, address: Value, lanes: int) -> Iterable[Value]:
        words = address.load(I32[lanes])
        whole = ((words << 24 - 8 * i >> 24).to(F32) for i in range(4))
        unit = OCP_INT8.unit if self.dtype == OCP_INT8 else None
        return self.instruction.from_columns(x * unit if unit else x for x in whole)


class LookedUpWords(Decoder):
    """Looks up or converts codes of fewer than 8 bits. A lane is 32 bits of one output's codes:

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
        values = bits.decode_words(self.target, self.words(address, lanes), self.dtype)
        return self.instruction.from_columns(values)

    def words(self, address: Value, lanes: int) -> list[Value]:
        """The words that hold one step of a panel."""
        offsets = range(0, self.group * self.bits * self.panels.width // 8, 4 * self.panels.width)
        return [(address + offset).load(U32[lanes]) for offset in offsets]


class ShiftedNibbles(LookedUpWords):
    """Shifts packed 4-bit floats into float32, eight from each lane."""

    shortcut = FLOAT32

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        fits = super().accepts(target, weight, instruction) and weight.dtype == E2M1
        is_quick = instruction is FLOAT32_FMA and subnormals_are_free(target)
        return fits and is_quick and weight.panels is not None

    def read(self, address: Value, lanes: int) -> Iterable[Value]:
        words = address.load(U32[lanes])
        low, high = (by_shifting(part, self.format) for part in (words << 4, words))
        return chain.from_iterable(zip(low, high, strict=True))


class RaisedNibbles(LookedUpWords):
    """Moves each int4 to the top of its lane and converts that, so it is too large by 2^28."""

    shortcut = FLOAT32

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        fits = super().accepts(target, weight, instruction) and weight.dtype == Integer(4, True)
        is_quick = instruction is FLOAT32_FMA and target.vector_bits == 256
        return fits and is_quick and weight.panels is not None

    @property
    def deficit(self) -> int:
        return -28

    def read(self, address: Value, lanes: int) -> Iterator[Value]:
        words, size = address.load(U32[lanes]), 4 * lanes
        halves = [(part & 0xF0F0F0F0).view(U8) for part in (words << 4, words)]
        for byte, half in product(range(4), halves):
            picks = (i - 3 + byte if i % 4 == 3 else size + i for i in range(size))
            yield shuffle(half, half.constant(0), picks).view(I32).to(F32)


class WholeBytes(LookedUpWords):
    """Gives an integer dot product its operands: in each lane, four codes as biased whole numbers.

    Codes of 4 or 2 bits come out in the order that takes the fewest steps, and the input is put in
    the same. For 4 bits, the bytes of one vector have k, k + 2, k + 4 and k + 6.
    """

    instruction: IntegerDot

    @classmethod
    def accepts(cls, target: Target, weight: OperandForm, instruction: Instruction) -> bool:
        return isinstance(instruction, IntegerDot)

    @classmethod
    def layout(cls, target: Target, dtype: DType) -> Panels:
        return Panels(panel_width(target), 4, Matmul.ROUNDED_BLOCK * dtype.bits // 8)

    @property
    def group(self) -> int:
        return Bits(self.bits).codes_per(32)

    @property
    def run(self) -> int:
        """Values of K over which neither the weight's scale changes, nor the input's."""
        return min((Matmul.ROUNDED_BLOCK, *self.blocks))

    @property
    def turn(self) -> int:
        return max(self.run, self.group)

    @property
    def whole(self) -> WholeNumbers:
        found = whole_numbers(self.dtype)
        assert found
        return found

    @property
    def bias(self) -> int:
        return self.instruction.bias(min(self.whole.table), max(self.whole.table))

    @property
    def spread(self) -> int:
        return max(self.whole.table) - min(*self.whole.table, 0)

    @property
    def order(self) -> list[int]:
        """Which of a block's values each byte of the operands stands for."""
        per_byte = 8 // self.dtype.bits if self.dtype.bits in (2, 4) else 1
        starts = range(0, Matmul.ROUNDED_BLOCK, 4 * per_byte)
        return [k + i + j * per_byte for k in starts for i in range(per_byte) for j in range(4)]

    @property
    def decoded(self) -> Decoder:
        """Several grids are decoded ahead too, to a float32 scale and any offset."""
        decoded = _DecodedBytes(**vars(self))
        if len(self.grids) < 2:
            return decoded
        roles: list[Role] = ["scale", "offset"] if is_shifted(self.grids) else ["scale"]
        grids = tuple((role, FLOAT32) for role in roles)
        return replace(decoded, grids=grids, blocks=self.blocks[:1] * len(roles))

    def affine(self, lines: list[Value], k: Value, lanes: int) -> Affine[Value]:
        """With an offset in place of any zero point."""
        scale, zero_point, offset = super().affine(lines, k, lanes)
        return Affine(scale, None, offset if zero_point is None else -zero_point * scale)

    def read(self, address: Value, lanes: int) -> Iterator[Value]:
        table = [number + self.bias for number in self.whole.table]
        for codes in bits.in_bytes(self.words(address, lanes), self.bits):
            yield bits.translated(self.target, codes.view(U8), table).view(I32)


class _DecodedBytes(WholeBytes):
    """Reads what `WholeBytes` has left in scratch."""

    @property
    def bits(self) -> int:
        return 8

    def read(self, address: Value, lanes: int) -> Iterator[Value]:
        yield address.load(I32[lanes])


# The best first.
DECODERS = [
    WholeBytes,
    ShiftedNibbles,
    RaisedNibbles,
    LookedUpWords,
    ShiftedBytes,
    SignedBytes,
    ThroughHalf,
    Decoder,
]


def decoder_for(
    target: Target, instruction: Instruction, weight: OperandForm, scaling: Scaling, fast: bool
) -> Decoder:
    """The first that accepts the weight. `fast` allows a shortcut, unless scales are staged."""
    allowed = (x for x in DECODERS if not x.shortcut or (fast and scaling is not Scaling.STAGED))
    kind = next(x for x in allowed if x.accepts(target, weight, instruction))
    packed = weight.panels if is_packed_for(target, weight, instruction) else None
    panels = packed or kind.layout(target, weight.dtype)
    finite = weight.finite and kind is not Decoder  # which has one routine for all its weights
    decoder = kind(target, weight.dtype, instruction, panels, finite)
    if scaling not in (Scaling.CODES, Scaling.BLOCK_SUMS):
        return decoder
    on_sums = scaling is Scaling.BLOCK_SUMS
    return replace(decoder, grids=weight.grids, blocks=weight.blocks, scales_sums=on_sums)


def _best_layout(target: Target, weight: OperandForm, instruction: Instruction) -> Panels:
    """That of the best decoder that could read the weight, once packed and found finite."""
    instruction = instruction if isinstance(instruction, IntegerDot) else FLOAT32_FMA
    for kind in DECODERS:
        panels = kind.layout(target, weight.dtype)
        if kind.accepts(target, weight._replace(panels=panels, finite=True), instruction):
            break
    return panels


def packed_panels(target: Target, weight: Operand) -> Panels:
    instruction = baseline_dot(target) if weight.rounds_input else FLOAT32_FMA
    return _best_layout(target, form_of(weight), instruction)


def is_packed_for(target: Target, weight: OperandForm, instruction: Instruction) -> bool:
    return not weight.flipped and weight.panels == _best_layout(target, weight, instruction)
