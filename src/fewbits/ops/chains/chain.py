"""The steps of one phase, put in stages, given memory, and linked for each set of sizes.

Shapes and strides decide the plans, so a chain is linked again when they change. That compiles
nothing. Addresses, offsets and the number of keys are filled in on every run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple, TypeAlias

from fewbits.arrays.buffers import Buffer, Spec
from fewbits.backends.cpu.chain import ARENA, FIRST_NUMBER, ZERO, Bindings, Linked, Loaded, Word
from fewbits.backends.cpu.launch import CpuLaunch
from fewbits.errors import NoKernelError
from fewbits.formats.dtypes import DType
from fewbits.formats.packing import round_up
from fewbits.ops.chains.flow import Given, Node, Step, Value, spec_of
from fewbits.plan.blocks import Slots
from fewbits.plan.launches import Allocate, Commands, Constant, Derive
from fewbits.plan.sizes import Polynomial, Size, Sizes, grows, symbols_in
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


class _Array(NamedTuple):
    """A value, with all that linking can know beforehand. A *form* is a type, shape and strides."""

    form: int
    home: Node
    home_form: int | None  # None if it grows, and so has another size in each run
    offset: Size  # in bytes


class _Ready(NamedTuple):
    step: Step
    arrays: dict[str, _Array]
    fixed: Slots
    key: tuple[int, ...]  # which steps with the same plan share


class Chain:
    """Steps, of whose results those that are `kept` outlive a run.

    Attributes:
        arrays: the nodes whose addresses a run needs.
        results: those of them that it writes, and for which its caller allocates dense memory.
    """

    def __init__(self, steps: Sequence[Step], kept: Collection[Node]) -> None:
        values = [x for step in steps for x in _values(step).values()]
        written = dict.fromkeys(x.node.home for step in steps for x in step.writes.values())
        own = {node for node in written if node not in kept and not isinstance(node, Given)}
        self.arrays = list(dict.fromkeys(x.node.home for x in values if x.node.home not in own))
        self.results = [x for x in written if x in kept and not isinstance(x, Given)]
        numbers = [x.view.offset * x.dtype.itemsize for x in values]
        numbers += (x for step in steps for x in step.fixed.values())
        self._numbers = list(dict.fromkeys(x for x in numbers if isinstance(x, Polynomial)))
        self.places = {x: i for i, x in enumerate([*self.arrays, *self._numbers], FIRST_NUMBER)}
        self.forms: dict[tuple[DType, tuple[Size, ...], tuple[Size, ...]], int] = {}
        self._kinds: dict[object, int] = {}
        self.stages = [list(map(self._ready, stage)) for stage in _in_stages(steps)]
        self._symbols = list(symbols_in(n for _, *sizes in self.forms for n in chain(*sizes)))
        stages = enumerate(self.stages)
        last = {x.home: i for i, stage in stages for each in stage for x in each.arrays.values()}
        self.finished: list[list[Node]] = [[] for _ in self.stages]  # what each stage reads last
        for node in filter(own.__contains__, last):
            self.finished[last[node]].append(node)
        self._linked: dict[tuple[int, ...], tuple[Linked, dict[Polynomial, int]]] = {}

    def _ready(self, step: Step) -> _Ready:
        def form(x: Value) -> int:
            return self.forms.setdefault((x.dtype, x.shape, x.view.strides), len(self.forms))

        def array(x: Value) -> _Array:
            home, offset = x.node.home, x.view.offset * x.dtype.itemsize
            is_steady = not (isinstance(home, Given) and grows(home.view.shape))
            return _Array(form(x), home, form(home.value) if is_steady else None, offset)

        arrays = {slot: array(x) for slot, x in _values(step).items()}
        varying = {
            s: Word(0, self.places[x]) for s, x in step.fixed.items() if type(x) is Polynomial
        }
        kind = self._kinds.setdefault((step.plan, step.options), len(self._kinds))
        return _Ready(
            step, arrays, step.fixed | varying, (kind, *(x.form for x in arrays.values()))
        )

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


class _Planned(NamedTuple):
    """A step's commands for some specs, which alike layers share."""

    launches: list[Loaded]
    rooms: dict[str, int]  # the bytes of each temporary, by slot
    constants: dict[str, Buffer]
    derives: (
        tuple[str, str] | None
    )  # the source and the result of a first launch that is a `Derive`


def _planned(name: str, commands: Commands) -> _Planned:
    launches, rooms, constants, derives = [], {}, {}, None
    if commands and isinstance(first := commands[0], Derive):
        commands, derives = (
            [first.room, first.launch, *commands[1:]],
            (first.source, first.room.slot),
        )
    for command in commands:
        if isinstance(command, CpuLaunch):
            launches.append(Loaded(command))
        elif isinstance(command, Constant):
            constants[command.slot] = command.make()
        elif isinstance(command, Allocate) and not command.zeroed:
            rooms[command.slot] = command.spec.span[1]
        else:
            raise NoKernelError(f"{name} needs a command that a chain lacks: {command}")
    return _Planned(launches, rooms, constants, derives)


class _Linker:
    def __init__(self, linked: Chain, sizes: Sizes) -> None:
        self._chain, self._sizes, self._arena = linked, sizes, _Arena()
        self._specs = [self._spec(*form) for form in linked.forms]
        self._offsets: dict[Node, int] = {}
        self._plans: dict[tuple[int, ...], _Planned] = {}
        self._limits: dict[Polynomial, int] = {}  # the most that each offset of a run may be

    def _spec(self, dtype: DType, shape: tuple[Size, ...], strides: tuple[Size, ...]) -> Spec:
        in_bytes = tuple(n * dtype.itemsize for n in self._sizes.of(strides))
        return spec_of(dtype, self._sizes.of(shape), in_bytes)

    def _address(self, x: _Array) -> Word:
        """Where an array starts. This is where extents are checked."""
        places, size = self._chain.places, 0
        if x.home_form is not None:  # or else it is attention's, which is told the count of keys
            size = self._specs[x.home_form].span[1]
            limit = size - self._specs[x.form].span[1]
            assert 0 <= self._sizes[x.offset] <= limit
            if isinstance(x.offset, Polynomial):
                self._limits[x.offset] = min(limit, self._limits.get(x.offset, limit))
        constant, second = (x.offset, ZERO) if isinstance(x.offset, int) else (0, places[x.offset])
        if x.home in places:
            return Word(constant, places[x.home], second)
        if x.home not in self._offsets:
            self._offsets[x.home] = self._arena.take(size)
        return Word(self._offsets[x.home] + constant, ARENA, second)

    def _stage(self, steps: list[_Ready]) -> list[list[tuple[Loaded, Bindings]]]:
        """The steps' first launches, then their second ones, and so on."""
        each: list[list[Any]] = []
        derived: dict[object, Any] = {}
        temporaries = []
        for step, arrays, fixed, key in steps:
            if key not in self._plans:
                specs = (self._specs[x.form] for x in arrays.values())
                self._plans[key] = _planned(step.name, step.plan(*step.options, *specs))
            launches, rooms, constants, derives = self._plans[key]
            slots = fixed | constants | {slot: self._address(x) for slot, x in arrays.items()}
            each.append([(launch, slots) for launch in launches])
            work = derives and (slots[derives[0]], launches[0].launch.parameters)
            if derives and work in derived:
                slots[derives[1]], each[-1][0] = derived[work], None
            for slot in rooms.keys() - slots.keys():
                temporaries.append(self._arena.take(rooms[slot]))
                slots[slot] = Word(temporaries[-1], ARENA)
            if derives:
                derived[work] = slots[derives[1]]
        for offset in temporaries:
            self._arena.release(offset)
        return [list(filter(None, turn)) for turn in zip_longest(*each)]

    def link(self, progress: Progress) -> tuple[Linked, dict[Polynomial, int]]:
        stages = []
        for number, stage in enumerate(self._chain.stages):
            stages += self._stage(stage)
            for node in self._chain.finished[number]:
                self._arena.release(self._offsets[node])
            progress((number + 1) / len(self._chain.stages))
        return Linked(stages, self._arena.size), self._limits
