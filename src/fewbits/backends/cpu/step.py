"""Optimizer steps: one launch for any number of a model's weights, each cut into tiles."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from operator import and_

from fewbits.arrays.buffers import Spec
from fewbits.backends.cpu import memory, tiers
from fewbits.backends.cpu.decode import Vectors
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, shuffle
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.launch import launch
from fewbits.backends.cpu.tiling import locate, tiling_of
from fewbits.backends.shared import step as arithmetic
from fewbits.backends.shared.types import F64, I64, PTR, U16, U32, U64, Type, code_type, float_type
from fewbits.backends.shared.values import select
from fewbits.formats.dtypes import BFLOAT16
from fewbits.plan.blocks import Block, Scalar, Slots
from fewbits.plan.calls import STATE_BLOCK, OptimizerStep, Rates, Role, Rule
from fewbits.plan.launches import Commands, InPython
from fewbits.plan.walk import step_walk

_PREFETCH_AHEAD = 1024  # bytes, measured on Zen 5
_KEY = 8 * len(Rates._fields)  # the arguments are the rates, the key, and then the addresses
_SCRATCH = 8 * 32 * (len(Rates._fields) + 1)  # for `_constants`, in up to 32 lanes of float64


class _Entry(Record):
    """The task's parameters are a count, one of these for each weight, and then their shapes."""

    first_task = Field()
    salt = Field(U64)
    first_index = Field()
    shape = Field()  # the offset of its row strides, column strides and tiling


def _find(parameters: Value, task: Value) -> tuple[Value, _Entry]:
    """The number and the entry of the weight that a task belongs to, by binary search."""
    f = parameters.f
    low, high = f.variable(0), Variable(parameters.load(I64))

    def entry(number: Value) -> _Entry:
        return _Entry(parameters + (8 + number * _Entry.layout.size))

    with f.repeat(lambda: high.value - low.value > 1):
        middle = low.value + high.value >> 1
        is_after = entry(middle).first_task > task
        new = select(is_after, low.value, middle), select(is_after, middle, high.value)
        low.value, high.value = new
    return low.value, entry(low.value)


def _in_halves(rule: Rule) -> bool:
    """Taken as the two halves of words, bfloat16 codes widen and narrow with no shuffle."""
    return all(fmt == BFLOAT16 for _, fmt in arithmetic.as_floats(rule).formats)


def _constants(
    rule: Rule, lanes: int, rates: Value, along: Value, scratch: Value
) -> dict[str, Value]:
    """The address of a vector of each rate, and of the lanes' indices, which are `along` apart.

    There are too few registers to keep them in. On the stack, LLVM would broadcast them again.
    """
    work, order = float_type(rule.work), range(lanes)
    order = [*order[::2], *order[1::2]] if _in_halves(rule) else order
    vectors = {"index": rates.f.vector(U32, order) * along.to(U32)}
    for i, name in enumerate(Rates._fields):
        vectors[name] = (rates + 8 * i).load(F64).to(work).splat(lanes)
    places = {name: scratch + i * work[lanes].size for i, name in enumerate(vectors)}
    for name, vector in vectors.items():
        places[name].store(vector)
    return places


def _stepped(
    target: Target,
    rule: Rule,
    codes: dict[Role, Value],
    constants: dict[str, Value],
    first: Value,
    key: Value,
) -> dict[Role, Value]:
    """The new codes of a vector whose first lane has the index `first`."""

    def part(some: dict[Role, Value], i: int) -> dict[Role, Value]:
        def constant(name: str, element: Type = float_type(rule.work)) -> Value:
            type = element[some["param"].type.lanes]
            return (constants[name] + i * type.size).load(type)

        index = constant("index", U32) + first
        return arithmetic.step(Vectors(target), rule, some, constant, index, key)

    if not _in_halves(rule):
        return part(codes, 0)
    halves = ({role: x.view(U32) >> 16 * i & 0xFFFF for role, x in codes.items()} for i in (0, 1))
    even, odd = (part(half, i) for i, half in enumerate(halves))
    return {role: (even[role].to(U32) | odd[role].to(U32) << 16).view(U16) for role in even}


@routine
def step(f: Function, target: Target, rule: Rule) -> None:
    arguments, parameters, task, scratch = f.parameters(PTR, PTR, I64, PTR)
    number, entry = _find(parameters, task)
    lanes = STATE_BLOCK if rule.in_bytes else target.vector_bits // 16
    scales, count = rule.in_bytes.values(), len(rule.formats)
    addresses = arguments + (_KEY + 8 + number * (8 * count))
    shape = parameters + entry.shape
    bases = [*((addresses + 8 * i).load(PTR) for i in range(count)), entry.first_index]
    tile = locate(shape + 16 * len(bases), task - entry.first_task, bases)
    strides = [(shape + 8 * i).load(I64) for i in range(2 * len(bases))]
    downs, alongs = strides[: len(bases)], strides[len(bases) :]
    constants = _constants(rule, lanes, arguments, alongs[-1], scratch)
    key = (arguments + _KEY).load(U64) + entry.salt
    sizes = [f.value(fmt.itemsize, I64) for _, fmt in rule.formats]
    is_dense = reduce(and_, map(Value.eq, alongs, sizes))

    def moved(starts: Sequence[Value], j: Value, steps: Sequence[Value]) -> list[Value]:
        """By `j` columns, which for a scale is that many blocks' worth."""
        roles = (*(role for role, _ in rule.formats), None)
        each = zip(roles, starts, steps, strict=False)
        return [at + (j // STATE_BLOCK if role in scales else j) * step for role, at, step in each]

    def largest(levels: Value) -> Value:
        name = f"llvm.vector.reduce.umax.{levels.type.suffix}"
        return f.external(name, U16, levels).splat(lanes)

    def one_vector(starts: list[Value], j: Value, steps: Sequence[Value], left: Value) -> None:
        places, codes = {}, {}
        for (role, fmt), at, along in zip(
            rule.formats, moved(starts, j, steps), steps, strict=False
        ):
            places[role] = at, along
            if role in scales:
                continue
            for offset in range(0, lanes * fmt.itemsize, 64):
                (at + (_PREFETCH_AHEAD + offset)).prefetch()
            codes[role] = memory.load(at, code_type(fmt)[lanes], along, left)
        for role, scale in rule.in_bytes.items():
            codes[role] = arithmetic.widened(
                role, codes[role], places[scale][0].load(U16).splat(lanes)
            )
        first = (starts[-1] + j * alongs[-1]).to(U32)
        results = _stepped(target, rule, codes, constants, first, key)
        for role, scale in rule.in_bytes.items():
            results[role], new = arithmetic.narrowed(role, results[role], largest)
            places[scale][0].store(shuffle(new, new, [0]))
        for role, result in results.items():
            memory.store(places[role][0], result, places[role][1], left)

    whole = select(is_dense, tile.columns & -lanes, 0)
    with f.loop(tile.row, tile.row + tile.rows) as row:
        rows = [origin + row * down for origin, down in zip(tile.origins, downs, strict=True)]
        starts = moved(rows, tile.column, alongs)
        with f.loop(0, whole, lanes) as j:
            one_vector(starts, j, sizes, f.value(lanes, I64))
        with f.loop(whole, tile.columns, lanes) as j:
            one_vector(starts, j, alongs, tile.columns - j)


@lru_cache(maxsize=4096)
def _shape_of(specs: tuple[Spec, ...]) -> tuple[bytes, int]:
    """A weight's packed strides and tiling, and its number of tasks."""
    walk = step_walk(specs)
    tiling = tiling_of(walk, specs[1].dtype.itemsize, scaled=False, source=1)
    strides = [each[axis] for axis in (-2, -1) for each in walk.strides]
    return struct.pack(f"={len(strides)}q", *strides) + tiling.pack(), tiling.tasks


def _prepare(call: OptimizerStep, target: Target) -> Commands:
    entries, shapes, tasks = [], [], 0
    offset = 8 + len(call.arrays) * _Entry.layout.size
    for specs, (salt, first) in zip(call.arrays, call.streams, strict=True):
        shape, count = _shape_of(specs)
        entries.append(_Entry.pack(first_task=tasks, salt=salt, first_index=first, shape=offset))
        shapes.append(shape)
        tasks, offset = tasks + count, offset + len(shape)
    parameters = (b"".join([struct.pack("=q", len(entries)), *entries, *shapes]),)
    rates = (Scalar(name, "d") for name in Rates._fields)
    table = struct.Struct(f"={len(entries) * len(call.rule.formats)}Q")

    def list_addresses(slots: Slots) -> None:  # quicker than a slot for each of a thousand arrays
        slots["addresses"] = table.pack(*[buffer.address for buffer in slots["arrays"]])

    arguments: Block = (*rates, Scalar("key", "Q"), Scalar("addresses", f"{table.size}s"))
    task = step(target, call.rule)
    whole = launch(task, tasks, arguments, parameters, 0.3 * call.work, _SCRATCH)
    # Half a step could be neither finished nor undone, so it may not pause.
    return [InPython("list the addresses", list_addresses), replace(whole, may_pause=False)]


KERNELS = tiers.kernels(_prepare)
