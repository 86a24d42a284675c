"""The attention kernels: their plans and their arguments."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from fewbits.arrays.buffers import Buffer, Spec
from fewbits.arrays.operands import Operand, OperandData
from fewbits.backends.cpu import scales, tiers
from fewbits.backends.cpu.attention import decode, parts, tiles
from fewbits.backends.cpu.attention.task import (
    AREAS,
    ARRAYS,
    BLOCK,
    AttentionParameters,
    AttentionVariant,
    Numbers,
)
from fewbits.backends.cpu.jit.compiler import Routine, Target
from fewbits.backends.cpu.jit.pool import Launch
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.cpu.tiling import Tiling
from fewbits.formats.dtypes import FLOAT32
from fewbits.formats.layout import Shape
from fewbits.formats.packing import round_up
from fewbits.plan.calls import Attention, AttentionNumbers
from fewbits.plan.dispatch import Runner

_ADDRESSES = struct.Struct(f"={len(ARRAYS) - 2}Q")


def _is_decoding(call: Attention) -> bool:
    return not call.is_trained and math.prod(call.q.shape[-3:-1]) <= decode.MOST_ROWS


def _pitch(spec: Spec, target: Target) -> int:
    return 4 * round_up(spec.shape[-1], panel_width(target))


def _reading(factor: Operand, target: Target) -> decode.Reading | None:
    """Dense rows of whole panels need no staging."""
    codes, own = factor.codes, factor.scales
    dense = codes.strides[-1] == codes.dtype.itemsize and not factor.sub_byte
    if (
        not dense
        or codes.shape[-1] % panel_width(target)
        or (own and own.block[-1] < codes.shape[-1])
    ):
        return None
    return decode.Reading(codes.dtype, own.format if own else None)


def _matrices(call: Attention, target: Target) -> tuple[bytes, list[Shape]]:
    """Each array's `Matrix`, and its strides."""
    rank = len(call.q.shape)
    read = {"q": Operand(call.q), "k": call.k, "v": call.v} | (
        {"out": Operand(call.out)} if call.gradients else {}
    )
    written = dict(zip(("d_q", "d_k", "d_v"), call.gradients, strict=False)) or {"out": call.out}
    specs = {name: factor.codes for name, factor in read.items()} | written
    others = {"mask": call.mask, "statistics": call.statistics, "delta": call.delta}
    others |= {f"{name}_grid": factor.scales.grid for name, factor in read.items() if factor.scales}
    strides = {name: spec.strides for name, spec in (specs | others).items() if spec}
    strides |= {"index": call.noise_strides, "first": (0,) * (rank - 4) + (call.span, 0, 0, 0)}
    records = []
    for name in ARRAYS:
        head, row, column = strides.setdefault(name, (0,) * rank)[-3:]
        move, grid, spec = 0, scales.grid_of((0, 0), (1, 1)), specs.get(name)
        if name in written:
            move = parts.emit(target, written[name].dtype).address
        elif name in read:
            codes, own = read[name].codes, read[name].scales
            in_blocks = bool(own and own.block[-1] < codes.shape[-1])
            move = parts.stage(target, codes.dtype, own.format if own else None, in_blocks).address
            grid = scales.grid_of(own.grid.strides, own.block) if own else grid
        width, pitch = (spec.shape[-1], _pitch(spec, target)) if spec else (0, 0)
        records.append(
            parts.MatrixAccess.pack(
                move=move, head=head, row=row, column=column, width=width, pitch=pitch, grid=grid
            )
        )
    return b"".join(records), [strides[name] for name in ARRAYS]


def _launch(call: Attention, target: Target, task: Routine, shape: tuple[int, int]) -> Launch:
    """A task for each row of `shape`, and each panel along it."""
    *batch, group, queries, _ = call.q.shape
    (matrices, strides), decoding = _matrices(call, target), _is_decoding(call)
    tiling = Tiling((*batch, *shape), (1, panel_width(target)), strides)
    area = BLOCK * max(_pitch(call.q, target), _pitch(call.out, target), 4 * BLOCK)
    streamed = (call.v.codes.dtype if _reading(call.v, target) else FLOAT32) if decoding else None
    plan = AttentionParameters.pack(
        product=parts.product(target, None, streamed).address,
        careful_product=parts.product(target, "a" if decoding else "b", streamed).address,
        area=area + 64,  # so that the areas do not share cache sets
        group=group,
        queries=queries,
        keys=call.keys,
        span=call.span,
        low=call.band[0],
        high=call.band[1],
    )
    cost, scratch = 0.03 * call.work, (area + 64) * len(AREAS)
    return Launch(task, plan + matrices + tiling.pack(), tiling.tasks, cost, scratch)


def _prepare(call: Attention, target: Target) -> Runner:
    recipe = AttentionVariant(call.mask.dtype if call.mask else None, call.softcap, call.dropout)
    group, length = call.q.shape[-3:-1]
    if call.gradients:
        tasks = {
            tiles.query_gradient(target, recipe): (group, length),
            tiles.key_gradients(target, recipe): (1, call.keys),
        }
    elif _is_decoding(call):
        tasks = {
            decode.few_queries(
                target, recipe, _reading(call.k, target), _reading(call.v, target)
            ): (1, 1)
        }
    else:
        tasks = {tiles.forward(target, recipe): (group, length)}
    launches = [_launch(call, target, task, shape) for task, shape in tasks.items()]

    def run(
        q: Buffer,
        k: OperandData,
        v: OperandData,
        mask: Buffer | None,
        out: Buffer,
        statistics: Buffer,
        dials: AttentionNumbers,
        delta: Buffer | None = None,
        gradients: Sequence[Buffer | None] = (None,) * 3,
    ) -> None:
        buffers = (q, k.codes, v.codes, k.grid, v.grid, mask, out, statistics, delta, *gradients)
        factors = (scales.GlobalScales.layout.pack(*x.globals) for x in (k, v))
        numbers = Numbers.layout.pack(
            *factors, dials.scale, dials.softcap, dials.boost, dials.threshold, dials.key
        )
        for launch in launches:
            launch(
                _ADDRESSES.pack(*(buffer.address if buffer else 0 for buffer in buffers)) + numbers
            )

    return run


def _summarize(call: Attention, target: Target) -> str:
    if _is_decoding(call):
        return (
            f"decoding: each key is read once for its group of heads, in {call.q.shape[-4]} splits"
        )
    return f"online softmax in float32, in tiles of {panel_width(target)} x {BLOCK}"


KERNELS = tiers.kernels(_prepare, _summarize, lambda call, _: call.objections())
