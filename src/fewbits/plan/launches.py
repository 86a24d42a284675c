"""A prepared call, as data: a list of commands over named slots, and the loop that runs them.

Most plans are one `Launch`. Making a plan compiles nothing and touches no device, so `explain` can
print the plan of a machine that is not there.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

from fewbits.arrays.buffers import Buffer, Spec, allocate, allocate_aligned, clear
from fewbits.caching import cached_property
from fewbits.plan.blocks import Binding, Block, Slots, rebound, slots_in

# A loaded command. A true result raises the call's flag, which mostly says that a NaN was lost.
Start: TypeAlias = Callable[[Slots], int | None]


class Command(ABC):
    @abstractmethod
    def load(self) -> Start:
        """Compile whatever the command needs. The result is valid while the command lives."""


Commands: TypeAlias = list[Command]


@dataclass(frozen=True)
class Launch(Command):
    """A routine, run as `tasks` independent tasks that all read the same `arguments`."""

    name: str
    tasks: int
    arguments: Block

    def __str__(self) -> str:
        tasks = "1 task" if self.tasks == 1 else f"{self.tasks} tasks"
        slots = slots_in(self.arguments)
        shown = slots if len(slots) <= 12 else [*slots[:8], f"and {len(slots) - 8} more"]
        return f"launch {self.name}({', '.join(shown)}) in {tasks}"


@dataclass(frozen=True)
class Allocate(Command):
    """Put a new contiguous buffer in a slot, in place of any that it held."""

    slot: str
    spec: Spec
    zeroed: bool = False

    def load(self) -> Start:
        # NumPy alone does not align to a cache line, which matters once there is a line to fill.
        needs_aligning = self.spec.library == "numpy" and self.spec.span[1] >= 64
        make = allocate_aligned if needs_aligning else allocate

        def start(slots: Slots) -> None:
            slots[self.slot] = make(self.spec)
            if self.zeroed:
                clear(slots[self.slot])

        return start

    def __str__(self) -> str:
        return f"allocate {self.slot}: {self.spec.span[1]} bytes"


@dataclass(frozen=True)
class InPython(Command):
    """Work that no generated routine does, such as the reference's. It may write to the slots."""

    name: str
    function: Start

    def load(self) -> Start:
        return self.function

    def __str__(self) -> str:
        return f"in Python: {self.name}"


@dataclass(frozen=True)
class Constant(Command):
    """Put a buffer that never changes in a slot. It is not made until it is needed."""

    name: str
    slot: str
    make: Callable[[], Buffer]

    def load(self) -> Start:
        made = cache(self.make)
        return lambda slots: slots.update({self.slot: made()})

    def __str__(self) -> str:
        return f"in Python: {self.name}"


@dataclass(frozen=True)
class Derive(Command):
    """Put a new buffer in a slot, which a launch fills from the one in `source` and no other.

    So where several plans run together on one source, it need be done only once.
    """

    room: Allocate
    source: str
    launch: Launch

    def load(self) -> Start:
        return Plan([self.room, self.launch]).run

    def __str__(self) -> str:
        return f"{self.room}; {self.launch}"


@dataclass(frozen=True)
class Loop(Command):
    """Run the body once for each value, which it finds in a slot."""

    slot: str
    values: range
    body: Commands

    def load(self) -> Start:
        body = Plan(self.body)
        return lambda slots: sum(body.run(slots | {self.slot: value}) for value in self.values)

    def __str__(self) -> str:
        return f"for {self.slot} in {self.values}: {'; '.join(map(str, self.body))}"


def bound(commands: Iterable[Command], **bindings: Binding) -> Commands:
    """The same commands, with their launches on other slots. So one kernel is part of another.

    Commands of any other kind keep their slots.
    """
    return [
        replace(each, arguments=rebound(each.arguments, bindings))
        if isinstance(each, Launch)
        else each
        for each in commands
    ]


class Plan:
    """Commands that are loaded and ready to run, any number of times and from any thread."""

    def __init__(self, commands: Commands) -> None:
        self.commands = commands
        self._starts = [command.load() for command in commands]

    def run(self, slots: Slots) -> bool:
        """Whether any command raised the flag."""
        flag = False
        for start in self._starts:
            if start(slots):
                flag = True
        return flag

    @cached_property
    def slots(self) -> set[str]:
        """Those that its launches read."""
        launches = (each for each in self.commands if isinstance(each, Launch))
        return {slot for launch in launches for slot in slots_in(launch.arguments)}
