"""Choosing how to run a product: a microkernel, and the stages that feed it.

The candidates depend on no size, so they are listed once for each pair of operand forms.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from fewbits.backends.cpu.jit.compiler import Routine, Target
from fewbits.backends.cpu.matmul import rounded, stages
from fewbits.backends.cpu.matmul.decoders import WholeBytes
from fewbits.backends.cpu.matmul.instructions import FLOAT32_FMA, Instruction
from fewbits.backends.cpu.matmul.microkernels import Microkernel, kinds_for
from fewbits.backends.cpu.matmul.scaling import (
    SEGMENT,
    OperandForm,
    Scaling,
    form_of,
    scaling_of,
    stages_globals,
)
from fewbits.formats.dtypes import INT8
from fewbits.formats.elements import starts_at_zero
from fewbits.formats.schemes import WHOLE
from fewbits.plan.calls import Matmul


class Stage(NamedTuple):
    """A routine from `stages`, and the shape of the lines that it writes in scratch."""

    routine: Routine
    size: float = 0  # bytes for each value in a line
    k_per_line: int = 0  # with 0 each row is a line; otherwise lines run across the rows
    pitch_name: str = ""  # the field of `Pitches` that gives the microkernel their pitch
    padding: int = 64  # for vectors that overrun, and to keep lines out of each other's cache sets
    once: bool = False  # whether the lines for the first kc serve for all of K


class Strategy:
    """A microkernel's routines, by (mr, nr), and the stages of each operand in order."""

    def __init__(self, kernel: Microkernel, a: OperandForm) -> None:
        self.kernel, self.a, b = kernel, a, kernel.weight
        self.tiles = {tile: kernel.routine(*tile) for tile in kernel.tiles()}
        scaling = scaling_of(a, kernel.instruction.operands, is_weight=False)
        self.a_stages = [
            *self._a_stages(scaling),
            self._segment_scales(a, scaling, is_weight=False),
        ]
        self.b_stages = [*self._b_stages(), self._segment_scales(b, kernel.scaling, is_weight=True)]
        if kernel.decoder.deficit:
            self.a_stages.append(Stage(stages.lift(kernel.target, kernel.decoder.deficit)))
        self.routines = [*self.tiles.values(), *(x.routine for x in self.a_stages + self.b_stages)]
        # The most values of K that are summed before they are scaled and added to the totals.
        self.segment = kernel.instruction.segment if kernel.reads_panels else WHOLE
        for block, applied in ((a.block, scaling), (b.block, kernel.scaling)):
            if applied is Scaling.SEGMENT_SUMS and block != WHOLE:
                self.segment = SEGMENT

    def _a_stages(self, scaling: Scaling) -> Iterator[Stage]:
        target, decoder, a = self.kernel.target, self.kernel.decoder, self.a
        if a.sub_byte:
            yield Stage(stages.unpack(target, a.dtype.bits, a.panels, a.flipped), 1, int(a.flipped))
        if not a.runs_along_k:
            size, source = a.dtype.itemsize, (None if a.sub_byte else a.panels, a.flipped)
            yield Stage(stages.reorder_codes(target, 8 * size, None, *source), size)
        rounds, dtype = isinstance(decoder, WholeBytes), a.dtype
        instruction = FLOAT32_FMA if rounds else decoder.instruction
        if not rounds or a.grids or not starts_at_zero(dtype):
            is_changed = rounds or decoder.deficit or scaling is Scaling.STAGED
            step = 0 if is_changed or dtype != instruction.operands else self.kernel.step
            decode = stages.decode_rows(target, dtype, instruction, step)
            dtype = instruction.operands
            yield Stage(decode, dtype.itemsize, pitch_name="a")
        if scaling is Scaling.STAGED:
            yield self._fold(instruction, a, is_weight=False)
        if isinstance(decoder, WholeBytes):
            rule = decoder.run, tuple(decoder.order), decoder.bias, decoder.whole.unit
            growth = 1 + rounded.TRAILER / decoder.run
            yield Stage(rounded.round_rows(target, dtype, *rule), growth, pitch_name="a")

    def _b_stages(self) -> Iterator[Stage]:
        kernel, b = self.kernel, self.kernel.weight
        target, decoder, operands = kernel.target, kernel.decoder, kernel.instruction.operands
        if unpacks := b.sub_byte and decoder.bits == 8:
            yield Stage(stages.unpack(target, b.dtype.bits, b.panels, b.flipped), 1, int(b.flipped))
        if decoder.grids and not kernel.reads_panels:
            yield Stage(stages.decode_scales(target, b.grids[0][1]), 4 / b.block)
        elif decoder.grids and b.grid_panels and b.grid_panels.width == kernel.width:
            yield Stage(stages.locate_scales(target, len(b.grids)), padding=0)
        else:
            for i, ((_, dtype), block) in enumerate(
                zip(decoder.grids, decoder.blocks, strict=True)
            ):
                reorder = stages.reorder_scales(target, i, dtype.itemsize, b.grid_panels)
                yield Stage(reorder, dtype.itemsize / block, padding=4)
        if not kernel.in_place:
            source = (None if unpacks else b.panels, b.flipped)
            reorder = stages.reorder_codes(target, decoder.bits, decoder.panels, *source)
            yield Stage(reorder, decoder.bits / 8, padding=0)
        if kernel.decodes_ahead and (b.dtype != operands or operands == INT8):
            yield Stage(stages.decode_panels(target, decoder), operands.itemsize, padding=0)
        if kernel.decodes_ahead and isinstance(decoder, WholeBytes) and len(decoder.grids) > 1:
            size = 4 * len(decoder.decoded.grids)
            yield Stage(rounded.decode_affines(target, decoder), size / b.block, padding=size)
        if kernel.scaling is Scaling.STAGED:
            yield self._fold(kernel.instruction, b, is_weight=True)

    def _fold(self, instruction: Instruction, x: OperandForm, is_weight: bool) -> Stage:
        with_globals = stages_globals(self.kernel.instruction.operands, is_weight)
        fold = stages.fold(self.kernel.target, instruction, x.grids, is_weight, with_globals)
        return Stage(fold, 4 * len(x.grids), WHOLE if is_weight else 0, padding=512 * len(x.grids))

    def _segment_scales(self, x: OperandForm, scaling: Scaling, is_weight: bool) -> Stage:
        fmt = x.grids[0][1] if scaling is Scaling.SEGMENT_SUMS else None
        with_globals = not (x.grids and stages_globals(self.kernel.instruction.operands, is_weight))
        routine = stages.segment_scales(self.kernel.target, fmt, with_globals)
        once = is_weight and (fmt is None or x.block == WHOLE)
        return Stage(routine, 4, SEGMENT, "b_scales" if is_weight else "a_scales", once=once)


@lru_cache(1024)
def candidates(target: Target, dot: Instruction, a: OperandForm, b: OperandForm) -> list[Strategy]:
    kernels = (kind(target, dot, b) for kind in kinds_for(dot))
    return [Strategy(kernel, a) for kernel in kernels if kernel.accepts()]


def choose(
    dot: Instruction, call: Matmul, target: Target
) -> tuple[Strategy, int, int, list[Strategy]]:
    """The best strategy for an oriented call, its mr and nr, and all that any size may get."""
    (m, n), k = call.out.shape[-2:], call.a.codes.shape[-1]
    found = candidates(target, dot, form_of(call.a), form_of(call.b))
    best = next(strategy for strategy in found if strategy.kernel.suits(m, n, k))
    # Reading the weight costs about as much as two rows, and every tile pays it.
    mr, nr = min(best.tiles, key=lambda tile: -(-m // tile[0]) * (tile[0] + 2))
    return best, mr, nr, found
