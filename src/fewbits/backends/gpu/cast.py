"""The cast kernel. With scales it also dequantizes, and is the last step of quantizing."""

from __future__ import annotations

from typing import NamedTuple

from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import launch, memory
from fewbits.backends.gpu.isa import GpuIsa
from fewbits.backends.gpu.language import Program, Tile
from fewbits.backends.gpu.launch import GpuLaunch, float_argument
from fewbits.backends.gpu.memory import Strided, Window, extent_of, strided, tiled
from fewbits.backends.gpu.scales import Blocks, entries, spread
from fewbits.backends.shared.encode import noise
from fewbits.backends.shared.scaling import Affine, Conversion, convert
from fewbits.backends.shared.types import U64
from fewbits.formats.schemes import Role
from fewbits.plan.calls import Cast
from fewbits.plan.launches import Commands
from fewbits.plan.walk import Walk, blocks_of, walk_of

_WIDTHS = (16, 128, 1024, 4096)  # few, since each is compiled by itself


def tile_for(walk: Walk, size: int, source: int = 0) -> tuple[int, int]:
    """A tile of `size` elements: wide if the source is contiguous along its rows, or else tall."""
    (rows, columns), (down, along) = walk.shape[-2:], map(abs, walk.strides[source][-2:])
    if rows == 1:
        return 1, size
    if 0 < down < along:
        return size // 64, 64
    # As wide as leaves at most a fifth of the lanes idle.
    width = max((w for w in _WIDTHS if w <= size and 4 * (-columns % w) <= columns), default=16)
    return size // width, width


def cast_tile(call: Cast, walk: Walk) -> tuple[int, int]:
    narrow = max(call.source.dtype.bits, call.out.dtype.bits) < 64
    return tile_for(walk, 4096 if narrow and call.rounding.mode == "nearest" else 1024)


class CastProgram(NamedTuple):
    """A program that casts one tile. `quantize` adds its own steps between `load` and `finish`."""

    f: Program
    call: Cast
    walk: Walk
    window: Window

    @staticmethod
    def of(name: str, call: Cast, gpu: Gpu, tile: tuple[int, int] | None = None) -> CastProgram:
        walk = walk_of(call)
        tile = tile or cast_tile(call, walk)
        extent = extent_of(
            call.source, call.out, *(x.spec for x in (call.scales.grids if call.scales else ()))
        )
        warps = max(4, memory.next_power_of_2(tile[0] * tile[1] // (32 * gpu.warp)))
        f = Program(name, gpu, extent, min(warps, 512 // gpu.warp))
        by_rows = walk.strides[0][-2] == call.source.dtype.itemsize and walk.shape[-2] > 1
        return CastProgram(f, call, walk, tiled(f, walk.shape, tile, rows_vary=not by_rows))

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.window, self.walk.block)

    def _array(self, operand: int) -> Strided:
        name, spec = (("source", self.call.source), ("out", self.call.out))[operand]
        return strided(self.f, name, spec, self.walk.strides[operand])

    def grid(self, i: int = 0) -> Strided:
        assert self.call.scales
        slot, grid = self.call.scales.slots[i], self.call.scales.grids[i]
        return strided(self.f, slot, grid.spec, self.walk.strides[3 + i])

    def load(self) -> Tile:
        if self.call.sub_byte_source:
            return self._array(0).load_bits(self.window, self.call.source.dtype.bits)
        return self._array(0).load(self.window)

    def finish(self, how: Conversion, codes: Tile, found: dict[Role, Tile]) -> None:
        """Convert and store. `found` has each grid's entries, one for each run of its blocks."""
        f, random = self.f, None
        if how.rounding.mode == "stochastic":
            index = memory.linear_index(self.window.indices()[0], self.walk.strides[2])
            random = noise(index.to(U64), f.argument("key", U64))
        spread_out = {role: spread(x, self.window.shape) for role, x in found.items()}
        result = convert(
            GpuIsa(f.gpu), how, codes, Affine.of(spread_out) if found else None, random
        )
        if self.call.sub_byte_out:
            self._array(1).store_bits(self.window, result, how.out.bits)
        else:
            self._array(1).store(self.window, result)


def prepare(call: Cast, gpu: Gpu) -> Commands:
    if not call.work:
        return []
    part, found = CastProgram.of("cast", call, gpu), dict[Role, Tile]()
    if call.scales:
        for i, (grid, block) in enumerate(
            zip(call.scales.grids, blocks_of(call, part.walk), strict=True)
        ):
            found[grid.role] = entries(part.window, part.grid(i), grid, block)
        if call.scales.is_plain and not call.divide:
            factor, divisor = (float_argument(part.f, name) for name in ("factor", "divisor"))
            found["scale"] = found["scale"] * factor / divisor
    part.finish(Conversion.of(call), part.load(), found)
    return [GpuLaunch.of(part.f, call.home)]


def _summarize(call: Cast, gpu: Gpu) -> str:
    return "tiles of {} x {}".format(*cast_tile(call, walk_of(call)))


KERNEL = launch.kernel("cast", prepare, _summarize)
