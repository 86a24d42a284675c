"""Sums in AMX's tile registers. They read the same staged rows and panels as the vectors do.

                     weight
                    | 6 | 7 |      A register has 16 lines of up to 64 bytes. A line of 4 or 5 is
        a    | 4 |  | 0 | 1 |      a step along one row, and a line of 6 or 7 is a line of a panel:
             | 5 |  | 2 | 3 |      4 bytes along K, for each of 16 outputs. 0 to 3 hold the sums.

Tiles cannot be scaled, so the sums are stored for the vectors wherever a scale changes. With int8
that is every 32 values, and only registers 0, 4 and 6 are used.
"""

from __future__ import annotations

from itertools import product

from fewbits.backends.cpu.jit.ir import Function, Value, ValueLike, Variable
from fewbits.backends.cpu.matmul.decoders import Decoder
from fewbits.backends.cpu.matmul.loops import PanelRun, TileCall, TileSums, scale_blocks
from fewbits.backends.cpu.matmul.rounded import RoundedSums
from fewbits.backends.cpu.primitives import multiply_add
from fewbits.backends.shared.types import F32, I32, I64, U8
from fewbits.backends.shared.values import select

SIDE = 32  # rows, and outputs
HALF, _LINE = SIDE // 2, 4 * SIDE  # the rows of a register; the bytes of a row of sums
_CORNERS = list(product(range(2), repeat=2))


def _step(decoder: Decoder) -> int:
    """The values of K in one product of tiles."""
    return min((32, *decoder.blocks[:1]))


class _TileRegisters(TileSums):
    """Sums that configure the tile registers first, and release them last."""

    @classmethod
    def begin(cls, f: Function, decoder: Decoder) -> None:
        """The configuration is a palette, then each register's bytes a line, then its lines."""
        size = _step(decoder) * decoder.instruction.operands.itemsize
        widths, lines = [64] * 4 + [size] * 2 + [64] * 2, [HALF] * 6 + [size // 4] * 2
        words = [byte for width in widths for byte in (width, 0)]
        f.external(
            "llvm.x86.ldtilecfg",
            None,
            f.table(U8, [1, *[0] * 15, *words, *[0] * 16, *lines, *[0] * 8]),
        )

    @classmethod
    def end(cls, f: Function) -> None:
        f.external("llvm.x86.tilerelease", None)

    def _do(self, name: str, *registers: int, at: tuple[ValueLike, ...] = ()) -> None:
        numbers = (self.f.value(register, U8) for register in registers)
        self.f.external(f"llvm.x86.{name}", None, *numbers, *(self.f.value(x, I64) for x in at))


class MatrixSums(_TileRegisters):
    """The products of 32 rows with 32 outputs, in bfloat16."""

    def __init__(
        self, decoder: Decoder, call: TileCall, mr: int, lanes: int, runs: list[PanelRun]
    ) -> None:
        super().__init__(decoder, call, mr, lanes, runs)
        self.stored, self.sums = (self.f.stack(F32[SIDE * SIDE]) for _ in range(2))

    def _clear(self) -> None:
        for register in range(4):
            self._do("tilezero", register)

    def _product(self, a: Value, b: Value, b_pitch: ValueLike) -> None:
        for i in range(2):
            self._do("tileloadd64", 4 + i, at=(a + self.pitches.a * (HALF * i), self.pitches.a))
            self._do("tileloadd64", 6 + i, at=(b + 64 * i, b_pitch))
        for i, j in _CORNERS:
            self._do("tdpbf16ps", 2 * i + j, 4 + i, 6 + j)

    def _store(self, room: Value) -> None:
        for i, j in _CORNERS:
            self._do("tilestored64", 2 * i + j, at=(room + (i * HALF * _LINE + 64 * j), _LINE))

    def add(self, column: Value) -> None:
        with self.call.segments() as (start, stop, *scales):
            self._fill_sums(start, stop)
            with self.f.loop(0, SIDE) as r:
                self.add_to_totals(
                    (self.sums + r * _LINE).load(F32[SIDE]), r, column, start, *scales
                )

    def _fill_sums(self, start: Value, stop: Value) -> None:
        if not self.decoder.scales_sums:
            self._sum(start, stop, self.sums)
            return
        with self.f.loop(0, SIDE) as r:
            (self.sums + r * _LINE).store(self.f.value(0, F32[SIDE]))
        with scale_blocks(self.decoder, start, stop) as block:
            self._sum(*block, self.stored)
            scale = self.decoder.affine(self.runs[0].lines, block[0], SIDE).scale
            with self.f.loop(0, SIDE) as r:
                partial, total = ((x + r * _LINE).load(F32[SIDE]) for x in (self.stored, self.sums))
                (self.sums + r * _LINE).store(multiply_add(self.target, partial, scale, total))

    def _sum(self, start: Value, stop: Value, room: Value) -> None:
        """Staged rows end in zeros, but a panel just ends. So its last, short step is copied."""
        f, step, pitch = self.f, _step(self.decoder), 4 * self.decoder.panels.width
        self._clear()
        with f.loop(start, stop, step) as k:
            lines = self.runs[0].codes + k * (pitch // 2)
            source, source_pitch = Variable(lines), f.variable(pitch)
            with f.when(stop - k < step, rare=True):
                with f.loop(0, step // 2) as i:
                    is_inside = 2 * i < stop - k
                    line = (lines + select(is_inside, i, 0) * pitch).load(I32[SIDE])
                    (self.stored + i * _LINE).store(select(is_inside, line, 0))
                source.value, source_pitch.value = self.stored, f.value(_LINE, I64)
            self._product(self.call.a + 2 * k, source.value, source_pitch.value)
        self._store(room)


class RoundedMatrixSums(_TileRegisters, RoundedSums):
    """The products of 16 rows with 16 outputs, for an input that is rounded to int8.

    Every run has its own scales, so it goes through memory to float sums that stay in registers.
    Three are under way at a time: the first is scaled, the second stored, the third multiplied.
    """

    def sum_segment(self, start: Value, stop: Value, sums: list[list[Variable]]) -> None:
        f, decoder, (outputs,), (totals,) = self.f, self.decoder, self.runs, sums
        run, width, size = decoder.run, decoder.panels.width, 64 * HALF
        rooms = f.stack(U8[2 * size])

        def room(k: Value) -> Value:
            return rooms + (k & run) * (size // run)

        with f.loop(start - 2 * run, stop, run) as k:
            second, third = k + run, k + 2 * run
            with f.when((start <= second) & (second < stop)):
                self._do("tilestored64", 0, at=(room(second), 64))
            with f.when(third < stop):
                self._do("tilezero", 0)
                self._do("tileloadd64", 4, at=(self.call.a + self._along(third), self.pitches.a))
                self._do("tileloadd64", 6, at=(outputs.codes + third * width, 4 * width))
                self._do("tdpbssd", 0, 4, 6)
            with f.when(start <= k):
                affine = decoder.affine(outputs.lines, k, HALF) if decoder.grids else None
                for r, (total, row) in enumerate(zip(totals, self.a_rows, strict=True)):
                    trailer = row + (self._along(k) + run)
                    exact = self._start(trailer) + (room(k) + 64 * r).load(I32[HALF])
                    total.value = self._joined(total.value, exact, affine, trailer)
