"""The kernel for traced graphs: elementwise functions, reductions and scans.

A tile's rows run along a kept axis, and its columns along a reduced one. A program sweeps its rows
once for each group of reductions, and once more for the outputs. Rows that fit in one tile are read
once. Rows too few to fill a GPU are cut into chunks, by shape alone, and each sweep is a launch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import launch, memory
from fewbits.backends.gpu.cast import tile_for
from fewbits.backends.gpu.isa import GpuIsa
from fewbits.backends.gpu.language import Program, Tile, TileVariable
from fewbits.backends.gpu.launch import GpuLaunch
from fewbits.backends.gpu.memory import Span, Strided, Window, next_power_of_2
from fewbits.backends.shared.evaluate import Evaluator, combine, type_of
from fewbits.backends.shared.types import I64, sint
from fewbits.backends.shared.values import minimum, select
from fewbits.formats.dtypes import FLOAT64
from fewbits.formats.layout import Shape
from fewbits.plan.calls import Evaluate
from fewbits.plan.graph import Reducer, Step, identity
from fewbits.plan.launches import Allocate, Commands
from fewbits.plan.walk import Fold, fold_of, map_walk

_TILE, _LONGEST_ROW = 4096, 16384
_ENOUGH_PROGRAMS = 1024  # several for each multiprocessor of a large GPU
_RUN = 256  # the most tiles over which a lane may sum in float32


def _is_heavy(call: Evaluate) -> bool:
    """Whether each element takes so many registers that a thread should have few."""
    leaves = (step for step in call.graph.steps if step.kind in ("input", "scan", "index"))
    wide = any(step.work.bits == 64 for step in leaves)
    return wide or any(step.detail.precision == "double" for step in call.graph.approximations)


class _Arrays(NamedTuple):
    f: Program
    call: Evaluate
    strides: Sequence[Shape]  # of the inputs, the outputs and the index

    def _array(self, i: int) -> Strided:
        spec = (self.call.inputs + self.call.outputs)[i]
        return memory.strided(self.f, f"x{i}", spec, self.strides[i])

    def leaf(self, window: Window, number: int, step: Step) -> Tile:
        f = self.f
        if step.kind == "scalar":
            return f.argument(f"s{step.detail}", type_of(step.work))
        if step.kind == "count":
            return f.unhinted(math.prod(self.call.shape[axis] for axis in self.call.axes)).to(I64)
        if step.kind == "index":
            return memory.linear_index(window.indices()[0], self.strides[-1]).to(I64)
        i = step.detail[0]
        if not self.call.inputs[i].size:  # an empty array has no strides to go by, and needs a mask
            return self._array(i).load(window)
        return self._array(i).load(_unrepeated(window, self.strides[i]))

    def root(self, window: Window) -> Evaluator[Tile]:
        isa, zero = GpuIsa(self.f.gpu), self.f.constant(0, I64)
        return Evaluator(isa, self.call.graph, zero, partial(self.leaf, window))

    def store(self, evaluator: Evaluator[Tile], window: Window, closing: bool = False) -> None:
        outputs = enumerate(self.call.graph.outputs, start=len(self.call.inputs))
        codes = {i: evaluator.codes(output) for i, output in outputs if output.closing == closing}
        for i, tile in codes.items():
            self._array(i).store(window, tile.broadcast(window.shape))


def _first(span: Span) -> Span:
    return Span(span.number.constant(0), 1, 1)


def _unrepeated(window: Window, strides: Shape) -> Window:
    """The window, cut to one row or column along each axis where the array is broadcast."""
    spans = zip(window[1:], strides[-2:], strict=True)
    return Window(window.batch, *(span if stride else _first(span) for span, stride in spans))


def _program(call: Evaluate, gpu: Gpu, tile: tuple[int, int]) -> Program:
    per_thread = 8 if _is_heavy(call) else 32
    warps = min(max(4, tile[0] * tile[1] // (per_thread * gpu.warp)), 512 // gpu.warp)
    extent = max(memory.extent_of(*call.inputs, *call.outputs), call.work)
    return Program("evaluate", gpu, extent, warps)


def _elementwise(call: Evaluate, gpu: Gpu) -> Program:
    walk, source = map_walk(call)
    tile = tile_for(walk, _TILE // 4 if _is_heavy(call) else _TILE, source)
    f = _program(call, gpu, tile)
    operands, window = _Arrays(f, call, walk.strides), memory.tiled(f, walk.shape, tile)
    operands.store(operands.root(window), window)
    return f


class _Partition(NamedTuple):
    """How a reduction is divided into tiles, and the tiles among programs."""

    fold: Fold
    tile: tuple[int, int]
    bands: list[int]  # the count of programs along each kept axis
    segments: list[int]  # the count of tiles along each reduced axis
    per_chunk: int  # the tiles that one program reduces

    @property
    def chunks(self) -> int:
        return -(-math.prod(self.segments) // self.per_chunk)


def _partition(call: Evaluate) -> _Partition:
    (*outer, kept), (*beyond, reduced), along = fold = fold_of(call)
    shrink = 4 if _is_heavy(call) else 1
    size, width = _TILE // shrink, max(next_power_of_2(reduced.length), 16)
    if along:
        width = width if width <= _LONGEST_ROW // shrink else size
    else:
        width = min(width, size // min(max(next_power_of_2(kept.length), 16), 128))
    height = max(min(size // width, next_power_of_2(kept.length)), 1)
    bands = [*(axis.length for axis in outer), -(-kept.length // height)]
    segments = [*(axis.length for axis in beyond), max(-(-reduced.length // width), 1)]
    total = math.prod(segments)
    chunks = min(_ENOUGH_PROGRAMS // math.prod(bands), total // 4, _TILE // height)
    per_chunk = total if call.graph.numbers("scan") else -(-total // max(chunks, 1))
    return _Partition(fold, (height, width), bands, segments, per_chunk)


def _reduce_rows(reducer: Reducer, values: Tile) -> Tile:
    """Each row's total, as a column."""
    if reducer != "prod":
        return values.reduce_rows(reducer)
    bits, width = sint(values.type.bits), values.shape[1]
    last = values.f.range(width).with_axis(0).eq(width - 1)
    products = select(last, values.scan("prod", 1).view(bits), 0)
    return products.reduce_rows("sum").view(values.type)


class _Sweeps:
    """A program being written, which sweeps one band of rows along the reduced axes."""

    def __init__(self, call: Evaluate, gpu: Gpu, cut: _Partition) -> None:
        (*outer, kept), (*beyond, reduced), _ = cut.fold
        self.f = f = _program(call, gpu, cut.tile)
        self.graph, self.cut = call.graph, cut
        f.count = math.prod(cut.bands) * cut.chunks
        strides = zip(*(axis.strides for axis in (*outer, *beyond, kept, reduced)), strict=True)
        self.arrays = _Arrays(f, call, list(strides))
        self.band, self.chunk = memory.unravel(f.program_id(), [0, cut.chunks])
        *self.outer, number = memory.unravel(self.band, cut.bands)
        self.rows = Span(number, cut.tile[0], kept.length, varies=cut.fold.along_reduced)
        zero = number.constant(0)
        self.columns = Span(zero, cut.tile[1], reduced.length, short=not reduced.length)
        self.start = Window((*self.outer, *[zero] * len(beyond)), self.rows, self.columns)
        self.root = self.arrays.root(self.start)

    @contextmanager
    def windows(self) -> Iterator[Window]:
        """Loop over this program's tiles, if there are several."""
        f, cut, total = self.f, self.cut, math.prod(self.cut.segments)
        if total == 1:
            yield self.start
            return
        first = self.chunk * (size := f.unhinted(cut.per_chunk))
        with f.loop(minimum(f.unhinted(total) - first, size)) as i:
            *beyond, number = memory.unravel(first + i, cut.segments)
            yield Window((*self.outer, *beyond), self.rows, replace(self.columns, number=number))

    def evaluator(self, window: Window, carries: dict[int, TileVariable]) -> Evaluator[Tile]:
        def leaf(number: int, step: Step, *operands: Tile) -> Tile:
            if step.kind != "scan":
                return self.arrays.leaf(window, number, step)
            values, carry = self.inside(window, operands[0], step), carries[number].value
            carries[number].value = carry + _reduce_rows("sum", values)
            return values.scan("sum", 1) + carry

        shared = window is self.start  # then what one sweep has loaded serves the next
        return replace(self.root, leaf=leaf) if shared else self.root.inside(leaf, self.root.watch)

    def inside(self, window: Window, values: Tile, step: Step) -> Tile:
        """`values`, with the reduction's identity past the end of a row."""
        mask = window.columns.mask(window.columns.indices(1))
        values = values.broadcast(window.shape)
        return values if mask is None else select(mask, values, identity(step.detail, step.work))

    def filled(self, step: Step, of_operand: bool, *shape: int) -> TileVariable:
        work = self.graph.steps[step.operands[0]].work if of_operand else step.work
        start = self.f.constant(identity(step.detail, work), type_of(work))
        return TileVariable(start.broadcast(shape))

    def total(self, numbers: Sequence[int]) -> None:
        """One sweep, which computes the reductions at these steps of the graph."""
        steps = [self.graph.steps[number] for number in numbers]
        roots, narrow = [step.operands[0] for step in steps], self.cut.per_chunk <= _RUN
        self.root.values(self.graph.steady(roots))
        sums = [self.filled(step, narrow, *self.cut.tile) for step in steps]
        with self.windows() as window:
            operands = self.evaluator(window, {}).values(roots)
            for step, total, values in zip(steps, sums, operands, strict=True):
                before = total.value
                terms = self.inside(window, values, step).to(before.type)
                total.value = combine(step.detail, before, terms)
        for number, step, total in zip(numbers, steps, sums, strict=True):
            self.root.known[number] = _reduce_rows(step.detail, total.value).to(type_of(step.work))

    def _partials(self, number: int, chunks: Span) -> tuple[Strided, Window]:
        height, cut = self.cut.tile[0], self.cut
        pointer = self.f.pointer(f"partials{number}", type_of(self.graph.steps[number].work))
        rows = Span(self.band, height, math.prod(cut.bands) * height)
        return Strided(pointer, (cut.chunks, 1)), Window((), rows, chunks)

    def store_partials(self, number: int) -> None:
        array, window = self._partials(number, Span(self.chunk, 1, self.cut.chunks))
        array.store(window, self.root.known[number])

    def combine_partials(self, number: int) -> None:
        step, chunks = self.graph.steps[number], self.cut.chunks
        every_chunk = Span(self.chunk.constant(0), next_power_of_2(chunks), chunks, varies=True)
        array, window = self._partials(number, every_chunk)
        partials = self.inside(window, array.load(window), step)
        self.root.known[number] = _reduce_rows(step.detail, partials)

    def finish(self) -> None:
        graph, closing = self.graph, {output.closing for output in self.graph.outputs}
        if True in closing:
            window = self.start._replace(columns=_first(self.columns))
            with self.f.when(self.chunk.eq(0)):
                self.arrays.store(self.evaluator(window, {}), window, closing=True)
        if False in closing:
            self.root.values(graph.steady(o.step for o in graph.outputs if not o.closing))
            scans, height = graph.numbers("scan"), self.cut.tile[0]
            carries = {i: self.filled(graph.steps[i], False, height, 1) for i in scans}
            with self.windows() as window:
                self.arrays.store(self.evaluator(window, carries), window)


def _reductions(call: Evaluate, gpu: Gpu, cut: _Partition) -> Iterator[Program]:
    sweeps, passes = _Sweeps(call, gpu, cut), call.graph.passes
    for i, numbers in enumerate(passes):
        sweeps.total(numbers)
        if cut.chunks > 1:
            for number in numbers:
                sweeps.store_partials(number)
            yield sweeps.f
            sweeps = _Sweeps(call, gpu, cut)
            for number in (number for done in passes[: i + 1] for number in done):
                sweeps.combine_partials(number)
    sweeps.finish()
    yield sweeps.f


def prepare(call: Evaluate, gpu: Gpu) -> Commands:
    if not any(result.size for result in call.results):
        return []
    cut, home = _partition(call) if call.reduces else None, call.home
    programs = _reductions(call, gpu, cut) if cut else [_elementwise(call, gpu)]
    scratch: Commands = []
    if cut and cut.chunks > 1:
        room = memory.scratch(FLOAT64, (math.prod(cut.bands) * cut.tile[0], cut.chunks), home)
        scratch += (Allocate(f"partials{number}", room) for number in call.graph.numbers("reduce"))
    return [*scratch, *(GpuLaunch.of(f, home) for f in programs)]


KERNEL = launch.kernel(
    "evaluate", prepare, lambda call, _: str(call.graph), lambda call, _: call.graph.objections()
)
