"""Optimizer steps. Small, dense parameters share a launch, and the others get one each.

A shared launch finds its parameters in a table on the GPU. A CUDA graph could neither upload that
nor keep it alive, so during a capture every parameter gets its own launch, which is cheap there.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Buffer, Spec, as_buffer
from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import launch
from fewbits.backends.gpu.cast import tile_for
from fewbits.backends.gpu.isa import GpuIsa
from fewbits.backends.gpu.language import Program, Tile, TileVariable
from fewbits.backends.gpu.launch import GpuLaunch, float_argument
from fewbits.backends.gpu.memory import extent_of, linear_index, strided, tiled
from fewbits.backends.shared import step as arithmetic
from fewbits.backends.shared.types import F64, I64, U16, U32, U64, code_type, float_type
from fewbits.backends.shared.values import select
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import STATE_BLOCK, OptimizerStep, Role, Rule
from fewbits.plan.launches import Command, Commands, InPython, Plan, Start, bound
from fewbits.plan.walk import step_walk

_TILE = 1024
_SMALL = 1 << 20  # a step of this many elements takes about as long as a launch
_FIELDS = 4  # of a line of the table: first tile, length, salt, first index; then the addresses
_Codes = dict[Role, Tile]


def _update(f: Program, rule: Rule, codes: _Codes, index: Tile, salt: Tile) -> _Codes:
    def rate(name: str) -> Tile:
        wide = float_argument(f, name, wide=True) if name == "lr" else f.argument(name, F64)
        return wide.to(float_type(rule.work))

    return arithmetic.step(GpuIsa(f.gpu), rule, codes, rate, index, f.argument("key", U64) + salt)


def _single_tensor(rule: Rule, specs: tuple[Spec, ...], gpu: Gpu) -> GpuLaunch:
    walk, f = step_walk(specs), Program("step", gpu, extent_of(*specs))
    shape = (
        (_TILE // STATE_BLOCK, STATE_BLOCK) if rule.in_bytes else tile_for(walk, _TILE, source=1)
    )
    window = tiled(f, walk.shape, shape)
    blocks = (
        window._replace(columns=window.columns.in_runs(STATE_BLOCK)) if rule.in_bytes else window
    )
    described = zip(rule.formats, specs, walk.strides, strict=False)
    arrays = {role: strided(f, role, spec, strides) for (role, _), spec, strides in described}
    index = linear_index(window.indices()[0], walk.strides[-1]).to(U32)
    codes = {role: arrays[role].load(window) for role, _ in arithmetic.as_floats(rule).formats}
    for role, scale in rule.in_bytes.items():
        codes[role] = arithmetic.widened(role, codes[role], arrays[scale].load(blocks))
    index += f.argument("first", U64).to(U32)
    results = _update(f, rule, codes, index, f.argument("salt", U64))
    for role, scale in rule.in_bytes.items():
        results[role], new = arithmetic.narrowed(
            role, results[role], lambda x: x.to(U32).reduce_rows("max").to(U16)
        )
        arrays[scale].store(blocks, new.to(arrays[scale].pointer.element))
        results[role] = results[role].to(arrays[role].pointer.element)
    for role, result in results.items():
        arrays[role].store(window, result)
    return GpuLaunch.of(f, specs[0])


def _multi_tensor(rule: Rule, count: int, tiles: int, home: Spec, gpu: Gpu) -> GpuLaunch:
    """One launch for many parameters. Each program finds its own by binary search in a table."""
    f, pitch = Program("steps", gpu, 0), _FIELDS + len(rule.formats)
    f.count, table, tile = tiles, f.pointer("table", I64), f.program_id()
    low, high = TileVariable(tile.constant(0)), TileVariable(f.unhinted(count))
    with f.loop(f.unhinted(count.bit_length())):
        middle = low.value + high.value >> 1
        is_after = table.load([middle * pitch]).to(f.index) > tile
        halved = select(is_after, low.value, middle), select(is_after, middle, high.value)
        low.value, high.value = halved
    line = (table.load([low.value * pitch + i]) for i in range(pitch))
    first_tile, length, salt, first, *addresses = line
    index = (tile - first_tile.to(f.index)) * _TILE + f.range(_TILE)
    inside = index < length.to(f.index)
    described = zip(rule.formats, addresses, strict=True)
    arrays = {role: at.as_pointer(code_type(fmt)) for (role, fmt), at in described}
    codes = {role: array.load([index], inside) for role, array in arrays.items()}
    results = _update(f, rule, codes, index.to(U32) + first.to(U32), salt.to(U64))
    for role, result in results.items():
        arrays[role].store([index], result, inside)
    return GpuLaunch.of(f, home)


def _shares(specs: tuple[Spec, ...]) -> bool:
    """Whether a parameter is small and dense enough to share a launch."""
    if any(spec.dtype.itemsize == 1 for spec in specs):
        return False
    walk = step_walk(specs)
    dense = [strides[-1] for strides in walk.strides] == [*(s.dtype.itemsize for s in specs), 1]
    return specs[0].size == 1 or (dense and walk.shape[-1] == specs[0].size < _SMALL)


def _sharing(call: OptimizerStep) -> list[int]:
    found = [i for i, specs in enumerate(call.arrays) if specs[0].size and _shares(specs)]
    return found if len(found) > 1 else []


def _together(call: OptimizerStep, members: list[int], gpu: Gpu) -> Commands:
    home, lengths = call.home, [call.arrays[i][0].size for i in members]
    names = [f"{role}{i}" for i in members for role, _ in call.rule.formats]
    starts = np.cumsum([0, *(-(-n // _TILE) for n in lengths)]).tolist()
    lines = [(starts[j], lengths[j], *call.streams[i]) for j, i in enumerate(members)]

    # An upload waits, but allocators mostly give the same addresses again. Each stream has its own
    # tables, since freed memory is reused at once, in the order of the stream that allocated it.
    @lru_cache(maxsize=4)
    def table(addresses: tuple[int, ...], _stream: int) -> Buffer:
        parts = (np.array(x, np.uint64).reshape(len(members), -1) for x in (lines, addresses))
        on_host = np.hstack(list(parts)).view(np.int64)
        return as_buffer(call.name, transfers.place(on_host, home.library, home.device))

    def upload(slots: Slots) -> None:
        slots["table"] = table(tuple(slots[name].address for name in names), home.site.stream())

    shared = _multi_tensor(call.rule, len(members), starts[-1], home, gpu)
    return [InPython("upload a table of addresses", upload), shared]


@dataclass(frozen=True)
class _UnlessCaptured(Command):
    """Runs `captured` while a CUDA graph is captured. Both are loaded, so a warm-up compiles it."""

    usual: Commands
    captured: Commands
    home: Spec

    def load(self) -> Start:
        usual, captured, site = Plan(self.usual), Plan(self.captured), self.home.site
        return lambda slots: (captured if site.is_capturing() else usual).run(slots)

    def __str__(self) -> str:
        return f"{self.usual[-1]}, or in a CUDA graph {len(self.captured)} launches"


def _prepare(call: OptimizerStep, gpu: Gpu) -> Commands:
    one = cache(partial(_single_tensor, call.rule, gpu=gpu))

    def apart(numbers: Iterable[int]) -> Commands:
        commands: Commands = []
        for i in numbers:
            (salt, first), own = call.streams[i], {r: f"{r}{i}" for r, _ in call.rule.formats}
            commands += bound([one(call.arrays[i])], salt=salt, first=first, **own)
        return commands

    names = [f"{role}{i}" for i in range(len(call.arrays)) for role, _ in call.rule.formats]

    def name_arrays(slots: Slots) -> None:
        slots.update(zip(names, slots["arrays"], strict=True))

    members = _sharing(call)
    shared = _together(call, members, gpu) if members else []
    if members and call.rule.is_capturable:
        shared = [_UnlessCaptured(shared, apart(members), call.home)]
    filled = {i for i, specs in enumerate(call.arrays) if specs[0].size}
    return [InPython("name the arrays", name_arrays), *shared, *apart(sorted(filled - {*members}))]


def _summarize(call: OptimizerStep, gpu: Gpu) -> str:
    shared = len(_sharing(call))
    return f"{shared} parameters in one launch, and {len(call.arrays) - shared} in one each"


KERNEL = launch.kernel("step", _prepare, _summarize)
