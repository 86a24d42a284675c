"""Moving the bits of every row of bytes in one fixed way, as between two layouts of a block.

All the bits that move by the same distance within a byte take one byte shuffle, one shift and one
mask. A layout has few such distances: interleaved nibbles have three.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from fewbits.backends.cpu import tiers
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, shuffle
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.launch import launch
from fewbits.backends.shared.types import I64, PTR, U8
from fewbits.backends.shared.values import minimum
from fewbits.plan.blocks import Address
from fewbits.plan.calls import Shuffle
from fewbits.plan.launches import Commands

_ROWS = 2048  # in a task
_LANES = 16  # which x86 and Arm shuffle in one instruction


class _Parameters(Record):
    rows = Field()


def _wired(f: Function, row: Value, wires: Sequence[int]) -> Value:
    """The vector of bytes whose bits these wires give."""
    masks, inverted = Counter[tuple[int, int, int]](), [0] * _LANES
    for place, wire in enumerate(wires):
        (lane, bit), (byte, old_bit) = divmod(place, 8), divmod(wire >> 1, 8)
        if wire >= 0:
            masks[bit - old_bit, lane, byte] |= 1 << bit
            inverted[lane] |= (wire & 1) << bit
    # A lane may take bits from several bytes at one distance, and each then needs its own shuffle.
    terms, taken = defaultdict[tuple[int, int], dict[int, int]](dict), Counter[tuple[int, int]]()
    for distance, lane, byte in masks:
        terms[distance, taken[distance, lane]][lane] = byte
        taken[distance, lane] += 1
    result = f.vector(U8, inverted)
    for (distance, _), sources in terms.items():
        first, last = min(sources.values()), max(sources.values())
        window = (row + first).load(U8[last + 1 - first])
        window = window if last > first else window.splat(_LANES)
        moved = shuffle(window, window, (sources.get(i, first) - first for i in range(_LANES)))
        mask = f.vector(U8, (masks[distance, i, sources.get(i, -1)] for i in range(_LANES)))
        result ^= (moved << distance if distance >= 0 else moved >> -distance) & mask
    return shuffle(result, result, range(len(wires) // 8))


@routine
def shuffle_bits(f: Function, target: Target, length: int, wires: tuple[int, ...]) -> None:
    arguments, parameters, task, _ = f.parameters(PTR, PTR, I64, PTR)
    source, out = ((arguments + 8 * i).load(PTR) for i in range(2))
    new_length = len(wires) // 8
    with f.loop(task * _ROWS, minimum((task + 1) * _ROWS, _Parameters(parameters).rows)) as i:
        for start in range(0, new_length, _LANES):
            part = _wired(f, source + i * length, wires[8 * start : 8 * (start + _LANES)])
            (out + i * new_length + start).store(part)


def _prepare(call: Shuffle, target: Target) -> Commands:
    rows, length = call.source.shape
    task, arguments = shuffle_bits(target, length, call.wires), (Address("source"), Address("out"))
    sizes = _Parameters.pack(rows=rows)
    return [launch(task, -(-rows // _ROWS), arguments, (sizes,), call.source.size / 4)]


KERNELS = tiers.kernels(_prepare)
