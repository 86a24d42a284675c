"""Attention on the CPU: which routines a call launches, and with what arguments."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from fewbits.arrays.buffers import Spec
from fewbits.arrays.devices import AMD
from fewbits.arrays.operands import Operand, grid_slot
from fewbits.backends.cpu import scales, tiers
from fewbits.backends.cpu.attention import decode, parts, task, tiles
from fewbits.backends.cpu.jit.compiler import Routine, Target
from fewbits.backends.cpu.launch import CpuLaunch, launch
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.cpu.tiling import Tiling
from fewbits.formats.dtypes import BFLOAT16, FLOAT32
from fewbits.formats.packing import round_up
from fewbits.plan.blocks import Address, Block, Scalar
from fewbits.plan.calls import Attention
from fewbits.plan.launches import Commands

_Strides = dict[str, Sequence[int | str]]
_GROWING = ("k", "v", "mask")  # these and their grids grow with the keys, so strides are slots


def _is_decoding(call: Attention, target: Target) -> bool:
    """Whether the queries would fill no more than half of a wide panel."""
    most = max(decode.MOST_ROWS, panel_width(target) // 2)
    return not call.is_trained and math.prod(call.q.shape[-3:-1]) <= most


def _is_in_pairs(call: Attention, target: Target) -> bool:
    """Products of bfloat16 are exact, and AMD's cores make them twice as fast as float32 ones."""
    plain = (x.codes.dtype == BFLOAT16 and not x.scales for x in (Operand(call.q), call.k, call.v))
    is_even = not (call.q.shape[-1] % 2 or call.out.shape[-1] % 2)
    is_quick = target.features >= {"avx512bf16", AMD} and not _is_decoding(call, target)
    return is_quick and is_even and all(plain)


def _pitch(spec: Spec, target: Target) -> int:
    return 4 * round_up(spec.shape[-1], panel_width(target))


def _is_in_blocks(operand: Operand) -> bool:
    return any(grid.block[-1] < operand.codes.shape[-1] for grid in operand.grids)


def _grid_slots(call: Attention) -> dict[str, str]:
    """The slot of each of `task.GRIDS` that the call has."""
    return {
        own: grid_slot(role, name)
        for name, operand in (("k", call.k), ("v", call.v))
        for own, role in zip(task.GRIDS[name], operand.roles, strict=False)
    }


def _streamed(operand: Operand, target: Target) -> decode.Streamed | None:
    """How to decode the operand straight from its rows, or None if it must be staged."""
    codes, own = operand.codes, operand.scales
    dense = codes.strides[-1] == codes.dtype.itemsize and not operand.sub_byte
    if not dense or (own and not own.is_plain) or codes.shape[-1] % panel_width(target):
        return None
    if not _is_in_blocks(operand):
        return decode.Streamed(codes.dtype, own.format if own else None)
    assert own
    height, block = operand.grids[0].block[-2:]
    is_regular = height == 1 and block in (16, 32, 64) and not codes.shape[-1] % block
    return decode.Streamed(codes.dtype, own.format, block) if is_regular else None


def _operands(call: Attention) -> dict[str, Operand]:
    """The arrays that are staged in float32."""
    upstream = {"out": Operand(call.out)} if call.gradients else {}
    return {"q": Operand(call.q), "k": call.k, "v": call.v} | upstream


def _arrays(call: Attention) -> dict[str, Spec]:
    """Those of `task.MATRICES` that the call has."""
    read = _operands(call)
    specs = {"out": call.out, "mask": call.mask, "statistics": call.statistics, "delta": call.delta}
    specs |= {name: operand.codes for name, operand in read.items()}
    specs |= zip(call.writes, call.gradients, strict=False)
    return {name: spec for name, spec in specs.items() if spec}


def _strides(call: Attention, span: int) -> _Strides:
    """The strides of each of `task.ARRAYS`, as numbers or as the names of slots."""
    rank = len(call.q.shape)
    strides: _Strides = dict.fromkeys(task.ARRAYS, (0,) * rank)
    for name, spec in _arrays(call).items():
        in_slots = [call.stride_slot(name, axis) for axis in range(rank)]
        strides[name] = in_slots if name in _GROWING else spec.strides
    for name, slot in _grid_slots(call).items():
        strides[name] = [call.stride_slot(slot, axis) for axis in range(rank)]
    return strides | {"index": call.noise_strides, "first": (0,) * (rank - 4) + (span, 0, 0, 0)}


def _access(call: Attention, target: Target, name: str, strides: _Strides) -> Block:
    move, spec, axes = None, None, []
    if operand := _operands(call).get(name):
        spec, types = operand.codes, operand.scales.types if operand.scales else ()
        move = parts.stage(target, spec.dtype, types, _is_in_blocks(operand))
        for own, grid in zip(task.GRIDS.get(name, ()), operand.grids, strict=False):
            axes.append(scales.GridAxes.of(strides[own], grid.block))
    elif name in call.writes and name != "statistics":
        spec = _arrays(call)[name]
        move = parts.emit(target, spec.dtype)
    width, pitch = (spec.shape[-1], _pitch(spec, target)) if spec else (0, 0)
    head, down, along = strides[name][-3:]
    grids = scales.Grids.of(axes)
    return parts.MatrixAccess.template(
        move=move, head=head, row=down, column=along, width=width, pitch=pitch, grids=grids
    )


def _launch(call: Attention, target: Target, routine: Routine, shape: tuple[int, int]) -> CpuLaunch:
    """A task for each row of `shape`, and each panel along it."""
    *batch, group, queries, _ = call.q.shape
    span = round_up(call.span, call.SPAN_STEP)  # with room for the keys to grow
    present = {name: name for name in _arrays(call)} | _grid_slots(call)
    strides, decoding = _strides(call, span), _is_decoding(call, target)
    tiling = Tiling((*batch, *shape), (1, panel_width(target)), list(strides.values()))
    # The extra cache line keeps the areas out of each other's cache sets.
    area = task.BLOCK * max(_pitch(call.q, target), _pitch(call.out, target), 4 * task.BLOCK) + 64
    values = _streamed(call.v, target)
    streamed = (values.dtype if values else FLOAT32) if decoding else None
    block = values.block if values and decoding else 0
    arguments: Block = tuple(
        Address(present[x]) if x in present else bytes(8) for x in task.BUFFERS
    )
    arguments += task.AttentionArguments.template(
        k=scales.GlobalScales.of("k", call.k),
        v=scales.GlobalScales.of("v", call.v),
        **{name: name for name in ("scale", "softcap", "boost", "threshold", "key")},
        **{name: name for name in ("keys", "low", "high")},
        product=parts.product(target, None, streamed, block),
        careful_product=parts.product(target, "a" if decoding else "b", streamed, block),
        pair_product=parts.pair_product(target) if _is_in_pairs(call, target) else None,
        area=area,
        group=group,
        queries=queries,
        span=span,
    )
    for name in task.MATRICES:
        arguments += _access(call, target, name, strides)
    words = (Scalar(x) if isinstance(x, str) else struct.pack("=q", x) for x in tiling.words())
    scratch = area * len(task.AREAS)
    return launch(routine, tiling.tasks, (*arguments, *words), (), 0.03 * call.work, scratch)


def _prepare(call: Attention, target: Target) -> Commands:
    mask = call.mask.dtype if call.mask else None
    variant = task.AttentionVariant(mask, call.softcap, call.dropout, _is_in_pairs(call, target))
    group, queries = call.q.shape[-3:-1]
    if call.gradients:
        return [
            _launch(call, target, tiles.query_gradient(target, variant), (group, queries)),
            _launch(call, target, tiles.key_gradients(target, variant), (1, call.keys)),
        ]
    if _is_decoding(call, target):
        reads = _streamed(call.k, target), _streamed(call.v, target)
        return [_launch(call, target, decode.few_queries(target, variant, *reads), (1, 1))]
    return [_launch(call, target, tiles.forward(target, variant), (group, queries))]


def _for_any_length(call: Attention, target: Target) -> Commands:
    """It also compiles what another number of queries would need."""
    others = (
        replace(call, q=replace(call.q, shape=(*call.q.shape[:-2], n, call.q.shape[-1])))
        for n in (1, 64)
    )
    (own,), needed = _prepare(call, target), list[Routine]()
    for other in chain.from_iterable(_prepare(other, target) for other in others):
        assert isinstance(other, CpuLaunch)
        needed += [other.routine, *(word for word in other.arguments if isinstance(word, Routine))]
    assert isinstance(own, CpuLaunch)
    return [replace(own, compile_too=tuple(needed))]


def _summarize(call: Attention, target: Target) -> str:
    if _is_decoding(call, target):
        splits = call.q.shape[-4]
        return f"decoding: each key is read once for its group of heads, in {splits} splits"
    tiles = f"online softmax in float32, in tiles of {panel_width(target)} x {task.BLOCK}"
    return f"{tiles}; scores by bfloat16 dot products" if _is_in_pairs(call, target) else tiles


_WIDEST, *_OTHERS = tiers.TIERS
_TIERS = _WIDEST._replace(uses=_WIDEST.uses | {"avx512bf16"}), *_OTHERS
KERNELS = tiers.kernels(_prepare, _summarize, lambda call, _: call.objections(), _TIERS)
STEADY_KERNELS = tiers.kernels(
    _for_any_length, _summarize, lambda call, _: call.objections(), _TIERS
)
