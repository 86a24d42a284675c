"""What a back end is told about a call. Arguments are valid by the time they get here.

Each class names the arguments of the function that a kernel's `prepare` returns for it, and says
which of them it `writes`. Its `home` is an array whose device and library the call runs in.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from fewbits.arrays.buffers import Number, Spec, contiguous
from fewbits.arrays.operands import Operand, Scales
from fewbits.formats.dtypes import FLOAT32, UINT8, Format, Integer, holds, working_format
from fewbits.formats.layout import Placement, Shape
from fewbits.formats.rounding import GOLDEN, NOISE_BITS, Rounding, for_store
from fewbits.formats.schemes import ScaleRule
from fewbits.formats.views import View
from fewbits.plan.graph import Graph


@dataclass(frozen=True)
class _OnSource:
    source: Spec

    @property
    def home(self) -> Spec:
        return self.source

    @property
    def work(self) -> int:
        return self.source.size


@dataclass(frozen=True)
class Cast(_OnSource):
    """Run as `(source, out, key, [grid, globals]) -> whether a NaN was lost`.

    `out = round(source)`. With `scales` the source is first multiplied by them, or divided if
    `divide` is set. With `via` it is rounded to that format under `rounding`, and then stored under
    `store`.
    """

    out: Spec
    rounding: Rounding
    scales: Scales | None = None
    divide: bool = False
    via: Format | None = None
    store: Rounding | None = None
    writes: ClassVar = (1,)

    @property
    def home(self) -> Spec:
        return self.out

    @property
    def sub_byte_source(self) -> bool:
        return self.scales is not None and not self.divide and self.source.dtype.bits < 8

    @property
    def sub_byte_out(self) -> bool:
        return self.divide and self.out.dtype.bits < 8


def copying(spec: Spec, room: Spec | None = None) -> Cast:
    """Bit for bit, a NaN's included, and by default into contiguous NumPy memory."""
    bits = Integer.as_wide_as(spec.dtype)
    out = replace(room, dtype=bits) if room else contiguous(bits, spec.shape)
    return Cast(replace(spec, dtype=bits), out, for_store(bits))


@dataclass(frozen=True)
class Fill:
    """Run as `(number, out) -> whether a NaN was lost`. The number is always in host memory."""

    value: Cast  # of that one number
    out: Spec
    writes: ClassVar = (1,)
    work: ClassVar = 1

    @property
    def home(self) -> Spec:
        return self.out


class Fit(NamedTuple):
    """The scale that brings a largest magnitude to `top`, kept within limits. Zero gets 1."""

    top: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Quantize(_OnSource):
    """Run as `(source, out, key, grid, global scale or None) -> global scale`.

    A missing global scale comes from `global_fit`. Each block's scale then comes from `rule`, or
    else from `fit` and rounding to nearest, unless `grid` already holds `given` ones. They all go
    by finite magnitudes. Where the elements have no NaN, any other value makes its scale NaN.
    """

    encode: Cast
    scales: Scales
    given: bool
    rule: ScaleRule | None
    fit: Fit
    global_fit: Fit | None
    results: tuple[Spec, Spec]  # the arrays that hold the codes and the scales
    writes: ClassVar = (1, 3)

    @property
    def element(self) -> Format:
        assert isinstance(self.encode.out.dtype, Format)
        return self.encode.out.dtype


@dataclass(frozen=True)
class Pack(_OnSource):
    """Run as `(operand) -> (storage, panels, finite, a copy of the grid)`.

    `finite` is as for a `Operand`. The copy's strides are the kernel's choice.
    """

    weight: Operand
    writes: ClassVar = ()


@dataclass(frozen=True)
class Matmul:
    """Run as `(a: Operand, b: Operand, bias, out, scale) -> whether a NaN was lost`.

    `out = activation(scale * a @ b.T + bias)`, where the shapes are (*batch, M, K), (*batch, N, K)
    and, for `bias` and `out`, (*batch, M, N). `result` is the array that the user sees, of which
    `out` is a view.
    """

    a: Operand
    b: Operand
    bias: Spec | None
    activation: Graph | None  # from one value to another, both in the accumulator's type
    accumulator: Format
    out: Spec
    result: Spec
    writes: ClassVar = (3,)

    @property
    def home(self) -> Spec:
        return self.out

    @property
    def work(self) -> int:
        return math.prod(self.out.shape) * self.a.codes.shape[-1]

    def objections(self) -> list[str]:
        return self.activation.objections() if self.activation else []


@dataclass(frozen=True)
class Evaluate:
    """Run as `(inputs, outputs, scalars) -> whether a NaN was lost`. Each is a tuple.

    The graph is evaluated at every position of `shape`. The `Spec`s here have its rank, and length
    1 along the axes that they are repeated or reduced along. `results` are the arrays that the user
    sees, of which `outputs` are views.
    """

    name: str
    graph: Graph
    shape: Shape
    axes: Shape  # those that are reduced, scanned or indexed
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    results: tuple[Spec, ...]
    writes: ClassVar = (1,)

    @property
    def home(self) -> Spec:
        return self.results[0]

    @property
    def work(self) -> int:
        return math.prod(self.shape)

    @property
    def reduces(self) -> bool:
        return bool(self.graph.numbers("reduce", "scan"))


class AttentionNumbers(NamedTuple):
    """Attention's run-time numbers."""

    scale: float
    softcap: float
    dropout: float
    key: int  # a weight is kept if its noise, by its row-major index, is at least `threshold`

    @property
    def threshold(self) -> int:
        return round(self.dropout * (1 << NOISE_BITS))

    @property
    def boost(self) -> float:
        """What the kept weights are multiplied by."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


@dataclass(frozen=True)
class Attention:
    """Run as `(q, k: Operand, v: Operand, mask, out, statistics, Dials, delta, gradients)`.

    Shapes are (*batch, splits, group, rows, columns), where a group of heads shares its keys. Split
    `s` sees `span` keys from `s * span`, and has an `out` of its own. `statistics` holds each
    query's greatest score, and the sum of `exp(score - that)`.

    With `gradients`, for q, k and v, those are written instead. Then `out` holds the result's
    gradient, and `delta` each row's dot product of that with the result.
    """

    q: Spec
    k: Operand
    v: Operand
    mask: Spec | None
    out: Spec
    statistics: Spec
    band: tuple[int, int]  # the least and greatest visible (key's position - query's)
    span: int
    softcap: bool
    dropout: bool
    is_trained: bool  # whether the gradients will find the scores again, and need the same ones
    delta: Spec | None = None
    gradients: tuple[Spec, ...] = ()

    @property
    def writes(self) -> tuple[int, ...]:
        return (8,) if self.gradients else (4, 5)

    @property
    def home(self) -> Spec:
        return self.q

    @property
    def keys(self) -> int:
        return self.k.codes.shape[-2]

    @property
    def work(self) -> int:
        return math.prod(self.q.shape[:-1]) * self.span * max(self.q.shape[-1], 1)

    @property
    def noise_strides(self) -> Shape:
        """Of the weights' row-major index, in which the splits take no part."""
        *batch, _, group, rows, _ = self.q.shape
        strides = contiguous(UINT8, (*batch, group, rows, self.keys)).strides
        return (*strides[:-3], 0, *strides[-3:])

    def objections(self) -> list[str]:
        """Why a kernel that works in float32, on 32-bit positions, would refuse it."""
        parts = {"q": self.q, "k": self.k.codes, "v": self.v.codes}
        wide = (name for name, spec in parts.items() if not holds(FLOAT32, spec.dtype))
        too_long = math.prod(self.q.shape[-3:-1]) + self.keys >= 2**30
        return [f"{name} is wider than float32" for name in wide] + ["it is too long"] * too_long


Role: TypeAlias = Literal["param", "grad", "momentum", "variance", "peak", "compensation"]
UpdateMode: TypeAlias = Literal["stochastic", "kahan", "nearest"]


class Rule(NamedTuple):
    """What an optimizer's code is specialized on."""

    kind: Literal["caffe2", "sgd", "adam"]
    update: UpdateMode = "nearest"
    decay: Literal["coupled", "decoupled"] | None = None
    nesterov: bool = False
    fp32_update: bool = False
    formats: tuple[tuple[Role, Format], ...] = ()  # of a parameter, its gradient, and its state

    @property
    def work(self) -> Format:
        return working_format(self.formats[0][1])

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph may replay it: it has no step count and no random bits."""
        return self.kind == "caffe2"

    def writes(self, role: Role) -> bool:
        return role != "grad" or self.kind == "caffe2"

    def is_stochastic(self, role: Role) -> bool:
        is_nearest = self.update == "nearest" or (self.update, role) == ("kahan", "param")
        return dict(self.formats)[role].bits == 16 and not is_nearest

    @staticmethod
    def draw(role: Role) -> tuple[int, int]:
        """What is added to the key, and where in that random word the role's 16 bits are."""
        return (role in ("variance", "peak")) * (GOLDEN >> 32 << 32), 16 * (
            role in ("momentum", "peak")
        )


class Rates(NamedTuple):
    """A step's run-time numbers. Each is rounded once, to the type of the arithmetic."""

    lr: Number
    decay: float
    unscale: float = 1.0
    keep: float = 0.0  # momentum = keep * momentum + take * grad
    take: float = 0.0
    unbias: float = 0.0
    keep2: float = 0.0  # the same, for the variance and its root
    take2: float = 0.0
    unbias2: float = 0.0
    eps: float = 0.0


@dataclass(frozen=True, eq=False)
class OptimizerStep:
    """Run as `(the buffers of each parameter in turn, Rates, key)`.

    A parameter's stream is what it adds to the key, and to its elements' row-major indices, which
    count modulo 2^32.
    """

    name: str
    rule: Rule
    arrays: tuple[tuple[Spec, ...], ...]
    streams: tuple[tuple[int, int], ...]
    writes: ClassVar = (0,)

    @property
    def home(self) -> Spec:
        return self.arrays[0][0]

    @property
    def work(self) -> int:
        return sum(specs[0].size for specs in self.arrays)


class LaidOut(NamedTuple):
    spec: Spec
    placement: Placement


@dataclass(frozen=True)
class Relayout:
    """Run as `(source, out) -> whether a NaN was lost`. The padding of `out` is already zero."""

    name: str
    source: LaidOut
    view: View  # of the source's logical values
    out: LaidOut
    rounding: Rounding
    writes: ClassVar = (1,)

    @property
    def home(self) -> Spec:
        return self.out.spec

    @property
    def work(self) -> int:
        return math.prod(self.view.shape)
