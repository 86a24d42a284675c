"""Optimizer steps: one launch for any number of a model's weights, each cut into tiles."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, reduce
from operator import and_
from typing import NamedTuple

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
from fewbits.backends.shared.values import minimum, select
from fewbits.formats.dtypes import BFLOAT16
from fewbits.plan.blocks import Block, Scalar, Slots
from fewbits.plan.calls import STATE_BLOCK, OptimizerStep, Rates, Role, Rule
from fewbits.plan.launches import Commands, InPython
from fewbits.plan.walk import step_walk

_PREFETCH_AHEAD = 1024  # bytes, measured on Zen 5
_KEY = 8 * len(Rates._fields)  # the arguments are the rates, the key, and then the addresses
_RUN = 512  # elements that are updated before their state is narrowed
_CONSTANTS = 8 * 32 * (len(Rates._fields) + 1)  # bytes, for up to 32 lanes of float64


class _Vector(NamedTuple):
    places: dict[Role, tuple[Value, Value]]  # each array's address and stride
    waiting: dict[Role, Value]  # where state in bytes waits, as bfloat16, to be narrowed
    first: Value  # the index of the first lane
    left: Value  # columns, from the first lane on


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
    work, order = float_type(rule.work), list(range(lanes))
    order = order[::2] + order[1::2] if _in_halves(rule) else order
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

    work = float_type(rule.work)

    def part(some: dict[Role, Value], i: int) -> dict[Role, Value]:
        def constant(name: str, element: Type = work) -> Value:
            type = element[some["param"].type.lanes]
            return (constants[name] + i * type.size).load(type)

        index = constant("index", U32) + first
        return arithmetic.step(Vectors(target), rule, some, constant, index, key)

    if not _in_halves(rule):
        return part(codes, 0)
    halves = ({role: x.view(U32) >> 16 * i & 0xFFFF for role, x in codes.items()} for i in (0, 1))
    even, odd = (part(half, i) for i, half in enumerate(halves))
    return {role: (even[role].to(U32) | odd[role].to(U32) << 16).view(U16) for role in even}


def _largest(levels: Value) -> Value:
    name = f"llvm.vector.reduce.umax.{levels.type.suffix}"
    return levels.f.external(name, U16, levels).splat(levels.type.lanes)


class _StepTask:
    """One tile of one weight. Its lists have an entry for each role, and then one for the index."""

    def __init__(self, f: Function, target: Target, rule: Rule) -> None:
        arguments, parameters, task, self.scratch = f.parameters(PTR, PTR, I64, PTR)
        self.f, self.target, self.rule, count = f, target, rule, len(rule.formats)
        self.lanes = STATE_BLOCK if rule.in_bytes else target.vector_bits // 16
        number, entry = _find(parameters, task)
        addresses, shape = arguments + (_KEY + 8 + number * (8 * count)), parameters + entry.shape
        bases = [*((addresses + 8 * i).load(PTR) for i in range(count)), entry.first_index]
        self.tile = locate(shape + 16 * len(bases), task - entry.first_task, bases)
        strides = [(shape + 8 * i).load(I64) for i in range(2 * len(bases))]
        self.downs, self.alongs = strides[: len(bases)], strides[len(bases) :]
        self.dense = [*(f.value(fmt.itemsize, I64) for _, fmt in rule.formats), self.alongs[-1]]
        self.constants = _constants(rule, self.lanes, arguments, self.alongs[-1], self.scratch)
        self.key = (arguments + _KEY).load(U64) + entry.salt

    def moved(self, starts: list[Value], j: Value, steps: list[Value]) -> list[Value]:
        """By `j` columns, which for a scale is that many blocks' worth."""
        roles, scales = (*dict(self.rule.formats), None), self.rule.in_bytes.values()
        each = zip(roles, starts, steps, strict=True)
        return [at + (j // STATE_BLOCK if role in scales else j) * step for role, at, step in each]

    @contextmanager
    def vectors(
        self, starts: list[Value], start: Value, stop: Value, is_whole: bool
    ) -> Iterator[_Vector]:
        """Loop over some columns of a row. If `is_whole`, they make whole, contiguous vectors."""
        steps, rule = self.dense if is_whole else self.alongs, self.rule
        with self.f.loop(start, stop, self.lanes) as j:
            *addresses, index = self.moved(starts, j, steps)
            places = dict(zip(dict(rule.formats), zip(addresses, steps, strict=False), strict=True))
            room = self.scratch + (_CONSTANTS + 2 * (j - start))
            waiting = {role: room + 2 * _RUN * i for i, role in enumerate(rule.in_bytes)}
            count = self.f.value(self.lanes, I64) if is_whole else stop - j
            yield _Vector(places, waiting, index.to(U32), count)

    def update(self, vector: _Vector) -> None:
        rule, places, codes = self.rule, vector.places, {}
        for role, fmt in rule.formats:
            if role not in rule.in_bytes.values():
                at, along = places[role]
                memory.prefetch(at + _PREFETCH_AHEAD, self.lanes * fmt.itemsize)
                codes[role] = memory.load(at, code_type(fmt)[self.lanes], along, vector.left)
        for role, scale in rule.in_bytes.items():
            old = places[scale][0].load(U16).splat(self.lanes)
            codes[role] = arithmetic.widened(role, codes[role], old)
        results = _stepped(self.target, rule, codes, self.constants, vector.first, self.key)
        for role, result in results.items():
            if role in vector.waiting:
                vector.waiting[role].store(result)
            else:
                memory.store(places[role][0], result, places[role][1], vector.left)

    def narrow(self, vector: _Vector) -> None:
        for role, scale in self.rule.in_bytes.items():
            wide = vector.waiting[role].load(U16[self.lanes])
            (codes, new), (at, along) = (
                arithmetic.narrowed(role, wide, _largest),
                vector.places[role],
            )
            vector.places[scale][0].store(shuffle(new, new, [0]))
            memory.store(at, codes, along, vector.left)


@routine
def step(f: Function, target: Target, rule: Rule) -> None:
    """Narrowing has a loop of its own: joined to the update, it makes too long a chain."""
    task = _StepTask(f, target, rule)
    tile, is_dense = task.tile, reduce(and_, map(Value.eq, task.alongs, task.dense))
    whole = select(is_dense, tile.columns & -task.lanes, 0)
    with f.loop(tile.row, tile.row + tile.rows) as row:
        rows = [origin + row * down for origin, down in zip(tile.origins, task.downs, strict=True)]
        starts = task.moved(rows, tile.column, task.alongs)
        for start, stop, is_whole in ((0, whole, True), (whole, tile.columns, False)):
            with f.loop(start, stop, _RUN) as first:
                for work in (task.update, task.narrow) if rule.in_bytes else (task.update,):
                    with task.vectors(starts, first, minimum(first + _RUN, stop), is_whole) as each:
                        work(each)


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
    task, scratch = step(target, call.rule), _CONSTANTS + 2 * _RUN * len(call.rule.in_bytes)
    whole = launch(task, tasks, arguments, parameters, 0.3 * call.work, scratch)
    # Half a step could be neither finished nor undone, so it may not pause.
    return [InPython("list the addresses", list_addresses), replace(whole, may_pause=False)]


KERNELS = tiers.kernels(_prepare)
