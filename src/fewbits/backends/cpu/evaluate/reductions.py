"""Graphs with reductions: a sweep over the data for each group of them, and one for the outputs.

A task takes some positions of the kept (not reduced) axes through every sweep, while they are in
its cache. If there are too few positions to share out, the reduced axes are cut into chunks, and
each sweep is a launch of its own. The chunks depend only on the shape, so threads change no bit.

Vectors run either along a reduced axis, and are folded at the end of each segment of it, or along a
strip of a kept axis, for a segment of a few rows at a time. Each reduction has a strip of totals in
scratch, which in the first case is a few equal lanes. A row that is a single segment also saves its
costly values there, such as softmax's exponentials.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from fewbits.arrays.buffers import contiguous
from fewbits.backends.cpu.evaluate.elementwise import PREFETCH_AHEAD
from fewbits.backends.cpu.evaluate.operands import GraphVariant, Operands, pack_strides
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, reduce, shuffle
from fewbits.backends.cpu.jit.record import Field, Record
from fewbits.backends.cpu.jit.scheduler import exit_if_cancelled
from fewbits.backends.cpu.launch import CpuLaunch, launch
from fewbits.backends.cpu.memory import first_lanes
from fewbits.backends.cpu.tiling import Tiling, locate
from fewbits.backends.shared.evaluate import Evaluator, combine, type_of
from fewbits.backends.shared.types import F32, I64, PTR, Type
from fewbits.backends.shared.values import select
from fewbits.formats.dtypes import FLOAT32, UINT8
from fewbits.formats.layout import Shape
from fewbits.plan.calls import Evaluate
from fewbits.plan.graph import Graph, Step, identity
from fewbits.plan.launches import Allocate, Commands
from fewbits.plan.walk import Axis, fold_of

_SEGMENT, _SEGMENT_ROWS = 8192, 8  # the elements, or rows, that are summed in float32 at a time
_STRIP = 2048
_FEW = 4  # lanes for the arithmetic that is done once a row
_TASK = 1 << 16  # elements
_ENOUGH_TASKS = 64


class _ReductionArguments(Record):
    """Followed by the arguments of `Operands`."""

    sweep = Field()
    partials = Field(PTR)  # every task's totals, if there are chunks


class _ReductionParameters(Record):
    """Followed by the strides, the tiling of tasks, and the tiling of segments."""

    count = Field()
    chunks = Field()
    segments = Field()
    segments_at = Field()  # an offset from the tiling of tasks
    strip = Field()  # bytes of totals for each reduction


def _roots(graph: Graph, sweep: int) -> list[int]:
    """The steps that a sweep computes: what it reduces or, in the last one, the outputs."""
    if sweep < len(graph.passes):
        return [graph.steps[number].operands[0] for number in graph.passes[sweep]]
    return [output.step for output in graph.outputs if not output.closing]


def _worth_keeping(graph: Graph) -> dict[int, int]:
    """The costly float32 steps that a later sweep needs again, with the first sweep that does."""
    first: dict[int, int] = {}
    again = set()
    for sweep in range(len(graph.passes) + 1):
        roots = _roots(graph, sweep)
        again |= set(graph.needed(roots)) - set(graph.needed(roots, first))
        for number in set(graph.needed(roots, first)) - set(graph.steady(roots)):
            step = graph.steps[number]
            is_narrow_input = step.kind == "input" and step.detail[1].bits <= 8
            if step.work == FLOAT32 and (step in graph.approximations or is_narrow_input):
                first[number] = sweep
    return {number: first[number] for number in sorted(again & set(first))}


class _ReductionTask:
    def __init__(
        self, f: Function, target: Target, variant: GraphVariant, along_reduced: bool, keeps: bool
    ) -> None:
        arguments, parameters, self.number, self.scratch = f.parameters(PTR, PTR, I64, PTR)
        self.f, self.graph, self.along_reduced = f, variant.graph, along_reduced
        self.arguments = _ReductionArguments(arguments)
        self.parameters = _ReductionParameters(parameters)
        self.operands = Operands(target, variant, self.arguments.end, self.parameters.end)
        self.lanes, self.slots = self.operands.lanes, self.graph.numbers("reduce", "scan")
        self.per_position = self.operands.with_lanes(_FEW if along_reduced else self.lanes)
        self.tile = locate(self.operands.end, self.number, self.operands.bases)
        self.width = f.value(1, I64) if along_reduced else self.tile.rows
        self.kept = _worth_keeping(self.graph) if keeps else {}
        self.strip, self.split = self.parameters.strip, self.parameters.chunks > 1

    @contextmanager
    def positions(self) -> Iterator[Value]:
        """Loop over the vectors of a strip. Along a reduced axis there is one, and no loop."""
        if self.along_reduced:
            yield self.f.value(0, I64)
        else:
            with self.f.loop(0, self.width, self.lanes) as j:
                yield j

    def totals(self, number: int, j: Value, base: Value | None = None) -> Value:
        """The address of a reduction's totals for the vector from `j`."""
        size = max(self.graph.steps[number].work.itemsize, 1)
        offset = self.slots.index(number) * self.strip + j * size
        return (self.scratch if base is None else base) + offset

    def type_of_totals(self, step: Step) -> Type:
        return type_of(step.work)[self.lanes if step.kind == "scan" else self.per_position.lanes]

    def load(self, number: int, j: Value, base: Value | None = None) -> Value:
        return self.totals(number, j, base).load(self.type_of_totals(self.graph.steps[number]))

    def absorb(self, number: int, j: Value, vector: Value) -> Value:
        """Combine `vector` into a reduction's totals, and return the new totals."""
        total = combine(self.graph.steps[number].detail, self.load(number, j), vector)
        self.totals(number, j).store(total)
        return total

    def clear(self, numbers: Sequence[int]) -> None:
        with self.positions() as j:
            for number in numbers:
                self.totals(number, j).store(self.neutral(self.graph.steps[number]))

    def neutral(self, step: Step, of_operand: bool = False) -> Value:
        work = self.graph.steps[step.operands[0]].work if of_operand else step.work
        type = type_of(work)[self.lanes] if of_operand else self.type_of_totals(step)
        return self.f.value(identity(step.detail, work), type)

    def partials(self, task: Value) -> Value:
        return self.arguments.partials + task * self.strip * len(self.slots)

    def gather(self, numbers: Sequence[int]) -> None:
        """Combine the partial totals of every chunk of this task's positions, in a fixed order."""
        self.clear(numbers)
        f, first = self.f, self.number - self.number % self.parameters.chunks
        stop = first + self.parameters.chunks
        with f.loop(first, stop) as task, self.positions() as j:
            for number in numbers:
                self.absorb(number, j, self.load(number, j, self.partials(task)))

    def scatter(self, numbers: Sequence[int]) -> None:
        """Save this chunk's totals where the next launch's tasks will `gather` them."""
        with self.positions() as j:
            for number in numbers:
                self.totals(number, j, self.partials(self.number)).store(self.load(number, j))

    def inside(self, values: Value, count: Value, step: Step) -> Value:
        """`values`, with the reduction's identity in lanes past the end of a reduced axis."""
        if not self.along_reduced:
            return values
        kept = Variable(values)
        with self.f.when(count < self.lanes, rare=True):
            kept.value = select(first_lanes(count, self.lanes), values, self.neutral(step, True))
        return kept.value

    def leaf(self, j: Value, count: Value, number: int, step: Step, *operands: Value) -> Value:
        """The value of a step that is a count, a finished reduction, or a running sum."""
        if step.kind == "count":
            return self.parameters.count.splat(self.per_position.lanes)
        if step.kind == "reduce":
            return self.load(number, j)
        sums, lanes = self.inside(operands[0], count, step), self.lanes
        if self.along_reduced:
            for shift in (1 << i for i in range(lanes.bit_length() - 1)):
                sums += shuffle(self.neutral(step), sums, range(lanes - shift, 2 * lanes - shift))
        sums = self.absorb(number, j, sums)
        if self.along_reduced:
            self.totals(number, j).store(shuffle(sums, sums, [lanes - 1] * lanes))
        return sums

    def at(self, places: Sequence[Value], j: Value) -> Evaluator[Value]:
        """An evaluator of what is constant along the reduced axes, at kept positions from `j`."""
        operands, count = self.per_position, self.width - j
        return operands.at(operands.root(), places, count, partial(self.leaf, j, count))

    def exchange(self, evaluator: Evaluator[Value], sweep: int, i: Value) -> None:
        """Read what earlier sweeps kept of this vector, and keep what later ones will read."""
        for row, (number, first) in enumerate(self.kept.items()):
            at = self.scratch + (self.strip * len(self.slots) + 4 * (row * _SEGMENT + i))
            if first < sweep:
                evaluator.known[number] = at.load(F32[self.lanes])
            elif first == sweep:
                at.store(*evaluator.values([number]))

    @contextmanager
    def segments(self, start: Sequence[Value]) -> Iterator[tuple[list[Value], Value]]:
        """Loop over this task's segments, and yield each one's addresses and length."""
        f, tile, operands = self.f, self.tile, self.operands
        steps = operands.columns if self.along_reduced else operands.rows
        with f.loop(tile.column, tile.column + tile.columns) as segment:
            places, length = [Variable(place) for place in start], Variable(self.parameters.count)
            with f.when(self.parameters.segments > 1):  # short rows are spared the divisions
                exit_if_cancelled(self.parameters.address)
                found = locate(operands.end + self.parameters.segments_at, segment, start)
                length.value = found.columns
                corner = operands.moved(found.origins, steps, found.column)
                for place, address in zip(places, corner, strict=True):
                    place.value = address
            yield [place.value for place in places], length.value

    def sweep(self, start: Sequence[Value], sweep: int) -> None:
        """Total a group of reductions or, after the last, write the outputs."""
        f, graph, operands, along = self.f, self.graph, self.operands, self.along_reduced
        reductions, roots = [*graph.passes, []][sweep], _roots(graph, sweep)
        steps = [graph.steps[number] for number in reductions]
        repeated = [i for i, same in enumerate(operands.variant.repeated) if same and along]
        inner, stride = (operands.columns, self.lanes) if along else (operands.rows, 1)
        with (
            self.segments(start) as (corner, length),
            f.when(length > 0),
            self.positions() as j,
        ):
            corner, width = operands.moved(corner, operands.columns, j), self.width - j
            steady, outer = graph.steady(roots, repeated), operands.root()
            for number, value in zip(steady, self.at(corner, j).values(steady), strict=True):
                outer.known[number] = shuffle(value, value, [0] * self.lanes) if along else value
            sums = [Variable(self.neutral(step, True)) for step in steps]
            with f.loop(0, length, stride) as i:
                places, count = operands.moved(corner, inner, i), length - i if along else width
                ahead = PREFETCH_AHEAD if along else PREFETCH_AHEAD // 4
                ahead = 0 if along and sweep and self.kept else ahead
                evaluator = operands.at(outer, places, count, partial(self.leaf, j, count), ahead)
                if along and sweep == 1:
                    operands.prefetch_next_row(places)
                self.exchange(evaluator, sweep, i)
                for step, total, values in zip(steps, sums, evaluator.values(roots), strict=False):
                    before = total.value
                    total.value = combine(step.detail, before, self.inside(values, count, step))
                if not reductions:
                    operands.store(evaluator, places, count, closing=False)
            for number, step, total in zip(reductions, steps, sums, strict=True):
                wide = total.value.to(type_of(step.work))
                if along:
                    wide = reduce(wide, partial(combine, step.detail)).splat(_FEW)
                self.absorb(number, j, wide)

    def finish(self, start: Sequence[Value]) -> None:
        f, operands, closing = self.f, self.per_position, {o.closing for o in self.graph.outputs}
        if False in closing:
            self.clear(self.graph.numbers("scan"))
            self.sweep(start, len(self.graph.passes))
        if True in closing:
            with f.when(self.tile.column.eq(0)), self.positions() as j:
                places = operands.moved(start, operands.columns, j)
                operands.store(self.at(places, j), places, self.width - j, closing=True)


@routine
def reduction(
    f: Function, target: Target, variant: GraphVariant, along_reduced: bool, keeps: bool
) -> None:
    task = _ReductionTask(f, target, variant, along_reduced, keeps)
    operands, tile, passes = task.operands, task.tile, variant.graph.passes
    with f.loop(tile.row, tile.row + tile.rows, task.width) as position:
        steps = operands.rows if along_reduced else operands.columns
        start = operands.moved(tile.origins, steps, position)
        for i, reductions in enumerate([*passes, []]):
            is_due = ~task.split | task.arguments.sweep.eq(i)
            if not reductions and all(output.closing for output in variant.graph.outputs):
                is_due &= tile.column.eq(0)  # the other chunks have nothing to write
            with f.when(is_due):
                with f.when(task.split):
                    task.gather([number for earlier in passes[:i] for number in earlier])
                if reductions:
                    task.clear(reductions)
                    task.sweep(start, i)
                    with f.when(task.split):
                        task.scatter(reductions)
                else:
                    task.finish(start)
    f.exit(operands.lost.value)


def _tiling(outer: Sequence[Axis], shape: Shape, tile: tuple[int, int], operands: int) -> Tiling:
    strides = [(*(axis.strides[i] for axis in outer), 0, 0) for i in range(operands)]
    return Tiling((*(axis.length for axis in outer), *shape), tile, strides)


def prepare(call: Evaluate, target: Target) -> Commands:
    (*outer, kept), (*beyond, reduced), along = fold_of(call, closing_cost=3)
    count, operands = math.prod(call.shape[axis] for axis in call.axes), len(kept.strides)
    segment = _SEGMENT if along else _SEGMENT_ROWS
    segments = _tiling(beyond, (1, reduced.length), (1, segment), operands)
    total = max(segments.tasks, 1)
    width = min(kept.length, max(_TASK // max(count, 1), 1) if along else _STRIP)
    tasks = _tiling(outer, (kept.length, total), (width, total), operands)
    if not call.graph.numbers("scan"):
        chunks = min(_ENOUGH_TASKS // tasks.tasks, width * count // _TASK, count // 64)
        tasks = tasks._replace(tile=(width, -(-total // max(chunks, 1))))
    chunks, slots = -(-total // tasks.tile[1]), len(call.graph.numbers("reduce", "scan"))
    rows, columns = (kept.strides, reduced.strides) if along else (reduced.strides, kept.strides)
    strip = 8 * (64 if along else -(-width // 64) * 64)
    header = _ReductionParameters.pack(
        count=count, chunks=chunks, segments=total, segments_at=len(tasks.pack()), strip=strip
    )
    parameters = (header, pack_strides(rows, columns), tasks.pack(), segments.pack())
    cost = 0.03 * call.work * (3 + len(call.graph.steps))
    kept_rows = len(_worth_keeping(call.graph)) if along and total == 1 else 0
    task = reduction(target, GraphVariant.of(call, columns), along, kept_rows > 0)
    scratch = strip * slots + 4 * _SEGMENT * kept_rows

    def sweep(number: int, partials: str | None) -> CpuLaunch:
        own = _ReductionArguments.template(sweep=number, partials=partials)
        return launch(task, tasks.tasks, own + Operands.arguments(call), parameters, cost, scratch)

    if chunks == 1:  # each task takes its own positions through every sweep
        return [sweep(0, None)]
    room = Allocate("partials", contiguous(UINT8, (tasks.tasks * strip * slots,)))
    return [room, *(sweep(i, "partials") for i in range(len(call.graph.passes) + 1))]
