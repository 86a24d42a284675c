"""Recording a graph: the stand-ins for arrays and numbers, their shapes and their types."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fewbits.arrays.buffers import Spec
from fewbits.formats.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    UINT8,
    DType,
    Format,
    Integer,
    resolve,
    working_format,
)
from fewbits.formats.float_mode import as_double
from fewbits.formats.layout import Shape
from fewbits.formats.promotion import INT64, as_float, promote
from fewbits.formats.rounding import Rounding
from fewbits.plan.graph import Primitive, Reducer, Step, work_of


class Kind(NamedTuple):
    """A traced value's type. A Python number's is *weak*: an array's type takes precedence."""

    dtype: DType
    weak: bool = False
    huge: bool = False  # a Python integer past int64, which only a float can stand for


_PYTHON = {bool: Kind(BOOL), int: Kind(INT64, weak=True), float: Kind(FLOAT64, weak=True)}


def from_big_integer(value: int, dtype: DType) -> float:
    """A float64 that rounds to `dtype` as `value` itself would."""
    size = abs(value)
    if dtype != FLOAT64:  # round to odd
        excess = size.bit_length() - 53
        size = (size >> excess | (size % (1 << excess) != 0)) << excess
    magnitude = float(size) if size < 2**1024 - 2**970 else math.inf
    return -magnitude if value < 0 else magnitude


def as_scalar(operation: str, x: object) -> tuple[Kind, float] | None:
    """The kind and the value of a Python or NumPy number, or None for anything else."""
    if isinstance(x, np.generic) and not isinstance(x, float):  # np.sqrt(2) is a Python float too
        dtype = resolve(operation, x.dtype)
        return Kind(dtype), as_double(x) if isinstance(dtype, Format) else x.astype(np.int64).item()
    if not isinstance(x, int | float):
        return None
    if isinstance(x, int) and not INT64.min <= x <= INT64.max:
        return Kind(FLOAT64, weak=True, huge=True), from_big_integer(x, FLOAT64)
    return _PYTHON[bool if isinstance(x, bool) else int if isinstance(x, int) else float], x


class Traced:
    """What a traced function sees in place of an array or a number.

    `extent` is its shape with reduced axes kept at length 1. If `dropped`, `shape` omits them.
    """

    def __init__(
        self, recorder: Recorder, number: int, kind: Kind, extent: Shape = (), dropped: bool = False
    ) -> None:
        self.recorder, self.number, self.kind = recorder, number, kind
        self.extent, self.dropped = extent, dropped

    @property
    def shape(self) -> Shape:
        gone = (self.recorder.axes or ()) if self.dropped else ()
        return tuple(n for i, n in enumerate(self.extent, -len(self.extent)) if i not in gone)

    @property
    def work(self) -> DType:
        return self.recorder.steps[self.number].work

    def typed(self, dtype: DType) -> Traced:
        """The same value, which will be stored as `dtype`."""
        return type(self)(self.recorder, self.number, Kind(dtype), self.extent, self.dropped)

    def held_in(self, work: DType) -> Traced:
        """The value converted to the working type `work`. Its `kind` stays as it is."""
        if work == self.work:
            return self
        return self.recorder.record("convert", work, self.kind, [self])


class Recorder:
    """Collects the steps of one trace, and checks their shapes and types as they arrive."""

    def __init__(self, name: str, stand_in: type[Traced] = Traced) -> None:
        self.name, self._stand_in = name, stand_in
        self.is_fused = stand_in is not Traced
        self.keeps_doubles = (
            True  # compute functions of Python numbers in float64, on the reference
        )
        self.steps: list[Step] = []
        self.axes: Shape | None = None  # counted from the end
        self.swept: list[Shape] = []  # the extent of each value that is reduced
        self.limits: list[tuple[int, Integer]] = []  # the types that scalars must fit in
        self.built_in: set[int] = set()  # the steps that fewbits' own functions added
        self._numbers: dict[Step, int] = {}

    def leaf(self, step: Step, kind: Kind, extent: Shape = (), dropped: bool = False) -> Traced:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._stand_in(self, self._numbers[step], kind, extent, dropped)

    def record(
        self, what: Any, work: DType, kind: Kind, operands: Sequence[Traced], detail: Any = None
    ) -> Traced:
        arrays = [x for x in operands if x.extent]
        dropped = bool(arrays) and all(x.dropped for x in arrays)
        try:
            shape = np.broadcast_shapes(*(x.shape for x in operands))
        except ValueError:
            shapes = " and ".join(str(x.shape) for x in arrays)
            raise ValueError(
                f"{self.name}: the shapes {shapes} do not broadcast. From the right, each pair of "
                "lengths must be equal, or one of them 1."
            ) from None
        if not dropped and any(
            x.dropped and x.extent[len(x.extent) - len(x.shape) :] != x.shape for x in arrays
        ):
            raise ValueError(
                f"{self.name}: to combine a reduction with an array, pass keepdims=True."
            )
        extent = np.broadcast_shapes(*(x.extent for x in operands)) if dropped else shape
        step = Step(what, work, tuple(x.number for x in operands), detail)
        return self.leaf(step, kind, extent, dropped)

    def _number(self, what: Any, kind: Kind, detail: int) -> Traced:
        work = FLOAT64 if isinstance(kind.dtype, Format) else INT64
        return self.leaf(Step(what, work, (), detail), kind).held_in(work_of(kind.dtype))

    def array(self, position: int, spec: Spec) -> Traced:
        step = Step("input", work_of(spec.dtype), (), (position, spec.dtype))
        return self.leaf(step, Kind(spec.dtype), spec.shape)

    def scalar(self, position: int, kind: Kind) -> Traced:
        return self._number("scalar", kind, position)

    def lift(self, x: object) -> Traced:
        """`x` as a traced value: a stand-in passes through, and a number becomes a constant."""
        if isinstance(x, Traced):
            if x.recorder is not self:
                raise ValueError(f"{self.name}: got a value that was kept from another trace.")
            return x
        if (scalar := as_scalar(self.name, x[()] if type(x) is np.ndarray else x)) is None:
            raise TypeError(
                f"{self.name}: met a {type(x).__name__} while tracing, but needs a number or a "
                "value computed from the arguments. Pass any array as an argument."
            )
        kind, value = scalar
        bits = struct.pack(">d" if isinstance(kind.dtype, Format) else ">q", value)
        return self._number("constant", kind, int.from_bytes(bits))

    def _require_fit(self, x: Traced, dtype: Integer) -> None:
        step = self.steps[x.number]
        if step.kind == "scalar":
            self.limits.append((step.detail, dtype))
        elif step.kind == "constant":
            require_fit(self.name, (step.detail + 2**63) % 2**64 - 2**63, dtype)

    def unified(
        self, operands: Sequence[Traced], floats: bool, compares: bool = False
    ) -> tuple[Kind, list[Traced]]:
        """The promoted kind, and the operands in the type to compute in."""
        strong = [x.kind.dtype for x in operands if not x.kind.weak]
        weak = [x.kind.dtype for x in operands if x.kind.weak]
        kind = Kind(promote(*strong))
        if isinstance(kind.dtype, Integer) and not floats and any(x.kind.huge for x in operands):
            raise ValueError(
                f"{self.name}: got an integer past int64. Pass np.uint64(n), or a float."
            )
        if weak and kind.dtype == BOOL:
            kind = Kind(FLOAT64 if floats or FLOAT64 in weak else INT64, weak=True)
        elif floats or FLOAT64 in weak:
            kind = Kind(as_float(kind.dtype))
        elif any(x.kind.weak and self.steps[x.number].operands for x in operands):
            # A computed integer's range cannot be checked beforehand, so it gets 64 bits.
            kind = Kind(promote(kind.dtype, INT64)) if isinstance(kind.dtype, Integer) else kind
        work = UINT8 if kind.dtype == BOOL else work_of(kind.dtype)
        if isinstance(work, Format):  # an accumulator stays wide
            wide = any(x.work == FLOAT64 and not x.kind.weak for x in operands)
            work = FLOAT64 if wide else work
        elif weak and compares and work.bits < 64:
            work = INT64
        elif isinstance(work, Integer):
            for x in (x for x in operands if x.kind.weak):
                self._require_fit(x, work)
        return kind, [x.held_in(work) for x in operands]

    def apply(
        self, function: Primitive, kind: Kind, operands: Sequence[Traced], work: DType | None = None
    ) -> Traced:
        """Record a primitive. The result is held in `work`, by default the last operand's."""
        work = work or operands[-1].work
        if function.precision != "exact" and kind.weak and not self.keeps_doubles:
            operands = [x.held_in(FLOAT32) if x.work == FLOAT64 else x for x in operands]
        result = self.record("apply", work, kind, operands, function)
        return result.held_in(BOOL) if kind.dtype == BOOL else result

    def round(self, x: Traced, dtype: DType, rounding: Rounding) -> Traced:
        if dtype == BOOL:
            return x.typed(BOOL).held_in(BOOL)
        if rounding.mode == "stochastic":
            raise ValueError(
                f"{self.name}: a cast inside a fused function cannot be stochastic. "
                "Return float32, and cast that."
            )
        work = dtype if isinstance(dtype, Integer) else working_format(dtype)
        return self.record("round", work, Kind(dtype), [x], (dtype, rounding))

    def sweep(self, x: Traced, axis: Any) -> Shape:
        """Note that `x` is reduced along these axes, and give their lengths."""
        axes = _checked_axes(self.name, axis, len(x.shape))
        if x.dropped or self.axes not in (None, axes):
            raise ValueError(
                f"{self.name}: all the reductions of a fused function must be over the same axes. "
                "Split it in two."
            )
        if any(self.steps[i].kind == "scan" for i in live_steps(self.steps, [x.number])):
            raise ValueError(f"{self.name}: a cumsum cannot be reduced in the same fused function.")
        self.axes = axes
        self.swept.append(x.extent)
        return tuple(x.extent[axis] for axis in axes)

    def reduce(self, reducer: Reducer, x: Traced, axis: Any, work: DType) -> Traced:
        """Record a reduction of `x`. The result keeps the reduced axes, at length 1."""
        self.sweep(x, axis)
        axes = self.axes or ()
        extent = tuple(1 if i in axes else n for i, n in enumerate(x.extent, -len(x.extent)))
        return self.leaf(Step("reduce", work, (x.number,), reducer), x.kind, extent)


def live_steps(steps: Sequence[Step], roots: Iterable[int]) -> list[int]:
    """The numbers of the `roots` and of every step that they depend on, in order."""
    live = set(roots)
    for i in reversed(range(len(steps))):
        if i in live:
            live.update(steps[i].operands)
    return sorted(live)


def require_fit(operation: str, value: float, dtype: Integer) -> None:
    if not dtype.min <= value <= dtype.max:
        raise ValueError(
            f"{operation}: the integer {value} does not fit in {dtype}, the type of the result. "
            "Cast the array to a wider one, or pass a float."
        )


def _checked_axes(operation: str, axis: Any, rank: int) -> Shape:
    given = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    try:
        axes = [operator.index(each) for each in given]
    except TypeError:
        raise TypeError(
            f"{operation}: axis must be None, an integer or a tuple of integers. In a fused "
            "function it must be a constant, or an argument that is a tuple."
        ) from None
    for each in axes:
        if not -rank <= each < rank:
            raise np.exceptions.AxisError(each, rank, operation)
    result = sorted(each % rank - rank for each in axes)
    if len(set(result)) < len(result):
        raise ValueError(f"{operation}: axis is {axis}, which names an axis twice.")
    return tuple(result)
