"""The steps of one phase, put in stages, given memory, and linked for each set of sizes.

Shapes and strides decide the plans, so a chain is linked again when they change. That compiles
nothing. Addresses, offsets and the number of keys are filled in on every run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from fewbits.arrays.buffers import Spec
from fewbits.backends.cpu.chain import ARENA, FIRST_NUMBER, ZERO, Linked, Loaded, Word
from fewbits.backends.cpu.launch import CpuLaunch
from fewbits.errors import NoKernelError
from fewbits.formats.packing import round_up
from fewbits.ops.chains.flow import Given, Node, Step, Value, spec_of
from fewbits.plan.launches import Allocate, Command, Constant
from fewbits.plan.sizes import Polynomial, Sizes, grows, symbols_in
from fewbits.plan.threads import thread_count

_MOST_LINKED = 16  # sets of sizes that a chain remembers
Progress: TypeAlias = Callable[[float], None]  # is told what share of the linking is done


def _values(step: Step) -> dict[str, Value]:
    return step.reads | step.writes


def _in_stages(steps: Sequence[Step]) -> list[list[Step]]:
    """Each step goes in the first stage after those that write what it reads."""
    stages: list[list[Step]] = []
    ready: defaultdict[Node, int] = defaultdict(int)
    for step in steps:
        number = max((ready[x.node] for x in step.reads.values()), default=0)
        stages += [[]] * (number == len(stages))
        stages[number].append(step)
        for x in step.writes.values():
            ready[x.node] = max(ready[x.node], number + 1)
    return stages


class _Arena:
    """Hands out offsets. Layers ask for the same sizes, so a freed block waits for its own."""

    def __init__(self) -> None:
        self.size = 0
        self._sizes: dict[int, int] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, size: int) -> int:
        size = round_up(size + 1, 64)
        if self._free[size]:
            return self._free[size].pop()
        offset, self.size = self.size, self.size + size
        self._sizes[offset] = size
        return offset

    def release(self, offset: int) -> None:
        self._free[self._sizes[offset]].append(offset)


class Chain:
    """Steps, of whose results those that are `kept` outlive a run.

    Attributes:
        arrays: the nodes whose addresses a run needs.
        results: those of them that it writes, and for which its caller allocates dense memory.
    """

    def __init__(self, steps: Sequence[Step], kept: Collection[Node]) -> None:
        self.stages = _in_stages(steps)
        values = [x for step in steps for x in _values(step).values()]
        written = dict.fromkeys(x.node.home for step in steps for x in step.writes.values())
        own = {node for node in written if node not in kept and not isinstance(node, Given)}
        self.arrays = list(dict.fromkeys(x.node.home for x in values if x.node.home not in own))
        self.results = [x for x in written if x in kept and not isinstance(x, Given)]
        numbers = [x.view.offset * x.dtype.itemsize for x in values]
        numbers += (x for step in steps for x in step.fixed.values())
        self._numbers = list(dict.fromkeys(x for x in numbers if isinstance(x, Polynomial)))
        self._places = {x: i for i, x in enumerate([*self.arrays, *self._numbers], FIRST_NUMBER)}
        views = {view for x in values for view in (x.view, x.node.home.view)}
        steady = (view for view in views if not grows(view.shape + view.strides))
        self._symbols = list(symbols_in(n for view in steady for n in view.shape + view.strides))
        self._last_stage = {
            x.node: number
            for number, stage in enumerate(self.stages)
            for step in stage
            for x in _values(step).values()
            if x.node in own
        }
        self._linked: dict[tuple[int, ...], tuple[Linked, dict[Polynomial, int]]] = {}

    def run(self, sizes: Sizes, addresses: list[int], progress: Progress) -> bool:
        """Whether it succeeded. It does not if an index is out of range."""
        key = (thread_count(), *sizes.of(self._symbols))
        if not (found := self._linked.get(key)):
            found = _Linker(self, sizes).link(progress)
            self._linked = dict([*self._linked.items(), (key, found)][-_MOST_LINKED:])
        linked, limits = found
        assert all(0 <= sizes[offset] <= limit for offset, limit in limits.items())
        assert all(addresses)
        return not linked.run([*addresses, *sizes.of(self._numbers)])


class _Linker:
    def __init__(self, chain: Chain, sizes: Sizes) -> None:
        self._chain, self._sizes, self._arena = chain, sizes, _Arena()
        self._offsets: dict[Node, int] = {}
        self._specs: dict[object, Spec] = {}
        self._plans: dict[object, list[Command | Loaded]] = {}
        self._limits: dict[Polynomial, int] = {}  # the most that each offset of a run may be

    def _spec(self, x: Value) -> Spec:
        if (key := (x.dtype, *x.view[:2])) not in self._specs:
            strides = tuple(n * x.dtype.itemsize for n in self._sizes.of(x.view.strides))
            self._specs[key] = spec_of(x.dtype, self._sizes.of(x.shape), strides)
        return self._specs[key]

    def _address(self, x: Value) -> Word:
        """Where a value starts. This is where extents are checked."""
        home, offset, places = x.node.home, x.view.offset * x.dtype.itemsize, self._chain._places
        size = self._spec(home.value).span[1]
        if not grows(home.view.shape):  # or else only attention reads it, by its own count of keys
            limit = size - self._spec(x).span[1]
            assert 0 <= self._sizes[offset] <= limit
            if isinstance(offset, Polynomial):
                self._limits[offset] = min(limit, self._limits.get(offset, limit))
        constant, second = (offset, ZERO) if isinstance(offset, int) else (0, places[offset])
        if home in places:
            return Word(constant, places[home], second)
        if home not in self._offsets:
            self._offsets[home] = self._arena.take(size)
        return Word(self._offsets[home] + constant, ARENA, second)

    def _commands(self, step: Step) -> list[Command | Loaded]:
        signature = (*step.options, *map(self._spec, _values(step).values()))
        if (key := (step.plan, signature)) not in self._plans:
            commands = step.plan(*signature)
            self._plans[key] = [Loaded(x) if isinstance(x, CpuLaunch) else x for x in commands]
        return self._plans[key]

    def _launches(self, step: Step, temporaries: list[int]) -> list[tuple[Loaded, Any]]:
        places, launches = self._chain._places, []
        slots = {
            s: Word(0, places[x]) if type(x) is Polynomial else x for s, x in step.fixed.items()
        }
        slots |= {slot: self._address(x) for slot, x in _values(step).items()}
        for command in self._commands(step):
            if isinstance(command, Loaded):
                launches.append((command, slots))
            elif isinstance(command, Constant):
                slots = slots | {command.slot: command.make()}
            elif isinstance(command, Allocate) and not command.zeroed:
                temporaries.append(self._arena.take(command.spec.span[1]))
                slots = slots | {command.slot: Word(temporaries[-1], ARENA)}
            else:
                raise NoKernelError(f"{step.name} needs a command that a chain lacks: {command}")
        return launches

    def link(self, progress: Progress) -> tuple[Linked, dict[Polynomial, int]]:
        stages, ending = [], defaultdict(list)
        for node, number in self._chain._last_stage.items():
            ending[number].append(node)
        for number, stage in enumerate(self._chain.stages):
            temporaries: list[int] = []
            each = [self._launches(step, temporaries) for step in stage]
            stages += [list(filter(None, turn)) for turn in zip_longest(*each)]
            for offset in (*temporaries, *(self._offsets[node] for node in ending[number])):
                self._arena.release(offset)
            progress((number + 1) / len(self._chain.stages))
        return Linked(stages, self._arena.size), self._limits
