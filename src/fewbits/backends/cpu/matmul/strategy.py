"""Choosing how to run a product: an instruction, a decoder, a microkernel and the stages between.

None of that depends on a size, so it is worked out once for each pair of operand forms. A new
shape only picks from the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from fewbits.backends.cpu.jit.compiler import Routine, Target
from fewbits.backends.cpu.matmul import stages
from fewbits.backends.cpu.matmul.decoders import DECODERS, Decoder, best_panels
from fewbits.backends.cpu.matmul.instructions import Instruction, instruction_for
from fewbits.backends.cpu.matmul.microkernels import MICROKERNELS, Microkernel
from fewbits.backends.cpu.matmul.reorder import PanelSource
from fewbits.backends.cpu.matmul.scaling import (
    SHORTEST_SEGMENT,
    OperandForm,
    Scaling,
    form_of,
    scaling_of,
    stages_globals,
)
from fewbits.backends.cpu.scales import OVERRUN
from fewbits.formats.dtypes import Format
from fewbits.formats.packing import round_up
from fewbits.formats.schemes import WHOLE
from fewbits.plan.calls import Matmul


class Stage(NamedTuple):
    routine: Routine
    room: Callable[[int, int], tuple[int, int]]  # from (rows, kc) to its (lines, pitch) in scratch
    pitch_name: str | None = None  # the field of `Pitches` through which a microkernel reads it
    once: bool = False


class Strategy(NamedTuple):
    microkernel: Microkernel
    decoder: Decoder
    tiles: dict[tuple[int, int], Routine]  # by (mr, nr)
    in_place: bool  # whether the weight's codes are read where they lie
    streams_a: bool  # whether the rows of `a` run along K, and so need no reordering
    segment: int  # the most values of K that are summed before being added to the totals
    a_stages: list[Stage]
    b_stages: list[Stage]


@lru_cache(1024)
def strategies(
    target: Target, accumulator: Format, a: OperandForm, b: OperandForm
) -> list[Strategy]:
    """One for each microkernel that accepts the weight, the most specialized first."""
    instruction, found = instruction_for(target, accumulator), []
    is_packed_here = not b.flipped and b.panels == best_panels(target, b)
    a_scaling = scaling_of(a, instruction.operands, is_weight=False)
    for kernel in MICROKERNELS:
        # Ahead of time, decoding is cheap enough to do exactly. But a packed weight keeps one
        # decoder, so that even its underflows are the same in any batch.
        shortcuts = not kernel.decodes_ahead or b.panels is not None
        scaling = scaling_of(b, instruction.operands, True, shortcuts and kernel.reads_panels)
        if not kernel.accepts(b, scaling):
            continue
        decoder = _decoder(target, b, instruction, scaling, shortcuts, is_packed_here)
        tiles = kernel.tiles(target, decoder, scaling)
        routines = {tile: kernel.routine(target, decoder, *tile) for tile in tiles}
        in_place = is_packed_here or not kernel.reads_panels
        segment = 256 * instruction.group if kernel.reads_panels else WHOLE
        if any(
            s is Scaling.SEGMENT_SUMS and x.block != WHOLE
            for x, s in ((a, a_scaling), (b, scaling))
        ):
            segment = SHORTEST_SEGMENT
        a_stages = [*_a_stages(target, a, decoder, a_scaling)]
        b_stages = [*_b_stages(target, b, kernel, decoder, in_place)]
        b_stages += _scale_stages(target, b, instruction, scaling, is_weight=True)
        found.append(
            Strategy(kernel, decoder, routines, in_place, _streams(a), segment, a_stages, b_stages)
        )
    return found


def choose(call: Matmul, target: Target) -> tuple[Strategy, int, int, list[Strategy]]:
    """The best strategy for an oriented call, its mr and nr, and all that other sizes may get."""
    (m, n), k = call.out.shape[-2:], call.a.codes.shape[-1]
    found = strategies(target, call.accumulator, form_of(call.a), form_of(call.b))
    best = next(x for x in found if x.microkernel.suits(target, x.decoder, m, n, k))
    # Reading the weight costs about as much as two rows, and every tile pays it.
    mr, nr = min(best.tiles, key=lambda tile: -(-m // tile[0]) * (tile[0] + 2))
    return best, mr, nr, found


def _decoder(
    target: Target,
    b: OperandForm,
    instruction: Instruction,
    scaling: Scaling,
    shortcuts: bool,
    is_packed_here: bool,
) -> Decoder:
    exact = not shortcuts or scaling is Scaling.STAGED  # staged scales must meet true values
    allowed = (kind for kind in DECODERS if not (exact and kind.shortcut))
    kind = next(kind for kind in allowed if kind.accepts(target, b, instruction))
    panels = b.panels if b.panels and is_packed_here else kind.layout(target, b.dtype)
    scale = b.scale if scaling in (Scaling.CODES, Scaling.BLOCK_SUMS) else None
    return kind(b.dtype, instruction, panels, b.finite, scale, scaling is Scaling.BLOCK_SUMS)


def _streams(a: OperandForm) -> bool:
    return not a.flipped if a.sub_byte else a.contiguous


def _unpack(target: Target, x: OperandForm) -> Stage:
    def room(rows: int, kc: int) -> tuple[int, int]:
        lines, count = (kc, rows) if x.flipped else (rows, kc)
        return lines, round_up(count + 16, stages.ROW_STEP)

    return Stage(stages.unpack(target, x.dtype.bits, x.panels, x.flipped), room)


def _a_stages(
    target: Target, a: OperandForm, decoder: Decoder, scaling: Scaling
) -> Iterator[Stage]:
    instruction, size = decoder.instruction, a.dtype.itemsize
    if a.sub_byte:
        yield _unpack(target, a)
    if not _streams(a):
        packed = PanelSource(a.panels, not a.flipped) if a.panels and not a.sub_byte else None
        yield Stage(stages.reorder_rows(target, size, packed), lambda rows, kc: (rows, kc * size))
    # An extra cache line in each row keeps the rows out of each other's sets.
    decode, wide = stages.decode_rows(target, a.dtype, instruction), instruction.operands.itemsize
    yield Stage(decode, lambda rows, kc: (rows, kc * wide + 64), "a")
    yield from _scale_stages(target, a, instruction, scaling, is_weight=False)
    if decoder.deficit:
        yield Stage(stages.lift(target, decoder.deficit), lambda rows, kc: (0, 0))


def _b_stages(
    target: Target, b: OperandForm, kernel: Microkernel, decoder: Decoder, in_place: bool
) -> Iterator[Stage]:
    operands, unpacks = decoder.instruction.operands, b.sub_byte and decoder.bits == 8
    if unpacks:
        yield _unpack(target, b)
    if fmt := decoder.scale:
        as_rows = not kernel.reads_panels
        routine = stages.block_scales(target, fmt, as_rows, in_place and not as_rows)
        if as_rows:
            yield Stage(
                routine, lambda nc, kc: (nc, 4 * round_up(kc // b.block, 16) + 64), "block_scales"
            )
        elif in_place:
            yield Stage(routine, lambda nc, kc: (0, 0))
        else:
            yield Stage(
                routine,
                lambda nc, kc: (kc // b.block, round_up(nc, 32) * fmt.itemsize),
                "block_scales",
            )
    if not in_place:
        packed = PanelSource(b.panels, b.flipped) if b.panels and not unpacks else None
        layout = (b.dtype.itemsize, min(8, decoder.bits), decoder.panels, packed)
        yield Stage(
            stages.reorder_panels(target, *layout), lambda nc, kc: (nc, kc * decoder.bits // 8)
        )
    if kernel.decodes_ahead and b.dtype != operands:
        yield Stage(
            stages.decode_panels(target, decoder), lambda nc, kc: (nc, kc * operands.itemsize)
        )


def _scale_stages(
    target: Target, x: OperandForm, instruction: Instruction, scaling: Scaling, is_weight: bool
) -> Iterator[Stage]:
    if x.scale and scaling is Scaling.STAGED:
        fold = stages.fold_scales(target, instruction, x.scale, is_weight)
        yield Stage(fold, lambda rows, kc: (1, 4 * max(rows, kc)))
    fmt = x.scale if scaling is Scaling.SEGMENT_SUMS else None
    yield Stage(
        stages.segment_scales(target, fmt, not stages_globals(instruction.operands)),
        lambda rows, kc: (-(-kc // SHORTEST_SEGMENT), 4 * (rows + OVERRUN)),
        "b_scales" if is_weight else "a_scales",
        once=is_weight and (fmt is None or x.block == WHOLE),
    )
