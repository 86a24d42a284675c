"""A traced computation as data: a list of steps, which every back end evaluates in its own way.

A graph knows no shape, so one kernel serves them all. Its reductions all run over the same axes,
and their results broadcast back along them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from fewbits.caching import cached_property
from fewbits.formats.dtypes import E8M0, FLOAT32, FLOAT64, DType, Format, Integer

# The type that a function is computed in. "exact" works in any. The others take only values that
# float32 holds: "single" computes in float32 or float64, and "double" always in float64.
Precision: TypeAlias = Literal["exact", "single", "double"]
Reducer: TypeAlias = Literal["sum", "prod", "max"]  # "max" takes only integers
StepKind: TypeAlias = Literal[
    "input", "scalar", "constant", "index", "count", "convert", "round", "apply", "reduce", "scan"
]


@dataclass(frozen=True, eq=False)
class Primitive:
    """One elementwise function: in NumPy for the reference, and in lanes for the CPU and GPU.

    `derivative(g, y, *operands)` is traced. Given the result `y` and its gradient `g`, it returns
    each operand's gradient, or None for one that gets none. With no derivative, all are zero.
    """

    name: str
    reference: Callable[..., Any]
    lower: Callable[..., Any]  # takes an `Isa` first
    precision: Precision = "exact"
    derivative: Callable[..., Any] | None = None


class Step(NamedTuple):
    """One node of a graph. Its value is held in `work`: float32, float64, an integer or bool.

    | kind     | detail          | the value |
    | input    | (number, dtype) | an array's element |
    | scalar   | number          | an argument, in float64 or int64 |
    | constant | its 64 bits     | a fixed number, in float64 or int64 |
    | index    |                 | the row-major index within the reduced axes, or within all |
    | count    |                 | how many elements are reduced |
    | convert  |                 | as C converts, but to bool by comparing with zero |
    | round    | (dtype, rule)   | as `cast` converts |
    | apply    | a `Primitive`   | that function of the operands |
    | reduce   | a `Reducer`     | a reduction, whose partial results are combined in `work` |
    | scan     |                 | a running sum along the reduced axes |
    """

    kind: StepKind
    work: DType
    operands: tuple[int, ...] = ()
    detail: Any = None


class Output(NamedTuple):
    step: int
    dtype: DType
    closing: bool = False  # whether it has the reduced shape, with one element for each reduction


def work_of(dtype: DType) -> DType:
    return dtype if isinstance(dtype, Integer) or dtype == FLOAT64 else FLOAT32


def identity(reducer: Reducer, work: DType) -> int:
    return work.min if reducer == "max" and isinstance(work, Integer) else int(reducer == "prod")


@dataclass(frozen=True)
class Graph:
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.outputs))

    def __str__(self) -> str:
        sweeps = len(self.passes) + any(not output.closing for output in self.outputs)
        return f"{len(self.steps)} steps in {'one sweep' if sweeps == 1 else f'{sweeps} sweeps'}"

    def numbers(self, *kinds: str) -> list[int]:
        return [i for i, step in enumerate(self.steps) if step.kind in kinds]

    @property
    def constants(self) -> list[int]:
        return [self.steps[i].detail for i in self.numbers("constant")]

    def without_constants(self) -> Graph:
        """The graph with a scalar for each constant, in order, so one kernel serves any values."""
        steps = list(self.steps)
        for position, i in enumerate(self.numbers("constant")):
            steps[i] = steps[i]._replace(kind="scalar", detail=position)
        return Graph(tuple(steps), self.outputs)

    def needed(self, roots: Iterable[int], known: Collection[int] = ()) -> list[int]:
        """The steps that `roots` need, in order. It looks past no `known` step or reduction."""
        wanted = set(roots)
        for i in reversed(range(len(self.steps))):
            if i in wanted and i not in known and self.steps[i].kind != "reduce":
                wanted.update(self.steps[i].operands)
        return sorted(wanted.difference(known))

    def steady(self, roots: Iterable[int], inputs: Collection[int] = ()) -> list[int]:
        """The loop-invariant steps that `roots` need, given that these `inputs` do not vary."""
        found: list[int] = []
        for i in self.needed(roots):
            kind, _, operands, detail = self.steps[i]
            varies = kind in ("index", "scan") or (kind == "input" and detail[0] not in inputs)
            if not varies and (kind == "reduce" or all(j in found for j in operands)):
                found.append(i)
        return found

    @cached_property
    def passes(self) -> list[list[int]]:
        """The reductions, grouped by pass. Each group depends only on the groups before it."""
        depths: list[int] = []
        for step in self.steps:
            below = max((depths[i] for i in step.operands), default=0)
            depths.append(below + 1 if step.kind == "reduce" else below)
        reductions = self.numbers("reduce")
        return [[i for i in reductions if depths[i] == d] for d in range(1, max(depths) + 1)]

    @cached_property
    def approximations(self) -> list[Step]:
        return [s for s in self.steps if s.kind == "apply" and s.detail.precision != "exact"]

    @cached_property
    def is_lone_function(self) -> bool:
        """Whether the graph is one function of an input of 16 bits or fewer, needing float64."""
        first, *rest = (step for step in self.steps if step.kind != "convert")
        narrow = first.kind == "input" and first.detail[1].bits <= 16
        has_huge_squares = narrow and first.detail[1] == E8M0
        lone = [s.kind for s in rest] == ["apply"] and bool(self.approximations or has_huge_squares)
        return narrow and lone and [output.step for output in self.outputs] == [len(self.steps) - 1]

    @property
    def lacking_nan(self) -> DType:
        """The first format without a NaN that the graph narrows to."""
        casts = (self.steps[i].detail[0] for i in self.numbers("round"))
        dtypes = (*casts, *(output.dtype for output in self.outputs))
        return next(dtype for dtype in dtypes if isinstance(dtype, Format) and not dtype.has_nan)

    def objections(self) -> list[str]:
        """Why the CPU and GPU kernels refuse the graph: they approximate only to float32."""
        doubles = (s for s in self.approximations if self.steps[s.operands[0]].work == FLOAT64)
        names = dict.fromkeys(step.detail.name for step in doubles)
        return [f"its {name} is accurate only to float32" for name in names]
