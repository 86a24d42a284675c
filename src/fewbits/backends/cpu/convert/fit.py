"""Quantization from each block's range, or by a search: a vector of blocks at a time.

The blocks are transposed into scratch, so that each has a lane:

    source    a0 a1 a2 a3 | b0 b1 b2 b3 | c0 c1 ...       scratch    a0 b0 c0 ...
                                                                     a1 b1 c1 ...
"""

from __future__ import annotations

from collections.abc import Callable

from fewbits.arrays.buffers import contiguous
from fewbits.arrays.operands import Grid
from fewbits.backends.cpu import memory, scales, tiers
from fewbits.backends.cpu.convert import cast
from fewbits.backends.cpu.decode import Vectors, decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, interleave
from fewbits.backends.cpu.jit.record import Field, Nested, Record
from fewbits.backends.cpu.launch import CpuLaunch, launch
from fewbits.backends.cpu.memory import Strides, strides_of
from fewbits.backends.cpu.tiling import Tiling, locate
from fewbits.backends.shared import fit
from fewbits.backends.shared.types import F32, I32, I64, PTR, code_type
from fewbits.backends.shared.values import minimum, select
from fewbits.formats.dtypes import FLOAT32, DType
from fewbits.formats.packing import round_up
from fewbits.plan.blocks import Address
from fewbits.plan.fitting import Choose, Fitting, Method
from fewbits.plan.launches import Allocate, Commands, InPython

_State = fit.State[Value]
_TILE = 1 << 16  # values in a task
_PREFETCH_AHEAD = 4096  # bytes


class _Parameters(Record):
    """Followed by the axes of each grid, counted in blocks, and then the tiling of the blocks."""

    source = Nested(Strides)
    weights = Nested(Strides)
    columns = Field()
    block = Field()


def _lanes(target: Target) -> int:
    """Two registers, so that one's sums need not wait for the other's."""
    return target.vector_bits // 16


class _Staged:
    """Blocks that lie transposed in scratch. `counts` has the length of each, as a float."""

    def __init__(self, values: Value, weights: Value | None, longest: Value, counts: Value) -> None:
        self.f, self.values, self.longest, self.counts = values.f, values, longest, counts
        self.weights = weights  # which lie as the values do

    @property
    def first(self) -> Value:
        return self.values.load(self.counts.type)

    def fold(self, step: Callable[[_State, Value, Value], _State], initial: _State) -> _State:
        type = self.counts.type

        def each(state: _State, j: Value) -> _State:
            weights = self.weights
            own = (
                self.counts.constant(1) if weights is None else (weights + j * type.size).load(type)
            )
            weight = select(j.to(F32) < self.counts, own, 0.0)
            return step(state, (self.values + j * type.size).load(type), weight)

        return self._loop(self.longest, each, initial)

    def repeat(
        self, count: int, step: Callable[[_State, Value], _State], initial: _State
    ) -> _State:
        lanes = self.counts.type.lanes
        return self._loop(count, lambda state, i: step(state, i.to(F32).splat(lanes)), initial)

    def _loop(
        self, count: Value | int, step: Callable[[_State, Value], _State], initial: _State
    ) -> _State:
        variables = [Variable(value) for value in initial]
        with self.f.loop(0, count) as i:
            for variable, new in zip(variables, step([x.value for x in variables], i), strict=True):
                variable.value = new
        return [variable.value for variable in variables]


def _stage(
    target: Target,
    dtype: DType,
    starts: Value,
    counts: Value,
    step: Value,
    block: Value,
    out: Value,
) -> None:
    """Transpose blocks into `out`, a square at a time, given each one's address and length."""
    f, side = out.f, target.vector_bits // 32
    type, line = code_type(dtype)[side], 4 * _lanes(target)
    with f.loop(0, _lanes(target), side) as first, f.loop(0, block, side) as j:
        square = f.stack(F32[side * side])
        with f.loop(0, side) as i:
            start, count = (
                (x + 8 * (first + i)).load(t) for x, t in ((starts, PTR), (counts, I64))
            )
            (start + (j * step + _PREFETCH_AHEAD)).prefetch()
            codes = Variable(memory.load(start + j * step, type, step, count - j))
            with f.when(count - j < side, rare=True):
                inside = memory.first_lanes(count - j, side)
                codes.value = select(inside, codes.value, start.load(type[1]))
            (square + 4 * side * i).store(fit.in_float32(Vectors(target), codes.value, dtype))
        vectors = [(square + 4 * side * i).load(F32[side]) for i in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
            vectors = [half for a, b in pairs for half in interleave(a, b).split(side)]
        for row, vector in enumerate(vectors):
            (out + ((j + row) * line + 4 * first)).store(vector)


@routine
def choose(
    f: Function, target: Target, dtype: DType, method: Method, reads: tuple[DType, ...], writes: int
) -> None:
    """Choose the numbers of one tile of blocks. The arguments are the source and the grids.

    To refine, the weights follow.
    """
    arguments, fixed, task, scratch = f.parameters(PTR, PTR, I64, PTR)
    parameters, lanes, size = _Parameters(fixed), _lanes(target), scales.GridAxes.layout.size
    axes = [scales.GridAxes(parameters.end + i * size) for i in range(len(reads) + writes)]
    bases = [(arguments + 8 * i).load(PTR) for i in range(1 + len(axes))]
    top, rows, left, columns, (source, *grids) = locate(axes[-1].end, task, bases)
    starts, counts, places = f.stack(I64[lanes]), f.stack(I64[lanes]), f.stack(I64[2 * lanes])
    row, column, strides = Variable(top), Variable(left), parameters.source
    with f.loop(0, rows * columns, lanes) as done:
        present = minimum(rows * columns - done, lanes)
        with f.loop(0, lanes) as i:  # past the tile's last block, that one is repeated
            first = column.value * parameters.block
            (starts + 8 * i).store(source + (row.value * strides.row + first * strides.column))
            (counts + 8 * i).store(minimum(parameters.columns - first, parameters.block))
            (places + 16 * i).store(row.value)
            (places + (16 * i + 8)).store(column.value)
            column.value += (done + i + 1 < rows * columns).to(I64)
            wraps = column.value.eq(left + columns)
            row.value, column.value = row.value + wraps.to(I64), select(wraps, left, column.value)
        given = []
        for grid, own, kind in zip(grids, axes, reads, strict=False):
            entries = f.stack(type := code_type(kind)[lanes])
            with f.loop(0, lanes) as i:
                down, across = ((places + (16 * i + at)).load(I64) for at in (0, 8))
                entry = grid + (down * own.row.stride + own.column.offset(across))
                (entries + i * kind.itemsize).store(entry.load(type[1]))
            given.append(decode(target, entries.load(type), kind, FLOAT32))
        _stage(target, dtype, starts, counts, strides.column, parameters.block, scratch)
        weights = None
        if method.kind == "refine":
            base, steps = (arguments + 8 * len(bases)).load(PTR), parameters.weights
            with f.loop(0, lanes) as i:
                down, across = ((places + (16 * i + at)).load(I64) for at in (0, 8))
                (starts + 8 * i).store(
                    base + (down * steps.row + across * parameters.block * steps.column)
                )
            weights = scratch + 4 * lanes * (parameters.block + 15 & -16)
            _stage(target, FLOAT32, starts, counts, steps.column, parameters.block, weights)
        blocks = _Staged(
            scratch, weights, parameters.block, counts.load(I64[lanes]).to(I32).to(F32)
        )
        found = fit.choose(Vectors(target), blocks, method, given)
        for grid, own, codes in zip(grids[len(reads) :], axes[len(reads) :], found, strict=True):
            (entries := f.stack(codes.type)).store(codes)
            with f.loop(0, present) as i:
                down, across = ((places + (16 * i + at)).load(I64) for at in (0, 8))
                code = (entries + i * codes.type[1].size).load(codes.type[1])
                (grid + (down * own.row.stride + across * own.column.stride)).store(code)


def _launch(step: Choose, target: Target) -> CpuLaunch:
    step = step.along_rows()
    source, method, length = step.source, step.method, step.block[-1]
    grids: dict[str, Grid] = step.reads | step.writes
    *_, last = grids.values()
    wide = min(last.spec.shape[-1], round_up(-(-_TILE // length), _lanes(target)))
    tall = -(-max(_TILE // length, _lanes(target)) // wide)
    strides = [source.strides, *(grid.spec.strides for grid in grids.values())]
    tiling = Tiling(last.spec.shape, (tall, wide), strides)
    weights = strides_of((step.weights or source).strides)
    parameters = _Parameters.template(
        source=strides_of(source.strides), weights=weights, columns=source.shape[-1], block=length
    )
    for grid in grids.values():
        parameters += scales.GridAxes.of(grid.spec.strides, (1, grid.block[-1] // last.block[-1]))
    reads = tuple(grid.spec.dtype for grid in step.reads.values())
    task = choose(target, source.dtype, method, reads, len(step.writes))
    arguments = tuple(map(Address, (step.slot, *grids, *(["weights"] if step.weights else []))))
    cost = source.size * {"range": 0.2, "refine": 5}.get(method.kind, 1.5)
    scratch = 4 * _lanes(target) * round_up(length, 16) * (2 if step.weights else 1)
    return launch(task, tiling.tasks, arguments, (*parameters, tiling.pack()), cost, scratch)


def _prepare(call: Fitting, target: Target) -> Commands:
    if not call.work:
        return [InPython("no values, so zeros", call.clear)]
    room = [Allocate(slot, contiguous(x.dtype, x.shape)) for slot, x in call.temporaries.items()]
    choices = [_launch(step, target) for step in call.choices]
    return [*room, *choices, *cast.prepare(call.encode, target)]


KERNELS = tiers.kernels(_prepare, lambda call, _: str(call), lambda call, _: call.objections())
