"""Quantization from each block's range, or by a search. A thread has a block to itself."""

from __future__ import annotations

import math
from collections.abc import Callable

from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import cast, launch
from fewbits.backends.gpu.isa import GpuIsa
from fewbits.backends.gpu.language import Program, Tile, TileVariable
from fewbits.backends.gpu.launch import GpuLaunch
from fewbits.backends.gpu.memory import extent_of, strided, unravel
from fewbits.backends.shared import fit
from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.types import F32
from fewbits.backends.shared.values import minimum
from fewbits.formats.dtypes import FLOAT32
from fewbits.plan.fitting import Choose, Fitting
from fewbits.plan.launches import Allocate, Commands, InPython

_State = fit.State[Tile]
_BLOCKS = 128  # in one program


class _Blocks:
    """Blocks that are read from memory on every pass, and so mostly from the cache."""

    def __init__(self, f: Program, step: Choose, place: list[Tile]) -> None:
        self.f, self.source, self.array = f, step.source, strided(f, step.slot, step.source)
        self.length = f.unhinted(step.block[-1])
        *self.outer, self.start = *place[:-1], place[-1] * self.length
        self.count = minimum(f.unhinted(step.source.shape[-1]) - self.start, self.length)
        self.weights = step.weights and strided(f, "weights", step.weights)

    def _place(self, j: Tile) -> list[Tile]:
        return [*self.outer, self.start + minimum(self.count - 1, j)]

    def _weight(self, j: Tile) -> Tile:
        inside = (j < self.count).to(F32)
        if not self.weights:
            return inside
        codes = self.weights.pointer.load(self.weights.offsets(self._place(j)))
        return inside * fit.in_float32(GpuIsa(self.f.gpu), codes, FLOAT32)

    def _value(self, j: Tile) -> Tile:
        offsets = self.array.offsets(self._place(j))
        return fit.in_float32(
            GpuIsa(self.f.gpu), self.array.pointer.load(offsets), self.source.dtype
        )

    @property
    def first(self) -> Tile:
        return self._value(self.length.constant(0))

    def fold(self, step: Callable[[_State, Tile, Tile], _State], initial: _State) -> _State:
        def each(state: _State, j: Tile) -> _State:
            return step(state, self._value(j), self._weight(j))

        return self._loop(self.length, each, initial)

    def repeat(self, count: int, step: Callable[[_State, Tile], _State], initial: _State) -> _State:
        return self._loop(self.f.unhinted(count), lambda state, i: step(state, i.to(F32)), initial)

    def _loop(self, count: Tile, step: Callable[[_State, Tile], _State], initial: _State) -> _State:
        variables = [TileVariable(value) for value in initial]
        with self.f.loop(count) as i:
            for variable, new in zip(variables, step([x.value for x in variables], i), strict=True):
                variable.value = new
        return [variable.value for variable in variables]


def _program(step: Choose, gpu: Gpu) -> Program:
    step = step.along_rows()
    own, isa = next(iter(step.writes.values())), GpuIsa(gpu)
    grids = (grid.spec for grid in (step.reads | step.writes).values())
    f, total = Program("fit", gpu, extent_of(step.source, *grids)), math.prod(own.spec.shape)
    f.count = -(-total // _BLOCKS)
    number = f.program_id() * _BLOCKS + f.range(_BLOCKS)
    place = unravel(minimum(number, f.unhinted(total - 1)), own.spec.shape)
    given = []
    for slot, (_, spec, block) in step.reads.items():
        array = strided(f, slot, spec)
        offsets = array.offsets([*place[:-1], place[-1] // (block[-1] // own.block[-1])])
        given.append(decode(isa, array.pointer.load(offsets), spec.dtype, FLOAT32))
    found = fit.choose(isa, _Blocks(f, step, place), step.method, given)
    for (slot, grid), codes in zip(step.writes.items(), found, strict=True):
        array = strided(f, slot, grid.spec)
        array.pointer.store(array.offsets(place), codes, number < f.unhinted(total))
    return f


def _prepare(call: Fitting, gpu: Gpu) -> Commands:
    if not call.work:
        return [InPython("no values, so zeros", call.clear)]
    room = [Allocate(slot, spec) for slot, spec in call.temporaries.items()]
    choices = [GpuLaunch.of(_program(step, gpu), call.home) for step in call.choices]
    return [*room, *choices, *cast.prepare(call.encode, gpu)]


KERNEL = launch.kernel(
    "quantize", _prepare, lambda call, _: str(call), lambda call, _: call.objections()
)
