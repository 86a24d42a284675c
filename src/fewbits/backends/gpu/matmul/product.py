"""What the matmul kernels share: loading and decoding the two operands, and the epilogue."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fewbits.arrays.operands import Operand, grid_slot
from fewbits.backends.gpu.isa import GpuIsa, half_pair
from fewbits.backends.gpu.language import Program, Tile, interleave
from fewbits.backends.gpu.launch import GpuLaunch, float_argument
from fewbits.backends.gpu.memory import Strided, Window, extent_of, scratch, strided
from fewbits.backends.gpu.scales import entries, spread
from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.evaluate import activate
from fewbits.backends.shared.types import U32, U64, Type, float_type
from fewbits.backends.shared.values import select
from fewbits.formats.dtypes import E2M1, FLOAT16, FLOAT32, FLOAT64, UINT8, Format
from fewbits.formats.elements import starts_at_zero
from fewbits.formats.rounding import for_store
from fewbits.formats.schemes import Role
from fewbits.plan import orientation
from fewbits.plan.calls import Matmul
from fewbits.plan.launches import Allocate, Commands, bound


class GpuOperand(NamedTuple):
    """An operand of shape (*batch, rows, K), and the name that its slots begin with."""

    name: str
    operand: Operand

    @property
    def block(self) -> int | None:
        """The length of a block along K, if the scales change along it or have an offset."""
        scales = self.operand.scales
        changes = scales and (scales.block[-1] < self.operand.codes.shape[-1] or self.has_offset)
        return scales.block[-1] if scales and changes else None

    @property
    def has_offset(self) -> bool:
        """Then the scales cannot wait until the products are summed, and must be folded."""
        return "offset" in self.operand.roles

    def array(self, f: Program, element: Type | None = None) -> Strided:
        return strided(f, self.name, self.operand.codes, element=element)

    def codes(self, window: Window, element: Type | None = None) -> Tile:
        operand, array = self.operand, self.array(window.f, element)
        if not operand.sub_byte:
            return array.load(window)
        if not operand.flipped:
            return array.load_bits(window, operand.codes.dtype.bits)
        *batch, row, column = array.strides
        stored = Strided(array.pointer, (*batch, column, row))
        return stored.load_bits(window.transposed(), operand.codes.dtype.bits).transposed()

    def _entries(self, window: Window, role: Role) -> Tile:
        """One grid's entries for each run of the window, times those of any super-blocks."""
        found = [
            entries(window, strided(window.f, grid_slot(grid.role, self.name), grid.spec), grid)
            for grid in self.operand.grids
            if grid.role.removeprefix("super_") == role
        ]
        return found[0] * spread(found[1], found[0].shape) if found[1:] else found[0]

    def scales(self, window: Window) -> Tile:
        """In float32, one for each run of the window, without the global factors."""
        return self._entries(window, "scale")

    def globals(self, f: Program) -> tuple[Tile, Tile]:
        return float_argument(f, f"{self.name}_factor"), float_argument(f, f"{self.name}_divisor")

    def values(self, window: Window, work: Format, fold: bool) -> Tile:
        """The decoded values less any zero point, scaled if `fold` is set or `work` is float64."""
        operand = self.operand
        values = self._decoded(window, FLOAT32 if operand.scales else work)
        if "zero_point" in operand.roles:
            values -= spread(self._entries(window, "zero_point"), window.shape)
        if operand.scales and (fold or work == FLOAT64):
            scales = self.scales(window)
            if work == FLOAT64:
                factor, divisor = self.globals(window.f)
                scales = scales * factor / divisor
            values *= spread(scales, window.shape)
            if self.has_offset:
                values += spread(self._entries(window, "offset"), window.shape)
        pads_with_zeros = starts_at_zero(operand.codes.dtype) and len(operand.grids) <= 1
        if not pads_with_zeros and (inside := window.indices()[1]) is not None:
            values = select(inside, values, 0.0)
        return values.to(float_type(work))

    def _decoded(self, window: Window, work: Format) -> Tile:
        operand, dtype = self.operand, self.operand.codes.dtype
        nibbles = operand.sub_byte and dtype == E2M1 and not operand.flipped
        if not nibbles or window.columns.length % 2:
            return decode(GpuIsa(window.f.gpu), self.codes(window), dtype, work)
        pairs = self.array(window.f).load(window._replace(columns=window.columns.in_runs(2)))
        halves = half_pair(pairs.to(U32) * 0x1001, E2M1, 0)
        return interleave(halves) * 2.0 ** (FLOAT16.bias - E2M1.bias)

    def remaining_scale(self, window: Window) -> Tile | None:
        """Each row's scale that is constant along K, as a column, for the epilogue to apply."""
        if not self.operand.scales:
            return None
        factor, divisor = self.globals(window.f)
        if self.block:
            return (factor / divisor).broadcast((1, 1))
        zero = factor.constant(0, window.rows.number.type)
        first = replace(window.columns, number=zero, count=1, length=1)
        return spread(self.scales(window._replace(columns=first)) * factor / divisor, window.shape)


def with_strides(operand: Operand) -> Operand:
    """A packed weight as a strided array, since on a GPU it is only rows, perhaps padded."""
    if not operand.panels:
        return operand
    *batch, rows, columns = operand.stored.shape
    size = operand.codes.dtype.itemsize
    _, steps, _, group = operand.panels.placement(rows, columns).stored
    strides = (steps * group * size, size)[:: -1 if operand.flipped else 1]
    codes = replace(operand.codes, strides=(0,) * len(batch) + strides, aligned=True)
    return replace(operand, codes=codes, panels=None)


class Product(NamedTuple):
    """`left @ right.T`. The left has more rows, so it is the weight unless the batch is huge."""

    call: Matmul
    names: tuple[str, str]

    @staticmethod
    def of(call: Matmul) -> Product:
        call = replace(call, a=with_strides(call.a), b=with_strides(call.b))
        call, swap = orientation.orient(call)
        product = Product(call, ("b", "a") if swap else ("a", "b"))
        return product.swapped() if call.out.shape[-2] <= call.out.shape[-1] else product

    def swapped(self) -> Product:
        return Product(orientation.swapped(self.call), self.names[::-1])

    @property
    def sides(self) -> tuple[GpuOperand, GpuOperand]:
        return GpuOperand(self.names[0], self.call.a), GpuOperand(self.names[1], self.call.b)

    @property
    def k(self) -> int:
        return self.call.a.codes.shape[-1]

    @property
    def extent(self) -> int:
        a, b = self.call.a, self.call.b
        grids = (grid.spec for grid in (*a.grids, *b.grids))
        return extent_of(a.codes, b.codes, self.call.bias, self.call.out, *grids)

    @property
    def constants(self) -> dict[str, int]:
        """The bits of the activation's constants, which are arguments so as not to recompile."""
        found = self.call.activation.constants if self.call.activation else []
        return {f"constant{i}": bits for i, bits in enumerate(found)}

    def epilogue(self, window: Window, sums: Tile) -> None:
        """Apply the remaining scales, the bias and the activation, narrow once, and store."""
        f, call, work = sums.f, self.call, self.call.accumulator
        isa, (left, right) = GpuIsa(f.gpu), self.sides
        if work == FLOAT32 and self.k:
            if (scale := left.remaining_scale(window)) is not None:
                sums *= scale
            if (scale := right.remaining_scale(window.transposed())) is not None:
                sums *= scale.transposed()
        z = sums * float_argument(f, "scale", wide=work == FLOAT64)
        if call.bias:
            z += decode(isa, strided(f, "bias", call.bias).load(window), call.bias.dtype, work)
        if call.activation:
            scalars = [f.argument(name, U64) for name in self.constants]
            z = activate(isa, call.activation.without_constants(), z, scalars)
            z = z.broadcast(window.shape)
        codes = encode(isa, z, call.out.dtype, for_store(call.out.dtype))
        strided(f, "out", call.out).store(window, codes)

    def launch(self, f: Program) -> Commands:
        launch = GpuLaunch.of(f, self.call.home)
        room = scratch(UINT8, (f.count, launch.source.scratch), self.call.home)
        allocations = [Allocate("scratch", room)] if f.descriptors else []
        return bound([*allocations, launch], **self.constants)
