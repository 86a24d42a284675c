"""The microkernels: for each, its tiles, its routine, when it suits, and its block sizes.

The limits on rows were measured on Zen 3, Zen 4 and Ice Lake.
"""

from __future__ import annotations

from fewbits.arrays.devices import AMD
from fewbits.backends.cpu.jit.compiler import Routine, Target
from fewbits.backends.cpu.matmul import amx, decoders, loops
from fewbits.backends.cpu.matmul.instructions import Instruction
from fewbits.backends.cpu.matmul.rounded import RoundedSums
from fewbits.backends.cpu.matmul.scaling import OperandForm, Scaling, scaling_of
from fewbits.backends.cpu.matmul.stages import ROW_STEP
from fewbits.formats.dtypes import INT8


class Microkernel:
    """The wide microkernel, which takes any weight. The others override what differs."""

    description = "the weight is decoded a block at a time"
    reads_panels = True  # or else the weight's own rows
    decodes_ahead = True  # once, into scratch, or else in registers for every tile
    sums = loops.TileSums

    def __init__(self, target: Target, instruction: Instruction, weight: OperandForm) -> None:
        # Decoding ahead is cheap enough to do exactly. But a packed weight keeps one decoder, so
        # that even its underflows are the same in any batch.
        fast = not self.decodes_ahead or weight.panels is not None
        self.target, self.instruction, self.weight = target, instruction, weight
        self.scaling = scaling_of(weight, instruction.operands, True, fast and self.reads_panels)
        self.decoder = decoders.decoder_for(target, instruction, weight, self.scaling, fast)
        self.in_place = not self.reads_panels or decoders.is_packed_for(target, weight, instruction)
        self.width = self.decoder.panels.width
        self.cache = 1 << (19 if target.vector_bits == 512 else 18)  # half of a typical L2

    @property
    def step(self) -> int:
        """The values of a row of `a` that it reads at a time, or 0 if the row must be staged."""
        return self.decoder.turn

    def accepts(self) -> bool:
        return True

    def suits(self, m: int, n: int, k: int) -> bool:
        """Whether it is faster at this size than the microkernels that are listed after it."""
        return True

    def tiles(self) -> list[tuple[int, int]]:
        """Each (mr, nr) keeps eight or more registers of sums busy, and leaves room to decode."""
        mr = 2 if self.instruction.lane.bits == 64 else 6 if self.width > 8 else 4
        # No other microkernel takes staged scales, so this one then serves few rows too.
        return [*(self.small_tiles() if self.scaling is Scaling.STAGED else []), (mr, self.width)]

    def small_tiles(self) -> list[tuple[int, int]]:
        tiles = [(1, 2)] if self.instruction.lane.bits == 64 else [(1, 4), (2, 2), (4, 1)]
        if len(tiles) > 1 and self.decoder.bits < 8 and self.target.registers == 16:
            tiles = [(1, 2), (2, 1), (4, 1)]  # tables take registers too; measured on Zen 5
        return [(mr, panels * self.width) for mr, panels in tiles]

    def routine(self, mr: int, nr: int) -> Routine:
        return loops.tile(self.target, self.sums, self.decoder.decoded, mr, nr, nr == self.width)

    def block_sizes(self, one_tile: bool) -> tuple[int, int, int]:
        """The largest (mc, nc, kc) that suit the caches. `one_tile` says that m <= mr."""
        kc = self.instruction.segment
        return 1056, self.cache // (kc * self.instruction.operands.itemsize), kc


def _suits_dots(weight: OperandForm) -> bool:
    return weight.contiguous and len(weight.grids) <= 1


class Narrow(Microkernel):
    """For a few rows, which do not repay decoding the panels into scratch."""

    description, decodes_ahead = "the weight's panels are decoded in registers", False
    tiles = Microkernel.small_tiles

    def accepts(self) -> bool:
        return not _suits_dots(self.weight) and self.scaling is not Scaling.STAGED

    def suits(self, m: int, n: int, k: int) -> bool:
        # On Intel's cores, decoding takes the same ports as multiplying.
        return m <= (32 if AMD in self.target.features else 12) and (2 * n > self.width or m < 4)

    def routine(self, mr: int, nr: int) -> Routine:
        return loops.tile(self.target, self.sums, self.decoder, mr, nr, False)

    def block_sizes(self, one_tile: bool) -> tuple[int, int, int]:
        if one_tile and self.in_place:  # the weight is read once, and need not stay in a cache
            return 48, 512, 4096
        return 48, self.cache // (128 * max(8, self.decoder.bits)), 512


class Dots(Microkernel):
    """For a few rows and an unpacked weight, which is then never copied."""

    description = "the weight is read in place and decoded in registers"
    reads_panels = decodes_ahead = False
    step = ROW_STEP

    def accepts(self) -> bool:
        return _suits_dots(self.weight) and self.scaling is not Scaling.STAGED

    def suits(self, m: int, n: int, k: int) -> bool:
        # Few outputs would leave most of a panel's lanes empty, and a short K a dot product's.
        return (m <= (2 if self.weight.sub_byte else 8) or 2 * n < self.width) and k >= self.width

    def tiles(self) -> list[tuple[int, int]]:
        return [(mr, nr // self.width) for mr, nr in self.small_tiles()[:2]]  # a row for a panel

    def routine(self, mr: int, nr: int) -> Routine:
        return loops.dots(self.target, self.decoder, mr, nr)

    def block_sizes(self, one_tile: bool) -> tuple[int, int, int]:
        return 48, 512 if one_tile and not self.decoder.grids else 64, 4096


class RoundedWide(Microkernel):
    """The wide microkernel for an input that is rounded to int8.

    An output has an integer sum and a float one, so tiles are half as large. Measured on Zen 5.
    """

    sums = RoundedSums

    def tiles(self) -> list[tuple[int, int]]:
        lanes = self.target.vector_bits // 32
        return [(6, 2 * lanes) if self.target.registers == 32 else (5, lanes)]


class RoundedNarrow(Narrow):
    """The narrow one for such an input. It reads a panel at a time, which memory serves best."""

    sums = RoundedSums

    def tiles(self) -> list[tuple[int, int]]:
        return [(mr, self.width) for mr in ((1, 2, 4) if self.target.registers == 32 else (1, 2))]

    def suits(self, m: int, n: int, k: int) -> bool:
        return m <= (32 if self.target.registers == 32 else 12)


class Matrix(Microkernel):
    """For AMX, at any size that its instruction accepts."""

    sums: type[loops.TileSums] = amx.MatrixSums
    step = 0

    def tiles(self) -> list[tuple[int, int]]:
        return [(amx.SIDE, amx.SIDE)]


class RoundedMatrix(Matrix):
    sums = amx.RoundedMatrixSums

    def tiles(self) -> list[tuple[int, int]]:
        return [(amx.HALF, amx.HALF)]


# The first that accepts the weight and suits the size.
MICROKERNELS: list[type[Microkernel]] = [Dots, Narrow, Microkernel]
ROUNDED_MICROKERNELS: list[type[Microkernel]] = [RoundedNarrow, RoundedWide]


def kinds_for(instruction: Instruction) -> list[type[Microkernel]]:
    if instruction.is_matrix:
        return [RoundedMatrix if instruction.operands == INT8 else Matrix]
    return ROUNDED_MICROKERNELS if instruction.operands == INT8 else MICROKERNELS
