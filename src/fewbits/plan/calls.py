"""What a back end is told about a call. Arguments are valid by the time they get here.

Each class names the slots that its plan is run on, and says which of them it `writes`. Unless it
says otherwise, the plan's flag tells whether a NaN was lost. Its `home` is an array whose device
and library the call runs in, and its `work` counts elements or multiply-adds.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from fewbits.arrays.buffers import Number, Spec, contiguous
from fewbits.arrays.operands import Operand, Scales
from fewbits.caching import cached_property
from fewbits.formats.dtypes import FLOAT32, UINT8, DType, Format, Integer, holds, working_format
from fewbits.formats.layout import Placement, Shape
from fewbits.formats.rounding import NOISE_BITS, Rounding, for_store
from fewbits.formats.schemes import ScaleRule
from fewbits.formats.views import View
from fewbits.plan.blocks import Slots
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
    """Slots: source, out and the noise's key. With scales: their grids, factor and divisor.

    `out = round(source)`. With `scales` the source is codes, which are first given their values;
    or if `divide` is set, `out` is the codes of the source's values. With `via` it is rounded to
    that format under `rounding`, and then stored under `store`.
    """

    out: Spec
    rounding: Rounding
    scales: Scales | None = None
    divide: bool = False
    via: Format | None = None
    store: Rounding | None = None
    writes: ClassVar = ("out",)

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
    """A cast that copies bit for bit, NaNs included, into `room` or contiguous NumPy memory."""
    bits = Integer.as_wide_as(spec.dtype)
    out = replace(room, dtype=bits) if room else contiguous(bits, spec.shape)
    return Cast(replace(spec, dtype=bits), out, for_store(bits))


@dataclass(frozen=True)
class Fill:
    """Slots: source, which is one number and always in host memory, and result."""

    value: Cast  # of that one number
    out: Spec
    writes: ClassVar = ("result",)
    work: ClassVar = 1

    @property
    def home(self) -> Spec:
        return self.out


class Fit(NamedTuple):
    """A rule for a scale: `absmax / top`, clamped to the limits, or `blank` for all zeros."""

    top: float
    lowest: float
    highest: float
    blank: float = 1.0


@dataclass(frozen=True)
class Quantize(_OnSource):
    """Slots: source, out, key, grid, and factor, which is the global scale.

    With `global_fit`, the plan computes the global scale and puts it in that slot. A block's scale
    is `given` in `grid`, or comes from `rule`, or else from `fit`, rounded to nearest. Only finite
    values count for an absmax. If the elements have no NaN, any other value makes its scale NaN.
    """

    encode: Cast
    scales: Scales
    given: bool
    rule: ScaleRule | None
    fit: Fit
    global_fit: Fit | None
    has_global: bool  # whether the factor is any other than 1, be it found or given
    results: dict[str, Spec]  # the arrays that hold the codes and the scales, by slot
    writes: ClassVar = ("out", "grid")

    @property
    def element(self) -> DType:
        return self.encode.out.dtype


@dataclass(frozen=True)
class Pack(_OnSource):
    """Slots: source, and the weight's grids. The plan adds storage, its panels, and grid_panels.

    It also replaces each grid with a copy, which is in `grid_panels` unless that is None. The flag
    is raised unless all are known to be finite.
    """

    weight: Operand
    writes: ClassVar = ()


@dataclass(frozen=True)
class Matmul:
    """Slots: those of the operands a and b (see `OperandData.slots`), bias, out and scale.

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
    writes: ClassVar = ("out",)
    ROUNDED_BLOCK: ClassVar = 32  # values of K that share a scale, if an input is rounded to int8

    @property
    def home(self) -> Spec:
        return self.out

    @property
    def work(self) -> int:
        return math.prod(self.out.shape) * self.a.codes.shape[-1]

    def objections(self) -> list[str]:
        reasons = self.activation.objections() if self.activation else []
        for x in (self.a, self.b):
            ends_in_a_byte = x.sub_byte and x.codes.shape[-1] * x.codes.dtype.bits % 8
            if ends_in_a_byte and x.codes.dtype.has_nan and not x.flipped:
                return [*reasons, "a row's spare bits could be read as an infinity or a NaN"]
        return reasons


@dataclass(frozen=True)
class Routed:
    """Slots: a, choices, out, and experts, which has the weights' addresses.

    Row (t, j) of `a` is multiplied by the expert `choices[t, j]`. `product` is that of one expert
    with a contiguous batch of rows. The flag says that a choice was out of range.
    """

    a: Spec
    choices: Spec
    out: Spec
    experts: int
    product: Matmul
    writes: ClassVar = ("out",)

    @property
    def home(self) -> Spec:
        return self.out

    @property
    def work(self) -> int:
        return self.out.size * self.a.shape[-1]


class Table(NamedTuple):
    """Where a matrix's rows are. A plain one has panels of one row.

    Entry `j` of row `i` is `i // width * panel + i % width * lane + j * step` bytes in.
    """

    rows: int
    height: int  # so many neighbouring rows share their entries, as in a grid of scales
    width: int
    panel: int
    lane: int
    step: int


@dataclass(frozen=True)
class Take:
    """Slots: table, indices and out, each row of which gets the table's row of that index.

    The flag says that an index was out of range.
    """

    table: Table
    indices: Spec
    out: Spec
    writes: ClassVar = ("out",)

    @property
    def home(self) -> Spec:
        return self.out

    @property
    def work(self) -> int:
        return self.out.size


@dataclass(frozen=True)
class TakeColumns:
    """Slots: source and out, two matrices of one shape, and order: an int32 for each column.

    Column `j` of out gets column `order[j]` of source. The flag says that one was out of range.
    """

    source: Spec
    out: Spec
    writes: ClassVar = ("out",)

    @property
    def home(self) -> Spec:
        return self.out

    @property
    def work(self) -> int:
        return self.out.size


@dataclass(frozen=True)
class Shuffle:
    """Slots: source and out, two dense matrices of bytes. Each row is made from the same row.

    `wires` has an entry for each bit of a row of out: twice the place of a bit in the source's row,
    plus 1 to invert it. A negative entry stands for a zero bit.
    """

    source: Spec
    wires: tuple[int, ...]
    out: Spec
    writes: ClassVar = ("out",)

    @property
    def home(self) -> Spec:
        return self.out

    @property
    def work(self) -> int:
        return self.out.size


@dataclass(frozen=True)
class Evaluate:
    """Slots: x0, x1, ... for the inputs and then the outputs, and s0, s1, ... for the scalars.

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
    in_place: bool = field(default=False, kw_only=True)  # whether an output overlaps an input

    @cached_property
    def array_slots(self) -> list[str]:
        return [f"x{i}" for i in range(len(self.inputs) + len(self.outputs))]

    @cached_property
    def slots(self) -> list[str]:
        return self.array_slots + [f"s{i}" for i in range(len(self.graph.numbers("scalar")))]

    @property
    def writes(self) -> list[str]:
        return self.array_slots[len(self.inputs) :]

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
    """Attention's run-time arguments, which can change without a new plan or a new kernel."""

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

    def slots(self) -> Slots:
        return self._asdict() | {"threshold": self.threshold, "boost": self.boost}


@dataclass(frozen=True)
class Attention:
    """Slots: q, the operands k and v, mask, out, statistics, and the `AttentionNumbers`.

    What changes as a cache grows is in slots too: keys, the band's low and high, and each
    `stride_slot`. A plan that reads these serves every cache that has the same splits.

    Shapes are (*batch, splits, group, rows, columns), where a group of heads shares its keys. Split
    `s` sees `span` keys from `s * span`, and has an `out` of its own. `statistics` holds each
    query's row maximum of the scores, and its row sum of `exp(score - maximum)`.

    With `gradients`, the slots d_q, d_k and d_v are written instead. Then `out` holds the result's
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
    is_trained: bool  # whether a backward pass will recompute the scores, and needs the same bits
    delta: Spec | None = None
    gradients: tuple[Spec, ...] = ()
    SPAN_STEP: ClassVar = 64  # keys are split at multiples of this

    @property
    def writes(self) -> tuple[str, ...]:
        return ("d_q", "d_k", "d_v") if self.gradients else ("out", "statistics")

    @staticmethod
    def stride_slot(array: str, axis: int) -> str:
        """The name of the slot with one stride of k, v, their grids of scales, or the mask."""
        return f"{array}_stride{axis}"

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
        """The strides of the weights' row-major index, which seeds dropout and ignores splits."""
        *batch, _, group, rows, _ = self.q.shape
        strides = contiguous(UINT8, (*batch, group, rows, self.keys)).strides
        return (*strides[:-3], 0, *strides[-3:])

    def objections(self) -> list[str]:
        """Why a kernel that works in float32, on 32-bit positions, would refuse it."""
        parts = {"q": self.q, "k": self.k.codes, "v": self.v.codes}
        wide = (name for name, spec in parts.items() if not holds(FLOAT32, spec.dtype))
        too_long = math.prod(self.q.shape[-3:-1]) + self.keys >= 2**30
        reasons = [f"{name} is wider than float32" for name in wide]
        return [*reasons, "it is too long"] if too_long else reasons


# The part that an array plays in an optimizer's step. "max_variance" is AMSGrad's `max_exp_avg_sq`.
Role: TypeAlias = Literal[
    "param", "grad", "momentum", "variance", "max_variance", "compensation",
    "momentum_scale", "variance_scale", "max_variance_scale",
]  # fmt: skip
# State may take a byte for each value of a matrix, with an int16 scale for each block of a row. A
# value's *level* is the 11 bits of a bfloat16 after its sign: the exponent, and 3 of the mantissa.
# Its byte holds how far that is above the scale, or else 0. So a change of scale rounds nothing.
# A momentum's byte has 7 such bits and the sign, and its 0 stands for zero.
SCALE_ROLES: dict[Role, Role] = {
    "momentum": "momentum_scale",
    "variance": "variance_scale",
    "max_variance": "max_variance_scale",
}
STATE_BLOCK = 32
UpdateMode: TypeAlias = Literal["stochastic", "kahan", "nearest"]


class Rule(NamedTuple):
    """What an optimizer's code is specialized on."""

    kind: Literal["caffe2", "sgd", "adam"]
    update: UpdateMode = "nearest"
    decay: Literal["coupled", "decoupled"] | None = None
    nesterov: bool = False
    fp32_update: bool = False
    formats: tuple[tuple[Role, DType], ...] = ()  # of a parameter, its gradient, and its state

    @property
    def work(self) -> Format:
        return working_format(self.formats[0][1])

    @property
    def in_bytes(self) -> dict[Role, Role]:
        """The roles that take a byte for each value, with those of their scales."""
        return {role: scale for role, scale in SCALE_ROLES.items() if scale in dict(self.formats)}

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph may replay it: it has no step count and no random bits."""
        return self.kind == "caffe2"

    def writes(self, role: Role) -> bool:
        return role != "grad" or self.kind == "caffe2"

    def is_stochastic(self, role: Role) -> bool:
        is_nearest = self.update == "nearest" or (self.update, role) == ("kahan", "param")
        return dict(self.formats)[role].bits == 16 and not is_nearest

    def draw(self, role: Role) -> tuple[int, int]:
        """Where the role's random bits are in an element's word of 32, and how many.

        In a step a variance changes by a small part of its last place, and a momentum by many.
        """
        if role == "momentum":
            return 16, 5 if self.kind == "adam" else 16
        return (21, 11) if role in ("variance", "max_variance") else (0, 16)


class Rates(NamedTuple):
    """A step's run-time numbers. Each is rounded once, to the type of the arithmetic."""

    lr: Number
    decay: float
    unscale: float = 1.0
    keep: float = 0.0  # momentum = keep * momentum + take * grad
    take: float = 0.0
    unbias: float = 0.0
    keep2: float = 0.0  # variance = keep2 * variance + take2 * grad^2; unbias2 multiplies its root
    take2: float = 0.0
    unbias2: float = 0.0
    eps: float = 0.0


@dataclass(frozen=True, eq=False)
class OptimizerStep:
    """Slots: the `Rates`, key, and arrays, which lists the buffers of each parameter in turn.

    A parameter's stream is what it adds to the key, and to its elements' row-major indices, which
    count modulo 2^32.
    """

    name: str
    rule: Rule
    arrays: tuple[tuple[Spec, ...], ...]
    streams: tuple[tuple[int, int], ...]
    writes: ClassVar = ("arrays",)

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
    """Slots: source, and out, whose padding is already zero."""

    name: str
    source: LaidOut
    view: View  # of the source's logical values
    out: LaidOut
    rounding: Rounding
    writes: ClassVar = ("out",)

    @property
    def home(self) -> Spec:
        return self.out.spec

    @property
    def work(self) -> int:
        return math.prod(self.view.shape)
