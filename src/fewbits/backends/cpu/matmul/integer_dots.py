"""The instructions for `activations="int8"`, which multiply bytes and sum them exactly.

x86's vectors multiply unsigned by signed bytes. So a *bias* is added to the weight's whole numbers,
and each sum starts from the *correction* that takes it off: -bias times the sum of the inputs.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, product

from fewbits.arrays.devices import Device
from fewbits.backends.cpu import dots, tiers
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, concat, interleave, shuffle
from fewbits.backends.cpu.matmul.instructions import Instruction
from fewbits.backends.cpu.matmul.scaling import form_of
from fewbits.backends.cpu.tiers import AVX512_VNNI, AVX_VNNI, Tier
from fewbits.backends.shared.types import I32
from fewbits.formats.dtypes import INT8
from fewbits.plan.calls import Matmul
from fewbits.plan.orientation import orient, rounds_input


class IntegerDot(Instruction):
    """The portable one, which takes signed weights. The others override what differs."""

    description = "int8 products in 16-bit lanes"
    operands, lane, group, segment = INT8, I32, 4, 512
    dot = staticmethod(dots.portable)

    def refuses(self, call: Matmul, device: Device) -> list[str]:
        if rounds_input(call):
            return call.objections()
        return [*call.objections(), "it is for a weight that was packed with activations='int8'"]

    def is_foreign(self, call: Matmul) -> bool:
        return not rounds_input(call)

    def bias(self, lowest: int, highest: int) -> int:
        """What is added to whole numbers in that range. Narrow ones cost least unsigned."""
        if highest - lowest <= 127:
            return -min(lowest, 0)
        return 0 if highest <= 127 else -128

    def sums(
        self,
        target: Target,
        weights: Iterator[Value],
        spread: int,
        rows: list[Value],
        sums: list[Value],
    ) -> list[Value]:
        """Add to each row's sums the products of its bytes with one run of the weight.

        `weights` has a vector for every four bytes, and `rows` their addresses. `spread` is the
        distance from the weight's lowest whole number to its highest.
        """
        for i, four in enumerate(weights):
            inputs = (_four_bytes(row, i, four) for row in rows)
            sums = [self.dot(target, s, four, x) for s, x in zip(sums, inputs, strict=True)]
        return sums


def _four_bytes(row: Value, i: int, like: Value) -> Value:
    return (row + 4 * i).load(I32).splat(like.type.lanes)


class _Vnni(IntegerDot):
    description = "int8 dot products (vpdpbusd)"
    tiers: tuple[Tier, ...] = (AVX512_VNNI, AVX_VNNI)
    dot = staticmethod(dots.vnni)

    def bias(self, lowest: int, highest: int) -> int:
        return -min(lowest, 0)


class _ByteTiles(IntegerDot):
    """AMX's `tdpbssd`. The sums are exact, so the bits are those of the other integer dots.

    Tiles are stored after every run, so they gain little on VNNI. Measured on Emerald Rapids.
    """

    description, tiers, is_matrix = "int8 tile products (tdpbssd)", (tiers.AMX_INT8,), True

    def refuses(self, call: Matmul, device: Device) -> list[str]:
        reasons, oriented = super().refuses(call, device), orient(call)[0]
        if oriented.out.shape[-2] < 64:
            reasons.append("for under 64 rows, VNNI is about as fast or faster")
        if form_of(oriented.b).block < call.ROUNDED_BLOCK:
            reasons.append(f"the weight's scales change within {call.ROUNDED_BLOCK} values")
        return reasons

    def bias(self, lowest: int, highest: int) -> int:
        return 0 if highest <= 127 else -128


class _Pairs(IntegerDot):
    """`pmaddubsw` saturates, so its int16 sums are widened before they could overflow."""

    description = "int8 products in pairs (pmaddubsw)"

    def sums(
        self,
        target: Target,
        weights: Iterator[Value],
        spread: int,
        rows: list[Value],
        sums: list[Value],
    ) -> list[Value]:
        multiply = dots.pairs if spread <= 127 else dots.signed_pairs
        steps, lanes = max(1, 32767 // (2 * 127 * spread)), target.vector_bits // 32
        # A register at a time: LLVM would finish all the low halves first, and run out of room.
        totals, halves = [total.split(lanes) for total in sums], dict[tuple[int, int], Value]()

        def widen(r: int, j: int) -> None:
            totals[r][j] = (totals[r][j] + dots.widened(target, halves.pop((r, j)))).fenced()

        for i, four in enumerate(weights):
            for (r, row), (j, part) in product(enumerate(rows), enumerate(four.split(lanes))):
                new = multiply(target, part, _four_bytes(row, i, part))
                halves[r, j] = (halves[r, j] + new).fenced() if (r, j) in halves else new
                if not (i + 1) % steps:
                    widen(r, j)
        for place in list(halves):
            widen(*place)
        return list(map(concat, totals))


class _Sdot(IntegerDot):
    description, tiers = "int8 dot products (sdot)", (tiers.NEON_DOT,)
    dot = staticmethod(dots.sdot)


class _Smmla(_Sdot):
    """Takes the rows in pairs, and a lone row by `sdot`."""

    description, tiers = "int8 matrix products (smmla)", (tiers.NEON_I8MM,)

    def sums(
        self,
        target: Target,
        weights: Iterator[Value],
        spread: int,
        rows: list[Value],
        sums: list[Value],
    ) -> list[Value]:
        if len(rows) % 2:
            return super().sums(target, weights, spread, rows, sums)
        lanes = sums[0].type.lanes
        squares = [sums[0].f.value(0, I32[2 * lanes])] * (len(rows) // 2)
        for i, first in enumerate(weights):
            eight = interleave(first, *islice(weights, 1))
            for pair, square in enumerate(squares):
                both = concat([(row + 8 * i).load(I32[2]) for row in rows[2 * pair : 2 * pair + 2]])
                inputs = shuffle(both, both, [*range(4)] * (lanes // 2))
                squares[pair] = dots.smmla(target, square, eight, inputs)
        found = (row for square in squares for row in dots.rows_of_pairs(square))
        return [start + row for start, row in zip(sums, found, strict=True)]


INTEGER_DOTS: list[Instruction] = [_ByteTiles(), _Vnni(), _Smmla(), _Sdot()]  # the best first
_PAIRS, _PORTABLE = _Pairs(), IntegerDot()


def baseline_dot(target: Target) -> IntegerDot:
    """The best that a tier has without any extension for integers."""
    return _PAIRS if target.vector_bits >= 256 else _PORTABLE
