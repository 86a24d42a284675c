"""Sums in AMX's tile registers. They read the same staged rows and panels as the vectors do.

                     weight
                    | 6 | 7 |      A register has 16 lines of up to 64 bytes. A line of 4 or 5 is
        a    | 4 |  | 0 | 1 |      a step along one row, and a line of 6 or 7 is a line of a panel:
             | 5 |  | 2 | 3 |      4 bytes along K, for each of 16 outputs. 0 to 3 hold the sums.

Tiles cannot be scaled, so the sums are stored for the vectors wherever a scale changes.
"""

from __future__ import annotations

from itertools import product

from fewbits.backends.cpu.jit.ir import Function, Value, ValueLike, Variable
from fewbits.backends.cpu.matmul.decoders import Decoder, WholeBytes
from fewbits.backends.cpu.matmul.loops import PanelRun, TileCall, TileSums, scale_blocks
from fewbits.backends.cpu.matmul.rounded import TRAILER, RoundedSums
from fewbits.backends.cpu.primitives import multiply_add
from fewbits.backends.shared.types import F32, I32, I64, U8
from fewbits.backends.shared.values import select

SIDE = 32  # rows, and outputs
_HALF, _LINE = SIDE // 2, 4 * SIDE  # the rows of a register; the bytes of a row of sums
_CORNERS = list(product(range(2), repeat=2))


def _step(decoder: Decoder) -> int:
    """The values of K in one product of tiles."""
    return min((32, *decoder.blocks[:1]))


class MatrixSums(TileSums):
    """The products of 32 rows with 32 outputs, in bfloat16."""

    multiply = "tdpbf16ps"

    def __init__(
        self, decoder: Decoder, call: TileCall, mr: int, lanes: int, runs: list[PanelRun]
    ) -> None:
        super().__init__(decoder, call, mr, lanes, runs)
        self.stored, self.sums = (self.f.stack(F32[SIDE * SIDE]) for _ in range(2))

    @classmethod
    def begin(cls, f: Function, decoder: Decoder) -> None:
        """The configuration is a palette, then each register's bytes a line, then its lines."""
        size = _step(decoder) * decoder.instruction.operands.itemsize
        widths, lines = [64] * 4 + [size] * 2 + [64] * 2, [_HALF] * 6 + [size // 4] * 2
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

    def _clear(self) -> None:
        for register in range(4):
            self._do("tilezero", register)

    def _product(self, a: Value, b: Value, b_pitch: ValueLike) -> None:
        for i in range(2):
            self._do("tileloadd64", 4 + i, at=(a + self.pitches.a * (_HALF * i), self.pitches.a))
            self._do("tileloadd64", 6 + i, at=(b + 64 * i, b_pitch))
        for i, j in _CORNERS:
            self._do(self.multiply, 2 * i + j, 4 + i, 6 + j)

    def _store(self, room: Value) -> None:
        for i, j in _CORNERS:
            self._do("tilestored64", 2 * i + j, at=(room + (i * _HALF * _LINE + 64 * j), _LINE))

    def _zero_sums(self) -> None:
        with self.f.loop(0, SIDE) as r:
            (self.sums + r * _LINE).store(self.f.value(0, F32[SIDE]))

    def add(self, column: Value) -> None:
        with self.call.segments() as (start, stop, *scales):
            self.fill_sums(start, stop)
            with self.f.loop(0, SIDE) as r:
                self.add_to_totals(
                    (self.sums + r * _LINE).load(F32[SIDE]), r, column, start, *scales
                )

    def fill_sums(self, start: Value, stop: Value) -> None:
        if not self.decoder.scales_sums:
            self._sum(start, stop, self.sums)
            return
        self._zero_sums()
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


class RoundedMatrixSums(MatrixSums, RoundedSums):
    """The products of 32 rows with 32 outputs, for an input that is rounded to int8."""

    decoder: WholeBytes
    multiply = "tdpbsud"

    def fill_sums(self, start: Value, stop: Value) -> None:
        f, decoder, (outputs,) = self.f, self.decoder, self.runs
        run, width = decoder.run, decoder.panels.width
        self._zero_sums()
        with f.loop(start, stop, run) as k:
            rows = self.call.a + k // run * (run + TRAILER)
            self._clear()
            self._product(rows, outputs.codes + k * width, 4 * width)
            self._store(self.stored)
            affine = decoder.affine(outputs.lines, k, SIDE) if decoder.grids else None
            with f.loop(0, SIDE) as r:
                trailer, at = rows + (r * self.pitches.a + run), self.sums + r * _LINE
                exact = self._start(trailer) + (self.stored + r * _LINE).load(I32[SIDE])
                at.store(self._joined(at.load(F32[SIDE]), exact, affine, trailer))
