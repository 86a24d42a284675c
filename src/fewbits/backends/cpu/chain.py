"""Many launches in one entry to the thread pool, with no Python between them.

The launches come in *stages*, within which none depends on another. All their tasks are numbered
in one sequence. A thread takes the next number, waits until every task of the earlier stages is
done, and runs its own:

    stage      0    |      1      |  2
    task      0 1   | 2 3 4 5 6 7 | 8 9        task 4 waits until `done` is at least 2

A task waits only for lower numbers, which other threads have already taken. So any number of
threads finishes the chain, whenever they arrive.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fewbits.arrays.buffers import Buffer, allocate_aligned, contiguous
from fewbits.backends.cpu.jit import pool
from fewbits.backends.cpu.jit.compiler import Target, host, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.jit.scheduler import (
    LINE,
    SHORTEST_STALL,
    STALL,
    JobHeader,
    System,
    exit_if_cancelled,
    now,
    pause,
)
from fewbits.backends.cpu.launch import CpuLaunch
from fewbits.backends.shared.types import I32, I64, PTR
from fewbits.formats.dtypes import UINT8
from fewbits.plan.blocks import Address, Scalar, packer, with_constants_joined

_NEXT, _DONE, _COUNTERS = 0, LINE, 2 * LINE  # bytes, at the start of the arena
_POLLS = 2048  # before a waiting thread offers its core to another

# A run fills in a list of numbers. These come first, and its caller's follow.
ZERO, ARENA, _SYSTEM, FIRST_NUMBER = range(4)


class Word(NamedTuple):
    """An address or an integer: `constant`, plus two of a run's numbers, given by their places."""

    constant: int
    first: int = ZERO
    second: int = ZERO


class _Link(Record):
    """One launch. The last has a null `routine`, and no end."""

    routine = Field(PTR)
    parameters = Field(PTR)
    arguments = Field()  # an offset in the chain's
    first = Field()  # the numbers of its tasks
    stop = Field()
    after = Field()  # how many tasks the earlier stages have
    patience = Field()  # nanoseconds: a longer wait for them means that a thread lost its core


def _wait(
    f: Function, target: Target, job: Value, system: System, done: Value, link: _Link
) -> None:
    polls, began = f.variable(0), f.variable(0)
    with f.repeat(lambda: done.atomic_load() < link.after):
        pause(f, target)
        polls.value += 1
        with f.when(polls.value >= _POLLS, rare=True):
            exit_if_cancelled(job)
            began.value += now(f, system, polls.value.eq(_POLLS))
            system.sched_yield.call(returns=I32)
    waited = now(f, system, began.value.ne(0)) - began.value
    with f.when(waited > link.patience, rare=True):
        (system.mailboxes + STALL).store(waited)


@routine
def follow(f: Function, target: Target) -> None:
    """One thread's part in a chain. The arguments start with the arena and the `System`."""
    arguments, links, _, scratch = f.parameters(PTR, PTR, I64, PTR)
    arena, system = arguments.load(PTR), System((arguments + 8).load(PTR))
    place, flags = Variable(links), f.variable(0)
    with f.repeat(lambda: flags.value >= 0):
        exit_if_cancelled(links)
        number = (arena + _NEXT).atomic("add", 1)
        with f.repeat(lambda: number >= _Link(place.value).stop):
            place.value += _Link.layout.size
        link = _Link(place.value)
        with f.when(link.routine.to(I64).eq(0)):
            f.exit(flags.value)
        _wait(f, target, links, system, arena + _DONE, link)
        own = arguments + link.arguments
        flags.value |= link.routine.call(own, link.parameters, number - link.first, scratch)
        (arena + _DONE).atomic("add", 1)


class Loaded:
    """A launch whose code is loaded, and whose arguments are 64-bit words with holes in them."""

    def __init__(self, launch: CpuLaunch) -> None:
        self.launch, self.words = launch, list[int]()
        self.holes: list[tuple[int, Address | Scalar]] = []
        for part in with_constants_joined(launch.arguments):
            if isinstance(part, bytes):
                self.words += struct.unpack(f"={len(part) // 8}q", part)
            else:
                assert isinstance(part, Address | Scalar)
                self.holes.append((len(self.words), part))
                self.words.append(0)
        # A routine may look for its job's header before its parameters.
        header = bytes(JobHeader.layout.size)
        self._job = ctypes.create_string_buffer(header + packer(launch.parameters)({}))
        self.parameters = ctypes.addressof(self._job) + len(header)


Bindings = Mapping[str, Word | Buffer | float]


class Linked:
    """Stages of launches, each with what its slots hold, and `arena` bytes for their own use."""

    def __init__(self, stages: Sequence[Sequence[tuple[Loaded, Bindings]]], arena: int) -> None:
        self._kept: dict[int, object] = {}  # the code and the buffers that the words point to
        self._words: list[int] = [0, 0]
        self._patches = [(0, ARENA, ZERO), (1, _SYSTEM, ZERO)]
        links, tasks, patience = [], 0, 0.0
        for stage in stages:
            after, launches = tasks, [loaded.launch for loaded, _ in stage]
            for loaded, bindings in stage:
                where = loaded.launch.routine.address, loaded.parameters, 8 * len(self._words)
                numbers = tasks, tasks + loaded.launch.tasks, after
                tasks += loaded.launch.tasks
                links.append(_Link.layout.pack(*where, *numbers, int(patience) + SHORTEST_STALL))
                self._add_arguments(loaded, bindings)
            patience = 8 * max((x.nanoseconds / max(x.tasks, 1) for x in launches), default=0)
        links.append(_Link.layout.pack(0, 0, 0, tasks, 1 << 62, 0, 0))
        self._template = np.array(self._words, np.int64)
        self._holes, self._first, self._second = np.array(self._patches).T.copy()
        self._words, self._patches = [], []
        self._arena = contiguous(UINT8, (_COUNTERS + arena,))
        launches = [loaded.launch for stage in stages for loaded, _ in stage]
        cost = sum(launch.nanoseconds for launch in launches)
        scratch = max((launch.scratch_size for launch in launches), default=0)
        self._routine = follow(Target(host().triple))
        work = self._routine.address, b"".join(links), pool.threads_for(cost), cost, scratch
        self._job = pool.Job(*work, stages=max(len(stages), 1))

    def _add_arguments(self, loaded: Loaded, bindings: Bindings) -> None:
        words, start = self._words, len(self._words)
        words += loaded.words
        self._kept[id(loaded)] = loaded
        for position, hole in loaded.holes:
            value, offset = bindings[hole.slot], hole.offset if isinstance(hole, Address) else 0
            if isinstance(value, Word):
                words[start + position] = (
                    value.constant + offset + _COUNTERS * (value.first == ARENA)
                )
                self._patches.append((start + position, value.first, value.second))
            elif isinstance(value, Buffer):
                words[start + position], self._kept[id(value)] = value.address + offset, value
            else:
                assert isinstance(hole, Scalar)
                (words[start + position],) = struct.unpack(
                    "=q", struct.pack(f"={hole.code}", value)
                )

    def run(self, numbers: Sequence[int]) -> bool:
        """Whether any launch raised its flag. Each run has its own arena, so runs may overlap."""
        arena = allocate_aligned(self._arena)
        ctypes.memset(arena.address, 0, _COUNTERS)
        table = np.array([0, arena.address, pool.system_address(), *numbers], np.int64)
        words = self._template.copy()
        words[self._holes] += table[self._first] + table[self._second]
        return bool(self._job.run(words.tobytes()))
