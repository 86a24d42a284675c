"""The microkernels: for each, its tiles, its routine, when it suits and its block sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from fewbits.arrays.devices import AMD
from fewbits.backends.cpu.jit.compiler import Routine, Target
from fewbits.backends.cpu.matmul import loops
from fewbits.backends.cpu.matmul.decoders import Decoder
from fewbits.backends.cpu.matmul.scaling import OperandForm, Scaling
from fewbits.formats.dtypes import FLOAT64


class BlockSizes(NamedTuple):
    """The most that suit the caches."""

    mc: int
    nc: int
    kc: int


class Microkernel(ABC):
    """One way to multiply a tile. The limits on rows were measured on Zen 3, Zen 4 and Ice Lake."""

    description: str
    reads_panels = True  # or else the weight's own rows
    decodes_ahead = False  # into scratch, or else in registers

    def tiles(self, target: Target, decoder: Decoder, scaling: Scaling) -> list[tuple[int, int]]:
        """Each (mr, nr) keeps eight or more registers of sums busy, and leaves room to decode."""
        tiles = [(1, 4), (2, 2), (4, 1)]
        if decoder.instruction.accumulator == FLOAT64:
            tiles = [(1, 2)]
        elif decoder.bits < 8 and target.registers == 16:  # tables take registers too (Zen 5)
            tiles = [(1, 2), (2, 1), (4, 1)]
        return [(mr, panels * decoder.panels.width) for mr, panels in tiles]

    @abstractmethod
    def accepts(self, weight: OperandForm, scaling: Scaling) -> bool: ...

    @abstractmethod
    def suits(self, target: Target, decoder: Decoder, m: int, n: int, k: int) -> bool:
        """Whether it is faster at this size than the microkernels that are listed after it."""

    @abstractmethod
    def routine(self, target: Target, decoder: Decoder, mr: int, nr: int) -> Routine: ...

    @abstractmethod
    def block_sizes(
        self, target: Target, decoder: Decoder, one_tile: bool, in_place: bool
    ) -> BlockSizes:
        """`one_tile` says that m <= mr, and `in_place` that the weight is not copied."""


class _Dots(Microkernel):
    """Dot products along the rows of an unpacked weight, which is then never copied."""

    description = "the weight is read in place and decoded in registers"
    reads_panels = False

    def accepts(self, weight: OperandForm, scaling: Scaling) -> bool:
        return weight.contiguous and scaling is not Scaling.STAGED

    def tiles(self, target: Target, decoder: Decoder, scaling: Scaling) -> list[tuple[int, int]]:
        tiles = super().tiles(target, decoder, scaling)[:2]
        return [(mr, nr // decoder.panels.width) for mr, nr in tiles]  # a row for each panel

    def suits(self, target: Target, decoder: Decoder, m: int, n: int, k: int) -> bool:
        # Few outputs would leave most of a panel's lanes empty, and a short K a dot product's.
        width = decoder.panels.width
        return (m <= (2 if decoder.bits < 8 else 8) or 2 * n < width) and k >= width

    def routine(self, target: Target, decoder: Decoder, mr: int, nr: int) -> Routine:
        return loops.dots(target, decoder, mr, nr)

    def block_sizes(
        self, target: Target, decoder: Decoder, one_tile: bool, in_place: bool
    ) -> BlockSizes:
        return BlockSizes(48, 512 if one_tile and not decoder.scale else 64, 4096)


class _Narrow(Microkernel):
    """Runs down panels for a few rows, decoding them again for every tile."""

    description = "the weight's panels are decoded in registers"

    def accepts(self, weight: OperandForm, scaling: Scaling) -> bool:
        return not weight.contiguous and scaling is not Scaling.STAGED

    def suits(self, target: Target, decoder: Decoder, m: int, n: int, k: int) -> bool:
        # On Intel's cores, decoding takes the same ports as multiplying.
        most = 32 if AMD in target.features else 12
        return m <= most and (2 * n > decoder.panels.width or m < 4)

    def routine(self, target: Target, decoder: Decoder, mr: int, nr: int) -> Routine:
        return loops.tile(target, decoder, mr, nr, False)

    def block_sizes(
        self, target: Target, decoder: Decoder, one_tile: bool, in_place: bool
    ) -> BlockSizes:
        if one_tile and in_place:  # the weight is read once, so it need not stay in a cache
            return BlockSizes(48, 512, 4096)
        return BlockSizes(48, _half_l2(target) // (128 * max(8, decoder.bits)), 512)


class _Wide(Microkernel):
    """Runs down panels that were decoded once, for many rows to use. It takes anything."""

    description = "the weight is decoded a block at a time"
    decodes_ahead = True

    def accepts(self, weight: OperandForm, scaling: Scaling) -> bool:
        return True

    def tiles(self, target: Target, decoder: Decoder, scaling: Scaling) -> list[tuple[int, int]]:
        width = decoder.panels.width
        mr = 2 if decoder.instruction.accumulator == FLOAT64 else 6 if width > 8 else 4
        # No other microkernel takes staged scales, so this one then needs the small tiles too.
        small = super().tiles(target, decoder, scaling) if scaling is Scaling.STAGED else []
        return [*small, (mr, width)]

    def suits(self, target: Target, decoder: Decoder, m: int, n: int, k: int) -> bool:
        return True

    def routine(self, target: Target, decoder: Decoder, mr: int, nr: int) -> Routine:
        return loops.tile(target, decoder.decoded, mr, nr, nr == decoder.panels.width)

    def block_sizes(
        self, target: Target, decoder: Decoder, one_tile: bool, in_place: bool
    ) -> BlockSizes:
        kc = 256 * decoder.instruction.group
        return BlockSizes(
            1056, _half_l2(target) // (kc * decoder.instruction.operands.itemsize), kc
        )


def _half_l2(target: Target) -> int:
    """Bytes, in a typical CPU of this vector width."""
    return 1 << (19 if target.vector_bits == 512 else 18)


# The first that accepts the weight and suits the size runs.
MICROKERNELS = [_Dots(), _Narrow(), _Wide()]
