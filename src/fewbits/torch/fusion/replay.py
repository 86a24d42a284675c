"""Running a record: in each phase, the work that is left to torch, the guards, and one chain."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fewbits.ops.chains.chain import Chain, Progress
from fewbits.ops.chains.flow import Flow, Given, Node, Value, earliest_phase
from fewbits.ops.chains.fusion import fused
from fewbits.plan.sizes import Guard, Polynomial, Size, Sizes, Symbol, phase_of
from fewbits.torch.fusion.trees import mapped, tensors_in


class Miss(Exception):
    """The record does not serve this call. Nothing has been changed."""


@dataclass
class Frame:
    """What one replay has so far."""

    tensors: dict[Node, Tensor]
    cache: Any
    sizes: Sizes = field(default_factory=Sizes)

    def fetch(self, leaf: Any) -> Any:
        if isinstance(leaf, Polynomial):
            return self.sizes[leaf]
        if not isinstance(leaf, Value):
            return leaf
        home, view = leaf.node.home, leaf.view
        if view == home.view:
            return self.tensors[home]
        start = self.tensors[home].storage_offset() + self.sizes[view.offset]
        return self.tensors[home].as_strided(
            self.sizes.of(view.shape), self.sizes.of(view.strides), start
        )

    def filled(self, tree: Any) -> Any:
        return mapped(tree, self.fetch, (Value, Polynomial))


class Arrival(NamedTuple):
    """A tensor that comes from outside the chains. Its shape gives symbols their values."""

    node: Given
    dtype: torch.dtype
    shape: tuple[Size | Symbol, ...]

    def bind(self, frame: Frame, x: Tensor) -> None:
        if x.dtype != self.dtype or x.ndim != len(self.shape):
            raise Miss("a tensor has another type or rank")
        for expected, length in zip(self.shape, x.shape, strict=True):
            if isinstance(expected, Symbol):
                frame.sizes[expected] = length
            elif length != frame.sizes[expected]:
                raise Miss("the shape of a result depends on values")
        frame.tensors[self.node] = x.resolve_neg().contiguous()


class Work(Protocol):
    """What Python does before a phase's chain."""

    phase: int
    reads: list[Value]

    def run(self, frame: Frame) -> None: ...


class TorchCall:
    """A call that stays in torch. It gives `results`, or else must give what is `expected`."""

    def __init__(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.name, self._function, self._arguments = name, function, (args, kwargs)
        self.leaves: list[Any] = []
        mapped(self._arguments, self.leaves.append, (Value, Polynomial))
        self.reads = [x for x in self.leaves if isinstance(x, Value)]
        self.phase = phase_after(self.reads, self.leaves)
        self.results: list[Arrival] = []
        self.expected: Any = None

    def run(self, frame: Frame) -> None:
        args, kwargs = frame.filled(self._arguments)
        result = self._function(*args, **kwargs)
        if not self.results and result != self.expected:
            raise Miss(f"{self.name} gave another value")
        found = tensors_in(result) if self.results else []
        for arrival, x in zip(self.results, found, strict=True):
            arrival.bind(frame, x)


def phase_after(values: Sequence[Value], sizes: Sequence[object] = ()) -> int:
    """The first phase in which Python can read all of these."""
    computed = (x.node.phase + 1 for x in values if not isinstance(x.node, Given))
    return max([earliest_phase(values, sizes), *computed])


@dataclass(eq=False)
class Result:
    """A tensor that the model returns. One that `is_shared` is copied, to be the caller's own."""

    value: Value
    is_shared: bool
    is_contiguous: bool

    def made(self, frame: Frame) -> Tensor:
        x: Tensor = frame.fetch(self.value)
        x = x.clone() if self.is_shared else x
        return x.contiguous() if self.is_contiguous else x


class Passed(NamedTuple):
    """An argument that the model returns as it is, by its place among those that vary."""

    place: int


class _Phase(NamedTuple):
    works: list[Work]
    guards: list[Guard]
    chain: Chain | None
    finished: list[Node]  # what no later phase reads


@dataclass
class Transcript:
    """All that a recorder has noted."""

    flow: Flow = field(default_factory=Flow)
    state: dict[Node, Tensor] = field(default_factory=dict)  # the model's own tensors
    binders: list[Callable[[Frame, Any], None]] = field(default_factory=list)  # for each argument
    works: list[Work] = field(default_factory=list)
    effects: list[Work] = field(default_factory=list)  # done once nothing can miss any more
    returned: Any = None
    results: list[Result] = field(default_factory=list)


class Record:
    """A step that can be replayed, from any number of threads at once."""

    def __init__(self, noted: Transcript) -> None:
        self._state, self._binders, self._effects = noted.state, noted.binders, noted.effects
        self._returned, self.replays, self.title = noted.returned, 0, ""
        last = [
            *(x.value for x in noted.results),
            *(x for each in noted.effects for x in each.reads),
        ]
        guards = noted.flow.assume.guards
        phases = [*(x.phase for x in (*noted.flow.operations, *noted.works)), 0]
        count = max(phases) + 1
        wanted = [(x.node, work.phase) for work in noted.works for x in work.reads]
        wanted += [(x.node, count) for x in last]
        steps = fused(noted.flow, wanted)
        reads = [
            (x.node, step.phase) for step in steps for x in (step.reads | step.writes).values()
        ]
        last_use: dict[Node, int] = {}
        for node, phase in sorted(wanted + reads, key=lambda use: use[1]):
            last_use[node.home] = phase
        kept = {node for node, phase in last_use.items() if phase > node.phase}
        self._phases = [_Phase([], [], None, []) for _ in range(count)]
        for number, phase_ in enumerate(self._phases):
            own = [step for step in steps if step.phase == number]
            self._phases[number] = phase_._replace(chain=Chain(own, kept) if own else None)
        for work in noted.works:
            self._phases[work.phase].works.append(work)
        for guard in guards:
            self._phases[phase_of([guard.size])].guards.append(guard)
        for node, phase in last_use.items():
            if phase < count and node not in noted.state:
                self._phases[phase].finished.append(node)
        self.kernels = Counter(step.name for step in steps)
        self.in_torch = Counter(x.name for x in noted.works if isinstance(x, TorchCall))
        self.chains = sum(phase.chain is not None for phase in self._phases)

    def replay(self, arguments: Sequence[Any], cache: Any, progress: Progress) -> Any:
        frame = Frame(self._state.copy(), cache)
        for bind, argument in zip(self._binders, arguments, strict=True):
            bind(frame, argument)
        for works, guards, chain, finished in self._phases:
            for work in works:
                work.run(frame)
            if any(compare(frame.sizes[size], 0) != answer for compare, size, answer in guards):
                raise Miss("its sizes take another path")
            if chain:
                _run(chain, frame, progress)
            for node in finished:
                frame.tensors.pop(node, None)
        result = self._result(frame, arguments)
        for effect in self._effects:
            effect.run(frame)
        self.replays += 1
        return result

    def _result(self, frame: Frame, arguments: Sequence[Any]) -> Any:
        made: dict[Result, Tensor] = {}

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Result):
                return made[leaf] if leaf in made else made.setdefault(leaf, leaf.made(frame))
            return arguments[leaf.place] if isinstance(leaf, Passed) else frame.fetch(leaf)

        return mapped(self._returned, fill, (Result, Passed, Polynomial))


def _run(chain: Chain, frame: Frame, progress: Progress) -> None:
    for node in chain.results:
        shape, dtype = frame.sizes.of(node.view.shape), getattr(torch, node.dtype.name)
        frame.tensors[node] = torch.empty(shape, dtype=dtype, device="cpu")
    addresses = list(map(Tensor.data_ptr, map(frame.tensors.__getitem__, chain.arrays)))
    if not chain.run(frame.sizes, addresses, progress):
        raise Miss("an index is out of range")
